"""The draft models in plain NumPy. The CPU engine runs them, and the kernels are tested on them."""

from collections.abc import Callable, Iterable

import numpy as np

from bonsai_run.cpu.reference import Reference, SequenceState, attend, rms_norm, sigmoid, silu
from bonsai_run.files.config import EMBEDDING, OUTPUT, OUTPUT_NORM, tensor_name
from bonsai_run.files.drafter import DraftModel
from bonsai_run.files.packs import Floats
from bonsai_run.options.settings import DSPARK, MTP

ABSENT = -1e30  # The score of a token that a short head lacks.


def probability_of_best(scores: Floats, candidates: int) -> float:
    best = np.sort(scores)[-candidates:]
    return float(1 / np.exp(best - best[-1]).sum())


def confidences(model: DraftModel, residuals: Floats, previous: list[int]) -> list[float]:
    """Returns DSpark's confidence in each draft, from its residual and the token before it."""
    weights, *bias = (tensor.floats().ravel() for tensor in model.confidence_head)
    states = rms_norm(residuals, model.checkpoint.vector(OUTPUT_NORM), model.config.eps)
    inputs = np.hstack([states, model.tensors["markov_w1.weight"].floats(previous)])
    return [*sigmoid(inputs @ weights + sum(bias)).tolist()]


def likely_part(drafts: list[int], probabilities: Iterable[float], minimum: float) -> list[int]:
    """Returns the drafts before the first one whose probability is below the minimum."""
    for index, probability in enumerate(probabilities):
        if probability < minimum:
            return drafts[:index]
    return drafts


def noise_levels(model: DraftModel) -> Floats:
    """Returns what DSpark adds to each input: one vector for the anchor, another for the masks."""
    angles = np.array([1000] + [0] * model.max_drafts)[:, None] * 10000 ** (-np.arange(64) / 64)
    x = np.hstack([np.sin(angles), np.cos(angles)]) @ model.tensors["log_snr_fc1.weight"].floats().T
    x += model.checkpoint.vector("log_snr_fc1.bias")
    x = silu(x).astype(np.float32) @ model.tensors["log_snr_fc2.weight"].floats().T
    return np.asarray(x + model.checkpoint.vector("log_snr_fc2.bias"))


