"""The interface of the CPU and GPU engines: sequences, prefill passes and decode steps."""

from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from bonsai_run.files.packs import Bytes, Floats
from bonsai_run.options.sampling import GREEDY, Sampling
from bonsai_run.timing import StepTimes

STEP_ROWS = 8  # A step of up to this many rows costs little more than a step of one.
WIDE_ROWS = 64  # No step takes more rows than this.
TOKENS_PER_PREFILL_CHUNK = 64  # A pass takes one prefill chunk for each 64 tokens of its capacity.
MAX_STOP_TOKENS = 8
NO_TOKEN = -1
UNSEEN_DRAFT = -2  # In a row, it stands for the sequence's queued draft for that position.
KV_BLOCK = 32  # In a quantised KV cache, this many channels share a scale.
VALUE_ROTATION = 64  # Quantised values are rotated in blocks of this size, and keys as whole heads.

Mask = NDArray[np.uint32]  # A bit for each token that is allowed, with the lowest token first.
TokenLogprobs = tuple[tuple[int, float], ...]  # The sampled token, then the likeliest ones.
LogitsSink = Callable[[Floats], None]  # Takes logits as [position, token].
Progress = Callable[[str, float], None]  # Takes an activity and the fraction of it that is done.
PieceReader = Callable[[int, Bytes], None]  # Fills an array with the saved piece of that number.


def ignore(*_: object) -> None:
    """Does nothing. It is the default for callbacks."""


class MaskSource(Protocol):
    """What a row's mask will come from."""

    def compute_with(self, others: list[Self]) -> None:
        """Works out this mask and the others on several cores, ahead of their being asked for."""


class KvType(IntEnum):
    """A type of KV cache, as llama.cpp defines it. Each has half the bits of the one before."""

    F16 = 0
    Q8_0 = 1
    Q4_0 = 2

    def widths(self, head_size: int) -> tuple[int, ...]:
        """Returns the bytes that one token takes in one head: its codes, then any scales."""
        code_bytes = 2 * head_size >> self
        if self is KvType.F16:
            return (code_bytes,)
        return code_bytes, 2 * head_size // KV_BLOCK


class KvTypes(NamedTuple):
    keys: KvType = KvType.F16
    values: KvType = KvType.F16

    @classmethod
    def named(cls, keys: str, values: str) -> Self:
        return cls(KvType[keys.upper()], KvType[values.upper()])


class Vram(NamedTuple):
    """Bytes on the GPU, by what they hold."""

    weights: int
    cache: int
    state: int
    scratch: int


class ContextNeed(NamedTuple):
    """The tokens of context that a sequence needs."""

    least: int  # With less room than this, the request is refused.
    wanted: int  # It gets as much of this as memory allows.
    sequences: int = 1  # How many sequences a job would like to run at once.
    likely_prompt: int = 0  # A guess at the length of a prompt that is not tokenised yet.
    rules_out_drafter: bool = False  # If set, an optional drafter is not loaded.

    @classmethod
    def exactly(cls, context: int) -> Self:
        return cls(context, context)


@dataclass(frozen=True, eq=False)  # A cache is asked for each row, and hashing fields is slow.
class SampleParams:
    """How a row's logits become a token, and what comes back beside the token."""

    sampling: Sampling = GREEDY
    # Recurrent state cannot rewind, so the rows that are queued behind one of these are void.
    stop_tokens: tuple[int, ...] = ()
    with_logits: bool = False
    logprobs: int | None = None  # How many of the likeliest tokens to report.
    is_masked: bool = False

    @property
    def uses_raw_logits(self) -> bool:
        """True if no mask, penalty or report of logprobs needs a pass over the whole vocabulary."""
        return self.logprobs is None and not self.is_masked and not self.sampling.penalty_window

    @property
    def is_argmax(self) -> bool:
        return self.uses_raw_logits and self.sampling.temperature == 0


ARGMAX = SampleParams()


