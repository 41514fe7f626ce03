"""Validates a finished value against a whole schema, through `jsonschema`.

Unlike that library alone, it reads patterns as JavaScript does, and tests multiples exactly.
"""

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
from bonsai_run.text.shortest import check_shortest, unrolled_length

try:
    from jsonschema import Draft202012Validator as Standard
    from jsonschema import FormatChecker, ValidationError, validators
    from jsonschema.exceptions import best_match
except ImportError as error:
    raise missing_extra("a schema or a tool's parameters", "schema", error) from error

MAX_SECONDS = 5  # of processor time, for one value
KEYWORDS = {*Standard.VALIDATORS, "then", "else", "minContains", "maxContains"}

# A pattern's pieces: a code point in braces, an escape, a class, or one character.
_PATTERN_PIECE = regex.compile(r"\\u\{(\w+)\}|\\.|\[(?:\\.|[^\]\\])*+\]|.", regex.DOTALL)
# JavaScript's meanings in the spelling of `regex`, for whole pieces and inside a class.
_PIECE_TRANSLATIONS = {
    "$": r"\Z",
    "[^]": "(?s:.)",
    "[]": "(?!)",
    **{rf"\{letter}": rf"(?a:\{letter})" for letter in "dDwWbB"},
}
_CLASS_TRANSLATIONS = {r"\d": "0-9", r"\w": "0-9A-Za-z_"}
_DURATION_FORM = "[-+]?P(?=.)(#Y)?(#M)?(#W)?(#D)?(T(?=.)(#H)?(#M)?(#S)?)?"
_DURATION = _DURATION_FORM.replace("#", "[0-9]+([.,][0-9]+)?")

_deadline: ContextVar[float] = ContextVar("deadline")
Errors = Iterator[ValidationError]


def _translate_piece(piece: regex.Match[str]) -> str:
    if piece[1]:
        return regex.escape(chr(int(piece[1], 16)))
    if piece[0] in _PIECE_TRANSLATIONS:
        return _PIECE_TRANSLATIONS[piece[0]]
    return regex.sub(r"\\.", lambda escape: _CLASS_TRANSLATIONS.get(escape[0], escape[0]), piece[0])


@lru_cache(1024)
def _compile_pattern(pattern: str) -> regex.Pattern[str]:
    check_shortest(unrolled_length(pattern) - len(pattern), "a pattern")
    return regex.compile(_PATTERN_PIECE.sub(_translate_piece, pattern))


def _seconds_left() -> float:
    left = _deadline.get() - time.thread_time()
    if left <= 0:
        raise TimeoutError
    return left


def _matches(pattern: str, text: str) -> bool:
    return bool(_compile_pattern(pattern).search(text, timeout=_seconds_left()))


# The next five functions replace the library's own for the keyword of the same name.


def _pattern(validator: Any, pattern: str, value: Any, schema: Json) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Json, value: Any, schema: Json) -> Errors:
    if not isinstance(value, dict):
        return
    for key, member in value.items():
        for pattern, subschema in patterns.items():
            if _matches(pattern, key):
                yield from validator.descend(member, subschema, path=key)


def _additional_properties(validator: Any, subschema: Any, value: Any, schema: Json) -> Errors:
    if not isinstance(value, dict):
        return
    patterns = schema.get("patternProperties", ())
    unmatched = {
        key: member
        for key, member in value.items()
        if not any(_matches(pattern, key) for pattern in patterns)
    }
    listed = {"properties": schema.get("properties", {})}
    yield from Standard.VALIDATORS["additionalProperties"](validator, subschema, unmatched, listed)


def _multiple_of(validator: Any, step: float, value: Any, schema: Json) -> Errors:
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _ref(*arguments: Any) -> Errors:
    _seconds_left()  # References can make the work exponential.
    yield from Standard.VALIDATORS["$ref"](*arguments)


