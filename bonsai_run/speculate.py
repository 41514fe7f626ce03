"""Speculative decoding: drafts are only ever checked against what the model itself would choose."""

import os
from collections import abc
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from bonsai_run.engine import Engine, Sequence
from bonsai_run.errors import BonsaiError, UsageError, Warn
from bonsai_run.files.checkpoint import Checkpoint
from bonsai_run.files.drafter import DFLASH, DSPARK, MTP, DraftModel, open_drafter
from bonsai_run.ngram import NgramTable

NGRAM = "ngram-mod"
MAX_PAUSE = 256  # tokens
VERIFY_COST = 0.5  # what drafts add to a lone sequence's step, in plain steps
_DEEP = 65536  # the depth at which attention has doubled those costs
_PROVEN = 8  # tokens of a draft that came true, after which the next may be shorter than the n-min
_LAG = 32  # tokens that gather before they go into the n-gram table


@dataclass(frozen=True)
class Speculation:
    """Which drafters to use. `draft_model` alone picks its type from the file."""

    types: abc.Sequence[str] = ()
    draft_model: str | os.PathLike[str] | None = None
    draft_n_max: int = 3
    ngram_n_match: int = 24
    ngram_n_min: int = 48
    ngram_n_max: int = 64
    lookup_cache: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "types", (self.types,) if isinstance(self.types, str) else self.types)
        known = ("none", NGRAM, MTP, DFLASH, DSPARK)
        models = set(self.types) & {MTP, DFLASH, DSPARK}
        for holds, rule in (
            (set(self.types) <= set(known), f"--spec-type takes a comma list of {', '.join(known)}"),
            (len(models) < 2, "--spec-type takes one model drafter at most, with or without ngram-mod"),
            (self.draft_model or not models - {MTP}, "this --spec-type needs the drafter's file: add -md FILE"),
            (self.draft_n_max >= 1, "--spec-draft-n-max must be 1 or more"),
            (1 <= self.ngram_n_match <= 1024, "--spec-ngram-mod-n-match must be from 1 to 1024"),
            (0 <= self.ngram_n_min <= self.ngram_n_max, "--spec-ngram-mod-n-min must be from 0 to the n-max"),
            (1 <= self.ngram_n_max <= 1024, "--spec-ngram-mod-n-max must be from 1 to 1024"),
        ):
            if not holds:
                raise UsageError(rule)

    @property
    def uses_ngram(self) -> bool:
        return NGRAM in self.types or self.lookup_cache is not None

    @property
    def is_on(self) -> bool:
        return self.uses_ngram or MTP in self.types or self.draft_model is not None

    def open_drafter(self, target: Checkpoint) -> DraftModel | None:
        if self.draft_model is None:
            return open_drafter(target, None) if MTP in self.types else None
        model = open_drafter(target, Path(self.draft_model).expanduser())
        if set(self.types) & ({MTP, DFLASH, DSPARK} - {model.kind}):
            raise BonsaiError(f"{self.draft_model} is a {model.kind} drafter; say so in --spec-type, or leave that out")
        return model


@dataclass(frozen=True)
class Draft:
    """Guesses at the tokens from `start` on. A long one is verified over several steps."""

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

    cost: float  # of its last call of `draft`, in plain steps

    def is_ready(self, history: list[int]) -> bool:
        """Whether plain decoding should stop running ahead for it."""

    def draft(self, history: list[int], limit: int, room: int) -> list[int]:
        """Up to `limit` tokens for the next step. The sequence has `room` for drafts in all."""

    def finish(self, history: list[int]) -> None: ...


