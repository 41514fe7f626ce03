"""Lays out the two buffers that a sequence has in VRAM: its state, and its KV cache."""

from dataclasses import dataclass
from typing import NamedTuple

from bonsai_run.engine import KvType
from bonsai_run.files.config import Config
from bonsai_run.gpu.abi import ceil_div

TOKEN_ID_BYTES = 4
_CAPACITY_ALIGNMENT = 64  # In tokens. It keeps every plane aligned.


@dataclass(frozen=True)
class Plane:
    """One layer's keys, or its values, in a KV cache. See `cuda/common/kv.cuh`."""

    offset: int  # In bytes for each token of the cache's capacity.
    heads: int
    widths: tuple[int, ...]  # See `KvType.widths`.

    @property
    def token_bytes(self) -> int:
        return self.heads * sum(self.widths)


class Strip(NamedTuple):
    """A part of the KV cache in which positions lie end to end, such as one head's key codes."""

    offset: int  # In bytes for each token of the cache's capacity.
    width: int  # The bytes of one position.


@dataclass(frozen=True)
class HiddenStates:
    """The hidden states that a sequence saves, in a ring of its last `positions` positions.

    Point 2n is the input of layer n, and point 2n + 1 is the input of its feed-forward.
    """

    points: tuple[int, ...] = ()
    positions: int = 1


class SequencePlan:
    """Hands out places in a sequence's buffers while a model's ops are planned.

    The state has a fixed size, and holds the recurrent layers, the saved hidden states and the
    logs of wide steps, in that order. The KV cache grows, and starts with the tokens themselves.
    """

    def __init__(self, hidden_states: HiddenStates, hidden: int) -> None:
        self.hidden_states = hidden_states
        self.hidden_state_bytes = 4 * hidden * len(hidden_states.points)  # For one position.
        self.recurrent_bytes = 0
        self.log_bytes = 0
        self.planes = [Plane(0, 1, (TOKEN_ID_BYTES,))]
        self.token_bytes = TOKEN_ID_BYTES
        self.target_token_bytes = 0  # The part of `token_bytes` before a drafter's planes.

    def add_recurrent(self, size: int) -> int:
        """Adds recurrent state, and returns its offset."""
        self.recurrent_bytes += size
        return self.recurrent_bytes - size

    def add_plane(self, config: Config, kind: KvType) -> Plane:
        plane = Plane(self.token_bytes, config.kv_heads, kind.widths(config.head_size))
        self.planes.append(plane)
        self.token_bytes += plane.token_bytes
        return plane

    def add_log(self, size: int) -> int:
        """Adds a log, and returns its offset. All recurrent state must have been added before."""
        self.log_bytes += size
        return self.state_bytes - size

    @property
    def strips(self) -> list[Strip]:
        strips = []
        offset = 0
        for plane in self.planes:
            for width in plane.widths:
                for _ in range(plane.heads):
                    strips.append(Strip(offset, width))
                    offset += width
        return strips

    @property
    def state_bytes(self) -> int:
        ring_bytes = self.hidden_state_bytes * self.hidden_states.positions
        return self.recurrent_bytes + ring_bytes + self.log_bytes

    @property
    def snapshot_bytes(self) -> int:
        return self.recurrent_bytes + self.hidden_state_bytes

    @staticmethod
    def capacity(context: int) -> int:
        """Returns the tokens that a cache must hold: the context, and the token sampled last."""
        return ceil_div(context + 1, _CAPACITY_ALIGNMENT) * _CAPACITY_ALIGNMENT

    def capacity_in(self, size: int) -> int:
        """Returns the tokens that a cache of that many bytes can hold."""
        return size // self.token_bytes // _CAPACITY_ALIGNMENT * _CAPACITY_ALIGNMENT

    def cache_bytes(self, context: int) -> int:
        return self.token_bytes * self.capacity(context)

    def size(self, context: int) -> int:
        return self.state_bytes + self.cache_bytes(context)
