"""Choices, scores and samples equal sums over whole logits, and the bits of lone runs."""

import math
import multiprocessing

import numpy as np
import pytest

import bonsai_run
from bonsai_run.cli.check import log_softmax
from bonsai_run.errors import OutOfMemoryError
from bonsai_run.scheduler.task import Consumer, Task
from tests.support.command import CPU, QUESTION, as_json, batch, cli
from tests.support.devices import GPUS, devices
from tests.support.loop import SYSTEM, TOKENS, record_calls
from tests.support.models import write_scripted

CHOICES = ["A bonsai", "A", "A bonsai is a tree", "Hello there", "one, two"]
EVERYWHERE = ("cpu", "emulator", *GPUS)


def tolerance(device):
    """A GPU prefills a branch from a length that is not aligned, which rounds differently."""
    return 0.15 if device else 1e-3


def logprobs_of(model, tokens):
    """Returns the log-probabilities after each of these tokens, from whole rows of logits."""
    rows = []
    model.generate(tokens, max_tokens=0, on_logits=rows.append).read()
    return log_softmax(np.concatenate(rows))


def logprob_after(model, context, tokens):
    rows = logprobs_of(model, context + tokens)[len(context) - 1 :]
    return sum(row[token] for row, token in zip(rows, tokens, strict=False))


@devices(*EVERYWHERE)
def test_choices_are_scored_whole(device, on_device):
    with bonsai_run.load("demo", device=on_device) as model:
        # At this temperature no branch is skipped.
        reply = model.generate(QUESTION, choices=CHOICES, reasoning=False, temperature=2, seed=1)
        assert reply.text in CHOICES and list(reply.probabilities) == CHOICES
        assert "\n".join(CHOICES) in model.tokenizer.spell(reply.prompt_tokens)
        whole = {
            text: math.exp(logprob_after(model, reply.prompt_tokens, model.tokenizer.encode(text)))
            for text in CHOICES
        }
    coverage = whole["A"] + whole["Hello there"] + whole["one, two"]
    assert math.log(reply.coverage) == pytest.approx(math.log(coverage), abs=tolerance(device))
    got = {text: reply.coverage * share for text, share in reply.probabilities.items()}
    got["A bonsai"] += got["A bonsai is a tree"]
    got["A"] += got["A bonsai"]
    assert np.log([*got.values()]) == pytest.approx(
        np.log([*whole.values()]), abs=tolerance(device)
    )
    assert sum(reply.probabilities.values()) == pytest.approx(1)
    assert reply.probability == reply.probabilities[reply.text]


def test_a_likely_first_token_does_not_decide():
    with bonsai_run.load("demo", device="cpu") as model:
        choices = ["A zebra crossing", "Hello"]
        unshown = model.generate(QUESTION, reasoning=False, max_tokens=0).prompt_tokens
        reply = model.generate(unshown, choices=choices, logprobs=2)
        first = logprobs_of(model, reply.prompt_tokens)[-1]
        assert first.argmax() == model.tokenizer.encode(choices[0])[0] and reply.text == "Hello"
    assert sum(step["logprob"] for step in reply.logprobs) == pytest.approx(
        math.log(reply.probability)
    )
    assert reply.coverage < 0.01


def test_a_branch_that_cannot_matter_is_skipped(monkeypatch):
    with bonsai_run.load("demo", device="cpu") as model:
        model.generate("Hi", max_tokens=0).read()
        passes = record_calls(monkeypatch, model.scheduler.engine, "prefill")
        choices = ["A bonsai", *(f"~{number} never" for number in range(50))]
        reply = model.generate(QUESTION, choices=choices, reasoning=False)
        assert reply.text == "A bonsai" and len(passes) < 6


def test_a_temperature_draws_among_the_choices():
    with bonsai_run.load("demo", device="cpu") as model:
        options = dict(choices=["+", "#", "%"], reasoning=False, temperature=1, top_k=1, seed=0)
        samples = model.generate("Hi", n=400, **options).samples
    for text, probability in samples[0].probabilities.items():
        assert np.mean([each.text == text for each in samples]) == pytest.approx(
            probability, abs=0.08
        )


@devices("cpu", "gpu")
def test_the_logits_of_a_choice_are_those_of_its_own_tokens(device, on_device):
    rows = []
    with bonsai_run.load("demo", device=on_device) as model:
        reply = model.generate(QUESTION, choices=CHOICES, on_logits=rows.append)
        assert reply.text == "A bonsai is a tree" and reply.reasoning
    generated = np.concatenate(rows)[len(reply.prompt_tokens) - 1 :]
    assert len(generated) == len(reply.tokens)
    assert generated.argmax(axis=1)[:-1].tolist() == reply.tokens[:-1]


