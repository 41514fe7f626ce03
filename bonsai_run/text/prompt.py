"""From what a user asks to tokens, with the places where the next prompt is likely to differ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bonsai_run.errors import MAX_CHARACTERS, BonsaiError, Json, UsageError, Warn, check_text
from bonsai_run.text.template import render_template
from bonsai_run.text.tokenizer import Tokenizer

THINK, END_THINK, NEW_TURN = "<think>", "</think>", "<|im_start|>"
BLANK_LINE = "\n\n"
CLOSE_THINKING = f"\n{END_THINK}{BLANK_LINE}"


@dataclass(frozen=True)
class Chat:
    """What the model is to continue. `template` None is the model's own, and `reasoning` None follows it."""

    prompt: str | list[int] = ""  # as text, a last user turn
    system: str | None = None
    template: str | None = None
    reasoning: bool | None = None
    reasoning_effort: str | None = None
    raw: bool = False
    documents: Sequence[str] = ()
    messages: Sequence[Json] = ()
    tools: Sequence[Json] = ()
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_raw(self) -> bool:
        return self.raw or not isinstance(self.prompt, str)

    @property
    def preface(self) -> str:
        return "".join(document + BLANK_LINE for document in self.documents)


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    is_chat: bool = False  # whether think tags separate thinking from the answer
    starts_thinking: bool = False
    may_think: bool = False
    shared_ends: tuple[int, ...] = ()  # counts of tokens up to the end of the system prompt, and of the documents
    last_turn_end: int = 0


