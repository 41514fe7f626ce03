"""Constants, layouts and structs shared with the kernels. The build turns this file into `abi.cuh`."""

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
MAX_HALTS = engine.MAX_HALTS
NO_TOKEN = engine.NO_TOKEN
LOGPROB_PLACES = 1 + sampling.MAX_LOGPROBS  # the sampled token comes first
KV_BLOCK, VALUE_ROTATION = engine.KV_BLOCK, engine.VALUE_ROTATION
CONV_KERNEL = config.CONV_KERNEL

# Weights and products
TILE_ROWS = 8
CHUNK_WIDTH = 512  # a chunk is one tile by this many inputs
GROUP = 64  # activations that share an int8 scale
ACTIVATION_BYTES = CHUNK_WIDTH + CHUNK_WIDTH // GROUP * 8  # the inputs of one chunk
SPLIT_RUNS = 4  # that a residual product adds up apart: see cuda/step/result.cuh
REPACK_WARPS = 8  # a chunk each

# A step
WARPS = 16  # that compute; up to two more feed the ring, and a helper sums the norms
THREADS = WARPS * 32
BLOCK_THREADS = THREADS + 128
SLICE_WIDTH = THREADS * 8  # inputs that a block takes in with one packet a thread
MAX_HIDDEN, MAX_WIDTH = 2 * SLICE_WIDTH, 5 * SLICE_WIDTH
ROUND_CHUNKS = 400  # partial sums that a block holds at once
PARTIAL_BYTES = (ROUND_CHUNKS + 4) * TILE_ROWS * 4
TEAMS = 4  # the warps of one team share a ring slot
MAX_SLOTS = 32
HEADER_BYTES = 2176  # of shared memory, before the scratch area
MIXER_BYTES = 20480  # of scratch that attention and the delta net may use
TILE_VALUES = 16384  # keys times channels that attention takes at once
MAX_QUERY_GROUP = 8
MERGED_AT_ONCE = 32  # splits of the keys, which is as many as there may be
DELTA_SIZE = 128
STATE_PIECE_BYTES = 8192  # of a head's state, in one ring slot
NO_TAP = -1
SAMPLE_THREADS, SAMPLE_SHARED_BYTES = 1024, 9216

