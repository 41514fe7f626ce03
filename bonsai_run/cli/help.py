"""Builds `--help` and `--help-all` from the options' declarations."""

import textwrap
from collections.abc import Iterator

from bonsai_run.cli.commands import MAIN, Command
from bonsai_run.cli.subcommands import COMMANDS
from bonsai_run.options.declare import HelpGroup, Option

_WIDTH = 100
_INDENT = " " * 36
# `--help` shows these beside a command's own options. In `--help-all` they come first.
_COMMON_OPTIONS = """
    text files documents system messages tools models repo device max_tokens reasoning context
    json_schema choices temperature seed batch lines rows each output resume prompt_cache keep_alive
    as_json quiet help help_all
    """.split()
_EXAMPLES = (
    'bonsai-run -m demo -p "Hello"',
    'bonsai-run -hf prism-ml/Bonsai-8B-gguf:Q1_0 -p "Name three trees"',
    'git diff | bonsai-run -m model.gguf -p "Write a commit message"',
    'bonsai-run -m model.gguf -p "Translate to French" --lines words.txt | paste words.txt -',
    'bonsai-run -m model.gguf -p "Spam? {{ text }}" --choice yes --choice no --rows mail.jsonl',
)


def _entry(name: str, text: str) -> str:
    """Returns a name with its text in a column beside it, or below it if the name is long."""
    label = f"  {name}"
    column = textwrap.fill(text, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT)
    return label + column[len(label) :] if len(label) < len(_INDENT) else f"{label}\n{column}"


def _shortest_first(flags: str) -> str:
    return ", ".join(sorted(flags.split(), key=len))


def _entries(option: Option) -> Iterator[str]:
    if option.flags:
        metavar = option.metavar or option.type.metavar
        yield _entry(f"{_shortest_first(option.flags)} {metavar}", option.help)
    if option.file_flags:
        text = "Read that from a file." if option.flags else option.help
        yield _entry(f"{_shortest_first(option.file_flags)} FILE", text)


def _options_to_show(command: Command, group: HelpGroup, shows_all: bool) -> list[Option]:
    options = {
        name: option
        for name, option in command.options.items()
        if option.group == group and option.help
    }
    shown = [options.pop(name) for name in _COMMON_OPTIONS if name in options]
    if shows_all or group == HelpGroup.COMMAND:
        shown += options.values()
    return shown


def help_text(command: Command, shows_all: bool) -> str:
    usage = ["bonsai-run", "" if command is MAIN else command.name, command.argument, "[options]"]
    lines = [f"Usage: {' '.join(filter(None, usage))}", command.summary]
    if command is MAIN:
        lines += ["", "Examples:", *(f"  {example}" for example in _EXAMPLES)]
    for group in HelpGroup:
        options = _options_to_show(command, group, shows_all)
        if options:
            lines += ["", f"{group}:"]
            lines += [entry for option in options for entry in _entries(option)]
    if command is MAIN:
        lines += ["", "Commands, each with its own --help:"]
        lines += [_entry(name, other.summary) for name, other in COMMANDS.items()]
    return "\n".join(lines) + "\n"
