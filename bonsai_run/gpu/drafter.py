"""Runs a draft model on the GPU: it keeps the drafter's KV cache up to date, and drafts."""

from abc import ABC, abstractmethod
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from bonsai_run.cpu.drafter import confidences, likely_part
from bonsai_run.engine import DraftRequest, Drafts, QueuedDrafts, SampleParams
from bonsai_run.gpu import abi, encode
from bonsai_run.gpu.abi import Launch
from bonsai_run.gpu.draft_pass import BlockPass, MtpPass
from bonsai_run.gpu.draft_plan import SHORT_HEAD, DraftPlan
from bonsai_run.gpu.sequence import GpuSequence
from bonsai_run.gpu.short_head import ShortHead
from bonsai_run.gpu.step import RowsStep, write_tables
from bonsai_run.gpu.timer import StepTimer, Timing
from bonsai_run.gpu.weights import upload_weights
from bonsai_run.options.sampling import Sampling
from bonsai_run.options.settings import MTP

_MAX_LAG = abi.PREFILL_TOKENS // 2  # While nothing is drafted, this many positions may go unfed.


@cache
def _draft_params(top_k: int) -> SampleParams:
    """Returns how drafts are sampled. Rounds share one object, whose encoding is then cached."""
    return SampleParams(Sampling(temperature=1, top_k=top_k, top_p=1))


class GpuDrafter(ABC):
    """Holds a drafter's weights.

    A position is "fed" once the drafter has made its keys and values from the target's hidden
    states. A sequence saves only its last few hundred of those, so feeding cannot wait for long.
    """

    short_head: ShortHead | None = None

    def __init__(self, plan: DraftPlan, target: RowsStep, timer: StepTimer) -> None:
        stream = target.stream
        self._plan = plan
        self._model = plan.model
        self._target = target
        self._stream = stream
        self._timer = timer
        self._drafted = stream.adopt(stream.device.event())
        self._last_drafts: QueuedDrafts | None = None
        scratch = stream.allocate_zeroed(plan.scratch)
        self._buffers = target.buffers | scratch | upload_weights(stream, plan, target.geometry)
        stream.write(self._buffers["rope_turns"], plan.config.rope_turns())
        pinned = stream.allocate_pinned(8 * self._model.max_drafts)
        tokens, probabilities = pinned.reshape(2, -1)
        self._mailbox = tokens.view(np.int32)
        self._probabilities = probabilities.view(np.float32)
        if plan.short_head and plan.short_head.matrix:
            self._buffers[SHORT_HEAD] = target.buffers[target.plan.config.head]
            tiles = plan.short_head.matrix.tiles
            self.short_head = ShortHead(stream, self._buffers["head tiles"], tiles)
        self._feed = lru_cache(64)(self._feed_launches)
        self._feed_graph = cache(lambda count: stream.capture(self._feed(count)))

    @abstractmethod
    def _feed_launches(self, count: int) -> list[Launch]: ...

    @abstractmethod
    def _queue(self, sequence: GpuSequence, request: DraftRequest) -> None:
        """Queues a round. It leaves its drafts in the mailbox, and behind the sequence's tokens."""

    def _passes(self, count: int) -> int:
        return 1

    def _draft_probabilities(self, anchor: int, drafts: list[int]) -> list[float]:
        return list(self._probabilities[: len(drafts)].tolist())

    def draft(self, sequence: GpuSequence, request: DraftRequest) -> Drafts:
        """See `Engine.draft`."""
        if self._last_drafts:
            self._last_drafts.wait()  # They are read before the mailbox is used again.
        queue = partial(self._queue, sequence, request)
        depth = len(sequence.tokens) + 1
        timing = self._timer.time_drafting(queue, self._passes(request.length), depth)
        self._stream.device.record(self._drafted, self._stream.handle)
        drafts = QueuedDrafts(request.length, partial(self._await_drafts, request.length, timing))
        sequence.queued_drafts = self._last_drafts = drafts
        if not request.min_probability:
            return drafts
        probabilities = self._draft_probabilities(request.anchor, drafts.wait())
        return likely_part(drafts.wait(), probabilities, request.min_probability)

    def catch_up(self, sequence: GpuSequence) -> None:
        """Feeds all the positions that the target has run."""
        count = sequence.unfed
        if not count:
            return
        table = encode.table([sequence.row(sequence.fed)])
        write_tables(self._stream, self._buffers["table"], table)
        # Small counts come after every round, so they are worth a graph.
        if count <= abi.STEP_ROWS:
            self._stream.replay(self._feed_graph(count))
        else:
            self._stream.launch(*self._feed(count))
        sequence.fed += count

    def keep_up(self, sequence: GpuSequence) -> None:
        """Feeds a sequence before the target overwrites hidden states that are still needed."""
        if sequence.unfed >= _MAX_LAG:
            self.catch_up(sequence)

    def _start_round(self, sequence: GpuSequence, anchor: int, count: int, top_k: int) -> None:
        sequence.check_room(count)
        self._stream.fill(sequence.next_tokens(1), anchor)
        encoded = encode.row_params(_draft_params(top_k), self._plan.config.vocabulary)
        row = sequence.row(len(sequence.tokens))
        table = encode.table([row], (encoded,), self._mailbox.ctypes.data)
        write_tables(self._stream, self._buffers["table"], table)

    def _probabilities_address(self, is_wanted: bool) -> int:
        return self._probabilities.ctypes.data if is_wanted else 0

    def _await_drafts(self, count: int, timing: Timing | None) -> list[int]:
        self._stream.device.enter()
        self._stream.device.wait(self._drafted)
        self._timer.collect(timing)
        return list(self._mailbox[:count].tolist())


