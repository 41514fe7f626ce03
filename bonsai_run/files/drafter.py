"""Reads a draft model (an MTP block, DFlash2 or DSpark), and checks it against its target."""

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
MAX_DRAFTS = 15  # The largest published block has this many.
# These matrices are looked up by token, and not multiplied.
TABLES = (EMBEDDING, "markov_w1.weight", "selector_predecessor.weight", "selector_successor.weight")
_CONFIDENCE_HEAD = ("conf_proj.weight", "conf_proj.bias")
_INDEX_BYTES = {26: 4, 27: 8}  # By type id, for ggml's I32 and I64.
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
    """A drafter's weights and settings.

    Its tensors have the names that `dflash` files use, and an MTP block counts as layer 0. A
    drafter that lacks an embedding or a head uses its target's.
    """

    kind: str
    config: Config
    tensors: dict[str, Tensor]
    # It reads the hidden states that enter these layers. One past the last layer is the head.
    target_layers: tuple[int, ...]
    max_drafts: int
    windows: tuple[int, ...] = (0,)  # Each layer's sliding window, or 0 for causal attention.
    mask_token: int = 0
    skips_anchor: bool = True  # True if the first row of a block predicts nothing.
    conv_group: int = 0  # In DFlash2's convolutions, this many channels share a dynamic weight.
    top_k: int = 0  # DFlash2's selector chooses among this many tokens.
    log_snr: bool = False  # True if DSpark adds noise levels to its inputs.
    rank: int = 0  # The width of the tables that tie a draft to the one before it.
    container: Container | None = None
    name: str = ""  # It holds a checksum of each tensor's last row, which tells drafters apart.
    head_tokens: np.ndarray | None = None  # If the head is short, the token of each of its rows.
    rotation: Rotation = field(default_factory=Rotation)
    confidence_head: tuple[Tensor, ...] = ()  # DSpark's weights, and then its bias if it has one.

    @property
    def candidates(self) -> int:
        """How many of the best tokens a draft's probability is taken among."""
        return self.top_k if self.kind == DFLASH else 10

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The drafter's layers, as a model that either engine can run."""
        assert self.container
        return Checkpoint(self.container, self.config, self.rotation, self.tensors)


