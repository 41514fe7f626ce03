"""The main command's work: one prompt or a batch, printed as text or JSON."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from typing import Any

from bonsai_run.cli import input as cli_input
from bonsai_run.cli import output as cli_output
from bonsai_run.cli.output import Console
from bonsai_run.errors import BonsaiError
from bonsai_run.generate import Generation
from bonsai_run.gpu.vram import gigabytes
from bonsai_run.model import Model
from bonsai_run.request import Request, random_seed
from bonsai_run.system import check_reader


def _pieces(generation: Generation, console: Console) -> Iterator[str]:
    """Its error waits, so that what there is gets printed."""
    try:
        for piece in generation:
            check_reader()
            console.end_line()
            yield piece
    except BonsaiError:
        if generation.stop_reason is None:
            raise
    console.end_line()


def _settings(model: Model, request: Request, loaded: float) -> str:
    file, sampling = model.checkpoint, request.sampling
    rotation = f"Hadamard rotation in blocks of {file.rotation.block}" if file.rotation.block else "no rotation"
    draws = [f"{name.replace('_', '-')} {value}" for name, value in asdict(sampling).items()]
    draws = (
        draws
        if sampling.temperature
        else ["greedy", *[draw for draw in draws if "penalty" in draw and sampling.penalty_window]]
    )
    where = model.gpu.name if model.gpu else "the CPU"
    line = f"{file.path} ({file.pack.name}, {rotation}) on {where}, ready in {loaded:.2f} s; {', '.join(draws)}"
    return line + (f"\nGB of VRAM: {vram}" if (vram := model.vram) else "")


def _statistics(model: Model, generation: Generation, loaded: float) -> str:
    t = generation.timings
    parts = [
        f"prompt {t['prompt_n'] - t['cache_n']} tokens at {t['prompt_per_second']:.0f} tok/s",
        f"decode {t['predicted_n']} at {t['predicted_per_second']:.1f} tok/s",
        f"first token after {loaded + t['prompt_ms'] / 1000:.2f} s",
    ]
    if t["cache_n"]:
        parts.insert(1, f"{t['cache_n']} more from the cache")
    if model.gpu:
        parts.append(f"VRAM {gigabytes(model.gpu.in_use())}")
    if "draft_n" in t:
        parts.append(f"drafts accepted {t['draft_n_accepted']} of {t['draft_n']}")
    return ", ".join(parts)


def _write_text(generation: Generation, console: Console) -> None:
    is_open = cli_output.write_answer(_pieces(generation, console), generation.request.is_constrained)
    calls = generation.message["tool_calls"]
    is_empty = not (calls or generation.text.strip("\n"))
    if is_open or is_empty:
        cli_output.write("\n")
    for call in calls:
        cli_output.write_json(call)


def answer_one(model: Model, request: Request, as_json: bool, logits: str | None, console: Console) -> None:
    def on_reasoning(text: str) -> None:
        check_reader()
        console.thinking(text)

    with ExitStack() as stack:
        if logits:
            sink = stack.enter_context(cli_output.logits_file(logits, model.checkpoint.config.vocabulary))
            request = replace(request, on_logits=sink)
        generation = model.answer(replace(request, on_reasoning=on_reasoning), is_last=True)
        loaded = time.monotonic() - console.started
        if console.verbose:
            console.say(_settings(model, request, loaded))
        if as_json:
            deque(_pieces(generation, console), 0)
            cli_output.write_json(generation.as_json())
        else:
            _write_text(generation, console)
    if generation.error:
        raise BonsaiError(generation.error)
    if generation.stop_reason == "length" and generation.tokens and not request.is_constrained:
        console.warn(f"the answer was cut at {len(generation.tokens)} tokens; raise -n or -c for more")
    if console.live or console.verbose:
        console.say(_statistics(model, generation, loaded))


class BatchRun:
    """Without `has_seed`, each line draws its own."""

    def __init__(
        self, model: Model, lines: cli_input.BatchLines, shared: Request, has_seed: bool, console: Console
    ) -> None:
        self._model = model
        self._lines = lines
        self._shared = shared
        self._has_seed = has_seed
        self._console = console
        self._labels: dict[Generation, tuple[int, dict[str, Any]]] = {}  # the number and id of each line under way
        self._done = self._failed = self._cut = self._tokens = 0
        self._started = time.monotonic()

    def _next(self, wait: bool) -> Generation | None:
        if not (taken := self._lines.take(wait)):
            return None
        (number, line), label = taken, dict[str, Any]()

        def request() -> Request:
            item = cli_input.parse_batch_line(line, self._console.warn)
            label.update({"id": item["id"]} if "id" in item else {})
            if not isinstance(item.get("prompt"), str | None):
                raise BonsaiError('"prompt" must be a string')
            if not self._has_seed and item.get("seed") is None:
                item["seed"] = random_seed()
            return self._shared.with_line(item, self._console.warn)

        self._labels[generation := self._model.prepare_or_fail(request)] = number, label
        return generation

    def _write(self, generation: Generation) -> None:
        number, label = self._labels[generation]
        self._console.end_line()
        cli_output.write_json(label | generation.as_json() | ({"line": number} if generation.error else {}))
        del self._labels[generation]
        self._done += 1
        self._failed += bool(generation.error)
        self._cut += (
            generation.stop_reason == "length" and bool(generation.tokens) and not generation.request.is_constrained
        )
        self._tokens += len(generation.tokens)

    def _rate(self) -> str:
        seconds = time.monotonic() - self._started
        return f"{self._done} lines done, {self._done / seconds:.1f} lines/s, {self._tokens / seconds:.0f} tok/s"

    def _on_step(self) -> None:
        check_reader()
        self._console.status(self._rate())

    def _keep_finished(self) -> None:
        """Lines that are not finished get an error, so that those behind them keep their places."""
        rest = list(self._labels)
        while rest and rest[-1].stop_reason is None:
            rest.pop()
        for generation in rest:
            if not generation.is_over:
                generation.fail("the run was interrupted")
            self._write(generation)

    def run(self, parallel: int | None) -> None:
        batch = self._model.batch(self._next, self._shared, parallel, self._on_step)
        console = self._console
        self._started = time.monotonic()
        if console.verbose:
            console.say(_settings(self._model, self._shared, self._started - console.started))
        try:
            for generation in batch:
                self._write(generation)
        except KeyboardInterrupt:
            with suppress(BonsaiError, BrokenPipeError):
                self._keep_finished()
            raise
        if console.live or console.verbose:
            console.say(self._rate())
        if not self._done:
            console.warn("the batch has no lines")
        if self._cut:
            console.warn(f"{self._cut} of {self._done} answers were cut; raise -n or -c for more")
        if self._failed:
            raise BonsaiError(f'{self._failed} of {self._done} lines failed; see "error" in their output')
