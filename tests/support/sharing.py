"""Makes sequences share a beginning, and compares them with ones that have copied it."""

from bonsai_run.engine import SampleParams
from bonsai_run.options.sampling import Sampling
from bonsai_run.scheduler.task import Task
from tests.support.loop import TOKENS, Forced, KeepingLogprobs, prefill, run


class Document:
    """A sequence that has read some tokens, with a snapshot at each of some lengths."""

    def __init__(self, engine, tokens, lengths):
        self.engine, self.snapshots = engine, {}
        self.sequence = engine.open_sequence(max(lengths) + 40)
        for length in lengths:
            prefill(engine, self.sequence, tokens[len(self.sequence.tokens) : length])
            self.snapshots[length] = self.sequence.snapshot()

    def reader(self, length, room=40):
        sequence = self.engine.open_sequence(0)
        sequence.continue_from(self.snapshots[length], self.sequence, length + room)
        return sequence

    def copy(self, length, room=40):
        sequence = self.engine.open_sequence(length + room)
        sequence.restore(self.snapshots[length], self.sequence)
        return sequence


def question(sequence, index, count, **options):
    draw = Sampling(
        temperature=index % 3, presence_penalty=index % 2, repeat_last_n=999, seed=index
    )
    prompt = TOKENS[index : index + 1 + index % 3]
    params = SampleParams(draw, logprobs=4)
    return Task(prompt, KeepingLogprobs(count), params, sequence=sequence, **options)


def check_readers(engine, edge, count, steps):
    """Two documents' readers begin on both sides of a tile's edge, and their writers go on too."""
    lengths = [edge - 16, edge, edge + 16, 2 * edge]
    first, second = Document(engine, TOKENS, lengths), Document(engine, TOKENS[9:], [edge + 16])
    starts = [(first, lengths[i % 4]) if i % 5 else (second, edge + 16) for i in range(count)]
    starts += [(first, 2 * edge), (second, edge + 16)]
    counts = [2 + i % steps for i in range(len(starts))]
    want = []
    for index, (document, length) in enumerate(starts):
        task = question(document.copy(length), index, counts[index])
        want += run(engine, task)
        task.sequence.close()
    sequences = [document.reader(length) for document, length in starts[:-2]]
    assert sum(sequence.shared_length > 0 for sequence in sequences) > count // 2
    sequences += [first.sequence, second.sequence]
    tasks = [question(sequence, i, counts[i]) for i, sequence in enumerate(sequences)]
    drafted = tasks[counts.index(max(counts))]
    truth = drafted.history + [sampled.token for sampled in want[tasks.index(drafted)]]
    drafted.drafters.append(Forced(truth, []))
    assert run(engine, *tasks) == want and drafted.statistics.accepted_tokens
    for sequence in sequences:
        sequence.close()
    assert engine.vram().cache == 0
