"""Reads a JSON schema of any draft into one form: draft 2020-12, with one flat `$defs`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from bonsai_run.errors import BonsaiError, Json, check_json, check_text, near_miss, parse_json
from bonsai_run.text.shortest import check_schema_counts
from bonsai_run.text.validate import KEYWORDS, Validator, check_keywords

MAX_SCHEMA_CHARACTERS = 1 << 18
MAX_SUBSCHEMAS = 3000
MAX_REFERRED_LEVELS = 800  # A longer chain of references could overflow llguidance's stack.

# The keywords that hold schemas: by name, in a list, or one alone.
_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", "$defs")
_LIST_KEYWORDS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLE_KEYWORDS = (
    *("items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_NESTING_KEYWORDS = (*_MAP_KEYWORDS, *_LIST_KEYWORDS, *_SINGLE_KEYWORDS)
_ANNOTATIONS = {
    *("$schema", "$id", "$comment", "title", "description", "default", "examples"),
    *("deprecated", "readOnly", "writeOnly"),
}
_WRAPPER_KEYS = {"type", "name", "description", "strict", "schema"}
_SORTED_KEYWORDS = sorted(KEYWORDS)


def _unwrapped(schema: Any) -> Any:
    """Returns the schema's JSON value, from text, a Pydantic class or OpenAI's wrappers."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if isinstance(schema, str):
        if schema.strip().lower().endswith(".json"):
            raise BonsaiError(f"the schema is a file's name; give {schema[:80]} with -jf")
        schema = parse_json(schema, "the schema")
    check_json(schema, "the schema", MAX_SCHEMA_CHARACTERS)
    if isinstance(schema, dict) and schema.get("type") in ("json_schema", "json_object"):
        is_bare = schema.keys() == {"type"}
        schema = {"type": "object"} if is_bare else schema.get("json_schema", schema)
    is_wrapper = isinstance(schema, dict) and "schema" in schema and schema.keys() <= _WRAPPER_KEYS
    return schema["schema"] if is_wrapper else schema


def _children(part: Json) -> Iterator[Json]:
    for key, value in part.items():
        if key in _MAP_KEYWORDS:
            candidates = list(value.values())
        elif key in _LIST_KEYWORDS:
            candidates = value
        else:
            candidates = [value] if key in _SINGLE_KEYWORDS else []
        yield from (child for child in candidates if isinstance(child, dict))


def subschemas(schema: Json) -> Iterator[Json]:
    """Yields the schema, and every schema inside it."""
    yield schema
    for child in _children(schema):
        yield from subschemas(child)


def _definition_name(part: Json) -> str:
    return str(part["$ref"].rpartition("/")[2])


def resolved(part: Any, root: Json) -> Any:
    """Returns what a subschema refers to, or the subschema itself if it is no reference."""
    is_reference = isinstance(part, dict) and "$ref" in part
    return root["$defs"][_definition_name(part)] if is_reference else part


def _in_the_newest_draft(old: Json) -> Json:
    """Returns one subschema with the keywords of older drafts and OpenAPI translated."""
    part = dict(old)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(part.get(exclusive), bool):
            is_exclusive = part.pop(exclusive)
            if is_exclusive and bound in part:
                part[exclusive] = part.pop(bound)
    if isinstance(part.get("items"), list):
        part["prefixItems"] = part["items"] or [True]
        part["items"] = part.get("additionalItems", True)
    if isinstance(part.get("dependencies"), dict):
        for name, dependency in part["dependencies"].items():
            key = "dependentRequired" if isinstance(dependency, list) else "dependentSchemas"
            part[key] = {**part.get(key, {}), name: dependency}
    if "$recursiveRef" in part or "$dynamicRef" in part:
        part["$ref"] = part.pop("$recursiveRef", None) or part.pop("$dynamicRef")
    if part.get("nullable") is True:
        return {"anyOf": [part | {"nullable": False}, {"type": "null"}]}
    return part


class _Target(NamedTuple):
    """A subschema that a `$ref` points at."""

    schema: Any
    outer_base: str  # The address that its own `$id` and references are relative to.
    path: str  # For messages.


def _base_address(part: Any, outer_base: str) -> str:
    name = part.get("$id", part.get("id")) if isinstance(part, dict) else None
    return urljoin(outer_base, name).partition("#")[0] if isinstance(name, str) else outer_base


