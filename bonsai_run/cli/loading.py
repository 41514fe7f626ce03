"""From the options that commands share to an open model. Imports nothing heavy."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bonsai_run import system
from bonsai_run.cli.commands import SourceOptions
from bonsai_run.cli.output import Console
from bonsai_run.cli.parser import last_of
from bonsai_run.errors import BonsaiError, Json, OutOfMemoryError, require
from bonsai_run.options.settings import Settings, Speculation

if TYPE_CHECKING:
    from bonsai_run.model import Model

_OWN_CONTEXT_BYTES = 1 << 30  # more than the driver takes for one process


def _source(given: Json) -> SourceOptions:
    """The variables count only if no option names a model, and a file wins over a repository."""
    if not any(given.get("models") or ()) and not given.get("repo"):
        path, repo = (os.environ.get(name) or None for name in ("BONSAI_MODEL_PATH", "BONSAI_HF_REPO"))
        given = given | {"models": path, "repo": None if path else repo}
    return SourceOptions.among(given)


def check_settings(given: Json, **overrides: Any) -> Settings:
    """Unless the model is to be kept, it then starts on the GPU's context, which takes as long as the imports."""
    source = _source(given)
    require(
        (source.lora is None, "--lora is not supported; use a model that has the LoRA adapter merged in"),
        (not (source.models and source.repo), "give either -m or -hf, not both"),
        (not ("draft_model" in given and source.draft_repo), "give either -md or -hfd, not both"),
        (not (source.mega and source.graph), "give either --mega or --graph, not both"),
        (source.repo or not source.hub_file, "-hff names a file in a repository; add -hf REPO"),
        (source.models or source.repo, "give a model: -m FILE, -hf REPO, or -m demo to try things out (see --help)"),
        ("prompt_cache" in given or "prompt_cache_read_only" not in given, "--prompt-cache-ro needs --prompt-cache"),
    )
    settings = Settings.among(
        given | ({"device": "cpu"} if source.gpu_layers == "0" else {}) | overrides,
        engine="mega" if source.mega else "graph" if source.graph else None,
        speculation=Speculation.among(given, draft_model=given.get("draft_model", source.draft_repo)),
    )
    if not given.get("keep_alive"):
        system.warm_up(settings.device)
    return settings


def find_files(given: Json, settings: Settings, console: Console) -> tuple[str, Settings]:
    """The model's path, and the settings with the drafter's. It downloads what is not there yet."""
    source = _source(given)
    path = last_of("-m", list(source.models) or [""], True)
    if source.repo or source.draft_repo:
        from bonsai_run.files.hub import download

        path = str(download(source.repo, console.live, source.hub_file)) if source.repo else path
        if source.draft_repo:
            drafter = download(source.draft_repo, console.live, is_drafter=True)
            settings = replace(settings, speculation=replace(settings.speculation, draft_model=drafter))
    return path, settings


def _make_room(bus_id: str | None) -> bool:
    from bonsai_run.daemon import transport as sockets

    return sockets.make_room(bus_id)


def new_model(path: str, settings: Settings) -> "Model":
    """Kept models that are idle leave if it needs their VRAM."""
    from bonsai_run.model import Model

    model = Model(path, **vars(settings))
    model.loader.make_room = _make_room
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    return model


@contextmanager
def advising(model: "Model", is_kept: bool = False) -> Iterator[None]:
    """Adds to a refusal for lack of VRAM what the command offers against other processes that hold some."""
    try:
        yield
    except OutOfMemoryError as error:
        from bonsai_run.daemon import transport as sockets

        device, remedy = model.loader.device, ""
        with suppress(BonsaiError):
            if any(own["card"] and own["pid"] != os.getpid() for own in sockets.statuses().values()):
                remedy = "; a kept model holds VRAM too: see `bonsai-run ps` and `bonsai-run stop`"
        is_shared = not device or device.in_use() - sum(model.vram or ()) > _OWN_CONTEXT_BYTES
        if is_shared and not is_kept:
            remedy += "; calls that run at once can share one copy with `keep_alive`"
        raise OutOfMemoryError(f"{error}{remedy}") from error


@contextmanager
def open_model(given: Json, settings: Settings, console: Console) -> Iterator["Model"]:
    with new_model(*find_files(given, settings, console)) as model, advising(model):
        yield model


def in_gigabytes(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} {size / 1e9:.2f}" for name, size in sizes.items())
