"""The commands and their options. Heavy modules are imported inside them, so that `--help` is instant."""

import csv
import io
import os
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bonsai_run import __version__
from bonsai_run import cli_input as inputs
from bonsai_run import cli_output as outputs
from bonsai_run import system as devices
from bonsai_run.cli_output import Console
from bonsai_run.errors import BonsaiError, UsageError

if TYPE_CHECKING:
    from bonsai_run.model import Model

EXAMPLES = """Examples:

bonsai-run -m demo -p "Hello"

bonsai-run -hf prism-ml/Bonsai-8B-gguf:Q1_0 -p "Name three trees"

git diff | bonsai-run -m model.gguf -p "Write a commit message" -f -

bonsai-run -m model.gguf --batch prompts.jsonl > answers.jsonl"""
MODEL, PROMPT, LENGTH, SAMPLING, OUTPUT = "Model and device", "Prompt", "Length and thinking", "Sampling", "Output"
DRAFTS = "Speculation (the same text, sooner)"

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)


def option(panel: str | None, names: str, description: str, **settings: Any) -> Any:
    return typer.Option(*names.split(), help=description, rich_help_panel=panel, **settings)


def hidden(names: str) -> Any:
    """An option of llama.cpp's that its command lines may keep."""
    return typer.Option(*names.split(), hidden=True)


class Switch(StrEnum):
    on = "on"
    off = "off"
    auto = "auto"


class Format(StrEnum):
    md = "md"
    json = "json"
    csv = "csv"


File = Annotated[
    str | None, option(MODEL, "-m --model", "A GGUF file, or `demo`. Also $BONSAI_MODEL_PATH.", metavar="FILE")
]
Repo = Annotated[str | None, option(MODEL, "-hf --hf-repo", "Download from Hugging Face, once.", metavar="REPO[:PACK]")]
DeviceName = Annotated[str, option(MODEL, "--device", "auto, cuda, cuda:N or cpu.", metavar="NAME")]
Mega = Annotated[bool, option(MODEL, "--mega", "One kernel per token: the default where it runs.")]
Graph = Annotated[bool, option(MODEL, "--graph", "A CUDA graph of small kernels per token.")]
KeyType = Annotated[str, option(MODEL, "-ctk --cache-type-k", "f16, q8_0 or q4_0.", metavar="TYPE")]
ValueType = Annotated[str, option(MODEL, "-ctv --cache-type-v", "f16, q8_0 or q4_0.", metavar="TYPE")]
SpecType = Annotated[
    str, option(DRAFTS, "--spec-type", "ngram-mod, draft-mtp, draft-dflash, draft-dspark.", metavar="A,B")
]
DraftFile = Annotated[str | None, option(DRAFTS, "-md --model-draft", "A DFlash2 or DSpark drafter.", metavar="FILE")]
DraftMax = Annotated[int, option(DRAFTS, "--spec-draft-n-max", "Tokens that a model drafts at once; at most 7.")]
NgramMatch = Annotated[int, option(DRAFTS, "--spec-ngram-mod-n-match", "Tokens that must repeat.")]
NgramMin = Annotated[int, option(DRAFTS, "--spec-ngram-mod-n-min", "The shortest n-gram draft.")]
NgramMax = Annotated[int, option(DRAFTS, "--spec-ngram-mod-n-max", "The longest n-gram draft.")]
Temperature = Annotated[float, option(SAMPLING, "--temp", "Greedy unless above 0.")]
Quiet = Annotated[bool, option(OUTPUT, "-q --quiet", "Only errors on stderr.")]
GpuLayers = Annotated[str | None, hidden("-ngl --n-gpu-layers --gpu-layers")]
FlashAttention = Annotated[str | None, hidden("-fa --flash-attn")]
Threads = Annotated[str | None, hidden("-t --threads")]
BatchSize = Annotated[str | None, hidden("-b --batch-size")]
MicroBatchSize = Annotated[str | None, hidden("-ub --ubatch-size")]


