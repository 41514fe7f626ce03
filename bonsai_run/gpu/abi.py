"""The constants, layouts and structs that the kernels share. The build makes `abi.cuh` of them."""

import ctypes
import re
from dataclasses import asdict, dataclass
from enum import IntEnum
from typing import Any

from bonsai_run import engine
from bonsai_run.files import config, packs
from bonsai_run.options import sampling

STEP_ROWS = engine.STEP_ROWS
WIDE_ROWS = engine.WIDE_ROWS
MAX_STOP_TOKENS = engine.MAX_STOP_TOKENS
NO_TOKEN = engine.NO_TOKEN
LOGPROB_PLACES = 1 + sampling.MAX_LOGPROBS  # The sampled token comes first.
KV_BLOCK = engine.KV_BLOCK
VALUE_ROTATION = engine.VALUE_ROTATION
CONV_KERNEL = config.CONV_KERNEL

# Weights and matmuls
TILE_ROWS = 8
CHUNK_WIDTH = 512  # A chunk of weights is one tile by this many inputs.
GROUP = 64  # This many activations share an int8 scale.
PAIRING_TIER = 80  # From here on, two groups of a rotated input share it. Older tiers would spill.
ACTIVATION_BYTES = CHUNK_WIDTH + CHUNK_WIDTH // GROUP * 8  # The quantised inputs of one chunk.
K_SLICES = 4  # A step's residual matmul is summed in this many slices: see cuda/step/result.cuh.
REPACK_WARPS = 8  # Each repacks one chunk.
RANK_UNIT = 8  # An adapter's rank is padded to a multiple of this.
LATER_SLOTS = 3  # A fused matrix has at most this many tensors after its first.

# A step of one row
WARPS = 16  # These compute. Up to two more feed the ring, and a helper sums the norms.
THREADS = WARPS * 32
BLOCK_THREADS = THREADS + 128
SLICE_WIDTH = THREADS * 8  # A block takes in this many inputs if each thread reads one packet.
MAX_HIDDEN = 2 * SLICE_WIDTH
MAX_WIDTH = 5 * SLICE_WIDTH
ROUND_CHUNKS = 400  # A block holds the partial sums of this many chunks at once.
PARTIAL_BYTES = (ROUND_CHUNKS + 4) * TILE_ROWS * 4
TEAMS = 4  # The warps of one team share a ring slot.
MAX_SLOTS = 32
HEADER_BYTES = 2432  # The start of shared memory, before the scratch area.
MIXER_BYTES = 20480  # Attention and the delta net may use this much scratch.
TILE_VALUES = 16384  # The keys that attention takes at once, times their channels.
PREFIX_ALIGNMENT = TILE_VALUES // 128  # A shared prefix ends between two tiles of any head size.
MAX_QUERY_GROUP = 8
MERGED_AT_ONCE = 32  # The keys are split at most this many ways.
DELTA_SIZE = 128
STATE_PIECE_BYTES = 8192  # One ring slot takes this much of a head's state.
NOT_SAVED = -1  # In place of the offset of a saved hidden state.
SAMPLE_THREADS = 1024
SAMPLE_SHARED_BYTES = 9216

