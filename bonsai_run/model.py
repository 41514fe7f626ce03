"""The Python API: load a model, generate from it, close it."""

import os
import warnings
import zlib
from collections import abc
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, get_args

from bonsai_run import __version__
from bonsai_run.cpu.engine import CpuEngine
from bonsai_run.decode import Decoder
from bonsai_run.engine import Engine, LogitsSink, Progress, ignore
from bonsai_run.errors import BonsaiError, Json, NoGpuError, UsageError, Warn
from bonsai_run.files.checkpoint import open_checkpoint
from bonsai_run.files.packs import Pack
from bonsai_run.generate import Generation
from bonsai_run.gpu.engine import GpuEngine
from bonsai_run.gpu.fit import fit_rows_geometry
from bonsai_run.gpu.plan import Plan, Taps
from bonsai_run.gpu.vram import HEADROOM_BYTES, Compact, Vram, choose_plan, vram_needed
from bonsai_run.kv import KvType, parse_types
from bonsai_run.request import KEYWORDS, Request, random_seed
from bonsai_run.reuse import SequencePool
from bonsai_run.sampling import GREEDY, Sampling
from bonsai_run.schedule import Batch, Scheduler, Source
from bonsai_run.speculate import Drafters, Speculation
from bonsai_run.system import gpu_index
from bonsai_run.text.prompt import Prompt, encode_prompt
from bonsai_run.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from bonsai_run.gpu.driver import Device
    from bonsai_run.prompt_cache import PromptCache

DEMO = Path(__file__).parent / "demo.gguf"
_AUTO_TEMPERATURE = 0.7
_LONG_TEXT = 20_000  # characters, from which tokenising is worth hiding behind the upload
_LIKELY_CONTEXT = 8192  # that the weights leave room for, if later prompts are unknown
EngineName = Literal["mega", "graph"]


def locate(path: str | os.PathLike[str]) -> Path:
    return DEMO if os.fspath(path) == "demo" and not os.path.isfile("demo") else Path(path).expanduser()


def open_device(index: int, warn: Warn) -> "Device":
    from bonsai_run.gpu.driver import Device  # slow to import, and the CPU does without

    return Device(index, warn=warn)


class Needs(NamedTuple):
    """What an engine is opened for."""

    least: int  # tokens of context
    wanted: int = 0  # that it should have room for
    forces: bool = False  # drafts, as a constraint does
    exactly: Callable[[], "Needs"] | None = None  # if these are guesses; with room to spare it runs during the upload


