"""Constants, layouts and structs shared with the kernels. The build turns this file into `abi.cuh`."""

import ctypes
import re
from dataclasses import asdict, dataclass
from enum import IntEnum
from typing import Any

from bonsai_run import engine, kv, sampling
from bonsai_run.files import config as file_config
from bonsai_run.files import packs as file_packs

STEP_ROWS = engine.STEP_ROWS
MAX_HALTS = engine.MAX_HALTS
NO_TOKEN = engine.NO_TOKEN
LOGPROB_PLACES = 1 + sampling.MAX_LOGPROBS  # the pick comes first
KV_BLOCK, VALUE_ROTATION = kv.KV_BLOCK, kv.VALUE_ROTATION
CONV_KERNEL = file_config.CONV_KERNEL

# Weights and products
TILE_ROWS = 8
CHUNK_WIDTH = 512  # a chunk is one tile by this many inputs
GROUP = 64  # activations that share an int8 scale
ACTIVATION_BYTES = CHUNK_WIDTH + CHUNK_WIDTH // GROUP * 8  # that face one chunk
REPACK_WARPS = 8  # a chunk each

# A step
WARPS = 16  # that compute; one more feeds the ring, and a helper sums the norms
THREADS = WARPS * 32
BLOCK_THREADS = THREADS + 64
SLICE_WIDTH = THREADS * 8  # inputs that a block takes in with one packet a thread
MAX_HIDDEN, MAX_WIDTH = 2 * SLICE_WIDTH, 5 * SLICE_WIDTH
ROUND_CHUNKS = 400  # partial sums that a block holds at once
PARTIAL_BYTES = (ROUND_CHUNKS + 4) * TILE_ROWS * 4
TEAMS = 4  # the warps of one team share a ring slot
MAX_SLOTS = 32
HEADER_BYTES = 1792  # of shared memory, before the scratch area
MIXER_BYTES = 20480  # of scratch that attention and the delta net may use
TILE_VALUES = 16384  # keys times channels that attention takes at once
MAX_QUERY_GROUP = 8
MERGED_AT_ONCE = 32  # splits of the keys, which is as many as there may be
DELTA_SIZE = 128
STATE_PIECE_BYTES = 8192  # of a head's state, in one ring slot
NO_TAP = -1
MARKS = 5  # timeline entries per phase
SAMPLE_THREADS, SAMPLE_SHARED_BYTES = 1024, 9216

