"""Regenerates `data/drafts.json` with llama.cpp's drafters: `make oracle-drafts LLAMA_CPP=...`.

It links to llama-cpp-python's libraries, and takes their headers from that version's sources.
"""

import json
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

from bonsai_run.files import packs
from bonsai_run.files.checkpoint import open_checkpoint
from bonsai_run.files.config import EMBEDDING, OUTPUT
from bonsai_run.files.writer import write_gguf
from bonsai_run.options.settings import MTP
from tests.support.drafters import DRAFTERS, PROMPTS, draft_count, open_pair
from tests.tools.oracle import f32_twin

DATA = Path(__file__).parents[1] / "data" / "drafts.json"
EXACT = "-t 1 -c 512 -fa off -ctk f32 -ctv f32 -ctkd f32 -ctvd f32 --temp 0 --spec-draft-p-min 0"


def build(sources, program):
    libraries = Path(sysconfig.get_path("purelib"), "lib")
    includes = [
        f"-I{sources / folder}" for folder in ("common", "include", "ggml/include", "vendor")
    ]
    links = [
        f"-L{libraries}",
        f"-Wl,--disable-new-dtags,-rpath,{libraries}",
        "-lllama-common",
        "-lllama",
        "-lggml",
        "-lggml-base",
    ]
    subprocess.run(
        ["g++", "-std=c++17", Path(__file__).with_suffix(".cpp"), *includes, *links, "-o", program],
        check=True,
    )


def write_without_noise_levels(drafter, model, target_weights, path):
    """llama.cpp has no log-SNR input, so its two vectors go into an embedding for the drafter."""
    fc1, fc2 = (drafter.data(f"log_snr_fc{i}.weight") for i in (1, 2))

    def level(tau):
        angles = tau * 10000 ** (-np.arange(64) / 64)
        x = fc1 @ np.concatenate([np.sin(angles), np.cos(angles)]) + drafter.data(
            "log_snr_fc1.bias"
        )
        return fc2 @ (x / (1 + np.exp(-x))) + drafter.data("log_snr_fc2.bias")

    is_mask = np.arange(model.config.vocabulary)[:, None] == model.mask_token
    embedding = (target_weights(EMBEDDING) + np.where(is_mask, level(0), level(1000))).astype(
        np.float32
    )
    tables = {EMBEDDING: embedding, OUTPUT: target_weights(drafter.target.shape.config.head)}
    table = {name: entry for name, entry in drafter.table.items() if "log_snr" not in name}
    table |= {name: (array.shape[::-1], packs.F32) for name, array in tables.items()}
    write_gguf(
        path,
        drafter.metadata,
        table,
        lambda name: tables[name] if name in tables else drafter.data(name),
    )


def llama_drafts(program, drafter, folder):
    _, model = open_pair(drafter, folder)
    metadata, table, weights = f32_twin(drafter.target, open_checkpoint(folder / "target.gguf"))
    arguments = [
        "-m",
        folder / "twin.gguf",
        "--spec-type",
        model.kind,
        "--spec-draft-n-max",
        str(draft_count(drafter)),
    ]
    if model.kind == MTP:
        metadata |= {
            key: value for key, value in drafter.metadata.items() if key.startswith("qwen35.")
        }
        both = drafter.table | table
        write_gguf(
            folder / "twin.gguf",
            metadata,
            both,
            lambda name: (weights if name in table else drafter.data)(name),
        )
    else:
        write_gguf(folder / "twin.gguf", metadata, table, weights)
        if model.log_snr:
            write_without_noise_levels(drafter, model, weights, folder / "drafter.gguf")
        arguments += ["-md", folder / "drafter.gguf"]
    lines = "".join(" ".join(map(str, prompt)) + "\n" for prompt in PROMPTS)
    done = subprocess.run(
        [program, *arguments, *EXACT.split()], input=lines, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return [
        list(map(int, line.split()[1:]))
        for line in done.stdout.splitlines()
        if line.startswith("draft:")
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        build(Path(sys.argv[1]), oracle := Path(scratch, "oracle"))
        drafts = {
            name: llama_drafts(oracle, drafter, Path(scratch)) for name, drafter in DRAFTERS.items()
        }
    DATA.write_text(
        "{\n"
        + ",\n".join(f' "{name}": {json.dumps(rows)}' for name, rows in drafts.items())
        + "\n}\n"
    )
