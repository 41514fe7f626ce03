"""Bonsai 2's Hadamard rotation: which matrices take a rotated input, and with which signs."""

from dataclasses import dataclass, field, replace

import numpy as np

from bonsai_run.errors import BonsaiError
from bonsai_run.files.config import EMBEDDING, OUTPUT, Config
from bonsai_run.files.container import Metadata
from bonsai_run.files.packs import Floats

PREFIX = "prism.hadamard."
TRANSFORM = "normalized-sylvester-walsh-hadamard"
AXIS = "input-last-dimension"
_PARTS = ("attn_q", "attn_k", "attn_v", "attn_output", "attn_qkv", "attn_gate", "ssm_out")
_SUFFIXES = tuple(f".{part}.weight" for part in (*_PARTS, "ffn_gate", "ffn_up", "ffn_down"))


@dataclass(frozen=True)
class Rotation:
    """A rotated matrix takes its input times `signs`, after a Hadamard transform in blocks."""

    block: int = 0  # It is 0 if the model is not rotated.
    names: frozenset[str] = frozenset()  # The embedding is among them only as a tied head.
    embedding: bool = False  # True if the embedding's rows must be rotated back.
    regroup: bool = False  # True if `ssm_out` takes the value heads in order of their key heads.
    signs: dict[int, Floats] = field(default_factory=dict)  # By the input's width.


def can_rotate(name: str) -> bool:
    return name == OUTPUT or name.endswith(_SUFFIXES)


def _unsupported(problem: str) -> BonsaiError:
    return BonsaiError(f"its weight rotation cannot be run: {problem}; look for a newer bonsai-run")


def _signs(metadata: Metadata, widths: set[int]) -> dict[int, Floats]:
    mode = metadata.need(PREFIX + "sign_mode", str)
    if mode == "identity":
        return {width: np.ones(width, np.float32) for width in widths}
    if mode != "explicit":
        raise _unsupported(f"unknown sign_mode {mode!r}")
    listed = metadata.need(PREFIX + "sign_widths", np.ndarray)
    values = metadata.need(PREFIX + "sign_values", np.ndarray)
    fits = listed.dtype.kind in "iu" and listed.sum() == len(values) and (listed > 0).all()
    if not fits or (np.abs(values) != 1).any():
        raise _unsupported("sign_values are not one +1 or -1 per input")
    by_width = np.split(values.astype(np.float32), np.cumsum(listed).tolist())
    signs = dict(zip(listed.tolist(), by_width, strict=False))
    if not widths <= signs.keys():
        raise _unsupported(f"no signs for width {sorted(widths - signs.keys())}")
    return signs


def _listed(metadata: Metadata, key: str) -> set[str]:
    names = metadata.need(PREFIX + key, list, [] if key.startswith("inverse") else None)
    return {name.decode(errors="replace") for name in names}


def _rotation(
    metadata: Metadata, names: set[str], inverse: set[str], widths: dict[str, int]
) -> Rotation:
    """Checks and reads a rotation. `widths` has the width of each tensor that may be rotated."""
    version = metadata.need(PREFIX + "version", int)
    if version not in (1, 2):
        raise _unsupported(f"unknown {PREFIX}version {version}")
    for key, known in (("transform", TRANSFORM), ("axis", AXIS)):
        value = metadata.need(PREFIX + key, str)
        if value != known:
            raise _unsupported(f"unknown {key} {value!r}")
    if not inverse <= {EMBEDDING} & widths.keys():
        raise _unsupported("inverse_weight_names holds more than the embedding")
    for name in sorted(names):
        if name not in widths or name == EMBEDDING:
            raise _unsupported(f"weight_names lists {name}")
    block = metadata.need(PREFIX + "block_size", int)
    used = {widths[name] for name in names | inverse}
    if block < 1 or block & (block - 1) or any(width % block for width in used):
        raise _unsupported(f"block_size {block} is no power of two that divides every width")
    regroup = metadata.need(PREFIX + "gdn_v_grouped", bool, False)
    return Rotation(block, frozenset(names), bool(inverse), regroup, _signs(metadata, used))


def _is_declared(metadata: Metadata) -> bool:
    return any(key.startswith(PREFIX) for key in metadata)


def read_rotation(metadata: Metadata, config: Config) -> Rotation:
    if not _is_declared(metadata):
        return Rotation()
    shapes = config.tensor_shapes()

    def without_mtp_block(key: str) -> set[str]:
        return {
            name for name in _listed(metadata, key) if name in shapes or not name.startswith("blk.")
        }

    widths = {
        name: shape[0] for name, shape in shapes.items() if can_rotate(name) or name == EMBEDDING
    }
    names = without_mtp_block("weight_names")
    rotation = _rotation(metadata, names, without_mtp_block("inverse_weight_names"), widths)
    version = metadata[PREFIX + "version"]
    tied = metadata.need(PREFIX + "tied_output", bool, False)
    agrees = (version == 2) == tied == (config.tied and rotation.embedding)
    if not agrees:
        raise _unsupported(f"version {version} disagrees with how the head is tied")
    return replace(rotation, names=rotation.names | {EMBEDDING}) if tied else rotation


def read_drafters_rotation(
    metadata: Metadata, renamed: dict[str, str], widths: dict[str, int]
) -> Rotation:
    """Reads a drafter's rotation from a file that may list its target's tensors too.

    `renamed` maps the file's names for the drafter's tensors to the names that we use.
    """
    if not _is_declared(metadata):
        return Rotation()
    keys = ("weight_names", "inverse_weight_names")
    names, inverse = (
        {renamed[name] for name in _listed(metadata, key) & renamed.keys()} for key in keys
    )
    return _rotation(metadata, names, inverse, widths)
