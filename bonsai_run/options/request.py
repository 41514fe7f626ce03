"""A request: all that one answer depends on, whether it comes from Python, argv or a batch."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from bonsai_run.errors import Json, UsageError, check_text, warn
from bonsai_run.options.declare import (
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
    TOOL_CHOICE,
    Declared,
    HelpGroup,
    instance_of,
    normalise_keywords,
    one_of,
    option,
    options_of,
    whole_number,
)
from bonsai_run.options.sampling import GREEDY, MAX_LOGPROBS, Sampling

CONSTRAINTS = ("json_schema", "grammar", "choices")
DEFAULT_TOKENS = 16384
MAX_SAMPLES = 1024
_NO_LIMIT = 1 << 30
_USUAL_TOKEN_BYTES = 4
_AUTO_TEMPERATURE = 0.7  # for a file that advises none
_SAMPLING_OPTIONS = options_of(Sampling)

_prompt_option = partial(option, group=HelpGroup.PROMPT)
_length_option = partial(option, group=HelpGroup.LENGTH)
_shape_option = partial(option, group=HelpGroup.SHAPE)


def _advice(metadata: Mapping[str, Any], key: str, expected_class: type, most: float) -> Any:
    """Returns a sampling value that the model's file advises, or None if it has no sound one."""
    value: Any = metadata.get(f"general.sampling.{key}")
    has_right_class = isinstance(value, expected_class)
    return value if has_right_class and 0 <= value <= most else None


