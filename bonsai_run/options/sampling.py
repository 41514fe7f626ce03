"""The sampler's options. `cpu/sampler.py` and `cuda/step/sample.cuh` carry them out."""

from dataclasses import dataclass
from functools import partial

from bonsai_run.options.declare import Declared, HelpGroup, option, real_number, whole_number

MAX_LOGPROBS = 20
_WHOLE_HISTORY = 1 << 30
_sampling_option = partial(option, group=HelpGroup.SAMPLING)


@dataclass(frozen=True)
class Sampling(Declared):
    """How tokens are drawn. Sampling is greedy unless `temperature` is above 0."""

    temperature: float = _sampling_option(
        0.0,
        real_number(0, 1e6),
        "--temp --temperature",
        "Sample if above 0. Default: greedy. auto: the file's advice.",
        special_values=("auto",),
    )
    top_k: int = _sampling_option(
        20,
        whole_number(0),
        "--top-k",
        "Keep the N likeliest tokens; 0 keeps all. Default: the file's advice, or 20.",
    )
    top_p: float = _sampling_option(
        0.95,
        real_number(0, 1),
        "--top-p",
        "Keep the likeliest tokens up to this total probability. Default: the file's advice, "
        "or 0.95.",
    )
    min_p: float = _sampling_option(
        0.0,
        real_number(0, 1),
        "--min-p",
        "Drop tokens below this fraction of the top probability. Default: the file's advice, or 0.",
    )
    repeat_penalty: float = _sampling_option(
        1.0,
        real_number(1e-6, 1e6),
        "--repeat-penalty",
        "Divide the logit of each recent token by this. Default: 1.",
    )
    presence_penalty: float = _sampling_option(
        0.0,
        real_number(-1e6, 1e6),
        "--presence-penalty",
        "Subtract this once from the logit of each recent token. Default: 0.",
    )
    seed: int = _sampling_option(
        0,
        whole_number(0, (1 << 64) - 1),
        "-s --seed",
        "Seed the sampler. Default and -1: a random seed.",
        special_values=(-1,),
    )
    frequency_penalty: float = _sampling_option(
        0.0,
        real_number(-1e6, 1e6),
        "--frequency-penalty",
        "Subtract this from a token's logit for each of its recent uses. Default: 0.",
    )
    repeat_last_n: int = _sampling_option(
        64,
        whole_number(-1),
        "--repeat-last-n",
        "Count the last N tokens as recent; -1 counts all. Default: 64.",
    )

    @property
    def penalty_window(self) -> int:
        """How many recent tokens are penalised, or 0 if no penalty is on."""
        if self.repeat_penalty == 1 and not self.presence_penalty and not self.frequency_penalty:
            return 0
        return _WHOLE_HISTORY if self.repeat_last_n < 0 else min(self.repeat_last_n, _WHOLE_HISTORY)

    def effective_top_k(self, vocabulary: int) -> int:
        """Returns how many tokens top-k keeps. Greedy sampling keeps one."""
        if not self.temperature:
            return 1
        return min(self.top_k or vocabulary, vocabulary)


GREEDY = Sampling()
