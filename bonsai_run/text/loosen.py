"""Loosens a schema until llguidance can enforce it. The whole schema is checked at the end."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from decimal import Decimal
from typing import Any

import regex

from bonsai_run.errors import BonsaiError, Json
from bonsai_run.text.schema import resolved, subschemas
from bonsai_run.text.validate import Validator

_MAX_EXACT = 1 << 53  # llguidance holds numbers as doubles.
_MAX_STEP_DIGITS = 5  # llguidance builds a state for each remainder of `multipleOf`.
# Each bound, with the direction in which it allows more.
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
# For each type, the keywords that llguidance may refuse by themselves, with the likeliest first.
_FRAGILE_KEYWORDS = {
    "string": ("pattern", "format", "maxLength"),
    "number": ("multipleOf", *_BOUNDS),
}
# The keywords that it may refuse in combination, in the order in which they are given up.
_LAST_RESORTS = (
    ("minProperties", "maxProperties"),
    ("patternProperties",),
    ("pattern", "multipleOf", "maxItems", "maxLength"),
    ("allOf",),
    ("anyOf", "oneOf"),
    ("$ref",),
)
# With any of these keywords, an object may need keys that it does not list.
_OPENING_KEYWORDS = {
    *("patternProperties", "minProperties", "enum", "const"),
    *("if", "not", "dependentRequired", "dependentSchemas"),
}
_ESCAPE_OR_CLASS = r"\\.|\[(?:\\.|[^\]\\])*+\]"
_LOOK_AROUND = regex.compile(
    rf"\\[bB]|(?=\(\?<?[=!])(\((?:{_ESCAPE_OR_CLASS}|[^()]|(?1))*+\))|(?P<kept>{_ESCAPE_OR_CLASS})",
    regex.DOTALL,
)

ProblemFinder = Callable[[Json], str]  # Returns why llguidance refuses a schema, or "".


def _add_demands(part: Json, demands: Json) -> None:
    if part.keys() & demands.keys():
        part["allOf"] = [*part.get("allOf", ()), demands]
    else:
        part.update(demands)


def _is_huge_integer(value: Any) -> bool:
    return type(value) is int and abs(value) > _MAX_EXACT


def _widen_huge_bounds(part: Json) -> None:
    """Moves each bound that a double cannot hold outwards, or drops it."""
    limit = 1e300 if part.get("type") == "number" else 9e18  # Integers are cut to 64 bits.
    for key in _BOUNDS.keys() & part.keys():
        if abs(part[key]) >= limit:
            del part[key]
        elif abs(part[key]) > _MAX_EXACT:
            part[key] = math.nextafter(float(part[key]), _BOUNDS[key] * math.inf)


def _schema_near(value: Any) -> Json:
    """Returns a schema that allows the value and, if it is a huge integer, its neighbours."""
    if type(value) is not int:
        return {"const": value}
    schema = {"type": "integer", "minimum": value, "maximum": value}
    _widen_huge_bounds(schema)
    return schema


def _widen_huge_numbers(part: Json) -> None:
    _widen_huge_bounds(part)
    step = format(Decimal(str(part.get("multipleOf", 1))), "f")
    if len(step.replace(".", "").lstrip("0")) > _MAX_STEP_DIGITS:
        del part["multipleOf"]
    for key in ("enum", "const"):
        values = part.get(key, ()) if key == "enum" else [part.get(key)]
        if any(map(_is_huge_integer, values)):
            del part[key]
            _add_demands(part, {"anyOf": [_schema_near(value) for value in values]})


def _allow_short_fractions(part: Json) -> None:
    """Adds the numbers that llguidance wrongly refuses: below 0.25, it allows 0.20 but not 0.2."""
    bounds = {key: part[key] for key in _BOUNDS if key in part}
    prefixes = set()
    for bound in bounds.values():
        if abs(bound) < 1e6:
            text = f"{bound:.15f}".rstrip("0")
            ends = range(text.index(".") + 1, len(text))
            prefixes |= {json.loads(text[:end].rstrip(".")) for end in ends}
    numeric = bounds | {key: part[key] for key in ("multipleOf", "type") if key in part}
    allowed = sorted(value for value in prefixes if not Validator(numeric).errors(value))
    if allowed:
        for key in bounds:
            del part[key]
        _add_demands(part, {"anyOf": [bounds, {"enum": allowed}]})


def _restate_property_names(part: Json, root: Json) -> None:
    names = resolved(part.get("propertyNames"), root)
    if not isinstance(names, dict) or part.keys() & {"properties", "patternProperties"}:
        return
    values = part.get("additionalProperties", True)
    if "enum" in names:
        part["properties"] = {str(key): deepcopy(values) for key in names["enum"]}
        part["additionalProperties"] = False
    elif "pattern" in names:
        part["patternProperties"] = {names["pattern"]: values}
        part["additionalProperties"] = False


def _require_discriminator(part: Json, root: Json) -> None:
    """Makes a union's tag required, because nothing else may tell its alternatives apart."""
    discriminator = part.pop("discriminator", None)
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    if not isinstance(tag, str):
        return
    for reference in part.get("oneOf", ()):
        alternative = resolved(reference, root)
        if isinstance(alternative, dict) and tag in alternative.get("properties", ()):
            alternative["required"] = list(dict.fromkeys([*alternative.get("required", ()), tag]))