class Sampled(NamedTuple):
    """What one row gave."""

    token: int  # It is NO_TOKEN if the logits were not finite.
    logits: Floats | None = None
    logprobs: TokenLogprobs = ()


class Scores(NamedTuple):
    """What the model's logits at one position say of the next token. They are NaN if those are."""

    logprobs: tuple[float, ...]  # One for each target.
    likeliest: TokenLogprobs


class ScoreQuery(NamedTuple):
    """Asks a prefill chunk for scores, which go into `results` when its pass is collected."""

    first: int  # The index in the chunk of the first token after which targets are scored.
    targets: list[tuple[int, ...]]  # For that token and each later one.
    likeliest: int  # How many of the likeliest tokens to report.
    results: list[Scores]


@dataclass(frozen=True)
class Probe:
    """Asks for the scores of given tokens in place of sampling. It always goes through prefill."""

    first: int  # The position of the first token after which targets are scored.
    targets: list[tuple[int, ...]]  # For that position and each later one.
    branch: list[int] = field(default_factory=list)  # These run behind the history, and are undone.
    likeliest: int = 0
    then_samples: bool = False  # If set, the token after the history is sampled too.
    shows_logits: bool = False  # If set, the branch's logits go to the task's sink.


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The part of a sequence that cannot rewind, as it was after `length` tokens."""

    length: int
    state: Any  # It lies in the engine's memory, which is freed with the snapshot.


class Sequence(ABC):
    """Tokens, with their KV cache and recurrent state.

    While rows of a sequence are queued, only `Engine.decode` and `resize` may use it.
    """

    def __init__(self, context: int) -> None:
        self.context = context  # How many tokens there is room for.
        self.tokens: list[int] = []  # The tokens that have been run.
        self.queued = 0  # Rows in steps that have not been collected yet.
        self._next_token = NO_TOKEN  # What the last row sampled, unless that was a stop token.
        self._mark: Snapshot | None = None

    @property
    def shared_length(self) -> int:
        """How many of its first tokens lie in memory that other sequences may read too."""
        return 0

    @property
    def sharing_key(self) -> int:
        """Names that memory, or is 0. A step is quickest if rows with one key are neighbours."""
        return 0

    # Engines keep the books with the next five methods.

    def check_room(self, count: int) -> None:
        if len(self.tokens) + count > self.context:
            raise ValueError("the sequence would outgrow its context")

    def queue_row(self) -> int:
        """Counts one more row as queued, and returns that row's position."""
        self.check_room(self.queued + 1)
        self.queued += 1
        return len(self.tokens) + self.queued - 1

    def input_token(self, row: "DecodeRow[Self]") -> int:
        """Returns the token that the oldest queued row runs, or NO_TOKEN if that row is void."""
        if row.token is None or row.token == self._next_token:
            return self._next_token
        return NO_TOKEN if row.is_draft else row.token

    def finish_row(self, row: "DecodeRow[Self]", sampled: Sampled) -> Sampled | None:
        """Records the result of the oldest queued row, and returns it unless the row was void."""
        self.queued -= 1
        token = self.input_token(row)
        if token == NO_TOKEN:
            self._next_token = NO_TOKEN
            return None
        self.tokens.append(token)
        self.note_sampled(sampled.token, row.params)
        return sampled

    def note_sampled(self, token: int, params: SampleParams) -> None:
        self._next_token = NO_TOKEN if token in params.stop_tokens else token

    @abstractmethod
    def resize(self, context: int) -> None:
        """Makes room for `context` tokens in all. If that fails, the sequence is unchanged."""

    @abstractmethod
    def clear(self, context: int | None = None) -> None:
        """Forgets all tokens, and takes a new context if one is given.

        If that raises OutOfMemoryError, the sequence is left empty, with no room.
        """

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """Copies the recurrent state, so that `restore` can return to the present length."""

    @abstractmethod
    def restore(self, snapshot: Snapshot, source: Self) -> None:
        """Makes this sequence what `source` was at the snapshot. `source` may be this sequence."""

    def continue_from(self, snapshot: Snapshot, source: Self, context: int) -> None:
        """Does as `restore`, with room for `context` tokens. It may share the source's memory.

        If that raises OutOfMemoryError, `source` is unchanged, and any other sequence is empty.
        """
        if source is not self:
            self.clear(context)
        self.restore(snapshot, source)
        self.resize(context)

    def mark(self) -> None:
        """Remembers the present length, for `rewind`."""
        self._mark = self.snapshot()

    def rewind(self) -> None:
        assert self._mark
        self.restore(self._mark, self)

    @abstractmethod
    def save(self, snapshot: Snapshot, start: int = 0) -> Iterator[Bytes]:
        """Yields the KV cache from token `start` to the snapshot, and then the snapshot's state.

        Each piece is valid only until the next is yielded.
        """

    def without_drafter(self, pieces: list[Bytes], positions: int) -> list[Bytes]:
        """Returns those pieces of a `save` of that many positions that are not a drafter's."""
        return pieces

    @abstractmethod
    def load(self, tokens: list[int], read_piece: PieceReader) -> None:
        """Appends tokens without running them, from the pieces that `save` gave.

        Several threads may call `read_piece` at once.
        """

    @abstractmethod
    def close(self) -> None:
        """Frees the sequence's memory."""


