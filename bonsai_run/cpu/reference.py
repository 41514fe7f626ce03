"""The model in plain NumPy: what the kernels are tested against, and what the CPU engine runs.

Activations are [tokens, channels]. Weights stay packed in the mapped file.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from bonsai_run.engine import KV_BLOCK, VALUE_ROTATION, KvType, KvTypes, ignore
from bonsai_run.files.checkpoint import Checkpoint, Tensor
from bonsai_run.files.config import CONV_KERNEL, EMBEDDING, OUTPUT_NORM, Config, tensor_name
from bonsai_run.files.packs import Floats

# A thread dequantises this many weights at once. Fewer would starve BLAS, and fight for the GIL.
SLICE_WEIGHTS = 1 << 20
ROWS_AT_ONCE = 64  # Matmuls, attention and the head take this many tokens at a time.
_THREADS = min(16, os.cpu_count() or 1)


@cache
def _pool_of(_process: int) -> ThreadPoolExecutor:
    """Returns a process's threads. A forked child has none of its parent's."""
    return ThreadPoolExecutor(_THREADS)


def sigmoid(x: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def rms_norm(x: Floats, weight: Floats, eps: float) -> Floats:
    return np.asarray(weight * x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps))


def hadamard(x: Floats, block: int) -> Floats:
    y = x
    for stage in range(block.bit_length() - 1):
        pairs = y.reshape(-1, 2, 1 << stage)
        y = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1)
    return y.reshape(x.shape) / np.float32(block**0.5)


def quantise(x: Floats, kind: KvType) -> tuple[Floats, Floats]:
    """Returns signed codes, and a scale for each block of channels."""
    blocks = x.reshape(-1, KV_BLOCK)
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1)
    scale = np.abs(peak) / 127 if kind == KvType.Q8_0 else peak / -8
    codes = np.floor(blocks / np.where(scale == 0, 1, scale) + 0.5)
    if kind == KvType.Q4_0:
        codes = np.minimum(codes, 7)
    return codes, scale.astype(np.float16).astype(np.float32)


def rounded(x: Floats, kind: KvType) -> Floats:
    """Returns what a KV cache of that type gives back. Here, f16 keeps full precision."""
    return x if kind == KvType.F16 else np.asarray(np.multiply(*quantise(x, kind))).reshape(x.shape)


def matmul(x: Floats, weights: Tensor) -> Floats:
    step = max(1, SLICE_WEIGHTS // weights.width)
    starts = range(0, weights.rows, step)
    y = np.empty((len(x), weights.rows), np.float32)

    @np.errstate(all="ignore")
    def multiply(thread: int) -> None:
        for start in starts[thread::_THREADS]:
            part = weights.floats(slice(start, start + step)).T
            for first in range(0, len(x), ROWS_AT_ONCE):
                rows = slice(first, first + ROWS_AT_ONCE)
                y[rows, start : start + step] = x[rows] @ part

    if len(starts) > 1:
        list(_pool_of(os.getpid()).map(multiply, range(min(_THREADS, len(starts)))))
    else:
        multiply(0)
    return y


def rope(x: Floats, position: int, config: Config) -> Floats:
    """Applies RoPE to [tokens, heads, channels]. A channel pairs with the one half-way along."""
    angles = np.arange(position, position + len(x))[:, None, None] * config.rope_frequencies()
    cos, sin = ((config.rope_gain * turn(angles)).astype(np.float32) for turn in (np.cos, np.sin))
    a, b, rest = np.split(x, [config.rope_size // 2, config.rope_size], axis=-1)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=-1)


def attend(queries: Floats, keys: Floats, values: Floats, window: int = 0) -> Floats:
    """Lets the last tokens' [tokens, heads, D] attend over [KV heads, positions, D].

    Attention is causal unless there is a window. With one, the tokens are a drafter's block: they
    see each other, and that many positions back.
    """
    tokens, heads, size = queries.shape
    grouped = queries.reshape(tokens, len(keys), -1, size).transpose(1, 2, 0, 3) * size**-0.5
    result = np.empty_like(grouped)
    past = keys.shape[1] - tokens
    for start in range(0, tokens, ROWS_AT_ONCE):
        end = min(tokens, start + ROWS_AT_ONCE)
        scores = grouped[:, :, start:end] @ keys[:, None, : past + end].swapaxes(-1, -2)
        distance = np.arange(past + start, past + end)[:, None] - np.arange(past + end)
        scores[..., distance >= window if window else distance < 0] = -np.inf
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        result[:, :, start:end] = (
            weights @ values[:, None, : past + end] / weights.sum(axis=-1, keepdims=True)
        )
    return np.asarray(result.transpose(2, 0, 1, 3).reshape(tokens, heads, size))


def delta_rule(
    state: Floats, q: Floats, k: Floats, v: Floats, decay: Floats, beta: Floats
) -> Floats:
    """Returns each token's output, and updates the state of [heads, value, key] in place."""
    output = np.empty_like(v)
    for t in range(len(v)):
        state *= decay[t, :, None, None]
        error = beta[t, :, None] * (v[t] - (state @ k[t, :, :, None])[..., 0])
        state += error[:, :, None] * k[t, :, None, :]
        output[t] = (state @ q[t, :, :, None])[..., 0]
    return output / np.float32(v.shape[-1] ** 0.5)


