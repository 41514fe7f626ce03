"""Checks drafts on the GPU: one pass over the weights for up to 8 tokens, then a replay of those that are kept."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from bonsai_run import abi, budget
from bonsai_run.abi import Kind
from bonsai_run.gpu import GpuEngine
from bonsai_run.packs import Floats
from bonsai_run.plan import encode
from bonsai_run.prefill import Launch
from bonsai_run.sampling import Sampling


class GpuVerifier:
    def __init__(self, engine: GpuEngine) -> None:
        self.engine, self._context = engine, 0
        self.geometry = budget.fit_verify_geometry(engine.plan, engine.device.card)

    def _prepare(self) -> None:
        """Whenever the engine's buffers have moved."""
        engine, plan, geometry = self.engine, self.engine.plan, self.geometry
        own, self._stride = budget.lay_out(budget.token_sizes(plan, geometry), engine.address["verified tokens"])
        phases = encode(plan.ops[:-1], geometry.blocks, engine.address | own)
        recurrent = [phase for phase in phases if phase.kind == Kind.DELTA]
        table = engine.upload_phases("verify phases", phases + recurrent)
        self._job = engine.step_argument(**own, **vars(geometry), phases=table, last=len(phases), stride=self._stride)
        self._replay = abi.Replay(table + len(phases) * len(bytes(phases[0])), plan.config.value_heads)
        self._replay_blocks = len(recurrent) * plan.config.value_heads
        self._sampler = lru_cache(8)(
            lambda sampling, rows: engine.sampler(sampling, own["logits"], offset=1, rows=rows, stride=self._stride)
        )
        self._logits, self._context = own["logits"], engine.context

    def verify(
        self, tokens: Sequence[int], sampling: Sampling, with_logits: bool = False
    ) -> tuple[list[int], Floats | None]:
        """Runs an anchor and its drafts, keeps the drafts that the model would have chosen, and returns those
        and the token after them (-1 if its logits were not finite), with the logits behind each if asked."""
        engine, device, logits = self.engine, self.engine.device, None
        if self._context != engine.context:
            self._prepare()
        if engine.position + len(tokens) > engine.context:
            raise ValueError("the sequence would outgrow its context")
        engine.write("tokens", np.array(tokens, np.int32), 4 * engine.position)
        device.zero(engine.address["verified tokens"], abi.VERIFY_TOKENS * self._stride + 4, engine.stream)  # and `arrivals`
        self._job.verified, kernel, geometry = len(tokens), engine.kernel("verify.verify"), self.geometry
        device.launch(
            kernel, geometry.blocks, abi.THREADS + 32, geometry.shared_bytes, self._job, engine.stream, cooperative=True
        )
        if with_logits:
            logits = np.empty((len(tokens), engine.plan.config.vocabulary), np.float32)
            for index, row in enumerate(logits):
                device.read(self._logits + index * self._stride, row, engine.stream)
        engine.launch([self._sampler(sampling, len(tokens))])
        picks = engine.collect(len(tokens))
        kept = 1 + next((i for i, draft in enumerate(tokens[1:]) if picks[i] != draft), len(tokens) - 1)
        if self._replay_blocks:
            self._replay.tokens = kept
            engine.launch([Launch("verify.keep_tokens", self._replay_blocks, abi.THREADS, 0, self._replay)])
        engine.seek(engine.position + kept)
        return picks[:kept], logits
