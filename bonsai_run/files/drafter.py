"""A model drafter as files hold it: a target's MTP block, DFlash2 or DSpark, checked against its target."""

import math
import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from bonsai_run.errors import BonsaiError, about
from bonsai_run.files import packs
from bonsai_run.files.checkpoint import Checkpoint, Tensor, check_shape, map_tensor, map_tensors
from bonsai_run.files.config import EMBEDDING, OUTPUT, OUTPUT_NORM, Config, read_config, tensor_name
from bonsai_run.files.container import Container, Metadata, TensorInfo, open_container
from bonsai_run.files.rotation import Rotation, read_drafters_rotation
from bonsai_run.options.settings import DFLASH, DSPARK, MTP

NO_WINDOW = 1 << 30
MAX_DRAFTS = 15  # in the largest published block
TABLES = (EMBEDDING, "markov_w1.weight", "selector_predecessor.weight", "selector_successor.weight")  # for look-ups
_CONFIDENCE_HEAD = ("conf_proj.weight", "conf_proj.bias")
_INDEX_BYTES = {26: 4, 27: 8}  # of ggml's I32 and I64
_OLD_DSPARK_NAMES = {
    "hidden_norm": "enc.output_norm",
    "markov_head_a": "markov_w1",
    "markov_head_b": "markov_w2",
    "confidence_head": "conf_proj",
}
_MTP_NAMES = {
    "nextn.shared_head_norm": "output_norm",
    "nextn.embed_tokens": "token_embd",
    "nextn.shared_head_head": "output",
}
# Other families' drafters share the architecture, and these keys change its maths.
_FOREIGN_KEYS = (
    "embedding_scale",
    "logit_scale",
    "final_logit_softcapping",
    "attention.scale",
    "attention.value_scale",
)


@dataclass(frozen=True)
class DraftModel:
    """Tensors go by their `dflash` names; an MTP block is layer 0. Without tables of its own it uses the target's."""

    kind: str
    config: Config
    tensors: dict[str, Tensor]
    taps: tuple[int, ...]  # the target's layers whose input it reads; one past the last is the head
    max_drafts: int
    windows: tuple[int, ...] = (0,)  # per layer; 0 is causal
    mask_token: int = 0
    skips_anchor: bool = True  # row 0 of a block predicts nothing
    conv_group: int = 0
    top_k: int = 0
    log_snr: bool = False
    rank: int = 0  # of the tables that tie a draft to the one before it
    container: Container | None = None
    name: str = ""  # tells drafters apart, by the last row of each tensor
    head_tokens: np.ndarray | None = None  # that the rows of its head stand for, if it has a short one
    rotation: Rotation = field(default_factory=Rotation)  # of its own tensors
    confidence_head: tuple[Tensor, ...] = ()  # DSpark's weights, and its bias if it has one

    @property
    def candidates(self) -> int:
        """The best tokens, among which a draft's probability is taken."""
        return self.top_k if self.kind == DFLASH else 10

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """Its layers, as a model that either engine can run."""
        assert self.container
        return Checkpoint(self.container, self.config, self.rotation, self.tensors)


