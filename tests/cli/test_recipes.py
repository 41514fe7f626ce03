"""Runs the blocks of `docs/recipes.md` as they stand."""

import csv
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bonsai_run
from tests.support.chat import write_caller
from tests.support.command import ANSWER, COMMAND, CPU, ENVIRONMENT, QUESTION, as_lines, batch

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text("utf-8")
RECIPES = dict(re.findall(r"^## (\w+).*?```\w+\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
pytestmark = pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")


@pytest.fixture
def follow(tmp_path):
    programs = {
        "bonsai-run": f'exec {shlex.join(COMMAND)} --device cpu "$@"',
        "weather": 'echo "Sun in $1"',
    }
    for name, line in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "mail").mkdir()
    for name in ("1.txt", "2 b.txt"):
        (tmp_path / "mail" / name).write_text("Please pay 120 EUR for the pine that you ordered.\n")

    def run(name, model="demo"):
        settings = {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "BONSAI_MODEL_PATH": str(model),
            "LINES_EACH": "2",
            "PART_BYTES": "100",
            "HOME": str(tmp_path),
        }
        is_python = RECIPES[name].startswith("import")
        command = [sys.executable] if is_python else ["bash", "-e", "-o", "pipefail"]
        command += ["-c", RECIPES[name]]
        return subprocess.check_output(
            command,
            cwd=tmp_path,
            env=ENVIRONMENT | settings,
            stdin=subprocess.DEVNULL,
            text=True,
            timeout=120,
        )

    return run


def test_labelling(follow, tmp_path):
    (tmp_path / "tickets.txt").write_text("It broke\n\nThanks\n")
    assert re.fullmatch("(yes|no)\tIt broke\n\t\n(yes|no)\tThanks\n", follow("Label"))


def test_extraction(follow):
    rows = list(map(json.loads, (out := follow("Extract")).splitlines()))
    assert [row["file"] for row in rows] == ["mail/1.txt", "mail/2 b.txt"] and 0 <= rows[0][
        "total"
    ] <= 99999
    assert follow("Extract") == out


@pytest.mark.skipif(not shutil.which("mlr"), reason="needs Miller")
def test_classifying_a_file_as_excel_saves_it(follow, tmp_path):
    saved = '\ufefftext;id\r\n"Schön; but ""dry""\nand dead";007\r\n=1+1;-1,5\r\n0x1F;1.10\r\n;\r\n'
    (tmp_path / "reviews.csv").write_bytes(saved.encode())
    follow("Classify")
    with open(tmp_path / "labelled.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter=";"))
    cells = [(row["text"], row["id"]) for row in rows]
    assert cells == [('Schön; but "dry"\nand dead', "007"), ("'=1+1", "-1,5"), ("0x1F", "1.10")]
    for row in rows:
        assert 0.5 <= float(row[f"answer_probabilities.{row['answer']}"]) <= 1


def test_reranking(follow):
    first, second = (float(line.split("\t")[0]) for line in follow("Rerank").splitlines())
    assert 0 > first > second


def test_a_vote(follow):
    counts = [int(count) for count in re.findall(r"(\d) (?:yes|no)\n", follow("Vote"))]
    assert sum(counts) == 9 and counts[0] >= 5


def test_a_long_text(follow, tmp_path):
    (tmp_path / "book.txt").write_text(f"{QUESTION}\n" * 12)
    assert follow("Summarise").strip() and len(list((tmp_path / "parts").iterdir())) == 3


def test_openais_client(follow):
    assert follow("Use") == ANSWER + "\n"


def test_converted_requests_have_the_prompts_of_plain_ones(follow, tmp_path):
    asked = {"role": "user", "content": QUESTION}
    call = {"type": "tool_use", "id": "1", "name": "now", "input": {"zone": "UTC"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "Noon"}
    turns = [asked, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    tools = [{"name": "now", "description": "The time", "input_schema": {"type": "object"}}]
    parts = [asked | {"content": [{"type": "input_text", "text": QUESTION}]}]
    files = {
        "responses": [
            {"custom_id": "a", "url": "/v1/responses", "body": {"input": each}}
            for each in (QUESTION, parts)
        ],
        "anthropic": [
            {"custom_id": "b", "params": {"messages": [asked]}},
            {"custom_id": "c", "params": {"messages": turns, "tools": tools, "system": "Be brief"}},
        ],
        "sharegpt": [{"id": "d", "conversations": [{"from": "human", "value": QUESTION}]}],
    }
    for name, lines in files.items():
        (tmp_path / f"{name}.jsonl").write_bytes(as_lines(*lines))
        assert "docs/recipes.md" in str(batch(*CPU, lines=lines, status=1)[0][0]["error"])
    follow("Convert")
    lines = list(map(json.loads, (tmp_path / "plain.jsonl").read_bytes().splitlines()))
    with_tools = lines.pop(3)
    assert [row["text"] for row in batch(*CPU, lines=lines)[0]] == [ANSWER] * 4
    with bonsai_run.load(write_caller(tmp_path), device="cpu") as model:
        (reply,) = model.generate_many([with_tools], max_tokens=0)
        prompt = model.tokenizer.spell(reply.prompt_tokens)
    assert all(word in prompt for word in ("Be brief", "The time", "UTC", "Noon"))


def test_questions_on_one_document(follow, tmp_path):
    assert len(follow("Ask").splitlines()) >= 2 and (tmp_path / "mail.cache").stat().st_size


def test_the_tool_loop(follow, tmp_path):
    assert (
        follow("Let", write_caller(tmp_path)) == "It is sunny.\n"
        and len(RECIPES["Let"].splitlines()) <= 10
    )
    assert json.loads((tmp_path / "chat.json").read_text("utf-8"))[2]["content"] == "Sun in Zürich"


@pytest.mark.skipif(not shutil.which("parallel"), reason="needs GNU parallel")
def test_spreading_a_batch(follow, tmp_path):
    lines = [{"id": i, "prompt": QUESTION, "max_tokens": 200 if i < 2 else 2} for i in range(7)]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    follow("Spread")
    answers = [
        json.loads(line) for line in (tmp_path / "answers.jsonl").read_text("utf-8").splitlines()
    ]
    assert [answer["id"] for answer in answers] == list(range(7)) and answers[0]["text"] == ANSWER