class SequenceState:
    """What each layer remembers: a delta net's state and conv history, or keys and values."""

    def __init__(self, config: Config, context: int) -> None:
        state_shape = (config.value_heads, config.state_size, config.state_size)
        history_shape = (CONV_KERNEL - 1, config.conv_width)
        kv_shape = (config.kv_heads, context, config.head_size)
        self.layers: list[list[Floats]] = []
        self.recurrent: list[Floats] = []
        self.kv: list[Floats] = []
        for is_recurrent in config.recurrent:
            shapes = (state_shape, history_shape) if is_recurrent else (kv_shape, kv_shape)
            parts = [np.zeros(shape, np.float32) for shape in shapes]
            self.layers.append(parts)
            (self.recurrent if is_recurrent else self.kv).extend(parts)


class Reference:
    """Runs a checkpoint's layers on any number of tokens."""

    def __init__(self, checkpoint: Checkpoint, kv: KvTypes = KvTypes()) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.rotation = checkpoint.rotation
        self.kv = kv

    def project(self, x: Floats, name: str) -> Floats:
        rotated = x
        if name in self.rotation.names:
            rotated = hadamard(x * self.rotation.signs[x.shape[-1]], self.rotation.block)
        y = matmul(rotated, self.checkpoint.tensors[name])
        update = self.checkpoint.updates.get(name)
        if update:
            y += (x @ update.a().T) @ update.b().T
        return y

    def norm(self, x: Floats, name: str) -> Floats:
        return rms_norm(x, self.checkpoint.vector(name), self.config.eps)

    def embed(self, tokens: list[int]) -> Floats:
        x = self.checkpoint.tensors[EMBEDDING].floats(tokens)
        if self.rotation.embedding:
            x = hadamard(x, self.rotation.block) * self.rotation.signs[x.shape[-1]]
        return x

    def attend(self, layer: int, queries: Floats, keys: Floats, values: Floats) -> Floats:
        return attend(queries, keys, values)

    def _with_rope(self, x: Floats, start: int, layer: int, part: str) -> Floats:
        """Applies the norm and RoPE to queries or keys.

        With a quantised cache, each head is also rotated, which cuts its rounding error.
        """
        x = rope(self.norm(x, tensor_name(layer, f"attn_{part}_norm")), start, self.config)
        return hadamard(x, self.config.head_size) if self.kv.keys else x

    def append(self, state: SequenceState, start: int, layer: int, k: Floats, v: Floats) -> None:
        """Puts keys and values into the KV cache."""
        k, v = (x.reshape(len(x), self.config.kv_heads, -1) for x in (k, v))
        k = self._with_rope(k, start, layer, "k") - self.checkpoint.mean_keys.get(layer, 0)
        v = hadamard(v, VALUE_ROTATION) if self.kv.values else v
        for stored, new, kind in zip(state.layers[layer], (k, v), self.kv, strict=True):
            stored[:, start : start + len(new)] = rounded(new, kind).swapaxes(0, 1)

    def attention(self, state: SequenceState, start: int, layer: int, *inputs: Floats) -> Floats:
        q, k, v = inputs
        config = self.config
        tokens = len(q)
        self.append(state, start, layer, k, v)
        q, gate = np.split(q.reshape(tokens, config.heads, -1), [config.head_size], axis=-1)
        keys, values = (part[:, : start + tokens] for part in state.layers[layer])
        result = self.attend(layer, self._with_rope(q, start, layer, "q"), keys, values)
        result = hadamard(result, VALUE_ROTATION) if self.kv.values else result
        return (result * sigmoid(gate) if config.gated_queries else result).reshape(tokens, -1)

    def delta_net(self, state: SequenceState, layer: int, *inputs: Floats) -> Floats:
        qkv, z, alpha, beta = inputs
        config = self.config
        tokens = len(qkv)
        recurrent, history = state.layers[layer]
        kernel = self.checkpoint.tensors[tensor_name(layer, "ssm_conv1d")].floats()
        window = np.concatenate([history, qkv])
        history[:] = window[tokens:]
        mixed = silu(
            np.sum([kernel[:, i] * window[i : i + tokens] for i in range(CONV_KERNEL)], axis=0)
        )
        q, k, v = np.split(
            mixed.reshape(tokens, -1, config.state_size),
            [config.key_heads, 2 * config.key_heads],
            axis=1,
        )
        key_head = np.arange(config.value_heads) % config.key_heads
        q, k = (
            (x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + config.eps))[:, key_head]
            for x in (q, k)
        )
        rate, bias = (
            self.checkpoint.vector(tensor_name(layer, part)) for part in ("ssm_a", "ssm_dt.bias")
        )
        decay = np.exp(rate * np.logaddexp(0, alpha + bias))
        output = delta_rule(recurrent, q, k, v, decay, sigmoid(beta))
        output = self.norm(output, tensor_name(layer, "ssm_norm")) * silu(z.reshape(output.shape))
        if self.rotation.regroup and tensor_name(layer, "ssm_out") in self.rotation.names:
            output = output.reshape(tokens, -1, config.key_heads, config.state_size).swapaxes(1, 2)
        return output.reshape(tokens, -1)

    def project_all(self, layer: int, h: Floats, *parts: str) -> list[Floats]:
        return [self.project(h, tensor_name(layer, part)) for part in parts]

    def around(self, layer: int, part: str, block: Callable[[Floats], Floats], h: Floats) -> Floats:
        """Runs half a layer on its normed input. A drafter adds convolutions here."""
        return block(h)

    def mixer(self, state: SequenceState, position: int, layer: int, x: Floats) -> Floats:
        """Returns what the first half of a layer adds to the residual."""

        def block(h: Floats) -> Floats:
            if self.config.recurrent[layer]:
                inputs = self.project_all(
                    layer, h, "attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta"
                )
                return self.project(
                    self.delta_net(state, layer, *inputs), tensor_name(layer, "ssm_out")
                )
            inputs = self.project_all(layer, h, "attn_q", "attn_k", "attn_v")
            return self.project(
                self.attention(state, position, layer, *inputs), tensor_name(layer, "attn_output")
            )

        return self.around(layer, "attn", block, self.norm(x, tensor_name(layer, "attn_norm")))

    def feed_forward(self, layer: int, x: Floats) -> Floats:
        """Returns what the second half of a layer adds to the residual."""

        def block(h: Floats) -> Floats:
            gate, up = self.project_all(layer, h, "ffn_gate", "ffn_up")
            return self.project(silu(gate) * up, tensor_name(layer, "ffn_down"))

        return self.around(
            layer, "ffn", block, self.norm(x, tensor_name(layer, self.config.second_norm))
        )

    @np.errstate(all="ignore")  # The logits will show whether anything overflowed.
    def layers(
        self,
        state: SequenceState,
        position: int,
        x: Floats,
        on_layer: Callable[[int, Floats], None] = ignore,
    ) -> Floats:
        """Returns the last residual. `on_layer` gets each layer's input, and then the head's."""
        for layer in range(len(self.config.recurrent)):
            on_layer(layer, x)
            x = x + self.mixer(state, position, layer, x)
            x = x + self.feed_forward(layer, x)
        on_layer(len(self.config.recurrent), x)
        return x

    @np.errstate(all="ignore")
    def head(self, x: Floats) -> Floats:
        return self.project(self.norm(x, OUTPUT_NORM), self.config.head)
