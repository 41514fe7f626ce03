"""Under default settings, no input is lost, nothing leaks, and exit 0 means a whole answer."""

import json
import os
import signal
import subprocess
import time

import pytest

import bonsai_run
from bonsai_run.errors import MAX_CHARACTERS
from tests.support.command import COMMAND, CPU, ENVIRONMENT, QUESTION, as_lines, batch, cli, shell

pytestmark = pytest.mark.usefixtures("keeps")


def test_a_job_does_not_ignore_input_on_stdin(tmp_path):
    for name in ("list", "other"):
        (tmp_path / name).write_text("Hello\nHello\n")
    out, err = shell("$B --lines other < list", status=2, cwd=tmp_path)
    assert out == "" and "`-f -`" in err and "`</dev/null`" in err


@pytest.mark.parametrize(
    "line",
    [
        'while read -r line; do $B -p "$line" || exit; done < list',
        'cat list | while read -r line; do $B -p "$line" </dev/null || exit; done',
        "true | $B -p Hello && head -1 list | $B -f /dev/fd/0",
    ],
)
def test_loops_keep_their_lines(line, tmp_path):
    (tmp_path / "list").write_text("Hello\nHello\n")
    assert shell(line, cwd=tmp_path)[0].count("Hello!") == 2


@pytest.mark.parametrize("comes", [False, True])
def test_a_slow_pipe_is_never_waited_for_but_looked_at_again(comes):
    command = [*COMMAND, *CPU, "-p", "Hello", "--ignore-eos", "-n", "400"]
    with subprocess.Popen(
        command, stdin=-1, stdout=-1, stderr=-1, env=ENVIRONMENT, bufsize=0
    ) as process:
        process.stdout.read(1)
        process.stdin.write(b"late" * comes)
        assert process.wait(60) == 2 * comes


def test_an_answer_that_a_default_or_the_context_cuts_fails(monkeypatch):
    options = (*CPU, "--reasoning", "off", "--ignore-eos")
    for limits in (("-c", "40"), ("-c", "40", "-n", "-1"), ("-c", "40", "-n", "99")):
        out, err = cli(*options, "-p", "Hello", *limits, "-q", status=1)
        assert out.startswith("Hello!") and "-c cut" in err
    rows, _ = batch(
        *options,
        "-c",
        "40",
        lines=[{"prompt": "Hello"}, {"prompt": "Hello", "max_tokens": 2}],
        status=1,
    )
    assert ["error" in row for row in rows] == [True, False] and rows[0]["text"].startswith(
        "Hello!"
    )
    monkeypatch.setattr("bonsai_run.options.request.DEFAULT_TOKENS", 3)
    with (
        bonsai_run.load("demo", device="cpu") as model,
        pytest.raises(bonsai_run.BonsaiError, match="`max_tokens` cut"),
    ):
        model.generate(QUESTION, reasoning=False).read()


def test_caches_are_private_and_lock_no_folder(tmp_path):
    (tmp_path / "lookup").touch(0o644)
    options = (
        "-p",
        QUESTION * 9,
        "-n",
        "0",
        "--lookup-cache",
        "lookup",
        "--prompt-cache",
        "prompt",
    )
    shell("umask 0; flock . $B", *options, cwd=tmp_path)
    found = {
        path.name: (path.stat().st_mode & 0o777, path.stat().st_size > 0)
        for path in tmp_path.iterdir()
    }
    assert found == dict.fromkeys(("lookup", "prompt"), (0o600, True))


@pytest.mark.parametrize("option", ["--kv-mean-out", "--kl-divergence-base"])
def test_an_output_path_is_checked_before_the_work(option, tmp_path):
    assert (
        "cannot write"
        in cli("perplexity", "-m", "absent", "-f", "-", option, tmp_path / "no" / "file", status=1)[
            1
        ]
    )


def test_a_line_fails_alone_whatever_it_holds():
    deep = json.loads("[" * 60 + "]" * 60)
    call = {"function": {"name": "f", "arguments": '{"a":' + "[" * 600 + "]" * 600 + "}"}}
    bad = [
        {"prompt": "a", "json_schema": {"const": "\ud83d"}},
        {"prompt": "a", "json_schema": {"type": "integer", "minimum": 10**400}, "max_tokens": 9},
        {
            "messages": [
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "content": "a"},
            ]
        },
        {"prompt": "a", "id": deep},
        {"prompt": "a", "tools": [{"name": "f", "x": deep}]},
        {"prompt": "a", "reasoning": 0},
    ]
    longest = '{"prompt": "Hello"}'.ljust(MAX_CHARACTERS).encode()
    lines = b"[export] 2 rows\n" + as_lines(*bad) + longest + b" \n" + longest + b"\r\n"
    rows = list(
        map(
            json.loads,
            cli(*CPU, "--reasoning", "off", "--batch", "-", stdin=lines, status=1)[0].splitlines(),
        )
    )
    assert [row.get("line") for row in rows] == [*range(1, 9), None] and rows[-1][
        "text"
    ].startswith("Hello!")
    assert all("48 levels" in row["error"] for row in rows[3:6]) and not any(
        "unexpected" in str(row) for row in rows
    )


@pytest.fixture
def blocked(tmp_path):
    """A batch that is in the middle of a line, behind a full pipe."""
    fcntl = pytest.importorskip("fcntl")
    (tmp_path / "lines").write_bytes(
        as_lines(*({"id": i, "prompt": "Hello", "logprobs": 20} for i in range(50)))
    )
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    command = [*COMMAND, *CPU, "--batch", tmp_path / "lines"]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=writer, env=ENVIRONMENT
    ) as process:
        os.close(writer)
        with open(reader, "rb") as pipe:
            pipe.peek(1)
            yield process, pipe


def test_ctrl_c_finishes_the_line_that_is_being_written(blocked):
    process, pipe = blocked
    process.send_signal(signal.SIGINT)
    time.sleep(2.5)
    ids = [json.loads(line)["id"] for line in pipe]
    assert process.wait(30) == 130 and ids == list(range(len(ids))) and 0 < len(ids) < 50


def test_sigterm_does_not_wait_for_ever(blocked):
    blocked[0].terminate()
    assert blocked[0].wait(30) == 143
