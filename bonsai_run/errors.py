"""Failures that a user can act on. Each message names the cause and the remedy."""

from contextlib import suppress

MAX_CHARACTERS = 4 << 20  # 16 for each token of the largest context
NOT_TEXT = "holds bytes that are not text; save it as UTF-8 text"


class BonsaiError(Exception):
    """An expected failure."""


class UsageError(BonsaiError):
    """Options that make no sense, alone or together."""


class NoGpuError(BonsaiError):
    """No GPU can be used for this model; the CPU still can."""


class OutOfMemoryError(BonsaiError):
    """The GPU has no room for this, beside what it holds."""


class NotFiniteError(BonsaiError):
    def __init__(self) -> None:
        super().__init__(
            "the model produced logits that are not finite numbers; the file is probably damaged, so download it again"
        )


def check_text(text: str, what: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise BonsaiError(f"{what} is over the limit of {MAX_CHARACTERS:,} characters; split it")
    with suppress(UnicodeEncodeError):  # bytes that did not decode have become surrogates
        if b"\0" not in text.encode():
            return text
    raise BonsaiError(f"{what} {NOT_TEXT}")
