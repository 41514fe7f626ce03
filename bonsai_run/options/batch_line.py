"""Turns the keys of a batch's line, which may be another engine's, into a request."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from bonsai_run.errors import Json, UsageError, near_miss, warn
from bonsai_run.options import other_keys
from bonsai_run.options.declare import normalise_keywords
from bonsai_run.options.request import CONSTRAINTS, OPTIONS, Request
from bonsai_run.options.sampling import Sampling

OPTION_OF_KEY = {name: name for name in OPTIONS} | {
    key: name for name, keys in other_keys.SYNONYMS.items() for key in keys.split()
}
_REAL_KEYS = (*OPTION_OF_KEY, "response_format", "top_logprobs", "structured_outputs", "extra_body")


class LineOptions(NamedTuple):
    """What one line changes in the options that all lines share."""

    keywords: Json  # They are normalised.
    reset: set[str]  # Shared options that go back to their defaults.


def other_form(name: str) -> UsageError:
    """Returns the error for a request in a form that is not read."""
    return UsageError(f"this is {name} form; docs/recipes.md has a line of jq that converts it")


def _flattened(line: Json, is_nested: bool = False) -> Iterator[tuple[str, Any]]:
    """Yields a line's keys, with other engines' nested objects opened."""
    for key, value in line.items():
        is_object = isinstance(value, dict)
        if is_object and key in other_keys.NESTING_KEYS and not is_nested:
            yield from _flattened(value, is_nested=True)
        elif is_object and key == "structured_outputs":
            for inner, shape in value.items():
                if inner == "json_object" and shape is True:
                    yield "json_schema", {"type": "object"}
                elif inner in other_keys.STRUCTURED_OUTPUTS:
                    yield other_keys.STRUCTURED_OUTPUTS[inner], shape
                elif shape:
                    raise UsageError(f"{inner[:40]} in structured_outputs is not supported")
        elif is_object and key == "thinking":  # Anthropic's
            yield "reasoning", value.get("type") != "disabled"
            yield "reasoning_budget", value.get("budget_tokens")
        elif key == "format" and (is_object or value == "json"):  # Ollama's
            yield "json_schema", value if is_object else {"type": "object"}
        elif key == "do_sample":
            yield "temperature", 0 if not value else None if "temperature" in line else "auto"
        else:
            yield key, value


def _translate_response_format(keys: Json, reset: set[str]) -> None:
    form = keys.pop("response_format", None)
    if form is None:
        return
    form_type = form.get("type") if isinstance(form, dict) else None
    if form_type not in ("text", "json_object", "json_schema"):
        raise UsageError("response_format needs the type text, json_object or json_schema")
    if form_type == "json_schema" and not form.keys() & {"json_schema", "schema"}:
        raise UsageError("response_format lacks its json_schema")
    if form_type != "text":
        if "json_schema" in keys:
            raise UsageError("give either response_format or `json_schema`")
        keys["json_schema"] = form
    reset.update(CONSTRAINTS)


def _translate_logprobs(keys: Json, reset: set[str]) -> None:
    """Turns OpenAI's switch `logprobs` and its count `top_logprobs` into one count."""
    count = keys.pop("top_logprobs", 0)
    if count and keys.get("logprobs") is not True:
        raise UsageError("top_logprobs needs logprobs to be true")
    if isinstance(keys.get("logprobs"), bool):
        is_on = keys.pop("logprobs")
        if is_on:
            keys["logprobs"] = count
        reset.add("logprobs")


def _translate_allowed_tools(keys: Json) -> None:
    """Turns OpenAI's choice of some tools into a shorter list of tools."""
    choice = keys.get("tool_choice")
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return
    try:
        allowed = choice.get("allowed_tools", choice)
        by_name = {tool.get("function", tool)["name"]: tool for tool in keys["tools"]}
        keys["tools"] = [by_name[tool.get("function", tool)["name"]] for tool in allowed["tools"]]
        keys["tool_choice"] = allowed.get("mode", "auto")
    except (AttributeError, LookupError, TypeError) as error:
        raise UsageError("allowed_tools must list some of the line's `tools`") from error


def _check_other_key(key: str, value: Any, is_strict: bool) -> None:
    """Refuses a key that is no option of ours, if it would have changed the answer."""
    quoted = json.dumps(str(key)[:40])
    if key in other_keys.NEUTRAL_VALUES:
        if value not in other_keys.NEUTRAL_VALUES[key]:
            raise UsageError(f"{key} is not supported; leave it out")
    elif key in other_keys.HARMLESS_KEYS:
        return
    elif meant := near_miss(str(key), _REAL_KEYS):
        raise UsageError(f'there is no key {quoted}; spell it "{meant}", or move it into "id"')
    elif is_strict:
        raise UsageError(f"there is no key {quoted}")
    else:
        warn(f"the key {quoted} is ignored")


def line_options(line: Json, is_strict: bool = False) -> LineOptions:
    """Reads a line's options. A key that would change the answer is either obeyed or refused.

    Unless `is_strict` is set, the line may have keys of the user's own.
    """
    keys: Json = {}
    for key, value in _flattened(line):
        name = OPTION_OF_KEY.get(key, key)
        if value is not None and keys.setdefault(name, value) != value:
            raise UsageError(f"{key} contradicts `{name}`")
    reset: set[str] = set()
    _translate_response_format(keys, reset)
    _translate_logprobs(keys, reset)
    _translate_allowed_tools(keys)
    for key in [key for key in keys if key not in OPTIONS]:
        _check_other_key(key, keys.pop(key), is_strict)
    keywords = normalise_keywords(keys, Request, Sampling)
    if keywords.keys() & CONSTRAINTS:
        reset.update(CONSTRAINTS)
    return LineOptions(keywords, reset)


def request_for_line(shared: Request, line: Json, is_strict: bool = False) -> Request:
    """Returns a line's request: its own options, over those that all lines share."""
    if "conversations" in line and not line.keys() & {"prompt", "messages"}:
        raise other_form("ShareGPT's")
    keywords, reset = line_options(line, is_strict)
    if not keywords.keys() & {"prompt", "messages"}:
        raise UsageError('a line needs "prompt", which is text, or "messages"')
    return shared.with_options(keywords, reset, is_from_line=True)
