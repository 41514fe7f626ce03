"""Chooses the binary that a card gets, and compiles binaries with NVRTC.

An install holds the binaries that $BONSAI_TARGETS names. A checkout compiles those that it needs,
under names that hash their sources, so it never finds a stale one.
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
# The slowest to compile comes first, so that the others run beside it.
MODULES = ("wide", "prefill", "rows", "decode", "draft")
# Only some runs load these, so a checkout compiles them when they are first needed.
OPTIONAL_MODULES = (
    "adapted_prefill",
    "adapted_rows",
    "adapted_decode",
    "timeline",
    "timeline_rows",
)
TIERS = (90, 80, 75, 70)  # See cuda/common/ptx.cuh.
# The tier for each architecture that gets a cubin. A cubin loads on any CUDA 12 driver, and spares
# the seconds that the driver needs to compile PTX.
CUBINS = {90: 90, 80: 80, 100: 80, 120: 80, 75: 75, 70: 70}
_MAJOR, _MINOR = 75, 76  # The driver's attributes for the compute capability.
_FLAGS = (
    "-std=c++17",
    "-default-device",  # Generic lambdas need this.
    "--ftz=true",
    "--fmad=false",  # An op must round alike in every kernel that it is inlined into.
    "--ptxas-options=-v",
)


def is_checkout() -> bool:
    # Beside an installed package, the `cuda` folder is cuda-python's.
    return (SOURCES / "decode.cu").exists()


@cache
def _header() -> str:
    from bonsai_run.gpu import abi  # Hatchling loads this file before the package is on the path.

    return abi.header()


@cache
def _source(name: str) -> str:
    """Reads a file once, so that what is compiled is what was hashed."""
    return _header() if name == "abi.cuh" else (SOURCES / name).read_text("utf-8")


@cache
def _headers_of(name: str) -> frozenset[str]:
    """Returns all that a file includes, directly or not."""
    included = re.findall(r'^#include "(.+)"', _source(name), re.MULTILINE)
    return frozenset(included).union(*map(_headers_of, included))


@cache
def _digest(name: str) -> str:
    """Hashes a source file, all that it includes, and the compiler's flags."""
    texts = map(_source, [name, *sorted(_headers_of(name))])
    return hashlib.sha256("\n".join([*texts, *_FLAGS]).encode()).hexdigest()[:12]


class Binary(NamedTuple):
    """One compiled form of the kernels."""

    tier: int
    architecture: int
    is_cubin: bool

    def name(self, module: str) -> str:
        return f"{module}.sm_{self.architecture}.{'cubin' if self.is_cubin else 'ptx'}"

    def as_ptx(self) -> "Binary":
        return Binary(self.tier, self.tier, is_cubin=False)

    def path(self, module: str) -> Path:
        prefix = _digest(f"{module}.cu") + "." if is_checkout() else ""
        return DIRECTORY / (prefix + self.name(module))


BINARIES = [Binary(tier, architecture, True) for architecture, tier in CUBINS.items()]
BINARIES += [Binary(tier, tier, False) for tier in TIERS]


def choose_binary(capability: int, highest_tier: int = TIERS[0]) -> Binary:
    """Returns the best binary for a compute capability, given as 10 x major + minor."""
    # Code for Hopper's own instructions runs on no later card.
    natural = 80 if capability > 90 else next(tier for tier in TIERS if tier <= capability)
    tier = min(natural, highest_tier)
    # A cubin runs on later cards of the same major version.
    fitting = [
        architecture
        for architecture in range(capability // 10 * 10, capability + 1)
        if CUBINS.get(architecture) == tier
    ]
    return Binary(tier, max(fitting), True) if fitting else Binary(tier, tier, False)


def _present_capabilities() -> list[int]:
    """Returns the compute capability of each card. At build time, only ctypes can ask for that."""
    from bonsai_run.system import DRIVER_LIBRARY

    try:
        driver = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []

    def attribute(key: int, device: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), key, device)
        return value.value

    devices = range(count.value)
    found = [10 * attribute(_MAJOR, each) + attribute(_MINOR, each) for each in devices]
    return [capability for capability in found if capability >= TIERS[-1]]


