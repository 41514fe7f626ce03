"""One request's answer as it grows: it turns sampled tokens into text, and steers the thinking."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from bonsai_run.engine import Mask, Sampled, SampleParams, ignore
from bonsai_run.errors import Json, warn
from bonsai_run.options.request import Request
from bonsai_run.options.sampling import MAX_LOGPROBS
from bonsai_run.text.prompt import Prompt
from bonsai_run.text.reply import ReplyText
from bonsai_run.text.rules import NO_RULES, Rules
from bonsai_run.text.tokenizer import CLOSE_THINKING, THINK, TOOL_CALL, Tokenizer

RESCUE_TOKENS = 1024  # The answer gets this many more if thinking has used up the default limit.
TRY_SAMPLING = "`temperature=auto`, because greedy thinking can loop or end empty"


def remedy_for_long_thinking(request: Request, limit_name: str) -> str:
    remedy = f"raise {limit_name}, or use `reasoning=off` or `reasoning_budget`"
    return remedy if request.sampling.temperature else f"{remedy}, or try {TRY_SAMPLING}"


def _certain(token: int) -> Sampled:
    """Returns a token that was not sampled, as if it had been the only one allowed."""
    return Sampled(token, logprobs=((token, 0.0), (token, 0.0)))


class Answer:
    """The `Steering` of a request's task: see `scheduler/task.py` for those methods.

    The stepping thread calls them. Callbacks and warnings wait in `callbacks` for the caller's
    thread, which also calls `finish` once the task has ended.
    """

    def __init__(
        self, request: Request, prompt: Prompt, tokenizer: Tokenizer, rules: Rules = NO_RULES
    ) -> None:
        self.request = request
        self.prompt = prompt
        self.rules = rules
        constraint = rules.constraint
        self.guide = constraint.guide(prompt, tokenizer, rules.toolbox) if constraint else None
        self.callbacks: deque[Callable[[], None]] = deque()
        on_reasoning = self.deferred(request.on_reasoning) if request.on_reasoning else ignore
        self.reply = ReplyText(request, prompt, tokenizer, on_reasoning, rules.toolbox)
        self.tokens: list[int] = []
        self.logprobs: list[Json] | None = None if request.logprobs is None else []
        self.probability = 1.0 if request.choices else None
        self.stop_reason: str | None = None  # `finish` sets it to "eos", "stop" or "length".
        self.room = request.token_limit

        self._tokenizer = tokenizer
        self._stop_tokens = () if request.ignore_eos else tuple(tokenizer.stop_tokens)
        self._closing = tokenizer.encode(CLOSE_THINKING)
        self._limit = request.token_limit
        may_be_rescued = request.max_tokens is None and prompt.may_think
        self._rescue_tokens = len(self._closing) + RESCUE_TOKENS if may_be_rescued else 0
        self._context_limit: int | None = None  # It is set if the context is the tighter limit.
        self._has_ended_turn = False

    def deferred(self, callback: Callable[..., None]) -> Callable[..., None]:
        """Returns a function that queues its calls of `callback` for the caller's thread."""
        callbacks = self.callbacks  # A reference to `self` would make a cycle.

        def queue_call(*arguments: Any) -> None:
            callbacks.append(partial(callback, *arguments))

        return queue_call

    @property
    def sample_params(self) -> SampleParams:
        request, prompt = self.request, self.prompt
        logprobs = request.logprobs
        if request.choices:
            # `probability` needs each token's logprob, and those of tags that could replace it.
            may_open_thinking = prompt.may_think and not prompt.starts_thinking
            logprobs = MAX_LOGPROBS if self.rules.toolbox or may_open_thinking else logprobs or 0
        is_masked = self.guide is not None
        return SampleParams(
            request.sampling, self._stop_tokens, logprobs=logprobs, is_masked=is_masked
        )

    @property
    def fills_context(self) -> bool:
        return len(self.tokens) == self._context_limit

    @property
    def has_met_limit(self) -> bool:
        """True if a higher `max_tokens` might have changed the finished answer."""
        wanted_tokens = len(self.tokens) + (self.stop_reason == "length")
        return wanted_tokens > self.request.token_limit

    # Steering

    @property
    def max_tokens(self) -> int:
        return self._limit + self._rescue_tokens

    @property
    def has_stopped(self) -> bool:
        return self._has_ended_turn or self.reply.has_met_stop_text

    def begin(self, context_room: int) -> list[int]:
        if context_room < self.max_tokens:
            self._context_limit = context_room
        self._limit = min(self._limit, context_room)
        self._rescue_tokens = min(self._rescue_tokens, context_room - self._limit)
        self._limit_thinking()
        return list(self.tokens) if self.room else []

    def take(self, sampled: Sampled) -> list[int]:
        start = len(self.tokens)
        self._take_one(sampled)
        # Once only one choice is left, its other tokens need no step, unless their logits do.
        if self.guide and not self.request.on_logits:
            for token in self.guide.rest_of_choice(self.tokens):
                if self.has_stopped or not self.room:
                    break
                self._take_one(_certain(token))
        return self.tokens[start:]

    def masks(self, drafts: list[int]) -> list[Mask | None]:
        if not self.guide:
            return [None] * (1 + len(drafts))
        return [self.guide.mask(self.tokens, drafts[:count]) for count in range(1 + len(drafts))]

    def may_stop_next(self) -> bool:
        return self.guide is not None and self.guide.is_choosing(self.tokens)

    def forced_tokens(self) -> list[int]:
        """Returns the next tokens, as far as the constraint leaves no choice about them."""
        return self.guide.forced_tokens(self.tokens) if self.guide else []

    def _take_one(self, sampled: Sampled) -> None:
        self._update_probability(sampled)
        if sampled.token not in self._stop_tokens:
            self._record(sampled)
            self.reply.take(sampled.token)
        elif self._can_answer_after_closing():
            message = "the model ended its turn while thinking, so the thinking was closed"
            self.deferred(warn)(f"{message} for it to answer")
            self._close_thinking()
        else:
            self._record(sampled)
            self._has_ended_turn = True
        if not self.has_stopped:
            self._limit_thinking()

    def _can_answer_after_closing(self) -> bool:
        has_room = len(self.tokens) + len(self._closing) < self._limit
        return self.reply.is_thinking and has_room and not self.reply.thinking_ends_in_a_call

    def _record(self, sampled: Sampled) -> None:
        self.tokens.append(sampled.token)
        if self.logprobs is None:
            return
        chosen, *likeliest = (
            {"id": token, "token": self._tokenizer.name(token), "logprob": min(logprob, 0.0)}
            for token, logprob in sampled.logprobs
        )
        self.logprobs.append(chosen | {"top_logprobs": likeliest[: self.request.logprobs]})

    def _update_probability(self, sampled: Sampled) -> None:
        """Multiplies in this token's probability among the tokens that lead to a choice."""
        if self.probability is None or self.reply.is_thinking:
            return
        tags = [self._tokenizer.special.get(tag) for tag in (THINK, TOOL_CALL)]
        if sampled.token in tags:
            return
        (_, logprob), *likeliest = sampled.logprobs
        total = 1 - sum(math.exp(value) for token, value in likeliest if token in tags)
        lists_all_allowed = len(likeliest) < MAX_LOGPROBS
        if lists_all_allowed and total < 1:  # Adding up loses fewer digits than subtracting.
            total = sum(math.exp(value) for token, value in likeliest if token not in tags)
        self.probability *= min(1.0, math.exp(logprob) / max(total, 1e-300))

    def _close_thinking(self) -> None:
        for token in self._closing[: self._limit - len(self.tokens)]:
            self._record(_certain(token))
            self.reply.take(token)

    def _limit_thinking(self) -> None:
        """Closes the thinking if its tokens are used up, and updates `room`.

        A sequence cannot rewind, so `room` ends wherever the thinking might have to be closed.
        """
        budget, reply = self.request.reasoning_budget, self.reply
        can_rescue = self._rescue_tokens > len(self._closing)
        if reply.is_thinking and len(self.tokens) == self._limit and can_rescue:
            remedy = remedy_for_long_thinking(self.request, "`max_tokens`")
            self.deferred(warn)(
                f"thinking used all {self._limit} tokens, so it was closed; {remedy}"
            )
            self._limit += self._rescue_tokens
            self._rescue_tokens = 0
            self._close_thinking()
        elif reply.is_thinking and budget is not None and reply.thinking_tokens >= budget:
            self._close_thinking()
        self.room = self._limit - len(self.tokens)
        if budget is not None and reply.may_think:
            self.room = min(self.room, max(1, budget - reply.thinking_tokens))

    def finish(self) -> None:
        """Completes the text and parses its tool calls, in the caller's thread."""
        self.reply.finish(self._has_ended_turn)
        if self.reply.has_met_stop_text:
            self.stop_reason = "stop"
        else:
            self.stop_reason = "eos" if self._has_ended_turn else "length"
