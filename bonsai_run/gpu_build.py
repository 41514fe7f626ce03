"""Compiles `cuda/` with NVRTC's wheel. Runs when the package is built, never at run time."""

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from bonsai_run import gpu_abi as abi
from bonsai_run import targets

SOURCES = Path(__file__).parent.parent / "cuda"


def _load_nvrtc() -> ctypes.CDLL:
    folder = Path(str(metadata.distribution("nvidia-cuda-nvrtc-cu12").locate_file("nvidia/cuda_nvrtc/lib")))
    ctypes.CDLL(str(min(folder.glob("libnvrtc-builtins.so.*"))))  # NVRTC looks for it by name
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def _strings(items: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(items))(*(item.encode() for item in items))


def compile_module(module: str, architecture: int, directory: Path = targets.DIRECTORY) -> str:
    """Writes one module's cubin, and its PTX if that stands for a whole tier. Returns the assembler's report."""
    nvrtc, program, tier = _load_nvrtc(), ctypes.c_void_p(), targets.CUBINS[architecture]

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.raw

    source, name = (SOURCES / f"{module}.cu").read_bytes(), f"{module}.cu".encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, name, 1, _strings([abi.header()]), _strings(["abi.cuh"]))
    with_cubin = module not in targets.PTX_ONLY
    options = [
        f"-arch={'sm' if with_cubin else 'compute'}_{architecture}{'a' * (architecture == 90)}",  # `a` has wgmma
        f"-DTIER={tier}",
        f"-I{SOURCES}",
        "-std=c++17",
        "--ftz=true",
        "--fmad=false",  # verifying must round as decoding does, wherever an op is inlined
        "--ptxas-options=-v",
    ]
    failed = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
    report = output("ProgramLog").rstrip(b"\0").decode()
    if failed:
        raise RuntimeError(f"{module}.cu does not compile for sm_{architecture}:\n{report}")
    if with_cubin:
        targets.Target(tier, architecture, True).path(module, directory).write_bytes(output("CUBIN"))
    if architecture == tier:
        targets.Target(tier, tier, False).path(module, directory).write_bytes(output("PTX").rstrip(b"\0"))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return report


def compile_all() -> str:
    targets.DIRECTORY.mkdir(exist_ok=True)
    jobs = [(module, architecture) for module in targets.MODULES for architecture in targets.CUBINS]
    jobs += [(module, tier) for module in targets.PTX_ONLY for tier in targets.TIERS]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return "".join(pool.map(lambda job: compile_module(*job), jobs))


if __name__ == "__main__":
    sys.stdout.write(compile_all())
