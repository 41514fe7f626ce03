"""The commands that a first word names, and their options. The main command does without them."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from bonsai_run.cli.commands import PATHS, Command, ConsoleOptions, SourceOptions, number_list
from bonsai_run.options.declare import (
    FLAG,
    PATH,
    TEXT,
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


def _card_bytes(value: Any) -> int:
    """Reads a card's size. Makers count in powers of two, whichever way they spell the unit."""
    if isinstance(value, int):
        return value
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?) ?([GM])(?:i?B)?", value.strip(), re.IGNORECASE)
    if not match:
        raise ValueError
    return int(float(match[1]) * (1 << 30 if match[2] in "Gg" else 1 << 20))


CARD_SIZE = ValueType("a size such as 8G or 12GiB", _card_bytes, "SIZE")
_command_option = partial(option, group=HelpGroup.COMMAND)


@dataclass(frozen=True)
class BenchOptions(Declared):
    prompts: tuple[int, ...] = _command_option(
        (512,),
        number_list(0),
        "-p --n-prompt",
        "Time prompts of these lengths; 0 skips that. Default: 512.",
    )
    counts: tuple[int, ...] = _command_option(
        (128,),
        number_list(0),
        "-n --n-gen",
        "Time decoding this many tokens; 0 skips that. Default: 128.",
    )
    depths: tuple[int, ...] = _command_option(
        (0,),
        number_list(0),
        "-d --n-depth",
        "Put this many tokens into the context first. Default: 0.",
    )
    widths: tuple[int, ...] = _command_option(
        (1,),
        number_list(1),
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
        (), PATHS, "-m --model", "End only the kept models of this file."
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
