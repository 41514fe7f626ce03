"""Constants and structs shared with the kernels. The build turns this file into `abi.cuh`."""

import ctypes
from enum import IntEnum
from typing import Any

WARPS = 16  # that compute; one more streams the weights, and a helper sums the norms
THREADS = WARPS * 32
BLOCK_THREADS = THREADS + 64
TILE_ROWS = 8
CHUNK_WIDTH = 512  # a chunk is one tile by this many inputs
GROUP = 64  # activations that share an int8 scale
ACTIVATION_BYTES = CHUNK_WIDTH + CHUNK_WIDTH // GROUP * 8  # that face one chunk
ROUND_CHUNKS = 400  # partial sums that a block holds at once
PARTIAL_BYTES = (ROUND_CHUNKS + 4) * TILE_ROWS * 4
MAX_WIDTH = 5 * THREADS * 8
MAX_HIDDEN = 2 * THREADS * 8
TEAMS = 4  # the warps of one team share a ring slot
MAX_SLOTS = 32
HEADER_BYTES = 1536  # of shared memory, before the scratch area
MIXER_BYTES = 20480  # of scratch that attention and the delta net may use
TILE_VALUES = 16384  # keys times channels that attention takes at once
MAX_QUERY_GROUP = 8
DELTA_SIZE = 128
SAMPLE_THREADS = 1024
PENALTY_WINDOW = 64
BATCH = 512  # tokens of a prompt that go through the model together
MATMUL_WARPS = 12  # two tiles each
MATMUL_STAGES = 6
MATMUL_TOKENS, FEW_TOKENS = 128, 32  # that a block multiplies at once
CONV_RUN = 8  # tokens that a warp convolves
RECUR_ROWS = 32  # of the state, in a block
FLASH_ROWS = 128  # pairs of token and head in a block
VERIFY_TOKENS = 8
VERIFY_WARPS = 12  # a chunk of each ring slot to each
QUANTISED_BYTES = 128 + MAX_WIDTH // CHUNK_WIDTH * VERIFY_TOKENS * ACTIVATION_BYTES
VERIFY_GROUP = 4  # tiles whose rows make a warp
VERIFY_TILE_FLOATS = VERIFY_WARPS * VERIFY_TOKENS * TILE_ROWS + 8  # of partial sums, padded
DELTA_LOG_BYTES = 4 * (5 * DELTA_SIZE + 4)
TAP_ROWS = 2 * BATCH  # positions of tapped residuals that are kept
MARKS = 5  # timeline entries per phase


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
    GATES = 9


class Layout(IntEnum):
    """How a chunk holds its weights: see `cuda/packs.cuh`."""

    BINARY = 0
    TERNARY = 1
    TERNARY_G64 = 2


class CacheType(IntEnum):
    """Each halves the bytes of a code."""

    F16 = 0
    Q8_0 = 1
    Q4_0 = 2


class RowOp(IntEnum):
    """What `transform_rows` does: see `cuda/draft.cu`."""

    COPY = 0
    NORMALISE = 1
    GATE_UP = 2
    GATE = 3
    CONVOLVE = 4
    LOOK_UP = 5


_Pointer, _Int, _Float = ctypes.c_void_p, ctypes.c_int32, ctypes.c_float
_SCALARS: dict[str, Any] = {"int": _Int, "float": _Float, "u32": ctypes.c_uint32, "u64": ctypes.c_uint64}
_DECLARATIONS: dict[type[ctypes.Structure], list[str]] = {}


def _struct(name: str, *members: str) -> Any:
    fields = []
    for member in members:
        c_type, field = member.rsplit(" ", 1)
        fields.append((field, _Pointer if c_type.endswith("*") else _SCALARS[c_type]))
    struct = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
    _DECLARATIONS[struct] = list(members)
    _SCALARS[name] = struct
    return struct


Phase = _struct(
    "Phase",
    "const u8* weights",
    "const void* input",
    "void* output",
    "const float* gain",  # multiplies each output: the next norm's weights and rotation signs
    "const float* table",  # EMBED: signs; DELTA: conv taps, ssm_a, dt bias; ATTEND: norms; GATES: rows
    "void* state",  # DELTA: the recurrent state; ATTEND: keys
    "void* history",  # DELTA: the conv's last inputs; ATTEND: values
    "void* record",  # where a drafter taps the residual; DELTA: the log of a verification
    "int kind",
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
    "int stream_tag",
    "int serial",  # pairs a MERGE or PICK with the phase that feeds it
)

Control = _struct(
    "Control",
    "int position",
    "u32 epoch",  # counts steps and is never reset
)

