"""Tests a card on the bundled demo, once for each card, driver and build.

Each kind of step must give the reference's logits. `docs/formats.md` describes the record.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bonsai_run import __version__, system
from bonsai_run.cpu.engine import CpuEngine
from bonsai_run.engine import STEP_ROWS, Engine
from bonsai_run.errors import BonsaiError, GpuFaultError, LoadWarning, NotFiniteError, warn
from bonsai_run.files.checkpoint import Checkpoint, open_checkpoint
from bonsai_run.files.packs import Floats
from bonsai_run.gpu.engine import GpuEngine
from bonsai_run.gpu.plan import Plan
from bonsai_run.scheduler.scheduler import Scheduler
from bonsai_run.scheduler.task import FixedLength, Task

if TYPE_CHECKING:
    from bonsai_run.gpu.driver import Device

VERSION = 1
_TOKENS = list(b"Tree")  # The demo has a token for each byte.
_MAX_ERROR = 0.05  # Rounding leaves a position's logits off by under half of this.


class StepPath(StrEnum):
    """The ways in which the GPU runs tokens. Each value is the name that a user is told."""

    PREFILL = "prefill"
    MEGA = "the megakernel"
    GRAPH = "the graph"
    ROWS = "steps of several rows"
    WIDE = "wide steps"


_ROWS_OF = {StepPath.ROWS: 2, StepPath.WIDE: STEP_ROWS + 1}


def _run_tokens(engine: Engine[Any], path: StepPath) -> tuple[Floats, bool]:
    """Returns logits as [row, position, token], and whether each sampled token was the argmax."""
    scheduler = Scheduler.for_engine(engine)
    prompts = [_TOKENS] if path is StepPath.PREFILL else [[token] for token in _TOKENS]
    logits: list[list[Floats]] = [[] for _ in range(_ROWS_OF.get(path, 1))]
    finds_argmax = True
    with ExitStack() as stack:
        opened = (closing(engine.open_sequence(len(_TOKENS))) for _ in logits)
        sequences = [stack.enter_context(sequence) for sequence in opened]
        for prompt in prompts:
            decodes = path is not StepPath.PREFILL
            tasks = [
                Task(prompt, FixedLength(1), sequence=one, decodes=decodes, on_logits=row.append)
                for one, row in zip(sequences, logits, strict=True)
            ]
            sampled = scheduler.run(*tasks)
            finds_argmax &= sampled == [[row[-1][-1].argmax()] for row in logits]
    return np.stack([np.concatenate(row) for row in logits]), finds_argmax


class SelfTest:
    """Knows which paths are right on a device. It runs those that no record covers yet.

    Adapters run more code, so a test `with_adapter` has its own record.
    """

    def __init__(self, device: "Device", with_adapter: bool = False) -> None:
        self._device = device
        self._with_adapter = with_adapter
        identity = json.dumps([__version__, system.driver_stamp(), device.identity, with_adapter])
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self._file_name = f"self-test-{VERSION}-{digest}.json"
        self._verdicts = self._read_record()

    def _record_files(self) -> Iterator[Path]:
        for find_folder in (system.cache_folder, system.temporary_cache_folder):
            with suppress(OSError, BonsaiError):
                yield find_folder() / self._file_name

    def _read_record(self) -> dict[StepPath, bool]:
        for file in self._record_files():
            with suppress(OSError, ValueError, AttributeError):
                record = json.loads(file.read_bytes())
                return {StepPath[name]: verdict is True for name, verdict in record.items()}
        return {}

    def _write_record(self) -> None:
        record = {path.name: verdict for path, verdict in self._verdicts.items()}
        for file in self._record_files():
            with suppress(OSError):
                file.parent.mkdir(parents=True, exist_ok=True)
                with system.replacing(file) as temporary:
                    temporary.write_text(json.dumps(record), "ascii")
                return

    @cached_property
    def _demo(self) -> Checkpoint:
        demo = open_checkpoint(system.DEMO)
        if not self._with_adapter:
            return demo
        from bonsai_run.files.adapter import with_pairs
        from bonsai_run.files.synth_adapter import RandomAdapter

        adapter = RandomAdapter(demo.config, rank=2, targets=r"^blk\.1\.", strength=0.15)
        return with_pairs(demo, [adapter.pairs()])

    @cached_property
    def _reference_logits(self) -> Floats:
        return _run_tokens(CpuEngine(self._demo), StepPath.PREFILL)[0]

    def _gives_right_logits(self, engine: GpuEngine, path: StepPath) -> bool:
        try:
            logits, finds_argmax = _run_tokens(engine, path)
        except NotFiniteError:
            return False
        want = self._reference_logits
        errors = np.linalg.norm(logits - want, axis=-1) / np.linalg.norm(want, axis=-1)
        return finds_argmax and bool((errors < _MAX_ERROR).all())

    def _run(self, path: StepPath) -> bool | None:
        """Returns whether a path is right, or None if it cannot be run now."""
        rows = _ROWS_OF.get(path, 1)
        engine = GpuEngine(
            self._device,
            Plan(self._demo),
            mega=path is StepPath.MEGA,
            multi_row=path is StepPath.ROWS,
            times_steps=False,
        )
        with closing(engine):
            if engine.reserve_batch(rows) < rows:
                return None
            is_right = self._gives_right_logits(engine, path)
            if is_right and path is StepPath.WIDE:  # It has a second kernel for attention.
                engine.always_shares_keys = True
                return self._gives_right_logits(engine, path)
            return is_right

    def _report(self, path: StepPath) -> str:
        return (
            f"this card failed its self-test in {path}; please report that, with "
            f'"{self._device.description}, bonsai-run {__version__}"'
        )

    def passes(self, path: StepPath) -> bool:
        """Returns whether a path may be used, and warns if it is wrong."""
        if os.environ.get("BONSAI_SELF_TEST") == "off":
            return True
        if path not in self._verdicts:
            try:
                with np.errstate(all="ignore"):
                    verdict = self._run(path)
            except GpuFaultError as error:  # This process has lost the GPU.
                self._verdicts[path] = False
                self._write_record()
                raise GpuFaultError(f"{self._report(path)}; the next run avoids it") from error
            if verdict is None:
                return False
            self._verdicts[path] = verdict
            self._write_record()
        return self._verdicts[path]

    def _is_wrong(self, path: StepPath) -> bool:
        return self._verdicts.get(path) is False

    def first_right(self, *paths: StepPath) -> StepPath:
        """Returns the first of these paths that is right, or refuses the card."""
        for path in paths:
            if self.passes(path):
                if path is not paths[0]:
                    warn(f"using {path}, because {self._report(paths[0])}", LoadWarning)
                return path
        raise BonsaiError(f"{self._report(paths[0])}; `device=cpu` is right, but slow")

    def allows(self, path: StepPath) -> bool:
        """Returns whether a path that runs can do without is right, and warns if it is wrong."""
        is_right = self.passes(path)
        if self._is_wrong(path):
            warn(f"running more slowly, because {self._report(path)}", LoadWarning)
        return is_right
