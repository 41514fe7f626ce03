"""Builds a `Request` from the main command's options and files, before any model is loaded."""

import sys
from collections.abc import Callable

from bonsai_run import system
from bonsai_run.cli import stdin
from bonsai_run.cli.commands import RunOptions
from bonsai_run.cli.input import (
    STDIN_NAMES,
    display_name,
    expand_backslashes,
    read_json,
    read_text,
    read_texts,
    read_whole,
)
from bonsai_run.cli.output import inode_of
from bonsai_run.cli.parser import file_key
from bonsai_run.cli.stdin import StdinKind
from bonsai_run.errors import BonsaiError, Json, UsageError, about, warn
from bonsai_run.options.declare import OBJECTS, SOURCE, TEXTS
from bonsai_run.options.request import OPTIONS, Request

_GIVE_A_PROMPT = 'give a prompt: -p "text", -f FILE, or a pipe'


def _prompt_files(options: RunOptions, given: Json) -> tuple[str, ...]:
    """Returns the files of `-f`, or stdin if nothing else gives a prompt."""
    has_other_prompt = options.text is not None or options.ids is not None
    if options.files or has_other_prompt or options.is_job or file_key("messages") in given:
        return options.files
    return ("-",)


def input_files(options: RunOptions, given: Json) -> list[tuple[str, str]]:
    """Returns each file that the run reads, with the flag that names it."""
    files = [("-f", name) for name in _prompt_files(options, given)]
    files += [(flag, name) for flag, names in options.job_inputs.items() for name in names]
    for name, declared in OPTIONS.items():
        files += [(declared.file_flags.split()[0], file) for file in given.get(file_key(name), ())]
    return files


def reads_stdin(inputs: list[tuple[str, str]]) -> bool:
    return any(name in STDIN_NAMES or inode_of(name) == inode_of(0) for _, name in inputs)


def read_piped_text(options: RunOptions, given: Json, say: Callable[[str], None]) -> str:
    """Returns text on stdin that is meant for a lone prompt, although no option asks for it."""
    if options.is_job or options.ids or file_key("messages") in given:
        return ""
    kind = stdin.stdin_kind()
    if kind is StdinKind.UNWAITED:
        return ""
    with stdin.announcing_a_long_wait(say):
        if kind is StdinKind.SHARED:
            stdin.wait_for_data_or_end()
            return ""
        text = read_text("-", given.get("raw", False))
    return text if text.strip() else ""


def _read_prompt(
    options: RunOptions, files: tuple[str, ...], raw: bool, read_piped: Callable[[], str]
) -> str:
    """Returns the text of `-p`, of each file and of a pipe, with blank lines between."""
    defaults_to_stdin = files and not options.files
    if defaults_to_stdin and (sys.stdin is None or system.is_terminal(0)):
        raise UsageError(_GIVE_A_PROMPT)
    parts = []
    if options.text is not None:
        parts.append(expand_backslashes(options.text) if options.escapes else options.text)
    empty_files = []
    for name, text in zip(files, read_texts(files, raw, "the prompt's files"), strict=True):
        if text:
            parts.append(text)
        if not (text if raw else text.strip()):
            empty_files.append(name)
    if files and files[-1] in empty_files:
        advice = "" if options.text else f"; {_GIVE_A_PROMPT}"
        raise UsageError(f"{display_name(files[-1])} is empty{advice}")
    for name in empty_files:
        warn(f"{display_name(name)} is empty")
    parts = [part for part in (*parts, read_piped()) if part]
    if options.text == "" and not parts:
        raise UsageError("the prompt is empty")
    return "\n\n".join(parts)


def _read_messages_or_tools(key: str, file: str) -> Json:
    """Reads a list, or a whole request as OpenAI's API takes it, whose other keys count too."""
    value = read_json(file)
    keys = value if isinstance(value, dict) else {key: value}
    if not isinstance(keys.get(key), list) or (key == "messages" and not keys[key]):
        raise BonsaiError(
            f'{display_name(file)} must hold a list of {key}, or an object with "{key}"'
        )
    from bonsai_run.options.batch_line import line_options

    with about(display_name(file)):
        if "prompt" in keys:
            raise BonsaiError('give "prompt" with -p')
        if key == "tools":
            keys.pop("messages", None)
        return line_options(keys).keywords


def _read_option_files(name: str, files: list[str], raw: bool) -> Json:
    """Returns the keywords that an option's files give."""
    value_type = OPTIONS[name].type
    if value_type is OBJECTS:
        return _read_messages_or_tools(name, files[0])
    if value_type is SOURCE:
        return {name: read_whole(files[0])}
    if value_type is not TEXTS:
        return {name: read_text(files[0])}
    texts = read_texts(files, raw, "the documents")
    for file, text in zip(files, texts, strict=True):
        if not text.strip():
            raise UsageError(f"`{name}` {display_name(file)} is empty")
    return {name: texts}


def _read_keywords(options: RunOptions, given: Json) -> Json:
    keywords = {name: value for name, value in given.items() if name in OPTIONS}
    if options.escapes and "system" in keywords:
        keywords["system"] = expand_backslashes(keywords["system"])
    if options.escapes and "stop" in keywords:
        keywords["stop"] = [expand_backslashes(text) for text in keywords["stop"]]
    for name, declared in OPTIONS.items():
        if file_key(name) not in given:
            continue
        if name in given:
            raise UsageError(f"give either `{name}` or {declared.file_flags.split()[0]}, not both")
        if name == "tools" and keywords.get("tools"):
            warn("--tools replaces the tools in --messages")
        from_files = _read_option_files(name, given[file_key(name)], given.get("raw", False))
        # The command's options win over the other keys of a request in a file.
        keywords = from_files | keywords | {name: from_files[name]}
    return keywords


def read_request(
    options: RunOptions,
    given: Json,
    check_rules: Callable[[Request], None],
    read_piped: Callable[[], str],
) -> Request:
    """Returns the run's request. In a job it is shared, and its prompt goes before each item.

    `check_rules` refuses a broken schema, grammar or tool. `read_piped` gives any text that goes
    behind the prompt.
    """
    request = Request.from_keywords(_read_keywords(options, given))
    # Broken rules should be refused before any wait for stdin or a download. With no such wait
    # ahead, they are checked later, where the upload hides the time that it takes.
    has_model_and_prompt = given.get("models") and (options.text or options.ids)
    may_wait = not has_model_and_prompt or options.files or options.is_job
    if (request.is_constrained or request.tools) and may_wait:
        check_rules(request)
    if request.is_constrained and request.reasoning_format == "none":
        warn("--reasoning-format none is ignored, because the answer must fit its constraint")
    if options.batch is not None:
        return request
    if options.ids:
        return request.with_options({"prompt": list(options.ids)})
    prompt = _read_prompt(
        options, _prompt_files(options, given), given.get("raw", False), read_piped
    )
    return request.with_options({"prompt": prompt})
