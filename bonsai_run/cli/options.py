"""Every option that commands share, declared once, in typed groups. Imports nothing heavy, for `--help`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from enum import StrEnum
from functools import wraps
from typing import Annotated, Any

import typer

MODEL = "Model and device"
PROMPT = "Prompt"
LENGTH = "Length and thinking"
SAMPLING = "Sampling"
OUTPUT = "Output"
DRAFTS = "Speculation (the same text, sooner)"
JOBS = "Many prompts, and reuse"
SHAPE = "The shape of the answer"


def option(panel: str | None, names: str, description: str, metavar: str | None = None, **settings: Any) -> Any:
    return typer.Option(*names.split(), help=description, rich_help_panel=panel, metavar=metavar, **settings)


def hidden(names: str) -> Any:
    """An option that command lines may keep, though it does nothing here."""
    return typer.Option(*names.split(), hidden=True)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of each parameter that is a group, and gives the command the group."""
    declared = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in declared.items() if is_dataclass(p.annotation)}

    @wraps(command)
    def call(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(f"{name}_{field.name}") for field in fields(group)})
        command(**values)

    flat = []
    for name, parameter in declared.items():
        members = inspect.signature(groups[name]).parameters.values() if name in groups else ()
        flat += [member.replace(name=f"{name}_{member.name}") for member in members] or [parameter]
    call.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return call


class Switch(StrEnum):
    on = "on"
    off = "off"
    auto = "auto"


class ReasoningFormat(StrEnum):
    none = "none"
    deepseek = "deepseek"
    auto = "auto"


class Format(StrEnum):
    md = "md"
    json = "json"
    csv = "csv"


Temperature = Annotated[float, option(SAMPLING, "--temp --temperature", "Greedy unless above 0.")]
TopK = Annotated[int | None, option(SAMPLING, "--top-k", "Default: the file's, or 20. 0: off.")]
Quiet = Annotated[bool, option(OUTPUT, "-q --quiet", "Only errors on stderr.")]
Text = str | None
Texts = list[str] | None


@dataclass(frozen=True)
class ModelOptions:
    files: Annotated[Texts, option(MODEL, "-m --model", "A GGUF, or `demo`. Also $BONSAI_MODEL_PATH.", "FILE")] = None
    repo: Annotated[Text, option(MODEL, "-hf --hf-repo", "Download from Hugging Face, once.", "REPO[:PACK]")] = None
    hub_file: Annotated[Text, option(MODEL, "-hff --hf-file", "With -hf: a file by its name.", "NAME")] = None
    key_type: Annotated[str, option(MODEL, "-ctk --cache-type-k", "f16, q8_0 or q4_0.", "TYPE")] = "f16"
    value_type: Annotated[str, option(MODEL, "-ctv --cache-type-v", "f16, q8_0 or q4_0.", "TYPE")] = "f16"
    means: Annotated[Text, option(MODEL, "--kv-mean-center", "Mean keys, for a better -ctk q4_0.", "FILE")] = None
    compact: Annotated[Switch, option(MODEL, "--compact", "Ternary weights at 1.75 bits in VRAM.")] = Switch.auto
    lora: Annotated[Text, hidden("--lora --lora-scaled")] = None  # to refuse it by name


@dataclass(frozen=True)
class DeviceOptions:
    name: Annotated[str, option(MODEL, "--device", "auto, cuda, cuda:N or cpu.", "NAME")] = "auto"
    mega: Annotated[bool, option(MODEL, "--mega", "One kernel per token: the default where it runs.")] = False
    graph: Annotated[bool, option(MODEL, "--graph", "A CUDA graph of small kernels per token.")] = False
    gpu_layers: Annotated[Text, hidden("-ngl --n-gpu-layers --gpu-layers")] = None  # but 0 means the CPU
    flash_attention: Annotated[Text, hidden("-fa --flash-attn")] = None
    tuning: Annotated[Text, hidden("-t --threads -tb --threads-batch -b --batch-size -ub --ubatch-size -ngld")] = None
    loading: Annotated[bool, hidden("--no-mmap --mlock --no-warmup")] = False


@dataclass(frozen=True)
class DraftOptions:
    types: Annotated[str, option(DRAFTS, "--spec-type", "ngram-mod, draft-mtp, draft-dflash, draft-dspark.", "A,B")] = (
        "none"
    )
    file: Annotated[Text, option(DRAFTS, "-md --model-draft", "A DFlash2, DSpark or MTP drafter.", "FILE")] = None
    repo: Annotated[Text, option(DRAFTS, "-hfd --hf-repo-draft", "The same from Hugging Face.", "REPO[:TAG]")] = None
    most: Annotated[int, option(DRAFTS, "--spec-draft-n-max", "Tokens that a model drafts at once; at most 15.")] = 3
    ngram_match: Annotated[int, option(DRAFTS, "--spec-ngram-mod-n-match", "Tokens that must repeat.")] = 24
    ngram_min: Annotated[int, option(DRAFTS, "--spec-ngram-mod-n-min", "The shortest n-gram draft.")] = 48
    ngram_max: Annotated[int, option(DRAFTS, "--spec-ngram-mod-n-max", "The longest n-gram draft.")] = 64
    lookup_cache: Annotated[Text, option(DRAFTS, "--lookup-cache", "Keeps the n-gram table.", "FILE")] = None


