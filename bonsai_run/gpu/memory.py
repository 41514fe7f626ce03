"""A CUDA stream, which owns the memory that its work uses."""

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from bonsai_run.errors import OutOfMemoryError
from bonsai_run.gpu.abi import Buffer, Buffers, Launch
from bonsai_run.gpu.fit import lay_out
from bonsai_run.gpu.vram import SLACK_BYTES

if TYPE_CHECKING:
    from bonsai_run.gpu.driver import Device

T = TypeVar("T")


def carve(whole: Buffer, sizes: dict[str, int]) -> Buffers:
    return {name: whole.part(offset, sizes[name]) for name, offset in lay_out(sizes)[0].items()}


class Stream:
    """It counts its own bytes against the room that it found, because the driver's count drifts as kernels load."""

    def __init__(self, device: "Device") -> None:
        device.enter()
        self.device, self.handle = device, device.stream()
        self.held = self._limit = 0
        self._buffers: dict[Buffer, int | np.ndarray] = {}  # each with its address in VRAM, or its pinned array
        self._others: list[Any] = [self.handle]
        self.spare_pinned: list[np.ndarray] = []  # from one upload to the next: pinning is slow
        self.limit()

    def limit(self, wanted: float = float("inf")) -> int:
        """The bytes that it may hold. If `wanted` is more, it asks whether other programs gave memory back."""
        if wanted > self._limit:
            self._limit = max(self._limit, self.held + self.device.memory()[0] - SLACK_BYTES)
        return self._limit

    def own(self, thing: T) -> T:
        """Frees an event, a graph or pinned memory on closing."""
        self._others.append(thing)
        return thing

    def disown(self, thing: Any) -> None:
        """Frees it now. The stream must be done with it."""
        self._others = [own for own in self._others if own is not thing]
        self.device.free(thing)

    def allocate(self, size: int, headroom: int = 0) -> Buffer:
        """`headroom` bytes must be left over."""
        self.device.enter()
        if (wanted := self.held + size + headroom) > self.limit(wanted):
            raise OutOfMemoryError("the GPU ran out of memory; close other programs that use it, or lower `context`")
        address = self.device.allocate(max(size, 1))
        self._buffers[buffer := Buffer(address, size)] = address
        self.held += size
        return buffer

    def allocate_on_host(self, size: int) -> Buffer:
        pinned = self.device.allocate_pinned(max(size, 1))
        self._buffers[buffer := Buffer(pinned.ctypes.data, size)] = pinned
        return buffer

    def allocate_zeroed(self, sizes: dict[str, int]) -> Buffers:
        self.zero(whole := self.allocate(lay_out(sizes)[1]))
        return carve(whole, sizes)

    def upload(self, array: np.ndarray) -> Buffer:
        self.write(buffer := self.allocate(array.nbytes), array)
        return buffer

    def free(self, buffer: Buffer) -> None:
        if buffer in self._buffers:
            self.device.enter()
            self.device.drain(self.handle)
            self.held -= buffer.size if isinstance(memory := self._buffers.pop(buffer), int) else 0
            self.device.free(memory)

    def close(self) -> None:
        self.device.enter()
        self.device.drain(self.handle)
        for buffer in list(self._buffers):
            self.free(buffer)
        while self._others:
            self.device.free(self._others.pop())

    def synchronize(self) -> None:
        self.device.synchronize(self.handle)

    def zero(self, buffer: Buffer) -> None:
        if buffer.size:
            self.device.zero(buffer.address, buffer.size, self.handle)

    def fill(self, buffer: Buffer, word: int) -> None:
        """Unlike `write`, it does not stall the stream."""
        self.device.fill(buffer.address, word, buffer.size // 4, self.handle)

    def write(self, buffer: Buffer, array: np.ndarray) -> None:
        self.device.write(buffer.part(0, array.nbytes).address, array, self.handle)

    def read(self, buffer: Buffer, dtype: type, count: int = -1) -> np.ndarray:
        array: np.ndarray = np.empty(buffer.size // np.dtype(dtype).itemsize if count < 0 else count, dtype)
        return self.device.read(buffer.part(0, array.nbytes).address, array, self.handle)

    def copy(self, destinations: list[Buffer], sources: list[Buffer]) -> None:
        for destination, source in zip(destinations, sources, strict=True):
            if source.size:
                self.device.copy(destination.part(0, source.size).address, source.address, source.size, self.handle)

    def launch(self, *launches: Launch) -> None:
        for launch in launches:
            self.device.launch(launch, self.handle)

    def capture(self, launches: list[Launch]) -> Any:
        """A graph for `replay`."""
        return self.own(self.device.capture(launches, self.handle))

    def replay(self, graph: Any) -> None:
        self.device.replay(graph, self.handle)
