"""Small cards: the 1.75-bit layout, an embedding on the host, and refusals whose advice works."""

import json
import re

import numpy as np
import pytest

import bonsai_run
from bonsai_run.cli.parser import with_flags
from bonsai_run.engine import ContextNeed, KvTypes
from bonsai_run.errors import BonsaiError, OutOfMemoryError
from bonsai_run.eviction import Eviction
from bonsai_run.files import packs
from bonsai_run.files.checkpoint import open_checkpoint
from bonsai_run.files.synth import RandomDrafter, RandomModel
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Card
from bonsai_run.gpu.plan import COMPACT_EVICTIONS, Plan
from bonsai_run.gpu.vram import (
    HEADROOM_BYTES,
    PlanChooser,
    VramUse,
    describe_evictions,
    vram_needed,
)
from bonsai_run.options.sampling import GREEDY
from bonsai_run.options.settings import MTP
from tests.support.command import cli
from tests.support.devices import GPUS, devices, engine_for
from tests.support.emulator import EmulatedDevice
from tests.support.loop import check_against_plain, logits_of
from tests.support.models import CASES, SMALL_HYBRID, cut, damaged, published_plan

pytestmark = pytest.mark.usefixtures("folds_early")
SMALL_CARD, Q4 = Card(80, 28, 101376), KvTypes.named("q4_0", "q4_0")


NOTHING = frozenset()


def check_same_bits(device, checkpoint, tokens, read):
    runs = []
    for evicted in (NOTHING, COMPACT_EVICTIONS):
        with engine_for(device, checkpoint, evicted=evicted) as engine:
            runs.append(logits_of(engine, tokens, read=read))
            if evicted:
                check_against_plain(engine, [7], [(1, 3)], GREEDY)
    assert np.array_equal(*runs) and abi.COMPACT in {
        matrix.layout for matrix in engine.plan.matmuls
    }
    return engine.plan


@devices("emulator", "emulator-90", "emulator-70")
def test_compact_weights_give_the_same_bits_emulated(device, checkpoint_of):
    check_same_bits(device, checkpoint_of("rotated-tied"), [5, 200, 17, 3], 3)


@devices(*GPUS)
@pytest.mark.parametrize("name", ["rotated-tied", "qwen3-PQ2_0", "qwen35-PQ2_0", "width-2-27B"])
def test_compact_weights_give_the_same_bits(name, device, checkpoint_of):
    tokens = np.resize(CASES[name].tokens, 150).tolist()
    for read in (20, 140):
        check_same_bits(device, checkpoint_of(name), tokens[: read + 6], read)


@devices("emulator", "gpu")
def test_a_matrix_with_the_fourth_code_stays_at_two_bits(device, tmp_path):
    checkpoint = damaged(
        "qwen35-PQ2_0", tmp_path, "blk.0.ffn_up.weight", lambda data: data[-1, -1:].fill(0xC0)
    )
    plan = check_same_bits(device, checkpoint, [1, 2, 3], 2)
    assert [matrix.name for matrix in plan.matmuls if matrix.layout != abi.COMPACT] == [
        "blk.0.ffn_gate.weight"
    ]
    assert plan.on_host == {"token_embd.weight"}


@devices("emulator", "gpu")
@pytest.mark.parametrize("byte", [None, 2, 3, 4, -1])
def test_the_file_is_scanned_only_once_the_upload_has_met_a_fourth_code(byte, on_device, tmp_path):
    def plant(data):
        if byte:
            data[-1, byte] = 3 << 2 * (byte % 4)

    path = damaged("qwen35-PQ2_0", tmp_path, "blk.0.ffn_up.weight", plant).path
    answers = []
    for compact in ("off", "on"):
        with bonsai_run.load(path, device=on_device, compact=compact) as model:
            answers.append(model.generate([1, 2, 3], max_tokens=1, logprobs=5).samples[0].logprobs)
            layouts = [matrix.layout for matrix in model.scheduler.engine.plan.matmuls]
    assert answers[0] and answers[0] == answers[1]
    assert len(layouts) - layouts.count(abi.COMPACT) == bool(byte)
    assert ("with_fourth_code" in vars(model.checkpoint)) == bool(byte)


@pytest.mark.parametrize("pack", [packs.PQ2_0, packs.TQ2_0], ids=lambda pack: pack.name)
def test_a_scale_is_no_code(pack):
    blocks = pack.encode(
        np.ones((2, pack.group), np.int8), np.array([0x3FFF] * 2, np.uint16).view(np.float16)
    )
    assert not pack.has_fourth_code(blocks)
    blocks[1, 9] = 0x0C
    assert pack.has_fourth_code(blocks)


def test_the_rotated_27b_fits_an_8_gb_card():
    free, plain = (
        7_400_000_000 - 560_000_000,
        published_plan("2-27B", packs.PTQ1_0, kv=Q4),
    )  # The driver takes 0.56 GB.
    plan = PlanChooser(SMALL_CARD).choose(plain, free, ContextNeed.exactly(32768))
    assert (
        plan.evicted == COMPACT_EVICTIONS
        and VramUse(plan, SMALL_CARD).fit_context(free, ContextNeed(32768, 32768)) == 32768
    )


