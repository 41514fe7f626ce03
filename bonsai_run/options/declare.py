"""How an option is declared. One declaration gives its Python keyword, its flag, its key in a batch's line, its check
and its help. Imports nothing heavy, for `--help`.

Messages name options by their keywords, as `max_tokens` or `device=cpu`. The command respells those as flags.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import StrEnum
from functools import cache
from typing import Any, Self

from bonsai_run.errors import Json, UsageError
from bonsai_run.options.kinds import Kind


class Group(StrEnum):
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
    kind: Kind
    flags: str = ""  # that take its value; the first is the one that messages use
    help: str = ""
    group: Group = Group.OUTPUT
    from_file: str = ""  # flags that take a file with its value
    metavar: str = ""
    keys: tuple[str, ...] = ()  # its other names in a batch's line
    also: tuple[Any, ...] = ()  # values that a keyword may have, and that are resolved before the field gets one

    def check(self, name: str, value: Any) -> Any:
        try:
            return self.kind.tidy(value)
        except (ValueError, TypeError, KeyError) as error:
            rule = " or ".join([self.kind.rule, *map(str, self.also)])
            raise UsageError(f"`{name}` must be {rule}, not {value!r:.40}") from error


def option(default: Any, *arguments: Any, **keywords: Any) -> Any:
    """A field of a dataclass, with the arguments of an `Option`."""
    return field(default=default, metadata={"option": Option(*arguments, **keywords)})


@cache
def _options_of(owner: Any) -> dict[str, Option]:
    return {own.name: own.metadata["option"] for own in fields(owner)}


def options_of(*owners: Any) -> dict[str, Option]:
    return {name: own for owner in owners for name, own in _options_of(owner).items()}


def check_keywords(keywords: Mapping[str, Any], *owners: Any) -> Json:
    """Tidies keywords for these dataclasses. None is as good as no keyword."""
    options, checked = options_of(*owners), {}
    for name, value in keywords.items():
        if name not in options:
            raise UsageError(f"there is no option {name!r}")
        if isinstance(value, str | int) and value in options[name].also:
            checked[name] = value
        elif value is not None:
            checked[name] = options[name].check(name, value)
    return checked


class Declared:
    """The base of a frozen dataclass whose fields are options. It checks and tidies them."""

    def __post_init__(self) -> None:
        for name, own in options_of(type(self)).items():
            value, default = getattr(self, name), getattr(type(self), name)
            if value is not default:
                object.__setattr__(self, name, default if value is None else own.check(name, value))

    def changed(self) -> Json:
        """The options that do not have their defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(type(self), name)}

    @classmethod
    def among(cls, given: Json, **others: Any) -> Self:
        """From those of its fields that are among the given options."""
        return cls(**{name: given[name] for name in options_of(cls) if name in given} | others)
