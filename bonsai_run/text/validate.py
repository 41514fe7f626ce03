"""Judges a finished value by a whole schema, through `jsonschema`, with JavaScript's patterns and exact multiples."""

import time
from collections.abc import Iterator
from contextvars import ContextVar
from fractions import Fraction
from functools import lru_cache, partial
from itertools import groupby
from typing import Any
from urllib.parse import quote

import regex

from bonsai_run.errors import BonsaiError, Json, missing_extra

try:
    from jsonschema import Draft202012Validator as Standard
    from jsonschema import FormatChecker, ValidationError, validators
    from jsonschema.exceptions import best_match
except ImportError as error:
    raise missing_extra("a schema or a tool's parameters", "schema") from error

MAX_SECONDS = 5  # of processor time for one value
KEYWORDS = {*Standard.VALIDATORS, "then", "else", "minContains", "maxContains"}
_PIECE = regex.compile(r"\\u\{(\w+)\}|\\.|\[(?:\\.|[^\]\\])*+\]|.", regex.DOTALL)  # of a pattern
_IN_A_CLASS = {r"\d": "0-9", r"\w": "0-9A-Za-z_"}
_ALONE = {"$": r"\Z", "[^]": "(?s:.)", "[]": "(?!)"} | {rf"\{own}": rf"(?a:\{own})" for own in "dDwWbB"}
_DURATION = "[-+]?P(?=.)(#Y)?(#M)?(#W)?(#D)?(T(?=.)(#H)?(#M)?(#S)?)?".replace("#", "[0-9]+([.,][0-9]+)?")
_deadline: ContextVar[float] = ContextVar("deadline")
Errors = Iterator[ValidationError]


@lru_cache(1024)
def _compiled(pattern: str) -> regex.Pattern[str]:
    def translated(piece: regex.Match[str]) -> str:
        if piece[1]:
            return regex.escape(chr(int(piece[1], 16)))
        inside = regex.sub(r"\\.", lambda own: _IN_A_CLASS.get(own[0], own[0]), piece[0])
        return _ALONE.get(piece[0], inside)

    if regex.search(r"\{[0-9]{6}", pattern):  # compiling unrolls them
        raise ValueError("it repeats too often")
    return regex.compile(_PIECE.sub(translated, pattern))


def _seconds_left() -> float:
    if (left := _deadline.get() - time.thread_time()) <= 0:
        raise TimeoutError
    return left


def _matches(pattern: str, text: str) -> bool:
    return bool(_compiled(pattern).search(text, timeout=_seconds_left()))


def _pattern(validator: Any, pattern: str, value: Any, schema: Json) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Json, value: Any, schema: Json) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern in (own for own in patterns if _matches(own, key)):
            yield from validator.descend(value[key], patterns[pattern], path=key)


def _additional_properties(validator: Any, others: Any, value: Any, schema: Json) -> Errors:
    if isinstance(value, dict):
        patterns = schema.get("patternProperties", ())
        rest = {key: own for key, own in value.items() if not any(_matches(pattern, key) for pattern in patterns)}
        listed = {"properties": schema.get("properties", {})}
        yield from Standard.VALIDATORS["additionalProperties"](validator, others, rest, listed)


def _multiple_of(validator: Any, step: float, value: Any, schema: Json) -> Errors:
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _reference(*arguments: Any) -> Errors:
    _seconds_left()  # references can make the work exponential
    yield from Standard.VALIDATORS["$ref"](*arguments)


_OWN = {"pattern": _pattern, "multipleOf": _multiple_of, "$ref": _reference}
_OWN |= {"patternProperties": _pattern_properties, "additionalProperties": _additional_properties}
# 3.0 is no integer to most programs that read the result.
_TYPES = Standard.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
_Exact = validators.extend(Standard, _OWN, type_checker=_TYPES)  # type: ignore[no-untyped-call]
_META = Standard(Standard.META_SCHEMA)
_FORMATS = FormatChecker(())
_FORMATS.checkers.update(Standard.FORMAT_CHECKER.checkers)


def _is_iri(ascii_format: str, value: object) -> bool:
    """The library's own check takes over a second to import."""
    return not isinstance(value, str) or _FORMATS.conforms(quote(value, bytes(range(128))), ascii_format)


_FORMATS.checks("iri")(partial(_is_iri, "uri"))
_FORMATS.checks("iri-reference")(partial(_is_iri, "uri-reference"))


@_FORMATS.checks("duration")
def _is_duration(value: object) -> bool:
    """As in ISO 8601. The library's own check would slow the start of every run with a schema."""
    return not isinstance(value, str) or bool(regex.fullmatch(_DURATION, value))


class Validator:
    """For a schema from `read_schema`, which refers to nothing outside itself."""

    def __init__(self, whole: Json) -> None:
        self._inner = _Exact(whole, format_checker=_FORMATS)

    @staticmethod
    def check_part(part: Json, path: str, nested: tuple[str, ...]) -> None:
        """Refuses a keyword with the wrong kind of value. Those in `nested` hold schemas that have been checked."""

        def hollow(key: str, value: Any) -> Any:
            return {} if isinstance(value, dict) else [True] if value and isinstance(value, list) else value

        own = {key: hollow(key, value) if key in nested else value for key, value in part.items()}
        if error := best_match(_META.iter_errors(own)):
            raise BonsaiError(f"the schema is invalid: {error.absolute_path[0]!r} at {path}: {error.message[:200]}")
        for pattern in [part.get("pattern", ""), *part.get("patternProperties", ())]:
            try:
                _compiled(pattern)
            except (regex.error, ValueError, RecursionError, OverflowError) as error:
                raise BonsaiError(f"the schema is invalid: its pattern {pattern[:80]!r} at {path}: {error}") from error

    def errors(self, value: Any) -> list[ValidationError]:
        _deadline.set(time.thread_time() + MAX_SECONDS)
        try:
            return list(self._inner.iter_errors(value))
        except (TimeoutError, RecursionError) as error:
            raise BonsaiError(f"checking it by the schema never ends, or takes over {MAX_SECONDS} seconds") from error
        except Exception as error:  # the checkers of formats are many libraries, each with errors of its own
            raise BonsaiError(f"it cannot be checked ({error!s:.200})") from error

    def allows_member(self, key: str, value: Any) -> bool:
        """Whether an object may have it, whatever else that object lacks."""

        def blames(error: ValidationError) -> bool:
            options = groupby(error.context, lambda inner: inner.relative_schema_path[0])
            return bool(error.absolute_path) or (
                bool(error.context) and all(any(map(blames, own)) for _, own in options)
            )

        return not any(map(blames, self.errors({key: value})))

    def check(self, value: Any) -> None:
        if error := best_match(self.errors(value)):
            message = error.message if len(error.message) < 240 else f"{error.message[:100]} ... {error.message[-130:]}"
            raise BonsaiError(f"at {error.json_path[:200]}, {message}")
