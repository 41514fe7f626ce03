"""Reads LoRA adapters in llama.cpp's format, and checks them against their model.

An adapter is applied whole or refused. Its tensors are copied, because training may soon rewrite
its file.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from bonsai_run.errors import BonsaiError, about
from bonsai_run.files import packs
from bonsai_run.files.checkpoint import Checkpoint, Factors, LowRank, Tensor, map_tensor
from bonsai_run.files.config import EMBEDDING
from bonsai_run.files.container import Container, open_container
from bonsai_run.files.rotation import can_rotate

A_SUFFIX = ".lora_a"
B_SUFFIX = ".lora_b"
ALPHA = "adapter.lora.alpha"
_PEFT_SUFFIXES = (".safetensors", ".bin", ".json")
_LARGEST = 1e30  # A factor must stay finite when it is scaled and rounded.
_WRONG_MODEL = "use an adapter that was made for this model"


def can_adapt(name: str) -> bool:
    """Returns whether a tensor is a matrix that a layer or the head multiplies by."""
    return can_rotate(name) or name.endswith((".ssm_alpha.weight", ".ssm_beta.weight"))


def _open(path: Path, architecture: str) -> Container:
    if not path.exists():
        raise BonsaiError("there is no such file")
    is_peft = path.suffix in _PEFT_SUFFIXES or (path / "adapter_config.json").exists()
    if is_peft and not any(path.glob("*.gguf")):
        raise BonsaiError(
            "this is a PEFT adapter; convert it with llama.cpp's convert_lora_to_gguf.py"
        )
    file = open_container(path, may_be_adapter=True)
    keys = file.metadata
    if str(keys.get("general.type")) != "adapter":
        raise BonsaiError("this is no LoRA adapter; a model goes after -m")
    if str(keys.get("adapter.type")) != "lora":
        raise BonsaiError(
            f"its adapter.type is {keys.get('adapter.type')}, and only lora is applied"
        )
    if "adapter.alora.invocation_tokens" in keys:
        raise BonsaiError("this is an activated LoRA, which is not applied; use an ordinary one")
    made_for = str(keys.get("general.architecture"))
    if made_for != architecture:
        raise BonsaiError(f"it is for {made_for}, and the model is {architecture}; {_WRONG_MODEL}")
    if not file.tensors:
        raise BonsaiError("it has no tensors; convert it again")
    return file


def _targets(file: Container) -> list[str]:
    """Returns the names of the matrices that an adapter has a pair for."""
    for name in file.tensors:
        target, _, suffix = name.rpartition(".")
        if f".{suffix}" not in (A_SUFFIX, B_SUFFIX):
            raise BonsaiError(f"tensor {name} is no part of a LoRA pair, and cannot be applied")
        for half in (target + A_SUFFIX, target + B_SUFFIX):
            if half not in file.tensors:
                raise BonsaiError(f"it has {name}, but lacks {half}; convert it again")
    return [name.removesuffix(A_SUFFIX) for name in file.tensors if name.endswith(A_SUFFIX)]


def _check_target(file: Container, name: str, checkpoint: Checkpoint) -> None:
    if name == EMBEDDING or (name in checkpoint.tensors and not can_adapt(name)):
        raise BonsaiError(
            f"it has a pair on {name}, which is not applied; use an adapter without one"
        )
    if name not in checkpoint.container.tensors:
        raise BonsaiError(f"it has a pair on {name}, which the model lacks; {_WRONG_MODEL}")
    width, rows = (*checkpoint.container.tensors[name].shape, 1)[:2]
    a, b = (file.tensors[name + suffix].shape for suffix in (A_SUFFIX, B_SUFFIX))
    rank = b[0]
    fits = a[0] == width and math.prod(a[1:]) == rank > 0 and math.prod(b[1:]) == rows
    if not fits:
        raise BonsaiError(
            f"its pair on {name} has shapes {list(a)} and {list(b)}, "
            f"but that matrix has {[width, rows]}; {_WRONG_MODEL}"
        )


@np.errstate(all="ignore")
def _largest(tensor: Tensor) -> float:
    """Returns the largest size of a tensor's values, or NaN if it holds one."""
    if tensor.type is not packs.F16:
        return float(np.abs(tensor.floats()).max())
    # NumPy is slow at halves, but without their signs they are in the order of their bits.
    return float((tensor.data.view("<u2") & 0x7FFF).max().view(np.float16))


def _copy_factor(file: Container, name: str, scale: float) -> Tensor:
    info = file.tensors[name]
    tensor = map_tensor(file, info, packs.type_of(info.type_id))
    tensor = replace(tensor, data=tensor.data.copy())
    if not _largest(tensor) * abs(scale) < _LARGEST:
        raise BonsaiError(
            f"tensor {name} has values that are not finite; train or convert it again"
        )
    return tensor


def _read(path: Path, scale: float, checkpoint: Checkpoint) -> dict[str, Factors]:
    file = _open(path, checkpoint.config.architecture)
    alpha = file.metadata.need(ALPHA, float, 0.0)
    if not math.isfinite(alpha):
        raise BonsaiError(f"its {ALPHA} is not finite; convert it again")
    pairs = {}
    for name in _targets(file):
        _check_target(file, name, checkpoint)
        a = _copy_factor(file, name + A_SUFFIX, 1)
        pair_scale = scale * alpha / a.rows if alpha else scale
        b = _copy_factor(file, name + B_SUFFIX, pair_scale)
        # The file's other tensors are an MTP block's. Its drafts are verified, so it needs none.
        if name in checkpoint.tensors and pair_scale:
            pairs[name] = Factors(a, b, pair_scale)
    file.file.check_unchanged()
    return pairs


def _input_order(checkpoint: Checkpoint, name: str) -> np.ndarray | None:
    """Returns the order of a matrix's inputs, if the rotation has regrouped the value heads."""
    config = checkpoint.config
    rotation = checkpoint.rotation
    if not (rotation.regroup and name in rotation.names and name.endswith(".ssm_out.weight")):
        return None
    inputs = np.arange(config.inner).reshape(-1, config.key_heads, config.state_size)
    return inputs.swapaxes(0, 1).ravel()


def with_pairs(checkpoint: Checkpoint, adapters: Iterable[Mapping[str, Factors]]) -> Checkpoint:
    """Returns the model with these adapters, each given as its pairs by matrix."""
    by_matrix = defaultdict(list)
    for adapter in adapters:
        for name, pair in adapter.items():
            by_matrix[name].append(pair)
    updates = {
        name: LowRank(tuple(pairs), _input_order(checkpoint, name))
        for name, pairs in by_matrix.items()
    }
    return replace(checkpoint, updates=updates)


def with_adapters(checkpoint: Checkpoint, files: Iterable[tuple[str, float]]) -> Checkpoint:
    """Returns the model with the adapters in these files, each at its scale."""
    adapters = []
    for path, scale in files:
        with about(f"`lora` {path}"):
            adapters.append(_read(Path(path).expanduser(), scale, checkpoint))
    return with_pairs(checkpoint, adapters)
