"""The GPU engine: owns the memory, and keeps steps queued ahead of the reader."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bonsai_run import gpu_abi as abi
from bonsai_run import gpu_fit as budget
from bonsai_run.engine import LogitsSink, Progress, Until, ignore, never
from bonsai_run.errors import NON_FINITE, BonsaiError
from bonsai_run.gpu_plan import Plan, encode
from bonsai_run.gpu_prefill import Launch, Prefill
from bonsai_run.gpu_weights import upload
from bonsai_run.sampling import GREEDY, Sampling

if TYPE_CHECKING:
    from bonsai_run.gpu_driver import Device

AHEAD = 4  # steps queued while the host handles a token
SAMPLE_SHARED_BYTES = 8192


class GpuEngine:
    """`mega` runs a step as one cooperative kernel; otherwise a graph runs it as a kernel per phase."""

    def __init__(
        self, device: "Device", plan: Plan, mega: bool, progress: Progress = ignore, timed: bool = False
    ) -> None:
        self.device, self.plan, self.mega, self.name = device, plan, mega, "mega" if mega else "graph"
        self.geometry = budget.fit_geometry(plan, device.card)
        self.address: dict[str, int] = {}
        self.context = self.position = 0
        self.kernel = cache(device.kernel)
        self._owned, self._owned_by_context = ExitStack(), ExitStack()
        device.enter()
        self.stream = self._own(self._owned, device.stream())
        try:
            self._events = [self._own(self._owned, device.event()) for _ in range(AHEAD)]
            self._kernel = self.kernel("timeline.run_phases" if timed else "decode.run_phases")
            sizes = budget.working_sizes(plan, self.geometry) | budget.batch_sizes(plan)
            sizes |= {"timeline": 8 * abi.MARKS * self.geometry.blocks * len(plan.ops)} if timed else {}
            device.zero(*self._allocate(self._owned, sizes), self.stream)
            self.write("rope_turns", plan.config.rope_turns())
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
        self.after_batch: Callable[[], None] = ignore  # for a drafter, whose taps the batch after next overwrites
        if context > self.context:
            self.context = 0
            self._owned_by_context.close()
            self._start, _ = self._allocate(self._owned_by_context, budget.sequence_sizes(self.plan, context))
            mailbox = self._own(self._owned_by_context, self.device.allocate_pinned(4 * (context + 1)))
            self._mailbox, self.address["mailbox"] = mailbox.view(np.int32), mailbox.ctypes.data
            self._phases = encode(self.plan.ops, self.geometry.blocks, self.address)
            self.upload_phases("phases", self._phases)
            self._step = cache(lambda: self.program(range(len(self._phases))))
            self.prefill = lru_cache(4)(self._make_prefill)
            self.context = context
        if size := budget.lay_out(self.plan.recurrent)[1]:
            self.device.zero(self._start, size, self.stream)
        self.seek(0)

    def upload_phases(self, buffer: str, phases: list[Any]) -> int:
        table = np.frombuffer(b"".join(map(bytes, phases)), np.uint8)
        address, _ = self._allocate(self._owned_by_context, {buffer: table.size})
        self.write(buffer, table)
        return address

    def seek(self, position: int) -> None:
        self.position = position
        self.write("control", np.array([position], np.int32), abi.Control.position.offset)

    def step_argument(self, **fields: int) -> Any:
        plan = self.plan
        known = vars(plan.config) | vars(self.geometry) | self.address | fields
        known |= {"layout": plan.layout, "context": self.context, "rope_gain": plan.config.rope_gain}
        known |= {
            "key_type": plan.cache[0],
            "value_type": plan.cache[1],
            "tap_stride": len(plan.taps) * plan.config.hidden,
        }
        return abi.Step(**{name: known[name] for name, _ in abi.Step._fields_ if name in known})

    def program(self, span: range) -> Callable[[], None]:
        """A function that queues these phases of a decode step."""
        device, geometry = self.device, self.geometry
        launch = partial(device.launch, self._kernel, geometry.blocks, abi.BLOCK_THREADS, geometry.shared_bytes)
        if self.mega:
            return partial(launch, self.step_argument(first=span.start, last=span.stop), self.stream, cooperative=True)

        def launch_each() -> None:
            for index in span:
                launch(self.step_argument(first=index, last=index + 1), self.stream, early=index > span.start)

        graph = self._own(self._owned_by_context, device.capture(self.stream, launch_each))
        return partial(device.replay, graph, self.stream)

    def _make_prefill(self, tokens: int) -> Prefill:
        return Prefill(self.plan, self.device.card, self.step_argument(), self._phases, self.address, tokens)

    def launch(self, launches: Sequence[Launch]) -> None:
        for job in launches:
            if job.clears:
                self.device.zero(*job.clears, self.stream)
            shape = (job.blocks, job.threads, job.shared_bytes)
            self.device.launch(self.kernel(job.kernel), *shape, job.argument, self.stream, cooperative=job.cooperative)

    def sampler(self, sampling: Sampling, logits: int, offset: int = 0, rows: int = 1, stride: int = 0) -> Launch:
        """Draws the token at the position plus `offset`. Rows with a stride are checks, and change no token."""
        vocabulary = self.plan.config.vocabulary
        known = vars(sampling) | self.address | {"vocabulary": vocabulary, "top_k": sampling.kept(vocabulary)}
        known |= {
            "first_logits": logits,
            "offset": offset,
            "stride": stride,
            "picks": known["picks" if stride else "tokens"],
        }
        job = abi.Sample(**{name: known[name] for name, _ in abi.Sample._fields_})
        return Launch("decode.sample", rows, abi.SAMPLE_THREADS, SAMPLE_SHARED_BYTES, job)

    def collect(self, count: int) -> list[int]:
        """Waits for the draws after the position; -1 stands for logits that were not finite."""
        self.device.synchronize(self.stream)
        tokens: list[int] = self._mailbox[self.position + 1 : self.position + 1 + count].tolist()
        return tokens

    def _report_logits(self, buffer: str, rows: int, on_logits: LogitsSink) -> None:
        padded = self.read(buffer, np.float32, rows * self.plan.handoffs["logits"] // 4).reshape(rows, -1)
        if not np.isfinite(logits := padded[:, : self.plan.config.vocabulary]).all():
            raise BonsaiError(NON_FINITE)
        on_logits(logits)

    def _read_batches(self, tokens: int, on_logits: LogitsSink | None, progress: Progress) -> int:
        """Returns the address of the last token's logits."""
        for done in range(0, tokens, abi.BATCH):
            self.device.synchronize(self.stream)  # a short queue keeps Ctrl-C quick
            progress("reading the prompt", done / tokens)
            size = min(abi.BATCH, tokens - done)
            prefill = self.prefill(size)
            self.launch(prefill.body)
            for first in range(0 if on_logits else size - (done + size == tokens), size, abi.FEW_TOKENS):
                rows = min(abi.FEW_TOKENS, size - first)
                self.launch(prefill.head(first, rows))
                if on_logits:
                    self._report_logits("wide", rows, on_logits)
            self.seek(self.position + size)
            if done + size < tokens:
                self.after_batch()
        return self.address["wide"] + (rows - 1) * self.plan.handoffs["logits"]

    def _queue_step(self, on_logits: LogitsSink | None) -> None:
        self._step()()
        self.position += 1
        if on_logits:
            self._report_logits("logits", 1, on_logits)

    def run(
        self,
        prompt: Sequence[int],
        count: int,
        sampling: Sampling = GREEDY,
        on_logits: LogitsSink | None = None,
        progress: Progress = ignore,
        until: Until = never,
    ) -> Generator[int, None, None]:
        first = self.position + len(prompt)  # where the first new token goes
        if first + max(count - 1, 0) > self.context:
            raise ValueError("the sequence would outgrow its context")
        self.device.enter()
        self.write("tokens", np.array(prompt, np.int32), 4 * self.position)
        sample = [] if sampling.is_argmax else [self.sampler(sampling, self.address["logits"])]
        if len(prompt) > 1:
            self.launch([self.sampler(sampling, self._read_batches(len(prompt), on_logits, progress))])
        else:
            self._queue_step(on_logits)
            self.launch(sample)
        self.device.record(self._events[first % AHEAD], self.stream)

        index, end = first, first + count
        while index < end:
            while self.position < min(index + (1 if on_logits else AHEAD), end) - 1:
                self._queue_step(on_logits)
                self.launch(sample)
                self.device.record(self._events[self.position % AHEAD], self.stream)
            self.device.wait(self._events[index % AHEAD])
            if (token := int(self._mailbox[index])) < 0:
                raise BonsaiError(NON_FINITE)
            yield token
            index += 1
            if self.position + 1 < end and until():
                end = self.position + 1
        self.device.synchronize(self.stream)
