"""`perplexity`: scores a text as llama-perplexity does, and writes or compares with that program's logits file."""

import math
import os
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bonsai_run.cli import output
from bonsai_run.cli.check import log_softmax
from bonsai_run.cli.commands import PerplexityOptions
from bonsai_run.cli.input import read_text
from bonsai_run.cli.loading import check_settings, open_model
from bonsai_run.cpu.reference import hadamard
from bonsai_run.engine import Progress, ignore
from bonsai_run.errors import BonsaiError, Json, UsageError, about, warn
from bonsai_run.files import logits as file_logits
from bonsai_run.files.logits import LogitsFile, scored
from bonsai_run.files.means import holds_means, write_means
from bonsai_run.files.packs import Floats
from bonsai_run.model import Model
from bonsai_run.scheduler.task import Task


def _standard_error(values: list[float]) -> float:
    return float(np.std(values)) / math.sqrt(max(1, len(values) - 1))


def _estimate(losses: list[float]) -> str:
    if (mean := float(np.mean(losses))) > math.log(sys.float_info.max):
        raise BonsaiError(f"the mean loss of {mean:.0f} is beyond any perplexity; the model is probably damaged")
    return f"PPL = {math.exp(mean):.4f} +/- {math.exp(mean) * _standard_error(losses):.5f}"


@dataclass
class Scorer:
    """With a `means_file`, it also finds the mean keys of what it scores."""

    _model: Model
    _progress: Progress
    _means_file: str | None = None
    _key_sum: Any = 0  # [attention layer, KV head, channel]

    def _score(self, windows: np.ndarray, take: Callable[[np.ndarray], None]) -> str:
        """Returns the report's first line. `take` gets each scored position's log-probabilities."""
        losses, positions = list[float](), scored(windows.shape[1])
        targets = iter(windows[:, positions.start + 1 :].flat)

        def on_logits(logits: Floats) -> None:
            for logprobs in map(log_softmax, logits):
                losses.append(-logprobs[next(targets)])
                take(logprobs)

        scheduler, length = self._model.scheduler, windows.shape[1]
        engine = scheduler.load(length, length, self._progress)
        for done, window in enumerate(windows, 1):
            with closing(engine.open(len(window))) as sequence:
                scheduler.run(Task(window[: positions.start].tolist(), 0, sequence=sequence))
                scheduler.run(Task(window[positions].tolist(), 0, sequence=sequence, on_logits=on_logits))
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
        with output.output_file(base) as file:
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
            means = hadamard(self._key_sum, 1 if self._model.loader.kv.keys else checkpoint.config.head_size)
            means = means + (np.stack([*checkpoint.mean_keys.values()]) if checkpoint.mean_keys else 0)
            with about(f"cannot write {self._means_file}", OSError):
                write_means(Path(os.path.realpath(self._means_file)), checkpoint, means)


def run(given: Json, console: output.Console) -> None:
    options = PerplexityOptions.among(given)
    file, base, window = options.file, options.base, options.window or 512
    if not (base if options.compares else file):
        raise UsageError("give a text with -f FILE, or --kl-divergence with --kl-divergence-base FILE")
    inputs = [("-f", file)] if file else []
    if known := options.compares and LogitsFile(Path(str(base))):
        inputs, base, window = [("--kl-divergence-base", str(base))], None, known.windows.shape[1]
        if file is not None or options.window not in (None, window):
            warn(f"the logits file has its own text and windows of {window}, so -f and -c are ignored")
    settings = check_settings(given | {"types": ["none"]}, context=window)
    output.check_files(inputs, {"--kl-divergence-base": base, "--kv-mean-out": options.means})
    if base is not None:
        output.check_output("--kl-divergence-base", base, "logits", file_logits.MAGIC)
    if options.means is not None:
        output.check_output("--kv-mean-out", options.means, "mean", b"GGUF", holds_means)
    with open_model(given, settings, console) as model:
        scorer, chunks = Scorer(model, console.progress, options.means), options.chunks
        text = "" if known else read_text(str(file), raw=True).removesuffix("\n")  # as llama-perplexity reads it
        report = scorer.compare(known, chunks) if known else scorer.measure(text, window, chunks, base)
        console.end_line()
        output.write(report)
        scorer.write_means()
