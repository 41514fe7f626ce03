"""The main command: one prompt or a job, printed as text or JSON."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from bonsai_run.cli import output
from bonsai_run.cli.commands import RunOptions
from bonsai_run.cli.model import check_settings, describe_settings, describe_speed, open_model
from bonsai_run.cli.request import files_read, read_keywords, stdin_check
from bonsai_run.errors import BonsaiError, Json, require, warn

if TYPE_CHECKING:
    from bonsai_run import Generation, Model

Check = Callable[[], None]


def _pieces(generation: "Generation", console: output.Console, check_stdin: Check) -> Iterator[str]:
    """An answer that has ended badly is printed first, and fails afterwards."""
    try:
        for index, piece in enumerate(generation):
            if not index:
                check_stdin()
            console.check_reader()
            console.end_line()
            yield piece
    except BonsaiError:
        if generation.stop_reason is None:
            raise
    check_stdin()
    console.end_line()


def _write_text(generation: "Generation", pieces: Iterator[str]) -> None:
    is_open = output.write_answer(pieces, generation.answer.request.is_constrained)
    calls = generation.message["tool_calls"]
    if is_open or not (calls or generation.text.strip("\n")):
        output.write("\n")
    for call in calls:
        output.write_json(call)


def _answer_one(
    model: "Model", keywords: Json, options: RunOptions, console: output.Console, check_stdin: Check
) -> None:
    with ExitStack() as stack:
        if options.logits_out:
            vocabulary = model.checkpoint.config.vocabulary
            keywords["on_logits"] = stack.enter_context(output.logits_file(options.logits_out, vocabulary))
        generation = model.start(keywords | {"on_reasoning": console.thinking}, console.progress, is_last=True)
        loaded, request = console.seconds, generation.answer.request
        if console.verbose:
            console.say(describe_settings(model, request.sampling, loaded))
        pieces = _pieces(generation, console, check_stdin)
        if options.as_json:
            deque(pieces, 0)
            error = {"error": output.spell_error(generation.error)} if generation.error else {}
            output.write_json(generation.as_json() | error)
        else:
            _write_text(generation, pieces)
    if generation.error:
        raise BonsaiError(generation.error)
    if generation.answer.deserves_warning:
        warn(f"the answer was cut at {len(generation.tokens)} tokens; raise -n for more")
    if console.live or console.verbose:
        console.say(describe_speed(model, generation.timings, loaded))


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
    options = _checked_options(given)
    if options.logits_out is not None:
        output.check_output("--logits-out", options.logits_out, ".npy", b"\x93NUMPY")
    settings, inputs = check_settings(given), files_read(options, given)
    written = {"--logits-out": options.logits_out, "--prompt-cache": settings.prompt_cache, "-o": options.output}
    output.check_files(inputs, written | {"--lookup-cache": settings.speculation.lookup_cache})
    keywords = read_keywords(options, given)
    (check_stdin := stdin_check(inputs))()
    if "logprobs" in keywords and not (options.as_json or options.batch or options.each or options.output):
        warn("--logprobs shows only with --json")
    if options.logits_out and settings.prompt_cache:
        warn("--logits-out needs the whole prompt read, so --prompt-cache is ignored")
    if not options.is_job:
        with open_model(given, settings, console) as model:
            return _answer_one(model, keywords, options, console, check_stdin)
    from bonsai_run.cli.job import Job

    job = Job(options, keywords, console, check_stdin)
    with open_model(given, settings, console) as model:
        job.run(model)
    check_stdin()
