"""The commands. Heavy modules are imported inside them, so that `--help` is instant."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from bonsai_run import __version__, system
from bonsai_run.cli import input as cli_input
from bonsai_run.cli import output as cli_output
from bonsai_run.cli.model import check_options, device_name, open_model
from bonsai_run.cli.options import (
    OUTPUT,
    DeviceOptions,
    DraftOptions,
    Format,
    JobOptions,
    LengthOptions,
    ModelOptions,
    OutputOptions,
    PromptOptions,
    Quiet,
    SamplingOptions,
    ShapeOptions,
    Temperature,
    TopK,
    hidden,
    option,
    with_groups,
)
from bonsai_run.cli.output import Console
from bonsai_run.errors import BonsaiError, UsageError

EXAMPLES = """Examples:

bonsai-run -m demo -p "Hello"

bonsai-run -hf prism-ml/Bonsai-8B-gguf:Q1_0 -p "Name three trees"

git diff | bonsai-run -m model.gguf -p "Write a commit message" -f -

bonsai-run -m model.gguf -p "Is this spam?" -f mail.txt --choice yes --choice no

bonsai-run -m model.gguf --batch prompts.jsonl > answers.jsonl"""


app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)


def _console(ctx: typer.Context, quiet: bool = False, verbose: bool = False) -> Console:
    console = Console(quiet, verbose)
    for warning in ctx.obj or ():  # about the command line itself
        console.warn(warning)
    return console


def _check_run(prompt: PromptOptions, job: JobOptions, length: LengthOptions, output: OutputOptions) -> None:
    has_text = prompt.text is not None or prompt.files is not None
    for holds, rule in (
        (
            has_text + (prompt.ids is not None) + (job.batch is not None) < 2,
            "give the prompt in one way: -p and -f, or --ids, or --batch",
        ),
        (job.batch is None or output.logits is None, "--logits-out holds one sequence, so it does not go with --batch"),
        (job.parallel is None or job.parallel > 0 or job.parallel == -1, "-np must be 1 or more"),
        (job.cache is not None or not job.read_only, "--prompt-cache-ro needs --prompt-cache FILE"),
        (length.context >= 0, "-c must be 0 or more"),
    ):
        if not holds:
            raise UsageError(rule)
    if output.logits is not None:
        cli_output.check_output("--logits-out", output.logits, ".npy", b"\x93NUMPY")


@app.callback(invoke_without_command=True, epilog=EXAMPLES)
@with_groups
def run(
    ctx: typer.Context,
    model: ModelOptions,
    device: DeviceOptions,
    prompt: PromptOptions,
    job: JobOptions,
    length: LengthOptions,
    shape: ShapeOptions,
    sampling: SamplingOptions,
    drafts: DraftOptions,
    output: OutputOptions,
) -> None:
    """Answer a prompt with a Bonsai model. The answer alone goes to stdout."""
    if ctx.invoked_subcommand:
        if any(getattr(ctx.get_parameter_source(name), "name", "") == "COMMANDLINE" for name in ctx.params):
            raise UsageError(f"put the options after the command: bonsai-run {ctx.invoked_subcommand} -m FILE")
        return
    if output.version:
        return cli_output.write(f"bonsai-run {__version__}\n")
    _check_run(prompt, job, length, output)
    check_options(model, device, drafts)
    from bonsai_run.cli import answer as cli_answer
    from bonsai_run.cli import request as cli_request

    console = _console(ctx, output.quiet or (output.log_disable and not output.verbose), output.verbose)
    inputs = cli_request.files_read(prompt, shape, job.batch)
    draws = cli_request.sampling_choices(sampling)
    outputs = {"--logits-out": output.logits, "--lookup-cache": drafts.lookup_cache, "--prompt-cache": job.cache}
    cli_request.check_files(inputs, [(option, name) for option, name in outputs.items() if name], console.warn)
    request = cli_request.read_request(prompt, length, shape, inputs, console.warn)
    if shape.logprobs is not None and not output.as_json and job.batch is None:
        console.warn("--logprobs shows only with --json")
    if output.logits and job.cache:
        console.warn("--logits-out needs the whole prompt read, so --prompt-cache is ignored")
    lines = None if job.batch is None else cli_input.BatchLines(job.batch)
    with open_model(console, model, device, drafts, length.context, job) as loaded:
        request = replace(request, sampling=loaded.sampling(**draws))
        if lines:
            batch = cli_answer.BatchRun(loaded, lines, request, draws["seed"] is not None, console)
            return batch.run(None if job.parallel == -1 else job.parallel)
        cli_answer.answer_one(loaded, request, output.as_json, output.logits, console)


@app.command()
@with_groups
def bench(
    ctx: typer.Context,
    model: ModelOptions,
    device: DeviceOptions,
    drafts: DraftOptions,
    prompts: Annotated[str, option(None, "-p --n-prompt", "Prompt lengths; 0: none.", "N,...")] = "512",
    counts: Annotated[str, option(None, "-n --n-gen", "Tokens to decode; 0: none.", "N,...")] = "128",
    depths: Annotated[str, option(None, "-d --n-depth", "Tokens already in the context.", "N,...")] = "0",
    parallel: Annotated[str, option(None, "-npl --n-parallel", "Sequences that decode at once.", "N,...")] = "1",
    repetitions: Annotated[int, option(None, "-r --repetitions", "Runs of each test.", min=1)] = 5,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    form: Annotated[Format, option(OUTPUT, "-o --output", "The table's format.")] = Format.md,
    timeline: Annotated[bool, option(OUTPUT, "--timeline", "Show where a step's time goes instead.")] = False,
    quiet: Quiet = False,
) -> None:
    """Measure prompt and decode speed, as llama-bench does."""
    prompt_sizes = cli_input.parse_numbers(prompts, "-p")
    count_sizes = cli_input.parse_numbers(counts, "-n")
    depth_sizes = cli_input.parse_numbers(depths, "-d")
    drafting = bool(set(drafts.types.split(",")) - {"none"} or drafts.file or drafts.repo)
    if not any(count_sizes if timeline or drafting else prompt_sizes + count_sizes):
        raise UsageError("there is nothing to measure; give -p or -n above 0")
    if not all(widths := cli_input.parse_numbers(parallel, "-npl")):
        raise UsageError("-npl takes counts from 1")
    if drafts.lookup_cache is not None:
        raise UsageError("bench would fill the --lookup-cache with random tokens; drop it")
    console, rows, files = _console(ctx, quiet), [], model.files or [""]
    for file in files:
        with open_model(console, replace(model, files=[file] if file else None), device, drafts) as loaded:
            from bonsai_run.cli import bench as cli_bench

            sampling = loaded.sampling(temperature=temperature, top_k=top_k)
            tests = cli_bench.Tests(prompt_sizes, count_sizes, depth_sizes, repetitions, sampling, tuple(widths))
            measure = cli_bench.measure_drafting if drafting else cli_bench.measure
            label = {"model_filename": file} if files[1:] else {}
            rows += [label | row for row in (cli_bench.measure_timeline if timeline else measure)(loaded, tests)]
    console.end_line()
    if form == Format.json:
        cli_output.write_json(rows, indent=2)
    elif form == Format.csv:
        cli_output.write_csv([{key: value for key, value in row.items() if key != "samples_ts"} for row in rows])
    else:
        cli_output.write_table(rows if timeline or drafting else cli_bench.for_reading(rows))


@app.command()
@with_groups
def check(
    ctx: typer.Context,
    model: ModelOptions,
    device: DeviceOptions,
    quiet: Quiet = False,
    _all_layers: Annotated[bool, hidden("--all-layers")] = True,
) -> None:
    """Compare this GPU with the NumPy reference on your own file, layer by layer."""
    if system.gpu_index(device_name(device)) is None:
        raise UsageError("check compares a GPU with the CPU, so --device must be cuda or cuda:N")
    console = _console(ctx, quiet)
    with open_model(console, model, replace(device, name=device.name.replace("auto", "cuda"))) as loaded:
        from bonsai_run.cli import check as cli_quality

        report = cli_quality.check(loaded, console.progress)
    console.end_line()
    logits, worst = report.logits, report.worst
    cli_output.write(
        f"top-1 agreement: {logits.agreement:.1%} of {logits.positions} positions\n"
        f"KL divergence: {logits.divergence:.6f}\n"
        f"{'largest error' if worst.passed else 'off'}: {worst.part}, by {worst.error:.1%} when {worst.path}\n"
        f"{'pass' if report.passed else 'fail'}\n"
    )
    if not report.passed:
        raise BonsaiError("the GPU disagrees with the reference on this file; do not trust its answers, and report it")


@app.command()
@with_groups
def perplexity(
    ctx: typer.Context,
    model: ModelOptions,
    device: DeviceOptions,
    file: Annotated[str | None, option(None, "-f --file", "The text to score; `-` is stdin.", "FILE")] = None,
    context: Annotated[int | None, option(None, "-c --ctx-size", "Tokens in a window; default: 512.", min=4)] = None,
    chunks: Annotated[int | None, option(None, "--chunks", "At most this many windows.", min=1)] = None,
    base: Annotated[str | None, option(None, "--kl-divergence-base", "A logits file to write.", "FILE")] = None,
    compares: Annotated[bool, option(None, "--kl-divergence", "Compare with that file instead.")] = False,
    means: Annotated[str | None, option(None, "--kv-mean-out", "Write the mean keys there.", "FILE")] = None,
    quiet: Quiet = False,
) -> None:
    """Score a text, as llama-perplexity does. Lower is better."""
    if (base if compares else file) is None:
        raise UsageError("give a text with -f FILE, or --kl-divergence with --kl-divergence-base FILE")
    check_options(model, device, DraftOptions())
    from bonsai_run.cli import perplexity as cli_perplexity
    from bonsai_run.cli import request as cli_request
    from bonsai_run.files import logits as file_logits
    from bonsai_run.files import means as file_means

    console, window = _console(ctx, quiet), context or 512
    if known := compares and file_logits.LogitsFile(Path(str(base))):
        window = known.windows.shape[1]
        if file is not None or context not in (None, window):
            console.warn(f"the logits file has its own text and windows of {window}, so -f and -c are ignored")
    elif base is not None:
        cli_request.check_files([("-f", str(file))], [("--kl-divergence-base", base)], console.warn)
        cli_output.check_output("--kl-divergence-base", base, "logits", file_logits.MAGIC)
    if means is not None:
        inputs = [(option, name) for option, name in (("-f", file), ("--kl-divergence-base", base)) if name]
        cli_request.check_files(inputs, [("--kv-mean-out", means)], console.warn)
        cli_output.check_output("--kv-mean-out", means, "mean", b"GGUF", file_means.holds_means)
    with open_model(console, model, device, context=window) as loaded:
        scorer = cli_perplexity.Scorer(loaded, console.progress, means)
        if known:
            report = scorer.compare(known, chunks)
        else:
            report = scorer.measure(cli_input.read_text(str(file)), window, chunks, base)
        console.end_line()
        cli_output.write(report)
        scorer.write_means()


@app.command()
@with_groups
def info(
    ctx: typer.Context,
    model: ModelOptions,
    context: Annotated[int, option(None, "-c --ctx-size", "For the VRAM figure; 0: 4096.", min=0)] = 0,
    as_json: Annotated[bool, option(OUTPUT, "--json", "One object.")] = False,
) -> None:
    """Describe a file and the VRAM that it needs. Needs no GPU."""
    with open_model(_console(ctx), model, DeviceOptions("cpu"), context=context) as loaded:
        from bonsai_run.cli.info import describe, for_reading

        context = context or min(4096, loaded.checkpoint.config.context)
        facts = describe(loaded.checkpoint, loaded.kv, context, loaded.compact == "on")
    if as_json:
        cli_output.write_json(facts)
    else:
        cli_output.write(for_reading(facts))


@app.command()
def synth(
    path: Annotated[Path, typer.Argument(help="The file to write.", metavar="FILE")],
    shape: Annotated[str, option(None, "--shape", "1.7B, 4B, 8B, 27B, 2-2B, 2-4B, 2-9B or 2-27B.")] = "27B",
    drafter: Annotated[str, option(None, "--drafter", "mtp adds its block; dflash and dspark write only theirs.")] = "",
    pack: Annotated[str, option(None, "--pack", "Q1_0, Q2_0, Q2_0_g128, PQ2_0 or PTQ1_0.")] = "PQ2_0",
    seed: Annotated[int, option(None, "-s --seed", "One seed, one file.", min=0)] = 0,
) -> None:
    """Write a random-weight model in a published shape, for benchmarks."""
    from bonsai_run.files.synth import write_random

    write_random(path, shape, pack, drafter, seed)
