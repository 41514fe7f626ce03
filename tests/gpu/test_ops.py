"""Checks each phase against the reference on the very input that it saw, so no error can hide."""

from dataclasses import dataclass

import numpy as np
import pytest

from bonsai_run.cpu import reference as ref
from bonsai_run.cpu.reference import quantise
from bonsai_run.engine import KV_BLOCK, KvType, KvTypes, SampleParams
from bonsai_run.files import packs
from bonsai_run.files.checkpoint import open_checkpoint
from bonsai_run.files.config import tensor_name
from bonsai_run.files.synth import RandomModel
from bonsai_run.gpu import abi, encode
from bonsai_run.gpu.abi import OpKind
from bonsai_run.gpu.prefill import PassBuilder
from bonsai_run.gpu.step import write_tables
from tests.support.devices import GPUS, devices, engine_for
from tests.support.models import cut, relative_error, retyped

pytestmark = pytest.mark.usefixtures("folds_early")
EXACT = 2e-4  # an int8 value may round the other way
BF16 = 4e-3  # a hand-off packet's rounding
BATCHED = (
    6e-3  # up to five roundings to bf16, of 2e-3 each: weights, inputs, and three in a rotation
)
SPANS = 1e-3  # up to five roundings to fp16, of 2e-4 each, on the way into the state
ROTATED = 1.2e-2  # int8 rounding, which the expected value cannot mimic after a rotation in bf16
NIBBLES = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.uint32)  # of a q4_0 cache's word


def quantised(x):
    groups = x.reshape(-1, abi.GROUP)
    top = np.abs(groups).max(axis=1, keepdims=True)
    # bf16 inputs often land exactly between two steps, where either is right.
    steps = groups.astype(np.float64) * 127 / top
    ties = np.abs(steps - np.floor(steps) - 0.5) < 1e-4
    return (np.rint(steps) * top / 127).reshape(1, -1).astype(np.float32), np.linalg.norm(
        ties * top / 127
    )


def stored(cache, kind):
    """The planes that `cuda/common/kv.cuh` keeps, and the values that they stand for."""
    if kind == KvType.F16:
        return [cache.astype(np.float16)], cache.astype(np.float16)
    codes, scales = quantise(cache, kind)
    if kind == KvType.Q8_0:
        plane = (codes + 128).astype(np.uint8)
    else:
        plane = ((codes + 8).astype(np.uint32).reshape(-1, 8) << NIBBLES).sum(
            axis=1, dtype=np.uint32
        )
    return [plane, scales.astype(np.float16).reshape(*cache.shape[:2], -1)], (
        codes * scales
    ).reshape(cache.shape)