# A step of several rows
COLUMN_WARPS = 12  # a chunk of both tiles in a ring slot to each
COLUMN_PACKETS = ACTIVATION_BYTES // 4 // 12  # of 12 bytes and a tag, for each of a token's four lanes
QUANTISED_BYTES = 16 * STEP_ROWS * (1 + MAX_WIDTH // CHUNK_WIDTH * 4 * COLUMN_PACKETS)
SUMMING_WARPS = WARPS - COLUMN_WARPS
COLUMN_SUM_BYTES = 4 * 2 * TILE_ROWS * STEP_ROWS  # of a pair of tiles
MAX_PAIR_SLOTS = 8
MAX_WINDOW_CHUNK_BYTES = 2048  # larger chunks would crowd the ring, so they are read from VRAM
DELTA_LOG_BYTES = 4 * (5 * DELTA_SIZE + 4)

# Prompts
PREFILL_TOKENS = 512  # that go through the model together
PREPARE_THREADS, PREPARE_HEADER_BYTES = 256, 64
MATMUL_HEADER_BYTES = 1024
FEW_TOKENS = 32  # that a block multiplies at once in a short prompt
SMALL_WARPS = 4  # in a block of the kernels whose warps work alone
FLASH_THREADS = 256
GATE_TOKENS = 32  # in a block
DELTA_SPAN = 16  # tokens that the delta rule takes at once
SPAN_WARPS, SPAN_SHARED_BYTES = 5, 10 << 10
RECUR_ROWS, RECUR_SHARED_BYTES = 64, 24 << 10  # rows of the state in a block

# Drafters
CONVERT_THREADS = 256
DENSE_ROWS, DENSE_TOKENS, DENSE_WARPS = 32, 8, 16  # at most, in a block
DENSE_WARP_BYTES = DENSE_TOKENS * (DENSE_ROWS + 4) * 4
TRANSFORM_THREADS = 1024


@dataclass(frozen=True)
class Layout:
    """How a chunk holds its weights. `cuda/weights/layout_*.cuh` has a struct of each name."""

    name: str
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

    def holds(self, kind: file_packs.Pack | file_packs.Plain) -> bool:
        """Exactly or, in 8 bits, closely."""
        is_exact = isinstance(kind, file_packs.Pack) and kind.bits <= self.code_bits and kind.group >= self.scale_width
        return is_exact or self.code_bits == 8


LAYOUTS = BINARY, TERNARY, TERNARY_G64, EIGHT_BIT, COMPACT = (  # a matrix gets the first that holds it
    Layout("Binary", code_bits=1, scale_width=128, slot_chunks=16),
    Layout("Ternary", code_bits=2, scale_width=128, slot_chunks=8),
    Layout("TernaryG64", code_bits=2, scale_width=64, slot_chunks=8),
    Layout("EightBit", code_bits=8, scale_width=32, slot_chunks=2),
    Layout("Compact", code_bits=2, scale_width=128, slot_chunks=8, base3=True),
)


@dataclass(frozen=True)
class Tiling:
    """How a tier cuts up a prompt's products and attention."""

    matmul_warps: int = 8  # that compute
    warp_tiles: int = 4
    matmul_tokens: int = 64  # that a block multiplies at once
    matmul_stages: int = 2  # of inputs, in shared memory
    stage_token_bytes: int = 144
    flash_rows: int = 64  # pairs of token and head in a block
    flash_keys: int = 32

    @property
    def matmul_rows(self) -> int:
        return self.matmul_warps * self.warp_tiles * TILE_ROWS

    def stage_bytes(self, tokens: int) -> int:
        return MATMUL_HEADER_BYTES + self.matmul_stages * tokens * self.stage_token_bytes

    def flash_bytes(self, head_size: int) -> int:
        return 2 * head_size * (self.flash_rows + 2 * self.flash_keys)


TILINGS = {
    90: Tiling(
        12, warp_tiles=2, matmul_tokens=128, matmul_stages=6, stage_token_bytes=128, flash_rows=128, flash_keys=64
    ),
    80: Tiling(flash_rows=128),
    75: Tiling(),
    70: Tiling(),
}


class Kind(IntEnum):
    """What a phase does. The first four are matrix products, named for their epilogue."""

    PROJECT = 0
    RESIDUAL = 1
    SWIGLU = 2
    LOGITS = 3
    EMBED = 4
    DELTA = 5
    ATTEND = 6
    MERGE = 7
    PICK = 8


class Transform(IntEnum):
    """What `transform` does: see `cuda/draft.cu`."""

    COPY = 0
    NORMALISE = 1
    GATE_UP = 2
    GATE = 3
    CONVOLVE = 4
    LOOK_UP = 5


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


@dataclass(frozen=True)
class Launch:
    kernel: str  # module.name
    blocks: int
    threads: int
    shared_bytes: int
    argument: Any
    cooperative: bool = False  # keeps all blocks resident
    early: bool = False  # lets them start before the last kernel has ended
    clears: Buffer | None = None  # first


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


_TYPES: dict[str, Any] = {
    "int": ctypes.c_int32,
    "float": ctypes.c_float,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
}
_DECLARATIONS: dict[type[ctypes.Structure], tuple[str, ...]] = {}


def _struct(name: str, *members: str) -> Any:
    fields = []
    for member in members:
        c_type, declarator = member.rsplit(" ", 1)
        field, *length = re.findall(r"\w+", declarator)
        kind = ctypes.c_void_p if c_type.endswith("*") else _TYPES[c_type]
        fields.append((field, kind * globals()[length[0]] if length else kind))
    _TYPES[name] = struct = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
    _DECLARATIONS[struct] = members
    return struct


Row = _struct(
    "Row",  # one token of a step, and where its sequence lives
    "u8* state",  # what does not grow: recurrent state and taps
    "u8* cache",  # what does: the tokens, then planes of keys and values
    "int capacity",  # of the cache, in tokens
    "int position",
    "int token",  # NO_TOKEN: the one at its position, which is NO_TOKEN again if the sequence has halted
    "int run",  # how many rows its sequence has in this step, or 0 if it is not the first of them
)

Rows = _struct("Rows", "int sequences", "int firsts[STEP_ROWS]", "Row all[STEP_ROWS]")

Draw = _struct(
    "Draw",
    "u64 seed",
    "int top_k",
    "float temperature",
    "float top_p",
    "float min_p",
    "float repeat_penalty",
    "float presence_penalty",
    "float frequency_penalty",
    "int penalty_window",  # 0 without penalties
    "int has_logprobs",
    "int logprobs",
    "int halts[MAX_HALTS]",
)

Logprobs = _struct("Logprobs", "int tokens[LOGPROB_PLACES]", "float values[LOGPROB_PLACES]")

Table = _struct(
    "Table",  # all that changes from step to step, so that phases, launches and graphs need not
    "Rows rows",
    "Draw draws[STEP_ROWS]",
    "int picks[STEP_ROWS]",  # NO_TOKEN for one that halts
    "int* mailbox",  # the host's copy of each pick; NO_TOKEN for non-finite logits
    "Logprobs* logprobs",  # for each row, in the host's memory
    "const u32* masks",  # likewise: a bit for each token that is allowed
    "u32 masked",  # a bit for each row that has one
)

SetTable = _struct("SetTable", "Table value", "Table* table")

Phase = _struct(
    "Phase",
    "const u8* weights",
    "const void* input",
    "void* output",
    "const float* gain",  # multiplies each output: the next norm's weights and rotation signs
    "const float* constants",  # EMBED: signs; DELTA: conv kernel, ssm_a, dt bias; ATTEND: norms; PROJECT: gates
    "void* log",  # DELTA: what verifying leaves for the replay
    "const float* mean_keys",  # ATTEND: what is taken from each KV head's keys, or null
    "int state",  # DELTA: where in a row's state; so are the next two
    "int history",  # the conv's last inputs
    "int tap",  # where the residual that this phase leaves is kept, or NO_TAP
    "int keys",  # ATTEND: where in a row's cache, in bytes for each token of its capacity
    "int values",
    "int kind",
    "int layout",
    "int shift_mask",
    "int chunk_bytes",
    "int slot_chunks",
    "int width",
    "int rows",
    "int rotation",  # Hadamard block of the input, or 0
    "int columns",  # chunks per tile
    "u32 reciprocal",  # 65536 / columns, rounded up
    "int round_tiles",
    "int unit_tiles",  # tiles that must stay in one block
    "int block_units",
    "int extra_units",  # this many blocks take one unit more
    "int regroup",  # DELTA: order the output by key head
    "int input_tag",  # tags hold a bit for even steps and one for odd steps
    "int output_tag",
    "int scaled_tag",
    "int serial",  # pairs a MERGE or PICK with the phase that feeds it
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
    "const u64* rope_turns",  # per position, in units of 2^-64 turns
    "u64* timeline",
    "u32* arrivals",  # this and the next three serve steps of several rows
    "u8* quantised",
    "int tokens",
    "int stride",  # bytes from a token's hand-offs to the next one's
    "int first",  # phase
    "int last",
    "int ring_offset",
    "int slots",
    "int slot_bytes",
    "int in_flight",
    "int in_flight_ahead",  # of a product whose input has yet to arrive
    "int max_splits",
    "int hidden",
    "int heads",
    "int kv_heads",
    "int query_group",  # heads that share a KV head
    "int head_size",
    "int gated_queries",
    "int rope_size",
    "int key_heads",
    "int value_heads",
    "int tap_stride",  # floats from one position's taps to the next one's
    "int tap_positions",  # that are kept, in a ring
    "int key_type",
    "int value_type",
    "float eps",
    "float rope_gain",
)

StepLaunch = _struct(
    "StepLaunch",
    "Step step",
    "Table table",
    "int brings_table",  # which spares a launch; a graph cannot, because its parameters are fixed
)

Blocks = _struct(
    "Blocks",  # as in a file
    "const u8* data",
    "int type_id",
    "int block_size",
    "int block_bytes",
    "int scale_at",  # in a block whose weights are whole multiples of one scale, or -1
)

Repack = _struct(
    "Repack",
    "Blocks source",
    "u8* target",
    "int layout",
    "int rows",
    "int width",
    "int tile_stride",  # 2 interleaves the gate and up matrices
)

Sample = _struct(
    "Sample",  # a block to each of the table's rows
    "Table* table",
    "float* logits",
    "int* lists",  # twice the vocabulary for each row
    "int stride",  # bytes between rows of logits
    "int vocabulary",
    "int ahead",  # of the row, for a drafter
    "int blocks",  # of the step, if it left candidates
    "const uint4* candidates",  # for each row and block: see pick.cuh
)

Prefill = _struct(
    "Prefill",  # tokens from the position of the table's first row on
    "Step step",
    "Phase phase",
    "float* residuals",  # [token][channel], like the next three
    "float* wide",  # a product's result
    "float* parts",  # a residual product's result by share of the inputs, or a mixer's output
    "float* mixer",  # what a mixer prepares for itself
    "u8* tiles",  # a product's input: see matmul.cuh
    "float* token_scales",  # that a product's results still owe
    "float* row_steps",  # of a folded product, or null
    "float4* totals",  # of segments, or null if shared memory has room for them
    "int first",  # token
    "int tokens",
    "int stride",  # of `wide`
    "int segments",  # of a product's inputs, whose sums are added up in order
    "int shares",  # in `parts`: one for each segment, or one for all
    "int source",  # the Kind whose result is being prepared
    "int keep_normed",  # for dense gates, in `mixer`
    "int block_rows",  # of flash attention
    "int window",  # of a drafter's attention, or 0
    "int offset",  # of the tokens from the row's position
)

Replay = _struct("Replay", "const Table* table", "const Phase* phases", "int heads")

Dense = _struct(
    "Dense",  # a drafter's matrix: int8 codes plus 128, and an fp16 scale to 32 of them
    "u8* codes",
    "u16* scales",
    "int rows",
    "int width",
)

Convert = _struct("Convert", "Blocks source", "Dense target")

DraftJob = _struct(
    "DraftJob",
    "Dense matrix",
    "const Table* table",
    "const float* source",
    "const float* weights",
    "const float* extra",
    "float* target",
    "int transform",
    "int count",  # of tokens
    "int width",
    "int source_stride",
    "int extra_stride",
    "int target_stride",
    "int offset",  # of the first token from the row's position
    "int group",  # GATE: the head size; CONVOLVE: channels that share a dynamic weight
    "int tap",  # with `tap_positions`, the source is the ring at this place in the row's state
    "int tap_positions",
    "int accumulate",
    "float eps",
)

Select = _struct("Select", "Sample sample", "Dense successors", "const float* query")

Read = _struct("Read", "const uint4* data", "u64 count", "u32* sink")


def _constants(values: dict[str, Any], prefix: str = "") -> list[str]:
    return [f"{prefix}constexpr int {name} = {int(value)};" for name, value in values.items()]


def header() -> str:
    """The C++ view of this module."""
    lines = ["#pragma once", "using u8 = unsigned char;", "using u16 = unsigned short;"]
    lines += ["using u32 = unsigned;", "using u64 = unsigned long long;"]
    lines += _constants({name: value for name, value in globals().items() if name.isupper() and isinstance(value, int)})
    lines += _constants({**Kind.__members__, **Transform.__members__, **kv.KvType.__members__})
    lines += _constants({f"GGML_{kind.name}": kind.type_id for kind in file_packs.ON_GPU})
    for index, layout in enumerate(LAYOUTS):
        names = ("code_bits", "code_bytes", "scale_width", "shift_mask", "chunk_bytes", "slot_chunks")
        sizes = {"ID": index} | {name.upper(): getattr(layout, name) for name in names}
        lines += [f"struct {layout.name}Sizes {{", *_constants(sizes, "static "), "};"]
    lines.append("#define FOR_EACH_LAYOUT(DO) " + " ".join(f"DO({layout.name})" for layout in LAYOUTS))
    folding = (layout for layout in LAYOUTS if layout.folds)
    lines.append("#define FOR_EACH_FOLDING_LAYOUT(DO) " + " ".join(f"DO({layout.name})" for layout in folding))
    for tier, tiling in TILINGS.items():
        lines += [f"#if TIER == {tier}", *_constants({k.upper(): v for k, v in asdict(tiling).items()}), "#endif"]
    for struct, members in _DECLARATIONS.items():
        lines.append(f"struct {struct.__name__} {{ {'; '.join(members)}; }};")
        lines.append(f'static_assert(sizeof({struct.__name__}) == {ctypes.sizeof(struct)}, "gpu/abi.py disagrees");')
    return "\n".join(lines) + "\n"
