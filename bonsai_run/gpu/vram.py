"""What a plan needs of VRAM, which plan and context fit, and what to advise if none does. Needs no GPU."""

from bisect import bisect_right
from collections.abc import Iterator
from ctypes import sizeof

from bonsai_run.engine import KvType, Vram
from bonsai_run.errors import OutOfMemoryError
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Card
from bonsai_run.gpu.fit import fit_geometry, lay_out, prefill_sizes, step_sizes, weight_sizes
from bonsai_run.gpu.plan import Plan, Saving

SLACK_BYTES = 160 << 20  # upload buffers, kernels, graphs and the allocator's rounding
HEADROOM_BYTES = 512 << 20  # left free unless the user asks for the context: Windows crawls when VRAM is full
_SHORT_ANSWER = 2048  # tokens of answer that matter more than the headroom
_SHORT_LINE = 384  # tokens that a job's line starts with
_ADVICE_MARGIN = 16 << 20  # the next run may find a little less free
SAVINGS = {"on": [Saving.COMPACT], "off": [Saving.NONE, Saving.EMBEDDING], "auto": [*Saving]}


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


def vram_needed(plan: Plan, card: Card, context: int) -> Vram:
    """With one sequence."""
    geometry, sequence = fit_geometry(plan, card), plan.sequence
    weights = lay_out(weight_sizes(plan, geometry))[1]
    if plan.drafter:
        weights += lay_out(weight_sizes(plan.drafter, geometry))[1] + lay_out(plan.drafter.scratch)[1]
    phases = 3 * sizeof(abi.Phase) * len(plan.ops)  # for both kinds of step, and a drafter's head
    scratch = SLACK_BYTES + phases + lay_out(step_sizes(plan, geometry))[1] + lay_out(prefill_sizes(plan, card))[1]
    return Vram(weights, sequence.size(context) - sequence.state_bytes, sequence.state_bytes, scratch)


def has_room(plan: Plan, card: Card, free: int, context: int) -> bool:
    return sum(vram_needed(plan, card, context)) + HEADROOM_BYTES <= free


def choose_plan(first: Plan, card: Card, compact: str, free: int, least: int, wanted: int, lines: int = 1) -> Plan:
    """The one that saves the least and has room for the wanted context, or else the smallest.

    If a job's `lines` do not all fit, it saves what costs a wide step nothing: an optional drafter and the embedding.
    """
    savings = [own for own in SAVINGS[compact] if own >= first.saving]
    if lines > 1 and not has_room(first, card, free - lines * first.sequence.size(_SHORT_LINE), 0):
        savings = [own for own in savings if own >= Saving.EMBEDDING]
        first = first.without_drafter() if first.without_drafter else first
    if first.without_drafter:
        plan = first if savings[0] == first.saving else first.with_saving(savings[0])
        if has_room(plan, card, free, wanted):
            return plan
        first = first.without_drafter()
    free -= HEADROOM_BYTES if wanted > least else 0
    for saving in savings:
        plan = first if saving == first.saving else first.with_saving(saving)
        if sum(vram_needed(plan, card, wanted)) <= free:
            break
    return plan


class VramUse:
    """How a plan's need of VRAM grows with the context."""

    def __init__(self, plan: Plan, card: Card) -> None:
        self._plan = plan
        self._card = card
        self.empty = vram_needed(plan, card, 0)
        self._fixed = self.empty.weights + self.empty.scratch

    def _largest(self, free: int) -> int:
        return bisect_right(range(self._plan.config.context + 1), free - self._fixed, key=self._plan.sequence.size) - 1

    def roomy(self, context: int) -> int:
        """The bytes in which that context fits, with the headroom."""
        return self._fixed + self._plan.sequence.size(context) + HEADROOM_BYTES

    def context(self, free: int, least: int, wanted: int) -> int:
        """As much of `wanted` as `free` bytes allow."""
        if self.roomy(wanted) <= free:
            return wanted
        if (most := self._largest(free)) >= least:
            return min(wanted, most, max(least + _SHORT_ANSWER, self._largest(free - HEADROOM_BYTES)))
        need = self._fixed + self._plan.sequence.size(least)
        advice = self._largest(free - min(_ADVICE_MARGIN, max(0, free - self._fixed) // 8))
        shorter = f"the largest that fits is `context={advice}`" if advice > 0 else "use a smaller model"
        others = [name for name, saved in self._other_ways(least) if need - saved <= free - _ADVICE_MARGIN]
        raise OutOfMemoryError(
            f"too little VRAM: {least} tokens of context need {gigabytes(need)} and {gigabytes(free)} are free; "
            + (f"they fit with {', or with '.join(others)}; otherwise " if others else "")
            + shorter
        )

    def _other_ways(self, context: int) -> Iterator[tuple[str, int]]:
        """Each with the bytes that it saves."""
        plan, config = self._plan, self._plan.config
        planes = [plane for op in plan.ops for plane in (op.keys, op.values) if plane]
        for kind in (KvType.Q8_0, KvType.Q4_0):
            smaller = len(planes) * config.kv_heads * sum(kind.widths(config.head_size))
            options = " ".join(f"`cache_type_{part}={kind.name.lower()}`" for part in "kv")
            yield options, (plan.kv_bytes - smaller) * plan.sequence.capacity(context)

        def saved(layout: abi.Layout, *instead_of: abi.Layout) -> int:
            own = (m for m in plan.products if m.layout in instead_of)
            return sum(m.tiles * m.columns * (m.layout.chunk_bytes - layout.chunk_bytes) for m in own)

        if plan.saving < Saving.COMPACT:
            compact = plan.with_saving(Saving.COMPACT)
            yield "`compact=on`", self.empty.weights - vram_needed(compact, self._card, 0).weights
        yield "the model's PQ2_0 or PTQ1_0 file and `compact=on`", saved(abi.COMPACT, abi.TERNARY_G64)
        yield "a 1-bit (Q1_0) model of this size", saved(abi.BINARY, abi.TERNARY, abi.TERNARY_G64, abi.COMPACT)
