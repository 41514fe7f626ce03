"""A sequence in VRAM. Kernels find it through a row, so it may move at any time between steps."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np

from bonsai_run.engine import KV_BLOCK, Fill, KvType, Sequence, Snapshot
from bonsai_run.errors import OutOfMemoryError
from bonsai_run.files.packs import Bytes, Floats
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Buffer
from bonsai_run.gpu.memory import Stream
from bonsai_run.gpu.plan import Plane, SequencePlan
from bonsai_run.gpu.weights import PIECE_BYTES, Piece, upload_pieces

_NIBBLE_SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.uint32)  # of a piece's channels: see cuda/common/kv.cuh


def _pieces(parts: list[Buffer]) -> list[Buffer]:
    return [own.part(at, min(PIECE_BYTES, own.size - at)) for own in parts for at in range(0, own.size, PIECE_BYTES)]


class GpuSequence(Sequence):
    """`catch_up` brings a drafter's part of it up to date."""

    def __init__(
        self, stream: Stream, plan: SequencePlan, context: int, catch_up: Callable[["GpuSequence"], None]
    ) -> None:
        super().__init__(context)
        self._stream, self._plan, self._catch_up = stream, plan, catch_up
        self.state = stream.allocate(plan.state_bytes)
        try:
            self.kv = stream.allocate(plan.token_bytes * plan.capacity(context))
        except BaseException:
            stream.free(self.state)
            raise
        self.clear()

    def row(self, position: int, token: int = abi.NO_TOKEN, run: int = 1) -> Any:
        return abi.Row(self.state.address, self.kv.address, self._plan.capacity(self.context), position, token, run)

    def write_tokens(self, tokens: list[int]) -> None:
        """After those that have been run."""
        self._stream.write(self.kv.part(4 * len(self.tokens)), np.array(tokens, np.int32))

    def plane(self, plane: Plane, kv: Buffer | None = None) -> Buffer:
        kv = kv or self.kv
        capacity = kv.size // self._plan.token_bytes
        return kv.part(capacity * plane.offset, capacity * plane.heads * sum(plane.widths))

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

    def _cached(self, start: int, end: int, kv: Buffer | None = None) -> list[Buffer]:
        """All that the KV cache holds of these positions."""
        parts = []
        capacity = (kv or self.kv).size // self._plan.token_bytes
        for plane in self._plan.planes:
            rest = self.plane(plane, kv)
            for width in (width for width in plane.widths for _ in range(plane.heads)):
                parts.append(rest.part(start * width, (end - start) * width))
                rest = rest.part(capacity * width)
        return parts

    def _recurrent(self, length: int) -> list[Buffer]:
        """What a snapshot holds: a drafter goes on from the last position's taps."""
        return [self.state.part(0, self._plan.recurrent_bytes), self.taps(length - 1)]

    def _parts_of(self, state: Buffer) -> list[Buffer]:
        return [state.part(0, self._plan.recurrent_bytes), state.part(self._plan.recurrent_bytes)]

    def _become(self, tokens: list[int]) -> None:
        self.tokens, self.queued = tokens, 0
        self.fed = len(tokens)  # positions that the drafter has taken in

    def grow(self, context: int) -> None:
        if (size := self._plan.token_bytes * self._plan.capacity(context)) > self.kv.size:
            larger, length = self._stream.allocate(size), len(self.tokens)
            self._stream.copy(self._cached(0, length, larger), self._cached(0, length))
            old, self.kv = self.kv, larger
            self._stream.free(old)
        self.context = max(self.context, context)

    def clear(self) -> None:
        self._stream.device.enter()
        self._become([])
        for part in self._recurrent(0):
            self._stream.zero(part)

    def snapshot(self) -> Snapshot:
        try:
            state = self._stream.allocate(self._plan.snapshot_bytes)
        except OutOfMemoryError:  # only copies use it
            state = self._stream.allocate_on_host(self._plan.snapshot_bytes)
        snapshot = Snapshot(len(self.tokens), state)
        weakref.finalize(snapshot, self._stream.free, state).atexit = False
        self._catch_up(self)
        self._stream.copy(self._parts_of(state), self._recurrent(snapshot.length))
        return snapshot

    def restore(self, snapshot: Snapshot, source: Self) -> None:
        self._stream.device.enter()
        if source is not self:
            self._stream.copy(self._cached(0, snapshot.length), source._cached(0, snapshot.length))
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
        self.context = 0
