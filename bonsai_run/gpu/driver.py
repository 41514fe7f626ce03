"""Checked calls into the CUDA driver. Only this module imports `cuda`."""

import ctypes
import os
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import astuple
from functools import lru_cache
from typing import Any

import numpy as np

from bonsai_run import system
from bonsai_run.errors import (
    BonsaiError,
    GpuFaultError,
    NoGpuError,
    OutOfMemoryError,
    PinnedMemoryError,
    warn,
)
from bonsai_run.gpu import build
from bonsai_run.gpu.abi import Card, Launch
from bonsai_run.gpu.build import MODULES, TIERS, choose_binary

try:
    from cuda.bindings import driver as cu
except ModuleNotFoundError as error:
    raise NoGpuError("this system has no CUDA driver") from error
except ImportError as error:
    raise NoGpuError(f"cuda-python is installed but fails to load: {error}") from error

_SLOW_SECONDS = 1.0
OLDEST_DRIVER = 12000
_UPDATE = "install a newer NVIDIA driver (580 or later)"
_TOO_OLD = (
    "UNSUPPORTED_PTX_VERSION",
    "NO_BINARY_FOR_GPU",
    "INVALID_PTX",
    "INVALID_IMAGE",
    "NEWER_DRIVER",
)
_FAULTS = (
    "LAUNCH_FAILED",
    "ILLEGAL_ADDRESS",
    "ILLEGAL_INSTRUCTION",
    "LAUNCH_TIMEOUT",
    "MISALIGNED_ADDRESS",
)
_DESTROYERS = {
    "CUstream": "cuStreamDestroy",
    "CUevent": "cuEventDestroy",
    "CUgraphExec": "cuGraphExecDestroy",
}
Handle = Any  # A stream, event, graph or function.


_started_in: set[int] = set()  # The process that has started the driver.


def _check_not_forked() -> None:
    if _started_in - {os.getpid()}:
        raise BonsaiError(
            "CUDA cannot be used in a process that was forked after its parent used it; "
            'start workers with multiprocessing.get_context("spawn")'
        )


def _call(name: str, *arguments: Any) -> Any:
    try:
        status, *results = getattr(cu, name)(*arguments)
    except RuntimeError as error:  # The bindings raise this for a call that the driver lacks.
        raise NoGpuError(f"the NVIDIA driver is too old ({name} is missing); {_UPDATE}") from error
    if not status:
        return results[0] if len(results) == 1 else results
    _check_not_forked()
    if status.name.endswith(_TOO_OLD):
        raise NoGpuError(
            f"the NVIDIA driver is too old for these kernels ({status.name}); {_UPDATE}"
        )
    if status.name.endswith("OUT_OF_MEMORY"):
        raise OutOfMemoryError(
            "the GPU ran out of memory; close other programs that use it, or lower `context`"
        )
    system.gpu_fault.set()
    if status.name.endswith((*_FAULTS, "COOPERATIVE_LAUNCH_TOO_LARGE")):
        raise GpuFaultError(
            f"a GPU kernel failed ({status.name}); "
            "if other programs share the GPU, try `engine=graph`"
        )
    raise GpuFaultError(
        f"the CUDA driver reports {status.name} in {name}; see whether `nvidia-smi` works"
    )


