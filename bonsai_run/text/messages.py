"""Normalises and escapes messages and tools, from the forms that OpenAI's clients write."""

import json
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise, product
from typing import Any

from bonsai_run.errors import (
    BonsaiError,
    Json,
    UsageError,
    check_json,
    check_text,
    near_miss,
    parse_json,
    warn,
)
from bonsai_run.options.batch_line import other_form
from bonsai_run.text.tokenizer import END_THINK, THINK, Tokenizer

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_COMMON_KEYS = ("role", "content", "name", "tool_call_id")
_THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ASSISTANT_KEYS = (*_THINKING_KEYS, "tool_calls")
_UNSUPPORTED_KEYS = ("images", "audio", "function_call", "refusal")


def _content_text(content: Any, what: str) -> str:
    if isinstance(content, str | None):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        part_type = part.get("type", "text") if isinstance(part, dict) else "text"
        if part_type in ("tool_use", "tool_result"):
            raise other_form("Anthropic's")
        if part_type not in ("text", "input_text", "output_text"):
            raise BonsaiError(f"{what} has a part of type {part_type!r}; only text is supported")
        texts.append(part.get("text") if isinstance(part, dict) else part)
    if not all(isinstance(text, str) for text in texts):
        raise BonsaiError(f'{what}\'s "content" must be text, null or a list of text parts')
    return "\n".join(map(str, texts))


def function_of(item: Any, what: str) -> Json:
    """Returns the function of a tool or a call, which may or may not have OpenAI's wrapper."""
    if isinstance(item, dict) and item.get("type") in ("function", None):
        function = item.get("function", item)
        if (
            isinstance(function, dict)
            and isinstance(function.get("name"), str)
            and function["name"]
        ):
            return function
    raise BonsaiError(f'{what} must be like {{"type": "function", "function": {{"name": ...}}}}')


def _normalise_call(call: Any, what: str) -> Json:
    function = function_of(call, what)
    what = f'{what}\'s "arguments"'
    arguments = function.get("arguments") or {}
    # The call is history. If its arguments were cut, the model is shown them as they stand.
    decoded = arguments
    with suppress(BonsaiError):
        while isinstance(decoded, str):
            decoded = parse_json(decoded, what)
    if isinstance(decoded, dict):
        arguments = decoded
    if not isinstance(arguments, dict | str):
        raise BonsaiError(f"{what} must be an object, or one as JSON in a string")
    check_json(arguments, what)
    result = {"id": call["id"]} if "id" in call else {}
    result["type"] = "function"
    result["function"] = {"name": function["name"], "arguments": arguments}
    return result


def _check_keys(message: Json, role: str, what: str) -> None:
    known = _COMMON_KEYS + _ASSISTANT_KEYS if role == "assistant" else _COMMON_KEYS
    for key, value in message.items():
        if not value or key in known:
            continue
        if key in _UNSUPPORTED_KEYS + _ASSISTANT_KEYS:
            raise BonsaiError(
                f'{what} has "{key}", which a {role} message cannot pass to the model'
            )
        if meant := near_miss(key, known):
            raise BonsaiError(f'{what} has {json.dumps(key[:40])}; spell it "{meant}"')
        warn(f"{json.dumps(key[:40])} in a {role} message is ignored")
    if "content" not in message and not message.get("tool_calls"):
        raise BonsaiError(f'{what} has no "content"')


def normalise_message(message: Any, what: str) -> Json:
    """Returns a message in the one form that templates read."""
    role = _ROLES.get(str(message.get("role"))) if isinstance(message, dict) else None
    if not role and isinstance(message, dict) and message.keys() >= {"from", "value"}:
        raise other_form("ShareGPT's")
    if not role:
        raise BonsaiError(f'{what} must be an object whose "role" is one of {", ".join(_ROLES)}')
    _check_keys(message, role, what)
    result: Json = {key: message[key] for key in _COMMON_KEYS if message.get(key) is not None}
    result["role"] = role
    result["content"] = _content_text(message.get("content"), what)
    if role != "assistant":
        return result
    thinking = next((message[key] for key in _THINKING_KEYS if message.get(key)), None)
    if thinking or message.get("reasoning_content") == "":
        result["reasoning_content"] = _content_text(thinking, what)
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list):
        raise BonsaiError(f'{what}\'s "tool_calls" must be a list')
    if calls:
        result["tool_calls"] = [_normalise_call(call, f"a tool call of {what}") for call in calls]
    return result


