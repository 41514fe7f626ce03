"""The launches that take a batch of prompt tokens through a plan. Needs no GPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from bonsai_run import gpu_abi as abi
from bonsai_run.gpu_abi import Kind
from bonsai_run.gpu_fit import PART_ROWS, Card
from bonsai_run.gpu_plan import Op, Plan, ceil_div

_MATMUL_ROWS = 2 * abi.MATMUL_WARPS * abi.TILE_ROWS
_SHARED_BYTES = 40 * 1024  # enough for any other kernel that uses some


@dataclass(frozen=True)
class Launch:
    kernel: str  # module.name
    blocks: int
    threads: int
    shared_bytes: int
    argument: Any
    cooperative: bool = False
    clears: tuple[int, int] | None = None  # the address and size of memory to zero first


def choose_shares(units: int, columns: int, tokens: int, resident: int) -> int:
    """Into how many parts to cut a product's inputs so that its last wave of blocks is full.

    The cost counts chunks: a unit's start and end are worth about one, and adding up a share a little.
    """

    def cost(shares: int) -> float:
        waves = ceil_div(units * shares, resident)
        return waves * (ceil_div(columns, shares) + 0.7) + shares * 0.6 * tokens / abi.BATCH

    return min(range(1, min(columns, 8, PART_ROWS // tokens) + 1), key=cost)


def attention_launches(job: Any, card: Card) -> list[Launch]:
    """Appends a batch's heads to the cache, then attends, with blocks small enough to fill the card."""
    step = job.step
    rows, most_blocks = job.tokens * step.heads // step.kv_heads, max(1, card.multiprocessors // step.kv_heads)
    job.block_rows = min(abi.FLASH_ROWS, 16 * ceil_div(rows, 16 * most_blocks))
    blocks = step.kv_heads * ceil_div(rows, job.block_rows)
    return [
        Launch("prefill.append", ceil_div(job.tokens * (step.heads + 2 * step.kv_heads), 4), 128, 0, job),
        Launch(f"prefill.flash_{step.head_size}", blocks, 2 * abi.FLASH_ROWS, _SHARED_BYTES, job),
    ]


class Prefill:
    """The launches for a batch of `tokens`. They read its position on the device, so they can be reused."""

    def __init__(
        self, plan: Plan, card: Card, step: Any, phases: list[Any], address: dict[str, int], tokens: int
    ) -> None:
        self._plan, self._card, self._tokens, self._phases = plan, card, tokens, phases
        self._common = {name: address[name] for name in ("residuals", "wide", "parts", "mixer", "tiles")} | {
            "step": step
        }
        self._shares, self._stride = 0, 0
        self._head = len(plan.ops) - 2
        self.body = [launch for index in range(self._head) for launch in self._launches(index)]
        self.body.append(self._prepare(self._head, 0, tokens))  # completes the residuals
        self._shares, self._stride = 0, plan.handoffs["logits"] // 4

    def head(self, first: int, count: int) -> list[Launch]:
        """Leaves the logits of up to FEW_TOKENS of the batch's tokens in `wide`."""
        return [self._prepare(self._head, first, count), self._matmul(self._head, count)]

    def embed(self, count: int, offset: int, target: int) -> Launch:
        job = self._argument(0, offset=offset)
        job.residuals = target
        return Launch("prefill.embed_tokens", count, abi.THREADS, 4 * self._plan.config.hidden, job)

    def _argument(self, index: int, **fields: int) -> Any:
        fields = {"tokens": self._tokens, "stride": self._stride, "shares": self._shares} | fields
        return abi.Batch(phase=self._phases[index], **self._common, **fields)

    def _prepare(self, index: int, first: int, count: int) -> Launch:
        """Finishes what the op before `index` computed, for the product at `index`."""
        ops, before = self._plan.ops, self._phases[index - 1]
        source = Kind.RESIDUAL if before.kind == Kind.EMBED else before.kind
        job = self._argument(index, first=first, source=source, keep_normed=ops[index + 1].kind == Kind.GATES)
        job.phase.gain, job.phase.regroup, job.phase.record = before.gain, before.regroup, before.record
        return Launch("prefill.prepare", count, abi.THREADS, 17 * 1024, job)

    def _matmul(self, index: int, tokens: int) -> Launch:
        op, few = self._plan.ops[index], tokens <= 2 * abi.FEW_TOKENS
        assert op.matrix
        rows, width = op.matrix.tiles * abi.TILE_ROWS, abi.FEW_TOKENS if few else abi.MATMUL_TOKENS
        units, resident = ceil_div(rows, _MATMUL_ROWS) * ceil_div(tokens, width), self._card.multiprocessors
        shares = 1
        if op.kind == Kind.RESIDUAL:
            self._shares = shares = choose_shares(units, op.matrix.columns, tokens, resident)
        job = self._argument(index, tokens=tokens, shares=shares)
        job.phase.rows = rows
        shared_bytes = 1024 + abi.MATMUL_STAGES * width * 128 if self._card.tier >= 80 else 0
        kernel = "prefill.matmul_few" if few else "prefill.matmul_many"
        return Launch(kernel, min(units * shares, resident), 32 * (abi.MATMUL_WARPS + 1), shared_bytes, job)

    def _by_warps(self, kernel: str, warps: int, index: int) -> Launch:
        return Launch(f"prefill.{kernel}", ceil_div(warps, 4), 128, 0, self._argument(index))

    def _launches(self, index: int) -> Iterator[Launch]:
        op: Op = self._plan.ops[index]
        c, tokens = self._plan.config, self._tokens
        if op.kind == Kind.EMBED:
            yield self.embed(tokens, 0, self._common["residuals"])
        elif op.matrix:
            yield self._prepare(index, 0, tokens)
            output = op.pointers["output"] or ""
            self._stride = c.feed_forward if op.kind == Kind.SWIGLU else self._plan.handoffs[output] // 4
            yield self._matmul(index, tokens)
        elif op.kind == Kind.GATES:
            yield self._by_warps("dense_gates", ceil_div(tokens, 8) * ceil_div(c.value_heads, 4), index)
        elif op.kind == Kind.DELTA:
            yield self._by_warps("conv", ceil_div(tokens, abi.CONV_RUN) * c.conv_width // abi.DELTA_SIZE, index)
            yield Launch(
                "prefill.recur", c.inner // abi.RECUR_ROWS, 4 * abi.RECUR_ROWS, _SHARED_BYTES, self._argument(index)
            )
        elif op.kind == Kind.ATTEND:
            yield from attention_launches(self._argument(index), self._card)
