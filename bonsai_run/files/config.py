"""A model's shape, read from its metadata, and the tensors that shape implies."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bonsai_run.errors import BonsaiError
from bonsai_run.files.container import Metadata

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"
OUTPUT_NORM = "output_norm.weight"
CONV_KERNEL = 4
MAX_LAYERS = 512
_ROPE_KEYS = (
    "dimension_(count|sections)|freq_base|scaling.(type|factor|original_context_length|finetuned)"
)
_MAX_SIZE = 1 << 24
# Other keys of RoPE are accepted only with these values, with which they change nothing.
_NEUTRAL_ROPE = {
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
    """The sizes and constants of a model's architecture."""

    architecture: str
    recurrent: tuple[bool, ...]  # For each layer, True for a delta net and False for attention.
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
    key_heads: int = 0  # This and the next two describe the delta net.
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
        """The name of the matrix that gives the logits."""
        return EMBEDDING if self.tied else OUTPUT

    @property
    def inner(self) -> int:
        """The width of the delta net's output."""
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
        """Returns the radians per position for each pair of channels."""
        pairs = np.arange(self.rope_size // 2)
        frequencies: NDArray[np.float64] = self.rope_base ** (-2.0 * pairs / self.rope_size)
        if self.yarn_factor == 1:
            return frequencies

        def pair_turning(times: int) -> float:
            """Returns the pair that turns that many times over the original context."""
            wavelength = self.yarn_context / (2 * math.pi * times)
            return self.rope_size * math.log(wavelength) / (2 * math.log(self.rope_base))

        low = max(0, math.floor(pair_turning(32)))
        high = min(self.rope_size - 1, math.ceil(pair_turning(1)))
        blend = np.clip((pairs - low) / max(0.001, high - low), 0, 1)
        frequencies *= 1 - blend + blend / self.yarn_factor
        return frequencies

    def rope_turns(self) -> NDArray[np.uint64]:
        """Returns the frequencies in units of 2^-64 turns, which a position multiplies exactly."""
        return (self.rope_frequencies() / (2 * math.pi) * 2.0**64).astype(np.uint64)

    def _layer_shapes(self, is_recurrent: bool) -> dict[str, tuple[int, ...]]:
        hidden = self.hidden
        shapes: dict[str, tuple[int, ...]] = {
            "attn_norm": (hidden,),
            self.second_norm: (hidden,),
            "ffn_gate": (hidden, self.feed_forward),
            "ffn_up": (hidden, self.feed_forward),
            "ffn_down": (self.feed_forward, hidden),
        }
        if is_recurrent:
            return shapes | {
                "attn_qkv": (hidden, self.conv_width),
                "attn_gate": (hidden, self.inner),
                "ssm_alpha": (hidden, self.value_heads),
                "ssm_beta": (hidden, self.value_heads),
                "ssm_out": (self.inner, hidden),
                "ssm_conv1d": (CONV_KERNEL, self.conv_width),
                "ssm_a": (self.value_heads,),
                "ssm_dt.bias": (self.value_heads,),
                "ssm_norm": (self.state_size,),
            }
        queries = self.heads * self.head_size
        keys = self.kv_heads * self.head_size
        return shapes | {
            "attn_q": (hidden, queries * (1 + self.gated_queries)),
            "attn_k": (hidden, keys),
            "attn_v": (hidden, keys),
            "attn_output": (queries, hidden),
            "attn_q_norm": (self.head_size,),
            "attn_k_norm": (self.head_size,),
        }

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of every tensor that the model needs, with the fastest axis first."""
        shapes: dict[str, tuple[int, ...]] = {
            EMBEDDING: (self.hidden, self.vocabulary),
            OUTPUT_NORM: (self.hidden,),
            self.head: (self.hidden, self.vocabulary),
        }
        for layer, is_recurrent in enumerate(self.recurrent):
            for part, shape in self._layer_shapes(is_recurrent).items():
                shapes[tensor_name(layer, part)] = shape
        return shapes


def _architecture(metadata: Metadata) -> str:
    architecture = metadata.need("general.architecture", str)
    if architecture == "clip":
        raise BonsaiError(
            "this is a vision projector; pass the model file, the one without `mmproj` in its name"
        )
    if architecture in ("dspark", "dflash"):
        raise BonsaiError(
            "this is a speculative drafter, which cannot answer alone; pass it as `draft_model`"
        )
    if architecture not in ("qwen3", "qwen35"):
        raise BonsaiError(
            f"architecture {architecture!r} is not supported; use a Bonsai model (qwen3 or qwen35)"
        )
    return architecture


class _ArchitectureKeys:
    """Reads the keys that start with the architecture's name, and refuses unsupported values."""

    def __init__(self, metadata: Metadata, architecture: str) -> None:
        self.metadata = metadata
        self.prefix = f"{architecture}."

    def unsupported(self, key: str) -> BonsaiError:
        value = self.metadata.get(self.prefix + key)
        return BonsaiError(
            f"{self.prefix}{key} = {value} is not supported; use a published Bonsai file"
        )

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        """Reads an integer. It may be a list by layer, with 0 for the layers that lack the part."""
        by_layer = self.metadata.get(self.prefix + key)
        if not isinstance(by_layer, np.ndarray):
            value = self.metadata.need(self.prefix + key, int, default)
        elif by_layer.dtype.kind in "iu" and len(set(by_layer.tolist()) - {0}) == 1:
            value = int(by_layer.max())
        else:
            raise self.unsupported(key)
        if not least <= value <= _MAX_SIZE:
            raise self.unsupported(key)
        return value

    def number(self, key: str, default: float | None = None, above: float = 0) -> float:
        value = self.metadata.need(self.prefix + key, float, default)
        if not above < value < math.inf:
            raise self.unsupported(key)
        return value


def _read_yarn_factor(keys: _ArchitectureKeys) -> float:
    """Returns YaRN's factor, or 1 if RoPE is not scaled. Any other kind of scaling is refused."""
    prefix = keys.prefix + "rope."
    scaling = keys.metadata.need(prefix + "scaling.type", str, "linear")
    factor = 1.0 if scaling == "none" else keys.number("rope.scaling.factor", 1.0, above=-1) or 1.0
    if factor != 1 and not (scaling == "yarn" and factor > 1):
        raise keys.unsupported("rope.scaling.type")
    for key, value in keys.metadata.items():
        name = key.removeprefix(prefix)
        if name == key or re.fullmatch(_ROPE_KEYS, name):
            continue
        if not isinstance(value, int | float) or value not in _NEUTRAL_ROPE.get(name, ()):
            raise keys.unsupported(f"rope.{name}")
    return factor


def _with_delta_net(config: Config, keys: _ArchitectureKeys) -> Config:
    """Adds what a hybrid model has: which of its layers are delta nets, and their sizes."""
    layers = len(config.recurrent)
    usual_kinds = np.arange(1, layers + 1) % keys.size("full_attention_interval", 4) != 0
    kinds = keys.metadata.need("qwen35.attention.recurrent_layers", np.ndarray, usual_kinds)
    if len(kinds) < layers:
        raise keys.unsupported("attention.recurrent_layers")
    config = replace(
        config,
        recurrent=tuple(map(bool, kinds[:layers])),
        key_heads=keys.size("ssm.group_count"),
        value_heads=keys.size("ssm.time_step_rank"),
        state_size=keys.size("ssm.state_size"),
    )
    if config.value_heads % config.key_heads:
        raise keys.unsupported("ssm.group_count")
    if keys.size("ssm.inner_size") != config.inner:
        raise keys.unsupported("ssm.inner_size")
    if keys.size("ssm.conv_kernel") != CONV_KERNEL:
        raise keys.unsupported("ssm.conv_kernel")
    sections = keys.metadata.need("qwen35.rope.dimension_sections", np.ndarray, np.zeros(4))
    if sections[3:].any():
        raise keys.unsupported("rope.dimension_sections")
    return config


def read_config(metadata: Metadata, vocabulary: int, tied: bool) -> Config:
    architecture = _architecture(metadata)
    keys = _ArchitectureKeys(metadata, architecture)
    layers = keys.size("block_count") - keys.size("nextn_predict_layers", 0, least=0)
    if not 0 < layers <= MAX_LAYERS:
        raise keys.unsupported("block_count")
    hidden = keys.size("embedding_length")
    heads = keys.size("attention.head_count")
    context = keys.size("context_length")
    kv_heads = keys.size("attention.head_count_kv", heads)
    head_size = keys.size("attention.key_length", hidden // heads)
    rope_size = keys.size("rope.dimension_count", head_size)
    if heads % kv_heads:
        raise keys.unsupported("attention.head_count_kv")
    if keys.size("attention.value_length", head_size) != head_size:
        raise keys.unsupported("attention.value_length")
    if rope_size % 2 or rope_size > head_size:
        raise keys.unsupported("rope.dimension_count")
    yarn_factor = _read_yarn_factor(keys)
    is_scaled = yarn_factor != 1
    config = Config(
        architecture=architecture,
        recurrent=(False,) * layers,
        hidden=hidden,
        feed_forward=keys.size("feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=vocabulary,
        tied=tied,
        context=context,
        rope_size=rope_size,
        rope_base=keys.number("rope.freq_base", 10000.0, above=1),
        yarn_factor=yarn_factor,
        yarn_context=keys.size("rope.scaling.original_context_length", context) if is_scaled else 0,
        eps=keys.number("attention.layer_norm_rms_epsilon"),
    )
    return _with_delta_net(config, keys) if config.hybrid else config
