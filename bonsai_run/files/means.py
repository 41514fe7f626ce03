"""Reads and writes the mean keys of `--kv-mean-center`. `docs/formats.md` has their layout."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from bonsai_run.errors import BonsaiError
from bonsai_run.files.checkpoint import Checkpoint
from bonsai_run.files.config import tensor_name
from bonsai_run.files.container import open_container
from bonsai_run.files.packs import F32, Floats
from bonsai_run.files.writer import write_gguf

KIND = "kv-mean-center"
VERSION = 1
_ROTATED = "kv_mean_center.k_rot"
# PrismML's fork of llama.cpp neither writes nor reads these two keys.
_VERSION_KEY = "bonsai_run.version"
_MODEL_KEY = "bonsai_run.model"
_REMEDY = "make one with `bonsai-run perplexity --kv-mean-out FILE`"
_LARGEST = 6e4  # A cache's fp16 scales cannot follow larger keys.
Rotate = Callable[[Floats, int], Floats]  # Applies a Hadamard transform in blocks of that size.


def _names(checkpoint: Checkpoint) -> dict[int, str]:
    kinds = enumerate(checkpoint.config.recurrent)
    return {layer: f"kv_bar.blk.{layer}.k" for layer, recurrent in kinds if not recurrent}


def _fingerprint(checkpoint: Checkpoint) -> int:
    """Returns a checksum of some weights' values, which is the same for all packs of a model."""
    rows = (
        checkpoint.tensors[tensor_name(layer, "attn_k")].floats(slice(8))
        for layer in _names(checkpoint)
    )
    return zlib.crc32(b"".join((row + 0).tobytes() for row in rows))  # Adding 0 turns -0 into 0.


def _read(path: Path, checkpoint: Checkpoint, rotate: Rotate) -> dict[int, Floats]:
    if not path.is_file():
        raise BonsaiError("there is no such file")
    file = open_container(path)
    keys = file.metadata
    config = checkpoint.config
    names = _names(checkpoint)
    size = config.kv_heads * config.head_size
    has_means = any(name.startswith("kv_bar.") for name in file.tensors)
    if keys.need("general.type", str, KIND) != KIND or not has_means:
        raise BonsaiError("it holds no mean keys")
    version = keys.need(_VERSION_KEY, int, VERSION)
    if version != VERSION:
        raise BonsaiError(f"its version {version} is unknown")
    if not isinstance(keys.get(_ROTATED), bool):
        raise BonsaiError("it does not say whether it was measured after the cache's rotation")
    shapes = {name: info.shape for name, info in file.tensors.items()}
    fits = shapes == dict.fromkeys(names.values(), (size,))
    fingerprint = _fingerprint(checkpoint)
    if not fits or keys.need(_MODEL_KEY, int, fingerprint) != fingerprint:
        raise BonsaiError("it was made for another model")
    # The mean of rotated keys is the rotated mean.
    block = 1 if keys[_ROTATED] else config.head_size
    means = {}
    for layer, name in names.items():
        info = file.tensors[name]
        if info.type_id != F32.type_id or info.offset + 4 * size > len(file.data):
            raise BonsaiError("it is damaged")
        mean = np.frombuffer(file.data, "<f4", size, info.offset)
        if not (np.abs(mean) < _LARGEST).all():
            raise BonsaiError("it is damaged")
        means[layer] = rotate(mean.reshape(config.kv_heads, -1), block)
    return means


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
    """Writes mean keys that are given as [attention layer, KV head, channel]."""
    tensors = dict(zip(_names(checkpoint).values(), means.reshape(len(means), -1), strict=True))
    keys = {
        "general.architecture": checkpoint.config.architecture,
        "general.type": KIND,
        _ROTATED: True,
    }
    keys |= {_VERSION_KEY: VERSION, _MODEL_KEY: _fingerprint(checkpoint)}
    table = {name: (mean.shape, F32) for name, mean in tensors.items()}
    write_gguf(path, keys, table, tensors.__getitem__)
