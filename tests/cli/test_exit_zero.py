"""Inputs that could give a wrong result with exit 0, hang, or be refused without need."""

import json
import os
import random
import re
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import bonsai_run
from bonsai_run import BonsaiError
from bonsai_run.options.batch_line import request_for_line
from bonsai_run.options.request import Request
from bonsai_run.text.prompt import encode_prompt
from bonsai_run.text.tools import Toolbox
from tests.support import scripted_model
from tests.support.chat import JSON_CALL, TOOLS, tagged
from tests.support.command import COMMAND, CPU, ENVIRONMENT, QUESTION, as_json, batch, cli, shell

TEMPLATES = Path(__file__).parents[1] / "data" / "templates"
FUZZ = int(os.environ.get("BONSAI_FUZZ", 0))


@pytest.fixture(scope="module")
def model():
    with bonsai_run.load("demo", device="cpu") as demo:
        yield demo


def prompt_of(model, **options):
    prompt = encode_prompt(Request.from_keywords(options), model.tokenizer, 9999)
    return model.tokenizer.spell(prompt.tokens)


# Piped text


@pytest.mark.parametrize(
    "line", ["cat text | $B -p Sum", "(sleep 1; cat text) | $B -p Sum", "$B -p Sum < text; true"]
)
def test_text_for_this_command_alone_is_used(line, tmp_path):
    (tmp_path / "text").write_text("A report\n")
    assert "Sum\n\nA report<" in shell(line, "--dry-run", cwd=tmp_path)[0]


@pytest.mark.parametrize("delay", [0, 1])
def test_a_loops_lines_are_never_swallowed_however_slow(delay):
    line = f"(echo a; sleep {delay}; echo b) | while read -r x; do $B -p $x -n 0 || exit; done"
    assert "`-f -`" in shell(line, status=2)[1]


def test_an_empty_pipe_adds_nothing_and_a_long_wait_is_announced():
    out, err = shell("sleep 4.5 | $B -p Sum", "--dry-run")
    assert "Sum<" in out and "waiting for the text on stdin" in err
    assert shell("true | $B -p Sum -f -", status=2)[1] == "bonsai-run: stdin is empty\n"


# Tool calls


def calls_in(text):
    found = Toolbox(Request(tools=[*TOOLS, {"name": "now"}])).split(text)[1]
    return [(call["function"]["name"], call["function"]["arguments"]) for call in found]


def test_calls_in_unusual_forms():
    assert calls_in("<tool_call>now()</tool_call>") == [("now", "{}")]
    assert calls_in("<tool_call>weather(days=3)</tool_call>") == [("weather", '{"days": 3}')]
    assert len(calls_in('<tool_call>[{"name": "now"}, {"name": "now"}]</tool_call>')) == 2
    assert calls_in(tagged(note="1.10", days="2.0")) == [("weather", '{"note": "1.10", "days": 2}')]
    for text in ("weather(3)</tool_call>", "now</tool_call>", '{"name": "now"}</tool_call> done'):
        with pytest.raises(BonsaiError):
            calls_in(f"<tool_call>{text}")


def test_a_number_keeps_its_digits_where_text_is_allowed():
    either = {"properties": {"version": {"type": ["number", "string"]}}}
    toolbox = Toolbox(Request(tools=[{"name": "weather", "parameters": either}]))
    got = [
        toolbox.split(tagged(version=text))[1][0]["function"]["arguments"]
        for text in ("1.10", "1.5")
    ]
    assert got == ['{"version": "1.10"}', '{"version": 1.5}']


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_an_answer_that_is_cut_between_two_calls_fails(tool_choice, tmp_path):
    says = f"{JSON_CALL}\n{JSON_CALL.replace('Zürich', 'Oslo')}"
    scripted_model.write(tmp_path / "model", says, TEMPLATES / "json-calls.jinja")
    options = dict(tools=TOOLS, tool_choice=tool_choice, reasoning=False)
    with bonsai_run.load(tmp_path / "model", device="cpu") as scripted:
        cut, whole = scripted.generate_many([{"prompt": "Hi", "max_tokens": 3}, "Hi"], **options)
    assert "may lack tool calls" in cut.error and not cut.message["tool_calls"]
    assert not whole.error and len(whole.message["tool_calls"]) == 2


