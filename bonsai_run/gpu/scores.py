"""Scores given tokens after a prefill pass. Only the wanted values come back to the host."""

from ctypes import sizeof
from itertools import accumulate, chain

import numpy as np

from bonsai_run.engine import ScoreQuery, Scores
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Launch
from bonsai_run.gpu.memory import Stream
from bonsai_run.gpu.prefill import Passes

_REPORT_WORDS = sizeof(abi.LogprobReport) // 4
_LEAST_WORDS = 1 << 17  # This holds a long pass with a target for each token.


class ScoreBoard:
    """The pinned memory through which one pending pass's targets go out and its scores come in."""

    def __init__(self, stream: Stream, vocabulary: int) -> None:
        self._stream = stream
        self._vocabulary = vocabulary
        self._memory = np.zeros(0, np.uint8)
        self._queries: list[ScoreQuery] = []

    def _carve(self, *counts: int) -> list[np.ndarray]:
        """Returns arrays of that many words each."""
        if len(self._memory) < 4 * sum(counts):
            if len(self._memory):
                self._stream.synchronize()
                self._stream.release(self._memory)
            self._memory = self._stream.allocate_pinned(4 * max(_LEAST_WORDS, 2 * sum(counts)))
        return np.split(self._memory.view(np.int32), list(accumulate(counts)))[:-1]

    def queue(self, passes: Passes, queries: list[tuple[int, ScoreQuery]]) -> None:
        """Queues the scoring of the last pass. Each query comes with its chunk's first token."""
        self._queries = [query for _, query in queries]
        by_row = [targets for query in self._queries for targets in query.targets]
        rows, target_count = len(by_row), sum(map(len, by_row))
        listed, starts, targets, logprobs, reports = self._carve(
            rows, rows + 1, target_count, target_count, rows * _REPORT_WORDS
        )
        firsts = ((start + query.first, len(query.targets)) for start, query in queries)
        listed[:] = [token for first, count in firsts for token in range(first, first + count)]
        starts[:] = list(accumulate(map(len, by_row), initial=0))
        targets[:] = list(chain.from_iterable(by_row))
        self._logprobs = logprobs.view(np.float32)
        self._reports = reports.reshape(rows, 2, abi.LOGPROB_PLACES)

        args = abi.ScoreArgs(
            logits=passes.logits,
            vocabulary=self._vocabulary,
            likeliest=max(query.likeliest for query in self._queries),
            targets=targets.ctypes.data,
            logprobs=logprobs.ctypes.data,
        )
        for first in range(0, rows, abi.FEW_TOKENS):
            count = min(abi.FEW_TOKENS, rows - first)
            args.starts = starts[first:].ctypes.data
            args.reports = self._reports[first:].ctypes.data
            shape = (count, abi.SAMPLE_THREADS, abi.SAMPLE_SHARED_BYTES)
            head = passes.listed_head(listed[first:].ctypes.data, count)
            self._stream.launch(*head, Launch("decode.score", *shape, args))

    def deliver(self) -> None:
        """Gives each query its scores, once the pass has ended."""
        logprobs = iter(self._logprobs.tolist())
        row = 0
        for query in self._queries:
            reports = self._reports[row : row + len(query.targets), :, : query.likeliest]
            row += len(query.targets)
            tokens = reports[:, 0].tolist()
            values = reports[:, 1].view(np.float32).tolist()
            for targets, *likeliest in zip(query.targets, tokens, values, strict=True):
                of_targets = tuple([next(logprobs) for _ in targets])
                query.results.append(Scores(of_targets, tuple(zip(*likeliest, strict=True))))