def drafter_shapes(model: DraftModel) -> dict[str, tuple[int, ...]]:
    """Every tensor but the optional tables."""
    c, rank = model.config, model.rank
    shapes = {k: v for k, v in c.tensor_shapes().items() if k not in (EMBEDDING, OUTPUT)}
    e = c.hidden
    extra: dict[str, tuple[int, ...]] = {"fc": (len(model.taps) * e, e), "enc.output_norm": (e,)}
    if model.kind == MTP:
        extra = {"nextn.eh_proj": (2 * e, e), "nextn.enorm": (e,), "nextn.hnorm": (e,)}
    elif model.kind == DSPARK:
        extra |= dict.fromkeys(("markov_w1", "markov_w2"), (rank, c.vocabulary))
    else:
        extra |= dict.fromkeys(("selector_predecessor", "selector_successor"), (rank, c.vocabulary))
        extra["selector_hidden"] = (e, rank)
        for block in (f"blk.{layer}.{part}" for layer in range(len(c.recurrent)) for part in ("attn", "ffn")):
            shapes[f"{block}_conv_base"] = (e, 2, 2)
            extra[f"{block}_conv_proj"] = (e, 4 * e // model.conv_group)
    if model.log_snr:
        extra |= {"log_snr_fc1": (128, e), "log_snr_fc2": (e, e)}
        shapes |= {"log_snr_fc1.bias": (e,), "log_snr_fc2.bias": (e,)}
    return shapes | {f"{name}.weight": shape for name, shape in extra.items()}


def is_projection(name: str, tensor: Tensor) -> bool:
    """Whether a product takes it in each round."""
    is_matrix = name == OUTPUT or (tensor.rows > 1 and name.endswith(".weight"))
    return is_matrix and name not in TABLES and "log_snr" not in name


def _head_tokens(container: Container, info: TensorInfo, vocabulary: int) -> np.ndarray:
    if info.type_id not in _INDEX_BYTES or len(info.shape) != 1 or not info.shape[0]:
        raise BonsaiError("its d2t table is no list of integers; use a published drafter")
    size = _INDEX_BYTES[info.type_id]
    tokens = map_tensor(container, info, packs.Plain("index", info.type_id, size)).data.view(f"<i{size}")[0].copy()
    if not 0 <= tokens.min() <= tokens.max() < vocabulary or len(np.unique(tokens)) < len(tokens):
        raise BonsaiError("its d2t table does not fit the model's vocabulary; use a drafter made for it")
    return np.asarray(tokens)


def _with_tensors(model: DraftModel, container: Container, table: dict[str, TensorInfo]) -> DraftModel:
    c = model.config
    ranked = table.get("markov_w1.weight") or table.get("selector_successor.weight")
    model = replace(model, rank=math.prod(ranked.shape[:1]) if ranked else 0, container=container)
    shapes = drafter_shapes(model) | {name: (c.hidden, c.vocabulary) for name in (EMBEDDING, OUTPUT) if name in table}
    if short := table.pop("d2t", None):
        model = replace(model, head_tokens=_head_tokens(container, short, c.vocabulary))
        for name in {OUTPUT, "markov_w2.weight"} & {OUTPUT, *shapes}:
            shapes[name] = (c.hidden if name == OUTPUT else model.rank, short.shape[0])
    for name, width in zip(_CONFIDENCE_HEAD, (c.hidden + model.rank, 1), strict=True):
        shapes |= {name: (width,)} if name in table else {}
    for name in sorted(table.keys() - shapes.keys()):
        raise BonsaiError(f"tensor {table[name].name} has no place in this drafter; look for a newer bonsai-run")
    for name, shape in shapes.items():
        if len(shape) == 2 and shape[0] % 64:
            raise BonsaiError(f"tensor {name} is no multiple of 64 wide; use a published drafter")
    tensors = map_tensors(container, {name: check_shape(table, name, shape) for name, shape in shapes.items()})
    confidence_head = tuple(tensors.pop(name) for name in _CONFIDENCE_HEAD if name in tensors)
    widths = {name: tensors[name].width for name in tensors if is_projection(name, tensors[name]) or name == EMBEDDING}
    rotation = read_drafters_rotation(container.metadata, {info.name: name for name, info in table.items()}, widths)
    if model.kind != MTP and EMBEDDING in tensors and OUTPUT not in tensors:
        tensors[OUTPUT] = tensors[EMBEDDING]
        rotation = replace(rotation, names=rotation.names | {OUTPUT}) if rotation.embedding else rotation
    model = replace(model, rotation=rotation, confidence_head=confidence_head)
    checksum = zlib.crc32(b"".join(tensor.data[-1].tobytes() for tensor in tensors.values()))
    return replace(model, tensors=tensors, name=f"{model.kind} {checksum:08x}")


def _read_mtp(target: Checkpoint, container: Container) -> DraftModel:
    """From the target's own file, or from one beside it."""
    layers, table = len(target.config.recurrent), {}
    prefix = f"blk.{layers}."
    for info in container.tensors.values():
        if info.name.startswith(prefix):
            part = info.name.removeprefix(prefix).removesuffix(".weight")
            table[f"{_MTP_NAMES.get(part, part)}.weight" if part.startswith("nextn.") else tensor_name(0, part)] = info
    if not table or not target.config.hybrid:
        raise BonsaiError("this file has no MTP block for the model; use its `mtp` file, or another drafter")
    if OUTPUT_NORM not in table and OUTPUT_NORM in container.tensors:
        table[OUTPUT_NORM] = container.tensors[OUTPUT_NORM]
    model = DraftModel(MTP, replace(target.config, recurrent=(False,)), {}, (layers,), MAX_DRAFTS)
    return _with_tensors(model, container, table)


def _read_block_drafter(target: Checkpoint, container: Container) -> DraftModel:
    architecture = container.metadata.need("general.architecture", str)
    if architecture == "qwen35" and "qwen35.nextn_predict_layers" in container.metadata:
        return _read_mtp(target, container)
    if architecture not in ("dflash", "dspark"):
        raise BonsaiError(f"this is a {architecture} model, not a DFlash2, DSpark or MTP drafter; check `draft_model`")
    old, table = architecture == "dspark", {}
    for info in container.tensors.values():
        stem, dot, suffix = info.name.removeprefix("dspark.").rpartition(".")
        table[_OLD_DSPARK_NAMES.get(stem, stem) + dot + suffix] = info
    if not table.keys() & {"markov_w1.weight", "selector_hidden.weight", "selector_successor.weight"}:
        raise BonsaiError("this is a DFlash 1 drafter, which is not supported; use a DFlash2 or DSpark one")
    # Its layers are qwen3's, so its keys are read as qwen3's.
    keys = Metadata({"general.architecture": "qwen3", "qwen3.context_length": target.config.context})
    keys["qwen3.attention.layer_norm_rms_epsilon"] = 1e-6
    for key, value in container.metadata.items():
        if key.startswith(f"{architecture}."):
            keys["qwen3." + key.removeprefix(f"{architecture}.").removeprefix("dspark.")] = value
    try:
        config = read_config(keys, target.config.vocabulary, tied=True)
        taps = tuple(int(layer) + old for layer in keys.need("qwen3.target_layers", np.ndarray))
        mask = container.metadata.need("tokenizer.ggml.mask_token_id", int, keys.get("qwen3.mask_token_id"))
        window = keys.need("qwen3.attention.sliding_window", int, 0)
        layers = len(config.recurrent)
        pattern = keys.need("qwen3.attention.sliding_window_pattern", np.ndarray, np.ones(layers))
        kind = DSPARK if "markov_w1.weight" in table else DFLASH
        skips_anchor = kind == DFLASH or not keys.need("qwen3.sample_from_anchor", bool, True)
        max_drafts = min(keys.need("qwen3.block_size", int) - skips_anchor, MAX_DRAFTS)
        group, top_k = (keys.need(f"qwen3.{key}", int, 16) for key in ("conv_group_size", "selector_top_k"))
    except BonsaiError as error:
        raise BonsaiError(str(error).replace("qwen3.", f"{architecture}.")) from error

    tokens, own_tokens = (own.metadata.get("tokenizer.ggml.tokens", []) for own in (container, target))
    for holds, problem in (
        (config.hidden == target.config.hidden, f"it is {config.hidden} wide and the model {target.config.hidden}"),
        (taps and 0 <= min(taps) <= max(taps) <= len(target.config.recurrent), f"it reads layers {list(taps)}"),
        (len(set(taps)) == len(taps), "it reads a layer twice"),
        (0 <= mask < config.vocabulary, f"its mask token {mask} is not in the vocabulary"),
        (not tokens or tokens[:100_000] == own_tokens[:100_000], "its vocabulary differs"),
        (max_drafts > 0 and len(pattern) >= layers and window >= 0, "its block size or windows make no sense"),
        (group > 0 and config.hidden % group == 0 and 0 < top_k <= 128, "its convolution or selector is unknown"),
        (not keys.get("qwen3.attention.causal"), "it is causal"),
        (not any(f"qwen3.{key}" in keys for key in _FOREIGN_KEYS), "it is for another family of models"),
    ):
        if not holds:
            raise BonsaiError(f"this drafter does not fit the model: {problem}; use one made for it")
    windows = tuple(window if window and windowed else NO_WINDOW for windowed in pattern[:layers])
    log_snr = "log_snr_fc1.weight" in table
    model = DraftModel(kind, config, {}, taps, max_drafts, windows, mask, skips_anchor, group, top_k, log_snr)
    return _with_tensors(model, container, table)


def open_drafter(target: Checkpoint, path: Path | None) -> DraftModel:
    """The drafter in `path`, or without one the target's own MTP block."""
    with about(path or target.path):
        return _read_block_drafter(target, open_container(path)) if path else _read_mtp(target, target.container)
