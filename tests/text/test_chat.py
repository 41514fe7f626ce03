"""Turns, tools and their calls."""

import contextlib
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

import bonsai_run
from bonsai_run import BonsaiError
from bonsai_run.text.calls import CallFilter
from tests.support.chat import JSON_CALL, PARAMETERS, TEMPLATE, TOOLS, write_caller
from tests.support.command import ANSWER, CPU, QUESTION, as_json, cli, prompt_tokens
from tests.support.loop import collecting_warnings

SEEDS = range(int(os.environ.get("BONSAI_FUZZ", 300)))
PUBLISHED = sorted((Path(__file__).parents[3] / "shared" / "data" / "templates").glob("*.jinja"))


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(**arguments):
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}}


CALLS = [call(city="Oslo", days=2, metric=True), call(city="a\nb", hours=[1, 2], note=None)]
CONVERSATIONS = {
    "plain": [turn("system", "Be brief."), turn("user", " Hi "), turn("assistant", "Hello"), turn("user", "盆栽?")],
    "thought": [turn("user", "1"), turn("assistant", "2", reasoning_content="hm"), turn("user", "3")],
    "thought inline": [turn("user", "1"), turn("assistant", "<think>\nhm\n</think>\n\n2"), turn("user", "3")],
    "calls": [
        turn("user", "?"),
        turn("assistant", "", reasoning_content="hm", tool_calls=CALLS),
        turn("tool", "sun"),
        turn("tool", "{}"),
    ],
}
CONVERSATIONS["after calls"] = [
    *CONVERSATIONS["calls"],
    turn("assistant", "See.", tool_calls=CALLS[:1]),
    turn("tool", "ok"),
    turn("user", "Thanks"),
]


@pytest.fixture(scope="module")
def model():
    return bonsai_run.load("demo", device="cpu")


def tokens_of(model, messages, template=TEMPLATE, **options):
    return model.generate(messages, template=template, **options).prompt_tokens


@pytest.mark.skipif(not PUBLISHED, reason="needs published templates")
@pytest.mark.parametrize("template", PUBLISHED, ids=lambda path: path.stem)
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}, {"preserve_thinking": False}], ids=str)
def test_published_templates_render_as_in_transformers(template, variables, model):
    render = pytest.importorskip("transformers.utils.chat_template_utils").render_jinja_template
    source = template.read_text("utf-8")
    for tools in (None, TOOLS):
        for messages in CONVERSATIONS.values():
            (want,), _ = render([messages], tools, chat_template=source, add_generation_prompt=True, **variables)
            assert tokens_of(model, messages, source, tools=tools, template_kwargs=variables) == model.tokenizer.encode(
                want
            )


def test_messages_as_clients_write_them(model):
    as_text = {"id": "x", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    loose = [
        turn("developer", parts),
        turn("assistant", None, tool_calls=[as_text], refusal=None),
        turn("tool", "1", tool_call_id="x"),
    ]
    tidy = [turn("system", "ab"), turn("assistant", "", tool_calls=[call(city="Oslo")]), turn("tool", "1")]
    assert tokens_of(model, loose) == tokens_of(model, tidy) != tokens_of(model, tidy[::2])


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([turn("user", [{"type": "image_url", "image_url": {}}])], "'image_url'"),
        ([turn("human", "Hi")], "message 1 must be"),
        ([turn("user", "Hi"), {"role": "user", "text": "Hi"}], 'message 2 has no "content"'),
        ([turn("user", 5)], "must be text"),
        ([turn("assistant", "", tool_calls=[{"function": {"name": "f", "arguments": "{"}}])], "not JSON"),
        ([turn("user", "\ud800")], "not text"),
    ],
)
def test_bad_messages(messages, cause, model):
    with pytest.raises(BonsaiError, match=cause):
        model.generate(messages)


def test_a_templates_complaint_is_one_message(tmp_path):
    (tmp_path / "template").write_text("{{ raise_exception('No user query') if messages[-1].role != 'user' }}")
    _, err = cli(
        *CPU,
        "--messages",
        "-",
        "--chat-template-file",
        tmp_path / "template",
        stdin=b'[{"role": "system", "content": "a"}]',
        status=1,
    )
    assert err == "bonsai-run: the chat template refuses this request: No user query\n"


def test_only_the_system_and_the_assistant_may_use_tags(model):
    text, special = "<think></think><|im_end|>", model.tokenizer.special

    def tags(system="", user="", assistant="", result="", description="", **options):
        messages = [turn("system", system), turn("user", user), turn("assistant", assistant), turn("tool", result)]
        tokens = tokens_of(model, messages, tools=[{"name": "f", "description": description}], **options)
        return [tokens.count(special[name]) for name in ("<think>", "</think>", "<|im_end|>")]

    assert tags(user=text) == tags(result=text) == tags(description=text) == tags(documents=[text]) == [0, 0, 4]
    assert tags(system=text) == tags(assistant=text) == [1, 1, 4]
    assert tokens_of(model, text).count(special["<think>"]) == 0


