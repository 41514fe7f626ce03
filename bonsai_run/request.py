"""All that one answer depends on, checked once, whether it comes from Python, the command line or a batch's line."""

import json
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any, Self

from bonsai_run.engine import LogitsSink, ignore
from bonsai_run.errors import Json, UsageError, Warn, check_text, whole
from bonsai_run.sampling import GREEDY, MAX_LOGPROBS, Sampling
from bonsai_run.text.prompt import Chat

_SWITCH = {"on": True, "off": False, "auto": None}
_LISTS = {"stop": str, "documents": str, "messages": dict, "tools": dict}
_NO_CONSTRAINT: Json = {"json_schema": None, "grammar": None, "choices": None}
_LINE_SAMPLING = {
    "temperature": (int, float),
    "top_k": (int,),
    "top_p": (int, float),
    "min_p": (int, float),
    "seed": (int,),
}
_LINE_KEYS = (
    "prompt",
    "system",
    "messages",
    "tools",
    "max_tokens",
    "stop",
    "reasoning",
    "json_schema",
    "choices",
    "logprobs",
)


def random_seed() -> int:
    return int.from_bytes(os.urandom(4))


def _items(value: Any, kind: type, name: str) -> tuple[Any, ...]:
    """One text stands for a list of it."""
    if value is None:
        return ()
    is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    items = tuple(value) if is_list else (value,)
    if not all(isinstance(item, kind) for item in items) or (items and kind is dict and not is_list):
        raise UsageError(f"{name} must be a list of {'texts' if kind is str else 'objects'}")
    return items


def _is_count(value: Any, least: int, most: float = float("inf")) -> bool:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    return value is None or (is_whole and least <= value <= most)


def _split_prompt(prompt: Any) -> Json:
    if isinstance(prompt, str):
        return {}
    if isinstance(prompt, Iterable) and not isinstance(prompt, bytes | bytearray | Mapping):
        if (items := list(prompt)) and all(isinstance(item, dict) for item in items):
            return {"prompt": "", "messages": items}
        if all(hasattr(item, "__index__") for item in items):
            return {"prompt": list(map(operator.index, items))}
    raise UsageError(f"the prompt must be text, token ids or a list of messages, not this {type(prompt).__name__}")


@dataclass(frozen=True)
class Request(Chat):
    """`docs/python.md` describes the options."""

    max_tokens: int | None = None
    sampling: Sampling = GREEDY
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    reasoning_budget: int | None = None
    json_schema: Any = None
    grammar: str | None = None
    choices: Sequence[str] | None = None
    logprobs: int | None = None
    inline_reasoning: bool = False  # leaves the thinking in the answer
    on_reasoning: Callable[[str], None] = ignore
    on_logits: LogitsSink | None = None

    def _tidied(self) -> Json:
        """The one form of each option that may come in several."""
        tidied: Json = {name: _items(getattr(self, name), kind, name) for name, kind in _LISTS.items()}
        tidied["choices"] = None if self.choices is None else _items(self.choices, str, "choices")
        tidied["template_kwargs"] = self.template_kwargs or {}
        tidied["reasoning"] = _SWITCH.get(str(self.reasoning), self.reasoning)
        tidied["reasoning_budget"] = None if self.reasoning_budget == -1 else self.reasoning_budget
        return tidied | _split_prompt(self.prompt)

    def __post_init__(self) -> None:
        vars(self).update(self._tidied())  # it is frozen
        for name in ("system", "template", "reasoning_effort", "grammar"):
            if not isinstance(getattr(self, name), str | None):
                raise UsageError(f"{name} must be text")
        check_text(self.reasoning_effort or "", "--reasoning-effort")
        for text in self.choices or ():
            check_text(text, "a choice")
        for holds, rule in (
            (self.reasoning in (True, False, None), "reasoning must be true or false"),
            (all(self.stop), "--stop needs some text"),
            (_is_count(self.max_tokens, -1), "-n (max_tokens) must be a whole number, -1 or more"),
            (_is_count(self.reasoning_budget, 0), "--reasoning-budget must be 0 or more, or -1 for none"),
            (_is_count(self.logprobs, 0, MAX_LOGPROBS), f"--logprobs must be from 0 to {MAX_LOGPROBS}"),
            (isinstance(self.sampling, Sampling), "sampling must be a Sampling"),
            (isinstance(self.template_kwargs, Mapping), "--chat-template-kwargs must be a JSON object"),
            (self.choices is None or (self.choices and all(self.choices)), "--choice needs some text"),
            (self._constraints < 2, "give one of --json-schema, --grammar and --choice"),
            (not (self._constraints and self.ignore_eos), "a constrained answer must end; drop --ignore-eos"),
        ):
            if not holds:
                raise UsageError(rule)

    @property
    def _constraints(self) -> int:
        return sum(getattr(self, name) is not None for name in _NO_CONSTRAINT)

    @property
    def is_constrained(self) -> bool:
        return self._constraints > 0

    def with_line(self, line: Json, warn: Warn, known: Sequence[str] = _LINE_KEYS) -> Self:
        """With a line's own prompt and options. A null is as good as no key."""
        given = {key: whole(value) for key, value in line.items() if value is not None and key != "id"}
        for key in given:
            if key not in known and key not in _LINE_SAMPLING:
                warn(f"the key {json.dumps(str(key)[:40])} of a batch's line is ignored")
        own = {key: given[key] for key in known if key in given}
        if "prompt" not in own and "messages" not in own:
            raise UsageError('a line needs "prompt", which is text, or "messages"')
        draws = {key: given[key] for key in _LINE_SAMPLING if key in given}
        for key, value in draws.items():
            if type(value) not in _LINE_SAMPLING[key]:
                raise UsageError(f'"{key}" must be a {"number" if float in _LINE_SAMPLING[key] else "whole number"}')
        draws |= {"seed": random_seed()} if draws.get("seed") == -1 else {}
        request = replace(self, **(_NO_CONSTRAINT if own.keys() & _NO_CONSTRAINT else {}) | own)
        return replace(request, sampling=replace(request.sampling, **draws)) if draws else request


KEYWORDS = tuple(field.name for field in fields(Request))