def _restate(part: Json, root: Json) -> None:
    """Says in keywords that llguidance knows what some other keywords demand."""
    if part.get("not") in ({}, True):
        part["enum"] = []
    uuid_version = regex.fullmatch("uuid([1-8])", part.get("format", ""))
    if uuid_version:
        part["format"] = "uuid"
        part.setdefault("pattern", f"^.{{14}}{uuid_version[1]}.{{4}}[89ab]")
    _restate_property_names(part, root)
    _require_discriminator(part, root)


def _drop(part: Json, *keys: str) -> None:
    for key in keys:
        if part.pop(key, None) and key == "patternProperties":
            part.pop("additionalProperties", None)  # It was meant only for the other keys.


def _drop_fragile(part: Json, find_problem: ProblemFinder) -> None:
    """Drops the keywords of one subschema that llguidance refuses whatever surrounds them."""

    def is_refused(schema: Json) -> bool:
        problem = find_problem(schema)
        return bool(problem) and "Unsatisfiable" not in problem

    if "pattern" in part:  # Without its look-arounds, a pattern only allows more.
        part["pattern"] = _LOOK_AROUND.sub(lambda match: match["kept"] or "", part["pattern"])
    for type_name, keys in _FRAGILE_KEYWORDS.items():
        is_integer = type_name == "number" and part.get("type") == "integer"
        typed = {"type": "integer" if is_integer else type_name}
        present = {key: part[key] for key in keys if key in part}
        if present and is_refused(present | typed):
            refused_alone = [key for key in present if is_refused({key: present[key]} | typed)]
            _drop(part, *(refused_alone or list(present)[:1]))
    if "patternProperties" in part:
        patterns = dict.fromkeys(part["patternProperties"], True)
        if is_refused({"patternProperties": patterns}):
            _drop(part, "patternProperties")


def _merges_objects(part: Json) -> bool:
    combined = len(part.get("allOf", ())) + len(part.keys() & {"anyOf", "oneOf", "$ref"})
    has_own_members = bool(part.keys() & {"properties", "minProperties", "enum", "const"})
    return combined > 1 or (combined == 1 and has_own_members)


def _close_objects(parts: list[Json]) -> None:
    """Gives an object that lists its keys no others, unless the schema may need some."""
    if any(map(_merges_objects, parts)):
        return
    for part in parts:
        listed = part.get("properties")
        lists_all = listed and listed.keys() >= set(part.get("required", ()))
        if lists_all and not part.keys() & _OPENING_KEYWORDS:
            part.setdefault("additionalProperties", False)


def _ever_looser(root: Json, find_problem: ProblemFinder) -> Iterator[Json]:
    """Loosens the schema in place, and yields it after each round."""
    for part in subschemas(root):
        _restate(part, root)
    parts = list(subschemas(root))
    _close_objects(parts)
    for part in parts:
        _widen_huge_numbers(part)
    yield root
    for part in parts:
        _drop_fragile(part, find_problem)
    yield root
    for keys in _LAST_RESORTS:
        for part in parts:
            _drop(part, *keys)
        yield root


def loosened(schema: Json, find_problem: ProblemFinder) -> Json:
    """Returns the strictest form of a schema that llguidance accepts."""
    problem = ""
    for root in _ever_looser(deepcopy(schema), find_problem):
        with suppress(RecursionError):
            attempt = deepcopy(root)
            for part in list(subschemas(attempt)):
                _allow_short_fractions(part)
            problem = find_problem(attempt)
            if not problem:
                return attempt
        if "Unsatisfiable" in problem:
            raise BonsaiError(f"the schema cannot be met: {problem}")
    raise BonsaiError(f"the schema cannot be enforced: {problem}")
