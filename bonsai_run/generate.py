"""What a caller holds of its answers: one `Generation`, or a queue of them in order."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from bonsai_run.engine import WIDE_ROWS, Progress, ignore
from bonsai_run.errors import BonsaiError, Json, message_of
from bonsai_run.scheduler.admission import CANCELLED
from bonsai_run.scheduler.prefix_cache import SnapshotMarks, SnapshotPolicy
from bonsai_run.scheduler.scheduler import INTERRUPTED, Scheduler
from bonsai_run.scheduler.task import Consumer, Task
from bonsai_run.speculate.drafters import ForcedDrafter
from bonsai_run.text.answer import Answer
from bonsai_run.text.verdict import EmptyAnswerError, judge

if TYPE_CHECKING:
    from bonsai_run.text.choices import Chooser

_MAX_WAITING_LOGITS = 128  # A prompt's logits wait for the caller, so limit their positions a pass.
_TOKENISING_SECONDS = 0.02  # The longest pause between two steps, once some items are waiting.
_MAX_UNREPORTED = 1024  # Items from the oldest unfinished one to the newest that has been read.


def _task_for(
    answer: Answer, max_context: int, progress: Progress, snapshots: SnapshotPolicy
) -> Task:
    request, prompt = answer.request, answer.prompt
    marks = SnapshotMarks(prompt.shared_ends, prompt.last_turn_end, bool(request.messages))
    return Task(
        prompt.tokens,
        answer,
        answer.sample_params,
        max_context=max_context,
        marks=marks.under(snapshots),
        drafters=[ForcedDrafter(answer.forced_tokens)] if answer.guide else [],
        progress=answer.deferred(progress),
        on_logits=answer.deferred(request.on_logits) if request.on_logits else None,
        max_chunk_tokens=_MAX_WAITING_LOGITS if request.on_logits else None,
    )


class Generation:
    """An iterator over an answer's text. It runs while it is read, and dropping it cancels it.

    Whichever thread steps the scheduler fills in the answer. Callbacks, warnings and the verdict
    on the finished answer run in the thread that reads the generation.
    """

    def __init__(
        self,
        answer: Answer,
        max_context: int,
        progress: Progress = ignore,
        snapshots: SnapshotPolicy = SnapshotPolicy.ALL,
    ) -> None:
        self.answer = answer
        self.task = _task_for(answer, max_context, progress, snapshots)
        self.failure: BaseException | None = None
        self.timings: dict[str, float] = {}
        self._scheduler: Scheduler | None = None
        self._consumer = Consumer()
        self._has_ended = False
        self._parsed: Any = None
        self.later_samples: list[Generation] = []  # The request's other answers, if it has several.

    def schedule(self, scheduler: Scheduler, consumer: Consumer) -> None:
        """Hands the task to the scheduler, which runs it while `consumer` asks for steps."""
        self._consumer = consumer
        if not self.task.is_done:
            self._scheduler = scheduler
            scheduler.add(self.task, consumer)
        for sample in self.later_samples:
            sample.schedule(scheduler, consumer)

    @property
    def all_samples(self) -> list["Generation"]:
        """This generation and the request's other answers, as far as they have got."""
        return [self, *self.later_samples]

    @property
    def samples(self) -> list["Generation"]:
        """All of the request's answers, run to their ends. One that failed has its `error` set."""
        for sample in self.all_samples:
            while not sample.poll() and sample._scheduler:
                sample._scheduler.advance(self._consumer)
        return self.all_samples

    def _run_if_unread(self) -> None:
        if not self._consumer.has_asked and not self.task.is_done:
            self._run_to_end()

    def _run_to_end(self) -> None:
        for _ in self:
            pass

    @property
    def text(self) -> str:
        """The answer so far. If nothing has been read yet, this runs the generation to its end."""
        self._run_if_unread()
        return self.answer.reply.shown

    @property
    def parsed(self) -> Any:
        """The answer's value under a schema, or an instance of the Pydantic class."""
        self._run_if_unread()
        return self._parsed

    def _ended_chooser(self) -> "Chooser | None":
        self._run_if_unread()
        has_chosen = self.stop_reason and not self.failure and self.answer.has_whole_choice
        return self.answer.chooser if has_chosen else None

    @property
    def probabilities(self) -> dict[str, float] | None:
        """How likely each choice was among them, once the answer has ended."""
        chooser = self._ended_chooser()
        return chooser.probabilities if chooser else None

    @property
    def probability(self) -> float | None:
        """How likely the answer was among the choices."""
        chooser = self._ended_chooser()
        return (chooser.probabilities or {})[str(chooser.chosen)] if chooser else None

    @property
    def coverage(self) -> float | None:
        """How likely the model was to begin with any of the choices."""
        chooser = self._ended_chooser()
        return chooser.coverage if chooser else None

    @property
    def prompt_logprobs(self) -> list[Json | None] | None:
        self._run_if_unread()
        return self.answer.prompt_logprobs

    @property
    def thinking_closed(self) -> bool:
        return self.answer.thinking_closed

    @property
    def reasoning(self) -> str:
        return "" if self.answer.request.shows_thinking else self.answer.reply.reasoning

    @property
    def prompt_tokens(self) -> list[int]:
        return self.answer.prompt.tokens

    @property
    def tokens(self) -> list[int]:
        return self.answer.tokens

    @property
    def logprobs(self) -> list[Json] | None:
        return self.answer.logprobs

    @property
    def stop_reason(self) -> str | None:
        return self.answer.stop_reason

    @property
    def error(self) -> str | None:
        """Why there is no answer, or none that fits."""
        failure = self.failure or self.task.failure
        if not failure and self.task.is_cancelled and not self.task.is_done:
            return CANCELLED
        return message_of(failure) if failure else None

    @property
    def first_error(self) -> str | None:
        """The error of the first of the request's answers that has one."""
        return next(filter(None, (sample.error for sample in self.all_samples)), None)

    @property
    def message(self) -> Json:
        """The assistant's whole turn, including any beginning that the request supplied."""
        reply = self.answer.reply
        begun = self.answer.prompt.begun_message
        return {
            "role": "assistant",
            "content": begun.get("content", "") + reply.answer,
            "reasoning_content": begun.get("reasoning_content", "") + reply.reasoning,
            "tool_calls": reply.tool_calls,
        }

    @property
    def is_cut_by_user(self) -> bool:
        """True if the user's own limit cut the answer, which is worth a warning but no error."""
        is_cut = self.stop_reason == "length" and bool(self.tokens)
        return is_cut and not self.failure and not self.answer.request.is_constrained

    def _run_callbacks(self) -> None:
        try:
            while self.answer.callbacks:
                self.answer.callbacks.popleft()()
        except BaseException as error:
            self.close()
            if isinstance(error, StopIteration):  # It would pass for the end of the answer.
                raise RuntimeError("a callback raised StopIteration") from error
            raise

    def _conclude(self) -> None:
        """Judges and parses the answer of a task that has ended."""
        self._has_ended = True
        self._scheduler = None  # A finished generation must not keep a dropped model alive.
        if self.task.failure:
            self.failure = self.task.failure
            return
        self.timings = self.task.timings()
        try:
            self.answer.finish()
            self._parsed = judge(self.answer)
        except BonsaiError as error:
            # A copy has no traceback, whose frames would keep this generation alive.
            self.failure = type(error)(*error.args)
        except Exception as error:  # A Pydantic validator may raise anything.
            self.failure = error
        except BaseException:
            self.failure = BonsaiError(INTERRUPTED)
            raise
        finally:
            self.answer.guide = None  # A job holds many finished answers, and matchers are large.

    def poll(self) -> bool:
        """Does the work that is due in the caller's thread. Returns whether the answer ended."""
        is_done = self.task.is_done  # Read first, so that no last callback is left behind.
        self._run_callbacks()
        if is_done and not self._has_ended:
            self._conclude()
        return is_done

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        pieces = self.answer.reply.pieces
        while not self.poll() and not pieces and self._scheduler:
            self._scheduler.advance(self._consumer)
        if pieces:
            return pieces.popleft()
        if self.failure and not isinstance(self.failure, EmptyAnswerError):
            raise self.failure
        raise StopIteration

    def read(self) -> str:
        """Runs the generation to its end, and returns the whole answer."""
        self._run_to_end()
        return self.text

    def close(self) -> None:
        """Cancels the generation, unless it has ended. Any thread may call this."""
        for sample in self.all_samples:
            sample.task.cancel()

    def __del__(self) -> None:
        if hasattr(self, "task"):  # Ctrl-C may have ended `__init__` early.
            self.task.cancel()

    def poll_all(self) -> bool:
        """Like `poll`, for all of the request's answers."""
        have_ended = self.poll()
        for sample in self.later_samples:
            have_ended &= sample.poll()
        return have_ended

    def as_json(self, with_ids: bool = True) -> Json:
        """Returns the object that `--json` prints, with or without its lists of token ids."""
        samples = [sample._as_json(with_ids) for sample in self.all_samples]
        if len(samples) == 1:
            return samples[0]
        error = self.first_error
        return samples[0] | {"samples": samples} | ({"error": error} if error else {})

    def _as_json(self, with_ids: bool) -> Json:
        if self.stop_reason is None:
            return {"error": self.error}
        sampling = self.answer.request.sampling
        optional = {
            "seed": sampling.seed if sampling.temperature else None,
            "logprobs": self.logprobs,
            "prompt_logprobs": self.prompt_logprobs,
            "probability": self.probability,
            "probabilities": self.probabilities,
            "coverage": self.coverage,
            "thinking_closed": self.thinking_closed or None,
            "error": self.error,
        }
        ids = {"prompt_tokens": self.prompt_tokens, "tokens": self.tokens} if with_ids else {}
        has_value = self.answer.request.json_schema is not None and not self.failure
        parsed = {"parsed": self._parsed} if has_value and not self.answer.reply.tool_calls else {}
        return {
            "text": self.text,
            "reasoning": self.reasoning,
            **ids,
            "stop_reason": self.stop_reason,
            "timings": self.timings,
            "message": self.message,
            **{key: value for key, value in optional.items() if value is not None},
            **parsed,
        }


