"""A whole model as the GPU runs it: a list of ops, and all that they name. It needs no GPU."""

from collections.abc import Set
from dataclasses import replace
from functools import cache, partial

from bonsai_run.engine import KvTypes
from bonsai_run.eviction import Eviction
from bonsai_run.files.checkpoint import Checkpoint
from bonsai_run.files.config import EMBEDDING
from bonsai_run.files.drafter import DraftModel
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import OpKind
from bonsai_run.gpu.draft_plan import DraftPlan
from bonsai_run.gpu.layers import Layers, unsupported_by_kernels
from bonsai_run.gpu.ops import Handoff, Op, with_shrinks
from bonsai_run.gpu.sequence_plan import HiddenStates, SequencePlan
from bonsai_run.options.settings import MTP

COMPACT_EVICTIONS = frozenset({Eviction.EMBEDDING, Eviction.TWO_BIT_LAYOUT})  # For `--compact on`.
_HEAD_SERIAL = 1023  # Attention layers take the serial numbers below this one.
# A drafter falls at most one short prefill pass behind, and MTP looks one position further back.
_DRAFTER_POSITIONS = abi.PREFILL_TOKENS + 1


class Plan(Layers):
    """The ops of a model: `embed`, then `layers`, then `head` and `argmax`.

    With a drafter, sequences save the hidden states that it reads, in place of `hidden_states`.
    The compact layout holds only ternary weights. With `presumes_ternary`, the file is not scanned
    for others, and the upload raises NotTernaryError if it meets one.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        kv: KvTypes = KvTypes(),
        drafter: DraftModel | None = None,
        hidden_states: HiddenStates | None = None,
        evicted: frozenset[Eviction] = frozenset(),
        is_drafter_optional: bool = False,
        presumes_ternary: bool = False,
    ) -> None:
        self._replan = cache(
            partial(
                Plan,
                checkpoint,
                kv,
                drafter,
                hidden_states,
                is_drafter_optional=is_drafter_optional,
                presumes_ternary=presumes_ternary,
            )
        )
        if is_drafter_optional and Eviction.OPTIONAL_DRAFTER in evicted:
            drafter = None
        self.has_optional_drafter = is_drafter_optional and drafter is not None
        if drafter:
            points = tuple(2 * layer for layer in drafter.target_layers)
            hidden_states = HiddenStates(points, _DRAFTER_POSITIONS)
        sequence = SequencePlan(hidden_states or HiddenStates(), checkpoint.config.hidden)
        super().__init__(checkpoint, kv, sequence, evicted, presumes_ternary)
        self._check_limits()
        ops = [self._embedding()]
        for layer in self._plan_layers():
            ops += layer.mixer + layer.feed_forward
        self.embed, *self.layers = map(self._with_log, self._with_hidden_states(ops))
        head = self._matmul(
            OpKind.LOGITS, "head", [self.config.head], Handoff.SCALED, Handoff.LOGITS
        )
        self.head = replace(head, serial=_HEAD_SERIAL)
        self.argmax = Op(OpKind.ARGMAX, "argmax", input=Handoff.LOGITS, serial=_HEAD_SERIAL)
        self.forward = [self.embed, *self.layers, self.head]
        self.ops = [*self.forward, self.argmax]
        self.phases = with_shrinks(self.ops)
        sequence.target_token_bytes = sequence.token_bytes
        assert head.matrix
        self.drafter = DraftPlan(drafter, self, head.matrix) if drafter else None

    def evicting(self, evictions: Set[Eviction]) -> "Plan":
        """Returns a plan that gives these things up too."""
        more = set(evictions - self.evicted)
        if not self.has_optional_drafter:
            more.discard(Eviction.OPTIONAL_DRAFTER)
        return self._with_evicted(self.evicted | more)

    def restored(self) -> "Plan":
        """Returns the plan that gives nothing up."""
        return self._with_evicted(frozenset())

    def scanned(self) -> "Plan":
        """Returns this plan without the presumption that the weights are ternary."""
        return self._replan(evicted=self.evicted, presumes_ternary=False)

    def _with_evicted(self, evicted: frozenset[Eviction]) -> "Plan":
        if evicted == self.evicted:
            return self
        plan = self._replan(evicted=evicted)
        plan._replan = self._replan  # Planning takes milliseconds, so all variants share a cache.
        return plan

    def _check_limits(self) -> None:
        config = self.config
        widest = max(config.feed_forward, config.inner, config.heads * config.head_size)
        query_group = config.heads // config.kv_heads
        if query_group > abi.MAX_QUERY_GROUP:
            raise unsupported_by_kernels(f"group of {query_group} query heads")
        if config.state_size != abi.DELTA_SIZE:
            raise unsupported_by_kernels(f"state size of {config.state_size}")
        if config.hidden > abi.MAX_HIDDEN or widest > abi.MAX_WIDTH:
            raise unsupported_by_kernels(f"width of {config.hidden} by {widest}")

    def _embedding(self) -> Op:
        hidden = self.config.hidden
        signs = ""
        if self.rotation.embedding:
            signs = self._vector("embedding signs", hidden, lambda: self.rotation.signs[hidden])
        # Blocks divide up the residual's channels, not the tokens, and rotate after the look-up.
        matrix = replace(
            self._matrix(EMBEDDING),
            tiles=hidden // abi.TILE_ROWS,
            rotation=self.rotation.block if signs else 0,
        )
        gain = self._entry_gain(0)
        return Op(OpKind.EMBED, "embed", matrix, output=Handoff.SCALED, gain=gain, signs=signs)

    def _with_hidden_states(self, ops: list[Op]) -> list[Op]:
        """Tells the ops that write the wanted hidden states where to save them."""
        writers = [index for index, op in enumerate(ops) if op.writes_residual]
        for column, point in enumerate(self.sequence.hidden_states.points):
            offset = self.sequence.recurrent_bytes + 4 * self.config.hidden * column
            ops[writers[point]] = replace(ops[writers[point]], hidden_state=offset)
        return ops

    def _with_log(self, op: Op) -> Op:
        """Gives a delta rule its place for the updates that wide steps defer."""
        if op.kind != OpKind.DELTA:
            return op
        size = self.config.value_heads * abi.MAX_DEFERRED * abi.DELTA_UPDATE_BYTES
        return replace(op, deferred=self.sequence.add_log(size))

    def log_sizes(self, rows: int) -> dict[str, int]:
        """Returns the size of each log that a step of that many rows leaves for `keep_drafts`."""
        return {name: rows * size for name, size in self.logs.items()}

    @property
    def kv_bytes(self) -> int:
        """The bytes of keys and values that one token takes, without a drafter's."""
        return sum(plane.token_bytes for op in self.ops for plane in (op.keys, op.values) if plane)

    def step_bytes(self, position: int) -> int:
        """Returns the bytes that a step of one row must move through VRAM."""
        weights = sum(matrix.size for matrix in self.matmuls)
        vectors = sum(4 * vector.size for vector in self.vectors.values())
        return weights + vectors + 2 * self.sequence.recurrent_bytes + position * self.kv_bytes

    def round_bytes(self, position: int, drafts: int, uses_short_head: bool) -> int:
        """Returns the bytes that drafting and verifying must move through VRAM."""
        assert self.drafter
        model = self.drafter.model
        layer_bytes = (self.sequence.token_bytes - self.sequence.target_token_bytes) // len(
            model.windows
        )
        cache = sum(layer_bytes * min(position, window or position) for window in model.windows)
        passes = drafts if model.kind == MTP else 1
        # The recurrent state is read once more, when the accepted drafts are applied to it.
        verifying = self.step_bytes(position) + self.sequence.recurrent_bytes
        return verifying + passes * (self.drafter.pass_bytes(uses_short_head) + cache)
