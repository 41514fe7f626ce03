"""A sequence in VRAM. Kernels find it through a row, so it may move at any time between steps."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np

from bonsai_run.engine import KV_BLOCK, KvType, PieceReader, Sequence, Snapshot, ignore
from bonsai_run.errors import OutOfMemoryError
from bonsai_run.files.packs import Bytes, Floats
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Buffer, Buffers, Launch
from bonsai_run.gpu.memory import Stream
from bonsai_run.gpu.plan import Plan
from bonsai_run.gpu.sequence_plan import Plane
from bonsai_run.gpu.step import Replayer
from bonsai_run.gpu.vram import HEADROOM_BYTES
from bonsai_run.gpu.weights import PIECE_BYTES, UploadPiece, upload_pieces

_COPIED_POSITIONS = 512  # A block copies this many positions of a strip.
# Where each of eight channels lies in a word of q4_0. See cuda/common/kv.cuh.
_NIBBLE_SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.uint32)


def _pieces(parts: list[Buffer]) -> list[Buffer]:
    """Cuts buffers into pieces that fit the pinned memory of an upload."""
    return [
        part.part(at, min(PIECE_BYTES, part.size - at))
        for part in parts
        for at in range(0, part.size, PIECE_BYTES)
    ]


class Sequences:
    """What an engine's sequences have in common."""

    def __init__(self, stream: Stream, plan: Plan, buffers: Buffers) -> None:
        self.stream = stream
        self.plan = plan.sequence
        self.open: set[GpuSequence] = set()
        self.replayer = Replayer(stream, plan, buffers)
        # With a drafter, this brings its part of a sequence's KV cache up to date.
        self.feed_drafter: Callable[[GpuSequence], None] = ignore
        self.strips = plan.sequence.strips
        self._strips_address = buffers["strips"].address
        stream.write(buffers["strips"], np.array(self.strips, np.int32))

    def allocate(self, owner: "GpuSequence", size: int) -> Buffer:
        """Allocates VRAM for a sequence. Only a sequence that is alone may use the headroom."""
        is_alone = self.open <= {owner}
        return self.stream.allocate(size, 0 if is_alone else HEADROOM_BYTES)

    def capacity(self, kv: Buffer) -> int:
        return kv.size // self.plan.token_bytes

    def copy_cache(self, destination: Buffer, source: Buffer, positions: int) -> None:
        rows = (abi.Row(kv=kv.address, capacity=self.capacity(kv)) for kv in (destination, source))
        parts = abi.ceil_div(positions, _COPIED_POSITIONS)
        args = abi.CopyArgs(*rows, self._strips_address, positions, parts)
        if positions:
            blocks = len(self.strips) * parts
            self.stream.launch(Launch("decode.copy_cache", blocks, abi.THREADS, 0, args))


