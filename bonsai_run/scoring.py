"""`Model.score`: the likelihood of given continuations, each after its context."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from typing import Any

from bonsai_run.engine import WIDE_ROWS, ContextNeed, Probe, Scores
from bonsai_run.errors import BonsaiError, Json, UsageError, check_text, message_of
from bonsai_run.options.declare import PROMPT, is_list
from bonsai_run.scheduler.prefix_cache import SnapshotMarks
from bonsai_run.scheduler.scheduler import Scheduler
from bonsai_run.scheduler.task import Consumer, Probing, Task
from bonsai_run.text.answer import logprob_entry
from bonsai_run.text.tokenizer import Tokenizer

_PAIRS_AT_ONCE = 1024  # Pairs are read this far ahead, to find those that share a context.
# A task runs its continuations in turn. More of them go to more tasks, which share a snapshot.
_CONTINUATIONS_PER_TASK = 8
_NO_MARKS = SnapshotMarks((), 0, False)


@dataclass(frozen=True)
class Score:
    """How likely a continuation is. If the pair could not be scored, `error` says why."""

    logprob: float = math.nan
    is_greedy: bool = False  # True if each token was the likeliest.
    logprobs: list[Json] = field(default_factory=list)
    error: str | None = None


def _probes(context: list[int], continuations: list[list[int]]) -> list[Probe]:
    """Returns a probe of all first tokens, and then one for each continuation that has more."""
    first = Probe(len(context) - 1, [tuple(tokens[0] for tokens in continuations)], likeliest=1)
    return [first] + [
        Probe(len(context), [(token,) for token in tokens[1:]], tokens[:-1], likeliest=1)
        for tokens in continuations
        if len(tokens) > 1
    ]


class PairScorer:
    """Scores pairs on one model, whose context holds `max_context` tokens."""

    def __init__(self, scheduler: Scheduler, tokenizer: Tokenizer, max_context: int) -> None:
        self._scheduler = scheduler
        self._tokenizer = tokenizer
        self._max_context = max_context
        self._consumer = Consumer(expects_others=True)

    def _encode(self, what: str, text: str) -> list[int]:
        return self._tokenizer.encode(check_text(text, what), context=self._max_context)

    def _check_ids(self, what: str, value: Any) -> list[int]:
        try:
            tokens = PROMPT.normalise(value)
            if all(0 <= token < self._tokenizer.vocabulary for token in tokens):
                return list(tokens)
        except TypeError:
            pass
        raise UsageError(f"{what} must be text, or token ids below {self._tokenizer.vocabulary}")

    def _read_pair(self, pair: Any, encode: Any) -> tuple[list[int], list[int]]:
        parts = list(islice(pair, 3)) if is_list(pair) else []
        if len(parts) != 2:
            raise UsageError("a pair must be a context and a continuation")
        context, continuation = (
            encode(what, part) if isinstance(part, str) else self._check_ids(what, part)
            for what, part in zip(("the context", "the continuation"), parts, strict=True)
        )
        if not context:
            raise UsageError("the context is empty, so nothing predicts the first token")
        length = len(context) + len(continuation) - 1  # The last token need not be run.
        if length > self._max_context:
            raise BonsaiError(
                f"the pair has {length + 1} tokens but the context holds {self._max_context}"
            )
        return context, continuation

    def _scores_of(self, task: Task, continuations: list[list[int]]) -> list[Score]:
        if task.failure:
            return [Score(error=message_of(task.failure))] * len(continuations)
        assert isinstance(task.steering, Probing)
        results = iter(task.steering.results)
        (first,) = next(results)
        scores = []
        for tokens, first_logprob in zip(continuations, first.logprobs, strict=True):
            steps = [Scores((first_logprob,), first.likeliest)]
            steps += next(results) if len(tokens) > 1 else []
            pairs = list(zip(tokens, steps, strict=True))
            entries = [
                logprob_entry(((token, step.logprobs[0]), *step.likeliest), self._tokenizer)
                for token, step in pairs
            ]
            is_greedy = all(step.likeliest[0][0] == token for token, step in pairs)
            scores.append(Score(sum(entry["logprob"] for entry in entries), is_greedy, entries))
        return scores

    def _score_some(self, pairs: list[Any]) -> Iterator[Score]:
        scores: dict[int, Score] = {}  # by the pair's index
        by_context: dict[tuple[int, ...], dict[int, list[int]]] = defaultdict(dict)
        read_pair = partial(self._read_pair, encode=cache(self._encode))
        for index, pair in enumerate(pairs):
            try:
                context, continuation = read_pair(pair)
            except BonsaiError as error:
                scores[index] = Score(error=str(error))
                continue
            if continuation:
                by_context[tuple(context)][index] = continuation
            else:
                scores[index] = Score(0.0, True)

        groups: dict[int, tuple[Task, dict[int, list[int]]]] = {}  # by their first pair's index
        for tokens, continuations in by_context.items():
            unassigned = iter(continuations.items())
            while group := dict(islice(unassigned, _CONTINUATIONS_PER_TASK)):
                steering = Probing(_probes(list(tokens), list(group.values())))
                groups[min(group)] = Task(list(tokens), steering, marks=_NO_MARKS), group
        try:
            if groups:
                longest = max(task.need.wanted for task, _ in groups.values())
                self._scheduler.load(ContextNeed(1, longest, min(len(groups), WIDE_ROWS)))
            for task, _ in groups.values():
                self._scheduler.add(task, self._consumer)
            for index in range(len(pairs)):
                if index in groups:
                    task, group = groups[index]
                    while not task.is_done:
                        self._scheduler.advance(self._consumer)
                    scores |= zip(group, self._scores_of(task, list(group.values())), strict=True)
                    del groups[index]
                yield scores.pop(index)
        finally:
            for task, _ in groups.values():
                task.cancel()

    def score(self, pairs: Iterator[Any]) -> Iterator[Score]:
        while some := list(islice(pairs, _PAIRS_AT_ONCE)):
            yield from self._score_some(some)
