"""Nothing is lost or goes wrong in silence, with odd models, streams and llama.cpp's habits."""

import json
import os
import pty
import shlex
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import numpy as np
import pytest

import bonsai_run
from bonsai_run.engine import Scores
from bonsai_run.system import DEMO, gpu_index
from tests.support.command import (
    ANSWER,
    COMMAND,
    CPU,
    ENVIRONMENT,
    QUESTION,
    THINKING,
    as_json,
    batch,
    cli,
    prompt_tokens,
    shell,
)
from tests.support.models import write_scripted

pytestmark = pytest.mark.usefixtures("keeps")

EOS, CLOSE = "<|im_end|>", "</think>"
# Scripted models start to think after a tab. They answer after a colon, or after the newline that
# closes the thinking.
TEMPLATE = (
    "{{ messages[0].content }}"
    "{{ '<think></think>:' if enable_thinking is false else '<think>\\t' }}"
)
MARKED = {"tokenizer.chat_template": TEMPLATE}


@pytest.fixture
def saying(tmp_path):
    return lambda *chains: (
        "-m",
        write_scripted(tmp_path / "model.gguf", *chains, **MARKED),
        "--device",
        "cpu",
    )


@pytest.mark.parametrize("option", ["--logits-out", "--lookup-cache", "--prompt-cache"])
def test_no_output_replaces_an_input_or_another_kind_of_file(option, tmp_path):
    other, empty = shutil.copy(DEMO, tmp_path), tmp_path / "empty"
    empty.touch()
    cli(
        *CPU,
        "-p",
        QUESTION * 9,
        "-n",
        "0",
        option,
        other,
        status=2 if option == "--logits-out" else 0,
    )
    assert (
        "would overwrite the file of -sysf"
        in cli(*CPU, "-p", "Hi", "-sysf", empty, option, empty, status=2)[1]
    )
    assert "file of stdout" in shell(f"$B -p Hi {option} new > new", status=2, cwd=tmp_path)[1]
    assert (tmp_path / "demo.gguf").read_bytes() == DEMO.read_bytes() and not empty.read_bytes()


def test_closed_streams_corrupt_no_file(tmp_path):
    shell(
        "$B -p Hello --logits-out want.npy; $B -p Hello -v --logits-out got.npy 2>&- <&-",
        cwd=tmp_path,
    )
    assert "stdout" in shell("$B -p Hello --logits-out got.npy >&-", status=1, cwd=tmp_path)[1]
    assert np.array_equal(np.load(tmp_path / "got.npy"), np.load(tmp_path / "want.npy"))
    assert shell("$B --help > /dev/full", status=1)[1].count("\n") == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_other_signals_clean_up_as_ctrl_c_does(number, tmp_path):
    files = (
        "--logits-out",
        "logits.npy",
        "--lookup-cache",
        "lookup",
        "--spec-ngram-mod-n-match",
        "2",
    )
    command = [*COMMAND, *CPU, "-p", "Hello", "--ignore-eos", "-n", "-1", *files]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=-1, stderr=-1, env=ENVIRONMENT, cwd=tmp_path
    ) as process:
        process.stdout.read(5)
        process.send_signal(number)
        assert (process.wait(30), process.stderr.read(), os.listdir(tmp_path)) == (
            128 + number,
            b"",
            ["lookup"],
        )


def test_a_reply_without_an_answer_fails(saying):
    model = saying(["\t", CLOSE, EOS], [":", EOS])
    for reasoning in ("on", "off"):
        assert "without an answer" in cli(*model, "-p", "Hi", "--reasoning", reasoning, status=1)[1]
    assert "without an answer" in batch(*model, lines=[{"prompt": "Hi"}], status=1)[0][0]["error"]


def test_a_turn_that_ends_while_thinking_is_closed_once(saying):
    out, err = cli(*saying(["\t", "h", EOS], ["\n", "Y", EOS]), "-p", "Hi", "--json")
    assert (json.loads(out)["reasoning"], json.loads(out)["text"]) == (
        "h",
        "Y",
    ) and "thinking was closed" in err
    err = cli(*saying(["\t", "h", EOS], ["\n", EOS]), "-p", "Hi", "-q", status=1)[1]
    assert "ended its turn" in err and "-n" not in err


def test_thinking_that_never_ends(saying, monkeypatch):
    model = saying(["\t", "a", "b", "a"], ["\n", "Y", EOS])
    assert "--temp auto" in cli(*model, "-p", "Hi", "-n", "20", status=1)[1]
    assert "raise -c" in cli(*model, "-p", "Hi", "-c", "20", status=1)[1]
    monkeypatch.setattr("bonsai_run.options.request.DEFAULT_TOKENS", 50)
    with (
        bonsai_run.load(model[1], device="cpu") as loaded,
        pytest.warns(match="`temperature=auto`"),
    ):
        reply = loaded.generate("Hi")
        assert (reply.read(), reply.reasoning, reply.error) == ("Y", "ab" * 25, None)


