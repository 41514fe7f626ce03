"""A call reaches the user only if it is whole, names a given tool and fits its schema."""

import contextlib
import json
import os
import random
import re

import pytest

import bonsai_run
from bonsai_run import BonsaiError, Sampling
from bonsai_run.options.request import Request
from bonsai_run.text.calls import CLOSE, OPEN, CallFilter
from bonsai_run.text.tools import Toolbox
from tests.support.chat import JSON_CALL, TOOLS, tagged
from tests.support.models import write_scripted
from tests.support.shapes import verdict

SEEDS = range(int(os.environ.get("BONSAI_FUZZ", 300)))
OSLO, ZURICH = tagged(city="Oslo"), {"city": "Zürich"}
EOS, END_THINK = "<|im_end|>", "</think>"


def split(text, **options):
    rest, calls = Toolbox(Request(tools=TOOLS, **options)).split(text)
    return rest, [json.loads(call["function"]["arguments"]) for call in calls]


def in_json(**arguments):
    return f"{OPEN}\n{json.dumps({'name': 'weather', 'arguments': arguments})}\n{CLOSE}"


def test_calls_in_both_forms():
    typed = tagged(city="42", days=3, metric=True, hours="[1, 2]", note=None)
    odd = tagged(city=" a\n</parameter> b </tool_call>\n```\n", metric="false", note="7")
    assert split(f"I will <look>.\n\n{JSON_CALL}\n{typed}\n{odd}\n{tagged()}\n") == (
        "I will <look>.",
        [
            ZURICH,
            {"city": "42", "days": 3, "metric": True, "hours": [1, 2], "note": None},
            {"city": " a\n</parameter> b </tool_call>\n```\n", "metric": False, "note": "7"},
            {},
        ],
    )
    assert split(f"{JSON_CALL}\n{OSLO}", parallel_tool_calls=False) == ("", [ZURICH])


@pytest.mark.parametrize("tag", [OPEN, CLOSE, "</function>", "</parameter>"])
@pytest.mark.parametrize("which", range(4))
def test_one_missing_tag_changes_nothing(tag, which):
    text = "\n".join(["On it.", tagged(city="a", days=1), tagged(note="b", days=2), JSON_CALL])
    start = (found := [match.start() for match in re.finditer(tag, text)])[which % len(found)]
    want = "On it.", [{"city": "a", "days": 1}, {"note": "b", "days": 2}, ZURICH]
    assert split(text[:start] + text[start + len(tag) :].removeprefix("\n")) == want


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (tagged(days="3.0"), '{"days": 3}'),
        (in_json(days=3.0, hours=[1.0]), '{"days": 3, "hours": [1.0]}'),
        (in_json(days="3", city="3"), '{"days": 3, "city": "3"}'),
        (tagged(hours="[{'a': True}]"), '{"hours": [{"a": true}]}'),
        (JSON_CALL.replace("Zürich", "a\nb"), '{"city": "a\\nb"}'),
        (JSON_CALL.replace("arguments", "parameters"), '{"city": "Zürich"}'),
        (f"Let me look. {JSON_CALL.replace(chr(10), '')}", '{"city": "Zürich"}'),
        (f'<b>You said "Oslo"</b>{OSLO}', '{"city": "Oslo"}'),
        (f"```\nx\n```\nNow {OSLO}", '{"city": "Oslo"}'),
    ],
)
def test_irregular_calls_with_one_meaning(text, arguments):
    assert [
        call["function"]["arguments"] for call in Toolbox(Request(tools=TOOLS)).split(text)[1]
    ] == [arguments]


@pytest.mark.parametrize(
    "text",
    [
        f"Like this:\n```xml\n{OSLO}\n```\nShall I?",
        f"~~~~\n~~~\n{JSON_CALL}\n~~~~",
        f'It is written "{OSLO}',
        f"Write `{JSON_CALL.replace(chr(10), '')}`",
        f"Write {JSON_CALL.replace(chr(10), '')} to ask.",
        f"{OPEN} opens a call, <function=f> names it, and {CLOSE} ends it.",
        '{"name": "weather", "arguments": {}}',
    ],
)
def test_a_quoted_call_stays_text(text):
    assert split(text) == (text, [])
    assert split(f"{text}\n{JSON_CALL}") == (text, [ZURICH])


