"""Answers with a shape, from random weights at a high temperature."""

import datetime
import enum
import json
import re
import sys
import time
import uuid
from itertools import cycle
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import bonsai_run
from bonsai_run import Sampling, Speculation
from bonsai_run.engine import ContextNeed
from bonsai_run.files import packs
from bonsai_run.files.synth import RandomModel
from tests.support.command import CPU, QUESTION, THINKING, as_json, batch, cli
from tests.support.devices import devices
from tests.support.loop import bits, cold
from tests.support.models import cut, write_scripted

SHORT = {"type": "string", "maxLength": 6}


class Colour(enum.Enum):
    red = "red"
    green = "grün"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    age: Annotated[int, pydantic.Field(ge=0, le=20)]


class Order(pydantic.BaseModel):
    """As Pydantic writes it."""

    day: datetime.date
    colour: Colour | None = None
    key: uuid.UUID
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


ZOD = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    **record(b=SHORT, a={"anyOf": [SHORT, {"type": "null"}]}),
    "additionalProperties": False,
}
SCHEMAS = [
    {},
    {"type": "boolean"},
    {"type": "integer", "minimum": -5, "exclusiveMaximum": 1000, "multipleOf": 7},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"type": ["string", "null"], "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
    {"enum": ["a\nb", 1.5, None, {"x": [1]}, "<think>", "<|im_end|>", "盆栽"]},
    {"const": 'say "hi"'},
    {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [SHORT, {"const": 3}], "items": False, "minItems": 2},
    record(zebra=SHORT, apple={"type": "boolean"}, title=record(default={"type": "null"})),
    {"type": "object", "properties": {"a": SHORT, "b": {"type": "null"}}},
    {
        "type": "object",
        "additionalProperties": {"type": "boolean"},
        "maxProperties": 1,
        "propertyNames": {"type": "string"},
    },
    {"allOf": [record(a={"type": "boolean"}), record(b=SHORT), {"maxProperties": 2}]},
    {"oneOf": [{"type": "boolean"}, SHORT]},
    {
        "$defs": {"n": record(next={"anyOf": [{"$ref": "#/$defs/n"}, {"type": "null"}]})},
        "$ref": "#/$defs/n",
    },
    record(ip={"type": "string", "format": "ipv4"}, day={"type": "string", "format": "date"}),
    {
        "definitions": {"a/b": SHORT},
        "type": "array",
        "items": {"$ref": "#/definitions/a~1b"},
        "maxItems": 2,
    },
    ZOD,
    Order.model_json_schema(),
]


def wild(seed):
    return Sampling(temperature=30, top_k=0, top_p=1, seed=seed)


@devices("cpu", "gpu")
@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_every_answer_without_an_error_fits(schema, device, on_device, checkpoint_of):
    lines = [{"prompt": "Hi", "sampling": wild(seed)} for seed in range(40 if device else 4)]
    with bonsai_run.load(checkpoint_of("qwen3-Q1_0").path, device=on_device) as model:
        done = list(model.generate_many(lines, json_schema=schema, max_tokens=200, reasoning=False))
    whole = [reply.text for reply in done if not reply.error]
    assert whole and all(
        re.search("cut the answer short|no finite", reply.error) for reply in done if reply.error
    )
    for text in whole:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        assert "\n" not in text


@devices("cpu", "emulator", "gpu", "gpu-70-28")
def test_bits_are_equal_alone_in_a_batch_and_with_drafts(device, on_device):
    is_slow = getattr(device, "name", "") == "emulator"
    shapes = [
        {"json_schema": record(fine={"enum": [1, 2]})},
        {"choices": ["yes please", "no thanks"]},
    ]
    shapes += [{"json_schema": ZOD}, {"grammar": 'root ::= [a-c]{3} " and " [0-9]'}, {}] * (
        not is_slow
    )
    lines = [
        dict(
            prompt="Hi",
            max_tokens=99,
            logprobs=2,
            sampling=wild(i) if i % 2 else Sampling(),
            reasoning_budget=i % 3,
            **shape,
        )
        for i, shape in enumerate(shapes * (1 if is_slow else 2))
    ]
    with bonsai_run.load("demo", device=on_device) as model:
        model.scheduler.load(ContextNeed(1, 1)).width = 1  # so that nothing is drafted
        want = [cold(model, line) for line in lines]
    drafts = Speculation(["draft-mtp", "ngram-mod"], ngram_n_match=1, ngram_n_min=1)
    with bonsai_run.load("demo", device=on_device, speculation=drafts) as model:
        assert list(map(bits, model.generate_many(lines))) == want
    with bonsai_run.load("demo", device=on_device) as model:
        assert (
            bits(reply := model.generate(**lines[0])) == want[0]
            and reply.timings["draft_n_accepted"] > 2
        )


