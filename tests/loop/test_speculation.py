"""The n-gram drafter, its file, pacing, and speculation from the command line."""

import json
import subprocess

import numpy as np
import pytest

import bonsai_run
from bonsai_run import Speculation
from bonsai_run.gpu.plan import Plan
from bonsai_run.gpu.vram import HEADROOM_BYTES, vram_needed
from bonsai_run.speculate import lookup_cache
from bonsai_run.speculate.drafters import NgramDrafter
from bonsai_run.speculate.lookup_cache import LookupCache
from bonsai_run.speculate.ngram import EMPTY, NgramTable
from bonsai_run.speculate.speculator import MAX_PAUSE, Pace
from tests.support.command import ANSWER, COMMAND, CPU, ENVIRONMENT, QUESTION, as_json, cli
from tests.support.devices import devices
from tests.support.drafters import DRAFTERS, open_pair
from tests.support.loop import collecting_warnings
from tests.support.models import edited

TEXT = np.random.default_rng(0).integers(0, 250_000, 400).tolist()
VOCABULARY = [b"%d" % token for token in range(250_000)]
SHORT_NGRAMS = (
    "--spec-ngram-mod-n-match",
    "4",
    "--spec-ngram-mod-n-min",
    "2",
    "--spec-ngram-mod-n-max",
    "96",
)


def table_of(text=TEXT):
    table = NgramTable(24)
    table.insert(text)
    return table


def taught():
    return NgramDrafter(table_of(), 48, 96)


def test_buckets_are_llama_cpps():
    slot = 0
    for token in TEXT[:24]:
        slot = (slot * 6364136223846793005 + token) % 2**64
    assert table_of().buckets[slot % 2**22] == TEXT[24] + 1


def test_draft_lengths():
    assert taught().draft(TEXT[:50], 1000, 1000, None) == TEXT[50:146]
    assert taught().draft(TEXT[:352], 1000, 1000, None) == TEXT[352:]
    assert (
        taught().draft(TEXT[:353], 1000, 1000, None)
        == []
        == taught().draft(TEXT[:23], 7, 1000, None)
    )


def test_a_long_draft_is_handed_out_to_its_end():
    drafter, length = taught(), 304
    while draft := drafter.draft(TEXT[:length], 7, 1000, None):
        assert draft == TEXT[length : length + 7]
        length += 8
    assert length == 400


@pytest.mark.parametrize("at_once", [False, True])
def test_a_long_text_does_not_cut_drafts_short(at_once):
    other = np.random.default_rng(1).integers(0, 250_000, 100_000).tolist()
    table, alone = table_of(TEXT + other * at_once), table_of()
    table.insert(other)
    assert ((alone.buckets != EMPTY) & (alone.buckets != table.buckets)).sum() > 3
    assert table.continuation(TEXT[:24], 376) == TEXT[24:]


def test_five_poor_drafts_clear_the_table():
    drafter, history = taught(), []
    for attempt in range(6):
        history += [attempt, *TEXT[40 * attempt : 40 * attempt + 24]]
        assert bool(drafter.draft(history, 7, 1000, None)) == (attempt < 5)


def test_pace():
    poor, good, length, rounds = Pace(0), Pace(0), 0, 0
    while length < 5000:
        poor.record(-1, length + 1), good.record(2, length + 1)
        length, rounds = max(length + 1, poor.resume_at), rounds + 1
    assert rounds < 60 and poor.pause == MAX_PAUSE and good.resume_at == 0


def opened(path, vocabulary=VOCABULARY):
    with collecting_warnings() as warnings:
        return LookupCache(path, table := NgramTable(24), vocabulary), table, warnings


def saved(path, text=TEXT):
    cache, table, _ = opened(path)
    table.insert(text)
    cache.save()
    return path


