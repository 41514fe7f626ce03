"""The GPU engine: holds the weights, and turns rows into launches on one stream."""

import weakref
from collections.abc import Callable
from ctypes import sizeof
from functools import cached_property, lru_cache, partial
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from bonsai_run.engine import LogitsSink, Pick, Progress, Row, Sequence, Ticket, draft_flags, ignore
from bonsai_run.errors import BonsaiError, NoGpuError, NotFiniteError
from bonsai_run.files.packs import Floats
from bonsai_run.gpu import abi
from bonsai_run.gpu import fit as gpu_fit
from bonsai_run.gpu.drafter import GpuDrafter, Target
from bonsai_run.gpu.memory import Stream
from bonsai_run.gpu.plan import Plan
from bonsai_run.gpu.prefill import Prefill, measuring_launches
from bonsai_run.gpu.sequence import GpuSequence
from bonsai_run.gpu.step import Mailbox, OneRowStep, RowsStep, encode_draw, make_table, sampler, write_table
from bonsai_run.gpu.vram import SLACK_BYTES, Budget, Vram
from bonsai_run.gpu.weights import upload_model

if TYPE_CHECKING:
    from bonsai_run.gpu.driver import Device


def _own(sequence: Sequence) -> GpuSequence:
    assert isinstance(sequence, GpuSequence)
    return sequence