# A step of several rows
COLUMN_WARPS = 12  # a chunk of both tiles in a ring slot to each
COLUMN_PACKETS = ACTIVATION_BYTES // 4 // 12  # of 12 bytes and a tag, for each of a token's four lanes
QUANTISED_BYTES = 16 * STEP_ROWS * (1 + MAX_WIDTH // CHUNK_WIDTH * 4 * COLUMN_PACKETS)
COLUMN_SUM_BYTES = 4 * 2 * TILE_ROWS * STEP_ROWS  # of a pair of tiles
MAX_PAIR_SLOTS = 8
MAX_WINDOW_CHUNK_BYTES = 2048  # larger chunks would crowd the ring, so they are read from VRAM
DELTA_UPDATE_BYTES = 4 * (2 * DELTA_SIZE + 4)
DELTA_LOG_BYTES = DELTA_UPDATE_BYTES + 4 * 3 * DELTA_SIZE

# A wide step
PRODUCT_WARPS, FEEDING_WARPS = 12, 4
ITEM_TILES, ITEM_TOKENS = 8, 32  # at most
TEAM_ITEMS = 2  # whose sums a team of four warps has registers for
COLUMN_TOKEN_BYTES = CHUNK_WIDTH + CHUNK_WIDTH // GROUP * 4  # one token's inputs for a chunk
MAX_STAGES = 8
STAGE_ALIGNMENT = RING_HEADER_BYTES = 1024  # for wgmma's swizzle
DEFERRING_SHARED_BYTES = 10 << 10
MAX_DEFERRED = 7  # updates in a sequence's log; the next one writes its recurrent state

# Prompts
PREFILL_TOKENS = 512  # in a pass, unless there is VRAM to spare
LONG_PASS_TOKENS = 2048
PASSAGE_TOKENS = engine.PASSAGE_TOKENS
LAST_TOKENS = -1  # in place of a first token: the last one of each passage
MAX_PROMPT_WIDTH = 63 * CHUNK_WIDTH  # in bf16, a product's input must fit Turing's shared memory
PREPARE_THREADS, PREPARE_HEADER_BYTES = 256, 160
MATMUL_HEADER_BYTES = 1024
FEW_TOKENS = 32  # that a block multiplies at once in a short prompt
SMALL_WARPS = 4  # in a block of the kernels whose warps work alone
FLASH_THREADS = 256
GATE_TOKENS = 32  # in a block
DELTA_SPAN = 16  # tokens that the delta rule takes at once
SPAN_WARPS, SPAN_SHARED_BYTES = 5, 10 << 10
RECUR_ROWS, RECUR_SHARED_BYTES = 64, 24 << 10  # rows of the state in a block

# Drafters
VECTOR_THREADS = 1024  # in a block of the elementwise kernels
FEW_PREPARE_THREADS = 1024  # that make one token's input for a product of few tokens
FEW_WARPS = 5  # at most, in a block of that product: three blocks then fit a multiprocessor


@dataclass(frozen=True)
class Layout:
    """How a chunk holds its weights. `cuda/weights/layout_*.cuh` has a struct of each name."""

    name: str
    id: int
    code_bits: int
    scale_width: int  # inputs that share a scale
    slot_chunks: int  # that one copy brings into the ring
    base3: bool = False  # 26 bytes for 32 bytes of codes, none of which may be 3

    @property
    def code_bytes(self) -> int:
        return TILE_ROWS * CHUNK_WIDTH * self.code_bits // 8 // 32 * (26 if self.base3 else 32)

    @property
    def folds(self) -> bool:
        """Whether int8 has room for its codes times a rounded scale."""
        return self.code_bits < 8

    @property
    def chunk_bytes(self) -> int:
        return self.code_bytes + 2 * TILE_ROWS * CHUNK_WIDTH // self.scale_width

    @property
    def shift_mask(self) -> int:
        """Codes are masked in place, so those of group g come out shifted by g & this."""
        return 8 - self.code_bits

    def holds(self, kind: packs.Pack | packs.Plain) -> bool:
        """Exactly or, in 8 bits, closely."""
        is_exact = isinstance(kind, packs.Pack) and kind.bits <= self.code_bits and kind.group >= self.scale_width
        return is_exact or self.code_bits == 8


LAYOUTS = BINARY, TERNARY, TERNARY_G64, EIGHT_BIT, COMPACT = (  # a matrix gets the first that holds it
    Layout("Binary", id=0, code_bits=1, scale_width=128, slot_chunks=16),
    Layout("Ternary", id=1, code_bits=2, scale_width=128, slot_chunks=8),
    Layout("TernaryG64", id=2, code_bits=2, scale_width=64, slot_chunks=8),
    Layout("EightBit", id=3, code_bits=8, scale_width=32, slot_chunks=2),
    Layout("Compact", id=4, code_bits=2, scale_width=128, slot_chunks=8, base3=True),
)


@dataclass(frozen=True)
class Tiling:
    """How a tier cuts up a prompt's products and attention."""

    matmul_warps: int = 8  # that compute
    warp_tiles: int = 4
    matmul_tokens: int = 64  # that a block multiplies at once
    matmul_stages: int = 2  # of inputs, in shared memory
    stage_token_bytes: int = 144
    flash_queries: int = 64  # pairs of token and head in a block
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


class Kind(IntEnum):
    """What an op does. Matrix products are named for their epilogue."""

    PROJECT = 0
    RESIDUAL = 1
    SWIGLU = 2
    LOGITS = 3
    EMBED = 4
    DELTA = 5
    ATTEND = 6
    MERGE = 7
    ARGMAX = 8


PRODUCTS = (Kind.PROJECT, Kind.RESIDUAL, Kind.SWIGLU, Kind.LOGITS)


class Source(IntEnum):
    """Where a prompt's product finds its input."""

    FROM_RESIDUAL = 0
    FROM_WIDE = 1
    FROM_ATTENTION = 2
    FROM_DELTA = 3
    FROM_GATED = 4  # in `wide`, as bf16


class Stage(IntEnum):
    """The times that the timeline records in each phase."""

    STARTED = 0
    ARRIVED = 1
    PREPARED = 2
    COMPUTED = 3
    POSTED = 4


MARKS = len(Stage)
_ENUMS = (Kind, Source, Stage)


@dataclass(frozen=True)
class Card:
    tier: int
    multiprocessors: int
    shared_bytes: int  # that one block may have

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
    kernel: str  # module.name
    blocks: int
    threads: int
    shared_bytes: int
    argument: Any
    cooperative: bool = False  # keeps all blocks resident
    early: bool = False  # lets them start before the last kernel has ended
    clears: Buffer | None = None  # a buffer to zero before the launch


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
    """A struct for both languages, from the C declarations of its members."""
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
    "Row",  # one token of a step, and where its sequence lives
    "u8* state",  # what does not grow: recurrent state and taps
    "u8* kv",  # the KV cache: the tokens, then planes of keys and values
    "int capacity",  # of the KV cache, in tokens
    "int position",
    "int token",  # NO_TOKEN: the one at its position, which is NO_TOKEN again if the sequence has halted
    "short run",  # how many rows its sequence has in this step, or 0 if it is not the first of them
    "short deferred",  # tokens before its position that wait in its sequence's log
)