PAIRS = [(TOKENS[:20], TOKENS[40 + i : 41 + i + i % 4]) for i in range(10)]
PAIRS += [(TOKENS[3 : 5 + 9 * i], TOKENS[60 : 61 + i]) for i in range(3)]


@devices(*EVERYWHERE)
def test_scores_equal_the_logits_and_ignore_their_neighbours(device, on_device, checkpoint_of):
    pairs = PAIRS[7:12] if device and device.name == "emulator" else PAIRS
    with bonsai_run.load(checkpoint_of("qwen35-PQ2_0").path, device=on_device) as model:
        together = list(model.score(pairs))
        for pair, score in zip(pairs, together, strict=True):
            assert score.logprob == pytest.approx(
                logprob_after(model, *pair), abs=tolerance(device)
            )
            assert [entry["id"] for entry in score.logprobs] == pair[1]
            assert list(model.score([pair])) == [score]


def test_a_shared_context_is_read_once_and_a_bad_pair_fails_alone(monkeypatch):
    with bonsai_run.load("demo", device="cpu", context=300) as model:
        prompt = model.generate(QUESTION, system=SYSTEM, reasoning=False, max_tokens=3)
        context, greedy = prompt.prompt_tokens, prompt.read()
        model.scheduler.step(Consumer())
        model.scheduler.prefix_cache.clear()
        engine = model.scheduler.engine
        tokens = record_calls(
            monkeypatch, engine, "prefill", lambda chunks: sum(len(each.tokens) for each in chunks)
        )
        bad = [("", "a"), ("a", [9999]), ("a",), "ab", ("a\0", "b"), ("x" * 400, "b"), ("a", 1)]
        pairs = [(context, greedy), *bad, *[(context, "no way")] * 20, (context, "")]
        first, *others, empty = model.score(pairs)
    assert first.is_greedy and not first.error and (empty.logprob, empty.logprobs) == (0, [])
    assert [bool(score.error) for score in others] == [True] * len(bad) + [False] * 20
    assert not others[-1].is_greedy and sum(tokens) < len(context) + 21 * 6


@devices("cpu", "gpu", "gpu-70-28")
def test_choices_keep_their_bits_in_a_job_and_through_swaps(device, on_device, monkeypatch):
    long = ["one, two, " * 20, "one, three"]
    lines = [
        {
            "prompt": f"{QUESTION} {i}",
            "choices": long if i % 2 else CHOICES,
            "reasoning": i % 3 == 0,
        }
        for i in range(12)
    ]
    options = dict(temperature=2, seed=3, reasoning_budget=9, system=SYSTEM)
    with bonsai_run.load("demo", device=on_device) as model:
        alone = [model.generate(**line, **options).probabilities for line in lines]
        assert [reply.probabilities for reply in model.generate_many(lines, **options)] == alone

        admission, in_branch = model.scheduler._admission, []
        grow = admission.grow

        def swap_then_grow():
            model.scheduler._pending.collect()
            admission.retire()
            # A swap undoes a branch, so some steps in a row must go without.
            if admission.running and admission.step_count % 12 < 3:
                task = admission.running[-1].task
                in_branch.append(len(task.sequence.tokens) > len(task.history))
                admission._swap_out_youngest()
            grow()

        monkeypatch.setattr(admission, "grow", swap_then_grow)
        next_chunk = Task.next_chunk
        monkeypatch.setattr(
            Task, "next_chunk", lambda task, count: next_chunk(task, min(count, 16))
        )
        replies = model.generate_many(lines, parallel=2, **options)
        assert [reply.probabilities for reply in replies] == alone and any(in_branch)


@devices(*EVERYWHERE)
def test_prompt_logprobs(device, on_device, checkpoint_of):
    prompt = TOKENS[: 40 if device and device.name == "emulator" else 1500]
    with bonsai_run.load(checkpoint_of("qwen35-Q1_0").path, device=on_device) as model:
        reply = model.generate(prompt, prompt_logprobs=3, max_tokens=2, ignore_eos=True)
        first, *entries = reply.prompt_logprobs
        want = logprobs_of(model, prompt)
        assert reply.tokens[0] == want[-1].argmax() and len(reply.tokens) == 2
    assert first is None and [entry["id"] for entry in entries] == prompt[1:]
    for entry, row in zip(entries, want, strict=False):
        got = [each["logprob"] for each in (entry, *entry["top_logprobs"])]
        assert got == pytest.approx([row[entry["id"]], *np.sort(row)[:-4:-1]], abs=1e-3)


