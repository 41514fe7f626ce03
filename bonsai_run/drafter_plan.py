"""What a model drafter keeps in VRAM. Needs no GPU."""

from collections.abc import Callable
from functools import partial

import numpy as np

from bonsai_run import gpu_abi as abi
from bonsai_run.errors import NoGpuError
from bonsai_run.file_checkpoint import Checkpoint
from bonsai_run.file_config import OUTPUT_NORM, tensor_name
from bonsai_run.file_drafter import DraftModel

FEED_ROWS = 64  # positions that a drafter takes in at once
PREFIX = "draft "  # of its buffers' names


class DraftPlan:
    def __init__(self, model: DraftModel, target: Checkpoint) -> None:
        self.model, c = model, model.config
        if c.head_size not in (128, 256) or c.rope_size % 16:
            raise NoGpuError(f"the GPU kernels do not support this drafter's head size {c.head_size}")
        is_matrix = {name: name.endswith(".weight") and tensor.rows > 1 for name, tensor in model.tensors.items()}
        self.matrices = {name: t for name, t in model.tensors.items() if is_matrix[name] and "log_snr" not in name}
        self.vectors: dict[str, tuple[int, Callable[[], np.ndarray]]] = {
            name: (tensor.rows * tensor.width, partial(model.vector, name))
            for name, tensor in model.tensors.items()
            if not is_matrix[name]
        }
        for layer in range(len(c.recurrent)):
            self.vectors[f"norms {layer}"] = (2 * c.head_size, partial(self._head_norms, layer))
        rotation = target.rotation
        signs = rotation.signs[c.hidden] if target.config.head in rotation.names else np.ones(c.hidden, np.float32)
        self.vectors |= {
            "head gain": (c.hidden, lambda: signs * model.vector(OUTPUT_NORM)),
            "target norm": (c.hidden, partial(target.vector, OUTPUT_NORM)),
        }
        if model.log_snr:
            self.vectors["noise"] = (abi.VERIFY_TOKENS * c.hidden, model.noise_levels)
        ranked = model.tensors.get("markov_w1.weight") or model.tensors.get("selector_successor.weight")
        self.rank = ranked.width if ranked else 0
        # Floats in a row of each scratch buffer.
        queries = c.heads * c.head_size
        self.strides = dict.fromkeys(("x", "h", "u", "y"), c.hidden) | {
            "joined": max(2, len(model.taps)) * c.hidden,
            "qkv": queries * (1 + c.hybrid) + 2 * c.kv_heads * c.head_size,
            "queries": queries,
            "attended": queries,
            "gate_up": 2 * c.feed_forward,
            "taps": 4 * c.hidden // max(1, model.conv_group),
            "selector": self.rank,
            "query": self.rank,
        }

    def _head_norms(self, layer: int) -> np.ndarray:
        return np.concatenate([self.model.vector(tensor_name(layer, f"attn_{part}_norm")) for part in "qk"])

    def fixed_sizes(self) -> dict[str, int]:
        sizes = {name: tensor.rows * tensor.width * 17 // 16 for name, tensor in self.matrices.items()}
        sizes |= {name: 4 * size for name, (size, _) in self.vectors.items()}
        sizes |= {name: 4 * FEED_ROWS * stride for name, stride in self.strides.items()}
        return {PREFIX + name: size for name, size in (sizes | {"rope_turns": 4 * self.model.config.rope_size}).items()}

    def cache_sizes(self, context: int) -> dict[str, int]:
        c = self.model.config
        names = (f"{PREFIX}{part} {layer}" for layer in range(len(c.recurrent)) for part in ("keys", "values"))
        return dict.fromkeys(names, 2 * c.kv_heads * context * c.head_size)
