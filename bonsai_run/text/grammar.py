"""Enforces schemas and GBNF grammars through llguidance, whose own grammar format is Lark."""

import json
import math
import os
import re
import time
from functools import cache, lru_cache, partial
from itertools import cycle
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bonsai_run.engine import Mask
from bonsai_run.errors import BonsaiError, Json, missing_extra
from bonsai_run.system import NATIVE_CALLBACKS
from bonsai_run.text.gbnf import closes_thinking, to_lark
from bonsai_run.text.tokenizer import Tokenizer

try:
    from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
except ImportError as error:
    raise missing_extra("a schema or grammar", "schema", error) from error

if TYPE_CHECKING:
    from bonsai_run.text.schema import Schema

__all__ = [
    "GrammarMatcher",
    "as_lark",
    "closes_thinking",
    "enforceable",
    "from_gbnf",
    "from_schema",
    "problem_of",
]

# These are so high that a grammar within our own limits does not fail in the middle of an answer.
_LIMITS = LLParserLimits(
    max_items_in_row=1 << 18,
    initial_lexer_fuel=1 << 24,
    step_lexer_fuel=1 << 25,
    step_max_items=1 << 26,
    verbose_errors=False,
    precompute_large_lexemes=False,
)
# With no choice of white space, more of an answer's tokens are forced.
_JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,
    "coerce_one_of": True,
}
# A slice is a set of tokens that a mask can allow at once. With llguidance's alone, masks are slow
# when a string has room for just under 10 or 30 more characters.
_SLICES = [*LLTokenizer.general_slices(), *(rf'[^"\\\x00-\x1F\x7F]{{1,{n}}}' for n in (5, 20))]
_PARALLEL_MASKS = 4  # Fewer masks are not worth waking other threads for.
_LANES = min(8, os.cpu_count() or 1)  # This many masks may be computed at once.
_MAX_LANE_SECONDS = 0.05
_MASKS_WORTH_SLICES = 16  # A step of this many rows hides none of its masks.
_HIDDEN_PAUSES = 3  # A step hides a mask that takes up to this multiple of the pause before it.


def _cause_in_one_line(message: str) -> str:
    """Shortens an error of llguidance's, which lists Lark that the user never wrote."""
    noise = r"^at \S+ (failed to compile JSON schema:)?|\n *\d+ \|.*"
    cause = re.sub(noise, "", message, flags=re.DOTALL)
    return " ".join(cause.split())[:300]


def problem_of(lark: str) -> str:
    """Returns why llguidance refuses a grammar, or "" if it accepts it."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(lark, limits=_LIMITS)
    return _cause_in_one_line(messages[0]) if is_error else ""


def as_lark(schema: Json) -> str:
    """Returns the Lark expression for JSON that fits a schema."""
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"


@lru_cache(128)
def enforceable(schema: "Schema") -> Json:
    """Returns as much of a schema as llguidance can enforce."""
    from bonsai_run.text.loosen import loosened

    return loosened(schema.root, lambda attempt: problem_of(f"start: {as_lark(attempt)}"))


def from_schema(schema: "Schema") -> str:
    return f"start: {as_lark(enforceable(schema))}"


@lru_cache(16)
def from_gbnf(text: str, tokenizer: Tokenizer | None, has_think_tags: bool = False) -> str:
    """Returns a GBNF grammar as Lark. Without a tokenizer, this only checks that it is valid."""

    def token_of(name: str) -> int:
        if not tokenizer:
            return 0
        ids = [int(name[2:-2])] if name.startswith("<[") else tokenizer.encode(name)
        if len(ids) != 1 or not 0 <= ids[0] < tokenizer.vocabulary:
            raise ValueError(f"{name[:40]} is not one of this model's tokens")
        return ids[0]

    lark = to_lark(text, token_of, has_think_tags)
    problem = problem_of(lark)
    if problem:
        raise BonsaiError(f"the grammar cannot be enforced: {problem}")
    return lark


class _TokenizerAdapter(TokenizerWrapper):
    """The interface that llguidance asks of a tokenizer.

    Special tokens match no text here, so the model spells out a tag that stands in a string.
    """

    bos_token_id = None
    is_tokenizer_wrapper = True
    # Native threads call this with forced texts, which a job's items repeat. A cached one runs no
    # Python code, for which each call would map and unmap a stack while the other threads wait.
    __call__ = property(attrgetter("_encode"))

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._encode = lru_cache(1024)(self._encode_anew)
        self.eos_token_id = tokenizer.end_of_turn
        self.tokens = tokenizer.plain_pieces()
        self.special_token_ids = [token for token, piece in enumerate(self.tokens) if not piece]
        for token in self.special_token_ids:
            self.tokens[token] = b"<[%d]>" % token

    def _encode_anew(self, text: str) -> list[int]:
        return self._tokenizer.encode(self._tokenizer.escape(text, tags=True))


NATIVE_CALLBACKS.add(_TokenizerAdapter._encode_anew.__code__)


@lru_cache(1)
class _VocabularyTrie:
    """llguidance's index of a vocabulary.

    Its slices make masks inside strings many times quicker, but take longer to build than most
    answers would gain. So they are built once slow masks have cost about as much, or once many
    answers are under way together.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        start = time.perf_counter()
        self.current = LLTokenizer(_TokenizerAdapter(tokenizer), slices=[])
        self._last_mask_end = time.perf_counter()
        self._seconds_until_slices = self._last_mask_end - start

    def note_mask(self, start: float, end: float) -> None:
        """Counts the part of a mask's time that held up a step, and builds the slices when due."""
        pause = start - self._last_mask_end  # It is short if masks are what the steps wait for.
        self._seconds_until_slices -= max(0, end - start - _HIDDEN_PAUSES * pause)
        self._last_mask_end = end
        if self._seconds_until_slices < 0:
            self.build_slices()

    def build_slices(self) -> None:
        if self._seconds_until_slices < math.inf:
            self._seconds_until_slices = math.inf
            self.current = self.current.with_slices(_SLICES)


