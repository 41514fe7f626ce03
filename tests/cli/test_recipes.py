"""Runs the shell blocks of `docs/recipes.md` as they stand."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.chat import write_caller
from tests.support.command import ANSWER, COMMAND, ENVIRONMENT, QUESTION

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text("utf-8")
RECIPES = dict(re.findall(r"^## (\w+).*?```sh\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
pytestmark = pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")


@pytest.fixture
def follow(tmp_path):
    programs = {"bonsai-run": f'exec {shlex.join(COMMAND)} --device cpu "$@"', "weather": 'echo "Sun in $1"'}
    for name, line in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "mail.txt").write_text("Please pay 120 EUR for the pine that you ordered.\n")

    def run(name, model="demo"):
        settings = {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "BONSAI_MODEL_PATH": str(model),
            "LINES_EACH": "2",
            "HOME": str(tmp_path),
        }
        command = ["bash", "-e", "-o", "pipefail", "-c", RECIPES[name]]
        return subprocess.check_output(
            command, cwd=tmp_path, env=ENVIRONMENT | settings, stdin=subprocess.DEVNULL, text=True, timeout=120
        )

    return run


def test_extraction(follow):
    assert 0 <= int(follow("Extract")) <= 99999


def test_classifying(follow, tmp_path):
    (tmp_path / "reviews.csv").write_text('id,text\n1,Lovely\n2,"Dry, and dead"\n')
    assert re.fullmatch(r'1,Lovely,(good|bad),[0-9.]+\n2,"Dry, and dead",(good|bad),[0-9.]+\n', follow("Classify"))


def test_questions_on_one_document(follow, tmp_path):
    assert len(follow("Ask").splitlines()) >= 2 and (tmp_path / "mail.cache").stat().st_size


def test_the_tool_loop(follow, tmp_path):
    assert follow("Let", write_caller(tmp_path)) == "It is sunny.\n" and len(RECIPES["Let"].splitlines()) <= 10
    assert json.loads((tmp_path / "chat.json").read_text("utf-8"))[2] == {"role": "tool", "content": "Sun in Zürich\n"}


@pytest.mark.skipif(not shutil.which("parallel"), reason="needs GNU parallel")
def test_spreading_a_batch(follow, tmp_path):
    lines = [{"id": i, "prompt": QUESTION, "max_tokens": 200 if i < 2 else 2} for i in range(7)]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    follow("Spread")
    answers = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text("utf-8").splitlines()]
    assert [answer["id"] for answer in answers] == list(range(7)) and answers[0]["text"] == ANSWER
