"""Restates a trained chat model, SmolLM2-135M-Instruct, as a ternary `qwen3` GGUF in PQ2_0.

`make test-trained` downloads it and rounds each weight to one of 81 levels (100 MB), and then
expands those (1.5 GB). The file talks, and has a trained model's outlier channels and attention
sinks. It is no Bonsai, and has no delta net.

- A level is four balanced ternary digits. Every vector is held four times, and each copy meets one
  digit.
- The model has no query or key norm. With the residual scaled up, eps grows until those norms are
  linear.
- The embedding can hold only the digits, so an extra first layer adds them up, gated by a constant
  channel.
- Heads of 64 sit on every second RoPE pair of heads of 128, which have the same frequencies.

A second file is rotated as Bonsai 2 is, and its weights are rounded again after that. Only its
embedding, its extra layer and its attention outputs, whose digits share groups, stay as they were.
"""

import json
import re
import sys
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np

from bonsai_run.cpu.reference import hadamard
from bonsai_run.files.packs import F32, PQ2_0
from bonsai_run.files.rotation import AXIS, PREFIX, TRANSFORM, can_rotate
from bonsai_run.files.writer import write_gguf
from bonsai_run.system import replacing
from bonsai_run.text.tokenizer import ALPHABET, CONTROL, NORMAL, UNUSED

FOLDER = Path(__file__).parents[2] / ".models"
LEVELS = FOLDER / "trained-levels.npz"
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, HIDDEN, FFN, COPIES, GAIN = 30, 576, 1536, 4, 8192


@dataclass(frozen=True)
class Form:
    path: Path
    padded: int  # a copy of the residual
    tail: int  # after the copies; its last group holds the constant channel
    block: int = 0  # of the rotation

    @property
    def width(self):
        return COPIES * self.padded + self.tail

    @property
    def share(self):
        return HIDDEN * COPIES / self.width

    @property
    def eps(self):
        return 1e-5 * GAIN**2 * self.share

    @cache  # noqa: B019 (The two forms live as long as the process.)
    def rotation(self, width):
        """The signs for one copy of an input, and the matrix that turns it."""
        size = self.padded if width == HIDDEN else width
        signs = np.random.default_rng(size).choice(np.float32([-1, 1]), size)
        return signs, hadamard(np.diag(signs), self.block)[:width]


FORMS = {
    "plain": Form(FOLDER / "trained.gguf", padded=640, tail=128),
    "rotated": Form(FOLDER / "trained-rotated.gguf", padded=1024, tail=512, block=512),
}


def to_levels(w, group):
    w = np.pad(w, ((0, 0), (0, -w.shape[1] % group))).reshape(len(w), -1, group)
    step = np.maximum(abs(w).max(-1, keepdims=True) / 40, 1e-6)
    return np.rint(w / step).astype(np.int8), step.astype(np.float16)


def from_levels(levels, step):
    return (levels * step.astype(np.float32)).reshape(len(levels), -1)


def is_rotated(name, form):
    return bool(form.block) and name != "embed_tokens" and "o_proj" not in name


def levels_of(source, name, form):
    stored = "embed_tokens" if name == "lm_head" else name
    levels, step = source[stored], source[f"{stored}.step"]
    if not is_rotated(name, form):
        return levels, step
    width = FFN if "down" in name else HIDDEN
    return to_levels(from_levels(levels, step)[:, :width] @ form.rotation(width)[1], 128)


def save_levels():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    out = {
        name: Path(hf_hub_download(NAME, f"{name}.json")).read_bytes()
        for name in ("tokenizer", "tokenizer_config")
    }
    out = {name: np.frombuffer(data, np.uint8) for name, data in out.items()}
    for name, tensor in load_file(hf_hub_download(NAME, "model.safetensors")).items():
        name, w = name.removeprefix("model.").removesuffix(".weight"), tensor.float().numpy()
        if w.ndim == 1:
            out[name] = w
            continue
        out[name], out[f"{name}.step"] = to_levels(w, 64 if "o_proj" in name else 128)
    FOLDER.mkdir(exist_ok=True)
    with replacing(LEVELS) as partial, open(partial, "wb") as file:
        np.savez_compressed(file, **out)