Step = _struct(
    "Step",
    "const Phase* phases",
    "Control* control",
    "int* tokens",
    "int* mailbox",  # the host's copy of each picked token; -1 for non-finite logits
    "float* residual",
    "uint4* stream",  # the residual times the next norm's weights
    "u32* squares",  # the residual's sum of squares, per tile
    "uint4* splits",  # attention results, per share of the keys
    "uint4* candidates",  # each block's best logit
    "const u64* rope_turns",  # per position, in units of 2^-64 turns
    "u64* timeline",
    "u32* arrivals",  # this and the next three serve verification
    "u8* quantised",
    "int verified",  # tokens
    "int stride",  # bytes from a token's buffers to the next one's
    "int first",
    "int last",
    "int layout",
    "int ring_offset",
    "int slots",
    "int in_flight",
    "int hidden",
    "int heads",
    "int kv_heads",
    "int head_size",
    "int rope_size",
    "int key_heads",
    "int value_heads",
    "int context",
    "int max_splits",
    "int tap_stride",
    "int key_type",
    "int value_type",
    "float eps",
    "float rope_gain",
)

Repack = _struct(
    "Repack",
    "const u8* source",
    "u8* target",
    "int base3",  # the source is PTQ1_0
    "int layout",
    "int rows",
    "int width",
    "int block_bytes",
    "int tile_stride",  # 2 interleaves the gate and up matrices
)

Sample = _struct(
    "Sample",
    "float* first_logits",
    "int* lists",
    "const Control* control",
    "int* tokens",
    "int* picks",  # `tokens`, unless those hold drafts to check
    "int* mailbox",
    "u64 seed",
    "int offset",  # of the first draw from the sequence's position
    "int stride",  # bytes between rows of logits
    "int vocabulary",
    "int top_k",
    "float temperature",
    "float top_p",
    "float min_p",
    "float repeat_penalty",
    "float presence_penalty",
)


Batch = _struct(
    "Batch",
    "Step step",
    "Phase phase",
    "float* residuals",  # [token][channel], like the next three
    "float* wide",  # a product's result
    "float* parts",  # a residual product's result by share of the inputs, or a mixer's output
    "float* mixer",  # what a mixer prepares for itself
    "u8* tiles",  # a product's input: see matmul.cuh
    "int first",  # token
    "int tokens",
    "int stride",  # of `wide`
    "int shares",  # in `parts`
    "int source",  # the Kind whose result is being prepared
    "int keep_normed",  # for GATES, in `mixer`
    "int block_rows",  # of flash attention
    "int window",  # of a drafter's attention, or 0
    "int offset",  # of the batch from the sequence's position
)

Replay = _struct("Replay", "const Phase* phases", "int heads", "int tokens")

Dense = _struct(
    "Dense",  # a drafter's matrix: int8 codes plus 128, and an fp16 scale to 32 of them
    "u8* codes",
    "u16* scales",
    "int rows",
    "int width",
)

Convert = _struct("Convert", "const u8* source", "Dense target", "int type_id", "int block_size", "int block_bytes")

RowJob = _struct(
    "RowJob",
    "Dense matrix",
    "const Control* control",
    "const int* tokens",
    "const float* source",
    "const float* weights",
    "const float* extra",
    "float* target",
    "int op",
    "int count",  # of tokens
    "int width",
    "int source_stride",
    "int extra_stride",
    "int target_stride",
    "int offset",  # of the first token from the sequence's position
    "int group",  # GATE: the head size; CONVOLVE: channels that share a dynamic tap
    "int from_taps",
    "int accumulate",
    "float eps",
)

Select = _struct("Select", "Sample sample", "Dense successors", "const float* query")

Read = _struct("Read", "const uint4* data", "u64 count", "u32* sink")


def header() -> str:
    """The C++ view of this module."""
    lines = ["#pragma once", "using u8 = unsigned char;", "using u16 = unsigned short;"]
    lines += ["using u32 = unsigned;", "using u64 = unsigned long long;"]
    constants = {name: value for name, value in globals().items() if name.isupper() and isinstance(value, int)}
    for name, value in {
        **constants,
        **Kind.__members__,
        **Layout.__members__,
        **CacheType.__members__,
        **RowOp.__members__,
    }.items():
        lines.append(f"constexpr int {name} = {int(value)};")
    for struct, members in _DECLARATIONS.items():
        lines.append(f"struct {struct.__name__} {{ {'; '.join(members)}; }};")
        lines.append(f'static_assert(sizeof({struct.__name__}) == {ctypes.sizeof(struct)}, "abi.py disagrees");')
    return "\n".join(lines) + "\n"
