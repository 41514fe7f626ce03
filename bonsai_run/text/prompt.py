"""From what a user asks to tokens, with the places where the next prompt is likely to differ."""

from dataclasses import dataclass, replace

from bonsai_run.errors import MAX_CHARACTERS, BonsaiError, Json, UsageError, check_text, warn
from bonsai_run.request import Request
from bonsai_run.text.template import compile_template, render_template
from bonsai_run.text.tokenizer import Tokenizer

THINK, END_THINK, NEW_TURN = "<think>", "</think>", "<|im_start|>"
BLANK_LINE = "\n\n"
CLOSE_THINKING = f"\n{END_THINK}{BLANK_LINE}"


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    is_chat: bool = False  # whether think tags separate thinking from the answer
    starts_thinking: bool = False
    may_think: bool = False
    shared_ends: tuple[int, ...] = ()  # counts of tokens up to the end of the system prompt, and of the documents
    last_turn_end: int = 0


def _preface(request: Request) -> str:
    return "".join(document + BLANK_LINE for document in request.documents)


def _turns(request: Request) -> list[Json]:
    turns = list(request.messages)
    if request.prompt:
        turns.append({"role": "user", "content": request.prompt})
    if request.system and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": request.system})
    if request.documents:
        if not (users := [index for index, turn in enumerate(turns) if turn["role"] == "user"]):
            raise UsageError("documents go before a user's turn, and there is none")
        at = users[-1 if request.prompt else 0]
        turns[at] = turns[at] | {"content": _preface(request) + turns[at]["content"]}
    return turns


def render(source: str, request: Request) -> str:
    """The turns and the start of the reply."""
    given = {"enable_thinking": request.reasoning, "reasoning_effort": request.reasoning_effort, "tools": request.tools}
    # To a template, an absent variable differs from None.
    given = (request.template_kwargs or {}) | {name: own for name, own in given.items() if own not in (None, (), [])}
    text = render_template(source, given | {"messages": _turns(request), "add_generation_prompt": True})
    return text + CLOSE_THINKING if given.get("enable_thinking") is False and text.rstrip().endswith(THINK) else text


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


def _check_nothing_is_dropped(source: str, request: Request, text: str) -> None:
    def drops(own: str, changed: Request) -> bool:  # a template may change a text and still use it
        return own.strip() not in text and render(source, changed) == text

    if drops(str(request.prompt), replace(request, prompt=f"? {request.prompt} ?")):
        raise BonsaiError("the chat template leaves out the prompt; it must loop over its messages")
    if request.messages and "messages" not in source:
        raise BonsaiError("the chat template leaves out the messages; it must loop over its messages")
    if drops(request.system or "", replace(request, system=f"? {request.system} ?")):
        warn("the system prompt is left out, by the chat template or for the messages' own")
    if request.reasoning_effort and "reasoning_effort" not in source:
        warn("this chat template has no `reasoning_effort`")
    variables = [*(request.template_kwargs or ()), *(["tools"] if request.tools else ())]
    for name in variables:
        if name not in source and name != "enable_thinking":
            warn(f"this chat template does not use {name!r}")
    if request.reasoning and text.rstrip().endswith(END_THINK):
        warn("this chat template always turns thinking off")


def _encode_text(text: str, request: Request, tokenizer: Tokenizer, most: int) -> Prompt:
    tokens = tokenizer.encode(text, composed=not request.raw, most=most)
    new_turn = tokenizer.special.get(NEW_TURN)
    turns = [index for index, token in enumerate(tokens) if token == new_turn]
    ends = turns[1:-1][:1]
    if request.documents and (at := text.find(preface := _preface(request).lstrip())) >= 0:
        ends.append(len(tokens) - len(tokenizer.encode(text[at + len(preface) :], composed=not request.raw)))
    return Prompt(tokens, shared_ends=tuple(ends), last_turn_end=turns[-1] if turns[1:] else len(tokens) - 1)


def _encode_chat(request: Request, tokenizer: Tokenizer, most: int) -> Prompt:
    if (source := tokenizer.chat_template if request.template is None else request.template) is None:
        raise BonsaiError("the model has no chat template; use `template` or `raw`")
    text = render(source, request := _shielded(request, tokenizer))
    _check_nothing_is_dropped(source, request, text)
    if not (prompt := _encode_text(text, request, tokenizer, most)).tokens:
        raise BonsaiError("the chat template produced no text; check `template`")
    has_tags = THINK in tokenizer.special and END_THINK in tokenizer.special
    may_think = has_tags and request.reasoning is not False and not text.rstrip().endswith(END_THINK)
    return replace(
        prompt, is_chat=True, starts_thinking=has_tags and text.rstrip().endswith(THINK), may_think=may_think
    )


def check_template(request: Request, tokenizer: Tokenizer) -> None:
    """Refuses one that cannot be compiled."""
    if not request.is_raw and (source := tokenizer.chat_template if request.template is None else request.template):
        compile_template(source)


def encode_prompt(request: Request, tokenizer: Tokenizer, most: int) -> Prompt:
    """It may give up on a text of far more than `most` tokens."""
    if not request.prompt and not request.messages:
        raise UsageError("the prompt is empty")
    if sum(map(len, request.documents)) > MAX_CHARACTERS:
        raise BonsaiError(f"the documents are over the limit of {MAX_CHARACTERS:,} characters; split them")
    if not request.is_raw:
        return _encode_chat(request, tokenizer, most)
    if request.system or request.messages or request.tools:
        raise UsageError("a system prompt, messages and tools need the chat template, so the prompt cannot be raw")
    if (request.template, request.reasoning, request.reasoning_effort) != (None,) * 3 or request.template_kwargs:
        warn("a raw prompt and token ids use no template, so the options for it and for reasoning are ignored")
    if isinstance(request.prompt, str):
        return _encode_text(check_text(_preface(request) + request.prompt, "the prompt"), request, tokenizer, most)
    if request.documents:
        raise UsageError("documents need a prompt that is text, not token ids")
    if not 0 <= min(request.prompt) <= max(request.prompt) < tokenizer.vocabulary:
        raise UsageError(f"token ids must be from 0 to {tokenizer.vocabulary - 1}")
    return Prompt(request.prompt, last_turn_end=len(request.prompt) - 1)