def drafter_shapes(model: DraftModel) -> dict[str, tuple[int, ...]]:
    """Returns the shape of every tensor that a drafter must have."""
    config = model.config
    hidden = config.hidden
    by_token = (model.rank, config.vocabulary)
    shapes = config.tensor_shapes()
    del shapes[EMBEDDING]
    shapes.pop(OUTPUT, None)
    weights: dict[str, tuple[int, ...]]
    if model.kind == MTP:
        weights = {
            "nextn.eh_proj": (2 * hidden, hidden),
            "nextn.enorm": (hidden,),
            "nextn.hnorm": (hidden,),
        }
    else:
        weights = {"fc": (len(model.target_layers) * hidden, hidden), "enc.output_norm": (hidden,)}
    if model.kind == DSPARK:
        weights |= {"markov_w1": by_token, "markov_w2": by_token}
    if model.kind == DFLASH:
        weights |= {"selector_predecessor": by_token, "selector_successor": by_token}
        weights["selector_hidden"] = (hidden, model.rank)
        for layer in range(len(config.recurrent)):
            for half in (f"blk.{layer}.attn", f"blk.{layer}.ffn"):
                shapes[f"{half}_conv_base"] = (hidden, 2, 2)
                weights[f"{half}_conv_proj"] = (hidden, 4 * hidden // model.conv_group)
    if model.log_snr:
        weights |= {"log_snr_fc1": (128, hidden), "log_snr_fc2": (hidden, hidden)}
        shapes |= {"log_snr_fc1.bias": (hidden,), "log_snr_fc2.bias": (hidden,)}
    return shapes | {f"{name}.weight": shape for name, shape in weights.items()}


def is_projection(name: str, tensor: Tensor) -> bool:
    """Returns whether a round of drafting multiplies by this tensor."""
    is_matrix = name == OUTPUT or (tensor.rows > 1 and name.endswith(".weight"))
    return is_matrix and name not in TABLES and "log_snr" not in name


def _head_tokens(container: Container, info: TensorInfo, vocabulary: int) -> np.ndarray:
    """Reads the `d2t` table, which gives the token for each row of a short head."""
    if info.type_id not in _INDEX_BYTES or len(info.shape) != 1 or not info.shape[0]:
        raise BonsaiError("its d2t table is no list of integers; use a published drafter")
    size = _INDEX_BYTES[info.type_id]
    tensor = map_tensor(container, info, packs.Plain("index", info.type_id, size))
    tokens = tensor.data.view(f"<i{size}")[0].copy()
    if not 0 <= tokens.min() <= tokens.max() < vocabulary or len(np.unique(tokens)) < len(tokens):
        raise BonsaiError(
            "its d2t table does not fit the model's vocabulary; use a drafter made for it"
        )
    return np.asarray(tokens)


def _with_optional_shapes(
    model: DraftModel, table: dict[str, TensorInfo]
) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the tensors that a drafter must have, and of the others that it has."""
    config = model.config
    optional = {
        EMBEDDING: (config.hidden, config.vocabulary),
        OUTPUT: (config.hidden, config.vocabulary),
        "conf_proj.weight": (config.hidden + model.rank,),
        "conf_proj.bias": (1,),
    }
    shapes = drafter_shapes(model) | {name: optional[name] for name in optional if name in table}
    if model.head_tokens is not None:
        shapes[OUTPUT] = (config.hidden, len(model.head_tokens))
        if model.kind == DSPARK:
            shapes["markov_w2.weight"] = (model.rank, len(model.head_tokens))
    return shapes


def _with_tensors(
    model: DraftModel, container: Container, table: dict[str, TensorInfo]
) -> DraftModel:
    """Checks and maps a drafter's tensors. `table` holds them under the names that we use."""
    ranked = table.get("markov_w1.weight") or table.get("selector_successor.weight")
    model = replace(model, rank=math.prod(ranked.shape[:1]) if ranked else 0, container=container)
    if "d2t" in table:
        head_tokens = _head_tokens(container, table.pop("d2t"), model.config.vocabulary)
        model = replace(model, head_tokens=head_tokens)
    shapes = _with_optional_shapes(model, table)
    for name in sorted(table.keys() - shapes.keys()):
        raise BonsaiError(
            f"tensor {table[name].name} has no place in this drafter; look for a newer bonsai-run"
        )
    for name, shape in shapes.items():
        if len(shape) == 2 and shape[0] % 64:
            raise BonsaiError(f"tensor {name} is no multiple of 64 wide; use a published drafter")
    checked = {name: check_shape(table, name, shape) for name, shape in shapes.items()}
    tensors = map_tensors(container, checked)
    confidence_head = tuple(tensors.pop(name) for name in _CONFIDENCE_HEAD if name in tensors)
    widths = {
        name: tensors[name].width
        for name in tensors
        if is_projection(name, tensors[name]) or name == EMBEDDING
    }
    renamed = {info.name: name for name, info in table.items()}
    rotation = read_drafters_rotation(container.metadata, renamed, widths)
    if model.kind != MTP and EMBEDDING in tensors and OUTPUT not in tensors:
        tensors[OUTPUT] = tensors[EMBEDDING]
        if rotation.embedding:
            rotation = replace(rotation, names=rotation.names | {OUTPUT})
    model = replace(model, rotation=rotation, confidence_head=confidence_head)
    checksum = zlib.crc32(b"".join(tensor.data[-1].tobytes() for tensor in tensors.values()))
    return replace(model, tensors=tensors, name=f"{model.kind} {checksum:08x}")


def _read_mtp(target: Checkpoint, container: Container) -> DraftModel:
    """Reads an MTP block, from the target's file or from a file that holds only the block."""
    layers = len(target.config.recurrent)
    table = {}
    prefix = f"blk.{layers}."
    for info in container.tensors.values():
        if info.name.startswith(prefix):
            part = info.name.removeprefix(prefix).removesuffix(".weight")
            if part.startswith("nextn."):
                table[f"{_MTP_NAMES.get(part, part)}.weight"] = info
            else:
                table[tensor_name(0, part)] = info
    if not table or not target.config.hybrid:
        raise BonsaiError(
            "this file has no MTP block for the model; use its `mtp` file, or another drafter"
        )
    if OUTPUT_NORM not in table and OUTPUT_NORM in container.tensors:
        table[OUTPUT_NORM] = container.tensors[OUTPUT_NORM]
    model = DraftModel(MTP, replace(target.config, recurrent=(False,)), {}, (layers,), MAX_DRAFTS)
    return _with_tensors(model, container, table)


def _block_model(target: Checkpoint, metadata: Metadata, keys: Metadata, kind: str) -> DraftModel:
    """Reads a block drafter's settings. `keys` are its architecture's, renamed as qwen3's."""
    config = read_config(keys, target.config.vocabulary, tied=True)
    layers = len(config.recurrent)
    # The `dspark` architecture names the layer that a hidden state leaves, not the one it enters.
    shift = metadata["general.architecture"] == "dspark"
    target_layers = tuple(
        int(layer) + shift for layer in keys.need("qwen3.target_layers", np.ndarray)
    )
    mask_token = metadata.need("tokenizer.ggml.mask_token_id", int, keys.get("qwen3.mask_token_id"))
    window = keys.need("qwen3.attention.sliding_window", int, 0)
    pattern = keys.need("qwen3.attention.sliding_window_pattern", np.ndarray, np.ones(layers))
    skips_anchor = kind == DFLASH or not keys.need("qwen3.sample_from_anchor", bool, True)
    return DraftModel(
        kind,
        config,
        tensors={},
        target_layers=target_layers,
        max_drafts=min(keys.need("qwen3.block_size", int) - skips_anchor, MAX_DRAFTS),
        windows=tuple(window if window and slides else NO_WINDOW for slides in pattern[:layers]),
        mask_token=mask_token,
        skips_anchor=skips_anchor,
        conv_group=keys.need("qwen3.conv_group_size", int, 16),
        top_k=keys.need("qwen3.selector_top_k", int, 16),
    )


def _misfit(
    model: DraftModel, target: Checkpoint, metadata: Metadata, keys: Metadata
) -> str | None:
    """Returns why a block drafter cannot draft for this target, or None if it can."""
    config = model.config
    layers = model.target_layers
    tokens = metadata.get("tokenizer.ggml.tokens", [])
    target_tokens = target.metadata.get("tokenizer.ggml.tokens", [])
    if config.hidden != target.config.hidden:
        return f"it is {config.hidden} wide and the model {target.config.hidden}"
    if not layers or min(layers) < 0 or max(layers) > len(target.config.recurrent):
        return f"it reads layers {list(layers)}"
    if len(set(layers)) < len(layers):
        return "it reads a layer twice"
    if not 0 <= model.mask_token < config.vocabulary:
        return f"its mask token {model.mask_token} is not in the vocabulary"
    if tokens and tokens[:100_000] != target_tokens[:100_000]:
        return "its vocabulary differs"
    if model.max_drafts < 1 or len(model.windows) < len(config.recurrent) or min(model.windows) < 0:
        return "its block size or windows make no sense"
    if model.conv_group < 1 or config.hidden % model.conv_group or not 0 < model.top_k <= 128:
        return "its convolution or selector is unknown"
    if keys.get("qwen3.attention.causal"):
        return "it is causal"
    if any(f"qwen3.{key}" in keys for key in _FOREIGN_KEYS):
        return "it is for another family of models"
    return None


def _read_block_drafter(target: Checkpoint, container: Container, architecture: str) -> DraftModel:
    table = {}
    for info in container.tensors.values():
        stem, dot, suffix = info.name.removeprefix("dspark.").rpartition(".")
        table[_OLD_DSPARK_NAMES.get(stem, stem) + dot + suffix] = info
    if not table.keys() & {
        "markov_w1.weight",
        "selector_hidden.weight",
        "selector_successor.weight",
    }:
        raise BonsaiError(
            "this is a DFlash 1 drafter, which is not supported; use a DFlash2 or DSpark one"
        )
    # A block drafter's layers are qwen3's, so its keys are read as qwen3's.
    keys = Metadata(
        {"general.architecture": "qwen3", "qwen3.context_length": target.config.context}
    )
    keys["qwen3.attention.layer_norm_rms_epsilon"] = 1e-6
    for key, value in container.metadata.items():
        if key.startswith(f"{architecture}."):
            keys["qwen3." + key.removeprefix(f"{architecture}.").removeprefix("dspark.")] = value
    kind = DSPARK if "markov_w1.weight" in table else DFLASH
    try:
        model = _block_model(target, container.metadata, keys, kind)
    except BonsaiError as error:
        raise BonsaiError(str(error).replace("qwen3.", f"{architecture}.")) from error
    problem = _misfit(model, target, container.metadata, keys)
    if problem:
        raise BonsaiError(f"this drafter does not fit the model: {problem}; use one made for it")
    return _with_tensors(replace(model, log_snr="log_snr_fc1.weight" in table), container, table)


def open_drafter(target: Checkpoint, path: Path | None) -> DraftModel:
    """Opens the drafter at `path`, or the MTP block in the target's file if there is no path."""
    with about(path or target.path):
        if path is None:
            return _read_mtp(target, target.container)
        container = open_container(path)
        architecture = container.metadata.need("general.architecture", str)
        if architecture == "qwen35" and "qwen35.nextn_predict_layers" in container.metadata:
            return _read_mtp(target, container)
        if architecture not in ("dflash", "dspark"):
            raise BonsaiError(
                f"this is a {architecture} model, not a DFlash2, DSpark or MTP drafter; "
                "check `draft_model`"
            )
        return _read_block_drafter(target, container, architecture)
