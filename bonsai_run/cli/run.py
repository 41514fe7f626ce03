"""The main command: one prompt or a job, printed as text or JSON."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

from bonsai_run.cli import output
from bonsai_run.cli.commands import MAIN, RunOptions
from bonsai_run.cli.loading import advising, check_settings, find_files, new_model
from bonsai_run.cli.read_request import check_rules, files_read, read_keywords, stdin_check
from bonsai_run.cli.signals import uninterrupted
from bonsai_run.errors import BonsaiError, Json, UsageError, require, warn
from bonsai_run.options.settings import Settings

_until_exit: list[object] = []  # the driver frees a process's VRAM faster than the process can


class AnswerFront:
    """Shows one answer as a backend tells of it."""

    def __init__(self, options: RunOptions, console: output.Console, check_stdin: Callable[[], None]) -> None:
        self.progress = console.progress
        self.thinking = console.thinking
        self.logits: Callable[[int, bytes], None]
        self._options = options
        self._console = console
        self._check_stdin = check_stdin
        self._writer = output.AnswerWriter()
        self._loaded = 0.0
        self._has_text = False

    def begin(self, is_exact: bool, description: Any) -> None:
        self._writer.is_exact = is_exact
        self._loaded = self._console.seconds
        self._console.ready(description)

    def text(self, piece: str) -> None:
        if not self._has_text:
            self._check_stdin()
        self._has_text = True
        self._console.check_reader()
        self._console.end_line()
        if not self._options.as_json:
            self._writer.write(piece)

    def _end(self, result: Json) -> None:
        if self._options.as_json:
            return output.write_json(result)
        calls = result["message"]["tool_calls"]
        if self._writer.is_open or not (calls or result["text"].strip("\n")):
            output.write("\n")
        for call in calls:
            output.write_json(call)

    def _describe_speed(self, t: Json, vram_in_use: int | None) -> str:
        parts = [
            f"prompt {t['prompt_n'] - t['cache_n']} tokens at {t['prompt_per_second']:.0f} tok/s",
            t["cache_n"] and f"{t['cache_n']} more from the cache",
            f"decode {t['predicted_n']} at {t['predicted_per_second']:.1f} tok/s",
            f"first token after {self._loaded + t['prompt_ms'] / 1000:.2f} s",
            vram_in_use and f"VRAM {vram_in_use / 1e9:.2f} GB",
            "draft_n" in t and f"drafts accepted {t['draft_n_accepted']} of {t['draft_n']}",
        ]
        return ", ".join(str(part) for part in parts if part)

    def run(self, backend: Any, keywords: Json) -> None:
        console, logits_out = self._console, self._options.logits_out
        is_watched = console.live or console.verbose
        with ExitStack() as stack:
            if logits_out:
                self.logits = stack.enter_context(output.logits_file(logits_out))
            try:
                facts = backend.answer(self, keywords, bool(logits_out), is_watched)
                self._check_stdin()
            except (BonsaiError, KeyboardInterrupt):
                if self._writer.is_open:
                    with uninterrupted():  # so that SIGTERM's deadline holds
                        output.write("\n")
                raise
            console.end_line()
            self._end(result := facts["result"])
        if "error" in result:
            raise BonsaiError(result["error"])
        if facts["deserves_warning"]:
            warn(f"the answer was cut at {len(result['tokens'])} tokens; raise -n for more")
        if is_watched:
            console.say(self._describe_speed(result["timings"], facts["vram_in_use"]))


def _kept_backend(path: str, settings: Settings, seconds: float) -> Any:
    from bonsai_run.daemon.client import KeptBackend, key_of

    return (key := key_of(path, settings)) and KeptBackend(key, seconds)


@contextmanager
def _own_backend(path: str, settings: Settings) -> Iterator[Any]:
    from bonsai_run.cli.backend import Backend

    _until_exit.append(model := new_model(path, settings))
    try:
        with advising(model):
            yield Backend(model)
    except KeyboardInterrupt:  # a prompt cache may take seconds
        model.close(saves=False)
        raise
    finally:
        model.save()


def _with_keep_alive(given: Json) -> Json:
    if "keep_alive" in given or not (text := os.environ.get("BONSAI_KEEP_ALIVE")):
        return given
    try:
        return given | {"keep_alive": MAIN.options["keep_alive"].check("keep_alive", text)}
    except UsageError as error:
        raise UsageError(str(error).replace("`keep_alive`", "$BONSAI_KEEP_ALIVE")) from error


def _checked_options(given: Json) -> RunOptions:
    options = RunOptions.among(given, parallel=None if given.get("parallel") == -1 else given.get("parallel"))
    ways = (options.text is not None or options.files, options.ids, options.batch)
    jobs = (options.ids, options.batch, options.lines, options.each)
    require(
        (sum(map(bool, ways)) < 2, "give the prompt in one way: -p and -f, or --ids, or --batch"),
        (sum(map(bool, jobs)) < 2, "give one of --ids, --batch, --lines and --each"),
        ("" not in (options.batch, options.lines, options.output), "a file's name is empty"),
        (
            not (options.is_job and options.logits_out),
            "--logits-out holds one sequence, so it does not go with --batch, --lines or --each",
        ),
        (options.is_job or options.output is None, "-o is for --batch, --lines and --each; use > FILE for one answer"),
        (options.output or not options.resume, "--resume needs -o FILE"),
    )
    if options.resume and options.each:  # the second time, a glob may list the output too
        written = output.identity(str(options.output))
        options = replace(
            options, each=tuple(name for name in options.each if output.identity(name) != written) or options.each
        )
    return options


def run(given: Json, console: output.Console) -> None:
    options = _checked_options(given := _with_keep_alive(given))
    if options.logits_out is not None:
        output.check_output("--logits-out", options.logits_out, ".npy", b"\x93NUMPY")
    settings, inputs = check_settings(given), files_read(options, given)
    written = {"--logits-out": options.logits_out, "--prompt-cache": settings.prompt_cache, "-o": options.output}
    output.check_files(inputs, written | {"--lookup-cache": settings.speculation.lookup_cache})
    files = cache(partial(find_files, given, settings, console))
    kept: Any = cache(lambda: options.keep_alive and _kept_backend(*files(), options.keep_alive))
    keywords = read_keywords(options, given, lambda own: (kept().check if kept() else check_rules)(own))
    (check_stdin := stdin_check(inputs))()
    if "logprobs" in keywords and not (options.as_json or options.batch or options.each or options.output):
        warn("--logprobs shows only with --json")
    if options.logits_out and settings.prompt_cache:
        warn("--logits-out needs the whole prompt read, so --prompt-cache is ignored")
    if options.is_job:
        from bonsai_run.jobs.job import Job

    front = (Job if options.is_job else AnswerFront)(options, console, check_stdin)
    with nullcontext(kept()) if kept() else _own_backend(*files()) as backend:
        front.run(backend, keywords)
