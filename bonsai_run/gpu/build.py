"""The compiled forms of the kernels: which one a card gets, and how NVRTC's wheel makes them at install time."""

import ctypes
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

SOURCES = Path(__file__).parents[2] / "cuda"
DIRECTORY = Path(__file__).parents[1] / "ptx"
MODULES = ("decode", "prefill", "rows", "draft")
TIMED_MODULES = ("timeline", "timeline_rows")
TIERS = (90, 80, 75, 70)  # see cuda/common/ptx.cuh
# A cubin spares the seconds that the driver needs to compile PTX, and it loads on any CUDA 12 driver.
CUBINS = {90: 90, 80: 80, 100: 80, 120: 80, 75: 75, 70: 70}  # architecture: tier


class Target(NamedTuple):
    tier: int
    architecture: int
    is_cubin: bool

    def path(self, module: str) -> Path:
        return DIRECTORY / (
            f"{module}.sm_{self.architecture}.cubin" if self.is_cubin else f"{module}.sm_{self.tier}.ptx"
        )


def choose_target(capability: int, highest_tier: int = TIERS[0]) -> Target:
    """The best target for a compute capability of 70 or more, given as 10 x major + minor."""
    # Code for Hopper's own instructions runs on no later card.
    natural = 80 if capability > 90 else next(tier for tier in TIERS if tier <= capability)
    tier = min(natural, highest_tier)
    fitting = [a for a, t in CUBINS.items() if t == tier and a // 10 == capability // 10 and a <= capability]
    return Target(tier, max(fitting), True) if fitting else Target(tier, tier, False)


def _load_nvrtc() -> ctypes.CDLL:
    from importlib import metadata  # slow, and no run needs it

    files = {file.name: str(file.locate()) for file in metadata.files("nvidia-cuda-nvrtc-cu12") or ()}
    ctypes.CDLL(files[min(name for name in files if "nvrtc-builtins" in name)])  # NVRTC looks for it by name
    return ctypes.CDLL(files.get("libnvrtc.so.12") or files["nvrtc64_120_0.dll"])


def _strings(items: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(items))(*(item.encode() for item in items))


def compile_module(module: str, architecture: int) -> str:
    """Writes one module's cubin, and its PTX if that stands for a whole tier. Returns the assembler's report."""
    from bonsai_run.gpu import abi

    nvrtc = _load_nvrtc()
    program = ctypes.c_void_p()
    tier = CUBINS[architecture]

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.raw

    source = (SOURCES / f"{module}.cu").read_bytes()
    name = f"{module}.cu".encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, name, 1, _strings([abi.header()]), _strings(["abi.cuh"]))
    options = [
        "-arch=sm_90a" if architecture == 90 else f"-arch=sm_{architecture}",  # `a` has wgmma
        f"-DTIER={tier}",
        f"-I{SOURCES}",
        "-std=c++17",
        "-default-device",  # for generic lambdas
        "--ftz=true",
        "--fmad=false",  # steps of several rows must round as those of one, wherever an op is inlined
        "--ptxas-options=-v",
    ]
    failed = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
    report = output("ProgramLog").rstrip(b"\0").decode()
    if failed:
        raise RuntimeError(f"{module}.cu does not compile for sm_{architecture}:\n{report}")
    Target(tier, architecture, True).path(module).write_bytes(output("CUBIN"))
    if architecture == tier:
        Target(tier, tier, False).path(module).write_bytes(output("PTX").rstrip(b"\0"))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return report


def compile_all() -> str:
    shutil.rmtree(DIRECTORY, ignore_errors=True)
    DIRECTORY.mkdir()
    jobs = [(module, architecture) for module in MODULES + TIMED_MODULES for architecture in CUBINS]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return "".join(pool.map(lambda job: compile_module(*job), jobs))


def get_build_hook() -> type:
    """Has hatchling compile the kernels into every wheel and editable install."""
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class CompileKernels(BuildHookInterface):  # type: ignore[type-arg]
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            sys.path.insert(0, self.root)
            compile_all()

    return CompileKernels


if __name__ == "__main__":
    sys.stdout.write(compile_all())
