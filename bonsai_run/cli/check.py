"""`check`: measures how close the GPU is to the reference, in its logits and in each layer."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bonsai_run.cli import output
from bonsai_run.cli.console import Console
from bonsai_run.cli.loading import open_model, read_settings
from bonsai_run.cpu.reference import Reference, SequenceState
from bonsai_run.engine import ContextNeed, Progress, ignore
from bonsai_run.errors import BonsaiError, Json, NotFiniteError, UsageError
from bonsai_run.files.packs import Floats
from bonsai_run.gpu.engine import GpuEngine
from bonsai_run.gpu.sequence_plan import HiddenStates
from bonsai_run.model import Model
from bonsai_run.scheduler.scheduler import Scheduler
from bonsai_run.scheduler.task import FixedLength, Task
from bonsai_run.system import gpu_index

CHECK_TEXT = (
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n"
    "Air scatters short waves of light more than long ones, so blue light reaches us from every "
    "part of the sky. At sunset it has 38 times as far to go."
)
CHECK_TOKENS = 48
PATHS = ("reading a prompt", "decoding", "decoding several rows")  # Each has a third of the tokens.
# Rounding to int8 stays far inside these three limits, and a wrong op does not.
MAX_DIVERGENCE = 0.02
MIN_AGREEMENT = 0.8
MAX_PART_ERROR = 0.12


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
    agreement = np.mean(p.argmax(1) == q.argmax(1))
    divergence = (np.exp(p) * (p - q)).sum(1).mean()
    return Comparison(len(p), float(agreement), abs(float(divergence)))


class PartError(NamedTuple):
    """The relative error of what one part of the model adds, given the GPU's own input to it."""

    part: str
    path: str
    error: float

    @property
    def passed(self) -> bool:
        return self.error <= MAX_PART_ERROR


class Report(NamedTuple):
    logits: Comparison
    worst: PartError  # The first part that is off, or else the one with the largest error.

    @property
    def passed(self) -> bool:
        return self.logits.passed and self.worst.passed


class _Trace(NamedTuple):
    """What the GPU computed."""

    logits: Floats
    hidden_states: Floats  # as [point, token, channel]: see `HiddenStates`
    finds_argmax: list[bool]  # for each of PATHS