@devices("emulator", "gpu")
def test_a_vocabulary_that_fills_its_last_word_of_the_mask(device, on_device, tmp_path):
    with bonsai_run.load(write_scripted(tmp_path / "model.gguf", "ab"), device=on_device) as model:
        assert model.tokenizer.vocabulary % 32 == 0
        assert model.generate([1], json_schema={"const": 7}, max_tokens=1).read() == "7"


@pytest.mark.parametrize("vocabulary", [301, 320])
def test_masks_that_are_computed_together_equal_lone_ones(vocabulary, tmp_path):
    from bonsai_run.text.grammar import GrammarMatcher

    shape = cut("4B", 1, vocabulary, hidden=128, feed_forward=128)
    tokenizer = bonsai_run.load(RandomModel(shape, packs.Q1_0).write(tmp_path / "m")).tokenizer
    text = tokenizer.encode('{"name": "abc"}')
    lark = 'start: "{\\"name\\": " %json {"type": "string", "maxLength": 4} "}"'
    lone, together = ([GrammarMatcher(lark, tokenizer) for _ in text] for _ in range(2))
    for matchers in (lone, together):
        for index, matcher in enumerate(matchers):
            assert all(map(matcher.take, text[: index + 1]))
    together[0].compute_with(together[1:])
    for matcher, other in zip(together, lone, strict=True):
        assert np.array_equal(matcher._mask, other.mask())


@pytest.mark.parametrize(("count", "is_built"), [(4, False), (16, True)])
def test_slices_are_built_at_once_for_a_wide_step(count, is_built):
    from bonsai_run.text.grammar import GrammarMatcher

    tokenizer = bonsai_run.load("demo").tokenizer
    matchers = [GrammarMatcher('start: %json {"type": "string"}', tokenizer) for _ in range(count)]
    assert all(matcher.take(*tokenizer.encode('"')) for matcher in matchers)
    trie = matchers[0]._shared_trie
    plain, trie._seconds_until_slices = trie.current, 1000
    matchers[0].compute_with(matchers[1:])
    assert (matchers[0]._trie is not plain) == is_built


def test_masks_of_a_wide_step_come_from_several_compiled_matchers(monkeypatch):
    """Copies of one would wait for each other's lock."""
    from bonsai_run.text import grammar

    monkeypatch.setattr(grammar, "_lanes", cycle(range(3)))
    monkeypatch.setattr(grammar, "_MAX_LANE_SECONDS", 1000)
    tokenizer, lark = bonsai_run.load("demo").tokenizer, 'start: %json {"type": "string"}'
    matchers = [grammar.GrammarMatcher(lark, tokenizer) for _ in range(6)]
    originals = grammar._CompiledGrammar(lark, matchers[0]._trie)._originals
    assert all(matcher.take(*tokenizer.encode('"')) for matcher in matchers)
    assert len(originals) == 1
    matchers[0].compute_with(matchers[1:])
    assert len(originals) == 3


def test_a_text_that_is_forced_again_runs_no_python_code():
    """In llguidance's threads, such code would hold up a wide step's other masks."""
    from bonsai_run.text.grammar import GrammarMatcher

    tokenizer, called = bonsai_run.load("demo").tokenizer, []
    first, second = (GrammarMatcher('start: /[ab]/ " the tree"', tokenizer) for _ in range(2))
    assert all(matcher.take(*tokenizer.encode("a")) for matcher in (first, second))
    forced = first.forced_tokens()
    sys.setprofile(lambda frame, *_: called.append(frame.f_code.co_name))
    try:
        again = second.forced_tokens()
    finally:
        sys.setprofile(None)
    assert again == forced and tokenizer.spell(forced) == " the tree"
    assert set(called) == {"forced_tokens", sys._getframe().f_code.co_name}


def test_slices_change_no_mask():
    from bonsai_run.text import grammar

    tokenizer = bonsai_run.load("demo").tokenizer
    lark = 'start: %json {"type": "string", "maxLength": 34}'
    trie = grammar._VocabularyTrie(tokenizer)
    plain = grammar.LLMatcher(trie.current, lark)
    trie.build_slices()
    sliced = grammar.LLMatcher(trie.current, lark)
    for letter in '"' + "a" * 34:
        for matcher in (plain, sliced):
            assert matcher.consume_tokens(tokenizer.encode(letter))
        assert plain.compute_bitmask() == sliced.compute_bitmask()


