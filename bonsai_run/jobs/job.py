"""`--batch`, `--lines` and `--each`: many items in, and one line out for each, in order."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from bonsai_run.cli import output
from bonsai_run.cli.commands import RunOptions
from bonsai_run.cli.signals import uninterrupted
from bonsai_run.errors import BonsaiError, Json, warn
from bonsai_run.jobs import items
from bonsai_run.jobs.items import Item
from bonsai_run.jobs.progress import Tally
from bonsai_run.options.request import token_limit


class Job:
    """The front of a job: it reads the items that a backend takes, and writes its results.

    Making one checks its input and output, before any model is loaded. `check_stdin` comes before the first line.
    """

    def __init__(self, options: RunOptions, console: output.Console, check_stdin: Callable[[], None]) -> None:
        self.progress = console.progress
        self._options = options
        self._shared: Json = {}
        self._console = console
        self._check_stdin = check_stdin
        self._source = options.batch or options.lines
        self._kind = "batch" if options.batch else "lines" if options.lines else "each"
        if self._source and self._source != "-" and not os.path.exists(self._source):
            next(self._items())  # which says so
        self._file = None
        if options.output is not None:
            from bonsai_run.jobs.resume import OutputFile

            self._file = OutputFile(options.output, options.resume)
            console.check_reader = lambda: None  # stdout's reader may go
        self._is_text = bool(options.lines and not options.as_json and not self._file)
        self._under_way: dict[int, Item] = {}
        self._remaining: Iterator[Item] = iter(())
        self._failure: BonsaiError | None = None  # of the input
        self._is_checked = False  # whether the file is known to be this job's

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

    def resume(self, description: str) -> None:
        assert self._file
        limit = token_limit(self._shared.get("max_tokens"))
        self._remaining = self._file.items_to_run(self._remaining, description, self._kind != "batch", limit)
        self._is_checked = True

    def begin(self, description: Any) -> None:
        names = [self._source] if self._source else self._options.each
        self._waiting = items.Prefetcher(self._remaining, may_wait=not all(map(items.is_file, names)))
        self._tally = Tally("lines" if self._source else "files", self._total(), self._file.kept if self._file else 0)
        self._console.ready(description)

    def take(self, wait: bool) -> Any:
        """The next item, None if it has yet to arrive, or False after the last. A failure waits for those before."""
        try:
            if item := self._waiting.take(wait):
                self._under_way[item.place] = item
            return item
        except StopIteration:
            return False
        except BonsaiError as error:
            self._failure = error
            return False

    def on_step(self) -> None:
        self._console.check_reader()
        if self._console.live:
            self._console.status(self._tally.progress())

    def write(self, place: int, result: Json, facts: Json) -> None:
        """After an interrupt, a result may come a second time."""
        tally, error = self._tally, facts["error"]
        if not tally.done:
            self._check_stdin()
        with uninterrupted():
            if not (item := self._under_way.pop(place, None)):
                return
            if os.isatty(1):
                self._console.end_line()
            if self._file:
                self._file.write(item, result, facts)
            elif not self._is_text:
                output.write_json(result)
            else:
                calls = result["message"]["tool_calls"] if "message" in result else []
                output.write_on_one_line("" if error else result["text"], calls)
            tally.done += 1
            tally.tokens += facts["tokens"]
            tally.cut += facts["deserves_warning"]
            if error:
                tally.fail(item.name)
            if error and self._is_text:
                self._console.error(f"line {item.name}: {error}")

    def run(self, backend: Any, shared: Json) -> None:
        self._shared, file = shared, self._file
        self._remaining = self._items()
        try:
            backend.job(self, shared, self._kind, self._options.parallel, bool(file))
            if self._failure:
                raise self._failure
        except (KeyboardInterrupt, BonsaiError):
            if file and self._is_checked:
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
        self._check_stdin()
