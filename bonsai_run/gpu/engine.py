"""The GPU engine. It holds the weights, and turns passes and steps into launches on one stream."""

import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, cycle, pairwise, starmap
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bonsai_run.engine import (
    UNSEEN_DRAFT,
    ContextNeed,
    DecodeRow,
    DraftRequest,
    Drafts,
    Engine,
    LogitsSink,
    Meter,
    PendingStep,
    PrefillChunk,
    Progress,
    Vram,
    ignore,
)
from bonsai_run.errors import BonsaiError, NotFiniteError, OutOfMemoryError
from bonsai_run.eviction import Eviction
from bonsai_run.files.packs import Floats
from bonsai_run.gpu import abi, encode, fit
from bonsai_run.gpu.abi import Buffer, Buffers, Launch
from bonsai_run.gpu.drafter import GpuDrafter, load_drafter
from bonsai_run.gpu.folding import choose_folded
from bonsai_run.gpu.mailbox import Mailboxes, in_tables
from bonsai_run.gpu.memory import Stream, carve
from bonsai_run.gpu.ops import Handoff
from bonsai_run.gpu.pending import PendingDecode, PendingPrefill, with_drafts_seen
from bonsai_run.gpu.plan import Plan
from bonsai_run.gpu.prefill import Passes
from bonsai_run.gpu.scores import ScoreBoard
from bonsai_run.gpu.sequence import GpuSequence, Sequences
from bonsai_run.gpu.step import OneRowStep, RowsStep, StepForm, write_tables
from bonsai_run.gpu.timer import StepTimer
from bonsai_run.gpu.vram import HEADROOM_BYTES, SLACK_BYTES, PlanChooser, VramUse, vram_needed
from bonsai_run.gpu.weights import upload_weights
from bonsai_run.gpu.wide import WideSteps
from bonsai_run.timing import StepKind, StepTimes, Work

if TYPE_CHECKING:
    from bonsai_run.gpu.driver import Device

_PLENTY_BYTES = 8 << 30
_MUCH_SHARED_TOKENS = 512  # Fewer keys stay in L2 from one row to the next.
_MUCH_SHARED_FRACTION = 0.25  # The kernel that shares is the slower one for all other keys.


class _LongPasses(NamedTuple):
    passes: Passes
    memory: Buffer


def _keys_in_common(first: GpuSequence, second: GpuSequence) -> int:
    """Returns how many positions two rows read from the same memory. Drafts share them all."""
    if first is second:
        return len(first.tokens)
    if first.sharing_key != second.sharing_key:
        return 0
    return second.cache.prefix_length or first.cache.prefix_length


def _shares_much(rows: list[DecodeRow[GpuSequence]]) -> bool:
    """Returns whether a step gains from reading keys once for neighbouring rows."""
    sequences = [row.sequence for row in rows]
    repeated = sum(starmap(_keys_in_common, pairwise(sequences)))
    if repeated < _MUCH_SHARED_TOKENS * len(rows):
        return False
    return repeated >= _MUCH_SHARED_FRACTION * sum(len(each.tokens) for each in sequences)


