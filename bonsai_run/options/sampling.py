"""The sampler's options. `cpu/sampler.py` and `cuda/step/sample.cuh` carry them out."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from bonsai_run.options.declare import Declared, Group, option
from bonsai_run.options.kinds import instance_of, number, whole

if TYPE_CHECKING:  # `--help` imports this module, and must not wait for NumPy
    from bonsai_run.files.packs import Floats

MAX_LOGPROBS = 20
Mask = Any  # a uint32 array with a bit for each token that is allowed, lowest first
Logprobs = tuple[tuple[int, float], ...]  # tokens with their log-probabilities: the sampled one, then the likeliest
_option = partial(option, group=Group.SAMPLING)


@dataclass(frozen=True)
class Sampling(Declared):
    """Greedy unless `temperature` is above 0. A `top_k` of 0 keeps every token."""

    temperature: float = _option(
        0.0, number(0, 1e6), "--temp --temperature", "Greedy unless above 0. auto: the file's.", also=("auto",)
    )
    top_k: int = _option(20, whole(0), "--top-k", "Default: the file's, or 20. 0: off.")
    top_p: float = _option(0.95, number(0, 1), "--top-p", "Default: the file's, or 0.95.")
    min_p: float = _option(0.0, number(0, 1), "--min-p", "Default: the file's, or 0.")
    repeat_penalty: float = _option(
        1.0, number(1e-6, 1e6), "--repeat-penalty", "Divides recent tokens' logits.", keys=("repetition_penalty",)
    )
    presence_penalty: float = _option(0.0, number(-1e6, 1e6), "--presence-penalty", "Is taken from them once.")
    seed: int = _option(0, whole(0, (1 << 64) - 1), "-s --seed", "Default and -1: random.", also=(-1,))
    frequency_penalty: float = _option(0.0, number(-1e6, 1e6), "--frequency-penalty", "Is taken for each use.")
    repeat_last_n: int = _option(64, whole(-1), "--repeat-last-n", "Tokens that count as recent: 64. -1: all.")

    @property
    def penalty_window(self) -> int:
        """0 without penalties."""
        is_on = self.repeat_penalty != 1 or self.presence_penalty or self.frequency_penalty
        return min(self.repeat_last_n % (1 << 64), 1 << 30) if is_on else 0

    def kept(self, vocabulary: int) -> int:
        return min(self.top_k or vocabulary, vocabulary) if self.temperature else 1


GREEDY = Sampling()
SAMPLING = instance_of(Sampling, "a Sampling")


@dataclass(frozen=True)
class SampleParams:
    """How a row's logits become a token, and what else comes back."""

    sampling: Sampling = GREEDY
    halts: tuple[int, ...] = ()  # tokens that void the rows queued behind them, since recurrent state cannot rewind
    with_logits: bool = False
    logprobs: int | None = None  # how many of the likeliest tokens to report
    is_masked: bool = False

    @property
    def is_argmax(self) -> bool:
        is_plain = self.logprobs is None and not self.is_masked and not self.sampling.penalty_window
        return is_plain and self.sampling.temperature == 0


class Sampled(NamedTuple):
    token: int  # NO_TOKEN if the logits were not finite
    logits: "Floats | None" = None
    logprobs: Logprobs = ()


PLAIN = SampleParams()
