"""Checks drafts on the GPU: one pass over the weights for up to 8 tokens, then a replay of those that are kept."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from bonsai_run import gpu_abi as abi
from bonsai_run import gpu_fit as budget
from bonsai_run.file_packs import Floats
from bonsai_run.gpu_abi import Kind
from bonsai_run.gpu_engine import GpuEngine
from bonsai_run.gpu_plan import Op, encode
from bonsai_run.gpu_prefill import Launch
from bonsai_run.sampling import Sampling


class GpuVerifier:
    """Row t of its logits lies at `logits + t * stride`."""

    def __init__(self, engine: GpuEngine) -> None:
        self.engine, self._context = engine, 0
        self.geometry = budget.fit_verify_geometry(engine.plan, engine.device.card)
        sizes = budget.token_sizes(engine.plan, self.geometry)
        self._buffers, self.stride = budget.lay_out(sizes, engine.address["verified tokens"])
        self.logits = self._buffers["logits"]

    def _launch(self, ops: list[Op], tokens: int, **addresses: int) -> Launch:
        engine, geometry = self.engine, self.geometry
        table = engine.upload_phases(
            "verify phases", encode(ops, geometry.blocks, engine.address | self._buffers | addresses)
        )
        fields = {"phases": table, "last": len(ops), "stride": self.stride, "verified": tokens}
        step = engine.step_argument(**self._buffers, **vars(geometry), **fields)
        clears = (engine.address["verified tokens"], abi.VERIFY_TOKENS * self.stride + 4)  # `arrivals` follows
        return Launch("verify.verify", geometry.blocks, abi.THREADS + 32, geometry.shared_bytes, step, True, clears)

    def head(self, count: int, rows: int, gain: int) -> Launch:
        """The model's head on a drafter's rows. `gain` holds their norm's weights times the head's signs."""
        ops = self.engine.plan.ops
        source = replace(ops[0], pointers={"input": "rows", "gain": "gain", "output": "stream"})
        return self._launch([source, ops[-2]], count, rows=rows, gain=gain)

    def _prepare(self) -> None:
        """Whenever the engine's buffers have moved."""
        engine, heads = self.engine, self.engine.plan.config.value_heads
        self._step = self._launch(engine.plan.ops[:-1], 0)
        recurrent = encode([op for op in engine.plan.ops if op.kind == Kind.DELTA], 1, engine.address)
        job = abi.Replay(engine.upload_phases("replay phases", recurrent) if recurrent else 0, heads)
        self._replay = Launch("verify.keep_tokens", len(recurrent) * heads, abi.THREADS, 0, job)
        self._sampler = lru_cache(8)(partial(engine.sampler, logits=self.logits, offset=1, stride=self.stride))
        self._context = engine.context

    def verify(
        self, tokens: Sequence[int], sampling: Sampling, with_logits: bool = False
    ) -> tuple[list[int], Floats | None]:
        """Runs an anchor and its drafts, keeps the drafts that the model would have chosen, and returns those
        and the token after them (-1 if its logits were not finite), with the logits behind each if asked."""
        engine, logits = self.engine, None
        if self._context != engine.context:
            self._prepare()
        if engine.position + len(tokens) > engine.context:
            raise ValueError("the sequence would outgrow its context")
        engine.write("tokens", np.array(tokens, np.int32), 4 * engine.position)
        self._step.argument.verified = len(tokens)
        engine.launch([self._step])
        if with_logits:
            logits = np.empty((len(tokens), engine.plan.config.vocabulary), np.float32)
            for index, row in enumerate(logits):
                engine.device.read(self.logits + index * self.stride, row, engine.stream)
        engine.launch([self._sampler(sampling, rows=len(tokens))])
        picks = engine.collect(len(tokens))
        kept = 1 + next((i for i, draft in enumerate(tokens[1:]) if picks[i] != draft), len(tokens) - 1)
        if self._replay.blocks:
            self._replay.argument.tokens = kept
            engine.launch([self._replay])
        engine.seek(engine.position + kept)
        return picks[:kept], logits
