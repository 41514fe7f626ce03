"""Reads a JSON schema of any draft into one form: 2020-12, with all that it refers to in a flat `$defs`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import unquote, urljoin

from bonsai_run.errors import BonsaiError, Json, check_json, check_text, parse_json, warn
from bonsai_run.text.validate import KEYWORDS, Validator

MAX_CHARACTERS = 1 << 18
MAX_PARTS = 3000
MAX_REFERRED_LEVELS = 800  # a longer chain of references could overflow llguidance's stack
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs")  # of schemas
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = (
    "items",
    "contains",
    "additionalProperties",
    "propertyNames",
    "not",
    "if",
    "then",
    "else",
    "unevaluatedItems",
    "unevaluatedProperties",
)
_NESTING = (*_MAPS, *_LISTS, *_SINGLES)
_ANNOTATIONS = {"$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default", "examples"}
_BY_LOWER_CASE = {name.lower(): name for name in KEYWORDS}


def unwrapped(schema: Any) -> Any:
    """The JSON value, from text, a Pydantic class or OpenAI's wrappers."""
    schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
    schema = parse_json(schema, "the schema") if isinstance(schema, str) else schema
    check_json(schema, "the schema", MAX_CHARACTERS)
    if isinstance(schema, dict) and schema.get("type") in ("json_schema", "json_object"):
        schema = schema.get("json_schema", schema) if schema.keys() - {"type"} else {"type": "object"}
    keys = schema.keys() if isinstance(schema, dict) else set()
    return schema["schema"] if {"schema"} <= keys <= {"type", "name", "description", "strict", "schema"} else schema


def children(part: Json) -> Iterator[Json]:
    for key, value in part.items():
        if key in _NESTING:
            items = value.values() if key in _MAPS else value if key in _LISTS else [value]
            yield from (item for item in items if isinstance(item, dict))


def parts(schema: Json) -> Iterator[Json]:
    yield schema
    for child in children(schema):
        yield from parts(child)


def resolved(part: Any, root: Json) -> Any:
    """What a part refers to, or else itself."""
    return root["$defs"][part["$ref"].rpartition("/")[2]] if isinstance(part, dict) and "$ref" in part else part


def _in_the_newest_draft(old: Json) -> Json:
    part = dict(old)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and bound in part:
            part[exclusive] = part.pop(bound)
    if isinstance(part.get("items"), list):
        part |= {"prefixItems": part["items"] or [True], "items": part.get("additionalItems", True)}
    if isinstance(dependencies := part.get("dependencies"), dict):
        for name, own in dependencies.items():
            key = "dependentRequired" if isinstance(own, list) else "dependentSchemas"
            part[key] = {**part.get(key, {}), name: own}
    if "$recursiveRef" in part or "$dynamicRef" in part:
        part["$ref"] = part.pop("$recursiveRef", None) or part.pop("$dynamicRef")
    if part.get("nullable") is True:  # OpenAPI's
        return {"anyOf": [part | {"nullable": False}, {"type": "null"}]}
    return part


