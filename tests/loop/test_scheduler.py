"""Requests that come, pause and go while others run, from any thread."""

import gc
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

import bonsai_run
from bonsai_run import BonsaiError, Speculation
from bonsai_run.engine import ContextNeed, ignore
from bonsai_run.gpu.vram import vram_needed
from bonsai_run.scheduler.batch import PendingBatches
from tests.support.command import ANSWER, QUESTION
from tests.support.devices import devices
from tests.support.emulator import EmulatedDevice
from tests.support.loop import TOKENS, bits, cold, lines_of, record_calls


@pytest.fixture
def demo_model():
    with bonsai_run.load("demo", device="cpu") as model:
        yield model


@pytest.fixture
def widths(monkeypatch):
    """Given a model, it returns a list that gets the count of sequences in each of its steps."""

    def watch(model):
        engine = model.scheduler.load(ContextNeed(1, 1))
        return record_calls(
            monkeypatch, engine, "decode", lambda rows: len({row.sequence for row in rows})
        )

    return watch


@devices("cpu", "gpu", "gpu-70-28")
@pytest.mark.parametrize("types", [("none",), ("ngram-mod", "draft-mtp")], ids=["plain", "drafts"])
def test_threads_add_cancel_and_abandon_at_random(types, device, on_device, widths):
    draw = random.Random(0)
    prompts = [
        [*TOKENS[: draw.choice([0, 20, 40])], *TOKENS[i : i + draw.randint(1, 30)]]
        for i in range(14)
    ]
    lines = lines_of(prompts, [draw.randint(1, 24) for _ in prompts])
    lines += [
        dict(prompt=QUESTION, reasoning_budget=3, logprobs=3, choices=["A bonsai is a tree", "No"])
    ]
    with bonsai_run.load("demo", device=on_device, speculation=Speculation(["none"])) as model:
        want = [cold(model, line) for line in lines]

    def user(seed):
        draw, paused, compared = random.Random(seed), [], 0
        for _ in range(int(os.environ.get("BONSAI_FUZZ", 100 if device else 14))):
            index, action = (
                draw.randrange(len(lines)),
                draw.choice(["read", "read", "cancel", "drop", "pause", "many"]),
            )
            reply = model.generate(**lines[index])
            if action == "many":  # of which only the first is taken
                reply = next(model.generate_many(lines[index:], parallel=3))
            elif action != "read":
                next(reply, None)
            if action == "cancel":
                threading.Timer(draw.random() / 100, reply.close).start()
            if action == "pause":
                paused.append((index, reply))
                index, reply = paused.pop(0) if draw.random() < 0.5 else (None, None)
            if action != "drop" and reply:
                try:
                    assert bits(reply) == want[index]
                    compared += 1
                except BonsaiError as error:
                    assert action == "cancel" and "cancelled" in str(error)
        return compared

    speculation = Speculation(types, ngram_n_match=1, ngram_n_min=1)
    with (
        bonsai_run.load("demo", device=on_device, speculation=speculation) as model,
        ThreadPoolExecutor(5) as pool,
    ):
        seen = widths(model)
        assert sum(pool.map(user, range(5))) > 25 and max(seen) > 2
        gc.collect()  # tracebacks hold some that were paused
        for _ in range(2):
            model.generate([1], max_tokens=0).read()
        assert sum(cached.is_busy for cached in model.scheduler.prefix_cache.sequences) <= 1


@pytest.mark.parametrize("how", ["dropped", "kept"])
def test_a_generation_that_is_not_read_costs_no_steps(how, demo_model, widths):
    seen, first = widths(demo_model), demo_model.generate(QUESTION, reasoning=False)
    next(first)
    task, before = first.task, len(first.tokens)
    if how == "dropped":
        del first
    assert (
        demo_model.generate(QUESTION).read() == ANSWER
        and len(task.steering.tokens) == before
        and max(seen) == 1
    )
    assert task.is_done == (how == "dropped") and (how == "dropped" or first.read() == ANSWER)