class ReferenceDrafter(Reference):
    """Drafts for one sequence. A drafter has a model's layers, with other inputs and head."""

    def __init__(self, model: DraftModel, target: Reference, context: int) -> None:
        super().__init__(model.checkpoint)
        self.model = model
        self.target = target
        self.state = SequenceState(model.config, context + 1)
        # The target's hidden state at its last position, which MTP starts from.
        self.last_hidden_state = np.zeros((1, model.config.hidden), np.float32)
        self.scores: list[Floats] = []  # The last call of `draft` chose its tokens by these.

    def embed(self, tokens: list[int]) -> Floats:
        return (
            super().embed(list(tokens))
            if EMBEDDING in self.model.tensors
            else self.target.embed(tokens)
        )

    def scores_by(self, x: Floats, name: str) -> Floats:
        """Returns a score for every token, even if the matrix has rows for only some of them."""
        if self.model.head_tokens is None:
            return self.project(x, name)
        scores = np.full((len(x), self.config.vocabulary), ABSENT, np.float32)
        scores[:, self.model.head_tokens] = self.project(x, name)
        return scores

    def logits_of(self, y: Floats) -> Floats:
        if OUTPUT in self.model.tensors:
            return self.scores_by(y, OUTPUT)
        return self.target.project(y, self.target.config.head)

    def attend(self, layer: int, queries: Floats, keys: Floats, values: Floats) -> Floats:
        return attend(queries, keys, values, self.model.windows[layer])

    def around(self, layer: int, part: str, block: Callable[[Floats], Floats], h: Floats) -> Floats:
        """DFlash2 convolves over the block's tokens before and after each half of a layer."""
        base = self.model.tensors.get(f"blk.{layer}.{part}_conv_base")
        if not base:
            return block(h)
        dynamic = self.project(h, tensor_name(layer, f"{part}_conv_proj")).reshape(len(h), 2, 2, -1)
        kernel = base.floats().reshape(2, 2, -1) + dynamic.repeat(self.model.conv_group, axis=-1)

        def convolve(side: int, z: Floats) -> Floats:
            previous = np.vstack([0 * z[:1], z[:-1]])
            return np.asarray(kernel[:, side, 0] * z + kernel[:, side, 1] * previous)

        return convolve(1, block(convolve(0, h)))

    def states_of(self, x: Floats, position: int) -> Floats:
        self.residuals = self.layers(self.state, position, x)
        return self.norm(self.residuals, OUTPUT_NORM)

    def mtp_input(self, tokens: list[int], states: Floats) -> Floats:
        embedded = self.norm(self.embed(tokens), "nextn.enorm.weight")
        hidden = self.norm(states, "nextn.hnorm.weight")
        return self.project(np.hstack([embedded, hidden]), "nextn.eh_proj.weight")

    @np.errstate(all="ignore")  # A broken drafter only drafts badly.
    def feed(self, position: int, tokens: list[int], hidden_states: Floats) -> None:
        """Fills the drafter's KV cache for positions that the target has run.

        `hidden_states` holds the inputs of the layers that the drafter reads, side by side.
        """
        if self.model.kind == MTP:
            states = np.vstack(
                [self.last_hidden_state, self.target.norm(hidden_states, OUTPUT_NORM)]
            )
            self.last_hidden_state[:] = states[-1:]
            h = self.norm(self.mtp_input(tokens, states[:-1]), tensor_name(0, "attn_norm"))
        else:
            h = self.norm(self.project(hidden_states, "fc.weight"), "enc.output_norm.weight")
        for layer in range(len(self.config.recurrent)):
            self.append(
                self.state, position, layer, *self.project_all(layer, h, "attn_k", "attn_v")
            )

    def block_scores(self, y: Floats, logits: Floats, previous: int) -> Floats:
        """Returns the scores for one row of a block, given the token that came before it."""
        tensors = self.model.tensors
        if self.model.kind == DSPARK:
            bias = self.scores_by(
                tensors["markov_w1.weight"].floats([previous]), "markov_w2.weight"
            )[0]
            return np.asarray(logits + bias)
        best = np.argsort(-logits)[: self.model.top_k].tolist()
        selector = self.project(y[None], "selector_hidden.weight")
        query = tensors["selector_predecessor.weight"].floats([previous]) * selector
        scores = np.full_like(logits, -np.inf)
        scores[best] = logits[best] + tensors["selector_successor.weight"].floats(best) @ query[0]
        return scores

    @np.errstate(all="ignore")
    def draft(
        self, position: int, anchor: int, count: int, forced: list[int] | None = None
    ) -> list[int]:
        """Returns `count` drafts. If `forced` is given, each draft follows those tokens instead."""
        model = self.model
        state = self.last_hidden_state
        drafts = [anchor]
        self.scores = []
        if model.kind != MTP:
            x = self.embed([anchor] + [model.mask_token] * (count + model.skips_anchor - 1))
            x = x + noise_levels(model)[: len(x)] if model.log_snr else x
            self.states = self.states_of(x, position)[int(model.skips_anchor) :]
            self.logits = self.logits_of(self.states)
        for j in range(count):
            previous = forced[j - 1] if forced and j else drafts[-1]
            if model.kind == MTP:
                state = self.states_of(self.mtp_input([previous], state), position + j)
                self.scores.append(self.logits_of(state)[0])
            else:
                self.scores.append(self.block_scores(self.states[j], self.logits[j], previous))
            drafts.append(int(self.scores[-1].argmax()))
        return drafts[1:]

    @np.errstate(all="ignore")
    def probabilities(self, anchor: int, drafts: list[int]) -> list[float]:
        """Returns the probability of each draft that the last call of `draft` gave."""
        if self.model.confidence_head:
            return confidences(self.model, self.residuals[-len(drafts) :], [anchor, *drafts[:-1]])
        return [probability_of_best(scores, self.model.candidates) for scores in self.scores]
