"""The launches of a step. They are made once: all that changes from step to step goes through the table."""

from ctypes import addressof, sizeof
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np

from bonsai_run.engine import Draw, Pick, Row
from bonsai_run.files.config import Config
from bonsai_run.files.packs import Floats
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Buffer, Kind, Launch
from bonsai_run.gpu.fit import ROWS_SIZES, Geometry, lay_out, token_sizes
from bonsai_run.gpu.memory import Buffers, Stream, carve
from bonsai_run.gpu.plan import Op, Plan, encode
from bonsai_run.sampling import Logprobs, Sampling

_LIGHT_THREADS = 256
_STEP_BUFFERS = ("epoch", "residual", "scaled", "squares", "splits", "candidates", "quantised", "timeline", "arrivals")


@lru_cache(4 * abi.STEP_ROWS)
def encode_draw(draw: Draw, vocabulary: int) -> Any:
    s = draw.sampling
    halts = (*draw.halts, *[abi.NO_TOKEN] * (abi.MAX_HALTS - len(draw.halts)))
    encoded = abi.Draw(s.seed, s.kept(vocabulary), s.temperature, s.top_p, s.min_p, halts=halts)
    encoded.repeat_penalty = s.repeat_penalty
    encoded.presence_penalty = s.presence_penalty
    encoded.frequency_penalty = s.frequency_penalty
    encoded.penalty_window = s.penalty_window
    encoded.has_logprobs = draw.logprobs is not None
    encoded.logprobs = draw.logprobs or 0
    return encoded


def make_table(rows: list[Any], draws: tuple[Any, ...] = (), mailbox: int = 0) -> Any:
    firsts = tuple(index for index, row in enumerate(rows) if row.run)
    return abi.Table(abi.Rows(len(firsts), firsts, tuple(rows)), draws, mailbox=mailbox)


def write_table(stream: Stream, table: Buffer, value: Any) -> None:
    # As a kernel's parameter, because a copy from the host stalls the stream for 15 microseconds.
    stream.launch(Launch("decode.set_table", 1, abi.THREADS, 0, abi.SetTable(value, table.address)))


def shape_argument(c: Config, table: Buffer, rope_turns: Buffer) -> Any:
    """The part of a `gpu_abi.Step` that prompts and drafters need too."""
    step = abi.Step(table=table.address, rope_turns=rope_turns.address, hidden=c.hidden, eps=c.eps)
    step.heads = c.heads
    step.kv_heads = c.kv_heads
    step.head_size = c.head_size
    step.gated_queries = c.gated_queries
    step.rope_size = c.rope_size
    step.rope_gain = c.rope_gain
    step.query_group = c.heads // c.kv_heads
    step.key_heads, step.value_heads = c.key_heads, c.value_heads
    return step


def sampler(
    buffers: Buffers, vocabulary: int, logits: Buffer, rows: int = 1, threads: int = abi.SAMPLE_THREADS, **more: int
) -> Launch:
    """`more` sets other fields of a `gpu_abi.Sample`."""
    job = abi.Sample(buffers["table"].address, logits.address, buffers["lists"].address, vocabulary=vocabulary, **more)
    return Launch("decode.sample", rows, threads, abi.SAMPLE_SHARED_BYTES, job, early=True)


class Mailbox:
    """Pinned memory where the device leaves a step's picks."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._event = stream.own(stream.device.event())
        memory = stream.own(stream.device.allocate_pinned(abi.STEP_ROWS * (4 + sizeof(abi.Logprobs))))
        self._picks = memory[: 4 * abi.STEP_ROWS].view(np.int32)
        self._logprobs = (abi.Logprobs * abi.STEP_ROWS).from_buffer(memory, 4 * abi.STEP_ROWS)
        self.picks_address = memory.ctypes.data
        self.logprobs_address = addressof(self._logprobs)

    def expect(self) -> None:
        """Call it behind the launch that picks."""
        self._stream.device.record(self._event, self._stream.handle)

    def _ranked(self, index: int, count: int | None) -> Logprobs:
        if count is None:
            return ()
        pairs = zip(self._logprobs[index].tokens[: 1 + count], self._logprobs[index].values, strict=False)
        return tuple(pair for pair in pairs if pair[0] != abi.NO_TOKEN)

    def collect(self, rows: list[Row], logits: list[Floats | None]) -> list[Pick]:
        self._stream.device.enter()
        self._stream.device.wait(self._event)
        tokens = self._picks.tolist()
        return [Pick(tokens[i], logits[i], self._ranked(i, row.draw.logprobs)) for i, row in enumerate(rows)]


class Step:
    """What both kinds have. Row t leaves its logits at `logits(t)`."""

    stride = 0

    def __init__(self, stream: Stream, plan: Plan, geometry: Geometry, buffers: Buffers) -> None:
        self.stream = stream
        self.plan = plan
        self.geometry = geometry
        self.buffers = buffers
        layout = {"stride": self.stride, "blocks": geometry.blocks, "candidates": buffers["candidates"].address}
        self._sampler = cache(partial(sampler, buffers, plan.config.vocabulary, self.logits(), **layout))

    def logits(self, row: int = 0) -> Buffer:
        return Buffer(self.buffers["logits"].address + row * self.stride, 4 * self.plan.config.vocabulary)

    def _sample(self, rows: list[Row]) -> None:
        """A smaller block is quicker when the head's candidates spare it a pass over the logits."""
        blocks = self.geometry.blocks
        vocabulary = self.plan.config.vocabulary

        def is_light(row: Row, sampling: Sampling) -> bool:
            is_plain = not row.mask and row.draw.logprobs is None and not sampling.penalty_window
            return is_plain and 2 * sampling.kept(vocabulary) <= blocks <= _LIGHT_THREADS

        are_light = all(is_light(row, row.draw.sampling) for row in rows)
        self.stream.launch(self._sampler(len(rows), _LIGHT_THREADS if are_light else abi.SAMPLE_THREADS))

    def _launch_with(self, launch: Launch, table: Any) -> None:
        launch.argument.table, launch.argument.brings_table = table, True
        self.stream.launch(launch)

    def _upload(self, phases: list[Any]) -> Buffer:
        return self.stream.upload(np.frombuffer(b"".join(map(bytes, phases)), np.uint8))

    def argument(self, phases: Buffer | None = None, span: range = range(0), tokens: int = 1) -> Any:
        plan, g, buffers = self.plan, self.geometry, self.buffers
        step = shape_argument(plan.config, buffers["table"], buffers["rope_turns"])
        step.key_type, step.value_type = plan.kv
        step.tap_stride = plan.sequence.tap_bytes // 4
        step.tap_positions = plan.sequence.taps.positions
        step.phases = phases and phases.address
        step.first = span.start
        step.last = span.stop
        step.tokens = tokens
        step.stride = self.stride
        step.max_splits = g.max_splits
        step.ring_offset = g.ring_offset
        step.slots = g.slots
        step.slot_bytes = g.slot_bytes
        step.in_flight = g.in_flight
        step.in_flight_ahead = g.in_flight_ahead
        for name in _STEP_BUFFERS:
            setattr(step, name, buffers[name].address if name in buffers else None)
        return step


