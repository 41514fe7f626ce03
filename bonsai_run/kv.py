"""The KV cache's types, and what rounding to them does, as llama.cpp defines it."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from bonsai_run.errors import UsageError
from bonsai_run.files.packs import Floats


class KvType(IntEnum):
    """Each halves the bytes of a code."""

    F16 = 0
    Q8_0 = 1
    Q4_0 = 2

    def widths(self, head_size: int) -> tuple[int, ...]:
        """Bytes of a token in one head: its codes, and any scales."""
        codes = 2 * head_size >> self
        return (codes,) if self is KvType.F16 else (codes, 2 * head_size // KV_BLOCK)


class KvTypes(NamedTuple):
    keys: KvType = KvType.F16
    values: KvType = KvType.F16


F16_KV = KvTypes()
KV_BLOCK = 32  # channels that share a scale
VALUE_ROTATION = 64  # quantised keys are rotated as whole heads, and values in runs of this


def parse_types(keys: str, values: str) -> KvTypes:
    try:
        return KvTypes(KvType[keys.upper()], KvType[values.upper()])
    except KeyError as error:
        raise UsageError(
            f"there is no kernel for a {keys}, {values} cache; -ctk and -ctv take f16, q8_0 or q4_0"
        ) from error


def quantise(x: Floats, kind: KvType) -> tuple[Floats, Floats]:
    """Signed codes and a scale for each block of channels."""
    blocks = x.reshape(-1, KV_BLOCK)
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1)
    step = np.abs(peak) / 127 if kind == KvType.Q8_0 else peak / -8
    codes = np.floor(blocks / np.where(step == 0, 1, step) + 0.5)
    return codes if kind == KvType.Q8_0 else np.minimum(codes, 7), step.astype(np.float16).astype(np.float32)


def rounded(x: Floats, kind: KvType) -> Floats:
    """The reference keeps an f16 cache in full precision."""
    return x if kind == KvType.F16 else np.asarray(np.multiply(*quantise(x, kind))).reshape(x.shape)
