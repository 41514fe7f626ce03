"""Translates llama.cpp's GBNF into llguidance's Lark.

llguidance's lexer is greedy, and gives no character back. So a grammar without recursion becomes a
single terminal, and any other grammar gets a terminal for each character.
"""

import re
from collections.abc import Callable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from bonsai_run.errors import BonsaiError, check_text
from bonsai_run.files.vocabulary import END_THINK, THINK
from bonsai_run.text.shortest import check_shortest

MAX_GRAMMAR_CHARACTERS = 1 << 18
MAX_RULES = 1000  # Groups count too. A longer chain could overflow llguidance's stack.
_ROOT = 0  # The number of the rule `root`.
_LEXEME = re.compile(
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
_UTF8_RANGES = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # All code points but the surrogates.
_NO_CHARACTER = "/[^\\s\\S]/"
_EMPTY_TEXT = '""'
_THINK_TAGS = re.compile(f"({THINK}|{END_THINK})")

Atom = str | int  # The Lark for one character or token, or the number of a rule.


class _Term(NamedTuple):
    atom: Atom
    repeat: str = ""

    @property
    def least_count(self) -> int:
        count = re.match(r"\{([0-9]+)", self.repeat)
        return int(count[1]) if count else 1

    @property
    def is_optional(self) -> bool:
        return self.repeat.startswith(("*", "?", "{0,"))


_Rule = list[list[_Term]]  # A rule's alternatives.


def _code_point(character: str) -> int:
    """Returns the code point of a character or an escape."""
    if len(character) == 1:
        return ord(character)
    if len(character) > 2:
        return int(character[2:], 16)
    if character[1] not in _ESCAPES:
        raise ValueError(f"the escape {character} is unknown or cut short")
    return ord(_ESCAPES[character[1]])


def _character_class(ranges: list[tuple[int, int]], is_negated: bool = False) -> str:
    clipped = (
        (max(low, first), min(high, last)) for low, high in ranges for first, last in _UTF8_RANGES
    )
    members = "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in clipped if low <= high)
    if not members:
        return "/(?s:.)/" if is_negated else _NO_CHARACTER
    return f"/[^{members}]/" if is_negated else f"/[{members}]/"


def _translate_set(text: str) -> str:
    unread = _CHARACTER.findall(text.removeprefix("^"))[::-1]
    ranges = []
    while unread:
        low = high = _code_point(unread.pop())
        if len(unread) > 1 and unread[-1] == "-":
            unread.pop()
            high = _code_point(unread.pop())
        ranges.append((low, high))
    return _character_class(ranges, text.startswith("^")) if ranges else _EMPTY_TEXT


def _translate_literal(text: str) -> list[str]:
    code_points = map(_code_point, _CHARACTER.findall(text))
    return [_character_class([(point, point)]) for point in code_points] or [_EMPTY_TEXT]


def _translate_repeat(lexeme: re.Match[str]) -> str:
    least = lexeme["least"]
    if not least:
        return lexeme[0]
    most = lexeme["most"] if lexeme["comma"] else least
    if most and int(most) < int(least):
        raise ValueError(f"{lexeme[0]} counts downwards")
    return f"{{{int(least)},{int(most) if most else ''}}}"


class _GbnfParser:
    """Builds numbered rules from lexemes. Groups become rules too, so nothing here recurses."""

    def __init__(self, token_of: Callable[[str], int], has_think_tags: bool) -> None:
        self._has_think_tags = has_think_tags
        self.rule_numbers: dict[object, int] = {"root": _ROOT}
        self.rules: dict[int, _Rule] = {}
        self.open_rules: list[_Rule] = []  # The rule that is being read, then its open groups.
        self._token_of = token_of
        self._repeatable = 0  # A repeat would apply to this many of the last terms.

    @property
    def _terms(self) -> list[_Term]:
        return self.open_rules[-1][-1]

    def _number_of(self, name: object) -> int:
        number = self.rule_numbers.setdefault(name, len(self.rule_numbers))
        if number >= MAX_RULES:
            raise BonsaiError(f"the grammar is over the limit of {MAX_RULES:,} rules and groups")
        return number

    def _add_group(self, rule: _Rule) -> int:
        number = self._number_of(object())
        self.rules[number] = rule
        return number

    def _add_atoms(self, *atoms: Atom) -> None:
        self._terms.extend(_Term(atom) for atom in atoms)
        self._repeatable = len(atoms)

    def _add_literal(self, text: str) -> None:
        parts = _THINK_TAGS.split(text) if self._has_think_tags else [text]
        atoms = []
        for index, part in enumerate(parts):
            atoms += [f"<[{self._token_of(part)}]>"] if index % 2 else _translate_literal(part)
        self._add_atoms(*atoms)

    def _add_repeat(self, lexeme: re.Match[str]) -> None:
        if not self._repeatable:
            raise ValueError(f"{lexeme[0]} has nothing to repeat")
        repeat = _translate_repeat(lexeme)
        repeated = self._terms[-self._repeatable :]
        del self._terms[-self._repeatable :]
        first = repeated[0]  # Only a literal's characters come several at a time.
        atom: Atom
        if first.repeat:
            atom = self._add_group([repeated])
        elif isinstance(first.atom, int):
            atom = first.atom
        else:
            atom = f"({' '.join(str(term.atom) for term in repeated)})"
        self._terms.append(_Term(_EMPTY_TEXT) if repeat == "{0,0}" else _Term(atom, repeat))
        self._repeatable = 1

    def _start_rule(self, name: str) -> None:
        if len(self.open_rules) > 1:
            raise ValueError("a ( before it is not closed")
        rule: _Rule = [[]]
        self.rules[self._number_of(name)] = rule
        self.open_rules = [rule]
        self._repeatable = 0

    def _take_sign(self, sign: str) -> None:
        if sign == ".":
            self._add_atoms(_character_class([], is_negated=True))
        elif sign == "|":
            self.open_rules[-1].append([])
            self._repeatable = 0
        elif sign == "(":
            group: _Rule = [[]]
            self._add_atoms(self._add_group(group))
            self.open_rules.append(group)
            self._repeatable = 0
        elif sign == ")" and len(self.open_rules) > 1:
            self.open_rules.pop()
            self._repeatable = 1
        else:
            raise ValueError(f"{sign} is out of place, or not closed")

    def take(self, lexeme: re.Match[str]) -> None:
        if lexeme["defines"]:
            self._start_rule(lexeme["name"])
        elif not self.open_rules:
            raise ValueError("a rule must start with `name ::=`")
        elif lexeme["name"]:
            self._add_atoms(self._number_of(lexeme["name"]))
        elif lexeme["literal"] is not None:
            self._add_literal(lexeme["literal"])
        elif lexeme["set"] is not None:
            self._add_atoms(_translate_set(lexeme["set"]))
        elif lexeme["token"]:
            token = self._token_of(lexeme["token"].removeprefix("!"))
            is_negated = lexeme["token"].startswith("!")
            self._add_atoms(f"<[^{token}]>" if is_negated else f"<[{token}]>")
        elif lexeme["repeat"]:
            self._add_repeat(lexeme)
        else:
            self._take_sign(lexeme["sign"])


def closes_thinking(text: str) -> bool:
    """Returns whether a grammar spells the tag that ends the thinking."""
    lexemes = _LEXEME.finditer(text)
    return any(END_THINK in (each["literal"] or "") or each[0] == END_THINK for each in lexemes)


def _parse(text: str, token_of: Callable[[str], int], has_think_tags: bool) -> dict[int, _Rule]:
    parser = _GbnfParser(token_of, has_think_tags)
    line = 1
    try:
        for lexeme in _LEXEME.finditer(text):
            if not lexeme["space"]:
                parser.take(lexeme)
            line += lexeme[0].count("\n")
        if len(parser.open_rules) > 1:
            raise ValueError("a ( is not closed")
    except ValueError as error:
        raise BonsaiError(f"the grammar is not valid GBNF: in line {line}, {error}") from error
    for name, number in parser.rule_numbers.items():
        if number not in parser.rules:
            raise BonsaiError(f"the grammar is not valid GBNF: it has no rule {str(name)[:40]!r}")
    return parser.rules


def _without_dead_ends(rules: dict[int, _Rule]) -> dict[int, _Rule]:
    """Drops each alternative that no text can finish, so that the model cannot enter it."""
    finishable: set[int] = set()

    def can_finish(atom: Atom) -> bool:
        return atom in finishable if isinstance(atom, int) else _NO_CHARACTER not in atom

    def blockers(terms: list[_Term]) -> set[Atom]:
        return {term.atom for term in terms if not term.is_optional and not can_finish(term.atom)}

    needs = {number: [blockers(terms) for terms in rule] for number, rule in rules.items()}
    while True:
        others = needs.keys() - finishable
        found = {number for number in others if any(need <= finishable for need in needs[number])}
        if not found:
            break
        finishable |= found
    if _ROOT not in finishable:
        raise BonsaiError("the grammar cannot be met: no text finishes its root")

    def pruned(rule: _Rule) -> _Rule:
        live = (terms for terms in rule if not blockers(terms))
        return [[term for term in terms if can_finish(term.atom)] for terms in live]

    return {number: pruned(rules[number]) for number in sorted(finishable)}


def _atoms(rule: _Rule) -> Iterator[Atom]:
    return (term.atom for terms in rule for term in terms)


def _is_regular(rules: dict[int, _Rule]) -> bool:
    """Returns whether the grammar has neither recursion nor tokens."""
    uses = {
        number: [atom for atom in _atoms(rule) if isinstance(atom, int)]
        for number, rule in rules.items()
    }
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return False
    return not any("<[" in str(atom) for rule in rules.values() for atom in _atoms(rule))


def _check_counts(rules: dict[int, _Rule], written_length: int) -> None:
    """Refuses a grammar whose counts demand a text that is far longer than the grammar itself."""
    shortest: dict[Atom, int] = {}

    def length_of(terms: list[_Term]) -> int:
        needed = (term for term in terms if not term.is_optional)
        return sum(
            term.least_count
            * (
                shortest[term.atom]
                if isinstance(term.atom, int)
                else max(1, term.atom.count("/") // 2)
            )
            for term in needed
        )

    def is_known(terms: list[_Term]) -> bool:
        return all(
            term.is_optional or isinstance(term.atom, str) or term.atom in shortest
            for term in terms
        )

    while len(shortest) < len(rules):  # No rule is a dead end, so each round finds some.
        for number, rule in reversed(rules.items()):
            if number not in shortest and any(map(is_known, rule)):
                shortest[number] = max(1, min(map(length_of, filter(is_known, rule))))
    for terms in (terms for rule in rules.values() for terms in rule):
        check_shortest(length_of(terms) - written_length, "the grammar")


def to_lark(text: str, token_of: Callable[[str], int], has_think_tags: bool = False) -> str:
    """Translates a grammar. `token_of` gives the id of a token written as `<think>` or `<[7]>`.

    With `has_think_tags`, those tags are tokens inside a literal too.
    """
    check_text(text, "the grammar")
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise BonsaiError(f"the grammar is over the limit of {MAX_GRAMMAR_CHARACTERS:,} characters")
    rules = _without_dead_ends(_parse(text, token_of, has_think_tags))
    _check_counts(rules, len(text))
    prefix = "TERMINAL_" if _is_regular(rules) else "rule_"

    def spell_term(term: _Term) -> str:
        atom = f"{prefix}{term.atom}" if isinstance(term.atom, int) else term.atom
        return atom + term.repeat

    lines = [f"start: {prefix}{_ROOT}"]
    for number, rule in rules.items():
        alternatives = (" ".join(map(spell_term, terms)) or _EMPTY_TEXT for terms in rule)
        lines.append(f"{prefix}{number}: {' | '.join(alternatives)}")
    return "\n".join(lines)