def target_binaries() -> list[Binary]:
    """Returns the binaries for $BONSAI_TARGETS, or else for the cards that are present, or all."""
    text = os.environ.get("BONSAI_TARGETS", "").strip()
    if text == "all":
        return BINARIES
    names = [name.strip() for name in text.split(",")] if text else []
    if not all(name.isdecimal() and int(name) >= TIERS[-1] for name in names):
        raise SystemExit(f"BONSAI_TARGETS={text} is neither all nor architectures such as 86,120")
    chosen = set(map(choose_binary, list(map(int, names)) or _present_capabilities()))
    # Compiling for a tier's first architecture gives its PTX too.
    architectures = {binary.architecture for binary in chosen}
    return [binary for binary in BINARIES if binary.architecture in architectures] or BINARIES


def load_nvrtc() -> ctypes.CDLL:
    """Loads NVRTC, or raises ImportError if its wheel is not installed."""
    from importlib import metadata  # It is slow to import, and only compiling needs it.

    files = {file.name: str(file.locate()) for file in metadata.files(NVRTC) or ()}
    builtins = min(name for name in files if "nvrtc-builtins" in name)
    ctypes.CDLL(files[builtins])  # NVRTC looks for this library by name, so it must be loaded.
    return ctypes.CDLL(files.get("libnvrtc.so.12") or files["nvrtc64_120_0.dll"])


def _strings(items: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(items))(*(item.encode() for item in items))


def _compile(nvrtc: ctypes.CDLL, module: str, architecture: int) -> str:
    """Writes a module's cubin, and its PTX for a tier's first architecture. Returns the log."""
    from bonsai_run.system import replacing

    program = ctypes.c_void_p()
    tier = CUBINS[architecture]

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

    # The headers go in memory, because on Windows NVRTC cannot open a path that is not ASCII.
    name = f"{module}.cu"
    headers = sorted(_headers_of(name))
    texts = _strings([_source(header) for header in headers])
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program),
        _source(name).encode(),
        name.encode(),
        len(headers),
        texts,
        _strings(headers),
    )
    suffix = "a" if architecture == 90 else ""  # Only sm_90a has wgmma.
    # NVRTC's own cache lies in the driver, which a build should not depend on.
    options = [f"-arch=sm_{architecture}{suffix}", f"-DTIER={tier}", "--no-cache", *_FLAGS]
    failed = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
    report = output("ProgramLog").rstrip(b"\0").decode()
    if failed:
        raise RuntimeError(f"{module}.cu does not compile for sm_{architecture}:\n{report}")
    write(Binary(tier, architecture, True), output("CUBIN"))
    if architecture == tier:
        write(Binary(tier, tier, False), output("PTX").rstrip(b"\0"))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return report


def compile_missing(
    modules: Iterable[str] = MODULES + OPTIONAL_MODULES, binaries: list[Binary] = BINARIES
) -> str:
    """Compiles what is missing, and returns the assembler's reports of registers and spills."""
    pairs = ((module, binary) for module in modules for binary in binaries)
    missing = dict.fromkeys(
        (module, binary.architecture)
        for module, binary in pairs
        if not binary.path(module).exists()
    )
    nvrtc = load_nvrtc()
    DIRECTORY.mkdir(exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return "".join(pool.map(lambda pair: _compile(nvrtc, *pair), missing))


def get_build_hook() -> type:
    """Returns hatchling's hook, which puts the targets' binaries into a wheel if it has NVRTC."""
    from importlib import metadata

    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class CompileKernels(BuildHookInterface):  # type: ignore[type-arg]
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            if version == "editable" or not any(metadata.distributions(name=NVRTC)):
                return
            sys.path.insert(0, self.root)
            binaries = target_binaries()
            compile_missing(binaries=binaries)
            for module in MODULES + OPTIONAL_MODULES:
                for binary in binaries:
                    in_wheel = f"bonsai_run/ptx/{binary.name(module)}"
                    build_data["force_include"][str(binary.path(module))] = in_wheel

    return CompileKernels


if __name__ == "__main__":
    sys.stdout.write(compile_missing())
