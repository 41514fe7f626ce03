"""The pinned memory through which masks go to the sampler, and tokens and logprobs come back."""

from ctypes import addressof, sizeof
from functools import cached_property
from itertools import cycle
from typing import Any, TypeVar

import numpy as np

from bonsai_run.engine import Mask, Sampled, SampleParams, TokenLogprobs
from bonsai_run.files.packs import Floats
from bonsai_run.gpu import abi, encode
from bonsai_run.gpu.memory import Stream

T = TypeVar("T")
_MAILBOX_BYTES = abi.WIDE_ROWS * (4 + sizeof(abi.LogprobReport))


def in_tables(rows: list[T]) -> list[list[T]]:
    """Cuts a list into groups of as many rows as one step table holds."""
    return [rows[first : first + abi.STEP_ROWS] for first in range(0, len(rows), abi.STEP_ROWS)]


class Mailbox:
    """The place where the device leaves what one step has sampled."""

    def __init__(self, stream: Stream, memory: np.ndarray) -> None:
        self._stream = stream
        self._event = stream.adopt(stream.device.event())
        self._tokens = memory[: 4 * abi.WIDE_ROWS].view(np.int32)
        self._logprobs = (abi.LogprobReport * abi.WIDE_ROWS).from_buffer(memory, 4 * abi.WIDE_ROWS)
        self.tokens_address = memory.ctypes.data
        self.logprobs_address = addressof(self._logprobs)

    def expect(self) -> None:
        """Marks the mailbox as full once the stream gets here, behind the sampler's launch."""
        self._stream.device.record(self._event, self._stream.handle)

    def _ranked(self, index: int, count: int | None) -> TokenLogprobs:
        if count is None:
            return ()
        report = self._logprobs[index]
        pairs = zip(report.tokens[: 1 + count], report.values, strict=False)
        return tuple(pair for pair in pairs if pair[0] != abi.NO_TOKEN)

    def collect(self, params: list[SampleParams], logits: list[Floats | None]) -> list[Sampled]:
        self._stream.device.enter()
        self._stream.device.wait(self._event)
        tokens = self._tokens[: len(params)].tolist()
        return [
            Sampled(tokens[i], logits[i], self._ranked(i, row.logprobs))
            for i, row in enumerate(params)
        ]


class Mailboxes:
    """A mailbox for each of `count` pending steps. `take` hands them out in turn."""

    def __init__(self, stream: Stream, vocabulary: int, count: int) -> None:
        self._stream = stream
        self._vocabulary = vocabulary
        memory = stream.allocate_pinned(count * _MAILBOX_BYTES)
        self.take = cycle([Mailbox(stream, part) for part in memory.reshape(count, -1)]).__next__

    @cached_property
    def _masks(self) -> np.ndarray:
        """A mask for each row. One set is enough, since a masked step waits for all before it."""
        size = 4 * abi.WIDE_ROWS * abi.ceil_div(self._vocabulary, 32)
        masks = self._stream.allocate_pinned(size)
        return masks.view(np.uint32).reshape(abi.WIDE_ROWS, -1)

    def fill_masks(self, masks: list[Mask | None]) -> None:
        for index, mask in enumerate(masks):
            if mask is not None:
                self._masks[index] = mask

    def tables(self, mailbox: Mailbox, rows: list[Any], params: list[SampleParams]) -> list[Any]:
        """Returns the step tables for these `abi.Row`s, which send their results to the mailbox."""
        tables = []
        for first in range(0, len(rows), abi.STEP_ROWS):
            span = slice(first, first + abi.STEP_ROWS)
            encoded = tuple(encode.row_params(row, self._vocabulary) for row in params[span])
            table = encode.table(rows[span], encoded, mailbox.tokens_address + 4 * first)
            table.logprobs = mailbox.logprobs_address + first * sizeof(abi.LogprobReport)
            table.masked = sum(
                1 << index for index, row in enumerate(params[span]) if row.is_masked
            )
            if table.masked:
                table.masks = self._masks[first].ctypes.data
            tables.append(table)
        return tables
