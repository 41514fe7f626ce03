"""The VRAM of KV caches. Sequences that begin alike hold that beginning once.

A cache is a tail, which only it writes, and perhaps a prefix, which it reads from another cache's
tail. That segment lives on after its writer has left, for as long as it has readers. Kernels find
segments through a step's rows, so a segment may move at any time between steps.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bonsai_run.errors import OutOfMemoryError
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Buffer, Launch
from bonsai_run.gpu.memory import Stream
from bonsai_run.gpu.sequence_plan import TOKEN_ID_BYTES, SequencePlan, Strip

_COPIED_POSITIONS = 512  # A block copies this many positions of a strip.
_SPARE_POSITIONS = 256  # A segment is not worth moving to free less than this.
_NO_MEMORY = Buffer(0, 0)


@dataclass(eq=False)
class Segment:
    """Room for `capacity` positions from `start` on. The ids of earlier tokens lie in front."""

    memory: Buffer = _NO_MEMORY
    start: int = 0
    capacity: int = 0
    has_writer: bool = True
    readers: set["KvCache"] = field(default_factory=set)

    @property
    def read_length(self) -> int:
        """How many positions the caches that have this segment as their prefix need."""
        return max((reader.prefix_length for reader in self.readers), default=0)

    @property
    def address(self) -> int:
        """Where its planes begin."""
        return self.memory.address + TOKEN_ID_BYTES * self.start

    def part(self, strip: Strip, first: int, end: int) -> Buffer:
        offset = self.capacity * strip.offset + (first - self.start) * strip.width
        return self.memory.part(TOKEN_ID_BYTES * self.start + offset, (end - first) * strip.width)

    def encoded(self) -> Any:
        return abi.KvSegment(self.address, self.capacity, self.start)


class Segments:
    """Allocates, copies and frees the segments of one engine."""

    def __init__(self, stream: Stream, plan: SequencePlan, strips: Buffer) -> None:
        self.stream = stream
        self.plan = plan
        self.strips = plan.strips
        self.held = 0  # Bytes of VRAM.
        self._strips_address = strips.address
        stream.write(strips, np.array(self.strips, np.int32))

    def size(self, start: int, context: int) -> int:
        return TOKEN_ID_BYTES * start + self.plan.cache_bytes(context - start)

    def suits(self, memory: Buffer, start: int, context: int) -> bool:
        """Returns whether the memory holds such a segment, and is not over twice its size."""
        size = self.size(start, context)
        return size <= memory.size <= 2 * size + _SPARE_POSITIONS * self.plan.token_bytes

    def lay_out(self, memory: Buffer, start: int) -> Segment:
        return Segment(memory, start, self.plan.capacity_in(memory.size - TOKEN_ID_BYTES * start))

    def allocate(self, start: int, context: int, allocate: Callable[[int], Buffer]) -> Segment:
        memory = allocate(self.size(start, context))
        self.held += memory.size
        return self.lay_out(memory, start)

    def _free(self, memory: Buffer) -> None:
        self.stream.free(memory)
        self.held -= memory.size

    def copy(self, destination: Segment, source: Segment, first: int, end: int) -> None:
        if first >= end:
            return
        parts = abi.ceil_div(end - first, _COPIED_POSITIONS)
        segments = destination.encoded(), source.encoded()
        args = abi.CopyArgs(*segments, self._strips_address, first, end - first, parts)
        blocks = len(self.strips) * parts
        self.stream.launch(Launch("decode.copy_cache", blocks, abi.THREADS, 0, args))

    def trim(self, segment: Segment) -> None:
        """Frees what nothing reads of a segment that has no writer, if that is much of it."""
        if segment.has_writer:
            return
        length = segment.read_length
        if length and segment.capacity < length + length // 4 + _SPARE_POSITIONS:
            return
        smaller = Segment()
        if length:
            try:
                smaller = self.allocate(0, length, self.stream.allocate)
            except OutOfMemoryError:
                return
            self.copy(smaller, segment, 0, length)
        self._free(segment.memory)
        segment.memory, segment.capacity = smaller.memory, smaller.capacity


class KvCache:
    """One sequence's keys, values and token ids. `allocate` gives it VRAM, or raises."""

    def __init__(self, segments: Segments, allocate: Callable[[int], Buffer]) -> None:
        self.tail = Segment()
        self.prefix: Segment | None = None
        self._segments = segments
        self._allocate = allocate
        self._lent_positions = 0  # How many positions others have copied from the tail.

    @property
    def prefix_length(self) -> int:
        return self.tail.start

    @property
    def shared(self) -> Segment | None:
        """The segment that holds its first positions, if other caches read that too."""
        return self.prefix or (self.tail if self.tail.readers else None)

    def ids(self, first: int, count: int) -> Buffer:
        """Returns the place of these tokens' ids."""
        return self.tail.memory.part(TOKEN_ID_BYTES * first, TOKEN_ID_BYTES * count)

    def parts(self, strip: Strip, first: int, end: int) -> list[Buffer]:
        """Returns the places of these positions of a strip, in order."""
        boundary = min(max(first, self.prefix_length), end)
        parts = []
        if self.prefix and first < boundary:
            parts.append(self.prefix.part(strip, first, boundary))
        if boundary < end:
            parts.append(self.tail.part(strip, boundary, end))
        return parts

    def _switch_to(self, prefix: Segment | None, tail: Segment) -> None:
        old_prefix, old_tail = self.prefix, self.tail
        self.prefix, self.tail = prefix, tail
        self._lent_positions = 0
        if old_prefix:
            old_prefix.readers.discard(self)
        if prefix:
            prefix.readers.add(self)
        if old_prefix:
            self._segments.trim(old_prefix)
        if old_tail.memory != tail.memory:
            old_tail.has_writer = False
            self._segments.trim(old_tail)

    def close(self) -> None:
        self._switch_to(None, Segment())

    def _fill(self, tail: Segment, source: "KvCache", end: int) -> None:
        """Copies all that a new tail must hold of the source's first `end` positions."""
        self._segments.stream.copy([tail.memory], [source.ids(0, tail.start)])
        if source.prefix:
            self._segments.copy(tail, source.prefix, tail.start, min(end, source.prefix_length))
        self._segments.copy(tail, source.tail, max(tail.start, source.prefix_length), end)

    def _move(self, start: int, end: int, context: int) -> None:
        """Moves the positions from `start` to `end` to a new tail. Earlier ones stay put."""
        tail = self._segments.allocate(start, context, self._allocate)
        self._fill(tail, self, end)
        self._switch_to((self.prefix or self.tail) if start else None, tail)

    def keep(self, end: int, context: int) -> None:
        """Keeps the first `end` positions, and makes room to write from there up to `context`.

        If that raises OutOfMemoryError, the cache is unchanged.
        """
        tail = self.tail
        shared_length = tail.start or tail.read_length
        start = min(shared_length, end - end % abi.PREFIX_ALIGNMENT)
        is_writable = start == shared_length
        if is_writable and self._segments.suits(tail.memory, tail.start, context):
            return
        try:
            self._move(start, end, context)
        except OutOfMemoryError:  # A tail that is only too large will do.
            if not is_writable or context >= tail.start + tail.capacity:
                raise

    def _empty_tail(self, start: int, context: int) -> Segment:
        """Returns a tail to overwrite. If there is no VRAM for one, the cache is left closed."""
        if not self.tail.readers and self._segments.suits(self.tail.memory, start, context):
            return self._segments.lay_out(self.tail.memory, start)
        self.close()
        return self._segments.allocate(start, context, self._allocate)

    def clear(self, context: int) -> None:
        """Forgets all positions, and makes room for `context`. See `_empty_tail` for failures."""
        self._switch_to(None, self._empty_tail(0, context))

    def take(self, source: "KvCache", end: int, context: int, may_share: bool) -> None:
        """Does as `clear`, and then holds the first `end` positions of another cache."""
        start = end - end % abi.PREFIX_ALIGNMENT if may_share else 0
        if source.prefix:
            start = min(start, source.prefix_length)
        tail = self._empty_tail(start, context)
        self._fill(tail, source, end)
        self._switch_to((source.prefix or source.tail) if start else None, tail)

    def prepare_to_lend(self, length: int, end: int, context: int) -> None:
        """Gets ready for another cache to take `length` positions. This one keeps its first `end`.

        Only a prefix is shared, so what lies in a tail behind one must be copied. Once such copies
        have cost as much as joining the two would, they are joined, into a new prefix.
        """
        if not self.prefix:
            return
        self._lent_positions += max(0, length - length % abi.PREFIX_ALIGNMENT - self.prefix_length)
        if self._lent_positions >= self.prefix_length:
            with suppress(OutOfMemoryError):
                self._move(0, end, context)
