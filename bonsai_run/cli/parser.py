"""Turns a command line into checked values, and the keywords in a message into flags."""

import os
import re
from collections import deque
from collections.abc import Container, Mapping
from contextlib import suppress
from functools import cache
from inspect import Parameter, Signature
from typing import Annotated, Any, NamedTuple

from bonsai_run.cli.commands import MAIN, SCALED_FILE, Command
from bonsai_run.errors import Json, UsageError, about, parse_json, warn
from bonsai_run.options.declare import (
    ADAPTER_SCALES,
    ADAPTERS,
    NAMES,
    OBJECT,
    PATH,
    Option,
    real_number,
)
from bonsai_run.system import expand_home, expand_wildcards

_FLASH_ATTENTION_FLAGS = ("-fa", "--flash-attn")  # llama.cpp takes these with or without a value.


_KEYWORD = re.compile(r"`(\w+)(?:=([^`]+))?`")
_INPUT_OPTIONS = ("batch", "lines", "rows", "each_from", "file")


def command_named(word: str) -> Command:
    """Returns the subcommand that a word names, or else the main command."""
    if word == MAIN.name or word.startswith("-"):
        return MAIN
    from bonsai_run.cli.subcommands import COMMANDS

    return COMMANDS.get(word, MAIN)


def keywords_in(users_text: str) -> set[str]:
    """Returns the keywords in backticks in a user's text, which a message must not respell."""
    return {match[1] for match in _KEYWORD.finditer(users_text)} & MAIN.options.keys()


def without_foreign_advice(message: str, command: Command, except_for: Container[str]) -> str:
    """Drops the clauses of a message that advise an option which this command does not take."""
    spellings = {flag for each in command.options.values() for flag in each.flags.split()}

    def is_taken(name: str) -> bool:
        if name not in MAIN.options or name in command.options or name in except_for:
            return True
        return name == "context" and "-c" in spellings

    cause, *parts = re.split("(; |, or )", message)
    kept = cause
    needs_semicolon = False
    for separator, clause in zip(parts[::2], parts[1::2], strict=True):
        needs_semicolon |= separator == "; "
        if all(is_taken(match[1]) for match in _KEYWORD.finditer(clause)):
            kept += ("; " if needs_semicolon else separator) + clause
            needs_semicolon = False
    return kept


def file_key(name: str) -> str:
    """Returns the key under which `CommandLine.parse` gives the files of an option's value."""
    return f"{name}_file"


