"""Turns a reply's tokens into text: whole characters, the thinking set apart, stop texts and tool calls."""

import codecs
import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from bonsai_run.errors import BonsaiError, Json
from bonsai_run.options.request import Request
from bonsai_run.text.prompt import Prompt
from bonsai_run.text.tokenizer import BLANK_LINE, CLOSE_THINKING, END_THINK, THINK, TOOL_CALL, Tokenizer

if TYPE_CHECKING:
    from bonsai_run.text.calls import CallFilter
    from bonsai_run.text.tools import Toolbox

TOKENS_BEFORE = 4  # that tell whether a tag is quoted
_QUOTES = re.compile(r"""(?:[\s(\[:][`"'\u201c]|^`|[\w,] )\Z""")


def is_quoted(before: Sequence[int], tokenizer: Tokenizer) -> bool:
    """Whether a closing tag after these tokens of thinking is only spoken of: in quotes, or inside a sentence."""
    return bool(_QUOTES.search(b"".join(map(tokenizer.piece, before)).decode(errors="replace")))


class StopFilter:
    """Passes text on, holding back whatever may turn out to begin a stop text."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.held, self.stopped = stops, "", False

    def feed(self, text: str, final: bool = False) -> str:
        text = self.held + text
        if found := [at for stop in self.stops if (at := text.find(stop)) >= 0]:
            self.held, self.stopped = "", True
            return text[: min(found)]
        first = max(0, len(text) - max(map(len, self.stops), default=0))
        starts = (at for at in range(first, len(text)) if any(stop.startswith(text[at:]) for stop in self.stops))
        keep = len(text) if final else next(starts, len(text))
        self.held = text[keep:]
        return text[:keep]


class ReplyText:
    """`pieces` gathers what is to be shown: the answer and, if the request says so, the thinking before it."""

    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        tokenizer: Tokenizer,
        on_reasoning: Callable[[Any], None],
        toolbox: "Toolbox | None" = None,
    ) -> None:
        self.pieces: deque[str] = deque()
        self.answer = self.reasoning = self.shown = ""
        self.is_thinking = prompt.starts_thinking
        self.may_think = prompt.is_chat and not prompt.begun.get("content")
        self.thoughts = 0
        self.answer_start = 0  # tokens before the answer's first
        self.tool_calls: list[Json] = []
        self.failure: str | None = None  # why its calls cannot be used
        self.is_call = False  # whether it began with one, in place of an answer with a shape
        self._before = deque[int](maxlen=TOKENS_BEFORE)
        self._request = request
        self._tokenizer = tokenizer
        self._is_inline = request.shows_thinking
        self._on_reasoning = on_reasoning
        self._newlines = 1 << 30 if self.may_think and not request.is_constrained else 0  # that may yet be dropped
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopFilter(request.stop)
        self._toolbox = toolbox
        self._calls: CallFilter | None = None
        self._continues_thought = bool(prompt.begun)
        if not request.has_shape or request.must_call:
            self._look_for_calls()
        if self._is_inline and self.is_thinking:
            self._show(f"{THINK}\n")

    @property
    def is_stopped(self) -> bool:
        return self._stops.stopped

    def _look_for_calls(self) -> None:
        if self._toolbox and not self._calls:
            from bonsai_run.text.calls import CallFilter

            self._calls = CallFilter()

    @property
    def thought_ends_in_a_call(self) -> bool:
        return bool(self._toolbox and self._toolbox.ends_in_calls(self.reasoning))

    def _show(self, text: str) -> None:
        if text:
            self.shown += text
            self.pieces.append(text)

    def _think(self, text: str) -> None:
        text = text if self.reasoning or self._continues_thought else text.lstrip()
        self.reasoning += text
        if self._is_inline:
            self._show(text)
        else:
            self._on_reasoning(text)

    def _answer(self, text: str, final: bool = False) -> None:
        dropped = min(self._newlines, len(text) - len(text.lstrip("\n")))
        text = text[dropped:]
        self._newlines = 0 if text else self._newlines - dropped
        self.may_think &= not text.strip()
        text = "" if self.is_stopped else self._stops.feed(text, final)
        text = self._calls.feed(text) if self._calls else text
        self.answer += text
        self._show(text)

    def take(self, token: int) -> None:
        special = self._tokenizer.special
        is_tag = self.may_think and token in (special.get(THINK), special.get(END_THINK))
        if is_tag and self.is_thinking and self._before:
            is_tag = token == special.get(END_THINK) and not is_quoted(self._before, self._tokenizer)
        self._before.append(token)
        if token == special.get(TOOL_CALL) and self._request.has_shape and not (self.is_thinking or self.answer):
            self.is_call = self._toolbox is not None
            self._look_for_calls()
        text = self._utf8.decode(b"" if is_tag else self._tokenizer.piece(token), is_tag)
        is_skipped = self._newlines >= len(text)
        if self.is_thinking:
            self._think(text)
        else:
            self._answer(text)
        self.answer_start += is_tag or self.is_thinking or (is_skipped and text != "" and not text.strip("\n"))
        self.thoughts += self.is_thinking and not is_tag
        if is_tag:
            opens = token == special.get(THINK)
            if self._is_inline and opens != self.is_thinking:
                self._show(f"{THINK}\n" if opens else CLOSE_THINKING[self.shown.endswith("\n") :])
            self.is_thinking = self.may_think = opens
            if self._request.is_constrained:  # its answer may begin with a newline of its own
                self._newlines = len(BLANK_LINE)

    def _take_calls(self, toolbox: "Toolbox", is_in_thinking: bool) -> None:
        whole, passed = ("".join(self._calls.pieces), self._calls.passed) if self._calls else ("", 0)
        try:
            if is_in_thinking:
                self.reasoning, self.tool_calls = toolbox.split(self.reasoning)
                return
            text, self.tool_calls = toolbox.split(whole)
        except BonsaiError as error:
            self.failure = f"a tool call cannot be used: {error}"
            return
        if not self.is_call:  # stdout has room for nothing but calls and what fits the shape
            self.answer += text[passed:]
            self._show(text[passed:])

    def finish(self, has_ended: bool) -> None:
        """`has_ended` says that the model ended its turn."""
        rest = self._utf8.decode(b"", True)
        if self.is_thinking:
            self._think(rest)
        self._answer("" if self.is_thinking else rest, final=True)
        if self._toolbox:
            self._take_calls(self._toolbox, has_ended and self.is_thinking and self.thought_ends_in_a_call)
        self.reasoning = self.reasoning.rstrip()
