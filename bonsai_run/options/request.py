"""All that one answer depends on, whether it comes from Python, the command line or a batch's line."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from bonsai_run.errors import Json, check_text, require, warn
from bonsai_run.options import kinds
from bonsai_run.options.declare import Declared, Group, option, options_of
from bonsai_run.options.kinds import (
    CALLBACK,
    FLAG,
    JSON,
    OBJECT,
    OBJECTS,
    PROMPT,
    SOURCE,
    SWITCH,
    TEXT,
    TEXTS,
    one_of,
    whole,
)
from bonsai_run.options.sampling import GREEDY, MAX_LOGPROBS, SAMPLING, Sampling

CONSTRAINTS = ("json_schema", "grammar", "choices")
DEFAULT_TOKENS = 16384
_NO_LIMIT = 1 << 30
_AUTO_TEMPERATURE = 0.7
_prompt, _length, _shape = (partial(option, group=group) for group in (Group.PROMPT, Group.LENGTH, Group.SHAPE))


@dataclass(frozen=True)
class Request(Declared):
    """`docs/python.md` describes the options."""

    prompt: str | list[int] = _prompt("", PROMPT)
    documents: Sequence[str] = _prompt((), TEXTS, "", "Goes before the prompt. Repeatable.", from_file="--doc")
    system: str | None = _prompt(
        None, TEXT, "-sys --system-prompt", "Instructions before the prompt.", from_file="-sysf --system-prompt-file"
    )
    messages: Sequence[Json] = _prompt((), OBJECTS, "", "Earlier turns, as OpenAI's JSON.", from_file="--messages")
    tools: Sequence[Json] = _prompt((), OBJECTS, "", "That the model may call. None is run.", from_file="--tools")
    tool_choice: str | Json = _prompt("auto", kinds.TOOL_CHOICE, "--tool-choice", "auto, none, required or a tool.")
    parallel_tool_calls: bool | None = _prompt(None, FLAG)
    template: str | None = _prompt(None, SOURCE, "", "A Jinja chat template.", from_file="--chat-template-file")
    template_kwargs: Json | None = _prompt(
        None, OBJECT, "--chat-template-kwargs", "Variables for the template.", keys=("chat_template_kwargs",)
    )
    raw: bool = _prompt(False, FLAG, "--raw -no-cnv --no-conversation", "No template; control tokens are parsed.")

    max_tokens: int | None = _length(
        None,
        whole(-1),
        "-n --predict --n-predict",
        f"Default: {DEFAULT_TOKENS}. -1: no limit.",
        keys=("max_completion_tokens", "n_predict"),
    )
    stop: Sequence[str] = _length((), TEXTS, "--stop -r --reverse-prompt", "End the answer before this. Repeatable.")
    ignore_eos: bool = _length(False, FLAG, "--ignore-eos", "Go on past stop tokens.")
    reasoning: bool | None = _length(None, SWITCH, "--reasoning -rea", "auto follows the template.")
    reasoning_effort: str | None = _length(None, TEXT, "--reasoning-effort", "For templates that have it.")
    reasoning_budget: int | None = _length(None, whole(0), "--reasoning-budget", "Tokens of thinking.", also=(-1,))
    reasoning_format: str = _length(
        "auto", one_of("none", "deepseek", "auto"), "--reasoning-format", "none leaves the thinking in the answer."
    )

    json_schema: Any = _shape(
        None, JSON, "-j --json-schema", "The answer is JSON that fits.", from_file="-jf --json-schema-file"
    )
    grammar: str | None = _shape(
        None, TEXT, "--grammar", "The answer fits this.", metavar="GBNF", from_file="--grammar-file"
    )
    choices: Sequence[str] | None = _shape(None, TEXTS, "--choice", "The answer is one of these. Repeatable.")
    logprobs: int | None = _shape(
        None, whole(0, MAX_LOGPROBS), "--logprobs", "With --json: the N likeliest tokens.", keys=("n_probs",)
    )

    sampling: Sampling = option(GREEDY, SAMPLING)
    on_reasoning: Callable[[str], None] | None = option(None, CALLBACK)
    on_logits: Callable[[Any], None] | None = option(None, CALLBACK)
    own_keys: Sequence[str] = option((), TEXTS)  # the options that a batch's line gave

    def __post_init__(self) -> None:
        super().__post_init__()
        check_text(self.reasoning_effort or "", "`reasoning_effort`")
        for text in self.choices or ():
            check_text(text, "a choice")
        constraints = sum(getattr(self, name) is not None for name in CONSTRAINTS)
        require(
            (all(self.stop), "`stop` needs some text"),
            (self.choices is None or (self.choices and all(self.choices)), "`choices` needs some text"),
            (constraints < 2, "give one of `json_schema`, `grammar` and `choices`"),
            (not (self.is_constrained and self.ignore_eos), "a constrained answer must end; drop `ignore_eos`"),
        )

    def ignore(self, message: str, name: str) -> None:
        """An option that cannot be obeyed fails a line that asked for it itself."""
        require((name not in self.own_keys, message))
        warn(message)

    @property
    def has_shape(self) -> bool:
        return any(getattr(self, name) is not None for name in CONSTRAINTS)

    @property
    def chosen_tool(self) -> str | None:
        return self.tool_choice["name"] if isinstance(self.tool_choice, dict) else None

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def is_constrained(self) -> bool:
        return self.has_shape or self.must_call

    @property
    def is_raw(self) -> bool:
        return self.raw or not isinstance(self.prompt, str)

    @property
    def shows_thinking(self) -> bool:
        """Whether it stays in the answer. A constrained answer has no room for it."""
        return self.reasoning_format == "none" and not self.is_constrained


OPTIONS = options_of(Request, Sampling)


def token_limit(max_tokens: int | None) -> int:
    """The count that the option stands for."""
    return DEFAULT_TOKENS if max_tokens is None else _NO_LIMIT if max_tokens < 0 else max_tokens


def make_sampling(keywords: Json, metadata: Mapping[str, Any]) -> Sampling:
    """From checked keywords. The rest comes from a `sampling` among them, or else the file's advice and a new seed."""

    def advice(key: str, kind: type, most: float) -> Any:
        value: Any = metadata.get(f"general.sampling.{key}")
        return value if isinstance(value, kind) and 0 <= value <= most else None  # type: ignore[operator]

    own = {name: keywords[name] for name in options_of(Sampling) if name in keywords}
    if own.get("temperature") == "auto":
        own["temperature"] = _AUTO_TEMPERATURE if (advised := advice("temp", float, 100)) is None else advised
    if own.get("seed", 0 if "sampling" in keywords else -1) == -1:
        own["seed"] = int.from_bytes(os.urandom(4))
    base: Sampling = keywords.get("sampling") or Sampling(
        top_k=advice("top_k", int, 1 << 30), top_p=advice("top_p", float, 1), min_p=advice("min_p", float, 1)
    )
    return replace(base, **own)


def make_request(keywords: Json, metadata: Mapping[str, Any]) -> Request:
    """From checked keywords, for a model with that metadata."""
    own = {name: value for name, value in keywords.items() if name in options_of(Request)}
    if isinstance(prompt := own.get("prompt"), list) and prompt and isinstance(prompt[0], dict):
        own |= {"prompt": "", "messages": prompt}
    if own.get("reasoning_budget") == -1:
        del own["reasoning_budget"]
    own["sampling"] = make_sampling(keywords, metadata)
    return Request(**own)
