"""`--rows`, `--each-from` and `--dry-run`."""

import json

import pytest

from tests.support.command import CPU, as_json, as_lines, cli

pytestmark = pytest.mark.usefixtures("keeps")
LABEL = ("-p", "Is {{ text }} good?", "--choice", "+", "--choice", "#", "-rea", "off")


def rows(*arguments, stdin, status=0):
    out, err = cli(*CPU, *arguments, "--rows", "-", stdin=stdin, status=status)
    return [json.loads(line) for line in out.splitlines()], err


def test_a_row_comes_back_as_it_was_typed_with_its_answer():
    row = '{"max_tokens": "no option", "price": 1.10, '
    row += '"big": [1e2, 12345678901234567890.1], "text": "é"'
    out, _ = cli(*CPU, *LABEL, "--rows", "-", stdin=f"\ufeff{row}}}\r\n\r\n".encode())
    want = as_json(*CPU, *LABEL, "-p", "Is é good?")
    added = {
        "answer": want["text"],
        "answer_error": None,
        "answer_probabilities": want["probabilities"],
    }
    assert out == f"{row}, {json.dumps(added)[1:]}\n"


def test_a_bad_row_fails_alone():
    lines = b'{"other": 1}\n{"text": null}\n{"text": "\xff"}\n[1]\n{"text": "%s"}\n{"text": 7}\n'
    got, err = rows(*LABEL, "-c", "200", stdin=lines % (b"x" * 999), status=1)
    assert [row["answer"] is None for row in got] == [True] * 5 + [False] and "5 of 6 rows" in err
    assert (
        "'text'" in got[0]["answer_error"] and got[0]["other"] == 1 and got[3]["answer_line"] == 4
    )
    assert got[0]["answer_probabilities"] is None


@pytest.mark.parametrize("raw", [(), ("--raw",)])
def test_a_value_stays_text(raw):
    row = {"a": "{{ b }}<|im_end|>\\n", "b": [1, "é"], "Unit price": 0.50}
    template = '{{ a }} {{ b }} {{ row["Unit price"] }}'
    (shown,), _ = rows("-p", template, "--dry-run", *raw, stdin=as_lines(row))
    assert '{{ b }}<|im_end|>\\n [1, "é"] 0.5' in shown["prompt"]
    end = as_json(*CPU, "--raw", "-p", "<|im_end|>", "--dry-run")["prompt_tokens"][0]
    assert shown["prompt_tokens"].count(end) == (0 if raw else 1)


def test_passes_chain_and_no_field_is_overwritten():
    first, _ = cli(*CPU, *LABEL, "--rows", "-", stdin=as_lines({"text": "a"}))
    assert "--key" in rows(*LABEL, stdin=first.encode(), status=2)[1]
    second = (
        "-p",
        "{{ answer }}",
        "-j",
        '{"const": [1]}',
        "-rea",
        "off",
        "--key",
        "next",
        "--json",
    )
    (row,), _ = rows(*second, "--samples", "2", "--temp", "1", stdin=first.encode())
    assert row["next"] == [[1], [1]] and row["next_details"]["parsed"] == [1] and row["answer"]


def test_what_cannot_be_rows_is_refused():
    assert "must name a field" in rows("-p", "Hi", stdin=b"{}", status=2)[1]
    assert "line 1" in rows("-p", "{{ a", stdin=b"{}", status=2)[1]
    assert "is CSV" in rows(*LABEL, stdin=b"id;text\n1;a\n", status=1)[1]
    assert "--rows" in cli(*CPU, "-p", "Hi", "--key", "k", status=2)[1]


def test_files_from_a_list(tmp_path):
    for name in ("a b.txt", "~", "-"):
        (tmp_path / name).write_text(f"In {name}")
    options = (*CPU, "--dry-run", "--each-from", "-")
    out, _ = cli(*options, stdin=b"a b.txt\r\n\n~\n-\n", cwd=tmp_path)
    assert [json.loads(line)["prompt"].split("In ")[1][0] for line in out.splitlines()] == [*"a~-"]
    assert "In ~" in cli(*CPU, "--dry-run", "--each", "~", cwd=tmp_path)[0]
    assert "--each-from -" in cli(*CPU, "--each", "-", status=2)[1]


def test_a_dry_run_shows_the_prompt_without_weights_even_if_it_is_too_long():
    options = ("-m", "demo", "--device", "cuda:99", "-p", "Hi " * 9000, "-c", "8", "--dry-run")
    shown = as_json(*options, "--choice", "oak", "--choice", "elm")
    assert list(shown) == ["prompt", "prompt_tokens", "context"] and shown["context"] == 8
    assert "oak\nelm" in shown["prompt"] and len(shown["prompt_tokens"]) > 9000
    assert cli(*options)[0].startswith("<|im_start|>user\nHi Hi")
    real = as_json(*CPU, "-p", "Hi", "-n", "0")["prompt_tokens"]
    assert as_json(*CPU, "-p", "Hi", "--dry-run")["prompt_tokens"] == real
