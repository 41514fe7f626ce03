"""`info`: describes a file without a GPU."""

import math
from contextlib import suppress
from typing import Any

from bonsai_run.cli import output
from bonsai_run.cli.commands import InfoOptions
from bonsai_run.cli.console import Console
from bonsai_run.cli.loading import in_gigabytes, open_model, read_settings
from bonsai_run.engine import KvTypes
from bonsai_run.errors import Json, NoGpuError
from bonsai_run.files.checkpoint import Checkpoint
from bonsai_run.gpu.abi import Card
from bonsai_run.gpu.plan import COMPACT_EVICTIONS, Plan
from bonsai_run.gpu.vram import gigabytes, vram_needed

_CARD = Card(90, 132, 227 * 1024)  # The need hardly depends on the card.
_DRIVER_BYTES = 560_000_000  # A CUDA context takes this on an H100, and less on smaller cards.


def _facts(checkpoint: Checkpoint, kv: KvTypes, context: int, compact: bool) -> dict[str, Any]:
    config = checkpoint.config
    vram = None
    with suppress(NoGpuError):
        plan = Plan(checkpoint, kv, evicted=COMPACT_EVICTIONS if compact else frozenset())
        vram = vram_needed(plan, _CARD, context)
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


def _as_text(facts: dict[str, Any]) -> str:
    block, vram = facts["rotation_block"], facts["vram_bytes"]
    layers = f"{facts['layers']} layers ({facts['delta_net_layers']} delta net)"
    lines = {
        "architecture": f"{facts['architecture']}, {layers}",
        "parameters": f"{facts['parameters']:,}",
        "vocabulary": f"{facts['vocabulary']:,}",
        "context": f"up to {facts['max_context']:,}",
        "pack": facts["pack"],
        "rotation": f"Hadamard, blocks of {block}" if block else "none",
        "size": f"{facts['file_bytes']:,} bytes",
        "VRAM": f"{gigabytes(vram)} at -c {facts['context']}"
        if vram
        else "this shape runs on the CPU only",
    }
    if vram:
        lines["of that, GB"] = in_gigabytes(facts["vram_split"])
    return "".join(f"{name:<14}{value}\n" for name, value in lines.items())


def run(given: Json, console: Console) -> None:
    options = InfoOptions.from_given(given)
    settings = read_settings(given, device="cpu")
    with open_model(given, settings, console) as model:
        context = options.context or min(4096, model.context)
        facts = _facts(model.checkpoint, model.loader.kv, context, settings.compact == "on")
    if options.as_json:
        output.write_json(facts)
    else:
        output.write(_as_text(facts))
