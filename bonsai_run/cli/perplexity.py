"""`perplexity`: scores a text as llama-perplexity does, and writes or compares with that program's logits file."""

import math
import sys
from collections.abc import Callable
from contextlib import closing

import numpy as np

from bonsai_run.cli.check import log_softmax
from bonsai_run.cli.output import output_file, output_path
from bonsai_run.cpu.reference import hadamard
from bonsai_run.engine import Progress, ignore
from bonsai_run.errors import BonsaiError
from bonsai_run.files import logits as file_logits
from bonsai_run.files.logits import LogitsFile, scored
from bonsai_run.files.means import write_means
from bonsai_run.files.packs import Floats
from bonsai_run.model import Model


def _standard_error(values: list[float]) -> float:
    return float(np.std(values)) / math.sqrt(max(1, len(values) - 1))


def _estimate(losses: list[float]) -> str:
    if (mean := float(np.mean(losses))) > math.log(sys.float_info.max):
        raise BonsaiError(f"the mean loss of {mean:.0f} is beyond any perplexity; the model is probably damaged")
    return f"PPL = {math.exp(mean):.4f} +/- {math.exp(mean) * _standard_error(losses):.5f}"


class Scorer:
    """With a `means_file`, it also finds the mean keys of what it scores."""

    def __init__(self, model: Model, progress: Progress, means_file: str | None = None) -> None:
        self._model = model
        self._progress = progress
        self._means_file = means_file
        c = model.checkpoint.config
        self._key_sum = np.zeros((c.recurrent.count(False), c.kv_heads, c.head_size), np.float32)

    def _score(self, windows: np.ndarray, take: Callable[[np.ndarray], None]) -> str:
        """Returns the report's first line. `take` gets each scored position's log-probabilities."""
        losses, positions = list[float](), scored(windows.shape[1])
        targets = iter(windows[:, positions.start + 1 :].flat)

        def on_logits(logits: Floats) -> None:
            for logprobs in map(log_softmax, logits):
                losses.append(-logprobs[next(targets)])
                take(logprobs)

        engine = self._model.engine(windows.shape[1])
        for done, window in enumerate(windows, 1):
            with closing(engine.open(len(window))) as sequence:
                engine.read(sequence, window[: positions.start].tolist())
                engine.read(sequence, window[positions].tolist(), on_logits)
                if self._means_file:
                    self._key_sum += engine.mean_keys(sequence) / len(windows)
            self._progress(_estimate(losses), done / len(windows))
        return f"Final estimate: {_estimate(losses)}\n"

    def measure(self, text: str, window: int, chunks: int | None, base: str | None) -> str:
        """Windows do not overlap. `base` names a logits file to write."""
        tokens = self._model.tokenizer.encode(self._model.tokenizer.shield(text))
        if not (count := min(len(tokens) // window, chunks or len(tokens))):
            raise BonsaiError(f"the text has {len(tokens)} tokens, fewer than one window of {window}; lower -c")
        windows = np.reshape(tokens[: count * window], (count, window))
        if base is None:
            return self._score(windows, ignore)
        with output_file(base) as file:
            return self._score(windows, file_logits.start(file, windows, self._model.checkpoint.config.vocabulary))

    def compare(self, base: LogitsFile, chunks: int | None) -> str:
        """On the file's own tokens."""
        if base.vocabulary != (vocabulary := self._model.checkpoint.config.vocabulary):
            raise BonsaiError(f"the logits file is for {base.vocabulary} tokens, but this model has {vocabulary}")
        windows = base.windows[:chunks]
        losses: list[float] = []
        divergences: list[float] = []
        agreements: list[bool] = []
        targets = windows[:, scored(windows.shape[1]).start + 1 :].ravel()

        def take(own: np.ndarray) -> None:
            theirs = base.logprobs(index := len(losses))
            losses.append(-theirs[targets[index]])
            divergences.append((np.exp(theirs) * (theirs - own))[theirs > -file_logits.RANGE].sum())
            agreements.append(own.argmax() == theirs.argmax())

        return self._score(windows, take) + (
            f"Base: {_estimate(losses)}\n"
            f"Mean KL divergence: {np.mean(divergences):.6f} +/- {_standard_error(divergences):.6f}\n"
            f"Largest KL divergence: {max(divergences):.6f}\n"
            f"Top-1 agreement: {np.mean(agreements):.1%} of {len(agreements)} positions\n"
        )

    def write_means(self) -> None:
        """As a quantised cache sees them: rotated, and before any centring."""
        if self._means_file:
            checkpoint = self._model.checkpoint
            means = self._key_sum if self._model.kv.keys else hadamard(self._key_sum, checkpoint.config.head_size)
            means = means + (np.stack([*checkpoint.mean_keys.values()]) if checkpoint.mean_keys else 0)
            with output_path(self._means_file) as path:
                write_means(path, checkpoint, means)
