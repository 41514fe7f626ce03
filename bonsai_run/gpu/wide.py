"""Steps of more than STEP_ROWS rows: a graph of `cuda/wide.cu`'s kernels for each of a few widths."""

from collections.abc import Iterator
from ctypes import sizeof
from typing import Any

from bonsai_run.gpu import abi, encode
from bonsai_run.gpu.abi import Buffer, Buffers, Card, Kind, Launch, ceil_div
from bonsai_run.gpu.fit import Geometry, lay_out, token_sizes
from bonsai_run.gpu.memory import Stream, carve
from bonsai_run.gpu.plan import Matrix, Op, Plan
from bonsai_run.gpu.step import Replayer, sample_launch, step_struct, write_table
from bonsai_run.options.sampling import SampleParams

WIDTHS = (16, 32, abi.WIDE_ROWS)
_PREFETCHED_STATE_BYTES = 170 << 10  # for each SM; more would crowd L2
_OP_SHARED_BYTES = abi.HEADER_BYTES + abi.MIXER_BYTES + abi.WIDE_ROWS * (sizeof(abi.Row) + 4)


def width_for(rows: int) -> int:
    return next((width for width in WIDTHS if width >= rows), WIDTHS[-1])


def _token_sizes(plan: Plan, geometry: Geometry) -> dict[str, int]:
    c = plan.config
    return token_sizes(plan, geometry) | {"runs": 4 * abi.SPLIT_RUNS * c.hidden, "queries": 2 * c.heads * c.head_size}


def wide_sizes(plan: Plan, geometry: Geometry, rows: int) -> dict[str, int]:
    return plan.log_sizes(rows) | {
        "of tokens": rows * lay_out(_token_sizes(plan, geometry))[1],
        "quantised": rows * abi.COLUMN_TOKEN_BYTES * max(matrix.columns for matrix in plan.products),
        "inverse_rms": 4 * rows,
        "lists": 2 * 4 * plan.config.vocabulary * rows,
        "delta phases": sizeof(abi.Phase) * len(plan.logs),
    }


