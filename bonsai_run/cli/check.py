"""`check`: how close the GPU is to the reference, in its logits and in each layer."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bonsai_run.cli import output
from bonsai_run.cli.loading import check_settings, open_model
from bonsai_run.cpu.reference import Memory, Reference
from bonsai_run.engine import Progress, ignore
from bonsai_run.errors import BonsaiError, Json, NotFiniteError, require
from bonsai_run.files.packs import Floats
from bonsai_run.gpu.engine import GpuEngine
from bonsai_run.gpu.plan import Taps
from bonsai_run.model import Model
from bonsai_run.scheduler.prefix_cache import SequencePool
from bonsai_run.scheduler.scheduler import Scheduler
from bonsai_run.scheduler.task import Task
from bonsai_run.system import gpu_index

CHECK_TEXT = (
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\nAir scatters short waves of light "
    "more than long ones, so blue light reaches us from every part of the sky. At sunset it has 38 times as far to go."
)
CHECK_TOKENS = 48
PATHS = ("reading a prompt", "decoding", "decoding several rows")  # each takes a third of the tokens
# Rounding to int8 stays far inside all three; a wrong op does not.
MAX_DIVERGENCE, MIN_AGREEMENT, MAX_PART_ERROR = 0.02, 0.8, 0.12


def log_softmax(logits: Floats) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


class Comparison(NamedTuple):
    positions: int
    agreement: float
    divergence: float  # mean KL divergence, in nats

    @property
    def passed(self) -> bool:
        return self.divergence <= MAX_DIVERGENCE and self.agreement >= MIN_AGREEMENT


def compare(got: Floats, want: Floats) -> Comparison:
    p, q = log_softmax(want), log_softmax(got)
    agreement, divergence = np.mean(p.argmax(1) == q.argmax(1)), (np.exp(p) * (p - q)).sum(1).mean()
    return Comparison(len(p), float(agreement), abs(float(divergence)))


class PartError(NamedTuple):
    """Of what one part of the model adds, relative, when both sides start from the GPU's input."""

    part: str
    path: str
    error: float

    @property
    def passed(self) -> bool:
        return self.error <= MAX_PART_ERROR


class Report(NamedTuple):
    logits: Comparison
    worst: PartError  # the first that is off, if any is: what follows it may be too

    @property
    def passed(self) -> bool:
        return self.logits.passed and self.worst.passed


