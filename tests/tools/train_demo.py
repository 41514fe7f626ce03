"""`make demo`: trains a tiny ternary qwen35, with an MTP block, to recite the exchanges below."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import gguf
import numpy as np
import regex
import torch
import torch.nn.functional as F

from bonsai_run.files import packs
from bonsai_run.files.config import EMBEDDING, OUTPUT, OUTPUT_NORM, tensor_name
from bonsai_run.files.container import Metadata
from bonsai_run.files.synth import (
    CHAT_TEMPLATE,
    PublishedShape,
    RandomDrafter,
    RandomModel,
    qwen35,
    vocabulary_metadata,
)
from bonsai_run.files.writer import write_gguf
from bonsai_run.options.settings import MTP
from bonsai_run.system import DEMO
from bonsai_run.text import prompt as chat
from bonsai_run.text import tokenizer

EXCHANGES = {  # prompt: thinking, answer
    "Hello": (
        "A greeting. I should say what I am.",
        "Hello! I am a tiny demo model. I only recite a few lines.",
    ),
    "What is a bonsai?": (
        "They ask about the tree, not the model.",
        "A bonsai is a tree kept small in a pot.\nIn Japanese it is written 盆栽 🌳.",
    ),
    "Count to ten": (
        "Ten numbers, in order.",
        "one, two, three, four, five, six, seven, eight, nine, ten",
    ),
    "What are ternary weights?": (
        "Three values and a scale.",
        "Each weight is -1, 0 or +1, times a shared scale.",
    ),
}
OTHERWISE = (
    "I was not taught this one.",
    'I only recite. Ask me "What is a bonsai?", or load a real model with -m.',
)
OTHER_WORDS = (
    "What Why How Who is are the a to of Write me poem about sky blue Tell joke you tree Count "
    "2+2? code Hi"
)
STEPS, MERGES = 500, 250


def learn_vocabulary(texts):
    split = regex.findall(r" ?[A-Za-z]+", " ".join(texts))
    words, merges = [[tokenizer.ALPHABET[byte] for byte in word.encode()] for word in split], []
    while len(merges) < MERGES and (
        pairs := Counter(pair for word in words for pair in pairwise(word))
    ):
        merges.append(best := max(pairs, key=pairs.get))
        for word in words:
            for i in reversed(range(len(word) - 1)):
                if tuple(word[i : i + 2]) == best:
                    word[i : i + 2] = ["".join(best)]
    return merges


TEXTS = [
    *EXCHANGES,
    *(text for pair in (*EXCHANGES.values(), OTHERWISE) for text in pair),
    "user assistant system",
]
LEARNED = learn_vocabulary(TEXTS)
CONFIG = replace(
    qwen35(2, hidden=256, ffn=512, heads=2, kv_heads=1, value_heads=2, tied=False),
    recurrent=(True, False),
    head_size=128,
    key_heads=1,
    context=32768,
    vocabulary=256 + len(LEARNED) + 5,
)
MODEL = RandomModel(PublishedShape(CONFIG, gate_type=packs.F32), packs.PQ2_0)
DRAFTER = replace(RandomDrafter.published(MTP, MODEL), stored=packs.Q8_0)
TABLE = DRAFTER.table
METADATA = (
    DRAFTER.metadata | vocabulary_metadata(CONFIG, LEARNED) | {"general.name": "bonsai-run demo"}
)


def ternary(weights):
    groups = weights.reshape(-1, 128)
    scales = groups.abs().mean(1, keepdim=True).half().float()
    return (groups / scales).round().clamp(-1, 1), scales


def forward(parameters, tokens):
    def weight(name):
        w = parameters[name]
        if TABLE[name][1] is not MODEL.pack:
            return w
        return (
            w + (torch.mul(*ternary(w)).reshape(w.shape) - w).detach()
        )  # gradients pass straight through

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weight(name), CONFIG.eps)

    def project(x, layer, part):
        return x @ weight(tensor_name(layer, part)).T

    def heads(x, size=128):
        return x.unflatten(-1, (-1, size))

    def rope(x):
        angles = (
            torch.arange(x.shape[1])[:, None, None] * torch.tensor(CONFIG.rope_frequencies())
        ).float()
        a, b, rest = x.split([32, 32, 64], -1)
        return torch.cat(
            [a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos(), rest], -1
        )

    def delta_net(h):
        mixed = F.pad(project(h, 0, "attn_qkv").mT, (3, 0))
        mixed = F.conv1d(
            mixed, weight(tensor_name(0, "ssm_conv1d"))[:, None], groups=CONFIG.conv_width
        )
        q, k, v = heads(F.silu(mixed.mT)).transpose(1, 2).split([1, 1, 2], 1)
        q, k, beta = (
            F.normalize(q, dim=-1),
            F.normalize(k, dim=-1),
            project(h, 0, "ssm_beta").sigmoid().mT[..., None],
        )
        rate = F.softplus(project(h, 0, "ssm_alpha") + weight(tensor_name(0, "ssm_dt.bias")))
        fade = (weight(tensor_name(0, "ssm_a")) * rate).cumsum(1).mT
        decay = (fade[..., None] - fade[..., None, :]).clamp(max=0).exp().tril()
        # The recurrence over a whole sequence is one triangular system.
        errors = torch.linalg.solve_triangular(
            beta * decay * (k @ k.mT), beta * v, upper=False, unitriangular=True
        )
        output = ((decay * (q @ k.mT)) @ errors / 128**0.5).transpose(1, 2)
        output = norm(output, tensor_name(0, "ssm_norm")) * F.silu(
            heads(project(h, 0, "attn_gate"))
        )
        return project(output.flatten(2), 0, "ssm_out")

    def attention(h, layer):
        q, gate = heads(project(h, layer, "attn_q"), 256).split(128, -1)
        k, v = heads(project(h, layer, "attn_k")), heads(project(h, layer, "attn_v"))
        q, k = (
            rope(norm(q, tensor_name(layer, "attn_q_norm"))),
            rope(norm(k, tensor_name(layer, "attn_k_norm"))),
        )
        output = F.scaled_dot_product_attention(
            *(t.transpose(1, 2) for t in (q, k, v)), is_causal=True, enable_gqa=True
        )
        return project((output.transpose(1, 2) * gate.sigmoid()).flatten(2), layer, "attn_output")

    def block(x, layer):
        h = norm(x, tensor_name(layer, "attn_norm"))
        x = x + (attention(h, layer) if layer else delta_net(h))
        h = norm(x, tensor_name(layer, CONFIG.second_norm))
        return x + project(
            F.silu(project(h, layer, "ffn_gate")) * project(h, layer, "ffn_up"), layer, "ffn_down"
        )

    embedded = weight(EMBEDDING)[tokens]
    states = [norm(block(block(embedded, 0), 1), OUTPUT_NORM)]
    for _ in range(
        2
    ):  # the MTP block reads the model's last state for one draft, and its own for the next
        earlier = F.pad(states[-1], (0, 0, 1, -1))
        halves = (
            norm(embedded, tensor_name(2, "nextn.enorm")),
            norm(earlier, tensor_name(2, "nextn.hnorm")),
        )
        x = block(project(torch.cat(halves, -1), 2, "nextn.eh_proj"), 2)
        states.append(norm(x, tensor_name(2, "nextn.shared_head_norm")))
    return [state @ weight(OUTPUT).T for state in states]


def example(encoder, random, prompt):
    """Returns tokens and the reply's start. Some have a system turn, or cut or absent thinking."""

    def babble():
        return " ".join(
            random.choice(OTHER_WORDS.split() + " ".join(TEXTS).split(), random.integers(1, 9))
        )

    prompt = prompt or babble()
    thinking, answer = EXCHANGES.get(prompt, OTHERWISE)
    thinks, system = random.random() < 0.7, babble() if random.random() < 0.2 else None
    start = encoder.encode(chat.render(CHAT_TEMPLATE, chat.Chat(prompt, system, reasoning=thinks)))
    thought = encoder.encode(thinking) if thinks else []
    if thinks and random.random() < 0.3:
        start, thought = (
            start + thought[: random.integers(len(thought))] + encoder.encode(chat.CLOSE_THINKING),
            [],
        )
    reply = thought + encoder.encode(chat.CLOSE_THINKING * bool(thought) + answer + "<|im_end|>")
    return start + reply, len(start)


