"""Regenerates `data/tokens.json`, a small vocabulary and llama.cpp's ids on it: run `make oracle`.

The merges are learned on text that was not split into words, so any wrong split changes the ids.
"""

import json
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from bonsai_run.files.packs import Q1_0
from bonsai_run.files.synth import RandomModel, vocabulary_metadata
from bonsai_run.files.writer import write_gguf
from bonsai_run.text.tokenizer import ALPHABET
from tests.support.models import SMALL_QWEN3

DATA = Path(__file__).parents[1] / "data" / "tokens.json"
PATTERNS = ("qwen2", "qwen35")
TEXTS = [
    "The old pine isn't tall; "
    "it's been pruned. They'LL say we'Ve overdone it, I'm sure, and you'd agree.",
    "In 1987 it cost $12,345.67 (or 10000 yen): 3.5% more than in '86!",
    "def water(tree):\n    if tree.dry:\n\t\treturn {'litres': 2}  # done\r\n\r\n\n",
    "  two spaces   three,\ttabs\t\tand a trailing run   ",
    "wait...\n\n\nwhat?!\n  \n - a list -- of -dashes- & symbols <<>>",
    "盆栽は小さな木です。水をやりましょう！ 分재 한 그루",  # noqa: RUF001
    "caf\u00e9 cafe\u0301 na\u0308ive A\u030angstro\u0308m \u0301alone",
    "पेड़ को पानी दो। ต้นไม้เล็ก شَجَرَة صَغِيرَة",
    "\u00a0no-break\u2003em\u3000wide ٣٤ ½ Ⅷ 🌳🌳 👩\u200d🌾!",
    "<|im_start|>user\n<think>hm</think><|im_end|><|im_en <think",
    "aaaaaaaaa ababababab",
]


def learn_merges(count):
    texts, merges = [[ALPHABET[byte] for byte in text.encode()] for text in TEXTS], []
    known = set(ALPHABET)
    while len(merges) < count:
        pairs = Counter(
            pair for text in texts for pair in pairwise(text) if "".join(pair) not in known
        )
        best = max(pairs, key=lambda pair: (pairs[pair], -len("".join(pair))))
        merges.append(" ".join(best))
        known.add("".join(best))
        for text in texts:
            for i in reversed(range(len(text) - 1)):
                if tuple(text[i : i + 2]) == best:
                    text[i : i + 2] = ["".join(best)]
    return merges


def write_model(merges, pattern, folder):
    config = replace(SMALL_QWEN3.config, vocabulary=len(merges) + 261)
    model = RandomModel(replace(SMALL_QWEN3, config=config), Q1_0)
    vocabulary = vocabulary_metadata(config, [merge.split(" ") for merge in merges]) | {
        "tokenizer.ggml.pre": pattern
    }
    write_gguf(folder / "model.gguf", model.metadata | vocabulary, model.table, model.data)
    return folder / "model.gguf"


if __name__ == "__main__":
    from llama_cpp import Llama

    results = {"merges": learn_merges(400)}
    for name in PATTERNS:
        with tempfile.TemporaryDirectory() as scratch:
            llama = Llama(
                str(write_model(results["merges"], name, Path(scratch))),
                vocab_only=True,
                verbose=False,
            )
            results[name] = [
                " ".join(map(str, llama.tokenize(text.encode(), False, True))) for text in TEXTS
            ]
    lines = (f' "{key}": {json.dumps(value, ensure_ascii=False)}' for key, value in results.items())
    DATA.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