def test_a_call_with_words_behind_it_is_neither_run_nor_taken_for_text():
    with pytest.raises(BonsaiError, match="words follow it"):
        split(f"{JSON_CALL.replace(chr(10), '')} is how one asks.")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (JSON_CALL[:-20], "not JSON"),
        (OPEN, "not JSON"),
        (OSLO[: OSLO.index("lo\n")], "not closed"),
        (OSLO[: OSLO.index("</function>")], "not closed"),
        (JSON_CALL.replace("weather", "rm"), "no tool 'rm'"),
        (JSON_CALL.replace('"Zürich"', '"a", "city": "b"'), "twice"),
        (tagged(days="two"), r"\$.days"),
        (tagged(days="1e999"), "not of type"),
        (in_json(days=3.5), "not of type"),
        (tagged(city="a\n<parameter=other>\nb"), "not closed"),
        (tagged(city=f"as in\n{tagged(days=1)}\nabove"), "closes nothing"),
        (f"weather(city=1)\n{CLOSE}", "closes nothing"),
        (f"```\n{OSLO}", "never closed"),
        (tagged() * 1025, "1,024 calls"),
    ],
    ids=lambda value: value[:20],
)
def test_a_call_that_cannot_be_used_fails_the_answer(text, cause):
    with pytest.raises(BonsaiError, match=cause):
        split(f"{JSON_CALL}\n{text}")


def test_any_reply_is_text_calls_or_a_failure():
    parts = [
        *re.split(r"(?<=[>\n:,{])", JSON_CALL + tagged(days=1, hours="[]")),
        JSON_CALL,
        OSLO,
        "é",
        " ",
        "`",
        "\n```\n",
    ]
    called = 0
    for seed in SEEDS:
        pieces = (draw := random.Random(seed)).choices(parts, k=draw.randrange(12))
        stream, text = CallFilter(), "".join(pieces)
        shown = "".join(map(stream.feed, draw.choice([pieces, text])))
        with contextlib.suppress(BonsaiError):
            rest, calls = split(text)
            assert (
                rest.startswith(shown)
                and stream.passed_length == len(shown)
                and (calls or rest == text)
            )
            assert all(
                isinstance(call.get("days", 0), int) and isinstance(call.get("city", ""), str)
                for call in calls
            )
            called += bool(calls)
    assert called > len(SEEDS) / 50


def test_any_text_survives_as_an_argument():
    parts = [
        "a",
        " ",
        "\n",
        "é",
        '"',
        "\\",
        "```",
        "{",
        "1",
        OPEN,
        "<function=f>",
        "<parameter=days>",
        "</parameter>!",
    ]
    for seed in SEEDS:
        value = "".join(random.Random(seed).choices(parts, k=seed % 9))
        assert split(in_json(city=value)) == ("", [{"city": value}])
        if "\n<parameter" not in f"\n{value}":
            assert split(tagged(city=value)) == ("", [{"city": value}])


