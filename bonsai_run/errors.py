"""The failures and warnings that a user can act on, and the checks of text and JSON.

A message names the cause and the remedy. It names an option by its Python keyword in backticks,
as in `max_tokens` or `device=cpu`, and the command respells that as the flag.
"""

import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

MAX_CHARACTERS = 4 << 20  # 16 for each token of the largest context
MAX_JSON_NESTING = 48
_MIN_MISSPELT = 6  # letters
Json = dict[str, Any]
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # Bytes that did not decode have become surrogates.


class BonsaiError(Exception):
    """An expected failure, whose message is meant for the user."""


class UsageError(BonsaiError):
    """The options make no sense, alone or together. The command exits with status 2."""


class NoGpuError(BonsaiError):
    """No GPU can be used for this model. The CPU still can."""


class OutOfMemoryError(BonsaiError):
    """The GPU has too little free memory."""


class PinnedMemoryError(BonsaiError):
    """The system allows no more pinned memory, which is host memory that the GPU can address."""


class NotTernaryError(BonsaiError):
    """An upload met the fourth code in weights that its plan had presumed to be ternary."""


class GpuFaultError(BonsaiError):
    """A kernel or the driver has failed, and this process cannot use the GPU any more."""


class NotFiniteError(BonsaiError):
    """The model's logits hold NaN or infinity."""

    def __init__(self) -> None:
        super().__init__(
            "the model's logits are not finite; the file is probably damaged, so download it again"
        )


class BonsaiWarning(UserWarning):
    """Something that the user should know, although the run goes on."""


class LoadWarning(BonsaiWarning):
    """A warning about how the model was loaded. A kept model repeats it to each later call."""


def message_of(error: BaseException) -> str:
    """Returns the one line that tells a user of any exception."""
    if isinstance(error, BonsaiError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename or 'input or output'}: {error.strerror}"
    if isinstance(error, MemoryError):
        return "the machine ran out of memory; lower `context`, or use a smaller model"
    return f"unexpected {error!r:.300}"


def cause_of(error: BaseException) -> str:
    """Returns an error's text, without the number and file name that an OSError adds."""
    return str(getattr(error, "strerror", None) or error)


def warn(message: str, category: type[BonsaiWarning] = BonsaiWarning) -> None:
    warnings.warn(message, category, stacklevel=2)


@contextmanager
def about(subject: object, caught: type[Exception] = BonsaiError) -> Iterator[None]:
    """Raises errors of the `caught` class again as a BonsaiError that starts with `subject`.

    A broken pipe passes unchanged, because a reader that has gone is no failure.
    """
    try:
        yield
    except caught as error:
        if isinstance(error, BrokenPipeError):
            raise
        raise BonsaiError(f"{subject}: {cause_of(error)}") from error


def check_text(text: str, what: str) -> str:
    """Returns the text, or refuses it if it is too long or holds bytes that are not text."""
    if len(text) > MAX_CHARACTERS:
        raise BonsaiError(f"{what} is over the limit of {MAX_CHARACTERS:,} characters; split it")
    bad = _NOT_TEXT.search(text)
    if not bad:
        return text
    line = text.count("\n", 0, bad.start()) + 1
    if bad[0] == "\0":
        remedy = "save it as UTF-8 text"
    else:
        remedy = "convert it, as with `iconv -f latin1 -t utf-8`"
    raise BonsaiError(f"{what} holds bytes that are not text in line {line}; {remedy}")


def _members_of(values: list[Any]) -> list[Any]:
    """Returns all that lies one level inside these JSON values."""
    members: list[Any] = []
    for value in values:
        if isinstance(value, dict):
            members += value.values()
        elif isinstance(value, list | tuple):
            members += value
    return members


def check_json(value: Any, what: str, max_characters: int = MAX_CHARACTERS) -> None:
    """Refuses a value that is not plain JSON, is nested too deeply or is too large."""
    level = [value]
    for _ in range(MAX_JSON_NESTING + 1):
        level = _members_of(level)
        if len(level) > max_characters:
            break
    if level:
        raise BonsaiError(
            f"{what} is over the limit of {MAX_JSON_NESTING} levels of nesting, or far too large"
        )
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise BonsaiError(f"{what} must be plain JSON values ({error})") from error
    if len(text) > max_characters:
        raise BonsaiError(f"{what} is over the limit of {max_characters:,} characters")


def _finite_number(digits: str, float_class: Callable[[str], float] = float) -> float:
    value = float_class(digits)
    if not math.isfinite(value):
        raise ValueError(f"{digits[:20]} is no finite number")
    return value


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> Json:
    result: Json = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"it has the key {json.dumps(key[:40])} twice")
        result[key] = value
    return result


def parse_json(
    text: str, what: str, strict: bool = True, float_class: Callable[[str], float] = float
) -> Any:
    """Parses JSON, and refuses repeated keys and numbers that are not finite.

    Unless `strict` is set, strings may hold control characters.
    """
    try:
        return json.loads(
            text,
            parse_float=partial(_finite_number, float_class=float_class),
            parse_constant=_finite_number,
            object_pairs_hook=_object_with_unique_keys,
            strict=strict,
        )
    except (ValueError, RecursionError) as error:
        remedy = "; `jq -s` joins several values into a list" if "Extra data" in str(error) else ""
        raise BonsaiError(f"{what} is not JSON ({error}){remedy}") from error


def _is_one_edit_apart(first: str, second: str) -> bool:
    """Returns whether one letter was added, dropped, changed or swapped with its neighbour."""
    same = len(os.path.commonprefix([first, second]))  # noqa: RUF071
    one, other = first[same:], second[same:]
    is_swap = one[:2] == other[1::-1] and one[2:] == other[2:]
    return is_swap or one[1:] in (other, other[1:]) or one == other[1:]


def near_miss(key: str, names: Iterable[str]) -> str | None:
    """Returns the name that a key misspells, if any. Short names are too alike for a typo."""

    def letters(text: str) -> str:
        return re.sub("[-_ ]", "", text.lower())

    given = letters(key)
    by_letters = {letters(name): name for name in names}
    close = (
        name
        for each, name in by_letters.items()
        if len(each) >= _MIN_MISSPELT and _is_one_edit_apart(given, each)
    )
    return by_letters.get(given) or next(close, None)


def missing_extra(feature: str, extra: str, error: ImportError) -> BonsaiError:
    """Returns the error for a feature whose optional packages could not be imported."""
    if not isinstance(error, ModuleNotFoundError):
        return BonsaiError(
            f"{feature} needs a library that is installed but fails to load: {error}"
        )
    ways = f'`pip install ".[{extra}]"` or `uv tool install --reinstall ".[{extra}]"`'
    return BonsaiError(f"{feature} needs the `{extra}` extra: in the checkout, run {ways}")