@dataclass(frozen=True)
class Request(Declared):
    """The options of one answer, as `docs/python.md` describes them.

    Some defaults depend on the model's file, and the default seed is random. So a request records
    which options were `given`, and `with_model_defaults` fills in the others.
    """

    prompt: str | list[int] = _prompt_option("", PROMPT)
    documents: Sequence[str] = _prompt_option(
        (), TEXTS, help="Put this file before the prompt. Repeatable.", file_flags="--doc"
    )
    system: str | None = _prompt_option(
        None,
        TEXT,
        "-sys --system-prompt",
        "Give the model these instructions before the prompt.",
        file_flags="-sysf --system-prompt-file",
    )
    messages: Sequence[Json] = _prompt_option(
        (), OBJECTS, help="Read earlier turns from OpenAI-style JSON.", file_flags="--messages"
    )
    tools: Sequence[Json] = _prompt_option(
        (), OBJECTS, help="Let the model call these tools. None is ever run.", file_flags="--tools"
    )
    tool_choice: str | Json = _prompt_option(
        "auto",
        TOOL_CHOICE,
        "--tool-choice",
        "Say whether the model must call a tool: auto, none, required or a tool's name.",
    )
    parallel_tool_calls: bool | None = _prompt_option(None, FLAG)
    template: str | None = _prompt_option(
        None, SOURCE, help="Use this Jinja chat template.", file_flags="--chat-template-file"
    )
    template_kwargs: Json | None = _prompt_option(
        None,
        OBJECT,
        "--chat-template-kwargs",
        "Pass these variables to the chat template.",
    )
    raw: bool = _prompt_option(
        False,
        FLAG,
        "--raw -no-cnv --no-conversation",
        "Use no chat template, and parse control tokens in the prompt.",
    )

    max_tokens: int | None = _length_option(
        None,
        whole_number(-1),
        "-n --predict --n-predict",
        f"Generate at most N tokens. Default: {DEFAULT_TOKENS}. -1: no limit.",
    )
    stop: Sequence[str] = _length_option(
        (), TEXTS, "--stop -r --reverse-prompt", "End the answer before this text. Repeatable."
    )
    ignore_eos: bool = _length_option(False, FLAG, "--ignore-eos", "Go on past stop tokens.")
    reasoning: bool | None = _length_option(
        None, SWITCH, "--reasoning -rea", "Turn thinking on or off. auto follows the template."
    )
    reasoning_effort: str | None = _length_option(
        None, TEXT, "--reasoning-effort", "Pass this level of effort to the chat template."
    )
    reasoning_budget: int | None = _length_option(
        None,
        whole_number(0),
        "--reasoning-budget",
        "Close the thinking after N tokens.",
        special_values=(-1,),
    )
    reasoning_format: str = _length_option(
        "auto",
        one_of("none", "deepseek", "auto"),
        "--reasoning-format",
        "With none, leave the thinking in the answer.",
    )

    json_schema: Any = _shape_option(
        None,
        JSON,
        "-j --json-schema",
        "Answer with JSON that fits this schema.",
        file_flags="-jf --json-schema-file",
    )
    grammar: str | None = _shape_option(
        None,
        TEXT,
        "--grammar",
        "Answer with text that fits this grammar.",
        metavar="GBNF",
        file_flags="--grammar-file",
    )
    choices: Sequence[str] | None = _shape_option(
        None, TEXTS, "--choice", "Answer with one of these texts. Repeatable."
    )
    logprobs: int | None = _shape_option(
        None,
        whole_number(0, MAX_LOGPROBS),
        "--logprobs",
        "With --json, report each token's log-probability and the N likeliest tokens.",
    )
    prompt_logprobs: int | None = _shape_option(
        None,
        whole_number(0, MAX_LOGPROBS),
        "--prompt-logprobs",
        "Like --logprobs, but for each token of the prompt.",
    )
    n: int = option(
        1,
        whole_number(1, MAX_SAMPLES),
        "--samples",
        "Give N answers, with seeds that count up. It needs --temp.",
        HelpGroup.SAMPLING,
    )

    sampling: Sampling = option(GREEDY, instance_of(Sampling, "a Sampling"))
    on_reasoning: Callable[[str], None] | None = option(None, CALLBACK)
    on_logits: Callable[[Any], None] | None = option(None, CALLBACK)

    given: frozenset[str] = frozenset()  # The options that the caller set, sampling's included.
    line_keys: frozenset[str] = frozenset()  # Those of them that a batch's line set.
    has_auto_temperature: bool = False
    has_escaped_prompt: bool = False  # True if parts of a raw prompt are marked as plain text.

    def _check(self) -> None:
        check_text(self.reasoning_effort or "", "`reasoning_effort`")
        for text in self.choices or ():
            check_text(text, "a choice")
        if not all(self.stop):
            raise UsageError("`stop` needs some text")
        if self.choices is not None and not (self.choices and all(self.choices)):
            raise UsageError("`choices` needs some text")
        if sum(getattr(self, name) is not None for name in CONSTRAINTS) > 1:
            raise UsageError("give one of `json_schema`, `grammar` and `choices`")
        if self.is_constrained and self.ignore_eos:
            raise UsageError("a constrained answer must end; drop `ignore_eos`")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Builds a request from the keywords of `Model.generate`."""
        return cls().with_options(normalise_keywords(keywords, Request, Sampling))

    def as_keywords(self) -> Json:
        """Returns keywords from which `from_keywords` builds this request again."""
        values = vars(self) | vars(self.sampling)
        if self.has_auto_temperature:
            values["temperature"] = "auto"
        return {name: values[name] for name in self.given - {"sampling"}}

    def with_options(
        self, keywords: Json, reset: Iterable[str] = (), is_from_line: bool = False
    ) -> Self:
        """Returns a copy with the `reset` options at their defaults, and then `keywords` applied.

        The keywords must have been normalised.
        """
        changes: Json = {name: getattr(Request, name) for name in reset}
        given = (self.given - changes.keys()) | keywords.keys()
        sampling_changes: Json = {}
        for name, value in keywords.items():
            (sampling_changes if name in _SAMPLING_OPTIONS else changes)[name] = value

        prompt = changes.get("prompt")
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            changes |= {"prompt": "", "messages": prompt}
            given |= {"messages"}
        if changes.get("reasoning_effort") == "none":
            changes |= {"reasoning": False, "reasoning_effort": None}
            given |= {"reasoning"}
        if changes.get("reasoning_budget") == -1:
            changes["reasoning_budget"] = None

        if "sampling" in keywords:
            given |= _SAMPLING_OPTIONS.keys()
        if "sampling" in keywords or "temperature" in keywords:
            changes["has_auto_temperature"] = keywords.get("temperature") == "auto"
        if sampling_changes.get("temperature") == "auto":
            del sampling_changes["temperature"]
        if sampling_changes.get("seed") == -1:
            del sampling_changes["seed"]
            given -= {"seed"}
        if sampling_changes:
            sampling = changes.get("sampling", self.sampling)
            changes["sampling"] = sampling.changed(**sampling_changes)

        if is_from_line:
            changes["line_keys"] = frozenset(keywords)
        return self.changed(given=frozenset(given), **changes)

    def with_model_defaults(self, metadata: Mapping[str, Any]) -> Self:
        """Returns a copy whose sampling takes the file's advice and a new seed where not given."""
        defaults = {
            "top_k": _advice(metadata, "top_k", int, 1 << 30),
            "top_p": _advice(metadata, "top_p", float, 1),
            "min_p": _advice(metadata, "min_p", float, 1),
            "seed": int.from_bytes(os.urandom(4)),
        }
        changes = {name: value for name, value in defaults.items() if name not in self.given}
        if self.has_auto_temperature:
            advised = _advice(metadata, "temp", float, 100)
            changes["temperature"] = _AUTO_TEMPERATURE if advised is None else advised
        return self.changed(sampling=self.sampling.changed(**changes))

    def for_sample(self, index: int) -> Self:
        """Returns the request of one of the `n` answers, after `with_model_defaults`."""
        if not index:
            return self
        sampling = self.sampling.changed(seed=(self.sampling.seed + index) % (1 << 64))
        return self.changed(sampling=sampling, on_reasoning=None, prompt_logprobs=None)

    def check_samples(self) -> None:
        if self.n > 1 and not (self.sampling.temperature or self.has_auto_temperature):
            raise UsageError("greedy answers would all be the same; give `n` a `temperature`")
        if self.n > 1 and self.on_logits:
            raise UsageError("logits are those of one answer, so they do not go with `n`")

    def report_ignored(self, name: str, message: str) -> None:
        """Warns that an option cannot be obeyed, or fails if the batch's line itself set it."""
        if name in self.line_keys:
            raise UsageError(message)
        warn(message)

    @property
    def token_limit(self) -> int:
        """The number of tokens that `max_tokens` stands for."""
        if self.max_tokens is None:
            return DEFAULT_TOKENS
        return _NO_LIMIT if self.max_tokens < 0 else self.max_tokens

    @property
    def _texts(self) -> list[str]:
        texts = (self.prompt, self.system, *self.documents)
        return [text for text in texts if isinstance(text, str)]

    @property
    def text_length(self) -> int:
        """The characters of the prompt, the system prompt and the documents together."""
        return sum(map(len, self._texts))

    @property
    def likely_tokens(self) -> int:
        """A guess at the tokens of those texts. Bytes predict them alike in most languages."""
        size = sum(len(text.encode(errors="replace")) for text in self._texts)
        return size // _USUAL_TOKEN_BYTES

    @property
    def has_shape(self) -> bool:
        """True if the answer must fit a schema, a grammar or choices."""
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
        """True if the thinking stays in the answer. A constrained answer has no room for it."""
        return self.reasoning_format == "none" and not self.is_constrained


OPTIONS = options_of(Request, Sampling)
