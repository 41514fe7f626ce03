"""The kinds of value that options take."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from bonsai_run.errors import Json


@dataclass(frozen=True)
class Kind:
    """`tidy` gives a value its one form, or raises ValueError or TypeError if it is not what `rule` says."""

    rule: str
    tidy: Callable[[Any], Any]
    metavar: str = ""
    typed: Any = str  # what the command line's parser makes of it


def _only(value: Any, holds: object) -> Any:
    if not holds:
        raise ValueError
    return value


def whole(least: int, most: int | None = None) -> Kind:
    def tidy(value: Any) -> int:
        # Tables export 3 as 3.0.
        number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
        return int(_only(number, not isinstance(value, bool) and least <= number <= (most or number)))

    return Kind(f"a whole number from {least}{f' to {most}' if most else ''}", tidy, "N", int)


def number(least: float, most: float) -> Kind:
    def tidy(value: Any) -> float:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        return float(_only(value, is_number and least <= value <= most))

    return Kind(f"a number from {least:g} to {most:g}", tidy, "X", float)


def one_of(*names: str) -> Kind:
    rule = f"{', '.join(names[:-1])} or {names[-1]}"
    return Kind(rule, lambda value: _only(str.lower(value), str.lower(value) in names), "|".join(names))


def instance_of(kind: Any, rule: str, metavar: str = "") -> Kind:
    return Kind(rule, lambda value: _only(value, isinstance(value, kind)), metavar)


def is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | Mapping)


def _texts(value: Any) -> tuple[str, ...]:
    """One text stands for a list of it."""
    return tuple(_only(item, isinstance(item, str)) for item in (value if is_list(value) else [value]))


def _objects(value: Any) -> tuple[Json, ...]:
    return tuple(_only(item, isinstance(item, dict)) for item in _only(value, is_list(value)))


def _prompt(value: Any) -> str | list[Any]:
    if isinstance(value, str):
        return value
    items: list[Any] = list(value) if is_list(value) else [None]
    return items if all(isinstance(item, dict) for item in items) else list(map(operator.index, items))


def _switch(value: Any) -> bool | None:
    return value if isinstance(value, bool) else {"on": True, "off": False, "auto": None}[value]


def _tool_choice(value: Any) -> str | Json:
    if isinstance(value, dict):
        return {"name": TEXT.tidy(value.get("function", value)["name"])}
    return value if value in ("auto", "none", "required") else {"name": TEXT.tidy(value)}


FLAG = Kind("true or false", lambda value: bool(_only(value, value in (True, False))), typed=bool)
SWITCH = Kind("on, off or auto (or true or false)", _switch, "on|off|auto")
TEXT = instance_of(str, "text", "TEXT")
SOURCE = instance_of(str, "source text", "TEXT")  # unlike TEXT, its file keeps its last newlines
TEXTS = Kind("a list of texts", _texts, "TEXT", list[str])
NAMES = Kind("a list of names", _texts, "A,B")
OBJECT = Kind("a JSON object", lambda value: dict(_only(value, isinstance(value, Mapping))), "JSON", list[str])
OBJECTS = Kind("a list of objects", _objects)
PATH = instance_of(str | os.PathLike, "a path", "FILE")
CALLBACK = Kind("a function", lambda value: _only(value, callable(value)))
JSON = Kind("any JSON value", lambda value: value, "JSON")
TOOL_CHOICE = Kind("auto, none, required or a tool's name", _tool_choice, "NAME")
PROMPT = Kind("text, token ids or a list of messages", _prompt)
