"""What is given up when VRAM runs short, and in which order. None of it changes an answer's bits.

To add a way of saving VRAM, add a member to `Eviction` at its place in the order. Then offer it
in `scheduler/admission.py` if it frees memory between steps, or in `gpu/plan.py` if it changes
how the weights are stored.
"""

from collections.abc import Callable, Mapping
from enum import Enum, auto


class Eviction(Enum):
    """The things that can be given up, with the cheapest loss first."""

    # Between steps, when a task needs room for its sequence.
    IDLE_SEQUENCE = auto()  # A sequence that is kept only so that its prefix may be reused.
    PREFILL_SCRATCH = auto()  # The buffers for long prefill passes. Short passes need none.
    BATCH_SCRATCH = auto()  # The buffers for a wider step than the running tasks need.
    UNCONSUMED_TASKS = auto()  # Tasks that no caller is waiting for move to the host's memory.
    YOUNGEST_TASK = auto()  # It moves there too, but only so that an older task can grow.

    # When the weights are loaded, if the wanted context would not fit beside them.
    IDLE_DAEMON = auto()  # Another process's kept model leaves.
    OPTIONAL_DRAFTER = auto()  # The file's MTP block goes once the KV cache needs its room.
    EMBEDDING = auto()  # The embedding stays in the host's memory, unless it is the head too.
    TWO_BIT_LAYOUT = auto()  # Ternary matrices take the slower layout of 1.75 bits a weight.


# Those that decide how the weights are stored.
LOADING_EVICTIONS = (Eviction.OPTIONAL_DRAFTER, Eviction.EMBEDDING, Eviction.TWO_BIT_LAYOUT)


def evict_one(ways: Mapping[Eviction, Callable[[], bool]]) -> bool:
    """Tries the offered evictions in order until one frees memory, and returns whether any did."""
    return any(ways[eviction]() for eviction in Eviction if eviction in ways)
