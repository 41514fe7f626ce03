"""Opens a model's files, and loads their weights into an engine."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bonsai_run import __version__
from bonsai_run.cpu.engine import CpuEngine
from bonsai_run.cpu.reference import hadamard
from bonsai_run.engine import ContextNeed, Engine, KvTypes, Progress, ignore
from bonsai_run.errors import (
    BonsaiError,
    LoadWarning,
    NoGpuError,
    NotTernaryError,
    OutOfMemoryError,
    PinnedMemoryError,
    warn,
)
from bonsai_run.eviction import Eviction, evict_one
from bonsai_run.files.checkpoint import Checkpoint, open_checkpoint
from bonsai_run.files.drafter import DraftModel, open_drafter
from bonsai_run.files.packs import Pack
from bonsai_run.gpu.engine import GpuEngine
from bonsai_run.gpu.fit import fit_geometry, fit_rows_geometry
from bonsai_run.gpu.plan import Plan
from bonsai_run.gpu.sequence_plan import HiddenStates
from bonsai_run.gpu.vram import PlanChooser, describe_evictions, has_room
from bonsai_run.options.settings import DRAFT_MODELS, MTP, FilePath, Settings, Speculation
from bonsai_run.scheduler.prefix_cache import PrefixCache
from bonsai_run.self_test import SelfTest, StepPath
from bonsai_run.system import gpu_index, model_path

if TYPE_CHECKING:
    from bonsai_run.gpu.driver import Device

_SAVED_LAYOUT_SINCE = "0.1.0"  # The last release that changed what Python saves of a sequence.
_QUANTISABLE_HEAD_SIZES = (64, 128, 256, 512)


def open_device(index: int) -> "Device":
    from bonsai_run.gpu.driver import Device  # The bindings are slow to import.

    return Device(index)


def _open_draft_model(options: Speculation, target: Checkpoint) -> DraftModel | None:
    """Opens the draft model that the options name, or the target's MTP block if they want it."""
    if options.draft_model is not None:
        model = open_drafter(target, Path(options.draft_model).expanduser())
        if set(options.types) & (DRAFT_MODELS - {model.kind}):
            raise BonsaiError(
                f"{options.draft_model} is a {model.kind} drafter; "
                "say so in `types`, or leave that out"
            )
        return model
    if MTP in options.types:
        return open_drafter(target, None)
    if options.is_auto:
        with suppress(BonsaiError):  # The default must not refuse a file for lack of a sound block.
            return open_drafter(target, None)
    return None


