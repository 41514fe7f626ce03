"""The CPU engine: sequences in NumPy arrays, run by the reference."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from bonsai_run.cpu.drafter import ReferenceDrafter
from bonsai_run.cpu.reference import ROWS_AT_ONCE, Memory, Reference, attend
from bonsai_run.engine import (
    NO_TOKEN,
    STEP_ROWS,
    Fill,
    LogitsSink,
    Pick,
    Progress,
    Row,
    Sequence,
    Snapshot,
    Ticket,
    draft_flags,
    ignore,
)
from bonsai_run.errors import NotFiniteError
from bonsai_run.files.checkpoint import Checkpoint
from bonsai_run.files.drafter import DraftModel
from bonsai_run.files.packs import Bytes, Floats
from bonsai_run.kv import F16_KV, KvTypes
from bonsai_run.sampling import draw_token, masked, rank

TOKENS_AT_ONCE = 2048  # of a prompt


def _copy(targets: list[Floats], sources: list[Floats]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target[...] = source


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

    def attend(self, queries: Floats, keys: Floats, values: Floats, window: int = 0) -> Floats:
        keys, values = (np.pad(part, ((0, 0), (0, self._after), (0, 0))) for part in (keys, values))
        return attend(np.pad(queries, ((self._before, self._after), (0, 0), (0, 0))), keys, values)[self._real]


class CpuSequence(Sequence):
    def __init__(self, reference: Reference, drafter: DraftModel | None, context: int) -> None:
        super().__init__(context)
        self.reference, self._draft_model = reference, drafter
        self.memory = Memory(reference.config, context)
        self.drafter = drafter and ReferenceDrafter(drafter, reference, context)
        self.logits = np.zeros(0, np.float32)  # of its last token

    def _recurrent(self) -> list[Floats]:
        return self.memory.recurrent + ([self.drafter.last_state] if self.drafter else [])

    def _kv(self, start: int, end: int) -> list[Floats]:
        return [part[:, start:end] for part in self.memory.kv + (self.drafter.memory.kv if self.drafter else [])]

    def forward(self, reference: Reference, tokens: list[int], on_share: Callable[[float], None] = ignore) -> Floats:
        """Runs tokens at the end of the sequence, which the caller then appends."""
        tapped = {}
        position = len(self.tokens)
        taps = self._draft_model.taps if self._draft_model else ()

        def on_layer(layer: int, x: Floats) -> None:
            on_share(layer / len(self.memory.layers))
            if layer in taps:
                tapped[layer] = x

        reference.checkpoint.container.file.check_unchanged()
        x = reference.forward(self.memory, position, tokens, on_layer)
        if self.drafter:
            self.drafter.feed(position, tokens, np.hstack([tapped[layer] for layer in taps]))
        return x

    def grow(self, context: int) -> None:
        if context > self.context:
            larger = CpuSequence(self.reference, self._draft_model, context)
            length = len(self.tokens)
            _copy(larger._recurrent() + larger._kv(0, length), self._recurrent() + self._kv(0, length))
            self.context = context
            self.memory = larger.memory
            self.drafter = larger.drafter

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


def _own(sequence: Sequence) -> CpuSequence:
    assert isinstance(sequence, CpuSequence)
    return sequence


def _draw(row: Row, logits: Floats, history: list[int]) -> Pick:
    logits = masked(logits, row.mask()) if row.mask else logits
    token = draw_token(logits, history, row.draw.sampling)
    count = row.draw.logprobs
    return Pick(token, logprobs=() if count is None else rank(logits, token, count))


class CpuEngine:
    """It runs a step's rows one by one, which gains nothing: together they would round differently."""

    name = "cpu"
    width = STEP_ROWS
    depth = 1
    verifies = True
    grain = 1

    def __init__(self, checkpoint: Checkpoint, kv: KvTypes = F16_KV, drafter: DraftModel | None = None) -> None:
        self._reference, self._drafter = Reference(checkpoint, kv), drafter

    @property
    def arithmetic(self) -> str:
        """BLAS chooses its kernels by the processor, so a sample of its rounding stands for them."""
        x = np.sin(np.arange(ROWS_AT_ONCE * 1000, dtype=np.float32)).reshape(ROWS_AT_ONCE, -1)
        return f"NumPy {np.__version__} {zlib.crc32((np.exp(x) @ np.tanh(x).T).tobytes()):08x}"

    def fit(self, least: int, wanted: int) -> int:
        return wanted

    def open(self, context: int) -> CpuSequence:
        return CpuSequence(self._reference, self._drafter, context)

    def read(
        self, sequence: Sequence, tokens: list[int], on_logits: LogitsSink | None = None, progress: Progress = ignore
    ) -> None:
        def report(start: int, share: float) -> None:
            progress("reading the prompt", (start + share * min(TOKENS_AT_ONCE, len(tokens) - start)) / len(tokens))

        own = _own(sequence)
        own.check_room(len(tokens))
        for start in range(0, len(tokens), TOKENS_AT_ONCE):
            part = tokens[start : start + TOKENS_AT_ONCE]
            x = own.forward(_PromptReader(self._reference, len(own.tokens), len(part)), part, partial(report, start))
            own.tokens += part
            earlier = [x[:-1][at : at + ROWS_AT_ONCE] for at in range(0, len(x) - 1, ROWS_AT_ONCE)] if on_logits else []
            for rows in (*earlier, x[-1:]):  # the last always alone, for the same bits with or without the others
                if not np.isfinite(logits := self._reference.head(rows)).all():
                    raise NotFiniteError
                own.logits = logits[-1].copy()
                (on_logits or ignore)(logits)

    def mean_keys(self, sequence: Sequence) -> Floats:
        return np.stack([keys[:, : len(sequence.tokens)].mean(axis=1) for keys in _own(sequence).memory.kv[::2]])

    def pick(self, row: Row) -> Ticket:
        return lambda: [row.sequence.note_pick(_draw(row, _own(row.sequence).logits, row.sequence.tokens), row.draw)]

    def _run(self, row: Row, is_draft: bool) -> Pick | None:
        sequence, pick = _own(row.sequence), Pick(NO_TOKEN)
        if (token := sequence.input_of(row, is_draft)) != NO_TOKEN:
            logits = self._reference.head(sequence.forward(self._reference, [token]))[0]
            if np.isfinite(logits).all():
                pick = _draw(row, logits, [*sequence.tokens, token])
                pick = replace(pick, logits=logits) if row.draw.with_logits else pick
        return sequence.settle(token, pick, row.draw)

    def submit(self, rows: list[Row]) -> Ticket:
        for row in rows:
            row.sequence.place_row()
        return lambda: list(map(self._run, rows, draft_flags(rows)))

    def draft(self, sequence: Sequence, anchor: int, count: int) -> list[int]:
        drafter = _own(sequence).drafter
        assert drafter
        return drafter.draft(len(sequence.tokens), anchor, count)

    def close(self) -> None:
        pass