def test_escape_codes_reach_a_pipe_but_no_terminal(saying):
    model, (reader, writer), seen = saying([":", "\x1b", "[", "2", "J", EOS]), pty.openpty(), b""
    assert cli(*model, "-p", "Hi", "-rea", "off")[0] == "\x1b[2J\n"
    subprocess.run(
        [*COMMAND, *model, "-p", "Hi", "-rea", "off"],
        stdin=writer,
        stdout=writer,
        env=ENVIRONMENT,
        check=True,
    )
    os.close(writer)
    with suppress(OSError):
        seen += os.read(reader, 99)
    assert seen == b"[2J\r\n"


def test_repeated_files(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name + "\n")
    assert prompt_tokens("-f", "a", "-f", "b", cwd=tmp_path) == prompt_tokens("-p", "a\n\nb")
    rows = json.loads(
        cli("bench", *CPU, "-m", DEMO, "-p", "1", "-n", "0", "-r", "1", "-o", "json")[0]
    )
    assert len(rows) == 2


@pytest.mark.parametrize(
    ("arguments", "stdin", "warning"),
    [
        ("-p Hi -m demo", b"", "-m is given 2 times"),
        ("-p Hi --raw --chat-template-file a", b"", "no template"),
        ("--ids 1 --reasoning off", b"", "no template"),
        ("-p Hi --raw --reasoning-budget 3", b"", "--reasoning-budget is ignored"),
        ("--batch -", b"\n", "no lines"),
        ('-p Hi --chat-template-kwargs {"style":1}', b"", "does not use 'style'"),
        ("-p Hi --logprobs 1", b"", "only with --json"),
    ],
)
def test_nothing_is_dropped_without_a_warning(arguments, stdin, warning, tmp_path):
    for name, text in {"a": "a", "b": "b"}.items():
        (tmp_path / name).write_text(text)
    assert warning in cli(*CPU, "-n0", *arguments.split(), stdin=stdin, cwd=tmp_path)[1]


