"""What a caller holds of an answer: one `Generation`, or a `Batch` of them in order."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from bonsai_run.engine import WIDE_ROWS, ignore
from bonsai_run.errors import Json, message_of
from bonsai_run.scheduler.scheduler import Scheduler
from bonsai_run.scheduler.task import Reader
from bonsai_run.text.answer import Answer

_READING_SECONDS = 0.02  # between two steps, once some lines wait
_WINDOW = 1024  # lines of a batch, from the oldest that is unfinished to the newest that has been read


def _of_answer(name: str) -> Any:
    return property(attrgetter(f"answer.{name}"))


class Generation:
    """Iterate over it for the answer's text, piece by piece. It runs while it is read, and dropping it cancels it."""

    prompt_tokens: list[int] = _of_answer("prompt.tokens")
    tokens: list[int] = _of_answer("tokens")
    logprobs: list[Json] | None = _of_answer("logprobs")
    stop_reason: str | None = _of_answer("stop_reason")
    timings: dict[str, float] = _of_answer("timings")

    def __init__(self, answer: Answer, scheduler: Scheduler, reader: Reader) -> None:
        self.answer = answer
        self._scheduler: Scheduler | None = scheduler
        self._reader = reader
        if not answer.is_done:
            scheduler.add(answer, reader)

    def _started(self) -> Answer:
        if not (self._reader.until or self.answer.is_done):
            deque(self, 0)
        return self.answer

    @property
    def text(self) -> str:
        """The answer so far. If it has not been started, this runs it to its end."""
        return self._started().reply.shown

    @property
    def parsed(self) -> Any:
        """With a schema: the answer's value, or an instance of the Pydantic class. Like `text`, it starts the run."""
        return self._started().parsed

    @property
    def probability(self) -> float | None:
        """With choices: how likely this one was among them, once the answer has ended."""
        return answer.probability if (answer := self._started()).stop_reason else None

    @property
    def reasoning(self) -> str:
        return "" if self.answer.request.shows_thinking else self.answer.reply.reasoning

    @property
    def error(self) -> str | None:
        """Why there is no answer, or none that fits."""
        return message_of(failure) if (failure := self.answer.failure) else None

    @property
    def message(self) -> Json:
        """The assistant's whole turn, ready to append to the messages, or to replace a last one that it continued."""
        reply, begun = self.answer.reply, self.answer.prompt.begun
        texts = {"content": reply.answer, "reasoning_content": reply.reasoning}
        texts = {key: begun.get(key, "") + text for key, text in texts.items()}
        return {"role": "assistant", **texts, "tool_calls": reply.tool_calls}

    def poll(self) -> bool:
        """Runs the callbacks that are due, in this thread, and returns whether it has ended."""
        is_done, calls = self.answer.is_done, self.answer.calls
        try:
            while calls:
                calls.popleft()()
        except BaseException as error:
            self.close()
            if isinstance(error, StopIteration):  # which would pass for the end of the answer
                raise RuntimeError("a callback raised StopIteration") from error
            raise
        if is_done:
            self._scheduler = None  # so that it keeps no dropped model alive
        return is_done

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        pieces = self.answer.reply.pieces
        while not self.poll() and not pieces and self._scheduler:
            self._scheduler.advance(self._reader)
        if pieces:
            return pieces.popleft()
        if self.answer.failure and not self.answer.is_empty:
            raise self.answer.failure
        raise StopIteration

    def read(self) -> str:
        """Runs to the end, and returns the whole answer."""
        deque(self, 0)
        return self.text

    def close(self) -> None:
        """Cancels it, if it has not ended. Any thread may call this."""
        Scheduler.cancel(self.answer)

    __del__ = close

    def as_json(self) -> Json:
        if self.stop_reason is None:
            return {"error": self.error}
        keys = ("text", "reasoning", "prompt_tokens", "tokens", "stop_reason", "timings", "message")
        sampling = self.answer.request.sampling
        seed = sampling.seed if sampling.temperature else None
        others = {"seed": seed, "logprobs": self.logprobs, "probability": self.probability, "error": self.error}
        return {key: getattr(self, key) for key in keys} | {key: own for key, own in others.items() if own is not None}


# The next answer of a batch. Unless it is told to wait it may give None; after the last it raises StopIteration.
Source = Callable[[bool], Answer | None]


@dataclass
class Batch:
    """Iterate over it for each generation once it and all before it have ended. One that fails has an `error`."""

    _scheduler: Scheduler
    _source: Source
    _reader: Reader
    on_step: Callable[[], None] = ignore
    unreported: deque[Generation] = field(default_factory=deque)
    _waiting: deque[Answer] = field(default_factory=deque)
    _is_read: bool = False
    _failure: Exception | None = None  # of the source; it is raised after the lines before it

    def _read_ahead(self) -> None:
        """Keeps a step's worth of lines waiting, but does not let the GPU wait long for the tokenizer."""
        waiting, deadline = self._waiting, time.perf_counter() + _READING_SECONDS
        while waiting and (waiting[0].sequence or waiting[0].is_done):
            waiting.popleft()
        while not self._is_read and len(waiting) < WIDE_ROWS and len(self.unreported) < _WINDOW:
            try:
                if not (answer := self._source(not self.unreported)):
                    return
            except Exception as error:
                self._is_read = True
                self._failure = None if isinstance(error, StopIteration) else error
                return
            self.unreported.append(Generation(answer, self._scheduler, self._reader))
            if not answer.is_done:
                waiting.append(answer)
            if len(waiting) >= 2 and time.perf_counter() > deadline:
                return

    def close(self) -> None:
        for generation in self.unreported:
            generation.close()

    def __iter__(self) -> Iterator[Generation]:
        unreported = self.unreported
        while unreported or not self._is_read:
            self._read_ahead()
            if unreported and not unreported[0].answer.is_done:
                self._scheduler.advance(self._reader)
                self.on_step()
            for generation in unreported:
                if generation.answer.calls:
                    generation.poll()
            while unreported and unreported[0].poll():
                yield unreported[0]
                unreported.popleft()  # only now, so that an interrupt cannot lose it
        if self._failure:
            raise self._failure
