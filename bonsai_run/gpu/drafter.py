"""The draft models on the GPU. The prompt's ops run their layers, with a product of their own for few tokens. This
adds their inputs and heads, as `cpu/drafter.py` has them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from bonsai_run.cpu.drafter import confidences, likely_part
from bonsai_run.files.config import EMBEDDING, OUTPUT, OUTPUT_NORM, tensor_name
from bonsai_run.files.drafter import DraftModel
from bonsai_run.gpu import abi, encode
from bonsai_run.gpu.abi import Buffers, Launch, Source, Vectors, ceil_div
from bonsai_run.gpu.plan import DraftPlan, Matrix, Op
from bonsai_run.gpu.prefill import Pass, Pending
from bonsai_run.gpu.sequence import GpuSequence
from bonsai_run.gpu.step import RowsStep, sample_launch, write_table
from bonsai_run.gpu.weights import upload_weights
from bonsai_run.options.sampling import SampleParams, Sampling
from bonsai_run.options.settings import DFLASH, DSPARK, MTP

_MAX_LAG = abi.PREFILL_TOKENS // 2  # of positions that wait in the taps while nothing is drafted


class DraftPass(Pass):
    """`target` is the step whose embedding, head and logits the drafter borrows."""

    def __init__(self, plan: DraftPlan, target: RowsStep, buffers: Buffers, tokens: int, offset: int = 0) -> None:
        super().__init__(plan, target.stream.device.card, buffers, tokens, offset=offset)
        self._plan = plan
        self._model = plan.model
        self._target = target
        self._hidden = hidden = plan.config.hidden
        self._residuals = Vectors(self.at("residuals"), hidden)
        self._spare = Vectors(self.at("parts"), hidden)  # which is free outside a layer

    def _elementwise(self, kernel: str, args: Any) -> None:
        blocks = args.tokens * ceil_div(args.width, abi.VECTOR_THREADS)
        self.add(f"draft.{kernel}", blocks, abi.VECTOR_THREADS, 4 * abi.VECTOR_THREADS // 32, args)

    def prepare(self, op: Op, first: int, count: int) -> None:
        super().prepare(op, first, count)
        launch = self.launches[-1]
        if op.matrix and op.matrix.rotation:
            launch.argument.gain = self.at(self._plan.signed(self.pending.gain, op.matrix.width))
        if count <= abi.FEW_TOKENS:
            self.launches[-1] = replace(launch, kernel="draft.prepare", threads=abi.FEW_PREPARE_THREADS)

    def _segments(self, rows: int, columns: int) -> int:
        return 1  # the warps of a block share out the inputs instead

    def _matmul(self, matrix: Matrix, args: Any) -> None:
        if args.tokens > abi.FEW_TOKENS:
            return super()._matmul(matrix, args)
        blocks = ceil_div(matrix.tiles, 2) * ceil_div(args.tokens, abi.STEP_ROWS)
        warps = ceil_div(matrix.columns, ceil_div(matrix.columns, abi.FEW_WARPS))
        self.add("draft.multiply", blocks, 32 * warps, abi.COLUMN_SUM_BYTES * warps, args)

    def _normalise(self, weights: str, source: Any, output: Any) -> None:
        args = abi.NormArgs(self.tokens, self._hidden, output, source, self.at(weights), self._plan.config.eps)
        self._elementwise("normalise", args)

    def _read_taps(self, back: int, output: Any) -> None:
        sequence = self._plan.sequence
        row = self.at("table") + abi.Table.rows.offset + abi.Rows.all.offset
        ring = (sequence.recurrent_bytes, sequence.taps.positions, self.offset - back)
        self._elementwise("read_taps", abi.TapsArgs(self.tokens, sequence.tap_bytes // 4, output, row, *ring))

    def _into_wide(self, stride: int) -> Any:
        """Where to put the next product's input."""
        self.pending, self.stride = Pending(Source.FROM_WIDE), stride
        return Vectors(self.at("wide"), stride)

    def _look_up(self, table: str, output: Any, offset: int, tokens: int) -> None:
        if own := self._plan.tables.get(table):
            matrix = encode.matrix(own, self._buffers)
            signs = self.at(self._plan.signed("", own.width)) if own.rotation else None
        else:
            op, buffers = self._target.plan.embed, self._target.buffers
            assert op.matrix
            matrix, signs = encode.matrix(op.matrix, buffers), encode.address(buffers, op.signs)
        self.embed(matrix, signs, output.data, output.stride, offset, tokens)

    def _convolve(self, name: str, side: int, source: Any, output: Any) -> None:
        """Side 0 makes half a layer's input, and side 1 adds its result to the residuals."""
        width = self._plan.handoffs[f"{name}_conv_proj.weight"] // 4
        args = abi.ConvolveArgs(self.tokens, self._hidden, output, source, group=self._model.conv_group)
        args.dynamic = Vectors(self.at("dynamic") + side * 8 * self._hidden // args.group, width)
        args.weights = self.at(f"{name}_conv_base") + side * 8 * self._hidden
        args.accumulates = side
        self._elementwise("convolve", args)

    def _half_layer(self, ops: list[Op], name: str, window: int) -> None:
        if projection := self._plan.projections.get(f"{name}_conv_proj.weight"):
            self.product(projection, output="dynamic")
            self._normalise(self.pending.gain, self._residuals, self._spare)
            self._convolve(name, 0, self._spare, self._into_wide(self._hidden))
        for op in ops:
            self.run(op, window)
        if projection:
            self.launches[-1].argument.residuals = None  # so the last product leaves its result in `parts`
            self._convolve(name, 1, self._spare, self._residuals)

    def layers(self) -> None:
        self.pending = Pending(Source.FROM_RESIDUAL, tensor_name(0, "attn_norm"))
        for layer, (attention, feed_forward) in enumerate(self._plan.halves):
            self._half_layer(attention, f"blk.{layer}.attn", self._model.windows[layer])
            self._half_layer(feed_forward, f"blk.{layer}.ffn", 0)

    def mtp_input(self, guessed_by: int | None = None) -> None:
        """Up to the anchor the states are the target's. A guess takes that of token `guessed_by` in the last pass."""
        joined, states = self._into_wide(2 * self._hidden), self._residuals
        if guessed_by is None:
            self._read_taps(1, states)
            self._normalise("target norm", states, self._spare)
        else:
            self._normalise(OUTPUT_NORM, Vectors(states.data + 4 * self._hidden * guessed_by, 0), self._spare)
        self._normalise("nextn.hnorm.weight", self._spare, Vectors(joined.data + 4 * self._hidden, joined.stride))
        self._look_up(EMBEDDING, self._spare, 0, self.tokens)
        self._normalise("nextn.enorm.weight", self._spare, joined)
        self.product(self._plan.projections["nextn.eh_proj.weight"], output="residuals")

    def block_input(self) -> None:
        self._look_up(EMBEDDING, self._residuals, 0, self.tokens)
        if self._model.log_snr:
            noise = Vectors(self.at("noise"), self._hidden)
            self._elementwise("scatter", abi.ScatterArgs(self.tokens, self._hidden, self._residuals, noise, None, True))

    def _keys_and_values(self, project: Op) -> None:
        """The product that attention reads, without the queries that come first in it."""
        whole = project.matrix
        assert whole
        skipped = sorted(whole.first_tiles.values())[1]
        self._buffers = self._buffers | {
            "key weights": self._buffers[whole.name].part(skipped * whole.tile_bytes),
            "keys": self._buffers["wide"].part(4 * skipped * abi.TILE_ROWS),
        }
        rest = replace(whole, name="key weights", tiles=whole.tiles - skipped)
        self.product(replace(project, matrix=rest), output="keys")

    def feed(self) -> list[Launch]:
        """Fills the drafter's KV cache for positions that the target has run."""
        if self._model.kind == MTP:
            self.mtp_input()
        else:
            self._read_taps(0, self._into_wide(self._plan.sequence.tap_bytes // 4))
            self.product(self._plan.projections["fc.weight"], output="residuals")
        norm = tensor_name(0, "attn_norm") if self._model.kind == MTP else "enc.output_norm.weight"
        self.pending = Pending(Source.FROM_RESIDUAL, norm)
        for (project, attend, *_), _ in self._plan.halves:
            self._keys_and_values(project)
            self.attention(attend, only_append=True)
        return self.launches

    def _to_logits(self, row: int, count: int, accumulates: bool) -> None:
        """From `wide` into the target's logits. A short head has scores for only some tokens."""
        tokens, vocabulary = self._model.head_tokens, self._plan.config.vocabulary
        logits = Vectors(self._target.logits(row).address, self._target.stride // 4)
        args = abi.ScatterArgs(count, vocabulary, logits, Vectors(self.at("wide"), self.stride), None, accumulates)
        if tokens is not None:
            args.width, args.places = len(tokens), self.at("head tokens")
            if not accumulates:
                self._elementwise("scatter", abi.ScatterArgs(count, vocabulary, logits, Vectors(self.at("absent"), 0)))
        self._elementwise("scatter", args)

    def project_states(self, name: str, first: int, count: int, output: str = "wide") -> None:
        self.pending = Pending(Source.FROM_RESIDUAL, OUTPUT_NORM)
        self.product(self._plan.projections[name], first, count, output)

    def head(self, first: int, count: int) -> None:
        if OUTPUT in self._plan.projections:
            self.project_states(OUTPUT, first, count)
            self._to_logits(0, count, accumulates=False)
        else:
            residuals = self._buffers["residuals"].part(4 * first * self._hidden)
            self.launches.append(self._target.head(residuals, self._buffers["head gain"])[count])

    def sample(self, row: int, ahead: int, probabilities: int) -> None:
        """Samples draft number `ahead` from that row of logits. In a block, the draft before it has a say.
        `probabilities` is where theirs go, or 0."""
        kind, rank, target = self._model.kind, self._model.rank, self._target
        launch = sample_launch(target.buffers, self._plan.config.vocabulary, target.logits(row), ahead=ahead)
        if kind != DSPARK and OUTPUT not in self._plan.projections:  # the logits are as the target's head left them
            blocks = launch.argument.blocks = target.geometry.blocks
            launch.argument.candidates = target.buffers["candidates"].address + 16 * row * blocks
        args = abi.SelectArgs(launch.argument, probability=probabilities and probabilities + 4 * ahead)
        if kind == DSPARK:
            self._look_up("markov_w1.weight", self._into_wide(rank), ahead, 1)
            self.product(self._plan.projections["markov_w2.weight"], count=1)
            self._to_logits(row, 1, accumulates=True)
        elif kind == DFLASH:
            self._look_up("selector_predecessor.weight", Vectors(self.at("previous"), rank), ahead, 1)
            args.successors = encode.matrix(self._plan.tables["selector_successor.weight"], self._buffers)
            args.predecessor, args.selector = self.at("previous"), self.at("selector") + 4 * ahead * rank
        shared_bytes = launch.shared_bytes + 4 * args.successors.width
        self.launches.append(replace(launch, kernel="draft.select_draft", shared_bytes=shared_bytes, argument=args))


def _mtp_launches(start: Callable[..., DraftPass], ahead: int, unfed: int, probabilities: int) -> list[Launch]:
    """Of draft number `ahead`. The first takes in the `unfed` positions before the anchor too, at no extra cost."""
    own = start(1, ahead) if ahead else start(unfed + 1, -unfed)
    own.mtp_input(unfed if ahead else None)
    own.layers()
    own.head(own.tokens - 1, 1)
    own.sample(0, ahead, probabilities)
    return own.launches


def _block_launches(start: Callable[..., DraftPass], model: DraftModel, count: int, probabilities: int) -> list[Launch]:
    own = start(count + (first := int(model.skips_anchor)))
    own.block_input()
    own.layers()
    if model.kind == DFLASH:
        own.project_states("selector_hidden.weight", first, count, "selector")
    for ahead in range(count):
        if not (row := ahead % abi.STEP_ROWS):
            own.head(first + ahead, min(abi.STEP_ROWS, count - ahead))
        own.sample(row, ahead, probabilities)
    return own.launches


class GpuDrafter:
    def __init__(self, plan: DraftPlan, target: RowsStep) -> None:
        self._model = model = plan.model
        self._stream = stream = target.stream
        self._table = target.buffers["table"]
        shared = {name: own for name, own in target.buffers.items() if not name.startswith("steps ")}
        buffers = shared | stream.allocate_zeroed(plan.scratch) | upload_weights(stream, plan, target.geometry)
        stream.write(buffers["rope_turns"], plan.config.rope_turns())
        self._residuals = buffers["residuals"]
        tokens, probabilities = stream.own(stream.device.allocate_pinned(8 * model.max_drafts)).reshape(2, -1)
        self._mailbox, self._probabilities = tokens.view(np.int32), probabilities.view(np.float32)
        start = partial(DraftPass, plan, target, buffers)
        self._feed = lru_cache(64)(lambda count: start(count).feed())
        self._short_feed = cache(lambda count: stream.capture(self._feed(count)))
        self._mtp = cache(lambda *options: stream.capture(_mtp_launches(start, *options)))
        self._block = cache(lambda *options: stream.capture(_block_launches(start, model, *options)))
        best = (Sampling(temperature=1, top_k=top_k, top_p=1) for top_k in (1, model.candidates))
        self._greedy, self._weighing = (encode.sample_params(SampleParams(own), plan.config.vocabulary) for own in best)

    def catch_up(self, sequence: GpuSequence) -> None:
        """Takes in the positions that the target has run since, while their taps last."""
        if count := len(sequence.tokens) - sequence.fed:
            write_table(self._stream, self._table, encode.table([sequence.row(sequence.fed)]))
            if count <= abi.STEP_ROWS:  # as after every round
                self._stream.replay(self._short_feed(count))
            else:
                self._stream.launch(*self._feed(count))
            sequence.fed += count

    def keep_up(self, sequence: GpuSequence) -> None:
        if len(sequence.tokens) - sequence.fed >= _MAX_LAG:
            self.catch_up(sequence)

    def _queue(self, sequence: GpuSequence, count: int, probabilities: int) -> None:
        if self._model.kind == MTP:
            unfed, sequence.fed = len(sequence.tokens) - sequence.fed, len(sequence.tokens)
            for ahead in range(count):  # from the third on, passes are alike whatever the first took in
                self._stream.replay(self._mtp(ahead, unfed if ahead < 2 else 0, probabilities))
        else:
            self._stream.fill(sequence.next_tokens(count + 1).part(4), self._model.mask_token)
            self._stream.replay(self._block(count, probabilities))

    def draft(self, sequence: GpuSequence, anchor: int, count: int, least: float) -> list[int]:
        model = self._model
        if model.kind != MTP or len(sequence.tokens) - sequence.fed >= abi.STEP_ROWS:
            self.catch_up(sequence)
        sequence.check_room(count)
        self._stream.fill(sequence.next_tokens(1), anchor)
        weighs = least > 0 and not model.confidence_head
        params = self._weighing if weighs or model.kind == DFLASH else self._greedy
        table = encode.table([sequence.row(len(sequence.tokens))], (params,), self._mailbox.ctypes.data)
        write_table(self._stream, self._table, table)
        self._queue(sequence, count, self._probabilities.ctypes.data * weighs)
        self._stream.synchronize()
        drafts = [max(0, token) for token in self._mailbox[:count].tolist()]  # a broken drafter only drafts badly
        if least and model.confidence_head:
            rows = self._stream.read(self._residuals, np.float32, (count + model.skips_anchor) * model.config.hidden)
            own = confidences(model, rows.reshape(-1, model.config.hidden)[-count:], [anchor, *drafts[:-1]])
            return likely_part(drafts, own, least)
        return likely_part(drafts, self._probabilities[: count * weighs], least)
