"""Lists the launches that take a prefill pass through a plan's ops. It needs no GPU.

A pass has these buffers, with a vector for each token:

- `residuals` holds the residual stream, and `chosen` a copy for the tokens that need logits.
- `inputs` and `token_scales` hold the next matmul's input, in the form that it reads.
- `activations` holds a matmul's result.
- `parts` holds a mixer's result, or the split-K slices of a matmul that adds to the residuals.
- `mixer` is scratch for attention and the delta rule.
- `adapter inputs` and `shrunk` hold an adapter's x and A x, if the model has adapters.
- `hidden states` holds those for a drafter, if the pass is too long for the sequences' rings.
"""

from functools import lru_cache
from typing import Any, NamedTuple

from bonsai_run.gpu import abi, encode, split_k
from bonsai_run.gpu.abi import Buffers, Card, InputSource, Launch, OpKind, ceil_div
from bonsai_run.gpu.layers import GATED_SIGNS, Layers
from bonsai_run.gpu.ops import FusedMatrix, Handoff, Op
from bonsai_run.gpu.plan import Plan
from bonsai_run.gpu.split_k import SplitK

_RESULT_SOURCES = {
    OpKind.SWIGLU: InputSource.FROM_GATED,
    OpKind.MERGE: InputSource.FROM_ATTENTION,
    OpKind.DELTA: InputSource.FROM_DELTA,
}


class NextInput(NamedTuple):
    """Where the last op left its result, and what must be done to that before a matmul reads it."""

    source: InputSource
    gain: str = ""
    regroup: bool = False
    hidden_state: int = abi.NOT_SAVED

    @classmethod
    def after(cls, op: Op) -> "NextInput":
        source = _RESULT_SOURCES.get(op.kind, InputSource.FROM_RESIDUAL)
        return cls(source, op.gain, op.regroup, op.hidden_state)


