"""Drafts and widths follow the times of the card in use, which is simulated here."""

from collections import Counter
from contextlib import closing
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from bonsai_run.cpu.engine import CpuEngine
from bonsai_run.engine import Sampled
from bonsai_run.gpu.engine import GpuEngine
from bonsai_run.gpu.plan import Plan
from bonsai_run.speculate.drafters import BlockDrafter, MtpDrafter
from bonsai_run.timing import StepKind, StepTimes, Work
from tests.support.devices import devices
from tests.support.loop import run, task_on


class CardCosts(NamedTuple):
    """In steps of one row."""

    two_rows: float
    eight_rows: float
    draft_pass: float


H100 = CardCosts(1.15, 1.6, 0.15)
SMALL_AMPERE = CardCosts(1.02, 1.1, 0.06)
V100 = CardCosts(3.6, 4.0, 0.1)


class Simulated(CpuEngine):
    """Always samples token 1, and adds up what its work would take on a card."""

    def __init__(self, checkpoint, card, acceptance=0.0):
        super().__init__(checkpoint)
        self.times = StepTimes(is_on=True)
        self.card, self.acceptance = card, acceptance
        self.seconds, self.widths, self.lengths = 0.0, Counter(), []
        self.random = np.random.default_rng(0)

    def _decode_row(self, row, mask):
        return row.sequence.finish_row(row, Sampled(1))

    def decode(self, rows, depth=0):
        seconds = np.interp(len(rows), [1, 2, 8], [1, *self.card[:2]])
        if len(rows) > 8:  # A wide step is padded to a power of two.
            seconds *= 1.4 ** ((len(rows) - 1).bit_length() - 3)
        work = Work.VERIFY if any(row.is_draft for row in rows) else Work.PLAIN
        if self.times.is_due(kind := StepKind.of(work, len(rows), depth)):
            self.times.record(kind, seconds)
        self.seconds += seconds
        self.widths[len(rows)] += 1
        return super().decode(rows)

    def draft(self, sequence, request):
        count = request.length
        self.times.record(StepKind.of(Work.DRAFT, 1, len(sequence.tokens)), self.card.draft_pass)
        self.seconds += count * self.card.draft_pass
        self.lengths.append(count)
        return (self.random.random(count) < self.acceptance).astype(int).tolist()


class FreeDrafter:
    """Drafts without a model, as the n-gram drafter does, and is always wrong."""

    passes, is_paced = 0, True

    def is_ready(self, history):
        return True

    def draft(self, history, limit, room, costs):
        return [0] * limit

    def learn(self, history):
        pass


def answer(engine, lines=1, tokens=500, make_drafters=lambda *_: []):
    sequences = [engine.open_sequence(tokens + 9) for _ in range(lines)]
    tasks = [
        task_on(one, [1], tokens, decodes=True, drafters=make_drafters(engine, one))
        for one in sequences
    ]
    run(engine, *tasks)
    return engine


def mtp(engine, sequence):
    return [MtpDrafter(engine, sequence, 7)]


@pytest.fixture
def simulated(checkpoint_of):
    return lambda *arguments: Simulated(checkpoint_of("qwen3-Q1_0"), *arguments)


@pytest.mark.parametrize("card", [H100, SMALL_AMPERE, V100])
@pytest.mark.parametrize("acceptance", [0, 0.1, 0.3, 0.5, 0.7, 0.9])
def test_drafts_never_slow_an_answer_by_three_percent(card, acceptance, simulated):
    for drafters in (mtp, lambda *given: [FreeDrafter(), *mtp(*given)]):
        engine = answer(simulated(card, acceptance), make_drafters=drafters)
        assert engine.lengths and engine.seconds <= 1.03 * 500


@pytest.mark.parametrize(("card", "most"), [(H100, 0.75), (SMALL_AMPERE, 0.5)])
def test_good_drafts_are_not_held_back(card, most, simulated):
    assert answer(simulated(card, 0.75), make_drafters=mtp).seconds < most * 500


