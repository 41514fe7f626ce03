"""What the CPU and the GPU both offer: sequences, prefill, and steps that take a row from each of some sequences."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from bonsai_run.files.packs import Bytes, Floats
from bonsai_run.options.sampling import Mask, Sampled, SampleParams

STEP_ROWS = 8  # that cost little more than one
WIDE_ROWS = 64  # the most that a step takes
PASSAGE_TOKENS = 64
MAX_HALTS = 8
NO_TOKEN = -1

LogitsSink = Callable[[Floats], None]  # takes [positions, vocabulary]
Progress = Callable[[str, float], None]  # takes what is going on and the share of it done
Fill = Callable[[int, Bytes], None]  # puts the saved piece of that number into the array; threads may call it


def ignore(*_: object) -> None:
    pass


class KvType(IntEnum):
    """The KV cache's types, as llama.cpp defines them. Each halves the bytes of a code."""

    F16 = 0
    Q8_0 = 1
    Q4_0 = 2

    def widths(self, head_size: int) -> tuple[int, ...]:
        """Bytes of a token in one head: its codes, and any scales."""
        codes = 2 * head_size >> self
        return (codes,) if self is KvType.F16 else (codes, 2 * head_size // KV_BLOCK)


class KvTypes(NamedTuple):
    keys: KvType = KvType.F16
    values: KvType = KvType.F16

    @classmethod
    def named(cls, keys: str, values: str) -> Self:
        return cls(KvType[keys.upper()], KvType[values.upper()])


KV_BLOCK = 32  # channels that share a scale
VALUE_ROTATION = 64  # quantised keys are rotated as whole heads, and values in runs of this


class Vram(NamedTuple):
    """Bytes on the GPU."""

    weights: int
    cache: int
    state: int
    scratch: int


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The part of a sequence that cannot rewind, as it was after `length` tokens."""

    length: int
    state: Any  # in the engine's own memory, for as long as this lives


class Sequence(ABC):
    """Tokens, and all that an engine remembers of them. While rows are queued, only `forward` and `resize` use it."""

    def __init__(self, context: int) -> None:
        self.context = context  # tokens that it has room for
        self.tokens: list[int] = []  # that have been run
        self.queued = 0  # rows whose tickets are still out
        self._next_token = NO_TOKEN  # what its last row sampled, unless that halts

    def place_row(self) -> int:
        """For an engine: counts one more row as queued, and returns its position."""
        self.check_room(self.queued + 1)
        self.queued += 1
        return len(self.tokens) + self.queued - 1

    def check_room(self, count: int) -> None:
        if len(self.tokens) + count > self.context:
            raise ValueError("the sequence would outgrow its context")

    def input_of(self, row: "Row[Self]") -> int:
        """For an engine: the token that its oldest queued row runs, or NO_TOKEN if that row is void."""
        if row.token is None or row.token == self._next_token:
            return self._next_token
        return NO_TOKEN if row.is_draft else row.token

    def settle(self, row: "Row[Self]", sampled: Sampled) -> Sampled | None:
        """For an engine: takes the result of its oldest queued row."""
        self.queued -= 1
        if (token := self.input_of(row)) == NO_TOKEN:
            self._next_token = NO_TOKEN
            return None
        self.tokens.append(token)
        return self.note_sampled(sampled, row.params)

    def note_sampled(self, sampled: Sampled, params: SampleParams) -> Sampled:
        self._next_token = NO_TOKEN if sampled.token in params.halts else sampled.token
        return sampled

    @abstractmethod
    def resize(self, context: int) -> None:
        """Leaves room for that many tokens, those that it has included. If that fails, the sequence is as it was."""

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


S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class Row(Generic[S]):
    """One token for a step to run."""

    sequence: S
    token: int | None  # None: whatever the sequence's last queued row samples
    params: SampleParams
    is_draft: bool = False  # follows its sequence's row in the same step, and is void unless that sampled this token


@dataclass(frozen=True)
class Passage(Generic[S]):
    """Tokens of a prompt, for a pass to read."""

    sequence: S
    tokens: list[int]
    params: SampleParams | None  # for the token that follows, or None if the prompt goes on
    on_logits: LogitsSink | None = None


# Waits for a step or a pass, and returns what each row or prompt sampled, or None for a void row.
# Tickets are called in order, once.
Ticket = Callable[[], list[Sampled | None]]
# Queues the sampling of the logits that an engine has just been asked for, with a mask for each row that is masked.
# Such rows need all earlier tickets collected first. It is good until the engine's next call.
Sampler = Callable[[list[Mask | None]], Ticket]


class Meter:
    """What `bench` reads off a device, beside the time. The CPU offers none of it."""

    bandwidth: float | None = None  # bytes a second when the device does nothing but read

    def start(self) -> None:
        pass

    def read(self, depth: int) -> dict[str, float | None]:
        """The power since `start`, the temperature and the VRAM in use, in a test at that depth."""
        return dict.fromkeys(("vram_bytes", "watts", "celsius"))

    def step_bytes(self, position: int) -> int | None:
        return None


class Engine(Protocol[S]):
    """Holds a model's weights. A token's logits are the same bits, whatever shares its step or its pass."""

    name: str
    width: int  # rows that a step can always take
    depth: int  # tickets that may be out
    grain: int  # a prompt gives the same bits however it is cut, if each cut is at a multiple of this
    prefill_tokens: int  # that a pass can always take
    max_drafts: int  # from one call of `draft`; 0 without a draft model
    gains_from_drafts: bool = False  # whether verifying some is quicker than decoding them

    @property
    def arithmetic(self) -> str:
        """Engines that agree in this give the same bits, and can load each other's saved sequences."""

    def fit(self, least: int, wanted: int) -> int:
        """The context of a sequence that is alone: `wanted`, or as much of it as memory allows."""
        return wanted

    def could_fit_more(self, least: int, wanted: int) -> bool:
        """Whether an engine opened for this context would store its weights more compactly, to make room."""
        return False

    def open(self, context: int) -> S: ...

    def widen(self, rows: int) -> int:
        """The width of the narrowest step that takes so many rows or, if memory is short, of the widest that fits."""
        return self.width

    def lengthen(self, tokens: int) -> int:
        """The most tokens that a pass may take. It makes room for these if memory is to spare."""
        return self.prefill_tokens

    def release(self, rows: int) -> bool:
        """Gives back the memory of long passes, or of steps that are wider than these rows need, if it has any."""
        return False

    def prefill(self, passages: list[Passage[S]]) -> Sampler:
        """Queues a pass, of a passage for each PASSAGE_TOKENS that it may take. Those with `params` come first."""

    def forward(self, rows: list[Row[S]]) -> Sampler:
        """Queues a step. It waits only if a row wants its logits."""

    def draft(self, sequence: S, anchor: int, count: int, least: float = 0) -> list[int]:
        """The draft model's guesses at what follows `anchor`, the token that the sequence runs next. They end before
        the first whose probability is below `least`."""

    def mean_keys(self, sequence: S) -> Floats:
        """Of those in its KV cache, as they lie there: [attention layer, KV head, channel]."""

    def vram(self) -> Vram | None:
        return None

    def meter(self) -> Meter:
        return Meter()

    def synchronize(self) -> None:
        """Waits for all that is queued."""

    def close(self) -> None: ...