class _Flattener:
    def __init__(self, root: Any) -> None:
        self.targets: list[tuple[Any, str, str]] = []  # each with its base address and its place, for messages
        self._numbers: dict[int, int] = {}
        self._named: dict[str, tuple[Any, str]] = {"": (root, self._base(root, ""))}
        self._parts = 0
        self._index(root, "")

    @staticmethod
    def _base(part: Any, outer: str) -> str:
        name = part.get("$id", part.get("id")) if isinstance(part, dict) else None
        return urljoin(outer, name).partition("#")[0] if isinstance(name, str) else outer

    def _index(self, value: Any, outer: str) -> None:
        base = self._base(value, outer)
        if isinstance(value, dict):
            self._named.setdefault(base, (value, outer))
            for key in ("$anchor", "$dynamicAnchor", "$id", "id"):
                if isinstance(name := value.get(key), str):
                    self._named.setdefault(f"{base}#{name.rpartition('#')[2]}", (value, outer))
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            self._index(item, base)

    def _find(self, reference: str, base: str) -> tuple[Any, str]:
        address, _, pointer = reference.partition("#")
        if (address := urljoin(base, address)) not in self._named:
            raise BonsaiError(f"the schema's $ref {reference[:80]!r} points outside it; copy that part into $defs")
        # Generators give every part an $id, and still mean their pointers from the root.
        for start in (address, ""):
            with suppress(LookupError, TypeError, ValueError):
                if pointer[:1] not in ("", "/"):
                    return self._named[f"{start}#{pointer}"]
                target, outer = self._named[start]
                for step in unquote(pointer).split("/")[1:]:
                    key = int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")
                    target, outer = target[key], self._base(target, outer)
                return target, outer
        raise BonsaiError(f"the schema is invalid: its $ref {reference[:80]!r} points at nothing")

    def part(self, given: Any, outer: str, path: str) -> Any:
        """With only the keywords that demand something."""
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise BonsaiError(f"the schema is invalid: {path} must be an object")
        if (count := self._parts + 1) > MAX_PARTS:
            raise BonsaiError(f"the schema is over the limit of {MAX_PARTS:,} parts")
        self._parts, base, result = count, self._base(given, outer), {}
        for key, value in _in_the_newest_draft(given).items():
            if key == "$ref" and isinstance(value, str):
                target, target_base = self._find(value, base)
                if (number := self._numbers.setdefault(id(target), len(self.targets))) == len(self.targets):
                    self.targets.append((target, target_base, value[:80]))
                value = f"#/$defs/{number}"
            elif key not in KEYWORDS and key != "discriminator":
                if meant := _BY_LOWER_CASE.get(key.lower().replace("_", "")):
                    warn(f"the schema's {key!r} demands nothing; the keyword is {meant!r}")
                continue
            elif key in _MAPS and isinstance(value, dict):
                value = {name: self.part(item, base, f"{path}/{key}/{name}") for name, item in value.items()}
            elif key in _LISTS and isinstance(value, list):
                value = [self.part(item, base, f"{path}/{key}/{index}") for index, item in enumerate(value)]
            elif key in _SINGLES:
                value = self.part(value, base, f"{path}/{key}")
            result[key] = value
        Validator.check_part(result, path, _NESTING)
        return result


def _levels(part: Any) -> int:
    return 1 + max(map(_levels, children(part)), default=0) if isinstance(part, dict) else 1


def _can_end(part: Any, ending: set[str]) -> bool:
    """Whether some value fits without endless nesting, if those references do."""
    if not isinstance(part, dict):
        return True
    needed = list(part.get("allOf", ()))
    if part.get("type", "object") == "object":
        needed += [own for name, own in part.get("properties", {}).items() if name in part.get("required", ())]
    if part.get("type") == "array" and part.get("minItems"):
        needed += part.get("prefixItems", [part.get("items")])[:1]
    options = (part[key] for key in ("anyOf", "oneOf") if key in part)
    return (
        ("$ref" not in part or part["$ref"].rpartition("/")[2] in ending)
        and all(_can_end(own, ending) for own in needed)
        and all(any(_can_end(own, ending) for own in some) for some in options)
    )


def _flattened(given: Any) -> Json:
    flattener = _Flattener(given)
    root = flattener.part(given, "", "#")
    targets = {str(number): flattener.part(*target) for number, target in enumerate(flattener.targets)}
    if root is False:
        raise BonsaiError("the schema cannot be met: it is false")
    if sum(map(_levels, targets.values())) > MAX_REFERRED_LEVELS:
        raise BonsaiError(f"the schema is over the limit of {MAX_REFERRED_LEVELS} levels in all that $refs point at")
    ending: set[str] = set()
    while found := {name for name in targets.keys() - ending if _can_end(targets[name], ending)}:
        ending |= found
    if not _can_end(root, ending):
        raise BonsaiError("the schema cannot be met: a $ref requires itself without end")
    return ({} if root is True else root) | {"$defs": targets}


class Schema:
    """`text` is the schema as it was given, and `whole` all that it demands."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self.whole = _flattened(given := json.loads(text))
        except (ValueError, TypeError) as error:
            raise BonsaiError(f"the schema is invalid: {error}") from error
        # An example such as {"name": "string"} is a valid schema too, which demands nothing.
        self.is_meant = len(self.whole) > 1 or given in (True, {}) or not _ANNOTATIONS.isdisjoint(given)
        self.validator = Validator(self.whole)


_cached = lru_cache(128)(Schema)


def read_schema(schema: Any) -> Schema:
    return _cached(check_text(json.dumps(unwrapped(schema), ensure_ascii=False), "the schema"))
