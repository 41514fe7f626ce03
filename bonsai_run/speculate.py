"""Speculative decoding: drafts are only ever checked against what the model itself would choose."""

import os
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from bonsai_run.engine import Engine, LogitsSink, Progress, Until, ignore, never
from bonsai_run.errors import NON_FINITE, BonsaiError, UsageError
from bonsai_run.file_checkpoint import Checkpoint
from bonsai_run.file_drafter import DFLASH, DSPARK, MTP, DraftModel, open_drafter
from bonsai_run.file_packs import Floats
from bonsai_run.gpu_abi import VERIFY_TOKENS
from bonsai_run.sampling import GREEDY, Sampling

NGRAM = "ngram-mod"
MAX_PAUSE = 256  # tokens; a drafter's taps last for more than that


@dataclass(frozen=True)
class Speculation:
    """Which drafters to use. `draft_model` alone picks its type from the file."""

    types: Sequence[str] = ()
    draft_model: str | os.PathLike[str] | None = None
    draft_n_max: int = 3
    ngram_n_match: int = 24
    ngram_n_min: int = 48
    ngram_n_max: int = 64
    lookup_cache: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        known, models = ("none", NGRAM, MTP, DFLASH, DSPARK), set(self.types) & {MTP, DFLASH, DSPARK}
        for holds, rule in (
            (set(self.types) <= set(known), f"--spec-type takes a comma list of {', '.join(known)}"),
            (len(models) < 2, "--spec-type takes one model drafter at most, with or without ngram-mod"),
            (self.draft_model or not models - {MTP}, "this --spec-type needs the drafter's file: add -md FILE"),
            (not self.draft_model or MTP not in models, "draft-mtp uses the model's own block; drop -md"),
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
        model = open_drafter(target, Path(self.draft_model))
        if set(self.types) & ({DFLASH, DSPARK} - {model.kind}):
            raise BonsaiError(f"{model.path} is a {model.kind} drafter; say so in --spec-type, or leave that out")
        return model


class Drafter(Protocol):
    """`history` is the whole sequence. Its last token, the anchor, has not been run yet."""

    cost: float  # of a round, in plain steps

    def reset(self, context: int) -> None: ...

    def observe(self, history: Sequence[int]) -> None:
        """Called every few hundred tokens, and at the end of a run."""

    def is_ready(self, history: Sequence[int]) -> bool:
        """Whether plain decoding should stop running ahead for it."""

    def draft(self, history: Sequence[int], limit: int) -> list[int]: ...


class Verifier(Protocol):
    def verify(
        self, tokens: Sequence[int], sampling: Sampling, with_logits: bool = False
    ) -> tuple[list[int], Floats | None]: ...


class DraftingModel(Protocol):
    def reset(self, context: int) -> None: ...

    def catch_up(self) -> None: ...

    def draft(self, anchor: int, count: int) -> list[int]: ...


class ModelDrafter:
    """A NumPy or GPU drafter behind the common interface."""

    cost = 2.0

    def __init__(self, model: DraftingModel, most: int) -> None:
        self.model, self.most = model, most

    def reset(self, context: int) -> None:
        self.model.reset(context)

    def observe(self, history: Sequence[int]) -> None:
        self.model.catch_up()

    def is_ready(self, history: Sequence[int]) -> bool:
        return True

    def draft(self, history: Sequence[int], limit: int) -> list[int]:
        return self.model.draft(history[-1], min(limit, self.most))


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
            self.credit, self.resume_at, self.pause = 1.0, length + self.pause, min(2 * self.pause, MAX_PAUSE)


class Speculator:
    """An engine that gives the same tokens as the one inside it. The first drafter with a draft wins."""

    def __init__(self, engine: Engine, verifier: Verifier, drafters: Sequence[Drafter]) -> None:
        self.engine, self.verifier, self.drafters, self.name = engine, verifier, drafters, engine.name
        self.drafted = self.accepted = 0

    def reset(self, context: int) -> None:
        self.engine.reset(context)
        for drafter in self.drafters:
            drafter.reset(context)
        self._history: list[int] = []
        self._paces = [Pace() for _ in self.drafters]
        self.drafted = self.accepted = 0

    def close(self) -> None:
        self.engine.close()

    def _active(self) -> list[tuple[Drafter, Pace]]:
        return [
            pair for pair in zip(self.drafters, self._paces, strict=True) if pair[1].resume_at <= len(self._history)
        ]

    def _observe(self) -> None:
        for drafter in self.drafters:
            drafter.observe(self._history)

    def _round(self, room: int, sampling: Sampling, on_logits: LogitsSink | None) -> Generator[int, None, bool]:
        """Returns whether any drafter had a draft."""
        history = self._history
        for drafter, pace in self._active() if room else ():
            if draft := drafter.draft(history, min(room, VERIFY_TOKENS - 1)):
                tokens, logits = self.verifier.verify([history[-1], *draft], sampling, on_logits is not None)
                self.drafted += len(draft)
                pace.record(len(tokens) - drafter.cost, len(history) + len(tokens))
                for index, token in enumerate(tokens):
                    if token < 0:
                        raise BonsaiError(NON_FINITE)
                    if on_logits and logits is not None:
                        on_logits(logits[index : index + 1])
                    history.append(token)
                    self.accepted += index + 1 < len(tokens)
                    yield token
                return True
        return False

    def run(
        self,
        prompt: Sequence[int],
        count: int,
        sampling: Sampling = GREEDY,
        on_logits: LogitsSink | None = None,
        progress: Progress = ignore,
        until: Until = never,
    ) -> Generator[int, None, None]:
        history = self._history

        def has_draft() -> bool:
            return any(drafter.is_ready(history) for drafter, _ in self._active())

        def plainly(tokens: Sequence[int], most: int, progress: Progress = ignore) -> Generator[int, None, None]:
            for token in self.engine.run(tokens, most, sampling, on_logits, progress, has_draft):
                history.append(token)
                yield token

        history += prompt
        end, observed = len(history) + count, len(history)
        try:
            yield from plainly(prompt, min(count, 1), progress)
            self._observe()
            while len(history) < end and not until():
                if len(history) - observed >= MAX_PAUSE // 2:
                    self._observe()
                    observed = len(history)
                if not (yield from self._round(end - len(history) - 1, sampling, on_logits)):
                    yield from plainly(history[-1:], min(end - len(history), MAX_PAUSE))
        finally:
            self._observe()
        if count:
            history.pop()  # the next run's prompt starts with it