def _open(options: dict[str, Any], console: Console) -> "Model":
    """Loads the model as a command's options say. Those that the command lacks keep their defaults."""
    file, repo, get = options["model"], options["repo"], options.get
    if file and repo:
        raise UsageError("give either -m or -hf, not both")
    if get("mega") and get("graph"):
        raise UsageError("give either --mega or --graph, not both")
    if repo:
        from bonsai_run.file_hub import download

        file = download(repo, console.live)
    if not (path := file or os.environ.get("BONSAI_MODEL_PATH")):
        raise UsageError("give a model: -m FILE, -hf REPO, or -m demo to try things out (see --help)")
    devices.warm_up(device := "cpu" if get("gpu_layers") == "0" else get("device", "cpu"))
    from bonsai_run.model import Model
    from bonsai_run.speculate import Speculation

    def progress(what: str, share: float) -> None:
        outputs.check_reader()
        console.progress(what, share)

    drafting = [
        options[key] for key in ("draft_file", "draft_max", "ngram_match", "ngram_min", "ngram_max") if key in options
    ]
    return Model(
        path,
        device=device,
        engine="mega" if get("mega") else "graph" if get("graph") else None,
        context=get("context", 0),
        cache_type_k=get("key_type", "f16"),
        cache_type_v=get("value_type", "f16"),
        speculation=replace(
            Speculation(get("spec_type", "none").split(","), *drafting), lookup_cache=get("lookup_cache")
        ),
        warn=console.warn,
        progress=progress,
    )


