"""The main command: one prompt or a batch, printed as text or JSON."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

from bonsai_run.cli import output
from bonsai_run.cli.commands import RunOptions
from bonsai_run.cli.input import BatchLines
from bonsai_run.cli.model import check_settings, describe_settings, describe_speed, open_model
from bonsai_run.cli.request import files_read, read_keywords
from bonsai_run.errors import BonsaiError, Json, require, warn
from bonsai_run.system import check_reader

if TYPE_CHECKING:
    from bonsai_run import Generation, Model


def _pieces(generation: "Generation", console: output.Console) -> Iterator[str]:
    """An answer that has ended badly is printed first, and fails afterwards."""
    try:
        for piece in generation:
            check_reader()
            console.end_line()
            yield piece
    except BonsaiError:
        if generation.stop_reason is None:
            raise
    console.end_line()


def _write_text(generation: "Generation", console: output.Console) -> None:
    is_open = output.write_answer(_pieces(generation, console), generation.answer.request.is_constrained)
    calls = generation.message["tool_calls"]
    if is_open or not (calls or generation.text.strip("\n")):
        output.write("\n")
    for call in calls:
        output.write_json(call)


def _answer_one(model: "Model", keywords: Json, options: RunOptions, console: output.Console) -> None:
    with ExitStack() as stack:
        if options.logits_out:
            vocabulary = model.checkpoint.config.vocabulary
            keywords["on_logits"] = stack.enter_context(output.logits_file(options.logits_out, vocabulary))
        generation = model.start(keywords | {"on_reasoning": console.thinking}, console.progress, is_last=True)
        loaded, request = time.monotonic() - console.started, generation.answer.request
        if console.verbose:
            console.say(describe_settings(model, request.sampling, loaded))
        if options.as_json:
            deque(_pieces(generation, console), 0)
            output.write_result(generation.as_json())
        else:
            _write_text(generation, console)
    if generation.error:
        raise BonsaiError(generation.error)
    if generation.stop_reason == "length" and generation.tokens and not request.is_constrained:
        warn(f"the answer was cut at {len(generation.tokens)} tokens; raise -n or -c for more")
    if console.live or console.verbose:
        console.say(describe_speed(model, generation.timings, loaded))


def run(given: Json, console: output.Console) -> None:
    options = RunOptions.among(given, parallel=None if given.get("parallel") == -1 else given.get("parallel"))
    ways = (options.text is not None or options.files, options.ids, options.batch)
    require(
        (sum(map(bool, ways)) < 2, "give the prompt in one way: -p and -f, or --ids, or --batch"),
        (not (options.batch and options.logits_out), "--logits-out holds one sequence, so it does not go with --batch"),
    )
    if options.logits_out is not None:
        output.check_output("--logits-out", options.logits_out, ".npy", b"\x93NUMPY")
    settings = check_settings(given)
    written = {"--logits-out": options.logits_out, "--prompt-cache": settings.prompt_cache}
    output.check_files(files_read(options, given), written | {"--lookup-cache": settings.speculation.lookup_cache})
    keywords = read_keywords(options, given)
    if "logprobs" in keywords and not options.as_json and options.batch is None:
        warn("--logprobs shows only with --json")
    if options.logits_out and settings.prompt_cache:
        warn("--logits-out needs the whole prompt read, so --prompt-cache is ignored")
    lines = None if options.batch is None else BatchLines(options.batch)
    with open_model(given, settings, console) as model:
        if lines:
            from bonsai_run.cli.batch import BatchRun

            BatchRun(model, lines, keywords, console).run(options.parallel)
        else:
            _answer_one(model, keywords, options, console)
