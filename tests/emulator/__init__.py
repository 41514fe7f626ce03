"""Runs the kernels' source on the CPU behind the interface of `driver.Device`, so that CI tests their logic."""

import ctypes
import hashlib
import re
import shutil
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import numpy as np

from bonsai_run import gpu_abi as abi

SOURCES = Path(__file__).parents[2] / "cuda"
_ONE_AT_A_TIME = threading.Lock()


@cache
def _library(module, tier):
    files = {path.name: path.read_text() for path in sorted(SOURCES.iterdir())}
    files |= {"ptx.cuh": (Path(__file__).parent / "ptx.cuh").read_text(), "abi.cuh": abi.header()}
    kernels = re.findall(r"^KERNEL\(.*?\) (\w+)\(", files[f"{module}.cu"], re.MULTILINE) or ["run_phases"]
    files["main.cpp"] = files[f"{module}.cu"] + "".join(f"EXPORT({name})\n" for name in kernels)
    digest = hashlib.sha256(repr((files, tier)).encode()).hexdigest()[:16]
    library = SOURCES.parent / ".emulator_cache" / f"{module}-{digest}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text)
            flags = f"-std=c++17 -O2 -march=native -ffp-contract=off -fno-strict-aliasing -DTIER={tier}"
            flags += " -fno-gnu-unique -U_FORTIFY_SOURCE"  # libraries keep their own globals; fibers switch stacks
            subprocess.run(["g++", *flags.split(), "-w", "-shared", "-fPIC", "main.cpp"], cwd=folder, check=True)
            Path(folder, "a.out").replace(library)
    return ctypes.CDLL(str(library))


def available():
    return shutil.which("g++") is not None


class EmulatedDevice:
    name = "emulator"
    cooperative = True

    def __init__(self, card, vram=1 << 34):
        self.card, self.vram, self.allocations, self._recording = card, vram, {}, None

    def _nothing(self, *_):
        pass

    enter = close = drain = synchronize = record = wait = stream = event = _nothing

    def kernel(self, qualified_name):
        module, name = qualified_name.split(".")
        return getattr(_library(module, self.card.tier), f"launch_{name}")

    def memory(self):
        return self.vram - sum(array.size for array in self.allocations.values()), self.vram

    def allocate_pinned(self, size):
        return np.full(size, 0xFF, np.uint8)

    def allocate(self, size):
        array = np.full(size + 256, 0xFF, np.uint8)  # reads as NaN
        address = -(-array.ctypes.data // 256) * 256
        self.allocations[address] = array
        return address

    def free(self, thing):
        if isinstance(thing, int):
            del self.allocations[thing]

    def zero(self, address, size, stream):
        ctypes.memset(address, 0, size)

    def write(self, address, array, stream):
        ctypes.memmove(address, array.tobytes(), array.nbytes)

    def read(self, address, array, stream):
        ctypes.memmove(array.ctypes.data, address, array.nbytes)
        return array

    def launch(self, kernel, blocks, threads, shared_bytes, argument, stream, *, cooperative=False, early=False):
        assert shared_bytes <= self.card.shared_bytes
        call = (kernel, blocks, threads, shared_bytes, ctypes.byref(argument), cooperative)
        if self._recording is None:
            self.replay([call], stream)
        else:
            self._recording.append(call)

    def capture(self, stream, launches):
        self._recording = graph = []
        launches()
        self._recording = None
        return graph

    def replay(self, graph, stream):
        with _ONE_AT_A_TIME:
            for kernel, *arguments in graph:
                kernel(*arguments)
