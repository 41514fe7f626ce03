"""The launches that take a pass of prompts' tokens through a plan's ops. Needs no GPU."""

import math
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from bonsai_run.gpu import abi, encode
from bonsai_run.gpu.abi import Buffers, Card, Kind, Launch, Source, ceil_div
from bonsai_run.gpu.fit import PASS_SHARES
from bonsai_run.gpu.plan import Layers, Matrix, Op, Plan

_SOURCES = {Kind.SWIGLU: Source.FROM_GATED, Kind.MERGE: Source.FROM_ATTENTION, Kind.DELTA: Source.FROM_DELTA}


def _block_tokens(tokens: int, card: Card) -> int:
    return abi.FEW_TOKENS if 2 * tokens <= card.tiling.matmul_tokens else card.tiling.matmul_tokens


def _twins(block: int, card: Card) -> int:
    """How many blocks run side by side: see `Unit` in `cuda/prompt/matmul.cuh`."""
    return 2 if card.tier >= 90 and block > abi.FEW_TOKENS else 1


def _units(rows: int, tokens: int, block: int, card: Card) -> int:
    twins = _twins(block, card)
    return ceil_div(ceil_div(rows, card.tiling.matmul_rows) * ceil_div(tokens, block), twins) * twins


def _most_blocks(block: int, card: Card) -> int:
    twins = _twins(block, card)
    return max(1, card.multiprocessors // twins) * twins


class Sharing(NamedTuple):
    """See `Unit` in `cuda/prompt/matmul.cuh`."""

    cost: float  # in chunks: a unit's start and end are worth about one, and adding up a share a little
    shares: int
    whole_tokens: int = 0


@cache
def _best_sharing(rows: int, columns: int, segments: int, tokens: int, card: Card) -> Sharing:
    def cost(whole_tokens: int, shared_tokens: int) -> float:
        """Blocks take turns at the units, so the first has the most of both kinds."""
        whole, shared = (_units(rows, own, block, card) for own in (whole_tokens, shared_tokens))
        waves = ceil_div(whole, _most_blocks(block, card))
        more = ceil_div(whole + shared * segments, _most_blocks(block, card)) - waves
        adding = segments * 0.6 * shared_tokens / abi.PREFILL_TOKENS
        return waves * (columns + 0.5 + 0.2 * segments) + more * (ceil_div(columns, segments) + 0.7) + adding

    block = _block_tokens(tokens, card)
    room = PASS_SHARES * (abi.PREFILL_TOKENS if tokens <= abi.PREFILL_TOKENS else abi.LONG_PASS_TOKENS)
    cuts = range(0, tokens, block) if block > abi.FEW_TOKENS else [0]
    apart = (Sharing(cost(at, tokens - at), segments, at) for at in cuts if at + (tokens - at) * segments <= room)
    return min([Sharing(cost(tokens, 0), 1), *apart])


@cache
def choose_segments(rows: int, columns: int, card: Card) -> int:
    """Into how many parts to cut a product's inputs, so that both short and long prompts fill the card."""

    def cost(segments: int) -> float:
        lengths = (abi.FEW_TOKENS, abi.PREFILL_TOKENS, abi.LONG_PASS_TOKENS)
        return math.prod(_best_sharing(rows, columns, segments, tokens, card).cost for tokens in lengths)

    return min(range(1, min(columns, 8) + 1), key=cost)


class Pending(NamedTuple):
    """An op's result, and what is left to do to it before a product reads it."""

    source: Source
    gain: str = ""
    regroup: bool = False
    tap: int = abi.NO_TAP


class Pass:
    """Gathers the `launches` that run ops on `tokens` tokens, in up to that many `passages`.

    Each passage starts `offset` past its row. The launches find the rows in the tables, so they can be reused.
    """

    def __init__(
        self, layers: Layers, card: Card, buffers: Buffers, tokens: int, passages: int = 1, offset: int = 0
    ) -> None:
        self.launches: list[Launch] = []
        self.tokens = tokens
        self.offset = offset
        self._passages = abi.Passages(buffers["table"].address, passages, tokens)
        self.pending = Pending(Source.FROM_RESIDUAL)
        self.stride = 0  # floats for each token in `wide`
        self.shares = 0  # in `parts`, that the residuals have yet to take in
        self._whole_tokens = 0  # that have none of those
        self._layers = layers
        self._card = card
        self._buffers = buffers
        self._shape = encode.shape(layers, buffers)

    def at(self, name: str) -> int:
        return self._buffers[name].address

    def add(self, kernel: str, blocks: int, threads: int, shared_bytes: int, args: Any) -> None:
        self.launches.append(Launch(kernel, blocks, threads, shared_bytes, args, early=bool(self.launches)))

    def _on_tokens(self, struct: Any, **members: Any) -> Any:
        return struct(self._shape, self._passages, self.at("wide"), self.stride, self.tokens, **members)

    def _count(self, total: int, size: int) -> int:
        """The most items of that size that the passages may have between them."""
        return ceil_div(total, size) + int(self._passages.count) - 1

    def embed(self, matrix: Any, signs: int | None, output: int, stride: int, offset: int, tokens: int) -> None:
        args = abi.EmbedArgs(matrix, signs, self._passages, output, stride, self.offset + offset)
        self.add("prefill.embed_tokens", tokens, abi.THREADS, 4 * matrix.width, args)

    def prepare(self, op: Op, first: int, count: int) -> None:
        """Turns what is pending into the input of a product."""
        assert op.matrix
        args = self._on_tokens(abi.PrepareArgs, matrix=encode.matrix(op.matrix, self._buffers), first=first)
        for name in ("inputs", "token_scales", "residuals", "parts"):
            setattr(args, name, self.at(name))
        args.source, gain, args.regroup, args.tap = self.pending
        args.gain = encode.address(self._buffers, gain)
        args.normed = self.at("mixer") if op.gates else None
        args.is_folded = f"steps {op.matrix.name}" in self._buffers
        if args.source == Source.FROM_RESIDUAL:
            args.shares, self.shares = self.shares, 0
            args.whole_tokens, self._whole_tokens = self._whole_tokens, 0
        shared_bytes = abi.PREPARE_HEADER_BYTES + 2 * op.matrix.columns * abi.CHUNK_WIDTH
        self.add("prefill.prepare", count, abi.PREPARE_THREADS, shared_bytes, args)

    def _segments(self, rows: int, columns: int) -> int:
        return choose_segments(rows, columns, self._card)

    def _matmul(self, matrix: Matrix, args: Any) -> None:
        card, tiling, width = self._card, self._card.tiling, _block_tokens(args.tokens, self._card)
        shared_bytes = tiling.stage_bytes(width)
        if args.segments > args.shares or args.whole_tokens:
            with_totals = shared_bytes + 4 * width * tiling.matmul_rows
            if with_totals <= card.shared_bytes:
                shared_bytes = with_totals
            else:
                args.totals = self.at("mixer")
        kind = "few" if width == abi.FEW_TOKENS else "many"
        if steps := self._buffers.get(f"steps {matrix.name}"):
            args.row_steps = steps.address
            kind += "_folded"
        units = _units(matrix.tiles * abi.TILE_ROWS, args.tokens, width, card)
        blocks = min(units * args.shares, _most_blocks(width, card))
        threads = 32 * (tiling.matmul_warps + (card.tier >= 90))  # Hopper has one more warp, which copies
        self.add(f"prefill.matmul_{kind}_{matrix.layout.name}", blocks, threads, shared_bytes, args)

    def product(self, op: Op, first: int = 0, count: int = 0, output: str = "wide") -> None:
        """On `count` tokens from `first`, or on all. A residual product leaves shares of its own in `parts`."""
        assert op.matrix
        c, rows, count = self._layers.config, op.matrix.tiles * abi.TILE_ROWS, count or self.tokens
        self.prepare(op, first, count)
        args = abi.MatmulArgs(encode.matrix(op.matrix, self._buffers), self.at("inputs"), self.at("token_scales"))
        args.tokens = count
        args.segments = args.shares = 1
        args.is_swiglu = op.kind == Kind.SWIGLU
        if op.kind == Kind.RESIDUAL:
            args.output, args.stride = self.at("parts"), rows
            args.segments = self._segments(rows, op.matrix.columns)
            sharing = _best_sharing(rows, op.matrix.columns, args.segments, count, self._card)
            args.shares, self.shares = sharing.shares, 0 if sharing.shares == 1 else sharing.shares
            args.whole_tokens = self._whole_tokens = sharing.whole_tokens
            args.residuals = self.at("residuals")  # wherever a sum is whole, which spares a trip through `parts`
        else:
            args.output = self.at(output)
            args.stride = self.stride = c.feed_forward if args.is_swiglu else self._layers.handoffs[op.output] // 4
        self._matmul(op.matrix, args)
        if op.gates:
            gates = self._on_tokens(abi.GatesArgs, weights=self.at(op.gates), normed=self.at("mixer"))
            blocks = ceil_div(count, abi.GATE_TOKENS) * ceil_div(2 * c.value_heads, 16)
            self.add("prefill.dense_gates", blocks, abi.THREADS, 4 * abi.WARPS * abi.THREADS, gates)

    def attention(self, op: Op, window: int = 0, only_append: bool = False) -> None:
        """Appends the tokens to the KV cache, then attends, with blocks small enough to fill the card."""
        c, tiling = self._layers.config, self._card.tiling
        queries = self.tokens * c.heads // c.kv_heads
        most_blocks = max(1, self._card.multiprocessors // c.kv_heads)
        args = self._on_tokens(abi.AttentionArgs, layer=encode.attention_layer(op, self._buffers), window=window)
        args.queries, args.output, args.offset = self.at("mixer"), self.at("parts"), self.offset
        args.block_queries = min(tiling.flash_queries, 16 * ceil_div(queries, 16 * most_blocks))
        heads = self.tokens * (c.heads + 2 * c.kv_heads)
        self.add("prefill.append", ceil_div(heads, abi.SMALL_WARPS), 32 * abi.SMALL_WARPS, 0, args)
        if not only_append:
            blocks = c.kv_heads * self._count(queries, args.block_queries)
            self.add(f"prefill.flash_{c.head_size}", blocks, abi.FLASH_THREADS, tiling.flash_bytes(c.head_size), args)

    def _delta_rule(self, op: Op) -> None:
        c, layer = self._layers.config, encode.delta_layer(op, self._buffers)
        args = self._on_tokens(abi.DeltaArgs, layer=layer, spans=self.at("mixer"), output=self.at("parts"))
        blocks = self._count(self.tokens, abi.DELTA_SPAN) * c.key_heads
        warps = min(abi.SPAN_WARPS, 2 + c.value_heads // c.key_heads)
        self.add("prefill.spans", blocks, 32 * warps, abi.SPAN_SHARED_BYTES, args)
        blocks = self._passages.count * c.inner // abi.RECUR_ROWS
        self.add("prefill.recur", blocks, 2 * abi.RECUR_ROWS, abi.RECUR_SHARED_BYTES, args)

    def run(self, op: Op, window: int = 0) -> None:
        if op.kind in abi.PRODUCTS:
            self.product(op)
        elif op.kind == Kind.EMBED and op.matrix:
            matrix, signs = encode.matrix(op.matrix, self._buffers), encode.address(self._buffers, op.signs)
            self.embed(matrix, signs, self.at("residuals"), op.matrix.width, 0, self.tokens)
        elif op.kind == Kind.DELTA:
            self._delta_rule(op)
        elif op.kind == Kind.ATTEND:
            self.attention(op, window)
        self.pending = Pending(_SOURCES.get(op.kind, Source.FROM_RESIDUAL), op.gain, op.regroup, op.tap)


def _cut(plan: Plan) -> int:
    """No later token reads the last feed-forward, so its two ops go with the head, unless it is tapped."""
    return len(plan.layers) - (2 if plan.layers[-1].tap == abi.NO_TAP else 0)


def body_launches(plan: Plan, card: Card, buffers: Buffers, cut: int, tokens: int, passages: int = 1) -> list[Launch]:
    """They leave the residuals after that many of the layers' ops."""
    own = Pass(plan, card, buffers, tokens, passages)
    for op in (plan.embed, *plan.layers[:cut]):
        own.run(op)
    own.prepare([*plan.layers, plan.head][cut], 0, tokens)  # which adds the last product's shares
    return own.launches


def head_launches(
    plan: Plan, card: Card, buffers: Buffers, cut: int, first: int, count: int, passages: int = 1
) -> list[Launch]:
    """They take up to FEW_TOKENS of those residuals to their logits, in `wide`. `first` may be LAST_TOKENS."""
    choosing = Pass(plan, card, buffers, count, passages)
    choosing.pending = Pending(Source.FROM_RESIDUAL, plan.layers[cut - 1].gain)
    op, *later = [*plan.layers[cut:], plan.head]
    choosing.product(op, first)
    choosing.launches[0].argument.chosen = buffers["chosen"].address
    own = Pass(plan, card, buffers | {"residuals": buffers["chosen"]}, count)
    own.launches, own.stride = choosing.launches, choosing.stride
    own.pending = Pending(Source.FROM_GATED, op.gain)
    for op in later:
        own.run(op)
    return own.launches


class Passes:
    """The launches of all passes of up to `tokens`, which have their scratch among these buffers."""

    def __init__(self, plan: Plan, card: Card, buffers: Buffers, tokens: int) -> None:
        self.buffers = buffers
        self.tokens = tokens
        self._card = card
        self._body = lru_cache(32)(partial(body_launches, plan, card, buffers, _cut(plan)))
        self.head = lru_cache(64)(partial(head_launches, plan, card, buffers, _cut(plan)))

    def body(self, tokens: int, passages: int = 1) -> list[Launch]:
        """Several passages are padded as their products would be anyway, so that few lists of launches serve all."""
        if passages == 1:
            return self._body(tokens)
        block = _block_tokens(tokens, self._card)
        return self._body(ceil_div(tokens, block) * block, padded_passages(passages))


def padded_passages(count: int) -> int:
    """Those that fill a whole number of tables."""
    return ceil_div(count, abi.STEP_ROWS) * abi.STEP_ROWS
