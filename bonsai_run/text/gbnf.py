"""Translates llama.cpp's GBNF into llguidance's Lark.

llguidance's lexer is greedy and gives no character back. So a grammar without recursion becomes a single terminal,
and any other gets a terminal for each character.
"""

import re
from collections.abc import Callable, Iterator
from graphlib import CycleError, TopologicalSorter

from bonsai_run.errors import BonsaiError, check_text

MAX_CHARACTERS = 1 << 18
MAX_RULES = 1000  # with groups; a longer chain could overflow llguidance's stack
_WORD = re.compile(
    r"""(?P<space>\s+|\#[^\r\n]*)
    |(?P<name>[\w-]++)(?P<defines>[ \t]*::=)?
    |"(?P<literal>(?:[^"\\]|\\.)*+)"
    |\[(?P<set>(?:[^\]\\]|\\.)*+)\]
    |(?P<token>!?<[^>]*+>)
    |(?P<repeat>[*+?]|\{\s*(?P<least>[0-9]{1,6})\s*(?P<comma>,\s*(?P<most>[0-9]{0,6})\s*)?\})
    |(?P<sign>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {sign: sign for sign in '\\"[]-'}
_SCALARS = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # the code points that UTF-8 can hold
_NOTHING = "/[^\\s\\S]/"
Atom = str | int  # Lark for one character or token, or a rule's number
Item = tuple[Atom, str]  # with its repeat
Rule = list[list[Item]]  # the alternatives


def _code(character: str) -> int:
    if len(character) > 2:
        return int(character[2:], 16)
    if character[1:] and character[1] not in _ESCAPES:
        raise ValueError(f"the escape {character} is unknown or cut short")
    return ord(_ESCAPES[character[1]] if character[1:] else character)


def _one_of(ranges: list[tuple[int, int]], is_negated: bool = False) -> str:
    clipped = ((max(low, first), min(high, last)) for low, high in ranges for first, last in _SCALARS)
    if members := "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in clipped if low <= high):
        return f"/[^{members}]/" if is_negated else f"/[{members}]/"
    return "/(?s:.)/" if is_negated else _NOTHING


def _set(text: str) -> str:
    characters, ranges = _CHARACTER.findall(text.removeprefix("^"))[::-1], []
    while characters:
        low = high = _code(characters.pop())
        if len(characters) > 1 and characters[-1] == "-":
            characters.pop()
            high = _code(characters.pop())
        ranges.append((low, high))
    return _one_of(ranges, text.startswith("^")) if ranges else '""'


class _Parser:
    """Groups become rules of their own, so nothing here recurses."""

    def __init__(self, token_of: Callable[[str], int]) -> None:
        self.numbers: dict[object, int] = {"root": 0}
        self.rules: dict[int, Rule] = {}
        self.open: list[Rule] = []  # the rule that is being read, and the groups in it
        self._token_of = token_of
        self._last = 0  # items that a repeat would apply to

    def _number(self, name: object) -> int:
        if self.numbers.setdefault(name, len(self.numbers)) >= MAX_RULES:
            raise BonsaiError(f"the grammar is over the limit of {MAX_RULES:,} rules and groups")
        return self.numbers[name]

    def _group(self, rule: Rule) -> int:
        self.rules[number := self._number(object())] = rule
        return number

    def _add(self, *atoms: Atom) -> None:
        self.open[-1][-1] += [(atom, "") for atom in atoms]
        self._last = len(atoms)

    def _repeat(self, word: re.Match[str]) -> None:
        items, repeat = self.open[-1][-1], word[0]
        if not self._last:
            raise ValueError(f"{repeat} has nothing to repeat")
        if least := word["least"]:
            most = word["most"] if word["comma"] else least
            if most and int(most) < int(least):
                raise ValueError(f"{repeat} counts downwards")
            repeat = f"{{{int(least)},{most and int(most)}}}"
        repeated = [items.pop() for _ in range(self._last)][::-1]
        if any(isinstance(atom, int) or inner for atom, inner in repeated):
            atom = self._group([repeated]) if repeated[0][1] else repeated[0][0]
        else:
            atom = f"({' '.join(str(atom) for atom, _ in repeated)})"
        items.append(('""', "") if repeat == "{0,0}" else (atom, repeat))
        self._last = 1

    def take(self, word: re.Match[str]) -> None:
        sign = word["sign"]
        if word["defines"] and len(self.open) < 2:
            self.open, self._last = [[[]]], 0
            self.rules[self._number(word["name"])] = self.open[0]
        elif word["defines"] or not self.open:
            raise ValueError("a ( before it is not closed" if self.open else "a rule must start with `name ::=`")
        elif word["name"]:
            self._add(self._number(word["name"]))
        elif word["literal"] is not None:
            self._add(*[_one_of([(_code(own),) * 2]) for own in _CHARACTER.findall(word["literal"])] or ['""'])
        elif word["set"] is not None:
            self._add(_set(word["set"]))
        elif token := word["token"]:
            number = self._token_of(token.removeprefix("!"))
            self._add(f"<[^{number}]>" if token.startswith("!") else f"<[{number}]>")
        elif word["repeat"]:
            self._repeat(word)
        elif sign == ".":
            self._add(_one_of([], is_negated=True))
        elif sign == "|":
            self.open[-1].append([])
            self._last = 0
        elif sign == "(":
            group: Rule = [[]]
            self._add(self._group(group))
            self.open.append(group)
            self._last = 0
        elif sign == ")" and self.open[1:]:
            self.open.pop()
            self._last = 1
        else:
            raise ValueError(f"{sign} is out of place, or not closed")


def _parse(text: str, token_of: Callable[[str], int]) -> dict[int, Rule]:
    parser, line = _Parser(token_of), 1
    try:
        for word in _WORD.finditer(text):
            if not word["space"]:
                parser.take(word)
            line += word[0].count("\n")
        if parser.open[1:]:
            raise ValueError("a ( is not closed")
    except ValueError as error:
        raise BonsaiError(f"the grammar is not valid GBNF: in line {line}, {error}") from error
    if absent := [name for name, number in parser.numbers.items() if number not in parser.rules]:
        raise BonsaiError(f"the grammar is not valid GBNF: it has no rule {str(absent[0])[:40]!r}")
    return parser.rules


def _without_dead_ends(rules: dict[int, Rule]) -> dict[int, Rule]:
    """The model must not enter an alternative that no text can finish."""

    def is_optional(repeat: str) -> bool:
        return repeat.startswith(("*", "?", "{0,"))

    def is_live(atom: Atom) -> bool:
        return atom in live if isinstance(atom, int) else _NOTHING not in atom

    def can_end(items: list[Item]) -> bool:
        return all(is_live(atom) or is_optional(repeat) for atom, repeat in items)

    live: set[int] = set()
    needs = {
        number: [{atom for atom, repeat in items if not (is_live(atom) or is_optional(repeat))} for items in rule]
        for number, rule in rules.items()
    }
    while found := {number for number in needs.keys() - live if any(own <= live for own in needs[number])}:
        live |= found
    if 0 not in live:
        raise BonsaiError("the grammar cannot be met: no text finishes its root")
    return {n: [[item for item in own if is_live(item[0])] for own in rules[n] if can_end(own)] for n in sorted(live)}


def _atoms(rule: Rule) -> Iterator[Atom]:
    return (atom for items in rule for atom, _ in items)


def _is_regular(rules: dict[int, Rule]) -> bool:
    uses = {number: [atom for atom in _atoms(rule) if isinstance(atom, int)] for number, rule in rules.items()}
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return False
    return not any("<[" in str(atom) for rule in rules.values() for atom in _atoms(rule))


def to_lark(text: str, token_of: Callable[[str], int]) -> str:
    """`token_of` gives the id of a token that is written as `<think>` or `<[7]>`."""
    if len(check_text(text, "the grammar")) > MAX_CHARACTERS:
        raise BonsaiError(f"the grammar is over the limit of {MAX_CHARACTERS:,} characters")
    rules = _without_dead_ends(_parse(text, token_of))
    prefix = "TERMINAL_" if _is_regular(rules) else "rule_"

    def spelled(items: list[Item]) -> str:
        words = (f"{prefix}{atom}{repeat}" if isinstance(atom, int) else atom + repeat for atom, repeat in items)
        return " ".join(words) or '""'

    lines = [f"{prefix}{number}: {' | '.join(map(spelled, rule))}" for number, rule in rules.items()]
    return "\n".join([f"start: {prefix}0", *lines])
