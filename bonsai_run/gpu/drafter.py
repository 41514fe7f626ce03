"""The model drafters on the GPU: lists of launches that follow `cpu/drafter.py` step by step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bonsai_run.files.config import EMBEDDING, OUTPUT, OUTPUT_NORM, tensor_name
from bonsai_run.files.drafter import DFLASH, DSPARK, MTP
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Launch, Transform, ceil_div
from bonsai_run.gpu.memory import Stream
from bonsai_run.gpu.plan import FEED_TOKENS, DraftPlan, SequencePlan, encode
from bonsai_run.gpu.prefill import attention_launches, embed_launch
from bonsai_run.gpu.sequence import GpuSequence
from bonsai_run.gpu.step import RowsStep, make_table, sampler, shape_argument, write_table
from bonsai_run.gpu.weights import tensor_pieces, upload_file

Launches = Iterator[Launch]
_MAX_LAG = abi.PREFILL_TOKENS // 2  # of positions that wait in the taps while nothing is drafted


class Vectors(NamedTuple):
    """One for each token."""

    address: int = 0
    stride: int = 0  # in floats


_NONE = Vectors()


@dataclass(frozen=True)
class Target:
    """What a drafter borrows: the embedding and head of a step, and a sequence's taps."""

    step: RowsStep
    sequence: SequencePlan

    def embed(self, count: int, offset: int, target: Vectors) -> Launch:
        (phase,) = encode(self.step.plan.ops[:1], 1, self.step.buffers)
        return embed_launch(abi.Prefill(self.step.argument(), phase, target.address, tokens=count, offset=offset))


