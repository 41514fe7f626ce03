"""Keeps an answer within a shape: which tokens may come next, once the model has finished thinking."""

from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from bonsai_run.errors import BonsaiError, warn
from bonsai_run.request import Request
from bonsai_run.sampling import Mask
from bonsai_run.speculate import Drafter
from bonsai_run.text.prompt import BLANK_LINE, END_THINK, THINK, Prompt
from bonsai_run.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from bonsai_run.text.grammar import GrammarMatcher

_UNDECIDED, _THINKING = -2, -1  # stages of a reply; from 0 they count the tokens of the blank line after the thinking


def only(tokens: list[int], tokenizer: Tokenizer) -> Mask:
    allowed = np.zeros(-(-tokenizer.vocabulary // 32) * 32, bool)
    allowed[tokens] = True
    return np.packbits(allowed, bitorder="little").view(np.uint32)


class Choices:
    """Follows an answer that must be one of some texts, each in the tokens that the model would read it as."""

    failure = ""

    def __init__(self, choices: list[str], tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._left = [[[*tokenizer.encode(tokenizer.shield(text, tags=True)), tokenizer.end] for text in choices]]

    def take(self, token: int) -> bool:
        if rests := [tokens[1:] for tokens in self._left[-1] if tokens[0] == token]:
            self._left.append(rests)
        return bool(rests)

    def undo(self) -> None:
        self._left.pop()

    def mask(self) -> Mask:
        return only([tokens[0] for tokens in self._left[-1]], self._tokenizer)

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""
        first, last = min(self._left[-1]), max(self._left[-1])
        return first[: next((i for i, pair in enumerate(zip(first, last, strict=False)) if pair[0] != pair[1]), -1)]


class Guide(Drafter):
    """For one sequence. It is also a drafter, of the tokens that it forces."""

    def __init__(self, matcher: "Choices | GrammarMatcher", prompt: Prompt, tokenizer: Tokenizer) -> None:
        self.matcher = matcher
        self._tokenizer = tokenizer
        self._start = len(prompt.tokens)
        self._gap = tokenizer.encode(BLANK_LINE)
        self._think = tokenizer.special.get(THINK)
        self._end_think = tokenizer.special.get(END_THINK)
        self._answering = len(self._gap)
        if prompt.starts_thinking:
            self._stage = _THINKING
        else:
            self._stage = _UNDECIDED if prompt.may_think else self._answering
        self._taken: list[tuple[int, int]] = []  # each token, and the stage before it
        self._sure = 0  # of those, the ones that are no drafts

    def _take(self, token: int) -> bool:
        stage = self._stage
        if token in self._tokenizer.stops:
            return False
        if stage == _THINKING:
            stage = 0 if token == self._end_think else stage
        elif stage == _UNDECIDED and token == self._think:
            stage = _THINKING
        elif 0 <= stage < self._answering:
            stage += 1
        elif self.matcher.take(token):
            stage = self._answering + 1
        else:
            return False
        self._taken.append((token, self._stage))
        self._stage = stage
        return True

    def _seek(self, history: list[int], drafts: list[int]) -> bool:
        """Moves to the end of these tokens, and says whether it could."""
        wanted, taken = history[self._start + self._sure :] + drafts, self._taken[self._sure :]
        same = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1][0], zip(wanted, taken, strict=False)))
        while len(self._taken) > self._sure + same:
            if self._stage > self._answering:
                self.matcher.undo()
            _, self._stage = self._taken.pop()
        arrived = all(map(self._take, wanted[same:]))
        self._sure = min(len(history) - self._start, len(self._taken))
        return arrived

    def mask(self, history: list[int], drafts: list[int]) -> Mask:
        if not self._seek(history, drafts):  # so the row is void
            return only([self._tokenizer.end], self._tokenizer)
        if self._stage == _THINKING:
            return ~only([], self._tokenizer)
        if 0 <= self._stage < self._answering:
            return only([self._gap[self._stage]], self._tokenizer)
        mask = self.matcher.mask()
        return mask | only([self._think or 0], self._tokenizer) if self._stage == _UNDECIDED else mask

    def is_complete(self, history: list[int]) -> bool:
        """Whether nothing but the stop token can follow."""
        is_answering = self._seek(history, []) and self._stage >= self._answering
        return is_answering and np.array_equal(self.matcher.mask(), only([self._tokenizer.end], self._tokenizer))

    def _forced(self, history: list[int]) -> list[int]:
        return self.matcher.forced() if self._seek(history, []) and self._stage >= self._answering else []

    def is_ready(self, history: list[int]) -> bool:
        return len(self._forced(history)) > 1  # a queued step is sampling the first

    def draft(self, history: list[int], limit: int, room: int) -> list[int]:
        return self._forced(history)[:limit]


def compile_grammar(request: Request) -> str | None:
    """Refuses what cannot be enforced. Choices need no grammar."""
    if request.json_schema is None and request.grammar is None:
        return None
    from bonsai_run.text import grammar

    if request.grammar is None:
        return grammar.from_schema(request.json_schema)
    return grammar.from_gbnf(request.grammar)


def open_guide(request: Request, prompt: Prompt, tokenizer: Tokenizer) -> Guide:
    if not tokenizer.stops:
        raise BonsaiError("this model has no stop token, so a constrained answer could not end")
    if request.tools:
        warn("the constraint covers the whole answer, so no tool can be called")
    if (grammar := compile_grammar(request)) is None:
        return Guide(Choices(list(request.choices or ()), tokenizer), prompt, tokenizer)
    from bonsai_run.text.grammar import GrammarMatcher

    return Guide(GrammarMatcher(grammar, tokenizer), prompt, tokenizer)