def test_version_1_still_opens(tmp_path):
    # This is the digest of the vocabulary below.
    digest = "36bbe50ed96841d10443bcb670d6554f0a34b761be67ec9c4a8ad2c0c44ca42c"
    (tmp_path / "cache").write_bytes(
        b"BONSAI-NGRAM" + bytes.fromhex(f"01000000 18000000 {digest} 0dd1c22d 05000000 00000000")
    )
    _, table, warnings = opened(tmp_path / "cache", [b"abcde"])
    assert not warnings and np.flatnonzero(table.buckets != EMPTY).tolist() == [5]


def test_two_runs_at_once_both_keep_what_they_learned(tmp_path):
    (first, one, _), (second, two, _) = opened(tmp_path / "cache"), opened(tmp_path / "cache")
    one.insert(TEXT[:200]), two.insert(TEXT[200:])
    first.save(), second.save()
    table = opened(tmp_path / "cache")[1]
    assert (
        table.continuation(TEXT[:30], 50) == TEXT[30:80]
        and table.continuation(TEXT[:230], 50) == TEXT[230:280]
    )


def test_a_kill_while_saving_leaves_the_old_file(tmp_path, monkeypatch):
    before = saved(tmp_path / "cache").read_bytes()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(lookup_cache.os, "fsync", lambda _: exit(9))
        saved(tmp_path / "cache", TEXT[::-1])
    assert (tmp_path / "cache").read_bytes() == before
    assert (
        len(saved(tmp_path / "cache", TEXT[::-1]).read_bytes()) > len(before)
        and len(list(tmp_path.iterdir())) == 1
    )


@pytest.mark.parametrize(
    ("change", "vocabulary", "cause"),
    [
        (lambda data: data[:-8], VOCABULARY, "damaged"),
        (lambda data: data[:-1] + b"\1", VOCABULARY, "damaged"),
        (lambda data: data[:12] + b"\2" + data[13:], VOCABULARY, "version 2"),
        (lambda data: b"my notes", VOCABULARY, "no lookup cache"),
        (lambda data: data, VOCABULARY[::-1], "another vocabulary"),
    ],
)
def test_unusable_file_is_ignored_and_kept(change, vocabulary, cause, tmp_path):
    (tmp_path / "cache").write_bytes(content := change(saved(tmp_path / "cache").read_bytes()))
    cache, table, warnings = opened(tmp_path / "cache", vocabulary)
    assert (table.buckets == EMPTY).all()
    table.insert(TEXT)
    cache.save()
    assert (
        len(warnings) == 1 and cause in warnings[0] and (tmp_path / "cache").read_bytes() == content
    )


def test_the_demos_mtp_block_is_accepted(demo):
    result = as_json(*demo, "-p", QUESTION, "--spec-type", "draft-mtp", "--spec-draft-n-max", "2")
    drafted, accepted = (result["timings"][key] for key in ("draft_n", "draft_n_accepted"))
    # On a GPU, the demo's steps are too short for drafts to pay, so they soon pause.
    assert result["text"] == ANSWER and accepted > 0.8 * drafted > (20 if "cpu" in demo else 0)


def test_unlikely_and_short_drafts_are_dropped():
    def drafted(*options):
        result = as_json(
            *CPU,
            "-p",
            "Zq xv?",
            "-n",
            "40",
            "--reasoning",
            "off",
            "--spec-type",
            "draft-mtp",
            *options,
        )
        return result["text"], result["timings"]["draft_n"]

    (text, usual), sure = drafted(), drafted("--spec-draft-p-min", "0.9999999")
    assert sure[0] == text and sure[1] < usual and drafted("--spec-draft-n-min", "8") == (text, 0)


def drafts_by_default(device, path="demo", **options):
    """The text, and whether it was drafted and a draft model was loaded."""
    with (
        collecting_warnings() as warnings,
        bonsai_run.load(path, device=device, **options) as model,
    ):
        (reply := model.generate(QUESTION, max_tokens=6, reasoning=False, ignore_eos=True)).read()
        assert not warnings
        return reply.text, "draft_n" in reply.timings, model.scheduler.engine.max_drafts > 0


