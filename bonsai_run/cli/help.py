"""`--help` and `--help-all`, from the options' declarations."""

from collections.abc import Iterator

from bonsai_run.cli.commands import COMMANDS, MAIN, Command
from bonsai_run.options.declare import Group, Option

_COLUMN = 34
# What `--help` shows beside a command's own options. They come first in `--help-all`.
_COMMON = """text files documents system messages tools models repo device max_tokens reasoning context json_schema
    choices temperature seed batch lines each output resume prompt_cache keep_alive as_json quiet help
    help_all""".split()  # noqa: SIM905
_EXAMPLES = (
    'bonsai-run -m demo -p "Hello"',
    'bonsai-run -hf prism-ml/Bonsai-8B-gguf:Q1_0 -p "Name three trees"',
    'git diff | bonsai-run -m model.gguf -p "Write a commit message" -f -',
    'bonsai-run -m model.gguf -p "Is this spam?" -f mail.txt --choice yes --choice no',
    'bonsai-run -m model.gguf -p "Translate to French" --lines words.txt | paste words.txt -',
    "bonsai-run -m model.gguf --batch prompts.jsonl -o answers.jsonl --resume",
)


def _entry(name: str, text: str) -> str:
    return f"  {name:<{_COLUMN}}{text}" if len(name) < _COLUMN else f"  {name}\n  {'':<{_COLUMN}}{text}"


def _entries(own: Option) -> Iterator[str]:
    def names(flags: str) -> str:
        return ", ".join(sorted(flags.split(), key=len))

    if own.flags:
        yield _entry(f"{names(own.flags)} {own.metavar or own.kind.metavar}", own.help)
    if own.from_file:
        yield _entry(f"{names(own.from_file)} FILE", "The same from a file." if own.flags else own.help)


def help_text(command: Command, shows_all: bool) -> str:
    """An option without help is in neither."""
    words = ["bonsai-run", "" if command is MAIN else command.name, command.argument, "[options]"]
    lines = [f"Usage: {' '.join(filter(None, words))}", command.summary]
    if command is MAIN:
        lines += ["", "Examples:", *(f"  {example}" for example in _EXAMPLES)]
    for group in Group:
        options = {name: own for name, own in command.options.items() if own.group == group and own.help}
        shown = [options.pop(name) for name in _COMMON if name in options]
        shown += options.values() if shows_all or group == Group.COMMAND else []
        if shown:
            lines += ["", f"{group}:", *(entry for own in shown for entry in _entries(own))]
    if command is MAIN:
        lines += ["", "Commands, each with its own --help:"]
        lines += [_entry(name, own.summary) for name, own in COMMANDS.items()]
    return "\n".join(lines) + "\n"