def test_the_form_of_calls_is_read_from_the_rendering(model):
    source = "{{ tools }}{{ '<function=' if tags }}{{ messages[0].content }}"
    for tags in (False, True):
        request = Request(
            prompt="<function=x>", tools=TOOLS, template=source, template_kwargs={"tags": tags}
        )
        assert encode_prompt(request, model.tokenizer, 9999).calls_in_tags == tags


@pytest.mark.parametrize("template", ["json-calls.jinja", "tagged-calls.jinja"])
@pytest.mark.parametrize(
    ("arguments", "shown"), [(json.dumps('{"city": "Oslo"}'), "Oslo"), ('{"city": "Os', "Os")]
)
def test_an_earlier_call_is_history(template, arguments, shown, model):
    call = {"function": {"name": "weather", "arguments": arguments}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Sun"}]
    messages = [{"role": "user", "content": "Hi"}, *turns]
    assert shown in prompt_of(model, messages=messages, template=(TEMPLATES / template).read_text())


# Turns, thinking and shapes


def test_our_own_message_survives_being_appended(model):
    splitting = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    reply = {"role": "assistant", "content": "Type </think> to close it.", "reasoning_content": ""}
    assert reply["content"] in prompt_of(model, messages=[reply], prompt="Why?", template=splitting)


@pytest.mark.parametrize(
    ("effort", "shown"),
    [("none", "False "), ("minimal", " low"), ("high", " xhigh"), ("max", " xhigh"), ("my", " my")],
)
def test_a_standard_effort_becomes_the_templates_nearest(effort, shown, model):
    source = "{# 'low' 'medium' 'xhigh' #}{{ messages[0].content }}"
    source += "|{{ enable_thinking }} {{ reasoning_effort }}"
    assert prompt_of(model, prompt="a", template=source, reasoning_effort=effort) == f"a|{shown}"


def test_a_template_without_efforts_just_thinks():
    (line,), err = batch(*CPU, lines=[{"prompt": QUESTION, "reasoning_effort": "high"}])
    assert line["reasoning"] and not err
    assert not as_json(*CPU, "-p", QUESTION, "--reasoning-effort", "none")["reasoning"]


def test_a_grammar_that_closes_the_thinking_covers_it():
    result = as_json(*CPU, "-p", "Hi", "--grammar", 'root ::= "PLAN: add\\n</think>\\n\\n" [0-9]')
    assert result["reasoning"] == "PLAN: add" and re.fullmatch("[0-9]", result["text"])


def test_a_row_says_that_its_thinking_was_closed(tmp_path):
    scripted_model.write(tmp_path / "model", "Hm", TEMPLATES / "tagged-calls.jinja")
    lines = [{"prompt": "a", "choices": ["x"]}] * 2 + [{"prompt": "a", "reasoning": False}]
    rows, _ = batch("-m", tmp_path / "model", "--device", "cpu", lines=lines)
    assert [row.get("thinking_closed") for row in rows] == [True, True, None]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"description": "A parcel", "definition": {"type": "object"}}, "no keyword"),
        ({"$defs": {"a": {"type": "object"}}}, "no keyword"),
        ({"type": "string", "max_length": 5}, "'maxLength'"),
        ({"type": "object", "properties": {"a": {"requried": []}}}, "'required'"),
        ("invoice.json", "-jf"),
    ],
)
def test_a_schema_that_would_demand_less_than_it_means(schema, cause, model):
    with pytest.raises(BonsaiError, match=cause):
        model.generate("Hi", json_schema=schema)
    assert model.generate("Hi", json_schema={"title": "Any"}) and model.generate(
        "Hi", json_schema={"const": 1, "x-note": 1}
    )


def test_a_line_of_text_is_one_cell_and_still_fits():
    options = (*CPU, "-rea", "off", "--lines", "-")
    out = cli(*options, "-j", '{"const": "a\\u2028b"}', stdin=b"Hi")[0]
    assert json.loads(out) == "a\u2028b"
    assert cli(*options, "--choice", "a\tb", stdin=b"Hi")[0] == "a b\n"


