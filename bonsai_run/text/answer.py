"""One request's answer as it grows: it turns sampled tokens into text, and steers the thinking."""

import hashlib
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from bonsai_run.engine import (
    Mask,
    MaskSource,
    Probe,
    Sampled,
    SampleParams,
    Scores,
    TokenLogprobs,
    ignore,
)
from bonsai_run.errors import Json, warn
from bonsai_run.options.request import Request
from bonsai_run.options.sampling import Sampling
from bonsai_run.text.prompt import Prompt
from bonsai_run.text.reply import ReplyText
from bonsai_run.text.rules import NO_RULES, Rules
from bonsai_run.text.tokenizer import BLANK_LINE, CLOSE_THINKING, END_THINK, THINK, Tokenizer

if TYPE_CHECKING:
    from bonsai_run.text.choices import Chooser

RESCUE_TOKENS = 1024  # The answer gets this many more if thinking has used up the default limit.
TRY_SAMPLING = "`temperature=auto`, because greedy thinking can loop or end empty"


def remedy_for_long_thinking(request: Request, limit_name: str) -> str:
    remedy = f"raise {limit_name}, or use `reasoning=off` or `reasoning_budget`"
    return remedy if request.sampling.temperature else f"{remedy}, or try {TRY_SAMPLING}"


def _certain(token: int) -> Sampled:
    """Returns a token that was not sampled, as if it had been the only one allowed."""
    return Sampled(token, logprobs=((token, 0.0), (token, 0.0)))


def logprob_entry(logprobs: TokenLogprobs, tokenizer: Tokenizer) -> Json:
    """Returns an entry of `logprobs`, from a token's pair and those of the likeliest tokens."""
    chosen, *likeliest = (
        {"id": token, "token": tokenizer.name(token), "logprob": min(logprob, 0.0)}
        for token, logprob in logprobs
    )
    return chosen | {"top_logprobs": likeliest}


