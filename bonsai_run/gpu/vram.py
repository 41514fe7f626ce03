"""Works out the VRAM that a plan needs, and which plan and context fit. It needs no GPU."""

from bisect import bisect_right
from collections.abc import Iterator, Set
from ctypes import sizeof
from dataclasses import dataclass, replace
from math import ceil

from bonsai_run.engine import ContextNeed, KvType, Vram
from bonsai_run.errors import OutOfMemoryError
from bonsai_run.eviction import LOADING_EVICTIONS, Eviction
from bonsai_run.gpu import abi, fit
from bonsai_run.gpu.abi import Card
from bonsai_run.gpu.fit import total_size
from bonsai_run.gpu.plan import COMPACT_EVICTIONS, Plan

SLACK_BYTES = 160 << 20  # For upload buffers, kernels, graphs and the allocator's rounding.
# Windows crawls when VRAM is full, so this much stays free unless the user asks for the context.
HEADROOM_BYTES = 512 << 20
_SHORT_ANSWER_TOKENS = 2048  # An answer of this length matters more than the headroom.
_DRAFTED_TOKENS = 512  # An optional drafter is loaded if this much of an answer fits beside it.
_JOB_ITEM_TOKENS = 384  # A job's item starts with about this much context.
_ADVICE_MARGIN_BYTES = 16 << 20  # The next run may find a little less free.
# Up to this many rows, a step costs much the same however many it has.
_CHEAP_ROWS = 16
_COMPACT_SPEED = 7 / 8  # Of the layout of 2 bits a weight, at worst.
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
    scratch = SLACK_BYTES + 3 * sizeof(abi.Phase) * len(plan.phases)
    scratch += total_size(fit.step_sizes(plan, geometry))
    scratch += total_size(fit.prefill_sizes(plan, card))
    scratch += total_size(fit.row_scale_sizes(plan, card))
    return Vram(weights, plan.sequence.cache_bytes(context), plan.sequence.state_bytes, scratch)


def has_room(plan: Plan, card: Card, free: int, context: int) -> bool:
    return sum(vram_needed(plan, card, context)) + HEADROOM_BYTES <= free


@dataclass(frozen=True)
class PlanChooser:
    """Chooses what a model gives up on a card. `compact` is the user's option."""

    card: Card
    compact: str = "auto"
    can_pin_embedding: bool = True

    def _evicting(self, plan: Plan, evictions: Set[Eviction]) -> Plan:
        ruled_out = set() if self.can_pin_embedding else {Eviction.EMBEDDING}
        if self.compact == "off":
            ruled_out.add(Eviction.TWO_BIT_LAYOUT)
        return plan.evicting(evictions - ruled_out)

    def _first_that_fits(self, plan: Plan, free: int, need: ContextNeed) -> Plan:
        for eviction in LOADING_EVICTIONS:
            keeps_headroom = plan.has_optional_drafter or need.wanted > need.least
            headroom = HEADROOM_BYTES if keeps_headroom else 0
            if sum(vram_needed(plan, self.card, need.wanted)) + headroom <= free:
                break
            plan = self._evicting(plan, {eviction})
        return plan

    def _holds(self, plan: Plan, free: int, need: ContextNeed, sequences: float) -> bool:
        """Returns whether that many of a job's items fit beside the prompt that they share."""
        needed = int(sequences * plan.sequence.size(_JOB_ITEM_TOKENS))
        needed += fit.wide_bytes(plan, self.card, ceil(sequences))
        if need.likely_prompt:
            needed += plan.sequence.snapshot_bytes
        return has_room(plan, self.card, free - needed, max(need.least, need.likely_prompt))

    def _evictions_for_job(self, plan: Plan, free: int, need: ContextNeed) -> Set[Eviction]:
        """Returns what is worth giving up so that more of a job's items run at once."""
        if need.sequences == 1 or self._holds(plan, free, need, need.sequences):
            return set()
        plan = self._evicting(plan, _FREE_FOR_WIDE_STEPS)
        if self._holds(plan, free, need, _COMPACT_SPEED * min(need.sequences, _CHEAP_ROWS)):
            return _FREE_FOR_WIDE_STEPS
        return _FREE_FOR_WIDE_STEPS | {Eviction.TWO_BIT_LAYOUT}

    def choose(self, first: Plan, free: int, need: ContextNeed) -> Plan:
        """Gives things up, in the order of `Eviction`, until the wanted context fits.

        Few answers use all that they want. So an optional drafter stays if the start of the answer
        fits beside it, and goes when the cache needs the room.
        """
        forced = set(COMPACT_EVICTIONS) if self.compact == "on" else set()
        forced |= self._evictions_for_job(first, free, need)
        if need.rules_out_drafter:
            forced.add(Eviction.OPTIONAL_DRAFTER)
        first = self._evicting(first, forced)
        plan = self._first_that_fits(first, free, need)
        if first.has_optional_drafter and not plan.drafter:
            start = min(need.wanted, max(need.least, need.likely_prompt) + _DRAFTED_TOKENS)
            others = plan.evicted - {Eviction.OPTIONAL_DRAFTER}
            for evicted in (others, others | {Eviction.EMBEDDING}):
                with_drafter = self._evicting(first, evicted)
                if has_room(with_drafter, self.card, free, start):
                    return with_drafter
        return plan


