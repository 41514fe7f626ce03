"""The model `bonsai` for simonw's `llm`, which runs the command on a kept model.

See `docs/plugins.md`.
"""

import codecs
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryFile
from typing import Any

import llm
from llm import parts

from bonsai_run.errors import Json

_COMMAND = (sys.executable, "-m", "bonsai_run", "--messages", "-", "--quiet")


def _turns_of(message: Any) -> Iterator[Json]:
    """Yields one of `llm`'s messages in OpenAI's form, where each tool result is a turn."""
    turn: Json = {"role": message.role, "content": ""}
    for part in message.parts:
        if isinstance(part, parts.ToolResultPart):
            yield {"role": "tool", "tool_call_id": part.tool_call_id, "content": part.output}
        elif isinstance(part, parts.ToolCallPart):
            function = {"name": part.name, "arguments": part.arguments}
            turn.setdefault("tool_calls", []).append(
                {"id": part.tool_call_id, "function": function}
            )
        elif isinstance(part, parts.TextPart):
            turn["content"] += part.text
    if message.role != "tool":
        yield turn


def _run(request: Json, *options: str) -> Iterator[str]:
    """Yields the command's output as it comes."""
    environment = {"BONSAI_KEEP_ALIVE": "5m"} | os.environ
    with TemporaryFile() as stdin:
        stdin.write(json.dumps(request).encode())
        stdin.seek(0)
        streams: Any = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([*_COMMAND, *options], env=environment, bufsize=0, **streams) as call:
            assert call.stdout and call.stderr
            yield from codecs.iterdecode(iter(partial(call.stdout.read, 4096), b""), "utf-8")
            message = call.stderr.read().decode().strip()
    if call.returncode:
        raise llm.ModelError(message)


class Bonsai(llm.Model):  # type: ignore[misc]
    model_id = "bonsai"
    can_stream = True
    supports_schema = True
    supports_tools = True

    class Options(llm.Options):  # type: ignore[misc]
        path: str | None = None
        temperature: float | None = None
        top_k: int | None = None
        top_p: float | None = None
        seed: int | None = None
        max_tokens: int | None = None
        reasoning: bool | None = None
        reasoning_budget: int | None = None

    def execute(self, prompt: Any, stream: bool, response: Any, conversation: Any) -> Iterator[str]:
        request = prompt.options.model_dump(exclude_none=True)
        model = ("--model", request.pop("path")) if "path" in request else ()
        request["messages"] = [turn for message in prompt.messages for turn in _turns_of(message)]
        request["json_schema"] = prompt.schema
        request["tools"] = [
            {
                "type": "function",
                "function": {
                    "name": tool.name,
                    "description": tool.description or "",
                    "parameters": tool.input_schema,
                },
            }
            for tool in prompt.tools
        ]
        if stream and not prompt.tools:
            held = ""  # The command ends its answer with a newline, which `llm` adds itself.
            for piece in _run(request, *model):
                text = held + piece
                held = "\n" if text.endswith("\n") else ""
                yield text.removesuffix("\n")
            return

        result = json.loads("".join(_run(request, *model, "--json")))
        response.set_usage(input=len(result["prompt_tokens"]), output=len(result["tokens"]))
        yield result["text"]
        for call in result["message"]["tool_calls"]:
            function = call["function"]
            arguments = json.loads(function["arguments"])
            response.add_tool_call(llm.ToolCall(function["name"], arguments, call["id"]))


@llm.hookimpl  # type: ignore[untyped-decorator]
def register_models(register: Callable[[Any], None]) -> None:
    register(Bonsai())
