"""`perplexity`: scores a text as llama-perplexity does, and writes or reads its logits file."""

import math
import os
import sys
from array import array
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bonsai_run.cli import output
from bonsai_run.cli.check import log_softmax
from bonsai_run.cli.console import Console
from bonsai_run.cli.input import read_text
from bonsai_run.cli.loading import open_model, read_settings
from bonsai_run.cli.subcommands import PerplexityOptions
from bonsai_run.cpu.reference import hadamard
from bonsai_run.engine import ContextNeed, Probe, Progress, Sequence
from bonsai_run.errors import BonsaiError, Json, OutOfMemoryError, UsageError, about, warn
from bonsai_run.files import logits as file_logits
from bonsai_run.files.logits import LogitsFile, scored_positions
from bonsai_run.files.means import holds_means, write_means
from bonsai_run.files.packs import Floats
from bonsai_run.model import Model
from bonsai_run.scheduler.task import FixedLength, Probing, Task

_TOKENS_AT_ONCE = 16384  # Windows of this many tokens in all run together, to fill the passes.
_MAX_WINDOWS_AT_ONCE = 32


RowSink = Callable[[np.ndarray], None]


def _standard_error(values: "list[float] | array[float]") -> float:
    return float(np.std(values)) / math.sqrt(max(1, len(values) - 1))


def _estimate(losses: "list[float] | array[float]") -> str:
    mean = float(np.mean(losses))
    if mean > math.log(sys.float_info.max):
        raise BonsaiError(
            f"the mean loss of {mean:.0f} is beyond any perplexity; the model is probably damaged"
        )
    return f"PPL = {math.exp(mean):.4f} +/- {math.exp(mean) * _standard_error(losses):.5f}"


