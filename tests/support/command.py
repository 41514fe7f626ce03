"""Runs the command as a script would."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = [sys.executable, "-m", "bonsai_run"]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
}
ENVIRONMENT.pop("BONSAI_KEEP_ALIVE", None)
ENVIRONMENT.pop(
    "PYTHONDONTWRITEBYTECODE", None
)  # compiling the package would be a third of each command
QUESTION, THINKING = "What is a bonsai?", "They ask about the tree, not the model."
ANSWER = "A bonsai is a tree kept small in a pot.\nIn Japanese it is written 盆栽 🌳."
posix_only = pytest.mark.skipif(os.name == "nt", reason="Windows has no such thing")
windows_only = pytest.mark.skipif(os.name != "nt", reason="`make test-windows` runs it")
CPU = ("-m", "demo", "--device", "cpu")


def cli(*arguments, stdin=b"", status=0, cwd=None, **environment):
    done = subprocess.run(
        [*COMMAND, *arguments],
        input=stdin,
        capture_output=True,
        env=ENVIRONMENT | environment,
        cwd=cwd,
        timeout=120,
    )
    assert done.returncode == status, done.stderr.decode()
    return done.stdout.decode(), done.stderr.decode()


def as_json(*arguments, **options):
    return json.loads(cli("--json", *arguments, **options)[0])


def prompt_tokens(*arguments, **options):
    return as_json(*CPU, "-n", "0", *arguments, **options)["prompt_tokens"]


def as_lines(*items):
    return "".join(json.dumps(item) + "\n" for item in items).encode()


def batch(*arguments, lines, status=0):
    out, err = cli(*arguments, "--batch", "-", stdin=as_lines(*lines), status=status)
    return [json.loads(line) for line in out.splitlines()], err


def shell(line, *arguments, status=0, cwd=None):
    command = f"{shlex.join(map(str, [*COMMAND, *CPU, *arguments]))}"
    done = subprocess.run(
        ["bash", "-c", line.replace("$B", command)],
        capture_output=True,
        env=ENVIRONMENT,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        timeout=60,
    )
    assert done.returncode == status, done.stderr
    return done.stdout.decode(), done.stderr.decode()
