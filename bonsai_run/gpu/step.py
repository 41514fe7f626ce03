"""Launches decode steps of up to STEP_ROWS rows.

The launches are made once, because all that changes from step to step goes through the table.
"""

from ctypes import sizeof
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from bonsai_run.engine import SampleParams
from bonsai_run.gpu import abi, encode
from bonsai_run.gpu.abi import Buffer, Buffers, Launch, OpKind
from bonsai_run.gpu.fit import ROWS_SIZES, Geometry, token_sizes, total_size
from bonsai_run.gpu.memory import Stream, carve
from bonsai_run.gpu.ops import Handoff, Op, with_shrinks
from bonsai_run.gpu.plan import Plan

_LIGHT_SAMPLE_THREADS = 256
_GRAPH_PREFETCH = 0.66  # In a graph, each kernel fills this fraction of L2 with the next matrix.
_GRAPH_SLOTS = 12  # A graph's ring starts empty in each kernel. 8 and 23 are 3% slower on an H100.


class StepForm(NamedTuple):
    """All that decides which kernels a step runs."""

    rows: int
    has_drafts: bool = False
    shares_keys: bool = False


def write_tables(stream: Stream, buffer: Buffer, *tables: Any, count: int = 1) -> None:
    """Writes step tables, and pads them with empty ones to `count`.

    They travel as a kernel's parameter, since a copy from the host stalls the stream for 15 µs.
    """
    padding = [abi.StepTable()] * (count - len(tables))
    for index, table in enumerate([*tables, *padding]):
        args = abi.SetTableArgs(table, buffer.address + index * sizeof(abi.StepTable))
        stream.launch(Launch("decode.set_table", 1, abi.THREADS, 0, args))


def sample_args(buffers: Buffers, vocabulary: int, logits: Buffer, **members: int) -> Any:
    table = buffers["table"].address
    lists = buffers["lists"].address
    return abi.SampleArgs(table, logits.address, lists, vocabulary=vocabulary, **members)


def sample_launch(args: Any, rows: int, threads: int = abi.SAMPLE_THREADS) -> Launch:
    return Launch("decode.sample", rows, threads, abi.SAMPLE_SHARED_BYTES, args, early=True)


class Replayer:
    """Applies the delta net's logged updates to recurrent state. `buffers` has the drafts' logs."""

    def __init__(self, stream: Stream, plan: Plan, buffers: Buffers) -> None:
        self._stream = stream
        self._buffers = buffers
        self._heads = plan.config.value_heads
        self._ops = [op for op in plan.ops if op.kind == OpKind.DELTA]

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
        """Applies the drafts that the last step accepted. It has logs for that many rows."""
        self._launch("rows.keep_drafts", abi.KeepArgs, self._buffers["table"].address, rows)

    def keep_deferred(self, row: Any) -> None:
        """Applies the updates that wide steps have deferred, for the sequence of an `abi.Row`."""
        self._launch("rows.keep_deferred", abi.DeferredArgs, row)


def step_struct(plan: Plan, buffers: Buffers, **values: int) -> Any:
    """Makes an `abi.Step`. Each pointer in it is set to the buffer of the same name."""
    step = encode.shape(plan, buffers, abi.Step)
    for name, _ in abi.Step._fields_:
        setattr(step, name, buffers[name].address if name in buffers else values.get(name, 0))
    return step


class NarrowStep:
    """What the steps of one row and of several rows have in common."""

    stride = 0  # The bytes from one row's hand-off buffers to the next row's.
    ops: list[Op]

    def __init__(self, stream: Stream, plan: Plan, geometry: Geometry, buffers: Buffers) -> None:
        self.stream = stream
        self.plan = plan
        self.geometry = geometry
        self.buffers = buffers
        args = sample_args(
            buffers,
            plan.config.vocabulary,
            self.logits(),
            stride=self.stride,
            blocks=geometry.blocks,
            candidates=buffers["candidates"].address,
        )
        self._sample_launch = cache(lambda rows, threads: sample_launch(args, rows, threads))

    def logits(self, row: int = 0) -> Buffer:
        address = self.buffers[Handoff.LOGITS].address + row * self.stride
        return Buffer(address, 4 * self.plan.config.vocabulary)

    def _is_light(self, params: SampleParams) -> bool:
        """Returns whether the head's candidates spare the sampler a pass over all the logits."""
        top_k = params.sampling.effective_top_k(self.plan.config.vocabulary)
        return params.uses_raw_logits and 2 * top_k <= self.geometry.blocks <= _LIGHT_SAMPLE_THREADS

    def sample(self, params: list[SampleParams]) -> None:
        threads = _LIGHT_SAMPLE_THREADS if all(map(self._is_light, params)) else abi.SAMPLE_THREADS
        self.stream.launch(self._sample_launch(len(params), threads))

    def _launch_with(self, launch: Launch, table: Any) -> None:
        launch.argument.table = table
        launch.argument.brings_table = True
        self.stream.launch(launch)

    def _upload(self, ops: list[Op], buffers: Buffers) -> Buffer:
        phases = encode.phases(ops, self.plan.config.vocabulary, self.geometry.blocks, buffers)
        return self.stream.upload(np.frombuffer(phases, np.uint8))

    def _args(self, phases: Buffer, span: range, tokens: int = 1, prefetched_bytes: int = 0) -> Any:
        step = step_struct(
            self.plan,
            self.buffers,
            phases=phases.address,
            first=span.start,
            last=span.stop,
            tokens=tokens,
            stride=self.stride,
            prefetched_bytes=prefetched_bytes,
            **vars(self.geometry),
        )
        return abi.StepArgs(step)