class Inspector:
    def __init__(self, engine, context, restarts=True):
        self.restarts = restarts  # the reference, from the state that it has checked
        self.engine, self.plan, self.config = engine, engine.plan, engine.plan.config
        self.stream, self.sequence, self.position = engine.stream, engine.open_sequence(context), 0
        self.reference, self.state = (
            ref.Reference(self.plan.checkpoint, self.plan.kv),
            ref.SequenceState(self.config, context),
        )
        self.phases = [
            engine.one_row_step.launch(range(i, i + 1)) for i in range(len(self.plan.ops))
        ]
        self.mixers = [op for op in self.plan.ops if op.kind in (OpKind.DELTA, OpKind.ATTEND)]

    def read(self, buffer, dtype, count):
        return self.stream.read(self.engine.buffers[buffer], dtype, count)

    def aim_at(self, tokens):
        """Puts the tokens at the position, and the sequence into the table."""
        self.stream.write(
            self.sequence.cache.ids(self.position, len(tokens)), np.array(tokens, np.int32)
        )
        draws, buffers = (
            (encode.row_params(SampleParams(), self.config.vocabulary),),
            self.engine.buffers,
        )
        write_tables(
            self.stream,
            buffers["table"],
            encode.table([self.sequence.row(self.position)], draws, buffers["lists"].address),
        )

    def floats(self, buffer, count):
        return (self.read(buffer, np.uint32, count) & ~np.uint32(1)).view(np.float32)

    def packets(self, buffer, count):
        halves = self.read(buffer, np.uint16, count)
        halves[::8] &= 0xFFFE
        return (halves.astype(np.uint32) << 16).view(np.float32)

    def residual(self):
        return self.read("residual", np.float32, self.config.hidden)

    def gain(self, op):
        return self.plan.vectors[op.gain].values() if op.gain else 1

    def skip_to(self, position):
        """Gives both sides the same random cache. On the device, what lies past it reads as NaN."""
        random, c = np.random.default_rng(position), self.config
        shape = (c.kv_heads, self.plan.sequence.capacity(self.sequence.context), c.head_size)
        for op, parts in zip(self.mixers, self.state.layers, strict=True):
            for plane, kind, part in (
                zip((op.keys, op.values), self.plan.kv, parts, strict=True) if op.keys else ()
            ):
                arrays, values = stored(random.standard_normal(shape, np.float32), kind)
                part[:] = values[:, : self.sequence.context]
                arrays[-1][:, position:] = np.nan
                self.stream.write(
                    self.sequence.plane(plane),
                    np.concatenate([a.view(np.uint8).ravel() for a in arrays]),
                )
            if op.kind == OpKind.DELTA:  # the conv's last inputs lie in a ring by position
                ring = self.sequence.state.part(op.history, 4 * abi.CONV_KERNEL * 3 * c.inner)
                inputs = self.stream.read(ring, np.float32).reshape(
                    c.value_heads, abi.CONV_KERNEL, -1
                )
                self.stream.write(ring, np.roll(inputs, position - self.position, axis=1))
        self.position = position

    def check_quantised_cache(self, layer, end):
        """A value on a tie may round either way, so the reference goes on from the device's."""
        op, self.sequence.tokens = self.mixers[layer], [0] * end  # as many as `read_plane` returns
        for plane, kind, part in zip(
            (op.keys, op.values), self.plan.kv, self.state.layers[layer], strict=True
        ):
            if kind == KvType.F16:
                continue
            got, want = (
                self.sequence.read_plane(plane, kind)[:, self.position :],
                part[:, self.position : end],
            )
            steps = np.abs((got - want).reshape(-1, KV_BLOCK) / quantise(want, kind)[1])
            assert steps.max() < 1.25 and np.mean(steps > 0.25) < 0.01
            want[:] = got

    def check_scaled(self, op):
        residual = self.residual()
        want, half_ulps = (
            residual * self.gain(op),
            np.resize([2] + [1] * 7, len(residual)) / 256,
        )  # the tag costs a bit
        assert (np.abs(self.packets("scaled", len(want)) - want) <= np.abs(want) * half_ulps).all()
        assert (
            relative_error(
                self.floats("squares", len(residual) // 8), (residual.reshape(-1, 8) ** 2).sum(1)
            )
            < 1e-5
        )

    def check_matmul(self, op, before):
        matrix, x = op.matrix, self.packets(op.input, op.matrix.width)
        if matrix.rotation:
            x, tolerance = ref.hadamard(x[None], matrix.rotation), ROTATED
        else:
            x, doubt = quantised(x)
            tolerance = EXACT + 2 * doubt / np.linalg.norm(x)
        scale = (
            1
            if op.kind == OpKind.RESIDUAL
            else (np.mean(before.astype(float) ** 2) + self.config.eps) ** -0.5
        )
        parts = [
            ref.matmul(x, self.plan.checkpoint.tensors[name])[0] * np.float32(scale)
            for name in matrix.first_tiles
        ]
        if op.kind == OpKind.RESIDUAL:
            assert relative_error(self.residual() - before, parts[0]) < tolerance
            self.check_scaled(op)
        elif op.kind == OpKind.SWIGLU:
            want = ref.silu(parts[0]) * parts[1] * self.gain(op)
            assert relative_error(self.packets("gated", len(want)), want) < BF16 + tolerance
        else:
            got = self.floats(op.output, matrix.tiles * 8)
            self.projected = [
                got[None, 8 * t :][:, : len(p)]
                for t, p in zip(matrix.first_tiles.values(), parts, strict=True)
            ]
            assert relative_error(np.hstack(self.projected)[0], np.hstack(parts)) < tolerance

    def check_mixer(self, op, layer, before):
        if op.kind == OpKind.DELTA:
            names = [
                tensor_name(layer, part)
                for part in ("attn_qkv", "ssm_alpha", "ssm_beta", "ssm_out")
            ]
            scaled = self.packets("scaled", self.config.hidden) / np.sqrt(
                np.mean(before**2) + self.config.eps
            )
            h = scaled[None] * self.signs(names[0])
            gates = self.projected[2:] or [self.reference.project(h, name) for name in names[1:3]]
            want = self.reference.delta_net(self.state, layer, *self.projected[:2], *gates)[
                0
            ] * self.signs(names[3])
            self.check_state(layer)
        else:
            want = self.reference.attention(self.state, self.position, layer, *self.projected)[
                0
            ] * self.signs(tensor_name(layer, "attn_output"))
        assert relative_error(self.packets(op.output, len(want)), want) < BF16

    def check_state(self, layer, most=1e-4):
        want = self.state.layers[layer][0].ravel()
        got = self.stream.read(
            self.sequence.state.part(self.mixers[layer].state), np.float32, want.size
        )
        assert relative_error(got, want) < most
        if self.restarts:
            want[:] = got

    def signs(self, name):
        rotation = self.plan.rotation
        return (
            rotation.signs[self.plan.checkpoint.tensors[name].width]
            if name in rotation.names
            else 1
        )

    def check_step(self, token):
        layer = 0
        self.aim_at([token])
        for op, phase in zip(self.plan.ops, self.phases, strict=True):
            before = self.residual()
            self.stream.launch(phase)
            if op.kind == OpKind.EMBED:
                assert relative_error(self.residual(), self.reference.embed([token])[0]) < 1e-5
                self.check_scaled(op)
            elif op.kind in (OpKind.DELTA, OpKind.MERGE):
                self.check_mixer(op, layer, before)
                layer += 1
            elif op.kind == OpKind.ARGMAX:
                logits = self.read("logits", np.float32, self.config.vocabulary)
                assert (
                    self.stream.read(self.sequence.cache.tail.memory, np.int32, self.position + 2)[
                        -1
                    ]
                    == logits.argmax()
                )
            elif op.matrix:
                self.check_matmul(op, before)
        self.position += 1

    def bound(self, args, x, name):
        """Bounds a prefill matmul's error by bf16's roundings and what int8 loses of this input."""
        if self.engine.device.card.tier >= 90 and not args.row_scales:
            return BATCHED
        x = ref.hadamard(x * self.signs(name), max(args.matrix.rotation, 1))
        steps = np.abs(x if args.row_scales else x.reshape(-1, abi.GROUP)).max(axis=1) / 127
        return BATCHED + np.sqrt(np.mean(steps**2) / 12 / np.mean(x**2))

    def check_pass(self, tokens):
        """Checks each matmul of a prefill pass. The reference restarts from the device's values."""
        engine, reference, c, count = self.engine, self.reference, self.config, len(tokens)
        self.aim_at(tokens)
        # Unlike the engine's passes, this one takes all tokens through the last feed-forward.
        builder = PassBuilder(self.plan, engine.device.card, engine.buffers, engine.folded, count)
        for op in (self.plan.embed, *self.plan.layers):
            builder.run(op)
        builder.prepare(self.plan.head, 0, count)
        builder.matmul(self.plan.head, count - 1, 1)
        launches = iter(builder.launches)

        def rows(buffer, width):
            return self.read(buffer, np.float32, count * width).reshape(count, width)

        def next_matmul():
            for launch in launches:
                self.stream.launch(launch)
                if launch.kernel.startswith("prefill.matmul"):
                    return launch.argument

        def check_inputs(layer, norm, *parts):
            args = next_matmul()
            residuals = rows("residuals", c.hidden)
            assert relative_error(residuals, x) < 1e-5
            h = reference.norm(residuals, tensor_name(layer, norm))
            halves = self.read("activations", np.uint16, count * args.stride).reshape(count, -1)
            return (
                (halves.astype(np.uint32) << 16).view(np.float32)
                if args.is_swiglu
                else rows("activations", args.stride),
                self.bound(args, h, tensor_name(layer, parts[0])),
                [reference.project(h, tensor_name(layer, part)) for part in parts],
            )

        def check_output(layer, part, source):
            before, args, name = (
                rows("residuals", c.hidden),
                next_matmul(),
                tensor_name(layer, part),
            )
            got, split_tokens = rows("parts", c.hidden), count - args.whole_tokens
            whole = args.whole_tokens if args.k_slices > 1 else count
            got[:whole] = (rows("residuals", c.hidden) - before)[:whole]
            later = self.read(
                "parts", np.float32, (count + (args.k_slices - 1) * split_tokens) * c.hidden
            )[got.size :]
            got[args.whole_tokens :] += later.reshape(-1, split_tokens, c.hidden).sum(axis=0)
            # Rows count alike, or a few huge ones would be the whole sample of the rounding noise.
            sizes = np.linalg.norm(self.plan.checkpoint.tensors[name].floats(), axis=1)
            error = relative_error(got / sizes, reference.project(source, name) / sizes)
            assert error < self.bound(args, source, name), part
            return x + got

        x = reference.embed(tokens)
        for layer, recurrent in enumerate(c.recurrent):
            parts = (
                ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta")
                if recurrent
                else ("attn_q", "attn_k", "attn_v")
            )
            activations, bound, want = check_inputs(layer, "attn_norm", *parts)
            if f"blk.{layer}.ssm_alpha.weight" in self.plan.vectors:
                self.stream.launch(gates := next(launches))
                activations = rows("activations", gates.argument.stride)
            starts = np.cumsum([0] + [-(-part.shape[1] // 8) * 8 for part in want])
            got = [
                activations[:, start:][:, : part.shape[1]]
                for start, part in zip(starts, want, strict=False)
            ]
            assert all(relative_error(*pair) < bound for pair in zip(got, want, strict=True))
            if recurrent:
                x = check_output(layer, "ssm_out", reference.delta_net(self.state, layer, *got))
                self.check_state(layer, SPANS)
            else:
                x = check_output(
                    layer,
                    "attn_output",
                    reference.attention(self.state, self.position, layer, *got),
                )
                self.check_quantised_cache(layer, self.position + count)
            gated, bound, (gate, up) = check_inputs(layer, c.second_norm, "ffn_gate", "ffn_up")
            assert relative_error(gated, ref.silu(gate) * up) < 1.5 * bound  # two matmuls
            x = check_output(layer, "ffn_down", gated)
        bound = self.bound(next_matmul(), reference.norm(x[-1:], "output_norm.weight"), c.head)
        assert (
            relative_error(
                self.read("activations", np.float32, c.vocabulary), reference.head(x[-1:])[0]
            )
            < bound
        )
        self.position += count


def inspect(device, model, folder, visits, cache=KvTypes()):
    """At each depth: a decode step, a batch of that many tokens, and another step."""
    with engine_for(
        device, open_checkpoint(model.write(folder / "model.gguf")), kv=cache
    ) as engine:
        inspector, last = (
            Inspector(engine, max(map(sum, visits)) + 2),
            model.shape.config.vocabulary - 1,
        )
        for depth, batch in visits:
            inspector.skip_to(depth)
            inspector.check_step(last)
            inspector.check_pass([(7 * i + depth) % last for i in range(batch)])
            inspector.check_step(depth % last)


RAGGED = dict(hidden=640, feed_forward=1152, key_heads=1, value_heads=3)
ROTATABLE = dict(hidden=1024, feed_forward=1024, heads=4, kv_heads=2, key_heads=2, value_heads=8)
MODELS = {
    **{
        name: RandomModel(cut("27B", 2, 1027, heads=7, kv_heads=1, **RAGGED), pack)
        for name, pack in packs.PACKS.items()
    },
    "bytes": retyped(
        cut("27B", 2, 1027, heads=7, kv_heads=1, **RAGGED),
        packs.PQ2_0,
        Q8_0="embd|^output.w|ffn_(up|down)|attn_qkv",
        Q4_0="attn_v",
    ),
    "qwen3": RandomModel(
        cut("8B", 1, 5003, hidden=128, feed_forward=8320, heads=8, kv_heads=1), packs.Q1_0
    ),
    "outliers": RandomModel(
        cut("8B", 2, hidden=1152, feed_forward=128, heads=2, kv_heads=2), packs.Q2_0, outliers=True
    ),
    "rotated-512": RandomModel(cut("2-4B", 2, **ROTATABLE), packs.PQ2_0),
    "rotated-1024": RandomModel(cut("2-27B", 2, **ROTATABLE), packs.Q1_0),
}


CACHES = [("f16", "f16"), ("q8_0", "q8_0"), ("q4_0", "q4_0"), ("q8_0", "f16"), ("f16", "q4_0")]
ATTENTION = {
    128: RandomModel(cut("8B", 1, hidden=128, feed_forward=128, heads=4, kv_heads=2), packs.PQ2_0),
    256: RandomModel(
        cut(
            "27B", 2, hidden=128, feed_forward=128, heads=6, kv_heads=1, key_heads=1, value_heads=1
        ),
        packs.PQ2_0,
    ),
}


@devices(*GPUS)
@pytest.mark.parametrize("name", MODELS)
def test_ragged_sizes(name, device, tmp_path):
    inspect(
        device,
        MODELS[name],
        tmp_path,
        [(0, 17), (64, 2), (31, 33), (128, 65), (333, 131), (70, 512)],
    )


@devices("emulator")
@pytest.mark.parametrize("name", MODELS)
def test_ragged_sizes_emulated(name, device, tmp_path):
    inspect(device, MODELS[name], tmp_path, [(0, 17)])


@devices("emulator-90")
@pytest.mark.parametrize("name", ["Q1_0", "Q2_0", "bytes", "rotated-512", "rotated-1024"])
def test_hoppers_matmuls_and_streamed_state_emulated(name, device, tmp_path):
    inspect(device, MODELS[name], tmp_path, [(0, 5)])


@devices("emulator", "emulator-90", "emulator-120", "emulator-75", "emulator-70")
def test_wide_batch_emulated(device, tmp_path):
    inspect(device, ATTENTION[256], tmp_path, [(0, 66)])


@devices("emulator", "gpu", "gpu-80-28", "gpu-70-28")
@pytest.mark.parametrize("head_size", ATTENTION)
@pytest.mark.parametrize("cache", CACHES, ids="-".join)
def test_cache_types(cache, head_size, device, tmp_path):
    inspect(device, ATTENTION[head_size], tmp_path, [(0, 5), (300, 23)], KvTypes.named(*cache))


@devices(*GPUS)
@pytest.mark.parametrize("name", ["4B", "27B", "2-9B", "2-27B"])
def test_published_widths(name, device, tmp_path):
    inspect(device, RandomModel(cut(name, 2), packs.PQ2_0), tmp_path, [(9001, 70)])


@dataclass(frozen=True)
class WithDecays(RandomModel):
    """One head forgets at once, one almost never, and one swings between the two."""

    def plain(self, name, shape):
        if name.endswith("ssm_a"):
            return np.float32([-300, -1e-6, -30])
        return (
            np.float32([0, 0, -6]) if name.endswith("ssm_dt.bias") else super().plain(name, shape)
        )


def check_delta_rule(device, folder, batches):
    """The reference never sees the device's state, so errors may pile up."""
    shape = cut(
        "27B", 2, hidden=128, feed_forward=128, heads=1, kv_heads=1, key_heads=1, value_heads=3
    )
    with engine_for(
        device, open_checkpoint(WithDecays(shape, packs.PQ2_0).write(folder / "model.gguf"))
    ) as engine:
        inspector = Inspector(engine, sum(batches), restarts=False)
        for count in batches:
            inspector.check_pass(
                np.random.default_rng(inspector.position).integers(0, 300, count).tolist()
            )


@devices(*GPUS)
def test_the_delta_rule_over_4096_tokens(device, tmp_path):
    check_delta_rule(device, tmp_path, [512] * 8)


@devices("emulator", "emulator-70")
def test_extreme_decays_emulated(device, tmp_path):
    check_delta_rule(device, tmp_path, [32, 1, 2, 19])


@devices("gpu")
@pytest.mark.parametrize("cache", CACHES[:3], ids="-".join)
def test_deep_context(cache, device, tmp_path):
    inspect(device, ATTENTION[256], tmp_path, [(131_072, 9)], KvTypes.named(*cache))


@devices("gpu")
def test_end_of_the_largest_context_with_offsets_past_2_gib(device, tmp_path):
    """With one layer and a cache of zeros, the last tokens see only each other, diluted."""
    model = RandomModel(
        cut("8B", 1, hidden=128, feed_forward=128, heads=34, kv_heads=34), packs.PQ2_0
    )
    with engine_for(device, open_checkpoint(model.write(tmp_path / "model.gguf"))) as engine:
        inspector = Inspector(engine, 262_144)
        assert all(
            inspector.sequence.plane(plane).size > 1 << 31
            for plane in engine.plan.sequence.planes[1:]
        )
        engine.stream.zero(inspector.sequence.cache.tail.memory)
        inspector.position = 262_140
        inspector.check_pass([1, 2, 3])
        inspector.check_step(4)
