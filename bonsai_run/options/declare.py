"""How an option is declared, and the types of value that options take.

One declaration gives an option's Python keyword, its flag, its key in a batch's line, its check
and its help. This module imports nothing heavy, so that `--help` is quick.
"""

import operator
import os
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, fields
from enum import StrEnum
from functools import cache
from numbers import Real
from typing import Any, Self

from bonsai_run.errors import Json, UsageError

ADAPTER_SCALES = (-1e6, 1e6)


@dataclass(frozen=True)
class ValueType:
    """The values that an option accepts."""

    description: str  # Completes the message "`name` must be ...".
    normalise: Callable[[Any], Any]  # Returns a value's one form, or raises if it does not fit.
    metavar: str = ""
    parsed_as: Any = str  # What the command line's text is converted to before that.

    @property
    def is_flag(self) -> bool:
        """True if the option takes no value on the command line."""
        return self.parsed_as is bool

    @property
    def is_repeatable(self) -> bool:
        """True if each use on the command line adds a value. Otherwise the last use wins."""
        return bool(self.parsed_as == list[str])


def whole_number(least: int, most: int | None = None) -> ValueType:
    def normalise(value: Any) -> int:
        if isinstance(value, bool):
            raise TypeError
        if isinstance(value, float) and value.is_integer():  # Tables export 3 as 3.0.
            value = int(value)
        number = operator.index(value)
        if number < least or (most is not None and number > most):
            raise ValueError
        return number

    upper_bound = "" if most is None else f" to {most}"
    return ValueType(f"a whole number from {least}{upper_bound}", normalise, "N", int)


def real_number(least: float, most: float) -> ValueType:
    def normalise(value: Any) -> float:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not (is_number and least <= value <= most):
            raise ValueError
        return float(value)

    return ValueType(f"a number from {least:g} to {most:g}", normalise, "X", float)


def one_of(*names: str) -> ValueType:
    def normalise(value: Any) -> str:
        name = str.lower(value)
        if name not in names:
            raise ValueError
        return name

    return ValueType(f"{', '.join(names[:-1])} or {names[-1]}", normalise, "|".join(names))


def _expect(value: Any, expected_class: Any) -> Any:
    if not isinstance(value, expected_class):
        raise TypeError
    return value


def instance_of(expected_class: Any, description: str, metavar: str = "") -> ValueType:
    return ValueType(description, lambda value: _expect(value, expected_class), metavar)


def is_list(value: Any) -> bool:
    """Returns whether a value can stand for a list: any iterable but text, bytes or a mapping."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | Mapping)


def _flag(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError
    return bool(value)


def _switch(value: Any) -> bool | None:
    return value if isinstance(value, bool) else {"on": True, "off": False, "auto": None}[value]


def _texts(value: Any) -> tuple[str, ...]:
    items = value if is_list(value) else [value]
    return tuple(_expect(item, str) for item in items)


def _object(value: Any) -> Json:
    return dict(_expect(value, Mapping))


def _objects(value: Any) -> tuple[Json, ...]:
    if not is_list(value):
        raise TypeError
    return tuple(_expect(item, dict) for item in value)


def _prompt(value: Any) -> str | list[Any]:
    if isinstance(value, str):
        return value
    if not is_list(value):
        raise TypeError
    items = list(value)
    if all(isinstance(item, dict) for item in items):
        return items
    return [operator.index(item) for item in items]


def _tool_choice(value: Any) -> str | Json:
    if value in ("auto", "none", "required"):
        return str(value)
    name = value.get("function", value)["name"] if isinstance(value, dict) else value
    return {"name": _expect(name, str)}


def _adapters(value: Any) -> tuple[tuple[str, float], ...]:
    items = value if is_list(value) else [value]
    pairs = (item if is_list(item) else (item, 1) for item in items)
    scale_type = real_number(*ADAPTER_SCALES)
    return tuple(
        (_expect(os.fspath(path), str), scale_type.normalise(scale)) for path, scale in pairs
    )


FLAG = ValueType("true or false", _flag, parsed_as=bool)
SWITCH = ValueType("on, off or auto (or true or false)", _switch, "on|off|auto")
TEXT = instance_of(str, "text", "TEXT")
SOURCE = instance_of(str, "source text", "TEXT")  # Unlike TEXT's, its file keeps its last newlines.
TEXTS = ValueType("a list of texts", _texts, "TEXT", list[str])
NAMES = ValueType("a list of names", _texts, "A,B")
OBJECT = ValueType("a JSON object", _object, "JSON", list[str])
OBJECTS = ValueType("a list of objects", _objects)
PATH = instance_of(str | os.PathLike, "a path", "FILE")
ADAPTERS = ValueType(
    "a path, or a list of paths and (path, scale) pairs", _adapters, "FILE", list[str]
)
CALLBACK = instance_of(Callable, "a function")
JSON = ValueType("any JSON value", lambda value: value, "JSON")
TOOL_CHOICE = ValueType("auto, none, required or a tool's name", _tool_choice, "NAME")
PROMPT = ValueType("text, token ids or a list of messages", _prompt)


class HelpGroup(StrEnum):
    """The headings of `--help`."""

    COMMAND = "Options"
    PROMPT = "Prompt"
    MODEL = "Model and device"
    LENGTH = "Length and thinking"
    SHAPE = "The shape of the answer"
    SAMPLING = "Sampling"
    JOBS = "Many prompts, and reuse"
    DRAFTS = "Speculation (the same text, sooner)"
    OUTPUT = "Output"


@dataclass(frozen=True)
class Option:
    """All that is declared about one option, but for its name and default."""

    type: ValueType
    flags: str = ""  # Separated by spaces. Messages use the first.
    help: str = ""  # An option without help is left out of `--help-all`.
    group: HelpGroup = HelpGroup.OUTPUT
    file_flags: str = ""  # Flags that name a file which holds the value.
    metavar: str = ""  # Replaces the type's.
    special_values: tuple[Any, ...] = ()  # Such as "auto", which is resolved before it is stored.

    def normalise(self, name: str, value: Any) -> Any:
        """Returns the value's one form, or raises a UsageError that names the option."""
        try:
            return self.type.normalise(value)
        except (ValueError, TypeError, KeyError) as error:
            accepted = " or ".join([self.type.description, *map(str, self.special_values)])
            raise UsageError(f"`{name}` must be {accepted}, not {value!r:.40}") from error

    def is_special(self, value: Any) -> bool:
        return isinstance(value, str | int) and value in self.special_values


