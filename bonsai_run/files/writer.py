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

# Each tensor's shape, with the fastest axis first, and its type.
TensorTable = Mapping[str, tuple[tuple[int, ...], Pack | Plain]]


def config_metadata(config: Config) -> dict[str, Any]:
    """Returns the keys from which `read_config` would read this configuration."""
    keys: dict[str, Any] = {
        "block_count": len(config.recurrent),
        "context_length": config.context,
        "embedding_length": config.hidden,
        "feed_forward_length": config.feed_forward,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        "attention.layer_norm_rms_epsilon": config.eps,
        "rope.freq_base": config.rope_base,
    }
    if config.yarn_factor != 1:
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": config.yarn_factor}
        keys |= {"rope.scaling.original_context_length": config.yarn_context}
    if config.hybrid:
        keys |= {
            "ssm.conv_kernel": CONV_KERNEL,
            "ssm.state_size": config.state_size,
            "ssm.group_count": config.key_heads,
        }
        keys |= {"ssm.time_step_rank": config.value_heads, "ssm.inner_size": config.inner}
        keys |= {
            "full_attention_interval": config.recurrent.index(False) + 1,
            "rope.dimension_count": config.rope_size,
        }
        keys |= {"rope.dimension_sections": [11, 11, 10, 0]}
    prefixed = {f"{config.architecture}.{key}": value for key, value in keys.items()}
    return {"general.architecture": config.architecture} | prefixed


def write_gguf(
    path: Path, metadata: Mapping[str, Any], table: TensorTable, data: Callable[[str], np.ndarray]
) -> Path:
    from gguf import GGUFValueType, GGUFWriter

    with (
        replacing(path) as partial,
        closing(GGUFWriter(partial, metadata["general.architecture"])) as writer,
    ):
        for key, value in metadata.items():
            if key != "general.architecture":
                plain = value.tolist() if isinstance(value, np.ndarray) else value
                kind = GGUFValueType.UINT32 if type(plain) is int else GGUFValueType.get_type(plain)
                strings = isinstance(plain, list) and isinstance(plain[0], bytes)
                writer.add_key_value(key, plain, kind, GGUFValueType.STRING if strings else None)
        for name, (shape, stored) in table.items():
            type_id: Any = stored.type_id  # gguf's enumeration lacks three of the packs.
            writer.add_tensor_info(
                name, shape[::-1], np.dtype(np.float32), stored.size(math.prod(shape)), type_id
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in table:
            writer.write_tensor_data(data(name))
    return path
