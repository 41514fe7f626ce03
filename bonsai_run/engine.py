"""What the CPU and the GPU both offer: sequences, and steps that take a row from each of some of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, Self

from bonsai_run.files.packs import Bytes, Floats
from bonsai_run.sampling import GREEDY, Logprobs, Mask, Sampling

STEP_ROWS = 8  # the most that one step takes
MAX_HALTS = 8
NO_TOKEN = -1

LogitsSink = Callable[[Floats], None]  # takes [positions, vocabulary]
Progress = Callable[[str, float], None]  # takes what is going on and the share of it done
Fill = Callable[[int, Bytes], None]  # puts the saved piece of that number into the array; threads may call it


def ignore(*_: object) -> None:
    pass


@dataclass(frozen=True)
class Draw:
    """How a token is picked from a row's logits."""

    sampling: Sampling = GREEDY
    halts: tuple[int, ...] = ()  # picks that void the rows queued behind them: recurrent state cannot rewind
    with_logits: bool = False
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the pick

    @property
    def is_argmax(self) -> bool:
        return self.sampling.temperature == 0 and not self.sampling.penalty_window and self.logprobs is None


@dataclass(frozen=True)
class Pick:
    token: int  # NO_TOKEN if the logits were not finite
    logits: Floats | None = None
    logprobs: Logprobs = ()


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The part of a sequence that cannot rewind, as it was after `length` tokens."""

    length: int
    state: Any  # in the engine's own memory, for as long as this lives


class Sequence(ABC):
    """Tokens, and all that an engine remembers of them. Only `submit` may use one that has rows queued."""

    def __init__(self, context: int) -> None:
        self.context = context  # tokens that it has room for
        self.tokens: list[int] = []  # that have been run
        self.queued = 0  # rows whose tickets are still out
        self._last_pick = NO_TOKEN

    def place_row(self) -> int:
        """For an engine: counts one more row as queued, and returns its position."""
        self.check_room(self.queued + 1)
        self.queued += 1
        return len(self.tokens) + self.queued - 1

    def check_room(self, count: int) -> None:
        if len(self.tokens) + count > self.context:
            raise ValueError("the sequence would outgrow its context")

    def input_of(self, row: "Row", is_draft: bool) -> int:
        """For an engine: the token that its oldest queued row runs, or NO_TOKEN if that row is void."""
        if row.token is None or row.token == self._last_pick:
            return self._last_pick
        return NO_TOKEN if is_draft else row.token

    def settle(self, token: int, pick: Pick, draw: Draw) -> Pick | None:
        """For an engine: takes the result of its oldest queued row, which ran `token`."""
        self.queued -= 1
        if token == NO_TOKEN:
            self._last_pick = NO_TOKEN
            return None
        self.tokens.append(token)
        return self.note_pick(pick, draw)

    def note_pick(self, pick: Pick, draw: Draw) -> Pick:
        self._last_pick = NO_TOKEN if pick.token in draw.halts else pick.token
        return pick

    @abstractmethod
    def grow(self, context: int) -> None:
        """Makes room for that many tokens. If that fails, the sequence is as it was."""

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def snapshot(self) -> Snapshot: ...

    @abstractmethod
    def restore(self, snapshot: Snapshot, source: Self) -> None:
        """Becomes what `source` was at the snapshot: a copy of it or, if it is this sequence, an earlier self."""

    @abstractmethod
    def save(self, snapshot: Snapshot, start: int = 0) -> Iterator[Bytes]:
        """What takes this sequence from `start` tokens to the snapshot, in pieces. Each lasts until the next."""

    @abstractmethod
    def load(self, tokens: list[int], fill: Fill) -> None:
        """Appends tokens without running them, from what `save` gave."""

    @abstractmethod
    def close(self) -> None: ...


@dataclass(frozen=True)
class Row:
    """One token for a step to run. A row that follows another of its sequence in one step is a draft, and is
    void unless the row before it picked that token."""

    sequence: Sequence
    token: int | None  # None: what the sequence's last queued row picks, if that step has no drafts for it
    draw: Draw
    mask: Callable[[], Mask] | None = None  # called while the step runs; it collects all earlier tickets first


def draft_flags(rows: list[Row]) -> list[bool]:
    return [index > 0 and row.sequence is rows[index - 1].sequence for index, row in enumerate(rows)]


# Waits for a step and returns a pick for each row, or None for a void one. Tickets are called in order, once.
Ticket = Callable[[], list[Pick | None]]


class Engine(Protocol):
    """Holds a model's weights. Whatever shares a step with a row, that row's logits are the same bits."""

    name: str
    width: int  # rows in a step
    depth: int  # tickets that may be out
    verifies: bool  # whether rows may be drafts
    grain: int  # a prompt gives the same bits however it is cut, if each cut is at a multiple of this

    @property
    def arithmetic(self) -> str:
        """Engines that agree in this give the same bits, and can load each other's saved sequences."""

    def fit(self, least: int, wanted: int) -> int:
        """The context of a sequence that is alone: `wanted`, or as much of it as memory allows."""

    def open(self, context: int) -> Sequence: ...

    def read(
        self, sequence: Sequence, tokens: list[int], on_logits: LogitsSink | None = None, progress: Progress = ignore
    ) -> None:
        """Runs a prompt, or more of one."""

    def mean_keys(self, sequence: Sequence) -> Floats:
        """Of those in its cache, as they lie there: [attention layer, KV head, channel]."""

    def pick(self, row: Row) -> Ticket:
        """Draws the token after those that were just read."""

    def submit(self, rows: list[Row]) -> Ticket:
        """Queues a step. It waits only if a row has a mask or wants its logits."""

    def draft(self, sequence: Sequence, anchor: int, count: int) -> list[int]:
        """The model drafter's guesses at what follows `anchor`, the token that the sequence runs next."""

    def close(self) -> None: ...
