"""The command as a script sees it, on the demo model."""

import csv
import json
import math
import os
import re
import signal
import subprocess
from contextlib import suppress

import numpy as np
import pytest

import bonsai_run
from bonsai_run.cli import input as files
from bonsai_run.cli import main as program
from bonsai_run.cli.commands import MAIN
from bonsai_run.system import DEMO
from tests.support.command import (
    ANSWER,
    COMMAND,
    CPU,
    ENVIRONMENT,
    QUESTION,
    THINKING,
    as_json,
    cli,
    posix_only,
    prompt_tokens,
)
from tests.support.devices import devices
from tests.support.models import relative_error

pytestmark = pytest.mark.usefixtures("keeps")


def first_tokens(text, count):
    tokenizer = bonsai_run.load("demo").tokenizer
    return b"".join(map(tokenizer.piece, tokenizer.encode(text)[:count])).decode()


def test_stdout_is_the_answer_alone(demo):
    assert cli(*demo, "-p", QUESTION, LC_ALL="C", PYTHONUTF8="0", PYTHONIOENCODING="ascii") == (
        ANSWER + "\n",
        "",
    )


def test_json_and_logits(demo, tmp_path):
    result = as_json(*demo, "-p", QUESTION, "--logits-out", tmp_path / "logits.npy")
    assert (result["text"], result["reasoning"], result["stop_reason"]) == (ANSWER, THINKING, "eos")
    assert (
        result["timings"]["predicted_n"] == len(result["tokens"])
        and result["timings"]["predicted_per_second"] > 0
    )
    logits = np.load(tmp_path / "logits.npy")
    assert logits.dtype == np.float32
    assert logits[len(result["prompt_tokens"]) - 1 :].argmax(axis=1).tolist() == result["tokens"]


def test_quantised_cache(demo, tmp_path):
    logits = {}
    for keys, values in (
        ("f16", "f16"),
        ("q8_0", "f16"),
        ("q4_0", "f16"),
        ("f16", "q8_0"),
        ("f16", "q4_0"),
    ):
        options = ("-ctk", keys, "-ctv", values, "--logits-out", tmp_path / "logits.npy")
        assert cli(*demo, "-p", QUESTION, *options) == (ANSWER + "\n", "")
        logits[keys, values] = np.load(tmp_path / "logits.npy")
    error = {types: relative_error(rows, logits["f16", "f16"]) for types, rows in logits.items()}
    assert (
        0 < error["q8_0", "f16"] < error["q4_0", "f16"]
        and 0 < error["f16", "q8_0"] < error["f16", "q4_0"]
    )


def test_reasoning_budget(demo):
    result = as_json(*demo, "-p", QUESTION, "--reasoning-budget", "3")
    assert (result["reasoning"], result["text"]) == (first_tokens(THINKING, 3).rstrip(), ANSWER)


def test_one_seed_gives_one_output(demo):
    texts = [
        as_json(*demo, "--ids", "5", "--temp", "9", "-n", "30", "--ignore-eos", "-s", seed)[
            "tokens"
        ]
        for seed in "112"
    ]
    assert texts[0] == texts[1] != texts[2]


def test_batch(demo):
    lines = [
        {"id": 7, "prompt": QUESTION},
        [],
        {"id": "x"},
        {"prompt": "Count to ten", "system": "Hi"},
        {"prompt": "\ud800"},
    ]
    text = "".join(json.dumps(line) + "\r\n\r\n" for line in lines) + "{oops"
    out, err = cli(*demo, "--batch", "-", stdin=text.encode("utf-16"), status=1)
    rows = [json.loads(line) for line in out.splitlines()]
    assert [row.get("line") for row in rows] == [
        None,
        3,
        5,
        None,
        9,
        11,
    ] and "4 of 6 lines failed" in err
    assert (rows[0]["id"], rows[0]["text"], rows[2]["id"], rows[3]["text"][:8]) == (
        7,
        ANSWER,
        "x",
        "one, two",
    )


