"""Schemas and GBNF grammars, through llguidance."""

import json
import math
import re
import time
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from bonsai_run.errors import BonsaiError, Json, missing_extra
from bonsai_run.options.sampling import Mask
from bonsai_run.text.gbnf import to_lark
from bonsai_run.text.tokenizer import Tokenizer

try:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
except ImportError as error:
    raise missing_extra("a schema or grammar", "schema") from error

if TYPE_CHECKING:
    from bonsai_run.text.schema import Schema

# High enough that what passes our own limits does not fail in the middle of an answer.
_LIMITS = LLParserLimits(
    max_items_in_row=1 << 18,
    initial_lexer_fuel=1 << 24,
    step_lexer_fuel=1 << 25,
    step_max_items=1 << 26,
    verbose_errors=False,
    precompute_large_lexemes=False,
)
_HIDDEN_SECONDS = 3e-4  # of a mask, that even a small model's step hides
_HIDDEN_PAUSES = 3  # a mask is taken as hidden too if it lasts at most that many times the pause before it
# With no choice of white space, more of the tokens are forced.
_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_STYLE |= {"lenient": True, "coerce_one_of": True}


def _in_one_line(message: str) -> str:
    """Without the listing of our Lark, which the user never wrote."""
    cause = re.sub(r"^at \S+ (failed to compile JSON schema:)?|\n *\d+ \|.*", "", message, flags=re.DOTALL)
    return " ".join(cause.split())[:300]


def problem_of(lark: str) -> str:
    """Why llguidance refuses a grammar, if it does."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(lark, limits=_LIMITS)
    return _in_one_line(messages[0]) if is_error else ""


def as_lark(schema: Json) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _STYLE})}"


@lru_cache(128)
def enforced(schema: "Schema") -> Json:
    from bonsai_run.text.loosen import loosened

    return loosened(schema.whole, lambda own: problem_of(f"start: {as_lark(own)}"))


def from_schema(schema: "Schema") -> str:
    return f"start: {as_lark(enforced(schema))}"


@lru_cache(16)
def from_gbnf(text: str, tokenizer: Tokenizer | None) -> str:
    """Without a tokenizer, the result only shows that the grammar is valid."""

    def token_of(name: str) -> int:
        if not tokenizer:
            return 0
        ids = [int(name[2:-2])] if name.startswith("<[") else tokenizer.encode(name)
        if len(ids) != 1 or not 0 <= ids[0] < tokenizer.vocabulary:
            raise ValueError(f"{name[:40]} is not one of this model's tokens")
        return ids[0]

    if problem := problem_of(lark := to_lark(text, token_of)):
        raise BonsaiError(f"the grammar cannot be enforced: {problem}")
    return lark


class _Vocabulary:
    """What llguidance asks of a tokenizer. Special tokens match no text, so a tag in a string is spelled out."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = tokenizer.end
        self.tokens = tokenizer.plain_pieces()
        self.special_token_ids = [token for token, piece in enumerate(self.tokens) if not piece]
        for token in self.special_token_ids:
            self.tokens[token] = b"<[%d]>" % token

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(self._tokenizer.shield(text.decode(), tags=True))


@lru_cache(1)
class _Tries:
    """llguidance's view of a vocabulary. Its slices make masks inside strings many times quicker, but take longer to
    build than most answers would gain. So they are built once slow masks have cost as much."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        start = time.perf_counter()
        self.current = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)), slices=[])
        self._last_end = time.perf_counter()
        self._patience = self._last_end - start

    def note_mask(self, start: float, end: float) -> None:
        """Masks that hold up the steps follow each other closely."""
        hidden = max(_HIDDEN_SECONDS, _HIDDEN_PAUSES * (start - self._last_end))
        self._patience -= max(0, end - start - hidden)
        self._last_end = end
        if self._patience < 0:
            self._patience = math.inf
            self.current = self.current.with_slices(LLTokenizer.general_slices())


class GrammarMatcher:
    def __init__(self, grammar: str, tokenizer: Tokenizer) -> None:
        self._grammar = grammar
        self._tries = _Tries(tokenizer)
        self._tokens: list[int] = []
        self._words = -(-tokenizer.vocabulary // 32)  # llguidance may give one more
        self._start()
        self.mask()
        if self.failure:
            raise BonsaiError(self.failure)

    def _start(self) -> None:
        self._trie = self._tries.current
        self._matcher = LLMatcher(self._trie, self._grammar, log_level=0, limits=_LIMITS)
        self._matcher.try_consume_tokens(self._tokens)

    def take(self, token: int) -> bool:
        if is_taken := bool(self._matcher.try_consume_tokens([token])):
            self._tokens.append(token)
        return is_taken

    def undo(self) -> None:
        self._tokens.pop()
        self._matcher.rollback(1)

    def mask(self) -> Mask:
        """After a failure it allows only the stop token."""
        if self._trie is not self._tries.current and not self.failure:
            self._start()
        start = time.perf_counter()
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, self._words)
        self._tries.note_mask(start, time.perf_counter())
        return mask

    @property
    def can_end(self) -> bool:
        return self._matcher.is_accepting()

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    @property
    def failure(self) -> str:
        problem = self._matcher.get_error()
        return problem and f"the constraint cannot be met: {_in_one_line(problem)}"
