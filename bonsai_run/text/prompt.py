"""Turns a request into tokens, and finds the places where the next prompt is likely to differ."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace

from bonsai_run.errors import MAX_CHARACTERS, BonsaiError, Json, UsageError, check_text
from bonsai_run.options.request import Request
from bonsai_run.text.template import compile_template
from bonsai_run.text.tokenizer import END_THINK, NEW_TURN, THINK, Tokenizer
from bonsai_run.text.turns import Renderer, documents_text, turns_of

ANY_LENGTH = 1 << 30  # A context that refuses no prompt.
_NEXT_REPLY = {"role": "assistant", "content": "Done."}
_NEXT_QUESTION = {"role": "user", "content": "Next."}
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_CALL_IN_TAGS = "<function="
_CHAT_OPTIONS = ("template", "template_kwargs", "reasoning", "reasoning_effort", "reasoning_budget")


@dataclass(frozen=True)
class Prompt:
    """A prompt's tokens, with what its template implies for the reply."""

    tokens: list[int]
    is_chat: bool = False  # If so, think tags set the thinking apart from the answer.
    starts_thinking: bool = False
    may_think: bool = False
    has_guided_thinking: bool = False  # True if the answer's grammar covers the thinking too.
    calls_in_tags: bool = False  # True if the template teaches tool calls in tags, and not in JSON.
    begun_message: Json = field(default_factory=dict)  # The assistant's turn that is continued.
    shared_ends: tuple[int, ...] = ()  # Lengths of prefixes that later prompts are likely to share.
    last_turn_end: int = 0


def _template_source(request: Request, tokenizer: Tokenizer) -> str | None:
    return tokenizer.chat_template if request.template is None else request.template


def _escaped(request: Request, tokenizer: Tokenizer) -> Request:
    """Returns the request with its texts checked and escaped.

    No text may hold control tokens, and only the system and the assistant may use tags such as
    <think>.
    """
    if request.messages or request.tools or request.template_kwargs:
        from bonsai_run.text import messages

        variables = messages.escaped_variables(request.template_kwargs or {}, tokenizer)
        reasoning = request.reasoning
        if reasoning is None:
            reasoning = variables.get("enable_thinking")
        request = request.changed(
            messages=messages.escaped_messages(request.messages, tokenizer),
            tools=messages.escaped_tools(request.tools, tokenizer),
            template_kwargs=variables,
            reasoning=reasoning,
        )

    def escape(text: str, what: str, tags: bool) -> str:
        return tokenizer.escape(check_text(text, what), tags)

    return request.changed(
        prompt=escape(str(request.prompt), "the prompt", tags=True),
        system=request.system and escape(request.system, "the system prompt", tags=False),
        documents=[escape(text, "a document", tags=True) for text in request.documents],
    )


def _check_template_obeys(source: str, request: Request, rendered: str) -> None:
    """Reports the request's options that this template has no use for."""
    if request.tools and request.tool_choice != "none" and "tools" not in source:
        raise BonsaiError(
            "this chat template cannot show the model any tools; use another `template`"
        )
    if request.reasoning_effort and "reasoning_effort" not in source:
        request.report_ignored("reasoning_effort", "this chat template has no `reasoning_effort`")
    for name in request.template_kwargs or ():
        if name not in source and name != "enable_thinking":
            request.report_ignored("template_kwargs", f"this chat template does not use {name!r}")
    if request.reasoning and rendered.rstrip().endswith(END_THINK):
        request.report_ignored("reasoning", "this chat template always turns thinking off")


def _with_nearest_effort(request: Request, source: str) -> Request:
    """Replaces a standard level of effort by the template's nearest, or else by plain thinking."""
    if request.reasoning_effort not in _EFFORTS:
        return request
    if "reasoning_effort" not in source:
        reasoning = request.reasoning is not False
        return request.changed(reasoning_effort=None, reasoning=reasoning)
    wanted = _EFFORTS.index(request.reasoning_effort)
    known = [rank for rank, level in enumerate(_EFFORTS) if re.search(f"['\"]{level}['\"]", source)]
    if len(known) < 2:  # The template passes the level on, and at most names a default.
        return request
    nearest = min(known, key=lambda rank: (abs(rank - wanted), -rank))
    return request.changed(reasoning_effort=_EFFORTS[nearest])


def _teaches_calls_in_tags(request: Request, rendered: str) -> bool:
    """Returns whether the template itself wrote such a call, beside any in the user's texts."""
    if not request.tools:
        return False
    texts = str(
        [request.prompt, request.system, request.documents, request.messages, request.tools]
    )
    return rendered.count(_CALL_IN_TAGS) > texts.count(_CALL_IN_TAGS)


def _split_begun_message(request: Request) -> tuple[Request, Json]:
    """Finds a last message of the assistant's, which the answer is to continue.

    Returns the request with that message normalised, and the message. An empty one is dropped.
    """
    if request.prompt or request.messages[-1].get("role") != "assistant":
        return request, {}
    from bonsai_run.text.messages import normalise_message

    *earlier, last = request.messages
    last = normalise_message(last, f"message {len(request.messages)}")
    content = last["content"]
    if content.startswith(THINK) and END_THINK not in content:
        last |= {"content": "", "reasoning_content": content.removeprefix(THINK).lstrip()}
    if "tool_calls" in last:
        raise UsageError("the last message has tool calls; add their results")
    if last["content"] and request.is_constrained:
        raise UsageError("an answer that is continued cannot be constrained")
    if last["content"] or last.get("reasoning_content"):
        return request.changed(messages=[*earlier, last]), last
    if not earlier:
        raise UsageError("the prompt is empty")
    return request.changed(messages=earlier), {}