S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class DecodeRow(Generic[S]):
    """One token for a decode step to run."""

    sequence: S
    token: int | None  # None stands for whatever the sequence's last queued row samples.
    params: SampleParams
    # A draft follows a row of its sequence in the same step. It is void unless that row samples it.
    is_draft: bool = False


@dataclass(frozen=True)
class PrefillChunk(Generic[S]):
    """Tokens of one prompt, for a prefill pass to run."""

    sequence: S
    tokens: list[int]
    params: SampleParams | None  # For the token that follows, or None if the prompt goes on.
    on_logits: LogitsSink | None = None
    query: ScoreQuery | None = None
    ends_unsampled: bool = False  # If set, its result is None, which tells that the pass has ended.


class PendingStep(Protocol):
    """A decode step or prefill pass that is queued. Call `sample` once, and then `collect` once.

    Sampling is queued apart, so that the host can compute masks while the device computes logits.
    """

    def sample(self, masks: list[Mask | None]) -> None:
        """Queues the sampling. It must come before the engine's next step or pass.

        `masks` has an entry for each row, or for each prompt that ends in the pass. If any entry
        is a mask, all earlier steps must have been collected.
        """

    def collect(self) -> list[Sampled | None]:
        """Waits for the step, and returns each row's result, or None for a void row.

        Steps are collected in the order in which they were queued.
        """


class DraftRequest(NamedTuple):
    """What a draft model is asked for."""

    anchor: int  # The sequence's next token.
    length: int
    min_probability: float = 0  # The drafts end before the first one that is less likely.
    uses_short_head: bool = False  # See `Engine.add_to_short_head`.


class QueuedDrafts(abc.Sequence[int]):
    """Drafts that the device may still be working on. Looking at one waits for them.

    The next step can verify them unseen, so that the device need not wait for the host.
    """

    def __init__(self, count: int, wait: Callable[[], list[int]]) -> None:
        self._count = count
        self.wait = cache(wait)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self.wait()[index]


Drafts = list[int] | QueuedDrafts


class Meter:
    """What `bench` reads off a device, beside the time. The CPU offers none of it."""

    bandwidth: float | None = None  # Bytes a second, when the device does nothing but read.

    def start(self) -> None:
        """Begins measuring power."""

    def read(self, depth: int) -> dict[str, float | None]:
        """Returns the power since `start`, the temperature and the VRAM in use.

        `depth` is the number of tokens that the test put into the context first.
        """
        return dict.fromkeys(("vram_bytes", "watts", "celsius"))

    def step_bytes(self, position: int) -> int | None:
        """Returns the bytes that a step of one row at that position moves through memory."""
        return None

    def round_bytes(self, position: int, drafts: int, uses_short_head: bool) -> int | None:
        """Returns the same for a round of the draft model's drafts."""
        return None