class PassBuilder:
    """Collects the `launches` that run ops on `tokens` tokens, in up to `chunks` prefill chunks.

    Each chunk starts `offset` positions past its row's. The kernels find the rows in the step's
    tables, so the same launches serve any sequences. `folded` has the row scales of the matrices
    that take int8, and all others take bf16.
    """

    def __init__(
        self,
        layers: Layers,
        card: Card,
        buffers: Buffers,
        folded: Buffers,
        tokens: int,
        chunks: int = 1,
        offset: int = 0,
    ) -> None:
        self.launches: list[Launch] = []
        self.tokens = tokens
        self.offset = offset
        self.next_input = NextInput(InputSource.FROM_RESIDUAL)
        self.stride = 0  # The floats that each token has in `activations`.
        self._unadded: SplitK | None = None  # Slices in `parts` that the residuals still lack.
        self._chunks = abi.PrefillChunks(buffers["table"].address, chunks, tokens)
        self._layers = layers
        self._card = card
        self._buffers = buffers
        self._folded = folded
        self._shape = encode.shape(layers, buffers)

    def address(self, name: str) -> int:
        return self._buffers[name].address

    def add(self, kernel: str, blocks: int, threads: int, shared_bytes: int, args: Any) -> None:
        early = bool(self.launches)
        self.launches.append(Launch(kernel, blocks, threads, shared_bytes, args, early=early))

    def _pass_args(self, struct: Any, **members: Any) -> Any:
        """Fills a struct that starts with the members that most of a pass's kernels need."""
        activations = self.address("activations")
        return struct(self._shape, self._chunks, activations, self.stride, self.tokens, **members)

    def _max_items(self, total: int, size: int) -> int:
        """Returns how many items of that size there can be, if each chunk is cut up alone."""
        return ceil_div(total, size) + int(self._chunks.count) - 1

    def embed(self, matrix: Any, signs: int | None, output: Any, offset: int, tokens: int) -> None:
        """Looks up tokens from `offset` on in an `abi.Matrix`, into these `abi.Vectors`."""
        position = self.offset + offset
        args = abi.EmbedArgs(matrix, signs, self._chunks, output.data, output.stride, position)
        blocks = tokens * ceil_div(matrix.width, abi.EMBED_CHANNELS)
        self.add("prefill.embed_tokens", blocks, abi.THREADS, 4 * matrix.width, args)

    def _input_gain(self, matrix: FusedMatrix) -> str:
        return self.next_input.gain

    def _prepare_kernel(self, count: int) -> tuple[str, int]:
        """Returns the kernel that prepares that many tokens, and the threads in its blocks."""
        return "prefill.prepare", abi.PREPARE_THREADS

    def _staged_hidden_states(self) -> int | None:
        """Returns where a long pass leaves the hidden state that is due to be saved."""
        offset = self.next_input.hidden_state
        if offset == abi.NOT_SAVED or "hidden states" not in self._buffers:
            return None
        return self.address("hidden states") + offset - self._layers.sequence.recurrent_bytes

    def prepare(self, op: Op, first: int, count: int, copies_residuals: bool = False) -> None:
        """Turns the last op's result into the input of `op`, for `count` tokens from `first`."""
        assert op.matrix
        gain = self._input_gain(op.matrix)
        if gain and self.next_input.source == InputSource.FROM_GATED:
            gain = GATED_SIGNS
        args = self._pass_args(
            abi.PrepareArgs,
            matrix=encode.matrix(op.matrix, self._buffers),
            inputs=self.address("inputs"),
            token_scales=self.address("token_scales"),
            residuals=self.address("residuals"),
            parts=self.address("parts"),
            gain=encode.address(self._buffers, gain),
            chosen=self.address("chosen") if copies_residuals else None,
            hidden_states=self._staged_hidden_states(),
            normed=self.address("mixer") if op.gates else None,
            adapter_inputs=self.address("adapter inputs") if op.adapter else None,
            source=self.next_input.source,
            first=first,
            is_folded=op.matrix.name in self._folded,
            regroup=self.next_input.regroup,
            hidden_state=self.next_input.hidden_state,
        )
        if self._unadded and self.next_input.source == InputSource.FROM_RESIDUAL:
            args.k_slices = self._unadded.k_slices
            args.whole_tokens = self._unadded.whole_tokens
            self._unadded = None
        kernel, threads = self._prepare_kernel(count)
        shared_bytes = 2 * op.matrix.columns * abi.CHUNK_WIDTH
        if args.is_folded or self.next_input.source == InputSource.FROM_RESIDUAL:
            shared_bytes += abi.PREPARE_RESULT_BYTES
        self.add(kernel, count, threads, shared_bytes, args)

    def _segments(self, matrix: FusedMatrix) -> int:
        return split_k.choose_segments(matrix.rows, matrix.columns, self._card)

    def _launch_matmul(self, matrix: FusedMatrix, args: Any) -> None:
        card = self._card
        tiling = card.tiling
        block = split_k.block_tokens(args.tokens, card)
        shared_bytes = tiling.stage_bytes(block)
        needs_totals = args.segments > args.k_slices or args.whole_tokens
        totals_bytes = 4 * block * tiling.matmul_rows
        if needs_totals and shared_bytes + totals_bytes <= card.shared_bytes:
            shared_bytes += totals_bytes
        elif needs_totals:
            args.totals = self.address("mixer")
        variant = "few" if block == abi.FEW_TOKENS else "many"
        if matrix.name in self._folded:
            args.row_scales = self._folded[matrix.name].address
            variant += "_folded"
        units = split_k.count_units(matrix.rows, args.tokens, block, card) * args.k_slices
        blocks = min(units, split_k.resident_blocks(block, card))
        warps = tiling.matmul_warps + (card.tier >= 90)  # On Hopper, one more warp does the copies.
        module = "adapted_prefill" if args.adapter.rank else "prefill"
        kernel = f"{module}.matmul_{variant}_{matrix.layout.name}"
        self.add(kernel, blocks, 32 * warps, shared_bytes, args)

    def multiply(self, op: Op, count: int, output: str = "activations", adds: bool = True) -> None:
        """Multiplies `count` prepared tokens.

        A RESIDUAL op ignores `output`. It adds to the residuals or, without `adds`, fills `parts`.
        """
        assert op.matrix
        matrix = op.matrix
        args = abi.MatmulArgs(
            matrix=encode.matrix(matrix, self._buffers),
            inputs=self.address("inputs"),
            token_scales=self.address("token_scales"),
            tokens=count,
            segments=1,
            k_slices=1,
            is_swiglu=op.kind == OpKind.SWIGLU,
        )
        if op.kind == OpKind.RESIDUAL:
            args.segments = self._segments(matrix)
            split = split_k.best_split(
                matrix.rows, matrix.columns, args.segments, count, self._card
            )
            args.k_slices = split.k_slices
            args.whole_tokens = split.whole_tokens
            args.output = self.address("parts")
            args.stride = matrix.rows
            # A sum that is whole goes straight to the residuals. The next `prepare` adds the rest.
            args.residuals = self.address("residuals") if adds else None
            self._unadded = split if split.k_slices > 1 else None
        else:
            if op.kind == OpKind.SWIGLU:
                self.stride = self._layers.config.feed_forward
            else:
                self.stride = self._layers.handoffs[op.output] // 4
            args.output = self.address(output)
            args.stride = self.stride
        if op.adapter:
            args.adapter = encode.adapter(op, self._buffers, "shrunk")
            shrink = abi.ShrinkArgs(
                args.adapter, self.address("adapter inputs"), matrix.width, count
            )
            self._multiply_dense("adapted_prefill.shrink_input", op.adapter.rows, count, shrink)
        self._launch_matmul(matrix, args)
        if op.gates:
            self._dense_gates(op, count)

    def matmul(self, op: Op, first: int = 0, count: int = 0, output: str = "activations") -> None:
        """Prepares and multiplies `count` tokens from `first`, or by default all tokens."""
        count = count or self.tokens
        self.prepare(op, first, count)
        self.multiply(op, count, output)

    def _multiply_dense(self, kernel: str, rows: int, count: int, args: Any) -> None:
        blocks = ceil_div(count, abi.DENSE_TOKENS) * ceil_div(rows, 16)
        self.add(kernel, blocks, abi.THREADS, 4 * abi.WARPS * abi.THREADS, args)

    def _dense_gates(self, op: Op, count: int) -> None:
        weights = self.address(op.gates)
        args = self._pass_args(abi.GatesArgs, weights=weights, normed=self.address("mixer"))
        self._multiply_dense(
            "prefill.dense_gates", 2 * self._layers.config.value_heads, count, args
        )

    def attention(self, op: Op, window: int = 0, only_append: bool = False) -> None:
        """Appends the tokens to the KV cache, and attends in enough blocks to fill the card."""
        config = self._layers.config
        tiling = self._card.tiling
        queries = self.tokens * config.heads // config.kv_heads
        blocks_per_head = max(1, self._card.multiprocessors // config.kv_heads)
        args = self._pass_args(
            abi.AttentionArgs,
            layer=encode.attention_layer(op, self._buffers),
            queries=self.address("mixer"),
            output=self.address("parts"),
            offset=self.offset,
            window=window,
            splits=1,
            block_queries=min(tiling.flash_queries, 16 * ceil_div(queries, 16 * blocks_per_head)),
        )
        heads = self.tokens * (config.heads + 2 * config.kv_heads)
        self.add("prefill.append", ceil_div(heads, abi.SMALL_WARPS), 32 * abi.SMALL_WARPS, 0, args)
        if only_append:
            return
        self._launch_flash(args, queries)

    def _launch_flash(self, args: Any, queries: int, module: str = "prefill") -> None:
        config = self._layers.config
        blocks = config.kv_heads * self._max_items(queries, args.block_queries) * args.splits
        shared_bytes = self._card.tiling.flash_bytes(config.head_size)
        kernel = f"{module}.flash_{config.head_size}"
        self.add(kernel, blocks, abi.FLASH_THREADS, shared_bytes, args)

    def _delta_rule(self, op: Op) -> None:
        config = self._layers.config
        args = self._pass_args(
            abi.DeltaArgs,
            layer=encode.delta_layer(op, self._buffers),
            spans=self.address("mixer"),
            output=self.address("parts"),
        )
        blocks = self._max_items(self.tokens, abi.DELTA_SPAN) * config.key_heads
        warps = min(abi.SPAN_WARPS, 2 + config.value_heads // config.key_heads)
        self.add("prefill.spans", blocks, 32 * warps, abi.SPAN_SHARED_BYTES, args)
        blocks = self._chunks.count * config.inner // abi.RECUR_ROWS
        self.add("prefill.recur", blocks, 2 * abi.RECUR_ROWS, abi.RECUR_SHARED_BYTES, args)

    def run(self, op: Op, window: int = 0) -> None:
        """Runs any op on all tokens. MERGE needs no launch, since prefill does not split keys."""
        if op.kind in abi.MATMULS:
            self.matmul(op)
        elif op.kind == OpKind.EMBED and op.matrix:
            matrix = encode.matrix(op.matrix, self._buffers)
            residuals = abi.Vectors(self.address("residuals"), op.matrix.width)
            self.embed(matrix, encode.address(self._buffers, op.signs), residuals, 0, self.tokens)
        elif op.kind == OpKind.DELTA:
            self._delta_rule(op)
        elif op.kind == OpKind.ATTEND:
            self.attention(op, window)
        self.next_input = NextInput.after(op)

    def run_on_chosen(self, ops: list[Op], first: int) -> None:
        """Runs ops on a copy of the residuals from token `first` on, which may be LAST_TOKENS."""
        self.prepare(ops[0], first, self.tokens, copies_residuals=True)
        self.multiply(ops[0], self.tokens)
        self.next_input = NextInput.after(ops[0])
        self._buffers = self._buffers | {"residuals": self._buffers["chosen"]}
        self._chunks = abi.PrefillChunks(self._chunks.tables, 1, self.tokens)
        for op in ops[1:]:
            self.run(op)


class Passes:
    """Builds and caches the launches of passes of up to `tokens` tokens, in these buffers.

    A pass has a body, which all its tokens run, and a head, for the tokens that need logits.
    """

    def __init__(
        self, plan: Plan, card: Card, buffers: Buffers, folded: Buffers, tokens: int
    ) -> None:
        self.buffers = buffers
        self.tokens = tokens
        self._plan = plan
        self._card = card
        self._folded = folded
        # Later tokens do not depend on the last feed-forward. So its two ops belong to the head,
        # unless a drafter reads their result.
        is_result_saved = plan.layers[-1].hidden_state != abi.NOT_SAVED
        body_length = len(plan.forward) - (1 if is_result_saved else 3)
        self._body_ops = plan.forward[:body_length]
        self._head_ops = plan.forward[body_length:]
        self._body = lru_cache(32)(self._build_body)
        self.head = lru_cache(64)(self._build_head)

    def _builder(self, tokens: int, chunks: int) -> PassBuilder:
        return PassBuilder(self._plan, self._card, self.buffers, self._folded, tokens, chunks)

    def _build_body(self, tokens: int, chunks: int) -> list[Launch]:
        builder = self._builder(tokens, chunks)
        for op in self._body_ops:
            builder.run(op)
        builder.prepare(self._head_ops[0], 0, tokens)  # This adds the last matmul's slices.
        return builder.launches

    def _build_head(self, first: int, count: int, chunks: int = 1) -> list[Launch]:
        """Lists the launches that leave up to FEW_TOKENS tokens' logits in `activations`."""
        builder = self._builder(count, chunks)
        builder.next_input = NextInput(InputSource.FROM_RESIDUAL, self._body_ops[-1].gain)
        builder.run_on_chosen(self._head_ops, first)
        return builder.launches

    @property
    def logits(self) -> Any:
        """The `abi.Vectors` in which a head leaves its logits."""
        stride = self._plan.handoffs[Handoff.LOGITS] // 4
        return abi.Vectors(self.buffers["activations"].address, stride)

    def listed_head(self, address: int, count: int) -> list[Launch]:
        """Returns a head for the tokens in a list of ints. Launch it before the next call."""
        launches = self.head(abi.LISTED_TOKENS, count)
        launches[0].argument.listed = address
        return launches

    def body(self, tokens: int, chunks: int = 1) -> list[Launch]:
        """Returns a body's launches. Several chunks are padded, so that few lists serve all."""
        if chunks == 1:
            return self._body(tokens, 1)
        block = split_k.block_tokens(tokens, self._card)
        padded_chunks = ceil_div(chunks, abi.STEP_ROWS) * abi.STEP_ROWS
        return self._body(ceil_div(tokens, block) * block, padded_chunks)
