"""From a command line to checked values, through Typer; and from a message's keywords to flags."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from inspect import Parameter, Signature
from typing import Annotated, Any

from bonsai_run.cli.commands import COMMANDS, MAIN, Command
from bonsai_run.errors import BonsaiError, Json, UsageError, parse_json, warn
from bonsai_run.options.declare import Option
from bonsai_run.options.kinds import NAMES, OBJECT, PATH

FILE_OF = "{}_file"  # the name under which an option's file arrives


def spell(message: str, options: Mapping[str, Option] = MAIN.options) -> str:
    """Writes `max_tokens` as -n, and `device=cpu` as --device cpu."""

    def flag(match: re.Match[str]) -> str:
        if not (own := options.get(match[2] if match[1] == "engine" else match[1])):
            return match[0]
        flags = (own.flags or own.from_file).split()
        return " ".join(flags[:1] + ([match[2]] if match[2] and own.kind.typed is not bool else [])) or match[0]

    return re.sub(r"`(\w+)(?:=([^`]+))?`", flag, message)


def _with_lists_spelled_out(words: list[str], takes_value: dict[str, bool]) -> Iterator[str]:
    """`--each` takes all words up to the next option, or all after `--`. A name may start with a dash."""
    is_listing = is_value = is_literal = False
    for word in words:
        is_option = word[:1] == "-" != word and not os.path.lexists(word)
        if is_listing and not is_literal and not is_option and word in takes_value:
            raise UsageError(f"{word} is both an option and a file; write ./{word}, or end with --each -- FILE...")
        if is_listing and word == "--" and not is_literal:
            is_literal = True
        elif is_listing and (is_literal or not is_option):
            yield f"--each={word}"
            is_value = False
        elif is_listing and is_value:
            break
        elif word == "--each" and word in takes_value and not is_value:
            is_listing = is_value = True
        else:
            is_listing = False
            is_value = not is_value and takes_value.get(word, False) and word not in ("-fa", "--flash-attn")
            yield word
    if is_listing and is_value:
        raise UsageError("--each needs some files")


def _with_llama_cpps_names(words: list[str], takes_value: dict[str, bool]) -> Iterator[str]:
    """Typer would read an unknown name such as -mli as `-m li`. llama.cpp's -fa may come without a value."""
    is_value = False
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        if is_value or word.startswith("--") or word in takes_value:
            is_value = not is_value and takes_value.get(word, False)
        elif re.fullmatch("-[a-z][a-z-]+", word):
            *switches, last = (takes_value.get(f"-{letter}") for letter in word[1:])
            if last is None or set(switches) != {False}:
                raise UsageError(f"there is no option {word[:40]} (see --help-all)")
            is_value = last
        if is_value and word in ("-fa", "--flash-attn") and following.startswith("-"):
            is_value = False
        else:
            yield word


@lru_cache(8)
def _typer_command(flags: tuple[tuple[str, str, bool], ...]) -> Any:
    import typer

    def collect(**values: Any) -> None:
        """Only its signature is used."""

    parameters = []
    for name, spellings, takes_value in flags:
        kind: Any = Annotated[list[str] | None if takes_value else bool, typer.Option(*spellings.split())]
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind))
    collect.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    collect.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app = typer.Typer(add_completion=False)
    app.command(add_help_option=False)(collect)
    return typer.main.get_command(app)


def typer_parse(flags: list[tuple[str, str, bool]], words: list[str]) -> tuple[Json, list[str]]:
    """`flags` gives each name, its spellings, and whether they take a value. All values of each come back, as text."""
    command = _typer_command(tuple(map(tuple, flags)))
    try:
        # Going on to convert the values would import Pydantic, which takes a tenth of the start.
        given, extra, _ = command.make_parser(command.context_class(command)).parse_args(words)
        return given, extra
    except Exception as error:  # Typer does not export the class of its usage errors
        if not hasattr(error, "format_message"):
            raise
        raise UsageError(f"{error.format_message()} (see --help)") from error


def _parsed_by_a_holder(flags: list[tuple[str, str, bool]], words: list[str]) -> Any:
    """Importing Typer takes longer than a kept model's answer, and its holder has done that."""
    if not (os.environ.get("BONSAI_KEEP_ALIVE") or any(word.startswith("--keep-alive") for word in words)):
        return None
    from bonsai_run.daemon import transport as sockets

    with suppress(BonsaiError):
        return next(filter(None, (sockets.ask(path, "parse", flags, words) for path in sockets.holders(True))), None)
    return None


def last_of(flag: str, texts: list[str], is_file: bool) -> str:
    if is_file and texts[1:]:
        warn(f"{flag} is given {len(texts)} times, and only the last counts")
    return texts[-1]


def _value(name: str, own: Option, texts: list[str]) -> Any:
    """An argument that the locale could not decode is taken as UTF-8, unless it names a file."""
    if (own.metavar or own.kind.metavar).startswith("FILE"):
        paths = list(map(os.path.expanduser, texts))
        return last_of(own.flags.split()[0], paths, True) if own.kind is PATH else paths
    texts = [text.encode(errors="surrogateescape").decode(errors="surrogateescape") for text in texts]
    if own.kind is OBJECT:
        objects = (own.check(name, parse_json(text, f"`{name}`")) for text in texts)
        return {key: value for one in objects for key, value in one.items()}
    if own.kind.typed == list[str]:
        return texts
    text = last_of(own.flags.split()[0], texts, own.kind.metavar.startswith("REPO"))
    with suppress(ValueError):
        return text.split(",") if own.kind is NAMES else own.kind.typed(text)
    return text


def parse(command: Command, words: list[str]) -> Json:
    """The options that were given, by name. An option's files come as a list, under `FILE_OF` its name."""
    options = command.options
    flags = [(name, own.flags, own.kind.typed is not bool) for name, own in options.items() if own.flags]
    flags += [(FILE_OF.format(name), own.from_file, True) for name, own in options.items() if own.from_file]
    takes = {spelling: takes_value for _, spellings, takes_value in flags for spelling in spellings.split()}
    words = list(_with_llama_cpps_names(list(_with_lists_spelled_out(words, takes)), takes))
    given, extra = _parsed_by_a_holder(flags, words) or typer_parse(flags, words)
    if extra and extra[0] in COMMANDS and command is MAIN:
        raise UsageError(f"put the options after the command: bonsai-run {extra[0]} -m FILE")
    given["argument"] = extra[:1]
    if extra := extra[bool(command.argument) :]:
        raise UsageError(f'{extra[0][:40]!r} is no command or option; a prompt goes after -p, in quotes: -p "text"')
    for name, own in options.items():
        if name in given and own.kind.typed is not bool:
            value = _value(name, own, given[name])
            try:
                given[name] = value if value in own.also else own.check(name, value)
            except UsageError as error:
                raise UsageError(spell(str(error), options)) from error
        if files := list(map(os.path.expanduser, given.get(key := FILE_OF.format(name), ()))):
            given[key] = files if own.kind.typed == list[str] else [last_of(own.from_file.split()[0], files, True)]
    return given
