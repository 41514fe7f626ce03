"""The GPU's pending steps, which queue their sampling and later collect its results."""

from dataclasses import dataclass, field, replace

from bonsai_run.engine import UNSEEN_DRAFT, DecodeRow, Mask, Sampled, SampleParams
from bonsai_run.files.packs import Floats
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Buffer, Buffers, Launch
from bonsai_run.gpu.mailbox import Mailbox, Mailboxes
from bonsai_run.gpu.memory import Stream
from bonsai_run.gpu.ops import Handoff
from bonsai_run.gpu.plan import Plan
from bonsai_run.gpu.scores import ScoreBoard
from bonsai_run.gpu.sequence import GpuSequence
from bonsai_run.gpu.step import OneRowStep, RowsStep, sample_args, sample_launch, write_tables
from bonsai_run.gpu.timer import StepTimer, Timing
from bonsai_run.gpu.wide import WideSteps


def with_drafts_seen(rows: list[DecodeRow[GpuSequence]]) -> list[DecodeRow[GpuSequence]]:
    """Puts the tokens of queued drafts into their rows, which waits for those."""
    seen = []
    ahead = 0
    for row in rows:
        ahead = ahead + 1 if row.is_draft else 0
        is_unseen = row.token == UNSEEN_DRAFT
        seen.append(replace(row, token=row.sequence.queued_drafts[ahead - 1]) if is_unseen else row)
    return seen


@dataclass
class PendingDecode:
    step: OneRowStep | RowsStep | WideSteps
    mailboxes: Mailboxes
    mailbox: Mailbox
    rows: list[DecodeRow[GpuSequence]]
    logits: list[Floats | None]  # For the rows that want them.
    timer: StepTimer
    timing: Timing | None

    def sample(self, masks: list[Mask | None]) -> None:
        self.mailboxes.fill_masks(masks)
        self.step.sample([row.params for row in self.rows])
        self.mailbox.expect()
        # This comes behind the mailbox's event, so that it runs while the host handles the tokens.
        if not isinstance(self.step, OneRowStep) and any(row.is_draft for row in self.rows):
            self.step.keep_drafts(len(self.rows))

    def collect(self) -> list[Sampled | None]:
        rows = with_drafts_seen(self.rows)
        results = self.mailbox.collect([row.params for row in rows], self.logits)
        self.timer.collect(self.timing)
        pairs = zip(rows, results, strict=True)
        return [row.sequence.finish_row(row, sampled) for row, sampled in pairs]


@dataclass
class PendingPrefill:
    """Samples the first token of each prompt that has ended in a pass."""

    stream: Stream
    plan: Plan
    buffers: Buffers
    mailboxes: Mailboxes
    timer: StepTimer
    head: list[Launch]  # These leave a row in `logits` for each of the sequences.
    logits: Buffer
    sequences: list[GpuSequence]
    params: list[SampleParams]
    score_board: ScoreBoard | None  # It is set if any of the pass's chunks has a query.
    unsampled: int = 0  # This many more prompts have ended, but want no token.
    _mailbox: Mailbox = field(init=False)

    def sample(self, masks: list[Mask | None]) -> None:
        self.stream.launch(*self.head)
        self._mailbox = self.mailboxes.take()
        self.mailboxes.fill_masks(masks)
        stride = self.plan.handoffs[Handoff.LOGITS]
        rows = [sequence.row(len(sequence.tokens) - 1) for sequence in self.sequences]
        for index, table in enumerate(self.mailboxes.tables(self._mailbox, rows, self.params)):
            logits = self.logits.part(index * abi.STEP_ROWS * stride)
            args = sample_args(self.buffers, self.plan.config.vocabulary, logits, stride=stride)
            write_tables(self.stream, self.buffers["table"], table)
            self.stream.launch(sample_launch(args, table.rows.sequences))
        self._mailbox.expect()

    def collect(self) -> list[Sampled | None]:
        results = self._mailbox.collect(self.params, [None] * len(self.params))
        self.timer.collect(None)
        if self.score_board:
            self.score_board.deliver()
        for sequence, params, sampled in zip(self.sequences, self.params, results, strict=True):
            sequence.note_sampled(sampled.token, params)
        return [*results, *[None] * self.unsampled]
