"""Turns an engine's tokens into an answer: thinking, stop rules and whole characters."""

import codecs
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from bonsai_run.chat import CLOSE_THINKING, END_THINK, THINK
from bonsai_run.engine import Engine, LogitsSink, Progress, ignore
from bonsai_run.errors import BonsaiError
from bonsai_run.sampling import GREEDY, Sampling
from bonsai_run.speculate import Speculator
from bonsai_run.tokenizer import Tokenizer


class StopFilter:
    """Passes text on, holding back whatever may turn out to begin a stop text."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.held, self.stopped = stops, "", False

    def feed(self, text: str, final: bool = False) -> str:
        text = self.held + text
        if found := [at for stop in self.stops if (at := text.find(stop)) >= 0]:
            self.held, self.stopped = "", True
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self.stops))
        keep = len(text) if final else next(starts, len(text))
        self.held = text[keep:]
        return text[:keep]


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    count: int
    chat: bool = False  # whether think tags separate thinking from the answer
    starts_thinking: bool = False
    sampling: Sampling = GREEDY
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    reasoning_budget: int | None = None
    on_reasoning: Callable[[str], None] = ignore
    on_logits: LogitsSink | None = None
    progress: Progress = ignore


class Generation:
    """Iterate over it for the answer's text, piece by piece. Its attributes fill in as it goes."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, request: Request) -> None:
        self.prompt_tokens = request.prompt
        self.tokens: list[int] = []
        self.text = self.reasoning = ""
        self.stop_reason: str | None = None  # "eos", "stop" or "length" once it has ended
        self.thinking = request.starts_thinking
        self.timings: dict[str, float] = {}
        self._engine, self._tokenizer, self._request = engine, tokenizer, request
        self._may_think, self._thoughts, self._abandoned = request.chat, 0, False
        self._pieces = self._answer()

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        if self._abandoned:
            raise BonsaiError("this generation was cut off by a newer one or by close(); a model runs one at a time")
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()
        self._abandoned = self.stop_reason is None

    def as_json(self) -> dict[str, Any]:
        return {
            key: getattr(self, key)
            for key in ("text", "reasoning", "prompt_tokens", "tokens", "stop_reason", "timings")
        }

    def _token_stream(self) -> Generator[int, None, None]:
        """No run goes past the point where the budget may close the thinking: a sequence cannot be rewound."""
        request, budget = self._request, self._request.reasoning_budget
        pending, progress = request.prompt, request.progress
        while True:
            if budget is not None and self.thinking and self._thoughts >= budget:
                forced = self._tokenizer.encode(CLOSE_THINKING)[: request.count - len(self.tokens)]
                pending = pending + forced
                yield from forced
            count = request.count - len(self.tokens)
            if budget is not None and self._may_think:
                count = min(count, max(1, budget - self._thoughts))
            if not count and self.tokens:
                return
            yield from self._engine.run(pending, count, request.sampling, request.on_logits, progress)
            if len(self.tokens) == request.count:
                return
            pending, progress = self.tokens[-1:], ignore

    def _route(self, text: str) -> str:
        """Keeps thinking for itself and returns answer text."""
        if self.thinking:
            text = text if self.reasoning else text.lstrip()
            self.reasoning += text
            self._request.on_reasoning(text)
            return ""
        if self._request.chat and not self.text and not self._stops.held:
            text = text.lstrip("\n")
        self._may_think &= not text.strip()
        return text

    def _answer(self) -> Generator[str, None, None]:
        request, special = self._request, self._tokenizer.special
        decoder, self._stops = codecs.getincrementaldecoder("utf-8")("replace"), StopFilter(request.stop)
        start = first = last = time.perf_counter()
        reason = "length"
        with closing(self._token_stream()) as stream:
            for token in stream:
                last = time.perf_counter()
                first = first if self.tokens else last
                self.tokens.append(token)
                if token in self._tokenizer.stops and not request.ignore_eos:
                    reason = "eos"
                    break
                if self._may_think and token in (special.get(THINK), special.get(END_THINK)):
                    self._route(decoder.decode(b"", True))
                    self.thinking = self._may_think = token == special.get(THINK)
                    continue
                self._thoughts += self.thinking
                if text := self._stops.feed(self._route(decoder.decode(self._tokenizer.piece(token)))):
                    self.text += text
                    yield text
                if self._stops.stopped:
                    break
        if not self._stops.stopped and (text := self._stops.feed(self._route(decoder.decode(b"", True)), final=True)):
            self.text += text
            yield text
        self._finish(
            "stop" if self._stops.stopped else reason,
            (first if self.tokens else time.perf_counter()) - start,
            last - first,
        )

    def _finish(self, reason: str, prompt_seconds: float, decode_seconds: float) -> None:
        self.stop_reason, self.reasoning = reason, self.reasoning.rstrip()
        decoded = max(0, len(self.tokens) - 1)  # the first token comes with the prompt
        self.timings = {
            "prompt_n": len(self.prompt_tokens),
            "prompt_ms": 1000 * prompt_seconds,
            "prompt_per_second": len(self.prompt_tokens) / prompt_seconds,
            "predicted_n": len(self.tokens),
            "predicted_ms": 1000 * decode_seconds,
            "predicted_per_second": decoded / decode_seconds if decoded else 0.0,
        }
        if isinstance(self._engine, Speculator):
            self.timings |= {"draft_n": self._engine.drafted, "draft_n_accepted": self._engine.accepted}
