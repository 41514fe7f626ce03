"""The drafters, which guess a sequence's next tokens.

A step checks each guess against what the model itself samples, so drafts never change the text.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from bonsai_run.engine import STEP_ROWS, DraftRequest, Drafts, Engine, Sequence
from bonsai_run.files.checkpoint import Checkpoint
from bonsai_run.files.drafter import DraftModel
from bonsai_run.options.settings import MTP, Speculation
from bonsai_run.speculate.ngram import NgramTable
from bonsai_run.timing import DraftCosts

_ACCEPTANCE_DECAY = 0.95  # How much of its record of acceptance an MTP drafter keeps each round.
_MAX_LACKING = 0.02  # A short head may lack this fraction of the tokens,
_COVERAGE_TOKENS = 512  # on average over about this many.
_ADMITTED_PROMPT_TOKENS = 2048  # This much of a prompt's end is added to the short head.
_PROVEN_TOKENS = 8  # Once this much of an n-gram draft came true, the next may be below the n-min.
_INSERTION_LAG = 32  # This many new tokens gather before they go into the n-gram table.
_POOR_FRACTION = 0.25  # An n-gram draft is poor if less than this much of it came true,
_MAX_POOR_DRAFTS = 5  # and this many poor drafts in a row clear the table.


@dataclass(frozen=True)
class Guess:
    """A draft of the tokens from position `start` on. A long one is verified over several steps."""

    tokens: Drafts
    start: int = 0

    def agreed_length(self, history: list[int]) -> int:
        """Returns how many of the guessed tokens the history has confirmed."""
        actual = history[self.start : self.start + len(self.tokens)]
        for index, token in enumerate(actual):
            if token != self.tokens[index]:
                return index
        return len(actual)

    def unverified(self, history: list[int]) -> list[int]:
        """Returns the rest of the guess, or nothing if the history has left it."""
        agreed = self.agreed_length(history)
        return list(self.tokens[agreed:]) if self.start + agreed == len(history) else []


class Drafter(Protocol):
    """Drafts for one sequence. The last token of `history`, the anchor, has not been run yet."""

    passes: int = 0  # The passes of the draft model that the last call of `draft` took.
    is_paced: bool = True  # If False, it is asked in every step, whether that pays or not.

    def is_ready(self, history: list[int]) -> bool:
        """Returns whether a draft is likely, so that plain decoding should stop running ahead."""
        return True

    def draft(self, history: list[int], limit: int, room: int, costs: DraftCosts) -> Drafts:
        """Returns up to `limit` tokens for the next step. No guess may go over `room` tokens."""

    def learn(self, history: list[int]) -> None:
        """Takes in a history for later drafts. It is called as a prompt or a task ends."""
        return None


@dataclass
class ForcedDrafter(Drafter):
    """Drafts the tokens that a constraint leaves no choice about."""

    forced_tokens: Callable[[], list[int]]

    def is_ready(self, history: list[int]) -> bool:
        return len(self.forced_tokens()) > 1  # A queued step is sampling the first already.

    def draft(self, history: list[int], limit: int, room: int, costs: DraftCosts) -> list[int]:
        return self.forced_tokens()[:limit]


class NgramDrafter(Drafter):
    """Drafts what followed the last few tokens when they were seen before."""

    def __init__(self, table: NgramTable, min_length: int, max_length: int) -> None:
        self._table = table
        self._min_length = min_length
        self._max_length = max_length
        self._guess = Guess([])
        self._inserted = 0  # How many of the history's n-grams are in the table.
        self._poor_drafts = 0
        self._proven_at = -max_length  # The history's length when a draft had last come true.
        table.clear_if_full()

    def learn(self, history: list[int]) -> None:
        self._inserted += self._table.insert(history[self._inserted :])

    def _look_up(self, history: list[int]) -> list[int]:
        uninserted = len(history) - self._table.match_length - self._inserted
        if uninserted > _INSERTION_LAG or not self._inserted:
            self.learn(history)
        tokens = self._table.continuation(history, self._max_length)
        # A lookup cache keeps no overwritten buckets, and each of those ends a good draft early.
        is_proven = len(history) < self._proven_at + self._max_length
        return tokens if len(tokens) >= self._min_length or is_proven else []

    def is_ready(self, history: list[int]) -> bool:
        return bool(self._look_up(history))

    def _rate_last_guess(self, history: list[int]) -> None:
        guess = self._guess
        if guess.tokens:
            is_poor = guess.agreed_length(history) < _POOR_FRACTION * len(guess.tokens)
            self._poor_drafts = self._poor_drafts + 1 if is_poor else 0
        if self._poor_drafts == _MAX_POOR_DRAFTS:
            self._table.clear()
            self._inserted = 0
            self._poor_drafts = 0

    def draft(self, history: list[int], limit: int, room: int, costs: DraftCosts) -> list[int]:
        agreed = self._guess.agreed_length(history)
        if agreed >= _PROVEN_TOKENS:
            self._proven_at = self._guess.start + agreed
        tokens = self._guess.unverified(history)
        if len(tokens) < limit:
            self._rate_last_guess(history)
            tokens = self._look_up(history) or tokens
            self._guess = Guess(tokens, len(history))
        return tokens[:limit]


class BlockDrafter(Drafter):
    """Drafts with the engine's draft model, always `max_length` tokens at once.

    That suits DFlash2 and DSpark, whose block costs the same however much of it is used. It drafts
    from the short head for as long as that has held nearly all of the latest tokens.
    """

    _lacking = 0.0  # The fraction of the latest tokens that the short head lacked.
    _admitted = 0  # The history's length when its tokens were last added to the short head.

    def __init__(
        self,
        engine: Engine[Any],
        sequence: Sequence,
        max_length: int,
        min_length: int = 0,
        min_probability: float = 0.0,
    ) -> None:
        self._engine = engine
        self._sequence = sequence
        self._max_length = max_length
        self._min_length = min_length
        self._min_probability = min_probability
        self._guess = Guess([])

    def _choose_length(self, history: list[int], costs: DraftCosts) -> int:
        return self._max_length

    def _passes_for(self, length: int) -> int:
        return 1

    def _wants_short_head(self, history: list[int]) -> bool:
        if not self._engine.has_short_head:
            return False
        tokens = history[max(self._admitted, len(history) - _ADMITTED_PROMPT_TOKENS) :]
        self._admitted = len(history)
        for was_lacking in self._engine.add_to_short_head(tokens):
            self._lacking += (was_lacking - self._lacking) / _COVERAGE_TOKENS
        return self._lacking <= _MAX_LACKING

    def draft(self, history: list[int], limit: int, room: int, costs: DraftCosts) -> Drafts:
        self.passes = 0
        tokens: Drafts = self._guess.unverified(history)
        if not tokens:
            length = min(self._choose_length(history, costs), room)
            uses_short_head = self._wants_short_head(history)
            request = DraftRequest(history[-1], length, self._min_probability, uses_short_head)
            tokens = self._engine.draft(self._sequence, request)
            if len(tokens) < self._min_length:
                tokens = []
            self.passes = self._passes_for(length)
            self._guess = Guess(tokens, len(history))
        return tokens if len(tokens) <= limit else tokens[:limit]


class MtpDrafter(BlockDrafter):
    """Drafts with an MTP block, which takes a pass for each token.

    It drafts as many tokens as pay at the rate at which its drafts have lately been accepted.
    """

    # Accepted and attempted draft tokens, as moving sums. They start from a guess.
    _accepted = 2.0
    _attempted = 3.0
    _longest = 1  # The longest draft that the last round could choose.

    def _passes_for(self, length: int) -> int:
        return length

    def _choose_length(self, history: list[int], costs: DraftCosts) -> int:
        agreed = self._guess.agreed_length(history)
        attempted = min(agreed + 1, len(self._guess.tokens))
        self._accepted = _ACCEPTANCE_DECAY * self._accepted + agreed
        self._attempted = _ACCEPTANCE_DECAY * self._attempted + attempted
        acceptance = self._accepted / self._attempted

        def tokens_per_cost(length: int) -> float:
            expected_tokens = sum(acceptance**ahead for ahead in range(length + 1))
            return expected_tokens / (1 + costs.of_drafting(length) + costs.of_verifying(length))

        # A draft grows by one token a round, so no untimed length can lose much.
        shortest = min(max(1, self._min_length), self._max_length)
        self._longest = min(self._max_length, max(shortest, self._longest + 1))
        return max(range(shortest, self._longest + 1), key=tokens_per_cost)


class SharedDrafters:
    """Makes each sequence's drafters, and holds the n-gram table that they all share."""

    def __init__(self, options: Speculation, target: Checkpoint, model: DraftModel | None) -> None:
        self._options = options
        self._model_drafter = MtpDrafter if model and model.kind == MTP else BlockDrafter
        self._lookup_cache = None
        uses_ngram = options.asks_for_ngram or options.is_auto
        self.table = NgramTable(options.ngram_n_match) if uses_ngram else None
        if self.table and options.lookup_cache is not None:
            from bonsai_run.speculate.lookup_cache import LookupCache

            path = Path(options.lookup_cache).expanduser()
            vocabulary = target.metadata.need("tokenizer.ggml.tokens", list)
            self._lookup_cache = LookupCache(path, self.table, vocabulary)

    def ngram_drafters(self) -> list[Drafter]:
        """Returns a new n-gram drafter in a list, or an empty list if that drafter is off."""
        if not self.table:
            return []
        return [NgramDrafter(self.table, self._options.ngram_n_min, self._options.ngram_n_max)]

    def max_model_drafts(self, engine: Engine[Any]) -> int:
        """Returns the most tokens that the draft model gives at once, or 0 if none is loaded."""
        return min(self._options.draft_n_max or STEP_ROWS - 1, engine.max_drafts)

    def for_sequence(self, engine: Engine[Any], sequence: Sequence) -> list[Drafter]:
        """Returns new drafters for a sequence, in the order in which they are asked."""
        options = self._options
        if not (options.asks_for_drafts or engine.gains_from_drafts):
            return []
        drafters = self.ngram_drafters()
        max_length = self.max_model_drafts(engine)
        if max_length:
            limits = (max_length, options.draft_n_min, options.draft_p_min)
            drafters.append(self._model_drafter(engine, sequence, *limits))
        return drafters

    def save(self) -> None:
        """Writes the lookup cache, if there is one."""
        if self._lookup_cache:
            self._lookup_cache.save()
