"""The Python API: load a model, generate from it, close it."""

import os
import warnings
from collections import abc
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from bonsai_run.chat import Chat, as_prompt, encode_prompt
from bonsai_run.decode import Decoder, Job
from bonsai_run.engine import Draw, Engine, LogitsSink, Progress, Sequence, ignore
from bonsai_run.errors import BonsaiError, NoGpuError, UsageError
from bonsai_run.file_checkpoint import open_checkpoint
from bonsai_run.generate import Generation, Request
from bonsai_run.gpu_engine import GpuEngine
from bonsai_run.gpu_plan import Plan, Taps
from bonsai_run.kv import parse_types
from bonsai_run.reference_engine import CpuEngine
from bonsai_run.sampling import GREEDY, Sampling
from bonsai_run.speculate import Drafters, Speculation
from bonsai_run.system import gpu_index
from bonsai_run.tokenizer import Tokenizer

if TYPE_CHECKING:
    from bonsai_run.gpu_driver import Device

DEMO = Path(__file__).parent / "demo.gguf"
DEFAULT_TOKENS = 8192
EngineName = Literal["mega", "graph"]


def locate(path: str | os.PathLike[str]) -> Path:
    return DEMO if os.fspath(path) == "demo" and not os.path.isfile("demo") else Path(path)


def open_device(index: int) -> "Device":
    from bonsai_run.gpu_driver import Device  # slow to import, and the CPU does without

    return Device(index)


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
        speculation: Speculation | None = None,
        warn: Callable[[str], None] = warnings.warn,
        progress: Progress = ignore,
    ) -> None:
        self._index, self._may_use_cpu = gpu_index(device), device == "auto"
        if engine not in (None, "mega", "graph") or context < 0:
            raise UsageError("the engine must be mega or graph, and the context 0 or more")
        self.kv = parse_types(cache_type_k, cache_type_v)
        self.checkpoint = open_checkpoint(locate(path))
        if context > (limit := self.checkpoint.config.context):
            raise BonsaiError(f"-c {context} is more than this model's limit of {limit} tokens; lower it")
        if any(self.kv) and self.checkpoint.config.head_size not in (64, 128, 256, 512):
            raise BonsaiError("this model's head size allows no quantised cache; drop -ctk and -ctv")
        self._speculation = speculation or Speculation()
        self._drafter = self._speculation.open_drafter(self.checkpoint)
        self.drafters = Drafters(self._speculation, self._drafter, self.checkpoint, warn)
        self._engine_name, self._context, self._warn, self._progress = engine, context, warn, progress
        self._limit = context or limit
        self._decoder: Decoder | None = None
        self._sequence: Sequence | None = None
        self._generation: Generation | None = None
        self._closed = False

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.metadata, self.checkpoint.config.vocabulary)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Gives the GPU's memory back, and writes the lookup cache."""
        gpu, self._closed = self.gpu, True
        for resource in (self._generation, self._decoder and self._decoder.engine, gpu, self.drafters):
            if resource:
                resource.close()
        self._generation = self._decoder = self._sequence = None

    @property
    def gpu(self) -> "Device | None":
        """The card that holds the weights, if one does."""
        engine = self._decoder and self._decoder.engine
        return engine.device if isinstance(engine, GpuEngine) else None

    def sampling(self, **choices: Any) -> Sampling:
        """Settings from `choices`; for those that are None, the file's advice or else the default."""
        advice: dict[str, Any] = {}
        for key, kind, most in (("top_k", int, 1 << 30), ("top_p", float, 1), ("min_p", float, 1)):
            value = self.checkpoint.metadata.get(f"general.sampling.{key}")
            if isinstance(value, kind) and 0 <= value <= most:  # odd advice must not stop a run
                advice[key] = value
        layers = ({"seed": int.from_bytes(os.urandom(4))}, advice, choices)
        return Sampling(**{key: value for layer in layers for key, value in layer.items() if value is not None})

    def open_engine(self, least: int, taps: Taps | None = None, timed: bool = False) -> Engine:
        """A new engine for the caller to close, with room for `least` tokens."""
        if self._index is None:
            return CpuEngine(self.checkpoint, self.kv, self._drafter)
        try:
            plan = Plan(self.checkpoint, self.kv, self._speculation.is_on, self._drafter, taps)
            device = open_device(self._index)
            mega = self._engine_name == "mega" or (device.cooperative and self._engine_name is None)
            return GpuEngine(device, plan, mega, least, self._progress, timed)
        except NoGpuError as error:
            if not self._may_use_cpu:
                raise NoGpuError(f"{error}, or pass --device cpu") from error
            self._warn(f"running on the CPU, which is slow: {error}")
            return CpuEngine(self.checkpoint, self.kv, self._drafter)

    def _start(self, least: int) -> Decoder:
        if self._closed:
            raise BonsaiError("the model has been closed; load it again")
        if least > self._limit:
            raise BonsaiError(f"this needs {least} tokens of context but there are {self._limit}; ask for less")
        if self._generation:
            self._generation.close()
        self._decoder = self._decoder or Decoder(self.open_engine(self._context or least))
        self._decoder.drain()
        if self._sequence:
            self._sequence.close()
        return self._decoder

    def engine(self, least: int) -> Engine:
        """Its own engine, idle, with room for `least` tokens."""
        engine = self._start(least).engine
        engine.fit(least, least)
        return engine

    def answer(self, request: Request) -> Generation:
        """Starts a new sequence, and ends the one before."""
        tokenizer = self.tokenizer  # built before the upload, whose threads it would hold up
        prompt, most = encode_prompt(request.prompt, tokenizer, self._warn), self.checkpoint.config.context
        length, count = (
            len(prompt.tokens),
            {None: DEFAULT_TOKENS, -1: most}.get(request.max_tokens, request.max_tokens or 0),
        )
        if (least := length + bool(count)) > self._limit:
            remedy = "raise -c or shorten it" if self._limit < most else "shorten it"
            room = " and the answer must fit too" * bool(count)
            raise BonsaiError(f"the prompt has {length} tokens but the context holds {self._limit}{room}; {remedy}")
        decoder = self._start(least)
        context = decoder.engine.fit(self._context or least, self._context or min(length + count, most))
        self._sequence = sequence = decoder.engine.open(context)
        draw = Draw(request.sampling, () if request.ignore_eos else tuple(tokenizer.stops))
        drafts = self.drafters.for_sequence(decoder.engine, sequence)
        job = Job(sequence, prompt.tokens, 0, draw, drafts=drafts, on_logits=request.on_logits, progress=self._progress)
        count = min(count, context - length)
        self._generation = Generation(request, prompt, tokenizer, job, count, partial(decoder.step, [job]))
        return self._generation

    def generate(
        self,
        prompt: str | abc.Sequence[int],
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
        on_reasoning: Callable[[str], None] = ignore,
        on_logits: LogitsSink | None = None,
    ) -> Generation:
        """Starts a new sequence from text or token ids. `docs/python.md` describes the options."""
        chat = Chat("", system, template, reasoning, reasoning_effort)
        source = as_prompt(chat, prompt if isinstance(prompt, str) else [int(token) for token in prompt], raw)
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        return self.answer(
            Request(source, max_tokens, sampling, stops, ignore_eos, reasoning_budget, on_reasoning, on_logits)
        )


load = Model
