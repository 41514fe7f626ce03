"""Many prompts at once, and shared prefixes, always with the bits of a lone, cold run."""

import gc
import json
import os
import pty
import signal
import subprocess
from collections import deque
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import bonsai_run
from bonsai_run import Generation, Sampling, Speculation
from bonsai_run.engine import ContextNeed, Sequence, Snapshot
from bonsai_run.eviction import Eviction
from bonsai_run.files import packs
from bonsai_run.gpu import vram
from bonsai_run.gpu.abi import Card
from bonsai_run.gpu.fit import fit_geometry, total_size, wide_sizes
from bonsai_run.options.request import Request
from bonsai_run.options.settings import MTP
from bonsai_run.scheduler.prefix_cache import CachedSequence, PrefixCache
from bonsai_run.scheduler.task import Consumer, Task
from tests.support.command import ANSWER, COMMAND, CPU, ENVIRONMENT, QUESTION, as_lines, batch, cli
from tests.support.devices import GPUS, devices
from tests.support.drafters import DRAFTERS
from tests.support.emulator import EmulatedDevice
from tests.support.loop import SYSTEM, TOKENS, bits, cold, lines_of, record_calls
from tests.support.models import published_plan

pytestmark = pytest.mark.usefixtures("folds_early")


def check_batch(path, device, lines, speculation=None, parallel=None, **options):
    with bonsai_run.load(
        path, device=device, speculation=Speculation(["none"]), **options
    ) as model:
        want = [cold(model, line) for line in lines]
    with bonsai_run.load(path, device=device, speculation=speculation, **options) as model:
        done = list(model.generate_many(lines, parallel=parallel))
    assert list(map(bits, done)) == want
    return [generation.timings for generation in done]


@pytest.fixture
def most_open(monkeypatch):
    """The most sequences that have had rows queued together."""
    seen, queued, queue_row = [0], set(), Sequence.queue_row

    def counting(sequence):
        queued.add(sequence)
        position = queue_row(sequence)
        seen[0] = max(seen[0], sum(other.queued > 0 for other in queued))
        return position

    monkeypatch.setattr(Sequence, "queue_row", counting)
    return seen


@devices("cpu", "emulator")
@pytest.mark.parametrize(("name", "kv"), [("rotated-tied", "q8_0"), ("qwen3-Q1_0", "f16")])
def test_lines_share_steps_and_beginnings_emulated(
    name, kv, device, on_device, checkpoint_of, most_open
):
    lines = lines_of([[*TOKENS[:17], 1], [*TOKENS[:17], 2, 3], [9], TOKENS[:18]], [5, 2, 4, 1])
    timings = check_batch(
        checkpoint_of(name).path, on_device, lines, cache_type_k=kv, cache_type_v=kv
    )
    shared = 16 if device and name == "rotated-tied" else 17  # whole spans of a delta net's
    assert [timing["cache_n"] for timing in timings] == [0, shared, 0, shared] and most_open[0] > 1


@devices(*GPUS)
@pytest.mark.parametrize(
    ("name", "kv"), [("long-qwen35", "f16"), ("rotated-tied", "q8_0"), ("long-qwen3", "q4_0")]
)
def test_lines_share_steps_and_beginnings(name, kv, device, on_device, checkpoint_of, most_open):
    edges = [edge + side for edge in (32, 64, 128, 512, 1024) for side in (-1, 0, 1)]
    prompts = [
        [i, *TOKENS[: edge - 1], *[j] * (1 + 40 * j)]
        for i, edge in enumerate(edges)
        for j in range(2)
    ]
    lines = lines_of(prompts, [(40, 1, 25, 60, 7)[i % 5] for i in range(len(prompts) - 1)] + [120])
    timings = check_batch(
        checkpoint_of(name).path, on_device, lines, cache_type_k=kv, cache_type_v=kv
    )
    alignment = 1 if name == "long-qwen3" else 16
    assert [timing["cache_n"] for timing in timings[1::2]] == [
        edge - edge % alignment for edge in edges
    ] and most_open[0] > 8


