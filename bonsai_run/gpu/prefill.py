"""The launches that take up to PREFILL_TOKENS of a prompt through a plan. Needs no GPU."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Buffer, Card, Kind, Launch, ceil_div
from bonsai_run.gpu.fit import PART_TOKENS
from bonsai_run.gpu.plan import Op, Plan

_SCRATCH = ("residuals", "wide", "parts", "mixer", "tiles", "token_scales")


def _block_tokens(tokens: int, card: Card) -> int:
    return abi.FEW_TOKENS if 2 * tokens <= card.tiling.matmul_tokens else card.tiling.matmul_tokens


def _units(rows: int, tokens: int, card: Card) -> int:
    return ceil_div(rows, card.tiling.matmul_rows) * ceil_div(tokens, _block_tokens(tokens, card))


def _best_sharing(rows: int, columns: int, segments: int, tokens: int, card: Card) -> tuple[float, int]:
    """The cost and the shares of the cheaper way: a block to each segment, or a block to all of them.

    The cost counts chunks: a unit's start and end are worth about one, and adding up a share a little.
    """
    units = _units(rows, tokens, card)
    adding = segments * 0.6 * tokens / abi.PREFILL_TOKENS
    resident = card.multiprocessors
    together = ceil_div(units, resident) * (columns + 0.5 + 0.2 * segments), 1
    apart = ceil_div(units * segments, resident) * (ceil_div(columns, segments) + 0.7) + adding, segments
    return min(together, apart) if tokens * segments <= PART_TOKENS else together


@cache
def choose_segments(rows: int, columns: int, card: Card) -> int:
    """Into how many parts to cut a product's inputs, so that both short and long prompts fill the card."""

    def cost(segments: int) -> float:
        lengths = (abi.FEW_TOKENS, abi.PREFILL_TOKENS, abi.PREFILL_TOKENS)
        return math.prod(_best_sharing(rows, columns, segments, tokens, card)[0] for tokens in lengths)

    return min(range(1, min(columns, 8) + 1), key=cost)


def _by_warps(kernel: str, warps: int, job: Any) -> Launch:
    return Launch(f"prefill.{kernel}", ceil_div(warps, abi.SMALL_WARPS), 32 * abi.SMALL_WARPS, 0, job)


def embed_launch(job: Any) -> Launch:
    return Launch("prefill.embed_tokens", job.tokens, abi.THREADS, 4 * job.step.hidden, job)