def _turn_starts(tokens: list[int], tokenizer: Tokenizer) -> list[int]:
    new_turn = tokenizer.special.get(NEW_TURN)
    return [index for index, token in enumerate(tokens) if token == new_turn]


def _encode_text(text: str, request: Request, tokenizer: Tokenizer, context: int) -> Prompt:
    nfc = not request.raw
    tokens = tokenizer.encode(text, nfc, context)
    turn_starts = _turn_starts(tokens, tokenizer)
    shared_ends = []
    if len(turn_starts) > 2:  # A turn comes before the question, such as a system prompt.
        shared_ends.append(turn_starts[1])
    documents = documents_text(request).lstrip()
    if request.documents and documents in text:
        after_documents = text[text.index(documents) + len(documents) :]
        shared_ends.append(len(tokens) - len(tokenizer.encode(after_documents, nfc)))
    last_turn_end = turn_starts[-1] if len(turn_starts) > 1 else len(tokens) - 1
    return Prompt(tokens, shared_ends=tuple(shared_ends), last_turn_end=last_turn_end)


def _count_lasting_turns(renderer: Renderer, turns: list[Json], rendered: str) -> int:
    """Returns how many turns begin in the part of the prompt that the next turn will not change.

    Templates drop the thinking of earlier turns, so the next turn may change text far back.
    """
    has_reply = turns[-1]["role"] == "assistant"
    next_turns = [_NEXT_QUESTION] if has_reply else [_NEXT_REPLY, _NEXT_QUESTION]
    with suppress(BonsaiError):
        later = renderer.render_all(turns + next_turns)
        return os.path.commonprefix([rendered, later]).count(NEW_TURN)  # noqa: RUF071
    return 0


def _encode_chat(request: Request, tokenizer: Tokenizer, context: int, instruction: str) -> Prompt:
    source = _template_source(request, tokenizer)
    if source is None:
        raise BonsaiError("the model has no chat template; use `template` or `raw`")
    request, begun_message = _split_begun_message(request)
    request = _with_nearest_effort(_escaped(request, tokenizer), source)
    renderer = Renderer(source, request, tokenizer)
    rendered = renderer.render_all(turns_of(request, tokenizer.escape(instruction, tags=True)))
    _check_template_obeys(source, request, rendered)
    prompt = _encode_text(rendered, request, tokenizer, context)
    if not prompt.tokens:
        raise BonsaiError("the chat template produced no text; check `template`")

    shared_ends = prompt.shared_ends
    if request.messages and NEW_TURN in tokenizer.special:
        count = _count_lasting_turns(renderer, turns_of(request), rendered)
        lasting_starts = _turn_starts(prompt.tokens, tokenizer)[:count]
        shared_ends += tuple(lasting_starts[-1:])

    if begun_message:
        starts_thinking = may_think = not begun_message["content"]
    else:
        starts_thinking = rendered.rstrip().endswith(THINK)
        may_think = request.reasoning is not False and not rendered.rstrip().endswith(END_THINK)
    has_think_tags = THINK in tokenizer.special and END_THINK in tokenizer.special
    return replace(
        prompt,
        is_chat=True,
        starts_thinking=has_think_tags and starts_thinking,
        may_think=has_think_tags and may_think,
        calls_in_tags=_teaches_calls_in_tags(request, rendered),
        begun_message=begun_message,
        shared_ends=shared_ends,
    )


def _encode_raw(request: Request, tokenizer: Tokenizer, context: int) -> Prompt:
    if request.system or request.messages or request.tools:
        raise UsageError(
            "a system prompt, messages and tools need the chat template, "
            "so the prompt cannot be raw"
        )
    for name in _CHAT_OPTIONS:
        if getattr(request, name) not in (None, {}):
            cause = "a raw prompt uses no template and sets no thinking apart"
            request.report_ignored(name, f"{cause}, so `{name}` is ignored")
    if isinstance(request.prompt, str):
        text = documents_text(request) + request.prompt
        check_text(tokenizer.unescaped(text) if request.has_escaped_prompt else text, "the prompt")
        return _encode_text(text, request, tokenizer, context)
    if request.documents:
        raise UsageError("documents need a prompt that is text, not token ids")
    if min(request.prompt) < 0 or max(request.prompt) >= tokenizer.vocabulary:
        raise UsageError(f"token ids must be from 0 to {tokenizer.vocabulary - 1}")
    return Prompt(request.prompt, last_turn_end=len(request.prompt) - 1)


def check_template(request: Request, tokenizer: Tokenizer) -> None:
    """Refuses a chat template that cannot be compiled."""
    source = _template_source(request, tokenizer)
    if source and not request.is_raw:
        compile_template(source)


def encode_prompt(
    request: Request, tokenizer: Tokenizer, context: int, instruction: str = ""
) -> Prompt:
    """Returns a request's prompt. In a chat, `instruction` is shown before the last question.

    A text with far more tokens than `context` is refused before all of it has been tokenised.
    """
    if not request.prompt and not request.messages:
        raise UsageError("the prompt is empty")
    if sum(map(len, request.documents)) > MAX_CHARACTERS:
        raise BonsaiError(
            f"the documents are over the limit of {MAX_CHARACTERS:,} characters; split them"
        )
    if request.is_raw:
        return _encode_raw(request, tokenizer, context)
    return _encode_chat(request, tokenizer, context, instruction)