class GpuEngine(Engine[GpuSequence]):
    """Uploads a plan's weights, unless they would leave no room for `least_context` tokens.

    With `mega`, a step of one row is one cooperative kernel. With `multi_row`, so is a step of up
    to STEP_ROWS rows, and otherwise that is a wide step. Without `may_go_wide`, there are none.
    `timed` steps record their timeline. This thread calls `overlap` during the upload.
    """

    max_pending_steps = 4
    base_prefill_tokens = abi.PREFILL_TOKENS
    always_shares_keys = False  # The self-test sets this, to reach that kernel with short prompts.

    def __init__(
        self,
        device: "Device",
        plan: Plan,
        mega: bool = True,
        multi_row: bool = True,
        least_context: int = 0,
        chooser: PlanChooser | None = None,
        progress: Progress = ignore,
        overlap: Callable[[], object] = ignore,
        timed: bool = False,
        may_go_wide: bool = True,
        times_steps: bool = True,
    ) -> None:
        if mega and not device.cooperative:
            raise BonsaiError("this GPU cannot launch cooperative kernels; use `engine=graph`")
        card = device.card
        self.device = device
        self.plan = plan
        self.name = "mega" if mega else "graph"
        self.geometry = fit.fit_geometry(plan, card)
        self._rows_geometry = None
        if multi_row and device.cooperative:
            self._rows_geometry = fit.fit_rows_geometry(plan, card)
        self.base_batch_rows = abi.STEP_ROWS if self._rows_geometry else 1
        self.gains_from_drafts = self.base_batch_rows > 1
        self.alignment = abi.DELTA_SPAN if plan.sequence.recurrent_bytes else 1
        self.max_drafts = plan.drafter.model.max_drafts if plan.drafter else 0
        self.drafter: GpuDrafter | None = None
        self.times = StepTimes(times_steps and device.can_time)
        self._may_go_wide = may_go_wide
        self._chooser = chooser or PlanChooser(card)
        self._use = VramUse(plan, card)
        self._wide: WideSteps | None = None
        self._long: _LongPasses | None = None
        self.stream = stream = Stream(device)
        self._close = weakref.finalize(self, stream.close)
        self._close.atexit = False
        self._timer = StepTimer(stream, self.times)
        vocabulary = plan.config.vocabulary
        self._score_boards = cycle(
            ScoreBoard(stream, vocabulary) for _ in range(self.max_pending_steps)
        )
        try:
            self._use.fit_context(
                self._usable_bytes(least_context), ContextNeed.exactly(least_context)
            )
            self.buffers = self._allocate_scratch(timed)
            self.mailboxes = Mailboxes(stream, plan.config.vocabulary, self.max_pending_steps)
            self.buffers |= upload_weights(stream, plan, self.geometry, progress, overlap)
            self.folded = choose_folded(stream, plan, self.buffers)
            self._sequences = Sequences(stream, plan, self.buffers)
            self.one_row_step = OneRowStep(stream, plan, self.geometry, self.buffers, mega)
            self.short_passes = Passes(plan, card, self.buffers, self.folded, abi.PREFILL_TOKENS)
            if plan.drafter:
                self.drafter = load_drafter(plan.drafter, self.rows_step, self._timer)
                self.has_short_head = self.drafter.short_head is not None
                self._sequences.feed_drafter = self.drafter.catch_up
        except BaseException:
            self.close()
            raise

    def _allocate_scratch(self, timed: bool) -> Buffers:
        plan = self.plan
        card = self.device.card
        sizes = fit.step_sizes(plan, self.geometry) | fit.prefill_sizes(plan, card)
        if timed:
            sizes["timeline"] = 8 * abi.MARKS * card.multiprocessors * len(plan.phases)
        buffers = self.stream.allocate_zeroed(sizes)
        self.stream.write(buffers["rope_turns"], plan.config.rope_turns())
        idle_in_steps = Buffer(
            buffers["activations"].address, sizes["activations"] + sizes["parts"]
        )
        return buffers | carve(idle_in_steps, plan.log_sizes(abi.STEP_ROWS))

    @cached_property
    def rows_step(self) -> RowsStep:
        assert self._rows_geometry
        return RowsStep(self.stream, self.plan, self._rows_geometry, self.buffers)

    @property
    def arithmetic(self) -> str:
        return self.device.arithmetic

    def synchronize(self) -> None:
        self.stream.synchronize()

    def close(self) -> None:
        self._close()

    def meter(self) -> Meter:
        from bonsai_run.gpu.meter import GpuMeter

        return GpuMeter(self.stream, self.plan)

    # Memory

    def _usable_bytes(self, context: int) -> int:
        """Returns the VRAM that the engine may use, including what it holds already."""
        return self.stream.limit(self._use.with_headroom(context) - SLACK_BYTES) + SLACK_BYTES

    @cached_property
    def _use_without_drafter(self) -> VramUse:
        return VramUse(self.plan.evicting({Eviction.OPTIONAL_DRAFTER}), self.device.card)

    def fit_context(self, need: ContextNeed) -> int:
        usable = self._usable_bytes(need.wanted)
        if usable >= self._use.with_headroom(need.wanted):
            return need.wanted
        return self._use_without_drafter.fit_context(usable, need)

    def context_before_reload(self, context: int) -> int:
        if not self.plan.has_optional_drafter:
            return context
        return min(context, self._use.largest_context(self._usable_bytes(context) - HEADROOM_BYTES))

    def would_reload_smaller(self, need: ContextNeed) -> bool:
        usable = self._usable_bytes(need.wanted)
        if usable >= self._use.with_headroom(need.wanted):
            return False
        self.plan.checkpoint.container.file.check_unchanged()
        card = self.device.card
        plan = self._chooser.choose(self.plan, usable, need._replace(sequences=1))
        if plan is self.plan:
            return False
        needed = sum(vram_needed(plan, card, need.least))
        return needed <= usable and needed < sum(vram_needed(self.plan, card, need.least))

    def would_reload_faster(self, need: ContextNeed) -> bool:
        losses = self.plan.evicted - {Eviction.EMBEDDING}
        if not losses:
            return False
        plan = self._chooser.choose(self.plan.restored(), self._usable_bytes(need.wanted), need)
        return plan.evicted - {Eviction.EMBEDDING} < losses

    def vram(self) -> Vram:
        weights = self._use.empty.weights
        scratch = self._use.empty.scratch
        scratch += sum(reserved.memory.size for reserved in (self._wide, self._long) if reserved)
        cache = self._sequences.segments.held
        state_and_snapshots = self.stream.held + SLACK_BYTES - weights - scratch - cache
        return Vram(weights, cache, max(0, state_and_snapshots), scratch)

    def open_sequence(self, context: int) -> GpuSequence:
        return GpuSequence(self._sequences, context)

    def mean_keys(self, sequence: GpuSequence) -> Floats:
        planes = (op.keys for op in self.plan.ops if op.keys)
        keys = (sequence.read_plane(plane, self.plan.kv.keys) for plane in planes)
        return np.stack([layer.mean(axis=1) for layer in keys])

    def reserve_batch(self, rows: int) -> int:
        if rows <= self.base_batch_rows or not self._may_go_wide:
            return self.base_batch_rows
        width = fit.width_for(rows)
        if self._wide and width <= self._wide.rows:
            return width
        # New buffers need new graphs, so a card with plenty of room takes the widest at once.
        for size, headroom in ((abi.WIDE_ROWS, _PLENTY_BYTES), (width, HEADROOM_BYTES)):
            with suppress(OutOfMemoryError):
                wider = WideSteps(
                    self.stream, self.plan, self.geometry, self.buffers, size, headroom
                )
                self.release_batch(0)
                self._wide = wider
                return width
        return self.reserve_batch(width // 2) if width > fit.WIDTHS[0] else self.base_batch_rows

    def release_batch(self, rows: int) -> bool:
        needed = fit.width_for(rows) if rows > self.base_batch_rows else 0
        if not self._wide or self._wide.rows <= needed:
            return False
        self._wide.close()
        self._wide = None
        return True

    @property
    def _passes(self) -> Passes:
        return self._long.passes if self._long else self.short_passes

    @property
    def max_prefill_tokens(self) -> int:
        return self._passes.tokens

    def reserve_prefill(self, tokens: int) -> None:
        if tokens <= self.max_prefill_tokens or self._long:
            return
        card = self.device.card
        sizes = fit.pass_sizes(self.plan, card, abi.LONG_PASS_TOKENS)
        if self.drafter:
            sizes["hidden states"] = abi.LONG_PASS_TOKENS * self.plan.sequence.hidden_state_bytes
        with suppress(OutOfMemoryError):
            memory = self.stream.allocate(fit.total_size(sizes), HEADROOM_BYTES)
            buffers = self.buffers | carve(memory, sizes)
            passes = Passes(self.plan, card, buffers, self.folded, abi.LONG_PASS_TOKENS)
            self._long = _LongPasses(passes, memory)

    def release_prefill(self) -> bool:
        if not self._long:
            return False
        self.stream.free(self._long.memory)
        self._long = None
        return True

    # Passes and steps

    def _send_logits(self, span: range, on_logits: LogitsSink) -> None:
        """Hands over the logits of these tokens of the last pass."""
        row_floats = self.plan.handoffs[Handoff.LOGITS] // 4
        for first in span[:: abi.FEW_TOKENS]:
            count = min(abi.FEW_TOKENS, span.stop - first)
            self.stream.launch(*self._passes.head(first, count))
            rows = self.stream.read(
                self._passes.buffers["activations"], np.float32, count * row_floats
            )
            logits = rows.reshape(count, -1)[:, : self.plan.config.vocabulary]
            if not np.isfinite(logits).all():
                raise NotFiniteError
            on_logits(logits)

    def _start_chunk(self, chunk: PrefillChunk[GpuSequence]) -> Any:
        """Readies a sequence for its prefill chunk, and returns the chunk's `abi.Row`."""
        sequence = chunk.sequence
        sequence.check_room(len(chunk.tokens))
        sequence.apply_deferred()
        sequence.write_tokens(chunk.tokens)
        self._sequences.feed_drafter(sequence)
        return sequence.row(len(sequence.tokens), run_length=len(chunk.tokens))

    def _feed_drafter_from(self, staged: Buffer, chunks: list[PrefillChunk[GpuSequence]]) -> None:
        """Hands a long pass's hidden states to the drafter, as many at once as a ring holds."""
        for chunk in chunks:
            for first in range(0, len(chunk.tokens), abi.PREFILL_TOKENS):
                tokens = chunk.tokens[first : first + abi.PREFILL_TOKENS]
                self._sequences.feed_drafter(chunk.sequence)
                chunk.sequence.append(tokens, staged)
                staged = staged.part(len(tokens) * self.plan.sequence.hidden_state_bytes)

    def prefill(self, chunks: list[PrefillChunk[GpuSequence]]) -> PendingStep:
        self.device.enter()
        passes = self._passes
        # Holding these keeps their memory until the pass is queued.
        snapshots = [chunk.sequence.take_initial_state(len(chunk.tokens)) for chunk in chunks]
        rows = [self._start_chunk(chunk) for chunk in chunks]
        tables = list(map(encode.table, in_tables(rows)))
        for index, snapshot in enumerate(snapshots):
            if snapshot:
                table, place = divmod(index, abi.STEP_ROWS)
                tables[table].initial_states[place] = snapshot.state.address
        write_tables(self.stream, self.buffers["table"], *tables)
        ends = list(accumulate(len(chunk.tokens) for chunk in chunks))
        self.stream.launch(*passes.body(ends[-1], len(chunks)))
        if "hidden states" in passes.buffers:
            self._feed_drafter_from(passes.buffers["hidden states"], chunks)
            write_tables(self.stream, self.buffers["table"], *tables)  # Feeding has used the first.
        else:
            for chunk in chunks:
                chunk.sequence.tokens += chunk.tokens
        for chunk, end in zip(chunks, ends, strict=True):
            if chunk.on_logits:
                self._send_logits(range(end - len(chunk.tokens), end), chunk.on_logits)
        starts = zip([0, *ends], chunks, strict=False)
        queries = [(start, chunk.query) for start, chunk in starts if chunk.query]
        score_board = next(self._score_boards) if queries else None
        if score_board:
            score_board.queue(passes, queries)
        sequences = [chunk.sequence for chunk in chunks if chunk.params]
        head: list[Launch] = []
        if len(sequences) == 1:
            head = passes.head(ends[0] - 1, 1)
        elif sequences:
            head = passes.head(abi.LAST_TOKENS, len(sequences), len(sequences))
        return PendingPrefill(
            self.stream,
            self.plan,
            self.buffers,
            self.mailboxes,
            self._timer,
            head,
            passes.buffers["activations"],
            sequences,
            [chunk.params for chunk in chunks if chunk.params],
            score_board,
            sum(chunk.ends_unsampled for chunk in chunks),
        )

    def _queue_row(self, row: DecodeRow[GpuSequence], run_length: int, is_wide: bool) -> Any:
        """Readies a sequence for one more row, and returns its `abi.Row`."""
        sequence = row.sequence
        if self.drafter and run_length:
            self.drafter.keep_up(sequence)
        defers = is_wide and run_length == 1
        if not defers:
            sequence.apply_deferred()
        position = sequence.queue_row()
        token = abi.NO_TOKEN if row.token is None or row.token == UNSEEN_DRAFT else row.token
        return sequence.row(position, token, run_length, sequence.defer(position) if defers else 0)

    def _step_for(self, rows: int) -> OneRowStep | RowsStep | WideSteps:
        if rows == 1:
            return self.one_row_step
        if rows <= self.base_batch_rows:
            return self.rows_step
        assert self._wide, "`reserve_batch` must come first"
        return self._wide

    def decode(self, rows: list[DecodeRow[GpuSequence]], depth: int = 0) -> PendingStep:
        self.device.enter()
        run_lengths = Counter(row.sequence for row in rows)
        has_drafts = len(run_lengths) < len(rows)
        form = StepForm(len(rows), has_drafts, self.always_shares_keys or _shares_much(rows))
        setup_seconds = self.device.setup_seconds
        step = self._step_for(len(rows))
        step.set_up(form)
        if has_drafts and step is self._wide:  # Only a narrow step notes the drafts that it finds.
            rows = with_drafts_seen(rows)
        encoded = [
            self._queue_row(
                row, 0 if row.is_draft else run_lengths[row.sequence], step is self._wide
            )
            for row in rows
        ]
        mailbox = self.mailboxes.take()
        tables = self.mailboxes.tables(mailbox, encoded, [row.params for row in rows])
        kind = StepKind.of(Work.VERIFY if has_drafts else Work.PLAIN, len(rows), depth)
        timing = self._timer.start(kind, is_warm=self.device.setup_seconds == setup_seconds)
        step.forward(tables, form)
        self._timer.stop(timing)
        # Logits are read now, because sampling applies masks and penalties to them in place.
        logits: list[Floats | None] = [
            self.stream.read(step.logits(index), np.float32) if row.params.with_logits else None
            for index, row in enumerate(rows)
        ]
        return PendingDecode(step, self.mailboxes, mailbox, rows, logits, self._timer, timing)

    def draft(self, sequence: GpuSequence, request: DraftRequest) -> Drafts:
        assert self.drafter
        self.device.enter()
        return self.drafter.draft(sequence, request)

    def add_to_short_head(self, tokens: list[int]) -> list[bool]:
        assert self.drafter and self.drafter.short_head
        self.device.enter()
        return self.drafter.short_head.admit(tokens)