class GpuMtpDrafter(GpuDrafter):
    """Drafts one token in each pass. The first pass also feeds a few positions, at no cost."""

    def __init__(self, plan: DraftPlan, target: RowsStep, timer: StepTimer) -> None:
        super().__init__(plan, target, timer)
        self._graph = cache(self._capture)

    def _passes(self, count: int) -> int:
        return count

    def _pass(self, tokens: int, offset: int = 0) -> MtpPass:
        return MtpPass(self._plan, self._target, self._buffers, tokens, offset)

    def _feed_launches(self, count: int) -> list[Launch]:
        return self._pass(count).feed()

    def _capture(
        self, ahead: int, unfed: int, with_probabilities: bool, uses_short_head: bool
    ) -> Any:
        mtp_pass = self._pass(1, ahead) if ahead else self._pass(unfed + 1, -unfed)
        probabilities = self._probabilities_address(with_probabilities)
        return self._stream.capture(mtp_pass.draft(ahead, unfed, probabilities, uses_short_head))

    def _queue(self, sequence: GpuSequence, request: DraftRequest) -> None:
        anchor, count, min_probability, uses_short_head = request
        if sequence.unfed >= abi.STEP_ROWS:
            self.catch_up(sequence)
        with_probabilities = min_probability > 0
        self._start_round(
            sequence, anchor, count, self._model.candidates if with_probabilities else 1
        )
        unfed = sequence.unfed
        sequence.fed += unfed
        for ahead in range(count):
            # From the third on, passes are the same whatever the first one fed.
            fed = unfed if ahead < 2 else 0
            self._stream.replay(self._graph(ahead, fed, with_probabilities, uses_short_head))


class GpuBlockDrafter(GpuDrafter):
    """Drafts all the tokens of a round in one pass."""

    def __init__(self, plan: DraftPlan, target: RowsStep, timer: StepTimer) -> None:
        super().__init__(plan, target, timer)
        self._graph = cache(self._capture)

    def _pass(self, tokens: int) -> BlockPass:
        return BlockPass(self._plan, self._target, self._buffers, tokens)

    def _feed_launches(self, count: int) -> list[Launch]:
        return self._pass(count).feed()

    def _capture(self, count: int, with_probabilities: bool, uses_short_head: bool) -> Any:
        block_pass = self._pass(count + self._model.skips_anchor)
        probabilities = self._probabilities_address(with_probabilities)
        return self._stream.capture(block_pass.draft(probabilities, uses_short_head))

    def _draft_probabilities(self, anchor: int, drafts: list[int]) -> list[float]:
        if not self._model.confidence_head:
            return super()._draft_probabilities(anchor, drafts)
        hidden = self._model.config.hidden
        rows = len(drafts) + self._model.skips_anchor
        residuals = self._stream.read(self._buffers["residuals"], np.float32, rows * hidden)
        of_drafts = residuals.reshape(rows, hidden)[-len(drafts) :]
        return confidences(self._model, of_drafts, [anchor, *drafts[:-1]])

    def _queue(self, sequence: GpuSequence, request: DraftRequest) -> None:
        anchor, count, min_probability, uses_short_head = request
        model = self._model
        self.catch_up(sequence)
        with_probabilities = min_probability > 0 and not model.confidence_head
        self._start_round(sequence, anchor, count, model.candidates if with_probabilities else 1)
        self._stream.fill(sequence.next_tokens(count + 1).part(4), model.mask_token)
        self._stream.replay(self._graph(count, with_probabilities, uses_short_head))


def load_drafter(plan: DraftPlan, target: RowsStep, timer: StepTimer) -> GpuDrafter:
    drafter_class = GpuMtpDrafter if plan.model.kind == MTP else GpuBlockDrafter
    return drafter_class(plan, target, timer)
