"""Lists the launches of a draft model, as `cpu/drafter.py` defines it.

A drafter's layers run as a prefill pass. This module adds its inputs and its head. For up to
FEW_TOKENS tokens, drafters use a separate int8 matmul, with one thread block for 16 weight rows.
"""

from dataclasses import replace
from typing import Any

from bonsai_run.files.config import EMBEDDING, OUTPUT, OUTPUT_NORM, tensor_name
from bonsai_run.gpu import abi, encode
from bonsai_run.gpu.abi import Buffers, InputSource, Launch, Vectors, ceil_div
from bonsai_run.gpu.draft_plan import HEAD_GAIN, SHORT_HEAD, DraftPlan, signed_gain
from bonsai_run.gpu.ops import FusedMatrix, Op
from bonsai_run.gpu.prefill import NextInput, PassBuilder
from bonsai_run.gpu.step import RowsStep, sample_args
from bonsai_run.options.settings import DFLASH, DSPARK

_NORM_SUM_BYTES = 2 * 4 * abi.VECTOR_THREADS // 32  # Each warp has a sum for up to two tokens.


class DraftPass(PassBuilder):
    """What all drafters' passes share. They borrow the embedding, head and logits of `target`."""

    def __init__(
        self, plan: DraftPlan, target: RowsStep, buffers: Buffers, tokens: int, offset: int = 0
    ) -> None:
        super().__init__(plan, target.stream.device.card, buffers, {}, tokens, offset=offset)
        self._plan = plan
        self._model = plan.model
        self._target = target
        self._hidden = plan.config.hidden
        self._residuals = Vectors(self.address("residuals"), self._hidden)
        self._spare = Vectors(self.address("parts"), self._hidden)  # It is free between layers.

    def _input_gain(self, matrix: FusedMatrix) -> str:
        gain = self.next_input.gain
        return signed_gain(gain, matrix.width) if matrix.rotation and gain != HEAD_GAIN else gain

    def _prepare_kernel(self, count: int) -> tuple[str, int]:
        if count > abi.FEW_TOKENS:
            return super()._prepare_kernel(count)
        return "draft.prepare", abi.FEW_PREPARE_THREADS

    def _segments(self, matrix: FusedMatrix) -> int:
        return 1  # The warps of a block divide up the inputs instead.

    def _launch_matmul(self, matrix: FusedMatrix, args: Any) -> None:
        if args.tokens > abi.FEW_TOKENS:
            super()._launch_matmul(matrix, args)
            return
        if matrix.name == SHORT_HEAD:
            args.listed_tiles = self.address("head tiles")
        blocks = ceil_div(matrix.tiles, 2) * ceil_div(args.tokens, abi.STEP_ROWS)
        warps = ceil_div(matrix.columns, ceil_div(matrix.columns, abi.FEW_WARPS))
        self.add("draft.multiply", blocks, 32 * warps, abi.COLUMN_SUM_BYTES * warps, args)

    def _launch_flash(self, args: Any, queries: int, module: str = "draft") -> None:
        """Splits the keys across the card. The splits' results go behind the output, in `parts`."""
        config = self._plan.config
        args.block_queries = min(self._card.tiling.flash_queries, 16 * ceil_div(queries, 16))
        split_blocks = config.kv_heads * ceil_div(queries, args.block_queries)
        room = abi.PREFILL_TOKENS // self.tokens - 2
        args.splits = max(
            1, min(self._card.multiprocessors // split_blocks, abi.MAX_FLASH_SPLITS, room)
        )
        super()._launch_flash(args, queries, module)
        self.add("draft.join_splits", self.tokens * config.heads, config.head_size, 0, args)

    def _elementwise(self, kernel: str, args: Any) -> None:
        blocks = args.tokens * ceil_div(args.width, abi.VECTOR_THREADS)
        self.add(f"draft.{kernel}", blocks, abi.VECTOR_THREADS, _NORM_SUM_BYTES, args)

    def _normalise(self, weights: str, source: Any, output: Any) -> None:
        eps = self._plan.config.eps
        args = abi.NormArgs(self.tokens, self._hidden, output, source, self.address(weights), eps)
        self._elementwise("normalise", args)

    def _read_hidden_states(self, back: int, output: Any) -> None:
        """Copies the target's saved hidden states, from `back` positions before each token."""
        sequence = self._plan.sequence
        args = abi.HiddenStatesArgs(
            tokens=self.tokens,
            width=sequence.hidden_state_bytes // 4,
            output=output,
            row=self.address("table") + abi.StepTable.rows.offset + abi.Rows.all.offset,
            start=sequence.recurrent_bytes,
            positions=sequence.hidden_states.positions,
            offset=self.offset - back,
        )
        self._elementwise("read_hidden_states", args)

    def _start_input(self, width: int) -> Any:
        """Returns the `abi.Vectors` in which the next matmul will find its input."""
        self.next_input = NextInput(InputSource.FROM_ACTIVATIONS)
        self.stride = width
        return Vectors(self.address("activations"), width)

    def _look_up(self, name: str, output: Any, offset: int, tokens: int) -> None:
        """Looks tokens up in one of the drafter's tables, or else in the target's embedding."""
        table = self._plan.tables.get(name)
        if table:
            matrix = encode.matrix(table, self._buffers)
            signs = self.address(signed_gain("", table.width)) if table.rotation else None
        else:
            op = self._target.plan.embed
            assert op.matrix
            matrix = encode.matrix(op.matrix, self._target.buffers)
            signs = encode.address(self._target.buffers, op.signs)
        self.embed(matrix, signs, output, offset, tokens)

    def _half_layer(self, ops: list[Op], name: str, window: int) -> None:
        for op in ops:
            self.run(op, window)

    def _run_layers(self) -> None:
        self.next_input = NextInput(InputSource.FROM_RESIDUAL, tensor_name(0, "attn_norm"))
        for index, layer in enumerate(self._plan.layers):
            self._half_layer(layer.mixer, f"blk.{index}.attn", self._model.windows[index])
            self._half_layer(layer.feed_forward, f"blk.{index}.ffn", 0)

    def _project_keys_and_values(self, project: Op) -> None:
        """Multiplies by attention's projection without the queries, which are its first rows."""
        whole = project.matrix
        assert whole
        query_tiles = sorted(whole.first_tiles.values())[1]
        self._buffers = self._buffers | {
            "key weights": self._buffers[whole.name].part(query_tiles * whole.tile_bytes),
            "keys": self._buffers["activations"].part(4 * query_tiles * abi.TILE_ROWS),
        }
        rest = replace(whole, name="key weights", tiles=whole.tiles - query_tiles)
        self.multiply(replace(project, matrix=rest), self.tokens, output="keys")

    def _fill_cache(self, norm: str) -> list[Launch]:
        """Appends every layer's keys and values, which all come from the residuals after `norm`."""
        self.next_input = NextInput(InputSource.FROM_RESIDUAL, norm)
        prepared_for = None
        for layer in self._plan.layers:
            project, attend, *_ = layer.mixer
            assert project.matrix
            form = (project.matrix.layout, project.matrix.rotation)
            if form != prepared_for:
                self.prepare(project, 0, self.tokens)
                prepared_for = form
            self._project_keys_and_values(project)
            self.attention(attend, only_append=True)
        return self.launches

    def _to_logits(self, row: int, count: int, accumulates: bool) -> None:
        """Moves scores from `activations` to the target's logits, from that row on."""
        vocabulary = self._plan.config.vocabulary
        logits = Vectors(self._target.logits(row).address, self._target.stride // 4)
        scores = Vectors(self.address("activations"), self.stride)
        args = abi.ScatterArgs(count, vocabulary, logits, scores, None, accumulates)
        if self._model.head_tokens is not None:  # A short head has scores for only some tokens.
            args.width = len(self._model.head_tokens)
            args.places = self.address("head tokens")
            if not accumulates:
                absent = Vectors(self.address("absent"), 0)
                self._elementwise("scatter", abi.ScatterArgs(count, vocabulary, logits, absent))
        self._elementwise("scatter", args)

    def _project_states(
        self, name: str, first: int, count: int, output: str = "activations"
    ) -> None:
        self.next_input = NextInput(InputSource.FROM_RESIDUAL, OUTPUT_NORM)
        self.matmul(self._plan.projections[name], first, count, output)

    def _head(self, first: int, count: int) -> None:
        """Leaves the logits of `count` tokens from `first` in the target's first rows."""
        if OUTPUT in self._plan.projections:
            self._project_states(OUTPUT, first, count)
            self._to_logits(0, count, accumulates=False)
        else:
            residuals = self._buffers["residuals"].part(4 * first * self._hidden)
            self.launches.append(self._target.head(residuals, self._buffers[HEAD_GAIN], count))

    def _sample_args(self, row: int, ahead: int) -> Any:
        """Returns the `abi.SampleArgs` of draft number `ahead`, for a row that `_head` left."""
        target = self._target
        vocabulary = self._plan.config.vocabulary
        sample = sample_args(target.buffers, vocabulary, target.logits(row), ahead=ahead)
        sample.stride = target.stride
        # The head's candidates hold only while the logits are as the target's head left them.
        if self._model.kind != DSPARK and OUTPUT not in self._plan.projections:
            sample.blocks = target.geometry.blocks
            sample.candidates = target.buffers["candidates"].address + 16 * row * sample.blocks
        return sample

    def _select_args(self, sample: Any, kind: Any = abi.SelectArgs) -> Any:
        return kind(sample, last_token=self._plan.config.vocabulary - 1)

    def _run_head(
        self, first: int, count: int, ahead: int, uses_short_head: bool, kind: Any = abi.SelectArgs
    ) -> Any:
        """Finds the logits of `count` tokens from `first`, and returns the arguments to select by.

        The first of those tokens gives draft number `ahead`.
        """
        if not (uses_short_head and self._plan.short_head):
            self._head(first, count)
            return self._select_args(self._sample_args(0, ahead), kind)
        self.next_input = NextInput(InputSource.FROM_RESIDUAL, HEAD_GAIN)
        self.matmul(self._plan.short_head, first, count)
        logits = self._buffers["activations"]
        sample = sample_args(
            self._target.buffers, self.stride, logits, stride=4 * self.stride, ahead=ahead
        )
        args = self._select_args(sample, kind)
        args.listed_tiles = self.address("head tiles")
        return args

    def _select(self, args: Any, probabilities: int) -> None:
        """Chooses one draft. `probabilities` is the address of the list of those, or 0."""
        args.probability = probabilities + 4 * args.sample.ahead if probabilities else None
        self.add("draft.select_draft", 1, abi.SAMPLE_THREADS, abi.SAMPLE_SHARED_BYTES, args)


class MtpPass(DraftPass):
    """A pass of an MTP block, which reads a token and the hidden state that came before it."""

    def _target_hidden_states(self) -> None:
        self._read_hidden_states(1, self._residuals)
        self._normalise("target norm", self._residuals, self._spare)

    def _join_input(self) -> None:
        """Makes the residuals from the tokens, and from the hidden states that `_spare` holds."""
        joined = self._start_input(2 * self._hidden)
        second_half = Vectors(joined.data + 4 * self._hidden, joined.stride)
        self._normalise("nextn.hnorm.weight", self._spare, second_half)
        self._look_up(EMBEDDING, self._spare, 0, self.tokens)
        self._normalise("nextn.enorm.weight", self._spare, joined)
        self.matmul(self._plan.projections["nextn.eh_proj.weight"], output="residuals")

    def feed(self) -> list[Launch]:
        """Lists the launches that fill the KV cache for positions that the target has run."""
        self._target_hidden_states()
        self._join_input()
        return self._fill_cache(tensor_name(0, "attn_norm"))

    def draft(
        self, ahead: int, last_row: int, probabilities: int, uses_short_head: bool
    ) -> list[Launch]:
        """Lists the launches of draft number `ahead`.

        The first draft reads the target's hidden states. A later one reads the drafter's, from row
        `last_row` of the pass before.
        """
        if ahead:
            last = Vectors(self._residuals.data + 4 * self._hidden * last_row, 0)
            self._normalise(OUTPUT_NORM, last, self._spare)
        else:
            self._target_hidden_states()
        self._join_input()
        self._run_layers()
        self._select(self._run_head(self.tokens - 1, 1, ahead, uses_short_head), probabilities)
        return self.launches


class BlockPass(DraftPass):
    """A pass of DFlash2 or DSpark, which draft a whole block from the anchor and mask tokens."""

    def _convolve(self, name: str, side: int, source: Any, output: Any, norm: str = "") -> None:
        """Convolves on one side of half a layer: side 0 makes its input, and 1 adds its result."""
        group = self._model.conv_group
        side_bytes = 2 * 4 * self._hidden
        dynamic_width = self._plan.handoffs[f"{name}_conv_proj.weight"] // 4
        args = abi.ConvolveArgs(
            tokens=self.tokens,
            width=self._hidden,
            output=output,
            input=source,
            dynamic=Vectors(self.address("dynamic") + side * side_bytes // group, dynamic_width),
            weights=self.address(f"{name}_conv_base") + side * side_bytes,
            gain=encode.address(self._buffers, norm),
            eps=self._plan.config.eps,
            group=group,
            accumulates=side,
        )
        self._elementwise("convolve", args)

    def _half_layer(self, ops: list[Op], name: str, window: int) -> None:
        if self._model.kind != DFLASH:
            super()._half_layer(ops, name, window)
            return
        self.matmul(self._plan.projections[f"{name}_conv_proj.weight"], output="dynamic")
        norm = self.next_input.gain
        self._convolve(name, 0, self._residuals, self._start_input(self._hidden), norm)
        *inner, last = ops
        super()._half_layer(inner, name, window)
        self.prepare(last, 0, self.tokens)
        self.multiply(last, self.tokens, adds=False)
        self.next_input = NextInput.after(last)
        self._convolve(name, 1, self._spare, self._residuals)

    def feed(self) -> list[Launch]:
        """Lists the launches that fill the KV cache for positions that the target has run."""
        self._read_hidden_states(0, self._start_input(self._plan.sequence.hidden_state_bytes // 4))
        self.matmul(self._plan.projections["fc.weight"], output="residuals")
        return self._fill_cache("enc.output_norm.weight")

    def _select_for_dspark(self, first: int, count: int, probabilities: int) -> None:
        """Chooses each draft after the one before it has changed its scores."""
        for ahead in range(count):
            row = ahead % abi.STEP_ROWS
            if row == 0:
                self._head(first + ahead, min(abi.STEP_ROWS, count - ahead))
            self._look_up("markov_w1.weight", self._start_input(self._model.rank), ahead, 1)
            self.matmul(self._plan.projections["markov_w2.weight"], count=1)
            self._to_logits(row, 1, accumulates=True)
            self._select(self._select_args(self._sample_args(row, ahead)), probabilities)

    def _select_for_dflash(
        self, first: int, count: int, probabilities: int, uses_short_head: bool
    ) -> None:
        """Lists each draft's candidates, and then chooses among them in turn."""
        tables = self._plan.tables
        self._project_states("selector_hidden.weight", first, count, "selector")
        for ahead in range(0, count, abi.STEP_ROWS):
            rows = min(abi.STEP_ROWS, count - ahead)
            args = self._run_head(first + ahead, rows, ahead, uses_short_head, abi.ChainArgs)
            args.candidates = self.address("draft candidates")
            args.top_k = self._model.candidates
            args.drafts = count
            args.predecessors = encode.matrix(tables["selector_predecessor.weight"], self._buffers)
            args.successors = encode.matrix(tables["selector_successor.weight"], self._buffers)
            args.selectors = self.address("selector")
            args.probability = probabilities or None
            self.add(
                "draft.list_candidates", rows, abi.SAMPLE_THREADS, abi.SAMPLE_SHARED_BYTES, args
            )
        self.add("draft.chain_drafts", 1, abi.THREADS, 4 * count * args.top_k, args)

    def draft(self, probabilities: int, uses_short_head: bool) -> list[Launch]:
        """Lists the launches that draft a block."""
        first = int(self._model.skips_anchor)
        count = self.tokens - first
        self._look_up(EMBEDDING, self._residuals, 0, self.tokens)
        if self._model.log_snr:
            noise = Vectors(self.address("noise"), self._hidden)
            args = abi.ScatterArgs(self.tokens, self._hidden, self._residuals, noise, None, True)
            self._elementwise("scatter", args)
        self._run_layers()
        if self._model.kind == DFLASH:
            self._select_for_dflash(first, count, probabilities, uses_short_head)
        else:
            self._select_for_dspark(first, count, probabilities)
        return self.launches
