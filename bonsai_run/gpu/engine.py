"""The GPU engine: holds the weights, and turns rows into launches on one stream."""

import weakref
from collections import Counter
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from bonsai_run.engine import LogitsSink, Meter, Passage, Progress, Row, Sampler, Ticket, Vram, ignore
from bonsai_run.errors import BonsaiError, NotFiniteError, OutOfMemoryError
from bonsai_run.files.packs import Floats
from bonsai_run.gpu import abi, encode, fit, wide
from bonsai_run.gpu.abi import Buffer
from bonsai_run.gpu.drafter import GpuDrafter
from bonsai_run.gpu.folding import choose_folded
from bonsai_run.gpu.mailbox import Mailboxes, in_tables
from bonsai_run.gpu.memory import Stream, carve
from bonsai_run.gpu.plan import Plan
from bonsai_run.gpu.prefill import Passes
from bonsai_run.gpu.sequence import GpuSequence, Sequences
from bonsai_run.gpu.step import OneRowStep, RowsStep, sample_launch, write_table
from bonsai_run.gpu.vram import HEADROOM_BYTES, SLACK_BYTES, VramUse, choose_plan, vram_needed
from bonsai_run.gpu.weights import upload_weights
from bonsai_run.gpu.wide import WideSteps
from bonsai_run.options.sampling import Mask, Sampled, SampleParams

if TYPE_CHECKING:
    from bonsai_run.gpu.driver import Device

_PLENTY_BYTES = 8 << 30


