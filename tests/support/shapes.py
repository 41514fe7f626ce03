"""Holds texts against a constraint, a byte at a time, without running a model."""

from functools import cache

import bonsai_run
from bonsai_run import BonsaiError
from bonsai_run.options.request import Request
from bonsai_run.text.prompt import Prompt
from bonsai_run.text.rules import rules_of


@cache
def tokenizer():
    return bonsai_run.load("demo", device="cpu").tokenizer


def is_allowed(mask, token):
    return bool(mask[token // 32] >> token % 32 & 1)


def verdict(text, in_tags=False, **options):
    """Either "fits", "blocked" while decoding, or "caught" at the end. `text` may be tokens."""
    rules = rules_of(Request(**options))
    constraint, toolbox = rules.constraint, rules.toolbox
    matcher = constraint.guide(Prompt([], calls_in_tags=in_tags), tokenizer(), toolbox).matcher
    tokens = text.encode() if isinstance(text, str) else text
    if not (
        all(map(matcher.take, tokens))
        and matcher.can_end
        and is_allowed(matcher.mask(), tokenizer().end_of_turn)
    ):
        assert not matcher.failure
        return "blocked"
    try:
        constraint.parse(text)
    except BonsaiError:
        return "caught"
    return "fits"