# A step of several rows
COLUMN_WARPS = 12  # Each takes one chunk of both tiles in a ring slot.
COLUMN_PACKETS = ACTIVATION_BYTES // 4 // 12  # Each of a token's four lanes gets these packets.
QUANTISED_BYTES = 16 * STEP_ROWS * (1 + MAX_WIDTH // CHUNK_WIDTH * 4 * COLUMN_PACKETS)
COLUMN_SUM_BYTES = 4 * 2 * TILE_ROWS * STEP_ROWS  # The sums of a pair of tiles.
MAX_PAIR_SLOTS = 8
MAX_WINDOW_CHUNK_BYTES = 2048  # Larger chunks would crowd the ring, so they are read from VRAM.
DELTA_UPDATE_BYTES = 4 * (2 * DELTA_SIZE + 4)
DELTA_LOG_BYTES = DELTA_UPDATE_BYTES + 4 * 3 * DELTA_SIZE

# A wide step
WIDE_MATMUL_WARPS = 12
FEEDING_WARPS = 4
ITEM_TILES = 8  # An item of a wide matmul has at most this many tiles,
ITEM_TOKENS = 32  # and at most this many tokens.
TEAM_ITEMS = 2  # A team of four warps has registers for the sums of this many items.
COLUMN_TOKEN_BYTES = CHUNK_WIDTH + CHUNK_WIDTH // GROUP * 4  # One token's inputs for a chunk.
MAX_STAGES = 8
STAGE_ALIGNMENT = 1024  # wgmma's swizzle needs this.
RING_HEADER_BYTES = STAGE_ALIGNMENT
WIDE_OP_BYTES = HEADER_BYTES + MIXER_BYTES + 4096  # The shared memory of an op, with all rows.
DUOS = 6  # A block of attention has this many pairs of warps. More would leave too few registers.
WIDE_ATTENTION_BYTES = WIDE_OP_BYTES + (28 << 10)
TEAM_QUERIES = 24  # A block scores a shared prefix's keys for this many queries at once,
MAX_TEAM_ROWS = 16  # from at most this many rows.
TEAM_SCRATCH_BYTES = 32 << 10
MERGE_THREADS = 128  # This is the smallest block that opens a wide step.
BLOCK_GATES = 3  # A block takes this many dense gates,
GATE_PARTS = 4  # for one of this many parts of the tokens.
SHRINK_ROWS = 2  # A block takes this many rows of an adapter's A,
SHRINK_TOKENS = 4  # for this many tokens.
EXPAND_THREADS = 128  # Each of these takes four rows of an adapter's B,
EXPAND_TOKENS = 4  # for this many tokens.
DEFERRING_SHARED_BYTES = 10 << 10
MAX_DEFERRED = 7  # A sequence logs this many updates, and the next one writes its recurrent state.

# Prefill
PREFILL_TOKENS = 512  # A pass takes this many, unless there is VRAM to spare for a long one.
LONG_PASS_TOKENS = 2048
TOKENS_PER_PREFILL_CHUNK = engine.TOKENS_PER_PREFILL_CHUNK
LAST_TOKENS = -1  # In place of a first token, it stands for the last token of each prefill chunk.
LISTED_TOKENS = -2  # And this stands for the tokens in a list.
MAX_PROMPT_WIDTH = 64 * CHUNK_WIDTH  # In bf16, a matmul's input must fit Turing's shared memory.
EMBED_CHANNELS = 1024  # A block looks up this many channels of one token.
PREPARE_THREADS = 256
PREPARE_RESULT_BYTES = 160  # See `PrepareScratch` in cuda/prompt/matmul.cuh.
MATMUL_HEADER_BYTES = 1024
FEW_TOKENS = 32  # In a short prompt, a block multiplies this many tokens at once.
SMALL_WARPS = 4  # The size of a block, in kernels whose warps work alone.
FLASH_THREADS = 256
DENSE_TOKENS = 32  # A block multiplies this many tokens by dense gates, or by an adapter's A.
DELTA_SPAN = 16  # The delta rule takes this many tokens at once.
SPAN_WARPS = 5
SPAN_SHARED_BYTES = 10 << 10
RECUR_ROWS = 64  # A block holds this many rows of a head's state.
RECUR_SHARED_BYTES = 24 << 10

# Drafters
VECTOR_THREADS = 1024  # The size of a block of the elementwise kernels.
FEW_PREPARE_THREADS = 1024  # These prepare one token for a matmul of few tokens.
MAX_FLASH_SPLITS = 32  # One warp joins the splits of a drafter's attention.
FEW_WARPS = 5  # That matmul's blocks have at most this many, so that three fit a multiprocessor.


@dataclass(frozen=True)
class Layout:
    """How a chunk holds its weights. `cuda/weights/layout_*.cuh` has a struct of each name."""

    name: str
    id: int
    code_bits: int
    scale_width: int  # This many inputs share a scale.
    slot_chunks: int  # One copy brings this many into the ring.
    base3: bool = False  # 26 bytes then hold 32 bytes of codes, and no code may be 3.

    @property
    def code_bytes(self) -> int:
        return TILE_ROWS * CHUNK_WIDTH * self.code_bits // 8 // 32 * (26 if self.base3 else 32)

    @property
    def folds(self) -> bool:
        """True if int8 has room for a code times a rounded scale."""
        return self.code_bits <= 2

    @property
    def chunk_bytes(self) -> int:
        return self.code_bytes + 2 * TILE_ROWS * CHUNK_WIDTH // self.scale_width

    @property
    def shift_mask(self) -> int:
        """Codes are masked in place, so those of group g come out shifted by g & this."""
        return 8 - self.code_bits if self.code_bits <= 2 else 0

    def holds(self, kind: packs.Pack | packs.Plain) -> bool:
        """Returns whether the layout holds that type exactly or, in 8 bits, closely enough."""
        is_exact = (
            isinstance(kind, packs.Pack)
            and kind.bits <= self.code_bits
            and kind.group >= self.scale_width
        )
        return is_exact or self.code_bits == 8


# A matrix gets the first layout that holds it.
LAYOUTS = BINARY, TERNARY, TERNARY_G64, EIGHT_BIT, COMPACT = (
    Layout("Binary", id=0, code_bits=1, scale_width=128, slot_chunks=16),
    Layout("Ternary", id=1, code_bits=2, scale_width=128, slot_chunks=8),
    Layout("TernaryG64", id=2, code_bits=2, scale_width=64, slot_chunks=8),
    Layout("EightBit", id=3, code_bits=8, scale_width=32, slot_chunks=2),
    Layout("Compact", id=4, code_bits=2, scale_width=128, slot_chunks=8, base3=True),
)
# Drafters have this in place of EIGHT_BIT. Only their kernels and prefill's read it.
FOUR_BIT = Layout("FourBit", id=5, code_bits=4, scale_width=32, slot_chunks=4)


@dataclass(frozen=True)
class Tiling:
    """How a tier cuts up prefill's matmuls and attention."""

    matmul_warps: int = 8  # The warps that compute.
    warp_tiles: int = 4
    matmul_tokens: int = 64  # A block multiplies this many at once.
    matmul_stages: int = 2  # The stages of inputs that shared memory holds.
    stage_token_bytes: int = 144
    flash_queries: int = 64  # A block takes this many pairs of token and head.
    flash_keys: int = 32

    @property
    def matmul_rows(self) -> int:
        return self.matmul_warps * self.warp_tiles * TILE_ROWS

    def stage_bytes(self, tokens: int) -> int:
        return MATMUL_HEADER_BYTES + self.matmul_stages * tokens * self.stage_token_bytes

    def flash_bytes(self, head_size: int) -> int:
        return 2 * head_size * (self.flash_queries + 2 * self.flash_keys)


TILINGS = {
    90: Tiling(
        12,
        warp_tiles=2,
        matmul_tokens=128,
        matmul_stages=6,
        stage_token_bytes=128,
        flash_queries=128,
        flash_keys=64,
    ),
    80: Tiling(flash_queries=128),
    75: Tiling(),
    70: Tiling(),
}


class OpKind(IntEnum):
    """What an op does. Matmuls are named for their epilogue."""

    PROJECT = 0
    RESIDUAL = 1
    SWIGLU = 2
    LOGITS = 3
    EMBED = 4
    DELTA = 5
    ATTEND = 6
    MERGE = 7
    ARGMAX = 8
    SHRINK = 9


MATMULS = (OpKind.PROJECT, OpKind.RESIDUAL, OpKind.SWIGLU, OpKind.LOGITS)


class InputSource(IntEnum):
    """Where a prefill matmul finds its input."""

    FROM_RESIDUAL = 0
    FROM_ACTIVATIONS = 1
    FROM_ATTENTION = 2
    FROM_DELTA = 3
    FROM_GATED = 4  # In `activations`, as bf16.


class Mark(IntEnum):
    """The times that the timeline records in each phase."""

    STARTED = 0
    ARRIVED = 1
    PREPARED = 2
    COMPUTED = 3
    POSTED = 4


MARKS = len(Mark)
_ENUMS = (OpKind, InputSource, Mark)


_MAX_L2_PART = 400 << 10  # Looking further ahead would hide no more of a hand-off's wait.


@dataclass(frozen=True)
class Card:
    """What planning needs to know of a GPU."""

    tier: int
    multiprocessors: int
    shared_bytes: int  # The most that one block may have.
    l2_bytes: int = 1 << 30  # By default, it limits nothing.

    def l2_share(self, fraction: float) -> int:
        """Returns the bytes that a block may prefetch, given as a fraction of its part of L2.

        More would be evicted before it is used, and so read twice.
        """
        part = min(self.l2_bytes // self.multiprocessors, _MAX_L2_PART)
        return int(fraction * part) // 1024 * 1024

    @property
    def tiling(self) -> Tiling:
        return TILINGS[self.tier]


@dataclass(frozen=True)
class Buffer:
    address: int
    size: int

    def part(self, offset: int, size: int | None = None) -> "Buffer":
        size = self.size - offset if size is None else size
        assert 0 <= offset <= offset + size <= self.size
        return Buffer(self.address + offset, size)


Buffers = dict[str, Buffer]


@dataclass(frozen=True)
class Launch:
    kernel: str  # As "module.name".
    blocks: int
    threads: int
    shared_bytes: int
    argument: Any
    cooperative: bool = False  # Keeps all blocks resident.
    early: bool = False  # Lets the blocks start before the last kernel has ended.
    clears: Buffer | None = None  # A buffer to zero before the launch.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


_TYPES: dict[str, Any] = {
    "short": ctypes.c_int16,
    "int": ctypes.c_int32,
    "float": ctypes.c_float,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
}
_TYPES |= {enum.__name__: ctypes.c_int32 for enum in _ENUMS}
_DECLARATIONS: dict[type[ctypes.Structure], str] = {}


def _all(c_type: str, names: str) -> list[str]:
    return [f"{c_type} {name}" for name in names.split()]


def _struct(name: str, *members: str, base: Any = ctypes.Structure) -> Any:
    """Defines a struct for both languages, from the C declarations of its members."""
    fields = []
    for member in members:
        c_type, declarator = member.rsplit(" ", 1)
        field, *length = re.findall(r"\w+", declarator)
        kind = ctypes.c_void_p if c_type.endswith("*") else _TYPES[c_type]
        fields.append((field, kind * globals()[length[0]] if length else kind))
    _TYPES[name] = struct = type(name, (base,), {"_fields_": fields, "__slots__": ()})
    inherits = "" if base is ctypes.Structure else f" : {base.__name__}"
    _DECLARATIONS[struct] = f"struct {name}{inherits} {{ {'; '.join(members)}; }};"
    return struct


Row = _struct(
    "Row",  # One token of a step, and where its sequence lies.
    "u8* state",  # See `SequencePlan` for this buffer and the next.
    "u8* kv",  # The KV cache's tail, which holds the positions from `prefix_length` on.
    "u8* prefix",  # The earlier positions, which other sequences may read too.
    "int capacity",  # The tokens that the tail can hold.
    "int prefix_capacity",
    "int prefix_length",
    "int position",
    # NO_TOKEN stands for the token at its position. That is NO_TOKEN again after a stop token.
    "int token",
    # A sequence's rows lie together, as a run. Its first row has its length, and the others have 0.
    "short run_length",
    "short deferred",  # The tokens before its position whose updates wait in the sequence's log.
)

Rows = _struct("Rows", "int sequences", "int firsts[STEP_ROWS]", "Row all[STEP_ROWS]")

RowParams = _struct(
    "RowParams",  # A row's `SampleParams`.
    "u64 seed",
    "int top_k",
    *_all("float", "temperature top_p min_p repeat_penalty presence_penalty frequency_penalty"),
    "int penalty_window",  # It is 0 without penalties.
    "int has_logprobs",
    "int logprobs",
    "int stop_tokens[MAX_STOP_TOKENS]",
)

LogprobReport = _struct(
    "LogprobReport", "int tokens[LOGPROB_PLACES]", "float values[LOGPROB_PLACES]"
)

StepTable = _struct(
    "StepTable",  # All that changes from step to step, so that launches and graphs need not.
    "Rows rows",
    "RowParams params[STEP_ROWS]",
    "int sampled[STEP_ROWS]",  # A stop token is NO_TOKEN here.
    "int* mailbox",  # The host's copy of each token. It is NO_TOKEN if the logits are not finite.
    "LogprobReport* logprobs",  # One for each row, in the host's memory.
    "const u32* masks",  # One for each row, in the host's memory, with a bit for each token.
    "u32 masked",  # A bit for each row that has a mask.
    # Prefill reads each row's recurrent state from a snapshot, if there is one here.
    "u8* initial_states[STEP_ROWS]",
)

Shape = _struct(
    "Shape",  # A model's configuration, as its kernels need it.
    "const u64* rope_turns",  # See `Config.rope_turns`.
    *_all("int", "hidden heads kv_heads"),
    "int query_group",  # This many heads share a KV head.
    *_all("int", "head_size gated_queries rope_size key_heads value_heads"),
    "int hidden_state_stride",  # The floats from one position's saved hidden states to the next's.
    "int hidden_state_positions",  # A ring holds the hidden states of this many positions.
    "int key_type",
    "int value_type",
    "float eps",
    "float rope_gain",
)

Matrix = _struct(
    "Matrix",
    "const u8* weights",
    *_all("int", "layout shift_mask chunk_bytes slot_chunks width tiles"),
    "int rotation",  # The size of the input's Hadamard blocks, or 0.
    "int columns",  # The chunks in a tile.
)

Adapter = _struct(
    "Adapter",  # See cuda/common/adapter.cuh.
    "const uint4* a",
    "const uint4* b",
    "u32* shrunk",  # A x. Prefill keeps it in bf16.
    "int rank",  # It is 0 for a matrix without an adapter.
    "short tag",
    "short alternates",  # True if even and odd tiles have a slot each.
    "int rows",  # Of A.
    "int slot_starts[LATER_SLOTS]",  # The tiles from which on the next slot is read.
)

TileSplit = _struct(
    "TileSplit",  # How a step's blocks divide up a matrix's tiles.
    "u32 reciprocal",  # 65536 / columns, rounded up.
    "int round_tiles",
    "int unit_tiles",  # The tiles of a unit must stay in one block.
    "int block_units",
    "int extra_units",  # This many blocks take one unit more.
)

DeltaLayer = _struct(
    "DeltaLayer",
    "const float* constants",  # The conv kernel, ssm_a and the dt bias, end to end.
    "void* log",  # A step that verifies drafts leaves its updates here.
    "int state",  # The offset of the recurrent state, in a row's state.
    "int history",  # The offset of the conv's last inputs.
    "int deferred",  # The offset of the log that wide steps keep.
    "int regroup",  # True if the output is ordered by key head.
)

AttentionLayer = _struct(
    "AttentionLayer",
    "const float* norms",  # The weights for queries, and then for keys.
    "const float* mean_keys",  # They are subtracted from each KV head's keys. It may be null.
    "int keys",  # See `Plane.offset`.
    "int values",
)

Phase = _struct(
    "Phase",  # An op of a step. Only the members that its kind uses are filled in.
    "Matrix matrix",  # For a matmul, or for EMBED.
    "const void* input",
    "void* output",
    "const float* gain",  # Multiplies each output: the next norm's weights and rotation's signs.
    "const float* signs",  # For a rotated embedding.
    "const float* gates",  # Alpha and beta's weights, if they are no part of a PROJECT's matrix.
    "Adapter adapter",
    "DeltaLayer delta",
    "AttentionLayer attention",
    "OpKind kind",
    "TileSplit tile_split",
    "int hidden_state",  # The offset at which a row's state saves the new residual, or NOT_SAVED.
    "int outputs",  # For LOGITS: the vocabulary, without the last tile's padding.
    "int input_tag",  # A tag has one bit for even steps and one for odd steps.
    "int output_tag",
    "int scaled_tag",
    "int serial",  # Pairs a MERGE or ARGMAX with the phase that feeds it.
)

Step = _struct(
    "Step",
    "const Phase* phases",
    "StepTable* table",
    "u32* epoch",  # Counts the steps of one row, and is never reset.
    "float* residual",
    "uint4* scaled",  # The residual, times the next norm's weights.
    "u32* squares",  # The residual's sum of squares, for each tile.
    "uint4* splits",  # Attention's results, for each split of the keys.
    "uint4* candidates",  # Each block's best logit.
    "u64* timeline",
    "u32* arrivals",  # This member and the next four serve steps of several rows.
    "u8* quantised",
    "float* inverse_rms",  # For each token of a wide step.
    "int tokens",
    "int stride",  # The bytes from one token's hand-off buffers to the next token's.
    "int first",  # The kernel runs phases `first` to `last - 1`.
    *_all("int", "last ring_offset slots slot_bytes"),
    "int in_flight",  # The ring's copies that may be under way at once, or a duo's stages.
    "int in_flight_ahead",  # The same, for a matmul whose input has yet to arrive.
    "int max_splits",
    "int prefetched_bytes",  # Each block asks L2 for this much of the phase after its last.
    # Each block may hold this much in L2 for later: keys and values for one row, else weights.
    "int look_ahead_bytes",
    base=Shape,
)

Blocks = _struct(
    "Blocks",  # Weights as a file stores them.
    "const u8* data",
    *_all("int", "type_id block_size block_bytes"),
    "int scale_at",  # See `Plain.scale_at`.
)

Vectors = _struct("Vectors", "float* data", "int stride")  # One for each token, `stride` apart.

# The arguments of `decode.cu` and `rows.cu`. Bringing the table along spares a launch, but a graph
# cannot do that, because its arguments are fixed.
StepArgs = _struct("StepArgs", "Step step", "StepTable table", "int brings_table")
SetTableArgs = _struct("SetTableArgs", "StepTable value", "StepTable* table")
KeepArgs = _struct(
    "KeepArgs", "const Phase* phases", "int heads", "const StepTable* tables", "int rows"
)
DeferredArgs = _struct("DeferredArgs", "const Phase* phases", "int heads", "Row row")
KvSegment = _struct(
    "KvSegment",  # A buffer with room for `capacity` positions of a KV cache, from `start` on.
    "u8* kv",
    "int capacity",
    "int start",
)
CopyArgs = _struct(
    "CopyArgs",
    *_all("KvSegment", "destination source"),
    "const int* strips",
    *_all("int", "first positions parts"),
)
ReadArgs = _struct("ReadArgs", "const uint4* data", "u64 count", "u32* sink")
RepackArgs = _struct(
    "RepackArgs",
    "Blocks source",
    "u8* destination",
    *_all("int", "layout rows width tile_stride"),
    "u32* fourth_code_flag",  # Unless this is null, a weight of twice its scale sets it.
)
SampleArgs = _struct(
    "SampleArgs",  # Each block takes one of the table's rows.
    "StepTable* table",
    "float* logits",
    "int* lists",  # Scratch of twice the vocabulary for each row.
    "int stride",  # The bytes between rows of logits.
    "int vocabulary",
    "int ahead",  # For a drafter: how many tokens past the row's this one comes.
    "int blocks",  # The step's blocks, if they left candidates, or else 0.
    "const uint4* candidates",  # One for each row and block. See cuda/step/argmax.cuh.
)
ScoreArgs = _struct(
    "ScoreArgs",  # Each block takes one row of logits. All the lists are in the host's memory.
    "Vectors logits",
    "int vocabulary",
    "int likeliest",
    "const int* starts",  # Where each row's targets start, and where the last one's end.
    "const int* targets",
    "float* logprobs",  # One for each target.
    "LogprobReport* reports",  # For each row, its likeliest tokens.
)

# The arguments of `wide.cu`. A kernel may finish the phase `before` its phase, and may quantise its
# output for the matrix `reader`.
WideArgs = _struct("WideArgs", "Step step", "Phase phase", "Phase before", "Matrix reader")
WideMatmulArgs = _struct(
    "WideMatmulArgs",
    "Matrix matrix",
    "const u8* inputs",  # See `ItemInputs`.
    "const float* inverse_rms",
    "const float* gain",
    "u8* output",  # A residual matmul leaves the sums of each split-K slice here.
    "OpKind kind",
    "int stride",  # The bytes from one token's output to the next token's.
    *_all("int", "tokens k_slices"),
    "int unit_items",  # A block takes this many items through the columns together.
    *_all("int", "stages stage_bytes"),
    "const StepTable* tables",
    "int state",  # If a delta rule comes next, the offset of its state, which is prefetched.
    "int state_bytes",  # That state's size in one row, or 0 if no delta rule comes.
    "int prefetched_bytes",  # The limit for all rows together.
)

PrefillChunks = _struct(
    "PrefillChunks",  # Each chunk of a pass has a row in the tables.
    "const StepTable* tables",
    "int count",  # If it is over 1, run lengths count the tokens, and padding may follow those.
    "int tokens",
)

# The arguments of `prefill.cu`. A prefill chunk starts at its row's position, plus any `offset`.
# `activations` holds a matmul's result, with `stride` floats for each token.
_PASS_MEMBERS = (
    "Shape shape",
    "PrefillChunks chunks",
    "float* activations",
    "int stride",
    "int tokens",
)
EmbedArgs = _struct(
    "EmbedArgs",
    "Matrix matrix",
    "const float* signs",
    "PrefillChunks chunks",
    "float* output",
    "int stride",
    "int offset",
)
PrepareArgs = _struct(
    "PrepareArgs",
    *_PASS_MEMBERS,
    "Matrix matrix",  # The matrix that will read the result.
    "u8* inputs",  # The result. See cuda/prompt/matmul.cuh.
    "float* token_scales",  # The matmul's results are multiplied by these.
    "float* residuals",
    "const float* parts",  # A residual matmul's split-K slices, or a mixer's output.
    "const float* gain",
    "float* chosen",  # Gets a copy of these tokens' residuals, end to end. It may be null.
    "float* hidden_states",  # Gets the saved hidden states in the sequences' place. It may be null.
    "u16* normed",  # Gets a copy of the input for dense gates. It may be null.
    "u16* adapter_inputs",  # The same for an adapter.
    "const int* listed",  # For LISTED_TOKENS, in the host's memory.
    "InputSource source",
    *_all("int", "k_slices whole_tokens"),  # As the last matmul left them in `parts`.
    "int first",  # The first token, LAST_TOKENS or LISTED_TOKENS.
    *_all("int", "is_folded regroup hidden_state"),
)
MatmulArgs = _struct(
    "MatmulArgs",
    "Matrix matrix",
    "u8* inputs",
    "const float* token_scales",
    "const float* row_scales",  # For a folded matrix, and otherwise null.
    "float4* totals",  # The running totals of segments, or null if shared memory has room for them.
    "float* output",  # As [slice][token][stride]. Only the first slice has the whole tokens.
    "int stride",
    "int tokens",
    "int segments",  # The inputs are cut into these, whose sums are added up in order.
    "int k_slices",  # Either one for each segment, or one for all.
    "int whole_tokens",  # This many tokens at the start have only one slice.
    "int is_swiglu",
    "float* residuals",  # Unless it is null, a token that has only one slice is added to these.
    "const int* listed_tiles",  # For a short head, the tiles to multiply. It may be null.
    "Adapter adapter",
)
MeasureArgs = _struct("MeasureArgs", "Matrix matrix", "float* row_scales", "float* tile_errors")
GatesArgs = _struct("GatesArgs", *_PASS_MEMBERS, "const float* weights", "const u16* normed")
ShrinkArgs = _struct(
    "ShrinkArgs", "Adapter adapter", "const u16* inputs", "int width", "int tokens"
)
DeltaArgs = _struct("DeltaArgs", *_PASS_MEMBERS, "DeltaLayer layer", "u8* spans", "float* output")
AttentionArgs = _struct(
    "AttentionArgs",
    *_PASS_MEMBERS,
    "AttentionLayer layer",
    "u16* queries",
    "float* output",
    "int offset",
    "int window",  # The sliding window of a drafter's block, or 0 for causal attention.
    "int block_queries",
    "int splits",  # A drafter splits the keys this many ways.
)

# The arguments of `draft.cu`.
_VECTOR_MEMBERS = ("int tokens", "int width", "Vectors output")
HiddenStatesArgs = _struct(
    "HiddenStatesArgs", *_VECTOR_MEMBERS, "const Row* row", *_all("int", "start positions offset")
)
NormArgs = _struct(
    "NormArgs", *_VECTOR_MEMBERS, "Vectors input", "const float* weights", "float eps"
)
ScatterArgs = _struct(
    "ScatterArgs", *_VECTOR_MEMBERS, "Vectors input", "const float* places", "int accumulates"
)
ConvolveArgs = _struct(
    "ConvolveArgs",
    *_VECTOR_MEMBERS,
    "Vectors input",
    "Vectors dynamic",
    "const float* weights",
    "const float* gain",  # Unless it is null, the input is normalised first, with these weights.
    "float eps",
    "int group",  # This many channels share a dynamic weight.
    "int accumulates",
)
SelectArgs = _struct(
    "SelectArgs",
    "SampleArgs sample",
    "float* probability",  # Gets the probability of the choice. It may be null.
    "const int* listed_tiles",  # For a short head, the tiles that its logits belong to.
    "int last_token",
)
Candidate = _struct("Candidate", "float logit", "int token")
ChainArgs = _struct(
    "ChainArgs",  # See cuda/draft/select.cuh.
    "Candidate* candidates",  # The `top_k` best of each draft.
    "int top_k",
    "int drafts",
    *_all("Matrix", "predecessors successors"),
    "const float* selectors",  # A row for each draft.
    base=SelectArgs,
)


def _constants(values: dict[str, Any], prefix: str = "") -> list[str]:
    return [f"{prefix}constexpr int {name} = {int(value)};" for name, value in values.items()]


def header() -> str:
    """Returns the text of `abi.cuh`, which is this module in C++."""
    lines = ["#pragma once", "using u8 = unsigned char;", "using u16 = unsigned short;"]
    lines += ["using u32 = unsigned;", "using u64 = unsigned long long;"]
    lines += _constants(
        {
            name: value
            for name, value in globals().items()
            if name.isupper() and name[0] != "_" and isinstance(value, int)
        }
    )
    lines += _constants(dict(engine.KvType.__members__))
    for enum in _ENUMS:
        members = ", ".join(f"{member.name} = {member}" for member in enum)
        lines.append(f"enum {enum.__name__} : int {{ {members} }};")
    lines += _constants({f"GGML_{kind.name}": kind.type_id for kind in packs.ON_GPU})
    for layout in (*LAYOUTS, FOUR_BIT):
        names = (
            "id",
            "code_bits",
            "code_bytes",
            "scale_width",
            "shift_mask",
            "chunk_bytes",
            "slot_chunks",
        )
        sizes = {name.upper(): getattr(layout, name) for name in names}
        lines += [f"struct {layout.name}Sizes {{", *_constants(sizes, "static "), "};"]
    lines.append(
        "#define FOR_EACH_LAYOUT(DO) " + " ".join(f"DO({layout.name})" for layout in LAYOUTS)
    )
    folding = (layout for layout in LAYOUTS if layout.folds)
    lines.append(
        "#define FOR_EACH_FOLDING_LAYOUT(DO) "
        + " ".join(f"DO({layout.name})" for layout in folding)
    )
    for tier, tiling in TILINGS.items():
        lines += [
            f"#if TIER == {tier}",
            *_constants({k.upper(): v for k, v in asdict(tiling).items()}),
            "#endif",
        ]
    for struct, declaration in _DECLARATIONS.items():
        lines.append(declaration)
        same_size = f"sizeof({struct.__name__}) == {ctypes.sizeof(struct)}"
        lines.append(f'static_assert({same_size}, "gpu/abi.py disagrees");')
    return "\n".join(lines) + "\n"
