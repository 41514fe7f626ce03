"""Finds tool calls in an answer: Qwen3's JSON, or the later tags whose values take their types from the tool."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from bonsai_run.errors import BonsaiError, Json, parse_json, warn
from bonsai_run.text.messages import function_of

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL)
_AS_PYTHON_PRINTS = {"True": "true", "False": "false", "None": "null"}  # which some templates teach
_TYPES: dict[str, list[type]] = {
    "null": [type(None)],
    "boolean": [bool],
    "integer": [int],
    "number": [int, float],
    "string": [str],
    "array": [list],
    "object": [dict],
}
_CLOSES_TRIED = 8  # an argument may hold the closing tag itself


def _refuse(problem: str) -> None:
    raise BonsaiError(problem)


def _allowed_types(schema: Any, root: Json, depth: int = 0) -> set[type]:
    """Empty if the schema does not say."""
    if not isinstance(schema, dict) or depth > 4:
        return set()
    if names := schema.get("type"):
        return {kind for name in (names if isinstance(names, list) else [names]) for kind in _TYPES.get(str(name), ())}
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return set(map(type, values))
    parts = [part for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list) for part in schema[key]]
    with suppress(KeyError, TypeError, ValueError):
        _, group, name = str(schema["$ref"]).split("/")
        parts.append(root[group][name])
    return {kind for part in parts for kind in _allowed_types(part, root, depth + 1)}


def _typed(name: str, text: str, parameters: Any) -> Any:
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    allowed = _allowed_types(properties.get(name), parameters) if isinstance(properties, dict) else set()
    with suppress(BonsaiError):
        value = parse_json(_AS_PYTHON_PRINTS.get(text.strip(), text), name, _refuse)
        if not isinstance(value, str) and (type(value) in allowed or not allowed):
            return value
    if allowed and str not in allowed:
        raise BonsaiError(f"its {name} is not of the tool's type")
    return text


def _parse(body: str, functions: dict[str, Json]) -> Json:
    if tags := _FUNCTION.fullmatch(body):
        name, arguments, at = tags[1].strip(), {}, 0
        while parameter := _PARAMETER.match(tags[2], at):
            if (key := parameter[1].strip()) in arguments:
                raise BonsaiError(f"it gives {key} twice")
            arguments[key] = _typed(key, parameter[2], functions.get(name, {}).get("parameters"))
            at = parameter.end()
        if tags[2][at:].strip():
            raise BonsaiError("its parameters are not closed")
    else:
        call = parse_json(body, "it", _refuse)
        name = function_of(call, "it")["name"]
        arguments = call.get("arguments", {})
        arguments = parse_json(arguments, "it", _refuse) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict) or call.keys() - {"name", "arguments"}:
            raise BonsaiError("it is not a name with an object of arguments")
    if name not in functions:
        raise BonsaiError(f"there is no tool {name[:40]!r}")
    return {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}


class CallFilter:
    """Passes text on up to the first call. What follows waits for the end, and gives `calls` and the text between."""

    def __init__(self, tools: Sequence[Json], turn: int) -> None:
        self._functions = {function["name"]: function for function in (function_of(tool, "a tool") for tool in tools)}
        self._turn, self._held = turn, ""
        self.calls: list[Json] = []

    def _take_call(self, text: str, start: int) -> int:
        """Returns the end of the call whose body starts there, or 0 if it is malformed."""
        problem = "it is not closed"
        for close in islice(re.compile(CLOSE).finditer(text, start), _CLOSES_TRIED):
            try:
                function = _parse(text[start : close.start()].strip(), self._functions)
            except BonsaiError as error:
                problem = str(error) if problem == "it is not closed" else problem
            else:
                call_id = f"call_{self._turn}_{len(self.calls)}"
                self.calls.append({"id": call_id, "type": "function", "function": function})
                return close.end()
        warn(f"a tool call stays text, because {problem}")
        return 0

    def feed(self, text: str, final: bool = False) -> str:
        text = self._held + text
        if not final:
            starts = (at for at in range(max(0, len(text) - len(OPEN)), len(text)) if OPEN.startswith(text[at:]))
            shown = text[: text.find(OPEN) if OPEN in text else next(starts, len(text))].rstrip()
            self._held = text[len(shown) :]
            return shown
        shown, at = "", 0
        while (start := text.find(OPEN, at)) >= 0:
            end = self._take_call(text, start + len(OPEN))
            shown += text[at:start].rstrip() if end else text[at : start + len(OPEN)]
            at = end or start + len(OPEN)
        return (shown + text[at:]).rstrip() if self.calls else text
