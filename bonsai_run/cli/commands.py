"""The main command, and the options that only the command line has. It imports nothing heavy."""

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
PATHS = replace(TEXTS, metavar="FILE")
_REPO = replace(TEXT, metavar="REPO[:TAG]")


def number_list(least: int) -> ValueType:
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


DURATION = ValueType("a time such as 90, 90s, 5m or 1h", _seconds, "TIME")


@dataclass(frozen=True)
class SourceOptions(Declared):
    """Where the model comes from, and where it runs."""

    models: tuple[str, ...] = _model_option(
        (), PATHS, "-m --model", "Run this GGUF file, or demo. Also $BONSAI_MODEL_PATH."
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
        (), PATHS, "-f --file", "Add this file's text after -p. - is stdin. Repeatable."
    )
    ids: tuple[int, ...] | None = _prompt_option(
        None, number_list(0), "--ids", "Give the prompt as token ids."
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
        PATHS,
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


class Command(NamedTuple):
    """A command's options and help. The module `bonsai_run.cli.<name>` has its `run` function."""

    name: str
    summary: str
    options: dict[str, Option]
    argument: str = ""  # The name of a word that the command takes beside its options.


MAIN = Command(
    "run",
    "Answers a prompt with a Bonsai model. The answer alone goes to stdout.",
    options_of(RunOptions, SourceOptions)
    | REQUEST_OPTIONS
    | options_of(Settings, Speculation, ConsoleOptions),
)
