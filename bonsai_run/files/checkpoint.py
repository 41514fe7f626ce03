"""A validated Bonsai file: its shape, pack, rotation and tensors."""

import hashlib
import math
import os
import re
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bonsai_run.errors import BonsaiError, about
from bonsai_run.files import packs
from bonsai_run.files.config import EMBEDDING, OUTPUT, Config, read_config
from bonsai_run.files.container import (
    REDOWNLOAD,
    Container,
    Metadata,
    TensorInfo,
    align,
    open_container,
)
from bonsai_run.files.packs import Bytes, Floats, Pack, Plain
from bonsai_run.files.rotation import Rotation, can_rotate, read_rotation

_SCANNED_BYTES = 1 << 20  # A scan takes this much at a time, so that it stays in the CPU's cache.
_SAMPLED_MATRICES = 32  # This many are checked for the zeros of an unfinished download.
_HEADER_START_BYTES = 24  # The magic number, the version and both counts.


@dataclass(frozen=True)
class Tensor:
    """A tensor in the mapped file, with one row of blocks for each output."""

    type: Pack | Plain
    width: int
    offset: int  # From the start of the file.
    data: Bytes

    @property
    def rows(self) -> int:
        return len(self.data)

    def floats(self, rows: slice | list[int] = slice(None)) -> Floats:
        return self.type.dequantise(self.data[rows])

    def has_fourth_code(self) -> bool:
        """Returns whether any weight is twice its scale, which ternary weights never are."""
        if not isinstance(self.type, Pack):
            return False
        step = max(1, _SCANNED_BYTES // self.data.shape[1])
        parts = (self.data[first : first + step] for first in range(0, self.rows, step))
        return any(map(self.type.has_fourth_code, parts))


class Factors(NamedTuple):
    """One adapter's pair of tensors for one matrix, which adds `scale` times B (A x)."""

    a: Tensor
    b: Tensor
    scale: float


@dataclass(frozen=True)
class LowRank:
    """What all LoRA adapters add to one matrix. Several pairs act as one of a higher rank."""

    pairs: tuple[Factors, ...]
    # If the matrix takes its inputs in another order than the adapters', that order.
    input_order: np.ndarray | None = None

    @property
    def rank(self) -> int:
        return sum(pair.a.rows for pair in self.pairs)

    def a(self) -> Floats:
        """Returns A as [rank, input]. It reads the matrix's input before the signs and rotation."""
        a = np.vstack([pair.a.floats() for pair in self.pairs])
        return a if self.input_order is None else a[:, self.input_order]

    def b(self) -> Floats:
        """Returns B as [output, rank], with the scales multiplied in."""
        return np.hstack([pair.b.floats() * np.float32(pair.scale) for pair in self.pairs])


@dataclass(frozen=True)
class Checkpoint:
    """A model's file, after its header has been checked against its architecture."""

    container: Container
    config: Config
    rotation: Rotation
    tensors: dict[str, Tensor]
    # By layer, as [KV head, channel]. See files/means.py.
    mean_keys: dict[int, Floats] = field(default_factory=dict)
    updates: dict[str, LowRank] = field(default_factory=dict)  # By matrix. See files/adapter.py.

    @cached_property
    def with_fourth_code(self) -> frozenset[str]:
        """The tensors that are not strictly ternary. Finding them reads the whole file."""
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            found = pool.map(Tensor.has_fourth_code, self.tensors.values())
            return frozenset(compress(self.tensors, found))

    @property
    def mean_key_checksums(self) -> list[int]:
        return [zlib.crc32(mean.data) for mean in self.mean_keys.values()]

    @cached_property
    def adapters_digest(self) -> str:
        """Identifies the adapters by their values and scales."""
        checksums = [
            (name, zlib.crc32(pair.a.data.data), zlib.crc32(pair.b.data.data), pair.scale)
            for name in sorted(self.updates)
            for pair in self.updates[name].pairs
        ]
        return hashlib.sha256(repr(checksums).encode()).hexdigest()[:32]

    @property
    def path(self) -> Path:
        return self.container.file.path

    @property
    def metadata(self) -> Metadata:
        return self.container.metadata

    @property
    def pack(self) -> Pack | Plain:
        """The type that most of the weights have."""
        weights: Counter[Pack | Plain] = Counter()
        for tensor in self.tensors.values():
            weights[tensor.type] += tensor.rows * tensor.width
        return weights.most_common(1)[0][0]

    def vector(self, name: str) -> Floats:
        return self.tensors[name].floats().ravel()

    def merged(self, name: str) -> Floats:
        """Returns a matrix that is not rotated, with any adapters added in."""
        weights = self.tensors[name].floats()
        update = self.updates.get(name)
        return weights + update.b() @ update.a() if update else weights


def _which_q2_0(container: Container, used: list[TensorInfo]) -> Pack:
    """Tells Q2_0's two forms apart. They share a type id, so only a tensor's size shows which."""
    offsets = sorted({info.offset for info in container.tensors.values()})
    ends = dict(pairwise(offsets))
    if all(info.offset not in ends for info in used):  # The only such tensor ends the file.
        ends[used[0].offset] = align(len(container.data), container.alignment)

    def fits(pack: Pack, info: TensorInfo) -> bool:
        size = align(pack.size(math.prod(info.shape)), container.alignment)
        return info.offset not in ends or ends[info.offset] - info.offset == size

    for pack in (packs.Q2_0, packs.Q2_0_LEGACY):
        if all(fits(pack, info) for info in used):
            return pack
    raise BonsaiError(f"its Q2_0 tensors fit neither groups of 64 nor groups of 128; {REDOWNLOAD}")


def _types(container: Container, used: list[TensorInfo]) -> dict[int, Pack | Plain | None]:
    """Returns what each type id stands for in this file, or None if it cannot be decoded."""
    version = container.metadata.get("general.quantization_version")
    if isinstance(version, str):
        raise BonsaiError(
            f"another converter wrote this file, with its own {version} blocks; use PrismML's file"
        )
    type_ids = {info.type_id for info in container.tensors.values()}
    by_id = {type_id: packs.type_of(type_id) for type_id in type_ids}
    ambiguous = [info for info in used if info.type_id == packs.Q2_0.type_id]
    if ambiguous:
        by_id[packs.Q2_0.type_id] = _which_q2_0(container, ambiguous)
    return by_id


def check_shape(table: dict[str, TensorInfo], name: str, shape: tuple[int, ...]) -> TensorInfo:
    if name not in table:
        raise BonsaiError(f"tensor {name} is missing; {REDOWNLOAD}")
    found = table[name].shape
    if found + (1,) * (4 - len(found)) != shape + (1,) * (4 - len(shape)):
        raise BonsaiError(
            f"tensor {name} has shape {list(found)}, not {list(shape)}; "
            f"check the file, or {REDOWNLOAD}"
        )
    return table[name]


def _check_table(container: Container, config: Config) -> list[TensorInfo]:
    shapes = config.tensor_shapes()
    used = [check_shape(container.tensors, name, shape) for name, shape in shapes.items()]
    blocks = container.metadata[f"{config.architecture}.block_count"]
    for name in sorted(container.tensors.keys() - shapes.keys()):
        layer = re.match(r"blk\.([0-9]{1,4})\.", name)
        is_mtp_block = layer and len(config.recurrent) <= int(layer[1]) < blocks
        if not is_mtp_block:
            raise BonsaiError(
                f"tensor {name} has no place in a Bonsai model; look for a newer bonsai-run"
            )
    return used


def map_tensor(container: Container, info: TensorInfo, kind: Pack | Plain | None) -> Tensor:
    if kind is None:
        raise BonsaiError(
            f"tensor {info.name} has type {info.type_id}, which `gguf` cannot decode; "
            "use another file"
        )
    width = info.shape[0]
    size = kind.size(math.prod(info.shape))
    if width % kind.group:
        raise BonsaiError(
            f"tensor {info.name} is not a whole number of {kind.name} blocks wide; {REDOWNLOAD}"
        )
    if info.offset + size > len(container.data):
        raise BonsaiError(
            f"the download was cut: its {len(container.data):,} bytes end too early; {REDOWNLOAD}"
        )
    data = np.frombuffer(container.data, np.uint8, size, info.offset)
    return Tensor(kind, width, info.offset, data.reshape(-1, kind.size(width)))


def _check_not_doubled(container: Container, types: dict[int, Pack | Plain | None]) -> None:
    """Refuses a badly resumed download, which holds a part of the file and then all of it."""
    last = max(container.tensors.values(), key=lambda info: info.offset)
    kind = types[last.type_id]
    if kind is None:
        return
    data = container.data
    extra = len(data) - last.offset - kind.size(math.prod(last.shape))
    search_from = max(1, extra - container.alignment)
    search_to = max(0, extra + _HEADER_START_BYTES)
    if data.find(data[:_HEADER_START_BYTES], search_from, search_to) > 0:
        raise BonsaiError(
            f"the file is damaged: it starts over after about {extra:,} bytes; {REDOWNLOAD}"
        )


def _check_no_overlap(tensors: dict[str, Tensor]) -> None:
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.offset < end:
            raise BonsaiError(f"tensor {name} overlaps the one before it; {REDOWNLOAD}")
        end = tensor.offset + tensor.data.size


def _check_not_blank(tensors: dict[str, Tensor]) -> None:
    """Refuses a file that a downloader has set aside room for, but has not filled."""
    matrices = [name for name in tensors if name == EMBEDDING or can_rotate(name)]
    sample = matrices[:: max(1, len(matrices) // _SAMPLED_MATRICES)]
    last_in_file = sorted(matrices, key=lambda name: tensors[name].offset)[-1:]
    for name in sample + last_in_file:
        tensor = tensors[name]
        if not tensor.data[-1].any() and not tensor.data[tensor.rows // 2 :].any():
            raise BonsaiError(
                f"the file is damaged: {name} is blank, as in an unfinished download; {REDOWNLOAD}"
            )


def map_tensors(container: Container, used: dict[str, TensorInfo]) -> dict[str, Tensor]:
    """Maps these tensors, and refuses the kinds of damage that downloads suffer."""
    types = _types(container, list(used.values()))
    tensors = {
        name: map_tensor(container, info, types[info.type_id]) for name, info in used.items()
    }
    _check_not_doubled(container, types)
    _check_no_overlap(tensors)
    _check_not_blank(tensors)
    return tensors


def open_checkpoint(path: Path) -> Checkpoint:
    with about(path):
        container = open_container(path)
        embedding = container.tensors.get(EMBEDDING)
        if not embedding and any(".nextn." in name for name in container.tensors):
            raise BonsaiError(
                "this is an MTP block, which cannot answer alone; pass it as `draft_model`"
            )
        vocabulary = max(1, math.prod(embedding.shape[1:])) if embedding else 1
        config = read_config(container.metadata, vocabulary, tied=OUTPUT not in container.tensors)
        used = _check_table(container, config)
        tensors = map_tensors(container, {info.name: info for info in used})
        return Checkpoint(container, config, read_rotation(container.metadata, config), tensors)
