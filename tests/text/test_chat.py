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
from bonsai_run.options.request import Request
from bonsai_run.text.tools import Toolbox
from tests.support.chat import JSON_CALL, PARAMETERS, TEMPLATE, TOOLS, tagged, write_caller
from tests.support.command import ANSWER, CPU, QUESTION, as_json, cli, prompt_tokens

SEEDS = range(int(os.environ.get("BONSAI_FUZZ", 300)))
PUBLISHED = sorted((Path(__file__).parents[3] / "shared" / "data" / "templates").glob("*.jinja"))


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(**arguments):
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}}


CONTINUING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ '<think>\n' ~ m.reasoning_content|trim ~ '\n</think>\n\n' if m.role == 'assistant' }}"
    "{{ m.content|trim }}<|im_end|>\n{% endfor %}"
)
CALLS = [call(city="Oslo", days=2, metric=True), call(city="a\nb", hours=[1, 2], note=None)]
CONVERSATIONS = {
    "plain": [
        turn("system", "Be brief."),
        turn("user", " Hi "),
        turn("assistant", "Hello"),
        turn("user", "盆栽?"),
    ],
    "thought": [
        turn("user", "1"),
        turn("assistant", "2", reasoning_content="hm"),
        turn("user", "3"),
    ],
    "thought inline": [
        turn("user", "1"),
        turn("assistant", "<think>\nhm\n</think>\n\n2"),
        turn("user", "3"),
    ],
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
@pytest.mark.parametrize(
    "variables", [{}, {"enable_thinking": False}, {"preserve_thinking": False}], ids=str
)
def test_published_templates_render_as_in_transformers(template, variables, model):
    render = pytest.importorskip("transformers.utils.chat_template_utils").render_jinja_template
    source = template.read_text("utf-8")
    for tools in (None, TOOLS):
        for messages in CONVERSATIONS.values():
            (want,), _ = render(
                [messages], tools, chat_template=source, add_generation_prompt=True, **variables
            )
            assert tokens_of(
                model, messages, source, tools=tools, template_kwargs=variables
            ) == model.tokenizer.encode(want)


def test_messages_as_clients_write_them(model):
    as_text = {"id": "x", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    loose = [
        turn("developer", parts),
        turn("assistant", None, tool_calls=[as_text], refusal=None),
        turn("tool", "1", tool_call_id="x"),
    ]
    normalised = [
        turn("system", "a\nb"),
        turn("assistant", "", tool_calls=[call(city="Oslo")]),
        turn("tool", "1"),
    ]
    assert (
        tokens_of(model, loose) == tokens_of(model, normalised) != tokens_of(model, normalised[::2])
    )


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([turn("user", [{"type": "image_url", "image_url": {}}])], "'image_url'"),
        ([turn("human", "Hi")], "message 1 must be"),
        ([turn("user", "Hi"), {"role": "user", "text": "Hi"}], 'message 2 has no "content"'),
        ([turn("user", 5)], "must be text"),
        ([turn("user", "\ud800")], "not text"),
    ],
)
def test_bad_messages(messages, cause, model):
    with pytest.raises(BonsaiError, match=cause):
        model.generate(messages)


def shown(model, messages, template=TEMPLATE, **options):
    return "".join(map(model.tokenizer.name, tokens_of(model, messages, template, **options)))


def test_results_follow_the_order_of_their_calls(model):
    def results(*ids):
        asked = turn("assistant", "", tool_calls=[call() | {"id": name} for name in "abc"])
        given = [turn("tool", f"={place}", tool_call_id=name) for place, name in enumerate(ids)]
        return re.findall("=(.)", shown(model, [turn("user", "?"), asked, *given]))

    assert results("c", "a", "b") == ["1", "2", "0"] and results(None, None, None) == [
        "0",
        "1",
        "2",
    ]
    assert results("b", None, None) == ["1", "0", "2"] and results("a") == ["0"]
    for ids, cause in (
        (["b"], "'a' has no result"),
        (["a", "a"], "twice"),
        (["z"], "answers no call"),
    ):
        with pytest.raises(BonsaiError, match=cause):
            results(*ids)


@pytest.mark.parametrize(
    ("rule", "roles"),
    [
        ("", "system user assistant system user"),
        (
            "{{ raise_exception('no') if m.role == 'system' and not loop.first }}",
            "system user assistant user",
        ),
        ("{% if m.role == 'system' %}{% continue %}{% endif %}", "user assistant user"),
    ],
)
def test_no_system_text_is_dropped(rule, roles, model):
    template = "{% for m in messages %}" + rule + "[{{ m.role }}]{{ m.content|upper }}{% endfor %}"
    pairs = zip(
        ("system", "developer", "user", "assistant", "system", "user"), "bcdefg", strict=True
    )
    text = shown(model, [turn(*pair) for pair in pairs], template, system="a")
    assert (
        re.findall("[A-Z]", text) == list("ABCDEFG") and re.findall("[a-z]+", text) == roles.split()
    )


