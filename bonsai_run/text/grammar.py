"""Schemas and GBNF grammars, through llguidance."""

import json
from functools import lru_cache
from typing import Any

import numpy as np

from bonsai_run.errors import BonsaiError, check_text, missing_extra
from bonsai_run.sampling import Mask
from bonsai_run.text.schema import MAX_CHARACTERS, enforceable
from bonsai_run.text.tokenizer import Tokenizer

try:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
    from llguidance.gbnf_to_lark import gbnf_to_lark
except ImportError as error:
    raise missing_extra("a schema or grammar", "schema") from error

MAX_RULES = 1000  # a longer chain could overflow llguidance's stack
_LIMITS = LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)


def _in_one_line(message: str) -> str:
    return " ".join(message.split())[:300]


@lru_cache(16)
def _checked(grammar: str, what: str) -> str:
    _, problems = LLMatcher.validate_grammar_with_warnings(grammar, limits=_LIMITS)
    if problems and "coerce_one_of" in problems[0]:  # an option that users cannot set
        raise BonsaiError("the schema cannot be enforced: the options of a oneOf may overlap; use anyOf")
    if problems:
        raise BonsaiError(f"the {what} cannot be enforced: {_in_one_line(problems[0])}")
    return grammar


def from_schema(schema: Any) -> str:
    # With no choice of white space, more of the tokens are forced.
    options: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return _checked(LLMatcher.grammar_from_json_schema(json.dumps(enforceable(schema)), overrides=options), "schema")


def from_gbnf(text: str) -> str:
    if len(check_text(text, "the grammar")) > MAX_CHARACTERS or text.count("::=") + text.count("(") > MAX_RULES:
        raise BonsaiError(f"the grammar is over the limit of {MAX_CHARACTERS:,} characters or {MAX_RULES:,} rules")
    try:
        lark = gbnf_to_lark(text + "\n")
    except Exception as error:  # it raises several kinds, and Exception itself
        raise BonsaiError(f"the grammar is not valid GBNF: {_in_one_line(str(error))}") from error
    return _checked(LLMatcher.grammar_from_lark(lark), "grammar")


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
def _vocabulary(tokenizer: Tokenizer) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)))


class GrammarMatcher:
    def __init__(self, grammar: str, tokenizer: Tokenizer) -> None:
        self._matcher = LLMatcher(_vocabulary(tokenizer), grammar, log_level=0, limits=_LIMITS)
        self._words = -(-tokenizer.vocabulary // 32)  # llguidance may give one more
        self.mask()
        if self.failure:
            raise BonsaiError(self.failure)

    def take(self, token: int) -> bool:
        return bool(self._matcher.try_consume_tokens([token]))

    def undo(self) -> None:
        self._matcher.rollback(1)

    def mask(self) -> Mask:
        """After a failure it allows only the stop token."""
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint32, self._words)

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    @property
    def failure(self) -> str:
        problem = self._matcher.get_error()
        return problem and f"the constraint cannot be met: {_in_one_line(problem)}"
