"""A sequence in VRAM. Kernels find it through a row, so it may move at any time between steps."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np

from bonsai_run.engine import KV_BLOCK, Fill, KvType, Sequence, Snapshot, ignore
from bonsai_run.errors import OutOfMemoryError
from bonsai_run.files.packs import Bytes, Floats
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Buffer, Buffers, Launch
from bonsai_run.gpu.memory import Stream
from bonsai_run.gpu.plan import Plan, Plane
from bonsai_run.gpu.step import Replayer
from bonsai_run.gpu.vram import HEADROOM_BYTES
from bonsai_run.gpu.weights import PIECE_BYTES, Piece, upload_pieces

_COPIED_POSITIONS = 512  # of a strip, for one block
_NIBBLE_SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.uint32)  # of a piece's channels: see cuda/common/kv.cuh


def _pieces(parts: list[Buffer]) -> list[Buffer]:
    return [own.part(at, min(PIECE_BYTES, own.size - at)) for own in parts for at in range(0, own.size, PIECE_BYTES)]


class Sequences:
    """What an engine's sequences have in common. `catch_up` brings a drafter's part of one up to date."""

    def __init__(self, stream: Stream, plan: Plan, buffers: Buffers) -> None:
        self.stream = stream
        self.plan = plan.sequence
        self.open: set[GpuSequence] = set()
        self.replayer = Replayer(stream, plan, buffers)
        self.catch_up: Callable[[GpuSequence], None] = ignore
        self.strips = plan.sequence.strips
        self._strips_address = buffers["strips"].address
        stream.write(buffers["strips"], np.array(self.strips, np.int32))

    def allocate(self, owner: "GpuSequence", size: int) -> Buffer:
        """Only a sequence that is alone may use up the headroom."""
        is_alone = self.open <= {owner}
        return self.stream.allocate(size, 0 if is_alone else HEADROOM_BYTES)

    def capacity(self, kv: Buffer) -> int:
        return kv.size // self.plan.token_bytes

    def copy_cache(self, destination: Buffer, source: Buffer, positions: int) -> None:
        rows = (abi.Row(kv=kv.address, capacity=self.capacity(kv)) for kv in (destination, source))
        parts = abi.ceil_div(positions, _COPIED_POSITIONS)
        args = abi.CopyArgs(*rows, self._strips_address, positions, parts)
        if positions:
            self.stream.launch(Launch("decode.copy_cache", len(self.strips) * parts, abi.THREADS, 0, args))


class GpuSequence(Sequence):
    def __init__(self, shared: Sequences, context: int) -> None:
        super().__init__(context)
        self._deferring_from: int | None = None  # the position at which its log began
        self._shared = shared
        self._stream = shared.stream
        self._plan = plan = shared.plan
        self.state = shared.allocate(self, plan.state_bytes)
        try:
            self.kv = shared.allocate(self, plan.token_bytes * plan.capacity(context))
        except BaseException:
            self._stream.free(self.state)
            raise
        shared.open.add(self)
        self.clear()

    def row(self, position: int, token: int = abi.NO_TOKEN, run: int = 1, deferred: int = 0) -> Any:
        capacity = self._shared.capacity(self.kv)
        return abi.Row(self.state.address, self.kv.address, capacity, position, token, run, deferred)

    def defer(self, position: int) -> int:
        """For a row of a wide step. Returns how many tokens before it wait in the log."""
        if self._deferring_from is None or position < self._deferring_from:  # the rows from there on were void
            self._deferring_from = position
        return (position - self._deferring_from) % (abi.MAX_DEFERRED + 1)

    def settle_state(self) -> None:
        """Brings the recurrent state past all tokens in the log, as all but a wide step expect it."""
        if self._deferring_from is not None:
            end = len(self.tokens) + self.queued
            first = min(end, max(self._deferring_from, len(self.tokens)))
            self._shared.replayer.keep_deferred(self.row(first, run=end - first, deferred=self.defer(first)))
            self._deferring_from = None

    def next_tokens(self, count: int) -> Buffer:
        """The place of those after the ones that have been run."""
        return self.kv.part(4 * len(self.tokens), 4 * count)

    def write_tokens(self, tokens: list[int]) -> None:
        self._stream.write(self.next_tokens(len(tokens)), np.array(tokens, np.int32))

    def plane(self, plane: Plane) -> Buffer:
        capacity = self._shared.capacity(self.kv)
        return self.kv.part(capacity * plane.offset, capacity * plane.heads * sum(plane.widths))

    def read_plane(self, plane: Plane, kind: KvType) -> Floats:
        """As [KV head, token, channel]."""
        data = self._stream.read(self.plane(plane), np.uint8)
        shape = (plane.heads, self._plan.capacity(self.context), -1)
        codes, scales = np.split(data, [shape[0] * shape[1] * plane.widths[0]])
        codes = codes.reshape(shape)[:, : len(self.tokens)]
        if kind == KvType.F16:
            return codes.view("<f2").astype(np.float32)
        nibbles = (codes.view("<u4")[..., None] >> _NIBBLE_SHIFTS & 15) - np.float32(8)
        values = (nibbles if kind == KvType.Q4_0 else codes - np.float32(128)).reshape(*codes.shape[:2], -1)
        steps = scales.view("<f2").reshape(shape)[:, : len(self.tokens)]
        return np.asarray(values * steps.repeat(KV_BLOCK, axis=-1), np.float32)

    def taps(self, position: int) -> Buffer:
        plan = self._plan
        return self.state.part(plan.recurrent_bytes + position % plan.taps.positions * plan.tap_bytes, plan.tap_bytes)

    def _cached(self, start: int, end: int) -> list[Buffer]:
        """All that the KV cache holds of these positions."""
        capacity, strips = self._shared.capacity(self.kv), self._shared.strips
        return [self.kv.part(capacity * offset + start * width, (end - start) * width) for offset, width in strips]

    def _recurrent(self, length: int) -> list[Buffer]:
        """What a snapshot holds: a drafter goes on from the last position's taps."""
        return [self.state.part(0, self._plan.recurrent_bytes), self.taps(length - 1)]

    def _parts_of(self, state: Buffer) -> list[Buffer]:
        return [state.part(0, self._plan.recurrent_bytes), state.part(self._plan.recurrent_bytes)]

    def _become(self, tokens: list[int]) -> None:
        self.tokens, self.queued = tokens, 0
        self.fed = len(tokens)  # positions that the drafter has taken in
        self._deferring_from = None

    def resize(self, context: int) -> None:
        if (size := self._plan.token_bytes * self._plan.capacity(context)) != self.kv.size:
            resized = self._shared.allocate(self, size)
            self._shared.copy_cache(resized, self.kv, len(self.tokens) + self.queued + 1)  # with the token sampled last
            old, self.kv = self.kv, resized
            self._stream.free(old)
        self.context = context

    def clear(self) -> None:
        self._stream.device.enter()
        self._become([])
        for part in self._recurrent(0):
            self._stream.zero(part)

    def snapshot(self) -> Snapshot:
        try:
            state = self._stream.allocate(self._plan.snapshot_bytes, HEADROOM_BYTES)
        except OutOfMemoryError:  # only copies use it
            state = self._stream.allocate_on_host(self._plan.snapshot_bytes)
        snapshot = Snapshot(len(self.tokens), state)
        weakref.finalize(snapshot, self._stream.free, state).atexit = False
        self._shared.catch_up(self)
        self.settle_state()
        self._stream.copy(self._parts_of(state), self._recurrent(snapshot.length))
        return snapshot

    def restore(self, snapshot: Snapshot, source: Self) -> None:
        self._stream.device.enter()
        if source is not self:
            self._shared.copy_cache(self.kv, source.kv, snapshot.length)
        self._stream.copy(self._recurrent(snapshot.length), self._parts_of(snapshot.state))
        self._become(source.tokens[: snapshot.length])

    def save(self, snapshot: Snapshot, start: int = 0) -> Iterator[Bytes]:
        device = self._stream.device
        device.enter()
        pinned = device.allocate_pinned(PIECE_BYTES)
        try:
            for piece in _pieces(self._cached(start, snapshot.length) + self._parts_of(snapshot.state)):
                yield device.read(piece.address, pinned[: piece.size], self._stream.handle)
        finally:
            device.free(pinned)

    def load(self, tokens: list[int], fill: Fill) -> None:
        self.check_room(len(tokens))
        self._stream.device.enter()
        length = len(self.tokens) + len(tokens)
        destinations = _pieces(self._cached(len(self.tokens), length) + self._recurrent(length))
        pieces = [Piece(part.size, partial(fill, i), part) for i, part in enumerate(destinations)]
        upload_pieces(self._stream, pieces)
        self._become(self.tokens + tokens)

    def close(self) -> None:
        self._stream.free(self.state)
        self._stream.free(self.kv)
        self._shared.open.discard(self)
        self.context = 0
