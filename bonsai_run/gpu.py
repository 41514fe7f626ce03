"""The GPU engine: owns the memory, and keeps steps queued ahead of the reader."""

import ctypes
import math
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bonsai_run import abi, budget
from bonsai_run.engine import LogitsSink, Progress, ignore
from bonsai_run.errors import NON_FINITE, BonsaiError
from bonsai_run.packs import Floats
from bonsai_run.plan import Op, Plan, encode
from bonsai_run.sampling import GREEDY, Sampling
from bonsai_run.weights import upload

if TYPE_CHECKING:
    from bonsai_run.driver import Device

AHEAD = 4  # steps queued while the host handles a token
_SAMPLE_SHARED_BYTES = 8192


class GpuEngine:
    """`mega` runs a step as one cooperative kernel; otherwise a graph runs it as a kernel per phase."""

    def __init__(
        self, device: "Device", plan: Plan, mega: bool, progress: Progress = ignore, timed: bool = False
    ) -> None:
        self.device, self.plan, self.mega, self.name = device, plan, mega, "mega" if mega else "graph"
        self.geometry = budget.fit_geometry(plan, device.card)
        self.address: dict[str, int] = {}
        self.context = self.position = 0
        self.tune = (0, 0, 0, 0)
        self._owned, self._owned_by_context = ExitStack(), ExitStack()
        device.enter()
        self.stream = self._own(self._owned, device.stream())
        try:
            self._events = [self._own(self._owned, device.event()) for _ in range(AHEAD)]
            self._kernel = device.kernel("timeline" if timed else "decode", "run_phases")
            self._sampler = device.kernel("decode", "sample")
            sizes = budget.working_sizes(plan, self.geometry)
            sizes |= {"timeline": 8 * abi.MARKS * self.geometry.blocks * len(plan.ops)} if timed else {}
            device.zero(*self._allocate(self._owned, sizes), self.stream)
            turns = plan.config.rope_frequencies() / (2 * math.pi) * 2.0**64
            self.write("rope_turns", turns.astype(np.uint64))
            self._allocate(self._owned, budget.weight_sizes(plan))
            upload(device, plan, self.address, self.stream, progress)
        except BaseException:
            self.close()
            raise

    def _own(self, owner: ExitStack, thing: Any) -> Any:
        owner.callback(self.device.free, thing)
        return thing

    def _allocate(self, owner: ExitStack, sizes: dict[str, int]) -> tuple[int, int]:
        size = budget.lay_out(sizes)[1]
        start = self._own(owner, self.device.allocate(size))
        self.address |= budget.lay_out(sizes, start)[0]
        return start, size

    def close(self) -> None:
        self.device.enter()
        self.device.drain(self.stream)
        self._owned_by_context.close()
        self._owned.close()

    def write(self, buffer: str, array: np.ndarray, offset: int = 0) -> None:
        self.device.write(self.address[buffer] + offset, array, self.stream)

    def read(self, buffer: str, dtype: type, count: int) -> np.ndarray:
        return self.device.read(self.address[buffer], np.empty(count, dtype), self.stream)

    def _set(self, field: Any, value: int) -> None:
        self.write("control", np.array([value], np.int32), field.offset)

    def vram_in_use(self) -> int:
        free, total = self.device.memory()
        return total - free

    def fit_context(self, least: int, wanted: int) -> int:
        """As much of `wanted` as VRAM allows, counting what this engine already holds."""
        if wanted <= self.context:
            return wanted
        self.device.enter()
        held = budget.vram_needed(self.plan, self.geometry, self.context) - budget.SLACK_BYTES
        held -= 0 if self.context else budget.lay_out(self.plan.recurrent)[1]
        return budget.fit_context(self.plan, self.geometry, self.device.memory()[0] + held, least, wanted)

    def reset(self, context: int) -> None:
        self.device.enter()
        self.device.synchronize(self.stream)
        if context > self.context:
            self.context = 0
            self._owned_by_context.close()
            self._start, _ = self._allocate(self._owned_by_context, budget.sequence_sizes(self.plan, context))
            mailbox = self._own(self._owned_by_context, self.device.allocate_pinned(4 * (context + 1)))
            self._mailbox, self.address["mailbox"] = mailbox.view(np.int32), mailbox.ctypes.data
            self._step = cache(lambda head: self.program(self.plan.ops if head else self.plan.without_head()))
            self.context = context
        if size := budget.lay_out(self.plan.recurrent)[1]:
            self.device.zero(self._start, size, self.stream)
        self.seek(0)

    def seek(self, position: int) -> None:
        self.position = position
        self._set(abi.Control.position, position)

    def program(self, ops: list[Op], span: range | None = None) -> Callable[[], None]:
        """A function that queues the phases in `span`, by default all."""
        device, geometry, config, span = self.device, self.geometry, self.plan.config, span or range(len(ops))
        phases = np.frombuffer(encode(ops, geometry.blocks, config.value_heads, self.address), np.uint8)
        self._allocate(self._owned_by_context, {"phases": phases.size})
        self.write("phases", phases)
        known = vars(config) | vars(geometry) | self.address
        known |= {"layout": self.plan.layout, "context": self.context, "rope_gain": config.rope_gain}
        known |= {f"tune{i}": v for i, v in enumerate(self.tune)}
        fields = {name: known[name] for name, _ in abi.Step._fields_ if name in known}
        launch = partial(device.launch, self._kernel, geometry.blocks, abi.BLOCK_THREADS, geometry.shared_bytes)
        if self.mega:
            return partial(launch, abi.Step(first=span.start, last=span.stop, **fields), self.stream, cooperative=True)

        def launch_each() -> None:
            for index in span:
                launch(abi.Step(first=index, last=index + 1, **fields), self.stream, early=index > span.start)

        graph = self._own(self._owned_by_context, device.capture(self.stream, launch_each))
        return partial(device.replay, graph, self.stream)

    def sampler(self, sampling: Sampling) -> Callable[[], None]:
        """A function that queues a draw in place of the last step's argmax."""
        if sampling.is_argmax:
            return ignore
        vocabulary = self.plan.config.vocabulary
        known = vars(sampling) | self.address | {"vocabulary": vocabulary, "top_k": sampling.kept(vocabulary)}
        job: ctypes.Structure = abi.Sample(**{name: known[name] for name, _ in abi.Sample._fields_})
        return partial(self.device.launch, self._sampler, 1, abi.SAMPLE_THREADS, _SAMPLE_SHARED_BYTES, job, self.stream)

    def _queue(self, head: bool, on_logits: LogitsSink | None = None, sample: Callable[[], None] = ignore) -> None:
        self._step(head)()
        self.position += 1
        if on_logits:
            logits: Floats = self.read("logits", np.float32, self.plan.config.vocabulary)
            if not np.isfinite(logits).all():
                raise BonsaiError(NON_FINITE)
            on_logits(logits[None])
        sample()
        self.device.record(self._events[self.position % AHEAD], self.stream)

    def run(
        self,
        prompt: Sequence[int],
        count: int,
        sampling: Sampling = GREEDY,
        on_logits: LogitsSink | None = None,
        progress: Progress = ignore,
    ) -> Generator[int, None, None]:
        first = self.position + len(prompt)  # where the first new token goes
        if first + max(count - 1, 0) > self.context:
            raise ValueError("the sequence would outgrow its context")
        self.device.enter()
        self.write("tokens", np.array(prompt, np.int32), 4 * self.position)
        self._set(abi.Control.forced, first)
        for done in range(len(prompt) - bool(count)):
            self.device.wait(self._events[(self.position + 1) % AHEAD])  # a short queue keeps Ctrl-C quick
            progress("reading the prompt", done / len(prompt))
            self._queue(bool(on_logits), on_logits)

        sample, ahead = self.sampler(sampling), 1 if on_logits else AHEAD
        for index in range(first, first + count):
            while self.position < min(index + ahead, first + count) - 1:
                self._queue(True, on_logits, sample)
            self.device.wait(self._events[index % AHEAD])
            if (token := int(self._mailbox[index])) < 0:
                raise BonsaiError(NON_FINITE)
            yield token
        self.device.synchronize(self.stream)
