"""How a token is drawn from logits. `cuda/step/sample.cuh` does the same on the GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bonsai_run.errors import UsageError
from bonsai_run.files.packs import Floats

MAX_LOGPROBS = 20
Mask = NDArray[np.uint32]  # a bit for each token that is allowed, lowest first
Logprobs = tuple[tuple[int, float], ...]  # tokens with their log-probabilities: the pick, then the likeliest


@dataclass(frozen=True)
class Sampling:
    """Greedy unless `temperature` is above 0. A `top_k` of 0 keeps every token."""

    temperature: float = 0.0
    top_k: int = 20
    top_p: float = 0.95
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    seed: int = 0
    frequency_penalty: float = 0.0
    repeat_last_n: int = 64  # tokens that penalties look back; -1: all

    def __post_init__(self) -> None:
        for holds, rule in (
            (0 <= self.temperature <= 1e6, "--temp must be from 0 to 1e6"),
            (self.top_k >= 0, "--top-k must be 0 or more"),
            (0 <= self.top_p <= 1, "--top-p must be from 0 to 1"),
            (0 <= self.min_p <= 1, "--min-p must be from 0 to 1"),
            (1e-6 <= self.repeat_penalty <= 1e6, "--repeat-penalty must be from 1e-6 to 1e6"),
            (abs(self.presence_penalty) <= 1e6, "--presence-penalty must be from -1e6 to 1e6"),
            (abs(self.frequency_penalty) <= 1e6, "--frequency-penalty must be from -1e6 to 1e6"),
            (self.repeat_last_n >= -1, "--repeat-last-n must be -1 or more"),
            (0 <= self.seed < 1 << 64, "--seed must be from 0 to 2^64 - 1"),
        ):
            if not holds:
                raise UsageError(rule)

    @property
    def penalty_window(self) -> int:
        """0 without penalties."""
        is_on = self.repeat_penalty != 1 or self.presence_penalty or self.frequency_penalty
        return min(self.repeat_last_n % (1 << 64), 1 << 30) if is_on else 0

    def kept(self, vocabulary: int) -> int:
        return min(self.top_k or vocabulary, vocabulary) if self.temperature else 1


GREEDY = Sampling()


def _gumbel(seed: int, position: int, tokens: np.ndarray) -> Floats:
    """Noise that depends on nothing but its arguments (SplitMix64), so every engine draws alike."""
    x = np.uint64((seed * 0x9E3779B97F4A7C15 + (position << 32)) % (1 << 64)) + tokens.astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    uniform = (((x ^ x >> np.uint64(31)) >> np.uint64(41)).astype(np.float32) + 0.5) / (1 << 23)
    noise: Floats = -np.log(-np.log(uniform))
    return noise


def masked(logits: Floats, mask: Mask) -> Floats:
    allowed = np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little")
    return np.where(allowed, logits, np.float32(-np.inf))


def rank(logits: Floats, pick: int, count: int) -> Logprobs:
    values = logits - np.logaddexp.reduce(logits, dtype=np.float64)
    tokens = [pick, *np.argsort(-logits, kind="stable")[:count].tolist()]
    return tuple((token, float(values[token])) for token in tokens if values[token] > -np.inf)


def draw_token(logits: Floats, history: Sequence[int], sampling: Sampling) -> int:
    """The token after `history`, in llama.cpp's order: penalties, top-k, top-p, min-p, temperature."""
    recent = np.array(history[max(0, len(history) - sampling.penalty_window) :], np.int64)
    logits = logits.copy()
    seen, counts = np.unique(recent, return_counts=True)
    old, factor = logits[seen], sampling.repeat_penalty
    penalty = counts.astype(np.float32) * sampling.frequency_penalty + sampling.presence_penalty
    logits[seen] = np.where(old > 0, old / factor, old * factor) - penalty

    ranked = np.sort(logits)[::-1]
    ranked = ranked[ranked >= ranked[sampling.kept(len(logits)) - 1]]
    mass = np.cumsum(np.exp(ranked - ranked[0], dtype=np.float64))
    floor = ranked[-1] if sampling.top_p == 1 else ranked[np.searchsorted(mass, sampling.top_p * mass[-1])]
    if sampling.min_p:
        floor = max(floor, ranked[0] + math.log(sampling.min_p))
    tokens = np.flatnonzero(logits >= floor)
    scores = logits[tokens] - ranked[0] + sampling.temperature * _gumbel(sampling.seed, len(history), tokens)
    return int(tokens[scores.argmax()])
