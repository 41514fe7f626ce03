"""Runs Bonsai ternary and 1-bit LLMs on an NVIDIA GPU. See `docs/python.md`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bonsai_run.errors import BonsaiError
    from bonsai_run.generate import Generation
    from bonsai_run.model import Model, load
    from bonsai_run.options.sampling import Sampling
    from bonsai_run.options.settings import Speculation

__version__ = "0.2.0"
__all__ = ["BonsaiError", "Generation", "Model", "Sampling", "Speculation", "load"]

_MODULE_OF = {
    "BonsaiError": "errors",
    "Generation": "generate",
    "Model": "model",
    "Sampling": "options.sampling",
    "Speculation": "options.settings",
    "load": "model",
}


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that `--help` does not wait for NumPy."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
