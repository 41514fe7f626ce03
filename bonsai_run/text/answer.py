"""A request as a task: it turns tokens into text, and steers the thinking."""

import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from bonsai_run.engine import ignore
from bonsai_run.errors import BonsaiError, Json, warn
from bonsai_run.options.request import Request, token_limit
from bonsai_run.options.sampling import MAX_LOGPROBS, Mask, Sampled, SampleParams
from bonsai_run.scheduler.prefix_cache import Marks
from bonsai_run.scheduler.task import Task
from bonsai_run.text.prompt import Prompt
from bonsai_run.text.reply import ReplyText
from bonsai_run.text.tokenizer import CLOSE_THINKING, THINK, TOOL_CALL, Tokenizer
from bonsai_run.text.verdict import EmptyAnswerError, judge, remedy_for_thinking

if TYPE_CHECKING:
    from bonsai_run.text.constraint import Constraint
    from bonsai_run.text.tools import Toolbox

RESCUE_TOKENS = 1024  # more for the answer, if thinking has used those
_LOGITS_AT_ONCE = 128  # positions of a prompt whose logits wait for the reader


def _certain(token: int) -> Sampled:
    return Sampled(token, logprobs=((token, 0.0),) * 2)


class Answer(Task):
    """The scheduler's thread fills it in. Its callbacks and warnings wait in `calls` for the reader's thread."""

    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        tokenizer: Tokenizer,
        limit: int,
        constraint: "Constraint | None" = None,
        toolbox: "Toolbox | None" = None,
    ) -> None:
        guide = constraint and constraint.guide(prompt, tokenizer, toolbox)
        self.calls = deque[Callable[[], None]]()
        later = self.later
        self.warn = later(warn)
        self._count = token_limit(request.max_tokens)
        self._closing = tokenizer.encode(CLOSE_THINKING)
        self._spare = len(self._closing) + RESCUE_TOKENS if request.max_tokens is None and prompt.may_think else 0
        halts = () if request.ignore_eos else tuple(tokenizer.stops)
        logprobs = request.logprobs
        if request.choices:  # for `probability`, which leaves out the tags that may stand in place of a first token
            logprobs = MAX_LOGPROBS if toolbox or (prompt.may_think and not prompt.starts_thinking) else logprobs or 0
        params = SampleParams(request.sampling, halts, logprobs=logprobs, is_masked=guide is not None)
        drafters = [guide] if guide else []
        super().__init__(prompt.tokens, self._count, params, drafters=drafters, on_logits=later(request.on_logits))
        self.wanted_context = min(self.wanted_context + self._spare, limit)
        self.marks = Marks(prompt.shared_ends, prompt.last_turn_end, bool(request.messages))
        if request.on_logits:
            self.prefill_tokens = _LOGITS_AT_ONCE
        self.request = request
        self.prompt = prompt
        self.reply = ReplyText(request, prompt, tokenizer, later(request.on_reasoning) or ignore, toolbox)
        self.stop_reason: str | None = None  # "eos", "stop" or "length" once it has ended
        self.timings: dict[str, float] = {}
        self.logprobs: list[Json] | None = None if request.logprobs is None else []
        self.is_empty = False  # a failure that `read` does not raise
        self.parsed: Any = None
        self.probability = 1.0 if request.choices else None
        self._constraint = constraint
        self._tokenizer = tokenizer
        self.guide = guide
        self._cached = 0
        self._context_room = -1  # tokens, if the context is what limits them

    def later(self, callback: Callable[..., None] | None) -> Any:
        calls = self.calls
        return callback and (lambda *values: calls.append(partial(callback, *values)))

    @property
    def fills_context(self) -> bool:
        return len(self.tokens) == self._context_room

    @property
    def has_met_limit(self) -> bool:
        """Whether a higher `max_tokens` might have changed it."""
        return len(self.tokens) + (self.stop_reason == "length") > token_limit(self.request.max_tokens)

    @property
    def deserves_warning(self) -> bool:
        """It has not failed, but the user's own limit cut it."""
        is_cut = self.stop_reason == "length" and bool(self.tokens)
        return is_cut and not self.failure and not self.request.is_constrained

    def begin(self, context: int) -> None:
        room = context - len(self.prompt.tokens)
        self._context_room = room if room < self._count + self._spare else -1
        self._count = min(self._count, room)
        self._spare = min(self._spare, room - self._count)
        self._cached = len(self.sequence.tokens)
        self._steer()

    def masks(self, drafts: list[int]) -> list[Mask | None]:
        return [self.guide and self.guide.mask(self.history, drafts[:count]) for count in range(1 + len(drafts))]

    @property
    def wants_row(self) -> bool:
        """A token that may settle a choice is waited for, because the row behind it would be wasted."""
        return super().wants_row and not (self.in_flight and self.guide and self.guide.is_choosing(self.history))

    def accept(self, results: list[Sampled | None]) -> None:
        """Once only one choice is left, the rest of it needs no step."""
        super().accept(results)
        sampled = self.sampled
        for token in self.guide.settled(self.history) if self.guide and not self.request.on_logits else ():
            if not self.is_done:
                self.sampled = sampled - 1
                super().accept([_certain(token)])

    def _append(self, sampled: Sampled) -> None:
        self.tokens.append(sampled.token)
        if self.logprobs is not None:
            own, *likeliest = (
                {"id": token, "token": self._tokenizer.name(token), "logprob": min(value, 0.0)}
                for token, value in sampled.logprobs
            )
            self.logprobs.append(own | {"top_logprobs": likeliest[: self.request.logprobs]})

    def _weigh(self, sampled: Sampled) -> None:
        """Multiplies in this token's share among those that lead to a choice."""
        if self.probability is None or self.reply.is_thinking:
            return
        tags = [self._tokenizer.special.get(tag) for tag in (THINK, TOOL_CALL)]
        if sampled.token not in tags:
            (_, own), *likeliest = sampled.logprobs
            whole = 1 - sum(math.exp(value) for token, value in likeliest if token in tags)
            if len(likeliest) < MAX_LOGPROBS and whole < 1:  # all are listed, and their sum loses no digits
                whole = sum(math.exp(value) for token, value in likeliest if token not in tags)
            self.probability *= min(1.0, math.exp(own) / max(whole, 1e-300))

    def _close_thinking(self) -> None:
        forced = self._closing[: self._count - len(self.tokens)]
        for token in forced:
            self._append(_certain(token))
            self.reply.take(token)
        if len(self.tokens) < self._count:
            self.force(forced)

    def _steer(self) -> None:
        """No row may run past a point where the thinking could be closed, because a sequence cannot rewind."""
        budget, reply = self.request.reasoning_budget, self.reply
        if reply.is_thinking and len(self.tokens) == self._count and self._spare > len(self._closing):
            remedy = remedy_for_thinking(self.request, "`max_tokens`")
            self.warn(f"thinking used all {self._count} tokens, so it was closed; {remedy}")
            self._count, self._spare = self._count + self._spare, 0
            self._close_thinking()
        elif reply.is_thinking and budget is not None and reply.thoughts >= budget:
            self._close_thinking()
        self.room = self._count - len(self.tokens)
        if budget is not None and reply.may_think:
            self.room = min(self.room, max(1, budget - reply.thoughts))

    def take(self, sampled: Sampled) -> None:
        ends = sampled.token in self.params.halts
        self._weigh(sampled)
        has_room = len(self.tokens) + len(self._closing) < self._count
        if ends and self.reply.is_thinking and has_room and not self.reply.thought_ends_in_a_call:
            self.warn("the model ended its turn while thinking, so the thinking was closed for it to answer")
            self.history.pop()
            self._close_thinking()
        elif ends:
            self._append(sampled)
            return self.finish("eos")
        else:
            self._append(sampled)
            self.reply.take(sampled.token)
        return self.finish("stop") if self.reply.is_stopped else self._steer()

    def finish(self, reason: str = "length") -> None:
        self.reply.finish(reason == "eos")
        reason = "stop" if self.reply.is_stopped else reason
        try:
            if judge(self, reason) and self._constraint:
                self.parsed = self._constraint.parse(self.reply.answer)
        except BonsaiError as error:
            self.is_empty = isinstance(error, EmptyAnswerError)
            self.failure = BonsaiError(str(error))  # without a traceback, which would keep the scheduler's frames
        if self.failure or self.reply.tool_calls:
            self.probability = None
        prompt_seconds = self.first_token_at - self.started_at
        decode_seconds = time.perf_counter() - self.first_token_at
        decoded = max(0, self.sampled - 1)  # the first token comes with the prompt, and forced tokens are prefilled
        self.timings = {
            "prompt_n": len(self.prompt.tokens),
            "cache_n": self._cached,
            "prompt_ms": 1000 * prompt_seconds,
            "prompt_per_second": (len(self.prompt.tokens) - self._cached) / prompt_seconds,
            "predicted_n": len(self.tokens),
            "predicted_ms": 1000 * decode_seconds if decoded else 0.0,
            "predicted_per_second": decoded / decode_seconds if decoded else 0.0,
        }
        if self._speculator:
            self.timings |= {"draft_n": self.drafted, "draft_n_accepted": self.accepted}
        self.stop_reason, self.guide = reason, None
        super().finish()
