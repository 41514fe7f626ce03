"""Writes GGUF files through `gguf`, one tensor in memory at a time."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from bonsai_run.files.config import CONV_KERNEL, Config
from bonsai_run.files.packs import Pack, Plain
from bonsai_run.system import replacing

Table = Mapping[str, tuple[tuple[int, ...], Pack | Plain]]  # name: shape (fastest axis first) and type


def config_metadata(c: Config) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "block_count": len(c.recurrent),
        "context_length": c.context,
        "embedding_length": c.hidden,
        "feed_forward_length": c.feed_forward,
        "attention.head_count": c.heads,
        "attention.head_count_kv": c.kv_heads,
        "attention.key_length": c.head_size,
        "attention.value_length": c.head_size,
        "attention.layer_norm_rms_epsilon": c.eps,
        "rope.freq_base": c.rope_base,
    }
    if c.yarn_factor != 1:
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": c.yarn_factor}
        keys |= {"rope.scaling.original_context_length": c.yarn_context}
    if c.hybrid:
        keys |= {"ssm.conv_kernel": CONV_KERNEL, "ssm.state_size": c.state_size, "ssm.group_count": c.key_heads}
        keys |= {"ssm.time_step_rank": c.value_heads, "ssm.inner_size": c.inner}
        keys |= {"full_attention_interval": c.recurrent.index(False) + 1, "rope.dimension_count": c.rope_size}
        keys |= {"rope.dimension_sections": [11, 11, 10, 0]}
    return {"general.architecture": c.architecture} | {f"{c.architecture}.{key}": value for key, value in keys.items()}


def write_gguf(path: Path, metadata: Mapping[str, Any], table: Table, data: Callable[[str], np.ndarray]) -> Path:
    from gguf import GGUFValueType, GGUFWriter

    with replacing(path) as partial, closing(GGUFWriter(partial, metadata["general.architecture"])) as writer:
        for key, value in metadata.items():
            if key != "general.architecture":
                plain = value.tolist() if isinstance(value, np.ndarray) else value
                kind = GGUFValueType.UINT32 if type(plain) is int else GGUFValueType.get_type(plain)
                strings = isinstance(plain, list) and isinstance(plain[0], bytes)
                writer.add_key_value(key, plain, kind, GGUFValueType.STRING if strings else None)
        for name, (shape, stored) in table.items():
            type_id: Any = stored.type_id  # gguf's enumeration lacks three of the packs
            writer.add_tensor_info(name, shape[::-1], np.dtype(np.float32), stored.size(math.prod(shape)), type_id)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in table:
            writer.write_tensor_data(data(name))
    return path
