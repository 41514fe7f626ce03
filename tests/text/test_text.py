"""The tokenizer, the chat template and the stop filter."""

import json

import numpy as np
import pytest

import bonsai_run
from bonsai_run.errors import BonsaiError
from bonsai_run.files.checkpoint import open_checkpoint
from bonsai_run.options.request import Request
from bonsai_run.system import DEMO
from bonsai_run.text.reply import StopFilter
from bonsai_run.text.tokenizer import Tokenizer, _TextIndex
from bonsai_run.text.turns import Renderer, turns_of
from tests.support import shapes
from tests.support.qwen import QWEN, qwen_tokenizer
from tests.tools import oracle_tokens

FRAGMENTS = [
    *"ab Z09\n\r\t'.<|>\\{}",
    "the",
    " tree",
    "'LL",
    "é",
    "e\u0301",
    "盆栽",
    "🌳",
    "\u200d",
    "\x7f",
    "<think>",
    "<|im_end|>",
]


@pytest.fixture(scope="module")
def tokenizer():
    checkpoint = open_checkpoint(DEMO)
    return Tokenizer(checkpoint.metadata, checkpoint.config.vocabulary)


@pytest.fixture(scope="module", params=["qwen2", "qwen35"])
def qwen(request):
    return request.param, qwen_tokenizer(request.param)


def decode(tokenizer, ids):
    return b"".join(map(tokenizer.piece, ids)).decode()


def test_ids_are_llama_cpps(qwen):
    pattern, tokenizer = qwen
    for case in map(json.loads, (QWEN / "cases.jsonl").read_bytes().splitlines()):
        assert tokenizer.encode(case["text"]) == case[pattern]


@pytest.mark.parametrize("pattern", oracle_tokens.PATTERNS)
def test_ids_are_llama_cpps_on_our_own_vocabulary(pattern, tmp_path):
    known = json.loads(oracle_tokens.DATA.read_text("utf-8"))
    checkpoint = open_checkpoint(oracle_tokens.write_model(known["merges"], pattern, tmp_path))
    tokenizer = Tokenizer(checkpoint.metadata, checkpoint.config.vocabulary)
    assert [" ".join(map(str, tokenizer.encode(text))) for text in oracle_tokens.TEXTS] == known[
        pattern
    ]
    assert known["qwen2"] != known["qwen35"]


def test_very_long_word(qwen):
    word = "antidisestablishment" * 15_000  # a quadratic merge would take hours
    assert decode(qwen[1], qwen[1].encode(word)) == word


def test_any_text_survives_a_round_trip(tokenizer):
    for seed in range(500):
        random = np.random.default_rng(seed)
        text = "".join(
            FRAGMENTS[i] for i in random.integers(len(FRAGMENTS), size=random.integers(30))
        )
        text += chr(random.choice([random.integers(0xD800), random.integers(0xE000, 0x110000)]))
        assert decode(tokenizer, tokenizer.encode(tokenizer.escape(text))) == text


def test_control_tokens_are_parsed_unless_escaped(tokenizer):
    end, think = tokenizer.special["<|im_end|>"], tokenizer.special["<think>"]
    assert tokenizer.encode("<|im_end|><think>") == [end, think]
    escaped = tokenizer.encode(tokenizer.escape("<|im_end|><think>"))
    assert end not in escaped and escaped[-1] == think
    assert tokenizer.stop_tokens == {end, tokenizer.special["<|endoftext|>"]}


def render(source, request):
    return Renderer(source, request, shapes.tokenizer()).render(turns_of(request))


def test_template_features():
    source = """
{%- macro text(message) %}{{ message.content|trim }}{% endmacro %}
{%- set found = namespace(user=false) %}
{%- for message in messages[::-1] %}
    {%- if message.role.startswith('us') %}{% set found.user = true %}{% break %}{% endif %}
{%- endfor %}
{%- if reasoning_effort|default('xhigh') not in ('xhigh', 'low') %}
{{- raise_exception('Unexpected effort') }}{% endif %}
{%- for message in messages %}
{{- loop.previtem.role if loop.previtem }}[{{ text(message) }}]{% endfor %}
{{- {'é<': found.user}|tojson }}{% if add_generation_prompt and not tools %}<think>{% endif %}"""
    assert (
        render(source, Request(" {{ 1 }}\\n ", system="be brief"))
        == '[be brief]system[{{ 1 }}\\n]{"é<": true}<think>'
    )
    assert render(source, Request("a", reasoning=False, reasoning_effort="low")).endswith(
        "<think>\n</think>\n\n"
    )
    with pytest.raises(BonsaiError, match="Unexpected effort"):
        render(source, Request("a", reasoning_effort="high"))


