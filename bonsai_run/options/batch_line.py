"""From the keys of a batch's line, which may be OpenAI's or llama.cpp's, to a request's keywords."""

import json
from typing import Any

from bonsai_run.errors import Json, require, warn
from bonsai_run.options.declare import check_keywords, options_of
from bonsai_run.options.request import CONSTRAINTS, OPTIONS, Request
from bonsai_run.options.sampling import Sampling

_KEYWORD_OF = {key: name for name, own in OPTIONS.items() for key in (name, *own.keys)}
# These change no answer, or only tune what is refused below.
_HARMLESS = """id model user metadata store stream stream_options service_tier safety_identifier prediction
    prompt_cache_key prompt_cache_retention cache_prompt id_slot n_keep return_tokens timings_per_token mirostat_tau
    mirostat_eta dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers xtc_threshold dynatemp_exponent
    """.split()  # noqa: SIM905
# Each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "n_cmpl", "best_of", "typical_p", "tfs_z"), (1,)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "min_keep", "n_indent"), (0,)),
    **dict.fromkeys(("echo", "grammar_lazy", "post_sampling_probs"), (False,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms", "adaptive_target"), (0, -1)),
    **dict.fromkeys(("logit_bias", "functions", "lora", "grammar_triggers", "suffix"), ({}, [], "")),
    **dict.fromkeys(("audio", "web_search_options", "samplers", "image_data"), ()),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}


def _in_our_words(line: Json) -> tuple[Json, set[str]]:
    """With the shared options that it switches off."""
    line, dropped = {key: value for key, value in line.items() if value is not None}, set[str]()
    if (form := line.pop("response_format", None)) is not None:
        kind = isinstance(form, dict) and form.get("type")
        require(
            (
                kind in ("text", "json_object", "json_schema"),
                "response_format needs the type text, json_object or json_schema",
            ),
            (kind != "json_schema" or form.keys() & {"json_schema", "schema"}, "response_format lacks its json_schema"),
            (kind == "text" or "json_schema" not in line, "give either response_format or `json_schema`"),
        )
        line |= {} if kind == "text" else {"json_schema": form}
        dropped |= set(CONSTRAINTS)
    likeliest = line.pop("top_logprobs", 0)
    require((not likeliest or line.get("logprobs") is True, "top_logprobs needs logprobs to be true"))
    if isinstance(line.get("logprobs"), bool):
        line |= {"logprobs": likeliest} if line.pop("logprobs") else {}
        dropped.add("logprobs")
    if line.get("reasoning_effort") == "none":
        line |= {"reasoning": False, "reasoning_effort": None}
    return line, dropped


def line_keywords(line: Json) -> tuple[Json, set[str]]:
    """Checked, and with the shared options that they replace. No key that would change the answer is ignored."""
    (line, replaced), given = _in_our_words(line), Json()
    for key, value in line.items():
        if name := _KEYWORD_OF.get(key):
            require((given.setdefault(name, value) is value or given[name] == value, f"{key} contradicts `{name}`"))
        elif key in _UNSUPPORTED:
            require((value in _UNSUPPORTED[key], f"{key} is not supported; leave it out"))
        elif key not in _HARMLESS:
            warn(f"the key {json.dumps(str(key)[:40])} is ignored")
    own = check_keywords(given, Request, Sampling)
    replaced |= set(options_of(Sampling) if "sampling" in own else ())
    return own, replaced | set(CONSTRAINTS if own.keys() & CONSTRAINTS else ())


def with_line(shared: Json, line: Json) -> Json:
    """A line's keywords, over those that all lines share."""
    own, replaced = line_keywords(line)
    require((own.keys() & {"prompt", "messages"}, 'a line needs "prompt", which is text, or "messages"'))
    return {name: value for name, value in shared.items() if name not in replaced} | own | {"own_keys": tuple(own)}
