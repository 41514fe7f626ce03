"""Reads `--device`, and starts the driver early. Imports nothing heavy."""

import ctypes
import re
import threading
from contextlib import suppress

from bonsai_run.errors import UsageError


def gpu_index(device: str) -> int | None:
    """None for the CPU."""
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", device)):
        raise UsageError(f"--device must be auto, cuda, cuda:N or cpu, not {device!r}")
    return None if device == "cpu" else int(match[1] or 0)


def warm_up(device: str) -> None:
    """Creates the GPU's context while Python imports and parses; the process keeps it until it ends.

    It goes around the bindings, whose own import is part of that wait. `driver.py` reports any failure.
    """

    def create_context(index: int) -> None:
        with suppress(OSError, AttributeError):
            driver = ctypes.CDLL("libcuda.so.1")
            if not driver.cuInit(0):
                driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), index)

    if (index := gpu_index(device)) is not None:
        threading.Thread(target=create_context, args=(index,), daemon=True).start()