def test_it_thinks_freely_first_and_keys_keep_their_order(demo):
    wrapped = {
        "type": "json_schema",
        "json_schema": {"name": "x", "strict": True, "schema": SCHEMAS[10]},
    }
    result = as_json(*demo, "-p", QUESTION, "-jf", "-", stdin=json.dumps(wrapped).encode("utf-16"))
    assert result["reasoning"] == THINKING and list(json.loads(result["text"])) == [
        "zebra",
        "apple",
        "title",
    ]


def test_a_model_may_open_its_thinking_itself():
    with bonsai_run.load("demo", device="cpu") as model:
        options = dict(
            template="{{ messages[0].content }}", choices=["\nyes"], logprobs=20, reasoning_budget=2
        )
        replies = [model.generate("Hi", sampling=wild(seed), **options) for seed in [0]]
        assert replies[0].read() == "\nyes"
        assert {entry["token"] for entry in replies[0].logprobs[0]["top_logprobs"]} == {
            "<think>",
            "\n",
        }
        replies = list(
            model.generate_many(
                [{"prompt": "Hi", "sampling": wild(seed)} for seed in range(12)], **options
            )
        )
    assert {reply.text for reply in replies} == {"\nyes"}
    assert len({model.tokenizer.special["<think>"] in reply.tokens for reply in replies}) == 2


def test_a_grammar_is_followed_to_the_byte(tmp_path):
    (tmp_path / "grammar").write_text(
        '# lines\r\nroot ::= "\\n" item{2} "\\n"\r\nitem ::= "- " [é-ë] "\\n"'
    )
    out, _ = cli(*CPU, "-p", QUESTION, "--grammar-file", tmp_path / "grammar")
    assert re.fullmatch("\n(- [é-ë]\n){2}\n", out)


def test_choices_need_no_extra_and_plain_runs_import_none_of_this(tmp_path):
    (tmp_path / "llguidance.py").write_text("raise ModuleNotFoundError")
    choices = ("--choice", "A bonsai", "--choice", "A", "--choice", "<think>")
    assert cli(*CPU, "-p", QUESTION, *choices, cwd=tmp_path) == ("A bonsai\n", "")
    assert "uv tool install" in cli(*CPU, "-p", QUESTION, "-j", "{}", cwd=tmp_path, status=1)[1]
    imports = cli(*CPU, "-p", QUESTION, PYTHONPROFILEIMPORTTIME="1")[1]
    assert "bonsai_run.text.prompt" in imports and not re.search(
        "llguidance|jsonschema|constraint|text.(calls|messages|tools|schema)|prompt_cache|jobs.job",
        imports,
    )


@pytest.mark.parametrize(
    ("limit", "cause"),
    [(("-n", "3"), "-n cut"), (("-c", "297"), "-c cut"), (("-r", "app"), "--stop cut")],
)
def test_an_answer_that_is_cut_short_fails(limit, cause):
    options = (*CPU, "--reasoning", "off", *limit)
    assert cause in cli(*options, "-p", "Hi", "-j", json.dumps(SCHEMAS[10]), status=1)[1]
    rows, _ = batch(
        *options,
        lines=[{"prompt": "Hi", "json_schema": SCHEMAS[10]}, {"prompt": "Hi", "choices": ["+++"]}],
        status=1,
    )
    assert cause in rows[0]["error"] and (rows[1]["text"], rows[1].get("error")) == ("+++", None)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (record(a={"not": {}}), "cannot be met"),
        ({"name": "string"}, "not an example"),
        ({"type": "string", "pattern": "(a"}, "its pattern"),
        ({"type": "strng"}, "strng"),
        ({"required": "a"}, "'required' at #"),
        ({"properties": {"a": "string"}}, "#/properties/a must be an object"),
        ({"$ref": "other.json"}, "points outside"),
        ({"$ref": "#/$defs/absent"}, "points at nothing"),
        (record(a={"$ref": "#"}), "without end"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"enum": []}, "nsatisfiable"),
        (False, "cannot be met"),
        ([], "must be an object"),
        ("{'type': 'string'}", "not JSON"),
        ('{"items":' * 60 + "{}" + "}" * 60, "48 levels"),
        (
            {
                "$ref": "#/d/0",
                "d": [record(a={"$ref": f"#/d/{(i + 1) % 999}"}) for i in range(999)],
            },
            "800 levels",
        ),
        ({"enum": ["x" * 99] * 3000}, "262,144 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_schema_is_refused_by_name_before_the_weights(schema, cause):
    with (
        bonsai_run.load("demo", device="cuda:99") as model,
        pytest.raises(bonsai_run.BonsaiError, match=re.escape(cause)),
    ):
        model.generate("Hi", json_schema=schema)


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("start ::= 'a'", "not valid GBNF"),
        ("root ::= other", "'other'"),
        ("", "root"),
        ("root ::= " + '("a")' * 1000, "1,000 rules"),
    ],
)
def test_a_bad_grammar_is_refused(grammar, cause):
    assert cause in cli(*CPU, "-p", "Hi", "--grammar", grammar, status=1)[1]
    assert cause in cli("-m", "absent", "--grammar", grammar, status=1)[1], (
        "that comes before any wait for stdin"
    )


