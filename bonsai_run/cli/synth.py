"""`synth`: writes a random model or drafter."""

import os
from pathlib import Path

from bonsai_run.cli.commands import SynthOptions
from bonsai_run.cli.output import Console
from bonsai_run.errors import BonsaiError, Json, about, require
from bonsai_run.files.packs import PACKS
from bonsai_run.files.synth import SHAPES, RandomDrafter, RandomModel


def run(given: Json, console: Console) -> None:
    options = SynthOptions.among(given)
    shape, drafter = options.shape, options.drafter
    require(
        (given["argument"], "name the file to write: bonsai-run synth FILE"),
        (shape in SHAPES, f"--shape is one of {', '.join(SHAPES)}"),
        (options.pack in PACKS, f"--pack is one of {', '.join(PACKS)}"),
    )
    has_block = drafter != "mtp" or SHAPES[shape].config.hybrid
    require((has_block, f"the {shape} has no MTP block; --drafter mtp goes with the 27B and the 2- shapes"))
    if os.path.lexists(path := Path(given["argument"][0])):
        raise BonsaiError(f"{path} exists; remove it or choose another name")
    with about(f"cannot write {path}", OSError):
        target = RandomModel(SHAPES[shape], PACKS[options.pack], options.seed)
        (RandomDrafter.published(f"draft-{drafter}", target) if drafter else target).write(path)
