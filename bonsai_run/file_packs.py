"""The five ways that Bonsai files pack weights: a block of codes and one fp16 scale."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

# PTQ1_0 keeps element j in base-3 digit _DIGIT[j] of byte _BYTE[j].
_RUNS = ((0, 16, 5), (16, 8, 5), (24, 2, 4))  # first byte, bytes, digits
_BYTE = np.concatenate([np.tile(np.arange(first, first + size), digits) for first, size, digits in _RUNS])
_DIGIT = np.concatenate([np.repeat(np.arange(digits), size) for _, size, digits in _RUNS])
_EVERY_BYTE = np.arange(256)[:, None]
_BITS = ((_EVERY_BYTE >> np.arange(8) & 1) * 2 - 1).astype(np.float32)
_PAIRS = ((_EVERY_BYTE >> np.arange(0, 8, 2) & 3) - 1).astype(np.float32)


@dataclass(frozen=True)
class Pack:
    name: str
    type_id: int
    file_type: int
    group: int
    block_bytes: int
    bits: int  # of a code, once unpacked
    base3: bool = False

    @property
    def scale_bytes(self) -> slice:
        return slice(26, 28) if self.base3 else slice(0, 2)

    def size(self, weights: int) -> int:
        return weights // self.group * self.block_bytes

    def dequantise(self, data: Bytes) -> Floats:
        """Rows of blocks to rows of weights."""
        blocks = data.reshape(-1, self.block_bytes)
        values: Floats
        if self.base3:
            fractions = blocks[:, _BYTE] * (3**_DIGIT).astype(np.uint8)  # wraps at 256
            values = (fractions.astype(np.uint16) * 3 >> 8).astype(np.float32) - 1
        else:
            table = _BITS if self.bits == 1 else _PAIRS
            values = table.take(blocks[:, 2:], axis=0).reshape(-1, self.group)
        values *= blocks[:, self.scale_bytes].copy().view("<f2").astype(np.float32)
        return values.reshape(*data.shape[:-1], -1)

    def encode(self, values: NDArray[np.int8], scales: NDArray[np.float16]) -> Bytes:
        """Blocks from one row of -1, 0 and +1 each (Q1_0 has no 0) and their scales."""
        blocks = np.empty((len(values), self.block_bytes), np.uint8)
        blocks[:, self.scale_bytes] = scales.astype("<f2").reshape(-1, 1).view(np.uint8)
        codes = (values + 1).astype(np.uint8)
        if self.base3:
            place = (np.arange(26) == _BYTE[:, None]) * 3.0 ** (4 - _DIGIT[:, None])
            blocks[:, :26] = ((codes.astype(np.float32) @ place.astype(np.float32)).astype(np.int32) * 256 + 242) // 243
        elif self.bits == 1:
            blocks[:, 2:] = np.packbits(values > 0, axis=1, bitorder="little")
        else:
            blocks[:, 2:] = codes[:, 0::4] | codes[:, 1::4] << 2 | codes[:, 2::4] << 4 | codes[:, 3::4] << 6
        return blocks


Q1_0 = Pack("Q1_0", 41, 40, 128, 18, 1)
Q2_0 = Pack("Q2_0", 42, 41, 64, 18, 2)
Q2_0_LEGACY = Pack("Q2_0_g128", 42, 41, 128, 34, 2)
PQ2_0 = Pack("PQ2_0", 142, 141, 128, 34, 2)
PTQ1_0 = Pack("PTQ1_0", 143, 143, 128, 28, 2, base3=True)
PACKS = {pack.name: pack for pack in (Q1_0, Q2_0, Q2_0_LEGACY, PQ2_0, PTQ1_0)}


@dataclass(frozen=True)
class Plain:
    """One of ggml's standard types, with the same reading interface."""

    name: str
    type_id: int
    block_bytes: int
    group: int = 1

    def size(self, weights: int) -> int:
        return weights // self.group * self.block_bytes

    def dequantise(self, data: Bytes) -> Floats:
        if self.group > 1:
            from gguf import GGMLQuantizationType, quants

            return np.asarray(quants.dequantize(data, GGMLQuantizationType(self.type_id)), np.float32)
        if self is BF16:
            return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
        return data.view(f"<f{self.block_bytes}").astype(np.float32)


F32, F16, BF16 = Plain("F32", 0, 4), Plain("F16", 1, 2), Plain("BF16", 30, 2)
PLAIN = {plain.type_id: plain for plain in (F32, F16, BF16)}
Q8_0 = Plain("Q8_0", 8, 34, 32)
_QUANTISED = (
    Q8_0,
    Plain("Q4_0", 2, 18, 32),
    Plain("Q4_1", 3, 20, 32),
    Plain("Q4_K", 12, 144, 256),
    Plain("Q6_K", 14, 210, 256),
)
READABLE: dict[int, Pack | Plain] = {
    t.type_id: t for t in (F32, F16, BF16, *_QUANTISED, Q1_0, PQ2_0, PTQ1_0)
}  # in a drafter