def _seeded_by_prompt(sampling: Sampling, prompt: list[int]) -> Sampling:
    """Mixes the prompt into the seed. Otherwise one seed would give all prompts the same luck."""
    if not sampling.temperature:
        return sampling
    digest = hashlib.sha256(sampling.seed.to_bytes(8, "little") + array("i", prompt).tobytes())
    return sampling.changed(seed=int.from_bytes(digest.digest()[:8], "little"))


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
        self._sampling = _seeded_by_prompt(request.sampling, prompt.tokens)
        self.guide = None
        self.chooser: Chooser | None = None
        self._call_token = None  # The tag that may open a tool call in place of the answer.
        if constraint := rules.constraint:
            prompt = self.prompt = constraint.adapted(prompt)
            self._call_token = constraint.call_token(tokenizer, rules.toolbox)
            self.chooser = constraint.chooser(tokenizer, self._sampling)
            self.guide = (
                None if self.chooser else constraint.guide(prompt, tokenizer, rules.toolbox)
            )
        self.callbacks: deque[Callable[[], None]] = deque()
        on_reasoning = self.deferred(request.on_reasoning) if request.on_reasoning else ignore
        self.reply = ReplyText(request, prompt, tokenizer, on_reasoning, rules.toolbox)
        self.tokens: list[int] = []
        self.logprobs: list[Json] | None = None if request.logprobs is None else []
        self.prompt_logprobs: list[Json | None] | None = None
        self.thinking_closed = False  # True if the thinking was closed although no budget said so.
        self.has_whole_choice = False
        self.stop_reason: str | None = None  # `finish` sets it to "eos", "stop" or "length".
        self.room = request.token_limit
        self.longest_branch = self.chooser.longest if self.chooser and self.room else 0
        self.probe = None if request.prompt_logprobs is None else self._prompt_probe()

        self._tokenizer = tokenizer
        self._stop_tokens = () if request.ignore_eos else tuple(tokenizer.stop_tokens)
        self._closing = tokenizer.encode(CLOSE_THINKING)
        self._limit = request.token_limit
        may_be_rescued = request.max_tokens is None and prompt.may_think
        self._rescue_tokens = len(self._closing) + RESCUE_TOKENS if may_be_rescued else 0
        self._context_limit: int | None = None  # It is set if the context is the tighter limit.
        self._has_ended_turn = False
        self._context_room = 0
        self._is_calling = False  # True if a tool call has taken the place of the choices.
        self._chosen: list[Sampled] = []
        self._prompt_scores: list[Scores] = []

    def deferred(self, callback: Callable[..., None]) -> Callable[..., None]:
        """Returns a function that queues its calls of `callback` for the caller's thread."""
        callbacks = self.callbacks  # A reference to `self` would make a cycle.

        def queue_call(*arguments: Any) -> None:
            callbacks.append(partial(callback, *arguments))

        return queue_call

    @property
    def sample_params(self) -> SampleParams:
        stop_tokens = self._stop_tokens
        if self.chooser and END_THINK in self._tokenizer.special:
            # No row may run ahead of the thinking's end, where prefill takes over to score.
            stop_tokens += (self._tokenizer.special[END_THINK],)
        is_masked = self.guide is not None
        return SampleParams(
            self._sampling, stop_tokens, logprobs=self.request.logprobs, is_masked=is_masked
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
        self._context_room = context_room
        self._limit_thinking()
        prompt_probe, self.probe = self.probe, None
        self._start_choosing()
        if prompt_probe and self.probe:  # One probe serves both.
            targets = [*prompt_probe.targets, *[()] * len(self.tokens), *self.probe.targets]
            prompt_probe = replace(prompt_probe, targets=targets, then_samples=False)
        self.probe = prompt_probe or self.probe
        return list(self.tokens) if self.room else []

    def take(self, sampled: Sampled) -> list[int]:
        start = len(self.tokens)
        was_thinking = self.reply.is_thinking
        self._take_one(sampled)
        is_closed_by_model = was_thinking and not self.reply.is_thinking
        if self.chooser and is_closed_by_model and self.tokens[start:] == [sampled.token]:
            self._force(list(map(_certain, self._tokenizer.encode(BLANK_LINE))))
        self._start_choosing()
        return self.tokens[start:]

    def take_scores(self, scores: list[Scores]) -> list[int]:
        assert self.probe
        probe, self.probe = self.probe, None
        if self.request.prompt_logprobs is not None and probe.first == 0 and not probe.branch:
            self._prompt_scores = self._prompt_scores or scores[: len(self.prompt.tokens) - 1]
            scores = scores[-1:]
        if probe.then_samples:
            return []
        start = len(self.tokens)
        if not self._chosen:
            self._take_choices_scores(scores)
        if self._chosen and not self.probe:
            self.has_whole_choice = self._force(self._chosen) >= len(self._chosen) - 1
        return self.tokens[start:]

    def mask_source(self) -> MaskSource | None:
        return self.guide.mask_source(self.tokens) if self.guide else None

    def masks(self, drafts: list[int]) -> list[Mask | None]:
        if not self.guide:
            return [None] * (1 + len(drafts))
        return [self.guide.mask(self.tokens, drafts[:count]) for count in range(1 + len(drafts))]

    def forced_tokens(self) -> list[int]:
        """Returns the next tokens, as far as the constraint leaves no choice about them."""
        return self.guide.forced_tokens(self.tokens) if self.guide else []

    def _force(self, tokens: list[Sampled]) -> int:
        """Takes tokens that need no step, and returns how many there was room for."""
        for count, sampled in enumerate(tokens):
            if self.has_stopped or not self.room:
                return count
            self._take_one(sampled)
        return len(tokens)

    def _prompt_probe(self) -> Probe:
        targets: list[tuple[int, ...]] = [(token,) for token in self.prompt.tokens[1:]]
        return Probe(0, targets, likeliest=self.request.prompt_logprobs or 0, then_samples=True)

    def _start_choosing(self) -> None:
        """Asks for the choices' scores, if the answer is to begin now."""
        is_due = not (self.reply.is_thinking or self._is_calling or self.has_stopped)
        if not self.chooser or not is_due or not self.room:
            return
        if len(self.tokens) + self.longest_branch > self._context_room:
            self._context_limit = len(self.tokens)
            self.room = 0
            return
        may_open_thinking = self.prompt.may_think and not self.tokens
        think_token = self._tokenizer.special.get(THINK) if may_open_thinking else None
        openers = [token for token in (think_token, self._call_token) if token is not None]
        position = len(self.prompt.tokens) + len(self.tokens) - 1
        self.probe = self.chooser.first_probe(position, openers)

    def _take_choices_scores(self, scores: list[Scores]) -> None:
        assert self.chooser
        opener = self.chooser.take_scores(scores)
        if opener:
            self._is_calling = opener.token == self._call_token
            self._take_one(opener)
            self._start_choosing()  # A budget of 0 closes the thinking at once.
            return
        self.probe = self.chooser.next_probe()
        if self.probe:
            return
        self._chosen = self.chooser.choose()
        if self.request.on_logits:
            branch = [sampled.token for sampled in self._chosen[: self.room][:-1]]
            self.probe = Probe(0, [], branch, shows_logits=True) if branch else None

    def _take_one(self, sampled: Sampled) -> None:
        if sampled.token not in self._stop_tokens:
            self._record(sampled)
            self.reply.take(sampled.token)
        elif self._can_answer_after_closing():
            message = "the model ended its turn while thinking, so the thinking was closed"
            self.deferred(warn)(f"{message} for it to answer")
            self.thinking_closed = True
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
        if self.logprobs is not None:
            reported = sampled.logprobs[: 1 + (self.request.logprobs or 0)]
            self.logprobs.append(logprob_entry(reported, self._tokenizer))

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
            self.thinking_closed = True
            self._close_thinking()
        elif reply.is_thinking and budget is not None and reply.thinking_tokens >= budget:
            self._close_thinking()
        self.room = self._limit - len(self.tokens)
        if budget is not None and reply.may_think:
            self.room = min(self.room, max(1, budget - reply.thinking_tokens))

    def finish(self) -> None:
        """Completes the text and parses its tool calls, in the caller's thread."""
        self.reply.finish(self._has_ended_turn)
        if self.request.prompt_logprobs is not None:
            self.prompt_logprobs = [None]
            for token, scored in zip(self.prompt.tokens[1:], self._prompt_scores, strict=False):
                logprobs = ((token, scored.logprobs[0]), *scored.likeliest)
                self.prompt_logprobs.append(logprob_entry(logprobs, self._tokenizer))
        if self.reply.has_met_stop_text:
            self.stop_reason = "stop"
        else:
            self.stop_reason = "eos" if self._has_ended_turn else "length"
