"""A trained model against transformers on the same weights: run `make test-trained`, which downloads it.

Random weights have no outlier channels and attend evenly, so they hide errors. This gates every change of arithmetic.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import bonsai_run
from bonsai_run import cli_quality
from tests import trained_model
from tests.conftest import GPUS, devices

STORY = (Path(__file__).parent / "data" / "story.txt").read_text("utf-8")
MAX_PROMPT_DIVERGENCE, MAX_SAMPLED_DIVERGENCE = 0.006, 0.005
original = cache(trained_model.in_transformers)


def divergence(device, prompt, count, kv="f16"):
    """The mean KL divergence over the prompt or, if there are any, over the sampled tokens."""
    rows, sampling = [], bonsai_run.Sampling(temperature=0.8, top_k=40, seed=1)
    with bonsai_run.load(trained_model.GGUF, device=device, cache_type_k=kv, cache_type_v=kv) as model:
        reply = model.generate(prompt, max_tokens=count, sampling=sampling, ignore_eos=True, on_logits=rows.append)
        reply.read()
    first = len(reply.prompt_tokens) * bool(count)
    want = original()(reply.prompt_tokens + reply.tokens[:-1])[first:]
    result = cli_quality.compare(np.concatenate(rows)[first:, : want.shape[1]], want)
    print(f"\n{kv}, {result.positions} {'sampled' if count else 'prompt'} tokens: KL {result.divergence:.5f}", end=" ")
    return result.divergence


def test_the_reference():
    assert divergence("cpu", STORY[:300], 0) < 1e-5


@devices(*GPUS)
def test_a_prompt(device, on_device):
    assert divergence(on_device, STORY, 0) <= MAX_PROMPT_DIVERGENCE


@devices(*GPUS)
def test_sampled_tokens(device, on_device):
    assert divergence(on_device, "Write a long story about a lighthouse keeper.", 601) <= MAX_SAMPLED_DIVERGENCE


@devices("gpu")
@pytest.mark.parametrize(("kv", "most"), [("q8_0", 0.006), ("q4_0", 0.06)])
def test_quantised_caches(kv, most, device, on_device):
    assert divergence(on_device, STORY, 0, kv) <= most
    assert divergence(on_device, "Write a long story about a lighthouse keeper.", 601, kv) <= most


@devices(*GPUS)
def test_it_answers_and_passes_check(device, on_device):
    with bonsai_run.load(trained_model.GGUF, device=on_device) as model:
        report = cli_quality.check(model)
        answer = model.generate("What is the capital of France?", max_tokens=30).read()
    print(f"\n{answer!r}; {report.logits}; {report.worst}", end=" ")
    assert report.passed and "Paris" in answer


@devices("gpu")
def test_it_extracts_fields(device, on_device):
    fields = {"name": {"type": "string"}, "city": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    with bonsai_run.load(trained_model.GGUF, device=on_device) as model:
        text = "Maria is 34 years old and lives in Lisbon."
        answer = model.generate("Extract the name, city and age as JSON.", documents=[text], json_schema=schema).read()
    print(f"\n{answer}", end=" ")
    assert json.loads(answer) == {"name": "Maria", "city": "Lisbon", "age": 34}
