"""Opens the model that a command's options name. This module imports nothing heavy."""

import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from bonsai_run import system
from bonsai_run.cli.commands import SourceOptions
from bonsai_run.cli.console import Console
from bonsai_run.cli.parser import last_file
from bonsai_run.errors import BonsaiError, Json, OutOfMemoryError, UsageError
from bonsai_run.options.settings import Settings, Speculation

if TYPE_CHECKING:
    from bonsai_run.model import Model

_MAX_CONTEXT_BYTES = 1 << 30  # The driver takes less VRAM than this for one process.
# New objects between two collections. At Python's default, a short job already spends three
# collections of 20 ms on walking the vocabulary.
_COLLECTOR_THRESHOLD = 20_000


def _source_options(given: Json) -> SourceOptions:
    """Returns where the model comes from. The environment counts only if no option says."""
    if not any(given.get("models") or ()) and not given.get("repo"):
        path = os.environ.get("BONSAI_MODEL_PATH") or None
        repo = os.environ.get("BONSAI_HF_REPO") or None
        given = given | {"models": path, "repo": None if path else repo}
    return SourceOptions.from_given(given)


def _check_source(source: SourceOptions, given: Json) -> None:
    if source.models and source.repo:
        raise UsageError("give either -m or -hf, not both")
    if "draft_model" in given and source.draft_repo:
        raise UsageError("give either -md or -hfd, not both")
    if source.mega and source.graph:
        raise UsageError("give either --mega or --graph, not both")
    if source.hub_file and not source.repo:
        raise UsageError("-hff names a file in a repository; add -hf REPO")
    if not source.models and not source.repo:
        raise UsageError(
            "give a model: -m FILE, -hf REPO, or -m demo to try things out (see --help)"
        )
    if "prompt_cache_read_only" in given and "prompt_cache" not in given:
        raise UsageError("--prompt-cache-ro needs --prompt-cache")


def read_settings(given: Json, **overrides: Any) -> Settings:
    """Returns the checked options of loading.

    Unless a daemon will run the model, this also starts creating the GPU's context, which takes
    about as long as the imports that follow.
    """
    source = _source_options(given)
    _check_source(source, given)
    if source.gpu_layers == "0":
        given = given | {"device": "cpu"}
    engine = "mega" if source.mega else "graph" if source.graph else None
    draft_model = given.get("draft_model", source.draft_repo)
    speculation = Speculation.from_given(given, draft_model=draft_model)
    lora = (*given.get("lora", ()), *source.lora_scaled)
    settings = Settings.from_given(
        given | overrides, engine=engine, speculation=speculation, lora=lora
    )
    if not given.get("keep_alive") and not given.get("dry_run"):
        system.warm_up(settings.device)
    return settings


def find_files(given: Json, settings: Settings, console: Console) -> tuple[str, Settings]:
    """Downloads what is missing. Returns the model's path, and settings with the drafter's."""
    source = _source_options(given)
    path = last_file("-m", list(source.models)) if source.models else ""
    is_like_a_repo = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:\w+)?", path) and ".gguf" not in path.lower()
    if is_like_a_repo and not os.path.exists(path):
        raise BonsaiError(f"there is no file {path}; for a repository on Hugging Face, use -hf")
    if not source.repo and not source.draft_repo:
        return path, settings
    from bonsai_run.files.hub import download

    if source.repo:
        path = str(download(source.repo, console.is_live, source.hub_file))
    if source.draft_repo:
        drafter = download(source.draft_repo, console.is_live, is_drafter=True)
        settings = settings.changed(speculation=settings.speculation.changed(draft_model=drafter))
    return path, settings


def _end_idle_daemon(bus_id: str | None) -> bool:
    from bonsai_run.daemon import transport

    return transport.end_idle_daemon(bus_id)


def new_model(path: str, settings: Settings) -> "Model":
    """Opens a model, for which idle kept models will leave if it needs their VRAM."""
    from bonsai_run.model import Model

    model = Model(path, **vars(settings))
    model.loader.end_idle_daemon = _end_idle_daemon
    if not gc.isenabled():  # The process turned the collector off for its imports.
        gc.freeze()
        gc.set_threshold(_COLLECTOR_THRESHOLD)
        gc.enable()
    return model


def _does_daemon_hold_vram() -> bool:
    from bonsai_run.daemon import transport

    with suppress(BonsaiError):
        return any(each.card and each.pid != os.getpid() for each in transport.statuses().values())
    return False


@contextmanager
def advising_on_vram(model: "Model", is_kept: bool = False) -> Iterator[None]:
    """Adds advice to an OutOfMemoryError if other processes hold some of the VRAM."""
    try:
        yield
    except OutOfMemoryError as error:
        message = str(error)
        if _does_daemon_hold_vram():
            message += "; a kept model holds VRAM too: see `bonsai-run ps` and `bonsai-run stop`"
        device = model.loader.device
        is_shared = not device or device.used_bytes() - sum(model.vram or ()) > _MAX_CONTEXT_BYTES
        if is_shared and not is_kept:
            message += "; calls that run at once can share one copy with `keep_alive`"
        raise OutOfMemoryError(message) from error


@contextmanager
def open_model(given: Json, settings: Settings, console: Console) -> Iterator["Model"]:
    """Opens the model for a command other than the main one, and closes it afterwards."""
    with new_model(*find_files(given, settings, console)) as model, advising_on_vram(model):
        yield model


def in_gigabytes(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} {size / 1e9:.2f}" for name, size in sizes.items())
