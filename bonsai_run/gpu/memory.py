"""A CUDA stream, which owns the memory that its work uses."""

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from bonsai_run.errors import OutOfMemoryError, PinnedMemoryError
from bonsai_run.gpu.abi import Buffer, Buffers, Launch
from bonsai_run.gpu.fit import aligned_size, total_size
from bonsai_run.gpu.vram import SLACK_BYTES

if TYPE_CHECKING:
    from bonsai_run.gpu.driver import Device

T = TypeVar("T")


def carve(whole: Buffer, sizes: dict[str, int]) -> Buffers:
    """Cuts a buffer of `total_size(sizes)` bytes into buffers of these sizes."""
    buffers = {}
    offset = 0
    for name, size in sizes.items():
        buffers[name] = whole.part(offset, size)
        offset += aligned_size(size)
    return buffers


class Stream:
    """Queues work on a device, and frees all that it allocated when it is closed.

    It keeps count of its bytes, because the driver's count drifts as kernels are loaded.
    """

    def __init__(self, device: "Device") -> None:
        device.enter()
        self.device = device
        self.handle = device.stream()
        self.held = 0  # Bytes of VRAM.
        self._limit = 0
        # Each buffer maps to its address in VRAM, or to its pinned array.
        self._buffers: dict[Buffer, int | np.ndarray] = {}
        self._others: list[Any] = [self.handle]
        self.spare_pinned: list[np.ndarray] = []  # Pinning is slow, so uploads reuse these.
        self.limit()

    def limit(self, wanted: float = float("inf")) -> int:
        """Returns the bytes that the stream may hold.

        If `wanted` is more, it first asks the driver whether other programs gave memory back.
        """
        if wanted > self._limit:
            self._limit = max(self._limit, self.held + self.device.free_bytes() - SLACK_BYTES)
        return self._limit

    def adopt(self, thing: T) -> T:
        """Returns an event, a graph or pinned memory, and frees it when the stream is closed."""
        self._others.append(thing)
        return thing

    def release(self, thing: Any) -> None:
        """Frees an adopted thing now. The stream must be done with it."""
        self._others = [other for other in self._others if other is not thing]
        self.device.free(thing)

    def allocate(self, size: int, headroom: int = 0) -> Buffer:
        """Allocates VRAM, or raises OutOfMemoryError unless `headroom` bytes would be left."""
        self.device.enter()
        wanted = self.held + size + headroom
        if wanted > self.limit(wanted):
            raise OutOfMemoryError(
                "the GPU ran out of memory; close other programs that use it, or lower `context`"
            )
        address = self.device.allocate(max(size, 1))
        buffer = Buffer(address, size)
        self._buffers[buffer] = address
        self.held += size
        return buffer

    def allocate_pinned(self, size: int) -> np.ndarray:
        """Allocates and adopts host memory for kernels, if need be at the uploads' expense."""
        while True:
            try:
                return self.adopt(self.device.allocate_pinned(size))
            except PinnedMemoryError:
                if not self.spare_pinned:
                    raise
                self.release(self.spare_pinned.pop())

    def allocate_on_host(self, size: int, must_pin: bool) -> Buffer:
        """Allocates host memory. Kernels can address it only if `must_pin` is set."""
        allocate = self.device.allocate_pinned if must_pin else self.device.allocate_staging
        pinned = allocate(max(size, 1))
        buffer = Buffer(pinned.ctypes.data, size)
        self._buffers[buffer] = pinned
        return buffer

    def is_in_vram(self, buffer: Buffer) -> bool:
        """Returns whether a whole allocation lies in VRAM, and not on the host."""
        return isinstance(self._buffers[buffer], int)

    def allocate_zeroed(self, sizes: dict[str, int]) -> Buffers:
        whole = self.allocate(total_size(sizes))
        self.zero(whole)
        return carve(whole, sizes)

    def upload(self, array: np.ndarray) -> Buffer:
        buffer = self.allocate(array.nbytes)
        self.write(buffer, array)
        return buffer

    def free(self, buffer: Buffer) -> None:
        if buffer in self._buffers:
            self.device.enter()
            self.device.drain(self.handle)
            memory = self._buffers.pop(buffer)
            if isinstance(memory, int):
                self.held -= buffer.size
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
        """Fills a buffer with a 32-bit word. Unlike `write`, this does not stall the stream."""
        self.device.fill(buffer.address, word, buffer.size // 4, self.handle)

    def write(self, buffer: Buffer, array: np.ndarray) -> None:
        self.device.write(buffer.part(0, array.nbytes).address, array, self.handle)

    def read(self, buffer: Buffer, dtype: type, count: int = -1) -> np.ndarray:
        """Waits for the stream, and returns a buffer's first `count` values, or all of them."""
        if count < 0:
            count = buffer.size // np.dtype(dtype).itemsize
        array: np.ndarray = np.empty(count, dtype)
        return self.device.read(buffer.part(0, array.nbytes).address, array, self.handle)

    def copy(self, destinations: list[Buffer], sources: list[Buffer]) -> None:
        for destination, source in zip(destinations, sources, strict=True):
            if source.size:
                self.device.copy(
                    destination.part(0, source.size).address,
                    source.address,
                    source.size,
                    self.handle,
                )

    def launch(self, *launches: Launch) -> None:
        for launch in launches:
            self.device.launch(launch, self.handle)

    def capture(self, launches: list[Launch]) -> Any:
        """Returns a CUDA graph of these launches, for `replay`."""
        return self.adopt(self.device.capture(launches, self.handle))

    def replay(self, graph: Any) -> None:
        self.device.replay(graph, self.handle)
