"""The model drafters in plain NumPy: what their kernels are tested against, and the CPU's drafters."""

from collections.abc import Callable

import numpy as np

from bonsai_run.cpu.reference import Memory, Reference, attend, matmul, rms_norm, rope, sigmoid, silu
from bonsai_run.files.config import EMBEDDING, OUTPUT, OUTPUT_NORM, tensor_name
from bonsai_run.files.drafter import DSPARK, MTP, DraftModel
from bonsai_run.files.packs import Floats

ABSENT = -1e30  # the score of a token that a short head lacks


def noise_levels(model: DraftModel) -> Floats:
    """What DSpark adds to each row of its block: one vector for the anchor, another for masks."""
    angles = np.array([1000] + [0] * model.max_drafts)[:, None] * 10000 ** (-np.arange(64) / 64)
    x = np.hstack([np.sin(angles), np.cos(angles)]) @ model.tensors["log_snr_fc1.weight"].floats().T
    x += model.vector("log_snr_fc1.bias")
    x = silu(x).astype(np.float32) @ model.tensors["log_snr_fc2.weight"].floats().T
    return np.asarray(x + model.vector("log_snr_fc2.bias"))


class ReferenceDrafter:
    """For one sequence."""

    def __init__(self, model: DraftModel, target: Reference, context: int) -> None:
        self.model, self.config, self.target = model, model.config, target
        self.memory = Memory(model.config, context + 1)
        self.last_state = np.zeros((1, model.config.hidden), np.float32)  # the target's, for MTP
        self.scores: list[Floats] = []  # that the last draft's tokens were chosen by

    def project(self, x: Floats, name: str) -> Floats:
        return matmul(x, self.model.tensors[name])

    def norm(self, x: Floats, name: str) -> Floats:
        return rms_norm(x, self.model.vector(name), self.config.eps)

    def embed(self, tokens: list[int]) -> Floats:
        own = self.model.tensors.get(EMBEDDING)
        return own.floats(list(tokens)) if own else self.target.embed(tokens)

    def scores_by(self, x: Floats, name: str) -> Floats:
        """For every token, also if the matrix has rows for only some."""
        if self.model.head_tokens is None:
            return self.project(x, name)
        scores = np.full((len(x), self.config.vocabulary), ABSENT, np.float32)
        scores[:, self.model.head_tokens] = self.project(x, name)
        return scores

    def head(self, y: Floats) -> Floats:
        has_own = OUTPUT in self.model.tensors
        return self.scores_by(y, OUTPUT) if has_own else self.target.project(y, self.target.config.head)

    def store(self, layer: int, h: Floats, position: int) -> None:
        c = self.config
        k, v = (self.project(h, tensor_name(layer, f"attn_{part}")).reshape(len(h), c.kv_heads, -1) for part in "kv")
        k = rope(self.norm(k, tensor_name(layer, "attn_k_norm")), position, c)
        for part, new in zip(self.memory.layers[layer], (k, v), strict=True):
            part[:, position : position + len(h)] = new.swapaxes(0, 1)

    def attention(self, layer: int, h: Floats, position: int) -> Floats:
        c = self.config
        self.store(layer, h, position)
        q, gate = np.split(
            self.project(h, tensor_name(layer, "attn_q")).reshape(len(h), c.heads, -1), [c.head_size], -1
        )
        q = rope(self.norm(q, tensor_name(layer, "attn_q_norm")), position, c)
        keys, values = (part[:, : position + len(h)] for part in self.memory.layers[layer])
        result = attend(q, keys, values, self.model.windows[layer])
        result = result * sigmoid(gate) if c.gated_queries else result
        return self.project(result.reshape(len(h), -1), tensor_name(layer, "attn_output"))

    def feed_forward(self, layer: int, h: Floats, position: int) -> Floats:
        gate, up = (self.project(h, tensor_name(layer, f"ffn_{part}")) for part in ("gate", "up"))
        return self.project(silu(gate) * up, tensor_name(layer, "ffn_down"))

    def wrap(
        self, layer: int, part: str, block: Callable[[int, Floats, int], Floats], h: Floats, position: int
    ) -> Floats:
        """DFlash2 convolves over the block's rows before and after each half of a layer."""
        if not (base := self.model.tensors.get(f"blk.{layer}.{part}_conv_base")):
            return block(layer, h, position)
        dynamic = self.project(h, tensor_name(layer, f"{part}_conv_proj")).reshape(len(h), 2, 2, -1)
        kernel = base.floats().reshape(2, 2, -1) + dynamic.repeat(self.model.conv_group, axis=-1)

        def convolve(side: int, z: Floats) -> Floats:
            return np.asarray(kernel[:, side, 0] * z + kernel[:, side, 1] * np.vstack([0 * z[:1], z[:-1]]))

        return convolve(1, block(layer, convolve(0, h), position))

    def layers(self, x: Floats, position: int) -> Floats:
        for layer in range(len(self.config.recurrent)):
            x = x + self.wrap(layer, "attn", self.attention, self.norm(x, tensor_name(layer, "attn_norm")), position)
            h = self.norm(x, tensor_name(layer, self.config.second_norm))
            x = x + self.wrap(layer, "ffn", self.feed_forward, h, position)
        return self.norm(x, OUTPUT_NORM)

    def mtp_input(self, tokens: list[int], states: Floats) -> Floats:
        halves = self.norm(self.embed(tokens), "nextn.enorm.weight"), self.norm(states, "nextn.hnorm.weight")
        return self.project(np.hstack(halves), "nextn.eh_proj.weight")

    @np.errstate(all="ignore")  # a broken drafter only drafts badly
    def feed(self, position: int, tokens: list[int], taps: Floats) -> None:
        """Takes in positions that the target has run. `taps` are the residuals that it reads, side by side."""
        if self.model.kind == MTP:
            states = np.vstack([self.last_state, self.target.norm(taps, OUTPUT_NORM)])
            self.last_state[:] = states[-1:]
            h = self.norm(self.mtp_input(tokens, states[:-1]), tensor_name(0, "attn_norm"))
        else:
            h = self.norm(self.project(taps, "fc.weight"), "enc.output_norm.weight")
        for layer in range(len(self.config.recurrent)):
            self.store(layer, h, position)

    def block_scores(self, y: Floats, logits: Floats, previous: int) -> Floats:
        tensors = self.model.tensors
        if self.model.kind == DSPARK:
            return np.asarray(
                logits + self.scores_by(tensors["markov_w1.weight"].floats([previous]), "markov_w2.weight")[0]
            )
        best = np.argsort(-logits)[: self.model.top_k].tolist()
        query = tensors["selector_predecessor.weight"].floats([previous]) * self.project(
            y[None], "selector_hidden.weight"
        )
        scores = np.full_like(logits, -np.inf)
        scores[best] = logits[best] + tensors["selector_successor.weight"].floats(best) @ query[0]
        return scores

    @np.errstate(all="ignore")
    def draft(self, position: int, anchor: int, count: int, forced: list[int] | None = None) -> list[int]:
        """`forced` stands in for the first drafts as the input of those after them."""
        model = self.model
        state = self.last_state
        drafts = [anchor]
        self.scores = []
        if model.kind != MTP:
            x = self.embed([anchor] + [model.mask_token] * (count + model.skips_anchor - 1))
            x = x + noise_levels(model)[: len(x)] if model.log_snr else x
            self.states = self.layers(x, position)[int(model.skips_anchor) :]
            self.logits = self.head(self.states)
        for j in range(count):
            previous = forced[j - 1] if forced and j else drafts[-1]
            if model.kind == MTP:
                state = self.layers(self.mtp_input([previous], state), position + j)
                self.scores.append(self.head(state)[0])
            else:
                self.scores.append(self.block_scores(self.states[j], self.logits[j], previous))
            drafts.append(int(self.scores[-1].argmax()))
        return drafts[1:]
