"""What makes drafts cheap must leave them good: four bits, a short head, and unseen drafts."""

import gettext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import bonsai_run
from bonsai_run import Sampling
from bonsai_run.engine import KvTypes, SampleParams
from bonsai_run.files import packs
from bonsai_run.gpu import abi, draft_plan
from bonsai_run.gpu.short_head import HeadTiles
from bonsai_run.options.settings import Speculation
from bonsai_run.speculate.drafters import BlockDrafter, MtpDrafter
from tests.support.devices import devices, engine_for
from tests.support.drafters import DRAFTERS, PROMPTS, open_pair
from tests.support.loop import draft, prefill, record_calls, run, task_on
from tests.support.qwen import qwen_tokenizer

ROOT = Path(__file__).parents[2]


class ShortHeadOnly:
    """An engine that has a short head of the real size, and nothing else."""

    has_short_head = True

    def __init__(self):
        self.head = HeadTiles(draft_plan.SHORT_HEAD_TILES)

    def add_to_short_head(self, tokens):
        return list(map(self.head.admit, tokens))


def coverage(tokens):
    """Returns the fractions of an answer that could be drafted, and that had the short head."""
    engine = ShortHeadOnly()
    drafter = MtpDrafter(engine, None, 3)
    history, lacking, short = [], 0, 0
    for first in range(0, len(tokens), 3):
        accepted = tokens[first : first + 3]
        if drafter._wants_short_head(history):
            short += len(accepted)
            lacking += sum(not engine.head.holds(token) for token in accepted)
        history += accepted
    return 1 - lacking / len(tokens), short / len(tokens)


def translations(language):
    """The messages of a few programs, which are the only text in that language on most systems."""
    files = [gettext.find(name, "/usr/share/locale", [language]) for name in ("git", "coreutils")]
    if not all(files):
        pytest.skip(f"needs the messages of git and coreutils for {language}")
    with open(files[0], "rb") as git, open(files[1], "rb") as coreutils:
        catalogues = [gettext.GNUTranslations(file)._catalog for file in (git, coreutils)]
    return "\n".join(text for catalogue in catalogues for text in catalogue.values())