class GpuSequence(Sequence):
    def __init__(self, shared: Sequences, context: int) -> None:
        super().__init__(context)
        self._deferring_from: int | None = None  # The position at which its log of updates began.
        self._mark_memory: Buffer | None = None
        self._shared = shared
        self._stream = shared.stream
        self._plan = plan = shared.plan
        self.state = shared.allocate(self, plan.state_bytes)
        try:
            self.kv = shared.allocate(self, plan.cache_bytes(context))
        except BaseException:
            self._stream.free(self.state)
            raise
        shared.open.add(self)
        self.clear()

    @property
    def unfed(self) -> int:
        """The positions that the target has run, and the drafter has not."""
        return len(self.tokens) - self.fed

    def row(
        self, position: int, token: int = abi.NO_TOKEN, run_length: int = 1, deferred: int = 0
    ) -> Any:
        capacity = self._shared.capacity(self.kv)
        return abi.Row(
            self.state.address, self.kv.address, capacity, position, token, run_length, deferred
        )

    def defer(self, position: int) -> int:
        """Notes that a wide step runs this position, and returns how many updates are logged."""
        # If the position has gone back, the rows from there on were void.
        if self._deferring_from is None or position < self._deferring_from:
            self._deferring_from = position
        return (position - self._deferring_from) % (abi.MAX_DEFERRED + 1)

    def apply_deferred(self) -> None:
        """Applies the logged updates to the recurrent state. Only wide steps can do without."""
        if self._deferring_from is not None:
            end = len(self.tokens) + self.queued
            first = min(end, max(self._deferring_from, len(self.tokens)))
            row = self.row(first, run_length=end - first, deferred=self.defer(first))
            self._shared.replayer.keep_deferred(row)
            self._deferring_from = None

    def next_tokens(self, count: int) -> Buffer:
        """Returns the place for the tokens that follow those that have been run."""
        return self.kv.part(4 * len(self.tokens), 4 * count)

    def write_tokens(self, tokens: list[int]) -> None:
        self._stream.write(self.next_tokens(len(tokens)), np.array(tokens, np.int32))

    def plane(self, plane: Plane) -> Buffer:
        capacity = self._shared.capacity(self.kv)
        return self.kv.part(capacity * plane.offset, capacity * plane.token_bytes)

    def read_plane(self, plane: Plane, kind: KvType) -> Floats:
        """Returns one layer's keys or values, as [KV head, token, channel]."""
        data = self._stream.read(self.plane(plane), np.uint8)
        shape = (plane.heads, self._plan.capacity(self.context), -1)
        codes, scales = np.split(data, [shape[0] * shape[1] * plane.widths[0]])
        codes = codes.reshape(shape)[:, : len(self.tokens)]
        if kind == KvType.F16:
            return codes.view("<f2").astype(np.float32)
        if kind == KvType.Q4_0:
            signed = (codes.view("<u4")[..., None] >> _NIBBLE_SHIFTS & 15) - np.float32(8)
        else:
            signed = codes - np.float32(128)
        values = signed.reshape(*codes.shape[:2], -1)
        scales = scales.view("<f2").reshape(shape)[:, : len(self.tokens)]
        return np.asarray(values * scales.repeat(KV_BLOCK, axis=-1), np.float32)

    def hidden_states(self, position: int) -> Buffer:
        """Returns the hidden states that were saved for a recent position."""
        plan = self._plan
        place = position % plan.hidden_states.positions
        offset = plan.recurrent_bytes + place * plan.hidden_state_bytes
        return self.state.part(offset, plan.hidden_state_bytes)

    def _cached(self, start: int, end: int) -> list[Buffer]:
        """Returns all that the KV cache holds of these positions."""
        capacity = self._shared.capacity(self.kv)
        return [
            self.kv.part(capacity * offset + start * width, (end - start) * width)
            for offset, width in self._shared.strips
        ]

    def _recurrent(self, length: int) -> list[Buffer]:
        """Returns what a snapshot copies. A drafter goes on from the last hidden states."""
        return [self.state.part(0, self._plan.recurrent_bytes), self.hidden_states(length - 1)]

    def _parts_of(self, state: Buffer) -> list[Buffer]:
        return [state.part(0, self._plan.recurrent_bytes), state.part(self._plan.recurrent_bytes)]

    def _reset_to(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.queued = 0
        self.fed = len(tokens)  # The positions that the drafter has keys and values for.
        self._deferring_from = None

    def resize(self, context: int) -> None:
        size = self._plan.cache_bytes(context)
        if size != self.kv.size:
            resized = self._shared.allocate(self, size)
            positions = len(self.tokens) + self.queued + 1  # The token sampled last is there too.
            self._shared.copy_cache(resized, self.kv, positions)
            old, self.kv = self.kv, resized
            self._stream.free(old)
        self.context = context

    def clear(self) -> None:
        self._stream.device.enter()
        self._reset_to([])
        for part in self._recurrent(0):
            self._stream.zero(part)

    def _allocate_snapshot(self) -> Buffer:
        try:
            return self._stream.allocate(self._plan.snapshot_bytes, HEADROOM_BYTES)
        except OutOfMemoryError:  # No kernel reads a snapshot, so it may lie on the host.
            return self._stream.allocate_on_host(self._plan.snapshot_bytes, must_pin=False)

    def _fill(self, snapshot: Snapshot) -> Snapshot:
        self._shared.feed_drafter(self)
        self.apply_deferred()
        self._stream.copy(self._parts_of(snapshot.state), self._recurrent(snapshot.length))
        return snapshot

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot(len(self.tokens), self._allocate_snapshot())
        weakref.finalize(snapshot, self._stream.free, snapshot.state).atexit = False
        return self._fill(snapshot)

    def mark(self) -> None:
        # Freeing memory waits for the stream, so the sequence keeps this for its later tasks.
        self._mark_memory = self._mark_memory or self._allocate_snapshot()
        self._stream.device.enter()
        self._mark = self._fill(Snapshot(len(self.tokens), self._mark_memory))

    def restore(self, snapshot: Snapshot, source: Self) -> None:
        self._stream.device.enter()
        if source is not self:
            self._shared.copy_cache(self.kv, source.kv, snapshot.length)
        self._stream.copy(self._recurrent(snapshot.length), self._parts_of(snapshot.state))
        self._reset_to(source.tokens[: snapshot.length])

    def save(self, snapshot: Snapshot, start: int = 0) -> Iterator[Bytes]:
        device = self._stream.device
        device.enter()
        pinned = device.allocate_staging(PIECE_BYTES)
        try:
            parts = self._cached(start, snapshot.length) + self._parts_of(snapshot.state)
            for piece in _pieces(parts):
                yield device.read(piece.address, pinned[: piece.size], self._stream.handle)
        finally:
            device.free(pinned)

    def without_drafter(self, pieces: list[Bytes]) -> list[Bytes]:
        if not pieces or not self._plan.hidden_state_bytes:
            return pieces
        length = len(self.tokens)
        strips = zip(self._shared.strips, self._cached(0, length), strict=True)
        of_target = [part for strip, part in strips if strip.offset < self._plan.target_token_bytes]
        cache_end = len(_pieces(self._cached(0, length)))
        state_end = cache_end + len(_pieces(self._recurrent(length)[:1]))
        return pieces[: len(_pieces(of_target))] + pieces[cache_end:state_end]

    def load(self, tokens: list[int], read_piece: PieceReader) -> None:
        self.check_room(len(tokens))
        self._stream.device.enter()
        length = len(self.tokens) + len(tokens)
        destinations = _pieces(self._cached(len(self.tokens), length) + self._recurrent(length))
        pieces = [
            UploadPiece(part.size, partial(read_piece, i), part)
            for i, part in enumerate(destinations)
        ]
        upload_pieces(self._stream, pieces)
        self._reset_to(self.tokens + tokens)

    def close(self) -> None:
        self._stream.free(self.state)
        self._stream.free(self.kv)
        if self._mark_memory:
            self._stream.free(self._mark_memory)
        self._shared.open.discard(self)
        self.context = 0