class GpuDrafter:
    """`offset` places a launch's first token relative to the table's row, so the lists can be reused."""

    def __init__(self, stream: Stream, plan: DraftPlan, target: Target) -> None:
        self.plan = plan
        self.model = plan.model
        self.config = plan.model.config
        self._stream = stream
        self._target = target
        self._table = target.step.buffers["table"]
        self._buffers = stream.allocate_zeroed(plan.sizes())
        self._mailbox = stream.own(stream.device.allocate_pinned(4 * self.model.max_drafts)).view(np.int32)
        self._feeds: dict[tuple[int, int], list[Launch]] = {}
        self._drafts: dict[int, list[Launch]] = {}
        self._heads: dict[int, dict[int, Launch]] = {}
        stream.write(self._buffers["rope_turns"], self.config.rope_turns())
        file = self.model.file
        assert file
        pieces = [p for name, t in plan.matrices.items() for p in tensor_pieces(file, t, partial(self._convert, name))]
        upload_file(stream, file, pieces, plan.vectors, self._buffers)

    def _at(self, name: str) -> int:
        return self._buffers[name].address

    def _buffer(self, name: str, token: int = 0, column: int = 0) -> Vectors:
        stride = self.plan.strides[name]
        return Vectors(self._at(name) + 4 * (token * stride + column), stride)

    def _logits(self, row: int = 0) -> Vectors:
        return Vectors(self._target.step.logits(row).address, self._target.step.stride // 4)

    def _dense(self, name: str, first: int = 0, rows: int = 0) -> Any:
        tensor, start = self.plan.matrices[name], self._at(name)
        scales = start + tensor.rows * tensor.width + first * tensor.width // 16
        return abi.Dense(start + first * tensor.width, scales, rows or tensor.rows, tensor.width)

    def _convert(self, name: str, source: Any, first: int, rows: int) -> Launch:
        job = abi.Convert(source, self._dense(name, first, rows))
        return Launch(
            "draft.convert", ceil_div(rows * job.target.width, abi.CONVERT_THREADS), abi.CONVERT_THREADS, 0, job
        )

    def _job(self, count: int, source: Vectors, target: Vectors, **fields: Any) -> Any:
        job = abi.DraftJob(table=self._table.address, count=count, eps=self.config.eps, **fields)
        job.source, job.source_stride = source
        job.target, job.target_stride = target
        return job

    def _project(self, name: str, count: int, source: Vectors, target: Vectors, accumulate: bool = False) -> Launch:
        job = self._job(count, source, target, matrix=self._dense(name), accumulate=accumulate)
        warps = min(abi.DENSE_WARPS, job.matrix.width // 64)
        blocks = ceil_div(job.matrix.rows, abi.DENSE_ROWS) * ceil_div(count, abi.DENSE_TOKENS)
        return Launch("draft.dense", blocks, 32 * warps, abi.DENSE_WARP_BYTES * warps, job)

    def _transform(
        self, kind: Transform, count: int, source: Vectors, target: Vectors, extra: Vectors = _NONE, **fields: Any
    ) -> Launch:
        job = self._job(count, source, target, transform=kind, **{"width": self.config.hidden, **fields})
        job.extra, job.extra_stride = extra
        threads = abi.TRANSFORM_THREADS
        return Launch("draft.transform", count * ceil_div(job.width, threads), threads, 4 * threads // 32, job)

    def _norm(self, name: str, count: int, source: Vectors, target: Vectors) -> Launch:
        return self._transform(Transform.NORMALISE, count, source, target, weights=self._at(name))

    def _from_taps(self, kind: Transform, count: int, offset: int, target: Vectors, **fields: Any) -> Launch:
        sequence = self._target.sequence
        launch = self._transform(
            kind, count, Vectors(0, width := sequence.tap_bytes // 4), target, width=width, **fields
        )
        job = launch.argument
        job.offset = offset
        job.tap = sequence.recurrent_bytes
        job.tap_positions = sequence.taps.positions
        return launch

    def _look_up(self, name: str, count: int, offset: int, target: Vectors, factors: Vectors = _NONE) -> Launch:
        matrix = self._dense(name)
        return self._transform(
            Transform.LOOK_UP, count, _NONE, target, factors, matrix=matrix, width=matrix.width, offset=offset
        )

    def _embed(self, count: int, offset: int, target: Vectors) -> Launch:
        if EMBEDDING in self.model.tensors:
            return self._look_up(EMBEDDING, count, offset, target)
        return self._target.embed(count, offset, target)

    def _scores_by(self, name: str, count: int, source: Vectors, row: int, accumulate: bool = False) -> Launches:
        launch = self._project(name, count, source, self._logits(row), accumulate)
        if self.model.head_tokens is not None:
            launch.argument.extra = self._at("head tokens")
            absent = Vectors(self._at("absent"))
            if not accumulate:
                yield self._transform(Transform.COPY, count, absent, self._logits(row), width=self.config.vocabulary)
        yield launch

    def _head(self, count: int, first: int = 0) -> list[Launch]:
        if OUTPUT in self.model.tensors:
            return list(self._scores_by(OUTPUT, count, self._buffer("y", first), 0))
        if first not in self._heads:
            source = self._buffers["x"].part(4 * first * self.config.hidden)
            self._heads[first] = self._target.step.head(source, self._buffers["head gain"])
        return [self._heads[first][count]]

    def _attention(self, layer: int, count: int, offset: int, h: Vectors, only_store: bool = False) -> Launches:
        c, column = self.config, 0
        for part in "qkv":
            name = tensor_name(layer, f"attn_{part}")
            if part != "q" or not only_store:
                yield self._project(name, count, h, self._buffer("qkv", 0, column))
            column += self.plan.matrices[name].rows
        keys, values = self.plan.planes[layer]
        step = shape_argument(c, self._table, self._buffers["rope_turns"])
        phase = abi.Phase(constants=self._at(f"norms {layer}"), keys=keys.offset, values=values.offset)
        job = abi.Prefill(step, phase, wide=self._at("qkv"), parts=self._at("attended"), mixer=self._at("queries"))
        job.tokens = count
        job.stride = column
        job.offset = offset
        job.window = self.model.windows[layer]
        yield from attention_launches(job, self._stream.device.card)[: 1 if only_store else 2]
        if c.gated_queries and not only_store:
            attended = self._buffer("attended")
            yield self._transform(
                Transform.GATE, count, attended, attended, self._buffer("qkv"), width=attended.stride, group=c.head_size
            )

    def _feed_forward(self, layer: int, count: int, offset: int, h: Vectors) -> Launches:
        width, both = self.config.feed_forward, self._buffer("gate_up")
        yield self._project(tensor_name(layer, "ffn_gate"), count, h, both)
        yield self._project(tensor_name(layer, "ffn_up"), count, h, self._buffer("gate_up", 0, width))
        yield self._transform(Transform.GATE_UP, count, both, both, width=width)

    def _half_layer(self, layer: int, part: str, count: int, offset: int) -> Launches:
        x = self._buffer("x")
        h = self._buffer("h")
        u = self._buffer("u")
        base = f"blk.{layer}.{part}_conv_base"
        block: Callable[[int, int, int, Vectors], Launches] = self._attention if part == "attn" else self._feed_forward
        norm, output, result = ("attn_norm", "attn_output", "attended")
        if part == "ffn":
            norm, output, result = self.config.second_norm, "ffn_down", "gate_up"

        def convolve(side: int, target: Vectors) -> Launch:
            dynamic = self._buffer("dynamic", 0, side * self.plan.strides["dynamic"] // 2)
            weights = self._at(base) + 8 * side * self.config.hidden
            group = self.model.conv_group
            return self._transform(
                Transform.CONVOLVE, count, u, target, dynamic, weights=weights, group=group, accumulate=side
            )

        wrapped = base in self.model.tensors
        yield self._norm(tensor_name(layer, norm), count, x, u if wrapped else h)
        if wrapped:
            yield self._project(tensor_name(layer, f"{part}_conv_proj"), count, u, self._buffer("dynamic"))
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

    def _mtp_input(self, count: int, offset: int, is_guess: bool = False) -> Launches:
        """Up to the anchor the states are the target's; for a guess, `y` still holds the drafter's own."""
        y = self._buffer("y")
        u = self._buffer("u")
        joined = self._buffer("joined")
        if not is_guess:
            yield self._from_taps(Transform.NORMALISE, count, offset - 1, y, weights=self._at("target norm"))
        yield self._embed(count, offset, u)
        yield self._norm("nextn.enorm.weight", count, u, joined)
        yield self._norm("nextn.hnorm.weight", count, y, self._buffer("joined", 0, self.config.hidden))
        yield self._project("nextn.eh_proj.weight", count, joined, self._buffer("x"))

    def _feed(self, count: int, offset: int) -> Launches:
        x = self._buffer("x")
        h = self._buffer("h")
        joined = self._buffer("joined")
        if self.model.kind == MTP:
            yield from self._mtp_input(count, offset)
        else:
            yield self._from_taps(Transform.COPY, count, offset, joined)
            yield self._project("fc.weight", count, joined, x)
        yield self._norm(
            tensor_name(0, "attn_norm") if self.model.kind == MTP else "enc.output_norm.weight", count, x, h
        )
        for layer in range(len(self.config.recurrent)):
            yield from self._attention(layer, count, offset, h, only_store=True)

    def _pick(self, row: int, ahead: int) -> Launch:
        step = self._target.step
        return sampler(step.buffers, self.config.vocabulary, step.logits(row), ahead=ahead)

    def _draft_by_mtp(self, count: int) -> Launches:
        for j in range(count):
            yield from (*self._mtp_input(1, j, j > 0), *self._layers(1, j), *self._head(1), self._pick(0, j))

    def _draft_block(self, count: int) -> Launches:
        model = self.model
        x = self._buffer("x")
        query = self._buffer("query")
        first = int(self.model.skips_anchor)
        yield self._embed(count + first, 0, x)
        if model.log_snr:
            yield self._transform(Transform.COPY, count + first, Vectors(self._at("noise"), x.stride), x, accumulate=1)
        yield from self._layers(count + first, 0)
        if model.kind == DFLASH:
            yield self._project("selector_hidden.weight", count, self._buffer("y", first), self._buffer("selector"))
        for j in range(count):
            if not (row := j % abi.STEP_ROWS):
                yield from self._head(min(abi.STEP_ROWS, count - j), first + j)
            if model.kind == DSPARK:
                yield self._look_up("markov_w1.weight", 1, j, query)
                yield from self._scores_by("markov_w2.weight", 1, query, row, accumulate=True)
                yield self._pick(row, j)
            else:
                yield self._look_up("selector_predecessor.weight", 1, j, query, self._buffer("selector", j))
                job = abi.Select(self._pick(row, j).argument, self._dense("selector_successor.weight"), query.address)
                yield Launch("draft.select_successor", 1, abi.SAMPLE_THREADS, abi.SAMPLE_SHARED_BYTES, job)

    def catch_up(self, sequence: GpuSequence) -> None:
        """Takes in the positions that the target has run since, while their taps last."""
        length = len(sequence.tokens)
        if sequence.fed < length:
            write_table(self._stream, self._table, make_table([sequence.row(sequence.fed)]))
        for start in range(sequence.fed, length, FEED_TOKENS):
            if (key := (min(FEED_TOKENS, length - start), start - sequence.fed)) not in self._feeds:
                self._feeds[key] = list(self._feed(*key))
            self._stream.launch(*self._feeds[key])
        sequence.fed = length

    def keep_up(self, sequence: GpuSequence) -> None:
        if len(sequence.tokens) - sequence.fed >= _MAX_LAG:
            self.catch_up(sequence)

    def draft(self, sequence: GpuSequence, anchor: int, count: int) -> list[int]:
        self.catch_up(sequence)
        sequence.check_room(count)
        sequence.write_tokens([anchor] + [self.model.mask_token] * count)
        draw = abi.Draw(top_k=self.model.top_k if self.model.kind == DFLASH else 1, top_p=1)
        draw.halts = (abi.NO_TOKEN,) * abi.MAX_HALTS
        write_table(
            self._stream,
            self._table,
            make_table([sequence.row(len(sequence.tokens))], (draw,), self._mailbox.ctypes.data),
        )
        if count not in self._drafts:
            self._drafts[count] = list((self._draft_by_mtp if self.model.kind == MTP else self._draft_block)(count))
        self._stream.launch(*self._drafts[count])
        self._stream.synchronize()
        return [max(0, token) for token in self._mailbox[:count].tolist()]  # a broken drafter only drafts badly
