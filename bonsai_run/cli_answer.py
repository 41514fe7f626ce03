"""The main command's work: one prompt or a batch, printed as text or JSON."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from bonsai_run import cli_input, cli_output
from bonsai_run.chat import Chat, as_prompt
from bonsai_run.cli_output import Console
from bonsai_run.errors import BonsaiError, UsageError
from bonsai_run.generate import Generation, Request
from bonsai_run.gpu_fit import gigabytes
from bonsai_run.model import Model
from bonsai_run.system import check_reader

_NO_ANSWER = (
    "thinking used every token and left no answer; raise -n or -c, or use --reasoning off or --reasoning-budget"
)


def _start(model: Model, request: Request, console: Console) -> Generation:
    def on_reasoning(text: str) -> None:
        check_reader()
        console.thinking(text)

    return model.answer(replace(request, on_reasoning=on_reasoning))


def _pieces(generation: Generation, console: Console) -> Iterator[str]:
    for piece in generation:
        check_reader()
        console.end_line()
        yield piece
    console.end_line()


def _left_no_answer(generation: Generation) -> bool:
    thought = generation.thinking or generation.reasoning
    return bool(generation.tokens and thought and not generation.text and generation.stop_reason != "stop")


def _statistics(model: Model, generation: Generation, loaded: float) -> str:
    t = generation.timings
    parts = [
        f"prompt {t['prompt_n']} tokens at {t['prompt_per_second']:.0f} tok/s",
        f"decode {t['predicted_n']} at {t['predicted_per_second']:.1f} tok/s",
        f"first token after {loaded + t['prompt_ms'] / 1000:.2f} s",
    ]
    if model.gpu:
        parts.append(f"VRAM {gigabytes(model.gpu.in_use())}")
    if "draft_n" in t:
        parts.append(f"drafts accepted {t['draft_n_accepted']} of {t['draft_n']}")
    return ", ".join(parts)


def answer_one(model: Model, request: Request, as_json: bool, logits: Path | None, console: Console) -> None:
    with ExitStack() as stack:
        if logits:
            if logits.exists() and logits.samefile(model.checkpoint.path):
                raise UsageError("--logits-out would overwrite the model; name an .npy file")
            sink = stack.enter_context(cli_output.logits_file(logits, model.checkpoint.config.vocabulary))
            request = replace(request, on_logits=sink)
        generation = _start(model, request, console)
        loaded = time.monotonic() - console.started
        if console.verbose:
            where = model.gpu.name if model.gpu else "the CPU"
            console.say(f"{model.checkpoint.path} on {where}, ready in {loaded:.2f} s; {request.sampling}")
        if as_json:
            list(_pieces(generation, console))
            cli_output.write_json(generation.as_json())
        else:
            cli_output.write_answer(_pieces(generation, console))
    if _left_no_answer(generation):
        raise BonsaiError(_NO_ANSWER)
    if generation.stop_reason == "length" and generation.tokens:
        console.warn(f"the answer was cut at {len(generation.tokens)} tokens; raise -n or -c for more")
    if console.live or console.verbose:
        console.say(_statistics(model, generation, loaded))


def _answer_line(model: Model, item: dict[str, Any], shared: Request, console: Console) -> dict[str, Any]:
    prompt, system = item.get("prompt"), item.get("system")
    if not isinstance(prompt, str) or not isinstance(system, str | None):
        raise BonsaiError('"prompt" must be a string, and "system" too if it is there')
    chat = shared.prompt if isinstance(shared.prompt, Chat) else Chat()
    source = as_prompt(chat if system is None else replace(chat, system=system), prompt, raw=chat is not shared.prompt)
    generation = _start(model, replace(shared, prompt=source), console)
    list(_pieces(generation, console))
    return generation.as_json() | ({"error": _NO_ANSWER} if _left_no_answer(generation) else {})


def answer_batch(model: Model, file: str, shared: Request, console: Console) -> None:
    model.engine(1)  # what would fail every line fails once, here
    lines = failures = cut = 0
    for number, line in cli_input.batch_lines(file):
        result: dict[str, Any] = {}
        try:
            item = cli_input.parse_batch_line(line)
            result |= {"id": item["id"]} if "id" in item else {}
            result |= _answer_line(model, item, shared, console)
        except BonsaiError as error:
            result["error"] = str(error)
        if "error" in result:
            result["line"] = number
        cli_output.write_json(result)
        lines, failures, cut = lines + 1, failures + ("error" in result), cut + (result.get("stop_reason") == "length")
    if cut:
        console.warn(f"{cut} of {lines} answers were cut; raise -n or -c for more")
    if failures:
        raise BonsaiError(f'{failures} of {lines} lines failed; see "error" in their output')