class OneRowStep(Step):
    """`mega` runs it as one cooperative kernel; otherwise a graph runs it as a kernel per phase."""

    def __init__(self, stream: Stream, plan: Plan, geometry: Geometry, buffers: Buffers, mega: bool) -> None:
        super().__init__(stream, plan, geometry, buffers)
        self._mega = mega
        self._kernel = "timeline.run_phases" if "timeline" in buffers else "decode.run_phases"
        self.phases = encode(plan.ops, geometry.blocks, buffers)
        self._phases = self._upload(self.phases)

    def launch(self, span: range) -> Launch:
        """Of these phases."""
        g = self.geometry
        argument = abi.StepLaunch(self.argument(self._phases, span))
        return Launch(self._kernel, g.blocks, abi.BLOCK_THREADS, g.shared_bytes, argument, cooperative=self._mega)

    @cached_property
    def _whole(self) -> Launch:
        return self.launch(range(len(self.phases)))

    @cached_property
    def _graph(self) -> Any:
        launches = [replace(self.launch(range(i, i + 1)), early=i > 0) for i in range(len(self.phases))]
        return self.stream.own(self.stream.device.capture(launches, self.stream.handle))

    def forward(self, table: Any, rows: int) -> None:
        if self._mega:
            return self._launch_with(self._whole, table)
        write_table(self.stream, self.buffers["table"], table)
        self.stream.device.replay(self._graph, self.stream.handle)

    def draw(self, rows: list[Row]) -> None:
        if rows[0].mask or not rows[0].draw.is_argmax:  # which the last phase picks
            self._sample(rows)


class RowsStep(Step):
    """One pass over the weights for several rows, each with a copy of the hand-off buffers."""

    def __init__(self, stream: Stream, plan: Plan, geometry: Geometry, buffers: Buffers) -> None:
        sizes = token_sizes(plan, geometry)
        self.stride = lay_out(sizes)[1]
        own = carve(buffers["rows"], sizes) | carve(buffers["rows"].part(abi.STEP_ROWS * self.stride), ROWS_SIZES)
        super().__init__(stream, plan, geometry, buffers | own)
        self._kernel = "timeline_rows.run_rows" if "timeline" in buffers else "rows.run_rows"
        self._forward = self._launches(plan.ops[:-1], self.buffers)

    def _launches(self, ops: list[Op], buffers: Buffers) -> dict[int, Launch]:
        """By their count of rows."""
        g = self.geometry
        phases = self._upload(encode(ops, g.blocks, buffers))
        launch = partial(Launch, self._kernel, g.blocks, abi.THREADS + 32, g.shared_bytes, cooperative=True)
        return {
            rows: launch(abi.StepLaunch(self.argument(phases, range(len(ops)), rows)), clears=buffers["rows"])
            for rows in range(1, abi.STEP_ROWS + 1)
        }

    def forward(self, table: Any, rows: int) -> None:
        self._launch_with(self._forward[rows], table)

    def draw(self, rows: list[Row]) -> None:
        self._sample(rows)

    @cached_property
    def _replay(self) -> list[Launch]:
        ops = [op for op in self.plan.ops if op.kind == Kind.DELTA]
        heads = self.plan.config.value_heads
        if not ops:
            return []
        job = abi.Replay(self.buffers["table"].address, self._upload(encode(ops, 1, self.buffers)).address, heads)
        return [Launch("rows.keep_drafts", len(ops) * heads, abi.THREADS, 0, job)]

    def keep_drafts(self) -> None:
        """Brings the recurrent state past the drafts that were picked."""
        self.stream.launch(*self._replay)

    def head(self, source: Buffer, gain: Buffer) -> dict[int, Launch]:
        """The model's head on a drafter's residuals. `gain` holds their norm's weights times the head's signs."""
        embed, head = self.plan.ops[0], self.plan.ops[-2]
        ops = [replace(embed, input="source", gain="gain", tap=abi.NO_TAP), head]
        return self._launches(ops, self.buffers | {"source": source, "gain": gain})