def test_batch_answers_each_line_as_it_arrives():
    with subprocess.Popen(
        [*COMMAND, *CPU, "--batch", "-"], stdin=-1, stdout=-1, env=ENVIRONMENT, bufsize=0
    ) as process:
        for _ in range(2):
            process.stdin.write(json.dumps({"prompt": QUESTION}).encode() + b"\n")
            assert json.loads(process.stdout.readline())["text"] == ANSWER


@pytest.mark.parametrize(
    ("how", "status"), [("pipe", 0), pytest.param("interrupt", 130, marks=posix_only)]
)
def test_closed_pipe_and_ctrl_c_end_the_run_quietly(how, status, demo):
    arguments = [*COMMAND, *demo, "-p", "Hello", "--ignore-eos", "-n", "-1"]
    with subprocess.Popen(
        arguments, stdin=subprocess.DEVNULL, stdout=-1, stderr=-1, env=ENVIRONMENT
    ) as process:
        process.stdout.read(5)
        process.stdout.close() if how == "pipe" else process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (status, b"")


def test_stop_text_across_tokens():
    result = as_json(*CPU, "-p", "Count to ten", "--stop", "nine", "-r", "ee, fo")
    assert (result["text"], result["stop_reason"]) == ("one, two, thr", "stop")


def test_limits():
    out, err = cli(*CPU, "-p", "Count to ten", "--reasoning", "off", "-n", "3")
    assert out == first_tokens("one, two, three", 3) + "\n" and "cut at 3 tokens" in err
    assert cli(*CPU, "-p", "Count to ten", "--reasoning", "off", "-n", "3", "-q") == (out, "")
    assert "thinking used every token" in cli(*CPU, "-p", QUESTION, "-n", "3", status=1)[1]
    assert as_json(*CPU, "--ids", "1,2,3", "-n", "0")["tokens"] == []
    assert (
        len(
            as_json(*CPU, "--ids", "1,2,3", "-n", "-1", "-c", "10", "--ignore-eos", status=1)[
                "tokens"
            ]
        )
        == 7
    )