@pytest.mark.parametrize(
    "source",
    ["{{ ''.__class__.__mro__[1].__subclasses__() }}", "{{ messages.append(1) }}", "{% if"],
)
def test_template_is_sandboxed(source):
    with pytest.raises(BonsaiError, match="chat template failed"):
        render(source, Request("a"))


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "{% set n = namespace(s='ab') %}{% for _ in range(60) %}{% set n.s = n.s ~ n.s "
        "%}{% endfor %}",
        "{% set n = namespace(s=1) %}{% for _ in range(60) %}{% set n.s %}{{ n.s }}{{ n.s }}{% "
        "endset %}{% endfor %}",
        "{% set n = namespace(i=3) %}{% for _ in range(60) %}{% set n.i = n.i * n.i %}{% endfor %}",
        "{% for _ in range(99999) %}{{ 'a' * 99999 }}{% endfor %}",
        "{% set s %}{% for _ in range(99999) %}{{ 'a' * 99999 }}{% endfor %}{% endset %}",
        "{{ 'ab ' * 10**7 }}",
        "{{ 9**(9**9) }}",
        "{{ 'a'|center(width=99999999999) }}",
        "{{ 'a'.ljust(99999999999) }}",
    ],
)
def test_a_template_that_loops_or_swells_is_refused(source, monkeypatch):
    monkeypatch.setattr("bonsai_run.text.template.MAX_SECONDS", 0.3)
    with pytest.raises(BonsaiError, match="past the limit"):
        render(source, Request("a"))


def test_blocks_and_tags_of_templates():
    source = "{% generation %}{% filter upper %}{{ messages[0].content }}{% endfilter %}"
    source += "{% endgeneration %}{% set s | trim %} b {% endset %}"
    source += "{% macro m() %}{{ caller() }}{% endmacro %}{% call m() %}{{ s }}{% endcall %}"
    assert render(source, Request("a")) == "Ab"
    with pytest.raises(BonsaiError, match="line 3"):
        render("\n\n{% if %}", Request("a"))


def test_a_text_far_over_the_context_is_given_up_early(tokenizer, monkeypatch):
    merged, merge = [], Tokenizer._merge
    monkeypatch.setattr(
        Tokenizer, "_merge", lambda self, word: (merged.append(len(word)), merge(self, word))[1]
    )
    word = "".join(map(chr, np.random.default_rng(0).integers(97, 123, 2_000_000)))
    with pytest.raises(BonsaiError, match="over 20000 tokens"):
        Tokenizer(open_checkpoint(DEMO).metadata, tokenizer.vocabulary).encode(word, context=20_000)
    assert sum(merged) < 50_000


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_places_are_those_of_a_dict_despite_collisions_and_repeats(count):
    texts = [b"%d" % (index % 3000) for index in range(count)]
    places, want = _TextIndex(texts), {text: place for place, text in enumerate(texts)}
    assert all(places.find(text) == want.get(text, -1) for text in [*texts, b"", b"absent"])


def test_all_pieces_at_once(tokenizer, monkeypatch):
    monkeypatch.setattr("bonsai_run.text.tokenizer._BATCH_TOKENS", 100)
    special = set(tokenizer.special.values())
    assert tokenizer.plain_pieces() == [
        tokenizer.piece(i) * (i not in special) for i in range(tokenizer.vocabulary)
    ]


@pytest.mark.parametrize("size", [1, 2, 5, 99])
@pytest.mark.parametrize(
    ("text", "shown"), [("a EN ENDING b", "a EN "), ("no EN", "no EN"), ("x\n\nEND", "x")]
)
def test_stop_filter(text, shown, size):
    stops, pieces = StopFilter(["END", "\n\n"]), []
    for at in range(0, len(text), size):
        if not stops.has_stopped:
            pieces.append(stops.feed(text[at : at + size], final=at + size >= len(text)))
    assert "".join(pieces) == shown


@pytest.mark.parametrize("nfc", [False, True])
def test_cutting_a_text_into_passages_changes_no_word(nfc, monkeypatch):
    tokenizer = bonsai_run.load("demo").tokenizer
    monkeypatch.setattr(tokenizer, "_merge_cached", lambda word: [word])
    letters = [*"\n\n\n\r  \tab'.1é\u0301\u00a0\u2028", tokenizer.escape("<|im_end|>")]
    random = np.random.default_rng(0)
    text = "".join(letters[i] for i in random.integers(len(letters), size=5000))
    whole = tokenizer.encode(text, nfc)
    monkeypatch.setattr("bonsai_run.text.tokenizer._PASSAGE_LENGTH", 1)
    assert tokenizer.encode(text, nfc) == whole
    assert tokenizer._encode_plain_cached.cache_info().misses > 100
