"""The tools of a request: which may be called, and whether a call fits its tool."""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from bonsai_run.errors import BonsaiError, Json, UsageError, about, check, check_json, check_text, parse_json
from bonsai_run.options.request import Request
from bonsai_run.text.calls import Call, find_calls
from bonsai_run.text.messages import function_of

if TYPE_CHECKING:
    from bonsai_run.text.schema import Schema

_MAX_PYTHON = 1 << 16  # characters of a value that is written as Python prints it


def _as_python_prints(text: str) -> Any:
    check((len(text) <= _MAX_PYTHON and text.startswith(("{", "[", "True", "False", "None")), "it is not Python"))
    tree = ast.parse(text, mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict):
            check((len(ast.literal_eval(node)) == len(node.keys), "it repeats a key"))
    check_json(value := ast.literal_eval(tree), "it")
    return parse_json(json.dumps(value), "it")


def _with_integers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_integers, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53 else value


def _parsed(text: str) -> list[Any]:
    for parse in (lambda own: parse_json(own, "it", strict=False), _as_python_prints):
        with suppress(BonsaiError, SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            check_json(value := parse(text.strip()), "it")
            return [value]
    return []


def _readings(value: Any, is_typed: bool) -> Iterator[Any]:
    """What an argument may mean, the likeliest first."""
    parsed = _parsed(value) if isinstance(value, str) else []
    first = [] if is_typed else [own for own in parsed if not isinstance(own, str)]
    for reading in (*first, value, *parsed):
        yield reading
        yield _with_integers(reading)
    if not is_typed:
        yield value.strip()


def _schema_of(function: Json) -> "Schema | None":
    """Anthropic's and MCP's names for it are as good as OpenAI's."""
    given = (function[key] for key in ("parameters", "input_schema", "inputSchema") if function.get(key))
    if (parameters := next(given, None)) is None:
        return None
    from bonsai_run.text.schema import read_schema

    with about(f"tool {function['name'][:40]!r}"):
        return read_schema(parameters)


class Toolbox:
    """`schemas` has the tools that may be called."""

    def __init__(self, request: Request) -> None:
        check_json(request.tools, "the list of tools")
        functions = [function_of(tool, f"tool {number}") for number, tool in enumerate(request.tools, 1)]
        schemas = {check_text(own["name"], "a tool's name"): _schema_of(own) for own in functions}
        check((len(schemas) == len(functions), "two tools have the same name"))
        if (name := request.chosen_tool) is not None and name not in schemas:
            raise UsageError(f"`tool_choice` must be auto, none, required or a tool's name, not {name[:40]!r}")
        self.schemas = {} if request.tool_choice == "none" else {name: schemas[name]} if name else schemas
        self.takes_several = request.parallel_tool_calls is not False and name is None
        self._turn = len(request.messages)

    def _declares(self, tool: str, key: str) -> bool:
        if not (schema := self.schemas.get(tool)):
            return False
        from bonsai_run.text.schema import parts

        return any(key in part.get("properties", ()) for part in parts(schema.whole))

    def _arguments(self, call: Call) -> Json:
        check((call.name in self.schemas, f"there is no tool {call.name[:40]!r} that may be called"))
        check_json(call.arguments, "it")
        schema, arguments = self.schemas[call.name], {}
        for key, value in call.arguments.items():
            readings = list(_readings(value, call.is_typed))
            fitting = (own for own in readings if not schema or schema.validator.allows_member(key, own))
            arguments[key] = next(fitting, readings[0])
        if schema:
            with about(f"the arguments of {call.name[:40]} do not fit"):
                schema.validator.check(arguments)
        return arguments

    def split(self, text: str) -> tuple[str, list[Json]]:
        """The text without its calls, and those in OpenAI's form."""
        words, calls, at = [], list[Json](), 0
        for start, end, call in find_calls(text, self._declares):
            function = {"name": call.name, "arguments": json.dumps(self._arguments(call), ensure_ascii=False)}
            calls.append({"id": f"call_{self._turn}_{len(calls)}", "type": "function", "function": function})
            words.append(text[at:start].rstrip())
            at = end
        rest = "".join(words) + text[at:]
        return (rest.rstrip(), calls if self.takes_several else calls[:1]) if calls else (text, [])

    def ends_in_calls(self, text: str) -> bool:
        """And has none before those, which would be drafts."""
        with suppress(BonsaiError):
            found = find_calls(text, self._declares)
            starts = [start for start, _, _ in found[1:]] + [len(text)]
            return bool(found) and not any(
                text[own[1] : start].strip() for own, start in zip(found, starts, strict=True)
            )
        return False