def opens_thinking(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


def _turns(chat: Chat) -> list[Json]:
    turns = list(chat.messages)
    if chat.prompt:
        turns.append({"role": "user", "content": chat.prompt})
    if chat.system and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": chat.system})
    if chat.documents:
        if not (users := [index for index, turn in enumerate(turns) if turn["role"] == "user"]):
            raise UsageError("documents go before a user's turn, and there is none")
        at = users[-1 if chat.prompt else 0]
        turns[at] = turns[at] | {"content": chat.preface + turns[at]["content"]}
    return turns


def render(source: str, chat: Chat) -> str:
    """The turns and the start of the reply."""
    options = {
        "enable_thinking": chat.reasoning,
        "reasoning_effort": chat.reasoning_effort,
        "tools": chat.tools or None,
    }
    given = {**chat.template_kwargs, **{k: v for k, v in options.items() if v is not None}}  # absent differs from None
    text = render_template(source, given | {"messages": _turns(chat), "add_generation_prompt": True})
    return text + CLOSE_THINKING if given.get("enable_thinking") is False and opens_thinking(text) else text


def _shielded(chat: Chat, tokenizer: Tokenizer, warn: Warn) -> Chat:
    """Only the system and the assistant may use tags such as <think>, and nobody control tokens."""
    if chat.messages or chat.tools or chat.template_kwargs:
        from bonsai_run.text import messages as chat_messages

        variables = chat_messages.tidy_variables(chat.template_kwargs, tokenizer)
        chat = replace(
            chat,
            messages=chat_messages.tidy_messages(chat.messages, tokenizer, warn),
            tools=chat_messages.tidy_tools(chat.tools, tokenizer),
            template_kwargs=variables,
            reasoning=variables.get("enable_thinking") if chat.reasoning is None else chat.reasoning,
        )
    return replace(
        chat,
        prompt=tokenizer.shield(check_text(str(chat.prompt), "the prompt"), tags=True),
        system=chat.system and tokenizer.shield(check_text(chat.system, "the system prompt")),
        documents=[tokenizer.shield(check_text(text, "a document"), tags=True) for text in chat.documents],
    )


def _check_nothing_is_dropped(source: str, chat: Chat, text: str, warn: Warn) -> None:
    def drops(own: str, changed: Chat) -> bool:  # a template may change a text and still use it
        return own.strip() not in text and render(source, changed) == text

    if drops(str(chat.prompt), replace(chat, prompt=f"? {chat.prompt} ?")):
        raise BonsaiError("the chat template leaves out the prompt; it must use `messages`")
    if chat.messages and "messages" not in source:
        raise BonsaiError("the chat template leaves out the messages; it must use `messages`")
    if drops(chat.system or "", replace(chat, system=f"? {chat.system} ?")):
        warn("the system prompt is left out, by the chat template or for the messages' own")
    if chat.reasoning_effort and "reasoning_effort" not in source:
        warn("this chat template has no --reasoning-effort")
    variables = [*chat.template_kwargs, "tools"] if chat.tools else list(chat.template_kwargs)
    for name in variables:
        if name not in source and name != "enable_thinking":
            warn(f"this chat template does not use `{name}`")
    if chat.reasoning and text.rstrip().endswith(END_THINK):
        warn("this chat template always turns thinking off")


def _encode_text(text: str, chat: Chat, tokenizer: Tokenizer, most: int) -> Prompt:
    tokens = tokenizer.encode(text, composed=not chat.raw, most=most)
    new_turn = tokenizer.special.get(NEW_TURN)
    turns = [index for index, token in enumerate(tokens) if token == new_turn]
    ends = turns[1:-1][:1]
    if chat.documents and (at := text.find(preface := chat.preface.lstrip())) >= 0:
        ends.append(len(tokens) - len(tokenizer.encode(text[at + len(preface) :], composed=not chat.raw)))
    return Prompt(tokens, shared_ends=tuple(ends), last_turn_end=turns[-1] if turns[1:] else len(tokens) - 1)


def _encode_chat(chat: Chat, tokenizer: Tokenizer, most: int, warn: Warn) -> Prompt:
    if (source := tokenizer.chat_template if chat.template is None else chat.template) is None:
        raise BonsaiError("the model has no chat template; use --chat-template-file or --raw")
    text = render(source, chat := _shielded(chat, tokenizer, warn))
    _check_nothing_is_dropped(source, chat, text, warn)
    if not (prompt := _encode_text(text, chat, tokenizer, most)).tokens:
        raise BonsaiError("the chat template produced no text; check --chat-template-file")
    has_tags = THINK in tokenizer.special and END_THINK in tokenizer.special
    may_think = has_tags and chat.reasoning is not False and not text.rstrip().endswith(END_THINK)
    return replace(prompt, is_chat=True, starts_thinking=has_tags and opens_thinking(text), may_think=may_think)


def encode_prompt(chat: Chat, tokenizer: Tokenizer, most: int, warn: Warn) -> Prompt:
    """It may give up on a text of far more than `most` tokens."""
    if not chat.prompt and not chat.messages:
        raise UsageError("the prompt is empty")
    if sum(map(len, chat.documents)) > MAX_CHARACTERS:
        raise BonsaiError(f"the documents are over the limit of {MAX_CHARACTERS:,} characters; split them")
    if not chat.is_raw:
        return _encode_chat(chat, tokenizer, most, warn)
    if chat.system or chat.messages or chat.tools:
        raise UsageError("a system prompt, messages and tools need the chat template; drop --raw or --ids")
    if (chat.template, chat.reasoning, chat.reasoning_effort) != (None,) * 3 or chat.template_kwargs:
        warn("--raw and --ids use no template, so the options for it and for reasoning are ignored")
    if isinstance(chat.prompt, str):
        return _encode_text(check_text(chat.preface + chat.prompt, "the prompt"), chat, tokenizer, most)
    if chat.documents:
        raise UsageError("documents need a prompt that is text; drop --ids")
    if not 0 <= min(chat.prompt) <= max(chat.prompt) < tokenizer.vocabulary:
        raise UsageError(f"token ids must be from 0 to {tokenizer.vocabulary - 1}")
    return Prompt(chat.prompt, last_turn_end=len(chat.prompt) - 1)
