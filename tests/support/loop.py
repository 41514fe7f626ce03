"""Drives an engine through the scheduler, and compares runs bit for bit."""

import warnings
from contextlib import closing, contextmanager

import numpy as np

from bonsai_run import Sampling
from bonsai_run.engine import ARGMAX, DraftRequest, SampleParams
from bonsai_run.errors import BonsaiWarning
from bonsai_run.scheduler.scheduler import Scheduler
from bonsai_run.scheduler.task import Consumer, FixedLength, Task
from tests.support.models import CASES


@contextmanager
def collecting_warnings():
    """Yields a list, which gets the product's warnings when the block ends."""
    messages = []
    with warnings.catch_warnings(record=True, action="always", category=BonsaiWarning) as caught:
        try:
            yield messages
        finally:
            messages += [
                str(item.message) for item in caught if issubclass(item.category, BonsaiWarning)
            ]


class KeepingLogprobs(FixedLength):
    """Keeps each token's logprobs, where `FixedLength` keeps only the token."""

    def take(self, sampled):
        tokens = super().take(sampled)
        self.tokens[-1] = sampled
        return tokens


def task_on(sequence, prompt, max_tokens, params=ARGMAX, **options):
    return Task(prompt, FixedLength(max_tokens), params, sequence=sequence, **options)


def run(engine, *tasks):
    return Scheduler.for_engine(engine).run(*tasks)


def prefill(engine, sequence, tokens, on_logits=None):
    run(engine, task_on(sequence, tokens, 0, on_logits=on_logits))


def draft(engine, sequence, *request, **options):
    return list(engine.draft(sequence, DraftRequest(*request, **options)))


def submit(engine, rows):
    """Queues a decode step with its sampling, and returns the pending step."""
    step = engine.decode(rows)
    step.sample([None] * len(rows))
    return step


def record_calls(monkeypatch, target, name, measure=len):
    """Returns a list that gets `measure` of the first argument of each call of a method."""
    method, seen = getattr(target, name), []

    def recording(first, *others):
        seen.append(measure(first))
        return method(first, *others)

    monkeypatch.setattr(target, name, recording)
    return seen


def force_logits(engine, sequence, tokens, read):
    """Appends tokens and returns their logits. It prefills the first `read`, and decodes others."""
    logits = []
    if read:
        prefill(engine, sequence, tokens[:read], logits.append)
    for token in tokens[read:]:
        run(engine, task_on(sequence, [token], 1, decodes=True, on_logits=logits.append))
    return np.concatenate(logits)


def logits_of(engine, tokens, read=None):
    with closing(engine.open_sequence(len(tokens))) as sequence:
        return force_logits(engine, sequence, tokens, len(tokens) if read is None else read)


TOKENS = CASES["long-qwen35"].tokens
SYSTEM = "You answer questions about small trees, briefly and with care. " * 2


def bits(generation):
    """Returns tokens and logprobs. These stand for logits, which a cached prefix does not have."""
    generation.read()
    return generation.tokens, [
        [entry["logprob"] for entry in step["top_logprobs"]] for step in generation.logprobs
    ]


def lines_of(prompts, counts):
    draws = (
        Sampling(temperature=1.5 * (i % 3), presence_penalty=i % 2, seed=i)
        for i in range(len(prompts))
    )
    return [
        dict(prompt=prompt, max_tokens=count, sampling=draw, logprobs=3, ignore_eos=True)
        for prompt, count, draw in zip(prompts, counts, draws, strict=True)
    ]


def cold(model, line):
    """Returns the bits of a line's answer when nothing is cached."""
    if model.scheduler.prefix_cache:
        model.scheduler.step(Consumer())  # This frees the last sequence.
        model.scheduler.prefix_cache.clear()
    generation = model.generate(**line)
    result = bits(generation)
    assert generation.timings["cache_n"] == 0
    return result


class Forced:
    """Drafts the true continuation, spoiled after as many tokens as `lengths` says in turn."""

    is_paced = False

    def __init__(self, truth, lengths):
        self.truth, self.lengths = truth, iter(lengths)

    def learn(self, history):
        pass

    def is_ready(self, history):
        return True

    def draft(self, history, limit, room, costs):
        right, size = next(self.lengths, (7, 7))
        return [
            token ^ (i == right)
            for i, token in enumerate(self.truth[len(history) :][: min(size, limit)])
        ]


def check_against_plain(engine, prompt, lengths, sampling):
    count, runs = 3 + sum(right + 1 for right, _ in lengths), []
    truth = list(prompt)
    for drafters in ([], [Forced(truth, lengths)]):
        with closing(engine.open_sequence(len(prompt) + count + 1)) as sequence:
            rows, draw = [], SampleParams(sampling)
            task = task_on(sequence, prompt, count, draw, drafters=drafters, on_logits=rows.append)
            (tokens,) = run(engine, task)
            # A plain step on the state that is left.
            tokens += run(
                engine, task_on(sequence, tokens[-1:], 1, draw, decodes=True, on_logits=rows.append)
            )[0]
        truth += tokens
        runs.append((tokens, np.concatenate(rows)))
    assert runs[0][0] == runs[1][0]
    assert np.array_equal(runs[0][1], runs[1][1])
    assert task.statistics.accepted_tokens == 1 + sum(right for right, _ in lengths)


def check_together(engine, lengths, counts, drafts=False):
    """Each sequence has a sampler of its own, and some end early, down to one."""

    def jobs(truths):
        for index, (length, count, truth) in enumerate(zip(lengths, counts, truths, strict=True)):
            rows, prompt = [], TOKENS[index : index + length]
            draw = SampleParams(
                Sampling(temperature=index % 3, presence_penalty=index % 2, seed=index)
            )
            drafters = (
                [Forced(prompt + truth, [(i % 3, 7) for i in range(99)])]
                if truth and index % 2 == 0
                else []
            )
            yield (
                task_on(
                    engine.open_sequence(length + count + index),
                    prompt,
                    count,
                    draw,
                    drafters=drafters,
                    on_logits=rows.append,
                ),
                rows,
            )

    alone = [
        (run(engine, job)[0], np.concatenate(rows).tobytes())
        for job, rows in jobs([None] * len(counts))
    ]
    together, logits = zip(*jobs([tokens if drafts else None for tokens, _ in alone]), strict=True)
    assert (
        list(
            zip(
                run(engine, *together),
                (np.concatenate(rows).tobytes() for rows in logits),
                strict=True,
            )
        )
        == alone
    )
    assert not drafts or together[0].statistics.accepted_tokens
