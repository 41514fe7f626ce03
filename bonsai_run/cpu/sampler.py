"""Samples a token from logits. `cuda/step/sample.cuh` does the same on the GPU."""

import math
from collections.abc import Sequence

import numpy as np

from bonsai_run.engine import Mask, Scores, TokenLogprobs
from bonsai_run.files.packs import Floats
from bonsai_run.options.sampling import Sampling


def _gumbel(seed: int, position: int, tokens: np.ndarray) -> Floats:
    """Returns Gumbel noise from SplitMix64. It has no state, so every engine samples alike."""
    x = np.uint64((seed * 0x9E3779B97F4A7C15 + (position << 32)) % (1 << 64)) + tokens.astype(
        np.uint64
    )
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    uniform = (((x ^ x >> np.uint64(31)) >> np.uint64(41)).astype(np.float32) + 0.5) / (1 << 23)
    noise: Floats = -np.log(-np.log(uniform))
    return noise


def masked(logits: Floats, mask: Mask) -> Floats:
    allowed = np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little")
    return np.where(allowed, logits, np.float32(-np.inf))


def rank(logits: Floats, sampled: int, count: int) -> TokenLogprobs:
    """Returns the log-probability of the sampled token, and then of the `count` likeliest."""
    values = logits - np.logaddexp.reduce(logits, dtype=np.float64)
    tokens = [sampled, *np.argsort(-logits, kind="stable")[:count].tolist()]
    return tuple((token, float(values[token])) for token in tokens if values[token] > -np.inf)


def score(logits: Floats, targets: tuple[int, ...], likeliest: int) -> Scores:
    """Returns the log-probabilities of the targets, and of that many of the likeliest tokens."""
    shifted = logits.astype(np.float64) - logits.max()
    values = shifted - np.log(np.exp(shifted).sum())
    ranked = np.argsort(-logits, kind="stable")[:likeliest].tolist() if likeliest else []
    return Scores(
        tuple(values[list(targets)].tolist()),
        tuple(zip(ranked, values[ranked].tolist(), strict=True)),
    )


def sample_token(logits: Floats, history: Sequence[int], sampling: Sampling) -> int:
    """Samples the token after `history`.

    The stages come in llama.cpp's order: penalties, top-k, top-p, min-p and temperature.
    """
    recent = np.array(history[max(0, len(history) - sampling.penalty_window) :], np.int64)
    logits = logits.copy()
    seen, counts = np.unique(recent, return_counts=True)
    old = logits[seen]
    factor = sampling.repeat_penalty
    penalty = counts.astype(np.float32) * sampling.frequency_penalty + sampling.presence_penalty
    logits[seen] = np.where(old > 0, old / factor, old * factor) - penalty

    ranked = np.sort(logits)[::-1]
    ranked = ranked[ranked >= ranked[sampling.effective_top_k(len(logits)) - 1]]
    mass = np.cumsum(np.exp(ranked - ranked[0], dtype=np.float64))
    floor = ranked[-1]
    if sampling.top_p != 1:
        floor = ranked[np.searchsorted(mass, sampling.top_p * mass[-1])]
    if sampling.min_p:
        floor = max(floor, ranked[0] + math.log(sampling.min_p))
    tokens = np.flatnonzero(logits >= floor)
    noise = _gumbel(sampling.seed, len(history), tokens)
    scores = logits[tokens] - ranked[0] + sampling.temperature * noise
    return int(tokens[scores.argmax()])