_ExactValidator = validators.extend(  # type: ignore[no-untyped-call]
    Standard,
    {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "multipleOf": _multiple_of,
        "$ref": _ref,
    },
    # To most programs that read the result, 3.0 is no integer.
    type_checker=Standard.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int),
)
_META_VALIDATOR = Standard(Standard.META_SCHEMA)
_FORMATS = FormatChecker(())
_FORMATS.checkers.update(Standard.FORMAT_CHECKER.checkers)


def _is_iri(ascii_format: str, value: object) -> bool:
    """Checks an IRI as the URI that it maps to. The library's check takes over 1 s to import."""
    if not isinstance(value, str):
        return True
    return _FORMATS.conforms(quote(value, safe=bytes(range(128))), ascii_format)


_FORMATS.checks("iri")(partial(_is_iri, "uri"))
_FORMATS.checks("iri-reference")(partial(_is_iri, "uri-reference"))


@_FORMATS.checks("duration")
def _is_duration(value: object) -> bool:
    """Checks an ISO 8601 duration. The library's check would slow the start of every such run."""
    return not isinstance(value, str) or bool(regex.fullmatch(_DURATION, value))


def _placeholder_for(subschemas: Any) -> Any:
    if isinstance(subschemas, dict):
        return {}
    return [True] if subschemas and isinstance(subschemas, list) else subschemas


def check_keywords(part: Json, path: str, nesting_keywords: tuple[str, ...]) -> None:
    """Refuses a subschema in which a keyword has the wrong kind of value.

    The schemas under `nesting_keywords` have been checked already, so they are not visited again.
    """
    shallow = {
        key: _placeholder_for(value) if key in nesting_keywords else value
        for key, value in part.items()
    }
    problem = best_match(_META_VALIDATOR.iter_errors(shallow))
    if problem:
        keyword = problem.absolute_path[0]
        raise BonsaiError(f"the schema is invalid: {keyword!r} at {path}: {problem.message[:200]}")
    for pattern in [part.get("pattern", ""), *part.get("patternProperties", ())]:
        try:
            _compile_pattern(pattern)
        except (regex.error, ValueError, RecursionError, OverflowError) as error:
            raise BonsaiError(
                f"the schema is invalid: its pattern {pattern[:80]!r} at {path}: {error}"
            ) from error


def _blames_a_member(error: ValidationError) -> bool:
    """Returns whether an error lies in a member of the object, under every alternative."""
    if error.absolute_path:
        return True
    alternatives = groupby(error.context, lambda cause: cause.relative_schema_path[0])
    return bool(error.context) and all(
        any(map(_blames_a_member, causes)) for _, causes in alternatives
    )


class Validator:
    """Validates values against a flattened schema, which refers to nothing outside itself."""

    def __init__(self, schema: Json) -> None:
        self._validator = _ExactValidator(schema, format_checker=_FORMATS)

    def errors(self, value: Any) -> list[ValidationError]:
        _deadline.set(time.thread_time() + MAX_SECONDS)
        try:
            return list(self._validator.iter_errors(value))
        except (TimeoutError, RecursionError) as error:
            raise BonsaiError(
                f"checking it by the schema never ends, or takes over {MAX_SECONDS} seconds"
            ) from error
        except Exception as error:  # Many libraries check the formats, each with its own errors.
            raise BonsaiError(f"it cannot be checked ({error!s:.200})") from error

    def allows_member(self, key: str, value: Any) -> bool:
        """Returns whether an object may have this member, whatever else the object lacks."""
        return not any(map(_blames_a_member, self.errors({key: value})))

    def validate(self, value: Any) -> None:
        """Raises BonsaiError with the most telling error, if the value has any."""
        error = best_match(self.errors(value))
        if not error:
            return
        message = error.message
        if len(message) >= 240:
            message = f"{message[:100]} ... {message[-130:]}"
        raise BonsaiError(f"at {error.json_path[:200]}, {message}")
