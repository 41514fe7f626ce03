"""Judges whether a script could use a finished answer, and tells the user why if it could not."""

from typing import Any

from bonsai_run.errors import BonsaiError, warn
from bonsai_run.text.answer import TRY_SAMPLING, Answer, remedy_for_long_thinking


class EmptyAnswerError(BonsaiError):
    """An answer with no constraint is empty. Python's `read` returns the empty text instead."""


def _limit_name(answer: Answer) -> str:
    return "`context`" if answer.fills_context else "`max_tokens`"


def _what_cut(answer: Answer) -> str:
    """Says what ended the answer early, or returns "" if the model ended its turn."""
    if answer.stop_reason == "eos":
        return ""
    cause = "`stop`" if answer.stop_reason == "stop" else _limit_name(answer)
    return f"{cause} cut the answer short"


def _check_blank(answer: Answer) -> None:
    """Raises for an answer without text or calls, unless the request makes that plausible."""
    reply, prompt, reason = answer.reply, answer.prompt, answer.stop_reason
    error_class = BonsaiError if answer.rules.constraint else EmptyAnswerError
    if reason == "length" and answer.tokens and (reply.is_thinking or reply.reasoning):
        remedy = remedy_for_long_thinking(answer.request, _limit_name(answer))
        raise error_class(f"thinking used every token and left no answer; {remedy}")
    expects_text = prompt.is_chat and answer.tokens and not prompt.begun_message.get("content")
    if not answer.rules.constraint and not expects_text:
        return
    if reason == "stop":
        warn("the answer is empty, because it begins with a `stop` text")
    elif reason == "eos":
        advice = "" if answer.request.sampling.temperature else f"; try {TRY_SAMPLING}"
        raise error_class(f"the model ended its turn without an answer{advice}")
    else:
        raise error_class(f"{_limit_name(answer)} left no room for an answer")


def _check_shape(answer: Answer) -> None:
    """Raises unless the answer's text is the whole of what its constraint asks for."""
    guide, reason = answer.guide, answer.stop_reason
    is_whole = False
    if reason != "stop" and not answer.reply.began_with_call:
        is_whole = answer.has_whole_choice
        if guide:
            is_whole = guide.is_complete(answer.tokens, has_ended_turn=reason == "eos")
    if guide and guide.matcher.failure:
        raise BonsaiError(guide.matcher.failure)
    if not is_whole and reason != "eos":
        raise BonsaiError(f"{_what_cut(answer)}, so it does not fit")
    if not is_whole or answer.request.must_call:
        raise BonsaiError("the answer is neither a whole tool call nor of the shape asked for")


def judge(answer: Answer) -> Any:
    """Raises BonsaiError if a finished answer is of no use. Under a schema, returns its value."""
    reply = answer.reply
    constraint, toolbox = answer.rules
    cut = _what_cut(answer)
    if reply.call_failure:
        raise BonsaiError(f"{cut}, and {reply.call_failure}" if cut else reply.call_failure)
    if cut and reply.tool_calls and toolbox and toolbox.allows_several_calls:
        reply.tool_calls = []  # Running some of the calls could do harm without the others.
        raise BonsaiError(f"{cut}, so it may lack tool calls")

    is_shaped = constraint is not None and not reply.tool_calls and not reply.is_thinking
    is_blank = not reply.answer.strip() and not reply.tool_calls
    is_cut_after_thinking = answer.stop_reason == "length" and bool(reply.reasoning)
    # A grammar may allow a blank answer.
    if is_blank and (not is_shaped or is_cut_after_thinking):
        _check_blank(answer)
    if constraint and is_shaped:
        _check_shape(answer)
        return constraint.parse(reply.answer)

    is_users_limit = not answer.fills_context and answer.request.max_tokens not in (None, -1)
    if answer.stop_reason == "length" and not is_users_limit:
        raise BonsaiError(f"{cut}, at {len(answer.tokens)} tokens; raise it")
    return None
