"""Finds the tool calls in an answer, in Qwen3's JSON or in tags. `tools.py` checks them."""

import ast
import json
import re
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

from bonsai_run.errors import BonsaiError, Json, parse_json
from bonsai_run.text.tokenizer import TOOL_CALL

OPEN = TOOL_CALL
CLOSE = "</tool_call>"
MAX_CALLS = 1024  # in one answer, quoted ones included

_CALL_STARTS = (OPEN, "<function=", '{"name"')
_CALL_START = re.compile("|".join(map(re.escape, _CALL_STARTS)))
_MARKUP = re.compile(
    r"""(?P<fence>^[ \t]*+(?:`{3,}+(?=[^`\n]*+$)|~{3,}+))
    |(?P<code>(?<!`)``?(?!`)[^`\n]*+`++)
    |(?P<call><tool_call>(?=\s*+(?:[{<\[]|[\w.-]++\(|\Z))|<tool_call>(?=[ \t]*+\n)
        |<tool_call>(?=\S{1,200}?</tool_call>)|<function=[^<>\n]++>
        |\{"name":\s*+"[^"\n]*+",\s*+"(?:arguments|parameters)":)
    |(?P<stray>^[ \t]*+</(?:tool_call|function|parameter)>[ \t]*+$)""",
    re.VERBOSE | re.MULTILINE,
)
_FUNCTION = re.compile(r"<function=([^<>\n]++)>")
_PARAMETER = re.compile(r"\s*+<parameter=([^<>\n]++)>\n?")
_PYTHON_CALL = re.compile(r"([\w.-]++)(\([^\n]{0,65536}?\))\s*+</tool_call>")
_CLOSING_TAGS = re.compile(r"\s*+(</function>)?\s*+(</tool_call>)?")
_SPACE = re.compile(r"\s*+")
_LINE_END = re.compile(r"[ \t\r]*+(?:\n|\Z|<tool_call>|<function=)")
_TAG_THEN_NEWLINE = re.compile(r"[^>\n]*+>?[ \t]*+\n")
_OPENS_A_QUOTE = re.compile(r"""^>|(?:^|[\s(:])["'\u201c]\Z""")
_SENTENCE_ENDS = (".", "!", "?", "\u3002")
_DECODER = json.JSONDecoder(strict=False)  # Models leave line breaks in strings.

HasParameter = Callable[[str, str], bool]  # Says whether a tool has a parameter of that name.


class ToolCall(NamedTuple):
    name: str
    arguments: Json
    is_typed: bool  # It is False for tags, which give every value as text.


class FoundCall(NamedTuple):
    """A call, with where it starts and ends in the text."""

    call: ToolCall
    start: int
    end: int


def _from_json(call: Any) -> ToolCall:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise BonsaiError("it has no name")
    name = call.pop("name")
    arguments = call.pop("arguments" if "arguments" in call else "parameters", None) or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, "it", strict=False)
    if not isinstance(arguments, dict) or call:
        raise BonsaiError("it is not a name with an object of arguments")
    return ToolCall(name, arguments, is_typed=True)


