"""How files store weights: in Bonsai's low-bit packs, or in ggml's other types."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

_EVERY_BYTE = np.arange(256)[:, None]
_BITS = ((_EVERY_BYTE >> np.arange(8) & 1) * 2 - 1).astype(np.float32)
_PAIRS = ((_EVERY_BYTE >> np.arange(0, 8, 2) & 3) - 1).astype(np.float32)


@cache
def _base3_places(group: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the byte of a block, and the digit in that byte, that holds each weight."""
    sections = (  # Each has a first byte, a count of bytes, and the digits in each byte.
        (0, group // 8, 5),
        (group // 8, group // 16, 5),
        (group // 16 * 3, group // 64, 4),
    )
    byte = [np.tile(np.arange(first, first + size), digits) for first, size, digits in sections]
    digit = [np.repeat(np.arange(digits), size) for _, size, digits in sections]
    return np.concatenate(byte), np.concatenate(digit)


@dataclass(frozen=True)
class Pack:
    """A type whose blocks hold `group` low-bit codes and one fp16 scale."""

    name: str
    type_id: int
    file_type: int
    group: int
    block_bytes: int
    bits: int  # The bits of one code, once it is unpacked.
    base3: bool = False
    scale_at: int = 0  # The scale's offset in a block: before the codes, or after them.
    code_run: int = 1  # Neighbouring weights are spread over this many bytes.

    @property
    def scale_bytes(self) -> slice:
        return slice(self.scale_at, self.scale_at + 2)

    @property
    def code_bytes(self) -> slice:
        return slice(0, self.scale_at) if self.scale_at else slice(2, None)

    @property
    def allows_fourth_code(self) -> bool:
        """True if a weight can be twice its scale."""
        return self.bits == 2 and not self.base3

    def size(self, weights: int) -> int:
        return weights // self.group * self.block_bytes

    def dequantise(self, data: Bytes) -> Floats:
        """Turns rows of blocks into rows of weights."""
        blocks = data.reshape(-1, self.block_bytes)
        values: Floats
        if self.base3:
            byte, digit = _base3_places(self.group)
            fractions = blocks[:, byte] * (3**digit).astype(np.uint8)  # It wraps at 256.
            values = (fractions.astype(np.uint16) * 3 >> 8).astype(np.float32) - 1
        else:
            table = _BITS if self.bits == 1 else _PAIRS
            codes = table.take(blocks[:, self.code_bytes], axis=0).reshape(
                -1, self.code_run, 8 // self.bits
            )
            values = codes.swapaxes(1, 2).reshape(-1, self.group)
        values *= blocks[:, self.scale_bytes].copy().view("<f2").astype(np.float32)
        return values.reshape(*data.shape[:-1], -1)

    def has_fourth_code(self, data: Bytes) -> bool:
        """Returns whether any weight is twice its scale."""
        if not self.allows_fourth_code:
            return False
        words = data.reshape(-1, self.block_bytes).view("<u2")
        both_bits = words & words >> 1
        both_bits[:, self.scale_at // 2] = 0
        return bool(np.bitwise_or.reduce(both_bits, axis=None) & 0x5555)

    def encode(self, values: NDArray[np.int8], scales: NDArray[np.float16]) -> Bytes:
        """Makes a block from each row of -1, 0 and +1, and its scale. Q1_0 has no 0."""
        blocks = np.empty((len(values), self.block_bytes), np.uint8)
        blocks[:, self.scale_bytes] = scales.astype("<f2").reshape(-1, 1).view(np.uint8)
        codes = (values + 1).astype(np.uint8)
        if self.base3:
            byte, digit = _base3_places(self.group)
            is_in_byte = np.arange(self.scale_at) == byte[:, None]
            place_values = (is_in_byte * 3.0 ** (4 - digit[:, None])).astype(np.float32)
            numbers = (codes.astype(np.float32) @ place_values).astype(np.int32)
            blocks[:, self.code_bytes] = (numbers * 256 + 242) // 243
        elif self.bits == 1:
            blocks[:, self.code_bytes] = np.packbits(values > 0, axis=1, bitorder="little")
        else:
            a, b, c, d = codes.reshape(-1, 4, self.code_run).swapaxes(0, 1)
            blocks[:, self.code_bytes] = (a | b << 2 | c << 4 | d << 6).reshape(len(values), -1)
        return blocks


Q1_0 = Pack("Q1_0", 41, 40, 128, 18, 1)
Q2_0 = Pack("Q2_0", 42, 41, 64, 18, 2)
Q2_0_LEGACY = Pack("Q2_0_g128", 42, 41, 128, 34, 2)
PQ2_0 = Pack("PQ2_0", 142, 141, 128, 34, 2)
PTQ1_0 = Pack("PTQ1_0", 143, 143, 128, 28, 2, base3=True, scale_at=26)
# PrismML publishes these.
PACKS = {pack.name: pack for pack in (Q1_0, Q2_0, Q2_0_LEGACY, PQ2_0, PTQ1_0)}
TQ1_0 = Pack("TQ1_0", 34, 36, 256, 54, 2, base3=True, scale_at=52)
TQ2_0 = Pack("TQ2_0", 35, 37, 256, 66, 2, scale_at=64, code_run=32)


@dataclass(frozen=True)
class Plain:
    """One of ggml's standard types, which can be read in the same way as a `Pack`."""

    name: str
    type_id: int
    block_bytes: int
    group: int = 1
    scale_at: int = -1  # It is -1 unless all of a block's weights are multiples of one scale.

    def size(self, weights: int) -> int:
        return weights // self.group * self.block_bytes

    def dequantise(self, data: Bytes) -> Floats:
        if self not in (F32, F16, BF16):
            from gguf import GGMLQuantizationType, quants

            return np.asarray(
                quants.dequantize(data, GGMLQuantizationType(self.type_id)), np.float32
            )
        if self is BF16:
            return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
        return data.view(f"<f{self.block_bytes}").astype(np.float32)


F32 = Plain("F32", 0, 4)
F16 = Plain("F16", 1, 2)
BF16 = Plain("BF16", 30, 2)
Q8_0 = Plain("Q8_0", 8, 34, 32, scale_at=0)
Q4_0 = Plain("Q4_0", 2, 18, 32, scale_at=0)
_QUANTISED = (
    Q4_0,
    Plain("Q4_1", 3, 20, 32),
    Plain("Q2_K", 10, 84, 256),
    Plain("Q3_K", 11, 110, 256),
    Plain("Q4_K", 12, 144, 256),
    Plain("Q5_K", 13, 176, 256),
    Plain("Q6_K", 14, 210, 256),
)
ON_GPU: tuple[Pack | Plain, ...] = (
    F32,
    F16,
    BF16,
    Q8_0,
    *_QUANTISED,
    Q1_0,
    Q2_0,
    PQ2_0,
    PTQ1_0,
    TQ1_0,
    TQ2_0,
)
_BY_ID = {kind.type_id: kind for kind in ON_GPU}


def type_of(type_id: int) -> Pack | Plain | None:
    """Returns the type with that id, or None if neither we nor `gguf` can decode it."""
    if type_id in _BY_ID:
        return _BY_ID[type_id]
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType  # It is slow to import.

    try:
        member = GGMLQuantizationType(type_id)
        group, block_bytes = GGML_QUANT_SIZES[member]
        kind = Plain(member.name, type_id, block_bytes, group)
        kind.dequantise(np.zeros(block_bytes, np.uint8))
    except (ValueError, NotImplementedError):
        return None
    return kind