# Keys


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"enable_thinking": False}, {"reasoning": False}),
        ({"thinking_budget_tokens": 5}, {"reasoning_budget": 5}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 5}},
            {"reasoning": True, "reasoning_budget": 5},
        ),
        ({"guided_json": {"const": 1}}, {"json_schema": {"const": 1}}),
        ({"structured_outputs": {"choice": ["a"]}}, {"choices": ["a"]}),
        ({"extra_body": {"guided_choice": ["a"]}}, {"choices": ["a"]}),
        (
            {"options": {"num_predict": 3}, "format": "json"},
            {"max_tokens": 3, "json_schema": {"type": "object"}},
        ),
        ({"max_new_tokens": 3, "max_output_tokens": 3}, {"max_tokens": 3}),
        ({"stop_sequences": ["a"], "min_tokens": 0, "options": ["mine"]}, {"stop": ["a"]}),
    ],
)
def test_other_engines_keys_are_obeyed(theirs, ours):
    def request(keys):
        return request_for_line(Request(), {"prompt": "Hi", **keys})

    assert request(theirs) == request(ours)


def test_keys_that_would_be_lost_fail_their_line():
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    keys = [
        {"stop_token_ids": [1]},
        {"min_tokens": 5},
        {"bad_words": ["a"]},
        {"response_fromat": {}},
    ]
    keys += [
        {"maxTokens": 1},
        {"structured_outputs": {"regex": "a"}},
        {"max_tokens": 1, "n_predict": 2},
    ]
    lines = [{"prompt": "Hi", **each} for each in keys]
    lines += [
        {"custom_id": "a", "body": body, "max_tokens": 1},
        {"custom_id": "a", "body": body | {"mine": 1}},
    ]
    rows, err = batch(*CPU, "-n", "0", lines=[*lines, {"prompt": "Hi", "mine": 1}], status=1)
    assert [bool(row.get("error")) for row in rows] == [True] * len(lines) + [False]
    assert 'the key "mine" is ignored' in err


def test_openais_variants_are_answered():
    allowed = {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "auto", "tools": [{"name": "now"}]},
    }
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    lines = [
        {"url": "/v1/completions", "body": {"prompt": prompt}}
        for prompt in ("a", ["a"], [97], [[97]])
    ]
    lines += [{"url": "/chat/completions", "body": chat}]
    rows, _ = batch(*CPU, "-n", "0", lines=[line | {"custom_id": "a"} for line in lines])
    assert [row["response"]["body"]["usage"]["prompt_tokens"] for row in rows[:4]] == [1] * 4
    line = chat | {"tools": [*TOOLS, {"name": "now"}], "tool_choice": allowed}
    assert request_for_line(Request(), line).tools == ({"name": "now"},)


def test_an_openai_line_that_cannot_be_read_fails_in_its_form():
    ends = [
        b', "body": {"prompt": "\xff"}}',
        b', "body": {"seed": NaN}}',
        b', "a": 1, "a": 2, "body": {}}',
        b"}",
    ]
    lines = b"\n".join(b'{"custom_id": "x"' + end for end in ends)
    rows = map(json.loads, cli(*CPU, "--batch", "-", stdin=lines, status=1)[0].splitlines())
    assert [(row["custom_id"], row["error"]["code"]) for row in rows] == [
        ("x", "invalid_request")
    ] * 4


def test_ids_are_copied_as_typed(keeps):
    ids = ["12345678901234567890.123", "1e2", '{"a": [0.10]}']
    lines = "".join(f'{{"id": {each}, "prompt": "Hi"}}\n' for each in ids).encode()
    out = cli(*CPU, "-n", "0", "--batch", "-", stdin=lines)[0].splitlines()
    assert [line[: line.index(', "text"')] for line in out] == [f'{{"id": {each}' for each in ids]


