"""The launches of a step of up to STEP_ROWS rows. They are made once: all that changes goes through the table."""

from ctypes import sizeof
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from bonsai_run.gpu import abi, encode
from bonsai_run.gpu.abi import Buffer, Buffers, Kind, Launch
from bonsai_run.gpu.fit import ROWS_SIZES, Geometry, lay_out, token_sizes
from bonsai_run.gpu.memory import Stream, carve
from bonsai_run.gpu.plan import Op, Plan
from bonsai_run.options.sampling import SampleParams

_LIGHT_THREADS = 256
_PREFETCHED_BYTES = 256 << 10  # by each block of a graph's kernel, for the next
_GRAPH_SLOTS = 12  # of its ring, which starts empty in each kernel: 8 and 23 are both 3% slower on an H100


def write_table(stream: Stream, tables: Buffer, *values: Any, count: int = 1) -> None:
    """It writes at least `count` of them. They go as a kernel's parameter, because a copy from the host stalls the
    stream for 15 microseconds."""
    for index, value in enumerate([*values, *[abi.Table()] * (count - len(values))]):
        args = abi.SetTableArgs(value, tables.address + index * sizeof(abi.Table))
        stream.launch(Launch("decode.set_table", 1, abi.THREADS, 0, args))


def sample_launch(
    buffers: Buffers, vocabulary: int, logits: Buffer, rows: int = 1, threads: int = abi.SAMPLE_THREADS, **more: int
) -> Launch:
    """`more` sets other fields of an `abi.SampleArgs`."""
    table, lists = buffers["table"].address, buffers["lists"].address
    args = abi.SampleArgs(table, logits.address, lists, vocabulary=vocabulary, **more)
    return Launch("decode.sample", rows, threads, abi.SAMPLE_SHARED_BYTES, args, early=True)


class Replayer:
    """Brings recurrent state past tokens that steps have only logged. `buffers` has the logs of drafts."""

    def __init__(self, stream: Stream, plan: Plan, buffers: Buffers) -> None:
        self._stream = stream
        self._buffers = buffers
        self._heads = plan.config.value_heads
        self._ops = [op for op in plan.ops if op.kind == Kind.DELTA]

    @cached_property
    def _phases(self) -> int:
        encoded = b"".join(bytes(encode.phase(op, self._buffers)) for op in self._ops)
        self._stream.write(self._buffers["delta phases"], np.frombuffer(encoded, np.uint8))
        return self._buffers["delta phases"].address

    def _launch(self, kernel: str, struct: Any, *members: Any) -> None:
        if self._ops:
            args = struct(self._phases, self._heads, *members)
            self._stream.launch(Launch(kernel, len(self._ops) * self._heads, abi.THREADS, 0, args))

    def keep_drafts(self, rows: int) -> None:
        """Those that were accepted, in a step that has logs for that many rows."""
        self._launch("rows.keep_drafts", abi.KeepArgs, self._buffers["table"].address, rows)

    def keep_deferred(self, row: Any) -> None:
        self._launch("rows.keep_deferred", abi.DeferredArgs, row)


def step_struct(plan: Plan, buffers: Buffers, **values: int) -> Any:
    """Members that are named like a buffer take that."""
    step = encode.shape(plan, buffers, abi.Step)
    for name, _ in abi.Step._fields_:
        setattr(step, name, buffers[name].address if name in buffers else values.get(name, 0))
    return step


class Step:
    """What steps of one row and of several have in common. Row t leaves its logits at `logits(t)`."""

    stride = 0
    ops: list[Op]

    def __init__(self, stream: Stream, plan: Plan, geometry: Geometry, buffers: Buffers) -> None:
        self.stream = stream
        self.plan = plan
        self.geometry = geometry
        self.buffers = buffers
        layout = {"stride": self.stride, "blocks": geometry.blocks, "candidates": buffers["candidates"].address}
        self._sampler = cache(partial(sample_launch, buffers, plan.config.vocabulary, self.logits(), **layout))

    def logits(self, row: int = 0) -> Buffer:
        return Buffer(self.buffers["logits"].address + row * self.stride, 4 * self.plan.config.vocabulary)

    def sample(self, params: list[SampleParams]) -> None:
        """A smaller block is quicker when the head's candidates spare it a pass over the logits."""

        def is_light(own: SampleParams) -> bool:
            is_plain = not own.is_masked and own.logprobs is None and not own.sampling.penalty_window
            kept = own.sampling.kept(self.plan.config.vocabulary)
            return is_plain and 2 * kept <= self.geometry.blocks <= _LIGHT_THREADS

        threads = _LIGHT_THREADS if all(map(is_light, params)) else abi.SAMPLE_THREADS
        self.stream.launch(self._sampler(len(params), threads))

    def _launch_with(self, launch: Launch, table: Any) -> None:
        launch.argument.table, launch.argument.brings_table = table, True
        self.stream.launch(launch)

    def _upload(self, ops: list[Op], buffers: Buffers) -> Buffer:
        phases = encode.phases(ops, self.plan.config.vocabulary, self.geometry.blocks, buffers)
        return self.stream.upload(np.frombuffer(phases, np.uint8))

    def argument(self, phases: Buffer, span: range, tokens: int = 1) -> Any:
        own = {"phases": phases.address, "first": span.start, "last": span.stop, "tokens": tokens}
        return step_struct(self.plan, self.buffers, stride=self.stride, **vars(self.geometry), **own)