@pytest.mark.parametrize(
    ("compact", "free", "evicted"),
    [
        ("auto", 9e9, NOTHING),
        ("auto", 7.6e9, {Eviction.EMBEDDING}),
        ("auto", 7e9, COMPACT_EVICTIONS),
        ("off", 7e9, {Eviction.EMBEDDING}),
        ("on", 9e9, COMPACT_EVICTIONS),
    ],
)
def test_it_gives_up_only_what_it_must(compact, free, evicted):
    assert (
        PlanChooser(SMALL_CARD, compact)
        .choose(
            published_plan("27B", packs.PTQ1_0),
            free,
            ContextNeed.exactly(4096),
        )
        .evicted
        == evicted
    )


def test_a_context_that_nobody_asked_for_leaves_headroom():
    budget = VramUse(plan := published_plan("27B", packs.PQ2_0), SMALL_CARD)
    context = budget.fit_context(10**10, ContextNeed(10, 100_000))
    assert 0 <= 10**10 - HEADROOM_BYTES - sum(vram_needed(plan, SMALL_CARD, context)) < 5e6
    assert budget.fit_context(10**10, ContextNeed(context + 7000, context + 7000)) == context + 7000
    tight = sum(vram_needed(plan, SMALL_CARD, 3000))
    assert budget.fit_context(tight, ContextNeed(10, 100_000)) == 2058, "a short answer comes first"


@pytest.mark.parametrize(
    ("pack", "free", "context", "named"),
    [
        (packs.PTQ1_0, 9.0e9, 32768, ["q8_0", "q4_0", "--compact on", "Q1_0", "-c"]),
        (packs.PTQ1_0, 8.3e9, 32768, ["q4_0", "--compact on", "Q1_0", "-c"]),
        (packs.Q2_0, 7.2e9, 4096, ["PQ2_0", "Q1_0"]),
        (packs.Q1_0, 3e9, 4096, []),
    ],
)
def test_a_refusal_names_what_fits(pack, free, context, named):
    def fits(pack=pack, context=context, evicted=NOTHING, **options):
        return (
            sum(
                vram_needed(
                    published_plan("27B", pack, evicted=evicted, **options), SMALL_CARD, context
                )
            )
            <= free
        )

    with pytest.raises(OutOfMemoryError) as caught:
        VramUse(published_plan("27B", pack), SMALL_CARD).fit_context(
            int(free), ContextNeed(context, context)
        )
    shorter = re.search(r"fits is -c (\d+)", message := with_flags(str(caught.value)))
    ways = {
        "q8_0": ("-ctk q8_0" in message, fits(kv=KvTypes.named("q8_0", "q8_0"))),
        "q4_0": ("-ctk q4_0" in message, fits(kv=Q4)),
        "--compact on": ("with --compact on" in message, fits(evicted=COMPACT_EVICTIONS)),
        "PQ2_0": ("PQ2_0" in message, fits(packs.PTQ1_0, evicted=COMPACT_EVICTIONS)),
        "Q1_0": ("(Q1_0)" in message, fits(packs.Q1_0)),
        "-c": (bool(shorter), shorter and fits(context=int(shorter[1]))),
    }
    assert [way for way, (is_named, works) in ways.items() if is_named] == named
    assert all(ways[way][1] for way in named)


@devices("emulator")
def test_a_full_card_takes_the_compact_layout_by_itself(device, tmp_path, monkeypatch):
    path = RandomModel(
        cut("8B", 1, hidden=512, feed_forward=1024, heads=1, kv_heads=1), packs.PQ2_0
    ).write(tmp_path / "m")
    needs = vram_needed(Plan(open_checkpoint(path), evicted=COMPACT_EVICTIONS), device.card, 64)
    monkeypatch.setattr(
        "bonsai_run.loader.open_device", lambda *_: EmulatedDevice(device.card, sum(needs) + 4096)
    )
    with bonsai_run.load(path, context=64) as model:
        reply = model.generate([1, 2], max_tokens=2, ignore_eos=True)
        reply.read()
        assert (
            len(reply.tokens) == 2 and model.vram.weights == needs.weights and model.vram.cache > 0
        )
    with (
        bonsai_run.load(path, context=64, compact="off") as model,
        pytest.raises(BonsaiError, match="too little"),
    ):
        model.generate([1, 2])


