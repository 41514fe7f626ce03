"""`info`: describes a file, and says what fits a card. It needs no GPU."""

import math
from contextlib import closing, suppress
from typing import Any

from bonsai_run.cli import output
from bonsai_run.cli.console import Console
from bonsai_run.cli.loading import in_gigabytes, open_model, read_settings
from bonsai_run.cli.subcommands import InfoOptions
from bonsai_run.engine import WIDE_ROWS, ContextNeed, KvType, KvTypes
from bonsai_run.errors import BonsaiError, Json, NoGpuError
from bonsai_run.files.checkpoint import Checkpoint
from bonsai_run.gpu import fit
from bonsai_run.gpu.abi import Card
from bonsai_run.gpu.plan import COMPACT_EVICTIONS, Plan
from bonsai_run.gpu.vram import HEADROOM_BYTES, PlanChooser, VramUse, gigabytes, vram_needed
from bonsai_run.loader import open_device
from bonsai_run.system import gpu_index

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
        "adapted_matrices": len(checkpoint.updates),
        "adapter_rank": max((update.rank for update in checkpoint.updates.values()), default=0),
        "file_bytes": len(checkpoint.container.data),
        "context": context,
        "vram_bytes": vram and _DRIVER_BYTES + sum(vram),
        "vram_split": vram and vram._asdict() | {"driver": _DRIVER_BYTES},
    }


def _items_at_once(plan: Plan, free: int, context: int) -> int:
    room = free - VramUse(plan, _CARD).with_headroom(context) + plan.sequence.size(context)
    for items in range(WIDE_ROWS, 0, -1):
        if items * plan.sequence.size(context) + fit.wide_bytes(plan, _CARD, items) <= room:
            return items
    return 0


def what_fits(checkpoint: Checkpoint, free: int, context: int, compact: str) -> Json:
    """Returns, for each cache type, the longest context and the items of `context` at once."""
    chooser = PlanChooser(_CARD, compact)
    fits = {}
    for kind in KvType:
        plan = Plan(checkpoint, KvTypes(kind, kind))
        smallest = chooser.choose(plan, free, ContextNeed(1, checkpoint.config.context))
        longest = VramUse(smallest, _CARD).largest_context(free - HEADROOM_BYTES)
        for_job = chooser.choose(plan, free, ContextNeed(1, context, WIDE_ROWS))
        items = _items_at_once(for_job, free, context)
        fits[kind.name.lower()] = {"context": max(0, longest), "items": items}
    return fits


def _free_bytes(options: InfoOptions, device: str) -> int | None:
    """Returns the VRAM that a model could use on the named card, or on the one that is present."""
    if options.vram is not None:
        return max(0, options.vram - _DRIVER_BYTES)
    index = gpu_index(device)
    if index is not None:
        with suppress(BonsaiError), closing(open_device(index)) as card:
            return card.free_bytes()
    return None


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
    if facts["adapted_matrices"]:
        lines["adapters"] = f"on {facts['adapted_matrices']} matrices, rank {facts['adapter_rank']}"
    if facts["fits"]:
        lines["card"] = f"{gigabytes(facts['free_bytes'])} free, beside the driver"
        for kind, fits in facts["fits"].items():
            items = f"{fits['items']} items of {facts['context']:,} at once"
            lines[f"{kind} cache"] = f"up to {fits['context']:,} tokens, or {items}"
    return "".join(f"{name:<14}{value}\n" for name, value in lines.items())


def run(given: Json, console: Console) -> None:
    options = InfoOptions.from_given(given)
    settings = read_settings(given, device="cpu")
    with open_model(given, settings, console) as model:
        context = options.context or min(4096, model.context)
        facts = _facts(model.checkpoint, model.loader.kv, context, settings.compact == "on")
        free = _free_bytes(options, given.get("device", "auto")) if facts["vram_bytes"] else None
        facts["free_bytes"] = free
        facts["fits"] = None
        if free is not None:
            facts["fits"] = what_fits(model.checkpoint, free, context, settings.compact)
    if options.as_json:
        output.write_json(facts)
    else:
        output.write(_as_text(facts))
