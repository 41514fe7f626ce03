"""`--batch`: JSON Lines in, and one object out for each, in order."""

import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from bonsai_run.answer import Answer
from bonsai_run.cli import output
from bonsai_run.cli.input import BatchLines, parse_batch_line
from bonsai_run.cli.model import describe_settings
from bonsai_run.errors import BonsaiError, Json, warn
from bonsai_run.generate import Batch, Generation
from bonsai_run.model import Model
from bonsai_run.request import make_sampling, with_line
from bonsai_run.system import check_reader
from bonsai_run.task import Reader


@dataclass
class BatchRun:
    _model: Model
    _lines: BatchLines
    _shared: Json
    _console: output.Console
    _under_way: deque[tuple[int, Json]] = field(default_factory=deque)  # each line's number and keys
    _done = _failed = _cut = _tokens = 0
    _started = 0.0

    def _next(self, wait: bool) -> Answer | None:
        if not (taken := self._lines.take(wait)):
            return None
        (number, text), line = taken, Json()

        def keywords() -> Json:
            line.update(parse_batch_line(text))
            if not isinstance(line.get("prompt"), str | None):
                raise BonsaiError('"prompt" must be a string')
            return with_line(self._shared, line)

        answer = self._model.prepare_or_fail(keywords)
        self._under_way.append((number, line))
        return answer

    def _write(self, generation: Generation) -> None:
        number, line = self._under_way.popleft()
        result = ({"id": line["id"]} if "id" in line else {}) | generation.as_json()
        self._console.end_line()
        output.write_result(result | ({"line": number} if generation.error else {}), own_keys=line)
        self._done += 1
        self._failed += bool(generation.error)
        is_cut = generation.stop_reason == "length" and bool(generation.tokens)
        self._cut += is_cut and not generation.answer.request.is_constrained
        self._tokens += len(generation.tokens)

    def _rate(self) -> str:
        seconds = time.monotonic() - self._started
        return f"{self._done} lines done, {self._done / seconds:.1f} lines/s, {self._tokens / seconds:.0f} tok/s"

    def _on_step(self) -> None:
        check_reader()
        self._console.status(self._rate())

    def _keep_finished(self, rest: deque[Generation]) -> None:
        """Lines that are not finished get an error, so that those behind them keep their places."""
        while rest and rest[-1].stop_reason is None:
            rest.pop()
        for generation in rest:
            generation.answer.fail(BonsaiError("the run was interrupted"))
            self._write(generation)

    def run(self, parallel: int | None) -> None:
        model, console = self._model, self._console
        model.start_batch(self._shared, console.progress)
        batch = Batch(model.scheduler, self._next, Reader(parallel), self._on_step)
        self._started = time.monotonic()
        if console.verbose:
            sampling = make_sampling(self._shared, model.checkpoint.metadata)
            console.say(describe_settings(model, sampling, self._started - console.started))
        try:
            for generation in batch:
                self._write(generation)
        except KeyboardInterrupt:
            with suppress(BonsaiError, BrokenPipeError):
                self._keep_finished(batch.unreported)
            raise
        if console.live or console.verbose:
            console.say(self._rate())
        if not self._done:
            warn("the batch has no lines")
        if self._cut:
            warn(f"{self._cut} of {self._done} answers were cut; raise -n or -c for more")
        if self._failed:
            raise BonsaiError(f'{self._failed} of {self._done} lines failed; see "error" in their output')
