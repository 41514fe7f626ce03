"""Finds the tool calls in an answer: Qwen3's JSON, or the later tags. `tools.py` judges them."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

from bonsai_run.errors import BonsaiError, Json, check, parse_json
from bonsai_run.text.tokenizer import TOOL_CALL

OPEN, CLOSE = TOOL_CALL, "</tool_call>"
MAX_CALLS = 1024  # in an answer, quoted ones included
_STARTS = (OPEN, "<function=", '{"name"')
_START = re.compile("|".join(map(re.escape, _STARTS)))
_MARK = re.compile(
    r"""(?P<fence>^[ \t]*+(?:`{3,}+(?=[^`\n]*+$)|~{3,}+))
    |(?P<code>(?<!`)``?(?!`)[^`\n]*+`++)
    |(?P<call><tool_call>(?=\s*+(?:[{<]|\Z))|<tool_call>(?=[ \t]*+\n)|<function=[^<>\n]++>
        |\{"name":\s*+"[^"\n]*+",\s*+"(?:arguments|parameters)":)
    |(?P<stray>^[ \t]*+</(?:tool_call|function|parameter)>[ \t]*+$)""",
    re.VERBOSE | re.MULTILINE,
)
_FUNCTION = re.compile(r"<function=([^<>\n]++)>")
_PARAMETER = re.compile(r"\s*+<parameter=([^<>\n]++)>\n?")
_ENDS = re.compile(r"\s*+(</function>)?\s*+(</tool_call>)?")
_SPACE = re.compile(r"\s*+")
_LINE_ENDS = re.compile(r"[ \t\r]*+(?:\n|\Z|<tool_call>|<function=)")
_BREAKS_LINE = re.compile(r"[^>\n]*+>?[ \t]*+\n")
_OPENS_A_QUOTE = re.compile(r"""^>|(?:^|[\s(:])["'\u201c]\Z""")
_DECODER = json.JSONDecoder(strict=False)  # models leave line breaks in strings


class Call(NamedTuple):
    name: str
    arguments: Json
    is_typed: bool  # tags give every value as text


class _Reader:
    """`declares` says whether a tool has a parameter of that name."""

    def __init__(self, text: str, declares: Callable[[str, str], bool]) -> None:
        def places(pattern: str) -> list[int]:
            return [found.start() for found in re.finditer(pattern, text, re.MULTILINE)] + [len(text)]

        self._text = text
        self._declares = declares
        self._opens = places(r"^<parameter=")
        self._closes = places("</parameter>")
        self._value_ends = places(r"</parameter>(?=\s*+(?:<parameter=|</function>|</tool_call>|\Z))")
        self._breaks = places(r"^(?:<parameter=|</function>|</tool_call>)")

    def _value(self, start: int, tool: str) -> tuple[str, int]:
        """It may hold tags, if it closes those that it opens. Otherwise its own closing tag is missing."""

        def count(places: list[int]) -> int:
            return bisect_left(places, end) - bisect_left(places, start)

        text, end = self._text, self._value_ends[bisect_left(self._value_ends, start)]
        if end < len(text) and count(self._opens) <= count(self._closes):
            return text[start:end].removesuffix("\n"), end + len("</parameter>")
        end = self._breaks[bisect_left(self._breaks, start)]
        following = _PARAMETER.match(text, end)
        is_clear = not count(self._closes) and (not following or self._declares(tool, following[1].strip()))
        check((end < len(text) and is_clear, "a parameter is not closed"))
        return text[start:end].removesuffix("\n"), end

    def _tags(self, name: str, at: int) -> tuple[Call, int]:
        arguments: Json = {}
        while parameter := _PARAMETER.match(self._text, at):
            check(((key := parameter[1].strip()) not in arguments, f"it gives {key[:40]} twice"))
            arguments[key], at = self._value(parameter.end(), name)
        ends = _ENDS.match(self._text, at)
        assert ends
        check((ends.lastindex, "it is not closed"))
        return Call(name, arguments, is_typed=False), ends.end(ends.lastindex or 0)

    def _json(self, start: int) -> tuple[Call, int]:
        try:
            end = _DECODER.raw_decode(self._text, start)[1]
        except (ValueError, RecursionError) as error:
            raise BonsaiError(f"it is not JSON ({getattr(error, 'msg', 'too large')})") from error
        call: Any = parse_json(self._text[start:end], "it", strict=False)
        check((isinstance(call, dict) and isinstance(call.get("name"), str), "it has no name"))
        name, arguments = call.pop("name"), call.pop("arguments" if "arguments" in call else "parameters", None) or {}
        arguments = parse_json(arguments, "it", strict=False) if isinstance(arguments, str) else arguments
        check((isinstance(arguments, dict) and not call, "it is not a name with an object of arguments"))
        closes = self._text.startswith(CLOSE, after := self._past_space(end))
        return Call(name, arguments, is_typed=True), after + len(CLOSE) if closes else end

    def _past_space(self, at: int) -> int:
        return space.end() if (space := _SPACE.match(self._text, at)) else at

    def call_at(self, start: int) -> tuple[Call, int]:
        """With its end."""
        at = self._past_space(start + len(OPEN)) if self._text.startswith(OPEN, start) else start
        function = _FUNCTION.match(self._text, at)
        return self._tags(function[1].strip(), function.end()) if function else self._json(at)


def _is_in_a_sentence(text: str, start: int, resumed: int) -> bool:
    """Whether words on its line lead up to it. `resumed` is where the last call ended."""
    before = text[max(resumed, start - 200) : start].rpartition("\n")[2].strip()
    if _OPENS_A_QUOTE.search(before) or not text.startswith(OPEN, start):
        return bool(before)
    return bool(before) and not before.endswith((".", "!", "?", "\u3002")) and not _BREAKS_LINE.match(text, start)


def find_calls(text: str, declares: Callable[[str, str], bool]) -> list[tuple[int, int, Call]]:
    """Each with its start and end. It raises if any markup that is not quoted fails to parse."""
    reader, found, fence, is_fenced_call = _Reader(text, declares), list[tuple[int, int, Call]](), "", False
    at = tried = 0
    has_close = CLOSE in text
    while mark := _MARK.search(text, at):
        start, at = mark.span()
        if sign := (mark["fence"] or "").strip():
            fence, is_fenced_call = ("" if sign.startswith(fence) else fence) if fence else sign, False
        elif fence or mark["code"]:
            is_fenced_call |= bool(fence) and mark[0] == OPEN
        elif mark["stray"]:
            raise BonsaiError(f"{mark[0].strip()} closes nothing")
        elif has_close or mark[0][0] != "{":
            check(((tried := tried + 1) <= MAX_CALLS, f"there are over {MAX_CALLS:,} calls"))
            is_quoted = _is_in_a_sentence(text, start, found[-1][1] if found else 0)
            is_bare = mark[0][0] == "{"
            try:
                call, end = reader.call_at(start)
            except BonsaiError:
                if is_quoted or is_bare:
                    continue
                raise
            ends_line = _LINE_ENDS.match(text, end) or (mark[0] == OPEN and _BREAKS_LINE.match(text, start))
            if ends_line and not is_quoted and not (is_bare and not text.endswith(CLOSE, 0, end)):
                found.append((start, end, call))
            at = end
    check((not is_fenced_call, "it stands in a code fence that is never closed"))
    return found


class CallFilter:
    """Passes text on until a call may have begun. What follows waits for the answer's end."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.passed = 0  # characters
        self._tail = ""  # that may begin a call
        self._blanks: list[str] = []  # the white space before it, which go if a call follows
        self._is_holding = False

    def feed(self, piece: str) -> str:
        self.pieces.append(piece)
        if self._is_holding:
            return ""
        text = self._tail + piece
        if begun := _START.search(text):
            self._is_holding, end = True, begun.start()
        else:
            near = range(max(0, len(text) - len(OPEN)), len(text))
            end = next((at for at in near if any(own.startswith(text[at:]) for own in _STARTS)), len(text))
        self._tail, words = text[end:], text[:end].rstrip()
        shown = "".join(self._blanks) + words if words else ""
        if words:
            self._blanks.clear()
        self._blanks.append(text[len(words) : end])
        self.passed += len(shown)
        return shown
