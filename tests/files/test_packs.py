import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from bonsai_run.files import packs

# The first block of blk.0.ffn_gate.weight in Ternary-Bonsai-2-27B-PTQ1_0.gguf.
REAL_BLOCK = np.frombuffer(
    bytes.fromhex("17273ee5c15e879fa384ec8519ce66d4b1d20cf21891d8ca13eec621"), np.uint8
)
REAL_AS_PQ2_0 = bytes.fromhex(
    "c62180566598a49066440662865211892869542829028aa484585412422164998806"
)
REAL_SIGNS = (
    "---++00000+0-+0+-0++--0++0+0-0-0+0--+-+0+0-++-000-0-0+-+-++-0++0"
    "-000-++-0++-+---++-+-0++-0-+-+00-000+-0-+--00-+--0+00+0+-+-++0--"
)
REAL_VALUES = np.array([["-0+".index(sign) - 1 for sign in REAL_SIGNS]], np.int8)
REAL_SCALE = np.array([0.0112762451171875], np.float16)


def test_real_ptq1_0_block():
    assert np.array_equal(
        packs.PTQ1_0.dequantise(REAL_BLOCK[None]), REAL_VALUES * float(REAL_SCALE[0])
    )
    assert packs.PTQ1_0.encode(REAL_VALUES, REAL_SCALE).tobytes() == REAL_BLOCK.tobytes()
    assert packs.PQ2_0.encode(REAL_VALUES, REAL_SCALE).tobytes() == REAL_AS_PQ2_0


@pytest.mark.parametrize("pack", packs.PACKS.values(), ids=packs.PACKS)
def test_round_trip(pack):
    random = np.random.default_rng(0)
    values = random.choice([-1, 1] if pack is packs.Q1_0 else [-1, 0, 1], (600, pack.group)).astype(
        np.int8
    )
    scales = random.uniform(0.01, 2, 600).astype(np.float16)
    weights = pack.dequantise(pack.encode(values, scales).reshape(100, -1))
    assert np.array_equal(
        weights.reshape(values.shape), values * scales[:, None].astype(np.float32)
    )


def test_code_3_is_twice_the_scale():
    block = np.frombuffer(np.float16(0.5).tobytes() + bytes([0b11100100] * 32), np.uint8)
    assert packs.PQ2_0.dequantise(block[None])[0, :4].tolist() == [-0.5, 0, 0.5, 1]


@pytest.mark.parametrize("pack", [packs.TQ1_0, packs.TQ2_0], ids=lambda pack: pack.name)
def test_ggmls_ternary_packs_agree_with_gguf(pack):
    values, kind = (
        np.random.default_rng(0).integers(-1, 2, (6, 256), np.int8),
        GGMLQuantizationType(pack.type_id),
    )
    blocks = quants.quantize(values * np.float32(0.25), kind)
    assert np.array_equal(pack.encode(values, np.full(6, 0.25, np.float16)), blocks)
    assert np.array_equal(pack.dequantise(blocks), values * 0.25)
