"""From the options that commands share to an open model. Imports nothing heavy until then."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from bonsai_run import system
from bonsai_run.cli.options import DeviceOptions, DraftOptions, JobOptions, ModelOptions
from bonsai_run.cli.output import Console
from bonsai_run.errors import UsageError

if TYPE_CHECKING:
    from bonsai_run.model import Model

_NO_DRAFTS, _ONE_JOB = DraftOptions(), JobOptions()


def device_name(device: DeviceOptions) -> str:
    return "cpu" if device.gpu_layers == "0" else device.name


def check_options(model: ModelOptions, device: DeviceOptions, drafts: DraftOptions) -> None:
    """Then it starts on the GPU's context, which takes as long as the imports."""
    for holds, rule in (
        (model.lora is None, "--lora is not supported; use a model that has the LoRA adapter merged in"),
        (not (model.files and model.repo), "give either -m or -hf, not both"),
        (not (drafts.file and drafts.repo), "give either -md or -hfd, not both"),
        (not (device.mega and device.graph), "give either --mega or --graph, not both"),
        (model.repo or not model.hub_file, "-hff names a file in a repository; add -hf REPO"),
        (
            any(model.files or ()) or model.repo or os.environ.get("BONSAI_MODEL_PATH"),
            "give a model: -m FILE, -hf REPO, or -m demo to try things out (see --help)",
        ),
    ):
        if not holds:
            raise UsageError(rule)
    system.warm_up(device_name(device))


def open_model(
    console: Console,
    model: ModelOptions,
    device: DeviceOptions,
    drafts: DraftOptions = _NO_DRAFTS,
    context: int = 0,
    job: JobOptions = _ONE_JOB,
) -> "Model":
    check_options(model, device, drafts)
    from bonsai_run.kv import parse_types
    from bonsai_run.model import Model
    from bonsai_run.speculate import Speculation

    def progress(what: str, share: float) -> None:
        system.check_reader()
        console.progress(what, share)

    ngram = (drafts.ngram_match, drafts.ngram_min, drafts.ngram_max, drafts.lookup_cache)
    speculation = Speculation(drafts.types.split(","), drafts.file or drafts.repo, drafts.most, *ngram)
    parse_types(model.key_type, model.value_type)  # before any download
    *others, path = model.files or [os.environ.get("BONSAI_MODEL_PATH", "")]
    if others:
        console.warn(f"-m is given {len(others) + 1} times, and only the last counts")
    if model.repo or drafts.repo:
        from bonsai_run.files.hub import download

        path = str(download(model.repo, console.live, model.hub_file)) if model.repo else path
        if drafts.repo:
            speculation = replace(speculation, draft_model=download(drafts.repo, console.live, is_drafter=True))
    return Model(
        path,
        device=device_name(device),
        engine="mega" if device.mega else "graph" if device.graph else None,
        context=context,
        cache_type_k=model.key_type,
        cache_type_v=model.value_type,
        kv_mean_center=model.means,
        compact=model.compact.value,
        speculation=speculation,
        prompt_cache=job.cache,
        prompt_cache_read_only=job.read_only,
        warn=console.warn,
        progress=progress,
    )
