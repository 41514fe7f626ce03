"""Turns a reply's tokens into text: whole characters, the thinking set apart, stop texts and tool calls."""

import codecs
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from bonsai_run.errors import Json
from bonsai_run.request import Request
from bonsai_run.text.prompt import BLANK_LINE, CLOSE_THINKING, END_THINK, THINK, Prompt
from bonsai_run.text.tokenizer import Tokenizer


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
        self, request: Request, prompt: Prompt, tokenizer: Tokenizer, on_reasoning: Callable[[Any], None]
    ) -> None:
        self.pieces: deque[str] = deque()
        self.answer = self.reasoning = self.shown = ""
        self.is_thinking = prompt.starts_thinking
        self.may_think = prompt.is_chat
        self.thoughts = 0
        self._request = request
        self._tokenizer = tokenizer
        self._is_inline = request.shows_thinking
        self._on_reasoning = on_reasoning
        self._newlines = 1 << 30 if prompt.is_chat and not request.is_constrained else 0  # that may yet be dropped
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopFilter(request.stop)
        self._calls = None
        if request.tools and not request.is_constrained:
            from bonsai_run.text.calls import CallFilter

            self._calls = CallFilter(request.tools, len(request.messages))
        if self._is_inline and self.is_thinking:
            self._show(f"{THINK}\n")

    @property
    def is_stopped(self) -> bool:
        return self._stops.stopped

    @property
    def tool_calls(self) -> list[Json]:
        return self._calls.calls if self._calls else []

    def _show(self, text: str) -> None:
        if text:
            self.shown += text
            self.pieces.append(text)

    def _think(self, text: str) -> None:
        text = text if self.reasoning else text.lstrip()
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
        text = self._calls.feed(text, final) if self._calls else text
        self.answer += text
        self._show(text)

    def take(self, token: int) -> None:
        special = self._tokenizer.special
        is_tag = self.may_think and token in (special.get(THINK), special.get(END_THINK))
        text = self._utf8.decode(b"" if is_tag else self._tokenizer.piece(token), is_tag)
        if self.is_thinking:
            self._think(text)
        else:
            self._answer(text)
        self.thoughts += self.is_thinking and not is_tag
        if is_tag:
            opens = token == special.get(THINK)
            if self._is_inline and opens != self.is_thinking:
                self._show(f"{THINK}\n" if opens else CLOSE_THINKING[self.shown.endswith("\n") :])
            self.is_thinking = self.may_think = opens
            if self._request.is_constrained:  # its answer may begin with a newline of its own
                self._newlines = len(BLANK_LINE)

    def finish(self) -> None:
        rest = self._utf8.decode(b"", True)
        if self.is_thinking:
            self._think(rest)
        self._answer("" if self.is_thinking else rest, final=True)
        self.reasoning = self.reasoning.rstrip()
