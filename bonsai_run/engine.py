"""What the CPU and GPU engines have in common."""

from collections.abc import Callable, Generator, Sequence
from typing import Protocol

import numpy as np

from bonsai_run.file_packs import Floats
from bonsai_run.sampling import GREEDY, Sampling

LogitsSink = Callable[[Floats], None]  # takes [positions, vocabulary]
Progress = Callable[[str, float], None]  # takes what is going on and the share of it done
Until = Callable[[], bool]


def never() -> bool:
    return False


def ignore(*_: object) -> None:
    pass


class Engine(Protocol):
    """Holds one sequence."""

    name: str

    def reset(self, context: int) -> None:
        """Starts an empty sequence with room for `context` tokens."""

    def run(
        self,
        prompt: Sequence[int],
        count: int,
        sampling: Sampling = GREEDY,
        on_logits: LogitsSink | None = None,
        progress: Progress = ignore,
        until: Until = never,
    ) -> Generator[int, None, None]:
        """Appends `prompt`, then yields `count` tokens. The last of them is not appended.

        Once `until` holds, it ends early, after the tokens that are already under way.
        An engine may run ahead of its reader, so only `reset` may follow a run that was abandoned.
        """

    def close(self) -> None: ...


def logits_of(engine: Engine, tokens: Sequence[int], batched: int | None = None, progress: Progress = ignore) -> Floats:
    """A row for each token of a new sequence. Those after the first `batched` go in one by one, as in decoding."""
    rows: list[Floats] = []
    first = len(tokens) if batched is None else max(1, batched)
    engine.reset(len(tokens))
    for part in (tokens[:first], *([token] for token in tokens[first:])):
        list(engine.run(part, 0, on_logits=rows.append, progress=progress))
    return np.concatenate(rows)
