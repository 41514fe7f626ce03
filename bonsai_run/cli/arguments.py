"""Looks over the command line before Typer does, which would split an unknown option into letters."""

import os
import re
from collections import Counter
from typing import Any

from bonsai_run.errors import UsageError, Warn


def _options_of(command: Any) -> dict[str, Any]:
    return {name: option for option in command.params for name in option.opts if name.startswith("-")}


def _short_form(word: str, options: dict[str, Any], warn: Warn) -> Any:
    """The option that ends a word such as -n128 or -qv, if it is one. A word such as -mli is llama.cpp's."""
    at = 1
    while at < len(word) - 1 and getattr(options.get(f"-{word[at]}"), "is_flag", False):
        at += 1
    option, value = options.get(f"-{word[at]}"), word[at + 1 :]
    if not option or not re.fullmatch("[a-z-]+", value) or value in ("demo", "-") or os.path.exists(value):
        return option
    if word[at] not in "pro":  # which take words
        return None
    if word[at] != "o" and len(value) < 4:
        warn(f"{word} is no option of its own, so it counts as -{word[at]} {value}")
    return option


def review(command: Any, arguments: list[str], warn: Warn) -> list[str]:
    """Refuses what is unknown, by the name that was typed. llama.cpp's -fa may come without a value, and gets one."""
    words = list(arguments)
    options = _options_of(command)
    files = Counter[str]()
    commands, at = command.commands, 0
    while at < len(words) and words[at] != "--":
        word, at = words[at], at + 1
        name = word.partition("=")[0]
        if word in commands:
            options, commands = _options_of(commands[word]), {}
        elif word in ("-h", "--help") or not re.match("-.", word):
            if commands and word not in ("-h", "--help"):
                raise UsageError(f'{word[:40]!r} is no command; a prompt goes after -p, in quotes: -p "text"')
        elif option := options.get(name) or (word[1] != "-" and _short_form(word, options, warn)):
            if word in ("-fa", "--flash-attn") and (words[at:] or ["-"])[0].startswith("-"):
                words.insert(at, "on")
            is_bare = word in options or (
                name not in options and f"-{word[-1]}" in option.opts and word.count(word[-1]) == 1
            )
            at += is_bare and not option.is_flag
            files[option.opts[0]] += str(option.metavar).startswith(("FILE", "REPO")) and not option.multiple
        else:
            from difflib import get_close_matches

            similar = get_close_matches(
                name, [known for known, option in options.items() if not option.hidden], 1, 0.75
            )
            raise UsageError(
                f"there is no option {name}{f'; did you mean {similar[0]}?' if similar else ' (see --help)'}"
            )
    for name, count in files.items():
        if count > 1:
            warn(f"{name} is given {count} times, and only the last counts")
    return words
