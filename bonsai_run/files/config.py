"""A model's shape, read from its metadata, and the tensors that shape implies."""

import math
import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bonsai_run.errors import BonsaiError
from bonsai_run.files.container import Metadata

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"
OUTPUT_NORM = "output_norm.weight"
CONV_KERNEL = 4
MAX_LAYERS = 512
_ROPE_KEYS = "dimension_(count|sections)|freq_base|scaling.(type|factor|original_context_length|finetuned)"
_NEUTRAL_ROPE = {  # values with which a key changes nothing
    "scale_linear": (0, 1),
    "scaling.attn_factor": (1,),
    "scaling.yarn_attn_factor": (1,),
    "scaling.yarn_beta_fast": (32,),
    "scaling.yarn_beta_slow": (1,),
    "scaling.yarn_ext_factor": (-1,),
    "scaling.yarn_log_multiplier": (0,),
}


def tensor_name(layer: int, part: str) -> str:
    return f"blk.{layer}.{part}" + ("" if part in ("ssm_a", "ssm_dt.bias") else ".weight")


@dataclass(frozen=True)
class Config:
    architecture: str
    recurrent: tuple[bool, ...]  # per layer: delta net, or attention
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool
    context: int
    rope_size: int
    rope_base: float
    yarn_factor: float = 1.0
    yarn_context: int = 0
    key_heads: int = 0  # of the delta net
    value_heads: int = 0
    state_size: int = 128
    eps: float = 1e-6

    @property
    def hybrid(self) -> bool:
        return self.architecture == "qwen35"

    @property
    def second_norm(self) -> str:
        return "post_attention_norm" if self.hybrid else "ffn_norm"

    @property
    def head(self) -> str:
        return EMBEDDING if self.tied else OUTPUT

    @property
    def inner(self) -> int:
        return self.value_heads * self.state_size

    @property
    def gated_queries(self) -> bool:
        """Whether each query head comes with a gate for its result."""
        return self.hybrid

    @property
    def conv_width(self) -> int:
        return 2 * self.key_heads * self.state_size + self.inner

    @property
    def rope_gain(self) -> float:
        return 1 + 0.1 * math.log(self.yarn_factor)

    def rope_frequencies(self) -> NDArray[np.float64]:
        """Radians per position for each pair of channels."""
        pairs = np.arange(self.rope_size // 2)
        frequencies: NDArray[np.float64] = self.rope_base ** (-2.0 * pairs / self.rope_size)
        if self.yarn_factor == 1:
            return frequencies

        def pair_turning(times: int) -> float:
            return self.rope_size * math.log(self.yarn_context / (2 * math.pi * times)) / (2 * math.log(self.rope_base))

        low = max(0, math.floor(pair_turning(32)))
        high = min(self.rope_size - 1, math.ceil(pair_turning(1)))
        blend = np.clip((pairs - low) / max(0.001, high - low), 0, 1)
        frequencies *= 1 - blend + blend / self.yarn_factor
        return frequencies

    def rope_turns(self) -> NDArray[np.uint64]:
        """The same in units of 2^-64 turns, which the kernels multiply by a position without losing digits."""
        return (self.rope_frequencies() / (2 * math.pi) * 2.0**64).astype(np.uint64)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that runs, fastest axis first."""
        e = self.hidden
        f = self.feed_forward
        d = self.head_size
        nv = self.value_heads
        queries, keys = self.heads * d, self.kv_heads * d
        common = {"attn_norm": (e,), self.second_norm: (e,), "ffn_gate": (e, f), "ffn_up": (e, f), "ffn_down": (f, e)}
        attention = {"attn_q": (e, queries * (1 + self.gated_queries)), "attn_k": (e, keys), "attn_v": (e, keys)}
        delta = {"attn_qkv": (e, self.conv_width), "attn_gate": (e, self.inner), "ssm_alpha": (e, nv)}
        mixers = (
            {**attention, "attn_output": (queries, e), "attn_q_norm": (d,), "attn_k_norm": (d,)},
            {**delta, "ssm_beta": (e, nv), "ssm_out": (self.inner, e), "ssm_conv1d": (CONV_KERNEL, self.conv_width)}
            | {"ssm_a": (nv,), "ssm_dt.bias": (nv,), "ssm_norm": (self.state_size,)},
        )
        shapes = {EMBEDDING: (e, self.vocabulary), OUTPUT_NORM: (e,), self.head: (e, self.vocabulary)}
        for layer, recurrent in enumerate(self.recurrent):
            shapes |= {tensor_name(layer, part): shape for part, shape in {**common, **mixers[recurrent]}.items()}
        return shapes


def _architecture(metadata: Metadata) -> str:
    architecture = metadata.need("general.architecture", str)
    if architecture == "clip":
        raise BonsaiError("this is a vision projector; pass the model file, the one without `mmproj` in its name")
    if architecture in ("dspark", "dflash"):
        raise BonsaiError("this is a speculative drafter, which cannot answer alone; pass it as `draft_model`")
    if architecture not in ("qwen3", "qwen35"):
        raise BonsaiError(f"architecture {architecture!r} is not supported; use a Bonsai model (qwen3 or qwen35)")
    return architecture


def read_config(metadata: Metadata, vocabulary: int, tied: bool) -> Config:
    architecture = _architecture(metadata)

    def require(holds: bool, key: str) -> None:
        if not holds:
            value = metadata.get(f"{architecture}.{key}")
            raise BonsaiError(f"{architecture}.{key} = {value} is not supported; use a published Bonsai file")

    def size(key: str, default: int | None = None, least: int = 1) -> int:
        if isinstance(by_layer := metadata.get(f"{architecture}.{key}"), np.ndarray):
            require(by_layer.dtype.kind in "iu" and len(set(by_layer.tolist()) - {0}) == 1, key)  # 0: it has none
            value = int(by_layer.max())
        else:
            value = metadata.need(f"{architecture}.{key}", int, default)
        require(least <= value <= 1 << 24, key)
        return value

    def number(key: str, default: float | None = None, above: float = 0) -> float:
        value = metadata.need(f"{architecture}.{key}", float, default)
        require(above < value < math.inf, key)
        return value

    layers = size("block_count") - size("nextn_predict_layers", 0, least=0)
    require(0 < layers <= MAX_LAYERS, "block_count")
    hidden = size("embedding_length")
    heads = size("attention.head_count")
    context = size("context_length")
    kv_heads = size("attention.head_count_kv", heads)
    head_size = size("attention.key_length", hidden // heads)
    rope_size = size("rope.dimension_count", head_size)
    require(heads % kv_heads == 0, "attention.head_count_kv")
    require(size("attention.value_length", head_size) == head_size, "attention.value_length")
    require(rope_size % 2 == 0 and rope_size <= head_size, "rope.dimension_count")

    scaling = metadata.need(f"{architecture}.rope.scaling.type", str, "linear")
    factor = 1.0 if scaling == "none" else number("rope.scaling.factor", 1.0, above=-1) or 1.0
    require(factor == 1 or (scaling == "yarn" and factor > 1), "rope.scaling.type")
    for key, value in metadata.items():
        if (name := key.removeprefix(f"{architecture}.rope.")) != key and not re.fullmatch(_ROPE_KEYS, name):
            require(isinstance(value, int | float) and value in _NEUTRAL_ROPE.get(name, ()), f"rope.{name}")

    recurrent, delta_net = (False,) * layers, {}
    if architecture == "qwen35":
        interval = size("full_attention_interval", 4)
        usual_kinds = np.arange(1, layers + 1) % interval != 0
        kinds = metadata.need("qwen35.attention.recurrent_layers", np.ndarray, usual_kinds)
        require(len(kinds) >= layers, "attention.recurrent_layers")
        recurrent = tuple(map(bool, kinds[:layers]))
        key_heads, value_heads, state_size = map(size, ("ssm.group_count", "ssm.time_step_rank", "ssm.state_size"))
        delta_net = {"key_heads": key_heads, "value_heads": value_heads, "state_size": state_size}
        require(value_heads % key_heads == 0, "ssm.group_count")
        require(size("ssm.inner_size") == value_heads * state_size, "ssm.inner_size")
        require(size("ssm.conv_kernel") == CONV_KERNEL, "ssm.conv_kernel")
        sections = metadata.need("qwen35.rope.dimension_sections", np.ndarray, np.zeros(4))
        require(not sections[3:].any(), "rope.dimension_sections")

    return Config(
        architecture=architecture,
        recurrent=recurrent,
        hidden=hidden,
        feed_forward=size("feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=vocabulary,
        tied=tied,
        context=context,
        rope_size=rope_size,
        rope_base=number("rope.freq_base", 10000.0, above=1),
        yarn_factor=factor,
        yarn_context=size("rope.scaling.original_context_length", context) if factor != 1 else 0,
        eps=number("attention.layer_norm_rms_epsilon"),
        **delta_net,
    )