class OneRowStep(NarrowStep):
    """Runs one row: as one cooperative kernel with `mega`, or else as a graph of one per phase."""

    def __init__(
        self, stream: Stream, plan: Plan, geometry: Geometry, buffers: Buffers, mega: bool
    ) -> None:
        if not mega:
            geometry = replace(geometry, slots=min(geometry.slots, _GRAPH_SLOTS))
        super().__init__(stream, plan, geometry, buffers)
        self._mega = mega
        module = "adapted_decode" if plan.adapters else "decode"
        self._kernel = f"{'timeline' if 'timeline' in buffers else module}.run_phases"
        self.ops = plan.phases
        self._phases = self._upload(self.ops, buffers)
        self._whole = self.launch(range(len(self.ops)))

    def launch(self, span: range, prefetched_bytes: int = 0, early: bool = False) -> Launch:
        """Returns the launch that runs these phases."""
        return Launch(
            self._kernel,
            self.geometry.blocks,
            abi.BLOCK_THREADS,
            self.geometry.shared_bytes,
            self._args(self._phases, span, prefetched_bytes=prefetched_bytes),
            cooperative=self._mega,
            early=early,
        )

    @cached_property
    def _graph(self) -> Any:
        share = self.stream.device.card.l2_share(_GRAPH_PREFETCH)
        launches = []
        for index in range(len(self.ops)):
            matmul_follows = any(op.kind in abi.MATMULS for op in self.ops[index + 1 : index + 2])
            prefetched_bytes = share if matmul_follows else 0
            launches.append(self.launch(range(index, index + 1), prefetched_bytes, early=index > 0))
        return self.stream.capture(launches)

    def set_up(self, form: StepForm) -> None:
        """Does the work that only the first such step needs, so that it is not timed."""
        self.stream.device.kernel(self._kernel)
        if not self._mega:
            self._graph  # noqa: B018

    def forward(self, tables: list[Any], form: StepForm) -> None:
        if self._mega:
            self._launch_with(self._whole, *tables)
        else:
            write_tables(self.stream, self.buffers["table"], *tables)
            self.stream.replay(self._graph)

    def sample(self, params: list[SampleParams]) -> None:
        if not params[0].is_argmax:  # The last phase has already found the argmax.
            super().sample(params)


class RowsStep(NarrowStep):
    """Runs several rows in one pass over the weights. Each has a copy of the hand-off buffers."""

    def __init__(self, stream: Stream, plan: Plan, geometry: Geometry, buffers: Buffers) -> None:
        sizes = token_sizes(plan, geometry)
        self.stride = total_size(sizes)
        self._common_bytes = total_size(ROWS_SIZES)
        common = carve(buffers["rows"], ROWS_SIZES)
        first_row = carve(buffers["rows"].part(self._common_bytes), sizes)
        super().__init__(stream, plan, geometry, buffers | common | first_row)
        module = "adapted_rows" if plan.adapters else "rows"
        self._kernel = f"{'timeline_rows' if 'timeline' in buffers else module}.run_rows"
        self.ops = with_shrinks(plan.forward)
        self._replayer = Replayer(stream, plan, buffers)
        self._forward = self._launches(self.ops, self.buffers)
        self._heads: dict[Buffer, dict[int, Launch]] = {}

    def _launches(self, ops: list[Op], buffers: Buffers) -> dict[int, Launch]:
        """Returns the launch that runs these ops, for each number of rows."""
        phases = self._upload(ops, buffers)
        return {
            rows: Launch(
                self._kernel,
                self.geometry.blocks,
                abi.THREADS + 32,
                self.geometry.shared_bytes,
                self._args(phases, range(len(ops)), rows),
                cooperative=True,
                clears=buffers["rows"].part(0, self._common_bytes + rows * self.stride),
            )
            for rows in range(1, abi.STEP_ROWS + 1)
        }

    def set_up(self, form: StepForm) -> None:
        self.stream.device.kernel(self._kernel)

    def forward(self, tables: list[Any], form: StepForm) -> None:
        self._launch_with(self._forward[form.rows], *tables)

    def keep_drafts(self, rows: int) -> None:
        self._replayer.keep_drafts(rows)

    def head(self, source: Buffer, gain: Buffer, rows: int) -> Launch:
        """Returns the launch that runs the model's head on a drafter's residuals.

        `gain` holds the weights of their norm, times the signs of the head's rotation.
        """
        if source not in self._heads:
            load = replace(self.plan.embed, input="source", gain="gain", hidden_state=abi.NOT_SAVED)
            buffers = self.buffers | {"source": source, "gain": gain}
            self._heads[source] = self._launches(with_shrinks([load, self.plan.head]), buffers)
        return self._heads[source][rows]
