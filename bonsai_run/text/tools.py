"""A request's tools: which of them may be called, and whether a call fits its tool."""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from bonsai_run.errors import (
    BonsaiError,
    Json,
    UsageError,
    about,
    check_json,
    check_text,
    parse_json,
)
from bonsai_run.options.request import Request
from bonsai_run.text.calls import ToolCall, find_calls
from bonsai_run.text.messages import function_of

if TYPE_CHECKING:
    from bonsai_run.text.schema import Schema

_MAX_PYTHON_CHARACTERS = 1 << 16
_PYTHON_STARTS = ("{", "[", "True", "False", "None")
_PARSE_ERRORS = (BonsaiError, SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's


def _parse_lenient_json(text: str) -> Any:
    return parse_json(text, "it", strict=False)


def _parse_python(text: str) -> Any:
    """Parses a JSON value that is written as Python prints it."""
    if len(text) > _MAX_PYTHON_CHARACTERS or not text.startswith(_PYTHON_STARTS):
        raise BonsaiError("it is not Python")
    tree = ast.parse(text, mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict) and len(ast.literal_eval(node)) != len(node.keys):
            raise BonsaiError("it repeats a key")
    value = ast.literal_eval(tree)
    check_json(value, "it")
    return parse_json(json.dumps(value), "it")


def _with_integers(value: Any) -> Any:
    """Returns the value with each whole float, such as 3.0, as an integer."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53
    return int(value) if is_whole else value


def _parsed_values(text: str) -> list[Any]:
    """Returns a list of the value that the text spells in JSON or Python, or an empty list."""
    for parse in (_parse_lenient_json, _parse_python):
        with suppress(*_PARSE_ERRORS):
            value = parse(text.strip())
            check_json(value, "it")
            return [value]
    return []


def _interpretations(value: Any, is_typed: bool) -> Iterator[Any]:
    """Yields what an argument may mean, with the likeliest meaning first."""
    parsed = _parsed_values(value) if isinstance(value, str) else []
    # In tags every value is text, so there 3 more likely means the number than the string.
    # But 1.10 would lose a digit as a number.
    preferred = [] if is_typed else [item for item in parsed if not isinstance(item, str)]
    if preferred and isinstance(preferred[0], float) and repr(preferred[0]) != value.strip():
        preferred = []
    for interpretation in (*preferred, value, *parsed):
        yield interpretation
        yield _with_integers(interpretation)
    if not is_typed:
        yield value.strip()


def _schema_of(function: Json) -> "Schema | None":
    parameters = next((function[key] for key in _SCHEMA_KEYS if function.get(key)), None)
    if parameters is None:
        return None
    from bonsai_run.text.schema import read_schema

    with about(f"tool {function['name'][:40]!r}"):
        return read_schema(parameters)


class Toolbox:
    """Checks a request's tools, and later finds and checks the calls in its answer."""

    def __init__(self, request: Request) -> None:
        check_json(request.tools, "the list of tools")
        numbered = enumerate(request.tools, 1)
        functions = [function_of(tool, f"tool {number}") for number, tool in numbered]
        schemas = {
            check_text(function["name"], "a tool's name"): _schema_of(function)
            for function in functions
        }
        if len(schemas) < len(functions):
            raise BonsaiError("two tools have the same name")
        chosen = request.chosen_tool
        if chosen is not None and chosen not in schemas:
            raise UsageError(
                f"`tool_choice` must be auto, none, required or a tool's name, not {chosen[:40]!r}"
            )
        if request.tool_choice == "none":
            schemas = {}
        elif chosen:
            schemas = {chosen: schemas[chosen]}
        self.schemas = schemas  # The tools that may be called, each with its parameters' schema.
        self.allows_several_calls = request.parallel_tool_calls is not False and chosen is None
        self._turn = len(request.messages)

    def _has_parameter(self, tool: str, name: str) -> bool:
        schema = self.schemas.get(tool)
        if not schema:
            return False
        from bonsai_run.text.schema import subschemas

        return any(name in part.get("properties", ()) for part in subschemas(schema.root))

    def _checked_arguments(self, call: ToolCall) -> Json:
        """Returns the call's arguments, each in the first meaning that its schema allows."""
        if call.name not in self.schemas:
            raise BonsaiError(f"there is no tool {call.name[:40]!r} that may be called")
        check_json(call.arguments, "it")
        schema = self.schemas[call.name]
        arguments = {}
        for key, value in call.arguments.items():
            meanings = list(_interpretations(value, call.is_typed))
            allowed = (
                meaning
                for meaning in meanings
                if not schema or schema.validator.allows_member(key, meaning)
            )
            arguments[key] = next(allowed, meanings[0])
        if schema:
            with about(f"the arguments of {call.name[:40]} do not fit"):
                schema.validator.validate(arguments)
        return arguments

    def split(self, text: str) -> tuple[str, list[Json]]:
        """Returns the text without its calls, and the calls in OpenAI's form."""
        calls: list[Json] = []
        plain_text = ""
        position = 0
        for found in find_calls(text, self._has_parameter):
            arguments = json.dumps(self._checked_arguments(found.call), ensure_ascii=False)
            function = {"name": found.call.name, "arguments": arguments}
            call_id = f"call_{self._turn}_{len(calls)}"
            calls.append({"id": call_id, "type": "function", "function": function})
            plain_text += text[position : found.start].rstrip()
            position = found.end
        if not calls:
            return text, []
        plain_text += text[position:]
        return plain_text.rstrip(), calls if self.allows_several_calls else calls[:1]

    def ends_in_calls(self, text: str) -> bool:
        """Returns whether the text has calls, and only calls from the first one on.

        A call that more thinking follows was only being considered.
        """
        try:
            calls = find_calls(text, self._has_parameter)
        except BonsaiError:
            return False
        next_starts = [found.start for found in calls[1:]] + [len(text)]
        gaps = (text[found.end : start] for found, start in zip(calls, next_starts, strict=False))
        return bool(calls) and not any(gap.strip() for gap in gaps)
