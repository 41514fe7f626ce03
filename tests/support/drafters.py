"""The small seeded drafters that tests share, on a plain and on a rotated target."""

from dataclasses import replace

import numpy as np

from bonsai_run.files import packs
from bonsai_run.files.checkpoint import open_checkpoint
from bonsai_run.files.drafter import open_drafter
from bonsai_run.files.synth import RandomDrafter
from bonsai_run.options.settings import DFLASH, DSPARK, MTP
from tests.support.models import CASES

PROMPTS = [
    np.random.default_rng(seed).integers(0, 256, 21 + 9 * seed).tolist() for seed in range(4)
]


def small(kind, case, **changes):
    drafter = replace(RandomDrafter.published(kind, CASES[case].model), stored=packs.F32)
    if kind == MTP:
        return drafter
    config = replace(
        drafter.model.config, recurrent=(False, False), feed_forward=256, heads=10, kv_heads=1
    )
    windows = (24, 24) if kind == DFLASH else ()
    return replace(
        drafter,
        model=replace(
            drafter.model, config=config, target_layers=(1, 2), windows=windows, rank=64, **changes
        ),
    )


DRAFTERS = {
    f"{name}-{target}": small(kind, case, **changes)
    for target, case in (("plain", "qwen35-PQ2_0"), ("rotated", "rotated-tied"))
    for name, kind, changes in (
        ("mtp", MTP, {}),
        ("dflash", DFLASH, {}),
        ("dspark", DSPARK, {"log_snr": False}),
        ("dspark-snr", DSPARK, {}),
    )
}


def open_pair(drafter, folder):
    """The target's checkpoint and the drafter, from files."""
    if drafter.model.kind == MTP:
        target = open_checkpoint(drafter.write(folder / "target.gguf"))
        return target, open_drafter(target, None)
    target = open_checkpoint(drafter.target.write(folder / "target.gguf"))
    return target, open_drafter(target, drafter.write(folder / "drafter.gguf"))


def draft_count(drafter):
    return 3 if drafter.model.kind == MTP else drafter.model.max_drafts
