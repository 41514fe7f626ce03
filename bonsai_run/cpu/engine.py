"""The CPU engine: sequences in NumPy arrays, run by the reference."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from bonsai_run.cpu.drafter import ReferenceDrafter, likely_part
from bonsai_run.cpu.reference import ROWS_AT_ONCE, Reference, SequenceState, attend
from bonsai_run.cpu.sampler import masked, rank, sample_token, score
from bonsai_run.engine import (
    NO_TOKEN,
    STEP_ROWS,
    DecodeRow,
    DraftRequest,
    Engine,
    KvTypes,
    LogitsSink,
    Mask,
    PendingStep,
    PieceReader,
    PrefillChunk,
    Sampled,
    SampleParams,
    ScoreQuery,
    Sequence,
    Snapshot,
    ignore,
)
from bonsai_run.errors import NotFiniteError
from bonsai_run.files.checkpoint import Checkpoint
from bonsai_run.files.drafter import DraftModel
from bonsai_run.files.packs import Bytes, Floats
from bonsai_run.timing import StepTimes


def _copy(destinations: list[Floats], sources: list[Floats]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination[...] = source


class _PaddedReference(Reference):
    """Runs `count` tokens from `position`, padded to whole blocks of rows.

    BLAS rounds by shape and place, and a prompt must give the same bits wherever it is cut.
    """

    def __init__(self, plain: Reference, position: int, count: int) -> None:
        super().__init__(plain.checkpoint, plain.kv)
        self._before = position % ROWS_AT_ONCE
        self._after = -(position + count) % ROWS_AT_ONCE
        self._real = slice(self._before, self._before + count)

    def project(self, x: Floats, name: str) -> Floats:
        padded = np.pad(x, ((self._before, self._after), (0, 0)))
        return super().project(padded, name)[self._real]

    def attend(self, layer: int, queries: Floats, keys: Floats, values: Floats) -> Floats:
        keys, values = (np.pad(part, ((0, 0), (0, self._after), (0, 0))) for part in (keys, values))
        padded = np.pad(queries, ((self._before, self._after), (0, 0), (0, 0)))
        return attend(padded, keys, values)[self._real]


class CpuSequence(Sequence):
    def __init__(self, reference: Reference, drafter: DraftModel | None, context: int) -> None:
        super().__init__(context)
        self.reference = reference
        self._draft_model = drafter
        self.state = SequenceState(reference.config, context)
        self.drafter = drafter and ReferenceDrafter(drafter, reference, context)

    def _recurrent(self) -> list[Floats]:
        return self.state.recurrent + ([self.drafter.last_hidden_state] if self.drafter else [])

    def _kv(self, start: int, end: int) -> list[Floats]:
        planes = self.state.kv + (self.drafter.state.kv if self.drafter else [])
        return [plane[:, start:end] for plane in planes]

    def forward(self, reference: Reference, tokens: list[int]) -> Floats:
        """Returns the residuals of tokens that follow the sequence's. The caller appends them."""
        inputs: dict[int, Floats] = {}
        position = len(self.tokens)
        reference.checkpoint.container.file.check_unchanged()
        on_layer = inputs.__setitem__ if self.drafter else ignore
        x = reference.layers(self.state, position, reference.embed(tokens), on_layer)
        if self.drafter:
            hidden_states = [inputs[layer] for layer in self.drafter.model.target_layers]
            self.drafter.feed(position, tokens, np.hstack(hidden_states))
        return x

    def resize(self, context: int) -> None:
        if context != self.context:
            resized = CpuSequence(self.reference, self._draft_model, context)
            length = len(self.tokens)
            _copy(
                resized._recurrent() + resized._kv(0, length),
                self._recurrent() + self._kv(0, length),
            )
            self.context = context
            self.state = resized.state
            self.drafter = resized.drafter

    def clear(self, context: int | None = None) -> None:
        self.tokens = []
        self.queued = 0
        self.resize(self.context if context is None else context)
        for part in self._recurrent():
            part.fill(0)

    def snapshot(self) -> Snapshot:
        return Snapshot(len(self.tokens), [part.copy() for part in self._recurrent()])

    def restore(self, snapshot: Snapshot, source: Self) -> None:
        if source is not self:
            _copy(self._kv(0, snapshot.length), source._kv(0, snapshot.length))
        _copy(self._recurrent(), snapshot.state)
        self.tokens = source.tokens[: snapshot.length]
        self.queued = 0

    def save(self, snapshot: Snapshot, start: int = 0) -> Iterator[Bytes]:
        parts = self._kv(start, snapshot.length) + snapshot.state
        return (part.ravel().view(np.uint8) for part in parts)

    def load(self, tokens: list[int], read_piece: PieceReader) -> None:
        self.check_room(len(tokens))
        start = len(self.tokens)
        for index, part in enumerate(self._kv(start, start + len(tokens)) + self._recurrent()):
            piece = np.empty(part.nbytes, np.uint8)
            read_piece(index, piece)
            part[...] = piece.view(np.float32).reshape(part.shape)
        self.tokens += tokens

    def close(self) -> None:
        self.state = SequenceState(self.reference.config, 0)
        self.drafter = None


def _sample(logits: Floats, history: list[int], params: SampleParams, mask: Mask | None) -> Sampled:
    if not np.isfinite(logits).all():
        return Sampled(NO_TOKEN)
    allowed = logits if mask is None else masked(logits, mask)
    token = sample_token(allowed, history, params.sampling)
    if params.logprobs is None:
        return Sampled(token)
    return Sampled(token, logprobs=rank(allowed, token, params.logprobs))


