"""The commands, and the options that only the command line has. It imports nothing heavy."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from bonsai_run.options.declare import (
    ADAPTERS,
    FLAG,
    PATH,
    TEXT,
    TEXTS,
    Declared,
    HelpGroup,
    Option,
    ValueType,
    one_of,
    option,
    options_of,
    whole_number,
)
from bonsai_run.options.request import OPTIONS as REQUEST_OPTIONS
from bonsai_run.options.settings import Settings, Speculation

SCALED_FILE = "FILE:SCALE"
_model_option = partial(option, group=HelpGroup.MODEL)
_prompt_option = partial(option, group=HelpGroup.PROMPT)
_job_option = partial(option, group=HelpGroup.JOBS)
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600}
_PATHS = replace(TEXTS, metavar="FILE")
_REPO = replace(TEXT, metavar="REPO[:TAG]")


def _number_list(least: int) -> ValueType:
    def normalise(value: Any) -> tuple[int, ...]:
        parts = value.split(",") if isinstance(value, str) else value
        return tuple(whole_number(least).normalise(int(part)) for part in parts)

    return ValueType(f"whole numbers from {least}, separated by commas", normalise, "N,N")


def _seconds(value: Any) -> float:
    if isinstance(value, str) and value.endswith(tuple(_SECONDS_IN)):
        seconds = float(value[:-1]) * _SECONDS_IN[value[-1]]
    else:
        seconds = float(value)
    if not 0 <= seconds < 1e9:
        raise ValueError
    return seconds


def _card_bytes(value: Any) -> int:
    """Reads a card's size. Makers count in powers of two, whichever way they spell the unit."""
    if isinstance(value, int):
        return value
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?) ?([GM])(?:i?B)?", value.strip(), re.IGNORECASE)
    if not match:
        raise ValueError
    return int(float(match[1]) * (1 << 30 if match[2] in "Gg" else 1 << 20))


CARD_SIZE = ValueType("a size such as 8G or 12GiB", _card_bytes, "SIZE")
DURATION = ValueType("a time such as 90, 90s, 5m or 1h", _seconds, "TIME")


@dataclass(frozen=True)
class SourceOptions(Declared):
    """Where the model comes from, and where it runs."""

    models: tuple[str, ...] = _model_option(
        (), _PATHS, "-m --model", "Run this GGUF file, or demo. Also $BONSAI_MODEL_PATH."
    )
    repo: str | None = _model_option(
        None, _REPO, "-hf --hf-repo", "Download the model from Hugging Face. Also $BONSAI_HF_REPO."
    )
    hub_file: str | None = _model_option(
        None,
        TEXT,
        "-hff --hf-file",
        "With -hf, choose the file that has this name.",
        metavar="NAME",
    )
    draft_repo: str | None = option(
        None,
        _REPO,
        "-hfd --hf-repo-draft --spec-draft-hf",
        "Download a drafter from Hugging Face.",
        HelpGroup.DRAFTS,
    )
    mega: bool = _model_option(
        False, FLAG, "--mega", "Run each token as one kernel. This is the default where it can."
    )
    graph: bool = _model_option(
        False, FLAG, "--graph", "Run each token as a CUDA graph of small kernels."
    )
    lora_scaled: tuple[tuple[str, float], ...] = _model_option(
        (),
        ADAPTERS,
        "--lora-scaled",
        "Apply this LoRA adapter at this scale. Repeatable, and takes a comma list.",
        metavar=SCALED_FILE,
    )
    # The rest are llama.cpp's. They are ignored, but `-ngl 0` means the CPU.
    gpu_layers: str | None = option(None, TEXT, "-ngl --n-gpu-layers --gpu-layers")
    tuning: str | None = option(
        None,
        TEXT,
        "-fa --flash-attn -t --threads -tb --threads-batch -b --batch-size -ub --ubatch-size",
    )
    placing: str | None = option(
        None, TEXT, "-ngld --spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft -fit --fit"
    )
    no_vision: bool = option(False, FLAG, "--no-mmproj")
    habits: bool = option(
        False,
        FLAG,
        "--no-mmap --mlock --no-warmup -st --single-turn -cnv --jinja "
        "--no-display-prompt --no-escape",
    )