def option(default: Any, *arguments: Any, **keywords: Any) -> Any:
    """Declares a dataclass's field as an option. The other arguments are those of `Option`."""
    return field(default=default, metadata={"option": Option(*arguments, **keywords)})


@cache
def _declared_options(owner: Any) -> dict[str, Option]:
    return {entry.name: entry.metadata["option"] for entry in fields(owner) if entry.metadata}


def options_of(*owners: Any) -> dict[str, Option]:
    """Returns the options that these dataclasses declare, by name."""
    options: dict[str, Option] = {}
    for owner in owners:
        options |= _declared_options(owner)
    return options


def normalise_keywords(keywords: Mapping[str, Any], *owners: Any) -> Json:
    """Checks and normalises keywords for these dataclasses. A keyword that is None is dropped."""
    options = options_of(*owners)
    normalised: Json = {}
    for name, value in keywords.items():
        if name not in options:
            raise UsageError(f"there is no option {name!r}")
        if options[name].is_special(value):
            normalised[name] = value
        elif value is not None:
            normalised[name] = options[name].normalise(name, value)
    return normalised


class Declared:
    """The base of a frozen dataclass whose fields are options. It checks and normalises them."""

    def __post_init__(self) -> None:
        self._normalise(vars(self))
        self._check()

    def _normalise(self, values: Json) -> None:
        options = options_of(type(self))
        for name, value in values.items():
            if name in options and value is not (default := getattr(type(self), name)):
                normalised = default if value is None else options[name].normalise(name, value)
                object.__setattr__(self, name, normalised)

    def _check(self) -> None:
        """Raises a UsageError if options that are each of the right type do not go together."""

    def changed(self, **changes: Any) -> Self:
        """Returns a copy with these changes. It is far quicker than `dataclasses.replace`.

        That would normalise every option again, for each of a job's items.
        """
        assert changes.keys() <= vars(self).keys()
        result = copy(self)
        vars(result).update(changes)
        result._normalise(changes)
        result._check()
        return result

    def non_defaults(self) -> Json:
        """Returns the options whose values differ from their defaults."""
        values = {name: getattr(self, name) for name in options_of(type(self))}
        return {name: value for name, value in values.items() if value != getattr(type(self), name)}

    @classmethod
    def from_given(cls, given: Json, **overrides: Any) -> Self:
        """Builds an instance from those of a command line's options that this class declares."""
        values = {name: given[name] for name in options_of(cls) if name in given}
        return cls(**values | overrides)
