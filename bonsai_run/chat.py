"""Renders a chat template in a sandbox, as its authors' tools would."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bonsai_run.errors import BonsaiError

THINK, END_THINK = "<think>", "</think>"
CLOSE_THINKING = f"\n{END_THINK}\n\n"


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


def render(source: str, prompt: str, system: str | None, reasoning: bool | None, effort: str | None) -> str:
    """One user turn and the start of the reply. `reasoning` None follows the template."""
    turns = (("system", system), ("user", prompt))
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
