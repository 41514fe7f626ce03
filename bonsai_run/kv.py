"""The KV cache's types, and what rounding to them does, as llama.cpp defines it."""

import numpy as np

from bonsai_run.errors import UsageError
from bonsai_run.file_packs import Floats
from bonsai_run.gpu_abi import CacheType

CacheTypes = tuple[CacheType, CacheType]  # of keys, of values
F16_CACHE = (CacheType.F16, CacheType.F16)
BYTES_PER_32 = {CacheType.F16: 64, CacheType.Q8_0: 34, CacheType.Q4_0: 18}
VALUE_ROTATION = 64  # quantised keys are rotated as whole heads, and values in runs of this


def parse_types(keys: str, values: str) -> CacheTypes:
    try:
        return CacheType[keys.upper()], CacheType[values.upper()]
    except KeyError as error:
        raise UsageError(
            f"there is no kernel for a {keys}, {values} cache; -ctk and -ctv take f16, q8_0 or q4_0"
        ) from error


def quantise(x: Floats, kind: CacheType) -> tuple[Floats, Floats]:
    """Signed codes and a scale for each run of 32 channels."""
    blocks = x.reshape(-1, 32)
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1)
    step = np.abs(peak) / 127 if kind == CacheType.Q8_0 else peak / -8
    codes = np.floor(blocks / np.where(step == 0, 1, step) + 0.5)
    return codes if kind == CacheType.Q8_0 else np.minimum(codes, 7), step.astype(np.float16).astype(np.float32)


def rounded(x: Floats, kind: CacheType) -> Floats:
    """The reference keeps an f16 cache in full precision."""
    return x if kind == CacheType.F16 else np.asarray(np.multiply(*quantise(x, kind))).reshape(x.shape)