@dataclass(frozen=True)
class PromptOptions:
    text: Annotated[Text, option(PROMPT, "-p --prompt", "With neither -p nor -f, stdin is read.")] = None
    files: Annotated[Texts, option(PROMPT, "-f --file", "Follows -p; `-` is stdin. Repeatable.", "FILE")] = None
    documents: Annotated[Texts, option(PROMPT, "--doc", "Goes before the prompt. Repeatable.", "FILE")] = None
    system: Annotated[Text, option(PROMPT, "-sys --system-prompt", "Instructions before the prompt.")] = None
    system_file: Annotated[Text, option(PROMPT, "-sysf --system-prompt-file", "The same from a file.", "FILE")] = None
    messages: Annotated[Text, option(PROMPT, "--messages", "Earlier turns, as OpenAI's JSON.", "FILE")] = None
    tools: Annotated[Text, option(PROMPT, "--tools", "That the model may call; none is run.", "FILE")] = None
    template: Annotated[Text, option(PROMPT, "--chat-template-file", "A Jinja template.", "FILE")] = None
    variables: Annotated[Texts, option(PROMPT, "--chat-template-kwargs", "For the template.", "JSON")] = None
    raw: Annotated[bool, option(PROMPT, "--raw -no-cnv --no-conversation", "No template; parses controls.")] = False
    ids: Annotated[Text, option(PROMPT, "--ids", "The prompt as token ids.", "1,2,3")] = None
    escapes: Annotated[bool, option(PROMPT, "-e --escape", r"Turn \n and the like into characters.")] = False
    single_turn: Annotated[bool, hidden("-st --single-turn -cnv --jinja --no-display-prompt --no-escape")] = False


@dataclass(frozen=True)
class JobOptions:
    batch: Annotated[Text, option(JOBS, "--batch", "JSON Lines in and out.", "FILE")] = None
    parallel: Annotated[int | None, option(JOBS, "-np --parallel", "Lines at once; default: all that fit.")] = None
    cache: Annotated[Text, option(JOBS, "--prompt-cache", "Keeps a prompt's state between runs.", "FILE")] = None
    read_only: Annotated[bool, option(JOBS, "--prompt-cache-ro", "Only read that file.")] = False


@dataclass(frozen=True)
class ShapeOptions:
    schema: Annotated[Text, option(SHAPE, "-j --json-schema", "The answer is JSON that fits.", "JSON")] = None
    schema_file: Annotated[Text, option(SHAPE, "-jf --json-schema-file", "The same from a file.", "FILE")] = None
    grammar: Annotated[Text, option(SHAPE, "--grammar", "The answer fits this.", "GBNF")] = None
    grammar_file: Annotated[Text, option(SHAPE, "--grammar-file", "The same from a file.", "FILE")] = None
    choices: Annotated[Texts, option(SHAPE, "--choice", "The answer is one of these. Repeatable.")] = None
    logprobs: Annotated[int | None, option(SHAPE, "--logprobs", "With --json: the N likeliest tokens.", "N")] = None


@dataclass(frozen=True)
class LengthOptions:
    count: Annotated[int | None, option(LENGTH, "-n --n-predict", "At most 8192 by default; -1: no limit.")] = None
    context: Annotated[int, option(LENGTH, "-c --ctx-size", "0: the prompt plus -n, as VRAM allows.")] = 0
    stop: Annotated[Texts, option(LENGTH, "-r --stop", "End the answer before this. Repeatable.")] = None
    ignore_eos: Annotated[bool, option(LENGTH, "--ignore-eos", "Go on past stop tokens.")] = False
    reasoning: Annotated[Switch, option(LENGTH, "-rea --reasoning", "auto follows the template.")] = Switch.auto
    effort: Annotated[Text, option(LENGTH, "--reasoning-effort", "For templates that have it.")] = None
    budget: Annotated[int, option(LENGTH, "--reasoning-budget", "Tokens of thinking; -1: no limit.")] = -1
    form: Annotated[ReasoningFormat, option(LENGTH, "--reasoning-format", "none leaves it in the answer.")] = (
        ReasoningFormat.auto
    )


@dataclass(frozen=True)
class SamplingOptions:
    temperature: Annotated[str, option(SAMPLING, "--temp --temperature", "Greedy unless above 0, or auto.", "T")] = "0"
    top_k: TopK = None
    top_p: Annotated[float | None, option(SAMPLING, "--top-p", "Default: the file's, or 0.95.")] = None
    min_p: Annotated[float | None, option(SAMPLING, "--min-p", "Default: the file's, or 0.")] = None
    repeat_penalty: Annotated[float, option(SAMPLING, "--repeat-penalty", "Divides recent tokens' logits.")] = 1.0
    presence_penalty: Annotated[float, option(SAMPLING, "--presence-penalty", "Is taken from them once.")] = 0.0
    frequency_penalty: Annotated[float, option(SAMPLING, "--frequency-penalty", "Is taken for each use.")] = 0.0
    repeat_last_n: Annotated[int, option(SAMPLING, "--repeat-last-n", "Tokens that count as recent; -1: all.")] = 64
    seed: Annotated[int, option(SAMPLING, "-s --seed", "One seed, one output; -1: random.")] = -1


@dataclass(frozen=True)
class OutputOptions:
    as_json: Annotated[bool, option(OUTPUT, "--json", "One object: text, thinking, tokens, timings.")] = False
    logits: Annotated[Text, option(OUTPUT, "--logits-out", "Every position's logits.", "FILE.npy")] = None
    quiet: Quiet = False
    log_disable: Annotated[bool, hidden("--log-disable")] = False  # -q, unless -v is given too
    verbose: Annotated[bool, option(OUTPUT, "-v --verbose", "Device, settings and speed on stderr.")] = False
    version: Annotated[bool, option(OUTPUT, "--version", "Print the version.")] = False
