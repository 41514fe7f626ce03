"""The plugins under their real hosts. `make test-plugins` installs those and runs this."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.chat import write_caller
from tests.support.command import ANSWER, ENVIRONMENT, QUESTION
from tests.tools.trained_model import FORMS, NAME, transformers_model

BIN = Path(sys.executable).parent
DOCUMENTS = [
    {"question": "What is the capital of France?", "choices": ["Paris", "The text does not say"]},
    {"question": "What colour is the sky?", "choices": ["Blue", "Blue and green stripes", "Loud"]},
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_target": "question"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{ choices[0] }}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 12, "do_sample": False},
    },
}


@pytest.fixture
def llm(tmp_path):
    def run(*arguments, model="demo", status=0):
        variables = {"LLM_USER_PATH": str(tmp_path), "BONSAI_MODEL_PATH": str(model)}
        streams = dict(stdin=subprocess.DEVNULL, capture_output=True, text=True)
        done = subprocess.run([BIN / "llm", *arguments], env=ENVIRONMENT | variables, **streams)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr * status

    return run


def test_llm_streams_converses_and_takes_schemas(llm):
    assert (
        llm("-m", "bonsai", QUESTION)
        == ANSWER + "\n"
        == llm("-m", "bonsai", "--no-stream", QUESTION)
    )
    llm("-c", "--no-stream", "Hello")
    first, second = json.loads(llm("logs", "-n", "2", "--json"))
    assert second["input_tokens"] > first["input_tokens"] + 20
    assert json.loads(
        llm("-m", "bonsai", "--schema", '{"const": [1]}', "-o", "reasoning", "false", "Hi")
    ) == [1]
    assert "absent.gguf" in llm("-m", "bonsai", "-o", "path", "absent.gguf", "Hi", status=1)
    kept = subprocess.check_output([BIN / "bonsai-run", "ps"], env=ENVIRONMENT, text=True)
    assert "demo.gguf" in kept


def test_llm_runs_tools(llm, tmp_path):
    record = f"open({str(tmp_path / 'called')!r}, 'w').write(city)"
    function = f"def weather(city: str):\n    {record}\n    return 'Sun'"
    out = llm("-m", "bonsai", "--functions", function, "Umbrella?", model=write_caller(tmp_path))
    assert out.endswith("It is sunny.\n") and (tmp_path / "called").read_text() == "Zürich"


@pytest.fixture
def tasks(tmp_path):
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(each) + "\n" for each in DOCUMENTS))
    data = {
        "data_files": {"test": str(tmp_path / "data.jsonl")},
        "cache_dir": str(tmp_path / "cache"),
    }
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    for name, task in TASKS.items():
        text = "" if name == "roll" else "Question: {{ question }}\nAnswer:"
        (tmp_path / f"{name}.yaml").write_text(
            json.dumps({"task": name, "doc_to_text": text} | common | task)
        )
    return tmp_path


def test_the_harness_command_runs_each_kind_of_request(tasks):
    options = ["--model", "bonsai", "--model_args", "pretrained=demo", "--device", "cpu"]
    options += ["--tasks", ",".join(TASKS), "--include_path", tasks, "--apply_chat_template"]
    out = subprocess.check_output([BIN / "bonsai-lm-eval", *options], env=ENVIRONMENT, text=True)
    assert all(metric in out for metric in ("acc_norm", "word_perplexity", "exact_match"))


@pytest.mark.parametrize("in_chat", [False, True])
def test_the_trained_model_scores_as_in_transformers(in_chat, tasks):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager
    from transformers import AutoTokenizer

    from bonsai_run.plugins.lm_eval import BonsaiLM

    def responses(model):
        manager = TaskManager(include_path=str(tasks), include_defaults=False)
        results = simple_evaluate(
            model, tasks=[*TASKS], task_manager=manager, apply_chat_template=in_chat
        )
        return {
            name: [response for each in samples for response in each["filtered_resps"]]
            for name, samples in results["samples"].items()
        }

    model = BonsaiLM(FORMS["plain"].path, device="cpu")
    ours = responses(model)
    # The test's GGUF names no BOS token, so a text starts after another one than in the original.
    options = dict(device="cpu", prefix_token_id=model.prefix_token_id)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    theirs = responses(HFLM(transformers_model(FORMS["plain"]), tokenizer=tokenizer, **options))
    assert [score for score, _ in ours["choose"]] == pytest.approx(
        [score for score, _ in theirs["choose"]], abs=0.01
    )
    assert [greedy for _, greedy in ours["choose"]] == [greedy for _, greedy in theirs["choose"]]
    assert (
        ours["roll"] == pytest.approx(theirs["roll"], abs=0.01) and ours["write"] == theirs["write"]
    )