@devices("cpu", "gpu", "gpu-80-28")
@pytest.mark.parametrize("name", ["ngram", "mtp-rotated", "dflash-plain", "dspark-snr-plain"])
def test_spare_rows_go_to_drafts(name, device, on_device, tmp_path):
    drafter = DRAFTERS["mtp-plain" if name == "ngram" else name]
    path = (drafter if drafter.model.kind == MTP else drafter.target).write(tmp_path / "model.gguf")
    if name == "ngram":
        speculation = Speculation(["ngram-mod"], ngram_n_match=1, ngram_n_min=1)
    else:
        speculation = (
            Speculation([MTP])
            if drafter.model.kind == MTP
            else Speculation([], drafter.write(tmp_path / "drafter.gguf"))
        )
    scale = 12 if device else 1
    lines = lines_of(
        [[*TOKENS[: 16 * scale], 1], [*TOKENS[: 16 * scale], 2]], [3 * scale, 5 * scale]
    )
    with bonsai_run.load(
        path, device="cpu"
    ) as model:  # so that the n-gram drafter has something to say
        seen = list(range(model.tokenizer.vocabulary)) * (name == "ngram")
    if seen:
        speculation = replace(speculation, lookup_cache=tmp_path / "lookup")
        with bonsai_run.load(path, device="cpu", speculation=speculation) as model:
            model.generate(seen, max_tokens=0).read()
    timings = check_batch(path, on_device, lines, speculation)
    assert timings[1]["cache_n"] == 16 * scale and all(timing["draft_n"] for timing in timings)


@devices("cpu", "gpu")
def test_parallel_limits_the_lines(device, on_device, most_open):
    check_batch("demo", on_device, lines_of([[1], [2], [3], [4]], [9] * 4), parallel=2)
    assert most_open[0] == 2


def test_a_slow_tokenizer_causes_no_more_snapshots(monkeypatch):
    lines = lines_of([[first, *TOKENS[:40]] for first in range(8)], [1] * 8)
    taken = record_calls(monkeypatch, CachedSequence, "take_snapshot", id)

    def count_snapshots(seconds_between_steps):
        monkeypatch.setattr("bonsai_run.generate._TOKENISING_SECONDS", seconds_between_steps)
        taken.clear()
        with bonsai_run.load("demo", device="cpu") as model:
            assert not any(generation.error for generation in model.generate_many(lines))
        return len(taken)

    assert count_snapshots(0) == count_snapshots(60) == 1  # Only the last line's.


@pytest.mark.parametrize("sequences", [1, 2])
@devices("emulator")
def test_fewer_run_when_vram_is_short(sequences, device, checkpoint_of, monkeypatch, most_open):
    """With room for one, even the snapshot has to go into the host's memory."""
    path, small = checkpoint_of("qwen35-Q1_0").path, EmulatedDevice(device.card)
    monkeypatch.setattr("bonsai_run.loader.open_device", lambda *_: small)
    lines = lines_of([[*TOKENS[:16], 1], [*TOKENS[:16], 2], [3]], [4, 4, 3])
    with bonsai_run.load(path, device="cuda") as model:
        want, engine = [cold(model, line) for line in lines], model.scheduler.engine
    size = engine.plan.sequence.size(30)
    small.vram = (
        sum(vram.vram_needed(engine.plan, device.card, 30))
        + (sequences - 1) * (2 * size + vram.HEADROOM_BYTES)
        + size // 4
    )
    with bonsai_run.load(path, device="cuda") as model:
        done = list(model.generate_many(lines))
        assert sequences > 1 or "too little VRAM" in next(model.generate_many([[5] * 3000])).error
    assert list(map(bits, done)) == want and done[1].timings["cache_n"] == 16
    assert most_open[0] == sequences


