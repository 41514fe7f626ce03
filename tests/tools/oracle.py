"""Regenerates `data/oracle.npz` with llama.cpp: run `make oracle`.

For each case it keeps llama.cpp's logits on an F32 twin, and the error of llama.cpp's packed
kernels. For a rotated case that error is taken on the same weights unrotated, and it also keeps
llama.cpp's logits on the rotated file itself.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, quants

from bonsai_run.files import packs
from bonsai_run.files.checkpoint import open_checkpoint
from bonsai_run.files.config import EMBEDDING
from bonsai_run.files.writer import write_gguf
from tests.support.models import CASES, KEPT_LOGITS, relative_error

DATA = Path(__file__).parents[1] / "data" / "oracle.npz"


def llama_logits(path, tokens, cache_type, prepare=lambda llama: None):
    from llama_cpp import Llama

    settings = dict(
        n_ctx=len(tokens) + 8, n_batch=512, flash_attn=False, type_k=cache_type, type_v=cache_type
    )
    llama = Llama(str(path), logits_all=True, verbose=False, **settings)
    prepare(llama)
    llama.eval(tokens)
    return np.array(llama.scores[: len(tokens)])


def f32_twin(model, checkpoint):
    """Returns the model's metadata, table and data, unpacked and unrotated by the definition."""
    config, block, metadata = checkpoint.config, model.shape.rotation_block, model.metadata
    if block:
        index = np.arange(block)
        transform = ((-1.0) ** np.bitwise_count(index[:, None] & index) / np.sqrt(block)).astype(
            np.float32
        )
        widths = metadata["prism.hadamard.sign_widths"]
        signs = dict(
            zip(
                widths,
                np.split(metadata["prism.hadamard.sign_values"], np.cumsum(widths)[:-1]),
                strict=True,
            )
        )

    def data(name):
        weights = checkpoint.tensors[name].floats()
        if block and name in (*metadata["prism.hadamard.weight_names"], EMBEDDING):
            weights = (weights.reshape(-1, block) @ transform).reshape(weights.shape) * signs[
                weights.shape[1]
            ]
            if "ssm_out" in name:
                repeats, old = config.value_heads // config.key_heads, np.arange(config.value_heads)
                new = old % config.key_heads * repeats + old // config.key_heads
                weights = weights.reshape(len(weights), config.value_heads, -1)[:, new]
        return np.ascontiguousarray(weights, np.float32)

    plain = {key: value for key, value in metadata.items() if not key.startswith("prism.")} | {
        "general.file_type": 0
    }
    return plain, {name: (shape, packs.F32) for name, (shape, _) in model.table.items()}, data


def write_mainline_pack(model, checkpoint, path):
    """The same weights in a pack that llama.cpp reads: it knows ternary only in groups of 64."""
    if model.pack in (packs.Q1_0, packs.Q2_0, packs.TQ1_0, packs.TQ2_0):
        return checkpoint.path

    def data(name):
        if model.table[name][1] is not model.pack:
            return model.data(name)
        groups = checkpoint.tensors[name].floats().reshape(-1, 64)
        return packs.Q2_0.encode(np.sign(groups).astype(np.int8), np.abs(groups).max(axis=1))

    table = {
        name: (shape, packs.Q2_0 if kind is model.pack else kind)
        for name, (shape, kind) in model.table.items()
    }
    write_gguf(path, model.metadata | {"general.file_type": packs.Q2_0.file_type}, table, data)
    return path


def as_q8_0(model, checkpoint, path):
    def data(name):
        weights = checkpoint.tensors[name].floats()
        return (
            quants.quantize(weights, GGMLQuantizationType.Q8_0)
            if table[name][1] is packs.Q8_0
            else weights
        )

    table = {
        name: (shape, kind if kind is packs.F32 else packs.Q8_0)
        for name, (shape, kind) in model.table.items()
    }
    write_gguf(path, model.metadata, table, data)
    return open_checkpoint(path)


def measure(case, folder):
    def kept(path, cache_type):
        return llama_logits(path, case.tokens, cache_type)[case.compared, :KEPT_LOGITS]

    def exact_and_packed(model):
        checkpoint = open_checkpoint(model.write(folder / "model.gguf"))
        write_gguf(folder / "twin.gguf", *f32_twin(model, checkpoint))
        exact = kept(folder / "twin.gguf", packs.F32.type_id)
        # The GPU keeps floats as Q8_0 does, so that is their yardstick.
        if not isinstance(checkpoint.pack, packs.Pack):
            checkpoint = as_q8_0(model, checkpoint, folder / "q8_0.gguf")
        packed = write_mainline_pack(model, checkpoint, folder / "packed.gguf")
        return exact, kept(packed, packs.F16.type_id)

    exact, packed = exact_and_packed(case.model)
    results = {"": exact}
    if case.model.shape.rotation_block:
        results[" rotated"] = packed
        unrotated = replace(case.model, shape=replace(case.model.shape, rotation_block=0))
        exact, packed = exact_and_packed(unrotated)
    return results | {" error": relative_error(packed, exact)}


if __name__ == "__main__":
    results = {}
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            measured = measure(case, Path(folder))
        results |= {name + suffix: value for suffix, value in measured.items()}
        print(
            f"{name}: llama.cpp's packed kernels are off by {results[f'{name} error']:.4f}",
            flush=True,
        )
    np.savez_compressed(DATA, **results)
