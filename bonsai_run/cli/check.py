"""`check`: measures how close the GPU is to the reference, in its logits and in each layer."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bonsai_run.cli import output
from bonsai_run.cli.console import Console
from bonsai_run.cli.loading import open_model, read_settings
from bonsai_run.cpu.reference import Reference, SequenceState, hadamard
from bonsai_run.engine import ContextNeed, Progress, ignore
from bonsai_run.errors import BonsaiError, Json, NotFiniteError, UsageError
from bonsai_run.files.packs import Floats
from bonsai_run.gpu import abi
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
# What rounding costs depends on the model, so the reference measures that on the same tokens. The
# GPU may err this many times as much, and a little more for the roundings that are not imitated.
_ROUNDING_FACTOR = 2.5
_PART_ALLOWANCE = 0.015
_DIVERGENCE_ALLOWANCE = 0.002


def log_softmax(logits: Floats) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


class Comparison(NamedTuple):
    positions: int
    agreement: float
    divergence: float  # mean KL divergence, in nats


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
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


class Report(NamedTuple):
    logits: Comparison
    max_divergence: float
    worst: PartError  # The first part that is off, or else the one that is nearest its limit.

    @property
    def passed(self) -> bool:
        return self.logits.divergence <= self.max_divergence and self.worst.passed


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


def _to_int8(x: Floats) -> Floats:
    groups = x.reshape(-1, abi.GROUP)
    scales = np.abs(groups).max(axis=1, keepdims=True) / 127 + np.float32(1e-30)
    return np.asarray(np.rint(groups / scales) * scales).reshape(x.shape)


class _FourSequences(Reference):
    """Runs four sequences, stacked on each other, so that each weight is decoded only once.

    The last two round each matmul's input to int8, as the GPU does.
    """

    def __init__(self, model: Model, tokens: int) -> None:
        super().__init__(model.checkpoint, model.loader.kv)
        self._others = [SequenceState(self.config, tokens) for _ in range(3)]

    def _quarters(self, state: SequenceState, inputs: tuple[Floats, ...]) -> Any:
        """Yields each sequence's state, followed by its quarter of each input."""
        return zip((state, *self._others), *(np.split(x, 4) for x in inputs), strict=True)

    def project(self, x: Floats, name: str) -> Floats:
        exact, to_round = np.split(x, 2)
        rotation = self.checkpoint.rotation
        if name in rotation.names:  # The GPU rounds after the rotation, which is its own inverse.
            signs = rotation.signs[x.shape[1]]
            rounded = _to_int8(hadamard(to_round * signs, rotation.block))
            rounded = hadamard(rounded, rotation.block) * signs
        else:
            rounded = _to_int8(to_round)
        return super().project(np.concatenate([exact, rounded]), name)

    def attention(self, state: SequenceState, start: int, layer: int, *inputs: Floats) -> Floats:
        parts = self._quarters(state, inputs)
        return np.vstack([Reference.attention(self, one, start, layer, *x) for one, *x in parts])

    def delta_net(self, state: SequenceState, layer: int, *inputs: Floats) -> Floats:
        parts = self._quarters(state, inputs)
        return np.vstack([Reference.delta_net(self, one, layer, *x) for one, *x in parts])


def _errors(
    part: str, got: Floats, want: Floats, rounded: Floats, residual: Floats
) -> list[PartError]:
    """Returns a part's mean error on each path, with the limit that its rounding earns it."""
    # A part may add nothing, so the residual's size sets a floor.
    size = np.linalg.norm(want, axis=1) + 1e-4 * np.linalg.norm(residual, axis=1)
    third = len(got) // 3

    def by_path(result: Floats) -> list[float]:
        errors = np.linalg.norm(result - want, axis=1) / size
        return [float(part.mean()) for part in np.split(errors, [third, 2 * third])]

    limit = _PART_ALLOWANCE + _ROUNDING_FACTOR * max(by_path(rounded))
    return [PartError(part, *each, limit) for each in zip(PATHS, by_path(got), strict=True)]


def _run_reference(
    model: Model, tokens: list[int], trace: _Trace, progress: Progress
) -> tuple[Floats, Floats, list[PartError]]:
    """Returns the reference's own logits, exact and rounded, and the GPU's error in each part.

    Each part runs on the GPU's input to it and on the reference's own, exactly and with rounding.
    """
    reference = _FourSequences(model, len(tokens))
    state = SequenceState(model.checkpoint.config, len(tokens))
    parts: list[tuple[str, Callable[[Floats], Floats]]] = []
    for layer, recurrent in enumerate(reference.config.recurrent):
        mixer = "delta net" if recurrent else "attention"
        parts.append((f"layer {layer}'s {mixer}", partial(reference.mixer, state, 0, layer)))
        parts.append((f"layer {layer}'s feed-forward", partial(reference.feed_forward, layer)))

    on_gpu = trace.hidden_states
    exact = rounded = reference.embed(tokens)
    errors = _errors("the embedding", on_gpu[0], exact, exact, on_gpu[0])
    for index, (name, run_part) in enumerate(parts):
        progress("checking each layer", index / len(parts))
        before = on_gpu[index]
        results = run_part(np.concatenate([before, exact, before, rounded]))
        want, added_exactly, want_rounded, added_rounded = np.split(results, 4)
        errors += _errors(name, on_gpu[index + 1] - before, want, want_rounded, before)
        exact = exact + added_exactly
        rounded = rounded + added_rounded
    results = reference.head(np.concatenate([on_gpu[-1], exact, on_gpu[-1], rounded]))
    want, exact_logits, want_rounded, rounded_logits = np.split(results, 4)
    errors += _errors("the head", trace.logits, want, want_rounded, trace.logits)
    return exact_logits, rounded_logits, errors


@np.errstate(all="ignore")
def check(model: Model, progress: Progress = ignore) -> Report:
    """Compares the logits, and each half of each layer alone, on an engine of its own."""
    tokens = model.tokenizer.encode(CHECK_TEXT)[:CHECK_TOKENS]
    layers = len(model.checkpoint.config.recurrent)
    everywhere = HiddenStates(tuple(range(2 * layers + 1)), len(tokens))
    need = ContextNeed.exactly(2 * len(tokens))
    with closing(model.loader.load_gpu_engine(need, progress, hidden_states=everywhere)) as engine:
        trace = _trace(engine, tokens)
    want, rounded, errors = _run_reference(model, tokens, trace, progress)
    for path, finds_argmax in zip(PATHS, trace.finds_argmax, strict=True):
        errors.append(PartError("the sampler", path, float(not finds_argmax), 0.5))
    largest = max(errors, key=lambda part: part.error / part.limit)
    first_off = next((part for part in errors if not part.passed), None)
    # A divergence grows with the square of the logits' error.
    max_divergence = _DIVERGENCE_ALLOWANCE + _ROUNDING_FACTOR**2 * compare(rounded, want).divergence
    return Report(compare(trace.logits, want), max_divergence, first_off or largest)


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
        f"allowed by this model's rounding: {report.max_divergence:.6f}, "
        f"and {worst.limit:.1%} in the next line\n"
        f"{'largest error' if worst.passed else 'off'}: "
        f"{worst.part}, by {worst.error:.1%} when {worst.path}\n"
        f"{'pass' if report.passed else 'fail'}\n"
    )
    if not report.passed:
        raise BonsaiError(
            "the GPU disagrees with the reference on this file; "
            "do not trust its answers, and report it"
        )
