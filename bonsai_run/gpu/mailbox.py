"""Pinned memory between the host and the sampler: masks go one way, and tokens and logprobs the other."""

from ctypes import addressof, sizeof
from functools import cached_property
from itertools import cycle
from typing import Any, TypeVar

import numpy as np

from bonsai_run.files.packs import Floats
from bonsai_run.gpu import abi, encode
from bonsai_run.gpu.memory import Stream
from bonsai_run.options.sampling import Logprobs, Mask, Sampled, SampleParams

T = TypeVar("T")
_MAILBOX_BYTES = abi.WIDE_ROWS * (4 + sizeof(abi.Logprobs))


def in_tables(rows: list[T]) -> list[list[T]]:
    return [rows[first : first + abi.STEP_ROWS] for first in range(0, len(rows), abi.STEP_ROWS)]


class Mailbox:
    """Where the device leaves what one step has sampled."""

    def __init__(self, stream: Stream, memory: np.ndarray) -> None:
        self._stream = stream
        self._event = stream.own(stream.device.event())
        self._tokens = memory[: 4 * abi.WIDE_ROWS].view(np.int32)
        self._logprobs = (abi.Logprobs * abi.WIDE_ROWS).from_buffer(memory, 4 * abi.WIDE_ROWS)
        self.tokens_address = memory.ctypes.data
        self.logprobs_address = addressof(self._logprobs)

    def expect(self) -> None:
        """Call it behind the launch that samples."""
        self._stream.device.record(self._event, self._stream.handle)

    def _ranked(self, index: int, count: int | None) -> Logprobs:
        if count is None:
            return ()
        pairs = zip(self._logprobs[index].tokens[: 1 + count], self._logprobs[index].values, strict=False)
        return tuple(pair for pair in pairs if pair[0] != abi.NO_TOKEN)

    def collect(self, params: list[SampleParams], logits: list[Floats | None]) -> list[Sampled]:
        self._stream.device.enter()
        self._stream.device.wait(self._event)
        tokens = self._tokens[: len(params)].tolist()
        return [Sampled(tokens[i], logits[i], self._ranked(i, own.logprobs)) for i, own in enumerate(params)]


class Mailboxes:
    """One for each of `count` tickets."""

    def __init__(self, stream: Stream, vocabulary: int, count: int) -> None:
        self._stream = stream
        self._vocabulary = vocabulary
        memory = stream.own(stream.device.allocate_pinned(count * _MAILBOX_BYTES))
        self.take = cycle([Mailbox(stream, own) for own in memory.reshape(count, -1)]).__next__

    @cached_property
    def _masks(self) -> np.ndarray:
        """One set is enough, because a masked row waits for all the steps before it."""
        size = 4 * abi.WIDE_ROWS * abi.ceil_div(self._vocabulary, 32)
        masks: np.ndarray = self._stream.own(self._stream.device.allocate_pinned(size))
        return masks.view(np.uint32).reshape(abi.WIDE_ROWS, -1)

    def fill_masks(self, masks: list[Mask | None]) -> None:
        for index, mask in enumerate(masks):
            if mask is not None:
                self._masks[index] = mask

    def tables(self, mailbox: Mailbox, rows: list[Any], params: list[SampleParams]) -> list[Any]:
        """For these `abi.Row`s."""
        tables = []
        for first in range(0, len(rows), abi.STEP_ROWS):
            own = params[first : first + abi.STEP_ROWS]
            encoded = tuple(encode.sample_params(one, self._vocabulary) for one in own)
            table = encode.table(rows[first : first + abi.STEP_ROWS], encoded, mailbox.tokens_address + 4 * first)
            table.logprobs = mailbox.logprobs_address + first * sizeof(abi.Logprobs)
            if masked := sum(1 << index for index, one in enumerate(own) if one.is_masked):
                table.masked = masked
                table.masks = self._masks[first].ctypes.data
            tables.append(table)
        return tables