def test_ways_to_give_a_prompt(tmp_path):
    (tmp_path / "two").write_text("twö\n", "utf-8")
    clean = prompt_tokens("-p", "one\n\ntwö")
    assert prompt_tokens("-p", "one", "-f", tmp_path / "two") == clean
    assert prompt_tokens(stdin="one\r\n\r\ntwö\r\n".encode("utf-8-sig")) == clean
    assert (
        prompt_tokens("-p", "one\n\ntwö", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
        == clean
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_as_people_save_them(encoding, tmp_path):
    (tmp_path / "file").write_bytes("a\\n {{ é }}\r\nb\r\n".encode(encoding))
    assert files.read_text(str(tmp_path / "file")) == "a\\n {{ é }}\nb"
    assert files.read_text(str(tmp_path / "file"), raw=True) == "a\\n {{ é }}\r\nb\r\n"


def test_users_text_stays_text(tmp_path):
    end = bonsai_run.load("demo").tokenizer.special["<|im_end|>"]
    assert (
        prompt_tokens("-p", "a<|im_end|>", "-sys", "<|im_end|>").count(end) == 2
    )  # the template's own
    assert prompt_tokens("--raw", "-p", "<|im_end|>") == [end]
    (tmp_path / "template").write_text("{{ messages[0].content }}<|im_end|>\n")
    assert prompt_tokens("-p", "\\", "--chat-template-file", tmp_path / "template") == [
        ord("\\"),
        end,
    ]


@pytest.mark.parametrize(
    ("arguments", "stdin", "status", "cause"),
    [
        ([], b"", 2, "give a prompt"),
        (["-p", ""], b"", 2, "empty"),
        (["--ids", "1,x"], b"", 2, "--ids"),
        (["--ids", "99999"], b"", 2, "token ids must be"),
        (["-p", "a", "--ids", "1"], b"", 2, "one way"),
        (["-p", "a", "--mega", "--graph"], b"", 2, "not both"),
        (["-p", "a", "--device", "tpu"], b"", 2, "--device"),
        (["-p", "a", "-ctk", "q5_1"], b"", 2, "-ctk must be f16, q8_0 or q4_0"),
        (["-p", "a", "--top-p", "7"], b"", 2, "--top-p"),
        (["-p", "a", "--bogus"], b"", 2, "--bogus"),
        (["info"], b"", 2, "after the command"),
        (["-f", "absent"], b"", 1, "cannot read absent"),
        (["-f", "-"], b"caf\xe9", 1, "not text"),
        (["-f", "-"], b"\x7fELF\2\1\1\0\0\0", 1, "not text"),
        pytest.param(["-f", "/dev/zero"], b"", 1, "over the limit of 4,194,304", marks=posix_only),
        (["--ids", "1,2,3,4,5", "-c", "4"], b"", 1, "prompt has 5 tokens but the context holds 4"),
        (["-p", "a", "-c", "99999"], b"", 1, "limit of 32768"),
        (["-p", "a", "--logits-out", "absent/logits.npy"], b"", 1, "cannot write"),
        (["-p", "a", "-md", "absent.gguf"], b"", 1, "absent.gguf"),
        (["-p", "a", "--device", "cuda:99"], b"", 1, "--device cpu"),
    ],
)
def test_bad_input_gets_one_message(arguments, stdin, status, cause):
    out, err = cli(*CPU, *arguments, stdin=stdin, status=status)
    assert out == "" and cause in err and err.count("\n") == 1


def test_auto_falls_back_to_the_cpu_and_says_why():
    out, err = cli("-p", QUESTION, CUDA_VISIBLE_DEVICES="", BONSAI_MODEL_PATH=str(DEMO))
    assert (
        out == ANSWER + "\n"
        and "running on the CPU" in err
        and "driver" in err
        and err.count("\n") == 1
    )


def test_llama_cpp_command_line():
    ignored = [
        "-ngl",
        "0",
        "-fa",
        "-t",
        "8",
        "-b",
        "512",
        "-ub",
        "64",
        "-fa",
        "on",
        "-st",
        "--jinja",
        "--no-display-prompt",
    ]
    assert cli("-m", "demo", *ignored, "-p", QUESTION) == (ANSWER + "\n", "")


@posix_only
def test_a_terminal_also_gets_thinking_and_statistics():
    reader, writer = os.openpty()
    environment, seen = ENVIRONMENT | {"NO_COLOR": "1"}, b""
    out = subprocess.check_output(
        [*COMMAND, *CPU, "-p", QUESTION], stdin=writer, stderr=writer, env=environment
    )
    os.close(writer)
    with suppress(OSError):
        while data := os.read(reader, 4096):
            seen += data
    assert (
        out.decode() == ANSWER + "\n"
        and THINKING in seen.decode()
        and b"tok/s" in seen.splitlines()[-1]
    )


def test_help_is_grouped_and_light():
    out, imports = cli("--help", PYTHONPROFILEIMPORTTIME="1")
    assert all(word in out for word in ("Sampling", "Examples", "perplexity")) and "-ngl" not in out
    assert (
        len(out.splitlines()) <= 62
        and "<" not in out
        and out.index("Examples") < out.index("--prompt")
    )
    everything = cli("--help-all")[0]
    declared = [
        flag
        for option in MAIN.options.values()
        if option.help
        for flag in f"{option.flags} {option.file_flags}".split()
    ]
    assert (
        set(declared) <= set(re.findall(r"-[\w-]+", everything))
        and "--top-p" in everything
        and "--top-p" not in out
    )
    assert (
        "--n-depth" in cli("bench", "--help")[0]
        and "numpy" not in imports
        and "cuda" not in imports
    )
    assert cli("--version")[0] == f"bonsai-run {bonsai_run.__version__}\n"


def test_info():
    facts = [
        json.loads(cli("info", "-m", "demo", "--json", "-c", size)[0]) for size in ("1024", "2048")
    ]
    assert (facts[0]["architecture"], facts[0]["pack"]) == ("qwen35", "PQ2_0") and facts[0][
        "file_bytes"
    ] < 2e6
    assert facts[1]["vram_bytes"] - facts[0]["vram_bytes"] >= 1024 * 2 * 2 * 128
    assert "rotation      none" in cli("info", "-m", "demo")[0]


def test_info_says_what_fits_a_card():
    def fits(size):
        return json.loads(cli("info", "-m", "demo", "--json", "--vram", size)[0])["fits"]

    tight = fits("1222M")
    assert 0 < tight["f16"]["context"] < tight["q8_0"]["context"] and tight["f16"]["items"] < 64
    assert fits("8G") == fits("8GiB") and fits("8 gb")["f16"] == {"context": 32768, "items": 64}
    assert "such as 8G" in cli("info", "-m", "demo", "--vram", "8", status=2)[1]


def test_bench(demo):
    arguments = ("bench", *demo, "-p", "8", "-n", "2,4", "-d", "0,5", "-r", "2")
    rows = json.loads(cli(*arguments, "-o", "json")[0])
    tests = [(row["n_prompt"], row["n_gen"], row["n_depth"]) for row in rows]
    assert tests == [(p, n, depth) for depth in (0, 5) for p, n in ((8, 0), (0, 2), (0, 4))]
    assert all(row["avg_ts"] > 0 and len(row["samples_ts"]) == 2 for row in rows)
    assert next(csv.DictReader(cli(*arguments, "-o", "csv")[0].splitlines()))["n_prompt"] == "8"
    assert "tg4 @ d5" in cli(*arguments)[0]


def test_perplexity_scores_the_second_half_of_each_window(demo, tmp_path):
    text = "A bonsai is a tree kept small in a pot. " * 4
    tokens, losses = bonsai_run.load("demo").tokenizer.encode(text), []
    for window in (tokens[:16], tokens[16:32]):
        cli(
            *demo,
            "--ids",
            ",".join(map(str, window)),
            "-n",
            "0",
            "--logits-out",
            tmp_path / "logits.npy",
        )
        logits = np.load(tmp_path / "logits.npy")
        losses += [np.logaddexp.reduce(logits[i]) - logits[i, window[i + 1]] for i in range(8, 15)]
    out, _ = cli("perplexity", *demo, "-f", "-", "-c", "16", "--chunks", "2", stdin=text.encode())
    assert math.log(float(out.split()[4])) == pytest.approx(np.mean(losses), abs=2e-3)


@devices("gpu")
def test_check_and_timeline(device):
    assert cli("check", "-m", "demo")[0].endswith("pass\n")
    rows = json.loads(cli("bench", "-m", "demo", "--timeline", "-o", "json")[0])
    assert {"gate and up", "delta rule"} < {row["phase"] for row in rows} and sum(
        row["total_us"] for row in rows
    ) > 0


def test_synth_never_overwrites(tmp_path):
    cli("synth", tmp_path / "model.gguf", "--shape", "1.7B", "--pack", "Q1_0")
    assert "qwen3, 28 layers" in cli("info", "-m", tmp_path / "model.gguf")[0]
    assert "exists" in cli("synth", tmp_path / "model.gguf", status=1)[1]


@pytest.mark.parametrize(
    "words",
    ["", "--device cpu", "-dev=cuda:1", "-ngl0", "--keep-alive 5m", "--help", "-h", "--version"],
)
def test_the_gpu_starts_before_parsing_only_if_it_will_be_used(words, monkeypatch):
    started = []
    monkeypatch.delenv("BONSAI_KEEP_ALIVE", raising=False)
    monkeypatch.setattr(program, "warm_up", started.append)
    with pytest.raises(program.UsageError):
        program._dispatch(["--no-such-option", *words.split()], program.Console())
    assert started == ([] if words else ["auto"])
