"""One answer as it is generated: it steers its job, and says how that went."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from bonsai_run.decode import Job
from bonsai_run.engine import Draw, Pick
from bonsai_run.errors import BonsaiError, Json, NotFiniteError, Warn
from bonsai_run.request import Request
from bonsai_run.text.prompt import CLOSE_THINKING, Prompt
from bonsai_run.text.reply import ReplyText
from bonsai_run.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from bonsai_run.text.constraint import Guide

DEFAULT_TOKENS = 8192
RESCUE_TOKENS = 1024  # more for the answer, if thinking has used those
CUT_OFF = "this generation was cut off by a newer one, a failure or close(); start it again"
_TRY_SAMPLING = "--temp auto, because greedy thinking can loop or end empty"


class Generation:
    """Iterate over it for the answer's text, piece by piece. Its attributes fill in as it goes."""

    def __init__(
        self, request: Request, prompt: Prompt, tokenizer: Tokenizer, warn: Warn, guide: "Guide | None" = None
    ) -> None:
        self.request = request
        self.prompt = prompt
        self.guide = guide
        self.prompt_tokens = prompt.tokens
        self.tokens: list[int] = []
        self.text = self.reasoning = ""
        self.stop_reason: str | None = None  # "eos", "stop" or "length" once it has ended
        self.error: str | None = None  # why there is no answer, or none that fits
        self.timings: dict[str, float] = {}
        self.logprobs: list[Json] | None = None if request.logprobs is None else []
        self.draw = Draw(
            request.sampling, () if request.ignore_eos else tuple(tokenizer.stops), logprobs=request.logprobs
        )
        self._tokenizer = tokenizer
        self._warn = warn
        self._reply = ReplyText(request, prompt, tokenizer, warn)
        self._count = {None: DEFAULT_TOKENS, -1: 1 << 30}.get(request.max_tokens, request.max_tokens or 0)
        self._closing = tokenizer.encode(CLOSE_THINKING)
        may_rescue = request.max_tokens is None and prompt.may_think
        self._spare = len(self._closing) + RESCUE_TOKENS if may_rescue else 0
        self._running: tuple[Job, Callable[[], None]] | None = None  # dropped at the end, and the engine with it
        self._cached, self._raises = 0, False
        self._room = -1  # tokens, if the context is what limits them

    @property
    def least_context(self) -> int:
        return len(self.prompt_tokens) + bool(self._count)

    @property
    def most_tokens(self) -> int:
        return self._count + self._spare

    @property
    def may_resume(self) -> bool:
        return self.request.on_logits is None  # which gets every position's

    @property
    def is_over(self) -> bool:
        return self.stop_reason is not None or self.error is not None

    @property
    def message(self) -> Json:
        """The assistant's turn, ready to append to the messages."""
        reply = self._reply
        return {
            "role": "assistant",
            "content": reply.answer,
            "reasoning_content": reply.reasoning,
            "tool_calls": reply.tool_calls,
        }

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        while not self._reply.pieces and self._running:
            try:
                self._running[1]()
                self.take_picks()
            except BaseException:
                self.close()
                raise
        if self._reply.pieces:
            return self._reply.pieces.popleft()
        if self._raises or self.stop_reason is None:
            raise BonsaiError(self.error or CUT_OFF)
        raise StopIteration

    def read(self) -> str:
        """Runs to the end, and returns the whole answer."""
        deque(self, 0)
        return self.text

    def close(self) -> None:
        if self._running:
            self._running[0].end()
        self._running = self.guide = None
        if self.stop_reason is None:
            self._reply.pieces.clear()

    def fail(self, message: str) -> None:
        self.error, self._raises = message, True
        self.close()

    def as_json(self) -> dict[str, Any]:
        if self.stop_reason is None:
            return {"error": self.error}
        keys = ("text", "reasoning", "prompt_tokens", "tokens", "stop_reason", "timings", "message")
        sampling = self.request.sampling
        others = {
            "seed": sampling.seed if sampling.temperature else None,
            "logprobs": self.logprobs,
            "error": self.error,
        }
        return {key: getattr(self, key) for key in keys} | {
            key: value for key, value in others.items() if value is not None
        }

    def start(self, job: Job, room: int, step: Callable[[], None]) -> None:
        """`step` lets the job make progress, and the context has `room` for that many tokens."""
        self._room = room if room < self.most_tokens else -1
        self._count = min(self._count, room)
        self._spare = min(self._spare, room - self._count)
        self._running, self._cached = (job, step), len(job.sequence.tokens)
        self._steer(job)

    def take_picks(self) -> None:
        """Handles what its job has picked since the last call."""
        assert self._running
        job, reason = self._running[0], None
        try:
            while job.picks and not reason:
                reason = self._take(job, job.next_pick())
        except NotFiniteError as error:
            return self.fail(str(error))
        if not reason:
            self._steer(job)
        if reason or not job.is_busy:
            self._finish(job, reason or "length")
        self.text = self._reply.shown
        self.reasoning = "" if self.request.inline_reasoning else self._reply.reasoning

    def _append(self, pick: Pick) -> None:
        self.tokens.append(pick.token)
        if self.logprobs is not None:
            own, *likeliest = (
                {"id": token, "token": self._tokenizer.name(token), "logprob": min(value, 0.0)}
                for token, value in pick.logprobs
            )
            self.logprobs.append(own | {"top_logprobs": likeliest[: self.request.logprobs]})

    def _close_thinking(self, job: Job) -> None:
        forced = self._closing[: self._count - len(self.tokens)]
        for token in forced:
            self._append(Pick(token, logprobs=((token, 0.0),) * 2))
            self._reply.take(token)
        if len(self.tokens) < self._count:
            job.force(forced)

    def _steer(self, job: Job) -> None:
        """The job must not run past a point where the thinking is closed: a sequence cannot rewind."""
        budget, reply = self.request.reasoning_budget, self._reply
        if reply.is_thinking and len(self.tokens) == self._count and self._spare > len(self._closing):
            self._warn(f"thinking used all {self._count} tokens, so it was closed; {self._remedy('-n')}")
            self._count, self._spare = self._count + self._spare, 0
            self._close_thinking(job)
        elif reply.is_thinking and budget is not None and reply.thoughts >= budget:
            self._close_thinking(job)
        job.room = self._count - len(self.tokens)
        if budget is not None and reply.may_think:
            job.room = min(job.room, max(1, budget - reply.thoughts))

    def _take(self, job: Job, pick: Pick) -> str | None:
        """Returns the reason to stop, if it gives one."""
        ends = pick.token in self.draw.halts
        if ends and self._reply.is_thinking and len(self.tokens) + len(self._closing) < self._count:
            self._warn("the model ended its turn while thinking, so the thinking was closed for it to answer")
            job.history.pop()
            self._close_thinking(job)
            return None
        self._append(pick)
        if ends:
            return "eos"
        self._reply.take(pick.token)
        return "stop" if self._reply.is_stopped else None

    def _remedy(self, option: str) -> str:
        remedy = f"raise {option}, or use --reasoning off or --reasoning-budget"
        return remedy if self.request.sampling.temperature else f"{remedy}, or try {_TRY_SAMPLING}"

    def _judge(self, job: Job) -> None:
        """Sets the error, if a script could not use this answer."""
        reply = self._reply
        has_answer = bool(reply.answer.strip() or reply.tool_calls)
        limit = "-c" if len(self.tokens) == self._room else "-n"
        if self.stop_reason == "length" and not has_answer and self.tokens and (reply.is_thinking or reply.reasoning):
            self.error = f"thinking used every token and left no answer; {self._remedy(limit)}"
        elif self.guide and not reply.is_thinking:
            is_whole = self.stop_reason == "eos" or (
                self.stop_reason == "length" and self.guide.is_complete(job.history)
            )
            cause = "--stop" if self.stop_reason == "stop" else limit
            self.error = self.guide.matcher.failure or (
                None if is_whole else f"{cause} cut the answer short, so it does not fit"
            )
        elif self.guide or (self.prompt.is_chat and self.tokens and not has_answer):
            if self.stop_reason == "stop":
                return self._warn("the answer is empty, because it begins with a --stop text")
            advice = "" if self.request.sampling.temperature else f"; try {_TRY_SAMPLING}"
            ended = self.stop_reason == "eos"
            self.error = (
                f"the model ended its turn without an answer{advice}"
                if ended
                else f"{limit} left no room for an answer"
            )
        self._raises = bool(self.error and self.guide)

    def _finish(self, job: Job, reason: str) -> None:
        self._reply.finish()
        self.stop_reason = "stop" if self._reply.is_stopped else reason
        self._judge(job)
        now = time.perf_counter()
        first = job.first_pick_at or now
        prompt_seconds, decode_seconds = first - job.started_at, now - first
        decoded = max(0, job.picked - 1)  # the first pick comes with the prompt, and forced tokens are read
        self.timings = {
            "prompt_n": len(self.prompt_tokens),
            "cache_n": self._cached,
            "prompt_ms": 1000 * prompt_seconds,
            "prompt_per_second": (len(self.prompt_tokens) - self._cached) / prompt_seconds,
            "predicted_n": len(self.tokens),
            "predicted_ms": 1000 * decode_seconds if decoded else 0.0,
            "predicted_per_second": decoded / decode_seconds if decoded else 0.0,
        }
        if job.drafts:
            self.timings |= {"draft_n": job.drafts.drafted, "draft_n_accepted": job.drafts.accepted}
        self.close()
