"""Turns the keys of a batch's line, which may be OpenAI's or llama.cpp's, into a request."""

import json
from typing import Any, NamedTuple

from bonsai_run.errors import Json, UsageError, warn
from bonsai_run.options.declare import normalise_keywords
from bonsai_run.options.request import CONSTRAINTS, OPTIONS, Request
from bonsai_run.options.sampling import Sampling

_OPTION_OF_KEY = {
    key: name for name, declared in OPTIONS.items() for key in (name, *declared.aliases)
}
# These keys change no answer, or only tune a feature that is refused below.
_HARMLESS_KEYS = """
    id model user metadata store stream stream_options service_tier safety_identifier prediction
    prompt_cache_key prompt_cache_retention cache_prompt id_slot n_keep return_tokens
    timings_per_token mirostat_tau mirostat_eta dry_base dry_allowed_length dry_penalty_last_n
    dry_sequence_breakers xtc_threshold dynatemp_exponent
    """.split()
# Keys of features that are not supported, each with the values that leave its feature off.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "n_cmpl", "best_of", "typical_p", "tfs_z"), (1,)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("dynatemp_range", "min_keep", "n_indent"), (0,)),
    **dict.fromkeys(("echo", "grammar_lazy", "post_sampling_probs"), (False,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms", "adaptive_target"), (0, -1)),
    **dict.fromkeys(("logit_bias", "functions", "lora", "grammar_triggers"), ({}, [], "")),
    **dict.fromkeys(("audio", "web_search_options", "samplers", "image_data"), ()),
    "suffix": ({}, [], ""),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}


class LineOptions(NamedTuple):
    """What one line changes in the options that all lines share."""

    keywords: Json  # They are normalised.
    reset: set[str]  # Shared options that go back to their defaults.


def _translate_response_format(keys: Json, reset: set[str]) -> None:
    form = keys.pop("response_format", None)
    if form is None:
        return
    form_type = form.get("type") if isinstance(form, dict) else None
    if form_type not in ("text", "json_object", "json_schema"):
        raise UsageError("response_format needs the type text, json_object or json_schema")
    if form_type == "json_schema" and not form.keys() & {"json_schema", "schema"}:
        raise UsageError("response_format lacks its json_schema")
    if form_type != "text":
        if "json_schema" in keys:
            raise UsageError("give either response_format or `json_schema`")
        keys["json_schema"] = form
    reset.update(CONSTRAINTS)


def _translate_logprobs(keys: Json, reset: set[str]) -> None:
    """Turns OpenAI's switch `logprobs` and its count `top_logprobs` into one count."""
    count = keys.pop("top_logprobs", 0)
    if count and keys.get("logprobs") is not True:
        raise UsageError("top_logprobs needs logprobs to be true")
    if isinstance(keys.get("logprobs"), bool):
        is_on = keys.pop("logprobs")
        if is_on:
            keys["logprobs"] = count
        reset.add("logprobs")


def line_options(line: Json) -> LineOptions:
    """Reads a line's options. A key that would change the answer is either obeyed or refused."""
    keys = {key: value for key, value in line.items() if value is not None}
    reset: set[str] = set()
    _translate_response_format(keys, reset)
    _translate_logprobs(keys, reset)
    if keys.get("reasoning_effort") == "none":
        keys |= {"reasoning": False, "reasoning_effort": None}

    keywords: Json = {}
    for key, value in keys.items():
        if key in _OPTION_OF_KEY:
            name = _OPTION_OF_KEY[key]
            if name in keywords and keywords[name] != value:
                raise UsageError(f"{key} contradicts `{name}`")
            keywords.setdefault(name, value)
        elif key in _NEUTRAL_VALUES:
            if value not in _NEUTRAL_VALUES[key]:
                raise UsageError(f"{key} is not supported; leave it out")
        elif key not in _HARMLESS_KEYS:
            warn(f"the key {json.dumps(str(key)[:40])} is ignored")
    keywords = normalise_keywords(keywords, Request, Sampling)
    if keywords.keys() & CONSTRAINTS:
        reset.update(CONSTRAINTS)
    return LineOptions(keywords, reset)


def request_for_line(shared: Request, line: Json) -> Request:
    """Returns a line's request: its own options, over those that all lines share."""
    keywords, reset = line_options(line)
    if not keywords.keys() & {"prompt", "messages"}:
        raise UsageError('a line needs "prompt", which is text, or "messages"')
    return shared.with_options(keywords, reset, is_from_line=True)