def _in_order_of_calls(calls: list[Json], results: list[Json]) -> list[Json]:
    """Sorts tool results. Templates show no ids, so only its place ties a result to its call."""
    free_places: defaultdict[str, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        free_places[str(call.get("id"))].append(place)
    calls_have_ids = any(call.get("id") for call in calls)

    placed: dict[int, Json] = {}
    without_id: deque[Json] = deque()
    for result in results:
        if not (calls_have_ids and result.get("tool_call_id")):
            without_id.append(result)
            continue
        call_id = str(result["tool_call_id"])
        if not free_places[call_id]:
            raise BonsaiError(
                f"the tool result for {call_id[:40]!r} answers no call of the turn before, "
                "or does so twice"
            )
        placed[free_places[call_id].popleft()] = result

    ordered = []
    for place in range(len(results)):
        if place not in placed and not without_id:
            raise BonsaiError(f"the tool call {str(calls[place].get('id'))[:40]!r} has no result")
        ordered.append(placed[place] if place in placed else without_id.popleft())
    return ordered


def _sort_tool_results(messages: list[Json]) -> None:
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for reply, end in pairwise([*replies, len(messages)]):
        indices = [index for index in range(reply, end) if messages[index]["role"] == "tool"]
        calls = messages[reply].get("tool_calls", [])
        results = _in_order_of_calls(calls, [messages[index] for index in indices])
        for index, result in zip(indices, results, strict=True):
            messages[index] = result


def _escape_json(value: Any, what: str, tokenizer: Tokenizer, tags: bool) -> Any:
    """Checks and escapes every string in a JSON value, keys included."""
    escape = partial(_escape_json, what=what, tokenizer=tokenizer, tags=tags)
    if isinstance(value, dict):
        return {escape(key): escape(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape(item) for item in value]
    return tokenizer.escape(check_text(value, what), tags) if isinstance(value, str) else value


def _escape_message(message: Json, tokenizer: Tokenizer) -> Json:
    tags = message["role"] in ("user", "tool")
    escaped: Json = _escape_json(message, "a message", tokenizer, tags)
    if "reasoning_content" in escaped:
        # Its thinking is apart already, so a tag in its texts is text. Templates would split there.
        for key, tag in product(("content", "reasoning_content"), (THINK, END_THINK)):
            escaped[key] = escaped[key].replace(tag, tokenizer.escape(tag, tags=True))
    return escaped


def escaped_messages(messages: Sequence[Any], tokenizer: Tokenizer) -> list[Json]:
    """Returns messages as a template should get them: normalised, in order and escaped."""
    check_json(messages, "the list of messages")
    normalised = [
        normalise_message(message, f"message {number}")
        for number, message in enumerate(messages, 1)
    ]
    _sort_tool_results(normalised)
    return [_escape_message(message, tokenizer) for message in normalised]


def escaped_tools(tools: Sequence[Any], tokenizer: Tokenizer) -> list[Json]:
    return [_escape_json(tool, "a tool", tokenizer, tags=True) for tool in tools]


def escaped_variables(variables: Mapping[str, Any], tokenizer: Tokenizer) -> Json:
    """Checks and escapes the user's variables for the template."""
    what = "`template_kwargs`"
    check_json(dict(variables), what)
    reserved = variables.keys() & {"messages", "tools", "add_generation_prompt"}
    if reserved:
        raise UsageError(f"{what} cannot set {min(reserved)}")
    if not isinstance(variables.get("enable_thinking"), bool | None):
        raise UsageError("enable_thinking must be true or false, without quotes")
    return dict(_escape_json(dict(variables), what, tokenizer, tags=False))