@dataclass
class Scorer:
    """Scores windows of tokens. With a `means_file`, it also finds their mean keys."""

    _model: Model
    _progress: Progress
    _means_file: str | None = None
    _key_sum: Any = 0  # [attention layer, KV head, channel]

    def _open_sequences(self, stack: ExitStack, length: int, count: int) -> list[Sequence]:
        """Opens up to `count` sequences, and at least one."""
        engine = self._model.scheduler.load(ContextNeed.exactly(length), self._progress)
        sequences = [stack.enter_context(closing(engine.open_sequence(length)))]
        engine.reserve_prefill(count * length)
        with suppress(OutOfMemoryError):
            while len(sequences) < count:
                sequences.append(stack.enter_context(closing(engine.open_sequence(length))))
        return sequences

    def _task_for(self, window: list[int], sequence: Sequence, take: RowSink | None) -> Task:
        first = scored_positions(len(window)).start
        steering = Probing([Probe(first, [(token,) for token in window[first + 1 :]])])
        sequence.clear()
        if not take:
            return Task(window[:-1], steering, sequence=sequence)

        def on_logits(logits: Floats) -> None:
            for logprobs in map(log_softmax, logits):
                take(logprobs)

        self._model.scheduler.run(Task(window[:first], FixedLength(0), sequence=sequence))
        return Task(window[first:-1], steering, sequence=sequence, on_logits=on_logits)

    def _score(self, windows: np.ndarray, take: RowSink | None = None) -> str:
        """Returns the report's first line. `take` gets all log-probabilities at each position."""
        scheduler, length = self._model.scheduler, windows.shape[1]
        losses = array("d")
        at_once = min(len(windows), _MAX_WINDOWS_AT_ONCE, -(-_TOKENS_AT_ONCE // length))
        with ExitStack() as stack:
            sequences = self._open_sequences(stack, length, 1 if take else at_once)
            for done in range(0, len(windows), len(sequences)):
                group = list(zip(windows[done:], sequences, strict=False))
                tasks = [self._task_for(window.tolist(), one, take) for window, one in group]
                scheduler.run(*tasks)
                for task in tasks:
                    assert isinstance(task.steering, Probing) and scheduler.engine
                    losses.extend(-scored.logprobs[0] for scored in task.steering.results[0])
                    if self._means_file:
                        self._key_sum += scheduler.engine.mean_keys(task.sequence) / len(windows)
                self._progress(_estimate(losses), (done + len(group)) / len(windows))
        return f"Final estimate: {_estimate(losses)}\n"

    def measure(self, text: str, window: int, chunks: int | None, base: str | None) -> str:
        """Scores a text in windows that do not overlap. `base` names a logits file to write."""
        tokenizer = self._model.tokenizer
        tokens = tokenizer.encode(tokenizer.escape(text))
        count = min(len(tokens) // window, chunks or len(tokens))
        if not count:
            raise BonsaiError(
                f"the text has {len(tokens)} tokens, fewer than one window of {window}; lower -c"
            )
        windows = np.reshape(tokens[: count * window], (count, window))
        if base is None:
            return self._score(windows)
        with output.output_file(base) as file:
            append = file_logits.start_file(file, windows, self._model.checkpoint.config.vocabulary)
            return self._score(windows, append)

    def compare(self, base: LogitsFile, chunks: int | None) -> str:
        """Scores a logits file's own tokens, and compares the results with the file's."""
        vocabulary = self._model.checkpoint.config.vocabulary
        if base.vocabulary != vocabulary:
            raise BonsaiError(
                f"the logits file is for {base.vocabulary} tokens, but this model has {vocabulary}"
            )
        windows = base.windows[:chunks]
        losses: list[float] = []
        divergences: list[float] = []
        agreements: list[bool] = []
        targets = windows[:, scored_positions(windows.shape[1]).start + 1 :].ravel()

        def take(ours: np.ndarray) -> None:
            index = len(losses)
            theirs = base.logprobs(index)
            losses.append(-theirs[targets[index]])
            terms = np.exp(theirs) * (theirs - ours)
            divergences.append(terms[theirs > -file_logits.RANGE].sum())
            agreements.append(ours.argmax() == theirs.argmax())

        return self._score(windows, take) + (
            f"Base: {_estimate(losses)}\n"
            f"Mean KL divergence: {np.mean(divergences):.6f} "
            f"+/- {_standard_error(divergences):.6f}\n"
            f"Largest KL divergence: {max(divergences):.6f}\n"
            f"Top-1 agreement: {np.mean(agreements):.1%} of {len(agreements)} positions\n"
        )

    def write_means(self) -> None:
        """Writes the mean keys as a quantised cache sees them: rotated, and before any centring."""
        if not self._means_file:
            return
        checkpoint = self._model.checkpoint
        means = self._key_sum
        if not self._model.loader.kv.keys:  # An f16 cache holds its keys unrotated.
            means = hadamard(means, checkpoint.config.head_size)
        if checkpoint.mean_keys:
            means = means + np.stack(list(checkpoint.mean_keys.values()))
        with about(f"cannot write {self._means_file}", OSError):
            write_means(Path(os.path.realpath(self._means_file)), checkpoint, means)


def run(given: Json, console: Console) -> None:
    options = PerplexityOptions.from_given(given)
    if not (options.base if options.compares else options.file):
        raise UsageError(
            "give a text with -f FILE, or --kl-divergence with --kl-divergence-base FILE"
        )
    if options.compares:
        base_to_read = LogitsFile(Path(str(options.base)))
        base_to_write = None
        inputs = [("--kl-divergence-base", str(options.base))]
        window = base_to_read.windows.shape[1]
        if options.file is not None or options.window not in (None, window):
            warn(
                f"the logits file has its own text and windows of {window}, "
                "so -f and -c are ignored"
            )
    else:
        base_to_read = None
        base_to_write = options.base
        inputs = [("-f", str(options.file))]
        window = options.window or 512
    settings = read_settings(given | {"types": ["none"]}, context=window)
    outputs = {"--kl-divergence-base": base_to_write, "--kv-mean-out": options.means}
    output.check_distinct_files(inputs, outputs)
    if base_to_write is not None:
        output.check_replaceable("--kl-divergence-base", base_to_write, "logits", file_logits.MAGIC)
    if options.means is not None:
        output.check_replaceable("--kv-mean-out", options.means, "mean", b"GGUF", holds_means)

    with open_model(given, settings, console) as model:
        scorer = Scorer(model, console.progress, options.means)
        if base_to_read:
            report = scorer.compare(base_to_read, options.chunks)
        else:
            # llama-perplexity keeps a text's line ends too, and drops one last newline.
            text = read_text(str(options.file), raw=True).removesuffix("\n")
            report = scorer.measure(text, window, options.chunks, base_to_write)
        console.end_line()
        output.write(report)
        scorer.write_means()