@devices("emulator", "gpu")
def test_auto_drafts_where_that_gains(device, on_device):
    text, *plain = drafts_by_default(on_device, speculation=Speculation(["none"]))
    assert plain == [False, False] and drafts_by_default(on_device) == (text, True, True)
    assert (
        drafts_by_default(on_device, engine="graph")
        == drafts_by_default("cpu")
        == (text, False, False)
    )


@devices("emulator")
def test_auto_does_without_an_mtp_block_that_cannot_run(device, on_device, tmp_path):
    path = edited(tmp_path, DRAFTERS["mtp-plain"], tensors={"blk.3.nextn.enorm.weight": None})
    assert drafts_by_default(on_device, path)[1:] == (True, False)
    with pytest.raises(bonsai_run.BonsaiError, match="enorm"):
        bonsai_run.load(path, speculation=Speculation(["draft-mtp"]))


@devices("emulator")
def test_auto_gives_up_its_mtp_block_for_context(device, on_device, monkeypatch):
    with bonsai_run.load("demo", device=on_device) as model:
        plan = Plan(model.checkpoint, drafter=model.loader.drafter)
        monkeypatch.setattr(
            device,
            "vram",
            device.used_bytes() + sum(vram_needed(plan, device.card, 60)) + HEADROOM_BYTES,
        )
        for count, has_block in ((2, True), (model.context - 60, False)):
            next(reply := model.generate(QUESTION, max_tokens=count, reasoning=False))
            assert bool(model.scheduler.engine.max_drafts) == has_block
            reply.close()


@pytest.mark.parametrize(
    "line",
    [
        "-ngl 99 -fa on -c 0 --log-disable --temp 0.5 --top-p 0.85 --top-k 20 --min-p 0 "
        "--reasoning-budget 0 "
        '--reasoning-format none --chat-template-kwargs {"enable_thinking":false} -st',
        "-ngl 99 -fa on --temp 1.0 --top-p 0.95 --top-k 20 --min-p 0.05 -n 16384 --jinja -np 1 "
        "--no-mmproj -fit off",
        "--temp 0.7 --top-p 0.8 --presence-penalty 1.5 --repeat-penalty 1 --repeat-last-n 64 "
        "-rea off --single-turn",
        "--spec-type draft-mtp --spec-draft-n-max 2 --spec-draft-n-min 0 --spec-draft-p-min 0.0",
        "--spec-type draft-mtp,ngram-mod --spec-draft-p-min 0.3 -ngl 999 -ngld 999 "
        "--spec-draft-ngl 999 --temp 0 -e",
    ],
)
def test_the_flags_that_bonsai_is_published_with(line):
    assert cli(*CPU, "-p", QUESTION, "-s", "1", *line.split())[0].startswith(ANSWER[:8])


@pytest.mark.parametrize(
    "limit",
    [
        ("-n", "29", "--reasoning", "off"),
        ("-c", "47", "--reasoning", "off"),
        ("--stop", "small"),
        ("--reasoning-budget", "6"),
        ("--temp", "5", "-s", "1", "-n", "60", "--reasoning", "off", "--ignore-eos"),
    ],
    ids=lambda limit: limit[0],
)
def test_limits_hold_in_the_middle_of_a_draft(limit, demo, tmp_path):
    results = []
    for types in ("none", "ngram-mod,draft-mtp"):
        options = (
            *limit,
            "--spec-type",
            types,
            *SHORT_NGRAMS,
            "--logits-out",
            tmp_path / "logits.npy",
        )
        result = as_json(*demo, "-p", QUESTION, *options, status=int("-c" in limit))
        results.append(
            (
                result["text"],
                result["tokens"],
                result["stop_reason"],
                (tmp_path / "logits.npy").read_bytes(),
            )
        )
    assert results[0] == results[1] and result["timings"]["draft_n"] > 0


