"""The compiled forms of the kernels, and which one a card gets."""

from dataclasses import dataclass
from pathlib import Path

DIRECTORY = Path(__file__).parent / "ptx"
MODULES = ("decode", "prefill", "verify", "draft")
PTX_ONLY = ("timeline",)  # too rarely used to be worth cubins
TIERS = (90, 80, 70)  # see cuda/ptx.cuh
# A cubin spares the seconds that the driver needs to compile PTX, and it loads on any CUDA 12 driver.
CUBINS = {90: 90, 80: 80, 120: 80, 70: 70, 75: 70}  # architecture: tier


@dataclass(frozen=True)
class Target:
    tier: int
    architecture: int
    is_cubin: bool

    def path(self, module: str, directory: Path = DIRECTORY) -> Path:
        is_cubin = self.is_cubin and module not in PTX_ONLY
        return directory / (f"{module}.sm_{self.architecture}.cubin" if is_cubin else f"{module}.sm_{self.tier}.ptx")


def choose(capability: int, highest_tier: int = TIERS[0]) -> Target:
    """The best target for a compute capability of 70 or more, given as 10 x major + minor."""
    # Code for Hopper's own instructions runs on no later card.
    natural = 80 if capability > 90 else next(tier for tier in TIERS if tier <= capability)
    tier = min(natural, highest_tier)
    fitting = [a for a, t in CUBINS.items() if t == tier and a // 10 == capability // 10 and a <= capability]
    return Target(tier, max(fitting), True) if fitting else Target(tier, tier, False)
