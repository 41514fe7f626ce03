"""Turns a reply's tokens into whole characters, and sets thinking, stop texts and calls apart."""

import codecs
import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from bonsai_run.errors import BonsaiError, Json
from bonsai_run.options.request import Request
from bonsai_run.text.prompt import Prompt
from bonsai_run.text.tokenizer import (
    BLANK_LINE,
    CLOSE_THINKING,
    END_THINK,
    THINK,
    TOOL_CALL,
    Tokenizer,
)

if TYPE_CHECKING:
    from bonsai_run.text.calls import CallFilter
    from bonsai_run.text.tools import Toolbox

QUOTE_CONTEXT_TOKENS = 4  # This many tokens before a tag tell whether it is quoted.
_ENDS_INSIDE_A_SENTENCE = re.compile(r"""(?:[\s(\[:][`"'\u201c]|^`|[\w,] )\Z""")
_ANY_NUMBER = 1 << 30


def is_quoted(before: Sequence[int], tokenizer: Tokenizer) -> bool:
    """Returns whether a tag after these tokens is only mentioned, in quotes or in a sentence."""
    text = b"".join(map(tokenizer.piece, before)).decode(errors="replace")
    return bool(_ENDS_INSIDE_A_SENTENCE.search(text))


class StopFilter:
    """Passes text on until a stop text, and holds back whatever may turn out to begin one."""

    def __init__(self, stop_texts: Sequence[str]) -> None:
        self.has_stopped = False
        self._stop_texts = stop_texts
        self._held = ""

    def _start_of_possible_stop(self, text: str) -> int:
        longest = max(map(len, self._stop_texts))
        for start in range(max(0, len(text) - longest), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop_texts):
                return start
        return len(text)

    def feed(self, text: str, final: bool = False) -> str:
        """Takes more text, and returns what may be shown now."""
        if not self._stop_texts:
            return text
        text = self._held + text
        starts = [text.index(stop) for stop in self._stop_texts if stop in text]
        if starts:
            self._held = ""
            self.has_stopped = True
            return text[: min(starts)]
        end = len(text) if final else self._start_of_possible_stop(text)
        self._held = text[end:]
        return text[:end]