# Files and messages


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("$B --lines a --lines b", 2, "--lines takes one file"),
        ("$B -p x -sysf a -sysf b", 2, "takes one file"),
        ("$B --lines a >> a", 2, "its own output"),
        ("printf 'a\\0b\\0' | $B -f -", 1, "not text"),
        ("$B -f 'my `raw` notes.txt'", 1, "cannot read my `raw` notes.txt"),
        ("$B -p x --max-tokens 3", 2, "use -n"),
        ("$B -p x -m owner/repo -q", 1, "use -hf"),
        ("seq 9000 > b; $B -f b -c 9", 1, "has over 4"),
        (
            "head -c 3000000 /dev/zero | tr '\\0' a > b; $B -p x --doc b --doc b --doc absent",
            1,
            "over the limit",
        ),
    ],
)
def test_one_message_names_the_cause(line, status, cause, tmp_path):
    (tmp_path / "a").write_text("Hi\n")
    assert cause in shell(line, status=status, cwd=tmp_path)[1]
    assert (tmp_path / "a").read_text() == "Hi\n"


def test_advice_names_only_what_the_command_takes():
    from bonsai_run.cli.parser import without_foreign_advice
    from bonsai_run.cli.subcommands import COMMANDS

    message = "it is full; lower `context`, or use `compact=on`; share with `keep_alive`"
    assert without_foreign_advice(message, COMMANDS["bench"], ()) == "it is full; use `compact=on`"
    assert "`context`" in without_foreign_advice(message, COMMANDS["perplexity"], ())
    assert cli("help") == cli("--help") and cli("help", "info") == cli("info", "--help")


def test_a_library_that_fails_to_load_is_not_called_missing(tmp_path):
    (tmp_path / "llguidance.py").write_text("raise ImportError('DLL load failed')")
    assert "fails to load: DLL" in cli(*CPU, "-p", "Hi", "-j", "{}", cwd=tmp_path, status=1)[1]


def peak_megabytes(command, **options):
    """Returns a command's exit status and memory. It may have 2 GB and 20 s of CPU time."""

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20 + FUZZ // 5,) * 2)

    environment = ENVIRONMENT | {"OPENBLAS_NUM_THREADS": "1"}
    process = subprocess.Popen(command, env=environment, preexec_fn=limit, **options)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return process.returncode, usage.ru_maxrss >> 10


def test_failed_items_drop_their_text(tmp_path):
    slow = json.dumps(
        {"prompt": "Hello", "ignore_eos": True, "max_tokens": 900, "reasoning": False}
    )
    bad = json.dumps({"prompt": "\0" + "a" * 3_000_000})
    with open(tmp_path / "lines", "w") as file:
        file.writelines([f"{slow}\n", *[f"{bad}\n", f"{bad}{bad}\n"] * 40])
    command = [sys.executable, "-c", REPORT_PEAK, *COMMAND, *CPU, "--batch", tmp_path / "lines"]
    assert int(subprocess.check_output(command, env=ENVIRONMENT, stdin=subprocess.DEVNULL)) < 150


