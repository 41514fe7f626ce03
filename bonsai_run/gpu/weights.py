"""Uploads at the bus's speed: threads read a file's bytes into pinned buffers, and the GPU repacks weights."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from operator import length_hint
from typing import Any

import numpy as np

from bonsai_run.engine import Progress, ignore
from bonsai_run.files.checkpoint import Tensor
from bonsai_run.files.packs import F32, ON_GPU, Bytes
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Buffer, Buffers, Launch, ceil_div
from bonsai_run.gpu.fit import Geometry, lay_out, weight_sizes
from bonsai_run.gpu.memory import Stream, carve
from bonsai_run.gpu.plan import Layers, Matrix
from bonsai_run.system import OpenFile

PIECE_BYTES = 8 << 20
_PIECE_GRAIN = 1 << 20
MAX_THREADS = 8  # more, or smaller pieces, are no faster


@dataclass(frozen=True)
class Piece:
    size: int
    fill: Callable[[Bytes], None]
    destination: Buffer | Callable[[int], Launch]  # or what takes the bytes from the address that they were staged at


def tensor_pieces(file: OpenFile, tensor: Tensor, convert: Callable[[Any, int, int], Launch]) -> Iterator[Piece]:
    """Whole tiles of a tensor. `convert` gets their `abi.Blocks`, first row and count of rows."""
    is_rare = tensor.type.type_id not in {kind.type_id for kind in ON_GPU}  # and so decoded here
    kind = F32 if is_rare else tensor.type
    row_bytes = kind.size(tensor.width)
    stored_row_bytes = tensor.data.shape[1]

    def fill(first: int, array: Bytes) -> None:  # reading spares the page faults of copying from the map
        stored = np.empty((len(array) // row_bytes, stored_row_bytes), np.uint8) if is_rare else array
        file.read_into(tensor.offset + first * stored_row_bytes, stored.data)
        if is_rare:
            array.view(np.float32)[:] = tensor.type.dequantise(stored).ravel()

    def launch(first: int, rows: int, staging: int) -> Launch:
        return convert(abi.Blocks(staging, kind.type_id, kind.group, kind.block_bytes, kind.scale_at), first, rows)

    step = max(1, PIECE_BYTES // row_bytes // abi.TILE_ROWS) * abi.TILE_ROWS
    for first in range(0, tensor.rows, step):
        rows = min(step, tensor.rows - first)
        yield Piece(rows * row_bytes, partial(fill, first), partial(launch, first, rows))


@contextmanager
def _sharing_the_interpreter() -> Iterator[None]:
    """Without it, each of the threads' calls would wait 5 ms for one that is tokenising."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def upload_pieces(
    stream: Stream, pieces: list[Piece], progress: Progress = ignore, meanwhile: Callable[[], object] = ignore
) -> None:
    device = stream.device
    pending = iter(pieces)  # the threads share it
    lock = threading.Lock()
    buffer_bytes = max(piece.size for piece in pieces)
    needs_staging = any(callable(piece.destination) for piece in pieces)
    stream.synchronize()
    if callable(destination := pieces[0].destination):
        device.kernel(destination(0).kernel)  # loads its module before the threads all try to

    def take_pinned() -> Bytes:
        with lock:
            if stream.spare_pinned and len(stream.spare_pinned[-1]) >= buffer_bytes:
                return stream.spare_pinned.pop()
        return stream.own(device.allocate_pinned(ceil_div(buffer_bytes, _PIECE_GRAIN) * _PIECE_GRAIN))

    def work() -> None:
        device.enter()
        with ExitStack() as stack:
            stack.callback(stream.spare_pinned.append, pinned := take_pinned())
            if staging := needs_staging and device.allocate(buffer_bytes):
                stack.callback(device.free, staging)
            stack.callback(device.free, lane := device.stream())
            for piece in pending:
                piece.fill(pinned[: piece.size])
                if callable(piece.destination):
                    device.write(staging, pinned[: piece.size], lane)
                    device.launch(piece.destination(staging), lane)
                else:
                    device.write(piece.destination.address, pinned[: piece.size], lane)
                device.synchronize(lane)

    # Pieces that need no staging come from a prompt cache, whose threads also compute checksums.
    threads = min(MAX_THREADS * (1 if needs_staging else 2), os.cpu_count() or 1, len(pieces))
    with _sharing_the_interpreter(), ThreadPoolExecutor(threads) as pool:
        workers = {pool.submit(work) for _ in range(threads)}
        try:
            meanwhile()
            while workers:
                progress("loading", 1 - length_hint(pending) / len(pieces))
                done, workers = wait(workers, 0.1, FIRST_EXCEPTION)
                for worker in done:
                    worker.result()
        finally:
            deque(pending, 0)  # so that the others stop after a failure


def _repack(matrix: Matrix, start: Buffer, source: Any, first: int, rows: int) -> Launch:
    destination = start.part(first // abi.TILE_ROWS * matrix.tile_stride * matrix.tile_bytes).address
    args = abi.RepackArgs(source, destination, matrix.layout.id, rows, matrix.width, matrix.tile_stride)
    chunks = ceil_div(rows, abi.TILE_ROWS) * matrix.columns
    return Launch("decode.repack", ceil_div(chunks, abi.REPACK_WARPS), 32 * abi.REPACK_WARPS, 0, args)


def upload_weights(stream: Stream, plan: Layers, geometry: Geometry, progress: Progress = ignore) -> Buffers:
    sizes = weight_sizes(plan, geometry)
    file = plan.checkpoint.container.file
    tensors = plan.checkpoint.tensors
    buffers = carve(stream.allocate(lay_out(sizes)[1]), sizes)
    if on_host := plan.matrices.get(plan.on_host):
        buffers[on_host.name] = stream.allocate_on_host(on_host.tiles * on_host.tile_bytes)
    places = {
        name: partial(_repack, matrix, buffers[matrix.name].part(tile * matrix.tile_bytes))
        for matrix in plan.matrices.values()
        for name, tile in matrix.first_tiles.items()
    }
    in_file_order = sorted(places, key=lambda name: tensors[name].offset)
    pieces = [piece for name in in_file_order for piece in tensor_pieces(file, tensors[name], places[name])]

    def write_vectors() -> None:
        for name, vector in plan.vectors.items():
            stream.write(buffers[name], vector.values().astype(np.float32, copy=False))

    file.check_unchanged()
    upload_pieces(stream, pieces, progress, write_vectors)
    file.check_unchanged()
    return buffers
