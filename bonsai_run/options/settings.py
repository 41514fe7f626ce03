"""The options of loading a model, which are the keywords of `load`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from bonsai_run.errors import UsageError
from bonsai_run.options.declare import (
    ADAPTERS,
    FLAG,
    NAMES,
    PATH,
    TEXT,
    Declared,
    HelpGroup,
    instance_of,
    one_of,
    option,
    real_number,
    whole_number,
)
from bonsai_run.system import gpu_index

NGRAM = "ngram-mod"
MTP = "draft-mtp"
DFLASH = "draft-dflash"
DSPARK = "draft-dspark"
DRAFT_MODELS = {MTP, DFLASH, DSPARK}
FilePath = str | os.PathLike[str]

_SPECULATION_TYPES = ("auto", "none", NGRAM, MTP, DFLASH, DSPARK)
_KV_TYPE = one_of("f16", "q8_0", "q4_0")
_draft_option = partial(option, group=HelpGroup.DRAFTS)
_model_option = partial(option, group=HelpGroup.MODEL)
_job_option = partial(option, group=HelpGroup.JOBS)


@dataclass(frozen=True)
class Speculation(Declared):
    """Which drafters to use. No `types` means auto, and a `draft_model` names its own type."""

    types: Sequence[str] = _draft_option(
        (), NAMES, "--spec-type", f"Choose the drafters from {', '.join(_SPECULATION_TYPES)}."
    )
    draft_model: FilePath | None = _draft_option(
        None,
        PATH,
        "-md --model-draft --spec-draft-model",
        "Draft with this DFlash2, DSpark or MTP model.",
    )
    draft_n_max: int | None = _draft_option(
        None,
        whole_number(1),
        "--spec-draft-n-max",
        "Let a draft model guess at most N tokens at once, up to 15. Default: 7.",
    )
    ngram_n_match: int = _draft_option(
        24,
        whole_number(1, 1024),
        "--spec-ngram-mod-n-match",
        "Draft from the n-gram table once N tokens repeat. Default: 24.",
    )
    ngram_n_min: int = _draft_option(
        48,
        whole_number(0, 1024),
        "--spec-ngram-mod-n-min",
        "Drop n-gram drafts of fewer than N tokens. Default: 48.",
    )
    ngram_n_max: int = _draft_option(
        64,
        whole_number(1, 1024),
        "--spec-ngram-mod-n-max",
        "Draft at most N tokens from the n-gram table. Default: 64.",
    )
    lookup_cache: FilePath | None = _draft_option(
        None,
        PATH,
        "--lookup-cache --lookup-cache-dynamic -lcd",
        "Keep the n-gram table in this file between runs.",
    )
    draft_n_min: int = _draft_option(
        0,
        whole_number(0),
        "--spec-draft-n-min",
        "Drop a draft model's drafts of fewer than N tokens. Default: 0.",
    )
    draft_p_min: float = _draft_option(
        0.0,
        real_number(0, 1),
        "--spec-draft-p-min",
        "End a draft model's draft before a token that is less likely than this. Default: 0.",
    )

    def _check(self) -> None:
        if not set(self.types) <= set(_SPECULATION_TYPES):
            raise UsageError(f"`types` takes a list of {', '.join(_SPECULATION_TYPES)}")
        models = set(self.types) & DRAFT_MODELS
        if len(models) > 1:
            raise UsageError("`types` takes one draft model at most, with or without ngram-mod")
        if models - {MTP} and not self.draft_model:
            raise UsageError("this type needs the drafter's file: add `draft_model`")
        if self.ngram_n_min > self.ngram_n_max:
            raise UsageError("`ngram_n_min` must not be above `ngram_n_max`")

    @property
    def is_auto(self) -> bool:
        """True if the n-gram drafter and the file's MTP block are used wherever they can gain."""
        return not self.types or "auto" in self.types

    @property
    def asks_for_ngram(self) -> bool:
        return NGRAM in self.types or self.lookup_cache is not None

    @property
    def asks_for_draft_model(self) -> bool:
        return MTP in self.types or self.draft_model is not None

    @property
    def asks_for_drafts(self) -> bool:
        return self.asks_for_ngram or self.asks_for_draft_model


@dataclass(frozen=True)
class Settings(Declared):
    """How a model is loaded: its device, its adapters, its caches and its drafters."""

    device: str = _model_option(
        "auto",
        TEXT,
        "--device -dev",
        "Run on this device: auto, cuda, cuda:N or cpu.",
        metavar="NAME",
    )
    engine: str | None = _model_option(None, one_of("mega", "graph"))
    lora: Sequence[tuple[str, float]] = _model_option(
        (), ADAPTERS, "--lora", "Apply this LoRA adapter. Repeatable, and takes a comma list."
    )
    context: int = option(
        0,
        whole_number(0),
        "-c --ctx-size",
        "Make room for N tokens. Default: the prompt plus -n.",
        HelpGroup.LENGTH,
    )
    cache_type_k: str = _model_option(
        "f16", _KV_TYPE, "-ctk --cache-type-k", "Store the KV cache's keys so. Default: f16."
    )
    cache_type_v: str = _model_option(
        "f16", _KV_TYPE, "-ctv --cache-type-v", "Store the KV cache's values so. Default: f16."
    )
    kv_mean_center: FilePath | None = _model_option(
        None,
        PATH,
        "--kv-mean-center",
        "Subtract this file's mean keys, which makes -ctk q4_0 more accurate.",
    )
    compact: str = _model_option(
        "auto",
        one_of("on", "off", "auto"),
        "--compact",
        "Store ternary weights at 1.75 bits in VRAM. auto does so if they would not fit otherwise.",
    )
    speculation: Speculation = option(Speculation(), instance_of(Speculation, "a Speculation"))
    prompt_cache: FilePath | None = _job_option(
        None, PATH, "--prompt-cache", "Keep the prompt's state in this file between runs."
    )
    prompt_cache_read_only: bool = _job_option(
        False, FLAG, "--prompt-cache-ro", "Read the prompt cache, but never write it."
    )

    def _check(self) -> None:
        gpu_index(self.device)  # This refuses a name that is no device's.
        if self.kv_mean_center is not None and self.cache_type_k != "q4_0":
            raise UsageError("`kv_mean_center` is for 4-bit keys; add `cache_type_k=q4_0`")

    @property
    def has_cache_files(self) -> bool:
        """True if a prompt cache or a lookup cache may be written when a run ends."""
        return self.prompt_cache is not None or self.speculation.lookup_cache is not None