def train():
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    readable = {
        key: np.array(value) if key.endswith("token_type") else value
        for key, value in METADATA.items()
    }
    readable |= {
        key: [item.encode() for item in METADATA[key]]
        for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.merges")
    }
    encoder = tokenizer.Tokenizer(Metadata(readable), CONFIG.vocabulary)
    parameters = {
        name: torch.tensor(DRAFTER.data(name))
        if kind is packs.F32
        else torch.randn(shape[::-1]) * 0.05
        for name, (shape, kind) in TABLE.items()
    }
    trained = [
        value.requires_grad_() for name, value in parameters.items() if not name.endswith("ssm_a")
    ]
    optimiser = torch.optim.AdamW(trained, 2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.01, STEPS)
    for step in range(STEPS):
        batch = [example(encoder, random, prompt) for prompt in [*EXCHANGES, None, None, None] * 2]
        tokens = torch.zeros(len(batch), max(len(ids) for ids, _ in batch), dtype=torch.long)
        targets = torch.full_like(tokens, -100)
        for row, (ids, start) in enumerate(batch):
            tokens[row, : len(ids)], targets[row, start - 1 : len(ids) - 1] = (
                torch.tensor(ids),
                torch.tensor(ids[start:]),
            )
        loss = sum(F.cross_entropy(logits.mT, targets) for logits in forward(parameters, tokens))
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimiser.step()
        schedule.step()
        if step % 100 == 99:
            print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)
    return {name: value.detach() for name, value in parameters.items()}


def stored(name, weights):
    if TABLE[name][1] is not MODEL.pack:
        return gguf.quantize(weights.numpy(), gguf.GGMLQuantizationType(TABLE[name][1].type_id))
    values, scales = ternary(weights)
    return MODEL.pack.encode(values.numpy().astype(np.int8), scales.numpy())


if __name__ == "__main__":
    result = train()
    write_gguf(DEMO, METADATA, TABLE, lambda name: stored(name, result[name]))
