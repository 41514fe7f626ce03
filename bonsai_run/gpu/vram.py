"""Works out the VRAM that a plan needs, and which plan and context fit. It needs no GPU."""

from bisect import bisect_right
from collections.abc import Iterator
from ctypes import sizeof
from dataclasses import replace

from bonsai_run.engine import ContextNeed, KvType, Vram
from bonsai_run.errors import OutOfMemoryError
from bonsai_run.eviction import Eviction
from bonsai_run.gpu import abi, fit
from bonsai_run.gpu.abi import Card
from bonsai_run.gpu.fit import total_size
from bonsai_run.gpu.plan import COMPACT_EVICTIONS, Plan

SLACK_BYTES = 160 << 20  # For upload buffers, kernels, graphs and the allocator's rounding.
# Windows crawls when VRAM is full, so this much stays free unless the user asks for the context.
HEADROOM_BYTES = 512 << 20
_SHORT_ANSWER_TOKENS = 2048  # An answer of this length matters more than the headroom.
_JOB_ITEM_TOKENS = 384  # A job's item starts with about this much context.
_ADVICE_MARGIN_BYTES = 16 << 20  # The next run may find a little less free.
_FREE_FOR_WIDE_STEPS = frozenset({Eviction.OPTIONAL_DRAFTER, Eviction.EMBEDDING})


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


def vram_needed(plan: Plan, card: Card, context: int) -> Vram:
    """Returns what a plan needs with one sequence of that context."""
    geometry = fit.fit_geometry(plan, card)
    weights = total_size(fit.weight_sizes(plan, geometry))
    if plan.drafter:
        weights += total_size(fit.weight_sizes(plan.drafter, geometry))
        weights += total_size(plan.drafter.scratch)
    # Both kinds of narrow step upload their phases, and so does a drafter's head.
    scratch = SLACK_BYTES + 3 * sizeof(abi.Phase) * len(plan.ops)
    scratch += total_size(fit.step_sizes(plan, geometry))
    scratch += total_size(fit.prefill_sizes(plan, card))
    scratch += total_size(fit.row_scale_sizes(plan, card))
    return Vram(weights, plan.sequence.cache_bytes(context), plan.sequence.state_bytes, scratch)


def has_room(plan: Plan, card: Card, free: int, context: int) -> bool:
    return sum(vram_needed(plan, card, context)) + HEADROOM_BYTES <= free


def choose_plan(first: Plan, card: Card, compact: str, free: int, need: ContextNeed) -> Plan:
    """Gives things up, in the order of `Eviction`, until the wanted context fits or none is left.

    If a job's sequences do not all fit, it also gives up whatever costs a wide step nothing.
    """

    def fits(plan: Plan) -> bool:
        keeps_headroom = plan.has_optional_drafter or need.wanted > need.least
        headroom = HEADROOM_BYTES if keeps_headroom else 0
        return sum(vram_needed(plan, card, need.wanted)) + headroom <= free

    forced = set(COMPACT_EVICTIONS) if compact == "on" else set()
    job_bytes = need.sequences * first.sequence.size(_JOB_ITEM_TOKENS)
    if need.sequences > 1 and not has_room(first, card, free - job_bytes, 0):
        forced |= _FREE_FOR_WIDE_STEPS
    allowed = {Eviction.OPTIONAL_DRAFTER, Eviction.EMBEDDING}
    if compact != "off":
        allowed.add(Eviction.TWO_BIT_LAYOUT)
    plan = first.evicting(forced)
    for eviction in Eviction:
        if eviction in allowed:
            if fits(plan):
                break
            plan = plan.evicting({eviction})
    return plan


class VramUse:
    """Relates a plan's need of VRAM to the context."""

    def __init__(self, plan: Plan, card: Card) -> None:
        self._plan = plan
        self._card = card
        self.empty = vram_needed(plan, card, 0)
        self._fixed = self.empty.weights + self.empty.scratch

    def _largest_context(self, free: int) -> int:
        contexts = range(self._plan.config.context + 1)
        return bisect_right(contexts, free - self._fixed, key=self._plan.sequence.size) - 1

    def with_headroom(self, context: int) -> int:
        """Returns the bytes that this context needs, with the headroom."""
        return self._fixed + self._plan.sequence.size(context) + HEADROOM_BYTES

    def fit_context(self, free: int, need: ContextNeed) -> int:
        """Returns as much of the wanted context as `free` bytes allow, or raises with advice."""
        if self.with_headroom(need.wanted) <= free:
            return need.wanted
        largest = self._largest_context(free)
        if largest < need.least:
            raise OutOfMemoryError(self._advice(free, need.least))
        roomy = self._largest_context(free - HEADROOM_BYTES)
        return min(need.wanted, largest, max(need.least + _SHORT_ANSWER_TOKENS, roomy))

    def _advice(self, free: int, context: int) -> str:
        needed = self._fixed + self._plan.sequence.size(context)
        message = (
            f"too little VRAM: {context} tokens of context need {gigabytes(needed)} "
            f"and {gigabytes(free)} are free; "
        )
        missing = needed - (free - _ADVICE_MARGIN_BYTES)
        remedies = [remedy for remedy, saved in self._remedies(context) if saved >= missing]
        if remedies:
            message += f"they fit with {', or with '.join(remedies)}; otherwise "
        margin = min(_ADVICE_MARGIN_BYTES, max(0, free - self._fixed) // 8)
        largest = self._largest_context(free - margin)
        if largest > 0:
            return message + f"the largest that fits is `context={largest}`"
        return message + "use a smaller model"

    def _remedies(self, context: int) -> Iterator[tuple[str, int]]:
        """Yields each thing that the user could change, with the bytes that it would save."""
        plan = self._plan
        config = plan.config
        heads = 2 * config.recurrent.count(False) * config.kv_heads
        for kind in (KvType.Q8_0, KvType.Q4_0):
            smaller = heads * sum(kind.widths(config.head_size))
            options = " ".join(f"`cache_type_{part}={kind.name.lower()}`" for part in "kv")
            yield options, (plan.kv_bytes - smaller) * plan.sequence.capacity(context)

        def saved_by(layout: abi.Layout, *instead_of: abi.Layout) -> int:
            changed = (matrix for matrix in plan.matmuls if matrix.layout in instead_of)
            return sum(matrix.size - replace(matrix, layout=layout).size for matrix in changed)

        if Eviction.TWO_BIT_LAYOUT not in plan.evicted:
            compact = vram_needed(plan.evicting(COMPACT_EVICTIONS), self._card, 0)
            yield "`compact=on`", self.empty.weights - compact.weights
        yield (
            "the model's PQ2_0 or PTQ1_0 file and `compact=on`",
            saved_by(abi.COMPACT, abi.TERNARY_G64),
        )
        two_bit_layouts = (abi.TERNARY, abi.TERNARY_G64, abi.COMPACT)
        yield "a 1-bit (Q1_0) model of this size", saved_by(abi.BINARY, *two_bit_layouts)
