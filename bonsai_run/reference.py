"""The model in plain NumPy: what the kernels are tested against, and the CPU engine.

Activations are [tokens, channels]. Weights stay packed in the mapped file.
"""

import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from bonsai_run.engine import LogitsSink, Progress, Until, ignore, never
from bonsai_run.errors import NON_FINITE, BonsaiError
from bonsai_run.file_checkpoint import Checkpoint, Tensor
from bonsai_run.file_config import CONV_TAPS, EMBEDDING, OUTPUT_NORM, Config, tensor_name
from bonsai_run.file_packs import Floats
from bonsai_run.kv import F16_CACHE, VALUE_ROTATION, CacheTypes, rounded
from bonsai_run.sampling import GREEDY, Sampling, draw

BATCH = 2048  # tokens; longer prompts go in several
SLICE_WEIGHTS = 1 << 20  # dequantised at once by each thread
ROWS_AT_ONCE = 128  # of attention scores and of logits
_THREADS = min(16, os.cpu_count() or 1)
_POOL = ThreadPoolExecutor(_THREADS)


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


def matmul(x: Floats, weights: Tensor) -> Floats:
    step = max(1, SLICE_WEIGHTS // weights.width)
    starts, y = range(0, weights.rows, step), np.empty((len(x), weights.rows), np.float32)
    for first in range(0, len(starts), _THREADS):
        # Only the unpacking goes to threads: BLAS has its own.
        parts = [slice(start, start + step) for start in starts[first : first + _THREADS]]
        for rows, part in zip(parts, list(_POOL.map(weights.floats, parts)), strict=True):
            y[:, rows] = x @ part.T
    return y


def rope(x: Floats, position: int, config: Config) -> Floats:
    """Turns [tokens, heads, channels] in split-half pairs."""
    angles = np.arange(position, position + len(x))[:, None, None] * config.rope_frequencies()
    cos, sin = ((config.rope_gain * turn(angles)).astype(np.float32) for turn in (np.cos, np.sin))
    a, b, rest = np.split(x, [config.rope_size // 2, config.rope_size], axis=-1)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=-1)


def attend(queries: Floats, keys: Floats, values: Floats, window: int = 0) -> Floats:
    """Attention of the last tokens' [tokens, heads, D] over [KV heads, positions, D].

    It is causal, unless a window makes the tokens a drafter's block: those see each other, and that far back.
    """
    tokens, heads, size = queries.shape
    grouped = queries.reshape(tokens, len(keys), -1, size).transpose(1, 2, 0, 3) * size**-0.5
    result, past = np.empty_like(grouped), keys.shape[1] - tokens
    for start in range(0, tokens, ROWS_AT_ONCE):
        end = min(tokens, start + ROWS_AT_ONCE)
        scores = grouped[:, :, start:end] @ keys[:, None, : past + end].swapaxes(-1, -2)
        distance = np.arange(past + start, past + end)[:, None] - np.arange(past + end)
        scores[..., distance >= window if window else distance < 0] = -np.inf
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        result[:, :, start:end] = weights @ values[:, None, : past + end] / weights.sum(axis=-1, keepdims=True)
    return np.asarray(result.transpose(2, 0, 1, 3).reshape(tokens, heads, size))


def delta_rule(state: Floats, q: Floats, k: Floats, v: Floats, decay: Floats, beta: Floats) -> Floats:
    """Updates [heads, value, key] in place, token by token."""
    output = np.empty_like(v)
    for t in range(len(v)):
        state *= decay[t, :, None, None]
        error = beta[t, :, None] * (v[t] - (state @ k[t, :, :, None])[..., 0])
        state += error[:, :, None] * k[t, :, None, :]
        output[t] = (state @ q[t, :, :, None])[..., 0]
    return output / np.float32(v.shape[-1] ** 0.5)


class Reference:
    name = "cpu"

    def __init__(self, checkpoint: Checkpoint, cache: CacheTypes = F16_CACHE) -> None:
        self.cache = cache
        self.checkpoint, self.config, self.rotation = checkpoint, checkpoint.config, checkpoint.rotation
        self.tapped_layers: tuple[int, ...] = ()
        self.reset(0)

    def reset(self, context: int) -> None:
        c = self.config
        delta = ((c.value_heads, c.state_size, c.state_size), (CONV_TAPS - 1, c.conv_width))
        cache = ((c.kv_heads, context, c.head_size),) * 2
        self.memory = [[np.zeros(shape, np.float32) for shape in (delta if r else cache)] for r in c.recurrent]
        self.tokens: list[int] = []
        self.taps: list[Floats] = []  # the inputs of `tapped_layers`, side by side, until a drafter takes them

    def close(self) -> None:
        self.memory = []

    def project(self, x: Floats, name: str) -> Floats:
        if name in self.rotation.names:
            x = hadamard(x * self.rotation.signs[x.shape[-1]], self.rotation.block)
        return matmul(x, self.checkpoint.tensors[name])

    def norm(self, x: Floats, name: str) -> Floats:
        return rms_norm(x, self.checkpoint.vector(name), self.config.eps)

    def embed(self, tokens: Sequence[int]) -> Floats:
        x = self.checkpoint.tensors[EMBEDDING].floats(list(tokens))
        return hadamard(x, self.rotation.block) * self.rotation.signs[x.shape[-1]] if self.rotation.embedding else x

    def attention(self, layer: int, q: Floats, k: Floats, v: Floats) -> Floats:
        c, start, tokens = self.config, len(self.tokens), len(q)
        q, gate = np.split(q.reshape(tokens, c.heads, -1), [c.head_size], axis=-1)
        k, v = k.reshape(tokens, c.kv_heads, -1), v.reshape(tokens, c.kv_heads, -1)
        q = rope(self.norm(q, tensor_name(layer, "attn_q_norm")), start, c)
        k = rope(self.norm(k, tensor_name(layer, "attn_k_norm")), start, c)
        keys, values = (cache[:, : start + tokens] for cache in self.memory[layer])
        key_type, value_type = self.cache
        # Rotating a quantised head cuts its rounding error; a block of 1 leaves it as it is.
        key_block, value_block = c.head_size if key_type else 1, VALUE_ROTATION if value_type else 1
        keys[:, start:] = rounded(hadamard(k, key_block), key_type).swapaxes(0, 1)
        values[:, start:] = rounded(hadamard(v, value_block), value_type).swapaxes(0, 1)
        result = hadamard(attend(hadamard(q, key_block), keys, values), value_block)
        return (result * sigmoid(gate) if c.hybrid else result).reshape(tokens, -1)

    def delta_net(self, layer: int, qkv: Floats, z: Floats, alpha: Floats, beta: Floats) -> Floats:
        c, tokens, (state, history) = self.config, len(qkv), self.memory[layer]
        taps = self.checkpoint.tensors[tensor_name(layer, "ssm_conv1d")].floats()
        window = np.concatenate([history, qkv])
        history[:] = window[tokens:]
        mixed = silu(np.sum([taps[:, i] * window[i : i + tokens] for i in range(CONV_TAPS)], axis=0))
        q, k, v = np.split(mixed.reshape(tokens, -1, c.state_size), [c.key_heads, 2 * c.key_heads], axis=1)
        key_head = np.arange(c.value_heads) % c.key_heads
        q, k = ((x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + c.eps))[:, key_head] for x in (q, k))
        rate, bias = (self.checkpoint.vector(tensor_name(layer, part)) for part in ("ssm_a", "ssm_dt.bias"))
        output = delta_rule(state, q, k, v, np.exp(rate * np.logaddexp(0, alpha + bias)), sigmoid(beta))
        output = self.norm(output, tensor_name(layer, "ssm_norm")) * silu(z.reshape(output.shape))
        if self.rotation.regroup and tensor_name(layer, "ssm_out") in self.rotation.names:
            output = output.reshape(tokens, -1, c.key_heads, c.state_size).swapaxes(1, 2)
        return output.reshape(tokens, -1)

    def layer(self, layer: int, x: Floats) -> Floats:
        def project(h: Floats, *parts: str) -> list[Floats]:
            return [self.project(h, tensor_name(layer, part)) for part in parts]

        h = self.norm(x, tensor_name(layer, "attn_norm"))
        if self.config.recurrent[layer]:
            mixed = self.delta_net(layer, *project(h, "attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta"))
            x = x + project(mixed, "ssm_out")[0]
        else:
            x = x + project(self.attention(layer, *project(h, "attn_q", "attn_k", "attn_v")), "attn_output")[0]
        gate, up = project(self.norm(x, tensor_name(layer, self.config.second_norm)), "ffn_gate", "ffn_up")
        return x + project(silu(gate) * up, "ffn_down")[0]

    @np.errstate(all="ignore")  # `head` reports what went wrong
    def forward(self, tokens: Sequence[int], on_layer: Callable[[float], None] = ignore) -> Floats:
        x, layers = self.embed(tokens), len(self.config.recurrent)
        tapped = {0: x}
        for layer in range(layers):
            on_layer(layer / layers)
            x = self.layer(layer, x)
            tapped |= {layer + 1: x} if layer + 1 in self.tapped_layers else {}
        if self.tapped_layers:
            self.taps.append(np.hstack([tapped[layer] for layer in self.tapped_layers]))
        self.tokens += tokens
        return x

    @np.errstate(all="ignore")
    def head(self, x: Floats) -> Floats:
        logits = self.project(self.norm(x, OUTPUT_NORM), self.config.head)
        if not np.isfinite(logits).all():
            raise BonsaiError(NON_FINITE)
        return logits

    def run(
        self,
        prompt: Sequence[int],
        count: int,
        sampling: Sampling = GREEDY,
        on_logits: LogitsSink | None = None,
        progress: Progress = ignore,
        until: Until = never,
    ) -> Generator[int, None, None]:
        def append(tokens: Sequence[int], on_layer: Callable[[float], None] = ignore) -> Floats:
            x = self.forward(tokens, on_layer)
            rows = x if on_logits else x[-1:]
            for start in range(0, len(rows), ROWS_AT_ONCE):
                logits = self.head(rows[start : start + ROWS_AT_ONCE])
                (on_logits or ignore)(logits)
            return np.asarray(logits[-1])

        def report(start: int, share: float) -> None:
            progress("reading the prompt", (start + share * min(BATCH, len(prompt) - start)) / len(prompt))

        for start in range(0, len(prompt), BATCH):
            logits = append(prompt[start : start + BATCH], partial(report, start))
        for remaining in reversed(range(count)):
            yield (token := draw(logits, self.tokens, sampling))
            if not remaining or until():
                return
            logits = append([token])

    def verify(self, tokens: Sequence[int], sampling: Sampling, with_logits: bool = False) -> tuple[list[int], Floats]:
        """One token at a time, which is no faster than decoding: a batch would round differently."""
        picks: list[int] = []
        rows: list[Floats] = []
        for index, token in enumerate(tokens):
            if index and token != picks[-1]:
                break
            picks += self.run([token], 1, sampling, rows.append)
        return picks, np.concatenate(rows)
