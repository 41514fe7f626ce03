"""Runs a draft model on the GPU: it keeps the drafter's KV cache up to date, and drafts."""

from abc import ABC, abstractmethod
from functools import cache, lru_cache
from typing import Any

import numpy as np

from bonsai_run.cpu.drafter import confidences, likely_part
from bonsai_run.engine import SampleParams
from bonsai_run.gpu import abi, encode
from bonsai_run.gpu.abi import Launch
from bonsai_run.gpu.draft_pass import BlockPass, MtpPass
from bonsai_run.gpu.draft_plan import DraftPlan
from bonsai_run.gpu.sequence import GpuSequence
from bonsai_run.gpu.step import RowsStep, write_tables
from bonsai_run.gpu.weights import upload_weights
from bonsai_run.options.sampling import Sampling
from bonsai_run.options.settings import DFLASH, MTP

_MAX_LAG = abi.PREFILL_TOKENS // 2  # While nothing is drafted, this many positions may go unfed.


class GpuDrafter(ABC):
    """Holds a drafter's weights.

    A position is "fed" once the drafter has made its keys and values from the target's hidden
    states. A sequence saves only its last few hundred of those, so feeding cannot wait for long.
    """

    def __init__(self, plan: DraftPlan, target: RowsStep) -> None:
        stream = target.stream
        self._plan = plan
        self._model = plan.model
        self._target = target
        self._stream = stream
        scratch = stream.allocate_zeroed(plan.scratch)
        self._buffers = target.buffers | scratch | upload_weights(stream, plan, target.geometry)
        stream.write(self._buffers["rope_turns"], plan.config.rope_turns())
        pinned = stream.allocate_pinned(8 * self._model.max_drafts)
        tokens, probabilities = pinned.reshape(2, -1)
        self._mailbox = tokens.view(np.int32)
        self._probabilities = probabilities.view(np.float32)
        self._feed = lru_cache(64)(self._feed_launches)
        self._feed_graph = cache(lambda count: stream.capture(self._feed(count)))

    @abstractmethod
    def _feed_launches(self, count: int) -> list[Launch]: ...

    @abstractmethod
    def draft(
        self, sequence: GpuSequence, anchor: int, count: int, min_probability: float
    ) -> list[int]:
        """See `Engine.draft`."""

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
        params = SampleParams(Sampling(temperature=1, top_k=top_k, top_p=1))
        encoded = encode.row_params(params, self._plan.config.vocabulary)
        row = sequence.row(len(sequence.tokens))
        table = encode.table([row], (encoded,), self._mailbox.ctypes.data)
        write_tables(self._stream, self._buffers["table"], table)

    def _probabilities_address(self, is_wanted: bool) -> int:
        return self._probabilities.ctypes.data if is_wanted else 0

    def _await_drafts(self, count: int) -> list[int]:
        self._stream.synchronize()
        # Logits that are not finite give NO_TOKEN, but a broken drafter should only draft badly.
        return [max(0, token) for token in self._mailbox[:count].tolist()]


class GpuMtpDrafter(GpuDrafter):
    """Drafts one token in each pass. The first pass also feeds a few positions, at no cost."""

    def __init__(self, plan: DraftPlan, target: RowsStep) -> None:
        super().__init__(plan, target)
        self._graph = cache(self._capture)

    def _pass(self, tokens: int, offset: int = 0) -> MtpPass:
        return MtpPass(self._plan, self._target, self._buffers, tokens, offset)

    def _feed_launches(self, count: int) -> list[Launch]:
        return self._pass(count).feed()

    def _capture(self, ahead: int, unfed: int, with_probabilities: bool) -> Any:
        mtp_pass = self._pass(1, ahead) if ahead else self._pass(unfed + 1, -unfed)
        probabilities = self._probabilities_address(with_probabilities)
        return self._stream.capture(mtp_pass.draft(ahead, unfed, probabilities))

    def draft(
        self, sequence: GpuSequence, anchor: int, count: int, min_probability: float
    ) -> list[int]:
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
            self._stream.replay(self._graph(ahead, unfed if ahead < 2 else 0, with_probabilities))
        drafts = self._await_drafts(count)
        if not with_probabilities:
            return drafts
        return likely_part(drafts, self._probabilities[:count], min_probability)


class GpuBlockDrafter(GpuDrafter):
    """Drafts all the tokens of a round in one pass."""

    def __init__(self, plan: DraftPlan, target: RowsStep) -> None:
        super().__init__(plan, target)
        self._graph = cache(self._capture)

    def _pass(self, tokens: int) -> BlockPass:
        return BlockPass(self._plan, self._target, self._buffers, tokens)

    def _feed_launches(self, count: int) -> list[Launch]:
        return self._pass(count).feed()

    def _capture(self, count: int, with_probabilities: bool) -> Any:
        block_pass = self._pass(count + self._model.skips_anchor)
        return self._stream.capture(
            block_pass.draft(self._probabilities_address(with_probabilities))
        )

    def _confidences(self, anchor: int, drafts: list[int]) -> list[float]:
        hidden = self._model.config.hidden
        rows = len(drafts) + self._model.skips_anchor
        residuals = self._stream.read(self._buffers["residuals"], np.float32, rows * hidden)
        of_drafts = residuals.reshape(rows, hidden)[-len(drafts) :]
        return confidences(self._model, of_drafts, [anchor, *drafts[:-1]])

    def draft(
        self, sequence: GpuSequence, anchor: int, count: int, min_probability: float
    ) -> list[int]:
        model = self._model
        self.catch_up(sequence)
        with_probabilities = min_probability > 0 and not model.confidence_head
        needs_candidates = with_probabilities or model.kind == DFLASH
        self._start_round(sequence, anchor, count, model.candidates if needs_candidates else 1)
        self._stream.fill(sequence.next_tokens(count + 1).part(4), model.mask_token)
        self._stream.replay(self._graph(count, with_probabilities))
        drafts = self._await_drafts(count)
        if with_probabilities:
            return likely_part(drafts, self._probabilities[:count], min_probability)
        if min_probability:
            return likely_part(drafts, self._confidences(anchor, drafts), min_probability)
        return drafts


def load_drafter(plan: DraftPlan, target: RowsStep) -> GpuDrafter:
    drafter_class = GpuMtpDrafter if plan.model.kind == MTP else GpuBlockDrafter
    return drafter_class(plan, target)