@devices("emulator")
def test_a_later_request_gets_the_layout_that_a_fresh_process_would(device, tmp_path, monkeypatch):
    path = RandomModel(
        cut("8B", 1, hidden=512, feed_forward=8192, heads=1, kv_heads=1), packs.PQ2_0
    ).write(tmp_path / "m")
    plain = Plan(open_checkpoint(path))
    card = EmulatedDevice(device.card, sum(vram_needed(plain, device.card, 60)) + 4096)
    monkeypatch.setattr("bonsai_run.loader.open_device", lambda *_: card)
    monkeypatch.setattr("bonsai_run.gpu.vram.HEADROOM_BYTES", 0)
    with bonsai_run.load(path) as model:
        paused = model.generate([1, 2], max_tokens=9, ignore_eos=True)
        next(paused)
        assert model.scheduler.engine.plan.evicted == NOTHING
        next(long := model.generate([3, 4], max_tokens=300, ignore_eos=True))
        assert model.scheduler.engine.plan.evicted and long.task.sequence.context == 302
        del long
        assert paused.read() == model.generate([1, 2], max_tokens=9, ignore_eos=True).text
        assert "2 bits a weight, because 302 tokens" in model.scheduler.engine.given_up
        for _ in range(3):
            model.generate([1, 2], max_tokens=1, ignore_eos=True).read()
        assert model.scheduler.engine.plan.evicted == NOTHING, "short requests get the speed back"


def test_an_8_gb_card_keeps_the_mtp_block_and_loses_no_context():
    plain = published_plan("2-27B", packs.PTQ1_0)
    first = published_plan("2-27B", packs.PTQ1_0, drafter_kind=MTP)
    free, need = 7_400_000_000, ContextNeed(30, 30 + 16384)
    plan = PlanChooser(SMALL_CARD).choose(first, free, need)
    assert (
        plan.drafter and plan.evicted == PlanChooser(SMALL_CARD).choose(plain, free, need).evicted
    )
    assert not PlanChooser(SMALL_CARD).choose(first, free, need._replace(least=8000)).drafter


@pytest.mark.parametrize(("items", "cause"), [(64, "64 items at once"), (2, "16384 tokens")])
def test_the_cause_of_an_eviction_is_whatever_needs_most(items, cause):
    free, need = 7_400_000_000, ContextNeed(1, 16384, items)
    plan = PlanChooser(SMALL_CARD).choose(published_plan("2-27B", packs.PTQ1_0), free, need)
    assert f"because {cause}" in describe_evictions(plan, SMALL_CARD, free, need)


@devices("emulator", "gpu")
def test_the_mtp_block_goes_when_the_cache_needs_its_room(device, on_device, monkeypatch):
    def answer(**settings):
        with bonsai_run.load("demo", device=on_device, compact="off", **settings) as model:
            reply = model.generate([5] * 60, max_tokens=12, ignore_eos=True, logprobs=2)
            next(reply)
            drafted_at_first = bool(model.scheduler.engine.max_drafts)
            if drafted_at_first:
                shrink_card_to(model.scheduler.engine, reply.task)
            reply.read()
            return reply.logprobs, drafted_at_first, model.scheduler.engine

    def shrink_card_to(engine, task):
        """Leaves the sequence no room to grow, and the card none for the drafter."""
        task.sequence.context = len(task.history)
        monkeypatch.setattr(task.sequence, "resize", run_out_of_memory)
        monkeypatch.setattr("bonsai_run.gpu.vram.HEADROOM_BYTES", 1 << 50)

    def run_out_of_memory(_context):
        raise OutOfMemoryError

    want, *_ = answer(speculation=bonsai_run.Speculation(["none"]))
    got, drafted_at_first, engine = answer()
    assert got == want and drafted_at_first and not engine.max_drafts
    assert "MTP block's drafts" in engine.given_up


@devices("emulator")
@pytest.mark.parametrize(
    ("parallel", "evicted"), [(None, {Eviction.OPTIONAL_DRAFTER, Eviction.EMBEDDING}), (2, NOTHING)]
)
def test_a_job_that_vram_holds_back_leaves_out_the_embedding_and_an_optional_drafter(
    parallel, evicted, device, tmp_path, monkeypatch
):
    path = RandomDrafter.published(MTP, RandomModel(SMALL_HYBRID, packs.PQ2_0)).write(
        tmp_path / "m"
    )
    free = (
        sum(vram_needed(Plan(open_checkpoint(path)), device.card, 64)) + HEADROOM_BYTES + 30_000_000
    )
    monkeypatch.setattr(
        "bonsai_run.loader.open_device", lambda *_: EmulatedDevice(device.card, free)
    )
    with bonsai_run.load(path, context=64) as model:
        (reply,) = model.generate_many([[1, 2]], parallel=parallel, max_tokens=1, ignore_eos=True)
        plan = model.scheduler.engine.plan
        assert (
            len(reply.tokens) == 1
            and plan.evicted == evicted
            and bool(plan.drafter) == (evicted == NOTHING)
        )


def test_info_splits_the_vram():
    plain, compact = (
        cli("info", "-m", "demo", "--json", "--compact", switch)[0] for switch in ("auto", "on")
    )
    plain, compact = map(json.loads, (plain, compact))
    assert list(plain["vram_split"]) == ["weights", "cache", "state", "scratch", "driver"]
    assert sum(plain["vram_split"].values()) == plain["vram_bytes"] > compact["vram_bytes"]


@devices("gpu")
def test_verbose_splits_the_vram(device):
    assert re.search(
        r"weights [\d.]+, cache [\d.]+, state [\d.]+, scratch",
        cli("-m", "demo", "-p", "Hello", "-v")[1],
    )
