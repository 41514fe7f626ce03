"""A sequence in VRAM. Kernels find it through a row, so it may move at any time between steps."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, Self

import numpy as np

from bonsai_run.engine import KV_BLOCK, Drafts, KvType, PieceReader, Sequence, Snapshot, ignore
from bonsai_run.errors import OutOfMemoryError
from bonsai_run.files.packs import Bytes, Floats
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Buffer, Buffers
from bonsai_run.gpu.kv_cache import KvCache, Segments
from bonsai_run.gpu.memory import Stream
from bonsai_run.gpu.plan import Plan
from bonsai_run.gpu.sequence_plan import Plane, Strip
from bonsai_run.gpu.step import Replayer
from bonsai_run.gpu.vram import HEADROOM_BYTES
from bonsai_run.gpu.weights import PIECE_BYTES, UploadPiece, upload_pieces

# Where each of eight channels lies in a word of q4_0. See cuda/common/kv.cuh.
_NIBBLE_SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.uint32)


def _pieces(parts: list[list[Buffer]]) -> list[list[Buffer]]:
    """Cuts parts into pieces that fit an upload's pinned memory. Both are buffers end to end."""
    pieces = []
    for buffers in parts:
        starts = list(accumulate((buffer.size for buffer in buffers), initial=0))
        for first in range(0, starts[-1], PIECE_BYTES):
            piece = []
            for start, buffer in zip(starts, buffers, strict=False):
                begin, end = max(0, first - start), min(buffer.size, first + PIECE_BYTES - start)
                if begin < end:
                    piece.append(buffer.part(begin, end - begin))
            pieces.append(piece)
    return pieces


class Sequences:
    """What an engine's sequences have in common."""

    def __init__(self, stream: Stream, plan: Plan, buffers: Buffers) -> None:
        self.stream = stream
        self.plan = plan.sequence
        self.open: set[GpuSequence] = set()
        self.replayer = Replayer(stream, plan, buffers)
        # With a drafter, this brings its part of a sequence's KV cache up to date.
        self.feed_drafter: Callable[[GpuSequence], None] = ignore
        self.segments = Segments(stream, plan.sequence, buffers["strips"])

    def allocate(self, owner: "GpuSequence", size: int) -> Buffer:
        """Allocates VRAM for a sequence. Only a sequence that is alone may use the headroom."""
        is_alone = self.open <= {owner}
        return self.stream.allocate(size, 0 if is_alone else HEADROOM_BYTES)


