"""Reads and writes the lines of OpenAI's batch files."""

from itertools import accumulate

from bonsai_run.errors import Json, UsageError
from bonsai_run.generate import Generation
from bonsai_run.model import Model

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


def is_request(line: Json) -> bool:
    return "custom_id" in line and "body" in line


def _is_chat(line: Json) -> bool:
    return line["url"] == CHAT if "url" in line else "messages" in line["body"]


def keys_of(line: Json) -> Json:
    """Returns the keys of the plain batch line that means the same as one of OpenAI's."""
    body = line["body"]
    if not isinstance(body, dict):
        raise UsageError('"body" must be an object')
    if line.get("url", CHAT) not in (CHAT, COMPLETIONS):
        raise UsageError(f'"url" must be {CHAT} or {COMPLETIONS}')
    if line.get("method", "POST") != "POST":
        raise UsageError('"method" must be POST')
    needed = "messages" if _is_chat(line) else "prompt"
    if not body.get(needed):
        raise UsageError(f'this request needs "{needed}"')
    return dict(body) if _is_chat(line) else {"raw": True, **body}


def _logprobs(generation: Generation, model: Model, is_chat: bool) -> Json | None:
    """Returns the logprobs of the answer's tokens, without the thinking or the stop token."""
    if generation.logprobs is None:
        return None
    steps = generation.logprobs[generation.answer.reply.answer_start :]
    if generation.stop_reason == "eos":
        steps = steps[:-1]

    def chat_entry(entry: Json) -> Json:
        piece = model.tokenizer.piece(entry["id"])
        return {"token": entry["token"], "logprob": entry["logprob"], "bytes": list(piece)}

    def chat_step(step: Json) -> Json:
        return chat_entry(step) | {"top_logprobs": list(map(chat_entry, step["top_logprobs"]))}

    if is_chat:
        return {"content": list(map(chat_step, steps))}
    tokens = [step["token"] for step in steps]
    return {
        "tokens": tokens,
        "token_logprobs": [step["logprob"] for step in steps],
        "top_logprobs": [
            {entry["token"]: entry["logprob"] for entry in step["top_logprobs"]} for step in steps
        ],
        "text_offset": list(accumulate(map(len, tokens), initial=0))[:-1],
    }


def _choice(generation: Generation, model: Model, is_chat: bool) -> Json:
    content = generation.message["content"]
    message = {key: value for key, value in generation.message.items() if value}
    if "tool_calls" in message:
        finish_reason = "tool_calls"
        message["content"] = content or None
    else:
        finish_reason = "length" if generation.stop_reason == "length" else "stop"
        message["content"] = content
    return {
        "index": 0,
        **({"message": message} if is_chat else {"text": generation.text}),
        "finish_reason": finish_reason,
        "logprobs": _logprobs(generation, model, is_chat),
    }


def _body(generation: Generation, model: Model, is_chat: bool, number: int) -> Json:
    prompt_tokens, completion_tokens = len(generation.prompt_tokens), len(generation.tokens)
    reasoning_tokens = generation.answer.reply.thinking_tokens
    return {
        "id": f"chatcmpl-{number}" if is_chat else f"cmpl-{number}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": 0,  # A real time would make each run's output differ.
        "model": model.checkpoint.path.name,
        "choices": [_choice(generation, model, is_chat)],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        },
    }


def response(
    line: Json, number: int, generation: Generation, model: Model, error: str | None
) -> Json:
    """Returns the output line for a request. A failed answer keeps its text, under status 500."""
    result: Json = {
        "id": f"batch_req_{number}",
        "custom_id": line["custom_id"],
        "response": None,
        "error": None,
    }
    if generation.stop_reason:
        result["response"] = {
            "status_code": 500 if error else 200,
            "request_id": f"req_{number}",
            "body": _body(generation, model, _is_chat(line), number),
        }
    if error:
        code = "failed_answer" if generation.stop_reason else "invalid_request"
        result["error"] = {"code": code, "message": error}
    return result
