"""Scores a request's choices whole, and chooses among them.

The choices form a trie behind the prompt. One probe scores all first tokens, and then each probe
runs one choice's other tokens, until those that are left could not matter.
"""

import math
import random
from collections.abc import Iterable, Sequence
from functools import lru_cache

from bonsai_run.engine import Probe, Sampled, Scores
from bonsai_run.options.sampling import Sampling
from bonsai_run.text.tokenizer import Tokenizer

_NEGLIGIBLE = math.log(5e-5)  # Unscored choices may hold this much, beside the scored ones' sum.
_ROOT = 0


def _log_sum(logprobs: Iterable[float]) -> float:
    values = list(logprobs)
    top = max(values, default=-math.inf)
    if top == -math.inf:
        return top
    return top + math.log(sum(math.exp(value - top) for value in values))


def _as_sampled(token: int, logprobs: dict[int, float]) -> Sampled:
    """Returns a token as if it had been sampled from among these."""
    total = _log_sum(logprobs.values())
    allowed = [(each, value - total) for each, value in logprobs.items() if value > -math.inf]
    likeliest = sorted(allowed, key=lambda entry: -entry[1])
    return Sampled(token, logprobs=((token, logprobs[token] - total), *likeliest))


class _Trie:
    """The tokens of some choices. A node is a number, and stands for a prefix of tokens."""

    def __init__(self, texts: tuple[str, ...], tokenizer: Tokenizer) -> None:
        self.children: list[dict[int, int]] = [{}]  # For each node, by token.
        self.tokens = {text: tokenizer.encode(tokenizer.escape(text, tags=True)) for text in texts}
        self.paths = {text: self._insert(tokens) for text, tokens in self.tokens.items()}
        text_at = {path[-1]: text for text, path in self.paths.items()}
        # For each choice, the longest other choice that it begins with.
        self.begins_with = {
            text: next((text_at[node] for node in reversed(path[:-1]) if node in text_at), None)
            for text, path in self.paths.items()
        }

    def _insert(self, tokens: list[int]) -> list[int]:
        path = [_ROOT]
        for token in tokens:
            children = self.children[path[-1]]
            if token not in children:
                children[token] = len(self.children)
                self.children.append({})
            path.append(children[token])
        return path


_trie_of = lru_cache(16)(_Trie)


class Chooser:
    """Chooses one answer. `sampling` gives it a temperature and a seed, and nothing else."""

    def __init__(self, choices: Sequence[str], tokenizer: Tokenizer, sampling: Sampling) -> None:
        self.probabilities: dict[str, float] | None = None  # `choose` sets these three.
        self.coverage: float | None = None
        self.chosen: str | None = None
        self._trie = _trie_of(tuple(choices), tokenizer)
        self.longest = max(map(len, self._trie.tokens.values()))
        self._end_of_turn = tokenizer.end_of_turn
        self._sampling = sampling
        self._position = 0  # Of the token before the choices.
        self._logprobs: dict[int, float] = {}  # For each node that has been scored.
        self._probed_nodes: list[int] = []
        self._openers: tuple[int, ...] = ()

    def first_probe(self, position: int, openers: list[int]) -> Probe:
        """Starts afresh. `openers` are tags that the model may say in place of a choice."""
        self._position = position
        self._logprobs = {_ROOT: 0.0}
        self._probed_nodes = [_ROOT]
        self._openers = tuple(openers)
        return Probe(position, [(*self._trie.children[_ROOT], *openers)])

    def _draw(self, logprobs: list[float], purpose: str) -> int:
        """Returns the index of the likeliest, or of one that is drawn at the temperature."""
        top = max(logprobs)
        temperature = self._sampling.temperature
        if not temperature:
            return logprobs.index(top)
        weights = [math.exp((logprob - top) / temperature) for logprob in logprobs]
        draws = random.Random(f"{self._sampling.seed} {self._position} {purpose}")
        return draws.choices(range(len(weights)), weights)[0]

    def take_scores(self, scores: list[Scores]) -> Sampled | None:
        """Takes the last probe's scores. Returns an opener if the model says that instead."""
        for node, scored in zip(self._probed_nodes, scores, strict=True):
            children = self._trie.children[node].values()
            for child, logprob in zip(children, scored.logprobs, strict=False):
                self._logprobs.setdefault(child, self._logprobs[node] + logprob)
        if self._probed_nodes != [_ROOT] or not self._openers:
            return None
        tokens = [*self._trie.children[_ROOT], *self._openers]
        logprobs = list(scores[0].logprobs)
        token = tokens[self._draw(logprobs, "opener")]
        if token not in self._openers:
            return None
        return _as_sampled(token, dict(zip(tokens, logprobs, strict=True)))

    def _logprob_of(self, text: str) -> float:
        return self._logprobs.get(self._trie.paths[text][-1], -math.inf)

    def _log_coverage(self) -> float:
        outermost = (text for text, shorter in self._trie.begins_with.items() if shorter is None)
        return _log_sum(map(self._logprob_of, outermost))

    def next_probe(self) -> Probe | None:
        """Returns the probe of the likeliest choice that is unscored, if any could matter."""
        trie = self._trie
        unscored = {}  # A choice for each scored node behind which some are unscored.
        for text, path in trie.paths.items():
            if path[-1] not in self._logprobs:
                unscored[next(node for node in reversed(path) if node in self._logprobs)] = text
        at_most = _log_sum(self._logprobs[node] for node in unscored)
        # A high temperature makes even a tiny probability count.
        may_skip = self._sampling.temperature <= 1
        if not unscored or (may_skip and at_most < self._log_coverage() + _NEGLIGIBLE):
            return None
        text = unscored[max(unscored, key=self._logprobs.__getitem__)]
        self._probed_nodes = trie.paths[text][1:-1]
        targets = [tuple(trie.children[node]) for node in self._probed_nodes]
        return Probe(self._position + 1, targets, trie.tokens[text][:-1])

    def _log_shares(self) -> dict[str, float]:
        """Returns each choice's log-probability, without that of the longer ones that it begins."""
        left = dict.fromkeys(self._trie.paths, 1.0)
        for text, shorter in self._trie.begins_with.items():
            if shorter is not None and self._logprob_of(text) > -math.inf:
                left[shorter] -= math.exp(self._logprob_of(text) - self._logprob_of(shorter))
        return {
            text: self._logprob_of(text) + math.log(fraction) if fraction > 0 else -math.inf
            for text, fraction in left.items()
        }

    def choose(self) -> list[Sampled]:
        """Returns the tokens of the chosen answer, up to the end of the turn.

        Their logprobs are those of the choices that go on with each token, so they add up to the
        answer's.
        """
        shares = self._log_shares()
        total = _log_sum(shares.values())
        self.coverage = min(1.0, math.exp(total))
        self.probabilities = {text: math.exp(share - total) for text, share in shares.items()}
        self.chosen = list(shares)[self._draw(list(shares.values()), "choice")]

        remaining = {text: [*self._trie.tokens[text], self._end_of_turn] for text in shares}
        answer = []
        for index, token in enumerate(remaining[self.chosen]):
            by_token: dict[int, list[float]] = {}
            for text, tokens in remaining.items():
                by_token.setdefault(tokens[index], []).append(shares[text])
            answer.append(_as_sampled(token, {key: _log_sum(by_token[key]) for key in by_token}))
            remaining = {
                text: tokens for text, tokens in remaining.items() if tokens[index] == token
            }
        return answer
