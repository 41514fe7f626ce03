"""`--batch`, `--lines` and `--each`: many items in, and one line out for each, in order."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from bonsai_run.cli import items, openai, output
from bonsai_run.cli.commands import RunOptions
from bonsai_run.cli.items import Item
from bonsai_run.cli.model import describe_settings
from bonsai_run.cli.resume import OutputFile, describe_job
from bonsai_run.cli.signals import uninterrupted
from bonsai_run.cli.tally import Tally
from bonsai_run.errors import BonsaiError, Json, check, check_text, warn
from bonsai_run.line import with_line
from bonsai_run.request import make_sampling, token_limit

if TYPE_CHECKING:
    from bonsai_run.answer import Answer
    from bonsai_run.generate import Batch, Generation
    from bonsai_run.model import Model


class Job:
    """Making one checks its input and output, before any model is loaded. `check_stdin` comes before the first line."""

    def __init__(
        self, options: RunOptions, shared: Json, console: output.Console, check_stdin: Callable[[], None]
    ) -> None:
        self._options = options
        self._shared = shared
        self._console = console
        self._check_stdin = check_stdin
        self._source = options.batch or options.lines
        if self._source and self._source != "-" and not os.path.exists(self._source):
            next(self._items())  # which says so
        self._file = None if options.output is None else OutputFile(options.output, options.resume)
        if self._file:  # stdout's reader may go
            console.check_reader = lambda: None
        self._is_text = bool(options.lines and not options.as_json and not self._file)
        self._under_way: dict[Answer, tuple[Item, Json]] = {}  # with a batch line's keys

    def _items(self) -> Iterator[Item]:
        if not self._source:
            return items.files(list(self._options.each), self._shared.get("raw", False))
        return (items.json_lines if self._options.batch else items.text_lines)(self._source)

    def _total(self) -> int | None:
        if not self._source:
            return len(self._options.each)
        with suppress(BonsaiError):
            return sum(1 for _ in self._items()) if self._console.live and os.path.isfile(self._source) else None
        return None

    def _is_blank(self, item: Item) -> bool:
        return bool(self._options.lines) and items.is_blank(item.text)

    def _keywords(self, item: Item, line: Json) -> Json:
        """It fills in `line`."""
        check((not item.failure, item.failure), (not self._is_blank(item), "the line is blank"))
        if not self._options.batch:
            parts = (self._shared.get("prompt"), check_text(item.text, "the line"))
            return self._shared | {"prompt": "\n\n".join(filter(None, parts))}
        line.update(items.parse_line(item.text))
        if openai.is_request(line):
            return with_line(self._shared, openai.keys_of(line))
        check((isinstance(line.get("prompt"), str | None), '"prompt" must be a string'))
        return with_line(self._shared, line)

    def _next(self, waiting: items.Prefetcher, wait: bool) -> "Answer | None":
        if not (item := waiting.take(wait)):
            return None
        answer = self._model.prepare_or_fail(partial(self._keywords, item, line := Json()))
        self._under_way[answer] = item, line
        return answer

    def _result(self, item: Item, line: Json, generation: "Generation", error: str | None) -> Json:
        if self._is_blank(item):
            return {"id": item.name, "text": ""}
        result = generation.as_json() | ({"error": error} if error else {})
        if not self._options.batch:
            return {"id": item.name} | {
                key: own for key, own in result.items() if key not in ("prompt_tokens", "tokens")
            }
        if openai.is_request(line):
            result = openai.response(line, item.place + 1, generation, self._model, error)
        return ({"id": line["id"]} if "id" in line else {}) | result | ({"line": item.name} if error else {})

    def _write(self, generation: "Generation") -> None:
        if not self._tally.done:
            self._check_stdin()
        with uninterrupted():
            item, line = self._under_way.pop(answer := generation.answer)
            keys = line["body"] if openai.is_request(line) and isinstance(line["body"], dict) else line
            error = None if self._is_blank(item) else generation.error and output.spell_error(generation.error, keys)
            if os.isatty(1):
                self._console.end_line()
            if self._file:
                self._file.write(item, self._result(item, line, generation, error), answer)
            elif not self._is_text:
                output.write_json(self._result(item, line, generation, error))
            else:
                output.write_on_one_line("" if generation.error else generation.text, generation.message["tool_calls"])
            self._count(item, generation, error)

    def _count(self, item: Item, generation: "Generation", error: str | None) -> None:
        tally = self._tally
        tally.done += 1
        tally.tokens += len(generation.tokens)
        tally.cut += generation.answer.deserves_warning
        if error:
            tally.fail(item.name)
            if self._is_text:
                self._console.error(f"line {item.name}: {error}")

    def _on_step(self) -> None:
        self._console.check_reader()
        if self._console.live:
            self._console.status(self._tally.progress())

    def _keep_finished(self, batch: "Batch") -> None:
        """Items that are not finished get an error, so that those behind them keep their places."""
        rest = [own for own in batch.unreported if own.answer in self._under_way]
        while rest and rest[-1].stop_reason is None:
            rest.pop()
        for generation in rest:
            generation.answer.fail(BonsaiError("the run was interrupted"))
            self._write(generation)

    def _answer_all(self, remaining: Iterator[Item]) -> None:
        model, console = self._model, self._console
        names = [self._source] if self._source else self._options.each
        waiting = items.Prefetcher(remaining, may_wait=not all(map(items.is_file, names)))
        batch = model.start_batch(self._shared, partial(self._next, waiting), self._options.parallel, console.progress)
        unit = "lines" if self._source else "files"
        self._tally = Tally(unit, self._total(), self._file.kept if self._file else 0)
        if console.verbose:
            sampling = make_sampling(self._shared, model.checkpoint.metadata)
            console.say(describe_settings(model, sampling, console.seconds))
        batch.on_step = self._on_step
        try:
            for generation in batch:
                self._write(generation)
        except KeyboardInterrupt:
            with suppress(BonsaiError, BrokenPipeError):
                self._keep_finished(batch)
            raise

    def run(self, model: "Model") -> None:
        self._model, remaining, file = model, self._items(), self._file
        if file:
            kind = "batch" if self._options.batch else "lines" if self._options.lines else "each"
            limit = token_limit(self._shared.get("max_tokens"))
            remaining = file.items_to_run(remaining, describe_job(model, self._shared, kind), kind != "batch", limit)
        try:
            self._answer_all(remaining)
        except (KeyboardInterrupt, BonsaiError):
            if file:
                with suppress(BonsaiError):
                    file.put_in_order()
            raise
        if file:
            file.put_in_order()
        tally = self._tally
        if self._console.live or self._console.verbose:
            self._console.say(tally.summary())
        if not tally.done + tally.kept:
            warn(f"the job has no {tally.unit}")
        if tally.cut:
            warn(f"{tally.cut} of {tally.done} answers were cut; raise -n for more")
        if tally.failed:
            raise BonsaiError(tally.failures() + ("" if self._is_text else '; see "error" in their output'))