class OneRowStep(Step):
    """`mega` runs it as one cooperative kernel; otherwise a graph runs it as a kernel per phase."""

    def __init__(self, stream: Stream, plan: Plan, geometry: Geometry, buffers: Buffers, mega: bool) -> None:
        if not mega:
            geometry = replace(geometry, slots=min(geometry.slots, _GRAPH_SLOTS))
        super().__init__(stream, plan, geometry, buffers)
        self._mega = mega
        self._kernel = "timeline.run_phases" if "timeline" in buffers else "decode.run_phases"
        self.ops = plan.ops
        self._phases = self._upload(plan.ops, buffers)
        self._whole = self.launch(range(len(plan.ops)))

    def launch(self, span: range) -> Launch:
        """Of these phases."""
        g = self.geometry
        argument = abi.StepArgs(self.argument(self._phases, span))
        return Launch(self._kernel, g.blocks, abi.BLOCK_THREADS, g.shared_bytes, argument, cooperative=self._mega)

    @cached_property
    def _graph(self) -> Any:
        launches = [replace(self.launch(range(i, i + 1)), early=i > 0) for i in range(len(self.ops))]
        for launch, following in zip(launches, self.ops[1:], strict=False):
            launch.argument.step.prefetched_bytes = _PREFETCHED_BYTES * (following.kind in abi.PRODUCTS)
        return self.stream.capture(launches)

    def forward(self, tables: list[Any], rows: int) -> None:
        if self._mega:
            return self._launch_with(self._whole, *tables)
        write_table(self.stream, self.buffers["table"], *tables)
        self.stream.replay(self._graph)

    def sample(self, params: list[SampleParams]) -> None:
        if not params[0].is_argmax:  # the last phase has found the argmax
            super().sample(params)


class RowsStep(Step):
    """One pass over the weights for several rows, each with a copy of the hand-off buffers."""

    def __init__(self, stream: Stream, plan: Plan, geometry: Geometry, buffers: Buffers) -> None:
        sizes = token_sizes(plan, geometry)
        self.stride = lay_out(sizes)[1]
        self._common_bytes = lay_out(ROWS_SIZES)[1]
        own = carve(buffers["rows"], ROWS_SIZES) | carve(buffers["rows"].part(self._common_bytes), sizes)
        super().__init__(stream, plan, geometry, buffers | own)
        self._kernel = "timeline_rows.run_rows" if "timeline" in buffers else "rows.run_rows"
        self.ops = plan.forward
        self._replayer = Replayer(stream, plan, buffers)
        self._forward = self._launches(self.ops, self.buffers)
        self._heads: dict[Buffer, dict[int, Launch]] = {}

    def _launches(self, ops: list[Op], buffers: Buffers) -> dict[int, Launch]:
        """By their count of rows."""
        g = self.geometry
        phases = self._upload(ops, buffers)
        launch = partial(Launch, self._kernel, g.blocks, abi.THREADS + 32, g.shared_bytes, cooperative=True)
        return {
            rows: launch(
                abi.StepArgs(self.argument(phases, range(len(ops)), rows)),
                clears=buffers["rows"].part(0, self._common_bytes + rows * self.stride),
            )
            for rows in range(1, abi.STEP_ROWS + 1)
        }

    def forward(self, tables: list[Any], rows: int) -> None:
        self._launch_with(self._forward[rows], *tables)

    def keep_drafts(self, rows: int) -> None:
        self._replayer.keep_drafts(rows)

    def head(self, source: Buffer, gain: Buffer) -> dict[int, Launch]:
        """The model's head on a drafter's residuals. `gain` holds their norm's weights times the head's signs."""
        ops = [replace(self.plan.embed, input="source", gain="gain", tap=abi.NO_TAP), self.plan.head]
        if source not in self._heads:
            self._heads[source] = self._launches(ops, self.buffers | {"source": source, "gain": gain})
        return self._heads[source]
