"""Keeps an answer within a shape, by saying which tokens may come next once thinking has ended."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from bonsai_run.engine import Mask, MaskSource
from bonsai_run.errors import BonsaiError, about, parse_json
from bonsai_run.options.request import Request
from bonsai_run.options.sampling import Sampling
from bonsai_run.text.choices import Chooser
from bonsai_run.text.prompt import Prompt
from bonsai_run.text.reply import QUOTE_CONTEXT_TOKENS, is_quoted
from bonsai_run.text.tokenizer import BLANK_LINE, END_THINK, THINK, TOOL_CALL, Tokenizer

if TYPE_CHECKING:
    from bonsai_run.text.schema import Schema
    from bonsai_run.text.tools import Toolbox

# The stages of a reply. From 0 on, a stage counts the tokens of the blank line after the thinking.
_CALLING = -3  # The model calls a tool in place of the answer. The call is judged at the end.
_UNDECIDED = -2  # The model may still open its thinking.
_THINKING = -1


def mask_of(tokens: list[int], tokenizer: Tokenizer) -> Mask:
    """Returns the mask that allows only these tokens."""
    mask = np.zeros(-(-tokenizer.vocabulary // 32), np.uint32)
    for token in tokens:
        mask[token // 32] |= 1 << token % 32
    return mask


class Matcher(MaskSource, Protocol):
    """Follows an answer's tokens through a constraint."""

    @property
    def failure(self) -> str:
        """Why the constraint can no longer be met, or "" while it can."""

    @property
    def can_end(self) -> bool:
        """True if the tokens so far are a whole answer."""

    def take(self, token: int) -> bool:
        """Appends the token if it is allowed, and returns whether it was."""

    def undo(self) -> None:
        """Takes back the last token."""

    def mask(self) -> Mask:
        """Returns the tokens that are allowed next."""

    def forced_tokens(self) -> list[int]:
        """Returns the next tokens, as far as there is no choice about them."""


class Guide:
    """Follows one reply through its thinking, and then through the matcher.

    The methods take the reply's tokens so far. `call_token`, if given, may open a tool call in
    place of the answer.
    """

    def __init__(
        self, matcher: Matcher, prompt: Prompt, tokenizer: Tokenizer, call_token: int | None
    ) -> None:
        self.matcher = matcher
        self._call_token = call_token
        self._tokenizer = tokenizer
        self._blank_line = tokenizer.encode(BLANK_LINE)
        self._think_token = tokenizer.special.get(THINK)
        self._end_think_token = tokenizer.special.get(END_THINK)
        self._answer_start = len(self._blank_line)  # The stage before the answer's first token.
        self._inside_answer = self._answer_start + 1
        if prompt.has_guided_thinking:
            self._stage = self._answer_start
        elif prompt.starts_thinking:
            self._stage = _THINKING
        else:
            self._stage = _UNDECIDED if prompt.may_think else self._answer_start
        self._taken: list[tuple[int, int]] = []  # Each token, with the stage before it.
        self._confirmed = 0  # How many of those were no drafts.

    def _closes_thinking(self, token: int) -> bool:
        if token != self._end_think_token:
            return False
        before = [earlier for earlier, _ in self._taken[-QUOTE_CONTEXT_TOKENS:]]
        return not is_quoted(before, self._tokenizer)

    def _take(self, token: int) -> bool:
        stage = self._stage
        if token in self._tokenizer.stop_tokens:
            return False
        opens_call = token == self._call_token and stage in (_UNDECIDED, self._answer_start)
        if stage == _THINKING:
            next_stage = 0 if self._closes_thinking(token) else _THINKING
        elif stage == _CALLING or opens_call:
            next_stage = _CALLING
        elif stage == _UNDECIDED and token == self._think_token:
            next_stage = _THINKING
        elif 0 <= stage < self._answer_start:
            next_stage = stage + 1
        elif self.matcher.take(token):
            next_stage = self._inside_answer
        else:
            return False
        self._taken.append((token, stage))
        self._stage = next_stage
        return True

    def _undo(self) -> None:
        if self._stage == self._inside_answer:
            self.matcher.undo()
        _, self._stage = self._taken.pop()

    def _undo_wrong_drafts(self, wanted: list[int]) -> int:
        """Keeps the unconfirmed tokens as far as they are the wanted ones, and returns how many."""
        agreed = 0
        for token, (taken, _) in zip(wanted, self._taken[self._confirmed :], strict=False):
            if token != taken:
                break
            agreed += 1
        while len(self._taken) > self._confirmed + agreed:
            self._undo()
        return agreed

    def _seek(self, tokens: list[int], drafts: list[int]) -> bool:
        """Moves to the end of the tokens and drafts, and returns whether all were allowed."""
        wanted = tokens[self._confirmed :] + drafts
        agreed = self._undo_wrong_drafts(wanted) if len(self._taken) > self._confirmed else 0
        has_arrived = all(map(self._take, wanted[agreed:]))
        self._confirmed = min(len(tokens), len(self._taken))
        return has_arrived

    def _end_mask(self) -> Mask:
        return mask_of([self._tokenizer.end_of_turn], self._tokenizer)

    def mask(self, tokens: list[int], drafts: list[int]) -> Mask:
        """Returns the tokens that may follow these tokens and drafts."""
        if not self._seek(tokens, drafts):  # A draft is not allowed, so this row will be void.
            return self._end_mask()
        if self._stage in (_THINKING, _CALLING):
            return ~mask_of([], self._tokenizer)
        if 0 <= self._stage < self._answer_start:
            return mask_of([self._blank_line[self._stage]], self._tokenizer)
        openers = []
        if self._stage == _UNDECIDED and self._think_token is not None:
            openers.append(self._think_token)
        if self._stage != self._inside_answer and self._call_token is not None:
            openers.append(self._call_token)
        mask = self.matcher.mask()
        return mask | mask_of(openers, self._tokenizer) if openers else mask

    def is_complete(self, tokens: list[int], has_ended_turn: bool) -> bool:
        """Returns whether the answer is whole.

        An answer that was cut counts as whole only if nothing but the stop token could follow.
        """
        if not self._seek(tokens[:-1] if has_ended_turn else tokens, []):
            return False
        if _UNDECIDED < self._stage < self._answer_start:
            return False
        is_at_end = has_ended_turn or np.array_equal(self.matcher.mask(), self._end_mask())
        return is_at_end and self.matcher.can_end

    def _is_in_matcher(self, tokens: list[int]) -> bool:
        """Returns whether the matcher alone decides the next token."""
        first_stage = self._answer_start if self._call_token is None else self._inside_answer
        return self._seek(tokens, []) and self._stage >= first_stage

    def mask_source(self, tokens: list[int]) -> MaskSource | None:
        return self.matcher if self._is_in_matcher(tokens) else None

    def forced_tokens(self, tokens: list[int]) -> list[int]:
        return self.matcher.forced_tokens() if self._is_in_matcher(tokens) else []


