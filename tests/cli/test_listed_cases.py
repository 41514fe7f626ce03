"""The tool calls, turns, grammars and schemas of `data/calls.jsonl` and `data/grammars.jsonl`."""

import json
import re
import subprocess
from pathlib import Path

import pytest

import bonsai_run
from tests.support import scripted_model
from tests.support.command import COMMAND, ENVIRONMENT
from tests.support.shapes import verdict

pytestmark = pytest.mark.usefixtures("keeps")

DATA = Path(__file__).parents[1] / "data"


def cases(name):
    found = list(map(json.loads, (DATA / name).read_text("utf-8").splitlines()))
    return pytest.mark.parametrize("case", found, ids=lambda case: case["name"])


def differences(result, right):
    """`result` is a run's object, with its `exit`, `prompt` and all its `lines`."""
    calls = [call["function"] for call in result.get("message", {}).get("tool_calls", ())]
    derived = {
        "calls": lambda want: (
            [call | {"arguments": json.loads(call["arguments"])} for call in calls] == want
        ),
        "call_names": lambda want: [call["name"] for call in calls] == want,
        "error": lambda want: bool(result.get("error")) == bool(want),
        "prompt_has": lambda want: re.search(
            ".*".join(map(re.escape, want)), result["prompt"], re.DOTALL
        ),
        "prompt_ends": lambda want: result["prompt"].endswith(want),
        "cache_n_at_least": lambda want: result["timings"]["cache_n"] >= want,
        "lines": lambda want: (
            not any(differences(*pair) for pair in zip(result["lines"], want, strict=True))
        ),
    }

    def holds(key, want):
        value = result
        for step in [] if key in derived else re.findall(r"\w+", key):
            value = value[int(step)] if step.isdigit() else value.get(step)
        return derived[key](want) if key in derived else value == want

    wrong = [key for key, want in right.items() if key != "or" and not holds(key, want)]
    return wrong and (differences(result, right["or"]) if "or" in right else wrong)


@cases("calls.jsonl")
def test_calls(case, tmp_path):

    for name, value in case.get("files", {}).items():
        items = value if name.endswith(".jsonl") else [value]
        (tmp_path / name).write_text(
            value if isinstance(value, str) else "\n".join(map(json.dumps, items))
        )
    folder = tmp_path if case["template"] in case.get("files", {}) else DATA / "templates"
    path = tmp_path / "model.gguf"
    scripted_model.write(path, case.get("says", "Hi"), folder / case["template"])
    for flags in [*case.get("before", ()), case["flags"]]:
        command = [*COMMAND, "-m", path, "--device", "cpu", "--json", *flags]
        done = subprocess.run(
            command, input=b"", capture_output=True, cwd=tmp_path, env=ENVIRONMENT, timeout=120
        )
    lines = list(map(json.loads, done.stdout.splitlines()))
    assert lines, done.stderr
    prompt = "".join(map(bonsai_run.load(path).tokenizer.name, lines[0].get("prompt_tokens", ())))
    result = lines[0] | {"exit": done.returncode, "prompt": prompt, "lines": lines}
    assert not differences(result, case["right"]), (
        [line | {"prompt_tokens": 0} for line in lines],
        done.stderr,
    )


@cases("grammars.jsonl")
def test_grammars(case):
    shape = {"grammar": case["grammar"]} if "grammar" in case else {"json_schema": case["schema"]}
    assert [text for text in case["accepts"] if verdict(text, **shape) != "fits"] == []
    assert [text for text in case["rejects"] if verdict(text, **shape) == "fits"] == []
