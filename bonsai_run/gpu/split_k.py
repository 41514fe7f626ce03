"""Decides how a prefill matmul is cut up to fill the card. See `cuda/prompt/matmul.cuh`.

A matrix's inputs are cut into segments, whose sums are always added up in the same order. A thread
block takes all segments of its tokens, or else just one, as a split-K slice.
"""

import math
from functools import cache
from typing import NamedTuple

from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Card, ceil_div
from bonsai_run.gpu.fit import PASS_K_SLICES

_MAX_SEGMENTS = 8


class SplitK(NamedTuple):
    """The first `whole_tokens` tokens are not split, and the others are split into `k_slices`."""

    cost: float  # An estimate of the time, in which multiplying one chunk takes 1.
    k_slices: int
    whole_tokens: int = 0


def block_tokens(tokens: int, card: Card) -> int:
    """Returns how many of a pass's tokens one thread block multiplies at once."""
    return abi.FEW_TOKENS if 2 * tokens <= card.tiling.matmul_tokens else card.tiling.matmul_tokens


def _cluster_size(block: int, card: Card) -> int:
    return 2 if card.tier >= 90 and block > abi.FEW_TOKENS else 1


def count_units(rows: int, tokens: int, block: int, card: Card) -> int:
    """Returns the units of work in one slice, where each unit has `block` tokens."""
    cluster = _cluster_size(block, card)
    units = ceil_div(rows, card.tiling.matmul_rows) * ceil_div(tokens, block)
    return ceil_div(units, cluster) * cluster


def resident_blocks(block: int, card: Card) -> int:
    cluster = _cluster_size(block, card)
    return max(1, card.multiprocessors // cluster) * cluster


@cache
def best_split(rows: int, columns: int, segments: int, tokens: int, card: Card) -> SplitK:
    block = block_tokens(tokens, card)
    resident = resident_blocks(block, card)

    def cost(whole_tokens: int) -> float:
        """Estimates the time of the first block, which gets the most units of both kinds."""
        split_tokens = tokens - whole_tokens
        whole_units = count_units(rows, whole_tokens, block, card)
        split_units = count_units(rows, split_tokens, block, card) * segments
        whole_waves = ceil_div(whole_units, resident)
        split_waves = ceil_div(whole_units + split_units, resident) - whole_waves
        # Starting and ending a unit is worth about a chunk, and adding up a slice a little.
        whole_cost = whole_waves * (columns + 0.5 + 0.2 * segments)
        split_cost = split_waves * (ceil_div(columns, segments) + 0.7)
        return whole_cost + split_cost + segments * 0.6 * split_tokens / abi.PREFILL_TOKENS

    capacity = abi.PREFILL_TOKENS if tokens <= abi.PREFILL_TOKENS else abi.LONG_PASS_TOKENS
    splits = [SplitK(cost(tokens), k_slices=1)]
    for whole_tokens in range(0, tokens, block) if block > abi.FEW_TOKENS else [0]:
        if whole_tokens + (tokens - whole_tokens) * segments <= PASS_K_SLICES * capacity:
            splits.append(SplitK(cost(whole_tokens), segments, whole_tokens))
    return min(splits)


@cache
def choose_segments(rows: int, columns: int, card: Card) -> int:
    """Returns the number of segments with which both short and long prompts fill the card."""

    def cost(segments: int) -> float:
        lengths = (abi.FEW_TOKENS, abi.PREFILL_TOKENS, abi.LONG_PASS_TOKENS)
        return math.prod(
            best_split(rows, columns, segments, tokens, card).cost for tokens in lengths
        )

    return min(range(1, min(columns, _MAX_SEGMENTS) + 1), key=cost)
