"""The frontend of `--batch`, `--lines` and `--each`: it reads the items, and writes the results."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress

from bonsai_run import system
from bonsai_run.cli import output
from bonsai_run.cli.commands import RunOptions
from bonsai_run.cli.console import Console
from bonsai_run.cli.frontend import Backend, Description, ItemOutcome, NoItem
from bonsai_run.cli.signals import uninterrupted
from bonsai_run.errors import BonsaiError, warn
from bonsai_run.jobs import items
from bonsai_run.jobs.items import Item, Prefetcher
from bonsai_run.jobs.progress import JobProgress
from bonsai_run.options.request import Request


class Job:
    """A `frontend.JobFrontend`. Making one checks its input and output, before any model is loaded.

    It calls `check_stdin` before the first line of output, and after the last.
    """

    def __init__(
        self,
        options: RunOptions,
        shared: Request,
        console: Console,
        check_stdin: Callable[[], None],
    ) -> None:
        self._options = options
        self._shared = shared
        self._console = console
        self._check_stdin = check_stdin
        self._lines_file = options.batch or options.lines  # It is None for `--each`.
        self._source = "batch" if options.batch else "lines" if options.lines else "each"
        if self._lines_file and self._lines_file != "-" and not os.path.exists(self._lines_file):
            next(self._read_items())  # This raises the usual message for a missing file.
        self._file = None
        if options.output is not None:
            from bonsai_run.jobs.resume import OutputFile

            self._file = OutputFile(options.output, options.resume)
            console.needs_stdout = False
        self._writes_text = bool(options.lines and not options.as_json and not self._file)
        self._items_to_run = self._read_items()
        self._running: dict[int, Item] = {}  # by place
        self._input_failure: BonsaiError | None = None
        self._is_file_checked = False  # True once the output file is known to be this job's.

    def _read_items(self) -> Iterator[Item]:
        if not self._lines_file:
            return items.files(list(self._options.each), self._shared.raw)
        if self._options.batch:
            return items.json_lines(self._lines_file)
        return items.text_lines(self._lines_file)

    def _count_items(self) -> int | None:
        """Returns the number of items for the progress bar, if it can be known in advance."""
        if not self._lines_file:
            return len(self._options.each)
        if self._console.is_live and os.path.isfile(self._lines_file):
            with suppress(BonsaiError):
                return sum(1 for _ in self._read_items())
        return None

    def progress(self, activity: str, fraction: float) -> None:
        self._console.progress(activity, fraction)

    def resume(self, job_identity: str) -> None:
        assert self._file
        self._items_to_run = self._file.items_to_run(
            self._items_to_run,
            job_identity,
            has_names=self._source != "batch",
            token_limit=self._shared.token_limit,
        )
        self._is_file_checked = True

    def ready(self, description: Description) -> None:
        inputs = [self._lines_file] if self._lines_file else self._options.each
        may_block = not all(map(items.is_regular_file, inputs))
        self._prefetcher = Prefetcher(self._items_to_run, may_block)
        unit = "lines" if self._lines_file else "files"
        kept = self._file.kept_count if self._file else 0
        self._progress = JobProgress(unit, self._count_items(), kept)
        self._console.ready(description)

    def next_item(self, wait: bool) -> Item | NoItem:
        try:
            item = self._prefetcher.next_item(wait)
        except StopIteration:
            return NoItem(is_end=True)
        except BonsaiError as error:  # The items before it are answered first.
            self._input_failure = error
            return NoItem(is_end=True)
        if not item:
            return NoItem(is_end=False)
        self._running[item.place] = item
        return item

    def on_step(self) -> None:
        self._console.check_reader()
        if self._console.is_live:
            self._console.status(self._progress.bar())

    def _write_result(self, item: Item, outcome: ItemOutcome) -> None:
        result = outcome.result
        if self._file:
            self._file.write(item, outcome)
        elif self._writes_text:
            calls = result["message"]["tool_calls"] if "message" in result else []
            output.write_on_one_line("" if outcome.error else result["text"], calls)
            if outcome.error:
                self._console.error(f"line {item.name}: {outcome.error}")
        else:
            output.write_json(result)

    def write(self, outcome: ItemOutcome) -> None:
        if not self._progress.done:
            self._check_stdin()
        with uninterrupted():
            item = self._running.pop(outcome.place, None)
            if not item:  # After an interrupt, an outcome may come a second time.
                return
            if system.is_terminal(1):
                self._console.end_line()
            self._write_result(item, outcome)
            self._progress.add(item, outcome)

    def run(self, backend: Backend) -> None:
        """Runs the whole job, and raises at the end if any item failed."""
        file = self._file
        try:
            backend.job(self, self._shared, self._source, self._options.parallel, bool(file))
            if self._input_failure:
                raise self._input_failure
        except (KeyboardInterrupt, BonsaiError):
            if file and self._is_file_checked:
                with suppress(BonsaiError):
                    file.put_in_order()
            raise
        if file:
            file.put_in_order()

        progress = self._progress
        if self._console.is_watched:
            self._console.say(progress.summary())
        if not progress.done and not progress.kept:
            warn(f"the job has no {progress.unit}")
        if progress.cut:
            warn(f"{progress.cut} of {progress.done} answers were cut; raise -n for more")
        if progress.failed:
            hint = "" if self._writes_text else '; see "error" in their output'
            raise BonsaiError(progress.failures() + hint)
        self._check_stdin()
