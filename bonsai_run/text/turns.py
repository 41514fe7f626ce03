"""Puts a request's turns through a chat template, and makes sure that no text is lost."""

import re
from contextlib import suppress
from copy import deepcopy
from typing import Any

from bonsai_run.errors import BonsaiError, Json, UsageError
from bonsai_run.options.request import Request
from bonsai_run.text.template import render_template
from bonsai_run.text.tokenizer import BLANK_LINE, CLOSE_THINKING, THINK, Tokenizer

_MARKER = "730159264880"  # It finds a text in the rendering. No template's filter changes digits.
_NUMBERED_MARKER = re.compile(f"{_MARKER}([0-9]+)[.]")
_MIN_DISTINCT_LENGTH = 16  # A shorter text may stand in the template itself by chance.


def documents_text(request: Request) -> str:
    """Returns the documents as they go before a question."""
    return "".join(document + BLANK_LINE for document in request.documents)


def _joined(first: Json, second: Json) -> Json:
    """Returns the second turn, with the first one's text before its own."""
    texts = [turn["content"] for turn in (first, second) if turn["content"]]
    return second | {"content": BLANK_LINE.join(texts)}


def turns_of(request: Request, instruction: str = "") -> list[Json]:
    """Returns all of a request's turns, with `instruction` before the last question.

    The documents go before both, because what prompts share should come first.
    """
    turns = list(request.messages)
    if request.system:
        turns.insert(0, {"role": "system", "content": request.system})
    if request.prompt:
        turns.append({"role": "user", "content": request.prompt})
    while [turn["role"] for turn in turns[:2]] == ["system", "system"]:
        turns[:2] = [_joined(turns[0], turns[1])]

    questions = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    if not questions:
        if request.documents:
            raise UsageError("documents go before a user's turn, and there is none")
        return [*turns, {"role": "user", "content": instruction}] if instruction else turns
    if instruction:
        turns[questions[-1]] = _joined({"content": instruction}, turns[questions[-1]])
    index = questions[-1] if request.prompt else questions[0]
    turns[index] = turns[index] | {"content": documents_text(request) + turns[index]["content"]}
    return turns


def _without_system_turns(turns: list[Json], first: int) -> list[Json]:
    """Gives the user each system turn from index `first` on, joined to a question beside it."""
    result = turns[:first]
    previous_role = None
    for turn in turns[first:]:
        roles = {turn["role"], previous_role}
        previous_role = turn["role"]
        converted = turn | {"role": "user"} if turn["role"] == "system" else turn
        if roles in ({"system"}, {"system", "user"}):
            converted = _joined(result.pop(), converted)
        result.append(converted)
    return result


def _cut_arguments(turns: list[Json]) -> list[str]:
    calls = (call for turn in turns for call in turn.get("tool_calls", ()))
    return [each for call in calls if isinstance(each := call["function"]["arguments"], str)]


def _with_objects_as_arguments(turn: Json) -> Json:
    """Makes arguments that are text the one member of an object, for templates that need one."""
    if "tool_calls" not in turn:
        return turn
    calls = deepcopy(turn["tool_calls"])
    for function in (call["function"] for call in calls):
        if isinstance(function["arguments"], str):
            function["arguments"] = {"arguments": function["arguments"]}
    return turn | {"tool_calls": calls}


class Renderer:
    """Renders turns with one template, for a request whose texts have been escaped."""

    def __init__(self, source: str, request: Request, tokenizer: Tokenizer) -> None:
        self._source = source
        options = {
            "enable_thinking": request.reasoning,
            "reasoning_effort": request.reasoning_effort,
            "tools": request.tools if request.tools and request.tool_choice != "none" else None,
        }
        self._variables: dict[str, Any] = {
            **tokenizer.template_variables,
            **(request.template_kwargs or {}),
            # To a template, an absent variable differs from None.
            **{name: value for name, value in options.items() if value is not None},
        }

    def _apply_template(self, turns: list[Json], opens_reply: bool) -> str:
        variables = self._variables | {"messages": turns, "add_generation_prompt": opens_reply}
        if cut_arguments := _cut_arguments(turns):
            with suppress(BonsaiError):
                text = render_template(self._source, variables)
                if all(arguments in text for arguments in cut_arguments):
                    return text
            variables["messages"] = list(map(_with_objects_as_arguments, turns))
        return render_template(self._source, variables)

    def _render_continued(self, turns: list[Json]) -> str:
        """Renders up to the end of the last turn's text, or of its thinking if it has no text."""
        *earlier, last = turns
        key = "content" if last["content"] else "reasoning_content"
        marked = [*earlier, last | {key: last[key] + _MARKER}]
        text, marker, _ = self._apply_template(marked, opens_reply=False).rpartition(_MARKER)
        if not marker:
            raise BonsaiError(
                "the chat template leaves out the last message, so it cannot be continued"
            )
        return text

    def render(self, turns: list[Json]) -> str:
        """Renders the turns as they are, and the start of the reply."""
        if turns[-1]["role"] == "assistant":
            return self._render_continued(turns)
        text = self._apply_template(turns, opens_reply=True)
        is_thinking_off = self._variables.get("enable_thinking") is False
        return text + CLOSE_THINKING if is_thinking_off and text.rstrip().endswith(THINK) else text

    @staticmethod
    def _holds_verbatim(turns: list[Json], text: str) -> bool:
        position = 0
        for turn in turns:
            content = turn["content"].strip()
            position = text.find(content, position)
            if position < 0 or len(content) < _MIN_DISTINCT_LENGTH:
                return False
        return True

    def _left_out(self, turns: list[Json], text: str) -> list[Json]:
        """Returns the turns whose text the template does not use."""
        if self._holds_verbatim(turns, text):
            return []
        # A template may change a text and still use it, so each text gets a marker to look for.
        marked = [
            turn | {"content": f"{turn['content']} {_MARKER}{index}."}
            for index, turn in enumerate(turns)
        ]
        rendered = self._apply_template(marked, opens_reply=True)
        found = {int(number) for number in _NUMBERED_MARKER.findall(rendered)}
        missing = (turn for index, turn in enumerate(turns) if index not in found)
        return [turn for turn in missing if turn["content"].strip()]

    def _render_checked(self, turns: list[Json]) -> str:
        text = self.render(turns)
        lost = self._left_out(turns, text)
        if not lost:
            return text
        what = "the prompt" if lost[-1] is turns[-1] else f"a message of the {lost[-1]['role']}"
        raise BonsaiError(
            f"the chat template leaves out {what}; it must loop over all its messages"
        )

    def render_all(self, turns: list[Json]) -> str:
        """Like `render`, but refuses to lose any turn.

        If the template cannot take a system turn where it stands, the user gets that turn's text.
        """
        attempts = [turns]
        if any(turn["role"] == "system" for turn in turns[1:]):
            attempts.append(_without_system_turns(turns, first=1))
        if turns[0]["role"] == "system" and len(turns) > 1:
            attempts.append(_without_system_turns(turns, first=0))
        failures = []
        for attempt in attempts:
            try:
                return self._render_checked(attempt)
            except BonsaiError as error:
                failures.append(error)
        raise failures[0]