@dataclass
class _DeferredStep:
    """A pending step that does its work when it is collected, since the CPU has no queue."""

    finish: Callable[[list[Mask | None]], list[Sampled | None]]

    def sample(self, masks: list[Mask | None]) -> None:
        self._masks = masks

    def collect(self) -> list[Sampled | None]:
        return self.finish(self._masks)


class CpuEngine(Engine[CpuSequence]):
    """Runs a step's rows one by one, because together they would round differently."""

    name = "cpu"
    base_batch_rows = STEP_ROWS
    base_prefill_tokens = 1024
    max_pending_steps = 1
    alignment = 1
    synchronize = close = ignore

    def __init__(
        self, checkpoint: Checkpoint, kv: KvTypes = KvTypes(), drafter: DraftModel | None = None
    ) -> None:
        self._reference = Reference(checkpoint, kv)
        self._drafter = drafter
        self.times = StepTimes(is_on=False)
        self.max_drafts = drafter.max_drafts if drafter else 0

    @property
    def arithmetic(self) -> str:
        """Names NumPy's version and a sample of its rounding, which varies with the processor."""
        x = np.sin(np.arange(ROWS_AT_ONCE * 1000, dtype=np.float32)).reshape(ROWS_AT_ONCE, -1)
        return f"NumPy {np.__version__} {zlib.crc32((np.exp(x) @ np.tanh(x).T).tobytes()):08x}"

    def open_sequence(self, context: int) -> CpuSequence:
        return CpuSequence(self._reference, self._drafter, context)

    def _checked_head(self, residuals: Floats, on_logits: LogitsSink) -> Floats:
        logits = self._reference.head(residuals)
        if not np.isfinite(logits).all():
            raise NotFiniteError
        on_logits(logits.copy())
        return logits

    def _score(self, query: ScoreQuery, residuals: Floats, position: int) -> None:
        """Scores a chunk's residuals, the first of which is at that position."""
        for done in range(0, len(query.targets), ROWS_AT_ONCE):
            targets = query.targets[done : done + ROWS_AT_ONCE]
            first = query.first + done
            reference = _PaddedReference(self._reference, position + first, len(targets))
            logits = reference.head(residuals[first : first + len(targets)])
            query.results.extend(
                score(*row, query.likeliest) for row in zip(logits, targets, strict=True)
            )

    def _prefill_chunk(self, chunk: PrefillChunk[CpuSequence]) -> Floats:
        """Runs a prefill chunk, and returns its last token's logits."""
        sequence = chunk.sequence
        sequence.check_room(len(chunk.tokens))
        reference = _PaddedReference(self._reference, len(sequence.tokens), len(chunk.tokens))
        residuals = sequence.forward(reference, chunk.tokens)
        if chunk.query:
            self._score(chunk.query, residuals, len(sequence.tokens))
        sequence.tokens += chunk.tokens
        # The last token takes the head alone, so that its bits do not depend on `on_logits`.
        earlier, last = residuals[:-1], residuals[-1:]
        if not chunk.on_logits:
            return self._reference.head(last).ravel()
        for first in range(0, len(earlier), ROWS_AT_ONCE):
            self._checked_head(earlier[first : first + ROWS_AT_ONCE], chunk.on_logits)
        return self._checked_head(last, chunk.on_logits).ravel()

    def prefill(self, chunks: list[PrefillChunk[CpuSequence]]) -> PendingStep:
        last_logits = [self._prefill_chunk(chunk) for chunk in chunks]

        def finish(masks: list[Mask | None]) -> list[Sampled | None]:
            results: list[Sampled | None] = []
            for chunk, logits, mask in zip(chunks, last_logits, masks, strict=False):
                if chunk.params:
                    sampled = _sample(logits, chunk.sequence.tokens, chunk.params, mask)
                    chunk.sequence.note_sampled(sampled.token, chunk.params)
                    results.append(sampled)
                elif chunk.ends_unsampled:
                    results.append(None)
            return results

        return _DeferredStep(finish)

    def _decode_row(self, row: DecodeRow[CpuSequence], mask: Mask | None) -> Sampled | None:
        sequence = row.sequence
        token = sequence.input_token(row)
        if token == NO_TOKEN:
            return sequence.finish_row(row, Sampled(NO_TOKEN))
        logits = self._reference.head(sequence.forward(self._reference, [token]))[0]
        sampled = _sample(logits, [*sequence.tokens, token], row.params, mask)
        if row.params.with_logits:
            sampled = sampled._replace(logits=logits)
        return sequence.finish_row(row, sampled)

    def decode(self, rows: list[DecodeRow[CpuSequence]], depth: int = 0) -> PendingStep:
        for row in rows:
            row.sequence.queue_row()
        return _DeferredStep(lambda masks: list(map(self._decode_row, rows, masks)))

    def draft(self, sequence: CpuSequence, request: DraftRequest) -> list[int]:
        assert sequence.drafter
        anchor, count, min_probability, _ = request
        drafts = sequence.drafter.draft(len(sequence.tokens), anchor, count)
        if not min_probability:
            return drafts
        return likely_part(drafts, sequence.drafter.probabilities(anchor, drafts), min_probability)

    def mean_keys(self, sequence: CpuSequence) -> Floats:
        length = len(sequence.tokens)
        return np.stack([keys[:, :length].mean(axis=1) for keys in sequence.state.kv[::2]])
