"""Keeps an answer within a shape: which tokens may come next, once the model has finished thinking."""

from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from bonsai_run.errors import BonsaiError, about, check, parse_json
from bonsai_run.options.request import Request
from bonsai_run.options.sampling import Mask
from bonsai_run.speculate.drafters import Drafter
from bonsai_run.text.prompt import Prompt
from bonsai_run.text.reply import TOKENS_BEFORE, is_quoted
from bonsai_run.text.tokenizer import BLANK_LINE, END_THINK, THINK, TOOL_CALL, Tokenizer

if TYPE_CHECKING:
    from bonsai_run.text.grammar import GrammarMatcher
    from bonsai_run.text.schema import Schema
    from bonsai_run.text.tools import Toolbox

_CALLING = -3  # a tool, in place of the answer: that is judged at the end
_UNDECIDED, _THINKING = -2, -1  # stages of a reply; from 0 they count the tokens of the blank line after the thinking


def only(tokens: list[int], tokenizer: Tokenizer) -> Mask:
    mask = np.zeros(-(-tokenizer.vocabulary // 32), np.uint32)
    for token in tokens:
        mask[token // 32] |= 1 << token % 32
    return mask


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

    @property
    def can_end(self) -> bool:
        return [self._tokenizer.end] in self._left[-1]

    def rest(self) -> list[int]:
        """To the end of the turn, if only one choice is left."""
        return first if (first := min(self._left[-1])) == max(self._left[-1]) else []

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""
        first, last = min(self._left[-1]), max(self._left[-1])
        return first[: next((i for i, pair in enumerate(zip(first, last, strict=False)) if pair[0] != pair[1]), -1)]


class Guide(Drafter):
    """For one sequence. It is also a drafter, of the tokens that it forces. The token `call` may replace the answer."""

    def __init__(
        self, matcher: "Choices | GrammarMatcher", prompt: Prompt, tokenizer: Tokenizer, call: int | None
    ) -> None:
        self.matcher = matcher
        self._call = call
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
            before = [own for own, _ in self._taken[-TOKENS_BEFORE:]]
            stage = 0 if token == self._end_think and not is_quoted(before, self._tokenizer) else stage
        elif stage == _CALLING or (token == self._call and stage in (_UNDECIDED, self._answering)):
            stage = _CALLING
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
        if self._stage in (_THINKING, _CALLING):
            return ~only([], self._tokenizer)
        if 0 <= self._stage < self._answering:
            return only([self._gap[self._stage]], self._tokenizer)
        others = {_UNDECIDED: [self._think, self._call], self._answering: [self._call]}.get(self._stage, [])
        mask = self.matcher.mask()
        return mask | only(tokens, self._tokenizer) if (tokens := [own for own in others if own is not None]) else mask

    def is_complete(self, history: list[int], has_ended: bool) -> bool:
        """Unless the model has ended its turn, nothing but the stop token may be able to follow."""
        if not self._seek(history[: len(history) - has_ended], []) or _UNDECIDED < self._stage < self._answering:
            return False
        is_last = has_ended or np.array_equal(self.matcher.mask(), only([self._tokenizer.end], self._tokenizer))
        return is_last and self.matcher.can_end

    def _is_bound(self, history: list[int]) -> bool:
        return self._seek(history, []) and self._stage >= self._answering + (self._call is not None)

    def _forced(self, history: list[int]) -> list[int]:
        return self.matcher.forced() if self._is_bound(history) else []

    def is_choosing(self, history: list[int]) -> bool:
        return isinstance(self.matcher, Choices) and self._is_bound(history)

    def settled(self, history: list[int]) -> list[int]:
        """The rest of the turn, if nothing in it is left to choose."""
        return self.matcher.rest() if isinstance(self.matcher, Choices) and self._is_bound(history) else []

    def is_ready(self, history: list[int]) -> bool:
        return len(self._forced(history)) > 1  # a queued step is sampling the first

    def draft(self, history: list[int], limit: int, room: int) -> list[int]:
        return self._forced(history)[:limit]


class Constraint:
    """All that binds a request's answer. Making one refuses what cannot be enforced, and needs no model."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._schema: Schema | None = None
        self.instruction = ""
        if request.json_schema is not None:
            from bonsai_run.text import grammar, schema

            self._schema = schema.read_schema(request.json_schema)
            check(
                (self._schema.is_meant, 'the schema has no keyword such as "type"; give a JSON schema, not an example')
            )
            self._lark = grammar.from_schema(self._schema)
            self.instruction = f"Give your answer as JSON that fits this schema: {self._schema.text}"
        elif request.grammar is not None:
            from bonsai_run.text import grammar

            grammar.from_gbnf(request.grammar, None)

    def _matcher(self, prompt: Prompt, tokenizer: Tokenizer, toolbox: "Toolbox | None") -> "Choices | GrammarMatcher":
        request = self._request
        if request.choices and not request.must_call:
            return Choices(list(request.choices), tokenizer)
        from bonsai_run.text.grammar import GrammarMatcher, from_gbnf

        if toolbox and request.must_call:
            from bonsai_run.text.call_grammar import from_tools

            return GrammarMatcher(from_tools(toolbox, prompt.calls_in_tags, tokenizer), tokenizer)
        return GrammarMatcher(self._lark if self._schema else from_gbnf(request.grammar, tokenizer), tokenizer)

    def guide(self, prompt: Prompt, tokenizer: Tokenizer, toolbox: "Toolbox | None") -> Guide:
        may_call = bool(toolbox and toolbox.schemas) and not self._request.must_call
        call = tokenizer.special.get(TOOL_CALL) if may_call else None
        check(
            (tokenizer.stops, "this model has no stop token, so a constrained answer could not end"),
            (
                call is not None or not may_call,
                "this model has no <tool_call> token to choose between a tool and a shape",
            ),
        )
        return Guide(self._matcher(prompt, tokenizer, toolbox), prompt, tokenizer, call)

    def parse(self, text: str) -> Any:
        """The value of a whole answer, if there is a schema. It raises unless that fits."""
        if not self._schema:
            return None
        with about("the answer does not fit the schema"):
            self._schema.validator.check(value := parse_json(text, "it"))
            if not hasattr(model := self._request.json_schema, "model_validate_json"):
                return value
            try:
                return model.model_validate_json(text)
            except ValueError as error:
                raise BonsaiError(" ".join(str(error).split())[:300]) from error
