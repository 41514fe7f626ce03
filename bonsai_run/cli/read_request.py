"""From the main command's options and files to a request's keywords. What is wrong shows here, before any model."""

import sys
from collections.abc import Callable
from typing import Any

from bonsai_run import system
from bonsai_run.cli.commands import RunOptions
from bonsai_run.cli.input import STDIN, describe, read_json, read_text, read_whole, unescape
from bonsai_run.cli.output import identity
from bonsai_run.cli.parser import FILE_OF
from bonsai_run.errors import BonsaiError, Json, UsageError, about, check, require, warn
from bonsai_run.options.declare import check_keywords
from bonsai_run.options.kinds import OBJECTS, SOURCE, TEXTS, Kind
from bonsai_run.options.request import OPTIONS, Request, make_request
from bonsai_run.options.sampling import Sampling
from bonsai_run.text.rules import rules_of

_GIVE_A_PROMPT = 'give a prompt: -p "text", -f FILE, or a pipe'


def _prompt_files(run: RunOptions, given: Json) -> tuple[str, ...]:
    """Without any other, stdin is the prompt."""
    others = (run.text, run.ids, run.is_job or None, given.get(FILE_OF.format("messages")))
    return run.files or (("-",) if all(value is None for value in others) else ())


def files_read(run: RunOptions, given: Json) -> list[tuple[str, str]]:
    """Each with its option."""
    files = [("-f", name) for name in _prompt_files(run, given)]
    files += [(flag, name) for flag, name in (("--batch", run.batch), ("--lines", run.lines)) if name is not None]
    files += [("--each", name) for name in run.each]
    for name, own in OPTIONS.items():
        files += [(own.from_file.split()[0], file) for file in given.get(FILE_OF.format(name), ())]
    return files


def stdin_check(inputs: list[tuple[str, str]]) -> Callable[[], None]:
    """What refuses to ignore piped input. Reading it unasked would swallow the lines of a `while read` loop."""
    is_read = any(name in STDIN or identity(name) == identity(0) for _, name in inputs)
    remedy = "add `-f -` to use it, or `</dev/null` to leave it"
    return lambda: require(
        (is_read or not system.stdin_holds_data(), f"stdin holds input that this run ignores; {remedy}")
    )


def _prompt(run: RunOptions, names: tuple[str, ...], raw: bool) -> str:
    if names and not run.files and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError(_GIVE_A_PROMPT)
    parts = [] if run.text is None else [unescape(run.text) if run.escapes else run.text]
    require((parts != [""] or names, "the prompt is empty"))
    texts = [read_text(name, raw) for name in names]
    empty = [name for name, text in zip(names, texts, strict=True) if not (text if raw else text.strip())]
    if empty and names[-1] in empty:
        raise UsageError(f"{describe(names[-1])} is empty; {_GIVE_A_PROMPT}")
    for name in empty:
        warn(f"{describe(name)} is empty")
    return "\n\n".join(parts + [text for text in texts if text])


def _lists(key: str, name: str) -> Json:
    """A file holds the list, or a request as OpenAI's API takes it, whose other keys count too."""
    lists = value if isinstance(value := read_json(name), dict) else {key: value}
    if not isinstance(lists.get(key), list) or (key == "messages" and not lists[key]):
        raise BonsaiError(f'{describe(name)} must hold a list of {key}, or an object with "{key}"')
    from bonsai_run.options.batch_line import line_keywords

    with about(describe(name)):
        check(("prompt" not in lists, 'give "prompt" with -p'))
        return line_keywords(lists | ({"messages": None} if key == "tools" else {}))[0]


def _from_files(key: str, kind: Kind, names: list[str], raw: bool) -> Json:
    if kind is OBJECTS:
        return _lists(key, names[0])
    if kind is not TEXTS:
        return {key: read_whole(names[0]) if kind is SOURCE else read_text(names[0])}
    texts = [read_text(name, raw) for name in names]
    require(*((text.strip(), f"`{key}` {describe(name)} is empty") for name, text in zip(names, texts, strict=True)))
    return {key: texts}


def check_rules(keywords: Json) -> None:
    """Refuses a broken schema, grammar or tool."""
    rules_of(make_request(keywords, {}))


def read_keywords(run: RunOptions, given: Json, check_rules: Callable[[Json], None]) -> Json:
    """Checked. For a batch they lack the prompt, and for other jobs it is what goes before each item."""
    keywords: dict[str, Any] = {name: value for name, value in given.items() if name in OPTIONS}
    raw = keywords.get("raw", False)
    if run.escapes:
        keywords |= {"system": unescape(keywords["system"])} if "system" in keywords else {}
        keywords |= {"stop": list(map(unescape, keywords["stop"]))} if "stop" in keywords else {}
    for name, own in OPTIONS.items():
        if files := given.get(FILE_OF.format(name)):
            require((name not in given, f"give either `{name}` or {own.from_file.split()[0]}, not both"))
            if name == "tools" and keywords.get("tools"):
                warn("--tools replaces the tools in --messages")
            found = _from_files(name, own.kind, files, raw)
            keywords = found | keywords | {name: found[name]}  # the command's options win over a request's
    request = make_request(keywords := check_keywords(keywords, Request, Sampling), {})
    is_at_hand = given.get("models") and (run.text or run.ids) and not (run.files or run.is_job)
    if (request.is_constrained or request.tools) and not is_at_hand:
        check_rules(keywords)  # before any wait for stdin or a download; otherwise the upload hides it
    if request.is_constrained and request.reasoning_format == "none":
        warn("--reasoning-format none is ignored, because the answer must fit its constraint")
    if run.batch is None:
        keywords["prompt"] = list(run.ids) if run.ids else _prompt(run, _prompt_files(run, given), raw)
    return keywords
