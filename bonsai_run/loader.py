"""Opens a model's files, and an engine for them."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bonsai_run.cpu.engine import CpuEngine
from bonsai_run.cpu.reference import hadamard
from bonsai_run.engine import Engine, KvTypes, Progress, ignore
from bonsai_run.errors import BonsaiError, NoGpuError, OutOfMemoryError, warn
from bonsai_run.files.checkpoint import Checkpoint, open_checkpoint
from bonsai_run.files.drafter import DraftModel, open_drafter
from bonsai_run.files.packs import Pack
from bonsai_run.gpu.engine import GpuEngine
from bonsai_run.gpu.fit import fit_geometry, fit_rows_geometry
from bonsai_run.gpu.plan import Plan, Taps
from bonsai_run.gpu.vram import choose_plan, has_room
from bonsai_run.options.settings import DRAFT_MODELS, MTP, FilePath, Settings, Speculation
from bonsai_run.scheduler.prefix_cache import SequencePool
from bonsai_run.system import gpu_index, model_path

if TYPE_CHECKING:
    from bonsai_run.gpu.driver import Device

_SAVED_SINCE = "0.1.0"  # the last release that changed what Python puts into a saved sequence


def open_device(index: int) -> "Device":
    from bonsai_run.gpu.driver import Device  # slow to import, and the CPU does without

    return Device(index)


def _open_drafter(options: Speculation, target: Checkpoint) -> DraftModel | None:
    if options.draft_model is None:
        if MTP in options.types:
            return open_drafter(target, None)
        with suppress(BonsaiError):  # auto refuses no file
            return open_drafter(target, None) if options.is_auto else None
        return None
    model = open_drafter(target, Path(options.draft_model).expanduser())
    if set(options.types) & (DRAFT_MODELS - {model.kind}):
        raise BonsaiError(f"{options.draft_model} is a {model.kind} drafter; say so in `types`, or leave that out")
    return model


class Loader:
    """Checks the files' headers at once. It holds the card's context from the first engine until `close`."""

    def __init__(self, path: FilePath, settings: Settings) -> None:
        self.settings = settings
        self.kv = KvTypes.named(settings.cache_type_k, settings.cache_type_v)
        self.checkpoint = open_checkpoint(model_path(path))
        if settings.kv_mean_center is not None:
            from bonsai_run.files.means import with_means

            self.checkpoint = with_means(self.checkpoint, Path(settings.kv_mean_center).expanduser(), hadamard)
        config = self.checkpoint.config
        if settings.context > config.context:
            raise BonsaiError(f"`context={settings.context}` is over this model's limit of {config.context} tokens")
        if any(self.kv) and config.head_size not in (64, 128, 256, 512):
            raise BonsaiError("this model's head size allows no quantised KV cache; use f16")
        self.drafter = _open_drafter(settings.speculation, self.checkpoint)
        self._is_drafter_optional = settings.speculation.draft_model is None and MTP not in settings.speculation.types
        self.device: Device | None = None
        # Frees some VRAM on the card with that bus id, or on any, and says whether it could.
        self.make_room: Callable[[str | None], bool] = lambda _: False

    def _open_device(self) -> "Device":
        while not self.device:
            try:
                self.device = open_device(gpu_index(self.settings.device) or 0)
            except OutOfMemoryError:
                if not self.make_room(None):
                    raise
        return self.device

    def _plan(self, device: "Device", taps: Taps | None, multi_row: bool) -> Plan:
        """The text is the same without drafts, so a drafter that the card cannot run is left out."""
        options, is_optional = self.settings.speculation, self._is_drafter_optional
        plan = Plan(self.checkpoint, self.kv, taps=taps)
        fit_geometry(plan, device.card)
        try:
            if not (self.drafter or options.asks_for_drafts) or taps:
                return plan
            if not (multi_row and device.cooperative and fit_rows_geometry(plan, device.card)):
                raise NoGpuError("this card cannot verify drafts")
            return (
                Plan(self.checkpoint, self.kv, self.drafter, is_drafter_optional=is_optional) if self.drafter else plan
            )
        except NoGpuError as error:
            if options.asks_for_drafts:
                warn(f"running without the drafter: {error}")
            return plan

    def open_gpu_engine(
        self,
        least: int,
        wanted: int,
        progress: Progress = ignore,
        taps: Taps | None = None,
        timed: bool = False,
        lines: int = 1,
    ) -> GpuEngine:
        settings = self.settings
        device = self._open_device()
        mega = settings.engine == "mega" or (device.cooperative and settings.engine is None)
        multi_row = mega or settings.speculation.asks_for_drafts or taps is not None
        plan = self._plan(device, taps, multi_row)
        while not has_room(plan, device.card, device.memory()[0], wanted) and self.make_room(device.bus_id()):
            pass
        plan = choose_plan(plan, device.card, settings.compact, device.memory()[0], least, wanted, lines)
        if settings.compact == "on" and not any(matrix.layout.base3 for matrix in plan.products):
            warn("`compact` finds nothing to pack: it needs ternary weights in groups of 128")
        return GpuEngine(device, plan, mega, multi_row, least, settings.compact, progress, timed)

    def open_engine(self, least: int, wanted: int, progress: Progress = ignore, lines: int = 1) -> Engine[Any]:
        """With room for `least` tokens of context, and if it can for `wanted`, and for that many `lines` at once."""
        if not isinstance(kind := self.checkpoint.pack, Pack):
            warn(f"this is no low-bit file: its weights are {kind.name}, so it is slower and needs more memory")
        if gpu_index(self.settings.device) is not None:
            try:
                return self.open_gpu_engine(least, wanted, progress, lines=lines)
            except NoGpuError as error:
                self.close()
                if self.settings.device != "auto":
                    raise NoGpuError(f"{error}, or pass `device=cpu`") from error
                warn(f"running on the CPU, which is slow: {error}")
        return CpuEngine(self.checkpoint, self.kv, None if self._is_drafter_optional else self.drafter)

    def open_pool(self, least: int, wanted: int, progress: Progress, lines: int) -> SequencePool:
        engine, settings = self.open_engine(least, wanted, progress, lines), self.settings
        if settings.prompt_cache is None:
            return SequencePool(engine)
        from bonsai_run.scheduler.prompt_cache import PromptCache

        drafter = self.drafter.name if self.drafter and engine.max_drafts else None
        arithmetic = f"{_SAVED_SINCE}; {engine.arithmetic}; {self.kv.keys.name} {self.kv.values.name}; {drafter}"
        arithmetic += "".join(f" {checksum:x}" for checksum in self.checkpoint.mean_key_checksums)
        path, weights = Path(settings.prompt_cache).expanduser(), self.checkpoint.container.file
        return SequencePool(
            engine, partial(PromptCache, path, weights, arithmetic, not settings.prompt_cache_read_only)
        )

    def close(self) -> None:
        if self.device:
            self.device.close()
        self.device = None
