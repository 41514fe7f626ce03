"""The frontend of a job: it reads the items, and writes the results."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from bonsai_run import system
from bonsai_run.cli import output, signals
from bonsai_run.cli.commands import RunOptions
from bonsai_run.cli.console import Console
from bonsai_run.cli.frontend import Description, Item, ItemOutcome, NoItem
from bonsai_run.errors import BonsaiError, warn
from bonsai_run.jobs import items
from bonsai_run.jobs.items import Prefetcher
from bonsai_run.jobs.labels import BatchLabeller, Label, Labeller, RowLabeller
from bonsai_run.jobs.progress import JobProgress
from bonsai_run.options.request import Request


def _labeller_for(options: RunOptions, shared: Request) -> Labeller:
    if options.dry_run and options.source != "batch":
        return Labeller()
    if options.source == "rows":
        return RowLabeller(options.key or "answer", shared, options.as_json, bool(options.output))
    return BatchLabeller() if options.source == "batch" else Labeller()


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
        self._labeller = _labeller_for(options, shared)
        self._list_file = options.list_file  # It is None for `--each`.
        if self._list_file and self._list_file != "-" and not os.path.exists(self._list_file):
            next(self._read_items())  # This raises the usual message for a missing file.
        self._file = None
        if options.output is not None:
            from bonsai_run.jobs.resume import OutputFile

            self._file = OutputFile(options.output, options.resume, shared, self._labeller)
            console.needs_stdout = False
        self._items_to_run = self._read_items()
        self._running: dict[int, tuple[Label, str]] = {}  # Each label and digest, by place.
        self._input_failure: BonsaiError | None = None
        self._is_file_checked = False  # True once the output file is known to be this job's.

    def _file_names(self) -> Iterator[str]:
        options = self._options
        names = items.listed_names(options.each_from) if options.each_from else iter(options.each)
        if not options.output:
            return names
        # A pattern or a search that is run again finds the job's own files too.
        own_files = {output.inode_of(options.output + suffix) for suffix in ("", ".old")}
        return (name for name in names if output.inode_of(name) not in own_files)

    def _read_items(self) -> Iterator[Item]:
        source, name = self._options.source, str(self._list_file)
        if source == "each":
            return items.files(self._file_names(), self._shared.raw)
        return items.text_lines(name) if source == "lines" else items.json_lines(name, source)

    def _count_items(self) -> int | None:
        """Returns the number of items for the progress bar, if it can be known in advance."""
        if self._list_file and not (self._console.is_live and os.path.isfile(self._list_file)):
            return None
        with suppress(BonsaiError):
            is_of_files = self._options.source == "each"
            return sum(1 for _ in (self._file_names() if is_of_files else self._read_items()))
        return None

    def progress(self, activity: str, fraction: float) -> None:
        self._console.progress(activity, fraction)

    def resume(self, job_identity: str) -> None:
        assert self._file
        self._items_to_run = self._file.items_to_run(self._items_to_run, job_identity)
        self._is_file_checked = True

    @cached_property
    def _prefetcher(self) -> Prefetcher:
        inputs = [self._list_file] if self._list_file else self._options.each
        may_block = not all(map(items.is_regular_file, inputs))
        return Prefetcher(self._items_to_run, may_block)

    def ready(self, description: Description) -> None:
        unit = {"each": "files", "rows": "rows"}.get(self._options.source, "lines")
        kept = self._file.kept_count if self._file else 0
        self._progress = JobProgress(unit, self._count_items(), kept)
        self._console.ready(description)

    def next_item(self, wait: bool) -> Item | NoItem:
        signals.raise_if_received()
        try:
            item = self._prefetcher.next_item(wait)
            if not item:
                return NoItem(is_end=False)
            label = self._labeller.label(item)
        except StopIteration:
            return NoItem(is_end=True)
        except BonsaiError as error:  # The items before it are answered first.
            self._input_failure = error
            return NoItem(is_end=True)
        digest = self._file.digest_of(label) if self._file else ""
        self._running[item.place] = label._replace(content=""), digest
        return item

    def on_step(self) -> None:
        self._console.check_reader()
        if self._console.is_live:
            self._console.status(self._progress.bar())

    def _write_result(self, label: Label, digest: str, outcome: ItemOutcome) -> None:
        result = self._labeller.shaped(outcome.result)
        if self._file:
            self._file.write(result, label, digest, outcome)
        elif self._options.writes_lines_of_text:
            output.write_on_one_line({} if outcome.error else result)
            if outcome.error:
                self._console.error(f"line {label.name}: {outcome.error}")
        else:
            output.write_json(self._labeller.labelled(result, label))

    def write(self, outcome: ItemOutcome) -> None:
        if not self._progress.done:
            self._check_stdin()
        with signals.uninterrupted():
            if outcome.place not in self._running:  # After an interrupt, it may come again.
                return
            label, digest = self._running.pop(outcome.place)
            if system.is_terminal(1):
                self._console.end_line()
            self._write_result(label, digest, outcome)
            self._progress.add(label.name, outcome)

    def run(self, backend: Any) -> None:
        """Runs the job on a backend or a dry run, and raises at the end if any item failed."""
        file, options = self._file, self._options
        try:
            backend.job(self, self._shared, options.source, options.parallel, bool(file))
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
            hint = "" if options.writes_lines_of_text else "; their output has the errors"
            raise BonsaiError(progress.failures() + hint)
        self._check_stdin()
