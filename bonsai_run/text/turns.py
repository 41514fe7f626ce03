"""Puts a request's turns through a chat template, so that none of their text is lost."""

import re
from typing import Any

from bonsai_run.errors import BonsaiError, Json, require
from bonsai_run.options.request import Request
from bonsai_run.text.template import render_template
from bonsai_run.text.tokenizer import BLANK_LINE, CLOSE_THINKING, THINK, Tokenizer

_MARK = "730159264880"  # no filter changes digits
_DISTINCT = 16  # characters; a shorter text may be in the template by chance
_MARKS = re.compile(f"{_MARK}([0-9]+)[.]")


def preface(request: Request) -> str:
    return "".join(document + BLANK_LINE for document in request.documents)


def _joined(first: Json, second: Json) -> Json:
    return second | {"content": BLANK_LINE.join(filter(None, (first["content"], second["content"])))}


def turns_of(request: Request, instruction: str = "") -> list[Json]:
    """Documents go before a question, and `instruction` before the last one: what prompts share should come first."""
    turns = list(request.messages)
    if request.system:
        turns.insert(0, {"role": "system", "content": request.system})
    if request.prompt:
        turns.append({"role": "user", "content": request.prompt})
    while [turn["role"] for turn in turns[:2]] == ["system"] * 2:
        turns[:2] = [_joined(*turns[:2])]
    if not (users := [index for index, turn in enumerate(turns) if turn["role"] == "user"]):
        require((not request.documents, "documents go before a user's turn, and there is none"))
        return [*turns, {"role": "user", "content": instruction}] if instruction else turns
    if instruction:
        turns[users[-1]] = _joined({"content": instruction}, turns[users[-1]])
    at = users[-1 if request.prompt else 0]
    turns[at] = turns[at] | {"content": preface(request) + turns[at]["content"]}
    return turns


def _as_the_users(turns: list[Json], first: int) -> list[Json]:
    """For a template that takes no system message from turn `first` on."""
    result = turns[:first]
    for turn, before in zip(turns[first:], [None, *turns[first:]], strict=False):
        own = turn | {"role": "user"} if turn["role"] == "system" else turn
        roles = {turn["role"], before and before["role"]}
        result.append(_joined(result.pop(), own) if {"system"} <= roles <= {"system", "user"} else own)
    return result


class Renderer:
    """Takes a request whose texts have been shielded."""

    def __init__(self, source: str, request: Request, tokenizer: Tokenizer) -> None:
        self._source = source
        tools = None if request.tool_choice == "none" else request.tools or None
        own = {"enable_thinking": request.reasoning, "reasoning_effort": request.reasoning_effort, "tools": tools}
        # To a template, an absent variable differs from None.
        own = {name: value for name, value in own.items() if value is not None}
        self._variables: dict[str, Any] = tokenizer.template_variables | (request.template_kwargs or {}) | own

    def _render(self, turns: list[Json], opens_reply: bool) -> str:
        return render_template(
            self._source, self._variables | {"messages": turns, "add_generation_prompt": opens_reply}
        )

    def _continued(self, turns: list[Json]) -> str:
        """Up to the end of the last turn's text, or of its thinking if it has no text."""
        *earlier, last = turns
        key = "content" if last["content"] else "reasoning_content"
        text, found, _ = self._render([*earlier, last | {key: last[key] + _MARK}], False).rpartition(_MARK)
        if not found:
            raise BonsaiError("the chat template leaves out the last message, so it cannot be continued")
        return text

    def render(self, turns: list[Json]) -> str:
        """The turns and the start of the reply."""
        if turns[-1]["role"] == "assistant":
            return self._continued(turns)
        text = self._render(turns, True)
        must_close = self._variables.get("enable_thinking") is False and text.rstrip().endswith(THINK)
        return text + CLOSE_THINKING if must_close else text

    def _left_out(self, turns: list[Json], text: str) -> list[Json]:
        """A template may change a text and still use it, so unless all are found, each gets a mark."""
        at, contents = 0, [turn["content"].strip() for turn in turns]
        if all(len(own) >= _DISTINCT and (at := text.find(own, at)) >= 0 for own in contents):
            return []
        marked = [turn | {"content": f"{turn['content']} {_MARK}{index}."} for index, turn in enumerate(turns)]
        found = set(map(int, _MARKS.findall(self._render(marked, True))))
        return [turn for index, turn in enumerate(turns) if index not in found and turn["content"].strip()]

    def fit(self, turns: list[Json]) -> str:
        """Like `render`, with the turns as this template can take them."""
        firsts, failures = [len(turns)], []
        if any(turn["role"] == "system" for turn in turns[1:]):
            firsts.append(1)
        if turns[0]["role"] == "system" and turns[1:]:
            firsts.append(0)
        for first in firsts:
            try:
                text = self.render(attempt := _as_the_users(turns, first))
                if not (lost := self._left_out(attempt, text)):
                    return text
                what = "the prompt" if lost[-1] is attempt[-1] else f"a message of the {lost[-1]['role']}"
                raise BonsaiError(f"the chat template leaves out {what}; it must loop over all its messages")
            except BonsaiError as error:
                failures.append(error)
        raise failures[0]