class Loader:
    """Checks a model's headers when it is made, and loads the weights when asked.

    It holds the GPU's context from the first load until `close`.
    """

    def __init__(self, path: FilePath, settings: Settings) -> None:
        self.settings = settings
        self.kv = KvTypes.named(settings.cache_type_k, settings.cache_type_v)
        self.checkpoint = open_checkpoint(model_path(path))
        if settings.lora:
            from bonsai_run.files.adapter import with_adapters

            self.checkpoint = with_adapters(self.checkpoint, settings.lora)
        if settings.kv_mean_center is not None:
            from bonsai_run.files.means import with_means

            means_path = Path(settings.kv_mean_center).expanduser()
            self.checkpoint = with_means(self.checkpoint, means_path, hadamard)
        config = self.checkpoint.config
        if settings.context > config.context:
            raise BonsaiError(
                f"`context={settings.context}` is over this model's limit of "
                f"{config.context} tokens"
            )
        if any(self.kv) and config.head_size not in _QUANTISABLE_HEAD_SIZES:
            raise BonsaiError("this model's head size allows no quantised KV cache; use f16")
        self.drafter = _open_draft_model(settings.speculation, self.checkpoint)
        self.device: Device | None = None
        self._can_pin_embedding = True
        # The command sets this. It ends one idle kept model on the card with that bus id, or on
        # any card for None, and returns whether there was one.
        self.end_idle_daemon: Callable[[str | None], bool] = lambda _: False

    def _make_room(self, bus_id: str | None) -> bool:
        return evict_one({Eviction.IDLE_DAEMON: partial(self.end_idle_daemon, bus_id)})

    def _open_device(self) -> "Device":
        while not self.device:
            try:
                self.device = open_device(gpu_index(self.settings.device) or 0)
            except OutOfMemoryError:
                if not self._make_room(None):
                    raise
        return self.device

    def _full_plan(
        self, device: "Device", hidden_states: HiddenStates | None, multi_row: bool
    ) -> Plan:
        """Returns the plan that gives nothing up, with the drafter if the card can run it."""
        options = self.settings.speculation
        # Scanning a large file takes a second, and the upload checks the weights at no cost.
        new_plan = partial(Plan, self.checkpoint, self.kv, presumes_ternary=True)
        plan = new_plan(hidden_states=hidden_states)
        fit_geometry(plan, device.card)  # This refuses a card that cannot run the model itself.
        if hidden_states or not (self.drafter or options.asks_for_drafts):
            return plan
        try:
            if not (multi_row and device.cooperative and fit_rows_geometry(plan, device.card)):
                raise NoGpuError("this card cannot verify drafts")
            if self.drafter:
                is_optional = not options.asks_for_draft_model
                return new_plan(self.drafter, is_drafter_optional=is_optional)
        except NoGpuError as error:  # The text is the same without drafts.
            if options.asks_for_drafts:
                warn(f"running without the drafter: {error}", LoadWarning)
        return plan

    def load_gpu_engine(
        self,
        need: ContextNeed,
        progress: Progress = ignore,
        overlap: Callable[[], object] = ignore,
        hidden_states: HiddenStates | None = None,
        timed: bool = False,
    ) -> GpuEngine:
        """Uploads the weights. `check` uses `hidden_states`, and `bench --timeline` `timed`."""
        settings = self.settings
        device = self._open_device()
        mega = settings.engine == "mega" or (device.cooperative and settings.engine is None)
        multi_row = mega or settings.speculation.asks_for_drafts or hidden_states is not None
        plan = self._full_plan(device, hidden_states, multi_row)
        while not has_room(plan, device.card, device.free_bytes(), need.wanted):
            if not self._make_room(device.bus_id()):
                break

        paths = self._right_paths(device, mega, multi_row)
        if multi_row and StepPath.ROWS not in paths:
            plan = self._full_plan(device, hidden_states, multi_row=False)
        new_engine = partial(
            GpuEngine,
            device,
            mega=StepPath.MEGA in paths,
            multi_row=StepPath.ROWS in paths,
            may_go_wide=StepPath.WIDE in paths,
            least_context=need.least,
            progress=progress,
            overlap=overlap,
            timed=timed,
        )
        try:
            return self._load_what_fits(new_engine, plan, need)
        except PinnedMemoryError as error:
            self._can_pin_embedding = False
            warn(f"the embedding stays in VRAM, because {error}", LoadWarning)
            return self._load_what_fits(new_engine, plan, need)

    def _right_paths(self, device: "Device", mega: bool, multi_row: bool) -> set[StepPath]:
        """Returns the paths to use, which have all passed the card's self-test."""
        test = SelfTest(device, with_adapter=bool(self.checkpoint.updates))
        one_row = [StepPath.MEGA] if mega else [StepPath.GRAPH]
        if mega and self.settings.engine is None:
            one_row.append(StepPath.GRAPH)
        paths = {test.first_right(StepPath.PREFILL), test.first_right(*one_row)}
        optional = [StepPath.ROWS] if multi_row and device.cooperative else []
        return paths | set(filter(test.allows, [*optional, StepPath.WIDE]))

    def _load_what_fits(
        self, new_engine: Callable[..., GpuEngine], first: Plan, need: ContextNeed
    ) -> GpuEngine:
        assert self.device
        card = self.device.card
        free = self.device.free_bytes()
        chooser = PlanChooser(card, self.settings.compact, self._can_pin_embedding)
        plan = chooser.choose(first, free, need)
        if chooser.compact == "on" and not any(matrix.layout.base3 for matrix in plan.matmuls):
            message = "`compact` finds nothing to pack: it needs ternary weights in groups of 128"
            warn(message, LoadWarning)
        try:
            engine = new_engine(plan, chooser=chooser)
        except NotTernaryError:
            return self._load_what_fits(new_engine, first.scanned(), need)
        engine.given_up = describe_evictions(plan, card, free, need)
        return engine

    def _load_engine(
        self, need: ContextNeed, progress: Progress, overlap: Callable[[], object]
    ) -> Engine[Any]:
        """Loads the GPU engine, or the CPU's if the user asked for it or `auto` finds no GPU."""
        pack = self.checkpoint.pack
        if not isinstance(pack, Pack):
            warn(
                f"this is no low-bit file: its weights are {pack.name}, "
                "so it is slower and needs more memory",
                LoadWarning,
            )
        if gpu_index(self.settings.device) is not None:
            try:
                return self.load_gpu_engine(need, progress, overlap)
            except NoGpuError as error:
                self.close()
                if self.settings.device != "auto":
                    raise NoGpuError(f"{error}, or pass `device=cpu`") from error
                warn(f"running on the CPU, which is slow: {error}", LoadWarning)
        drafter = self.drafter if self.settings.speculation.asks_for_draft_model else None
        return CpuEngine(self.checkpoint, self.kv, drafter)

    def _state_settings(self, engine: Engine[Any]) -> str:
        """Names all but the weights that decides a saved sequence's bits, for the prompt cache."""
        drafter = self.drafter.name if self.drafter and engine.max_drafts else None
        cache_types = f"{self.kv.keys.name} {self.kv.values.name}"
        means = "".join(f" {checksum:x}" for checksum in self.checkpoint.mean_key_checksums)
        parts = [_SAVED_LAYOUT_SINCE, engine.arithmetic, cache_types, f"{drafter}{means}"]
        if self.checkpoint.updates:  # The engine's arithmetic leaves out the adapters' kernels.
            parts += [self.checkpoint.adapters_digest, __version__]
        return "; ".join(parts)

    def load(
        self, need: ContextNeed, progress: Progress, overlap: Callable[[], object]
    ) -> PrefixCache:
        """Loads an engine, and returns the cache that will hold its sequences.

        `overlap` is work for this thread to do while other threads upload the weights. The CPU
        engine has no upload, and never calls it.
        """
        engine = self._load_engine(need, progress, overlap)
        if self.settings.prompt_cache is None:
            return PrefixCache(engine)
        from bonsai_run.scheduler.prompt_cache import PromptCache

        open_prompt_cache = partial(
            PromptCache,
            Path(self.settings.prompt_cache).expanduser(),
            self.checkpoint.container.file,
            self._state_settings(engine),
            may_write=not self.settings.prompt_cache_read_only,
        )
        return PrefixCache(engine, open_prompt_cache)

    def close(self) -> None:
        if self.device:
            self.device.close()
        self.device = None