def describe_evictions(plan: Plan, card: Card, free: int, need: ContextNeed) -> str:
    """Tells the user what a plan gives up, and why. The text is empty if it gives up nothing."""
    losses = []
    if Eviction.OPTIONAL_DRAFTER in plan.evicted:
        losses.append("the MTP block's drafts")
    if plan.on_host:
        losses.append("the embedding's place in VRAM")
    if any(matrix.layout.base3 for matrix in plan.matmuls):
        losses.append("the faster layout of 2 bits a weight")
    if not losses:
        return ""
    whole = plan.restored()
    needed = sum(vram_needed(whole, card, need.wanted)) + HEADROOM_BYTES
    items_bytes = need.sequences * plan.sequence.size(_JOB_ITEM_TOKENS)
    items_need_more = need.sequences > 1 and items_bytes > plan.sequence.size(need.wanted)
    reason = "`compact=on` asks for that"
    if needed > free and not items_need_more:
        reason = (
            f"{need.wanted} tokens of context would need {gigabytes(needed)} with headroom, "
            f"and {gigabytes(free)} are free; a lower `max_tokens` or `cache_type_k=q4_0` "
            "`cache_type_v=q4_0` needs less"
        )
    elif need.sequences > 1:
        reason = f"{need.sequences} items at once need the room; a lower `parallel` needs less"
    elif need.rules_out_drafter:
        reason = "a long answer needed the room"
    return f"{' and '.join(losses)}, because {reason}"


class VramUse:
    """Relates a plan's need of VRAM to the context."""

    def __init__(self, plan: Plan, card: Card) -> None:
        self._plan = plan
        self._card = card
        self.empty = vram_needed(plan, card, 0)
        self._fixed = self.empty.weights + self.empty.scratch

    def largest_context(self, free: int) -> int:
        contexts = range(self._plan.config.context + 1)
        return bisect_right(contexts, free - self._fixed, key=self._plan.sequence.size) - 1

    def with_headroom(self, context: int) -> int:
        """Returns the bytes that this context needs, with the headroom."""
        return self._fixed + self._plan.sequence.size(context) + HEADROOM_BYTES

    def fit_context(self, free: int, need: ContextNeed) -> int:
        """Returns as much of the wanted context as `free` bytes allow, or raises with advice."""
        if self.with_headroom(need.wanted) <= free:
            return need.wanted
        largest = self.largest_context(free)
        if largest < need.least:
            raise OutOfMemoryError(self._advice(free, need.least))
        roomy = self.largest_context(free - HEADROOM_BYTES)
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
        largest = self.largest_context(free - margin)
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
