"""The CPU engine: sequences in NumPy arrays, run by the reference."""

import zlib
from collections.abc import Iterator
from functools import partial
from typing import Self

import numpy as np

from bonsai_run import engine
from bonsai_run.cpu.drafter import ReferenceDrafter, likely_part
from bonsai_run.cpu.reference import ROWS_AT_ONCE, Memory, Reference, attend
from bonsai_run.cpu.sampler import masked, rank, sample_token
from bonsai_run.engine import NO_TOKEN, Fill, KvTypes, Passage, Row, Sampler, Sequence, Snapshot, ignore
from bonsai_run.errors import NotFiniteError
from bonsai_run.files.checkpoint import Checkpoint
from bonsai_run.files.drafter import DraftModel
from bonsai_run.files.packs import Bytes, Floats
from bonsai_run.options.sampling import Mask, Sampled, SampleParams


def _copy(destinations: list[Floats], sources: list[Floats]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination[...] = source


class _PromptReader(Reference):
    """Pads `count` tokens at `position` to whole blocks, because BLAS rounds by shape and place, and a prompt must
    give the same bits wherever it is cut."""

    def __init__(self, plain: Reference, position: int, count: int) -> None:
        super().__init__(plain.checkpoint, plain.kv)
        self._before = position % ROWS_AT_ONCE
        self._after = -(position + count) % ROWS_AT_ONCE
        self._real = slice(self._before, self._before + count)

    def project(self, x: Floats, name: str) -> Floats:
        return super().project(np.pad(x, ((self._before, self._after), (0, 0))), name)[self._real]

    def attend(self, layer: int, queries: Floats, keys: Floats, values: Floats) -> Floats:
        keys, values = (np.pad(part, ((0, 0), (0, self._after), (0, 0))) for part in (keys, values))
        return attend(np.pad(queries, ((self._before, self._after), (0, 0), (0, 0))), keys, values)[self._real]


class CpuSequence(Sequence):
    def __init__(self, reference: Reference, drafter: DraftModel | None, context: int) -> None:
        super().__init__(context)
        self.reference, self._draft_model = reference, drafter
        self.memory = Memory(reference.config, context)
        self.drafter = drafter and ReferenceDrafter(drafter, reference, context)

    def _recurrent(self) -> list[Floats]:
        return self.memory.recurrent + ([self.drafter.last_state] if self.drafter else [])

    def _kv(self, start: int, end: int) -> list[Floats]:
        return [part[:, start:end] for part in self.memory.kv + (self.drafter.memory.kv if self.drafter else [])]

    def forward(self, reference: Reference, tokens: list[int]) -> Floats:
        """Runs tokens at the end of the sequence, which the caller then appends."""
        inputs: dict[int, Floats] = {}
        position = len(self.tokens)
        reference.checkpoint.container.file.check_unchanged()
        x = reference.layers(
            self.memory, position, reference.embed(tokens), inputs.__setitem__ if self.drafter else ignore
        )
        if self.drafter:
            self.drafter.feed(position, tokens, np.hstack([inputs[layer] for layer in self.drafter.model.taps]))
        return x

    def resize(self, context: int) -> None:
        if context != self.context:
            resized = CpuSequence(self.reference, self._draft_model, context)
            length = len(self.tokens)
            _copy(resized._recurrent() + resized._kv(0, length), self._recurrent() + self._kv(0, length))
            self.context = context
            self.memory = resized.memory
            self.drafter = resized.drafter

    def clear(self) -> None:
        self.tokens, self.queued = [], 0
        for part in self._recurrent():
            part.fill(0)

    def snapshot(self) -> Snapshot:
        return Snapshot(len(self.tokens), [part.copy() for part in self._recurrent()])

    def restore(self, snapshot: Snapshot, source: Self) -> None:
        if source is not self:
            _copy(self._kv(0, snapshot.length), source._kv(0, snapshot.length))
        _copy(self._recurrent(), snapshot.state)
        self.tokens, self.queued = source.tokens[: snapshot.length], 0

    def save(self, snapshot: Snapshot, start: int = 0) -> Iterator[Bytes]:
        return (part.ravel().view(np.uint8) for part in self._kv(start, snapshot.length) + snapshot.state)

    def load(self, tokens: list[int], fill: Fill) -> None:
        self.check_room(len(tokens))
        for index, part in enumerate(self._kv(len(self.tokens), len(self.tokens) + len(tokens)) + self._recurrent()):
            fill(index, piece := np.empty(part.nbytes, np.uint8))
            part[...] = piece.view(np.float32).reshape(part.shape)
        self.tokens += tokens

    def close(self) -> None:
        self.memory, self.drafter = Memory(self.reference.config, 0), None


def _sample(logits: Floats, history: list[int], params: SampleParams, mask: Mask | None) -> Sampled:
    if not np.isfinite(logits).all():
        return Sampled(NO_TOKEN)
    allowed = logits if mask is None else masked(logits, mask)
    token = sample_token(allowed, history, params.sampling)
    return Sampled(token, logprobs=() if params.logprobs is None else rank(allowed, token, params.logprobs))


class CpuEngine(engine.Engine[CpuSequence]):
    """Runs a step's rows one by one, because together they would round differently."""

    name = "cpu"
    width = engine.STEP_ROWS
    depth = 1
    grain = 1
    prefill_tokens = 1024
    synchronize = close = ignore

    def __init__(self, checkpoint: Checkpoint, kv: KvTypes = KvTypes(), drafter: DraftModel | None = None) -> None:
        self._reference = Reference(checkpoint, kv)
        self._drafter = drafter
        self.max_drafts = drafter.max_drafts if drafter else 0

    @property
    def arithmetic(self) -> str:
        """BLAS chooses its kernels by the processor, so a sample of its rounding stands for them."""
        x = np.sin(np.arange(ROWS_AT_ONCE * 1000, dtype=np.float32)).reshape(ROWS_AT_ONCE, -1)
        return f"NumPy {np.__version__} {zlib.crc32((np.exp(x) @ np.tanh(x).T).tobytes()):08x}"

    def open(self, context: int) -> CpuSequence:
        return CpuSequence(self._reference, self._drafter, context)

    def _read(self, passage: Passage[CpuSequence]) -> Floats:
        """Returns the last token's logits."""
        sequence, tokens, on_logits = passage.sequence, passage.tokens, passage.on_logits
        sequence.check_room(len(tokens))
        x = sequence.forward(_PromptReader(self._reference, len(sequence.tokens), len(tokens)), tokens)
        sequence.tokens += tokens
        earlier = [x[:-1][at : at + ROWS_AT_ONCE] for at in range(0, len(x) - 1, ROWS_AT_ONCE)] if on_logits else []
        for part in (*earlier, x[-1:]):  # the last token goes alone, for the same bits with or without the others
            logits = self._reference.head(part)
            if on_logits and not np.isfinite(logits).all():
                raise NotFiniteError
            if on_logits:
                on_logits(logits.copy())
        return logits[0]  # type: ignore[no-any-return]

    def prefill(self, passages: list[Passage[CpuSequence]]) -> Sampler:
        read = [(own.sequence, self._read(own), own.params) for own in passages]

        def collect(masks: list[Mask | None]) -> list[Sampled | None]:
            return [
                sequence.note_sampled(_sample(logits, sequence.tokens, params, mask), params)
                for (sequence, logits, params), mask in zip(read, masks, strict=False)
                if params
            ]

        return lambda masks: partial(collect, masks)

    def _run(self, row: Row[CpuSequence], mask: Mask | None) -> Sampled | None:
        sequence, sampled = row.sequence, Sampled(NO_TOKEN)
        if (token := sequence.input_of(row)) != NO_TOKEN:
            logits = self._reference.head(sequence.forward(self._reference, [token]))[0]
            sampled = _sample(logits, [*sequence.tokens, token], row.params, mask)
            sampled = sampled._replace(logits=logits) if row.params.with_logits else sampled
        return sequence.settle(row, sampled)

    def forward(self, rows: list[Row[CpuSequence]]) -> Sampler:
        for row in rows:
            row.sequence.place_row()
        return lambda masks: lambda: list(map(self._run, rows, masks))

    def draft(self, sequence: CpuSequence, anchor: int, count: int, least: float = 0) -> list[int]:
        assert sequence.drafter
        drafts = sequence.drafter.draft(len(sequence.tokens), anchor, count)
        return likely_part(drafts, sequence.drafter.probabilities(anchor, drafts), least) if least else drafts

    def mean_keys(self, sequence: CpuSequence) -> Floats:
        return np.stack([keys[:, : len(sequence.tokens)].mean(axis=1) for keys in sequence.memory.kv[::2]])