def _product_launch(args: Any, layout: abi.Layout, card: Card) -> Launch:
    """Fills in the units and stages: see `cuda/wide/product.cuh`."""
    item_tokens = min(args.tokens, abi.ITEM_TOKENS)
    across = args.tokens // item_tokens
    items = ceil_div(args.matrix.tiles, abi.ITEM_TILES) * across
    shares = min(items, max(1, card.multiprocessors // args.runs))
    most = min(ceil_div(items, shares), abi.TEAM_ITEMS * abi.PRODUCT_WARPS // 4)

    def stage_bytes(unit_items: int) -> int:
        weights = ceil_div(unit_items + across - 1, across) * abi.ITEM_TILES * layout.chunk_bytes
        return ceil_div(args.tokens * abi.COLUMN_TOKEN_BYTES + weights, abi.STAGE_ALIGNMENT) * abi.STAGE_ALIGNMENT

    room, has_ring = card.shared_bytes - abi.RING_HEADER_BYTES, card.tier >= 80
    args.unit_items = next((own for own in range(most, 1, -1) if 2 * stage_bytes(own) <= room or not has_ring), 1)
    args.stage_bytes = stage_bytes(args.unit_items)
    args.stages = min(abi.MAX_STAGES, room // args.stage_bytes) if has_ring else 1
    threads = 32 * (abi.PRODUCT_WARPS + (abi.FEEDING_WARPS if has_ring else 0))
    shared_bytes = abi.RING_HEADER_BYTES + args.stages * args.stage_bytes if has_ring else 0
    kernel = f"wide.product_{item_tokens}_{layout.name}"
    return Launch(kernel, shares * args.runs, threads, shared_bytes, args, early=True)


class WideSteps:
    """It holds the VRAM for up to `rows` rows until it is closed. Row t leaves its logits at `logits(t)`."""

    def __init__(
        self, stream: Stream, plan: Plan, geometry: Geometry, buffers: Buffers, rows: int, headroom: int
    ) -> None:
        of_a_token, sizes = _token_sizes(plan, geometry), wide_sizes(plan, geometry, rows)
        self._stride = lay_out(of_a_token)[1]
        self.rows = rows
        self.memory = stream.allocate(lay_out(sizes)[1], headroom)
        own = carve(self.memory, sizes)
        self._buffers = buffers | own | carve(own["of tokens"], of_a_token)
        self._stream = stream
        self._plan = plan
        self._max_splits = geometry.max_splits
        self._replayer = Replayer(stream, plan, self._buffers)
        self._graphs: dict[tuple[int, bool], Any] = {}

    def _product(self, op: Op, following: Op, width: int) -> Launch:
        assert op.matrix
        buffers, is_split = self._buffers, op.kind == Kind.RESIDUAL
        args = abi.ProductArgs(encode.matrix(op.matrix, buffers), kind=op.kind, stride=self._stride)
        args.inputs = buffers["quantised"].address
        args.inverse_rms = buffers["inverse_rms"].address
        args.gain = encode.address(buffers, op.gain)
        args.output = buffers["runs" if is_split else op.output].address
        args.tokens = width
        args.runs = abi.SPLIT_RUNS if is_split else 1
        if following.kind == Kind.DELTA:
            args.tables = buffers["table"].address
            args.state = following.state
            args.state_bytes = 4 * self._plan.config.inner * abi.DELTA_SIZE
            args.prefetched_bytes = _PREFETCHED_STATE_BYTES * self._stream.device.card.multiprocessors
        return _product_launch(args, op.matrix.layout, self._stream.device.card)

    def launches(self, width: int, has_drafts: bool) -> Iterator[Launch]:
        c, buffers, resident = self._plan.config, self._buffers, self._stream.device.card.multiprocessors
        step = step_struct(self._plan, buffers, stride=self._stride, tokens=width, max_splits=self._max_splits)
        ops = self._plan.ops
        args = abi.WideArgs(step, encode.phase(self._plan.embed, buffers))

        def launch(
            kernel: str, blocks: int, threads: int = abi.THREADS, shared_bytes: int = _OP_SHARED_BYTES
        ) -> Launch:
            return Launch(f"wide.{kernel}", blocks, threads, shared_bytes, args, early=kernel != "embed_part")

        def is_quantised_early(reader: Matrix) -> bool:  # by `delta`, which neither rotates nor pads
            return not (has_drafts or reader.rotation or reader.width % abi.CHUNK_WIDTH)

        yield launch("embed_part", width * ceil_div(c.hidden, abi.THREADS))
        for before, op, following in zip(ops, ops[1:], ops[2:], strict=False):
            args = abi.WideArgs(step, encode.phase(op, buffers), args.phase)
            if op.kind == Kind.DELTA:
                if following.matrix and is_quantised_early(following.matrix):
                    args.reader = encode.matrix(following.matrix, buffers)
                yield launch("delta", width * c.value_heads, abi.DELTA_SIZE, abi.DEFERRING_SHARED_BYTES)
                if has_drafts:
                    yield launch("delta_of_drafts", resident)
            elif op.kind == Kind.ATTEND:
                args.phase.output = buffers["queries"].address
                yield launch("append", width * c.kv_heads)
                yield launch("attend_with_drafts" if has_drafts else "attend_splits", resident)
            elif op.kind == Kind.MERGE:
                yield launch("merge_splits", 2 * resident)
            elif before.output == "scaled":
                args.before.input = buffers["runs"].address
                yield launch("normalise", width)
            elif op.matrix and not (before.kind == Kind.DELTA and is_quantised_early(op.matrix)):
                yield launch("quantise_input", width * ceil_div(op.matrix.width, abi.MAX_HIDDEN))
            if op.gates:
                yield launch("dense_gates", width // abi.STEP_ROWS * 2 * c.value_heads)
            if op.matrix:
                yield self._product(op, following, width)

    def forward(self, tables: list[Any], rows: int) -> None:
        stream, width = self._stream, width_for(rows)
        kind = width, sum(table.rows.sequences for table in tables) < rows
        if kind not in self._graphs:
            self._graphs[kind] = stream.capture(list(self.launches(*kind)))
        write_table(stream, self._buffers["table"], *tables, count=width // abi.STEP_ROWS)
        stream.replay(self._graphs[kind])

    def logits(self, row: int = 0) -> Buffer:
        return Buffer(self._buffers["logits"].address + row * self._stride, 4 * self._plan.config.vocabulary)

    def sample(self, params: list[SampleParams]) -> None:
        vocabulary = self._plan.config.vocabulary
        self._stream.launch(sample_launch(self._buffers, vocabulary, self.logits(), len(params), stride=self._stride))

    def keep_drafts(self, rows: int) -> None:
        self._replayer.keep_drafts(width_for(rows))

    def close(self) -> None:
        self._stream.free(self.memory)
        while self._graphs:
            self._stream.disown(self._graphs.popitem()[1])
