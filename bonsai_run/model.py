"""The Python API: load a model, generate from it, close it."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from bonsai_run import chat
from bonsai_run import gpu_fit as budget
from bonsai_run.cli_input import check_text
from bonsai_run.draft_ngram import NgramDrafter
from bonsai_run.engine import Engine, LogitsSink, Progress, ignore
from bonsai_run.errors import BonsaiError, NoGpuError, UsageError
from bonsai_run.file_checkpoint import open_checkpoint
from bonsai_run.generate import Generation, Request
from bonsai_run.gpu_drafter import GpuDrafter
from bonsai_run.gpu_engine import GpuEngine
from bonsai_run.gpu_plan import Plan
from bonsai_run.gpu_step import GpuVerifier
from bonsai_run.kv import parse_types
from bonsai_run.lookup_cache import LookupCache
from bonsai_run.reference import Reference
from bonsai_run.reference_drafter import ReferenceDrafter
from bonsai_run.sampling import GREEDY, Sampling
from bonsai_run.speculate import Drafter, ModelDrafter, Speculation, Speculator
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
        self.cache = parse_types(cache_type_k, cache_type_v)
        self.checkpoint = open_checkpoint(locate(path))
        if context > (limit := self.checkpoint.config.context):
            raise BonsaiError(f"-c {context} is more than this model's limit of {limit} tokens; lower it")
        if any(self.cache) and self.checkpoint.config.head_size not in (64, 128, 256, 512):
            raise BonsaiError("this model's head size allows no quantised cache; drop -ctk and -ctv")
        self._speculation = speculation or Speculation()
        self._drafter = self._speculation.open_drafter(self.checkpoint)
        self._speculator: Speculator | None = None
        self._lookup_cache: LookupCache | None = None
        self._engine_name, self._context, self._warn, self._progress = engine, context, warn, progress
        self._limit = context or limit
        self._engine: Engine | None = None
        self._generation: Generation | None = None
        self._closed = False
        self.gpu: Device | None = None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.metadata, self.checkpoint.config.vocabulary)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Gives the GPU's memory back, and writes the lookup cache."""
        for resource in (self._generation, self._engine, self.gpu, self._lookup_cache):
            if resource:
                resource.close()
        self._generation = self._engine = self.gpu = self._lookup_cache = self._speculator = None
        self._closed = True

    def sampling(self, **choices: Any) -> Sampling:
        """Settings from `choices`; for those that are None, the file's advice or else the default."""
        advice: dict[str, Any] = {}
        for key, kind, most in (("top_k", int, 1 << 30), ("top_p", float, 1), ("min_p", float, 1)):
            value = self.checkpoint.metadata.get(f"general.sampling.{key}")
            if isinstance(value, kind) and 0 <= value <= most:  # odd advice must not stop a run
                advice[key] = value
        layers = ({"seed": int.from_bytes(os.urandom(4))}, advice, choices)
        return Sampling(**{key: value for layer in layers for key, value in layer.items() if value is not None})

    def _open_engine(self, least: int, timeline: bool) -> Engine:
        if self._index is None:
            return Reference(self.checkpoint, self.cache)
        try:
            plan = Plan(self.checkpoint, self.cache, self._speculation.is_on, self._drafter)
            self.gpu = self.gpu or open_device(self._index)
            if (self._engine_name == "mega" or plan.verifies) and not self.gpu.cooperative:
                raise BonsaiError("this GPU cannot launch cooperative kernels; use --graph, without speculation")
            budget.fit_context(plan, budget.fit_geometry(plan, self.gpu.card), self.gpu.memory()[0], least, least)
            mega = self.gpu.cooperative and self._engine_name != "graph"
            return GpuEngine(self.gpu, plan, mega, self._progress, timeline)
        except NoGpuError as error:
            if not self._may_use_cpu:
                raise NoGpuError(f"{error}, or pass --device cpu") from error
            self._warn(f"running on the CPU, which is slow: {error}")
            return Reference(self.checkpoint, self.cache)

    def _open_speculator(self, engine: Engine) -> Speculator:
        options, drafters = self._speculation, list[Drafter]()
        if options.uses_ngram:
            drafters.append(ngram := NgramDrafter(options.ngram_n_match, options.ngram_n_min, options.ngram_n_max))
            if options.lookup_cache is not None:
                vocabulary = self.checkpoint.metadata.need("tokenizer.ggml.tokens", list)
                self._lookup_cache = LookupCache(Path(options.lookup_cache), ngram, vocabulary, self._warn)
        most = min(options.draft_n_max, self._drafter.max_drafts if self._drafter else 0)
        if isinstance(engine, GpuEngine):
            drafters += [ModelDrafter(GpuDrafter(engine.plan.drafter, engine), most)] if engine.plan.drafter else []
            return Speculator(engine, GpuVerifier(engine), drafters)
        assert isinstance(engine, Reference)
        drafters += [ModelDrafter(ReferenceDrafter(self._drafter, engine), most)] if self._drafter else []
        return Speculator(engine, engine, drafters)

    def start(self, least: int, wanted: int = 0, timeline: bool = False) -> tuple[Engine, int]:
        """An engine with an empty sequence, and how many tokens it holds: `wanted`, or at least `least`."""
        if self._closed:
            raise BonsaiError("the model has been closed; load it again")
        limit = self._limit
        if least > limit:
            raise BonsaiError(f"this needs {least} tokens of context but there are {limit}; ask for less")
        least, wanted = self._context or least, self._context or max(least, min(wanted, limit))
        if self._generation:
            self._generation.close()
        self._engine = engine = self._engine or self._open_engine(least, timeline)
        context = engine.fit_context(least, wanted) if isinstance(engine, GpuEngine) else wanted
        if self._speculation.is_on:
            self._speculator = engine = self._speculator or self._open_speculator(engine)
        engine.reset(context)
        return engine, context

    def _render(
        self, prompt: str, system: str | None, template: str | None, reasoning: bool | None, effort: str | None
    ) -> str:
        if template is None and "tokenizer.chat_template" not in self.checkpoint.metadata:
            raise BonsaiError("the model has no chat template; use --chat-template-file or --raw")
        source = self.checkpoint.metadata.need("tokenizer.chat_template", str) if template is None else template
        system = system and self.tokenizer.shield(check_text(system, "the system prompt"))
        text = chat.render(source, self.tokenizer.shield(prompt), system or None, reasoning, effort)
        if effort and "reasoning_effort" not in source:
            self._warn("this chat template has no --reasoning-effort")
        if reasoning and text.rstrip().endswith(chat.END_THINK):
            self._warn("this chat template always turns thinking off")
        return text

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        system: str | None = None,
        raw: bool = False,
        template: str | None = None,
        max_tokens: int | None = None,
        sampling: Sampling = GREEDY,
        stop: Sequence[str] = (),
        ignore_eos: bool = False,
        reasoning: bool | None = None,
        reasoning_effort: str | None = None,
        reasoning_budget: int | None = None,
        on_reasoning: Callable[[str], None] = ignore,
        on_logits: LogitsSink | None = None,
    ) -> Generation:
        """Starts a new sequence from text or token ids. `docs/python.md` describes the options."""
        stop, vocabulary = [stop] if isinstance(stop, str) else stop, self.checkpoint.config.vocabulary
        is_chat, starts_thinking = isinstance(prompt, str) and not raw, False
        if not len(prompt):
            raise UsageError("the prompt is empty")
        if not all(stop) or (max_tokens or 0) < -1 or (reasoning_budget or 0) < 0:
            raise UsageError("--stop needs some text, -n must be -1 or more, and --reasoning-budget 0 or more")
        if system and not is_chat:
            raise UsageError("a system prompt needs the chat template; drop --raw or --ids")
        if isinstance(prompt, str):
            text = check_text(prompt, "the prompt")
            if is_chat:
                text = self._render(text, system, template, reasoning, reasoning_effort)
                starts_thinking = chat.opens_thinking(text) and chat.END_THINK in self.tokenizer.special
            if not (tokens := self.tokenizer.encode(text)):
                raise BonsaiError("the chat template produced no text; check --chat-template-file")
        elif not 0 <= min(tokens := [int(token) for token in prompt]) <= max(tokens) < vocabulary:
            raise UsageError(f"token ids must be from 0 to {vocabulary - 1}")

        count = {None: DEFAULT_TOKENS, -1: self.checkpoint.config.context}.get(max_tokens, max_tokens or 0)
        if len(tokens) + bool(count) > self._limit:
            remedy = "raise -c or shorten it" if self._limit < self.checkpoint.config.context else "shorten it"
            room = " and the answer must fit too" * bool(count)
            raise BonsaiError(
                f"the prompt has {len(tokens)} tokens but the context holds {self._limit}{room}; {remedy}"
            )
        tokenizer = self.tokenizer  # built before the upload, whose threads it would hold up
        engine, context = self.start(len(tokens) + bool(count), len(tokens) + count)
        request = Request(
            prompt=tokens,
            count=min(count, context - len(tokens)),
            chat=is_chat,
            starts_thinking=starts_thinking,
            sampling=sampling,
            stop=stop,
            ignore_eos=ignore_eos,
            reasoning_budget=reasoning_budget,
            on_reasoning=on_reasoning,
            on_logits=on_logits,
            progress=self._progress,
        )
        self._generation = Generation(engine, tokenizer, request)
        return self._generation


load = Model
