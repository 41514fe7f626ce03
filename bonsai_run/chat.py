"""From a user's turn to tokens: renders a chat template in a sandbox, as its authors' tools would."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bonsai_run.errors import BonsaiError, UsageError, check_text
from bonsai_run.tokenizer import Tokenizer

THINK, END_THINK = "<think>", "</think>"
CLOSE_THINKING = f"\n{END_THINK}\n\n"


@dataclass(frozen=True)
class Chat:
    """One user turn. `template` None is the model's own, and `reasoning` None follows it."""

    text: str = ""
    system: str | None = None
    template: str | None = None
    reasoning: bool | None = None
    reasoning_effort: str | None = None


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    is_chat: bool = False  # whether think tags separate thinking from the answer
    starts_thinking: bool = False


def _refuse(message: str) -> NoReturn:
    raise BonsaiError(f"the chat template refuses this request: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


@lru_cache(1)
def _compile(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(source, helpers)


def opens_thinking(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


def render(source: str, chat: Chat) -> str:
    """The turn and the start of the reply."""
    turns = (("system", chat.system or None), ("user", chat.text))
    reasoning, effort = chat.reasoning, chat.reasoning_effort
    messages = [{"role": role, "content": text} for role, text in turns if text is not None]
    # Templates tell an absent option from None.
    options = {k: v for k, v in (("enable_thinking", reasoning), ("reasoning_effort", effort)) if v is not None}
    try:
        text = _compile(source).render(messages=messages, add_generation_prompt=True, **options)
    except BonsaiError:
        raise
    except Exception as error:  # a template is a program, and can raise anything
        raise BonsaiError(f"the chat template failed ({error}); use --chat-template-file or --raw") from error
    return text + CLOSE_THINKING if reasoning is False and opens_thinking(text) else text


def _encode_chat(chat: Chat, tokenizer: Tokenizer, warn: Callable[[str], None]) -> Prompt:
    if (source := tokenizer.chat_template if chat.template is None else chat.template) is None:
        raise BonsaiError("the model has no chat template; use --chat-template-file or --raw")
    system = chat.system and tokenizer.shield(check_text(chat.system, "the system prompt"))
    text = render(source, replace(chat, text=tokenizer.shield(check_text(chat.text, "the prompt")), system=system))
    if chat.reasoning_effort and "reasoning_effort" not in source:
        warn("this chat template has no --reasoning-effort")
    if chat.reasoning and text.rstrip().endswith(END_THINK):
        warn("this chat template always turns thinking off")
    if not (tokens := tokenizer.encode(text)):
        raise BonsaiError("the chat template produced no text; check --chat-template-file")
    return Prompt(tokens, True, opens_thinking(text) and END_THINK in tokenizer.special)


def encode_prompt(prompt: Chat | str | list[int], tokenizer: Tokenizer, warn: Callable[[str], None]) -> Prompt:
    if not (prompt.text if isinstance(prompt, Chat) else prompt):
        raise UsageError("the prompt is empty")
    if isinstance(prompt, Chat):
        return _encode_chat(prompt, tokenizer, warn)
    if isinstance(prompt, str):
        return Prompt(tokenizer.encode(check_text(prompt, "the prompt")))
    if not 0 <= min(prompt) <= max(prompt) < tokenizer.vocabulary:
        raise UsageError(f"token ids must be from 0 to {tokenizer.vocabulary - 1}")
    return Prompt(prompt)


def as_prompt(chat: Chat, source: str | list[int], raw: bool) -> Chat | str | list[int]:
    """`source` as the text of `chat`, unless it is ids or `raw`."""
    if isinstance(source, str) and not raw:
        return replace(chat, text=source)
    if chat.system:
        raise UsageError("a system prompt needs the chat template; drop --raw or --ids")
    return source