REPORT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)
"""


# Hangs and signals


def random_shape(draw):
    def count():
        return draw.choice([0, 1, 3, 99, 999, 3000, 29_999, 99_991, 999_999])

    def repeated(atom, depth):
        least = count()
        bounds = draw.choice(
            [
                f"{least}",
                f"{least},",
                f"0,{count() + 1}",
                f"{least},{min(999_999, least + count())}",
            ]
        )
        return f"({repeated(atom, depth - 1) if depth else atom}){{{bounds}}}"

    def schema(depth):
        big = count() * draw.choice([1, 1, 1009])
        leaves = [
            {"const": 1},
            {"type": "integer", "multipleOf": big + 1},
            {"type": "number", "multipleOf": (big + 1) / 1000},
            {"type": "string", draw.choice(["minLength", "maxLength"]): big},
            {
                "type": "string",
                "pattern": f"^{repeated(draw.choice(['a', '[a-z]']), draw.randrange(3))}$",
            },
        ]
        if not depth:
            return draw.choice(leaves)
        return draw.choice(
            [
                {
                    "type": "array",
                    "items": schema(depth - 1),
                    draw.choice(["minItems", "maxItems"]): big,
                },
                {"type": "object", "properties": {"a": schema(depth - 1)}, "required": ["a"]},
                {
                    "type": "object",
                    "additionalProperties": schema(depth - 1),
                    "minProperties": count(),
                },
                {"allOf": [schema(depth - 1), schema(depth - 1)]},
            ]
        )

    if draw.random() < 0.6:
        return {"json_schema": schema(draw.randrange(4))}
    atom = draw.choice(['"a"', "[a-z]", '"ab" | "c"', '"a" root?'])
    return {"grammar": f"root ::= {repeated(atom, draw.randrange(3))}"}


def test_large_and_nested_counts_end_in_an_answer_or_a_refusal(tmp_path):
    shapes = [
        {"json_schema": {"type": "integer", "multipleOf": 99999989}},
        {"json_schema": {"type": "string", "pattern": "(a{3000}){3000}"}},
        {"grammar": 'root ::= (("a"{999999}){999999}){999999}'},
        *(random_shape(random.Random(seed)) for seed in range(FUZZ or 150)),
    ]
    lines = (json.dumps({"prompt": "Hi", **shape}) + "\n" for shape in shapes)
    (tmp_path / "in").write_text("".join(lines))
    options = ("-n", "6", "-rea", "off", "-np", "1", "--batch", "in", "-o", "out")
    status, megabytes = peak_megabytes(
        [*COMMAND, *CPU, *options], cwd=tmp_path, stdin=subprocess.DEVNULL
    )
    results = (tmp_path / "out").read_text().splitlines()
    assert len(results) == len(shapes), shapes[len(results)]
    assert status == 1 and megabytes < 500 and not any("unexpected" in line for line in results)


def test_every_signal_is_obeyed(tmp_path):
    """The first tenth of a second is left out, since Python's own start handles those."""
    (tmp_path / "in").write_text("Hi\n" * 100_000)
    fields = {name: {"enum": ["a long forced value"]} for name in "abcdef"}
    schema = json.dumps({"properties": fields, "required": [*fields], "type": "object"})
    command = [*COMMAND, *CPU, "-rea", "off", "-j", schema, "--lines", tmp_path / "in"]

    def failure(seed):
        draw = random.Random(seed)
        streams = dict(stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        with subprocess.Popen(command, env=ENVIRONMENT, **streams) as process:
            while b"_json" not in Path(f"/proc/{process.pid}/maps").read_bytes():
                time.sleep(0.002)
            time.sleep(draw.random())
            process.send_signal(number := draw.choice([signal.SIGINT, signal.SIGTERM]))
            try:
                errors = process.communicate(timeout=30)[1]
            finally:
                process.kill()
        # A shell reports both of these as 128 plus the signal's number.
        is_obeyed = process.returncode in (128 + number, -number) and not errors
        return None if is_obeyed else f"{number!r}: {process.returncode}, {errors.decode()}"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        assert not list(filter(None, pool.map(failure, range(FUZZ or 16))))


def test_calls_queue_when_a_daemon_is_short_of_descriptors():
    calls = "for i in $(seq 40); do $B -p Hello -n 20 -rea off --json & done; wait"
    out, _ = shell(
        f"(ulimit -n 32; $B -p Hello -n 0 >&2); {calls}",
        "--keep-alive",
        "4.1",
        "-ctk",
        "q8_0",
        "-q",
    )
    assert out.count('"text": "Hello!') == 40


def test_a_suspended_daemon_holds_up_no_other_model(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("k"))
    variables = dict(XDG_RUNTIME_DIR=folder, BONSAI_KEEP_ALIVE="1m")
    cli(*CPU, "-p", "Hi", "-n", "0", **variables)
    (daemon,) = json.loads(cli("ps", "--json", **variables)[0])
    os.kill(daemon["pid"], signal.SIGSTOP)
    try:
        script = "from bonsai_run.daemon import transport as t; t._REPLY_SECONDS = 999; "
        script += "from bonsai_run.__main__ import main; main()"
        command = [sys.executable, "-c", script, *CPU, "-ctk", "q8_0", "-p", "Hi", "-n", "0"]
        subprocess.run(
            command, env=ENVIRONMENT | variables, stdin=subprocess.DEVNULL, check=True, timeout=60
        )
    finally:
        os.kill(daemon["pid"], signal.SIGCONT)
        cli("stop", **variables)
