"""Qwen's real vocabulary, for the tests that find a copy beside the checkout."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from bonsai_run.files.container import Metadata
from bonsai_run.text.tokenizer import Tokenizer

QWEN = Path(__file__).parents[3] / "shared" / "data" / "qwen2-vocab"


@cache
def qwen_tokenizer(pattern="qwen2"):
    if not QWEN.exists():
        pytest.skip(f"needs Qwen's vocabulary in {QWEN}")
    ids = json.loads((QWEN / "vocab.json").read_bytes())
    tokens = [token.encode() for token in sorted(ids, key=ids.get)]
    lines = (QWEN / "merges.txt").read_bytes().splitlines()
    keys = {
        "model": "gpt2",
        "pre": pattern,
        "tokens": tokens,
        "merges": [line for line in lines if not line.startswith(b"#version")],
        "token_type": np.ones(len(tokens)),
    }
    metadata = Metadata({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    return Tokenizer(metadata, len(tokens))
