"""The GPU engine: holds the weights, and turns rows into launches on one stream."""

import weakref
from ctypes import sizeof
from functools import cached_property, lru_cache, partial
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from bonsai_run.engine import LogitsSink, Meter, Progress, Row, Sampler, Ticket, Vram, ignore
from bonsai_run.errors import BonsaiError, NotFiniteError
from bonsai_run.files.packs import Floats
from bonsai_run.gpu import abi, encode, fit
from bonsai_run.gpu.drafter import GpuDrafter
from bonsai_run.gpu.memory import Stream, carve
from bonsai_run.gpu.plan import Plan
from bonsai_run.gpu.prefill import body_launches, head_launches, measuring_launches
from bonsai_run.gpu.sequence import GpuSequence
from bonsai_run.gpu.step import Mailbox, OneRowStep, RowsStep, sample_launch, write_table
from bonsai_run.gpu.vram import SLACK_BYTES, VramUse, choose_plan, vram_needed
from bonsai_run.gpu.weights import upload_weights
from bonsai_run.sampling import Mask, Sampled, SampleParams

if TYPE_CHECKING:
    from bonsai_run.gpu.driver import Device


class GpuEngine:
    """Refuses a plan before any upload unless it fits with `least` tokens of context.

    Steps of several rows are one cooperative kernel; without `multi_row` there are none. `timed` steps read clocks.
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
        self.grain = abi.DELTA_SPAN if plan.sequence.recurrent_bytes else 1
        self.max_drafts = plan.drafter.model.max_drafts if plan.drafter else 0
        self._compact = compact
        self._use = VramUse(plan, device.card)
        self._sequences = weakref.WeakSet[GpuSequence]()
        self.stream = stream = Stream(device)
        self.close = weakref.finalize(self, stream.close)
        self.close.atexit = False
        try:
            self.fit(least, least)
            sizes = fit.step_sizes(plan, geometry) | fit.prefill_sizes(plan, device.card) | {"table": sizeof(abi.Table)}
            sizes |= {"timeline": 8 * abi.MARKS * device.card.multiprocessors * len(plan.ops)} if timed else {}
            self.buffers = buffers = stream.allocate_zeroed(sizes)
            buffers |= carve(abi.Buffer(buffers["wide"].address, sizes["wide"] + sizes["parts"]), plan.logs)
            stream.write(buffers["rope_turns"], plan.config.rope_turns())
            buffers |= upload_weights(stream, plan, geometry, progress)
            stream.launch(*measuring_launches(plan, buffers))
            self._mailboxes = cycle([Mailbox(stream) for _ in range(self.depth)])
            self.one_row = OneRowStep(stream, plan, geometry, buffers, mega)
            self.prompt_body = lru_cache(16)(partial(body_launches, plan, device.card, buffers))
            self.prompt_head = partial(head_launches, plan, device.card, buffers)
            self.drafter = plan.drafter and GpuDrafter(plan.drafter, self.rows)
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
        kv = sum(sequence.kv.size for sequence in self._sequences if sequence.context)
        return Vram(weights, kv, max(0, self.stream.held + SLACK_BYTES - weights - scratch - kv), scratch)

    def meter(self) -> Meter:
        from bonsai_run.gpu.meter import GpuMeter

        return GpuMeter(self.stream, self.plan)

    def synchronize(self) -> None:
        self.stream.synchronize()

    def open(self, context: int) -> GpuSequence:
        catch_up = self.drafter.catch_up if self.drafter else ignore
        self._sequences.add(sequence := GpuSequence(self.stream, self.plan.sequence, context, catch_up))
        return sequence

    def mean_keys(self, sequence: GpuSequence) -> Floats:
        planes = (op.keys for op in self.plan.ops if op.keys)
        return np.stack([sequence.read_plane(plane, self.plan.kv.keys).mean(axis=1) for plane in planes])

    def _prompt_logits(self, first: int, count: int) -> Floats:
        self.stream.launch(*self.prompt_head(first, count))
        padded = self.stream.read(self.buffers["wide"], np.float32, count * self.plan.handoffs["logits"] // 4)
        if not np.isfinite(logits := padded.reshape(count, -1)[:, : self.plan.config.vocabulary]).all():
            raise NotFiniteError
        return logits

    def prefill(
        self, sequence: GpuSequence, tokens: list[int], params: SampleParams, on_logits: LogitsSink | None
    ) -> Sampler:
        sequence.check_room(count := len(tokens))
        self.device.enter()
        body = self.prompt_body(count)
        self.stream.synchronize()  # a short queue keeps Ctrl-C quick, and the progress true
        sequence.write_tokens(tokens)
        if self.drafter:
            self.drafter.catch_up(sequence)
        write_table(self.stream, self.buffers["table"], encode.table([sequence.row(len(sequence.tokens))]))
        self.stream.launch(*body)
        sequence.tokens += tokens
        if on_logits:
            for first in range(0, count, abi.FEW_TOKENS):
                on_logits(self._prompt_logits(first, min(abi.FEW_TOKENS, count - first)))

        def sample(masks: list[Mask | None]) -> Ticket:
            self.stream.launch(*self.prompt_head(count - 1, 1))
            return self.sample_wide(sequence, params, masks)

        return sample

    def sample_wide(self, sequence: GpuSequence, params: SampleParams, masks: list[Mask | None]) -> Ticket:
        """Samples a sequence's next token from the logits in `wide`."""
        mailbox, buffers = next(self._mailboxes), self.buffers
        table = self._table([sequence.row(len(sequence.tokens) - 1)], [params], mailbox)
        write_table(self.stream, buffers["table"], table)
        self._fill_masks(masks)
        self.stream.launch(sample_launch(buffers, self.plan.config.vocabulary, buffers["wide"]))
        mailbox.expect()
        return lambda: [sequence.note_sampled(mailbox.collect([params], [None])[0], params)]

    @cached_property
    def _masks(self) -> np.ndarray:
        """One set is enough, because a masked row waits for all the steps before it."""
        size = 4 * abi.STEP_ROWS * abi.ceil_div(self.plan.config.vocabulary, 32)
        masks: np.ndarray = self.stream.own(self.device.allocate_pinned(size))
        return masks.view(np.uint32).reshape(abi.STEP_ROWS, -1)

    def _fill_masks(self, masks: list[Mask | None]) -> None:
        for index, mask in enumerate(masks):
            if mask is not None:
                self._masks[index] = mask

    def _table(self, rows: list[Any], params: list[SampleParams], mailbox: Mailbox) -> Any:
        encoded = tuple(encode.sample_params(own, self.plan.config.vocabulary) for own in params)
        table = encode.table(rows, encoded, mailbox.tokens_address)
        table.logprobs = mailbox.logprobs_address
        if masked := sum(1 << index for index, own in enumerate(params) if own.is_masked):
            table.masked, table.masks = masked, self._masks.ctypes.data
        return table

    def forward(self, rows: list[Row[GpuSequence]]) -> Sampler:
        self.device.enter()
        mailbox, params, encoded = next(self._mailboxes), [row.params for row in rows], []
        for row in rows:
            run = 0 if row.is_draft else sum(other.sequence is row.sequence for other in rows)
            if self.drafter and run:
                self.drafter.keep_up(row.sequence)
            token = abi.NO_TOKEN if row.token is None else row.token
            encoded.append(row.sequence.row(row.sequence.place_row(), token, run))
        step = self.one_row if len(rows) == 1 else self.rows
        step.forward(self._table(encoded, params, mailbox), len(rows))
        logits: list[Floats | None] = [  # before masks and penalties change them
            self.stream.read(step.logits(i), np.float32) if own.with_logits else None for i, own in enumerate(params)
        ]

        def collect() -> list[Sampled | None]:
            results = mailbox.collect(params, logits)
            return [row.sequence.settle(row, own) for row, own in zip(rows, results, strict=True)]

        def sample(masks: list[Mask | None]) -> Ticket:
            self._fill_masks(masks)
            step.sample(params)
            mailbox.expect()
            if any(row.is_draft for row in rows):
                self.rows.keep_drafts()  # while the host handles the tokens
            return collect

        return sample

    def draft(self, sequence: GpuSequence, anchor: int, count: int) -> list[int]:
        assert self.drafter
        self.device.enter()
        return self.drafter.draft(sequence, anchor, count)
