"""From the main command's options to a request. All that is wrong with them shows here, before any model."""

import os
import sys
from contextlib import suppress
from dataclasses import asdict
from itertools import combinations
from typing import Any

from bonsai_run import system
from bonsai_run.cli import input as cli_input
from bonsai_run.cli.options import LengthOptions, PromptOptions, ReasoningFormat, SamplingOptions, ShapeOptions
from bonsai_run.errors import BonsaiError, Json, UsageError, Warn, check_text, parse_json
from bonsai_run.request import Request
from bonsai_run.sampling import Sampling
from bonsai_run.text.prompt import BLANK_LINE

Files = list[tuple[str, str]]  # an option and its file
_GIVE_A_PROMPT = 'give a prompt: -p "text", -f FILE, or a pipe'


def files_read(prompt: PromptOptions, shape: ShapeOptions, batch: str | None) -> Files:
    """Without any other, stdin is the prompt."""
    given = (prompt.text, prompt.files, prompt.ids, prompt.messages, batch)
    texts = ["-"] if all(value is None for value in given) else prompt.files or []
    singles = {"-sysf": prompt.system_file, "--messages": prompt.messages, "--tools": prompt.tools, "--batch": batch}
    singles |= {"--chat-template-file": prompt.template, "-jf": shape.schema_file, "--grammar-file": shape.grammar_file}
    lists = [*(("--doc", name) for name in prompt.documents or ()), *(("-f", name) for name in texts)]
    return lists + [(option, name) for option, name in singles.items() if name is not None]


def _identity(name: str | int) -> object:
    with suppress(OSError):
        return (status := os.stat(name)).st_dev, status.st_ino
    return name if isinstance(name, int) else os.path.realpath(name)


def check_files(inputs: Files, outputs: Files, warn: Warn) -> None:
    from_stdin = [option for option, name in inputs if name in ("-", "/dev/stdin")]
    if from_stdin[1:]:
        warn(f"{' and '.join(from_stdin)} all read stdin, and only one of them gets it")
    streams = [(what, number) for what, number in (("stdout", 1), ("stderr", 2)) if os.path.isfile(number)]
    others = [*((option, 0 if name == "-" else name) for option, name in inputs), *streams]
    pairs = [*((output, other) for output in outputs for other in others), *combinations(outputs, 2)]
    for (option, name), (other, other_name) in pairs:
        if _identity(os.path.expanduser(name)) == _identity(other_name):
            raise UsageError(f"{option} would overwrite the file of {other}; name another")


def sampling_choices(options: SamplingOptions) -> Json:
    """For `Model.sampling`."""
    choices = asdict(options) | {"seed": None if options.seed == -1 else options.seed}
    try:
        temperature = 1.0 if options.temperature == "auto" else float(options.temperature)
    except ValueError as error:
        raise UsageError(f"--temp takes a number or auto, not {options.temperature[:40]!r}") from error
    given: Json = {key: value for key, value in choices.items() if value is not None} | {"temperature": temperature}
    Sampling(**given)
    return choices if options.temperature == "auto" else choices | {"temperature": temperature}


def _either(text: str | None, file: str | None, options: str, escapes: bool = False) -> str | None:
    if text is not None and file is not None:
        raise UsageError(f"give either {options}, not both")
    return cli_input.read_text(file) if file is not None else text and cli_input.from_argument(text, escapes)


def _text(options: PromptOptions, names: list[str], warn: Warn) -> str:
    if options.files is None and names and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError(_GIVE_A_PROMPT)
    parts = [] if options.text is None else [cli_input.from_argument(options.text, options.escapes)]
    if parts == [""] and not names:
        raise UsageError("the prompt is empty")
    texts = [cli_input.read_text(name, options.raw) for name in names]
    empty = [name for name, text in zip(names, texts, strict=True) if not (text if options.raw else text.strip())]
    if empty and names[-1] in empty:
        raise UsageError(f"{cli_input.describe(names[-1])} is empty; {_GIVE_A_PROMPT}")
    for name in empty:
        warn(f"{cli_input.describe(name)} is empty")
    return BLANK_LINE.join(parts + [text for text in texts if text])


