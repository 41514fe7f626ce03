"""The launches that take up to PREFILL_TOKENS of a prompt through a plan. Needs no GPU."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from bonsai_run import gpu_abi as abi
from bonsai_run.gpu_abi import Buffer, Card, Kind, Launch, ceil_div
from bonsai_run.gpu_fit import MATMUL_ROWS, PART_TOKENS
from bonsai_run.gpu_plan import Op, Plan


def _block_tokens(tokens: int) -> int:
    return abi.FEW_TOKENS if tokens <= 2 * abi.FEW_TOKENS else abi.MATMUL_TOKENS


def _units(rows: int, tokens: int) -> int:
    return ceil_div(rows, MATMUL_ROWS) * ceil_div(tokens, _block_tokens(tokens))


def _best_sharing(rows: int, columns: int, segments: int, tokens: int, resident: int) -> tuple[float, int]:
    """The cost and the shares of the cheaper way: a block to each segment, or a block to all of them.

    The cost counts chunks: a unit's start and end are worth about one, and adding up a share a little.
    """
    units, adding = _units(rows, tokens), segments * 0.6 * tokens / abi.PREFILL_TOKENS
    together = ceil_div(units, resident) * (columns + 0.5 + 0.2 * segments), 1
    apart = ceil_div(units * segments, resident) * (ceil_div(columns, segments) + 0.7) + adding, segments
    return min(together, apart) if tokens * segments <= PART_TOKENS else together


@cache
def choose_segments(rows: int, columns: int, resident: int) -> int:
    """Into how many parts to cut a product's inputs, so that both short and long prompts fill the card."""

    def cost(segments: int) -> float:
        lengths = (abi.FEW_TOKENS, abi.PREFILL_TOKENS, abi.PREFILL_TOKENS)
        return math.prod(_best_sharing(rows, columns, segments, tokens, resident)[0] for tokens in lengths)

    return min(range(1, min(columns, 8) + 1), key=cost)


def _by_warps(kernel: str, warps: int, job: Any) -> Launch:
    return Launch(f"prefill.{kernel}", ceil_div(warps, abi.SMALL_WARPS), 32 * abi.SMALL_WARPS, 0, job)


def embed_launch(job: Any) -> Launch:
    return Launch("prefill.embed_tokens", job.tokens, abi.THREADS, 4 * job.step.hidden, job)


def attention_launches(job: Any, card: Card) -> list[Launch]:
    """Appends the tokens' heads to the cache, then attends, with blocks small enough to fill the card."""
    step = job.step
    rows, most_blocks = job.tokens * step.heads // step.kv_heads, max(1, card.multiprocessors // step.kv_heads)
    job.block_rows = min(abi.FLASH_ROWS, 16 * ceil_div(rows, 16 * most_blocks))
    blocks = step.kv_heads * ceil_div(rows, job.block_rows)
    return [
        _by_warps("append", job.tokens * (step.heads + 2 * step.kv_heads), job),
        Launch(f"prefill.flash_{step.head_size}", blocks, 2 * abi.FLASH_ROWS, abi.FLASH_SHARED_BYTES, job),
    ]


class Prefill:
    """The launches for that many `tokens`. They find their sequence in the table, so they can be reused."""

    def __init__(
        self, plan: Plan, card: Card, step: Any, phases: list[Any], buffers: dict[str, Buffer], tokens: int
    ) -> None:
        self._plan, self._card, self._tokens, self._phases = plan, card, tokens, phases
        self._step, self._scratch = (
            step,
            [buffers[name].address for name in ("residuals", "wide", "parts", "mixer", "tiles")],
        )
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
        job.tokens, job.stride, job.shares = self._tokens, self._stride, self._shares
        return job

    def _prepare(self, index: int, first: int, count: int) -> Launch:
        """Finishes what the op before `index` computed, for the product at `index`."""
        ops, before = self._plan.ops, self._phases[index - 1]
        job = self._argument(index)
        job.first, job.source = first, Kind.RESIDUAL if before.kind == Kind.EMBED else before.kind
        job.keep_normed = ops[index + 1].kind == Kind.GATES
        job.phase.gain, job.phase.regroup, job.phase.tap = before.gain, before.regroup, before.tap
        return Launch("prefill.prepare", count, abi.THREADS, abi.PREPARE_SHARED_BYTES, job)

    def _matmul(self, index: int, tokens: int) -> Launch:
        op, width, resident = self._plan.ops[index], _block_tokens(tokens), self._card.multiprocessors
        assert op.matrix
        job, rows = self._argument(index), op.matrix.tiles * abi.TILE_ROWS
        job.tokens, job.segments, job.shares, job.phase.rows = tokens, 1, 1, rows
        if op.kind == Kind.RESIDUAL:
            job.segments = choose_segments(rows, op.matrix.columns, resident)
            job.shares = self._shares = _best_sharing(rows, op.matrix.columns, job.segments, tokens, resident)[1]
        ring_bytes = abi.MATMUL_STAGES * width * abi.STAGE_ROW_BYTES
        shared_bytes = abi.MATMUL_HEADER_BYTES + ring_bytes if self._card.tier >= 80 else 0
        if job.segments > job.shares:
            with_totals = shared_bytes + 4 * width * MATMUL_ROWS
            if shared_bytes and with_totals <= self._card.shared_bytes:
                shared_bytes = with_totals
            else:
                job.totals = job.mixer
        kernel = f"prefill.matmul_{'few' if width == abi.FEW_TOKENS else 'many'}_{op.matrix.layout.name}"
        blocks = min(_units(rows, tokens) * job.shares, resident)
        return Launch(kernel, blocks, 32 * (abi.MATMUL_WARPS + 1), shared_bytes, job)

    def _launches(self, index: int) -> Iterator[Launch]:
        op: Op = self._plan.ops[index]
        c, tokens = self._plan.config, self._tokens
        if op.kind == Kind.EMBED:
            yield embed_launch(self._argument(index))
        elif op.matrix:
            yield self._prepare(index, 0, tokens)
            self._stride = c.feed_forward if op.kind == Kind.SWIGLU else self._plan.handoffs[op.output] // 4
            yield self._matmul(index, tokens)
        elif op.kind == Kind.GATES:
            yield _by_warps("dense_gates", ceil_div(tokens, 8) * ceil_div(c.value_heads, 4), self._argument(index))
        elif op.kind == Kind.DELTA:
            job = self._argument(index)
            yield _by_warps("conv", ceil_div(tokens, abi.CONV_RUN) * c.conv_width // abi.DELTA_SIZE, job)
            yield Launch("prefill.recur", c.inner // abi.RECUR_ROWS, 4 * abi.RECUR_ROWS, abi.RECUR_SHARED_BYTES, job)
        elif op.kind == Kind.ATTEND:
            yield from attention_launches(self._argument(index), self._card)
