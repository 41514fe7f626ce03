"""`synth`: writes a model, drafter or adapter with random weights."""

import os
from pathlib import Path

from bonsai_run.cli.console import Console
from bonsai_run.cli.subcommands import SynthOptions
from bonsai_run.errors import BonsaiError, Json, UsageError, about
from bonsai_run.files.packs import PACKS
from bonsai_run.files.synth import SHAPES, RandomDrafter, RandomModel
from bonsai_run.files.synth_adapter import TARGETS, RandomAdapter


def run(given: Json, console: Console) -> None:
    options = SynthOptions.from_given(given)
    if not given["argument"]:
        raise UsageError("name the file to write: bonsai-run synth FILE")
    if options.shape not in SHAPES:
        raise UsageError(f"--shape is one of {', '.join(SHAPES)}")
    if options.pack not in PACKS:
        raise UsageError(f"--pack is one of {', '.join(PACKS)}")
    if options.adapter and options.drafter:
        raise UsageError("give either --adapter or --drafter, not both")
    if "rank" in given and not options.adapter:
        raise UsageError("--rank is for an adapter; add --adapter outputs or --adapter all")
    shape = SHAPES[options.shape]
    if options.drafter == "mtp" and not shape.config.hybrid:
        raise UsageError(
            f"the {options.shape} has no MTP block; "
            "--drafter mtp goes with the 27B and the 2- shapes"
        )
    path = Path(given["argument"][0])
    if os.path.lexists(path):
        raise BonsaiError(f"{path} exists; remove it or choose another name")
    model = RandomModel(shape, PACKS[options.pack], options.seed)
    with about(f"cannot write {path}", OSError):
        if options.adapter:
            targets = TARGETS[options.adapter]
            RandomAdapter(shape.config, options.rank, targets, options.seed).write(path)
        elif options.drafter:
            RandomDrafter.published(f"draft-{options.drafter}", model).write(path)
        else:
            model.write(path)