def _trace(engine: GpuEngine, tokens: list[int]) -> _Trace:
    """Runs a third of the tokens through each of the GPU's paths."""
    config = engine.plan.config
    third = len(tokens) // 3
    scheduler = Scheduler.for_engine(engine)
    sequence = engine.open_sequence(len(tokens))
    neighbour = engine.open_sequence(len(tokens))
    rows: list[Floats] = []
    finds_argmax = [True] * len(PATHS)
    try:
        for position in (0, *range(third, len(tokens))):
            path = min(position // third, 2)
            prompt = tokens[:third] if path == 0 else [tokens[position]]
            task = Task(
                prompt, FixedLength(1), sequence=sequence, decodes=path > 0, on_logits=rows.append
            )
            if path == 2:
                scheduler.run(Task([0], FixedLength(1), sequence=neighbour, decodes=True), task)
            else:
                scheduler.run(task)
            finds_argmax[path] &= task.steering.tokens == [rows[-1][-1].argmax()]
        logits = np.concatenate(rows)
    except NotFiniteError:  # The hidden states still tell where it went wrong.
        logits = np.full((len(tokens), config.vocabulary), np.nan, np.float32)
    buffers = (sequence.hidden_states(position) for position in range(len(tokens)))
    by_token = np.stack([engine.stream.read(buffer, np.float32) for buffer in buffers])
    hidden_states = by_token.reshape(len(tokens), -1, config.hidden).swapaxes(0, 1)
    return _Trace(logits, hidden_states, finds_argmax)


class _TwoSequences(Reference):
    """Runs two sequences, one stacked on the other, so that each weight is decoded only once."""

    def __init__(self, model: Model, tokens: int) -> None:
        super().__init__(model.checkpoint, model.loader.kv)
        self._second = SequenceState(self.config, tokens)

    def _halves(self, state: SequenceState, inputs: tuple[Floats, ...]) -> Any:
        """Yields each sequence's state, followed by its half of each input."""
        return zip((state, self._second), *(np.split(x, 2) for x in inputs), strict=True)

    def attention(self, state: SequenceState, start: int, layer: int, *inputs: Floats) -> Floats:
        halves = self._halves(state, inputs)
        return np.vstack([Reference.attention(self, one, start, layer, *x) for one, *x in halves])

    def delta_net(self, state: SequenceState, layer: int, *inputs: Floats) -> Floats:
        halves = self._halves(state, inputs)
        return np.vstack([Reference.delta_net(self, one, layer, *x) for one, *x in halves])


def _errors(part: str, got: Floats, want: Floats, residual: Floats) -> list[PartError]:
    """Returns a part's mean error on each path."""
    # A part may add nothing, so the residual's size sets a floor.
    size = np.linalg.norm(want, axis=1) + 1e-4 * np.linalg.norm(residual, axis=1)
    third = len(got) // 3
    by_path = np.split(np.linalg.norm(got - want, axis=1) / size, [third, 2 * third])
    pairs = zip(PATHS, by_path, strict=True)
    return [PartError(part, path, float(errors.mean())) for path, errors in pairs]


def _run_reference(
    model: Model, tokens: list[int], trace: _Trace, progress: Progress
) -> tuple[Floats, list[PartError]]:
    """Returns the reference's own logits, and the GPU's error in each part.

    Each part runs twice: on the GPU's input to it, and on the reference's own.
    """
    reference = _TwoSequences(model, len(tokens))
    state = SequenceState(model.checkpoint.config, len(tokens))
    parts: list[tuple[str, Callable[[Floats], Floats]]] = []
    for layer, recurrent in enumerate(reference.config.recurrent):
        mixer = "delta net" if recurrent else "attention"
        parts.append((f"layer {layer}'s {mixer}", partial(reference.mixer, state, 0, layer)))
        parts.append((f"layer {layer}'s feed-forward", partial(reference.feed_forward, layer)))

    on_gpu = trace.hidden_states
    residual = reference.embed(tokens)
    errors = _errors("the embedding", on_gpu[0], residual, on_gpu[0])
    for index, (name, run_part) in enumerate(parts):
        progress("checking each layer", index / len(parts))
        want, added = np.split(run_part(np.concatenate([on_gpu[index], residual])), 2)
        errors += _errors(name, on_gpu[index + 1] - on_gpu[index], want, on_gpu[index])
        residual = residual + added
    want, logits = np.split(reference.head(np.concatenate([on_gpu[-1], residual])), 2)
    return logits, errors + _errors("the head", trace.logits, want, trace.logits)


@np.errstate(all="ignore")
def check(model: Model, progress: Progress = ignore) -> Report:
    """Compares the logits, and each half of each layer alone, on an engine of its own."""
    tokens = model.tokenizer.encode(CHECK_TEXT)[:CHECK_TOKENS]
    layers = len(model.checkpoint.config.recurrent)
    everywhere = HiddenStates(tuple(range(2 * layers + 1)), len(tokens))
    need = ContextNeed.exactly(2 * len(tokens))
    with closing(model.loader.load_gpu_engine(need, progress, hidden_states=everywhere)) as engine:
        trace = _trace(engine, tokens)
    want, errors = _run_reference(model, tokens, trace, progress)
    for path, finds_argmax in zip(PATHS, trace.finds_argmax, strict=True):
        errors.append(PartError("the sampler", path, float(not finds_argmax)))
    largest = max(errors, key=lambda part: part.error)
    first_off = next((part for part in errors if not part.passed), None)
    return Report(compare(trace.logits, want), first_off or largest)


def run(given: Json, console: Console) -> None:
    settings = read_settings(given)
    if gpu_index(settings.device) is None:
        raise UsageError("check compares a GPU with the CPU; use --device cuda")
    with open_model(given, settings, console) as model:
        report = check(model, console.progress)
    console.end_line()
    logits, worst = report.logits, report.worst
    output.write(
        f"top-1 agreement: {logits.agreement:.1%} of {logits.positions} positions\n"
        f"KL divergence: {logits.divergence:.6f}\n"
        f"{'largest error' if worst.passed else 'off'}: "
        f"{worst.part}, by {worst.error:.1%} when {worst.path}\n"
        f"{'pass' if report.passed else 'fail'}\n"
    )
    if not report.passed:
        raise BonsaiError(
            "the GPU disagrees with the reference on this file; "
            "do not trust its answers, and report it"
        )
