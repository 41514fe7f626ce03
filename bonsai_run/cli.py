"""The commands. Heavy modules are imported inside them, so that `--help` is instant."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bonsai_run import __version__, cli_input, cli_output, system
from bonsai_run.cli_options import (
    OUTPUT,
    DeviceOptions,
    DraftOptions,
    Format,
    LengthOptions,
    ModelOptions,
    OutputOptions,
    PromptOptions,
    Quiet,
    SamplingOptions,
    Switch,
    Temperature,
    hidden,
    option,
    with_groups,
)
from bonsai_run.cli_output import Console
from bonsai_run.errors import BonsaiError, UsageError

if TYPE_CHECKING:
    from bonsai_run.generate import Request
    from bonsai_run.model import Model

EXAMPLES = """Examples:

bonsai-run -m demo -p "Hello"

bonsai-run -hf prism-ml/Bonsai-8B-gguf:Q1_0 -p "Name three trees"

git diff | bonsai-run -m model.gguf -p "Write a commit message" -f -

bonsai-run -m model.gguf --batch prompts.jsonl > answers.jsonl"""
_NO_DRAFTS = DraftOptions()

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)


def _open(
    console: Console, model: ModelOptions, device: DeviceOptions, drafts: DraftOptions = _NO_DRAFTS, context: int = 0
) -> "Model":
    if model.file and model.repo:
        raise UsageError("give either -m or -hf, not both")
    if device.mega and device.graph:
        raise UsageError("give either --mega or --graph, not both")
    path: str | Path | None = model.file or os.environ.get("BONSAI_MODEL_PATH")
    if model.repo:
        from bonsai_run.file_hub import download

        path = download(model.repo, console.live)
    if not path:
        raise UsageError("give a model: -m FILE, -hf REPO, or -m demo to try things out (see --help)")
    system.warm_up(name := "cpu" if device.gpu_layers == "0" else device.name)
    from bonsai_run.model import Model
    from bonsai_run.speculate import Speculation

    def progress(what: str, share: float) -> None:
        system.check_reader()
        console.progress(what, share)

    ngram = (drafts.ngram_match, drafts.ngram_min, drafts.ngram_max, drafts.lookup_cache)
    return Model(
        path,
        device=name,
        engine="mega" if device.mega else "graph" if device.graph else None,
        context=context,
        cache_type_k=model.key_type,
        cache_type_v=model.value_type,
        speculation=Speculation(drafts.types.split(","), drafts.file, drafts.most, *ngram),
        warn=console.warn,
        progress=progress,
    )


def _request(model: "Model", prompt: PromptOptions, length: LengthOptions, sampling: SamplingOptions) -> "Request":
    """For a batch, its prompt has no text yet."""
    from bonsai_run.chat import Chat, as_prompt
    from bonsai_run.generate import Request

    chat = Chat(
        system=prompt.system and cli_input.from_argument(prompt.system),
        template=None if prompt.template is None else cli_input.read_text(prompt.template),
        reasoning={Switch.on: True, Switch.off: False}.get(length.reasoning),
        reasoning_effort=length.effort,
    )
    draws = model.sampling(**asdict(sampling) | {"seed": None if sampling.seed == -1 else sampling.seed})
    source: str | list[int] = ""
    if prompt.ids is not None:
        source = cli_input.parse_numbers(prompt.ids, "--ids")
    elif prompt.batch is None:
        source = cli_input.read_prompt(prompt.text, prompt.file, prompt.raw)
    return Request(
        prompt=as_prompt(chat, source, prompt.raw),
        max_tokens=length.count,
        sampling=draws,
        stop=tuple(map(cli_input.from_argument, length.stop or ())),
        ignore_eos=length.ignore_eos,
        reasoning_budget=None if length.budget == -1 else length.budget,
    )


@app.callback(invoke_without_command=True, epilog=EXAMPLES)
@with_groups
def run(
    ctx: typer.Context,
    model: ModelOptions,
    device: DeviceOptions,
    prompt: PromptOptions,
    length: LengthOptions,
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
    if (prompt.text is not None or prompt.file is not None) + (prompt.ids is not None) + (prompt.batch is not None) > 1:
        raise UsageError("give the prompt in one way: -p and -f, or --ids, or --batch")
    if prompt.batch is not None and output.logits:
        raise UsageError("--logits-out holds one sequence, so it does not go with --batch")
    console = Console(output.quiet, output.verbose)
    with _open(console, model, device, drafts, length.context) as loaded:
        from bonsai_run import cli_answer

        request = _request(loaded, prompt, length, sampling)
        if prompt.batch is not None:
            return cli_answer.answer_batch(loaded, prompt.batch, request, console)
        if prompt.text is not None and prompt.file is None and system.data_waits_on_stdin():
            console.warn("-p alone does not read stdin; add `-f -` to append it to the prompt")
        cli_answer.answer_one(loaded, request, output.as_json, output.logits, console)


@app.command()
@with_groups
def bench(
    model: ModelOptions,
    device: DeviceOptions,
    drafts: DraftOptions,
    prompts: Annotated[str, option(None, "-p --n-prompt", "Prompt lengths; 0: none.", "N,...")] = "512",
    counts: Annotated[str, option(None, "-n --n-gen", "Tokens to decode; 0: none.", "N,...")] = "128",
    depths: Annotated[str, option(None, "-d --n-depth", "Tokens already in the context.", "N,...")] = "0",
    parallel: Annotated[str, option(None, "-npl --n-parallel", "Sequences that decode at once.", "N,...")] = "1",
    repetitions: Annotated[int, option(None, "-r --repetitions", "Runs of each test.", min=1)] = 5,
    temperature: Temperature = 0.0,
    form: Annotated[Format, option(OUTPUT, "-o --output", "The table's format.")] = Format.md,
    timeline: Annotated[bool, option(OUTPUT, "--timeline", "Show where a step's time goes instead.")] = False,
    quiet: Quiet = False,
) -> None:
    """Measure prompt and decode speed, as llama-bench does."""
    prompt_sizes, count_sizes = cli_input.parse_numbers(prompts, "-p"), cli_input.parse_numbers(counts, "-n")
    depth_sizes, drafting = cli_input.parse_numbers(depths, "-d"), drafts.types != "none" or drafts.file is not None
    if not any(count_sizes if timeline or drafting else prompt_sizes + count_sizes):
        raise UsageError("there is nothing to measure; give -p or -n above 0")
    if not all(widths := cli_input.parse_numbers(parallel, "-npl")):
        raise UsageError("-npl takes counts from 1")
    if drafts.lookup_cache is not None:
        raise UsageError("bench would fill the --lookup-cache with random tokens; drop it")
    console = Console(quiet)
    with _open(console, model, device, drafts) as loaded:
        from bonsai_run import cli_bench

        tests = cli_bench.Tests(
            prompt_sizes, count_sizes, depth_sizes, repetitions, loaded.sampling(temperature=temperature), tuple(widths)
        )
        measure = cli_bench.measure_drafting if drafting else cli_bench.measure
        rows = cli_bench.measure_timeline(loaded, tests) if timeline else list(measure(loaded, tests))
    console.end_line()
    if form == Format.json:
        cli_output.write_json(rows, indent=2)
    elif form == Format.csv:
        cli_output.write_csv([{key: value for key, value in row.items() if key != "samples_ts"} for row in rows])
    else:
        cli_output.write_table(rows if timeline or drafting else [cli_bench.for_reading(row) for row in rows])


@app.command()
@with_groups
def check(
    model: ModelOptions,
    device: DeviceOptions,
    quiet: Quiet = False,
    _all_layers: Annotated[bool, hidden("--all-layers")] = True,
) -> None:
    """Compare this GPU with the NumPy reference on your own file, layer by layer."""
    if device.name == "cpu" or device.gpu_layers == "0":
        raise UsageError("check compares a GPU with the CPU, so --device must be cuda or cuda:N")
    console = Console(quiet)
    with _open(console, model, replace(device, name=device.name.replace("auto", "cuda"))) as loaded:
        from bonsai_run import cli_quality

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
    model: ModelOptions,
    device: DeviceOptions,
    file: Annotated[str, option(None, "-f --file", "The text to score; `-` is stdin.", "FILE")],
    context: Annotated[int, option(None, "-c --ctx-size", "Tokens in a window.", min=4)] = 512,
    chunks: Annotated[int | None, option(None, "--chunks", "At most this many windows.", min=1)] = None,
    quiet: Quiet = False,
) -> None:
    """Score a text, as llama-perplexity does. Lower is better."""
    console = Console(quiet)
    with _open(console, model, device, context=context) as loaded:
        from bonsai_run import cli_quality

        for share, value, error in cli_quality.perplexity(loaded, cli_input.read_text(file), context, chunks):
            console.progress(estimate := f"PPL = {value:.4f} +/- {error:.5f}", share)
    console.end_line()
    cli_output.write(f"Final estimate: {estimate}\n")


@app.command()
@with_groups
def info(
    model: ModelOptions,
    context: Annotated[int, option(None, "-c --ctx-size", "For the VRAM figure; 0: 4096.", min=0)] = 0,
    as_json: Annotated[bool, option(OUTPUT, "--json", "One object.")] = False,
) -> None:
    """Describe a file and the VRAM that it needs. Needs no GPU."""
    with _open(Console(), model, DeviceOptions("cpu"), context=context) as loaded:
        from bonsai_run.cli_info import describe, for_reading

        facts = describe(loaded.checkpoint, loaded.kv, context or min(4096, loaded.checkpoint.config.context))
    cli_output.write_json(facts) if as_json else cli_output.write(for_reading(facts))


@app.command()
def synth(
    path: Annotated[Path, typer.Argument(help="The file to write.", metavar="FILE")],
    shape: Annotated[str, option(None, "--shape", "1.7B, 4B, 8B, 27B, 2-2B, 2-4B, 2-9B or 2-27B.")] = "27B",
    drafter: Annotated[str, option(None, "--drafter", "mtp adds its block; dflash and dspark write only theirs.")] = "",
    pack: Annotated[str, option(None, "--pack", "Q1_0, Q2_0, Q2_0_g128, PQ2_0 or PTQ1_0.")] = "PQ2_0",
    seed: Annotated[int, option(None, "-s --seed", "One seed, one file.", min=0)] = 0,
) -> None:
    """Write a random-weight model in a published shape, for benchmarks."""
    from bonsai_run.cli_synth import write_random

    write_random(path, shape, pack, drafter, seed)
