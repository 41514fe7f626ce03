"""Regenerates `data/adapters.npz` with llama.cpp: run `make oracle`.

For each case it keeps llama.cpp's logits on an F32 twin that has the adapters added in, and on the
packed, perhaps rotated file with llama.cpp applying the adapters itself. As in `oracle.py`, it
takes llama.cpp's own error on the same weights unrotated.
"""

import ctypes
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from gguf import GGUFReader

from bonsai_run.files import packs
from bonsai_run.files.checkpoint import open_checkpoint
from bonsai_run.files.writer import write_gguf
from tests.support.adapters import ADAPTED
from tests.support.models import KEPT_LOGITS, relative_error
from tests.tools.oracle import f32_twin, llama_logits, write_mainline_pack

DATA = Path(__file__).parents[1] / "data" / "adapters.npz"


def change_of(name, files):
    """Returns what the adapters add to a matrix, by the definition and through `gguf`."""
    change = np.float32(0)
    for path, scale in files:
        reader = GGUFReader(path)
        tensors = {tensor.name: tensor.data.astype(np.float32) for tensor in reader.tensors}
        if f"{name}.lora_a" in tensors:
            a, b = tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"]
            change = (
                change + scale * reader.fields["adapter.lora.alpha"].contents() / len(a) * b @ a
            )
    return change


def applying(files):
    def apply(llama):
        import llama_cpp

        loaded = [
            llama_cpp.llama_adapter_lora_init(llama.model, path.encode()) for path, _ in files
        ]
        assert all(loaded)
        adapters = (llama_cpp.llama_adapter_lora_p_ctypes * len(files))(*loaded)
        scales = (ctypes.c_float * len(files))(*(scale for _, scale in files))
        assert not llama_cpp.llama_set_adapters_lora(llama.ctx, adapters, len(files), scales)

    return apply


def exact_and_applied(model, tokens, files, folder):
    checkpoint = open_checkpoint(model.write(folder / "model.gguf"))
    keys, table, data = f32_twin(model, checkpoint)

    def merged(name):
        return data(name).reshape(table[name][0][::-1]) + change_of(name, files)

    twin = write_gguf(folder / "twin.gguf", keys, table, merged)
    packed = write_mainline_pack(model, checkpoint, folder / "packed.gguf")
    exact = llama_logits(twin, tokens, packs.F32.type_id)
    applied = llama_logits(packed, tokens, packs.F16.type_id, applying(files))
    return exact[:, :KEPT_LOGITS], applied[:, :KEPT_LOGITS]


def measure(adapted, folder):
    model = adapted.case.model
    others = (adapted.case.tokens, adapted.write_adapters(folder), folder)
    results = dict(zip(("", " applied"), exact_and_applied(model, *others), strict=True))
    unrotated = replace(model, shape=replace(model.shape, rotation_block=0))
    exact, applied = exact_and_applied(unrotated, *others)
    return results | {" error": relative_error(applied, exact)}


if __name__ == "__main__":
    results = {}
    for name, adapted in ADAPTED.items():
        with tempfile.TemporaryDirectory() as folder:
            measured = measure(adapted, Path(folder))
        results |= {name + suffix: value for suffix, value in measured.items()}
        error = results[f"{name} error"]
        print(f"{name}: llama.cpp is off by {error:.4f} when it applies the adapters", flush=True)
    np.savez_compressed(DATA, **results)
