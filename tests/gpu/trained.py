"""Compares a trained model with transformers. `make test-trained` downloads it and runs this.

Random weights have no outlier channels and attend evenly, so they hide errors. Every change of
arithmetic must pass these tests.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import bonsai_run
from bonsai_run.cli import check
from bonsai_run.cli.perplexity import Scorer
from bonsai_run.engine import ignore
from tests.support.devices import GPUS, devices
from tests.tools import trained_adapter, trained_model
from tests.tools.trained_model import FORMS

STORY, MANUAL = (
    (Path(__file__).parents[1] / "data" / name).read_text("utf-8")
    for name in ("story.txt", "manual.txt")
)
REQUEST = "Write a long story about a lighthouse keeper."
MAX_PROMPT_DIVERGENCE = {"plain": 0.006, "rotated": 0.002}
MAX_SAMPLED_DIVERGENCE = {"plain": 0.005, "rotated": 0.002}
original = cache(trained_model.in_transformers)


in_each_form = pytest.mark.parametrize("form", FORMS)


def divergence(device, prompt, count, kv="f16", form="plain", seeds=(1,), **options):
    """The mean KL divergence over the prompt or, if there are any, over the sampled tokens."""
    expected = original(FORMS[form], trained_adapter.merge_into if "lora" in options else None)

    def for_seed(model, seed):
        rows, sampling = [], bonsai_run.Sampling(temperature=0.8, top_k=40, seed=seed)
        reply = model.generate(
            prompt, max_tokens=count, sampling=sampling, ignore_eos=True, on_logits=rows.append
        )
        reply.read()
        first = len(reply.prompt_tokens) * bool(count)
        want = expected(reply.prompt_tokens + reply.tokens[:-1])[first:]
        result = check.compare(np.concatenate(rows)[first:, : want.shape[1]], want)
        what = f"{result.positions} {'sampled' if count else 'prompt'} tokens"
        print(f"\n{form}, {kv}, {[*options]}, {what}: KL {result.divergence:.5f}", end=" ")
        return result.divergence

    with bonsai_run.load(
        FORMS[form].path, device=device, cache_type_k=kv, cache_type_v=kv, **options
    ) as model:
        return np.mean([for_seed(model, seed) for seed in seeds])


@in_each_form
def test_the_reference(form):
    assert divergence("cpu", STORY[:300], 0, form=form) < 1e-5


@devices(*GPUS)
@in_each_form
def test_a_prompt(form, device, on_device):
    assert divergence(on_device, STORY, 0, form=form) <= MAX_PROMPT_DIVERGENCE[form]


@devices(*GPUS)
@in_each_form
def test_sampled_tokens(form, device, on_device):
    assert divergence(on_device, REQUEST, 601, form=form) <= MAX_SAMPLED_DIVERGENCE[form]


@in_each_form
def test_the_reference_with_an_adapter(form, tmp_path):
    adapter = trained_adapter.write(tmp_path / "adapter.gguf", FORMS[form])
    assert divergence("cpu", STORY[:300], 0, form=form, lora=adapter) < 1e-5
    assert divergence("cpu", STORY[:300], 0, form=form, lora=[(adapter, 0)]) > 0.05


@devices(*GPUS)
@in_each_form
def test_an_adapter(form, device, on_device, tmp_path):
    """It takes four texts, because with this adapter one's error varies by over a quarter."""
    options = dict(form=form, lora=trained_adapter.write(tmp_path / "adapter.gguf", FORMS[form]))
    assert divergence(on_device, STORY, 0, **options) <= MAX_PROMPT_DIVERGENCE[form]
    sampled = divergence(on_device, REQUEST, 601, seeds=(1, 2, 3, 4), **options)
    assert sampled <= MAX_SAMPLED_DIVERGENCE[form]


@devices("gpu", "gpu-75-68")
@in_each_form
def test_the_compact_layout(form, device, on_device):
    assert divergence(on_device, STORY, 0, form=form, compact="on") <= MAX_PROMPT_DIVERGENCE[form]
    assert (
        divergence(on_device, REQUEST, 601, form=form, compact="on") <= MAX_SAMPLED_DIVERGENCE[form]
    )


@devices("gpu")
def test_mean_keys_improve_the_smallest_cache(device, on_device, tmp_path):
    """They are measured on another text."""
    with bonsai_run.load(FORMS["plain"].path, device=on_device, cache_type_k="q4_0") as model:
        scorer = Scorer(model, ignore, str(tmp_path / "means.gguf"))
        scorer.measure(MANUAL, 512, None, None)
        scorer.write_means()
    for prompt, count in ((STORY, 0), (REQUEST, 601)):
        centred = divergence(
            on_device, prompt, count, "q4_0", kv_mean_center=tmp_path / "means.gguf"
        )
        assert centred < divergence(on_device, prompt, count, "q4_0")


@devices("gpu")
@pytest.mark.parametrize(("kv", "most"), [("q8_0", 0.006), ("q4_0", 0.06)])
def test_quantised_caches(kv, most, device, on_device):
    assert divergence(on_device, STORY, 0, kv) <= most
    assert divergence(on_device, REQUEST, 601, kv) <= most


@devices(*GPUS)
def test_it_answers_and_passes_check(device, on_device):
    with bonsai_run.load(FORMS["plain"].path, device=on_device) as model:
        report = check.check(model)
        answer = model.generate("What is the capital of France?", max_tokens=30).read()
    print(f"\n{answer!r}; {report.logits}; {report.worst}", end=" ")
    assert report.passed and "Paris" in answer


@devices("gpu")
def test_it_extracts_fields(device, on_device):
    fields = {"name": {"type": "string"}, "city": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    with bonsai_run.load(FORMS["plain"].path, device=on_device) as model:
        text = "Maria is 34 years old and lives in Lisbon."
        answer = model.generate(
            "Extract the name, city and age as JSON.", documents=[text], json_schema=schema
        ).read()
    print(f"\n{answer}", end=" ")
    assert json.loads(answer) == {"name": "Maria", "city": "Lisbon", "age": 34}


@devices("cpu", "gpu")
def test_a_choice_is_not_decided_by_its_first_token(device, on_device):
    with bonsai_run.load(FORMS["plain"].path, device=on_device) as model:
        choices = ["Paris", "The text does not say"]
        assert model.generate("What is the capital of France?", choices=choices).read() == "Paris"