@app.callback(invoke_without_command=True, epilog=EXAMPLES)
def run(
    ctx: typer.Context,
    model: File = None,
    repo: Repo = None,
    device: DeviceName = "auto",
    mega: Mega = False,
    graph: Graph = False,
    key_type: KeyType = "f16",
    value_type: ValueType = "f16",
    prompt: Annotated[str | None, option(PROMPT, "-p --prompt", "With neither -p nor -f, stdin is read.")] = None,
    file: Annotated[str | None, option(PROMPT, "-f --file", "Follows -p; `-` is stdin.", metavar="FILE")] = None,
    system: Annotated[str | None, option(PROMPT, "-sys --system-prompt", "Instructions before the prompt.")] = None,
    template: Annotated[str | None, option(PROMPT, "--chat-template-file", "A Jinja template.", metavar="FILE")] = None,
    raw: Annotated[bool, option(PROMPT, "--raw -no-cnv", "No template; control tokens are parsed.")] = False,
    ids: Annotated[str | None, option(PROMPT, "--ids", "The prompt as token ids.", metavar="1,2,3")] = None,
    batch: Annotated[str | None, option(PROMPT, "--batch", "JSON Lines in and out.", metavar="FILE")] = None,
    count: Annotated[int | None, option(LENGTH, "-n --n-predict", "At most 8192 by default; -1: no limit.")] = None,
    context: Annotated[int, option(LENGTH, "-c --ctx-size", "0: the prompt plus -n, as VRAM allows.")] = 0,
    stop: Annotated[list[str] | None, option(LENGTH, "-r --stop", "End the answer before this. Repeatable.")] = None,
    ignore_eos: Annotated[bool, option(LENGTH, "--ignore-eos", "Go on past stop tokens.")] = False,
    reasoning: Annotated[Switch, option(LENGTH, "--reasoning", "auto follows the template.")] = Switch.auto,
    effort: Annotated[str | None, option(LENGTH, "--reasoning-effort", "For templates that have it.")] = None,
    budget: Annotated[int, option(LENGTH, "--reasoning-budget", "Tokens of thinking; -1: no limit.")] = -1,
    temperature: Temperature = 0.0,
    top_k: Annotated[int | None, option(SAMPLING, "--top-k", "Default: the file's, or 20. 0: off.")] = None,
    top_p: Annotated[float | None, option(SAMPLING, "--top-p", "Default: the file's, or 0.95.")] = None,
    min_p: Annotated[float | None, option(SAMPLING, "--min-p", "Default: the file's, or 0.")] = None,
    repeat_penalty: Annotated[float, option(SAMPLING, "--repeat-penalty", "Over the last 64 tokens.")] = 1.0,
    presence_penalty: Annotated[float, option(SAMPLING, "--presence-penalty", "Over the last 64 tokens.")] = 0.0,
    seed: Annotated[int, option(SAMPLING, "-s --seed", "One seed, one output; -1: random.")] = -1,
    spec_type: SpecType = "none",
    draft_file: DraftFile = None,
    draft_max: DraftMax = 3,
    ngram_match: NgramMatch = 24,
    ngram_min: NgramMin = 48,
    ngram_max: NgramMax = 64,
    lookup_cache: Annotated[
        str | None, option(DRAFTS, "--lookup-cache", "Keeps the n-gram table.", metavar="FILE")
    ] = None,
    as_json: Annotated[bool, option(OUTPUT, "--json", "One object: text, thinking, tokens, timings.")] = False,
    logits: Annotated[
        Path | None, option(OUTPUT, "--logits-out", "Every position's logits.", metavar="FILE.npy")
    ] = None,
    quiet: Quiet = False,
    verbose: Annotated[bool, option(OUTPUT, "-v --verbose", "Device, settings and speed on stderr.")] = False,
    version: Annotated[bool, option(OUTPUT, "--version", "Print the version.")] = False,
    gpu_layers: GpuLayers = None,
    _flash_attention: FlashAttention = None,
    _threads: Threads = None,
    _batch_size: BatchSize = None,
    _micro_batch_size: MicroBatchSize = None,
    _single_turn: Annotated[bool, hidden("-st --single-turn --jinja --no-display-prompt")] = False,
) -> None:
    """Answer a prompt with a Bonsai model. The answer alone goes to stdout."""
    if ctx.invoked_subcommand:
        if any(getattr(ctx.get_parameter_source(name), "name", "") == "COMMANDLINE" for name in ctx.params):
            raise UsageError(f"put the options after the command: bonsai-run {ctx.invoked_subcommand} -m FILE")
        return
    if version:
        return outputs.write(f"bonsai-run {__version__}\n")
    if (prompt is not None or file is not None) + (ids is not None) + (batch is not None) > 1:
        raise UsageError("give the prompt in one way: -p and -f, or --ids, or --batch")
    if batch is not None and logits:
        raise UsageError("--logits-out holds one sequence, so it does not go with --batch")
    console = Console(quiet, verbose)
    with _open(ctx.params, console) as loaded:
        from bonsai_run import cli_answer as answer

        penalties = {"repeat_penalty": repeat_penalty, "presence_penalty": presence_penalty}
        filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "seed": None if seed == -1 else seed}
        options = {
            "system": system and inputs.from_argument(system),
            "raw": raw,
            "template": None if template is None else inputs.read_text(template),
            "max_tokens": count,
            "sampling": loaded.sampling(temperature=temperature, **filters, **penalties),
            "stop": [inputs.from_argument(text) for text in stop or ()],
            "ignore_eos": ignore_eos,
            "reasoning": {Switch.on: True, Switch.off: False}.get(reasoning),
            "reasoning_effort": effort,
            "reasoning_budget": None if budget == -1 else budget,
        }
        if batch is not None:
            return answer.answer_batch(loaded, batch, options, console)
        if prompt is not None and file is None and inputs.data_waits_on_stdin():
            console.warn("-p alone does not read stdin; add `-f -` to append it to the prompt")
        source = inputs.read_prompt(prompt, file, raw) if ids is None else inputs.parse_numbers(ids, "--ids")
        answer.answer_one(loaded, source, options, as_json, logits, console)


