"""`--lines`, `--each`, and OpenAI's keys and batch files."""

import json
import os
import pty
import re
import subprocess

import pytest

from tests.support.chat import TOOLS, write_caller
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
)

pytestmark = pytest.mark.usefixtures("keeps")

ONE_LINE = ANSWER.replace("\n", " ")


def rows_of(*arguments, **options):
    return list(map(json.loads, cli(*CPU, *arguments, **options)[0].splitlines()))


@pytest.mark.parametrize(
    ("encoding", "end", "last"),
    [
        ("utf-8", "\n", "\n"),
        ("utf-8-sig", "\r\n", ""),
        ("utf-16", "\r\n", "\r\n"),
        ("utf-8", "\r", "\r"),
    ],
)
def test_one_line_comes_out_for_each_line_in(encoding, end, last):
    text = end.join([QUESTION, "", " ", QUESTION]) + last
    assert cli(*CPU, "--lines", "-", stdin=text.encode(encoding)) == (
        f"{ONE_LINE}\n\n\n{ONE_LINE}\n",
        "",
    )


def test_a_line_follows_the_prompt_and_fails_alone():
    lines, options = (
        b"a\rb\ncaf\xe9\n" + b"x " * 199 + b"\n\nc",
        ("-p", "Hi", "-c", "120", "--reasoning", "off"),
    )
    options += ("--choice", "+", "--choice", "#")
    out, err = cli(*CPU, *options, "--lines", "-", "-q", stdin=lines, status=1)
    assert re.fullmatch("[+#]\n\n\n\n[+#]\n", out) and re.search(
        "line 2: .*not text.*\n.*line 3: .*\n.*failed: 2, 3\n", err
    )
    rows = rows_of(*options, "--lines", "-", "--json", stdin=lines, status=1)
    assert [(row["id"], "error" in row) for row in rows] == [(i, i in (2, 3)) for i in range(1, 6)]
    assert rows[4]["probability"] == as_json(*CPU, *options, "-p", "Hi\n\nc")["probability"] < 1
    assert not rows[4].keys() & {"tokens", "prompt_tokens"}


def test_each_file_is_an_item_whatever_its_name(tmp_path):
    names = ["-dash.txt", "a b", "new\nline", os.fsdecode(b"caf\xe9"), "-n5"]
    for name in names:
        (tmp_path / name).write_bytes(f"\ufeff{QUESTION}\r\n".encode())
    (tmp_path / "binary").write_bytes(b"GIF89a\xff\0")
    (tmp_path / "empty").touch()
    bad = ["absent", ".", "binary", "empty"]
    rows = rows_of("-q", "--each", "--", *names, *bad, cwd=tmp_path, status=1)
    assert [(row["id"], row.get("text")) for row in rows] == [(n, ANSWER) for n in names] + [
        (n, None) for n in bad
    ]
    assert all(row["id"] in row["error"] for row in rows[len(names) :])
    (tmp_path / "-p").write_text(QUESTION)
    assert rows_of("--each", "--", "-p", cwd=tmp_path)[0]["text"] == ANSWER
    (row,) = rows_of("--each", "a b", "-n5", "--reasoning", "off", cwd=tmp_path)
    assert row["timings"]["predicted_n"] == 5, "-n5 is an option, although a file has that name"
    assert "--resume" in cli(*CPU, "--each", "a b", "--resum", cwd=tmp_path, status=2)[1]


@pytest.mark.parametrize("form", ["--lines", "--batch"])
def test_a_program_may_wait_for_each_answer(form):
    line = QUESTION if form == "--lines" else json.dumps({"prompt": QUESTION})
    with subprocess.Popen(
        [*COMMAND, *CPU, form, "-"], stdin=-1, stdout=-1, env=ENVIRONMENT, bufsize=0
    ) as process:
        for _ in range(3):
            process.stdin.write(line.encode() + b"\n")
            assert b"A bonsai is" in process.stdout.readline()