@devices("emulator")
def test_a_paused_generation_gives_up_its_vram_and_goes_on_later(
    device, checkpoint_of, monkeypatch
):
    path, card = checkpoint_of("qwen35-Q1_0").path, EmulatedDevice(device.card)
    monkeypatch.setattr("bonsai_run.loader.open_device", lambda *_: card)
    lines = lines_of([[1, 2], [3]], [9, 3])
    with bonsai_run.load(path, compact="off") as model:
        want, plan = [cold(model, line) for line in lines], model.scheduler.engine.plan
    card.vram = sum(vram_needed(plan, device.card, 30)) + plan.sequence.size(30) // 4
    with bonsai_run.load(path, compact="off") as model:
        next(first := model.generate(**lines[0]))
        assert bits(model.generate(**lines[1])) == want[1] and first.stop_reason is None
        assert len(model.scheduler.prefix_cache.sequences) == 1 and bits(first) == want[0]


def test_a_long_prompt_leaves_steps_to_the_others(demo_model, monkeypatch):
    engine, order = demo_model.scheduler.load(ContextNeed(1, 1)), []
    monkeypatch.setattr(engine, "base_prefill_tokens", 8)
    monkeypatch.setattr(
        PendingBatches, "prefill_rate", property(lambda _: 160, ignore)
    )  # four passes in a stall
    record_calls(monkeypatch, engine, "prefill", lambda _: order.append("p"))
    record_calls(monkeypatch, engine, "decode", lambda _: order.append("d"))
    list(demo_model.generate_many([[1], TOKENS[:200]], max_tokens=20, ignore_eos=True))
    assert order.count("p") > 200 // 8 and "p" * 6 not in "".join(order)


def test_callbacks_run_in_the_consumers_thread_and_may_use_the_model(demo_model):
    def on_reasoning(_):
        inner.append((threading.get_ident(), demo_model.generate([1], max_tokens=1).read()))

    inner, stop = [], threading.Event()
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(
            lambda: [demo_model.generate(QUESTION).read() for _ in iter(stop.is_set, True)]
        )
        try:
            assert demo_model.generate(QUESTION, on_reasoning=on_reasoning).read() == ANSWER
        finally:
            stop.set()
    assert {thread for thread, _ in inner} == {threading.get_ident()} and set(busy.result()) == {
        ANSWER
    }
    with pytest.raises(BonsaiError, match="closed"):
        demo_model.generate(QUESTION, on_logits=lambda _: demo_model.close()).read()


def test_a_validator_runs_in_the_callers_thread_and_may_use_the_model(demo_model):
    class Checked(pydantic.BaseModel):
        ok: bool

        @pydantic.model_validator(mode="after")
        def ask_again(self):
            inner.append((threading.get_ident(), demo_model.generate(QUESTION).read()))
            return self

    inner, stop = [], threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: [demo_model.generate("Hello").read() for _ in iter(stop.is_set, True)])
        try:
            parsed = demo_model.generate(QUESTION, json_schema=Checked, reasoning=False).parsed
        finally:
            stop.set()
    assert isinstance(parsed, Checked) and inner == [(threading.get_ident(), ANSWER)]


@pytest.mark.parametrize(("raised", "seen"), [(StopIteration, RuntimeError), (KeyError, KeyError)])
def test_a_callbacks_exception_reaches_the_caller(raised, seen, demo_model):
    def fail(_):
        raise raised

    with pytest.raises(seen):
        demo_model.generate(QUESTION, on_reasoning=fail).read()
    assert demo_model.generate(QUESTION).read() == ANSWER


def test_ctrl_c_inside_a_step_ends_what_ran_and_leaves_the_model_whole(demo_model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    next(reply := demo_model.generate(QUESTION))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("bonsai_run.cpu.engine.sample_token", interrupt)
        reply.read()
    assert "interrupted" in reply.error and demo_model.generate(QUESTION).read() == ANSWER