class NgramDrafter:
    cost = 0.0

    def __init__(self, table: NgramTable, least: int, most: int) -> None:
        self._table, self._least, self._most = table, least, most
        self._draft, self._inserted, self._poor_drafts = Draft([]), 0, 0
        self._proven_at = -most  # the history's length when a draft had last come true
        table.clear_if_full()

    def finish(self, history: list[int]) -> None:
        self._inserted += self._table.insert(history[self._inserted :])

    def _look_up(self, history: list[int]) -> list[int]:
        if len(history) - self._table.match - self._inserted > _LAG or not self._inserted:
            self.finish(history)
        tokens = self._table.follow(history, self._most)
        # A lookup cache keeps no overwritten slots, and each of those ends a good draft early.
        is_proven = len(history) < self._proven_at + self._most
        return tokens if len(tokens) >= self._least or is_proven else []

    def is_ready(self, history: list[int]) -> bool:
        return bool(self._look_up(history))

    def _judge(self, history: list[int]) -> None:
        if self._draft.tokens:
            is_poor = self._draft.agreed(history) < 0.25 * len(self._draft.tokens)
            self._poor_drafts = self._poor_drafts + 1 if is_poor else 0
        if self._poor_drafts == 5:
            self._table.clear()
            self._inserted = self._poor_drafts = 0

    def draft(self, history: list[int], limit: int, room: int) -> list[int]:
        if (agreed := self._draft.agreed(history)) >= _PROVEN:
            self._proven_at = self._draft.start + agreed
        if len(rest := self._draft.rest(history)) < limit:
            self._judge(history)
            self._draft = Draft(rest := self._look_up(history) or rest, len(history))
        return rest[:limit]


class ModelDrafter:
    def __init__(self, engine: Engine, sequence: Sequence, most: int) -> None:
        self._engine, self._sequence, self._most = engine, sequence, most
        self._draft, self.cost = Draft([]), 0.0

    def finish(self, history: list[int]) -> None:
        pass

    def is_ready(self, history: list[int]) -> bool:
        return True

    def draft(self, history: list[int], limit: int, room: int) -> list[int]:
        self.cost = 0.0
        if not (rest := self._draft.rest(history)):
            rest = self._engine.draft(self._sequence, history[-1], min(self._most, room))
            self._draft, self.cost = Draft(rest, len(history)), 0.5
        return rest[:limit]


@dataclass
class Pace:
    """Pauses a drafter whose rounds give fewer tokens than plain steps would, for ever longer."""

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


class Drafts:
    """One sequence's drafters. The first that is not paused and has a draft wins."""

    def __init__(self, *drafters: Drafter) -> None:
        self._paced = [(drafter, Pace()) for drafter in drafters]
        self.drafted = self.accepted = 0

    def _active(self, history: list[int]) -> list[tuple[Drafter, Pace]]:
        return [(drafter, pace) for drafter, pace in self._paced if pace.resume_at <= len(history)]

    def is_ready(self, history: list[int]) -> bool:
        return any(drafter.is_ready(history) for drafter, _ in self._active(history))

    def draft(self, history: list[int], limit: int, room: int, jobs: int) -> list[int]:
        """All `jobs` of a step wait for the drafting, but with several the rows are there anyway."""
        for drafter, pace in self._active(history):
            if draft := drafter.draft(history, limit, room):
                depth_factor = 1 + min(len(history) / _DEEP, 1)
                cost = drafter.cost + VERIFY_COST if jobs == 1 else jobs * drafter.cost
                self._round = pace, cost * depth_factor
                return draft
        return []

    def record(self, history: list[int], drafted: int, picked: int) -> None:
        (pace, cost), accepted = self._round, max(0, picked - 1)
        pace.record(accepted - cost, len(history))
        self.drafted += drafted
        self.accepted += accepted

    def finish(self, history: list[int]) -> None:
        for drafter, _ in self._paced:
            drafter.finish(history)


class Drafters:
    """What a model's sequences draft with."""

    def __init__(self, options: Speculation, model: DraftModel | None, target: Checkpoint, warn: Warn) -> None:
        self.options, self._file = options, None
        self.most = min(options.draft_n_max, model.max_drafts) if model else 0  # tokens from the model drafter
        self.table = NgramTable(options.ngram_n_match) if options.uses_ngram else None
        if self.table and options.lookup_cache is not None:
            from bonsai_run.lookup_cache import LookupCache

            vocabulary = target.metadata.need("tokenizer.ggml.tokens", list)
            self._file = LookupCache(Path(options.lookup_cache).expanduser(), self.table, vocabulary, warn)

    def ngram(self) -> list[Drafter]:
        return [NgramDrafter(self.table, self.options.ngram_n_min, self.options.ngram_n_max)] if self.table else []

    def for_sequence(self, engine: Engine, sequence: Sequence, first: Drafter | None = None) -> Drafts | None:
        drafters = (
            ([first] if first else [])
            + self.ngram()
            + ([ModelDrafter(engine, sequence, self.most)] if self.most else [])
        )
        return Drafts(*drafters) if drafters else None

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
