"""Speculative decoding: drafts are only ever checked against what the model itself would choose."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from bonsai_run.engine import STEP_ROWS, WIDE_ROWS, Engine, Sequence
from bonsai_run.files.checkpoint import Checkpoint
from bonsai_run.files.drafter import DraftModel
from bonsai_run.options.settings import MTP, Speculation
from bonsai_run.speculate.ngram import NgramTable

MAX_PAUSE = 256  # tokens
VERIFY_COST = 0.5  # what drafts add to a lone sequence's step, in plain steps, for each STEP_ROWS
_PASS_COST, _BLOCK_COST = 0.2, 0.6  # of a draft model, likewise
_MEMORY = 0.95  # how much of its record of acceptance a draft model keeps in each round
_DEEP = 65536  # the depth at which attention has doubled those costs
_PROVEN = 8  # tokens of a draft that came true, after which the next may be shorter than the n-min
_LAG = 32  # tokens that gather before they go into the n-gram table


@dataclass(frozen=True)
class Guess:
    """A draft of the tokens from `start` on. A long one is verified over several steps."""

    tokens: list[int]
    start: int = 0

    def agreed(self, history: list[int]) -> int:
        pairs = list(zip(self.tokens, history[self.start : self.start + len(self.tokens)], strict=False))
        return next((index for index, (guess, token) in enumerate(pairs) if guess != token), len(pairs))

    def rest(self, history: list[int]) -> list[int]:
        agreed = self.agreed(history)
        return self.tokens[agreed:] if self.start + agreed == len(history) else []


class Drafter(Protocol):
    """Serves one sequence. The last token of `history`, the anchor, has not been run yet."""

    cost: float = 0.0  # of its last call of `draft`, in plain steps

    def is_ready(self, history: list[int]) -> bool:
        """Whether plain decoding should stop running ahead for it."""
        return True

    def draft(self, history: list[int], limit: int, room: int) -> list[int]:
        """Up to `limit` tokens for the next step. The sequence has `room` for drafts in all."""

    def finish(self, history: list[int]) -> None:
        return None


class NgramDrafter(Drafter):
    def __init__(self, table: NgramTable, least: int, most: int) -> None:
        self._table, self._least, self._most = table, least, most
        self._guess, self._inserted, self._poor_drafts = Guess([]), 0, 0
        self._proven_at = -most  # the history's length when a draft had last come true
        table.clear_if_full()

    def finish(self, history: list[int]) -> None:
        self._inserted += self._table.insert(history[self._inserted :])

    def _look_up(self, history: list[int]) -> list[int]:
        if len(history) - self._table.match - self._inserted > _LAG or not self._inserted:
            self.finish(history)
        tokens = self._table.follow(history, self._most)
        # A lookup cache keeps no overwritten buckets, and each of those ends a good draft early.
        is_proven = len(history) < self._proven_at + self._most
        return tokens if len(tokens) >= self._least or is_proven else []

    def is_ready(self, history: list[int]) -> bool:
        return bool(self._look_up(history))

    def _judge(self, history: list[int]) -> None:
        if self._guess.tokens:
            is_poor = self._guess.agreed(history) < 0.25 * len(self._guess.tokens)
            self._poor_drafts = self._poor_drafts + 1 if is_poor else 0
        if self._poor_drafts == 5:
            self._table.clear()
            self._inserted = self._poor_drafts = 0

    def draft(self, history: list[int], limit: int, room: int) -> list[int]:
        if (agreed := self._guess.agreed(history)) >= _PROVEN:
            self._proven_at = self._guess.start + agreed
        if len(rest := self._guess.rest(history)) < limit:
            self._judge(history)
            self._guess = Guess(rest := self._look_up(history) or rest, len(history))
        return rest[:limit]


@dataclass
class ModelDrafter(Drafter):
    """A block of tokens costs the same however long it is. An MTP block takes a pass for each token, so it drafts as
    many as pay at the rate that its drafts have lately been accepted."""

    _engine: Engine[Any]
    _sequence: Sequence
    _most: int
    _is_serial: bool = False
    _least: int = 0
    _least_probability: float = 0.0
    _guess = Guess([])
    _hits, _tries = 2.0, 3.0  # which fade

    def _length(self, history: list[int]) -> int:
        if not self._is_serial:
            return self._most
        agreed, self._guess, guess = self._guess.agreed(history), Guess([]), self._guess
        self._hits = _MEMORY * self._hits + agreed
        self._tries = _MEMORY * self._tries + min(agreed + 1, len(guess.tokens))
        rate = self._hits / self._tries

        def tokens_per_cost(length: int) -> float:
            return sum(rate**ahead for ahead in range(length + 1)) / (1 + VERIFY_COST + _PASS_COST * length)

        return max(range(min(max(1, self._least), self._most), self._most + 1), key=tokens_per_cost)

    def draft(self, history: list[int], limit: int, room: int) -> list[int]:
        self.cost = 0.0
        if not (rest := self._guess.rest(history)):
            count = min(self._length(history), room)
            rest = self._engine.draft(self._sequence, history[-1], count, self._least_probability)
            self.cost = _PASS_COST * count if self._is_serial else _BLOCK_COST
            self._guess = Guess(rest := rest if len(rest) >= self._least else [], len(history))
        return rest[:limit]


@dataclass
class Pace:
    """Pauses a drafter whose rounds give fewer tokens than plain steps would, and for longer each time."""

    credit: float = 4.0  # tokens gained, within bounds
    pause: int = 16
    resume_at: int = 0

    def record(self, gain: float, length: int) -> None:
        self.credit = min(self.credit + gain, 8)
        if self.credit == 8:
            self.pause = 16
        elif self.credit < 0:
            self.credit = 1.0
            self.resume_at = length + self.pause
            self.pause = min(2 * self.pause, MAX_PAUSE)


class Speculator:
    """One sequence's drafters. The first that is not paused and has a draft wins."""

    def __init__(self, drafters: list[Drafter]) -> None:
        self._paced = [(drafter, Pace()) for drafter in drafters]
        self.earned = 0  # drafts that are worth a wider step: each that comes true in full doubles the next

    def _active(self, history: list[int]) -> list[tuple[Drafter, Pace]]:
        return [(drafter, pace) for drafter, pace in self._paced if pace.resume_at <= len(history)]

    def is_ready(self, history: list[int]) -> bool:
        return any(drafter.is_ready(history) for drafter, _ in self._active(history))

    def draft(self, history: list[int], limit: int, room: int, tasks: int) -> list[int]:
        """All `tasks` of a step wait for the drafting. Verifying costs extra only if it is alone in the step."""
        self.earned = 0
        for drafter, pace in self._active(history):
            draft = drafter.draft(history, limit, room)
            verifying = VERIFY_COST * (1 + len(draft) // STEP_ROWS) if draft and tasks == 1 else 0
            cost = (tasks * drafter.cost + verifying) * (1 + min(len(history) / _DEEP, 1))
            if draft:
                self._round = pace, cost
                return draft
            if drafter.cost > 0:
                pace.record(-cost, len(history))
        return []

    def record(self, accepted: int, drafted: int, length: int) -> None:
        self.earned = min(2 * drafted + 1, WIDE_ROWS - 1) if accepted == drafted >= STEP_ROWS - 1 else 0
        pace, cost = self._round
        pace.record(accepted - cost, length)

    def finish(self, history: list[int]) -> None:
        for drafter, _ in self._paced:
            drafter.finish(history)


class SharedDrafters:
    """What all of a model's sequences draft with."""

    def __init__(self, options: Speculation, target: Checkpoint, model: DraftModel | None) -> None:
        self._options = options
        self._is_serial = bool(model and model.kind == MTP)
        self._file = None
        self.table = NgramTable(options.ngram_n_match) if options.asks_for_ngram or options.is_auto else None
        if self.table and options.lookup_cache is not None:
            from bonsai_run.speculate.lookup_cache import LookupCache

            vocabulary = target.metadata.need("tokenizer.ggml.tokens", list)
            self._file = LookupCache(Path(options.lookup_cache).expanduser(), self.table, vocabulary)

    def ngram(self) -> list[Drafter]:
        return [NgramDrafter(self.table, self._options.ngram_n_min, self._options.ngram_n_max)] if self.table else []

    def most(self, engine: Engine[Any]) -> int:
        """Of tokens that the draft model gives at once."""
        return min(self._options.draft_n_max or STEP_ROWS - 1, engine.max_drafts)

    def for_sequence(self, engine: Engine[Any], sequence: Sequence) -> list[Drafter]:
        options = self._options
        if not (options.asks_for_drafts or engine.gains_from_drafts):
            return []
        most = self.most(engine)
        model = ModelDrafter(engine, sequence, most, self._is_serial, options.draft_n_min, options.draft_p_min)
        return [*self.ngram(), model] if most else self.ngram()

    def save(self) -> None:
        if self._file:
            self._file.save()
