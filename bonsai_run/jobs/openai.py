"""Reads and writes the lines of OpenAI's batch files. `labels.py` fills in their ids."""

from itertools import accumulate
from typing import NamedTuple

from bonsai_run.errors import Json, UsageError
from bonsai_run.generate import Generation
from bonsai_run.model import Model
from bonsai_run.options.batch_line import other_form

_CHAT = "/chat/completions"
_COMPLETIONS = "/completions"
_LINE_KEYS = {"custom_id", "id", "method", "url", "body"}


class Form(NamedTuple):
    """What an answer's form depends on."""

    is_chat: bool = True
    echoes: bool = False


def _is_chat(line: Json) -> bool:
    url = line.get("url")
    if url is None:
        return "messages" in line["body"]
    path = str(url).removeprefix("/v1")  # Azure leaves the version out.
    if path == "/responses":
        raise other_form("OpenAI's /v1/responses")
    if path not in (_CHAT, _COMPLETIONS):
        raise UsageError(f'"url" must be /v1{_CHAT} or /v1{_COMPLETIONS}')
    return path == _CHAT


def _only_prompt(prompt: object) -> object:
    """Returns a completion's prompt, which may come as a list of one."""
    if not isinstance(prompt, list) or not isinstance(prompt[0], str | list):
        return prompt
    if len(prompt) > 1:
        raise UsageError('"prompt" holds several prompts; give each a line of its own')
    return prompt[0]


def read_line(line: Json) -> tuple[Json, Form]:
    """Returns the keys of the plain batch line that means the same as one of OpenAI's."""
    if "params" in line:
        raise other_form("Anthropic's")
    body = line.get("body")
    if not isinstance(body, dict):
        raise UsageError('"body" must be an object')
    if unknown := line.keys() - _LINE_KEYS:
        raise UsageError(f'{min(unknown)[:40]!r} stands beside "body"; options go into it')
    if line.get("method", "POST") != "POST":
        raise UsageError('"method" must be POST')
    is_chat = _is_chat(line)
    needed = "messages" if is_chat else "prompt"
    if not body.get(needed):
        raise UsageError(f'this request needs "{needed}"')
    if is_chat:
        return dict(body), Form()
    keys = {"raw": True, **body, "prompt": _only_prompt(body["prompt"])}
    echoes = keys.get("echo") is True
    if echoes:
        del keys["echo"]
        count = keys.get("logprobs")
        if count is not None and count is not False:
            keys["prompt_logprobs"] = keys.get("top_logprobs", 0) if count is True else count
    return keys, Form(False, echoes)


def _answer_steps(generation: Generation) -> list[Json]:
    """Returns the logprobs of the answer's tokens, without the thinking or the stop token."""
    steps = (generation.logprobs or [])[generation.answer.reply.answer_start :]
    return steps[:-1] if generation.stop_reason == "eos" else steps


def _chat_logprobs(generation: Generation, model: Model) -> Json:
    def chat_entry(entry: Json) -> Json:
        piece = model.tokenizer.piece(entry["id"])
        return {"token": entry["token"], "logprob": entry["logprob"], "bytes": list(piece)}

    def chat_step(step: Json) -> Json:
        return chat_entry(step) | {"top_logprobs": list(map(chat_entry, step["top_logprobs"]))}

    return {"content": list(map(chat_step, _answer_steps(generation)))}


def _completion_logprobs(generation: Generation, model: Model, form: Form) -> Json:
    def likeliest(step: Json) -> Json | None:
        if step["logprob"] is None:
            return None
        return {entry["token"]: entry["logprob"] for entry in step["top_logprobs"]}

    steps = _answer_steps(generation)
    if form.echoes:
        first = {"token": model.tokenizer.name(generation.prompt_tokens[0]), "logprob": None}
        steps = [first, *filter(None, generation.prompt_logprobs or ()), *steps]
    tokens = [step["token"] for step in steps]
    return {
        "tokens": tokens,
        "token_logprobs": [step["logprob"] for step in steps],
        "top_logprobs": list(map(likeliest, steps)),
        "text_offset": list(accumulate(map(len, tokens), initial=0))[:-1],
    }


def _choice(index: int, generation: Generation, model: Model, form: Form) -> Json:
    message = {key: value for key, value in generation.message.items() if value}
    has_calls = "tool_calls" in message
    message["content"] = generation.message["content"] or (None if has_calls else "")
    finish_reason = "length" if generation.stop_reason == "length" else "stop"
    choice: Json = {"index": index}
    if form.is_chat:
        choice["message"] = message
    else:
        echoed = model.tokenizer.spell(generation.prompt_tokens) if form.echoes else ""
        choice["text"] = echoed + generation.text
    choice |= {"finish_reason": "tool_calls" if has_calls else finish_reason, "logprobs": None}
    if generation.logprobs is not None and form.is_chat:
        choice["logprobs"] = _chat_logprobs(generation, model)
    elif generation.logprobs is not None:
        choice["logprobs"] = _completion_logprobs(generation, model, form)
    return choice | ({"thinking_closed": True} if generation.thinking_closed else {})


def _body(generation: Generation, model: Model, form: Form) -> Json:
    samples = generation.all_samples
    prompt_tokens = len(generation.prompt_tokens)
    completion_tokens = sum(len(sample.tokens) for sample in samples)
    reasoning_tokens = sum(sample.answer.reply.thinking_tokens for sample in samples)
    body: Json = {
        "id": None,
        "object": "chat.completion" if form.is_chat else "text_completion",
        "created": 0,  # A real time would make each run's output differ.
        "model": model.checkpoint.path.name,
        "choices": [_choice(index, sample, model, form) for index, sample in enumerate(samples)],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        },
    }
    if generation.prompt_logprobs and not form.echoes:
        body["prompt_logprobs"] = generation.prompt_logprobs
    return body


def response(form: Form, generation: Generation, model: Model, error: str | None) -> Json:
    """Returns the output line for a request. A failed answer keeps its text, under status 500."""
    result: Json = dict.fromkeys(("id", "custom_id", "response", "error"))
    has_ended = all(sample.stop_reason for sample in generation.all_samples)
    if has_ended:
        result["response"] = {
            "status_code": 500 if error else 200,
            "request_id": None,
            "body": _body(generation, model, form),
        }
    if error:
        code = "failed_answer" if has_ended else "invalid_request"
        result["error"] = {"code": code, "message": error}
    return result