def digits(levels):
    """[..., n] levels as [4, ..., n] digits in -1..1, lowest first."""
    return np.stack([((levels + 40) // 3**p % 3 - 1).astype(np.int8) for p in range(COPIES)])


def blocks(trits, scales):
    """[rows, groups, 128] trits and [rows, groups, 1] scales as PQ2_0 blocks."""
    return PQ2_0.encode(trits.reshape(-1, 128), scales).reshape(*trits.shape[:2], -1)


def zeros(rows, width):
    return blocks(np.zeros((rows, width // 128, 128), np.int8), np.zeros((rows, width // 128, 1)))


def ones_at(rows, width, places, scale):
    trits = np.zeros((rows, width), np.int8)
    trits[places] = 1
    return blocks(trits.reshape(rows, -1, 128), np.full((rows, width // 128, 1), scale))


def tensors(source, form):
    width = form.width

    def planes(name, gain=1.0):
        levels, step = levels_of(source, name, form)
        padding = (
            [zeros(len(step), missing)] if (missing := form.padded - levels[0].size) > 0 else []
        )
        copies = [
            [blocks(d, step.astype(np.float32) * gain * 3**p), *padding]
            for p, d in enumerate(digits(levels))
        ]
        return np.concatenate(
            [*chain(*copies), *[zeros(len(step), form.tail)] * ("down" not in name)], 1
        )

    def take(matrix, rows):  # row -1 is zero
        return np.concatenate([matrix, zeros(1, 128 * matrix.shape[1])])[rows]

    def norm(name):
        return np.append(source[name] * form.share**0.5, 0)[spread].astype("<f4")

    def turned(heads):
        return np.stack(
            [heads[:, None] * 64 + np.arange(64), np.full((len(heads), 64), -1)], -1
        ).ravel()

    def linear(size, gain):
        return np.full(size, gain * form.eps**0.5, "<f4")

    spread = np.array(
        ([*range(HIDDEN)] + [-1] * (form.padded - HIDDEN)) * COPIES + [-1] * form.tail
    )
    heads = np.array([3 * g + t for g in range(3) for _ in range(2) for t in range(3)])
    # An unlikely token's row stands for the bytes that its vocabulary lacks.
    embedding, head = (
        np.concatenate([table, table[[16] * 256]])
        for table in map(planes, ("embed_tokens", "lm_head"))
    )
    embedding[:, -1:] = ones_at(1, 128, (0, 0), 1)
    yield from {"token_embd": embedding, "output": head, "output_norm": norm("norm")}.items()
    live = np.flatnonzero(spread >= 0)
    layers = [
        {
            "attn_norm": linear(width, 1),
            "attn_q": zeros(2304, width),
            "attn_k": zeros(384, width),
            "attn_v": zeros(384, width),
            "attn_output": zeros(width, 2304),
            "ffn_norm": linear(width, 1),
            "ffn_gate": ones_at(COPIES * FFN, width, (slice(HIDDEN), width - 128), 16),
            "ffn_up": ones_at(COPIES * FFN, width, (spread[live], live), 1),
            "ffn_down": ones_at(width, COPIES * FFN, (live, spread[live]), GAIN / 16),
        }
    ]
    for layer in range(LAYERS):
        at, mlp = f"layers.{layer}.self_attn", f"layers.{layer}.mlp"
        # A value head holds v and 3v, and each query head is there twice. That makes four copies,
        # for the output's four digits.
        values = np.stack([planes(f"{at}.v_proj", 8 * k).reshape(3, 64, -1, 34) for k in (1, 3)], 1)
        d, step = (
            digits(source[f"{at}.o_proj"]),
            source[f"{at}.o_proj.step"].astype(np.float32) * GAIN / 8,
        )
        halves = [
            blocks(np.concatenate(d[2 * s : 2 * s + 2], -1), step * 9**s).reshape(HIDDEN, 3, 3, 34)
            for s in (0, 1)
        ]
        layers.append(
            {
                "attn_norm": norm(f"layers.{layer}.input_layernorm"),
                "attn_q": take(planes(f"{at}.q_proj", 1 / 16), turned(heads)),
                "attn_k": take(planes(f"{at}.k_proj", 1 / 16), turned(np.arange(3))),
                "attn_v": values.reshape(384, -1, 34),
                "attn_output": take(np.stack(halves, 2).reshape(HIDDEN, 18, 34), spread),
                "ffn_norm": norm(f"layers.{layer}.post_attention_layernorm"),
                "ffn_gate": np.tile(planes(f"{mlp}.gate_proj"), (COPIES, 1, 1)),
                "ffn_up": np.tile(planes(f"{mlp}.up_proj", 8), (COPIES, 1, 1)),
                "ffn_down": take(planes(f"{mlp}.down_proj", GAIN / 8), spread),
            }
        )
    for index, layer in enumerate(layers):
        layer |= {"attn_q_norm": linear(128, 16 * 2**0.5), "attn_k_norm": linear(128, 16)}
        yield from ((f"blk.{index}.{name}", tensor) for name, tensor in layer.items())


def rotation_metadata(form, names):
    rotated = [
        name for name in names if can_rotate(name) and not re.search(r"^blk\.0\.|attn_output", name)
    ]
    signs = [
        np.tile(form.rotation(HIDDEN)[0], COPIES),
        np.ones(form.tail),
        np.tile(form.rotation(FFN)[0], COPIES),
    ]
    keys = {
        "version": 1,
        "block_size": form.block,
        "transform": TRANSFORM,
        "axis": AXIS,
        "weight_names": rotated,
    }
    keys |= {"sign_mode": "explicit", "sign_widths": [form.width, COPIES * FFN]}
    return {
        PREFIX + key: value
        for key, value in (keys | {"sign_values": np.concatenate(signs).astype(int)}).items()
    }


def metadata(source, rows, form):
    tokenizer, config = (
        json.loads(source[name].tobytes()) for name in ("tokenizer", "tokenizer_config")
    )
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    tokens += sorted(set(ALPHABET) - set(tokens))
    controls = {token["id"] for token in tokenizer["added_tokens"]}
    kinds = [CONTROL if index in controls else NORMAL for index in range(len(tokens))] + [
        UNUSED
    ] * (rows - len(tokens))
    keys = {
        "block_count": LAYERS + 1,
        "context_length": 8192,
        "embedding_length": form.width,
        "feed_forward_length": COPIES * FFN,
        "attention.head_count": 18,
        "attention.head_count_kv": 3,
        "attention.key_length": 128,
        "attention.value_length": 128,
        "attention.layer_norm_rms_epsilon": form.eps,
        "rope.freq_base": 1e5,
    }
    text = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": tokens + [f"[PAD{i}]" for i in range(len(tokens), rows)],
        "token_type": kinds,
        "merges": tokenizer["model"]["merges"],
        "eos_token_id": 2,
    }
    return (
        {
            "general.architecture": "qwen3",
            "general.name": f"{NAME}, restated",
            "tokenizer.chat_template": config["chat_template"],
        }
        | {f"qwen3.{k}": v for k, v in keys.items()}
        | {f"tokenizer.ggml.{k}": v for k, v in text.items()}
    )


def save_gguf(form):
    source = np.load(LEVELS)
    data = dict(tensors(source, form))
    table = {
        f"{name}.weight": (t.shape, F32) if t.ndim == 1 else ((128 * t.shape[1], len(t)), PQ2_0)
        for name, t in data.items()
    }
    keys = metadata(source, len(data["output"]), form) | (
        rotation_metadata(form, table) if form.block else {}
    )
    write_gguf(form.path, keys, table, lambda name: data[name.removesuffix(".weight")])


def transformers_model(form):
    """Return the original architecture with the same rounded weights, in float32."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    source = np.load(LEVELS)
    shape = {
        "hidden_size": HIDDEN,
        "intermediate_size": FFN,
        "num_hidden_layers": LAYERS,
        "vocab_size": 49152,
    }
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "rope_theta": 1e5}
    model = LlamaForCausalLM(
        LlamaConfig(**shape, **heads, rms_norm_eps=1e-5, tie_word_embeddings=False)
    )
    for name, parameter in model.named_parameters():
        name = name.removeprefix("model.").removesuffix(".weight")
        weights = (
            source[name] if parameter.ndim == 1 else from_levels(*levels_of(source, name, form))
        )
        if parameter.ndim > 1 and is_rotated(name, form):
            weights = weights @ form.rotation(parameter.shape[-1])[1].T
        parameter.data = torch.tensor(weights[..., : parameter.shape[-1]])
    return model


def in_transformers(form, change=None):
    """Return a function from tokens to the logits of `transformers_model`, after any `change`."""
    import torch

    model = transformers_model(form)
    if change:
        change(model)
    return lambda tokens: torch.no_grad()(model)(torch.tensor([tokens])).logits[0].numpy()


if __name__ == "__main__":
    save_levels() if sys.argv[1] == "levels" else save_gguf(FORMS[sys.argv[1]])
