"""From what a user asks to tokens, with the places where the next prompt is likely to differ."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace

from bonsai_run.errors import MAX_CHARACTERS, BonsaiError, Json, UsageError, check, check_text, require
from bonsai_run.options.request import Request
from bonsai_run.text.template import compile_template
from bonsai_run.text.tokenizer import END_THINK, NEW_TURN, THINK, Tokenizer
from bonsai_run.text.turns import Renderer, preface, turns_of

_NEXT_TURNS = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Next."}]


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    is_chat: bool = False  # whether think tags separate thinking from the answer
    starts_thinking: bool = False
    may_think: bool = False
    calls_in_tags: bool = False  # which the template teaches, rather than JSON
    begun: Json = field(default_factory=dict)  # the assistant's message that the answer continues
    shared_ends: tuple[int, ...] = ()  # counts of tokens that later prompts are likely to share
    last_turn_end: int = 0


def _shielded(request: Request, tokenizer: Tokenizer) -> Request:
    """Only the system and the assistant may use tags such as <think>, and nobody control tokens."""
    if request.messages or request.tools or request.template_kwargs:
        from bonsai_run.text import messages

        variables = messages.tidy_variables(request.template_kwargs or {}, tokenizer)
        request = replace(
            request,
            messages=messages.tidy_messages(request.messages, tokenizer),
            tools=messages.tidy_tools(request.tools, tokenizer),
            template_kwargs=variables,
            reasoning=variables.get("enable_thinking") if request.reasoning is None else request.reasoning,
        )
    return replace(
        request,
        prompt=tokenizer.shield(check_text(str(request.prompt), "the prompt"), tags=True),
        system=request.system and tokenizer.shield(check_text(request.system, "the system prompt")),
        documents=[tokenizer.shield(check_text(text, "a document"), tags=True) for text in request.documents],
    )


def _check_options(source: str, request: Request, text: str) -> None:
    uses_tools = "tools" in source or not request.tools or request.tool_choice == "none"
    check((uses_tools, "this chat template cannot show the model any tools; use another `template`"))
    if request.reasoning_effort and "reasoning_effort" not in source:
        request.ignore("this chat template has no `reasoning_effort`", "reasoning_effort")
    for name in request.template_kwargs or ():
        if name not in source and name != "enable_thinking":
            request.ignore(f"this chat template does not use {name!r}", "template_kwargs")
    if request.reasoning and text.rstrip().endswith(END_THINK):
        request.ignore("this chat template always turns thinking off", "reasoning")


def _begun(request: Request) -> Json:
    """A last message of the assistant's, which the answer continues."""
    if request.prompt or request.messages[-1].get("role") != "assistant":
        return {}
    from bonsai_run.text.messages import tidy_message

    last = tidy_message(request.messages[-1], f"message {len(request.messages)}")
    if last["content"].startswith(THINK) and END_THINK not in last["content"]:
        last |= {"content": "", "reasoning_content": last["content"].removeprefix(THINK).lstrip()}
    require(
        ("tool_calls" not in last, "the last message has tool calls; add their results"),
        (not (last["content"] and request.is_constrained), "an answer that is continued cannot be constrained"),
    )
    return last


def _encode_text(text: str, request: Request, tokenizer: Tokenizer, most: int) -> Prompt:
    tokens = tokenizer.encode(text, composed=not request.raw, most=most)
    new_turn = tokenizer.special.get(NEW_TURN)
    turns = [index for index, token in enumerate(tokens) if token == new_turn]
    ends = turns[1:-1][:1]
    if request.documents and (at := text.find(shared := preface(request).lstrip())) >= 0:
        ends.append(len(tokens) - len(tokenizer.encode(text[at + len(shared) :], composed=not request.raw)))
    return Prompt(tokens, shared_ends=tuple(ends), last_turn_end=turns[-1] if turns[1:] else len(tokens) - 1)


