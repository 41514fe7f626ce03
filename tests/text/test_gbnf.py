"""GBNF means what it does in llama.cpp, as shown by random grammars and a second recogniser."""

import contextlib
import os
import random
import re

import pytest

from bonsai_run import BonsaiError
from bonsai_run.text.gbnf import MAX_GRAMMAR_CHARACTERS
from tests.support.shapes import tokenizer, verdict

SEEDS = range(int(os.environ.get("BONSAI_FUZZ", 300)))
LETTERS = 'ab-&"]\\\né🌱 '
NAMES = ["root", "start", "Unit", "unit", "2nd", "a-b"]
REPEATS = {
    "*": (0, 99),
    "+": (1, 99),
    "?": (0, 1),
    "{0}": (0, 0),
    "{2}": (2, 2),
    "{ 1 , 3 }": (1, 3),
    "{2,}": (2, 99),
}


def spelled(letter, draw):
    plain = {'"': '\\"', "]": "\\]", "\\": "\\\\", "\n": "\\n", "-": "\\x2d"}.get(letter, letter)
    return draw.choice(
        [
            plain,
            plain,
            f"\\U{ord(letter):08x}",
            f"\\u{ord(letter):04X}" if ord(letter) < 1 << 16 else plain,
        ]
    )


def expression(draw, names, depth):
    """Its GBNF, and its tree."""
    kind = draw.choice(
        ["text", "text", "set", "any", "name", "name"] + ["repeat", "either", "row", "row"] * depth
    )
    some = draw.choices(LETTERS[: draw.choice([2, 2, 99])], k=draw.randint(kind == "set", 3))
    if kind == "name" and names:
        return (name := draw.choice(names)), ("name", name)
    if kind == "set":
        text, is_negated = "".join(spelled(letter, draw) for letter in some), draw.random() < 0.3
        return f"[{'^' * is_negated}{text}]", (
            "set",
            sorted(set(LETTERS) - set(some)) if is_negated else some,
        )
    if kind == "any":
        return ".", ("set", LETTERS)
    if kind in ("text", "name"):
        return f'"{"".join(spelled(letter, draw) for letter in some)}"', (
            "row",
            [("set", letter) for letter in some],
        )
    texts, trees = zip(
        *(expression(draw, names, depth - 1) for _ in range(draw.randint(2, 3))), strict=True
    )
    if kind == "repeat":
        return texts[0] + (sign := draw.choice(list(REPEATS))), ("repeat", trees[0], *REPEATS[sign])
    return (
        "(" + (draw.choice([" ", " # note\n"]) if kind == "row" else " | ").join(texts) + ")",
        (
            kind,
            trees,
        ),
    )


def derive(tree, rules, draw, fuel):
    next(fuel)
    kind, inner, *counts = tree
    if kind == "set":
        return draw.choice(inner)
    if kind == "repeat":
        inner = [inner] * draw.randint(counts[0], min(counts[1], 3))
    parts = (
        [rules[inner]] if kind == "name" else [draw.choice(inner)] if kind == "either" else inner
    )
    return "".join([derive(part, rules, draw, fuel) for part in parts])


def recognises(rules, text):
    """Finds where each rule can end from each place, until nothing new is found."""
    known = {(name, at): set() for name in rules for at in range(len(text) + 1)}

    def ends(tree, starts):
        kind, inner, *counts = tree
        if kind == "set":
            return {at + 1 for at in starts if text[at : at + 1] and text[at] in inner}
        if kind in ("name", "either"):
            return set().union(
                *(
                    [known[inner, at] for at in starts]
                    if kind == "name"
                    else [ends(part, starts) for part in inner]
                )
            )
        found = set(starts) if counts[:1] == [0] else set()
        for done, part in enumerate(
            [inner] * min(counts[1], len(text) + 2) if counts else inner, 1
        ):
            starts = ends(part, starts)
            found |= starts if counts and done >= counts[0] else set()
        return found if counts else starts

    while (later := {(name, at): ends(rules[name], {at}) for name, at in known}) != known:
        known = later
    return len(text) in known["root", 0]


def random_grammar(draw):
    names, is_recursive = NAMES[: draw.randint(1, len(NAMES))], draw.random() < 0.5
    made = {
        name: expression(draw, names if is_recursive else names[at + 1 :], 2)
        for at, name in enumerate(names)
    }
    text = draw.choice(["\n", "\r\n\r\n"]).join(
        f"{name} ::= {body}" for name, (body, _) in made.items()
    )
    return text, {name: tree for name, (_, tree) in made.items()}