def attention_launches(job: Any, card: Card) -> list[Launch]:
    """Appends the tokens' heads to the cache, then attends, with blocks small enough to fill the card."""
    step, tiling = job.step, card.tiling
    rows = job.tokens * step.heads // step.kv_heads
    most_blocks = max(1, card.multiprocessors // step.kv_heads)
    job.block_rows = min(tiling.flash_rows, 16 * ceil_div(rows, 16 * most_blocks))
    blocks = step.kv_heads * ceil_div(rows, job.block_rows)
    return [
        _by_warps("append", job.tokens * (step.heads + 2 * step.kv_heads), job),
        Launch(f"prefill.flash_{step.head_size}", blocks, abi.FLASH_THREADS, tiling.flash_bytes(step.head_size), job),
    ]


def measuring_launches(plan: Plan, buffers: dict[str, Buffer]) -> Iterator[Launch]:
    """They find the steps of the folded matrices' rows, once the weights are up."""
    for matrix in plan.products:
        if steps := buffers.get(f"steps {matrix.name}"):
            phase = abi.Phase(buffers[matrix.name].address, rows=matrix.tiles * abi.TILE_ROWS, columns=matrix.columns)
            job = abi.Prefill(phase=phase, row_steps=steps.address)
            yield _by_warps(f"measure_rows_{matrix.layout.name}", matrix.tiles, job)


class Prefill:
    """The launches for that many `tokens`. They find their sequence in the table, so they can be reused."""

    def __init__(
        self, plan: Plan, card: Card, step: Any, phases: list[Any], buffers: dict[str, Buffer], tokens: int
    ) -> None:
        self._plan = plan
        self._card = card
        self._tokens = tokens
        self._phases = phases
        self._step, self._buffers = step, buffers
        self._scratch = [buffers[name].address for name in _SCRATCH]
        self._shares, self._stride = 0, 0
        self._head = len(plan.ops) - 2
        self.body = [replace(launch, early=i > 0) for i in range(self._head) for launch in self._launches(i)]
        self.body.append(self._prepare(self._head, 0, tokens))  # completes the residuals
        self._shares, self._stride = 0, plan.handoffs["logits"] // 4

    def head(self, first: int, count: int) -> list[Launch]:
        """Leaves the logits of up to FEW_TOKENS of the tokens in `wide`."""
        prepare = self._prepare(self._head, first, count)
        prepare.argument.phase.tap = abi.NO_TAP  # the body has left it
        return [prepare, self._matmul(self._head, count)]

    def _argument(self, index: int) -> Any:
        job = abi.Prefill(self._step, self._phases[index], *self._scratch)
        job.tokens = self._tokens
        job.stride = self._stride
        job.shares = self._shares
        if (matrix := self._plan.ops[index].matrix) and (steps := self._buffers.get(f"steps {matrix.name}")):
            job.row_steps = steps.address
        return job

    def _prepare(self, index: int, first: int, count: int) -> Launch:
        """Finishes what the op before `index` computed, for the product at `index`."""
        ops, before = self._plan.ops, self._phases[index - 1]
        job = self._argument(index)
        job.first = first
        job.source = Kind.RESIDUAL if before.kind == Kind.EMBED else before.kind
        job.keep_normed = bool(ops[index].constants)
        job.phase.gain = before.gain
        job.phase.regroup = before.regroup
        job.phase.tap = before.tap
        shared_bytes = abi.PREPARE_HEADER_BYTES + 2 * job.phase.columns * abi.CHUNK_WIDTH
        return Launch("prefill.prepare", count, abi.PREPARE_THREADS, shared_bytes, job)

    def _matmul(self, index: int, tokens: int) -> Launch:
        op = self._plan.ops[index]
        card = self._card
        tiling = card.tiling
        assert op.matrix
        job = self._argument(index)
        rows = op.matrix.tiles * abi.TILE_ROWS
        width = _block_tokens(tokens, card)
        job.tokens = tokens
        job.segments = 1
        job.shares = 1
        job.phase.rows = rows
        if op.kind == Kind.RESIDUAL:
            job.segments = choose_segments(rows, op.matrix.columns, card)
            job.shares = self._shares = _best_sharing(rows, op.matrix.columns, job.segments, tokens, card)[1]
        shared_bytes = tiling.stage_bytes(width)
        if job.segments > job.shares:
            with_totals = shared_bytes + 4 * width * tiling.matmul_rows
            if with_totals <= card.shared_bytes:
                shared_bytes = with_totals
            else:
                job.totals = job.mixer
        kind = "few" if width == abi.FEW_TOKENS else "many"
        if job.row_steps:
            kind += "_folded"
        blocks = min(_units(rows, tokens, card) * job.shares, card.multiprocessors)
        threads = 32 * (tiling.matmul_warps + (card.tier >= 90))  # there one more warp copies
        return Launch(f"prefill.matmul_{kind}_{op.matrix.layout.name}", blocks, threads, shared_bytes, job)

    def _launches(self, index: int) -> Iterator[Launch]:
        op: Op = self._plan.ops[index]
        c, tokens = self._plan.config, self._tokens
        if op.kind == Kind.EMBED:
            yield embed_launch(self._argument(index))
        elif op.matrix:
            yield self._prepare(index, 0, tokens)
            self._stride = c.feed_forward if op.kind == Kind.SWIGLU else self._plan.handoffs[op.output] // 4
            yield self._matmul(index, tokens)
            if op.constants:
                blocks = ceil_div(tokens, abi.GATE_TOKENS) * ceil_div(2 * c.value_heads, 16)
                job = self._argument(index)
                yield Launch("prefill.dense_gates", blocks, abi.THREADS, 4 * abi.WARPS * abi.THREADS, job)
        elif op.kind == Kind.DELTA:
            job = self._argument(index)
            blocks = ceil_div(tokens, abi.DELTA_SPAN) * c.key_heads
            warps = min(abi.SPAN_WARPS, 2 + c.value_heads // c.key_heads)
            yield Launch("prefill.spans", blocks, 32 * warps, abi.SPAN_SHARED_BYTES, job)
            yield Launch("prefill.recur", c.inner // abi.RECUR_ROWS, 2 * abi.RECUR_ROWS, abi.RECUR_SHARED_BYTES, job)
        elif op.kind == Kind.ATTEND:
            yield from attention_launches(self._argument(index), self._card)