class _Flattener:
    """Copies subschemas with only the keywords that demand something, and numbers their targets."""

    def __init__(self, root: Any) -> None:
        self.targets: list[_Target] = []  # It grows as references are met.
        self._target_numbers: dict[int, int] = {}  # by the `id` of the subschema
        self._by_address: dict[str, tuple[Any, str]] = {"": (root, _base_address(root, ""))}
        self._subschema_count = 0
        self._index_addresses(root, "")

    def _index_addresses(self, value: Any, outer_base: str) -> None:
        base = _base_address(value, outer_base)
        members = value if isinstance(value, list) else []
        if isinstance(value, dict):
            members = list(value.values())
            self._by_address.setdefault(base, (value, outer_base))
            for key in ("$anchor", "$dynamicAnchor", "$id", "id"):
                if isinstance(value.get(key), str):
                    anchor = value[key].rpartition("#")[2]
                    self._by_address.setdefault(f"{base}#{anchor}", (value, outer_base))
        for member in members:
            self._index_addresses(member, base)

    def _follow_pointer(self, address: str, pointer: str) -> tuple[Any, str]:
        is_anchor = pointer[:1] not in ("", "/")
        if is_anchor:
            return self._by_address[f"{address}#{pointer}"]
        target, outer_base = self._by_address[address]
        for step in unquote(pointer).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            outer_base = _base_address(target, outer_base)
            target = target[int(step) if isinstance(target, list) else name]
        return target, outer_base

    def _find(self, reference: str, base: str) -> tuple[Any, str]:
        """Returns what a reference points at, with the base address around that."""
        relative_address, _, pointer = reference.partition("#")
        address = urljoin(base, relative_address)
        if address not in self._by_address:
            raise BonsaiError(
                f"the schema's $ref {reference[:80]!r} points outside it; copy that part into $defs"
            )
        # Generators give every subschema an $id, and still mean their pointers from the root.
        for start in (address, ""):
            with suppress(LookupError, TypeError, ValueError):
                return self._follow_pointer(start, pointer)
        raise BonsaiError(f"the schema is invalid: its $ref {reference[:80]!r} points at nothing")

    def _flat_reference(self, reference: str, base: str) -> str:
        schema, outer_base = self._find(reference, base)
        if id(schema) not in self._target_numbers:
            self._target_numbers[id(schema)] = len(self.targets)
            self.targets.append(_Target(schema, outer_base, reference[:80]))
        return f"#/$defs/{self._target_numbers[id(schema)]}"

    def _flat_value(self, key: str, value: Any, base: str, path: str) -> Any:
        if key == "$ref" and isinstance(value, str):
            return self._flat_reference(value, base)
        if key in _MAP_KEYWORDS and isinstance(value, dict):
            return {
                name: self.flatten(item, base, f"{path}/{name}") for name, item in value.items()
            }
        if key in _LIST_KEYWORDS and isinstance(value, list):
            return [self.flatten(item, base, f"{path}/{index}") for index, item in enumerate(value)]
        return self.flatten(value, base, path) if key in _SINGLE_KEYWORDS else value

    def flatten(self, given: Any, outer_base: str, path: str) -> Any:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise BonsaiError(f"the schema is invalid: {path} must be an object")
        self._subschema_count += 1
        if self._subschema_count > MAX_SUBSCHEMAS:
            raise BonsaiError(f"the schema is over the limit of {MAX_SUBSCHEMAS:,} parts")
        base = _base_address(given, outer_base)
        result = {}
        for key, value in _in_the_newest_draft(given).items():
            if key in KEYWORDS or key == "discriminator":
                result[key] = self._flat_value(key, value, base, f"{path}/{key}")
            elif key not in _ANNOTATIONS and (meant := near_miss(key, _SORTED_KEYWORDS)):
                raise BonsaiError(
                    f"the schema's {key[:40]!r} at {path} would demand nothing; spell it {meant!r}"
                )
        check_keywords(result, path, _NESTING_KEYWORDS)
        return result


def _depth(part: Any) -> int:
    return 1 + max(map(_depth, _children(part)), default=0) if isinstance(part, dict) else 1


def _has_finite_value(part: Any, finite_definitions: set[str]) -> bool:
    """Returns whether some value fits without endless nesting, given definitions that have one."""
    if not isinstance(part, dict):
        return True
    if "$ref" in part and _definition_name(part) not in finite_definitions:
        return False
    needed = list(part.get("allOf", ()))
    if part.get("type", "object") == "object":
        properties = part.get("properties", {})
        needed += [properties[name] for name in part.get("required", ()) if name in properties]
    if part.get("type") == "array" and part.get("minItems"):
        needed += part.get("prefixItems", [part.get("items")])[:1]
    groups = [[child] for child in needed]
    groups += [part[key] for key in ("anyOf", "oneOf") if key in part]
    return all(
        any(_has_finite_value(child, finite_definitions) for child in group) for group in groups
    )


def _finite_definitions(definitions: Json) -> set[str]:
    finite: set[str] = set()
    while True:
        others = definitions.keys() - finite
        found = {name for name in others if _has_finite_value(definitions[name], finite)}
        if not found:
            return finite
        finite |= found


def _flattened(given: Any) -> Json:
    flattener = _Flattener(given)
    root = flattener.flatten(given, "", "#")
    definitions = {}
    for number, target in enumerate(flattener.targets):  # Flattening one may append others.
        definitions[str(number)] = flattener.flatten(*target)
    if root is False:
        raise BonsaiError("the schema cannot be met: it is false")
    if sum(map(_depth, definitions.values())) > MAX_REFERRED_LEVELS:
        raise BonsaiError(
            f"the schema is over the limit of {MAX_REFERRED_LEVELS} levels in all "
            "that $refs point at"
        )
    if not _has_finite_value(root, _finite_definitions(definitions)):
        raise BonsaiError("the schema cannot be met: a $ref requires itself without end")
    flat = ({} if root is True else root) | {"$defs": definitions}
    check_schema_counts(flat)
    return flat


class Schema:
    """A checked schema. `text` is the schema as it was given, and `root` its flattened form."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            given = json.loads(text)
            self.root = _flattened(given)
        except (ValueError, TypeError) as error:
            raise BonsaiError(f"the schema is invalid: {error}") from error
        # An example such as {"name": "string"} is a valid schema too, which demands nothing.
        demands_nothing = self.root.keys() == {"$defs"}
        has_other_keys = given is not True and not _ANNOTATIONS.issuperset(given)
        self.looks_like_an_example = demands_nothing and has_other_keys
        self.validator = Validator(self.root)


_cached_schema = lru_cache(128)(Schema)


def read_schema(schema: Any) -> Schema:
    """Reads a schema from a JSON value, JSON text, a Pydantic class or OpenAI's wrappers."""
    text = json.dumps(_unwrapped(schema), ensure_ascii=False)
    return _cached_schema(check_text(text, "the schema"))
