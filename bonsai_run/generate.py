"""Turns a job's tokens into an answer: thinking, stop rules and whole characters."""

import codecs
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from bonsai_run.chat import CLOSE_THINKING, END_THINK, THINK, Chat, Prompt
from bonsai_run.decode import Job
from bonsai_run.engine import LogitsSink, ignore
from bonsai_run.errors import BonsaiError, UsageError
from bonsai_run.sampling import GREEDY, Sampling
from bonsai_run.tokenizer import Tokenizer


@dataclass(frozen=True)
class Request:
    """All that one answer depends on. `docs/python.md` describes the options."""

    prompt: Chat | str | list[int]  # text alone goes in with no template
    max_tokens: int | None = None
    sampling: Sampling = GREEDY
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    reasoning_budget: int | None = None
    on_reasoning: Callable[[str], None] = ignore
    on_logits: LogitsSink | None = None

    def __post_init__(self) -> None:
        if not all(self.stop) or (self.max_tokens or 0) < -1 or (self.reasoning_budget or 0) < 0:
            raise UsageError("--stop needs some text, -n must be -1 or more, and --reasoning-budget 0 or more")


class StopFilter:
    """Passes text on, holding back whatever may turn out to begin a stop text."""

    def __init__(self, stops: tuple[str, ...]) -> None:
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


class Generation:
    """Iterate over it for the answer's text, piece by piece. Its attributes fill in as it goes.

    `step` lets the job make progress, and `count` is the most tokens that it may have.
    """

    def __init__(
        self, request: Request, prompt: Prompt, tokenizer: Tokenizer, job: Job, count: int, step: Callable[[], None]
    ) -> None:
        self.prompt_tokens = prompt.tokens
        self.tokens: list[int] = []
        self.text = self.reasoning = ""
        self.stop_reason: str | None = None  # "eos", "stop" or "length" once it has ended
        self.thinking = prompt.starts_thinking
        self.timings: dict[str, float] = {}
        self._request, self._prompt, self._tokenizer, self._count = request, prompt, tokenizer, count
        self._running: tuple[Job, Callable[[], None]] | None = job, step  # dropped at the end, and the engine with it
        self._may_think, self._thoughts = prompt.is_chat, 0
        self._utf8, self._stops = codecs.getincrementaldecoder("utf-8")("replace"), StopFilter(request.stop)
        self._pieces: deque[str] = deque()
        self._steer(job)

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        while not self._pieces and self._running:
            try:
                self._running[1]()
                self.take_picks()
            except BaseException:
                self.close()
                raise
        if self._pieces:
            return self._pieces.popleft()
        if self.stop_reason is None:
            raise BonsaiError("this generation was cut off by a newer one, a failure or close(); start it again")
        raise StopIteration

    def read(self) -> str:
        """Runs to the end, and returns the whole answer."""
        deque(self, 0)
        return self.text

    def close(self) -> None:
        if self._running:
            self._running[0].end()
            self._running = None
        if self.stop_reason is None:
            self._pieces.clear()

    def as_json(self) -> dict[str, Any]:
        keys = ("text", "reasoning", "prompt_tokens", "tokens", "stop_reason", "timings")
        return {key: getattr(self, key) for key in keys}

    def take_picks(self) -> None:
        """Handles what its job has picked since the last call."""
        assert self._running
        job, reason = self._running[0], None
        while job.picks and not reason:
            reason = self._take(job.next_token())
        if not reason:
            self._steer(job)
        if reason or not job.is_busy:
            self._finish(job, reason or "length")

    def _steer(self, job: Job) -> None:
        """The job must not run past the point where the budget closes the thinking: a sequence cannot rewind."""
        budget = self._request.reasoning_budget
        if budget is not None and self.thinking and self._thoughts >= budget:
            forced = self._tokenizer.encode(CLOSE_THINKING)[: self._count - len(self.tokens)]
            for token in forced:
                self._take(token)
            if len(self.tokens) < self._count:
                job.force(forced)
        job.room = self._count - len(self.tokens)
        if budget is not None and self._may_think:
            job.room = min(job.room, max(1, budget - self._thoughts))

    def _take(self, token: int) -> str | None:
        """Returns the reason to stop, if it gives one."""
        special = self._tokenizer.special
        self.tokens.append(token)
        if token in self._tokenizer.stops and not self._request.ignore_eos:
            return "eos"
        if self._may_think and token in (special.get(THINK), special.get(END_THINK)):
            self._route(self._utf8.decode(b"", True))
            self.thinking = self._may_think = token == special.get(THINK)
            return None
        self._thoughts += self.thinking
        self._emit(self._tokenizer.piece(token))
        return "stop" if self._stops.stopped else None

    def _route(self, text: str) -> str:
        """Keeps thinking for itself and returns answer text."""
        if self.thinking:
            text = text if self.reasoning else text.lstrip()
            self.reasoning += text
            self._request.on_reasoning(text)
            return ""
        if self._prompt.is_chat and not self.text and not self._stops.held:
            text = text.lstrip("\n")
        self._may_think &= not text.strip()
        return text

    def _emit(self, data: bytes, final: bool = False) -> None:
        if text := self._stops.feed(self._route(self._utf8.decode(data, final)), final):
            self.text += text
            self._pieces.append(text)

    def _finish(self, job: Job, reason: str) -> None:
        if not self._stops.stopped:
            self._emit(b"", final=True)
        self.stop_reason, self.reasoning = "stop" if self._stops.stopped else reason, self.reasoning.rstrip()
        now = time.perf_counter()
        first = job.first_pick_at or now
        prompt_seconds, decode_seconds = first - job.started_at, now - first
        decoded = max(0, len(self.tokens) - 1)  # the first token comes with the prompt
        self.timings = {
            "prompt_n": len(self.prompt_tokens),
            "prompt_ms": 1000 * prompt_seconds,
            "prompt_per_second": len(self.prompt_tokens) / prompt_seconds,
            "predicted_n": len(self.tokens),
            "predicted_ms": 1000 * decode_seconds * bool(decoded),
            "predicted_per_second": decoded / decode_seconds if decoded else 0.0,
        }
        if job.drafts:
            self.timings |= {"draft_n": job.drafts.drafted, "draft_n_accepted": job.drafts.accepted}
        self.close()