class Constraint:
    """The schema, grammar, choices or forced tool call of a request.

    Making one refuses what cannot be enforced, and needs no model.
    """

    def __init__(self, request: Request) -> None:
        self.instruction = ""  # What the prompt should tell the model.
        self._request = request
        self._schema: Schema | None = None
        self._schema_lark = ""
        self._closes_thinking = False
        if request.json_schema is not None:
            from bonsai_run.text import grammar, schema

            self._schema = schema.read_schema(request.json_schema)
            if self._schema.looks_like_an_example:
                raise BonsaiError(
                    'the schema has no keyword such as "type"; give a JSON schema, not an example'
                )
            self._schema_lark = grammar.from_schema(self._schema)
            if not request.must_call:
                text = self._schema.text
                self.instruction = f"Give your answer as JSON that fits this schema: {text}"
        elif request.grammar is not None:
            from bonsai_run.text import grammar

            grammar.from_gbnf(request.grammar, None)
            self._closes_thinking = (
                grammar.closes_thinking(request.grammar) and not request.must_call
            )
        elif request.choices and not request.must_call:
            listed = "\n".join(dict.fromkeys(request.choices))
            self.instruction = f"Answer with exactly one of these choices:\n{listed}"

    def adapted(self, prompt: Prompt) -> Prompt:
        """Returns the prompt, with its thinking put under a grammar that closes that itself."""
        if self._closes_thinking and prompt.may_think:
            return replace(prompt, starts_thinking=True, has_guided_thinking=True)
        return prompt

    def chooser(self, tokenizer: Tokenizer, sampling: Sampling) -> Chooser | None:
        request = self._request
        if request.choices and not request.must_call:
            return Chooser(request.choices, tokenizer, sampling)
        return None

    def _matcher(self, prompt: Prompt, tokenizer: Tokenizer, toolbox: "Toolbox | None") -> Matcher:
        request = self._request
        from bonsai_run.text.grammar import GrammarMatcher, from_gbnf

        if toolbox and request.must_call:
            from bonsai_run.text.call_grammar import from_tools

            lark = from_tools(toolbox, prompt.calls_in_tags, tokenizer)
        elif self._schema:
            lark = self._schema_lark
        else:
            lark = from_gbnf(request.grammar, tokenizer, prompt.has_guided_thinking)
        return GrammarMatcher(lark, tokenizer)

    def call_token(self, tokenizer: Tokenizer, toolbox: "Toolbox | None") -> int | None:
        """Returns the tag that may open a call in place of the answer, or refuses the model."""
        if not tokenizer.stop_tokens:
            raise BonsaiError("this model has no stop token, so a constrained answer could not end")
        call_token = None
        if toolbox and toolbox.schemas and not self._request.must_call:
            call_token = tokenizer.special.get(TOOL_CALL)
            if call_token is None:
                raise BonsaiError(
                    "this model has no <tool_call> token to choose between a tool and a shape"
                )
        return call_token

    def guide(self, prompt: Prompt, tokenizer: Tokenizer, toolbox: "Toolbox | None") -> Guide:
        """Returns a new guide for one answer to this prompt."""
        call_token = self.call_token(tokenizer, toolbox)
        return Guide(self._matcher(prompt, tokenizer, toolbox), prompt, tokenizer, call_token)

    def parse(self, text: str) -> Any:
        """Returns a whole answer's value if there is a schema, or raises if it does not fit."""
        if not self._schema:
            return None
        with about("the answer does not fit the schema"):
            value = parse_json(text, "it")
            self._schema.validator.validate(value)
            pydantic_class = self._request.json_schema
            if not hasattr(pydantic_class, "model_validate_json"):
                return value
            try:
                return pydantic_class.model_validate_json(text)
            except ValueError as error:
                raise BonsaiError(" ".join(str(error).split())[:300]) from error