@lru_cache(4)
class _CompiledGrammar:
    """Makes a grammar's matchers. A job's items share a grammar, and copying is far quicker.

    The copies of one matcher share a lock, so their masks are computed in turn. Each lane therefore
    has another matcher to copy, unless the grammar is slow to compile.
    """

    def __init__(self, lark: str, trie: LLTokenizer) -> None:
        self._compile = partial(LLMatcher, trie, lark, log_level=0, limits=_LIMITS)
        start = time.perf_counter()
        self._originals = {0: self._compile()}
        self._has_lanes = time.perf_counter() - start < _MAX_LANE_SECONDS

    def matcher(self, lane: int) -> LLMatcher:
        lane = lane if self._has_lanes else 0
        if lane not in self._originals:
            self._originals[lane] = self._compile()
        return self._originals[lane].deep_copy()


_thread_pool = cache(partial(LLExecutor, _LANES))
_lanes = cycle(range(_LANES))


class GrammarMatcher:
    """A `constraint.Matcher` for a Lark grammar. After a failure, it allows only the stop token."""

    def __init__(self, lark: str, tokenizer: Tokenizer) -> None:
        self._lark = lark
        self._shared_trie = _VocabularyTrie(tokenizer)
        self._tokens: list[int] = []
        self._lane: int | None = None  # It gets one when it first runs beside others.
        self._mask_words = -(-tokenizer.vocabulary // 32)  # llguidance may give one more.
        self._mask: Mask | None = None  # It is kept until the next token is taken or undone.
        self._restart()
        self.mask()  # Some grammars fail only at their first mask.
        if self.failure:
            raise BonsaiError(self.failure)

    def _restart(self) -> None:
        self._trie = self._shared_trie.current
        self._matcher = _CompiledGrammar(self._lark, self._trie).matcher(self._lane or 0)
        self._matcher.try_consume_tokens(self._tokens)

    @property
    def failure(self) -> str:
        problem = self._matcher.get_error()
        return problem and f"the constraint cannot be met: {_cause_in_one_line(problem)}"

    @property
    def can_end(self) -> bool:
        return self._matcher.is_accepting()

    def take(self, token: int) -> bool:
        is_allowed = bool(self._matcher.try_consume_tokens([token]))
        if is_allowed:
            self._tokens.append(token)
            self._mask = None
        return is_allowed

    def undo(self) -> None:
        self._tokens.pop()
        self._mask = None
        self._matcher.rollback(1)

    def _use_current_trie(self) -> None:
        if self._trie is not self._shared_trie.current and not self.failure:
            self._restart()

    def _take_a_lane(self) -> None:
        if self._lane is None and not self.failure:
            self._lane = next(_lanes)
            self._restart()

    def mask(self) -> Mask:
        if self._mask is None:
            self._use_current_trie()
            start = time.perf_counter()
            self._mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, self._mask_words)
            self._shared_trie.note_mask(start, time.perf_counter())
        return self._mask

    def compute_with(self, others: list[Self]) -> None:
        due = [matcher for matcher in (self, *others) if matcher._mask is None]
        if len(due) < _PARALLEL_MASKS:
            return
        if len(due) >= _MASKS_WORTH_SLICES:
            self._shared_trie.build_slices()
        for matcher in due:
            matcher._take_a_lane()
            matcher._use_current_trie()
        due.sort(key=lambda matcher: matcher._lane or 0)  # Each thread starts on a run of these.
        masks = np.empty((len(due), self._mask_words), np.uint32)
        places = [(matcher._matcher, index) for index, matcher in enumerate(due)]
        start = time.perf_counter()
        _thread_pool().unsafe_compute_mask_ptr(places, masks.ctypes.data, masks[0].nbytes, len(due))
        self._shared_trie.note_mask(start, time.perf_counter())
        for matcher, mask in zip(due, masks, strict=True):
            matcher._mask = mask

    def forced_tokens(self) -> list[int]:
        return self._matcher.compute_ff_tokens()
