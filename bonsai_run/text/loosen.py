"""Makes of a whole schema one that llguidance can enforce. What is left out is still checked at the end."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any

import regex

from bonsai_run.errors import BonsaiError, Json
from bonsai_run.text.schema import parts, resolved
from bonsai_run.text.validate import Validator

_EXACT = 1 << 53  # llguidance holds numbers as doubles
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}  # each with its way outwards
# A part's keywords that may fail by themselves, the likeliest first.
_FRAGILE = {"string": ("pattern", "format", "maxLength"), "number": ("multipleOf", *_BOUNDS)}
# Those that may fail in combination, in the order that they are given up.
_LAST_RESORTS = (
    ("minProperties", "maxProperties"),
    ("patternProperties",),
    ("pattern", "multipleOf", "maxItems", "maxLength"),
    ("allOf",),
    ("anyOf", "oneOf"),
    ("$ref",),
)
_CONDITIONS = {"if", "not", "dependentRequired", "dependentSchemas"}
_INSIDE = r"\\.|\[(?:\\.|[^\]\\])*+\]"  # an escape or a class
_LOOK_AROUND = regex.compile(
    rf"\\[bB]|(?=\(\?<?[=!])(\((?:{_INSIDE}|[^()]|(?1))*+\))|(?P<kept>{_INSIDE})", regex.DOTALL
)
Problem = Callable[[Json], str]  # why llguidance refuses a schema, if it does


def _demand(part: Json, more: Json) -> None:
    part.update({"allOf": [*part.get("allOf", ()), more]} if part.keys() & more.keys() else more)


def _outwards(number: float, way: int) -> float:
    return number if abs(number) <= _EXACT else math.nextafter(float(number), way * math.inf)


def _widen_huge_numbers(part: Json) -> None:
    for key in _BOUNDS.keys() & part.keys():
        if abs(part[key]) < (1e300 if part.get("type") == "number" else 9e18):  # integers are cut to 64 bits
            part[key] = _outwards(part[key], _BOUNDS[key])
        else:
            del part[key]

    def option(value: Any) -> Json:
        if type(value) is not int:
            return {"const": value}
        _widen_huge_numbers(around := {"type": "integer", "minimum": value, "maximum": value})
        return around

    for key in ("enum", "const"):
        values = part.get(key, ()) if key == "enum" else [part.get(key)]
        if any(type(value) is int and abs(value) > _EXACT for value in values):
            del part[key]
            _demand(part, {"anyOf": list(map(option, values))})


def _allow_short_fractions(part: Json) -> None:
    """Below 0.25, llguidance allows 0.20 but not 0.2."""
    own = {key: part[key] for key in (*_BOUNDS, "multipleOf", "type") if key in part}
    texts = [f"{own[key]:.15f}".rstrip("0") for key in _BOUNDS if key in own and abs(own[key]) < 1e6]
    shorter = {json.loads(text[:end].rstrip(".")) for text in texts for end in range(text.index(".") + 1, len(text))}
    if fitting := sorted(value for value in shorter if not Validator(own).errors(value)):
        bounds = {key: part.pop(key) for key in _BOUNDS if key in part}
        _demand(part, {"anyOf": [bounds, {"enum": fitting}]})


def _restate(part: Json, root: Json) -> None:
    """Says in llguidance's keywords what some others demand."""
    if part.get("not") in ({}, True):
        part["enum"] = []
    if version := regex.fullmatch("uuid([1-8])", part.get("format", "")):
        part |= {"format": "uuid", "pattern": part.get("pattern", f"^.{{14}}{version[1]}.{{4}}[89ab]")}
    names, values = resolved(part.get("propertyNames"), root), part.get("additionalProperties", True)
    if isinstance(names, dict) and not part.keys() & {"properties", "patternProperties"}:
        if "enum" in names:
            part |= {"properties": {str(key): deepcopy(values) for key in names["enum"]}, "additionalProperties": False}
        elif "pattern" in names:
            part |= {"patternProperties": {names["pattern"]: values}, "additionalProperties": False}
    if isinstance(tag := part.pop("discriminator", None), dict) and isinstance(name := tag.get("propertyName"), str):
        for option in (resolved(own, root) for own in part.get("oneOf", ())):  # only the tag tells them apart
            if isinstance(option, dict) and name in option.get("properties", ()):
                option["required"] = list(dict.fromkeys([*option.get("required", ()), name]))


def _drop(part: Json, *keys: str) -> None:
    for key in keys:
        if part.pop(key, None) and key == "patternProperties":
            part.pop("additionalProperties", None)  # it was meant for the other keys


def _drop_fragile(part: Json, problem: Problem) -> None:
    def fails(alone: Json) -> bool:
        return bool(cause := problem(alone)) and "Unsatisfiable" not in cause

    if "pattern" in part:  # without its look-arounds, a pattern only allows more
        part["pattern"] = _LOOK_AROUND.sub(lambda piece: piece["kept"] or "", part["pattern"])
    for kind, keys in _FRAGILE.items():
        kind = "integer" if kind == "number" and part.get("type") == "integer" else kind
        own = {key: part[key] for key in keys if key in part}
        if own and fails(own | {"type": kind}):
            alone = [key for key in own if fails({key: own[key], "type": kind})]
            _drop(part, *(alone or list(own)[:1]))
    if "patternProperties" in part and fails({"patternProperties": dict.fromkeys(part["patternProperties"], True)}):
        _drop(part, "patternProperties")


def _close_objects(every: list[Json]) -> None:
    """An object that lists its keys gets no others, unless the schema asks for them or merges it with another."""

    def merges(part: Json) -> bool:
        joined = len(part.get("allOf", ())) + len(part.keys() & {"anyOf", "oneOf", "$ref"})
        return joined > 0 and joined + bool(part.keys() & {"properties", "minProperties", "enum", "const"}) > 1

    for part in [] if any(map(merges, every)) else every:
        is_open = part.keys() & {"patternProperties", "minProperties", "enum", "const", *_CONDITIONS}
        if (listed := part.get("properties")) and not is_open and listed.keys() >= set(part.get("required", ())):
            part.setdefault("additionalProperties", False)


def _attempts(root: Json, problem: Problem) -> Iterator[Json]:
    for part in parts(root):
        _restate(part, root)
    _close_objects(every := list(parts(root)))
    for part in every:
        _widen_huge_numbers(part)
    yield root
    for part in every:
        _drop_fragile(part, problem)
    yield root
    for keys in _LAST_RESORTS:
        for part in every:
            _drop(part, *keys)
        yield root


def loosened(whole: Json, problem: Problem) -> Json:
    cause = ""
    for root in _attempts(deepcopy(whole), problem):
        with suppress(RecursionError):
            for part in list(parts(attempt := deepcopy(root))):
                _allow_short_fractions(part)
            if not (cause := problem(attempt)):
                return attempt
        if "Unsatisfiable" in cause:
            raise BonsaiError(f"the schema cannot be met: {cause}")
    raise BonsaiError(f"the schema cannot be enforced: {cause}")
