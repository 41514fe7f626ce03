"""The compiled kernels: which binary a card gets, and how NVRTC's wheel makes it.

A wheel holds every binary. A checkout compiles those that it needs, under names that hash their sources, so a stale
one is never found.
"""

import ctypes
import hashlib
import os
import re
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

SOURCES = Path(__file__).parents[2] / "cuda"
DIRECTORY = Path(__file__).parents[1] / "ptx"
NVRTC = "nvidia-cuda-nvrtc-cu12"
MODULES = ("wide", "prefill", "rows", "decode", "draft")  # Volta takes longest, and most of that for the first
TIMED_MODULES = ("timeline", "timeline_rows")
TIERS = (90, 80, 75, 70)  # see cuda/common/ptx.cuh
# A cubin spares the seconds that the driver needs to compile PTX, and it loads on any CUDA 12 driver.
CUBINS = {90: 90, 80: 80, 100: 80, 120: 80, 75: 75, 70: 70}  # architecture: tier
_FLAGS = (
    "-std=c++17",
    "-default-device",  # for generic lambdas
    "--ftz=true",
    "--fmad=false",  # steps of several rows must round as those of one, wherever an op is inlined
    "--ptxas-options=-v",
)


def is_checkout() -> bool:
    return (SOURCES / "decode.cu").exists()  # beside an installed package, `cuda` is cuda-python's


@cache
def _header() -> str:
    from bonsai_run.gpu import abi  # not at the top: hatchling loads this file by its path

    return abi.header()


@cache
def _digest(name: str) -> str:
    """Of a source file, with all that it includes and the compiler's flags."""
    text = _header() if name == "abi.cuh" else (SOURCES / name).read_text("utf-8")
    included = [_digest(other) for other in re.findall(r'^#include "(.+)"', text, re.MULTILINE)]
    return hashlib.sha256("\n".join([text, *included, *_FLAGS]).encode()).hexdigest()[:12]


class Binary(NamedTuple):
    """One compiled form of the kernels."""

    tier: int
    architecture: int
    is_cubin: bool

    def name(self, module: str) -> str:
        return f"{module}.sm_{self.architecture}.{'cubin' if self.is_cubin else 'ptx'}"

    def path(self, module: str) -> Path:
        return DIRECTORY / (f"{_digest(f'{module}.cu')}.{self.name(module)}" if is_checkout() else self.name(module))


BINARIES = [Binary(tier, own, True) for own, tier in CUBINS.items()] + [Binary(tier, tier, False) for tier in TIERS]


def choose_binary(capability: int, highest_tier: int = TIERS[0]) -> Binary:
    """The best one for a compute capability of 70 or more, given as 10 x major + minor."""
    # Code for Hopper's own instructions runs on no later card.
    natural = 80 if capability > 90 else next(tier for tier in TIERS if tier <= capability)
    tier = min(natural, highest_tier)
    fitting = [a for a, t in CUBINS.items() if t == tier and a // 10 == capability // 10 and a <= capability]
    return Binary(tier, max(fitting), True) if fitting else Binary(tier, tier, False)


def load_nvrtc() -> ctypes.CDLL:
    """Raises ImportError if its wheel is not installed."""
    from importlib import metadata  # slow, and only compiling needs it

    files = {file.name: str(file.locate()) for file in metadata.files(NVRTC) or ()}
    ctypes.CDLL(files[min(name for name in files if "nvrtc-builtins" in name)])  # NVRTC looks for it by name
    return ctypes.CDLL(files.get("libnvrtc.so.12") or files["nvrtc64_120_0.dll"])


def _strings(items: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(items))(*(item.encode() for item in items))


def _compile(nvrtc: ctypes.CDLL, module: str, architecture: int) -> str:
    """Writes one module's cubin, and its PTX if that stands for a whole tier. Returns the assembler's report."""
    from bonsai_run.system import replacing

    program, tier = ctypes.c_void_p(), CUBINS[architecture]

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.raw

    def write(binary: Binary, data: bytes) -> None:
        for stale in set(DIRECTORY.glob(f"*.{binary.name(module)}")) - {binary.path(module)}:
            stale.unlink(missing_ok=True)
        with replacing(binary.path(module)) as partial:
            partial.write_bytes(data)

    source, name = (SOURCES / f"{module}.cu").read_bytes(), f"{module}.cu".encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, name, 1, _strings([_header()]), _strings(["abi.cuh"]))
    suffix = "a" if architecture == 90 else ""  # sm_90a has wgmma
    options = [f"-arch=sm_{architecture}{suffix}", f"-DTIER={tier}", f"-I{SOURCES}", *_FLAGS]
    failed = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
    report = output("ProgramLog").rstrip(b"\0").decode()
    if failed:
        raise RuntimeError(f"{module}.cu does not compile for sm_{architecture}:\n{report}")
    write(Binary(tier, architecture, True), output("CUBIN"))
    if architecture == tier:
        write(Binary(tier, tier, False), output("PTX").rstrip(b"\0"))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return report


def compile_missing(modules: Iterable[str] = MODULES + TIMED_MODULES, binaries: list[Binary] = BINARIES) -> str:
    """Returns the assembler's reports, with registers and spills."""
    pairs = ((module, binary) for module in modules for binary in binaries)
    missing = dict.fromkeys((module, own.architecture) for module, own in pairs if not own.path(module).exists())
    nvrtc = load_nvrtc()
    DIRECTORY.mkdir(exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return "".join(pool.map(lambda pair: _compile(nvrtc, *pair), missing))


def get_build_hook() -> type:
    """Has hatchling put every binary into a wheel. Where NVRTC has no wheel, as on macOS, it holds none."""
    from importlib import metadata

    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class CompileKernels(BuildHookInterface):  # type: ignore[type-arg]
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            if version == "editable" or not any(metadata.distributions(name=NVRTC)):
                return
            sys.path.insert(0, self.root)
            compile_missing()
            for module in MODULES + TIMED_MODULES:
                for binary in BINARIES:
                    build_data["force_include"][str(binary.path(module))] = f"bonsai_run/ptx/{binary.name(module)}"

    return CompileKernels


if __name__ == "__main__":
    sys.stdout.write(compile_missing())