class ReplyText:
    """The text of one reply, split into its thinking, its answer and its tool calls."""

    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        tokenizer: Tokenizer,
        on_reasoning: Callable[[str], None],
        toolbox: "Toolbox | None" = None,
    ) -> None:
        self.answer = ""
        self.reasoning = ""
        self.shown = ""  # The answer, after the thinking if the request leaves that in.
        self.pieces: deque[str] = deque()  # The parts of `shown` that the caller has yet to take.
        self.is_thinking = prompt.starts_thinking
        self.may_think = prompt.is_chat and not prompt.begun_message.get("content")
        self.thinking_tokens = 0
        self.answer_start = 0  # How many tokens come before the answer's first.
        self.tool_calls: list[Json] = []
        self.call_failure: str | None = None  # Why the tool calls cannot be used.
        self.began_with_call = False  # True if a call took the place of an answer with a shape.

        self._request = request
        self._tokenizer = tokenizer
        self._on_reasoning = on_reasoning
        self._toolbox = toolbox
        self._shows_thinking = request.shows_thinking
        self._has_guided_thinking = prompt.has_guided_thinking
        self._continues_thinking = bool(prompt.begun_message)
        self._last_tokens: deque[int] = deque(maxlen=QUOTE_CONTEXT_TOKENS)
        drops_newlines = self.may_think and not request.is_constrained
        self._newlines_to_drop = _ANY_NUMBER if drops_newlines else 0  # at the answer's start
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._stop_filter = StopFilter(request.stop)
        self._call_filter: CallFilter | None = None
        if not request.has_shape or request.must_call:
            self._start_call_filter()
        if self._shows_thinking and self.is_thinking:
            self._show(f"{THINK}\n")

    @property
    def has_met_stop_text(self) -> bool:
        return self._stop_filter.has_stopped

    @property
    def thinking_ends_in_a_call(self) -> bool:
        return bool(self._toolbox and self._toolbox.ends_in_calls(self.reasoning))

    def _start_call_filter(self) -> None:
        if self._toolbox and not self._call_filter:
            from bonsai_run.text.calls import CallFilter

            self._call_filter = CallFilter()

    def _show(self, text: str) -> None:
        if text:
            self.shown += text
            self.pieces.append(text)

    def _add_thinking(self, text: str) -> None:
        if not self.reasoning and not self._continues_thinking:
            text = text.lstrip()
        self.reasoning += text
        if self._shows_thinking:
            self._show(text)
        else:
            self._on_reasoning(text)

    def _add_answer(self, text: str, final: bool = False) -> None:
        leading_newlines = len(text) - len(text.lstrip("\n"))
        dropped = min(self._newlines_to_drop, leading_newlines)
        text = text[dropped:]
        self._newlines_to_drop = 0 if text else self._newlines_to_drop - dropped
        if text.strip():
            self.may_think = False
        text = "" if self.has_met_stop_text else self._stop_filter.feed(text, final)
        if self._call_filter:
            text = self._call_filter.feed(text)
        self.answer += text
        self._show(text)

    def _is_thinking_tag(self, token: int) -> bool:
        """Returns whether the token opens or closes the thinking, and is not merely text."""
        special = self._tokenizer.special
        if not self.may_think or token not in (special.get(THINK), special.get(END_THINK)):
            return False
        if not self.is_thinking or not self._last_tokens or self._has_guided_thinking:
            return True
        return token == special.get(END_THINK) and not is_quoted(self._last_tokens, self._tokenizer)

    def _switch_thinking(self, is_on: bool) -> None:
        if self._shows_thinking and is_on and not self.is_thinking:
            self._show(f"{THINK}\n")
        elif self._shows_thinking and self.is_thinking and not is_on:
            has_newline = self.shown.endswith("\n")
            self._show(CLOSE_THINKING.removeprefix("\n") if has_newline else CLOSE_THINKING)
        self.is_thinking = is_on
        self.may_think = is_on
        if self._request.is_constrained:  # Its answer may begin with a newline that counts.
            self._newlines_to_drop = len(BLANK_LINE)

    def take(self, token: int) -> None:
        """Adds a token's text to the thinking or to the answer."""
        special = self._tokenizer.special
        is_tag = self._is_thinking_tag(token)
        self._last_tokens.append(token)
        is_at_answer_start = not self.is_thinking and not self.answer
        if token == special.get(TOOL_CALL) and self._request.has_shape and is_at_answer_start:
            self.began_with_call = self._toolbox is not None
            self._start_call_filter()

        # A tag has no text, and ends any character that was begun.
        text = self._utf8.decode(b"" if is_tag else self._tokenizer.piece(token), final=is_tag)
        is_dropped = 0 < len(text) <= self._newlines_to_drop and not text.strip("\n")
        if is_tag or self.is_thinking or is_dropped:
            self.answer_start += 1
        if self.is_thinking:
            self._add_thinking(text)
        else:
            self._add_answer(text)
        if is_tag:
            self._switch_thinking(is_on=token == special.get(THINK))
        elif self.is_thinking:
            self.thinking_tokens += 1

    def _take_calls_from_answer(self, toolbox: "Toolbox") -> None:
        call_filter = self._call_filter
        if not call_filter:
            return
        text, self.tool_calls = toolbox.split("".join(call_filter.pieces))
        if not self.began_with_call:  # stdout may hold only calls, or what fits the shape.
            held_back = text[call_filter.passed_length :]
            self.answer += held_back
            self._show(held_back)

    def finish(self, has_ended_turn: bool) -> None:
        """Releases all text that was held back, and parses the tool calls."""
        rest = self._utf8.decode(b"", final=True)
        if self.is_thinking:
            self._add_thinking(rest)
        self._add_answer("" if self.is_thinking else rest, final=True)
        if self._toolbox:
            try:
                if has_ended_turn and self.is_thinking and self.thinking_ends_in_a_call:
                    self.reasoning, self.tool_calls = self._toolbox.split(self.reasoning)
                else:
                    self._take_calls_from_answer(self._toolbox)
            except BonsaiError as error:
                self.call_failure = f"a tool call cannot be used: {error}"
        self.reasoning = self.reasoning.rstrip()