@app.command()
def bench(
    ctx: typer.Context,
    model: File = None,
    repo: Repo = None,
    device: DeviceName = "auto",
    mega: Mega = False,
    graph: Graph = False,
    key_type: KeyType = "f16",
    value_type: ValueType = "f16",
    prompts: Annotated[str, option(None, "-p --n-prompt", "Prompt lengths; 0: none.", metavar="N,...")] = "512",
    counts: Annotated[str, option(None, "-n --n-gen", "Tokens to decode; 0: none.", metavar="N,...")] = "128",
    depths: Annotated[str, option(None, "-d --n-depth", "Tokens already in the context.", metavar="N,...")] = "0",
    repetitions: Annotated[int, option(None, "-r --repetitions", "Runs of each test.", min=1)] = 5,
    temperature: Temperature = 0.0,
    spec_type: SpecType = "none",
    draft_file: DraftFile = None,
    draft_max: DraftMax = 3,
    ngram_match: NgramMatch = 24,
    ngram_min: NgramMin = 48,
    ngram_max: NgramMax = 64,
    form: Annotated[Format, option(OUTPUT, "-o --output", "The table's format.")] = Format.md,
    timeline: Annotated[bool, option(OUTPUT, "--timeline", "Show where a decode step's time goes instead.")] = False,
    quiet: Quiet = False,
    gpu_layers: GpuLayers = None,
    _flash_attention: FlashAttention = None,
    _threads: Threads = None,
    _batch_size: BatchSize = None,
    _micro_batch_size: MicroBatchSize = None,
) -> None:
    """Measure prompt and decode speed, as llama-bench does."""
    sizes = [inputs.parse_numbers(text, name) for text, name in ((prompts, "-p"), (counts, "-n"), (depths, "-d"))]
    drafting = spec_type != "none" or draft_file is not None
    if not any(sizes[1] if timeline or drafting else sizes[0] + sizes[1]):
        raise UsageError("there is nothing to measure; give -p or -n above 0")
    console = Console(quiet)
    with _open(ctx.params, console) as loaded:
        from bonsai_run.bench_drafting import measure_drafting
        from bonsai_run.cli_bench import for_reading, measure
        from bonsai_run.timeline import measure_timeline

        if timeline:
            rows = measure_timeline(loaded, max(sizes[2]), max(sizes[1]))
        elif drafting:
            rows = list(measure_drafting(loaded, max(sizes[2]), max(sizes[1]), repetitions))
        else:
            rows = list(
                measure(loaded, sizes[0], sizes[1], sizes[2], repetitions, loaded.sampling(temperature=temperature))
            )
    console.end_line()
    if form == Format.json:
        outputs.write_json(rows, indent=2)
    elif form == Format.csv:
        keys = [key for key in rows[0] if key != "samples_ts"]
        writer = csv.DictWriter(text := io.StringIO(), keys, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        outputs.write(text.getvalue())
    else:
        outputs.write_table(rows if timeline or drafting else [for_reading(row) for row in rows])


@app.command()
def check(
    ctx: typer.Context,
    model: File = None,
    repo: Repo = None,
    device: Annotated[str, option(MODEL, "--device", "cuda or cuda:N.", metavar="NAME")] = "cuda",
    mega: Mega = False,
    graph: Graph = False,
    all_layers: Annotated[bool, option(None, "--all-layers", "Not just the first and last four: minutes.")] = False,
    quiet: Quiet = False,
) -> None:
    """Compare this GPU with the NumPy reference on your own file."""
    if not device.startswith("cuda"):
        raise UsageError("check compares a GPU with the CPU, so --device must be cuda or cuda:N")
    console = Console(quiet)
    with _open(ctx.params, console) as loaded:
        from bonsai_run import cli_quality as quality

        result = quality.check(loaded, lambda _, share: console.progress("running the reference", share), all_layers)
    console.end_line()
    outputs.write(f"top-1 agreement: {result.agreement:.1%} of {result.positions} positions\n")
    outputs.write(f"KL divergence: {result.divergence:.6f}\n{'pass' if result.passed else 'fail'}\n")
    if not result.passed:
        raise BonsaiError("the GPU disagrees with the reference on this file; do not trust its answers, and report it")


@app.command()
def perplexity(
    ctx: typer.Context,
    file: Annotated[str, option(None, "-f --file", "The text to score; `-` is stdin.", metavar="FILE")],
    model: File = None,
    repo: Repo = None,
    device: DeviceName = "auto",
    mega: Mega = False,
    graph: Graph = False,
    key_type: KeyType = "f16",
    value_type: ValueType = "f16",
    context: Annotated[int, option(None, "-c --ctx-size", "Tokens in a window.", min=4)] = 512,
    chunks: Annotated[int | None, option(None, "--chunks", "At most this many windows.", min=1)] = None,
    quiet: Quiet = False,
) -> None:
    """Score a text, as llama-perplexity does. Lower is better."""
    console = Console(quiet)
    with _open(ctx.params, console) as loaded:
        from bonsai_run import cli_quality as quality

        for share, value, error in quality.perplexity(loaded, inputs.read_text(file), context, chunks):
            console.progress(estimate := f"PPL = {value:.4f} +/- {error:.5f}", share)
    console.end_line()
    outputs.write(f"Final estimate: {estimate}\n")


@app.command()
def info(
    ctx: typer.Context,
    model: File = None,
    repo: Repo = None,
    key_type: KeyType = "f16",
    value_type: ValueType = "f16",
    context: Annotated[int, option(None, "-c --ctx-size", "For the VRAM figure; 0: 4096.", min=0)] = 0,
    as_json: Annotated[bool, option(OUTPUT, "--json", "One object.")] = False,
) -> None:
    """Describe a file and the VRAM that it needs. Needs no GPU."""
    with _open(ctx.params, Console()) as loaded:
        from bonsai_run.cli_info import describe, for_reading

        facts = describe(loaded.checkpoint, loaded.cache, context or min(4096, loaded.checkpoint.config.context))
    outputs.write_json(facts) if as_json else outputs.write(for_reading(facts))


@app.command()
def synth(
    path: Annotated[Path, typer.Argument(help="The file to write.", metavar="FILE")],
    shape: Annotated[str, option(None, "--shape", "1.7B, 4B, 8B, 27B, 2-2B, 2-4B, 2-9B or 2-27B.")] = "27B",
    drafter: Annotated[str, option(None, "--drafter", "mtp adds its block; dflash and dspark write only theirs.")] = "",
    pack: Annotated[str, option(None, "--pack", "Q1_0, Q2_0, Q2_0_g128, PQ2_0 or PTQ1_0.")] = "PQ2_0",
    seed: Annotated[int, option(None, "-s --seed", "One seed, one file.", min=0)] = 0,
) -> None:
    """Write a random-weight model in a published shape, for benchmarks."""
    from bonsai_run.cli_synth import SHAPES, RandomModel
    from bonsai_run.file_packs import PACKS
    from bonsai_run.synthetic_drafter import RandomDrafter

    if shape not in SHAPES or pack not in PACKS:
        raise UsageError(f"--shape is one of {', '.join(SHAPES)}, and --pack one of {', '.join(PACKS)}")
    if drafter not in ("", "mtp", "dflash", "dspark"):
        raise UsageError("--drafter is mtp, dflash or dspark")
    if path.exists():
        raise BonsaiError(f"{path} exists; remove it or choose another name")
    try:
        target = RandomModel(SHAPES[shape], PACKS[pack], seed)
        (RandomDrafter.published(f"draft-{drafter}", target) if drafter else target).write(path)
    except OSError as error:
        raise BonsaiError(f"cannot write {path}: {error.strerror or error}") from error