def with_flags(
    message: str, options: Mapping[str, Option] = MAIN.options, except_for: Container[str] = ()
) -> str:
    """Respells the keywords in a message: `max_tokens` as -n, and `device=cpu` as --device cpu."""

    def respell(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name == "engine":  # Each engine has a flag of its own.
            name = value
        if name not in options or name in except_for:
            return match[0]
        declared = options[name]
        flags = (declared.flags or declared.file_flags).split()
        if not flags:
            return match[0]
        return f"{flags[0]} {value}" if value and not declared.type.is_flag else flags[0]

    return _KEYWORD.sub(respell, message)


class _Parameter(NamedTuple):
    """What Typer is told of an option, or of the flags that name its file."""

    name: str
    flags: list[str]
    takes_value: bool


def _parameters_of(command: Command) -> list[_Parameter]:
    parameters = []
    for name, declared in command.options.items():
        if declared.flags:
            parameters.append(_Parameter(name, declared.flags.split(), not declared.type.is_flag))
        if declared.file_flags:
            parameters.append(_Parameter(file_key(name), declared.file_flags.split(), True))
    return parameters


@cache
def _typer_command(command_name: str) -> Any:
    import typer

    def declare_options(**values: Any) -> None:
        """Typer reads this function's signature, and never calls it."""

    parameters = []
    for name, flags, takes_value in _parameters_of(command_named(command_name)):
        annotation: Any = Annotated[list[str] | None if takes_value else bool, typer.Option(*flags)]
        parameters.append(
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        )
    declare_options.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    declare_options.__annotations__ = {each.name: each.annotation for each in parameters}
    app = typer.Typer(add_completion=False)
    app.command(add_help_option=False)(declare_options)
    return typer.main.get_command(app)


def _explained(error: Any, command_name: str) -> str:
    """Returns the message for an error of Typer's. A keyword given as a flag names its flag."""
    from bonsai_run.options.batch_line import OPTION_OF_KEY

    given = str(getattr(error, "option_name", ""))
    name = OPTION_OF_KEY.get(given.lstrip("-").replace("-", "_"), "")
    declared = command_named(command_name).options.get(name)
    flags = (declared.flags or declared.file_flags).split() if declared else []
    if flags and given not in flags:
        return f"there is no option {given}; use {flags[0]}"
    return f"{error.format_message()} (see --help)"


def parse_with_typer(command_name: str, words: list[str]) -> tuple[Json, list[str]]:
    """Returns all values of each option as text, and the words that belong to no option.

    Only Typer's parser is used. Its full path would go on to convert the values, and for that it
    imports Pydantic, which costs 0.1 s.
    """
    command = _typer_command(command_name)
    try:
        values, arguments, _ = command.make_parser(command.context_class(command)).parse_args(words)
    except Exception as error:  # Typer does not export the class of its usage errors.
        if not hasattr(error, "format_message"):
            raise
        raise UsageError(_explained(error, command_name)) from error
    return values, arguments


def last_file(flag: str, names: list[str]) -> str:
    """Returns the last of an option's files, with a warning if that drops others."""
    if len(names) > 1:
        warn(f"{flag} is given {len(names)} times, and only the last counts")
    return names[-1]


def _only_file(flag: str, names: list[str]) -> str:
    """Returns an input's one file. Taking the last of several would lose the others' text."""
    if len(set(names)) > 1:
        raise UsageError(f"{flag} takes one file, but is given {len(names)}; join them first")
    return names[0]


def _adapter(text: str, is_scaled: bool) -> tuple[str, float]:
    if not is_scaled:
        return expand_home(text), 1
    path, _, scale = text.rpartition(":")  # A path may hold colons too.
    with suppress(ValueError):
        if path:
            return expand_home(path), real_number(*ADAPTER_SCALES).normalise(float(scale))
    raise UsageError(f"--lora-scaled takes {SCALED_FILE}, such as tuned.gguf:0.5, not {text!r}")


def _adapters(texts: list[str], is_scaled: bool) -> list[tuple[str, float]]:
    """Reads comma lists of adapters. As in llama.cpp, quotes keep a comma in a name."""
    import csv

    with about("a list of adapters", csv.Error):
        items = [item for text in texts for item in next(csv.reader([text])) or [""]]
    if not all(items):
        raise UsageError("an adapter's file name is empty")
    return [_adapter(item, is_scaled) for item in items]


def _convert(name: str, declared: Option, texts: list[str]) -> Any:
    """Turns all uses of an option into one value, which has yet to be normalised."""
    value_type, flag = declared.type, declared.flags.split()[0]
    if value_type is ADAPTERS:
        return _adapters(texts, is_scaled=declared.metavar == SCALED_FILE)
    if (declared.metavar or value_type.metavar).startswith("FILE"):
        paths = [expand_home(text) for text in texts]
        if value_type is not PATH:
            return paths
        return _only_file(flag, paths) if name in _INPUT_OPTIONS else last_file(flag, paths)
    # Whatever the locale could not decode is taken as UTF-8.
    texts = [
        text.encode(errors="surrogateescape").decode(errors="surrogateescape") for text in texts
    ]
    if value_type is OBJECT:
        merged: Json = {}
        for text in texts:
            merged |= declared.normalise(name, parse_json(text, f"`{name}`"))
        return merged
    if value_type.is_repeatable:
        return texts
    text = last_file(flag, texts) if value_type.metavar.startswith("REPO") else texts[-1]
    if value_type is NAMES:
        return text.split(",")
    with suppress(ValueError):  # Text that does not convert may still be a value such as "auto".
        return value_type.parsed_as(text)
    return text


def _take_file_list(unread: deque[str]) -> list[str]:
    """Takes the files of `--each`: all words up to the next option, and all after `--`."""
    names = []
    while unread and (unread[0] == "-" or not unread[0].startswith("-")):
        names.append(unread.popleft())
    if unread and unread[0] == "--":
        unread.popleft()
        names += unread
        unread.clear()
    if not names:
        raise UsageError("--each needs some files")
    if "-" in names:
        raise UsageError(
            "--each takes no stdin; use `--each-from -` for a list of names, or `-f -` for one text"
        )
    return [file for name in names for file in expand_wildcards(name)]


class CommandLine:
    """A command's words. Making one scans them once, and rewrites what Typer would misread."""

    def __init__(self, command: Command, words: list[str]) -> None:
        self.command = command
        self.words: list[str] = []
        self.option_names: set[str] = set()  # The options that the words appear to give.
        self._by_flag = {flag: each for each in _parameters_of(command) for flag in each.flags}
        unread = deque(words)
        while unread:
            self._scan(unread.popleft(), unread)

    def _scan(self, word: str, unread: deque[str]) -> None:
        """Takes one word that is no option's value, and any values that follow it."""
        parameter = self._by_flag.get(word.partition("=")[0].rstrip("0123456789"))
        if parameter:
            self.option_names.add(parameter.name)
        has_value = bool(unread) and not unread[0].startswith("-")
        if parameter and word == "--each":
            self.words += [f"--each={name}" for name in _take_file_list(unread)]
        elif not (parameter and word in _FLASH_ATTENTION_FLAGS and not has_value):
            self.words.append(word)
            if self._takes_next_word(word) and unread:
                self.words.append(unread.popleft())

    def _takes_next_word(self, word: str) -> bool:
        if word in self._by_flag:
            return self._by_flag[word].takes_value
        if not re.fullmatch("-[a-z][a-z-]+", word):
            return False
        # This must be a cluster such as -qp. Typer would read llama.cpp's -mli as `-m li`.
        *switches, last = (self._by_flag.get(f"-{letter}") for letter in word[1:])
        if not last or not all(switch and not switch.takes_value for switch in switches):
            raise UsageError(f"there is no option {word[:40]} (see --help-all)")
        return last.takes_value

    @property
    def may_keep_model(self) -> bool:
        return "keep_alive" in self.option_names or bool(os.environ.get("BONSAI_KEEP_ALIVE"))

    def _split(self) -> tuple[Json, list[str]]:
        # Importing Typer would be a third of a call to a kept model, so its daemon parses.
        if self.may_keep_model:
            from bonsai_run.daemon.protocol import ParseWords
            from bonsai_run.daemon.transport import parse_remotely

            parsed = parse_remotely(ParseWords(self.command.name, self.words))
            if parsed:
                return parsed
        return parse_with_typer(self.command.name, self.words)

    def _check_arguments(self, arguments: list[str]) -> None:
        if arguments and self.command is MAIN and command_named(arguments[0]) is not MAIN:
            raise UsageError(
                f"put the options after the command: bonsai-run {arguments[0]} -m FILE"
            )
        surplus = arguments[1:] if self.command.argument else arguments
        if surplus:
            raise UsageError(
                f"{surplus[0][:40]!r} is no command or option; "
                'a prompt goes after -p, in quotes: -p "text"'
            )

    def parse(self) -> Json:
        """Returns the normalised value of each option that was given, by the option's name.

        Files that hold an option's value come as a list under its `file_key`. The command's
        argument comes as a list under "argument".
        """
        given, arguments = self._split()
        if "lora_scaled" in given:  # It is checked first, because `FILE SCALE` leaves a word over.
            _adapters(given["lora_scaled"], is_scaled=True)
        self._check_arguments(arguments)
        given["argument"] = arguments
        for name, declared in self.command.options.items():
            if name in given and not declared.type.is_flag:
                value = _convert(name, declared, given[name])
                try:
                    is_special = declared.is_special(value)
                    given[name] = value if is_special else declared.normalise(name, value)
                except UsageError as error:
                    raise UsageError(with_flags(str(error), self.command.options)) from error
            if file_key(name) in given:
                files = [expand_home(file) for file in given[file_key(name)]]
                if not declared.type.is_repeatable:
                    files = [_only_file(declared.file_flags.split()[0], files)]
                given[file_key(name)] = files
        return given