class GpuEngine:
    """Refuses a plan before any upload unless it fits with `least` tokens of context.

    Steps of 2 to STEP_ROWS rows are one cooperative kernel; without `multi_row` they are wide steps too.
    `timed` steps read clocks.
    """

    depth = 4
    prefill_tokens = abi.PREFILL_TOKENS

    def __init__(
        self,
        device: "Device",
        plan: Plan,
        mega: bool = True,
        multi_row: bool = True,
        least: int = 0,
        compact: str = "auto",
        progress: Progress = ignore,
        timed: bool = False,
    ) -> None:
        if mega and not device.cooperative:
            raise BonsaiError("this GPU cannot launch cooperative kernels; use `engine=graph`")
        self.device = device
        self.plan = plan
        self.name = "mega" if mega else "graph"
        self.geometry = geometry = fit.fit_geometry(plan, device.card)
        self._rows_geometry = fit.fit_rows_geometry(plan, device.card) if multi_row and device.cooperative else None
        self.width = abi.STEP_ROWS if self._rows_geometry else 1
        self.gains_from_drafts = self.width > 1
        self.grain = abi.DELTA_SPAN if plan.sequence.recurrent_bytes else 1
        self.max_drafts = plan.drafter.model.max_drafts if plan.drafter else 0
        self._compact = compact
        self._use = VramUse(plan, device.card)
        self._wide: WideSteps | None = None
        self._long: tuple[Passes, Buffer] | None = None
        self.stream = stream = Stream(device)
        self.close = weakref.finalize(self, stream.close)
        self.close.atexit = False
        try:
            self.fit(least, least)
            sizes = fit.step_sizes(plan, geometry) | fit.prefill_sizes(plan, device.card)
            sizes |= {"timeline": 8 * abi.MARKS * device.card.multiprocessors * len(plan.ops)} if timed else {}
            self.buffers = buffers = stream.allocate_zeroed(sizes)
            idle_in_steps = Buffer(buffers["wide"].address, sizes["wide"] + sizes["parts"])
            buffers |= carve(idle_in_steps, plan.log_sizes(abi.STEP_ROWS))
            stream.write(buffers["rope_turns"], plan.config.rope_turns())
            buffers |= upload_weights(stream, plan, geometry, progress)
            choose_folded(stream, plan, buffers)
            self._mailboxes = Mailboxes(stream, plan.config.vocabulary, self.depth)
            self._sequences = Sequences(stream, plan, buffers)
            self.one_row = OneRowStep(stream, plan, geometry, buffers, mega)
            self.passes = Passes(plan, device.card, buffers, abi.PREFILL_TOKENS)
            self.drafter = plan.drafter and GpuDrafter(plan.drafter, self.rows)
            if self.drafter:
                self._sequences.catch_up = self.drafter.catch_up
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

    def _free(self, wanted: int) -> int:
        """The VRAM that it could use, with what it holds."""
        return self.stream.limit(self._use.roomy(wanted) - SLACK_BYTES) + SLACK_BYTES

    def fit(self, least: int, wanted: int) -> int:
        return self._use.context(self._free(wanted), least, wanted)

    def could_fit_more(self, least: int, wanted: int) -> bool:
        if (free := self._free(wanted)) >= self._use.roomy(wanted):
            return False
        self.plan.checkpoint.container.file.check_unchanged()
        plan = choose_plan(self.plan, self.device.card, self._compact, free, least, wanted)
        needed = sum(vram_needed(plan, self.device.card, least))
        return needed <= free and needed < sum(vram_needed(self.plan, self.device.card, least))

    def vram(self) -> Vram:
        """What it holds now. The state includes snapshots."""
        weights, _, _, scratch = self._use.empty
        scratch += (self._wide.memory.size if self._wide else 0) + (self._long[1].size if self._long else 0)
        kv = sum(sequence.kv.size for sequence in self._sequences.open.copy())
        return Vram(weights, kv, max(0, self.stream.held + SLACK_BYTES - weights - scratch - kv), scratch)

    def meter(self) -> Meter:
        from bonsai_run.gpu.meter import GpuMeter

        return GpuMeter(self.stream, self.plan)

    def synchronize(self) -> None:
        self.stream.synchronize()

    def open(self, context: int) -> GpuSequence:
        return GpuSequence(self._sequences, context)

    def mean_keys(self, sequence: GpuSequence) -> Floats:
        planes = (op.keys for op in self.plan.ops if op.keys)
        return np.stack([sequence.read_plane(plane, self.plan.kv.keys).mean(axis=1) for plane in planes])

    def widen(self, rows: int) -> int:
        if rows <= self.width:
            return self.width
        width = wide.width_for(rows)
        if width <= (self._wide.rows if self._wide else 0):
            return width
        # Widening again captures its graphs again, so a card with plenty of room takes the widest at once.
        for size, headroom in ((abi.WIDE_ROWS, _PLENTY_BYTES), (width, HEADROOM_BYTES)):
            with suppress(OutOfMemoryError):
                wider = WideSteps(self.stream, self.plan, self.geometry, self.buffers, size, headroom)
                self._narrow()
                self._wide = wider
                return width
        return self.widen(width // 2) if width > wide.WIDTHS[0] else self.width

    def _narrow(self) -> None:
        if self._wide:
            self._wide.close()
        self._wide = None

    def lengthen(self, tokens: int) -> int:
        if self.drafter:  # whose taps last for one short pass
            return self.prefill_tokens
        if tokens > self.prefill_tokens and not self._long:
            sizes = fit.pass_sizes(self.plan, self.device.card, abi.LONG_PASS_TOKENS)
            with suppress(OutOfMemoryError):
                memory = self.stream.allocate(fit.lay_out(sizes)[1], HEADROOM_BYTES)
                buffers = self.buffers | carve(memory, sizes)
                self._long = Passes(self.plan, self.device.card, buffers, abi.LONG_PASS_TOKENS), memory
        return self._long[0].tokens if self._long else self.prefill_tokens

    def release(self, rows: int) -> bool:
        if self._long:
            self.stream.free(self._long[1])
            self._long = None
        elif self._wide and self._wide.rows > (wide.width_for(rows) if rows > self.width else 0):
            self._narrow()
        else:
            return False
        return True

    def _send_logits(self, passes: Passes, span: range, on_logits: LogitsSink) -> None:
        for first in span[:: abi.FEW_TOKENS]:
            count = min(abi.FEW_TOKENS, span.stop - first)
            self.stream.launch(*passes.head(first, count))
            padded = self.stream.read(passes.buffers["wide"], np.float32, count * self.plan.handoffs["logits"] // 4)
            if not np.isfinite(logits := padded.reshape(count, -1)[:, : self.plan.config.vocabulary]).all():
                raise NotFiniteError
            on_logits(logits)

    def prefill(self, passages: list[Passage[GpuSequence]]) -> Sampler:
        self.device.enter()
        passes, rows = self._long[0] if self._long else self.passes, []
        for own in passages:
            own.sequence.check_room(len(own.tokens))
            own.sequence.settle_state()
            own.sequence.write_tokens(own.tokens)
            self._sequences.catch_up(own.sequence)
            rows.append(own.sequence.row(len(own.sequence.tokens), run=len(own.tokens)))
        write_table(self.stream, self.buffers["table"], *map(encode.table, in_tables(rows)))
        ends = list(accumulate(len(own.tokens) for own in passages))
        self.stream.launch(*passes.body(ends[-1], len(passages)))
        for own, end in zip(passages, ends, strict=True):
            own.sequence.tokens += own.tokens
            if own.on_logits:
                self._send_logits(passes, range(end - len(own.tokens), end), own.on_logits)

        def sample(masks: list[Mask | None]) -> Ticket:
            ended = [(own.sequence, own.params) for own in passages if own.params]
            if len(ended) == 1:
                self.stream.launch(*passes.head(ends[0] - 1, 1))
            elif ended:
                self.stream.launch(*passes.head(abi.LAST_TOKENS, len(ended), len(ended)))
            return self.sample_prompts(passes.buffers["wide"], ended, masks)

        return sample

    def sample_prompts(
        self, logits: Buffer, ended: list[tuple[GpuSequence, SampleParams]], masks: list[Mask | None]
    ) -> Ticket:
        """Samples each sequence's next token from its row of the logits."""
        mailbox, params = self._mailboxes.take(), [own for _, own in ended]
        stride, vocabulary = self.plan.handoffs["logits"], self.plan.config.vocabulary
        rows = [sequence.row(len(sequence.tokens) - 1) for sequence, _ in ended]
        self._mailboxes.fill_masks(masks)
        for index, table in enumerate(self._mailboxes.tables(mailbox, rows, params)):
            own = logits.part(index * abi.STEP_ROWS * stride)
            write_table(self.stream, self.buffers["table"], table)
            self.stream.launch(sample_launch(self.buffers, vocabulary, own, table.rows.sequences, stride=stride))
        mailbox.expect()

        def collect() -> list[Sampled | None]:
            results = zip(ended, mailbox.collect(params, [None] * len(params)), strict=True)
            return [sequence.note_sampled(sampled, own) for (sequence, own), sampled in results]

        return collect

    def forward(self, rows: list[Row[GpuSequence]]) -> Sampler:
        self.device.enter()
        mailbox, params, encoded = self._mailboxes.take(), [row.params for row in rows], []
        runs, is_wide = Counter(row.sequence for row in rows), len(rows) > self.width
        for row in rows:
            sequence, run = row.sequence, 0 if row.is_draft else runs[row.sequence]
            if self.drafter and run:
                self.drafter.keep_up(sequence)
            if not (defers := is_wide and run == 1):
                sequence.settle_state()
            position, token = sequence.place_row(), abi.NO_TOKEN if row.token is None else row.token
            encoded.append(sequence.row(position, token, run, sequence.defer(position) if defers else 0))
        step = self._wide if is_wide else self.one_row if len(rows) == 1 else self.rows
        assert step, "`widen` comes first"
        step.forward(self._mailboxes.tables(mailbox, encoded, params), len(rows))
        logits: list[Floats | None] = [  # before masks and penalties change them
            self.stream.read(step.logits(i), np.float32) if own.with_logits else None for i, own in enumerate(params)
        ]

        def collect() -> list[Sampled | None]:
            results = mailbox.collect(params, logits)
            return [row.sequence.settle(row, own) for row, own in zip(rows, results, strict=True)]

        def sample(masks: list[Mask | None]) -> Ticket:
            self._mailboxes.fill_masks(masks)
            step.sample(params)
            mailbox.expect()
            if len(runs) < len(rows) and not isinstance(step, OneRowStep):
                step.keep_drafts(len(rows))  # while the host handles the tokens
            return collect

        return sample

    def draft(self, sequence: GpuSequence, anchor: int, count: int, least: float = 0) -> list[int]:
        assert self.drafter
        self.device.enter()
        return self.drafter.draft(sequence, anchor, count, least)