class GpuSequence(Sequence):
    def __init__(self, sequences: Sequences, context: int) -> None:
        super().__init__(context)
        self._deferring_from: int | None = None  # The position at which its log of updates began.
        self._mark_memory: Buffer | None = None
        # If this is set, it holds the recurrent state. Prefill reads it there, which spares a copy.
        self._uncopied: Snapshot | None = None
        self.queued_drafts: Drafts = []  # The draft model's last drafts.
        self._sequences = sequences
        self._stream = sequences.stream
        self._plan = plan = sequences.plan
        self.state = sequences.allocate(self, plan.state_bytes)
        self.cache = KvCache(sequences.segments, partial(sequences.allocate, self))
        sequences.open.add(self)
        try:
            self.clear(context)
        except BaseException:
            self.close()
            raise

    @property
    def shared_length(self) -> int:
        return self.cache.prefix_length or self.cache.tail.read_length

    @property
    def sharing_key(self) -> int:
        shared = self.cache.shared
        return shared.memory.address if shared else 0

    @property
    def unfed(self) -> int:
        """The positions that the target has run, and the drafter has not."""
        return len(self.tokens) - self.fed

    def row(
        self, position: int, token: int = abi.NO_TOKEN, run_length: int = 1, deferred: int = 0
    ) -> Any:
        self._copy_state_in()
        tail = self.cache.tail
        prefix = self.cache.prefix or tail
        return abi.Row(
            self.state.address,
            tail.address,
            prefix.address,
            tail.capacity,
            prefix.capacity,
            tail.start,
            position,
            token,
            run_length,
            deferred,
        )

    def _copy_state_in(self) -> None:
        if self._uncopied:
            recurrent, _ = self._parts_of(self._uncopied.state)
            self._stream.copy([self.state], [recurrent])
            self._uncopied = None

    def take_initial_state(self, chunk_tokens: int) -> Snapshot | None:
        """Returns the snapshot that the next prefill chunk must read its state from, if any."""
        if chunk_tokens < abi.CONV_KERNEL:  # The chunk would not write all of the conv's history.
            return None
        snapshot, self._uncopied = self._uncopied, None
        return snapshot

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
            self._sequences.replayer.keep_deferred(row)
            self._deferring_from = None

    def next_tokens(self, count: int) -> Buffer:
        """Returns the place for the tokens that follow those that have been run."""
        return self.cache.ids(len(self.tokens), count)

    def write_tokens(self, tokens: list[int]) -> None:
        self._stream.write(self.next_tokens(len(tokens)), np.array(tokens, np.int32))

    def plane(self, plane: Plane) -> Buffer:
        """Returns one layer's keys or values, in a sequence that has no prefix."""
        tail = self.cache.tail
        assert not tail.start
        return tail.memory.part(tail.capacity * plane.offset, tail.capacity * plane.token_bytes)

    def read_plane(self, plane: Plane, kind: KvType) -> Floats:
        """Returns one layer's keys or values, as [KV head, token, channel]."""
        data = self._stream.read(self.plane(plane), np.uint8)
        shape = (plane.heads, self.cache.tail.capacity, -1)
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

    def append(self, tokens: list[int], hidden_states: Buffer) -> None:
        """Takes tokens that a long pass has run, and puts their hidden states into the ring."""
        size = self._plan.hidden_state_bytes
        positions = self._plan.hidden_states.positions
        first = len(self.tokens)
        before_wrap = min(len(tokens), positions - first % positions)
        sources = [hidden_states.part(0, before_wrap * size)]
        sources.append(hidden_states.part(before_wrap * size, (len(tokens) - before_wrap) * size))
        ring = self.state.part(self._plan.recurrent_bytes, positions * size)
        self._stream.copy([ring.part(first % positions * size), ring], sources)
        self.tokens += tokens

    def _cached(self, start: int, end: int) -> list[list[Buffer]]:
        """Returns what each strip of the KV cache holds of these positions."""
        return [self.cache.parts(strip, start, end) for strip in self._sequences.segments.strips]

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
        self._uncopied = None

    @property
    def _positions_in_use(self) -> int:
        return len(self.tokens) + self.queued + 1  # The token sampled last is there too.

    def resize(self, context: int) -> None:
        self.cache.keep(self._positions_in_use if self.context else 0, context)
        self.context = context

    def clear(self, context: int | None = None) -> None:
        context = self.context if context is None else context
        self._stream.device.enter()
        self._reset_to([])
        for part in self._recurrent(0):
            self._stream.zero(part)
        self.context = 0
        if context:
            self.cache.clear(context)
        else:
            self.cache.close()
        self.context = context

    def _allocate_snapshot(self) -> Buffer:
        try:
            return self._stream.allocate(self._plan.snapshot_bytes, HEADROOM_BYTES)
        except OutOfMemoryError:  # No kernel reads a snapshot, so it may lie on the host.
            return self._stream.allocate_on_host(self._plan.snapshot_bytes, must_pin=False)

    def _fill(self, snapshot: Snapshot) -> Snapshot:
        self._sequences.feed_drafter(self)
        self.apply_deferred()
        self._copy_state_in()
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

    def _restore(self, snapshot: Snapshot, source: Self, context: int, may_share: bool) -> None:
        self._stream.device.enter()
        if source is self:
            self.cache.keep(snapshot.length, context)
        else:
            self._reset_to([])
            self.context = 0
            self.cache.take(source.cache, snapshot.length, context, may_share)
        self.context = context
        _, hidden_states = self._parts_of(snapshot.state)
        self._stream.copy([self.hidden_states(snapshot.length - 1)], [hidden_states])
        self._reset_to(source.tokens[: snapshot.length])
        self._uncopied = snapshot
        if not (may_share and self._stream.is_in_vram(snapshot.state)):
            self._copy_state_in()

    def restore(self, snapshot: Snapshot, source: Self) -> None:
        self._restore(snapshot, source, self.context, may_share=False)

    def continue_from(self, snapshot: Snapshot, source: Self, context: int) -> None:
        if source is not self:
            source.cache.prepare_to_lend(snapshot.length, source._positions_in_use, source.context)
        self._restore(snapshot, source, context, may_share=True)

    def save(self, snapshot: Snapshot, start: int = 0) -> Iterator[Bytes]:
        device = self._stream.device
        device.enter()
        pinned = device.allocate_staging(PIECE_BYTES)
        try:
            state = [[part] for part in self._parts_of(snapshot.state)]
            for piece in _pieces(self._cached(start, snapshot.length) + state):
                size = 0
                for part in piece:
                    device.read(part.address, pinned[size : size + part.size], self._stream.handle)
                    size += part.size
                yield pinned[:size]
        finally:
            device.free(pinned)

    def without_drafter(self, pieces: list[Bytes], positions: int) -> list[Bytes]:
        if not self._plan.hidden_state_bytes:
            return pieces

        def count(strips: list[Strip]) -> int:
            return sum(abi.ceil_div(positions * strip.width, PIECE_BYTES) for strip in strips)

        strips = self._sequences.segments.strips
        of_target = [strip for strip in strips if strip.offset < self._plan.target_token_bytes]
        state_pieces = abi.ceil_div(self._plan.recurrent_bytes, PIECE_BYTES)
        return pieces[: count(of_target)] + pieces[count(strips) :][:state_pieces]

    def load(self, tokens: list[int], read_piece: PieceReader) -> None:
        self.check_room(len(tokens))
        self._stream.device.enter()
        length = len(self.tokens) + len(tokens)
        state = [[part] for part in self._recurrent(length)]
        destinations = _pieces(self._cached(len(self.tokens), length) + state)
        pieces = [
            UploadPiece(part.size, partial(read_piece, i), part)
            for i, (part,) in enumerate(destinations)
        ]
        upload_pieces(self._stream, pieces)
        self._reset_to(self.tokens + tokens)

    def close(self) -> None:
        self._stream.free(self.state)
        self.cache.close()
        if self._mark_memory:
            self._stream.free(self._mark_memory)
        self._sequences.open.discard(self)
        self._uncopied = None
        self.context = 0
