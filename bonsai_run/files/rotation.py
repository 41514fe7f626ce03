"""Bonsai 2's Hadamard rotation: which matrices take a rotated input, and with which signs."""

from dataclasses import dataclass, field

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
    block: int = 0  # 0: the model is not rotated
    names: frozenset[str] = frozenset()  # the embedding among them only as a tied head
    embedding: bool = False
    regroup: bool = False
    signs: dict[int, Floats] = field(default_factory=dict)  # by input width


def can_rotate(name: str) -> bool:
    return name == OUTPUT or name.endswith(_SUFFIXES)


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise BonsaiError(f"its weight rotation cannot be run: {problem}; look for a newer bonsai-run")


def _signs(metadata: Metadata, widths: set[int]) -> dict[int, Floats]:
    mode = metadata.need(PREFIX + "sign_mode", str)
    if mode == "identity":
        return {width: np.ones(width, np.float32) for width in widths}
    _require(mode == "explicit", f"unknown sign_mode {mode!r}")
    listed, values = (metadata.need(PREFIX + key, np.ndarray) for key in ("sign_widths", "sign_values"))
    fits = listed.dtype.kind in "iu" and listed.sum() == len(values) and bool((listed > 0).all())
    _require(fits and bool((np.abs(values) == 1).all()), "sign_values are not one +1 or -1 per input")
    signs = dict(zip(listed.tolist(), np.split(values.astype(np.float32), np.cumsum(listed).tolist()), strict=False))
    _require(widths <= signs.keys(), f"no signs for width {sorted(widths - signs.keys())}")
    return signs


def read_rotation(metadata: Metadata, config: Config) -> Rotation:
    if not any(key.startswith(PREFIX) for key in metadata):
        return Rotation()
    version = metadata.need(PREFIX + "version", int)
    tied = metadata.need(PREFIX + "tied_output", bool, False)
    _require(version in (1, 2), f"unknown {PREFIX}version {version}")
    for key, known in (("transform", TRANSFORM), ("axis", AXIS)):
        _require((value := metadata.need(PREFIX + key, str)) == known, f"unknown {key} {value!r}")

    def listed(key: str, default: list[bytes] | None = None) -> set[str]:
        return {name.decode(errors="replace") for name in metadata.need(PREFIX + key, list, default)}

    inverse = listed("inverse_weight_names", [])
    _require(inverse <= {EMBEDDING}, "inverse_weight_names holds more than the embedding")
    tied_and_rotated = config.tied and bool(inverse)
    _require((version == 2) == tied == tied_and_rotated, f"version {version} disagrees with how the head is tied")
    shapes, names = config.tensor_shapes(), listed("weight_names")
    names -= {name for name in names if name.startswith("blk.") and name not in shapes}  # an MTP block's
    for name in sorted(names):
        _require(name in shapes and can_rotate(name), f"weight_names lists {name}")
    block = metadata.need(PREFIX + "block_size", int)
    widths = {shapes[name][0] for name in names | inverse}
    divides = block > 0 and block & (block - 1) == 0 and all(width % block == 0 for width in widths)
    _require(divides, f"block_size {block} is no power of two that divides every width")
    regroup = metadata.need(PREFIX + "gdn_v_grouped", bool, False)
    rotated = frozenset(names | inverse if tied else names)
    return Rotation(block, rotated, bool(inverse), regroup, _signs(metadata, widths))
