"""The launches that take up to PREFILL_TOKENS of a prompt through a plan. Needs no GPU."""

from collections.abc import Iterator
from typing import Any

from bonsai_run import gpu_abi as abi
from bonsai_run.gpu_abi import Buffer, Card, Kind, Launch, ceil_div
from bonsai_run.gpu_fit import PART_TOKENS
from bonsai_run.gpu_plan import Op, Plan

_MATMUL_ROWS = 2 * abi.MATMUL_WARPS * abi.TILE_ROWS


def choose_shares(units: int, columns: int, tokens: int, resident: int) -> int:
    """Into how many parts to cut a product's inputs so that its last wave of blocks is full.

    The cost counts chunks: a unit's start and end are worth about one, and adding up a share a little.
    """

    def cost(shares: int) -> float:
        waves = ceil_div(units * shares, resident)
        return waves * (ceil_div(columns, shares) + 0.7) + shares * 0.6 * tokens / abi.PREFILL_TOKENS

    return min(range(1, min(columns, 8, PART_TOKENS // tokens) + 1), key=cost)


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
        self.body = [launch for index in range(self._head) for launch in self._launches(index)]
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
        op, few = self._plan.ops[index], tokens <= 2 * abi.FEW_TOKENS
        assert op.matrix
        rows, width = op.matrix.tiles * abi.TILE_ROWS, abi.FEW_TOKENS if few else abi.MATMUL_TOKENS
        units, resident = ceil_div(rows, _MATMUL_ROWS) * ceil_div(tokens, width), self._card.multiprocessors
        shares = 1
        if op.kind == Kind.RESIDUAL:
            self._shares = shares = choose_shares(units, op.matrix.columns, tokens, resident)
        job = self._argument(index)
        job.tokens, job.shares, job.phase.rows = tokens, shares, rows
        ring_bytes = abi.MATMUL_STAGES * width * abi.STAGE_ROW_BYTES
        shared_bytes = abi.MATMUL_HEADER_BYTES + ring_bytes if self._card.tier >= 80 else 0
        kernel = "prefill.matmul_few" if few else "prefill.matmul_many"
        return Launch(kernel, min(units * shares, resident), 32 * (abi.MATMUL_WARPS + 1), shared_bytes, job)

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
