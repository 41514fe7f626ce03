"""A random LoRA adapter on every matrix of the trained model, in its own shapes and in the GGUF's.

`trained_model.py` explains the copies and the gains that the GGUF's factors must follow.
"""

import numpy as np

from bonsai_run.files.packs import F32
from bonsai_run.files.writer import write_gguf
from tests.tools.trained_model import COPIES, FFN, GAIN, HIDDEN, LAYERS

RANK, STRENGTH = 4, 0.3
SHAPES = {  # Outputs by inputs.
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (192, HIDDEN),
    "self_attn.v_proj": (192, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (FFN, HIDDEN),
    "mlp.up_proj": (FFN, HIDDEN),
    "mlp.down_proj": (HIDDEN, FFN),
}


def factors(layer, part):
    """Returns A and B for one of the original model's matrices."""
    outputs, inputs = SHAPES[part]
    random = np.random.default_rng([layer, list(SHAPES).index(part)])
    a = random.standard_normal((RANK, inputs), np.float32) / inputs**0.5
    return a, random.standard_normal((outputs, RANK), np.float32) * STRENGTH / RANK**0.5


def merge_into(model):
    """Adds the adapter to the weights of a transformers model."""
    import torch

    for layer in range(LAYERS):
        for part in SHAPES:
            a, b = factors(layer, part)
            model.get_submodule(f"model.layers.{layer}.{part}").weight.data += torch.tensor(b @ a)


def restated(layer, form):
    """Returns A and B for each matrix of the GGUF's layer. A reads the first copy of its input."""

    def widened(a, width):
        return np.pad(a, ((0, 0), (0, width - a.shape[1])))

    def on_every_second_channel(b, heads):
        return np.stack([b, 0 * b], 1).reshape(-1, 128, RANK)[heads].reshape(-1, RANK)

    def on_all_copies(b):
        copies = np.tile(np.pad(b, ((0, form.padded - HIDDEN), (0, 0))), (COPIES, 1))
        return np.pad(copies, ((0, form.tail), (0, 0))) * GAIN / 8

    q, k, v, o, gate, up, down = (factors(layer, part) for part in SHAPES)
    twice = [3 * group + head for group in range(3) for _ in range(2) for head in range(3)]
    values = np.stack([8 * times * v[1].reshape(3, 64, RANK) for times in (1, 3)], 1)
    attended = np.zeros((RANK, 3, 2, 3, 128), np.float32)
    attended[:, :, 0, :, :64] = o[0].reshape(RANK, 3, 3, 64)
    return {
        "attn_q": (widened(q[0], form.width), on_every_second_channel(q[1], twice) / 16),
        "attn_k": (widened(k[0], form.width), on_every_second_channel(k[1], [0, 1, 2]) / 16),
        "attn_v": (widened(v[0], form.width), values.reshape(-1, RANK)),
        "attn_output": (attended.reshape(RANK, -1), on_all_copies(o[1])),
        "ffn_gate": (widened(gate[0], form.width), np.tile(gate[1], (COPIES, 1))),
        "ffn_up": (widened(up[0], form.width), 8 * np.tile(up[1], (COPIES, 1))),
        "ffn_down": (widened(down[0], COPIES * FFN), on_all_copies(down[1])),
    }


def write(path, form):
    """Writes the adapter for a form of the GGUF, whose first layer is an extra one."""
    tensors = {
        f"blk.{layer + 1}.{part}.weight.lora_{half}": np.ascontiguousarray(factor, "<f4")
        for layer in range(LAYERS)
        for part, pair in restated(layer, form).items()
        for half, factor in zip("ab", pair, strict=True)
    }
    keys = {"general.architecture": "qwen3", "general.type": "adapter", "adapter.type": "lora"}
    table = {name: (factor.shape[::-1], F32) for name, factor in tensors.items()}
    return write_gguf(path, keys, table, tensors.get)