# Returns a job's next generation, and raises StopIteration after the last. Its argument says
# whether to wait for an item that has not arrived. If it need not wait, it may return None.
GenerationSource = Callable[[bool], Generation | None]


class GenerationQueue:
    """Runs a job's generations together, and yields each once it and all before it have ended.

    A generation that fails is yielded too, with its `error` set.
    """

    def __init__(self, scheduler: Scheduler, source: GenerationSource, consumer: Consumer) -> None:
        self.on_step: Callable[[], None] = ignore
        self.unreported: deque[Generation] = deque()
        self._scheduler = scheduler
        self._source = source
        self._consumer = consumer
        self._unstarted: deque[Task] = deque()
        self._unfinished: list[Generation] = []
        self._is_exhausted = False
        self._source_failure: Exception | None = None  # It is raised after the items before it.

    def _next_from_source(self, wait: bool) -> Generation | None:
        try:
            return self._source(wait)
        except StopIteration:
            self._is_exhausted = True
        except Exception as error:
            self._is_exhausted = True
            self._source_failure = error
        return None

    def read_ahead(self, seconds: float, may_wait: bool) -> None:
        """Keeps a step's worth of items waiting, but stops after `seconds` once some are.

        With `may_wait`, it waits for an item to arrive if the job has nothing else to do.
        """
        unstarted = self._unstarted
        deadline = time.perf_counter() + seconds
        self._consumer.has_backlog = False
        while unstarted and (unstarted[0].has_sequence or unstarted[0].is_done):
            unstarted.popleft()
        while len(unstarted) < WIDE_ROWS and len(self.unreported) < _MAX_UNREPORTED:
            wait = may_wait and not self.unreported
            generation = None if self._is_exhausted else self._next_from_source(wait)
            if not generation:
                return
            generation.schedule(self._scheduler, self._consumer)
            self.unreported.append(generation)
            self._unfinished.append(generation)
            if not generation.task.is_done:
                unstarted += (sample.task for sample in generation.all_samples)
            if len(unstarted) >= 2 and time.perf_counter() > deadline:
                self._consumer.has_backlog = True
                return

    def __iter__(self) -> Iterator[Generation]:
        unreported = self.unreported
        while unreported or not self._is_exhausted:
            self.read_ahead(_TOKENISING_SECONDS, may_wait=True)
            if unreported and not all(each.task.is_done for each in unreported[0].all_samples):
                self._scheduler.advance(self._consumer)
                self.on_step()
            self._unfinished = [item for item in self._unfinished if not item.poll_all()]
            while unreported and unreported[0].poll_all():
                yield unreported[0]
                unreported.popleft()  # Only now, so that an interrupt cannot lose the result.
        if self._source_failure:
            raise self._source_failure

    def close(self) -> None:
        """Cancels all generations that have not been yielded."""
        for generation in self.unreported:
            generation.close()
