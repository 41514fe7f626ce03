"""The commands, and the options that only the command line has. Imports nothing heavy, for `--help`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from bonsai_run.options.declare import Declared, Group, Option, option, options_of
from bonsai_run.options.kinds import FLAG, PATH, TEXT, TEXTS, Kind, one_of, whole
from bonsai_run.options.request import OPTIONS as REQUEST_OPTIONS
from bonsai_run.options.settings import Settings, Speculation

_model, _prompt, _jobs = (partial(option, group=group) for group in (Group.MODEL, Group.PROMPT, Group.JOBS))
_PATHS = replace(TEXTS, metavar="FILE")
_REPO = replace(TEXT, metavar="REPO[:TAG]")


def _numbers(least: int) -> Kind:
    def tidy(value: Any) -> tuple[int, ...]:
        return tuple(whole(least).tidy(int(part)) for part in (value.split(",") if isinstance(value, str) else value))

    return Kind(f"whole numbers from {least}, separated by commas", tidy, "N,N")


def _seconds(value: Any) -> float:
    number, unit = (value[:-1], value[-1]) if str(value).endswith(("s", "m", "h")) else (value, "s")
    if not 0 <= (seconds := float(number) * {"s": 1, "m": 60, "h": 3600}[unit]) < 1e9:
        raise ValueError
    return seconds


DURATION = Kind("a time such as 90, 90s, 5m or 1h", _seconds, "TIME")


@dataclass(frozen=True)
class SourceOptions(Declared):
    """Where the model comes from, and where it runs."""

    models: tuple[str, ...] = _model((), _PATHS, "-m --model", "A GGUF file, or demo. Also $BONSAI_MODEL_PATH.")
    repo: str | None = _model(None, _REPO, "-hf --hf-repo", "From Hugging Face. Also $BONSAI_HF_REPO.")
    hub_file: str | None = _model(None, TEXT, "-hff --hf-file", "With -hf: a file by its name.", metavar="NAME")
    draft_repo: str | None = option(
        None, _REPO, "-hfd --hf-repo-draft --spec-draft-hf", "A drafter from Hugging Face.", Group.DRAFTS
    )
    mega: bool = _model(False, FLAG, "--mega", "One kernel per token: the default where it runs.")
    graph: bool = _model(False, FLAG, "--graph", "A CUDA graph of small kernels.")
    # llama.cpp's. They have no help, and do nothing, but that `-ngl 0` means the CPU and a LoRA is refused.
    gpu_layers: str | None = option(None, TEXT, "-ngl --n-gpu-layers --gpu-layers")
    lora: str | None = option(None, TEXT, "--lora --lora-scaled")
    tuning: str | None = option(
        None, TEXT, "-fa --flash-attn -t --threads -tb --threads-batch -b --batch-size -ub --ubatch-size"
    )
    placing: str | None = option(
        None, TEXT, "-ngld --spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft -fit --fit"
    )
    no_vision: bool = option(False, FLAG, "--no-mmproj")
    habits: bool = option(
        False, FLAG, "--no-mmap --mlock --no-warmup -st --single-turn -cnv --jinja --no-display-prompt --no-escape"
    )


@dataclass(frozen=True)
class RunOptions(Declared):
    text: str | None = _prompt(None, TEXT, "-p --prompt", "The prompt. With neither -p nor -f, stdin is read.")
    files: tuple[str, ...] = _prompt((), _PATHS, "-f --file", "Follows -p. - is stdin. Repeatable.")
    ids: tuple[int, ...] | None = _prompt(None, _numbers(0), "--ids", "The prompt as token ids.")
    escapes: bool = _prompt(False, FLAG, "-e --escape", r"Turn \n and the like into characters.")
    batch: str | None = _jobs(None, PATH, "--batch", "JSON Lines in and out.")
    lines: str | None = _jobs(None, PATH, "--lines", "Each line follows -p, and gets one line back.")
    each: tuple[str, ...] = _jobs((), _PATHS, "--each", "Each file follows -p. JSON Lines come out.", metavar="FILE...")
    output: str | None = _jobs(None, PATH, "-o --output", "Write a job's JSON Lines there.")
    resume: bool = _jobs(False, FLAG, "--resume", "Keep the answers in -o, and run the rest.")
    parallel: int | None = _jobs(None, whole(1), "-np --parallel", "Lines at once. Default: all that fit.", also=(-1,))
    keep_alive: float | None = _jobs(
        None, DURATION, "--keep-alive", "Keep the model that long. Also $BONSAI_KEEP_ALIVE."
    )
    as_json: bool = option(False, FLAG, "--json", "One object: text, thinking, tokens, timings.")
    logits_out: str | None = option(None, PATH, "--logits-out", "Every position's logits.", metavar="FILE.npy")

    @property
    def is_job(self) -> bool:
        return self.batch is not None or self.lines is not None or bool(self.each)


@dataclass(frozen=True)
class ConsoleOptions(Declared):
    quiet: bool = option(False, FLAG, "-q --quiet", "Only errors on stderr.")
    verbose: bool = option(False, FLAG, "-v --verbose", "Device, settings and speed on stderr.")
    log_disable: bool = option(False, FLAG, "--log-disable")  # -q, unless -v is given too
    version: bool = option(False, FLAG, "--version", "Print the version.")
    help: bool = option(False, FLAG, "-h --help", "The common options.")
    help_all: bool = option(False, FLAG, "--help-all", "All options.")


_own = partial(option, group=Group.COMMAND)


@dataclass(frozen=True)
class BenchOptions(Declared):
    prompts: tuple[int, ...] = _own((512,), _numbers(0), "-p --n-prompt", "Prompt lengths: 512. 0: none.")
    counts: tuple[int, ...] = _own((128,), _numbers(0), "-n --n-gen", "Tokens to decode: 128. 0: none.")
    depths: tuple[int, ...] = _own((0,), _numbers(0), "-d --n-depth", "Tokens already in the context: 0.")
    widths: tuple[int, ...] = _own((1,), _numbers(1), "-npl --n-parallel", "Sequences that decode at once: 1.")
    repetitions: int = _own(5, whole(1), "-r --repetitions", "Runs of each test: 5.")
    form: str = _own("md", one_of("md", "json", "csv"), "-o --output", "The table's format.")
    timeline: bool = _own(False, FLAG, "--timeline", "Show where a step's time goes instead.")


@dataclass(frozen=True)
class PerplexityOptions(Declared):
    file: str | None = _own(None, PATH, "-f --file", "The text to score. - is stdin.")
    window: int | None = _own(None, whole(4), "-c --ctx-size", "Tokens in a window: 512.")
    chunks: int | None = _own(None, whole(1), "--chunks", "At most this many windows.")
    base: str | None = _own(None, PATH, "--kl-divergence-base", "A logits file to write.")
    compares: bool = _own(False, FLAG, "--kl-divergence", "Compare with that file instead.")
    means: str | None = _own(None, PATH, "--kv-mean-out", "Write the mean keys there.")


@dataclass(frozen=True)
class InfoOptions(Declared):
    context: int = _own(0, whole(0), "-c --ctx-size", "For the VRAM figure: 4096.")
    as_json: bool = _own(False, FLAG, "--json", "One object.")


@dataclass(frozen=True)
class PsOptions(Declared):
    as_json: bool = _own(False, FLAG, "--json", "A list of objects.")


@dataclass(frozen=True)
class StopOptions(Declared):
    models: tuple[str, ...] = _own((), _PATHS, "-m --model", "Only this one.")


@dataclass(frozen=True)
class SynthOptions(Declared):
    shape: str = _own("27B", TEXT, "--shape", "1.7B, 4B, 8B, 27B, 2-2B, 2-4B, 2-9B or 2-27B.", metavar="NAME")
    pack: str = _own("PQ2_0", TEXT, "--pack", "Q1_0, Q2_0, Q2_0_g128, PQ2_0 or PTQ1_0.", metavar="NAME")
    drafter: str | None = _own(
        None, one_of("mtp", "dflash", "dspark"), "--drafter", "mtp adds its block; the others write only theirs."
    )
    seed: int = _own(0, whole(0), "-s --seed", "One seed, one file.")


class Command(NamedTuple):
    """The module `bonsai_run.cli.<name>` has its `run`."""

    name: str
    summary: str
    options: dict[str, Option]
    argument: str = ""  # the name of a word that it takes beside the options


def _some(options: dict[str, Option], names: str) -> dict[str, Option]:
    return {name: options[name] for name in names.split()}


_CONSOLE = _some(options_of(ConsoleOptions), "quiet help help_all")
_LOADING = _some(options_of(Settings), "device cache_type_k cache_type_v kv_mean_center compact")
_LOADING = options_of(SourceOptions) | _LOADING | _CONSOLE
_BENCH = options_of(BenchOptions, Speculation) | _some(REQUEST_OPTIONS, "temperature top_k") | _LOADING
MAIN = Command(
    "run",
    "Answers a prompt with a Bonsai model. The answer alone goes to stdout.",
    options_of(RunOptions, SourceOptions) | REQUEST_OPTIONS | options_of(Settings, Speculation, ConsoleOptions),
)
COMMANDS = {
    command.name: command
    for command in (
        Command("ps", "Lists the kept models.", options_of(PsOptions) | _CONSOLE),
        Command("stop", "Ends the kept models, and frees their VRAM.", options_of(StopOptions) | _CONSOLE),
        Command("bench", "Measures prompt and decode speed, as llama-bench does.", _BENCH),
        Command("check", "Compares this GPU with the NumPy reference on your file, layer by layer.", _LOADING),
        Command("perplexity", "Scores a text, as llama-perplexity does.", options_of(PerplexityOptions) | _LOADING),
        Command("info", "Describes a file and the VRAM that it needs.", options_of(InfoOptions) | _LOADING),
        Command("synth", "Writes a random model in a published shape.", options_of(SynthOptions) | _CONSOLE, "FILE"),
    )
}
