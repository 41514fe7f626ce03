"""A validated Bonsai file: its shape, pack, rotation and tensors."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from bonsai_run import file_packs as packs
from bonsai_run.errors import BonsaiError
from bonsai_run.file_config import EMBEDDING, OUTPUT, Config, read_config
from bonsai_run.file_container import REDOWNLOAD, Container, Metadata, TensorInfo, open_container
from bonsai_run.file_packs import Bytes, Floats, Pack, Plain
from bonsai_run.file_rotation import Rotation, can_rotate, read_rotation

_OTHER_FILE = "use the model's Q1_0, Q2_0, PQ2_0 or PTQ1_0 file"


@dataclass(frozen=True)
class Tensor:
    type: Pack | Plain
    width: int
    offset: int  # in the file
    data: Bytes  # mapped; one row of blocks per output

    @property
    def rows(self) -> int:
        return len(self.data)

    def floats(self, rows: slice | list[int] = slice(None)) -> Floats:
        return self.type.dequantise(self.data[rows])


@dataclass(frozen=True)
class Checkpoint:
    container: Container
    config: Config
    rotation: Rotation
    tensors: dict[str, Tensor]

    @property
    def path(self) -> Path:
        return self.container.file.path

    @property
    def metadata(self) -> Metadata:
        return self.container.metadata

    @property
    def pack(self) -> Pack | Plain:
        """That of most of its weights."""
        weights: Counter[Pack | Plain] = Counter()
        for tensor in self.tensors.values():
            weights[tensor.type] += tensor.rows * tensor.width
        return weights.most_common(1)[0][0]

    def vector(self, name: str) -> Floats:
        return self.tensors[name].floats().ravel()


def unsupported(info: TensorInfo, remedy: str = _OTHER_FILE) -> BonsaiError:
    from gguf import GGMLQuantizationType

    kind = {member.value: member.name for member in GGMLQuantizationType}.get(info.type_id, f"type {info.type_id}")
    return BonsaiError(f"{info.name} is stored as {kind}, which is not supported there; {remedy}")


def which_q2_0(container: Container, used: list[TensorInfo]) -> Pack:
    """Only the distance to the next tensor tells groups of 64 from groups of 128."""
    offsets = sorted({info.offset for info in container.tensors.values()})
    following, alignment = dict(pairwise(offsets)), container.alignment
    if all(info.offset not in following for info in used):  # the file's end has to tell
        following[used[0].offset] = -(-len(container.data) // alignment) * alignment
    for pack in (packs.Q2_0, packs.Q2_0_LEGACY):
        sizes = ((info.offset, pack.size(math.prod(info.shape))) for info in used if info.offset in following)
        if all(following[offset] - offset == -(-size // alignment) * alignment for offset, size in sizes):
            return pack
    raise BonsaiError(f"its Q2_0 tensors fit neither groups of 64 nor groups of 128; {REDOWNLOAD}")


def _read_packs(container: Container, used: list[TensorInfo]) -> dict[int, Pack]:
    """What each type id stands for in this file."""
    if isinstance(version := container.metadata.get("general.quantization_version"), str):
        raise BonsaiError(f"another converter wrote this file, with its own {version} blocks; use PrismML's file")
    by_id = {pack.type_id: pack for pack in packs.PACKS.values()}
    if ambiguous := [info for info in used if info.type_id == packs.Q2_0.type_id]:
        by_id[packs.Q2_0.type_id] = which_q2_0(container, ambiguous)
    return by_id


def check_shape(table: dict[str, TensorInfo], name: str, shape: tuple[int, ...]) -> TensorInfo:
    if name not in table:
        raise BonsaiError(f"tensor {name} is missing; {REDOWNLOAD}, and join it first if it came in parts")
    found = table[name].shape
    if found + (1,) * (4 - len(found)) != shape + (1,) * (4 - len(shape)):
        raise BonsaiError(f"tensor {name} has shape {list(found)}, not {list(shape)}; check the file, or {REDOWNLOAD}")
    return table[name]


def _check_table(container: Container, config: Config) -> list[TensorInfo]:
    shapes = config.tensor_shapes()
    used = [check_shape(container.tensors, name, shape) for name, shape in shapes.items()]
    blocks = container.metadata[f"{config.architecture}.block_count"]
    for name in sorted(container.tensors.keys() - shapes.keys()):
        layer = re.match(r"blk\.([0-9]{1,4})\.", name)
        if not (layer and len(config.recurrent) <= int(layer[1]) < blocks):  # an MTP block is skipped
            raise BonsaiError(f"tensor {name} has no place in a Bonsai model; look for a newer bonsai-run")
    return used


def _type_in_model(info: TensorInfo, by_id: dict[int, Pack]) -> Pack | Plain:
    must_pack = info.name == EMBEDDING or can_rotate(info.name)
    kind = by_id.get(info.type_id) or (None if must_pack else packs.PLAIN.get(info.type_id))
    if kind is None:
        raise unsupported(info)
    return kind


def map_tensor(container: Container, info: TensorInfo, kind: Pack | Plain) -> Tensor:
    width, size = info.shape[0], kind.size(math.prod(info.shape))
    if width % kind.group:
        raise BonsaiError(f"tensor {info.name} is not a whole number of {kind.name} blocks wide; {REDOWNLOAD}")
    if info.offset + size > len(container.data):
        raise BonsaiError(f"the download was cut: its {len(container.data):,} bytes end too early; {REDOWNLOAD}")
    data = np.frombuffer(container.data, np.uint8, size, info.offset)
    return Tensor(kind, width, info.offset, data.reshape(-1, kind.size(width)))


def _open(path: Path) -> Checkpoint:
    container = open_container(path)
    embedding = container.tensors.get(EMBEDDING)
    vocabulary = max(1, math.prod(embedding.shape[1:])) if embedding else 1
    config = read_config(container.metadata, vocabulary, tied=OUTPUT not in container.tensors)
    used = _check_table(container, config)
    by_id = _read_packs(container, used)
    tensors = {info.name: map_tensor(container, info, _type_in_model(info, by_id)) for info in used}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.offset < end:
            raise BonsaiError(f"tensor {name} overlaps the one before it; {REDOWNLOAD}")
        end = tensor.offset + tensor.data.size
    rotation = read_rotation(container.metadata, config)
    return Checkpoint(container, config, rotation, tensors)


def open_checkpoint(path: Path) -> Checkpoint:
    try:
        return _open(path)
    except BonsaiError as error:
        raise BonsaiError(f"{path}: {error}") from error