@dataclass(frozen=True)
class RunOptions(Declared):
    """The main command's inputs and outputs."""

    text: str | None = _prompt_option(
        None, TEXT, "-p --prompt", "Answer this text. With neither -p nor -f, stdin is read."
    )
    files: tuple[str, ...] = _prompt_option(
        (), _PATHS, "-f --file", "Add this file's text after -p. - is stdin. Repeatable."
    )
    ids: tuple[int, ...] | None = _prompt_option(
        None, _number_list(0), "--ids", "Give the prompt as token ids."
    )
    escapes: bool = _prompt_option(
        False, FLAG, "-e --escape", r"Turn \n and the like into characters in -p, -sys and --stop."
    )
    batch: str | None = _job_option(
        None, PATH, "--batch", "Answer each JSON line of this file with a JSON line."
    )
    lines: str | None = _job_option(
        None, PATH, "--lines", "Put each line after -p, and print one line for each."
    )
    each: tuple[str, ...] = _job_option(
        (),
        _PATHS,
        "--each",
        "Put each file after -p, and print a JSON line for each.",
        metavar="FILE...",
    )
    each_from: str | None = _job_option(
        None, PATH, "--each-from", "Like --each, with the files' names in this file, one a line."
    )
    rows: str | None = _job_option(
        None,
        PATH,
        "--rows",
        "Fill in -p from each JSON row, and add the answer to it.",
    )
    key: str | None = _job_option(
        None,
        TEXT,
        "--key",
        "Under --rows, give the answer this name. Default: answer.",
        metavar="NAME",
    )
    output: str | None = _job_option(
        None, PATH, "-o --output", "Write a job's JSON lines to this file."
    )
    resume: bool = _job_option(
        False, FLAG, "--resume", "Keep the answers that -o holds, and run the other items."
    )
    parallel: int | None = _job_option(
        None,
        whole_number(1),
        "-np --parallel",
        "Run at most N items at once. Default: all that fit.",
        special_values=(-1,),
    )
    keep_alive: float | None = _job_option(
        None, DURATION, "--keep-alive", "Leave the model loaded this long. Also $BONSAI_KEEP_ALIVE."
    )
    as_json: bool = option(
        False, FLAG, "--json", "Print one object with the text, thinking, tokens and timings."
    )
    dry_run: bool = option(
        False, FLAG, "--dry-run", "Print the prompt as the model would get it, and load no weights."
    )
    logits_out: str | None = option(
        None,
        PATH,
        "--logits-out",
        "Write every position's logits to this file.",
        metavar="FILE.npy",
    )

    @property
    def is_job(self) -> bool:
        return bool(self.job_inputs)

    @property
    def job_inputs(self) -> dict[str, tuple[str, ...]]:
        """The files that give a job its items, by flag."""
        lists = {
            "--batch": self.batch,
            "--lines": self.lines,
            "--rows": self.rows,
            "--each-from": self.each_from,
        }
        inputs: dict[str, tuple[str, ...]] = {
            flag: (name,) for flag, name in lists.items() if name is not None
        }
        return inputs | ({"--each": self.each} if self.each else {})

    @property
    def list_file(self) -> str | None:
        """The file with a line for each of the job's items."""
        return self.batch or self.lines or self.rows or self.each_from

    @property
    def source(self) -> str:
        return "batch" if self.batch else "lines" if self.lines else "rows" if self.rows else "each"

    @property
    def writes_lines_of_text(self) -> bool:
        return bool(self.lines) and not (self.as_json or self.output or self.dry_run)


@dataclass(frozen=True)
class ConsoleOptions(Declared):
    quiet: bool = option(False, FLAG, "-q --quiet", "Write nothing but errors to stderr.")
    verbose: bool = option(
        False, FLAG, "-v --verbose", "Write the device, settings and speed to stderr."
    )
    log_disable: bool = option(False, FLAG, "--log-disable")  # It means -q, unless -v is given too.
    version: bool = option(False, FLAG, "--version", "Print the version.")
    completion_bash: bool = option(
        False, FLAG, "--completion-bash", "Print a completion script for bash."
    )
    completion_zsh: bool = option(False, FLAG, "--completion-zsh", "Print one for zsh.")
    completion_powershell: bool = option(
        False, FLAG, "--completion-powershell", "Print one for PowerShell."
    )
    help: bool = option(False, FLAG, "-h --help", "Show the common options.")
    help_all: bool = option(False, FLAG, "--help-all", "Show all options.")

    @property
    def completed_shell(self) -> str | None:
        shells = ("bash", "zsh", "powershell")
        return next((shell for shell in shells if getattr(self, f"completion_{shell}")), None)


_command_option = partial(option, group=HelpGroup.COMMAND)


@dataclass(frozen=True)
class BenchOptions(Declared):
    prompts: tuple[int, ...] = _command_option(
        (512,),
        _number_list(0),
        "-p --n-prompt",
        "Time prompts of these lengths; 0 skips that. Default: 512.",
    )
    counts: tuple[int, ...] = _command_option(
        (128,),
        _number_list(0),
        "-n --n-gen",
        "Time decoding this many tokens; 0 skips that. Default: 128.",
    )
    depths: tuple[int, ...] = _command_option(
        (0,),
        _number_list(0),
        "-d --n-depth",
        "Put this many tokens into the context first. Default: 0.",
    )
    widths: tuple[int, ...] = _command_option(
        (1,),
        _number_list(1),
        "-npl --n-parallel",
        "Decode this many sequences at once. Default: 1.",
    )
    repetitions: int = _command_option(
        5, whole_number(1), "-r --repetitions", "Run each test N times. Default: 5."
    )
    form: str = _command_option(
        "md",
        one_of("md", "json", "csv"),
        "-o --output",
        "Print the results in this format. Default: md.",
    )
    timeline: bool = _command_option(
        False, FLAG, "--timeline", "Show where a step's time goes instead."
    )