Rows = _struct("Rows", "int sequences", "int firsts[STEP_ROWS]", "Row all[STEP_ROWS]")

SampleParams = _struct(
    "SampleParams",
    "u64 seed",
    "int top_k",
    *_all("float", "temperature top_p min_p repeat_penalty presence_penalty frequency_penalty"),
    "int penalty_window",  # 0 without penalties
    "int has_logprobs",
    "int logprobs",
    "int halts[MAX_HALTS]",
)

Logprobs = _struct("Logprobs", "int tokens[LOGPROB_PLACES]", "float values[LOGPROB_PLACES]")

Table = _struct(
    "Table",  # all that changes from step to step, so that phases, launches and graphs need not
    "Rows rows",
    "SampleParams params[STEP_ROWS]",
    "int sampled[STEP_ROWS]",  # NO_TOKEN for a token that halts
    "int* mailbox",  # the host's copy of each sampled token; NO_TOKEN for non-finite logits
    "Logprobs* logprobs",  # for each row, in the host's memory
    "const u32* masks",  # likewise: a bit for each token that is allowed
    "u32 masked",  # a bit for each row that has one
)

Shape = _struct(
    "Shape",  # of a model, as its kernels need it
    "const u64* rope_turns",  # per position, in units of 2^-64 turns
    *_all("int", "hidden heads kv_heads"),
    "int query_group",  # heads that share a KV head
    *_all("int", "head_size gated_queries rope_size key_heads value_heads"),
    "int tap_stride",  # floats from one position's taps to the next one's
    "int tap_positions",  # that are kept, in a ring
    "int key_type",
    "int value_type",
    "float eps",
    "float rope_gain",
)

Matrix = _struct(
    "Matrix",
    "const u8* weights",
    *_all("int", "layout shift_mask chunk_bytes slot_chunks width tiles"),
    "int rotation",  # Hadamard block of the input, or 0
    "int columns",  # chunks per tile
)

Sharing = _struct(
    "Sharing",  # how a step's blocks share out a matrix's tiles
    "u32 reciprocal",  # 65536 / columns, rounded up
    "int round_tiles",
    "int unit_tiles",  # tiles that must stay in one block
    "int block_units",
    "int extra_units",  # this many blocks take one unit more
)

DeltaLayer = _struct(
    "DeltaLayer",
    "const float* constants",  # the conv kernel, ssm_a and the dt bias, end to end
    "void* log",  # what verifying leaves for the replay
    "int state",  # an offset into a row's state
    "int history",  # likewise, of the conv's last inputs
    "int deferred",  # likewise, of the log that wide steps keep
    "int regroup",  # whether to order the output by key head
)

AttentionLayer = _struct(
    "AttentionLayer",
    "const float* norms",  # of queries, then of keys
    "const float* mean_keys",  # what is taken from each KV head's keys, or null
    "int keys",  # an offset into a row's KV cache, in bytes for each token of its capacity
    "int values",
)

Phase = _struct(
    "Phase",  # an op of a step. Only the members that its kind uses are filled in.
    "Matrix matrix",  # of a product, or of EMBED
    "const void* input",
    "void* output",
    "const float* gain",  # multiplies each output: the next norm's weights and rotation signs
    "const float* signs",  # of a rotated embedding
    "const float* gates",  # alpha and beta's weights, where they are no part of a PROJECT's matrix
    "DeltaLayer delta",
    "AttentionLayer attention",
    "Kind kind",
    "Sharing sharing",
    "int tap",  # where the residual that this phase leaves is kept, or NO_TAP
    "int outputs",  # of LOGITS: the vocabulary, without the last tile's padding
    "int input_tag",  # tags hold a bit for even steps and one for odd steps
    "int output_tag",
    "int scaled_tag",
    "int serial",  # pairs a MERGE or ARGMAX with the phase that feeds it
)

