"""How a token is drawn from logits. `cuda/sample.cuh` does the same on the GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bonsai_run.errors import UsageError
from bonsai_run.file_packs import Floats

PENALTY_WINDOW = 64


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

    def __post_init__(self) -> None:
        for holds, rule in (
            (0 <= self.temperature <= 1e6, "--temp must be from 0 to 1e6"),
            (self.top_k >= 0, "--top-k must be 0 or more"),
            (0 <= self.top_p <= 1, "--top-p must be from 0 to 1"),
            (0 <= self.min_p <= 1, "--min-p must be from 0 to 1"),
            (1e-6 <= self.repeat_penalty <= 1e6, "--repeat-penalty must be from 1e-6 to 1e6"),
            (abs(self.presence_penalty) <= 1e6, "--presence-penalty must be from -1e6 to 1e6"),
            (0 <= self.seed < 1 << 64, "--seed must be from 0 to 2^64 - 1"),
        ):
            if not holds:
                raise UsageError(rule)

    @property
    def is_argmax(self) -> bool:
        return self.temperature == 0 and self.repeat_penalty == 1 and self.presence_penalty == 0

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


def draw_token(logits: Floats, history: Sequence[int], sampling: Sampling) -> int:
    """The token after `history`, in llama.cpp's order: penalties, top-k, top-p, min-p, temperature."""
    logits, seen = logits.copy(), list(set(history[-PENALTY_WINDOW:]))
    old, penalty = logits[seen], sampling.repeat_penalty
    logits[seen] = np.where(old > 0, old / penalty, old * penalty) - sampling.presence_penalty

    ranked = np.sort(logits)[::-1]
    ranked = ranked[ranked >= ranked[sampling.kept(len(logits)) - 1]]
    mass = np.cumsum(np.exp(ranked - ranked[0], dtype=np.float64))
    floor = ranked[-1] if sampling.top_p == 1 else ranked[np.searchsorted(mass, sampling.top_p * mass[-1])]
    if sampling.min_p:
        floor = max(floor, ranked[0] + math.log(sampling.min_p))
    tokens = np.flatnonzero(logits >= floor)
    scores = logits[tokens] - ranked[0] + sampling.temperature * _gumbel(sampling.seed, len(history), tokens)
    return int(tokens[scores.argmax()])
