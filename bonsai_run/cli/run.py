"""The main command: it answers one prompt or runs a job, and prints text or JSON."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from bonsai_run.cli import output, stdin
from bonsai_run.cli.commands import MAIN, RunOptions
from bonsai_run.cli.console import Console
from bonsai_run.cli.frontend import Backend, Description
from bonsai_run.cli.loading import advising_on_vram, find_files, new_model, read_settings
from bonsai_run.cli.read_request import input_files, read_piped_text, read_request, reads_stdin
from bonsai_run.cli.signals import uninterrupted
from bonsai_run.errors import BonsaiError, Json, UsageError, warn
from bonsai_run.options.request import Request
from bonsai_run.options.settings import Settings
from bonsai_run.text.rules import rules_of

if TYPE_CHECKING:
    from bonsai_run.cli.dry_run import DryRun
    from bonsai_run.daemon.client import DaemonBackend

_models_until_exit: list[object] = []  # The driver frees a process's VRAM faster than we can.


class AnswerPrinter:
    """A `frontend.AnswerFrontend` that prints the answer, or its JSON object."""

    def __init__(
        self,
        options: RunOptions,
        request: Request,
        console: Console,
        check_stdin: Callable[[], None],
    ) -> None:
        self._options = options
        self._request = request
        self._console = console
        self._check_stdin = check_stdin
        self._writer = output.AnswerWriter(is_exact=request.is_constrained)
        self._append_logits: Callable[[int, bytes], None] | None = None
        self._load_seconds = 0.0
        self._has_text = False

    def progress(self, activity: str, fraction: float) -> None:
        self._console.progress(activity, fraction)

    def ready(self, description: Description) -> None:
        self._load_seconds = self._console.elapsed_seconds
        self._console.ready(description)

    def thinking(self, text: str) -> None:
        self._console.thinking(text)

    def text(self, piece: str) -> None:
        if not self._has_text:
            self._check_stdin()
        self._has_text = True
        self._console.check_reader()
        self._console.end_line()
        if not self._options.as_json and self._request.n == 1:
            self._writer.write(piece)

    def logits(self, vocabulary: int, floats: bytes) -> None:
        assert self._append_logits
        self._append_logits(vocabulary, floats)

    def _print_end(self, result: Json) -> None:
        if self._options.as_json:
            output.write_json(result)
            return
        if "samples" in result:
            for sample in result["samples"]:
                output.write_on_one_line({} if "error" in sample else sample)
            return
        calls = result["message"]["tool_calls"]
        has_output = calls or result["text"].strip("\n")
        if self._writer.owes_newline or not has_output:
            output.write("\n")
        for call in calls:
            output.write_json(call)

    def _describe_speed(self, timings: Json, vram_in_use: int | None) -> str:
        prefilled = timings["prompt_n"] - timings["cache_n"]
        parts = [f"prompt {prefilled} tokens at {timings['prompt_per_second']:.0f} tok/s"]
        if timings["cache_n"]:
            parts.append(f"{timings['cache_n']} more from the cache")
        parts.append(
            f"decode {timings['predicted_n']} at {timings['predicted_per_second']:.1f} tok/s"
        )
        parts.append(f"first token after {self._load_seconds + timings['prompt_ms'] / 1000:.2f} s")
        if vram_in_use:
            parts.append(f"VRAM {vram_in_use / 1e9:.2f} GB")
        if "draft_n" in timings:
            parts.append(f"drafts accepted {timings['draft_n_accepted']} of {timings['draft_n']}")
        return ", ".join(parts)

    def run(self, backend: Backend) -> None:
        """Runs the request, and raises at the end if its answer is of no use."""
        console, logits_out = self._console, self._options.logits_out
        with ExitStack() as stack:
            if logits_out:
                self._append_logits = stack.enter_context(output.npy_writer(logits_out))
            try:
                outcome = backend.answer(self, self._request, bool(logits_out), console.is_watched)
                self._check_stdin()
            except (BonsaiError, KeyboardInterrupt):
                if self._writer.owes_newline:
                    with uninterrupted():  # This puts the write under SIGTERM's deadline.
                        output.write("\n")
                raise
            console.end_line()
            self._print_end(outcome.result)
        if console.is_verbose and outcome.given_up:
            console.say(outcome.given_up)
        result = outcome.result
        if "error" in result:
            raise BonsaiError(result["error"])
        if outcome.is_cut_by_user:
            warn(f"the answer was cut at {len(result['tokens'])} tokens; raise -n for more")
        if console.is_watched:
            console.say(self._describe_speed(result["timings"], outcome.vram_in_use))


class _BackendOpener:
    """Finds the model and its backend as late as possible, because that may take a download."""

    def __init__(self, given: Json, settings: Settings, console: Console) -> None:
        self._given = given
        self._settings = settings
        self._console = console

    @cached_property
    def _files(self) -> tuple[str, Settings]:
        return find_files(self._given, self._settings, self._console)

    @cached_property
    def _daemon(self) -> "DaemonBackend | None":
        keep_alive = self._given.get("keep_alive")
        if keep_alive and not self._given.get("dry_run"):
            from bonsai_run.daemon.client import DaemonBackend

            path, settings = self._files
            with suppress(OSError):  # A plain run reports a missing file better.
                return DaemonBackend(path, settings, keep_alive)
        return None

    def check_rules(self, request: Request) -> None:
        if self._daemon:
            self._daemon.check_rules(request)
        else:
            rules_of(request)

    def dry_run(self) -> "DryRun":
        from bonsai_run.cli.dry_run import DryRun

        return DryRun(new_model(*self._files))

    @contextmanager
    def open(self) -> Iterator[Backend]:
        if self._daemon:
            yield self._daemon
            return
        model = new_model(*self._files)
        _models_until_exit.append(model)
        from bonsai_run.cli.backend import ModelBackend

        try:
            with advising_on_vram(model):
                yield ModelBackend(model)
        except KeyboardInterrupt:  # Writing a prompt cache may take seconds.
            model.close(saves=False)
            raise
        finally:
            model.save_caches()


def _with_keep_alive_variable(given: Json) -> Json:
    text = os.environ.get("BONSAI_KEEP_ALIVE")
    if "keep_alive" in given or not text:
        return given
    try:
        return given | {"keep_alive": MAIN.options["keep_alive"].normalise("keep_alive", text)}
    except UsageError as error:
        raise UsageError(str(error).replace("`keep_alive`", "$BONSAI_KEEP_ALIVE")) from error


def _read_options(given: Json) -> RunOptions:
    parallel = given.get("parallel")
    options = RunOptions.from_given(given, parallel=None if parallel == -1 else parallel)
    has_text = options.text is not None or options.files
    if sum(map(bool, (has_text, options.ids, options.batch))) > 1:
        raise UsageError("give the prompt in one way: -p and -f, or --ids, or --batch")
    if bool(options.ids) + len(options.job_inputs) > 1:
        raise UsageError("give one of --ids, --batch, --lines, --rows, --each and --each-from")
    if "" in (options.batch, options.lines, options.rows, options.each_from, options.output):
        raise UsageError("a file's name is empty")
    if options.is_job and options.logits_out:
        raise UsageError("--logits-out holds one sequence, so it does not go with a job")
    if options.output is not None and not options.is_job:
        raise UsageError("-o is for --batch, --lines, --rows and --each; use > FILE for one answer")
    if options.resume and not options.output:
        raise UsageError("--resume needs -o FILE")
    if options.key is not None and not (options.rows and options.key):
        raise UsageError("--key needs a name, and --rows")
    if options.dry_run and (options.output or options.logits_out):
        raise UsageError("--dry-run writes no files; leave out -o and --logits-out")
    if given.get("n", 1) > 1 and options.writes_lines_of_text:
        raise UsageError("--samples would shift the lines of --lines; add --json")
    if options.resume and options.each:  # On the second run, a glob may list the output file too.
        output_inode = output.inode_of(str(options.output))
        inputs = tuple(name for name in options.each if output.inode_of(name) != output_inode)
        options = options.changed(each=inputs or options.each)
    return options


def _do_nothing() -> str:
    return ""


def run(given: Json, console: Console) -> None:
    given = _with_keep_alive_variable(given)
    options = _read_options(given)
    if options.logits_out is not None:
        output.check_replaceable("--logits-out", options.logits_out, ".npy", b"\x93NUMPY")
    settings = read_settings(given)
    inputs = input_files(options, given)
    outputs = {
        "--logits-out": options.logits_out,
        "--prompt-cache": settings.prompt_cache,
        "-o": options.output,
        "--lookup-cache": settings.speculation.lookup_cache,
    }
    output.check_distinct_files(inputs, outputs)

    opener = _BackendOpener(given, settings, console)
    check_stdin: Callable[[], Any] = _do_nothing
    read_piped: Callable[[], str] = _do_nothing
    if not reads_stdin(inputs):
        check_stdin = stdin.refuse_waiting_data
        read_piped = partial(read_piped_text, options, given, console.warn)
    request = read_request(options, given, opener.check_rules, read_piped)
    console.users_texts.append(request)
    check_stdin()
    if not options.batch:
        request.check_samples()
    writes_json = options.as_json or (
        options.source != "rows" and options.is_job and not options.writes_lines_of_text
    )
    for name in ("logprobs", "prompt_logprobs"):
        if getattr(request, name) is not None and not writes_json:
            warn(f"`{name}` shows only with --json")
    if options.logits_out and settings.prompt_cache:
        warn("--logits-out needs the whole prompt read, so --prompt-cache is ignored")

    if options.is_job:
        from bonsai_run.jobs.job import Job

        job = Job(options, request, console, check_stdin)
        with nullcontext(opener.dry_run()) if options.dry_run else opener.open() as backend:
            job.run(backend)
    elif options.dry_run:
        opener.dry_run().show(request, options.as_json)
    else:
        with opener.open() as backend:
            AnswerPrinter(options, request, console, check_stdin).run(backend)
