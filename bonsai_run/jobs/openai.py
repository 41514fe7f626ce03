"""The lines of OpenAI's batch files, in and out."""

from itertools import accumulate
from typing import TYPE_CHECKING

from bonsai_run.errors import Json, require

if TYPE_CHECKING:
    from bonsai_run import Generation, Model

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def is_request(line: Json) -> bool:
    return "custom_id" in line and "body" in line


def _is_chat(line: Json) -> bool:
    return line["url"] == CHAT if "url" in line else "messages" in line["body"]


def keys_of(line: Json) -> Json:
    require((isinstance(body := line["body"], dict), '"body" must be an object'))
    needed = "messages" if _is_chat(line) else "prompt"
    require(
        (line.get("url", CHAT) in (CHAT, COMPLETIONS), f'"url" must be {CHAT} or {COMPLETIONS}'),
        (line.get("method", "POST") == "POST", '"method" must be POST'),
        (body.get(needed), f'this request needs "{needed}"'),
    )
    return dict(body) if _is_chat(line) else {"raw": True, **body}


def _logprobs(generation: "Generation", model: "Model", is_chat: bool) -> Json | None:
    """Of the answer's tokens, without the thinking or the stop token."""
    if generation.logprobs is None:
        return None
    steps = generation.logprobs[generation.answer.reply.answer_start : -1 if generation.stop_reason == "eos" else None]

    def entry(own: Json) -> Json:
        return {"token": own["token"], "logprob": own["logprob"], "bytes": list(model.tokenizer.piece(own["id"]))}

    if is_chat:
        return {"content": [entry(step) | {"top_logprobs": list(map(entry, step["top_logprobs"]))} for step in steps]}
    return {
        "tokens": [step["token"] for step in steps],
        "token_logprobs": [step["logprob"] for step in steps],
        "top_logprobs": [{own["token"]: own["logprob"] for own in step["top_logprobs"]} for step in steps],
        "text_offset": list(accumulate((len(step["token"]) for step in steps), initial=0))[:-1],
    }


def _body(generation: "Generation", model: "Model", is_chat: bool) -> Json:
    message, read, written = generation.message, len(generation.prompt_tokens), len(generation.tokens)
    reason = "tool_calls" if message["tool_calls"] else "length" if generation.stop_reason == "length" else "stop"
    message = {key: value for key, value in message.items() if value} | {"content": message["content"]}
    message |= {"content": None} if reason == "tool_calls" and not message["content"] else {}
    choice = {"index": 0, **({"message": message} if is_chat else {"text": generation.text}), "finish_reason": reason}
    usage: Json = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {
        "object": "chat.completion" if is_chat else "text_completion",
        "created": 0,  # so that a job's output repeats
        "model": model.checkpoint.path.name,
        "choices": [choice | {"logprobs": _logprobs(generation, model, is_chat)}],
        "usage": usage | {"completion_tokens_details": {"reasoning_tokens": generation.answer.reply.thoughts}},
    }


def response(line: Json, number: object, generation: "Generation", model: "Model", error: str | None) -> Json:
    """An answer that has failed keeps its text, under the status 500."""
    result: Json = {"id": f"batch_req_{number}", "custom_id": line["custom_id"], "response": None, "error": None}
    if generation.stop_reason:
        body = {"id": f"{'chatcmpl' if _is_chat(line) else 'cmpl'}-{number}"} | _body(generation, model, _is_chat(line))
        result["response"] = {"status_code": 500 if error else 200, "request_id": f"req_{number}", "body": body}
    if error:
        result["error"] = {"code": "failed_answer" if generation.stop_reason else "invalid_request", "message": error}
    return result