TEXTS = {
    "English": lambda: "".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md"))),
    "code": lambda: "".join(path.read_text() for path in sorted(ROOT.glob("bonsai_run/*.py"))),
    "German": lambda: translations("de"),
    "Chinese": lambda: translations("zh_CN"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_98_percent_of_a_text_can_be_drafted(name):
    tokens = qwen_tokenizer().encode(TEXTS[name]())[:20_000]
    draftable, with_short_head = coverage(tokens)
    assert draftable >= 0.98
    assert with_short_head > 0.8 or name in ("German", "Chinese")


def test_the_whole_head_is_used_for_as_long_as_the_short_one_lacks_tokens():
    drafter = MtpDrafter(ShortHeadOnly(), None, 3)
    rare = np.random.default_rng(0).integers(70_000, 248_000, 600).tolist()
    assert drafter._wants_short_head(rare[:5])
    assert not drafter._wants_short_head(rare[:20])
    assert not drafter._wants_short_head(rare)
    assert drafter._wants_short_head(rare * 4 + rare[:200])


@devices("emulator", "gpu", "gpu-80-28", "gpu-70-28")
@pytest.mark.parametrize("name", ["mtp-plain", "mtp-rotated"])
def test_a_short_head_drafts_the_best_of_its_tokens(name, device, tmp_path, monkeypatch):
    monkeypatch.setattr(draft_plan, "SHORT_HEAD_TILES", 12)
    target, model = open_pair(DRAFTERS[name], tmp_path)
    with engine_for(device, target, drafter=model) as engine:
        prefill(engine, sequence := engine.open_sequence(30), PROMPTS[0])
        for anchor in range(4):
            (best,) = draft(engine, sequence, anchor, 1)
            logits = engine.stream.read(engine.rows_step.logits(0), np.float32)
            held = list(filter(engine.drafter.short_head.tiles.holds, range(len(logits))))
            (short,) = draft(engine, sequence, anchor, 1, uses_short_head=True)
            assert short in held and logits[short] > logits[held].max() - 0.05 * logits.std()
            # The last tile has rows beyond the vocabulary.
            assert engine.add_to_short_head([best, 300])[0] == (best not in held)
            (short,) = draft(engine, sequence, anchor, 1, uses_short_head=True)
            assert logits[short] > logits[best] - 0.05 * logits.std()


@devices("emulator", "gpu", "gpu-70-28")
def test_dflash_drafts_from_a_short_head(device, tmp_path, monkeypatch):
    """Once the head holds the best tokens of a block, both heads give the same drafts."""
    monkeypatch.setattr(draft_plan, "SHORT_HEAD_TILES", 24)
    target, model = open_pair(DRAFTERS["dflash-rotated"], tmp_path)
    with engine_for(device, target, drafter=replace(model, top_k=1)) as engine:
        prefill(engine, sequence := engine.open_sequence(30), PROMPTS[0])
        blocks = {anchor: list(draft(engine, sequence, anchor, 5)) for anchor in range(3)}
        holds = engine.drafter.short_head.tiles.holds
        assert not all(holds(token) for block in blocks.values() for token in block)
        for anchor in blocks:
            assert all(map(holds, draft(engine, sequence, anchor, 5, uses_short_head=True)))
        for anchor, block in blocks.items():
            while any(engine.add_to_short_head(block)):
                pass  # A token may have taken the place of another of the block's.
            assert list(draft(engine, sequence, anchor, 5, uses_short_head=True)) == block


@devices("emulator", "gpu")
def test_the_demos_block_is_accepted_as_often_in_four_bits(device, on_device, monkeypatch):
    def acceptance():
        options = Speculation(["draft-mtp"], draft_n_max=3, draft_n_min=3)
        with bonsai_run.load("demo", device=on_device, speculation=options) as model:
            replies = [
                model.generate(prompt, max_tokens=24, reasoning=False)
                for prompt in ("What is a bonsai?", "Zq xv?")
            ]
            for reply in replies:
                reply.read()
            layout = model.scheduler.engine.plan.drafter.matmuls[0].layout
        accepted, drafted = (
            sum(reply.timings[key] for reply in replies) for key in ("draft_n_accepted", "draft_n")
        )
        return layout, accepted / drafted

    monkeypatch.setattr(MtpDrafter, "is_paced", False)
    layout, cheap = acceptance()
    monkeypatch.delattr(draft_plan.DraftPlan, "_choose_layout")
    exact_layout, exact = acceptance()
    assert layout == abi.FOUR_BIT != exact_layout and cheap >= 0.97 * exact > 0.5


def drafted_and_plain(engine, prompts, params):
    runs = []
    for is_drafted in (True, False):
        tasks, logits = [], [[] for _ in prompts]
        for prompt, rows in zip(prompts, logits, strict=True):
            sequence = engine.open_sequence(len(prompt) + 12)
            drafters = [BlockDrafter(engine, sequence, 3)] * is_drafted
            tasks.append(
                task_on(sequence, prompt, 7, params, drafters=drafters, on_logits=rows.append)
            )
        runs.append((run(engine, *tasks), [np.concatenate(rows).tobytes() for rows in logits]))
        assert bool(tasks[0].statistics.drafted_tokens) == is_drafted
    return runs


@devices("emulator", "gpu", "gpu-80-28", "gpu-75-68", "gpu-70-28")
@pytest.mark.parametrize(("lines", "cache"), [(1, "f16"), (2, "q4_0"), (9, "q8_0")])
def test_drafts_that_stay_on_the_device_change_no_bit(lines, cache, device, tmp_path):
    if lines > abi.STEP_ROWS and device.name == "emulator":
        pytest.skip("the emulator takes half a minute over these wide steps")
    target, model = open_pair(replace(DRAFTERS["mtp-rotated"], stored=packs.Q4_0), tmp_path)
    prompts = [PROMPTS[0][line : line + 4] for line in range(lines)]
    with engine_for(device, target, kv=KvTypes.named(cache, cache), drafter=model) as engine:
        drafted, plain = drafted_and_plain(
            engine, prompts, SampleParams(Sampling(temperature=1, seed=3))
        )
    assert drafted == plain


@devices("emulator", "gpu")
def test_the_host_does_not_wait_between_drafting_and_verifying(device, tmp_path, monkeypatch):
    target, model = open_pair(DRAFTERS["mtp-plain"], tmp_path)
    with engine_for(device, target, drafter=model) as engine:
        waits = record_calls(monkeypatch, engine.drafter, "_await_drafts", int)
        waits_before_step = record_calls(monkeypatch, engine, "decode", lambda rows: len(waits))
        drafted_and_plain(engine, [PROMPTS[0][:4]], SampleParams())
    assert len(waits) > 2 and waits_before_step[: len(waits)] == list(range(len(waits)))


@devices("emulator", "gpu")
def test_a_drafter_whose_logits_are_not_finite_only_drafts_badly(device, tmp_path):
    target, model = open_pair(DRAFTERS["mtp-plain"], tmp_path)
    norm = model.tensors["nextn.enorm.weight"]
    broken = {"nextn.enorm.weight": replace(norm, data=np.full_like(norm.data, 0xFF))}
    with engine_for(
        device, target, drafter=replace(model, tensors=model.tensors | broken)
    ) as engine:
        drafted, plain = drafted_and_plain(engine, [PROMPTS[0][:4]], SampleParams())
    assert drafted == plain