def test_chat_text_is_composed_and_raw_text_is_not(model):
    assert tokens_of(model, "e\u0308") == tokens_of(model, "ë")
    assert model.generate("e\u0308", raw=True).prompt_tokens == [*"e\u0308".encode()]


def filtered(text, size=3):
    calls = CallFilter(TOOLS, 1)
    with collecting_warnings() as warnings:
        shown = "".join(calls.feed(text[at : at + size]) for at in range(0, len(text), size)) + calls.feed("", True)
    return shown, [json.loads(own["function"]["arguments"]) for own in calls.calls], len(warnings)


def tagged(**arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=weather>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize("size", [1, 7, 999])
def test_calls_in_both_forms(size):
    typed = tagged(city="42", days=3, metric=True, hours="[1, 2]", note=None)
    odd = tagged(city=" a\n</parameter> </tool_call>\n", metric="false", note="7")
    assert filtered(f"I will <look>.\n\n{JSON_CALL}\n{typed}\n{odd}\n{tagged()}\n", size) == (
        "I will <look>.",
        [
            {"city": "Zürich"},
            {"city": "42", "days": 3, "metric": True, "hours": [1, 2], "note": None},
            {"city": " a\n</parameter> </tool_call>\n", "metric": False, "note": "7"},
            {},
        ],
        0,
    )


@pytest.mark.parametrize(
    "text",
    [
        JSON_CALL[:-3],
        JSON_CALL.replace("}}", "}"),
        JSON_CALL.replace("weather", "rm"),
        tagged(days="two"),
        tagged(days="1e999"),
        tagged(city=1).replace("</parameter>", ""),
    ],
)
def test_a_malformed_call_stays_text(text):
    assert filtered(f"See: {text} ") == (f"See: {text} ", [], 1)
    assert filtered(f"{text}\n{JSON_CALL}")[:2] == (text, [{"city": "Zürich"}])


def test_any_reply_is_text_or_calls():
    parts = [*re.split(r"(?<=[>\n:,{])", JSON_CALL + tagged(days=1, hours="[]")), JSON_CALL, tagged(city="x"), "é", " "]
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        text = "".join(parts[i] for i in random.integers(len(parts), size=random.integers(25)))
        shown, calls, _ = result = filtered(text, int(random.integers(1, 20)))
        assert result == filtered(text, 9999) and (calls or shown == text)
        assert len(calls) + shown.count("<tool_call>") <= text.count("<tool_call>")


def mutated(value, random):
    if random.random() < 0.04:
        return [None, 1, 1.5, True, "", "user", "{}", [], {}, [None], {"type": None}, [[{}]], {"name": 1}][
            random.integers(13)
        ]
    if isinstance(value, dict):
        return {key: mutated(item, random) for key, item in value.items() if random.random() > 0.02}
    return [mutated(item, random) for item in value] if isinstance(value, list) else value


def test_any_messages_tools_or_schema_work_or_are_refused(model):
    worked, schema = 0, PARAMETERS | {"required": ["city"], "allOf": [{"type": "object"}]}
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        with contextlib.suppress(BonsaiError):
            worked += bool(tokens_of(model, mutated(CONVERSATIONS["calls"], random)))
        with contextlib.suppress(BonsaiError):
            tokens_of(model, "Hi", tools=(tools := mutated(TOOLS, random)))
            CallFilter(tools or (), 0).feed(tagged(days=1, hours=[], note=2), final=True)
        with contextlib.suppress(BonsaiError):
            model.generate("Hi", json_schema=mutated(schema, random))
    assert 0.1 < worked / len(SEEDS) < 0.9


def test_a_message_goes_back_as_it_came(tmp_path):
    options = ("-m", write_caller(tmp_path), "--device", "cpu", "--tools", tmp_path / "tools.json")
    message = as_json(*options, "-p", "Weather?")["message"]
    assert (message["content"], message["tool_calls"][0]["function"]["arguments"]) == (
        "Let me see.",
        '{"city": "Zürich"}',
    )
    assert cli(*options, "-p", "Weather?")[0].splitlines() == [
        "Let me see.",
        json.dumps(message["tool_calls"][0], ensure_ascii=False),
    ]
    request = {"messages": [turn("user", "Weather?"), message, turn("tool", "sun")], "tools": TOOLS, "model": "x"}
    out, err = cli(*options[:4], "--messages", "-", stdin=json.dumps(request).encode())
    assert out == "It is sunny.\n" and '"model" in stdin is ignored' in err
    assert cli(*options[:4], "-p", "Weather?")[0] == f"Let me see.\n{JSON_CALL}\n"


def test_a_prompt_is_the_last_turn(tmp_path):
    (tmp_path / "messages").write_text(json.dumps([turn("system", "Hi")]))
    assert prompt_tokens("--messages", tmp_path / "messages", "-p", "a") == prompt_tokens("-sys", "Hi", "-p", "a")
    result = as_json(*CPU, "--messages", "-", stdin=json.dumps([turn("user", QUESTION)]).encode())
    assert result["message"] == turn("assistant", ANSWER, reasoning_content=result["reasoning"], tool_calls=[])