@pytest.mark.parametrize(
    ("arguments", "stdin", "status", "cause"),
    [
        ("--batch - -sysf -", b"Hi", 2, "all read stdin"),
        ("-p a -sys Be --chat-template-file -", b"{{ messages[0].role }}", 1, "leaves out"),
        (
            "--messages -",
            b'[{"role": "user", "content": "a", "content": "b"}]',
            1,
            '"content" twice',
        ),
        ("--tools - -p a", b'[{"name": "f"}]', 1, "cannot show the model any tools"),
        ("--tool-choice required -p a", b"", 2, "needs --tools"),
        ("--doc - -p a", ("a" + "\u0301\u0323" * 100_000).encode(), 1, "combining marks"),
        ("-p a --resume", b"", 2, "needs -o"),
        ("-p a -o out", b"", 2, "-o is for"),
        ("-p a --each", b"", 2, "needs some files"),
        ("--lines - --batch -", b"", 2, "give one of"),
        ("-p a -mli", b"", 2, "no option -mli"),
        ("-p a -hx", b"", 2, "no option -hx"),
        ("-p a -nkvo", b"", 2, "no option -nkvo"),
        ("-p a --top_k=3", b"", 2, "--top-k"),
        ("question", b"", 2, '-p "text"'),
        ("-p a -c -1", b"", 2, "bonsai-run: -c must"),
        ("-p a -n -2", b"", 2, "bonsai-run: -n "),
        ("-p a --temp warm", b"", 2, "--temp"),
        ("-p a --lora x", b"", 1, "--lora x: there is no such file"),
        ("-p a --reasoning-effort \udcff", b"", 1, "--reasoning-effort holds bytes"),
        ("-p a --logits-out=", b"", 1, "cannot write"),
        ("-p a --logits-out .", b"", 1, "cannot write"),
        ("-p a --logits-out " + "x" * 300, b"", 1, "too long"),
        ("-p a --chat-template-file -", b"{{ prompt }}Hi", 1, "leaves out the prompt"),
        ("-f -", b"one\ncaf\xe9", 1, "line 2; convert it, as with `iconv"),
        ("--batch -", b'[\n{"prompt": "a"}\n]', 1, "jq -c '.[]'"),
        ("--batch /dev/zero", b"", 1, "far over the limit"),
        ("--ids " + "1," * 32768 + "1 -c 99", b"", 1, "holds 99; shorten it"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_the_one_message_that_applies(arguments, stdin, status, cause):
    out, err = cli(*CPU, *arguments.split(), stdin=stdin, status=status)
    assert out == "" and cause in err and err.count("\n") == 1


def test_other_commands(tmp_path):
    assert "--device cpu" not in cli("check", "-m", "demo", CUDA_VISIBLE_DEVICES="", status=1)[1]
    assert (
        "tg1" in cli("bench", *CPU, "-p", "0", "-n", "1", "-r", "1", "--spec-type", "none,none")[0]
    )
    assert (
        "no MTP block"
        in cli("synth", tmp_path / "model.gguf", "--shape", "1.7B", "--drafter", "mtp", status=2)[1]
    )


def test_perplexity_past_any_float(monkeypatch):
    from bonsai_run.cli import perplexity

    monkeypatch.setattr("bonsai_run.cpu.engine.score", lambda *_: Scores((-1e4,), ()))
    with pytest.raises(bonsai_run.BonsaiError, match="mean loss"):
        perplexity.Scorer(bonsai_run.load("demo", device="cpu"), print).measure(
            QUESTION * 4, 8, 1, None
        )


def test_output_is_always_json():
    out, _ = cli(
        *CPU,
        "-n",
        "0",
        "--batch",
        "-",
        stdin=b'{"id": 1e999, "prompt": "a"}\n{"id": "\\udc00\\u009b", "prompt": "a"}',
        status=1,
    )
    rows = [json.loads(line, parse_constant=pytest.fail) for line in out.splitlines()]
    assert "finite" in rows[0]["error"] and rows[1]["id"] == "\udc00\x9b" and "\x9b" not in out


def test_a_budget_of_nothing_has_true_timings():
    start = time.perf_counter()
    timings = as_json(*CPU, "-p", QUESTION * 20, "--reasoning-budget", "0", "-n", "9")["timings"]
    assert (
        timings["predicted_ms"] / 10 < timings["prompt_ms"] < 1000 * (time.perf_counter() - start)
    )


def test_a_template_file_loses_one_last_newline(tmp_path):
    (tmp_path / "template").write_bytes(b"{{ messages[0].content }}\r\n\r\n")
    assert prompt_tokens("-p", "+", "--chat-template-file", tmp_path / "template") == [*b"+\n"]


def test_verbose_names_the_pack_and_rotation(checkpoint_of):
    err = cli(
        "-m", checkpoint_of("rotated-tied").path, "--device", "cpu", "--ids", "1", "-n", "0", "-v"
    )[1]
    assert "(PTQ1_0, Hadamard rotation in blocks of 512)" in err and "Sampling(" not in err
    assert (
        "no low-bit file"
        in cli("-m", checkpoint_of("floats").path, "--device", "cpu", "--ids", "1", "-n", "0")[1]
    )


VENDORS = """-ngl 99 -fa on -c 8192 --log-disable --temp 0.5 --top-p 0.85 --top-k 20 --min-p 0
    --reasoning-budget 0
    --reasoning-format none --chat-template-kwargs '{"enable_thinking": false}' -st"""


def test_the_vendors_command_line_and_the_users_after_it():
    options = (*shlex.split(VENDORS), "-m", "demo", "-p", QUESTION, "--temperature", "0")
    ignored = ("-ngld", "9", "-tb", "2", "-cnv", "--no-mmap", "--mlock", "--no-warmup", "-np", "1")
    assert cli(*options, *ignored, CUDA_VISIBLE_DEVICES="") == (ANSWER + "\n", "")
    out, err = cli(*options, "--device", "none", "-rea", "on", "--reasoning-budget", "-1", "-v")
    assert out == f"<think>\n{THINKING}\n</think>\n\n{ANSWER}\n" and "tok/s" in err
    assert (
        "--device cpu" in cli(*options, "--device", "CUDA77", status=1)[1]
        and gpu_index("CUDA77") == 77
    )


def test_what_a_word_means_does_not_depend_on_the_files_that_exist(tmp_path):
    shutil.copy(DEMO, tmp_path / "li")
    assert "no option -mli" in cli("-mli", "-p", "Hi", status=2, cwd=tmp_path)[1]
    assert cli(*CPU, "-qn0", "-p", "-mli", "-fa") == ("\n", "")


def test_a_home_folder_is_expanded(tmp_path):
    cli(*CPU, "-p", "Hi", "-n", "0", "--logits-out=~/x.npy", HOME=str(tmp_path))
    assert np.load(tmp_path / "x.npy").ndim == 2


def test_a_broken_template_fails_a_batch_once(tmp_path):
    (tmp_path / "template").write_text("{% if %}")
    rows, err = batch(
        *CPU, "--chat-template-file", tmp_path / "template", lines=[{"prompt": "Hi"}] * 3, status=1
    )
    assert rows == [] and "chat template failed in line 1" in err


def test_other_spellings():
    long = (
        "-dev",
        "none",
        "--predict",
        "99",
        "--reverse-prompt",
        " is",
        "--spec-draft-model",
        DEMO,
    )
    assert cli("-m", "demo", "-p", QUESTION, *long)[0] == "A bonsai\n"
    assert prompt_tokens("--no-conversation", "-e", "-p", r"\x2b\n\\n\q") == [*b"+\n\\n\\q"]
    assert "temperature 0.7" in cli(*CPU, "-p", "Hi", "-n", "0", "--temp", "auto", "-v")[1]
    plain, varied = (
        as_json(
            *CPU,
            "--ids",
            "5",
            "-n",
            "40",
            "--ignore-eos",
            "--frequency-penalty",
            "99",
            "--repeat-last-n",
            n,
        )["tokens"]
        for n in ("0", "-1")
    )
    assert len(set(plain)) < len(set(varied)) == 40
    model = bonsai_run.load("demo")
    model.checkpoint.metadata["general.sampling.temp"] = 0.25
    assert (model.sampling(temperature="auto").temperature, model.sampling().temperature) == (
        0.25,
        0,
    )
