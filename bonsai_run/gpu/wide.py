"""Launches steps of more than STEP_ROWS rows, as a graph of `cuda/wide.cu` for each width."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bonsai_run.engine import SampleParams
from bonsai_run.gpu import abi, encode
from bonsai_run.gpu.abi import Buffer, Buffers, Card, Launch, OpKind, ceil_div
from bonsai_run.gpu.fit import Geometry, total_size, wide_sizes, wide_token_sizes, width_for
from bonsai_run.gpu.memory import Stream, carve
from bonsai_run.gpu.ops import Handoff, Op
from bonsai_run.gpu.plan import Plan
from bonsai_run.gpu.step import (
    Replayer,
    StepForm,
    sample_args,
    sample_launch,
    step_struct,
    write_tables,
)

_STATE_PREFETCH = 0.44  # The matmul before a delta rule fills this fraction of L2 with its state.
_CACHE_PREFETCH = 0.26  # Attention prefetches only if that fills at most this fraction of L2.


def _matmul_launch(args: Any, layout: abi.Layout, card: Card) -> Launch:
    """Chooses a matmul's units and stages, and returns its launch. See `cuda/wide/matmul.cuh`."""
    # As `has_paired_inputs` in cuda/weights/layouts.cuh.
    is_ternary = layout in (abi.TERNARY, abi.COMPACT)
    is_paired = card.tier >= abi.PAIRING_TIER and args.matrix.rotation and is_ternary
    item_tokens = min(args.tokens, abi.ITEM_TOKENS)
    items_across = args.tokens // item_tokens
    items = ceil_div(args.matrix.tiles, abi.ITEM_TILES) * items_across
    slice_blocks = min(items, max(1, card.multiprocessors // args.k_slices))
    room = card.shared_bytes - abi.RING_HEADER_BYTES
    has_ring = card.tier >= 80

    def stage_bytes(unit_items: int) -> int:
        tiles = ceil_div(unit_items + items_across - 1, items_across) * abi.ITEM_TILES
        size = args.tokens * abi.COLUMN_TOKEN_BYTES + tiles * layout.chunk_bytes
        return ceil_div(size, abi.STAGE_ALIGNMENT) * abi.STAGE_ALIGNMENT

    unit_items = min(ceil_div(items, slice_blocks), abi.TEAM_ITEMS * abi.WIDE_MATMUL_WARPS // 4)
    while has_ring and unit_items > 1 and 2 * stage_bytes(unit_items) > room:
        unit_items -= 1
    args.unit_items = unit_items
    args.stage_bytes = stage_bytes(unit_items)
    args.stages = min(abi.MAX_STAGES, room // args.stage_bytes) if has_ring else 1
    threads = 32 * (abi.WIDE_MATMUL_WARPS + (abi.FEEDING_WARPS if has_ring else 0))
    shared_bytes = abi.RING_HEADER_BYTES + args.stages * args.stage_bytes if has_ring else 0
    kernel = f"wide.matmul_{item_tokens}_{'Paired' if is_paired else ''}{layout.name}"
    return Launch(kernel, slice_blocks * args.k_slices, threads, shared_bytes, args, early=True)


def _op_launch(kernel: str, blocks: int, args: Any, early: bool = True) -> Launch:
    return Launch(f"wide.{kernel}", blocks, abi.THREADS, abi.WIDE_OP_BYTES, args, early=early)


def _cache_stages(plan: Plan, card: Card) -> int:
    """Returns how many stages of 32 keys or values each duo of warps asks L2 for at once.

    More than one would be slower on an H100.
    """
    token_bytes = max(sum(kind.widths(plan.config.head_size)) for kind in plan.kv)
    return min(1, card.l2_share(_CACHE_PREFETCH) // (abi.DUOS * 32 * token_bytes))


def _attention_launch(form: StepForm, blocks: int, args: Any) -> Launch:
    if form.shares_keys:
        shared_bytes = abi.WIDE_OP_BYTES + abi.TEAM_SCRATCH_BYTES
        return Launch("wide.attend_shared", blocks, abi.THREADS, shared_bytes, args, early=True)
    threads = 64 * abi.DUOS
    return Launch("wide.attend_splits", blocks, threads, abi.WIDE_ATTENTION_BYTES, args, early=True)


def _padded(form: StepForm) -> StepForm:
    return form._replace(rows=width_for(form.rows))


def _is_quantised_by_delta(op: Op, has_drafts: bool) -> bool:
    """Returns whether the `delta` kernel can quantise an op's input.

    It cannot rotate or pad, and it then leaves no input for an adapter.
    """
    assert op.matrix
    return not (has_drafts or op.adapter or op.matrix.rotation or op.matrix.width % abi.CHUNK_WIDTH)


class WideSteps:
    """Runs steps of up to `rows` rows, and holds the VRAM for them until it is closed."""

    def __init__(
        self,
        stream: Stream,
        plan: Plan,
        geometry: Geometry,
        buffers: Buffers,
        rows: int,
        headroom: int,
    ) -> None:
        one_token = wide_token_sizes(plan, geometry)
        sizes = wide_sizes(plan, geometry, rows)
        self.rows = rows
        self.memory = stream.allocate(total_size(sizes), headroom)
        allocated = carve(self.memory, sizes)
        self._buffers = buffers | allocated | carve(allocated["handoffs"], one_token)
        self._stride = total_size(one_token)
        self._stream = stream
        self._card = stream.device.card
        self._plan = plan
        self._max_splits = geometry.max_splits
        self._replayer = Replayer(stream, plan, self._buffers)
        self._graphs: dict[StepForm, Any] = {}

    def _matmul(self, op: Op, following: Op, width: int) -> Launch:
        assert op.matrix
        buffers = self._buffers
        is_split = op.kind == OpKind.RESIDUAL
        args = abi.WideMatmulArgs(
            matrix=encode.matrix(op.matrix, buffers),
            inputs=buffers["quantised"].address,
            inverse_rms=buffers["inverse_rms"].address,
            gain=encode.address(buffers, op.gain),
            output=buffers["sums" if is_split or op.adapter else op.output].address,
            kind=OpKind.LOGITS if op.adapter and not is_split else op.kind,  # That kind is bare.
            stride=self._stride,
            tokens=width,
            k_slices=abi.K_SLICES if is_split else 1,
        )
        if following.kind == OpKind.DELTA:
            args.tables = buffers["table"].address
            args.state = following.state
            args.state_bytes = 4 * self._plan.config.inner * abi.DELTA_SIZE
            args.prefetched_bytes = (
                self._card.l2_share(_STATE_PREFETCH) * self._card.multiprocessors
            )
        return _matmul_launch(args, op.matrix.layout, self._card)

    def _expansion(self, args: Any) -> Launch:
        """Returns the launch that adds an adapter's part to a matmul's sums, and finishes them."""
        args = abi.WideArgs(args.step, args.phase)
        args.phase.input = self._buffers["sums"].address
        threads = 4 * ceil_div(args.phase.matrix.tiles, 2)
        blocks = ceil_div(threads, abi.EXPAND_THREADS) * (args.step.tokens // abi.EXPAND_TOKENS)
        return Launch("wide.expand_and_finish", blocks, abi.EXPAND_THREADS, 0, args, early=True)

    def _op_launches(
        self, args: Any, before: Op, op: Op, following: Op, form: StepForm
    ) -> Iterator[Launch]:
        """Yields the launches of one op, given the `abi.WideArgs` of it and the op before."""
        config = self._plan.config
        width, has_drafts = form.rows, form.has_drafts
        resident = self._card.multiprocessors
        if op.kind == OpKind.DELTA:
            if following.matrix and _is_quantised_by_delta(following, has_drafts):
                args.reader = encode.matrix(following.matrix, self._buffers)
            blocks = width * config.value_heads
            yield Launch(
                "wide.delta", blocks, abi.DELTA_SIZE, abi.DEFERRING_SHARED_BYTES, args, early=True
            )
            if has_drafts:
                yield _op_launch("delta_of_drafts", resident, args)
        elif op.kind == OpKind.ATTEND:
            args.phase.output = self._buffers["queries"].address
            yield _op_launch("append", width * config.kv_heads, args)
            yield _attention_launch(form, resident, args)
        elif op.kind == OpKind.MERGE:
            blocks = width * ceil_div(config.heads * config.head_size, 8 * abi.MERGE_THREADS)
            yield replace(_op_launch("merge_splits", blocks, args), threads=abi.MERGE_THREADS)
        else:
            assert op.matrix
            if before.writes_residual:
                args.before.input = self._buffers["sums"].address
                yield _op_launch("normalise", width, args)
            elif not (before.kind == OpKind.DELTA and _is_quantised_by_delta(op, has_drafts)):
                parts = ceil_div(op.matrix.width, abi.MAX_HIDDEN)
                yield _op_launch("quantise_input", width * parts, args)
            if op.gates:
                blocks = abi.GATE_PARTS * ceil_div(2 * config.value_heads, abi.BLOCK_GATES)
                yield _op_launch("dense_gates", blocks, args)
            if op.adapter:
                blocks = (width // abi.SHRINK_TOKENS) * (op.adapter.rows // abi.SHRINK_ROWS)
                yield _op_launch("shrink_input", blocks, args)
            yield self._matmul(op, following, width)
            if op.adapter:
                yield self._expansion(args)

    def launches(self, form: StepForm) -> Iterator[Launch]:
        """Yields the launches of a step whose rows are one of `fit.WIDTHS`."""
        width = form.rows
        plan = self._plan
        buffers = self._buffers
        step = step_struct(
            plan,
            buffers,
            stride=self._stride,
            tokens=width,
            max_splits=self._max_splits,
            in_flight=_cache_stages(plan, self._card),
        )
        args = abi.WideArgs(step, encode.phase(plan.embed, buffers))
        yield _op_launch(
            "embed_part", width * ceil_div(plan.config.hidden, abi.THREADS), args, early=False
        )
        for before, op, following in zip(plan.ops, plan.ops[1:], plan.ops[2:], strict=False):
            args = abi.WideArgs(step, phase=encode.phase(op, buffers), before=args.phase)
            yield from self._op_launches(args, before, op, following, form)

    def set_up(self, form: StepForm) -> None:
        form = _padded(form)
        if form not in self._graphs:
            self._graphs[form] = self._stream.capture(list(self.launches(form)))

    def forward(self, tables: list[Any], form: StepForm) -> None:
        form = _padded(form)
        count = form.rows // abi.STEP_ROWS
        write_tables(self._stream, self._buffers["table"], *tables, count=count)
        self._stream.replay(self._graphs[form])

    def logits(self, row: int = 0) -> Buffer:
        address = self._buffers[Handoff.LOGITS].address + row * self._stride
        return Buffer(address, 4 * self._plan.config.vocabulary)

    def sample(self, params: list[SampleParams]) -> None:
        vocabulary = self._plan.config.vocabulary
        args = sample_args(self._buffers, vocabulary, self.logits(), stride=self._stride)
        self._stream.launch(sample_launch(args, len(params)))

    def keep_drafts(self, rows: int) -> None:
        self._replayer.keep_drafts(width_for(rows))

    def close(self) -> None:
        self._stream.free(self.memory)
        while self._graphs:
            self._stream.release(self._graphs.popitem()[1])