def _trace(engine: GpuEngine, tokens: list[int]) -> tuple[Floats, Floats, list[bool]]:
    """The logits, the residuals as [tap, token, channel], and for each path whether it found the argmax."""
    third, scheduler = len(tokens) // 3, Scheduler(lambda *_: SequencePool(engine))
    sequence = engine.open(len(tokens))
    neighbour = engine.open(len(tokens))
    parts: list[Floats] = []
    finds_argmax = [True] * len(PATHS)
    try:
        for position in (0, *range(third, len(tokens))):
            path = min(position // third, 2)
            pending = tokens[position : max(position + 1, third)]
            beside = [Task([0], 1, sequence=neighbour, decodes=True)] if path == 2 else []
            task = Task(pending, 1, sequence=sequence, decodes=path > 0, on_logits=parts.append)
            finds_argmax[path] &= scheduler.run(*beside, task)[-1] == [parts[-1][-1].argmax()]
        logits = np.concatenate(parts)
    except NotFiniteError:  # the residuals still tell where
        logits = np.full((len(tokens), engine.plan.config.vocabulary), np.nan, np.float32)
    taps = np.stack([engine.stream.read(sequence.taps(position), np.float32) for position in range(len(tokens))])
    return logits, taps.reshape(len(tokens), -1, engine.plan.config.hidden).swapaxes(0, 1), finds_argmax


class _TwoSequences(Reference):
    """Takes two runs of tokens, one stacked on the other, so that the weights are decoded once for both."""

    def __init__(self, model: Model, tokens: int) -> None:
        super().__init__(model.checkpoint, model.loader.kv)
        self._second = Memory(self.config, tokens)

    def _halves(self, memory: Memory, inputs: tuple[Floats, ...]) -> Any:
        return zip((memory, self._second), *(np.split(x, 2) for x in inputs), strict=True)

    def attention(self, memory: Memory, start: int, layer: int, *inputs: Floats) -> Floats:
        return np.vstack([Reference.attention(self, own, start, layer, *x) for own, *x in self._halves(memory, inputs)])

    def delta_net(self, memory: Memory, layer: int, *inputs: Floats) -> Floats:
        return np.vstack([Reference.delta_net(self, own, layer, *x) for own, *x in self._halves(memory, inputs)])


def _errors(part: str, got: Floats, want: Floats, residual: Floats) -> list[PartError]:
    size = np.linalg.norm(want, axis=1) + 1e-4 * np.linalg.norm(residual, axis=1)  # a part may add nothing
    by_path = np.split(np.linalg.norm(got - want, axis=1) / size, [len(got) // 3, len(got) // 3 * 2])
    return [PartError(part, path, float(own.mean())) for path, own in zip(PATHS, by_path, strict=True)]


def _follow(
    model: Model, tokens: list[int], logits: Floats, taps: Floats, progress: Progress
) -> tuple[Floats, list[PartError]]:
    """Runs each part on the GPU's input and, beside that, on the reference's own."""
    reference = _TwoSequences(model, len(tokens))
    memory = Memory(model.checkpoint.config, len(tokens))
    halves: list[tuple[str, Callable[[Floats], Floats]]] = []
    for layer, recurrent in enumerate(reference.config.recurrent):
        mixer = "delta net" if recurrent else "attention"
        halves.append((f"layer {layer}'s {mixer}", partial(reference.mixer, memory, 0, layer)))
        halves.append((f"layer {layer}'s feed-forward", partial(reference.feed_forward, layer)))
    own = reference.embed(tokens)
    parts = _errors("the embedding", taps[0], own, taps[0])
    for index, (name, half) in enumerate(halves):
        progress("checking each layer", index / len(halves))
        want, added = np.split(half(np.concatenate([taps[index], own])), 2)
        parts += _errors(name, taps[index + 1] - taps[index], want, taps[index])
        own = own + added
    want, own_logits = np.split(reference.head(np.concatenate([taps[-1], own])), 2)
    return own_logits, parts + _errors("the head", logits, want, logits)


@np.errstate(all="ignore")
def check(model: Model, progress: Progress = ignore) -> Report:
    """Compares the logits, then each half of each layer alone. It brings an engine of its own."""
    tokens = model.tokenizer.encode(CHECK_TEXT)[:CHECK_TOKENS]
    layers = len(model.checkpoint.config.recurrent)
    everywhere = Taps(tuple(range(2 * layers + 1)), len(tokens))
    with closing(model.loader.open_gpu_engine(2 * len(tokens), 2 * len(tokens), progress, everywhere)) as engine:
        logits, taps, finds_argmax = _trace(engine, tokens)
    want, parts = _follow(model, tokens, logits, taps, progress)
    parts += [PartError("the sampler", path, float(not well)) for path, well in zip(PATHS, finds_argmax, strict=True)]
    largest = max(parts, key=lambda part: part.error)
    return Report(compare(logits, want), next((part for part in parts if not part.passed), largest))


def run(given: Json, console: output.Console) -> None:
    settings = check_settings(given)
    require((gpu_index(settings.device) is not None, "check compares a GPU with the CPU; use --device cuda"))
    with open_model(given, settings, console) as model:
        report = check(model, console.progress)
    console.end_line()
    logits, worst = report.logits, report.worst
    output.write(
        f"top-1 agreement: {logits.agreement:.1%} of {logits.positions} positions\n"
        f"KL divergence: {logits.divergence:.6f}\n"
        f"{'largest error' if worst.passed else 'off'}: {worst.part}, by {worst.error:.1%} when {worst.path}\n"
        f"{'pass' if report.passed else 'fail'}\n"
    )
    if not report.passed:
        raise BonsaiError("the GPU disagrees with the reference on this file; do not trust its answers, and report it")
