"""What users of a release rely on. Later versions may add to all of this, and change none of it.

`data/released/` holds their flags, and files that they wrote.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

import bonsai_run
from bonsai_run.cli.commands import MAIN
from bonsai_run.cli.subcommands import COMMANDS
from tests.support.command import ANSWER, CPU, QUESTION, as_json, cli

DATA = Path(__file__).parents[1] / "data" / "released"
FLAGS = json.loads((DATA / "flags.json").read_text())
ANSWER_KEYS = "text reasoning prompt_tokens tokens stop_reason timings"
TIMING_KEYS = "prompt_n prompt_ms prompt_per_second predicted_n predicted_ms predicted_per_second"
BENCH_KEYS = """model_filename model_type model_size gpu_info engine type_k type_v n_prompt n_gen
    n_depth avg_ns
    stddev_ns avg_ts stddev_ts samples_ts gb_per_s bandwidth_share vram_bytes"""
UNSET_KEYWORDS = """system template template_kwargs max_tokens reasoning reasoning_effort
    reasoning_budget json_schema
    grammar choices logprobs on_reasoning on_logits"""
INFO_KEYS = """architecture layers delta_net_layers parameters vocabulary max_context pack
    rotation_block file_bytes
    context vram_bytes"""


def has_keys(result, keys):
    return set(keys.split()) <= result.keys()


@pytest.mark.parametrize("name", FLAGS)
def test_flags(name):
    options = COMMANDS.get(name, MAIN).options.values()
    is_switch = {flag: option.type.is_flag for option in options for flag in option.flags.split()}
    is_switch |= {flag: False for option in options for flag in option.file_flags.split()}
    released = {
        flag: kind == "switch" for kind, flags in FLAGS[name].items() for flag in flags.split()
    }
    assert released.items() <= is_switch.items()


def test_json_keys():
    result = as_json(*CPU, "-p", QUESTION, "--spec-type", "draft-mtp")
    assert has_keys(result, ANSWER_KEYS) and has_keys(
        result["timings"], f"{TIMING_KEYS} draft_n draft_n_accepted"
    )
    out, _ = cli(
        *CPU,
        "--batch",
        "-",
        stdin=b'{"id": 1, "prompt": "Hello", "system": "Hi"}\n{"id": 2}',
        status=1,
    )
    good, bad = map(json.loads, out.splitlines())
    assert has_keys(good, f"id {ANSWER_KEYS}") and has_keys(bad, "id error line")
    assert has_keys(json.loads(cli("info", "-m", "demo", "--json")[0]), INFO_KEYS)
    bench = ("bench", *CPU, "-p", "0", "-n", "2", "-r", "1", "-o", "json")
    assert has_keys(json.loads(cli(*bench)[0])[0], BENCH_KEYS)
    drafting = json.loads(cli(*bench, "--spec-type", "ngram-mod")[0])[0]
    assert has_keys(drafting, "test n_depth avg_ms stddev_ms plain_steps avg_ts")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (("-p", QUESTION), 0),
        (("-p", QUESTION, "--reasoning", "off", "-n", "2"), 0),
        (("-p", QUESTION, "-n", "2"), 1),
        (("-f", "absent"), 1),
        (("-p", QUESTION, "--top-p", "2"), 2),
    ],
)
def test_exit_statuses(arguments, status):
    """`test_cli.py` holds those for a closed pipe and for Ctrl-C."""
    assert bool(cli(*CPU, *arguments, "-q", status=status)[1]) == bool(status)


def test_python_keywords_and_their_defaults():
    load = dict(
        device="auto",
        engine=None,
        context=0,
        cache_type_k="f16",
        cache_type_v="f16",
        compact="auto",
    )
    load |= dict(
        speculation=None, prompt_cache=None, prompt_cache_read_only=False, kv_mean_center=None
    )
    generate = dict(
        raw=False, sampling=bonsai_run.Sampling(), stop=(), ignore_eos=False, documents=(), tools=()
    )
    generate |= dict.fromkeys(UNSET_KEYWORDS.split())
    with bonsai_run.load(path="demo", **load | {"device": "cpu"}) as model:
        assert (
            bonsai_run.load("demo", **load).loader.settings
            == bonsai_run.load("demo").loader.settings
        )
        assert (
            isinstance(model, bonsai_run.Model)
            and model.generate(prompt=QUESTION, **generate).read() == ANSWER
        )
    sampling = dict(
        temperature=0, top_k=20, top_p=0.95, min_p=0, repeat_penalty=1, presence_penalty=0, seed=0
    )
    speculation = dict(
        types=(),
        draft_model=None,
        draft_n_max=None,
        ngram_n_match=24,
        ngram_n_min=48,
        ngram_n_max=64,
    )
    for kind, fields in (
        ("Sampling", sampling),
        ("Speculation", speculation | {"lookup_cache": None}),
    ):
        in_order = list(dataclasses.asdict(getattr(bonsai_run, kind)()).items())
        assert in_order[: len(fields)] == list(fields.items())


def test_python_objects():
    with bonsai_run.load("demo", device="cpu") as model:
        assert model.sampling(temperature=0.5, top_k=None, seed=3) == bonsai_run.Sampling(
            0.5, seed=3
        )
        tokens = model.tokenizer.encode(QUESTION)
        assert b"".join(map(model.tokenizer.piece, tokens)).decode() == QUESTION
        reply = model.generate(QUESTION)
        assert reply.stop_reason is None and "".join(reply) == reply.text == ANSWER
        assert all(hasattr(reply, key) for key in ANSWER_KEYS.split()) and has_keys(
            reply.timings, TIMING_KEYS
        )


def test_lookup_cache_version_1(tmp_path):
    cache = shutil.copy(DATA / "lookup-cache-1", tmp_path)
    options = (
        "--lookup-cache",
        cache,
        "--spec-ngram-mod-n-match",
        "4",
        "--spec-ngram-mod-n-min",
        "2",
    )
    out, err = cli(*CPU, "-p", QUESTION, "--json", *options)
    result = json.loads(out)
    assert (
        not err
        and result["text"] == ANSWER
        and result["timings"]["draft_n_accepted"] > 0.7 * len(result["tokens"])
    )


def test_mean_keys_version_1():
    assert cli(*CPU, "-p", QUESTION, "-ctk", "q4_0", "--kv-mean-center", DATA / "mean-keys-1") == (
        ANSWER + "\n",
        "",
    )


def test_resume_version_1_keeps_its_answers_wherever_their_items_move(tmp_path):
    out = Path(shutil.copy(DATA / "resume-1-text", tmp_path))
    stored = [json.loads(line) for line in out.read_bytes().splitlines()]
    job = (*CPU, "--lines", "-", "--reasoning", "off", "-n", "60", "-o", out, "--resume")
    assert "none of its answers" in cli(*job, stdin=b"Other\n", status=1)[1]
    cli(*job, stdin=b"New\nHello\nWhat is a bonsai?\n")
    _, second, third = (json.loads(line) for line in out.read_bytes().splitlines())
    assert [third["timings"], second["timings"]] == [each["timings"] for each in stored]
    assert (third["id"], third["text"]) == (3, stored[0]["text"])


def test_resume_version_1_runs_its_choices_again_and_loses_none(tmp_path):
    out = Path(shutil.copy(DATA / "resume-1", tmp_path))
    job = ("-p", "Hi", "--choice", "+", "--choice", "#", "--reasoning", "off", "--lines", "-")
    cli(*CPU, *job, "-o", out, "--resume", stdin=b"a\nb\nc\n")
    assert out.read_bytes().count(b'"coverage"') == 3
    assert Path(f"{out}.old").read_bytes() == (DATA / "resume-1").read_bytes()
