"""The names that other engines give the keys of a request, and what each means here.

They are those of OpenAI, llama.cpp, vLLM, SGLang, Ollama, Anthropic and transformers.
"""

from typing import Any

# For each of our options, the keys that mean the same.
SYNONYMS = {
    "max_tokens": "max_completion_tokens n_predict max_new_tokens max_output_tokens num_predict "
    "max_gen_toks",
    "stop": "stop_sequences stop_strings until",
    "reasoning": "enable_thinking think",
    "reasoning_budget": "thinking_budget_tokens thinking_budget thinking_token_budget "
    "reasoning_budget_tokens",
    "json_schema": "guided_json",
    "choices": "guided_choice",
    "grammar": "guided_grammar",
    "system": "system_prompt",
    "template": "chat_template",
    "template_kwargs": "chat_template_kwargs",
    "logprobs": "n_probs",
    "repeat_penalty": "repetition_penalty",
    "n": "n_cmpl num_return_sequences",
}

# If one of these holds an object, its keys count as the line's own.
NESTING_KEYS = (
    "extra_body",
    "sampling_params",
    "generation_config",
    "generation_kwargs",
    "options",
)

# The keys of vLLM's `structured_outputs`, by the names that they have outside it.
STRUCTURED_OUTPUTS = {"json": "guided_json", "choice": "guided_choice", "grammar": "guided_grammar"}

# These keys change no answer, or only tune a feature that is refused below.
HARMLESS_KEYS = """
    id model user metadata store stream stream_options service_tier safety_identifier prediction
    prompt_cache_key prompt_cache_retention cache_prompt id_slot n_keep return_tokens keep_alive
    timings_per_token mirostat_tau mirostat_eta dry_base dry_allowed_length dry_penalty_last_n
    dry_sequence_breakers xtc_threshold dynatemp_exponent guided_decoding_backend priority
    request_id cache_salt num_ctx
    """.split()

_EMPTY: tuple[Any, ...] = ({}, [], "")
# Keys of features that are not supported, each with the values that leave its feature off.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys("best_of typical_p tfs_z num_beams length_penalty".split(), (1,)),
    **dict.fromkeys("mirostat dry_multiplier xtc_probability dynatemp_range".split(), (0,)),
    **dict.fromkeys("min_keep n_indent min_tokens min_new_tokens min_length".split(), (0,)),
    **dict.fromkeys("echo grammar_lazy post_sampling_probs use_beam_search".split(), (False,)),
    **dict.fromkeys("include_stop_str_in_output no_stop_trim no_repeat_ngram_size".split(), (0,)),
    **dict.fromkeys("top_n_sigma t_max_predict_ms adaptive_target".split(), (0, -1)),
    **dict.fromkeys("logit_bias functions lora grammar_triggers suffix".split(), _EMPTY),
    **dict.fromkeys("stop_token_ids stop_regex eos_token_id allowed_token_ids".split(), _EMPTY),
    **dict.fromkeys("bad_words bad_words_ids suppress_tokens logits_processors".split(), _EMPTY),
    **dict.fromkeys("guided_regex regex ebnf structural_tag".split(), _EMPTY),
    **dict.fromkeys("audio web_search_options samplers image_data".split(), ()),
    **dict.fromkeys("max_length max_time truncate_prompt_tokens".split(), ()),
    **dict.fromkeys("skip_special_tokens add_generation_prompt".split(), (True,)),
    "continue_final_message": (False,),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}