class Model:
    """The header is checked at once. The weights go up on first use, when the context's size is known."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        device: str = "auto",
        engine: EngineName | None = None,
        context: int = 0,
        cache_type_k: str = "f16",
        cache_type_v: str = "f16",
        kv_mean_center: str | os.PathLike[str] | None = None,
        compact: Compact = "auto",
        speculation: Speculation | None = None,
        prompt_cache: str | os.PathLike[str] | None = None,
        prompt_cache_read_only: bool = False,
        warn: Warn = warnings.warn,
        progress: Progress = ignore,
    ) -> None:
        self._index, self._may_use_cpu = gpu_index(device), device == "auto"
        if engine not in (None, "mega", "graph"):
            raise UsageError("the engine must be mega or graph")
        if compact not in get_args(Compact):
            raise UsageError("compact must be on, off or auto")
        if context < 0:
            raise UsageError("-c (context) must be 0 or more")
        self.kv = parse_types(cache_type_k, cache_type_v)
        if kv_mean_center is not None and self.kv.keys != KvType.Q4_0:
            raise UsageError("--kv-mean-center is for 4-bit keys; add -ctk q4_0")
        self.checkpoint = open_checkpoint(locate(path))
        self.compact = compact
        if kv_mean_center is not None:
            from bonsai_run.files.means import with_means

            self.checkpoint = with_means(self.checkpoint, Path(kv_mean_center).expanduser())
        if context > (limit := self.checkpoint.config.context):
            raise BonsaiError(f"-c {context} is more than this model's limit of {limit} tokens; lower it")
        if any(self.kv) and self.checkpoint.config.head_size not in (64, 128, 256, 512):
            raise BonsaiError("this model's head size allows no quantised cache; drop -ctk and -ctv")
        self._speculation = speculation or Speculation()
        self._drafter = self._speculation.open_drafter(self.checkpoint)
        self.drafters = Drafters(self._speculation, self._drafter, self.checkpoint, warn)
        self._engine_name = engine
        self._context = context
        self._warn = warn
        self._progress = progress
        self._limit = context or limit
        self._cache_path = prompt_cache
        self._may_write_cache = not prompt_cache_read_only
        self._cache: PromptCache | None = None
        self._scheduler: Scheduler | None = None
        self._closed = False

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.metadata, self.checkpoint.config.vocabulary)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and issubclass(kind, KeyboardInterrupt):
            self._cache = None  # writing it may take seconds
        self.close()

    def close(self) -> None:
        """Writes the caches, and gives the GPU's memory back."""
        scheduler, file, gpu = self._scheduler, self._cache, self.gpu
        self._scheduler, self._cache, self._closed = None, None, True
        with ExitStack() as stack:
            for resource in (self.drafters, gpu, scheduler and scheduler.decoder.engine, scheduler):
                if resource:
                    stack.callback(resource.close)
            if scheduler and file and scheduler.pool.slots:
                file.store(scheduler.pool.slots[-1])

    @property
    def gpu(self) -> "Device | None":
        """The card that holds the weights, if one does."""
        engine = self._scheduler and self._scheduler.decoder.engine
        return engine.device if isinstance(engine, GpuEngine) else None

    @property
    def vram(self) -> Vram | None:
        """The bytes that it holds there."""
        engine = self._scheduler and self._scheduler.decoder.engine
        return engine.vram() if isinstance(engine, GpuEngine) else None

    def sampling(self, **choices: Any) -> Sampling:
        """Settings from `choices`; for those that are None, the file's advice or else the default."""
        advice: dict[str, Any] = {}
        for key, kind, most in (
            ("top_k", int, 1 << 30),
            ("top_p", float, 1),
            ("min_p", float, 1),
            ("temp", float, 100),
        ):
            value = self.checkpoint.metadata.get(f"general.sampling.{key}")
            if isinstance(value, kind) and 0 <= value <= most:  # odd advice must not stop a run
                advice[key] = value
        temperature = advice.pop("temp", _AUTO_TEMPERATURE)
        choices |= {"temperature": temperature} if choices.get("temperature") == "auto" else {}
        layers = ({"seed": random_seed()}, advice, choices)
        return Sampling(**{key: value for layer in layers for key, value in layer.items() if value is not None})

    def _fitting(self, plain: Plan, device: "Device", needs: Needs) -> tuple[Plan, Needs]:
        needs = needs._replace(least=max(self._context, needs.least))
        wanted = max(needs.least, min(needs.wanted, self._limit))
        free = device.memory()[0] - (HEADROOM_BYTES if wanted > needs.least else 0)
        if needs.exactly and sum(vram_needed(plain, device.card, wanted)) > free:
            return self._fitting(plain, device, needs.exactly())
        return choose_plan(plain, device.card, self.compact, free, wanted), needs

    def open_engine(self, needs: Needs, taps: Taps | None = None, timed: bool = False) -> Engine:
        """A new engine, for the caller to close."""
        if not isinstance(kind := self.checkpoint.pack, Pack):
            self._warn(f"this is no low-bit file: its weights are {kind.name}, so it is slower and needs more memory")
        if self._index is None:
            return CpuEngine(self.checkpoint, self.kv, self._drafter)
        try:
            plan_with = partial(Plan, self.checkpoint, self.kv, drafter=self._drafter, taps=taps)
            plan = plan_with(self._speculation.is_on)
            device = open_device(self._index, self._warn)
            if needs.forces and device.cooperative and fit_rows_geometry(plan, device.card):
                plan = plan_with(True)
            plan, needs = self._fitting(plan, device, needs)
            if self.compact == "on" and not any(matrix.layout.base3 for matrix in plan.products):
                self._warn("--compact finds nothing to pack: it needs ternary weights in groups of 128")
            mega = self._engine_name == "mega" or (device.cooperative and self._engine_name is None)
            return GpuEngine(device, plan, mega, needs.least, self._progress, timed, needs.exactly or ignore)
        except NoGpuError as error:
            if not self._may_use_cpu:
                raise NoGpuError(f"{error}{'' if taps else ', or pass --device cpu'}") from error
            self._warn(f"running on the CPU, which is slow: {error}")
            return CpuEngine(self.checkpoint, self.kv, self._drafter)

    def _open_cache(self, engine: Engine) -> "PromptCache | None":
        if self._cache_path is None:
            return None
        from bonsai_run.prompt_cache import PromptCache

        drafter = self._drafter and self._drafter.file and (self._drafter.kind, self._drafter.file.status.st_size)
        settings = f"{__version__}; {engine.arithmetic}; {self.kv.keys.name} {self.kv.values.name}; {drafter}"
        settings += "".join(f" {zlib.crc32(mean.data):x}" for mean in self.checkpoint.mean_keys.values())
        path = Path(self._cache_path).expanduser()
        return PromptCache(path, self.checkpoint.container.file, settings, self._may_write_cache, self._warn)

    def _idle_scheduler(self, needs: Needs) -> Scheduler:
        if self._closed:
            raise BonsaiError("the model has been closed; load it again")
        if needs.least > self._limit:
            raise BonsaiError(f"this needs {needs.least} tokens of context but there are {self._limit}; ask for less")
        if not self._scheduler:
            engine = self.open_engine(needs)
            self._cache = self._open_cache(engine)
            pool = SequencePool(engine, self._cache)
            self._scheduler = Scheduler(Decoder(engine), pool, self.drafters, self._context, self._limit)
        self._scheduler.reset()
        return self._scheduler

    def engine(self, least: int) -> Engine:
        """Its own engine, idle, with room for `least` tokens."""
        scheduler = self._idle_scheduler(Needs(least))
        scheduler.pool.clear()
        scheduler.decoder.engine.fit(least, least)
        return scheduler.decoder.engine

    def prepare(self, request: Request) -> Generation:
        """A generation that has yet to start. This refuses all that it can without the weights."""
        tokenizer, guide = self.tokenizer, None
        prompt = encode_prompt(request, tokenizer, self._limit, self._warn)
        if request.reasoning_budget is not None and not prompt.is_chat:
            self._warn("--raw and --ids set no thinking apart, so --reasoning-budget is ignored")
        if request.is_constrained:
            from bonsai_run.text.constraint import open_guide

            guide = open_guide(request, prompt, tokenizer, self._warn)
        generation = Generation(request, prompt, tokenizer, self._warn, guide)
        if generation.least_context > self._limit:
            length, most = len(prompt.tokens), self.checkpoint.config.context
            remedy = "raise -c or shorten it" if generation.least_context <= most else "shorten it"
            room = " and the answer must fit too" if length == self._limit else ""
            raise BonsaiError(f"the prompt has {length} tokens but the context holds {self._limit}{room}; {remedy}")
        return generation

    def prepare_or_fail(self, make: Callable[[], Request]) -> Generation:
        """For a batch, where a bad request fails alone."""
        try:
            return self.prepare(make())
        except BonsaiError as error:
            generation = Generation(Request(), Prompt([]), self.tokenizer, self._warn)
            generation.fail(str(error))
            return generation

    def answer(self, request: Request, is_last: bool = False) -> Generation:
        """Starts a generation, and ends those before. After the last one nothing is kept, but for the file."""
        prepared = cache(partial(self.prepare, request))

        def exactly() -> Needs:
            wanted = max(len(prepared().prompt_tokens) + prepared().most_tokens, 0 if is_last else _LIKELY_CONTEXT)
            return Needs(prepared().least_context, wanted, request.is_constrained)

        length = sum(
            len(text) for text in (request.prompt, request.system, *request.documents) if isinstance(text, str)
        )
        if length > _LONG_TEXT and not self._scheduler and not request.is_constrained:
            self._idle_scheduler(Needs(1, length + _LIKELY_CONTEXT, exactly=exactly))
        keeps = not is_last or (self._cache_path is not None and self._may_write_cache)
        self._idle_scheduler(exactly()).start(prepared(), [], keeps, self._progress)
        return prepared()

    def batch(
        self, source: Source, shared: Request, parallel: int | None, on_step: Callable[[], None] = ignore
    ) -> Batch:
        """What would fail every line fails once, here."""
        if parallel is not None and parallel < 1:
            raise UsageError("-np (parallel) must be 1 or more")
        if shared.is_constrained:
            from bonsai_run.text.constraint import compile_grammar

            compile_grammar(shared, self._warn)
        _ = self.tokenizer
        return Batch(self._idle_scheduler(Needs(1, _LIKELY_CONTEXT, shared.is_constrained)), source, parallel, on_step)

    def generate(
        self,
        prompt: str | abc.Sequence[int] | abc.Sequence[Json],
        *,
        system: str | None = None,
        raw: bool = False,
        template: str | None = None,
        max_tokens: int | None = None,
        sampling: Sampling = GREEDY,
        stop: abc.Sequence[str] = (),
        ignore_eos: bool = False,
        reasoning: bool | None = None,
        reasoning_effort: str | None = None,
        reasoning_budget: int | None = None,
        documents: abc.Sequence[str] = (),
        tools: abc.Sequence[Json] = (),
        template_kwargs: Json | None = None,
        json_schema: Json | str | bool | None = None,
        grammar: str | None = None,
        choices: abc.Sequence[str] | None = None,
        logprobs: int | None = None,
        on_reasoning: Callable[[str], None] = ignore,
        on_logits: LogitsSink | None = None,
    ) -> Generation:
        """Answers text, token ids or messages. `docs/python.md` describes the options."""
        return self.answer(Request(**{name: value for name, value in locals().items() if name != "self"}))

    def generate_many(
        self, requests: abc.Iterable[Any], *, parallel: int | None = None, **options: Any
    ) -> abc.Iterator[Generation]:
        """Yields finished generations in order. A request is a prompt, or a dict with one and options of its own."""
        if isinstance(requests, str | bytes | abc.Mapping) or options.keys() - KEYWORDS:
            raise UsageError("generate_many takes a list of requests, and the keywords of generate")
        shared, items = Request(**options), iter(requests)

        def source(_wait: bool) -> Generation:
            line = item if isinstance(item := next(items), dict) else {"prompt": item}
            return self.prepare_or_fail(partial(shared.with_line, line, self._warn, KEYWORDS))

        return iter(self.batch(source, shared, parallel))


load = Model
