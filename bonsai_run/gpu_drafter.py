"""The model drafters on the GPU: lists of launches that follow `drafter_reference.py` step by step."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from bonsai_run import gpu_abi as abi
from bonsai_run.drafter_plan import FEED_ROWS, PREFIX, DraftPlan
from bonsai_run.file_config import EMBEDDING, OUTPUT, OUTPUT_NORM, tensor_name
from bonsai_run.file_drafter import DSPARK, MTP
from bonsai_run.gpu_abi import RowOp
from bonsai_run.gpu_engine import SAMPLE_SHARED_BYTES, GpuEngine
from bonsai_run.gpu_plan import ceil_div
from bonsai_run.gpu_prefill import Launch, attention_launches
from bonsai_run.gpu_step import GpuVerifier
from bonsai_run.gpu_weights import Piece, upload_pieces
from bonsai_run.sampling import GREEDY

Launches = Iterator[Launch]
Rows = tuple[int, int]  # an address, and the floats from one token's row to the next


class GpuDrafter:
    """`offset` places a launch's first token relative to the engine's position, so the lists can be reused."""

    def __init__(self, plan: DraftPlan, engine: GpuEngine) -> None:
        self.plan, self.model, self.config, self.engine = plan, plan.model, plan.model.config, engine
        self.fed = self._context = 0
        self._verifier = GpuVerifier(engine)  # for its head, and its rows of logits
        for name, (_, values) in plan.vectors.items():
            engine.write(PREFIX + name, values().astype(np.float32))
        engine.write(PREFIX + "rope_turns", self.config.rope_turns())
        pieces = [
            piece for name, tensor in plan.matrices.items() for piece in Piece.cut(tensor, partial(self._convert, name))
        ]
        upload_pieces(engine.device, self.model.path, pieces)

    def _at(self, name: str) -> int:
        return self.engine.address[PREFIX + name]

    def _buffer(self, name: str, row: int = 0, column: int = 0) -> Rows:
        stride = self.plan.strides[name]
        return self._at(name) + 4 * (row * stride + column), stride

    def logits(self, row: int = 0) -> Rows:
        return self._verifier.logits + row * self._verifier.stride, self._verifier.stride // 4

    def _dense(self, name: str, first: int = 0, rows: int = 0) -> Any:
        tensor, start = self.plan.matrices[name], self._at(name)
        scales = start + tensor.rows * tensor.width + first * tensor.width // 16
        return abi.Dense(start + first * tensor.width, scales, rows or tensor.rows, tensor.width)

    def _convert(self, name: str, staging: int, first: int, rows: int) -> Launch:
        kind, target = self.plan.matrices[name].type, self._dense(name, first, rows)
        job = abi.Convert(staging, target, kind.type_id, kind.group, kind.block_bytes)
        return Launch("draft.convert", ceil_div(rows * target.width, 256), 256, 0, job)

    def _job(self, count: int, source: Rows, target: Rows, **fields: Any) -> Any:
        fields |= {"control": self.engine.address["control"], "tokens": self.engine.address["tokens"], "count": count}
        fields |= {"source": source[0], "source_stride": source[1], "target": target[0], "target_stride": target[1]}
        return abi.RowJob(eps=self.config.eps, **fields)

    def _project(self, name: str, count: int, source: Rows, target: Rows, accumulate: bool = False) -> Launch:
        job = self._job(count, source, target, matrix=self._dense(name), accumulate=accumulate)
        warps = min(16, job.matrix.width // 64)
        return Launch("draft.dense", ceil_div(job.matrix.rows, 32) * ceil_div(count, 8), 32 * warps, 1152 * warps, job)

    def _rows(self, op: RowOp, count: int, source: Rows, target: Rows, extra: Rows = (0, 0), **fields: Any) -> Launch:
        fields = {"width": self.config.hidden, "extra": extra[0], "extra_stride": extra[1]} | fields
        job = self._job(count, source, target, op=op, **fields)
        return Launch("draft.transform_rows", count * ceil_div(job.width, 1024), 1024, 128, job)

    def _norm(self, name: str, count: int, source: Rows, target: Rows, **fields: Any) -> Launch:
        return self._rows(RowOp.NORMALISE, count, source, target, weights=self._at(name), **fields)

    def _look_up(self, name: str, count: int, offset: int, target: Rows, factors: Rows = (0, 0)) -> Launch:
        matrix = self._dense(name)
        return self._rows(
            RowOp.LOOK_UP, count, (0, 0), target, factors, matrix=matrix, width=matrix.width, offset=offset
        )

    def _taps(self) -> Rows:
        return self.engine.address["tap 0"], len(self.model.taps) * self.config.hidden

    def _embed(self, count: int, offset: int, target: Rows) -> Launch:
        if EMBEDDING in self.model.tensors:
            return self._look_up(EMBEDDING, count, offset, target)
        return self.engine.prefill(1).embed(count, offset, target[0])

    def _head(self, count: int, first: int = 0) -> Launch:
        if OUTPUT in self.model.tensors:
            return self._project(OUTPUT, count, self._buffer("y", first), self.logits())
        return self._verifier.head(count, self._buffer("x", first)[0], self._at("head gain"))

    def _attention(self, layer: int, count: int, offset: int, h: Rows, only_store: bool = False) -> Launches:
        c, column = self.config, 0
        for part in "qkv":
            name = tensor_name(layer, f"attn_{part}")
            if part != "q" or not only_store:
                yield self._project(name, count, h, self._buffer("qkv", 0, column))
            column += self.plan.matrices[name].rows
        shape = {key: getattr(c, key) for key in ("heads", "kv_heads", "head_size", "rope_size", "rope_gain", "eps")}
        step = abi.Step(control=self.engine.address["control"], rope_turns=self._at("rope_turns"), **shape)
        step.context, step.value_heads = self.engine.context, c.hybrid  # which gives queries their gates
        phase = abi.Phase(
            table=self._at(f"norms {layer}"), state=self._at(f"keys {layer}"), history=self._at(f"values {layer}")
        )
        job = abi.Batch(step, phase, wide=self._at("qkv"), parts=self._at("attended"), mixer=self._at("queries"))
        job.tokens, job.stride, job.offset, job.window = count, column, offset, self.model.windows[layer]
        yield from attention_launches(job, self.engine.device.card)[: 1 if only_store else 2]
        if c.hybrid and not only_store:
            attended = self._buffer("attended")
            yield self._rows(
                RowOp.GATE, count, attended, attended, self._buffer("qkv"), width=attended[1], group=c.head_size
            )

    def _feed_forward(self, layer: int, count: int, offset: int, h: Rows) -> Launches:
        width, both = self.config.feed_forward, self._buffer("gate_up")
        yield self._project(tensor_name(layer, "ffn_gate"), count, h, both)
        yield self._project(tensor_name(layer, "ffn_up"), count, h, self._buffer("gate_up", 0, width))
        yield self._rows(RowOp.GATE_UP, count, both, both, width=width)

    def _half_layer(self, layer: int, part: str, count: int, offset: int) -> Launches:
        x, h, u, base = self._buffer("x"), self._buffer("h"), self._buffer("u"), f"blk.{layer}.{part}_conv_base"
        block: Callable[[int, int, int, Rows], Launches] = self._attention if part == "attn" else self._feed_forward
        norm, output, result = ("attn_norm", "attn_output", "attended")
        if part == "ffn":
            norm, output, result = (self.config.second_norm, "ffn_down", "gate_up")

        def convolve(side: int, target: Rows) -> Launch:
            taps = self._buffer("taps", 0, side * self.plan.strides["taps"] // 2)
            weights, group = self._at(base) + 8 * side * self.config.hidden, self.model.conv_group
            return self._rows(RowOp.CONVOLVE, count, u, target, taps, weights=weights, group=group, accumulate=side)

        wrapped = base in self.model.tensors
        yield self._norm(tensor_name(layer, norm), count, x, u if wrapped else h)
        if wrapped:
            yield self._project(tensor_name(layer, f"{part}_conv_proj"), count, u, self._buffer("taps"))
            yield convolve(0, h)
        yield from block(layer, count, offset, h)
        yield self._project(tensor_name(layer, output), count, self._buffer(result), u if wrapped else x, not wrapped)
        if wrapped:
            yield convolve(1, x)

    def _layers(self, count: int, offset: int) -> Launches:
        for layer in range(len(self.config.recurrent)):
            for part in ("attn", "ffn"):
                yield from self._half_layer(layer, part, count, offset)
        yield self._norm(OUTPUT_NORM, count, self._buffer("x"), self._buffer("y"))

    def _mtp_input(self, count: int, offset: int) -> Launches:
        """Up to the anchor the states are the target's; past it, `y` still holds the drafter's own."""
        y, u, joined = self._buffer("y"), self._buffer("u"), self._buffer("joined")
        if offset <= 0:
            yield self._norm("target norm", count, self._taps(), y, from_taps=True, offset=offset - 1)
        yield self._embed(count, offset, u)
        yield self._norm("nextn.enorm.weight", count, u, joined)
        yield self._norm("nextn.hnorm.weight", count, y, self._buffer("joined", 0, self.config.hidden))
        yield self._project("nextn.eh_proj.weight", count, joined, self._buffer("x"))

    def _feed(self, count: int, offset: int) -> Launches:
        x, h, joined = self._buffer("x"), self._buffer("h"), self._buffer("joined")
        if self.model.kind == MTP:
            yield from self._mtp_input(count, offset)
        else:
            yield self._rows(
                RowOp.COPY, count, self._taps(), joined, width=self._taps()[1], from_taps=True, offset=offset
            )
            yield self._project("fc.weight", count, joined, x)
        yield self._norm(
            tensor_name(0, "attn_norm") if self.model.kind == MTP else "enc.output_norm.weight", count, x, h
        )
        for layer in range(len(self.config.recurrent)):
            yield from self._attention(layer, count, offset, h, only_store=True)

    def _draft(self, count: int) -> Launches:
        model, query, first = self.model, self._buffer("query"), self.model.skips_anchor
        if model.kind != MTP:
            yield self._embed(count + first, 0, self._buffer("x"))
            if model.log_snr:
                yield self._rows(
                    RowOp.COPY, count + first, (self._at("noise"), self.config.hidden), self._buffer("x"), accumulate=1
                )
            yield from self._layers(count + first, 0)
            yield self._head(count, first)
            if model.kind != DSPARK:
                yield self._project("selector_hidden.weight", count, self._buffer("y", first), self._buffer("selector"))
        for j in range(count):
            pick = self.engine.sampler(GREEDY, self.logits(0 if model.kind == MTP else j)[0], offset=j + 1)
            if model.kind == MTP:
                yield from (*self._mtp_input(1, j), *self._layers(1, j), self._head(1), pick)
            elif model.kind == DSPARK:
                yield self._look_up("markov_w1.weight", 1, j, query)
                yield from (self._project("markov_w2.weight", 1, query, self.logits(j), accumulate=True), pick)
            else:
                yield self._look_up("selector_predecessor.weight", 1, j, query, self._buffer("selector", j))
                job = abi.Select(pick.argument, self._dense("selector_successor.weight"), query[0])
                job.sample.top_k, job.sample.top_p = model.top_k, 1
                yield Launch("draft.select_successor", 1, abi.SAMPLE_THREADS, SAMPLE_SHARED_BYTES, job)

    def reset(self, context: int) -> None:
        if self._context != self.engine.context:  # the engine's buffers have moved
            self._feed_list = cache(lambda count, offset: list(self._feed(count, offset)))
            self.draft_list = cache(lambda count: list(self._draft(count)))
        self.fed, self._context, (taps, stride) = 0, self.engine.context, self._taps()
        self.engine.after_batch = self.catch_up
        self.engine.device.zero(taps + 4 * stride * (abi.TAP_ROWS - 1), 4 * stride, self.engine.stream)  # position -1

    def catch_up(self) -> None:
        """Takes in the positions that the target has run since: at most a batch, or their taps are gone."""
        for start in range(self.fed, self.engine.position, FEED_ROWS):
            behind = self.engine.position - start
            self.engine.launch(self._feed_list(min(FEED_ROWS, behind), -behind))
        self.fed = self.engine.position

    def draft(self, anchor: int, count: int) -> list[int]:
        engine = self.engine
        self.catch_up()
        engine.write("tokens", np.array([anchor] + [self.model.mask_token] * count, np.int32), 4 * engine.position)
        engine.launch(self.draft_list(count))
        return [max(0, token) for token in engine.collect(count)]  # a broken drafter only drafts badly