def _end_of_what_stays(renderer: Renderer, turns: list[Json], text: str, tokens: list[int], new_turn: int) -> list[int]:
    """Templates drop the thinking of earlier turns, so the user's next turn may change this prompt far back."""
    with suppress(BonsaiError):
        later = renderer.fit(turns + _NEXT_TURNS[turns[-1]["role"] == "assistant" :])
        count = os.path.commonprefix([text, later]).count(NEW_TURN)  # noqa: RUF071
        return [index for index, token in enumerate(tokens) if token == new_turn][:count][-1:]
    return []


def _encode_chat(request: Request, tokenizer: Tokenizer, most: int, instruction: str) -> Prompt:
    if (source := tokenizer.chat_template if request.template is None else request.template) is None:
        raise BonsaiError("the model has no chat template; use `template` or `raw`")
    if begun := _begun(request):
        begun = begun if begun["content"] or begun.get("reasoning_content") else {}
        request = replace(request, messages=[*request.messages[:-1], begun] if begun else request.messages[:-1])
        require((request.messages, "the prompt is empty"))
    renderer = Renderer(source, request := _shielded(request, tokenizer), tokenizer)
    text = renderer.fit(turns_of(request, tokenizer.shield(instruction, tags=True)))
    _check_options(source, request, text)
    if not (prompt := _encode_text(text, request, tokenizer, most)).tokens:
        raise BonsaiError("the chat template produced no text; check `template`")
    if request.messages and NEW_TURN in tokenizer.special:
        stays = _end_of_what_stays(renderer, turns_of(request), text, prompt.tokens, tokenizer.special[NEW_TURN])
        prompt = replace(prompt, shared_ends=(*prompt.shared_ends, *stays))
    has_tags = THINK in tokenizer.special and END_THINK in tokenizer.special
    may_think = request.reasoning is not False and not text.rstrip().endswith(END_THINK)
    is_thinking = text.rstrip().endswith(THINK)
    if begun:
        may_think = is_thinking = not begun["content"]
    prompt = replace(prompt, starts_thinking=has_tags and is_thinking, may_think=has_tags and may_think)
    return replace(prompt, is_chat=True, calls_in_tags="<function=" in source, begun=begun)


def check_template(request: Request, tokenizer: Tokenizer) -> None:
    """Refuses one that cannot be compiled."""
    if not request.is_raw and (source := tokenizer.chat_template if request.template is None else request.template):
        compile_template(source)


def encode_prompt(request: Request, tokenizer: Tokenizer, most: int, instruction: str = "") -> Prompt:
    """A chat shows `instruction` to the model. It may give up on a text of far more than `most` tokens."""
    if not request.prompt and not request.messages:
        raise UsageError("the prompt is empty")
    if sum(map(len, request.documents)) > MAX_CHARACTERS:
        raise BonsaiError(f"the documents are over the limit of {MAX_CHARACTERS:,} characters; split them")
    if not request.is_raw:
        return _encode_chat(request, tokenizer, most, instruction)
    if request.system or request.messages or request.tools:
        raise UsageError("a system prompt, messages and tools need the chat template, so the prompt cannot be raw")
    for name in ("template", "template_kwargs", "reasoning", "reasoning_effort", "reasoning_budget"):
        if getattr(request, name) not in (None, {}):
            request.ignore(f"a raw prompt uses no template and sets no thinking apart, so `{name}` is ignored", name)
    if isinstance(request.prompt, str):
        return _encode_text(check_text(preface(request) + request.prompt, "the prompt"), request, tokenizer, most)
    if request.documents:
        raise UsageError("documents need a prompt that is text, not token ids")
    if not 0 <= min(request.prompt) <= max(request.prompt) < tokenizer.vocabulary:
        raise UsageError(f"token ids must be from 0 to {tokenizer.vocabulary - 1}")
    return Prompt(request.prompt, last_turn_end=len(request.prompt) - 1)
