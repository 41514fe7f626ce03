"""Each phase alone against the reference op on the very input that the phase saw, so errors cannot hide."""

import numpy as np
import pytest

from bonsai_run import abi, packs
from bonsai_run import reference as ref
from bonsai_run.abi import Kind
from bonsai_run.checkpoint import open_checkpoint
from bonsai_run.config import tensor_name
from bonsai_run.synthetic import RandomModel
from tests.conftest import GPUS, devices, engine_for
from tests.models import cut, relative_error

EXACT = 2e-4  # an int8 value may round the other way
BF16 = 4e-3  # a hand-off packet's rounding
ROTATED = 1.2e-2  # int8 rounding, which the expected value cannot mimic after a rotation in bf16


def quantised(x):
    groups = x.reshape(-1, abi.GROUP)
    top = np.abs(groups).max(axis=1, keepdims=True)
    # bf16 inputs often land exactly between two steps, where either is right.
    steps = groups.astype(np.float64) * 127 / top
    ties = np.abs(steps - np.floor(steps) - 0.5) < 1e-4
    return (np.rint(steps) * top / 127).reshape(1, -1).astype(np.float32), np.linalg.norm(ties * top / 127)


class Inspector:
    def __init__(self, engine, context):
        self.engine, self.plan, self.config = engine, engine.plan, engine.plan.config
        self.reference = ref.Reference(self.plan.checkpoint)
        engine.reset(context)
        self.reference.reset(context)
        self.phases = [engine.program(self.plan.ops, range(i, i + 1)) for i in range(len(self.plan.ops))]

    def floats(self, buffer, count):
        return (self.engine.read(buffer, np.uint32, count) & ~np.uint32(1)).view(np.float32)

    def packets(self, buffer, count):
        halves = self.engine.read(buffer, np.uint16, count)
        halves[::8] &= 0xFFFE
        return (halves.astype(np.uint32) << 16).view(np.float32)

    def residual(self):
        return self.floats("residual", self.config.hidden)

    def gain(self, op):
        return self.plan.vectors[op.pointers["gain"]].values() if op.pointers["gain"] else 1

    def skip_to(self, position):
        """Fills both caches with the same random history."""
        random, c = np.random.default_rng(position), self.config
        for name in self.plan.caches:
            kind, layer = name.split()
            cache = random.standard_normal((c.kv_heads, self.engine.context, c.head_size), np.float32).astype(
                np.float16
            )
            self.reference.memory[int(layer)][kind == "values"][:] = cache
            cache[:, position:] = np.nan
            self.engine.write(name, cache)
        self.reference.tokens = [0] * position
        self.engine.seek(position)

    def check_stream(self, op):
        residual = self.residual()
        want, half_ulps = residual * self.gain(op), np.resize([2] + [1] * 7, len(residual)) / 256  # the tag costs a bit
        assert (np.abs(self.packets("stream", len(want)) - want) <= np.abs(want) * (half_ulps + 1e-6)).all()
        assert relative_error(self.floats("squares", len(residual) // 8), (residual.reshape(-1, 8) ** 2).sum(1)) < 1e-5

    def check_product(self, op, before):
        matrix, x = op.matrix, self.packets(op.pointers["input"], op.matrix.width)
        if matrix.rotation:
            x, tolerance = ref.hadamard(x[None], matrix.rotation), ROTATED
        else:
            x, doubt = quantised(x)
            tolerance = EXACT + 2 * doubt / np.linalg.norm(x)
        scale = 1 if op.kind == Kind.RESIDUAL else (np.mean(before.astype(float) ** 2) + self.config.eps) ** -0.5
        parts = [
            ref.matmul(x, self.plan.checkpoint.tensors[name])[0] * np.float32(scale) for name in matrix.first_tiles
        ]
        if op.kind == Kind.RESIDUAL:
            assert relative_error(self.residual() - before, parts[0]) < tolerance
            self.check_stream(op)
        elif op.kind == Kind.SWIGLU:
            want = ref.silu(parts[0]) * parts[1] * self.gain(op)
            assert relative_error(self.packets("gated", len(want)), want) < BF16 + tolerance
        else:
            got = self.floats(op.pointers["output"], matrix.tiles * 8)
            self.projected = [
                got[None, 8 * t :][:, : len(p)] for t, p in zip(matrix.first_tiles.values(), parts, strict=True)
            ]
            assert relative_error(np.hstack(self.projected)[0], np.hstack(parts)) < tolerance

    def check_mixer(self, op, layer, before):
        if op.kind == Kind.DELTA:
            names = [tensor_name(layer, part) for part in ("attn_qkv", "ssm_alpha", "ssm_beta", "ssm_out")]
            stream = self.packets("stream", self.config.hidden) / np.sqrt(np.mean(before**2) + self.config.eps)
            h = stream[None] * self.signs(names[0])
            gates = self.projected[2:] or [self.reference.project(h, name) for name in names[1:3]]
            want = self.reference.delta_net(layer, *self.projected[:2], *gates)[0] * self.signs(names[3])
            state = self.reference.memory[layer][0].ravel()
            assert relative_error(self.engine.read(op.pointers["state"], np.float32, state.size), state) < 1e-4
        else:
            want = self.reference.attention(layer, *self.projected)[0] * self.signs(tensor_name(layer, "attn_output"))
        assert relative_error(self.packets(op.pointers["output"], len(want)), want) < BF16

    def signs(self, name):
        rotation = self.plan.rotation
        return rotation.signs[self.plan.checkpoint.tensors[name].width] if name in rotation.names else 1

    def check_step(self, token):
        position, layer = len(self.reference.tokens), 0
        self.engine.write("tokens", np.array([token], np.int32), 4 * position)
        for op, phase in zip(self.plan.ops, self.phases, strict=True):
            before = self.residual()
            phase()
            if op.kind == Kind.EMBED:
                assert relative_error(self.residual(), self.reference.embed([token])[0]) < 1e-5
                self.check_stream(op)
            elif op.kind in (Kind.DELTA, Kind.MERGE):
                self.check_mixer(op, layer, before)
                layer += 1
            elif op.kind == Kind.PICK:
                logits = self.engine.read("logits", np.float32, self.config.vocabulary)
                assert self.engine.read("tokens", np.int32, position + 2)[-1] == logits.argmax()
            elif op.matrix:
                self.check_product(op, before)
        self.reference.tokens.append(token)


def inspect(device, model, folder, depths):
    with engine_for(device, open_checkpoint(model.write(folder / "model.gguf"))) as engine:
        inspector, last = Inspector(engine, max(depths) + 2), model.shape.config.vocabulary - 1
        for depth in depths:
            inspector.skip_to(depth)
            inspector.check_step(last)
            inspector.check_step(depth % last)


RAGGED = dict(hidden=640, feed_forward=1152, key_heads=1, value_heads=3)
ROTATABLE = dict(hidden=1024, feed_forward=1024, heads=4, kv_heads=2, key_heads=2, value_heads=8)
MODELS = {
    **{
        name: RandomModel(cut("27B", 2, 1027, heads=7, kv_heads=1, **RAGGED), pack)
        for name, pack in packs.PACKS.items()
    },
    "qwen3": RandomModel(cut("8B", 1, 5003, hidden=128, feed_forward=8320, heads=8, kv_heads=1), packs.Q1_0),
    "outliers": RandomModel(
        cut("8B", 2, hidden=1152, feed_forward=128, heads=2, kv_heads=2), packs.Q2_0, outliers=True
    ),
    "rotated-512": RandomModel(cut("2-4B", 2, **ROTATABLE), packs.PQ2_0),
    "rotated-1024": RandomModel(cut("2-27B", 2, **ROTATABLE), packs.Q1_0),
}


@devices()
@pytest.mark.parametrize("name", MODELS)
def test_ragged_sizes(name, device, tmp_path):
    inspect(device, MODELS[name], tmp_path, depths=(0, 64, 128, 333))


@devices(*GPUS)
@pytest.mark.parametrize("name", ["4B", "27B", "2-9B", "2-27B"])
def test_published_widths(name, device, tmp_path):
    inspect(device, RandomModel(cut(name, 2), packs.PQ2_0), tmp_path, depths=(9001,))