def test_prompt_logprobs_through_the_command_and_openais_echo(keeps):
    options = ("-p", "A bonsai is", "--raw", "--prompt-logprobs", "1")
    want = as_json(*CPU, *options, "-n", "0")["prompt_logprobs"]
    chosen = as_json(*CPU, *options, "--choice", " a tree", "--choice", " no")
    assert chosen["prompt_logprobs"] == want and chosen["text"] == " a tree" and len(want) == 3
    body = {"prompt": ["A bonsai is"], "echo": True, "logprobs": 1, "max_tokens": 1}
    (line,), _ = batch(*CPU, lines=[{"custom_id": "a", "url": "/v1/completions", "body": body}])
    (choice,) = line["response"]["body"]["choices"]
    assert choice["text"] == "".join(choice["logprobs"]["tokens"]) > "A bonsai is"
    assert choice["logprobs"]["token_logprobs"][:3] == [
        None,
        *(each["logprob"] for each in want[1:]),
    ]


WILD = ("--temp", "9", "--top-p", "1", "-n", "6", "--ignore-eos", "-rea", "off", "-sys", SYSTEM)


def test_samples_equal_lone_runs(demo, keeps):
    alone = [as_json(*demo, *WILD, "-p", "Hi", "-s", str(seed)) for seed in (7, 8, 9)]
    options = (*demo, *WILD, "-p", "Hi", "-s", "7", "--samples", "3")
    samples = as_json(*options)["samples"]
    assert [each["tokens"] for each in samples] == [each["tokens"] for each in alone]
    assert [each["seed"] for each in samples] == [7, 8, 9] and len(
        {each["text"] for each in samples}
    ) == 3
    assert all(
        each["timings"]["cache_n"] > each["timings"]["prompt_n"] - 17 for each in samples[1:]
    )
    assert len(cli(*options)[0].split("\n")) == 4
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 3, "seed": 7}
    (line,), _ = batch(*demo, *WILD, lines=[{"custom_id": "a", "body": body}])
    texts = [choice["message"]["content"] for choice in line["response"]["body"]["choices"]]
    assert texts == [each["text"] for each in alone]


def test_samples_are_refused_where_they_make_no_sense():
    assert "--temp" in cli(*CPU, "-p", "Hi", "--samples", "2", status=2)[1]
    assert "--json" in cli(*CPU, *WILD, "--lines", "-", "--samples", "2", status=2)[1]


@devices("cpu", "gpu")
def test_one_seed_draws_independently_for_different_prompts(device, on_device, tmp_path):
    """After a token that is not in its script, this model's logits are all equal."""
    prompts = [[1 + i // 40, 1 + i % 40, 5] for i in range(1000)]
    options = dict(max_tokens=1, temperature=1, top_k=0, top_p=1, seed=1, ignore_eos=True)
    with bonsai_run.load(write_scripted(tmp_path / "model.gguf", "ab"), device=on_device) as model:
        tokens = [reply.tokens[0] for reply in model.generate_many(prompts, **options)]
        alone = [model.generate(prompt, **options).samples[0].tokens[0] for prompt in prompts]
    counts = np.bincount(np.array(tokens) // 24, minlength=16)
    chi_square = ((counts - 62.5) ** 2 / 62.5).sum()
    assert tokens == alone and chi_square < 37.7  # 99.9% for 15 degrees of freedom


def test_closing_half_way_is_an_error():
    with bonsai_run.load("demo", device="cpu") as model:
        next(reply := model.generate(QUESTION))
        reply.close()
        assert reply.text and "cancelled" in reply.error


@devices("cpu", "gpu")
def test_ctrl_c_spares_a_paused_generation(device, on_device, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with bonsai_run.load(
        "demo", device=on_device, speculation=bonsai_run.Speculation(["none"])
    ) as model:
        want = model.generate(QUESTION).read()
        next(paused := model.generate(QUESTION))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(model.scheduler.engine, "prefill", interrupt)
            model.generate("Hello").read()
        assert paused.read() == want


def answer_on(path_and_device):
    path, device = path_and_device
    try:
        with bonsai_run.load(path, device=device) as model:
            return model.generate([1, 2], max_tokens=2, ignore_eos=True).read()
    except OutOfMemoryError:
        raise
    except bonsai_run.BonsaiError as error:
        return str(error)


@devices("cpu", "gpu")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_worker_runs_or_names_spawn(device, checkpoint_of):
    work = checkpoint_of("width-1.7B").path, "cuda" if device else "cpu"
    want = answer_on(work)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        got = pool.apply_async(answer_on, [work]).get(60)
    assert "spawn" in got if device else got == want