def test_an_mtp_draft_is_as_long_as_pays_on_the_card(simulated):
    def usual_length(card, acceptance):
        return np.median(answer(simulated(card, acceptance), make_drafters=mtp).lengths)

    assert usual_length(H100, 0.4) < usual_length(H100, 0.75) < usual_length(H100, 0.98) == 7
    assert usual_length(H100, 0.6) < usual_length(SMALL_AMPERE, 0.6)


def test_a_drafter_whose_drafts_are_all_dropped_pauses(simulated):
    def always_too_short(engine, sequence):
        return [BlockDrafter(engine, sequence, 2, min_length=3)]

    engine = answer(simulated(H100), make_drafters=always_too_short)
    assert 5 < len(engine.lengths) < 60 and set(engine.widths) == {1}


@pytest.mark.parametrize(
    ("card", "lines", "width"), [(V100, 2, 1), (V100, 3, 1), (V100, 6, 6), (H100, 2, 2)]
)
def test_lines_share_steps_only_where_that_pays(card, lines, width, simulated):
    engine = answer(simulated(card), lines, 128)
    assert engine.widths.most_common(1)[0][0] == width and engine.seconds <= 1.05 * 128 * lines


@pytest.mark.parametrize(("lines", "width"), [(17, 16), (24, 24), (34, 32)])
def test_lines_that_only_just_need_a_wider_step_take_turns(lines, width, simulated, monkeypatch):
    engine = simulated(H100)
    monkeypatch.setattr(engine, "reserve_batch", lambda rows: rows)
    assert answer(engine, lines, 64).widths.most_common(1)[0][0] == width


@devices("emulator")
@pytest.mark.parametrize(
    ("between_answers", "before_drafts", "milliseconds"), [(0, 0.002, 3), (0.005, 0, 1), (0, 60, 1)]
)
def test_a_round_costs_the_hosts_delay_but_not_a_callers_pause(
    between_answers, before_drafts, milliseconds, device, checkpoint_of, monkeypatch
):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("bonsai_run.gpu.timer.time", clock)
    monkeypatch.setattr(device, "can_time", True)
    monkeypatch.setattr(device, "seconds_between", lambda *_: 0.001, raising=False)

    class SlowDrafter(FreeDrafter):
        def draft(self, history, limit, room, costs):
            clock.now += before_drafts
            return [0]

    with closing(GpuEngine(device, Plan(checkpoint_of("qwen3-Q1_0")))) as engine:
        run(engine, task_on(engine.open_sequence(16), [1], 2))
        clock.now += between_answers
        run(engine, task_on(engine.open_sequence(16), [1], 3, drafters=[SlowDrafter()]))
        assert engine.times.seconds(Work.VERIFY, 2, 0) == pytest.approx(milliseconds / 1000)


def test_drafters_take_in_a_prompt_before_its_pass_is_collected(simulated):
    histories = []

    class Learner(FreeDrafter):
        def learn(self, history):
            histories.append(list(history))

    engine = simulated(H100, 0)
    run(engine, task_on(engine.open_sequence(16), [1, 2, 3], 2, drafters=[Learner()]))
    assert histories[0] == [1, 2, 3]


@devices("gpu", "gpu-70-28")
def test_a_card_is_timed_as_it_runs_and_that_changes_no_bit(device, checkpoint_of):
    runs = []
    for times_steps in (False, True):
        plan = Plan(checkpoint_of("rotated-tied"))
        with closing(GpuEngine(device, plan, times_steps=times_steps)) as engine:
            logits = [[], [], []]
            tasks = [
                task_on(engine.open_sequence(50), [i], 40, on_logits=rows.append)
                for i, rows in enumerate(logits)
            ]
            run(engine, *tasks)
            runs.append([np.concatenate(rows).tobytes() for rows in logits])
            one, three = (engine.times.seconds(Work.PLAIN, rows, 0) for rows in (1, 3))
            assert (0 < one != three) == times_steps
    assert runs[0] == runs[1]