def test_logprobs_agree_with_the_logits(demo, tmp_path):
    options = (
        "--temp",
        "3",
        "-s",
        "1",
        "--presence-penalty",
        "4",
        "-n",
        "12",
        "--reasoning",
        "off",
        "--ignore-eos",
    )
    result = as_json(
        *demo, "-p", QUESTION, *options, "--logprobs", "5", "--logits-out", tmp_path / "logits.npy"
    )
    logits = np.load(tmp_path / "logits.npy")[-12:].astype(float)
    assert (
        [step["id"] for step in result["logprobs"]]
        == result["tokens"]
        == as_json(*demo, "-p", QUESTION, *options)["tokens"]
    )
    for step, row in zip(
        result["logprobs"], logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), strict=True
    ):
        assert [entry["id"] for entry in step["top_logprobs"]] == np.argsort(-row)[:5].tolist()
        assert all(
            entry["logprob"] == pytest.approx(row[entry["id"]], abs=1e-4)
            for entry in (step, *step["top_logprobs"])
        )


def test_logprobs_under_a_constraint_cover_the_allowed_tokens(demo):
    steps = as_json(
        *demo, "-p", "Hi", "--reasoning", "off", "--choice", "+", "--choice", "#", "--logprobs", "9"
    )["logprobs"]
    assert {entry["token"] for entry in steps[0]["top_logprobs"]} == {"+", "#"} and steps[1][
        "token"
    ] == "<|im_end|>"
    assert sum(np.exp(entry["logprob"]) for entry in steps[0]["top_logprobs"]) == pytest.approx(
        1, abs=1e-5
    )


def test_a_pydantic_class_gives_an_instance():
    class Odd(pydantic.BaseModel):
        number: Literal[2]

        @pydantic.field_validator("number")
        @classmethod
        def refuse(cls, number):
            raise ValueError("it is even")

    with bonsai_run.load("demo", device="cpu") as model:
        assert model.generate("Hi", json_schema=Cat, reasoning=False).parsed == Cat()
        assert model.generate("Hi", json_schema={"const": [1]}, reasoning=False).parsed == [1]
        with pytest.raises(bonsai_run.BonsaiError, match="it is even"):
            model.generate("Hi", json_schema=Odd, reasoning=False).read()


def test_an_answer_that_breaks_what_decoding_cannot_enforce_fails():
    twice = {
        "type": "array",
        "items": {"const": 1},
        "minItems": 2,
        "maxItems": 2,
        "uniqueItems": True,
    }
    out, err = cli(*CPU, "-p", "Hi", "--reasoning", "off", "-j", json.dumps(twice), status=1)
    assert out == "[1, 1]\n" and "non-unique" in err


@pytest.mark.parametrize(
    ("pause", "seconds", "is_built"),
    [(1e-4, 2e-3, True), (1e-3, 2e-3, False), (2e-5, 2.5e-4, True)],
    ids=["slow", "hidden", "many quick ones in a wide step"],
)
def test_slices_are_built_only_for_masks_that_hold_up_the_steps(pause, seconds, is_built):
    from bonsai_run.text.grammar import GrammarMatcher

    matcher = GrammarMatcher(
        'start: %json {"type": "string"}', tokenizer := bonsai_run.load("demo").tokenizer
    )
    assert all(map(matcher.take, tokenizer.encode('"a')))
    trie, mask = matcher._shared_trie, matcher.mask().copy()
    plain, now = trie.current, time.perf_counter()
    for _ in range(1000):
        trie.note_mask(now + pause, now := now + pause + seconds)
    assert (trie.current is not plain) == is_built and np.array_equal(matcher.mask(), mask)
