"""From the options that commands share to an open model, and the lines that describe its run. Imports nothing heavy."""

import gc
import os
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from bonsai_run import system
from bonsai_run.cli.commands import SourceOptions
from bonsai_run.cli.output import Console
from bonsai_run.cli.parser import last_of
from bonsai_run.errors import Json, require
from bonsai_run.sampling import Sampling
from bonsai_run.settings import Settings, Speculation

if TYPE_CHECKING:
    from bonsai_run.model import Model


def _source(given: Json) -> SourceOptions:
    """The variables count only if no option names a model, and a file wins over a repository."""
    if not any(given.get("models") or ()) and not given.get("repo"):
        path, repo = (os.environ.get(name) or None for name in ("BONSAI_MODEL_PATH", "BONSAI_HF_REPO"))
        given = given | {"models": path, "repo": None if path else repo}
    return SourceOptions.among(given)


def check_settings(given: Json, **overrides: Any) -> Settings:
    """Then it starts on the GPU's context, which takes as long as the imports."""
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
    system.warm_up(settings.device)
    return settings


def open_model(given: Json, settings: Settings, console: Console) -> "Model":
    from bonsai_run.model import Model

    source = _source(given)
    path = last_of("-m", list(source.models) or [""], True)
    if source.repo or source.draft_repo:
        from bonsai_run.files.hub import download

        path = str(download(source.repo, console.live, source.hub_file)) if source.repo else path
        if source.draft_repo:
            drafter = download(source.draft_repo, console.live, is_drafter=True)
            settings = replace(settings, speculation=replace(settings.speculation, draft_model=drafter))
    model = Model(path, **vars(settings))
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    return model


def in_gigabytes(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} {size / 1e9:.2f}" for name, size in sizes.items())


def describe_settings(model: "Model", sampling: Sampling, loaded: float) -> str:
    file = model.checkpoint
    rotation = f"Hadamard rotation in blocks of {file.rotation.block}" if file.rotation.block else "no rotation"
    options = [f"{name.replace('_', '-')} {value}" for name, value in asdict(sampling).items()]
    if not sampling.temperature:
        options = ["greedy", *(own for own in options if "penalty" in own and sampling.penalty_window)]
    where = model.loader.device.name if model.loader.device else "the CPU"
    line = f"{file.path} ({file.pack.name}, {rotation}) on {where}, ready in {loaded:.2f} s; {', '.join(options)}"
    return line + (f"\nGB of VRAM: {in_gigabytes(vram._asdict())}" if (vram := model.vram) else "")


def describe_speed(model: "Model", t: dict[str, float], loaded: float) -> str:
    parts = [
        f"prompt {t['prompt_n'] - t['cache_n']} tokens at {t['prompt_per_second']:.0f} tok/s",
        f"decode {t['predicted_n']} at {t['predicted_per_second']:.1f} tok/s",
        f"first token after {loaded + t['prompt_ms'] / 1000:.2f} s",
    ]
    if t["cache_n"]:
        parts.insert(1, f"{t['cache_n']} more from the cache")
    if device := model.loader.device:
        parts.append(f"VRAM {device.in_use() / 1e9:.2f} GB")
    if "draft_n" in t:
        parts.append(f"drafts accepted {t['draft_n_accepted']} of {t['draft_n']}")
    return ", ".join(parts)
