"""Whether a script could use an answer that has ended, and what to tell the user if not."""

from typing import TYPE_CHECKING

from bonsai_run.errors import BonsaiError, check
from bonsai_run.options.request import Request

if TYPE_CHECKING:
    from bonsai_run.text.answer import Answer

_TRY_SAMPLING = "`temperature=auto`, because greedy thinking can loop or end empty"


class EmptyAnswerError(BonsaiError):
    """Of an answer with no constraint. Python's `read` gives the empty text in its place."""


def remedy_for_thinking(request: Request, limit: str) -> str:
    remedy = f"raise {limit}, or use `reasoning=off` or `reasoning_budget`"
    return remedy if request.sampling.temperature else f"{remedy}, or try {_TRY_SAMPLING}"


def _limit(answer: "Answer") -> str:
    return "`context`" if answer.fills_context else "`max_tokens`"


def _why_empty(answer: "Answer", reason: str) -> str | None:
    reply, prompt = answer.reply, answer.prompt
    if reason == "length" and answer.tokens and (reply.is_thinking or reply.reasoning):
        return f"thinking used every token and left no answer; {remedy_for_thinking(answer.request, _limit(answer))}"
    if not answer.guide and (not prompt.is_chat or not answer.tokens or prompt.begun.get("content")):
        return None
    if reason == "stop":
        answer.warn("the answer is empty, because it begins with a `stop` text")
        return None
    advice = "" if answer.request.sampling.temperature else f"; try {_TRY_SAMPLING}"
    ended = f"the model ended its turn without an answer{advice}"
    return ended if reason == "eos" else f"{_limit(answer)} left no room for an answer"


def judge(answer: "Answer", reason: str) -> bool:
    """Raises if it is of no use. Otherwise says whether a constraint shaped its text."""
    reply, guide, request = answer.reply, answer.guide, answer.request
    cut = "" if reason == "eos" else f"{'`stop`' if reason == 'stop' else _limit(answer)} cut the answer short"
    if reply.failure:
        raise BonsaiError(f"{cut}, and {reply.failure}" if cut else reply.failure)
    is_shaped = bool(guide) and not reply.tool_calls and not reply.is_thinking
    is_blank = not (reply.answer.strip() or reply.tool_calls)
    may_be_blank = is_shaped and not (reason == "length" and reply.reasoning)
    if is_blank and not may_be_blank and (why := _why_empty(answer, reason)):
        raise (BonsaiError if guide else EmptyAnswerError)(why)
    if guide and is_shaped:
        is_whole = reason != "stop" and not reply.is_call and guide.is_complete(answer.history, reason == "eos")
        check(
            (not guide.matcher.failure, guide.matcher.failure),
            (is_whole or not cut, f"{cut}, so it does not fit"),
            (is_whole and not request.must_call, "the answer is neither a whole tool call nor of the shape asked for"),
        )
    elif reason == "length" and (answer.fills_context or request.max_tokens in (None, -1)):
        raise BonsaiError(f"{cut}, at {len(answer.tokens)} tokens; raise it")
    return is_shaped