def test_a_grammar_allows_just_what_it_derives():
    counts = {True: 0, False: 0}
    for seed in SEEDS:
        grammar, rules = random_grammar(draw := random.Random(seed))
        for _ in range(6):
            with contextlib.suppress(StopIteration):
                text = derive(rules["root"], rules, draw, iter(range(100)))
                assert verdict(text, grammar=grammar) == "fits", (seed, text)
                at = draw.randint(0, len(text))
                if (
                    len(
                        other := text[:at]
                        + draw.choice(["", *LETTERS])
                        + text[at + draw.randint(0, 1) :]
                    )
                    < 9
                ):
                    counts[fits := recognises(rules, other)] += 1
                    assert (verdict(other, grammar=grammar) == "fits") == fits, (seed, other)
    assert min(counts.values()) > len(SEEDS) / 2


def test_any_text_is_a_grammar_or_is_refused():
    worked = 0
    for seed in SEEDS:
        text = list(random_grammar(draw := random.Random(seed))[0])
        for _ in range(draw.choice([1, 1, 2])):
            text[draw.randrange(len(text))] = draw.choice(
                [*'()[]{}"\\|*<>!^-#\n0', "", "::=", "\\ud800", "<[7]>", "z-a"]
            )
        with contextlib.suppress(BonsaiError):
            worked += bool(verdict("", grammar="".join(text)))
    assert 0.05 < worked / len(SEEDS) < 0.95


@pytest.mark.parametrize(
    ("grammar", "fit", "unfit"),
    [
        (
            "root ::= [b-d-] [\\u00e0-\\u00ff] [^\\x00-\\U0010FFFE]?",
            ["cé", "-ü"],
            ["aé", "ce", "céa"],
        ),
        ('root ::= "a" |\n  "b"\n  | x_y\nx_y ::= "c"\nx_y ::= "d"', ["a", "b", "d"], ["c"]),
        ('root ::= "a" loop | "b" [z-a] | "c"\nloop ::= "x" loop', ["c"], ["a", "ax", "b"]),
        ('root ::= "ab"{2} | root "!"', ["abab", "abab!!"], ["abb", "!"]),
        (
            "root ::= r0\n" + "".join(f"r{i} ::= r{i + 1}\n" for i in range(990)) + 'r990 ::= "a"',
            ["a"],
            [""],
        ),
        ("root ::= " + "(" * 990 + '"a" root?' + ")" * 990, ["aa"], [""]),
        (f'root ::= "{"ab" * 20_000}"', ["ab" * 20_000], ["ab"]),
    ],
    ids=range(7),
)
def test_particular_grammars(grammar, fit, unfit):
    assert [verdict(text, grammar=grammar) for text in fit + unfit] == ["fits"] * len(fit) + [
        "blocked"
    ] * len(unfit)


def test_a_grammar_may_name_tokens():
    start, end = (tokenizer().special[name] for name in ("<think>", "</think>"))
    grammar = f'root ::= <think> !</think>* <[{end}]> "a"'
    assert verdict([start, 98, 99, end, 97], grammar=grammar) == "fits"
    assert (
        verdict([start, end, end, 97], grammar=grammar)
        == verdict("<think></think>a", grammar=grammar)
        == "blocked"
    )


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('root ::= "a"\nb ::= "\\q"', "in line 2, the escape \\q"),
        ('root ::= ("a"\nb ::= "c"', "not closed"),
        ('root ::= "a"{3,2}', "downwards"),
        ("root ::= <no such token>", "not one of this model's tokens"),
        ('root ::= "a" root', "cannot be met"),
        ('root ::= "a"' + "?" * 2000, "1,000 rules"),
        ("root ::= " + '"' * (MAX_GRAMMAR_CHARACTERS - 11), "not closed"),
        ("root ::= " + "[" * (MAX_GRAMMAR_CHARACTERS - 10), "not closed"),
        ("root ::= " + "a" * MAX_GRAMMAR_CHARACTERS, "262,144 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_grammar_is_refused_with_its_cause(grammar, cause):
    with pytest.raises(BonsaiError, match=re.escape(cause)):
        verdict("", grammar=grammar)
