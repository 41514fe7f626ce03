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

from bonsai_run.system import DEMO
from tests.support.chat import write_caller
from tests.support.command import ANSWER, COMMAND, ENVIRONMENT, QUESTION

pytestmark = pytest.mark.usefixtures("keeps")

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
            "HOME": str(tmp_path),
        }
        command = ["bash", "-e", "-o", "pipefail", "-c", RECIPES[name]]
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


def test_classifying_a_file_as_excel_saves_it(tmp_path):
    saved = '\ufefftext;id\r\n"Schön; but ""dry""\nand dead";007\r\n=1+1;-1,5\r\n;3\r\n;\r\n'
    (tmp_path / "reviews.csv").write_bytes(saved.encode())
    (tmp_path / "model.gguf").symlink_to(DEMO)
    subprocess.run(
        [sys.executable, "-c", RECIPES["Classify"]], cwd=tmp_path, env=ENVIRONMENT, check=True
    )
    with open(tmp_path / "labelled.csv", encoding="utf-8", newline="") as file:
        header, *rows, empty = csv.reader(file, delimiter=";")
    assert header == ["\ufefftext", "id", "label", "probability", "error"] and "empty" in empty[4]
    assert [row[:2] for row in rows] == [['Schön; but "dry"\nand dead', "007"], ["'=1+1", "-1,5"]]
    assert all(
        row[2] in ("good", "bad") and 0.5 <= float(row[3]) <= 1 and not row[4] for row in rows
    )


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