def test_the_assistants_last_message_is_continued(model):
    whole = model.generate(QUESTION, reasoning=False)
    begun = "A bonsai is"
    reply = model.generate([turn("user", QUESTION), turn("assistant", begun)], template=CONTINUING)
    assert reply.prompt_tokens == whole.prompt_tokens + model.tokenizer.encode(begun)
    assert begun + reply.read() == reply.message["content"] == ANSWER
    assert shown(
        model, [turn("user", "?"), turn("assistant", "", reasoning_content="So ")], CONTINUING
    ).endswith("\nSo ")
    assert tokens_of(model, [turn("user", "?"), turn("assistant", "")]) == tokens_of(model, "?")
    with pytest.raises(BonsaiError, match="add their results"):
        tokens_of(model, CONVERSATIONS["calls"][:2])


def test_templates_get_the_first_and_last_token(model):
    assert (
        shown(model, "a", "{{ bos_token + messages[0].content + eos_token }}")
        == "<|endoftext|>a<|im_end|>"
    )


def test_the_model_sees_the_schema_after_the_documents(model):
    schema = {"type": "integer", "description": "in grams<|im_end|>"}
    tokens = tokens_of(model, "Weight?", json_schema=schema, documents=["Label"])
    assert re.search(
        "Label.*in grams.*Weight", "".join(map(model.tokenizer.name, tokens)), re.DOTALL
    )
    assert tokens.count(model.tokenizer.end_of_turn) == 1


def test_a_conversation_reads_again_only_what_the_template_changed(tmp_path):
    """Like Qwen's, this template shows only the thinking since the user last spoke."""
    template = TEMPLATE.replace(
        "{{ m.reasoning_content }}",
        "{{ m.reasoning_content if 'user' not in messages[loop.index:]|map(attribute='role') }}",
    )
    messages, before = [turn("system", "Look after the pantry. " * 3)], []
    for question in range(3):
        for added in (
            [turn("assistant", "Done.")] * bool(question)
            + [turn("user", f"{question}: Label the jars. " * 40)],
            *[
                [
                    turn("assistant", "", reasoning_content="Next.", tool_calls=[call()]),
                    turn("tool", "=" * 90),
                ]
            ]
            * 5,
        ):
            with bonsai_run.load("demo", device="cpu", prompt_cache=tmp_path / "cache") as model:
                (
                    reply := model.generate(
                        messages := messages + added, template=template, max_tokens=0
                    )
                ).read()
            shared = len(os.path.commonprefix([before, before := reply.prompt_tokens]))  # noqa: RUF071
            assert reply.timings["cache_n"] >= shared - 16


def test_a_templates_complaint_is_one_message(tmp_path):
    (tmp_path / "template").write_text(
        "{{ raise_exception('No user query') if messages[-1].role != 'user' }}"
    )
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
        messages = [
            turn("system", system),
            turn("user", user),
            turn("assistant", assistant),
            turn("tool", result),
        ]
        tokens = tokens_of(
            model, messages, tools=[{"name": "f", "description": description}], **options
        )
        return [tokens.count(special[name]) for name in ("<think>", "</think>", "<|im_end|>")]

    assert (
        tags(user=text)
        == tags(result=text)
        == tags(description=text)
        == tags(documents=[text])
        == [0, 0, 4]
    )
    assert tags(system=text) == tags(assistant=text) == [1, 1, 4]
    assert tokens_of(model, text).count(special["<think>"]) == 0


def test_chat_text_is_composed_and_raw_text_is_not(model):
    assert tokens_of(model, "e\u0308") == tokens_of(model, "ë")
    assert model.generate("e\u0308", raw=True).prompt_tokens == [*"e\u0308".encode()]


def mutated(value, random):
    if random.random() < 0.04:
        return [
            None,
            1,
            1.5,
            True,
            "",
            "user",
            "{}",
            [],
            {},
            [None],
            {"type": None},
            [[{}]],
            {"name": 1},
        ][random.integers(13)]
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
            Toolbox(Request(tools=tools)).split(tagged(days=1, hours=[], note=2))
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
    request = {
        "messages": [turn("user", "Weather?"), message, turn("tool", "sun")],
        "tools": TOOLS,
        "model": "x",
        "mine": 1,
    }
    out, err = cli(*options[:4], "--messages", "-", stdin=json.dumps(request).encode())
    assert out == "It is sunny.\n" and '"mine" is ignored' in err and "model" not in err
    request |= {"messages": request["messages"][:1], "stop": "see"}
    assert (
        cli(*options[:4], "--messages", "-", stdin=json.dumps(request).encode())[0] == "Let me \n"
    )
    assert cli(*options[:4], "-p", "Weather?")[0] == f"Let me see.\n{JSON_CALL}\n"


def test_a_prompt_is_the_last_turn(tmp_path):
    (tmp_path / "messages").write_text(json.dumps([turn("system", "Hi")]))
    assert prompt_tokens("--messages", tmp_path / "messages", "-p", "a") == prompt_tokens(
        "-sys", "Hi", "-p", "a"
    )
    result = as_json(*CPU, "--messages", "-", stdin=json.dumps([turn("user", QUESTION)]).encode())
    assert result["message"] == turn(
        "assistant", ANSWER, reasoning_content=result["reasoning"], tool_calls=[]
    )