class Engine(Protocol[S]):
    """Holds a model's weights, and runs prefill passes and decode steps on them.

    A token's logits have the same bits, whatever else shares its step or its pass.
    """

    name: str
    base_batch_rows: int  # A step can take this many rows without `reserve_batch`.
    base_prefill_tokens: int  # A pass can take this many tokens without `reserve_prefill`.
    max_pending_steps: int  # This many steps may be queued before one is collected.
    alignment: int  # A prompt keeps its bits if it is cut only at multiples of this.
    max_drafts: int  # The most tokens that one call of `draft` gives, or 0 without a draft model.
    has_short_head: bool = False
    times: StepTimes  # What its steps have taken so far.
    given_up: str = ""  # Tells the user what the engine did without to save VRAM, and why.
    gains_from_drafts: bool = False  # True if verifying tokens is quicker than decoding them.

    @property
    def arithmetic(self) -> str:
        """Names all that decides the engine's bits. Equal engines can load each other's state."""

    @property
    def max_prefill_tokens(self) -> int:
        """The most tokens that a pass can take with the memory that is reserved now."""
        return self.base_prefill_tokens

    def fit_context(self, need: ContextNeed) -> int:
        """Returns the context that a lone sequence can have, or raises OutOfMemoryError.

        To reach it, the weights may have to be loaded again without an optional drafter.
        """
        return need.wanted

    def context_before_reload(self, context: int) -> int:
        """Returns how much of a context from `fit_context` fits beside the present weights."""
        return context

    def would_reload_smaller(self, need: ContextNeed) -> bool:
        """Returns whether loading again for this need would make room by storing less in VRAM."""
        return False

    def would_reload_faster(self, need: ContextNeed) -> bool:
        """Returns whether loading again for this need would bring back speed that was given up."""
        return False

    def open_sequence(self, context: int) -> S:
        """Allocates an empty sequence, or raises OutOfMemoryError."""

    def reserve_batch(self, rows: int) -> int:
        """Allocates what a step of `rows` rows needs, and returns how many rows that step takes.

        Steps come in a few sizes, so the result may be larger. If memory is short, it is smaller.
        """
        return self.base_batch_rows

    def reserve_prefill(self, tokens: int) -> None:
        """Allocates what a pass of that many tokens needs, if there is memory to spare."""
        return

    def release_batch(self, rows: int) -> bool:
        """Frees the buffers of steps wider than `rows` rows need. Returns whether it had any."""
        return False

    def release_prefill(self) -> bool:
        """Frees what `reserve_prefill` allocated, and returns whether there was anything."""
        return False

    def prefill(self, chunks: list[PrefillChunk[S]]) -> PendingStep:
        """Queues a prefill pass. Sampled chunks must come first, and then unsampled ends."""

    def decode(self, rows: list[DecodeRow[S]], depth: int = 0) -> PendingStep:
        """Queues a decode step. The call waits for the device only if a row wants its logits.

        If the step is timed, its time is filed under `depth`.
        """

    def draft(self, sequence: S, request: DraftRequest) -> Drafts:
        """Returns the draft model's guesses at what follows the anchor."""

    def add_to_short_head(self, tokens: list[int]) -> list[bool]:
        """Makes the short head hold these tokens, and returns for each whether it had lacked that.

        A short head has only the likelier tokens, so it is cheaper, but cannot draft the others.
        """
        return [False] * len(tokens)

    def mean_keys(self, sequence: S) -> Floats:
        """Returns the mean of the keys in the KV cache, as [attention layer, KV head, channel]."""

    def vram(self) -> Vram | None:
        """Returns what the engine holds on the GPU now."""
        return None

    def meter(self) -> Meter:
        return Meter()

    def synchronize(self) -> None:
        """Waits for all queued work."""

    def close(self) -> None:
        """Frees the weights and all sequences."""