@pytest.fixture
def swaps(monkeypatch):
    return record_calls(monkeypatch, PrefixCache, "swap_out", id)


@devices("emulator", "gpu", "gpu-70-28")
def test_lines_that_outgrow_vram_wait_in_the_hosts_memory(
    device, on_device, checkpoint_of, monkeypatch, swaps, most_open
):
    """There is room for all lines as they start, and not for what they grow to.

    Neither a narrower step nor lines that drafts end early may make that room.
    """
    count, start, length = (2, 58, 8) if device.name == "emulator" else (20, 30, 900)
    path = checkpoint_of("qwen3-Q1_0" if device.name == "emulator" else "long-qwen35").path
    if device.name == "emulator":
        monkeypatch.setattr("bonsai_run.scheduler.admission._LOOKAHEAD_TOKENS", 2)
        monkeypatch.setattr("bonsai_run.scheduler.admission._MIN_GROWTH_TOKENS", 1)
        monkeypatch.setattr("bonsai_run.scheduler.admission._GROWTH_DIVISOR", 99)
    monkeypatch.setattr("bonsai_run.gpu.engine._PLENTY_BYTES", 1 << 60)
    lines = lines_of([TOKENS[i : i + start] for i in range(count)], [length] * count)
    with bonsai_run.load(path, device=on_device, speculation=Speculation(["none"])) as model:
        want, engine = [cold(model, line) for line in lines], model.scheduler.engine
        model.scheduler.step(Consumer())
        model.scheduler.prefix_cache.clear()
        assert engine.rows_step and engine.reserve_batch(count)  # which take their memory now
        room = count * engine.plan.sequence.size(start + length // 3) + 1000
        limit = engine.stream.held + vram.HEADROOM_BYTES + room
        monkeypatch.setattr(engine.stream, "limit", lambda _: limit)
        monkeypatch.setattr(engine, "reserve_prefill", lambda _: None)
        held = record_calls(
            monkeypatch, engine, "decode", lambda rows: engine.stream.held if len(rows) > 1 else 0
        )
        assert (
            list(map(bits, model.generate_many(lines))) == want
            and 0 < max(held) <= limit - vram.HEADROOM_BYTES
        )
    assert swaps and most_open[0] == count


@devices("cpu", "gpu")
def test_a_line_holds_only_the_cache_that_it_uses(device, on_device):
    lines = [{"prompt": [1], "max_tokens": 700, "ignore_eos": True}, *[{"prompt": QUESTION}] * 40]
    with bonsai_run.load("demo", device=on_device) as model:
        model.scheduler.load(ContextNeed(1, 1))
        prefix_cache = model.scheduler.prefix_cache
        assert (
            len(next(model.generate_many(lines[:1])).tokens)
            == 700
            < prefix_cache.sequences[0].sequence.context
            < 1000
        )
        assert {reply.text for reply in model.generate_many(lines[1:])} == {ANSWER}
        assert max(cached.sequence.context for cached in prefix_cache.sequences) < 800


def test_16_lines_of_the_27b_fit_into_12_gb_with_a_snapshot():
    """The driver's context takes up to 0.6 of them."""
    card, free = Card(90, 132, 232448), 11_400_000_000
    plan = vram.PlanChooser(card).choose(
        published_plan("27B", packs.PQ2_0), free, ContextNeed(1, 8192, sequences=64)
    )
    others = 15 * plan.sequence.size(319) + plan.sequence.snapshot_bytes
    wide = total_size(wide_sizes(plan, fit_geometry(plan, card), 16))
    assert plan.evicted == {Eviction.EMBEDDING} and vram.has_room(
        plan, card, free - others - wide, 319
    )


@pytest.mark.parametrize(
    ("sequences", "compact", "is_compact"),
    [(64, "auto", True), (8, "auto", False), (64, "off", False)],
)
def test_a_job_takes_the_compact_layout_if_few_items_fit_beside_its_document(
    sequences, compact, is_compact
):
    need = ContextNeed(1, 16384, sequences, likely_prompt=16_000)
    chooser = vram.PlanChooser(Card(90, 132, 232448), compact)
    plan = chooser.choose(published_plan("27B", packs.PTQ1_0), 11_400_000_000, need)
    assert (Eviction.TWO_BIT_LAYOUT in plan.evicted) == is_compact


def test_a_job_keeps_the_faster_layout_only_if_14_items_fit_with_all_that_they_need():
    card, whole = Card(90, 132, 232448), published_plan("2-27B", packs.PTQ1_0)
    need = ContextNeed(1, 16384, 64, likely_prompt=16_000)
    items = 14 * whole.sequence.size(384) + whole.sequence.snapshot_bytes
    items += total_size(wide_sizes(whole, fit_geometry(whole, card), 16))
    faster = whole.evicting({Eviction.EMBEDDING})
    enough = sum(vram.vram_needed(faster, card, 16_000)) + vram.HEADROOM_BYTES + items
    for free, is_compact in ((enough, False), (enough - 10**6, True)):
        plan = vram.PlanChooser(card).choose(whole, free, need)
        assert (Eviction.TWO_BIT_LAYOUT in plan.evicted) == is_compact


def test_a_documents_tokens_are_guessed_from_its_bytes():
    english, chinese = (Request(documents=[text * 1000]) for text in ("tree", "盆栽"))
    assert (english.likely_tokens, chinese.likely_tokens) == (1000, 1500)


@devices("cpu", "gpu")
def test_a_choice_needs_no_decode_step(device, on_device, most_open):
    options = dict(choices=["A bonsai is a tree", "No, it is not"], reasoning=False, logprobs=2)
    with bonsai_run.load("demo", device=on_device) as model:
        replies = list(model.generate_many([QUESTION, "Hello"], **options))
        assert most_open[0] == 0 and len(replies[0].tokens) > 3
        for reply, prompt in zip(replies, [QUESTION, "Hello"], strict=True):
            watched = model.generate(prompt, on_logits=lambda _: None, **options)
            assert bits(watched) == bits(reply) and watched.probabilities == reply.probabilities
        assert "cut" in next(model.generate_many([QUESTION], max_tokens=2, **options)).error


@devices("cpu", "gpu")
def test_calls_on_one_model_share_their_beginnings(device, on_device):
    first, second = "An oak grows slowly. " * 40, "A pine stays green. " * 40
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Hello"}]
    with (
        bonsai_run.load("demo", device=on_device) as model,
        bonsai_run.load("demo", device=on_device) as other,
    ):

        def unread(prompt, **options):
            options |= dict(prompt=prompt, max_tokens=5, logprobs=2, reasoning=False)
            reply = model.generate(**options)
            assert bits(reply) == cold(other, options)
            return reply.timings["prompt_n"] - reply.timings["cache_n"]

        assert unread("Why?", documents=[first]) > 300 and unread("Why?", documents=[second]) > 300
        assert unread("How?", documents=[first]) < 30 and unread("How?", documents=[second]) < 30
        assert unread(first * 4 + "Why?") > 1200 and unread(first * 4 + "How?") < 300
        for _ in range(5):
            assert unread(messages) < (200 if len(messages) == 2 else 60)
            messages += [
                {"role": "assistant", "content": "Hello there."},
                {"role": "user", "content": "And then?"},
            ]


def test_each_sampled_line_draws_its_own_seed_unless_it_is_given_one():
    def distinct(**options):
        replies = model.generate_many([[5]] * 3, max_tokens=12, ignore_eos=True, **options)
        return len({tuple(reply.tokens) for reply in replies})

    with bonsai_run.load("demo", device="cpu") as model:
        assert [
            distinct(temperature=9),
            distinct(temperature=9, seed=1),
            distinct(sampling=Sampling(9)),
        ] == [3, 1, 1]


@pytest.mark.usefixtures("keeps")
def test_every_request_option_is_a_key_of_a_line():
    penalised = {
        "prompt": "Hi",
        "frequency_penalty": 99,
        "repeat_last_n": -1,
        "max_tokens": 30,
        "ignore_eos": True,
    }
    lines = [
        penalised | {"raw": True},
        {"prompt": QUESTION, "reasoning_budget": 0},
        {"prompt": "Hi", "reasoning": 0},
    ]
    (varied, hasty, wrong), err = batch(*CPU, lines=lines, status=1)
    assert len(set(varied["tokens"])) == 30 and (hasty["reasoning"], hasty["text"]) == ("", ANSWER)
    assert wrong["error"].startswith("`reasoning` must be") and "ignored" not in err


def test_a_bad_request_fails_alone():
    with bonsai_run.load("demo", device="cpu") as model:
        done = list(
            model.generate_many(
                [
                    QUESTION,
                    b"bytes",
                    {"prompt": "Hi", "top_k": -1},
                    {"messages": [{"role": "user", "content": QUESTION}]},
                ]
            )
        )
        assert [reply.text for reply in done] == [ANSWER, "", "", ANSWER] and "`top_k`" in done[
            2
        ].error
        with pytest.raises(bonsai_run.BonsaiError, match="bytes"):
            done[1].read()
        replies = model.generate_many([QUESTION] * 20, max_tokens=2)
        next(replies)
        assert model.generate(QUESTION).read() == ANSWER
        assert [len(reply.tokens) for reply in replies] == [2] * 19


def test_a_line_whose_logits_overflow_fails_alone(monkeypatch):
    with bonsai_run.load("demo", device="cpu") as model:
        embed = bonsai_run.cpu.reference.Reference.embed
        monkeypatch.setattr(
            "bonsai_run.cpu.reference.Reference.embed",
            lambda self, ids: embed(self, ids) * (np.nan if 7 in ids else 1),
        )
        done = list(model.generate_many([QUESTION, [1, 7], QUESTION]))
    assert [reply.text for reply in done] == [ANSWER, "", ANSWER] and "not finite" in done[1].error


@devices("cpu", "gpu")
def test_a_long_batch_reads_little_ahead_and_does_not_grow(device, on_device):
    count, taken, sizes = 2000 if device else 400, [0], []

    def lines():
        for taken[0] in range(count):
            length = 1 + taken[0] * 37 % (300 if device else 20)
            yield {
                "prompt": [taken[0] % 5] * length,
                "max_tokens": taken[0] % (30 if device else 2),
            }

    with bonsai_run.load("demo", device=on_device) as model:
        for index, reply in enumerate(model.generate_many(lines(), ignore_eos=True)):
            assert reply.stop_reason == "length" and taken[0] - index <= 1024
            if index % (count // 10) == 0:
                held = model.scheduler.engine.stream.held if device else 0
                sizes.append(
                    (
                        sum(
                            isinstance(thing, Generation | Task | Snapshot | Sequence)
                            for thing in gc.get_objects()
                        ),
                        held,
                    )
                )
    assert (
        index == count - 1 and (np.max(sizes[5:], axis=0) <= 1.5 * np.max(sizes[:5], axis=0)).all()
    )


@pytest.mark.usefixtures("keeps")
def test_lines_take_their_own_options(demo):
    wild = {
        "prompt": "Hi",
        "temperature": 9,
        "top_k": 0,
        "top_p": 1,
        "min_p": 0,
        "max_tokens": 12.0,
        "reasoning": False,
    }
    lines = [
        wild,
        wild,
        wild | {"seed": 4},
        {"prompt": "Count to ten", "stop": ["three"], "logprobs": 1, "mine": "x"},
    ]
    rows, err = batch(
        *demo, "--ignore-eos", lines=[*lines, {"prompt": "Hi", "seed": "4"}, lines[3]], status=1
    )
    assert (
        len({tuple(row["tokens"]) for row in rows[:3]}) == 3
        and rows[2]["seed"] == 4
        and "seed" not in rows[3]
    )
    assert rows[3]["text"] == "one, two, " and len(rows[3]["logprobs"]) == len(rows[3]["tokens"])
    assert "whole number" in rows[4]["error"] and err.count('"mine"') == 1
    again, _ = batch(*demo, "--ignore-eos", "-s", str(rows[0]["seed"]), lines=lines[:3])
    assert [row["tokens"] for row in again] == [
        rows[0]["tokens"],
        rows[0]["tokens"],
        rows[2]["tokens"],
    ]


def test_documents_and_the_system_prompt_are_read_once(demo, tmp_path):
    (tmp_path / "system").write_text(SYSTEM)
    (tmp_path / "doc").write_text("An oak grows slowly. " * 9)
    options = (
        *demo,
        "-sysf",
        tmp_path / "system",
        "--doc",
        tmp_path / "doc",
        "--doc",
        tmp_path / "system",
        "-n",
        "0",
    )
    rows, _ = batch(
        *options,
        lines=[{"prompt": "Why?"}, {"prompt": "How?"}, {"prompt": "When?", "system": "Hi"}],
    )
    whole = cli(
        *demo,
        "-sys",
        SYSTEM,
        "-p",
        f"{'An oak grows slowly. ' * 9}\n\n{SYSTEM}\n\nHow?",
        "-n",
        "0",
        "--json",
    )[0]
    assert rows[1]["prompt_tokens"] == json.loads(whole)["prompt_tokens"]
    first, second, third = (row["timings"] for row in rows)
    again = 0 if "cpu" in demo else 15  # a GPU resumes at a whole span
    assert (
        first["cache_n"] == third["cache_n"] == 0
        and second["prompt_n"] - second["cache_n"] < 20 + again
    )
    read = second["prompt_per_second"] * second["prompt_ms"] / 1000
    assert read == pytest.approx(second["prompt_n"] - second["cache_n"])


@pytest.mark.usefixtures("keeps")
def test_ctrl_c_keeps_what_was_finished():
    quick, slow = {"prompt": QUESTION, "stop": "pot"}, {"prompt": "Hello", "max_tokens": 30_000}
    reader, writer = pty.openpty()
    command = [*COMMAND, *CPU, "--ignore-eos", "--batch", "-"]
    with subprocess.Popen(
        command, stdin=-1, stdout=-1, stderr=writer, env=ENVIRONMENT, bufsize=0
    ) as process:
        process.stdin.write(
            as_lines(
                quick | {"stop": "tree"},
                slow,
                {"prompt": "Hi", "max_tokens": 1, "reasoning": False},
            )
        )
        first, shown = json.loads(process.stdout.readline()), b""
        while b"1 lines done" not in shown:
            shown += os.read(reader, 4096)
        process.send_signal(signal.SIGINT)
        rest = [json.loads(line) for line in process.stdout]
    assert process.returncode == 130 and first["text"] == "A bonsai is a " and b"tok/s" in shown
    assert (
        rest[0] == {"error": "the run was interrupted", "line": 2} and len(rest[1]["tokens"]) == 1
    )


@pytest.mark.usefixtures("keeps")
def test_a_closed_pipe_ends_a_batch_that_never_does():
    with subprocess.Popen(
        [*COMMAND, *CPU, "-n", "0", "--batch", "-"], stdin=-1, stdout=-1, env=ENVIRONMENT, bufsize=0
    ) as process:
        process.stdin.write(as_lines({"prompt": "Hi"}))
        process.stdout.readline()
        process.stdout.close()
        with suppress(BrokenPipeError):
            deque((process.stdin.write(as_lines({"prompt": "Hi"})) for _ in range(100_000)), 0)
        assert process.wait(30) == 0
