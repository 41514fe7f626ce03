"""Failures that a user can act on. Each message names the cause and the remedy."""


class BonsaiError(Exception):
    """An expected failure."""


class UsageError(BonsaiError):
    """Options that make no sense, alone or together."""


class NoGpuError(BonsaiError):
    """No GPU can be used for this model; the CPU still can."""


NON_FINITE = "the model produced logits that are not finite numbers; the file is probably damaged, so download it again"
