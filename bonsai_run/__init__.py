"""Runs Bonsai ternary and 1-bit LLMs on an NVIDIA GPU. See `docs/python.md`."""

TYPE_CHECKING = False  # Importing `typing` would come before the command can handle Ctrl-C.
if TYPE_CHECKING:
    from bonsai_run.errors import BonsaiError
    from bonsai_run.generate import Generation
    from bonsai_run.model import Model, load
    from bonsai_run.options.sampling import Sampling
    from bonsai_run.options.settings import Speculation
    from bonsai_run.scoring import Score

__version__ = "0.2.0"
__all__ = ["BonsaiError", "Generation", "Model", "Sampling", "Score", "Speculation", "load"]

_MODULE_OF = {
    "BonsaiError": "errors",
    "Generation": "generate",
    "Model": "model",
    "Sampling": "options.sampling",
    "Score": "scoring",
    "Speculation": "options.settings",
    "load": "model",
}


def __getattr__(name: str) -> object:
    """Imports a public name on first use, so that `--help` does not wait for NumPy."""
    from importlib import import_module

    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
