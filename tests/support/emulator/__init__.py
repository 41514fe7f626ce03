"""Runs the kernels' source on the CPU as a `driver.Device`, so that CI can test their logic."""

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

from bonsai_run.errors import OutOfMemoryError
from bonsai_run.gpu import abi

SOURCES = Path(__file__).parents[3] / "cuda"
_ONE_AT_A_TIME = threading.Lock()


@cache
def _library(module, tier, architecture):
    files = {
        path.relative_to(SOURCES).as_posix(): path.read_text()
        for path in sorted(SOURCES.rglob("*.cu*"))
    }
    files |= {
        f"common/{path.name}": path.read_text()
        for path in sorted(Path(__file__).parent.glob("*.cuh"))
    }
    files["abi.cuh"] = abi.header()
    source = files[f"{module}.cu"]
    source += "".join(files[name] for name in re.findall(r'#include "(\w+\.cu)"', source))
    kernels = re.findall(r"^KERNEL\(.*?\) (\w+)\(", source, re.MULTILINE)
    if module.endswith("prefill"):  # macros make these
        is_plain = module == "prefill"
        layouts = [*abi.LAYOUTS, *[abi.FOUR_BIT] * is_plain]
        kernels += [f"matmul_{size}_{each.name}" for size in ("few", "many") for each in layouts]
        folding = ["matmul_few_folded", "matmul_many_folded", *["measure_rows"] * is_plain]
        kernels += [
            f"{kind}_{each.name}"
            for kind in folding
            for each in layouts
            if each.folds and tier >= 90
        ]
    if module == "wide":
        names = [layout.name for layout in abi.LAYOUTS]
        names += ["PairedTernary", "PairedCompact"] * (tier >= abi.PAIRING_TIER)
        kernels += [f"matmul_{tokens}_{name}" for tokens in (16, 32) for name in names]
    files["main.cpp"] = files[f"{module}.cu"] + "".join(f"EXPORT({name})\n" for name in kernels)
    digest = hashlib.sha256(repr((files, tier, architecture)).encode()).hexdigest()[:16]
    library = SOURCES.parent / ".emulator_cache" / f"{module}-{digest}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            for name, text in files.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_text(text)
            flags = "-std=c++17 -O2 -march=native -ffp-contract=off -fno-strict-aliasing -I."
            # Each library must keep its globals apart, and fibers switch stacks.
            flags += (
                f" -fno-gnu-unique -U_FORTIFY_SOURCE -DTIER={tier} -DARCHITECTURE={architecture}"
            )
            subprocess.run(
                ["g++", *flags.split(), "-w", "-shared", "-fPIC", "main.cpp"],
                cwd=folder,
                check=True,
            )
            Path(folder, "a.out").replace(library)
    return ctypes.CDLL(str(library))


def available():
    return shutil.which("g++") is not None


class EmulatedDevice:
    name = arithmetic = description = identity = "emulator"
    cooperative = True
    can_time = False
    setup_seconds = 0.0

    def __init__(self, card, vram=1 << 34, architecture=None):
        self.architecture = architecture
        self.card, self.vram, self.allocations = card, vram, {}

    def _nothing(self, *_, **__):
        pass

    enter = close = drain = synchronize = record = wait = stream = event = _nothing

    def kernel(self, qualified_name):
        module, name = qualified_name.split(".")
        tier = self.card.tier
        architecture = min(self.architecture or tier, 90)  # Later ones only add instructions.
        if module.endswith(("decode", "rows")):  # These differ on tier 90 only in assembly.
            tier = min(tier, 80)
        return getattr(_library(module, tier, architecture), f"launch_{name}")

    def bus_id(self):
        return ""

    def used_bytes(self):
        arrays = list(self.allocations.values())  # An upload's other threads allocate meanwhile.
        return sum(array.size for array in arrays)

    def free_bytes(self):
        return self.vram - self.used_bytes()

    def allocate_pinned(self, size):
        return np.full(size, 0xFF, np.uint8)

    allocate_staging = allocate_pinned

    def allocate(self, size):
        if size > self.free_bytes():
            raise OutOfMemoryError("the GPU ran out of memory")
        array = np.full(size + 256, 0xFF, np.uint8)  # reads as NaN
        address = -(-array.ctypes.data // 256) * 256
        self.allocations[address] = array
        return address

    def free(self, thing):
        if isinstance(thing, int):
            self.allocations.pop(thing).fill(0xFF)  # so that a stale address shows

    def zero(self, address, size, stream):
        ctypes.memset(address, 0, size)

    def fill(self, address, word, count, stream):
        self.write(address, np.full(count, word, np.uint32), stream)

    def write(self, address, array, stream):
        ctypes.memmove(address, array.tobytes(), array.nbytes)

    def read(self, address, array, stream):
        ctypes.memmove(array.ctypes.data, address, array.nbytes)
        return array

    def copy(self, target, source, size, stream):
        ctypes.memmove(target, source, size)

    def launch(self, job, stream):
        assert job.shared_bytes <= self.card.shared_bytes
        kernel = self.kernel(job.kernel)
        if job.clears:
            self.zero(job.clears.address, job.clears.size, stream)
        with _ONE_AT_A_TIME:
            kernel(
                job.blocks,
                job.threads,
                job.shared_bytes,
                ctypes.byref(job.argument),
                job.cooperative,
            )

    def capture(self, launches, stream):
        return launches

    def replay(self, graph, stream):
        for job in graph:
            self.launch(job, stream)