@dataclass(frozen=True)
class PerplexityOptions(Declared):
    file: str | None = _command_option(None, PATH, "-f --file", "Score this text. - is stdin.")
    window: int | None = _command_option(
        None,
        whole_number(4),
        "-c --ctx-size",
        "Cut the text into windows of N tokens. Default: 512.",
    )
    chunks: int | None = _command_option(
        None, whole_number(1), "--chunks", "Score at most N windows."
    )
    base: str | None = _command_option(
        None, PATH, "--kl-divergence-base", "Write the logits to this file."
    )
    compares: bool = _command_option(
        False, FLAG, "--kl-divergence", "Compare with that file's logits instead of writing it."
    )
    means: str | None = _command_option(
        None, PATH, "--kv-mean-out", "Write each layer's mean key to this file."
    )


@dataclass(frozen=True)
class InfoOptions(Declared):
    context: int = _command_option(
        0, whole_number(0), "-c --ctx-size", "Give the VRAM for N tokens of context. Default: 4096."
    )
    vram: int | None = _command_option(
        None,
        CARD_SIZE,
        "--vram",
        "Show what fits a card of this size. Default: the card that is present.",
    )
    as_json: bool = _command_option(False, FLAG, "--json", "Print one JSON object.")


@dataclass(frozen=True)
class PsOptions(Declared):
    as_json: bool = _command_option(False, FLAG, "--json", "Print a JSON list.")


@dataclass(frozen=True)
class StopOptions(Declared):
    models: tuple[str, ...] = _command_option(
        (), _PATHS, "-m --model", "End only the kept models of this file."
    )


@dataclass(frozen=True)
class SynthOptions(Declared):
    shape: str = _command_option(
        "27B",
        TEXT,
        "--shape",
        "Choose the shape: 1.7B, 4B, 8B, 27B, 2-2B, 2-4B, 2-9B or 2-27B.",
        metavar="NAME",
    )
    pack: str = _command_option(
        "PQ2_0",
        TEXT,
        "--pack",
        "Choose the pack: Q1_0, Q2_0, Q2_0_g128, PQ2_0 or PTQ1_0.",
        metavar="NAME",
    )
    drafter: str | None = _command_option(
        None,
        one_of("mtp", "dflash", "dspark"),
        "--drafter",
        "Add an MTP block to the model, or write only a DFlash2 or DSpark drafter.",
    )
    adapter: str | None = _command_option(
        None,
        one_of("outputs", "all"),
        "--adapter",
        "Write only a LoRA adapter, on each layer's output matrices or on all of its matrices.",
    )
    rank: int = _command_option(
        16, whole_number(1, 1024), "--rank", "Give the adapter this rank. Default: 16."
    )
    seed: int = _command_option(
        0, whole_number(0), "-s --seed", "Seed the weights. Each seed always gives the same file."
    )


class Command(NamedTuple):
    """A command's options and help. The module `bonsai_run.cli.<name>` has its `run` function."""

    name: str
    summary: str
    options: dict[str, Option]
    argument: str = ""  # The name of a word that the command takes beside its options.


def _select(options: dict[str, Option], names: str) -> dict[str, Option]:
    return {name: options[name] for name in names.split()}


_CONSOLE = _select(options_of(ConsoleOptions), "quiet help help_all")
_DEVICE = _select(
    options_of(Settings), "device lora cache_type_k cache_type_v kv_mean_center compact"
)
_LOADING = options_of(SourceOptions) | _DEVICE | _CONSOLE
_BENCH = (
    options_of(BenchOptions, Speculation) | _select(REQUEST_OPTIONS, "temperature top_k") | _LOADING
)
MAIN = Command(
    "run",
    "Answers a prompt with a Bonsai model. The answer alone goes to stdout.",
    options_of(RunOptions, SourceOptions)
    | REQUEST_OPTIONS
    | options_of(Settings, Speculation, ConsoleOptions),
)
COMMANDS = {
    command.name: command
    for command in (
        Command("ps", "Lists the kept models.", options_of(PsOptions) | _CONSOLE),
        Command(
            "stop",
            "Ends the kept models, and frees their VRAM.",
            options_of(StopOptions) | _CONSOLE,
        ),
        Command("bench", "Measures prompt and decode speed, as llama-bench does.", _BENCH),
        Command("check", "Compares this GPU with NumPy on your file, layer by layer.", _LOADING),
        Command(
            "perplexity",
            "Scores a text, as llama-perplexity does.",
            options_of(PerplexityOptions) | _LOADING,
        ),
        Command(
            "info",
            "Describes a file and the VRAM that it needs.",
            options_of(InfoOptions) | _LOADING,
        ),
        Command(
            "synth",
            "Writes a random model, drafter or adapter in a published shape.",
            options_of(SynthOptions) | _CONSOLE,
            "FILE",
        ),
    )
}