def test_the_table_lasts_across_batch_lines_and_runs(tmp_path):
    """It runs on the CPU. On a GPU, the steps' times decide how soon the demo's drafts pause."""
    options = (
        *CPU,
        "--spec-type",
        "ngram-mod",
        "--lookup-cache",
        tmp_path / "cache",
        *SHORT_NGRAMS,
    )
    out, _ = cli(
        *options,
        "-np",
        "1",
        "--batch",
        "-",
        stdin=(json.dumps({"prompt": QUESTION}) + "\n").encode() * 2,
    )
    results = [*map(json.loads, out.splitlines()), as_json(*options, "-p", QUESTION)]
    accepted = [result["timings"]["draft_n_accepted"] / len(result["tokens"]) for result in results]
    assert (
        all(result["text"] == ANSWER for result in results)
        and accepted[0] < 0.2
        and min(accepted[1:]) > 0.7
    )


def test_parallel_runs_share_one_file(tmp_path):
    options = (*CPU, "--lookup-cache", tmp_path / "cache", *SHORT_NGRAMS)
    prompts = (QUESTION, "Count to ten", "Hello")
    runs = [
        subprocess.Popen([*COMMAND, *options, "-p", prompt], stdout=-3, stdin=-3, env=ENVIRONMENT)
        for prompt in prompts
    ]
    assert [run.wait(60) for run in runs] == [0, 0, 0]
    assert all(
        as_json(*options, "-p", prompt)["timings"]["draft_n_accepted"] > 15 for prompt in prompts
    )


def test_md_alone_picks_the_type(demo, tmp_path):
    target, _ = open_pair(DRAFTERS["dflash-rotated"], tmp_path)
    options = (
        *demo,
        "-m",
        target.path,
        "--ids",
        "1,2,3",
        "-n",
        "40",
        "--ignore-eos",
        "--temp",
        "1",
        "-s",
        "4",
    )
    drafted = as_json(*options, "-md", tmp_path / "drafter.gguf", "--spec-draft-n-max", "3")
    assert drafted["tokens"] == as_json(*options, "--spec-type", "none")["tokens"]
    assert drafted["timings"]["draft_n"] > 0
    if "cpu" in demo:  # On a GPU, the measured times decide, and other programs disturb those.
        assert drafted["timings"]["draft_n"] < 30, "a drafter that does not pay should pause"
    assert (
        "is a draft-dflash drafter"
        in cli(*options, "-md", tmp_path / "drafter.gguf", "--spec-type", "draft-dspark", status=1)[
            1
        ]
    )
    assert "does not fit" in cli(*demo, "-p", "a", "-md", tmp_path / "drafter.gguf", status=1)[1]
    assert "needs the drafter's file" in cli(*options, "--spec-type", "draft-dspark", status=2)[1]


def test_bench_reports_speculation_apart(demo):
    rows = json.loads(
        cli(
            "bench", *demo, "--spec-type", "ngram-mod,draft-mtp", "-n", "8", "-r", "1", "-o", "json"
        )[0]
    )
    assert [row["test"].split()[0] for row in rows] == [
        "plain",
        "verify",
        "n-gram",
        "n-gram",
        "round",
    ]
    assert all(row["avg_ms"] > 0 for row in rows)


def test_bench_times_speculation_at_each_depth_and_width():
    options = (
        "--spec-type",
        "ngram-mod",
        "-n",
        "2",
        "-r",
        "1",
        "-d",
        "0,3",
        "-npl",
        "1,2",
        "--temp",
        "1",
    )
    rows = json.loads(cli("bench", *CPU, *options, "-o", "json")[0])
    plain = [(row["n_depth"], row["n_parallel"]) for row in rows if row["test"] == "plain token"]
    assert plain == [(0, 1), (0, 2), (3, 1), (3, 2)]