BOUNDED = {
    "type": "object",
    "required": ["city", "days"],
    "properties": {
        "city": {"type": "string", "maxLength": 5},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "code": {"type": "string", "pattern": "^[A-Z]{2}/\\d$"},
        "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
        "hours": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
    },
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
TWO_TOOLS = [{"name": "weather", "parameters": BOUNDED}, {"name": "wait"}]


@pytest.mark.parametrize("form", [tagged, in_json])
def test_a_required_call_is_bound_by_its_schema(form):
    def allows(choice="required", copies=1, **arguments):
        spelled = {
            key: json.dumps(value) if form is tagged and isinstance(value, list) else value
            for key, value in arguments.items()
        }
        text = "\n".join([form(**spelled)] * copies)
        return verdict(text, form is tagged, tools=TWO_TOOLS, tool_choice=choice) == "fits"

    assert allows(city="a\n<", days=1) and allows(
        copies=2, city="", days=9, code="AB/1", unit="F", hours=["C"]
    )
    assert allows("weather", city="a", days=1) and not allows("wait", city="a", days=1)
    assert (
        not allows("weather", 2, city="a", days=1) and not allows(copies=0) and not allows(city="a")
    )
    for wrong in (
        {"city": "Bergen"},
        {"days": 0},
        {"code": "ab"},
        {"unit": "K"},
        {"hours": [1]},
        {"other": 1},
    ):
        assert not allows(**{"city": "a", "days": 1} | wrong)


@pytest.mark.parametrize("form", [tagged, in_json])
def test_a_tools_parameters_may_hold_themselves(form):
    reference = {"$ref": "#/$defs/n"}
    node = {
        "type": "object",
        "properties": {"next": reference, "all": {"type": "array", "items": reference}},
    }
    tools, value = (
        [{"name": "weather", "parameters": reference | {"$defs": {"n": node}}}],
        {"next": {}},
    )
    for key, argument, want in (
        ("next", value, "fits"),
        ("all", [value], "fits"),
        ("next", {"next": 1}, "blocked"),
    ):
        text = form(**{key: json.dumps(argument) if form is tagged else argument})
        assert verdict(text, form is tagged, tools=tools, tool_choice="required") == want


@pytest.fixture
def saying(tmp_path):
    """A model that thinks after a tab, and answers after a colon or the thinking's end."""

    def load(*chains, hint=""):
        template = (
            hint
            + "{{ tools }}{{ messages[0].content }}"
            + "{{ ':' if enable_thinking is false else '<think>\\t' }}"
        )
        path = write_scripted(
            tmp_path / "model.gguf", *chains, **{"tokenizer.chat_template": template}
        )
        return bonsai_run.load(path, device="cpu")

    return load


def names(reply):
    reply.read()
    return [call["function"]["name"] for call in reply.message["tool_calls"]]


@pytest.mark.parametrize("hint", ["", "{# <function= #}"], ids=["json", "tags"])
def test_random_weights_make_a_required_call(hint, saying):
    with saying([OPEN, CLOSE], hint=hint) as model:
        options = dict(tools=TWO_TOOLS, reasoning=False, max_tokens=400, parallel_tool_calls=False)
        lines = [dict(prompt="Hi", sampling=Sampling(30, 0, 1, seed=seed)) for seed in range(8)]
        replies = list(model.generate_many(lines, tool_choice="required", **options))
        assert {name for reply in replies for name in names(reply)} == {"weather", "wait"}
        assert all(
            reply.tokens[0] == model.tokenizer.special[OPEN] and not reply.text for reply in replies
        )
        chosen = {"type": "function", "function": {"name": "wait"}}
        assert all(
            names(reply) == ["wait"]
            for reply in model.generate_many(lines, tool_choice=chosen, **options)
        )


def test_tools_go_together_with_a_schema(saying):
    body = OSLO.removeprefix(OPEN).removesuffix(CLOSE)
    with saying([":", OPEN, body, CLOSE, EOS], ["\t", END_THINK], ["\n", "7", EOS]) as model:
        options = dict(tools=TOOLS, json_schema={"type": "integer"})
        assert (
            names(reply := model.generate("Hi", reasoning=False, **options)) == ["weather"]
            and reply.text == ""
        )
        assert names(reply := model.generate("Hi", **options)) == [] and reply.parsed == 7
        with pytest.raises(BonsaiError, match="no tool 'weather' that may be called"):
            model.generate("Hi", reasoning=False, tools=TOOLS, tool_choice="none").read()
        with pytest.raises(BonsaiError, match="cut the answer short"):
            model.generate("Hi", reasoning=False, tools=TOOLS, max_tokens=1).read()


def test_a_call_ends_the_thinking(saying):
    with saying(["\t", "So.\n", OSLO, EOS]) as model:
        assert (
            names(reply := model.generate("Hi", tools=TOOLS)) == ["weather"]
            and reply.reasoning == "So."
        )
    with saying(["\t", OSLO, "\nNo, rather:\n", JSON_CALL, EOS], ["\n", "Y", EOS]) as model:
        assert names(reply := model.generate("Hi", tools=TOOLS)) == [] and reply.text == "Y"


@pytest.mark.parametrize("options", [{}, {"choices": ["Y"]}], ids=["free", "constrained"])
def test_thinking_may_quote_its_closing_tag(options, saying):
    with saying(["\t", "Not `", END_THINK, "` yet", EOS], ["\n", "Y", EOS]) as model:
        reply = model.generate("Hi", **options)
        assert (reply.read(), reply.reasoning) == ("Y", "Not `</think>` yet")
