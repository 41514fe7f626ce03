"""Messages and tools as OpenAI's clients write them, brought into the one form that templates read, and shielded."""

import json
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from bonsai_run.errors import BonsaiError, Json, UsageError, check_json, check_text, parse_json, warn
from bonsai_run.text.tokenizer import Tokenizer

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_KEYS = ("role", "content", "name", "tool_call_id")
_ASSISTANT_KEYS = ("reasoning_content", "reasoning", "thinking", "tool_calls")
_UNSUPPORTED = ("images", "audio", "function_call", "refusal")


def _content(content: Any, what: str) -> str:
    if isinstance(content, str | None):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind not in ("text", "input_text", "output_text"):
            raise BonsaiError(f"{what} has a part of type {kind!r}; only text is supported")
        texts.append(part.get("text") if isinstance(part, dict) else part)
    if not all(isinstance(text, str) for text in texts):
        raise BonsaiError(f'{what}\'s "content" must be text, null or a list of text parts')
    return "\n".join(map(str, texts))


def function_of(item: Any, what: str) -> Json:
    """Of a tool or a call, with or without OpenAI's wrapper."""
    function = item.get("function", item) if isinstance(item, dict) and item.get("type") in ("function", None) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise BonsaiError(f'{what} must be like {{"type": "function", "function": {{"name": ...}}}}')
    return function


def _call(call: Any, what: str) -> Json:
    function = function_of(call, what)
    arguments = function.get("arguments") or {}
    arguments = parse_json(arguments, f'{what}\'s "arguments"') if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise BonsaiError(f'{what}\'s "arguments" must be an object, or one as JSON in a string')
    check_json(arguments, f'{what}\'s "arguments"')
    known = {"id": call["id"]} if "id" in call else {}
    return known | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def tidy_message(message: Any, what: str) -> Json:
    if not isinstance(message, dict) or not (role := _ROLES.get(str(message.get("role")))):
        raise BonsaiError(f'{what} must be an object whose "role" is one of {", ".join(_ROLES)}')
    known = _KEYS + _ASSISTANT_KEYS if role == "assistant" else _KEYS
    for key, value in message.items():
        if value and key not in known and key in _UNSUPPORTED + _ASSISTANT_KEYS:
            raise BonsaiError(f'{what} has "{key}", which a {role} message cannot pass to the model')
        if value and key not in known:
            warn(f"{json.dumps(key[:40])} in a {role} message is ignored")
    if "content" not in message and not message.get("tool_calls"):
        raise BonsaiError(f'{what} has no "content"')
    result: Json = {key: message[key] for key in _KEYS if message.get(key) is not None}
    result |= {"role": role, "content": _content(message.get("content"), what)}
    if role == "assistant":
        if thinking := message.get("reasoning_content") or message.get("reasoning") or message.get("thinking"):
            result["reasoning_content"] = _content(thinking, what)
        if not isinstance(calls := message.get("tool_calls") or [], list):
            raise BonsaiError(f'{what}\'s "tool_calls" must be a list')
        if calls:
            result["tool_calls"] = [_call(call, f"a tool call of {what}") for call in calls]
    return result


def _in_order_of_calls(calls: list[Json], results: list[Json]) -> list[Json]:
    """Templates show no ids, so a result's place is all that ties it to its call."""
    places, placed = defaultdict[str, deque[int]](deque), {}
    for place, call in enumerate(calls):
        places[str(call.get("id"))].append(place)
    has_ids = any(call.get("id") for call in calls)
    for result in (own for own in results if has_ids and own.get("tool_call_id")):
        if not places[name := str(result["tool_call_id"])]:
            raise BonsaiError(f"the tool result for {name[:40]!r} answers no call of the turn before, or does so twice")
        placed[places[name].popleft()] = result
    others = (own for own in results if not (has_ids and own.get("tool_call_id")))
    ordered = [placed.get(place) or next(others, None) for place in range(len(results))]
    if None in ordered:
        raise BonsaiError(f"the tool call {str(calls[ordered.index(None)].get('id'))[:40]!r} has no result")
    return [own for own in ordered if own]


def _match_results(messages: list[Json]) -> None:
    starts = [index for index, own in enumerate(messages) if own["role"] == "assistant"]
    for start, end in pairwise([*starts, len(messages)]):
        places = [index for index in range(start, end) if messages[index]["role"] == "tool"]
        results = _in_order_of_calls(messages[start].get("tool_calls", []), [messages[index] for index in places])
        for index, result in zip(places, results, strict=True):
            messages[index] = result


def _shielded(value: Any, what: str, tokenizer: Tokenizer, tags: bool) -> Any:
    inner = partial(_shielded, what=what, tokenizer=tokenizer, tags=tags)
    if isinstance(value, dict):
        return {inner(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    return tokenizer.shield(check_text(value, what), tags) if isinstance(value, str) else value


def tidy_messages(messages: Sequence[Any], tokenizer: Tokenizer) -> list[Json]:
    check_json(messages, "the list of messages")
    tidied = [tidy_message(message, f"message {number}") for number, message in enumerate(messages, 1)]
    _match_results(tidied)
    return [_shielded(own, "a message", tokenizer, tags=own["role"] in ("user", "tool")) for own in tidied]


def tidy_tools(tools: Sequence[Any], tokenizer: Tokenizer) -> list[Json]:
    return [_shielded(tool, "a tool", tokenizer, tags=True) for tool in tools]


def tidy_variables(variables: Mapping[str, Any], tokenizer: Tokenizer) -> Json:
    check_json(dict(variables), what := "`template_kwargs`")
    if taken := variables.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise UsageError(f"{what} cannot set {min(taken)}")
    if not isinstance(variables.get("enable_thinking"), bool | None):
        raise UsageError("enable_thinking must be true or false, without quotes")
    return dict(_shielded(dict(variables), what, tokenizer, tags=False))