def _from_python(name: str, in_parentheses: str) -> ToolCall:
    """Reads a call that is written as in Python, with a name for each argument."""
    try:
        call = ast.parse(f"tool{in_parentheses}", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
            raise ValueError
        arguments = {
            str(each.arg): ast.literal_eval(each.value) for each in call.keywords if each.arg
        }
        if len(arguments) < len(call.keywords):
            raise ValueError
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise BonsaiError("its arguments are not plain values with names") from error
    return ToolCall(name, arguments, is_typed=True)


class _CallParser:
    """Parses the call at any position of one text. Each method also returns where its part ends."""

    def __init__(self, text: str, has_parameter: HasParameter) -> None:
        def positions(pattern: str) -> list[int]:
            matches = re.finditer(pattern, text, re.MULTILINE)
            return [match.start() for match in matches] + [len(text)]

        self._text = text
        self._has_parameter = has_parameter
        # Indexing the tags once keeps a text with many unclosed ones from taking quadratic time.
        self._opening_tags = positions(r"^<parameter=")
        self._closing_tags = positions("</parameter>")
        self._value_ends = positions(
            r"</parameter>(?=\s*+(?:<parameter=|</function>|</tool_call>|\Z))"
        )
        self._next_parts = positions(r"^(?:<parameter=|</function>|</tool_call>)")

    def _parse_value(self, start: int, tool: str) -> tuple[str, int]:
        """Parses a parameter's value, which may hold tags if it closes those that it opens."""

        def count_before(end: int, positions: list[int]) -> int:
            return bisect_left(positions, end) - bisect_left(positions, start)

        text = self._text
        end = self._value_ends[bisect_left(self._value_ends, start)]
        is_balanced = count_before(end, self._opening_tags) <= count_before(end, self._closing_tags)
        if end < len(text) and is_balanced:
            return text[start:end].removesuffix("\n"), end + len("</parameter>")

        # The value's own closing tag is missing, so it ends where the call's next part begins.
        end = self._next_parts[bisect_left(self._next_parts, start)]
        following = _PARAMETER.match(text, end)
        is_unknown = following and not self._has_parameter(tool, following[1].strip())
        if end == len(text) or count_before(end, self._closing_tags) or is_unknown:
            raise BonsaiError("a parameter is not closed")
        return text[start:end].removesuffix("\n"), end

    def _parse_tags(self, name: str, position: int) -> tuple[ToolCall, int]:
        arguments: Json = {}
        while parameter := _PARAMETER.match(self._text, position):
            key = parameter[1].strip()
            if key in arguments:
                raise BonsaiError(f"it gives {key[:40]} twice")
            arguments[key], position = self._parse_value(parameter.end(), name)
        closing = _CLOSING_TAGS.match(self._text, position)
        if not closing or not closing.lastindex:
            raise BonsaiError("it is not closed")
        return ToolCall(name, arguments, is_typed=False), closing.end(closing.lastindex)

    def _parse_json(self, start: int) -> tuple[list[ToolCall], int]:
        try:
            _, end = _DECODER.raw_decode(self._text, start)
        except (ValueError, RecursionError) as error:
            raise BonsaiError(f"it is not JSON ({getattr(error, 'msg', 'too large')})") from error
        value = parse_json(self._text[start:end], "it", strict=False)
        calls = [
            _from_json(call) for call in (value if value and isinstance(value, list) else [value])
        ]
        after_space = self._skip_space(end)
        if self._text.startswith(CLOSE, after_space):
            end = after_space + len(CLOSE)
        return calls, end

    def _skip_space(self, position: int) -> int:
        space = _SPACE.match(self._text, position)
        return space.end() if space else position

    def parse_calls(self, start: int) -> tuple[list[ToolCall], int]:
        """Parses the call that starts there, or the list of calls in one tag."""
        has_open_tag = self._text.startswith(OPEN, start)
        position = self._skip_space(start + len(OPEN)) if has_open_tag else start
        function = _FUNCTION.match(self._text, position)
        if function:
            call, end = self._parse_tags(function[1].strip(), function.end())
            return [call], end
        if python := _PYTHON_CALL.match(self._text, position):
            return [_from_python(python[1], python[2])], python.end()
        return self._parse_json(position)


def _is_in_a_sentence(text: str, start: int, last_call_end: int) -> bool:
    """Returns whether words on the same line lead up to the markup at `start`."""
    line = text[max(last_call_end, start - 200) : start].rpartition("\n")[2].strip()
    if not line:
        return False
    if _OPENS_A_QUOTE.search(line) or not text.startswith(OPEN, start):
        return True
    return not line.endswith(_SENTENCE_ENDS) and not _TAG_THEN_NEWLINE.match(text, start)


def _stands_alone(text: str, start: int, end: int) -> bool:
    """Returns whether the call between these positions is closed and has its lines to itself."""
    is_bare_json = text[start] == "{"
    if is_bare_json and not text.endswith(CLOSE, 0, end):
        return False
    is_block = text.startswith(OPEN, start) and _TAG_THEN_NEWLINE.match(text, start)
    return bool(_LINE_END.match(text, end) or is_block)


def find_calls(text: str, has_parameter: HasParameter) -> list[FoundCall]:
    """Returns the calls that are meant, and not quoted. It raises if such a one does not parse."""
    parser = _CallParser(text, has_parameter)
    found: list[FoundCall] = []
    open_fence = ""
    is_call_in_open_fence = False
    has_close_tag = CLOSE in text
    attempts = 0
    position = 0
    while markup := _MARKUP.search(text, position):
        start, position = markup.span()
        is_bare_json = markup[0].startswith("{")
        if markup["fence"]:
            fence = markup["fence"].strip()
            if not open_fence:
                open_fence = fence
            elif fence.startswith(open_fence):
                open_fence = ""
            is_call_in_open_fence = False
        elif open_fence:
            is_call_in_open_fence |= markup[0] == OPEN
        elif markup["stray"]:
            raise BonsaiError(f"{markup[0].strip()} closes nothing")
        elif markup["call"] and (has_close_tag or not is_bare_json):
            attempts += 1
            if attempts > MAX_CALLS:
                raise BonsaiError(f"there are over {MAX_CALLS:,} calls")
            is_quoted = _is_in_a_sentence(text, start, found[-1].end if found else 0)
            try:
                calls, position = parser.parse_calls(start)
            except BonsaiError:
                if is_quoted or is_bare_json:
                    continue
                raise
            if is_quoted:
                continue
            if _stands_alone(text, start, position):
                found += [FoundCall(call, start, position) for call in calls]
            elif markup[0] == OPEN and not text[:start].rpartition("\n")[2].strip():
                raise BonsaiError("words follow it on its line, so it may only be mentioned")
    if is_call_in_open_fence:
        raise BonsaiError("it stands in a code fence that is never closed")
    return found


def _start_of_possible_call(text: str) -> int:
    """Returns where the text's end could begin a call, or its length if it could not."""
    for start in range(max(0, len(text) - len(OPEN)), len(text)):
        if any(opening.startswith(text[start:]) for opening in _CALL_STARTS):
            return start
    return len(text)


class CallFilter:
    """Passes text on until a call may have begun. All after that waits for the answer's end."""

    def __init__(self) -> None:
        self.pieces: list[str] = []  # All text that was fed in.
        self.passed_length = 0
        self._tail = ""  # This may turn out to begin a call.
        self._held_spaces: list[str] = []  # The white space before it, which a call would drop.
        self._is_holding = False

    def feed(self, piece: str) -> str:
        """Takes more text, and returns what may be shown now."""
        self.pieces.append(piece)
        if self._is_holding:
            return ""
        text = self._tail + piece
        call_start = _CALL_START.search(text)
        self._is_holding = call_start is not None
        end = call_start.start() if call_start else _start_of_possible_call(text)
        self._tail = text[end:]
        words = text[:end].rstrip()
        passed = ""
        if words:
            passed = "".join(self._held_spaces) + words
            self._held_spaces.clear()
        self._held_spaces.append(text[len(words) : end])
        self.passed_length += len(passed)
        return passed