def _start(index: int) -> int:
    """Starts the driver, checks that it has that GPU, and returns its CUDA version."""
    _check_not_forked()
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError) as error:  # The bindings raise these if there is no library.
        raise NoGpuError("no NVIDIA driver was found; install one to use a GPU") from error
    if status:
        raise NoGpuError(
            f"the NVIDIA driver offers no GPU ({status.name}); "
            "check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    _started_in.add(os.getpid())
    version: int = _call("cuDriverGetVersion")
    if version < OLDEST_DRIVER:
        raise NoGpuError(
            f"the NVIDIA driver is too old (CUDA {version // 1000}.{version % 1000 // 10}); "
            f"{_UPDATE}"
        )
    count = _call("cuDeviceGetCount")
    if index >= count:
        raise NoGpuError(
            f"there is no GPU cuda:{index}; this machine has {count}, counted from cuda:0"
        )
    return version


def _limits() -> Card | None:
    """Reads BONSAI_GPU_LIMITS, with which a large card can stand in for a small one."""
    text = os.environ.get("BONSAI_GPU_LIMITS")
    if not text:
        return None
    try:
        card = Card(*map(int, text.split(",")))
    except (TypeError, ValueError):
        card = Card(0, 0, 0)
    if card.tier not in TIERS or card.multiprocessors < 1:
        raise BonsaiError(
            f"BONSAI_GPU_LIMITS={text} is not tier,multiprocessors,shared bytes[,L2 bytes], "
            "such as 80,28,101376"
        )
    return card


def _release(device: Handle, context: Handle, modules: dict[str, Handle]) -> None:
    cu.cuCtxSetCurrent(context)
    for module in modules.values():
        cu.cuModuleUnload(module)
    cu.cuDevicePrimaryCtxRelease(device)


@lru_cache(256)  # Making a configuration takes longer than the launch.
def _early_config(*shape: Any) -> Any:
    """Returns the configuration of a launch that may start before the last kernel has ended."""
    config = cu.CUlaunchConfig()
    overlap = cu.CUlaunchAttribute()
    overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = shape[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = shape[3:6]
    config.sharedMemBytes, config.hStream = shape[6:]
    config.attrs = [overlap]
    config.numAttrs = 1
    return config


class Device:
    """One GPU, with its context and its kernels."""

    can_time = True
    setup_seconds = 0.0  # The time spent so far on loading kernels and capturing graphs.

    def __init__(self, index: int = 0, limits: Card | None = None) -> None:
        self._version = _start(index)
        self._device = _call("cuDeviceGet", index)

        def attribute(name: str) -> int:
            key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_call("cuDeviceGetAttribute", key, self._device))

        self.name: str = _call("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode()
        capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute(
            "COMPUTE_CAPABILITY_MINOR"
        )
        if capability < TIERS[-1]:
            raise NoGpuError(
                f"the {self.name} is too old (compute capability {capability / 10}); "
                "7.0 is the least"
            )
        whole = Card(
            TIERS[0],
            attribute("MULTIPROCESSOR_COUNT"),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            attribute("L2_CACHE_SIZE"),
        )
        limits = limits or _limits() or whole
        self._binary = choose_binary(capability, limits.tier)
        multiprocessors = min(whole.multiprocessors, limits.multiprocessors)
        self.card = Card(
            self._binary.tier,
            multiprocessors,
            min(whole.shared_bytes, limits.shared_bytes),
            min(whole.l2_bytes, limits.l2_bytes),
        )
        self._capability = capability
        if not build.is_checkout() and not self._binary.path("decode").exists():
            self._binary = self._binary.as_ptx()  # The install was built for other cards.
        self._compile(MODULES)
        self.cooperative = bool(attribute("COOPERATIVE_LAUNCH"))
        self._is_integrated = bool(attribute("INTEGRATED"))
        if self._is_integrated:  # There the driver's default is to sleep, and it wakes slowly.
            cu.cuDevicePrimaryCtxSetFlags(self._device, cu.CUctx_flags.CU_CTX_SCHED_SPIN)
        self._context = _call("cuDevicePrimaryCtxRetain", self._device)
        self._modules: dict[str, Handle] = {}
        self._kernels: dict[str, Handle] = {}
        self.close = weakref.finalize(self, _release, self._device, self._context, self._modules)
        self.close.atexit = False
        try:
            self.enter()
            self._fall_back_to_ptx_if_refused()
        except BonsaiError:
            self.close()
            raise

    def enter(self) -> None:
        """Makes the context current, as each thread must. A failure shows in the next call."""
        cu.cuCtxSetCurrent(self._context)

    def _fall_back_to_ptx_if_refused(self) -> None:
        """Loads the first module. A Jetson may refuse a cubin that should suit it."""
        try:
            self._module("decode")
        except NoGpuError:
            if not self._binary.is_cubin:
                raise
            self._binary = self._binary.as_ptx()
            self._module("decode")

    def _compile(self, modules: Collection[str]) -> None:
        """In a checkout, compiles the modules that are missing or older than their sources."""
        if all(self._binary.path(module).exists() for module in modules):
            return
        if not build.is_checkout():
            raise BonsaiError(
                f"this install has no kernels for the {self.name}; install the package again, "
                f"with BONSAI_TARGETS={self._capability} or BONSAI_TARGETS=all"
            )
        try:
            with self._saying_if_slow():
                build.compile_missing(modules, [self._binary])
        except ImportError as error:
            raise BonsaiError(
                "the kernels are not compiled from the present sources; run `make kernels`"
            ) from error

    def _module(self, name: str) -> Handle:
        if name not in self._modules:
            self._compile([name])
            with nullcontext() if self._binary.is_cubin else self._saying_if_slow():
                self._modules[name] = _call(
                    "cuModuleLoadData", self._binary.path(name).read_bytes() + b"\0"
                )
        return self._modules[name]

    @contextmanager
    def _saying_if_slow(self) -> Iterator[None]:
        """Tells the user if the block is slow. The driver does not say whether it must compile."""
        message = "compiling the kernels for this card; later runs are quick"
        # A daemon finds the call that a warning is for in the context.
        notice = threading.Timer(_SLOW_SECONDS, copy_context().run, [warn, message])
        notice.start()
        try:
            yield
        finally:
            notice.cancel()

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        # A nested block's time is counted once, since the outer block sets the total last.
        start = time.perf_counter() - self.setup_seconds
        yield
        self.setup_seconds = time.perf_counter() - start

    def kernel(self, qualified_name: str) -> Handle:
        """Returns the kernel called "module.name", and loads its module if need be."""
        if qualified_name not in self._kernels:
            module, name = qualified_name.split(".")
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with self._setting_up():
                function = _call("cuModuleGetFunction", self._module(module), name.encode())
                _call("cuFuncSetAttribute", function, limit, self.card.shared_bytes)
            self._kernels[qualified_name] = function
        return self._kernels[qualified_name]

    @property
    def arithmetic(self) -> str:
        """Names all that decides how this device rounds."""
        code = b"".join(self._binary.path(module).read_bytes() for module in MODULES)
        card = self.card
        shape = (card.tier, card.multiprocessors, card.shared_bytes)
        return f"{self.name} {shape} {zlib.crc32(code):08x}"

    @property
    def description(self) -> str:
        """Names the card and the driver, for a user's report."""
        return f"{self.name}, sm_{self._capability}, {astuple(self.card)}, CUDA {self._version}"

    @property
    def identity(self) -> str:
        """Changes with the card, the driver's CUDA version or the kernels. It is quick to find."""
        paths = [self._binary.path(module) for module in MODULES]
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        return f"{self.description} {stamps}"

    def read_nvml(self, reading: Callable[[Any, int], float]) -> float | None:
        """Returns what `reading` gets from NVML's module and this card's handle, if it can."""
        try:
            from cuda.bindings import nvml

            nvml.init_v2()
            return reading(nvml, nvml.device_get_handle_by_pci_bus_id_v2(self.bus_id()))
        except Exception:  # Old bindings, no library and no sensor each raise a different class.
            return None

    def _memory(self) -> tuple[int, int]:
        """Returns the free bytes and the total."""
        self.enter()
        free, total = _call("cuMemGetInfo")
        if self._is_integrated:  # It shares the host's memory, and cached files count as used.
            free = max(free, min(total, system.available_memory()))
        elif system.has_windows_driver():  # It reports a budget, part of which it would page out.
            unused = self.read_nvml(lambda nvml, card: nvml.device_get_memory_info_v2(card).free)
            free = free if unused is None else min(free, int(unused))
        return free, total

    def free_bytes(self) -> int:
        return self._memory()[0]

    def bus_id(self) -> str:
        return str(_call("cuDeviceGetPCIBusId", 32, self._device).split(b"\0")[0].decode())

    def used_bytes(self) -> int:
        """Returns the VRAM that all programs together are using."""
        free, total = self._memory()
        return total - free

    def allocate(self, size: int) -> int:
        return int(_call("cuMemAlloc", size))

    def allocate_pinned(self, size: int) -> np.ndarray:
        """Allocates host memory that kernels can address too."""
        try:
            address = int(_call("cuMemHostAlloc", size, cu.CU_MEMHOSTALLOC_DEVICEMAP))
        except OutOfMemoryError as error:
            raise PinnedMemoryError(
                f"the system refuses to pin {size / 1e6:.0f} MB more of the host's memory, "
                "as WSL does past a limit"
            ) from error
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def allocate_staging(self, size: int) -> np.ndarray:
        """Allocates host memory for copies. It is pinned, and so faster, if the system allows."""
        try:
            return self.allocate_pinned(size)
        except PinnedMemoryError:
            return np.empty(size, np.uint8)

    def stream(self) -> Handle:
        return _call("cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def event(self, is_timed: bool = False) -> Handle:
        return _call("cuEventCreate", 0 if is_timed else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def seconds_between(self, start: Handle, end: Handle) -> float:
        return float(_call("cuEventElapsedTime", start, end)) / 1000

    def free(self, thing: Handle) -> None:
        """Frees what this device made. It never raises, which would hide an earlier failure."""
        if isinstance(thing, np.ndarray):
            if not thing.flags.owndata:  # NumPy frees what was not pinned.
                cu.cuMemFreeHost(thing.ctypes.data)
        else:
            getattr(cu, _DESTROYERS.get(type(thing).__name__, "cuMemFree"))(thing)

    def drain(self, stream: Handle) -> None:
        """Waits like `synchronize`, but never raises."""
        cu.cuStreamSynchronize(stream)

    def synchronize(self, stream: Handle) -> None:
        _call("cuStreamSynchronize", stream)

    def record(self, event: Handle, stream: Handle) -> None:
        _call("cuEventRecord", event, stream)

    def wait(self, event: Handle) -> None:
        _call("cuEventSynchronize", event)

    def zero(self, address: int, size: int, stream: Handle) -> None:
        _call("cuMemsetD8Async", address, 0, size, stream)

    def fill(self, address: int, word: int, count: int, stream: Handle) -> None:
        _call("cuMemsetD32Async", address, word, count, stream)

    def write(self, address: int, array: np.ndarray, stream: Handle) -> None:
        """Queues a copy to VRAM. A pinned array must stay unchanged until the copy has run."""
        array = np.ascontiguousarray(array)
        _call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, stream)

    def read(self, address: int, array: np.ndarray, stream: Handle) -> np.ndarray:
        _call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, stream)
        self.synchronize(stream)
        return array

    def copy(self, destination: int, source: int, size: int, stream: Handle) -> None:
        _call("cuMemcpyAsync", destination, source, size, stream)

    def launch(self, launch: Launch, stream: Handle) -> None:
        kernel = self.kernel(launch.kernel)
        pointer = ctypes.c_void_p(ctypes.addressof(launch.argument))
        arguments = ctypes.addressof(pointer)
        shape = (launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes, stream)
        if launch.clears:
            self.zero(launch.clears.address, launch.clears.size, stream)
        if launch.cooperative:
            _call("cuLaunchCooperativeKernel", kernel, *shape, arguments)
        elif launch.early and self._binary.architecture >= 90 and self._version >= 12030:
            _call("cuLaunchKernelEx", _early_config(*shape), kernel, arguments, 0)
        else:
            _call("cuLaunchKernel", kernel, *shape, arguments, 0)

    def capture(self, launches: list[Launch], stream: Handle) -> Handle:
        with self._setting_up():
            return self._capture(launches, stream)

    def _capture(self, launches: list[Launch], stream: Handle) -> Handle:
        _call(
            "cuStreamBeginCapture",
            stream,
            cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        )
        try:
            for launch in launches:
                self.launch(launch, stream)
        finally:
            graph = _call("cuStreamEndCapture", stream)
        executable = _call("cuGraphInstantiate", graph, 0)
        _call("cuGraphDestroy", graph)
        _call("cuGraphUpload", executable, stream)  # Otherwise the first replay would be slow.
        return executable

    def replay(self, graph: Handle, stream: Handle) -> None:
        _call("cuGraphLaunch", graph, stream)
