"""`--kv-mean-center`: each attention layer's mean key, after the cache's rotation, in PrismML's GGUF format."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from bonsai_run.errors import BonsaiError, check
from bonsai_run.files.checkpoint import Checkpoint
from bonsai_run.files.config import tensor_name
from bonsai_run.files.container import open_container
from bonsai_run.files.packs import F32, Floats
from bonsai_run.files.writer import write_gguf

KIND, VERSION = "kv-mean-center", 1
_ROTATED = "kv_mean_center.k_rot"
_OWN_VERSION, _OWN_MODEL = "bonsai_run.version", "bonsai_run.model"  # the fork neither writes nor reads these
_REMEDY = "make one with `bonsai-run perplexity --kv-mean-out FILE`"
_LARGEST = 6e4  # what a cache's fp16 scales can follow
Rotate = Callable[[Floats, int], Floats]  # in blocks of that size


def _names(checkpoint: Checkpoint) -> dict[int, str]:
    kinds = enumerate(checkpoint.config.recurrent)
    return {layer: f"kv_bar.blk.{layer}.k" for layer, recurrent in kinds if not recurrent}


def _fingerprint(checkpoint: Checkpoint) -> int:
    """Of weights' values, so that it is the same for all packs of a model."""
    rows = (checkpoint.tensors[tensor_name(layer, "attn_k")].floats(slice(8)) for layer in _names(checkpoint))
    return zlib.crc32(b"".join((own + 0).tobytes() for own in rows))  # adding 0 turns -0 into 0


def _read(path: Path, checkpoint: Checkpoint, rotate: Rotate) -> dict[int, Floats]:
    check((path.is_file(), "there is no such file"))
    file, names, config = open_container(path), _names(checkpoint), checkpoint.config
    keys, size, tensors = file.metadata, config.kv_heads * config.head_size, file.tensors.values()
    is_kind = keys.need("general.type", str, KIND) == KIND and any(t.name.startswith("kv_bar.") for t in tensors)
    fits = file.tensors.keys() == set(names.values()) and all(t.shape == (size,) for t in tensors)
    check(
        (is_kind, "it holds no mean keys"),
        ((version := keys.need(_OWN_VERSION, int, VERSION)) == VERSION, f"its version {version} is unknown"),
        (isinstance(keys.get(_ROTATED), bool), "it does not say whether it was measured after the cache's rotation"),
        (fits and keys.need(_OWN_MODEL, int, own := _fingerprint(checkpoint)) == own, "it was made for another model"),
        (all(t.type_id == F32.type_id and t.offset + 4 * size <= len(file.data) for t in tensors), "it is damaged"),
    )
    means = {i: np.frombuffer(file.data, "<f4", size, file.tensors[name].offset) for i, name in names.items()}
    check((all((np.abs(mean) < _LARGEST).all() for mean in means.values()), "it is damaged"))
    block = 1 if keys[_ROTATED] else config.head_size  # the mean of rotated keys is the rotated mean
    return {layer: rotate(mean.reshape(config.kv_heads, -1), block) for layer, mean in means.items()}


def with_means(checkpoint: Checkpoint, path: Path, rotate: Rotate) -> Checkpoint:
    try:
        return replace(checkpoint, mean_keys=_read(path, checkpoint, rotate))
    except BonsaiError as error:
        raise BonsaiError(f"`kv_mean_center` {path}: {error}; {_REMEDY}") from error


def holds_means(path: Path) -> bool:
    try:
        return str(open_container(path).metadata.get("general.type")) == KIND
    except BonsaiError:
        return False


def write_means(path: Path, checkpoint: Checkpoint, means: Floats) -> None:
    """`means` is [attention layer, KV head, channel]."""
    tensors = dict(zip(_names(checkpoint).values(), means.reshape(len(means), -1), strict=True))
    keys = {"general.architecture": checkpoint.config.architecture, "general.type": KIND, _ROTATED: True}
    keys |= {_OWN_VERSION: VERSION, _OWN_MODEL: _fingerprint(checkpoint)}
    write_gguf(path, keys, {name: (mean.shape, F32) for name, mean in tensors.items()}, tensors.__getitem__)
