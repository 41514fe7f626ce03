"""Checks that all of a JSON schema can be enforced, and reduces it to the keywords that matter."""

from collections.abc import Iterator
from typing import Any, cast
from urllib.parse import unquote

from bonsai_run.errors import BonsaiError, Json, check_json, parse_json

MAX_CHARACTERS = 1 << 18
MAX_PARTS = 3000
MAX_REFERRED_LEVELS = 800  # a longer chain of references could overflow llguidance's stack
_ANNOTATIONS = (
    "$schema",
    "$comment",
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
    "discriminator",
)
_MAPS = ("properties", "patternProperties", "$defs", "definitions")  # of schemas
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = ("items", "additionalItems", "additionalProperties")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_VALUES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_COUNTS, (int,)),
    **dict.fromkeys(_NUMBERS, (int, float)),
    **dict.fromkeys(("$ref", "pattern", "format"), (str,)),
    **dict.fromkeys(("enum", "required", *_LISTS), (list,)),
    **dict.fromkeys(_MAPS, (dict,)),
    **dict.fromkeys(_SINGLES, (dict, bool)),
    "items": (dict, bool, list),
    "type": (str, list),
}
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
_WITHOUT_EFFECT = (
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),
    *(("format", name) for name in ("password", "path", "binary")),
)


def _unwrapped(schema: Any) -> Any:
    """Without OpenAI's wrappers."""
    if isinstance(schema, dict) and schema.get("type") in ("json_schema", "json_object"):
        schema = schema.get("json_schema", schema) if schema.keys() - {"type"} else {"type": "object"}
    is_wrapper = (
        isinstance(schema, dict)
        and "schema" in schema
        and schema.keys() <= {"type", "name", "description", "strict", "schema"}
    )
    return schema["schema"] if is_wrapper else schema


def _reduced(schema: Any, path: str) -> Json | bool:
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        raise BonsaiError(f"the schema is invalid: {path} must be an object")
    result: Json = {}
    for key, value in schema.items():
        if key in _ANNOTATIONS or (key, value) in _WITHOUT_EFFECT or (key, path) == ("$id", "#"):
            continue
        if (key != "const" and key not in _VALUES) or (key == "format" and value not in _FORMATS):
            named = f"format {value!r}" if key == "format" else f"keyword {key!r}"
            raise BonsaiError(f"the schema's {named} at {path} cannot be enforced; remove it")
        value = cast(Any, int(value)) if key in _COUNTS and isinstance(value, float) and not value % 1 else value
        if key != "const" and (type(value) not in _VALUES[key] or (key in _COUNTS and value < 0)):
            raise BonsaiError(f"the schema is invalid: {key!r} at {path} has the wrong kind of value")
        if key in _MAPS:
            value = {name: _reduced(item, f"{path}/{key}/{name}") for name, item in value.items()}
        elif key in _LISTS or (key == "items" and isinstance(value, list)):
            value = [_reduced(item, f"{path}/{key}/{index}") for index, item in enumerate(value)]
        elif key in _SINGLES:
            value = _reduced(value, f"{path}/{key}")
        result[key] = value
    if isinstance(tag := schema.get("discriminator"), dict) and "oneOf" in result and "required" not in result:
        result |= {"type": "object", "required": [str(tag.get("propertyName"))]}  # which tells the options apart
    return result


def _children(schema: Json) -> Iterator[Json]:
    for key in schema.keys() & {*_MAPS, *_LISTS, *_SINGLES}:
        value = schema[key]
        if key in _MAPS:
            value = list(value.values())
        items = value if isinstance(value, list) else [value]
        yield from (item for item in items if isinstance(item, dict))


def _parts(schema: Json | bool) -> Iterator[Json]:
    if isinstance(schema, dict):
        yield schema
        for child in _children(schema):
            yield from _parts(child)


def _levels(schema: Json | bool) -> int:
    return 1 + max(map(_levels, _children(schema)), default=0) if isinstance(schema, dict) else 1


def _target(root: Any, reference: str) -> Any:
    if reference != "#" and not reference.startswith("#/"):
        raise BonsaiError(f"the schema's $ref {reference[:80]!r} points outside it; copy that part into $defs")
    try:
        for step in unquote(reference).split("/")[1:]:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError) as error:
        raise BonsaiError(f"the schema is invalid: its $ref {reference[:80]!r} points at nothing") from error
    return root


def _can_end(schema: Any, ending: set[str]) -> bool:
    """Whether some value fits without endless nesting, if those references do."""
    if not isinstance(schema, dict):
        return True
    needed = list(schema.get("allOf", ()))
    if schema.get("type", "object") == "object":
        needed += [part for name, part in schema.get("properties", {}).items() if name in schema.get("required", ())]
    if schema.get("type") == "array" and schema.get("minItems"):
        needed += schema.get("prefixItems", [schema.get("items")])[:1]
    options = (schema[key] for key in ("anyOf", "oneOf") if schema.get(key))
    return (
        ("$ref" not in schema or schema["$ref"] in ending)
        and all(_can_end(part, ending) for part in needed)
        and all(any(_can_end(part, ending) for part in parts) for parts in options)
    )


def _check_references(root: Json | bool) -> None:
    known = {id(part) for part in _parts(root)}
    left = {part["$ref"]: _target(root, part["$ref"]) for part in _parts(root) if "$ref" in part}
    if odd := [name for name, target in left.items() if id(target) not in known and not isinstance(target, bool)]:
        raise BonsaiError(f"the schema is invalid: its $ref {odd[0][:80]!r} points at no schema")
    if len(known) > MAX_PARTS or sum(map(_levels, left.values())) > MAX_REFERRED_LEVELS:
        limits = f"{MAX_PARTS:,} parts, or {MAX_REFERRED_LEVELS} levels in all that $refs point at"
        raise BonsaiError(f"the schema is over the limit of {limits}")
    ending: set[str] = set()
    while found := {name for name, target in left.items() if name not in ending and _can_end(target, ending)}:
        ending |= found
    if not _can_end(root, ending):
        raise BonsaiError(f"the schema cannot be met: $ref {min(left.keys() - ending)!r} requires itself without end")


def _close_objects(root: Json | bool) -> None:
    """An object that lists its keys gets no others, unless the schema asks for them or merges it with another."""

    def merges(part: Json) -> bool:
        joined = len(part.get("allOf", ())) + len(part.keys() & {"anyOf", "oneOf", "$ref"})
        return joined > 0 and joined + bool(part.keys() & {"properties", "minProperties", "enum", "const"}) > 1

    parts = list(_parts(root))
    if not any(map(merges, parts)):
        for part in parts:
            listed = part.get("properties")
            is_open = part.keys() & {"patternProperties", "minProperties", "enum", "const"}
            if (
                listed
                and not is_open
                and all(isinstance(name, str) and name in listed for name in part.get("required", ()))
            ):
                part.setdefault("additionalProperties", False)


def enforceable(schema: Any) -> Json:
    """`schema` may be JSON text."""
    schema = parse_json(schema, "the schema") if isinstance(schema, str) else schema
    check_json(schema, "the schema", MAX_CHARACTERS)
    root = _reduced(_unwrapped(schema), "#")
    if root is False:
        raise BonsaiError("the schema cannot be met: it is false")
    _check_references(root)
    if not any("oneOf" in part and "required" not in part for part in _parts(root)):  # closing could make two fit alike
        _close_objects(root)
    return root if isinstance(root, dict) else {}