def test_a_terminal_shows_progress_and_names_the_failures(tmp_path):
    (tmp_path / "lines").write_bytes(b"\xff\n" + f"{QUESTION}\n".encode() * 40)
    reader, writer = pty.openpty()
    command, seen = [*COMMAND, *CPU, "--lines", tmp_path / "lines"], b""
    with subprocess.Popen(
        command, stdin=writer, stdout=subprocess.DEVNULL, stderr=writer, env=ENVIRONMENT
    ):
        os.close(writer)
        with pytest.raises(OSError):
            while True:
                seen += os.read(reader, 999)
    assert re.search(
        rb"\[#+-+\] 0:\d\d:\d\d left, \d+/41 lines done, 1 failed, [\d.]+ lines/s", seen
    )
    assert re.search(rb"41/41 lines done.*\n.*1 of 41 lines failed: 1\r\n$", seen)


def test_a_key_is_obeyed_or_is_the_lines_error():
    lines = [
        (
            {"model": "x", "user": "y", "stream": True, "n": 1, "logit_bias": {}, "mine": 1},
            '"shared"',
        ),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "x", "schema": {"const": 1}},
                }
            },
            "1",
        ),
        ({"response_format": {"type": "text"}, "reasoning_effort": "none"}, ANSWER),
        ({"grammar": 'root ::= "yes"'}, "yes"),
        ({"n": 2}, None),
        ({"logit_bias": {"1": 5}}, None),
        ({"top_logprobs": 2}, None),
        ({"max_tokens": 1, "max_completion_tokens": 2}, None),
        ({"response_format": {"type": "yaml"}}, None),
        ({"reasoning_effort": "low"}, '"shared"'),
        ({"tool_choice": "required"}, None),
    ]
    asked = [{"prompt": QUESTION} | keys for keys, _ in lines]
    rows, err = batch(
        *CPU, "-j", '{"const": "shared"}', "--reasoning-budget", "0", lines=asked, status=1
    )
    assert [row.get("text") for row in rows] == [text for _, text in lines] and err.count(
        "warning"
    ) == 1


def request(name, url="/v1/chat/completions", **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "any", **body}}


def test_openais_batch_files(tmp_path):
    types = pytest.importorskip("openai.types")
    asked = [{"role": "user", "content": QUESTION}]
    lines = [
        request("chat", messages=asked, logprobs=True, top_logprobs=2),
        request("text", "/v1/completions", prompt="A bonsai is", max_tokens=3, logprobs=1),
        request("cut", messages=asked, max_completion_tokens=2),
        request("other", "/v1/embeddings", input="a"),
        {"custom_id": "odd", "body": 1},
    ]
    rows, _ = batch(*CPU, lines=lines, status=1)
    assert [row["custom_id"] for row in rows] == [line["custom_id"] for line in lines]
    chat = types.chat.ChatCompletion.model_validate(rows[0]["response"]["body"])
    (choice,), lone = chat.choices, as_json(*CPU, "-p", QUESTION)
    assert (choice.message.content, choice.message.reasoning_content, choice.finish_reason) == (
        ANSWER,
        THINKING,
        "stop",
    )
    assert bytes(byte for step in choice.logprobs.content for byte in step.bytes).decode() == ANSWER
    assert {len(step.top_logprobs) for step in choice.logprobs.content} == {2}
    assert (chat.usage.prompt_tokens, chat.usage.completion_tokens) == (
        len(lone["prompt_tokens"]),
        len(lone["tokens"]),
    )
    (text,) = types.Completion.model_validate(rows[1]["response"]["body"]).choices
    assert (
        text.text
        == "".join(text.logprobs.tokens)
        == as_json(*CPU, "--raw", "-p", "A bonsai is", "-n", "3")["text"]
    )
    assert text.finish_reason == "length" and [row["error"] for row in rows[:2]] == [None, None]
    assert all(types.BatchError.model_validate(row["error"]).message for row in rows[2:])
    assert [row["response"] and row["response"]["status_code"] for row in rows] == [
        200,
        200,
        500,
        None,
        None,
    ]

    (row,), _ = batch(
        "-m",
        write_caller(tmp_path),
        "--device",
        "cpu",
        lines=[request("call", messages=asked, tools=TOOLS)],
    )
    (choice,) = types.chat.ChatCompletion.model_validate(row["response"]["body"]).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == (
        "tool_calls",
        "weather",
    )