Step = _struct(
    "Step",
    "const Phase* phases",
    "Table* table",
    "u32* epoch",  # counts steps of one row, and is never reset
    "float* residual",
    "uint4* scaled",  # the residual times the next norm's weights
    "u32* squares",  # the residual's sum of squares, per tile
    "uint4* splits",  # attention results, per share of the keys
    "uint4* candidates",  # each block's best logit
    "u64* timeline",
    "u32* arrivals",  # this and the next four serve steps of several rows
    "u8* quantised",
    "float* inverse_rms",  # of each token, in a wide step
    "int tokens",
    "int stride",  # bytes from a token's hand-offs to the next one's
    "int first",  # phase
    *_all("int", "last ring_offset slots slot_bytes in_flight"),
    "int in_flight_ahead",  # of a product whose input has yet to arrive
    "int max_splits",
    "int prefetched_bytes",  # of the phase after the last, by each block
    base=Shape,
)

Blocks = _struct(
    "Blocks",  # as in a file
    "const u8* data",
    *_all("int", "type_id block_size block_bytes"),
    "int scale_at",  # in a block whose weights are whole multiples of one scale, or -1
)

Vectors = _struct("Vectors", "float* data", "int stride")  # one for each token, that many floats apart

# The arguments of `decode.cu` and `rows.cu`. A table among them spares a launch, but a graph's are fixed.
StepArgs = _struct("StepArgs", "Step step", "Table table", "int brings_table")
SetTableArgs = _struct("SetTableArgs", "Table value", "Table* table")
KeepArgs = _struct("KeepArgs", "const Phase* phases", "int heads", "const Table* tables", "int rows")
DeferredArgs = _struct("DeferredArgs", "const Phase* phases", "int heads", "Row row")
CopyArgs = _struct("CopyArgs", "Row destination", "Row source", "const int* strips", "int positions", "int parts")
ReadArgs = _struct("ReadArgs", "const uint4* data", "u64 count", "u32* sink")
RepackArgs = _struct(
    "RepackArgs", "Blocks source", "u8* destination", "int layout", "int rows", "int width", "int tile_stride"
)
SampleArgs = _struct(
    "SampleArgs",  # a block to each of the table's rows
    "Table* table",
    "float* logits",
    "int* lists",  # twice the vocabulary for each row
    "int stride",  # bytes between rows of logits
    "int vocabulary",
    "int ahead",  # of the row, for a drafter
    "int blocks",  # of the step, if it left candidates
    "const uint4* candidates",  # for each row and block: see argmax.cuh
)

# The arguments of `wide.cu`. A kernel that joins two phases gets both, and `reader` if it quantises for that.
WideArgs = _struct("WideArgs", "Step step", "Phase phase", "Phase before", "Matrix reader")
ProductArgs = _struct(
    "ProductArgs",
    "Matrix matrix",
    "const u8* inputs",  # see `ItemInputs`
    "const float* inverse_rms",
    "const float* gain",
    "u8* output",  # of a residual product: each run's sums
    "Kind kind",
    "int stride",  # bytes from a token's output to the next one's
    *_all("int", "tokens runs"),
    "int unit_items",  # that a block takes through the columns together
    *_all("int", "stages stage_bytes"),
    "const Table* tables",
    "int state",  # of the delta rule that comes next, as an offset into a row's state
    "int state_bytes",  # of one row, or 0 if none comes
    "int prefetched_bytes",  # of all rows
)

Passages = _struct(
    "Passages",  # of a pass: runs of tokens, each from its own sequence and with a row in the tables
    "const Table* tables",
    "int count",  # with more than one, a row's run counts its tokens, and the pass may end in padding
    "int tokens",
)

