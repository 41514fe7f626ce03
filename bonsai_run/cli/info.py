"""`info`: describes a file without a GPU."""

import math
from contextlib import suppress
from typing import Any

from bonsai_run.cli import output
from bonsai_run.cli.commands import InfoOptions
from bonsai_run.cli.loading import check_settings, in_gigabytes, open_model
from bonsai_run.engine import KvTypes
from bonsai_run.errors import Json, NoGpuError
from bonsai_run.files.checkpoint import Checkpoint
from bonsai_run.gpu.abi import Card
from bonsai_run.gpu.plan import Plan, Saving
from bonsai_run.gpu.vram import gigabytes, vram_needed

_CARD = Card(90, 132, 227 * 1024)  # the need hardly depends on the card
_DRIVER_BYTES = 560_000_000  # a CUDA context on an H100; smaller cards take less


def describe(checkpoint: Checkpoint, kv: KvTypes, context: int, compact: bool) -> dict[str, Any]:
    config, vram = checkpoint.config, None
    with suppress(NoGpuError):
        vram = vram_needed(Plan(checkpoint, kv, saving=Saving.COMPACT if compact else Saving.NONE), _CARD, context)
    return {
        "architecture": config.architecture,
        "layers": len(config.recurrent),
        "delta_net_layers": sum(config.recurrent),
        "parameters": sum(math.prod(shape) for shape in config.tensor_shapes().values()),
        "vocabulary": config.vocabulary,
        "max_context": config.context,
        "pack": checkpoint.pack.name,
        "rotation_block": checkpoint.rotation.block,
        "file_bytes": len(checkpoint.container.data),
        "context": context,
        "vram_bytes": vram and _DRIVER_BYTES + sum(vram),
        "vram_split": vram and vram._asdict() | {"driver": _DRIVER_BYTES},
    }


def for_reading(facts: dict[str, Any]) -> str:
    block, vram = facts["rotation_block"], facts["vram_bytes"]
    lines = {
        "architecture": "{architecture}, {layers} layers ({delta_net_layers} delta net)".format_map(facts),
        "parameters": f"{facts['parameters']:,}",
        "vocabulary": f"{facts['vocabulary']:,}",
        "context": f"up to {facts['max_context']:,}",
        "pack": facts["pack"],
        "rotation": f"Hadamard, blocks of {block}" if block else "none",
        "size": f"{facts['file_bytes']:,} bytes",
        "VRAM": f"{gigabytes(vram)} at -c {facts['context']}" if vram else "this shape runs on the CPU only",
    }
    if split := facts["vram_split"]:
        lines["of that, GB"] = in_gigabytes(split)
    return "".join(f"{name:<14}{value}\n" for name, value in lines.items())


def run(given: Json, console: output.Console) -> None:
    options = InfoOptions.among(given)
    with open_model(given, settings := check_settings(given, device="cpu"), console) as model:
        context = options.context or min(4096, model.context)
        facts = describe(model.checkpoint, model.loader.kv, context, settings.compact == "on")
    output.write_json(facts) if options.as_json else output.write(for_reading(facts))