class GpuEngine:
    """Refuses a plan before any upload unless it fits with `least` tokens of context.

    `timed` steps read clocks. `meanwhile` runs during the upload.
    """

    depth = 4

    def __init__(
        self,
        device: "Device",
        plan: Plan,
        mega: bool,
        least: int = 0,
        progress: Progress = ignore,
        timed: bool = False,
        meanwhile: Callable[[], object] = ignore,
    ) -> None:
        self.device = device
        self.plan = plan
        self.name = "mega" if mega else "graph"
        self.geometry = geometry = gpu_fit.fit_geometry(plan, device.card)
        self._rows_geometry = gpu_fit.fit_rows_geometry(plan, device.card) if device.cooperative else None
        self.width = abi.STEP_ROWS if self._rows_geometry else 1
        self.verifies = plan.verifies
        if not device.cooperative and (mega or plan.verifies):
            raise BonsaiError("this GPU cannot launch cooperative kernels; use --graph, without speculation")
        if plan.verifies and not self._rows_geometry:
            raise NoGpuError(
                f"this card's {device.card.shared_bytes // 1024} KB of shared memory are too few for speculation"
            )
        self.grain = abi.DELTA_SPAN if plan.sequence.recurrent_bytes else 1
        self._budget = Budget(plan, device.card)
        self._sequences = weakref.WeakSet[GpuSequence]()
        self.stream = stream = Stream(device)
        self.close = weakref.finalize(self, stream.close)
        self.close.atexit = False
        try:
            self.fit(least, least)
            sizes = gpu_fit.step_sizes(plan, geometry) | gpu_fit.prefill_sizes(plan, device.card)
            sizes["table"] = sizeof(abi.Table)
            sizes |= {"timeline": 8 * abi.MARKS * device.card.multiprocessors * len(plan.ops)} if timed else {}
            self.buffers = buffers = stream.allocate_zeroed(sizes)
            stream.write(buffers["rope_turns"], plan.config.rope_turns())
            buffers |= upload_model(stream, plan, geometry, progress, meanwhile)
            stream.launch(*measuring_launches(plan, buffers))
            self._mailboxes = cycle([Mailbox(stream) for _ in range(self.depth)])
            self.one_row = OneRowStep(stream, plan, geometry, buffers, mega)
            shape = (plan, device.card, self.one_row.argument(), self.one_row.phases, buffers)
            self.prefill = lru_cache(16)(partial(Prefill, *shape))
            self.drafter = plan.drafter and GpuDrafter(stream, plan.drafter, Target(self.rows, plan.sequence))
        except BaseException:
            self.close()
            raise

    @cached_property
    def rows(self) -> RowsStep:
        assert self._rows_geometry
        return RowsStep(self.stream, self.plan, self._rows_geometry, self.buffers)

    @property
    def arithmetic(self) -> str:
        return self.device.arithmetic

    def fit(self, least: int, wanted: int) -> int:
        self.device.enter()
        return self._budget.context(self.stream.limit() + SLACK_BYTES, least, wanted)

    def vram(self) -> Vram:
        """What it holds now. The state includes snapshots."""
        weights, _, _, scratch = self._budget.empty
        cache = sum(sequence.cache.size for sequence in self._sequences if sequence.context)
        return Vram(weights, cache, max(0, self.stream.held + SLACK_BYTES - weights - scratch - cache), scratch)

    def open(self, context: int) -> GpuSequence:
        catch_up = self.drafter.catch_up if self.drafter else ignore
        self._sequences.add(sequence := GpuSequence(self.stream, self.plan.sequence, context, catch_up))
        return sequence

    def mean_keys(self, sequence: Sequence) -> Floats:
        own = _own(sequence)
        planes = (op.keys for op in self.plan.ops if op.keys)
        return np.stack([own.read_plane(plane, self.plan.kv.keys).mean(axis=1) for plane in planes])

    def _report_logits(self, count: int, on_logits: LogitsSink) -> None:
        padded = self.stream.read(self.buffers["wide"], np.float32, count * self.plan.handoffs["logits"] // 4)
        if not np.isfinite(logits := padded.reshape(count, -1)[:, : self.plan.config.vocabulary]).all():
            raise NotFiniteError
        on_logits(logits)

    def read(
        self, sequence: Sequence, tokens: list[int], on_logits: LogitsSink | None = None, progress: Progress = ignore
    ) -> None:
        own, stream = _own(sequence), self.stream
        own.check_room(len(tokens))
        self.device.enter()
        own.write_tokens(tokens)
        for done in range(0, len(tokens), abi.PREFILL_TOKENS):
            if done:
                stream.synchronize()  # a short queue keeps Ctrl-C quick
            progress("reading the prompt", done / len(tokens))
            if self.drafter:
                self.drafter.catch_up(own)
            part = tokens[done : done + abi.PREFILL_TOKENS]
            write_table(stream, self.buffers["table"], make_table([own.row(len(own.tokens))]))
            stream.launch(*(prefill := self.prefill(len(part))).body)
            own.tokens += part
            for first in range(0, len(part) if on_logits else 0, abi.FEW_TOKENS):
                stream.launch(*prefill.head(first, count := min(abi.FEW_TOKENS, len(part) - first)))
                self._report_logits(count, on_logits or ignore)
            self._last_head = partial(prefill.head, len(part) - 1, 1)

    @cached_property
    def _masks(self) -> np.ndarray:
        """One set is enough: making a mask waits for the picks before it."""
        size = 4 * abi.STEP_ROWS * abi.ceil_div(self.plan.config.vocabulary, 32)
        masks: np.ndarray = self.stream.own(self.device.allocate_pinned(size))
        return masks.view(np.uint32).reshape(abi.STEP_ROWS, -1)

    def _table(self, rows: list[Row], encoded: list[Any], mailbox: Mailbox) -> Any:
        draws = tuple(encode_draw(row.draw, self.plan.config.vocabulary) for row in rows)
        table = make_table(encoded, draws, mailbox.picks_address)
        table.logprobs = mailbox.logprobs_address
        if masked := sum(1 << index for index, row in enumerate(rows) if row.mask):
            table.masked, table.masks = masked, self._masks.ctypes.data
        return table

    def _fill_masks(self, rows: list[Row]) -> None:
        for index, row in enumerate(rows):
            if row.mask:
                self._masks[index] = row.mask()

    def pick(self, row: Row) -> Ticket:
        own = _own(row.sequence)
        mailbox = next(self._mailboxes)
        buffers = self.buffers
        self.stream.launch(*self._last_head())
        write_table(self.stream, buffers["table"], self._table([row], [own.row(len(own.tokens) - 1)], mailbox))
        self._fill_masks([row])
        self.stream.launch(sampler(buffers, self.plan.config.vocabulary, buffers["wide"]))
        mailbox.expect()
        return lambda: [own.note_pick(mailbox.collect([row], [None])[0], row.draw)]

    def submit(self, rows: list[Row]) -> Ticket:
        self.device.enter()
        are_drafts = draft_flags(rows)
        mailbox = next(self._mailboxes)
        encoded = []
        assert len(rows) <= self.width and (self.verifies or not any(are_drafts))
        for row, is_draft in zip(rows, are_drafts, strict=True):
            own = _own(row.sequence)
            run = 0 if is_draft else sum(other.sequence is row.sequence for other in rows)
            if self.drafter and run:
                self.drafter.keep_up(own)
            encoded.append(own.row(own.place_row(), abi.NO_TOKEN if row.token is None else row.token, run))
        step = self.one_row if len(rows) == 1 else self.rows
        step.forward(self._table(rows, encoded, mailbox), len(rows))
        self._fill_masks(rows)
        logits: list[Floats | None] = [  # before masks and penalties change them
            self.stream.read(step.logits(i), np.float32) if row.draw.with_logits else None for i, row in enumerate(rows)
        ]
        step.draw(rows)
        mailbox.expect()
        if any(are_drafts):
            self.rows.keep_drafts()  # while the host handles the picks

        def collect() -> list[Pick | None]:
            picks = mailbox.collect(rows, logits)
            return [
                row.sequence.settle(row.sequence.input_of(row, is_draft), pick, row.draw)
                for row, is_draft, pick in zip(rows, are_drafts, picks, strict=True)
            ]

        return collect

    def draft(self, sequence: Sequence, anchor: int, count: int) -> list[int]:
        assert self.drafter
        self.device.enter()
        return self.drafter.draft(_own(sequence), anchor, count)