# The arguments of `prefill.cu`. A passage starts at its row's position plus any `offset`. `wide` holds a product's
# result, with `stride` floats for each token.
_ON_TOKENS = ("Shape shape", "Passages passages", "float* wide", "int stride", "int tokens")
EmbedArgs = _struct(
    "EmbedArgs", "Matrix matrix", "const float* signs", "Passages passages", "float* output", "int stride", "int offset"
)
PrepareArgs = _struct(
    "PrepareArgs",
    *_ON_TOKENS,
    "Matrix matrix",  # that will read the result
    "u8* inputs",  # the result: see matmul.cuh
    "float* token_scales",  # that the product's results are multiplied by
    "float* residuals",
    "const float* parts",  # a residual product's shares, or a mixer's output
    "const float* gain",
    "float* chosen",  # a copy of these tokens' residuals, end to end, or null
    "u16* normed",  # a copy for dense gates, or null
    "Source source",
    *_all("int", "shares whole_tokens"),  # as the last product left them
    "int first",  # token, or LAST_TOKENS
    *_all("int", "is_folded regroup tap"),
)
MatmulArgs = _struct(
    "MatmulArgs",
    "Matrix matrix",
    "u8* inputs",
    "const float* token_scales",
    "const float* row_steps",  # of a folded product, or null
    "float4* totals",  # of segments, or null if shared memory has room for them
    "float* output",  # [share][token][stride], without the whole tokens' later shares
    "int stride",
    "int tokens",
    "int segments",  # of the inputs, whose sums are added up in order
    "int shares",  # one for each segment, or one for all
    "int whole_tokens",  # at the start, which have one share only
    "int is_swiglu",
    "float* residuals",  # if not null, a token's only share is added to these
)
MeasureArgs = _struct("MeasureArgs", "Matrix matrix", "float* row_steps", "float* tile_errors")
GatesArgs = _struct("GatesArgs", *_ON_TOKENS, "const float* weights", "const u16* normed")
DeltaArgs = _struct("DeltaArgs", *_ON_TOKENS, "DeltaLayer layer", "u8* spans", "float* output")
AttentionArgs = _struct(
    "AttentionArgs",
    *_ON_TOKENS,
    "AttentionLayer layer",
    "u16* queries",
    "float* output",
    "int offset",
    "int window",  # of a drafter's block, or 0 for causal attention
    "int block_queries",
)

# The arguments of `draft.cu`.
_ON_VECTORS = ("int tokens", "int width", "Vectors output")
TapsArgs = _struct("TapsArgs", *_ON_VECTORS, "const Row* row", "int start", "int positions", "int offset")
NormArgs = _struct("NormArgs", *_ON_VECTORS, "Vectors input", "const float* weights", "float eps")
ScatterArgs = _struct("ScatterArgs", *_ON_VECTORS, "Vectors input", "const float* places", "int accumulates")
ConvolveArgs = _struct(
    "ConvolveArgs",
    *_ON_VECTORS,
    "Vectors input",
    "Vectors dynamic",
    "const float* weights",
    "int group",  # channels that share a dynamic weight
    "int accumulates",
)
SelectArgs = _struct(
    "SelectArgs",
    "SampleArgs sample",
    "Matrix successors",  # DFlash2's, or 0 wide
    "const float* predecessor",
    "const float* selector",
    "float* probability",  # of the choice, or null
)


def _constants(values: dict[str, Any], prefix: str = "") -> list[str]:
    return [f"{prefix}constexpr int {name} = {int(value)};" for name, value in values.items()]


def header() -> str:
    """The C++ view of this module."""
    lines = ["#pragma once", "using u8 = unsigned char;", "using u16 = unsigned short;"]
    lines += ["using u32 = unsigned;", "using u64 = unsigned long long;"]
    lines += _constants({name: value for name, value in globals().items() if name.isupper() and isinstance(value, int)})
    lines += _constants(dict(engine.KvType.__members__))
    for enum in _ENUMS:
        lines.append(f"enum {enum.__name__} : int {{ {', '.join(f'{own.name} = {own}' for own in enum)} }};")
    lines += _constants({f"GGML_{kind.name}": kind.type_id for kind in packs.ON_GPU})
    for layout in LAYOUTS:
        names = ("id", "code_bits", "code_bytes", "scale_width", "shift_mask", "chunk_bytes", "slot_chunks")
        sizes = {name.upper(): getattr(layout, name) for name in names}
        lines += [f"struct {layout.name}Sizes {{", *_constants(sizes, "static "), "};"]
    lines.append("#define FOR_EACH_LAYOUT(DO) " + " ".join(f"DO({layout.name})" for layout in LAYOUTS))
    folding = (layout for layout in LAYOUTS if layout.folds)
    lines.append("#define FOR_EACH_FOLDING_LAYOUT(DO) " + " ".join(f"DO({layout.name})" for layout in folding))
    for tier, tiling in TILINGS.items():
        lines += [f"#if TIER == {tier}", *_constants({k.upper(): v for k, v in asdict(tiling).items()}), "#endif"]
    for struct, declaration in _DECLARATIONS.items():
        lines.append(declaration)
        lines.append(f'static_assert(sizeof({struct.__name__}) == {ctypes.sizeof(struct)}, "gpu/abi.py disagrees");')
    return "\n".join(lines) + "\n"