def _document(name: str, raw: bool) -> str:
    if not (text := cli_input.read_text(name, raw)).strip():
        raise UsageError(f"--doc {cli_input.describe(name)} is empty")
    return text


def _lists(name: str, key: str, warn: Warn) -> Json:
    """A file holds the list, or an object as OpenAI's API takes it."""
    value = cli_input.read_json(name, warn)
    what = cli_input.describe(name)
    lists = value if isinstance(value, dict) else {key: value}
    if not isinstance(lists.get(key), list) or (key == "messages" and not lists[key]):
        raise BonsaiError(f'{what} must hold a list of {key}, or an object with "{key}"')
    for other in lists.keys() - {key, "tools"}:
        warn(f'"{other[:40]}" in {what} is ignored')
    return {own: lists[own] for own in (key, "tools") if lists.get(own) is not None}


def _conversation(options: PromptOptions, warn: Warn) -> Json:
    result = {} if options.messages is None else _lists(options.messages, "messages", warn)
    if options.tools is not None:
        if result.get("tools"):
            warn("--tools replaces the tools in --messages")
        result |= _lists(options.tools, "tools", warn)
    variables: Json = {}
    for text in options.variables or ():
        if not isinstance(more := parse_json(cli_input.from_argument(text), "--chat-template-kwargs", warn), dict):
            raise UsageError("--chat-template-kwargs must be a JSON object")
        variables |= more
    return result | {"template_kwargs": variables}


def _shape(options: ShapeOptions) -> Json:
    schema = _either(options.schema, options.schema_file, "-j or -jf")
    return {
        "json_schema": schema and check_text(schema, "the schema"),
        "grammar": _either(options.grammar, options.grammar_file, "--grammar or --grammar-file"),
        "choices": options.choices and list(map(cli_input.from_argument, options.choices)),
        "logprobs": options.logprobs,
    }


def read_request(
    prompt: PromptOptions, length: LengthOptions, shape: ShapeOptions, inputs: Files, warn: Warn
) -> Request:
    """Its sampling is still to come and, for a batch, its prompt."""
    options: dict[str, Any] = _shape(shape)
    is_inline = length.form == ReasoningFormat.none
    if is_inline and any(options[key] is not None for key in ("json_schema", "grammar", "choices")):
        warn("--reasoning-format none is ignored, because the answer must fit its constraint")
        is_inline = False
    options |= {
        "max_tokens": length.count,
        "stop": [cli_input.from_argument(text, prompt.escapes) for text in length.stop or ()],
        "ignore_eos": length.ignore_eos,
        "reasoning": length.reasoning.value,
        "reasoning_effort": length.effort,
        "reasoning_budget": length.budget,
        "inline_reasoning": is_inline,
    }
    if Request(**options).is_constrained:  # before any wait for stdin
        from bonsai_run.text.constraint import compile_grammar

        compile_grammar(Request(**options), warn)
    if not any(name in ("-", "/dev/stdin") for _, name in inputs) and system.stdin_may_hold_data():
        warn("this run does not read stdin; add `-f -` to append it to the prompt")
    options |= _conversation(prompt, warn) | {
        "system": _either(prompt.system, prompt.system_file, "-sys or -sysf", prompt.escapes),
        "template": None if prompt.template is None else cli_input.read_whole(prompt.template),
        "documents": [_document(name, prompt.raw) for name in prompt.documents or ()],
    }
    if prompt.ids is not None:
        return Request(cli_input.parse_numbers(prompt.ids, "--ids"), **options)
    return Request(_text(prompt, [name for option, name in inputs if option == "-f"], warn), raw=prompt.raw, **options)
