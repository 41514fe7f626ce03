"""The options of loading a model: the keywords of `load`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from bonsai_run.errors import require
from bonsai_run.options.declare import Declared, Group, option
from bonsai_run.options.kinds import FLAG, NAMES, PATH, TEXT, instance_of, number, one_of, whole
from bonsai_run.system import gpu_index

NGRAM, MTP, DFLASH, DSPARK = "ngram-mod", "draft-mtp", "draft-dflash", "draft-dspark"
DRAFT_MODELS = {MTP, DFLASH, DSPARK}
FilePath = str | os.PathLike[str]
_KV_TYPE = one_of("f16", "q8_0", "q4_0")
_drafts, _model = partial(option, group=Group.DRAFTS), partial(option, group=Group.MODEL)


@dataclass(frozen=True)
class Speculation(Declared):
    """Which drafters to use. No `types` means auto. `draft_model` alone takes its type from the file."""

    types: Sequence[str] = _drafts(
        (), NAMES, "--spec-type", "auto, none, ngram-mod, draft-mtp, draft-dflash, draft-dspark."
    )
    draft_model: FilePath | None = _drafts(
        None, PATH, "-md --model-draft --spec-draft-model", "A DFlash2, DSpark or MTP drafter."
    )
    draft_n_max: int | None = _drafts(
        None, whole(1), "--spec-draft-n-max", "The most that a model drafts: 7, up to 15."
    )
    ngram_n_match: int = _drafts(24, whole(1, 1024), "--spec-ngram-mod-n-match", "Tokens that must repeat: 24.")
    ngram_n_min: int = _drafts(48, whole(0, 1024), "--spec-ngram-mod-n-min", "The shortest n-gram draft: 48.")
    ngram_n_max: int = _drafts(64, whole(1, 1024), "--spec-ngram-mod-n-max", "The longest n-gram draft: 64.")
    lookup_cache: FilePath | None = _drafts(None, PATH, "--lookup-cache", "Keeps the n-gram table between runs.")
    draft_n_min: int = _drafts(0, whole(0), "--spec-draft-n-min", "A model's shorter drafts are dropped: 0.")
    draft_p_min: float = _drafts(0.0, number(0, 1), "--spec-draft-p-min", "A less likely token ends its draft: 0.")

    def __post_init__(self) -> None:
        super().__post_init__()
        known, models = ("auto", "none", NGRAM, MTP, DFLASH, DSPARK), set(self.types) & DRAFT_MODELS
        require(
            (set(self.types) <= set(known), f"`types` takes a list of {', '.join(known)}"),
            (len(models) < 2, "`types` takes one draft model at most, with or without ngram-mod"),
            (self.draft_model or not models - {MTP}, "this type needs the drafter's file: add `draft_model`"),
            (self.ngram_n_min <= self.ngram_n_max, "`ngram_n_min` must not be above `ngram_n_max`"),
        )

    @property
    def is_auto(self) -> bool:
        """Whether the n-gram drafter and the file's MTP block are used wherever they can gain something."""
        return not self.types or "auto" in self.types

    @property
    def asks_for_ngram(self) -> bool:
        return NGRAM in self.types or self.lookup_cache is not None

    @property
    def asks_for_drafts(self) -> bool:
        return self.asks_for_ngram or MTP in self.types or self.draft_model is not None


@dataclass(frozen=True)
class Settings(Declared):
    device: str = _model("auto", TEXT, "--device -dev", "auto, cuda, cuda:N or cpu.", metavar="NAME")
    engine: str | None = _model(None, one_of("mega", "graph"))
    context: int = option(0, whole(0), "-c --ctx-size", "Default: the prompt plus -n.", Group.LENGTH)
    cache_type_k: str = _model("f16", _KV_TYPE, "-ctk --cache-type-k", "The KV cache's keys: f16.")
    cache_type_v: str = _model("f16", _KV_TYPE, "-ctv --cache-type-v", "Its values: f16.")
    kv_mean_center: FilePath | None = _model(None, PATH, "--kv-mean-center", "Mean keys, for a better -ctk q4_0.")
    compact: str = _model("auto", one_of("on", "off", "auto"), "--compact", "Ternary weights at 1.75 bits in VRAM.")
    speculation: Speculation = option(Speculation(), instance_of(Speculation, "a Speculation"))
    prompt_cache: FilePath | None = option(None, PATH, "--prompt-cache", "Keeps what was read.", Group.JOBS)
    prompt_cache_read_only: bool = option(False, FLAG, "--prompt-cache-ro", "Only read that file.", Group.JOBS)

    def __post_init__(self) -> None:
        super().__post_init__()
        gpu_index(self.device)
        if self.kv_mean_center is not None:
            require((self.cache_type_k == "q4_0", "`kv_mean_center` is for 4-bit keys; add `cache_type_k=q4_0`"))
