"""`check` and `perplexity`: how good an engine's logits are."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bonsai_run.engine import Progress, logits_of
from bonsai_run.errors import BonsaiError
from bonsai_run.file_checkpoint import Checkpoint
from bonsai_run.file_packs import Floats
from bonsai_run.model import Model
from bonsai_run.reference import Reference

CHECK_TEXT = (
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\nAir scatters short waves of light "
    "more than long ones, so blue light reaches us from every part of the sky. At sunset it has 38 times as far to go."
)
CHECK_TOKENS, CHECK_LAYERS = 48, 4
MAX_DIVERGENCE, MIN_AGREEMENT = 0.02, 0.8  # rounding to int8 stays far inside both; a wrong op does not


def log_softmax(logits: Floats) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


@dataclass(frozen=True)
class Comparison:
    positions: int
    agreement: float
    divergence: float  # mean KL divergence, in nats

    @property
    def passed(self) -> bool:
        return self.divergence <= MAX_DIVERGENCE and self.agreement >= MIN_AGREEMENT


def compare(got: Floats, want: Floats) -> Comparison:
    p, q = log_softmax(want), log_softmax(got)
    return Comparison(
        len(p), float(np.mean(p.argmax(1) == q.argmax(1))), abs(float((np.exp(p) * (p - q)).sum(1).mean()))
    )


def outer_layers(checkpoint: Checkpoint) -> Checkpoint:
    """The model with only its first and last few layers, which hold every kind of op."""
    kinds = checkpoint.config.recurrent
    kept = [layer for layer in range(len(kinds)) if not CHECK_LAYERS <= layer < len(kinds) - CHECK_LAYERS]
    names = {name: name for name in checkpoint.tensors if not name.startswith("blk.")}
    for new, old in enumerate(kept):
        names |= {
            name: name.replace(f".{old}.", f".{new}.") for name in checkpoint.tensors if name.startswith(f"blk.{old}.")
        }
    return replace(
        checkpoint,
        config=replace(checkpoint.config, recurrent=tuple(kinds[layer] for layer in kept)),
        rotation=replace(
            checkpoint.rotation, names=frozenset(names[n] for n in checkpoint.rotation.names & names.keys())
        ),
        tensors={new: checkpoint.tensors[old] for old, new in names.items()},
    )


def check(model: Model, progress: Progress, all_layers: bool = False) -> Comparison:
    """Half the tokens go in as a prompt and half one by one. The model must not have been used yet."""
    if not all_layers:
        model.checkpoint = outer_layers(model.checkpoint)
    tokens = model.tokenizer.encode(CHECK_TEXT)[:CHECK_TOKENS]
    got = logits_of(model.start(len(tokens))[0], tokens, batched=len(tokens) // 2)
    return compare(got, logits_of(Reference(model.checkpoint), tokens, progress=progress))


def perplexity(model: Model, text: str, window: int, chunks: int | None) -> Iterator[tuple[float, float, float]]:
    """After each window: the share done, the perplexity and its standard error.

    As in llama-perplexity, windows do not overlap, and only the second half of each is scored.
    """
    tokens = model.tokenizer.encode(model.tokenizer.shield(text))
    if not (count := min(len(tokens) // window, chunks or len(tokens))):
        raise BonsaiError(f"the text has {len(tokens)} tokens, fewer than one window of {window}; lower -c")
    losses: list[float] = []
    for index in range(count):
        chunk, half = tokens[index * window : (index + 1) * window], window // 2
        targets = iter(chunk[half + 1 :])

        def score(logits: Floats, targets: Iterator[int] = targets) -> None:
            losses.extend(-log_softmax(row)[next(targets)] for row in logits)

        engine, _ = model.start(window)
        list(engine.run(chunk[:half], 0))
        list(engine.run(chunk[half:-1], 0, on_logits=score))
        value = math.exp(np.mean(losses))
        yield (index + 1) / count, value, value * float(np.std(losses)) / math.sqrt(max(1, len(losses) - 1))
