"""Uploads weights at the bus's speed. Threads read them into pinned memory, and the GPU repacks."""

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
from bonsai_run.errors import NotTernaryError
from bonsai_run.files.checkpoint import Tensor
from bonsai_run.files.packs import F32, ON_GPU, Bytes
from bonsai_run.gpu import abi
from bonsai_run.gpu.abi import Buffer, Buffers, Launch, ceil_div
from bonsai_run.gpu.fit import Geometry, total_size, weight_sizes
from bonsai_run.gpu.layers import Layers
from bonsai_run.gpu.memory import Stream, carve
from bonsai_run.gpu.ops import FusedMatrix
from bonsai_run.system import OpenFile

PIECE_BYTES = 8 << 20
_PINNED_ALIGNMENT = 1 << 20
MAX_THREADS = 8  # More threads, or smaller pieces, are no faster.


@dataclass(frozen=True)
class UploadPiece:
    """Bytes that one thread reads and uploads at a time."""

    size: int
    fill: Callable[[Bytes], None]
    # A buffer to copy the bytes to, or a function from their staging address to a kernel's launch.
    destination: Buffer | Callable[[int], Launch]


def tensor_pieces(
    file: OpenFile, tensor: Tensor, convert: Callable[[Any, int, int], Launch]
) -> Iterator[UploadPiece]:
    """Yields a tensor in pieces of whole tiles.

    `convert` makes the launch for a piece from its `abi.Blocks`, its first row and its row count.
    """
    # The kernels cannot decode rare types, so the host turns those into floats.
    is_rare = tensor.type.type_id not in {kind.type_id for kind in ON_GPU}
    kind = F32 if is_rare else tensor.type
    row_bytes = kind.size(tensor.width)
    stored_row_bytes = tensor.data.shape[1]

    def fill(first: int, array: Bytes) -> None:
        # Reading the file spares the page faults that copying from its map would cause.
        stored = (
            np.empty((len(array) // row_bytes, stored_row_bytes), np.uint8) if is_rare else array
        )
        file.read_into(tensor.offset + first * stored_row_bytes, stored.data)
        if is_rare:
            array.view(np.float32)[:] = tensor.type.dequantise(stored).ravel()

    def launch(first: int, rows: int, staging: int) -> Launch:
        blocks = abi.Blocks(staging, kind.type_id, kind.group, kind.block_bytes, kind.scale_at)
        return convert(blocks, first, rows)

    step = max(1, PIECE_BYTES // row_bytes // abi.TILE_ROWS) * abi.TILE_ROWS
    for first in range(0, tensor.rows, step):
        rows = min(step, tensor.rows - first)
        yield UploadPiece(rows * row_bytes, partial(fill, first), partial(launch, first, rows))


@contextmanager
def _switching_threads_often() -> Iterator[None]:
    """Keeps a thread that is tokenising from delaying each of the upload's calls by 5 ms."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def upload_pieces(
    stream: Stream,
    pieces: list[UploadPiece],
    progress: Progress = ignore,
    overlap: Callable[[], object] = ignore,
) -> None:
    """Uploads pieces on several threads, while this one calls `overlap`."""
    device = stream.device
    pending = iter(pieces)  # The threads share this iterator.
    lock = threading.Lock()
    buffer_bytes = max(piece.size for piece in pieces)
    needs_staging = any(callable(piece.destination) for piece in pieces)
    stream.synchronize()
    first_destination = pieces[0].destination
    if callable(first_destination):
        device.kernel(first_destination(0).kernel)  # Otherwise all threads would load its module.

    def take_pinned() -> Bytes:
        with lock:
            if stream.spare_pinned and len(stream.spare_pinned[-1]) >= buffer_bytes:
                return stream.spare_pinned.pop()
        size = ceil_div(buffer_bytes, _PINNED_ALIGNMENT) * _PINNED_ALIGNMENT
        return stream.adopt(device.allocate_staging(size))

    def work() -> None:
        device.enter()
        with ExitStack() as stack:
            pinned = take_pinned()
            stack.callback(stream.spare_pinned.append, pinned)
            staging = 0
            if needs_staging:
                staging = device.allocate(buffer_bytes)
                stack.callback(device.free, staging)
            upload_stream = device.stream()
            stack.callback(device.free, upload_stream)
            for piece in pending:
                piece.fill(pinned[: piece.size])
                if callable(piece.destination):
                    device.write(staging, pinned[: piece.size], upload_stream)
                    device.launch(piece.destination(staging), upload_stream)
                else:
                    device.write(piece.destination.address, pinned[: piece.size], upload_stream)
                device.synchronize(upload_stream)

    # Pieces that need no staging come from a prompt cache, whose threads also compute checksums.
    threads = min(MAX_THREADS * (1 if needs_staging else 2), os.cpu_count() or 1, len(pieces))
    with _switching_threads_often(), ThreadPoolExecutor(threads) as pool:
        workers = {pool.submit(work) for _ in range(threads)}
        try:
            overlap()
            while workers:
                progress("loading", 1 - length_hint(pending) / len(pieces))
                done, workers = wait(workers, 0.1, FIRST_EXCEPTION)
                for worker in done:
                    worker.result()
        finally:
            deque(pending, 0)  # Emptying the iterator stops the other threads after a failure.


def _repack(
    matrix: FusedMatrix, start: Buffer, flag_address: int, source: Any, first: int, rows: int
) -> Launch:
    first_tile = first // abi.TILE_ROWS * matrix.tile_stride
    destination = start.part(first_tile * matrix.tile_bytes).address
    args = abi.RepackArgs(
        source, destination, matrix.layout.id, rows, matrix.width, matrix.tile_stride, flag_address
    )
    chunks = ceil_div(rows, abi.TILE_ROWS) * matrix.columns
    return Launch(
        "decode.repack", ceil_div(chunks, abi.REPACK_WARPS), 32 * abi.REPACK_WARPS, 0, args
    )


def upload_weights(
    stream: Stream,
    plan: Layers,
    geometry: Geometry,
    progress: Progress = ignore,
    overlap: Callable[[], object] = ignore,
) -> Buffers:
    """Uploads a plan's matrices and vectors, and returns their buffers."""
    sizes = weight_sizes(plan, geometry)
    file = plan.checkpoint.container.file
    tensors = plan.checkpoint.tensors
    buffers = carve(stream.allocate(total_size(sizes)), sizes)
    for name in plan.on_host:
        buffers[name] = stream.allocate_on_host(plan.matrices[name].size, must_pin=True)
    fourth_code_flag = stream.allocate_pinned(4) if plan.presumed_ternary else np.empty(0)
    fourth_code_flag.fill(0)
    places = {}
    for matrix in plan.matrices.values():
        for name, tile in matrix.first_tiles.items():
            start = buffers[matrix.name].part(tile * matrix.tile_bytes)
            flag_address = fourth_code_flag.ctypes.data if name in plan.presumed_ternary else 0
            places[name] = partial(_repack, matrix, start, flag_address)
    in_file_order = sorted(places, key=lambda name: tensors[name].offset)
    pieces = [
        piece
        for name in in_file_order
        for piece in tensor_pieces(file, tensors[name], places[name])
    ]

    def during_upload() -> None:
        with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as pool:
            # One thread would take longer over a large adapter than the others over the matrices.
            apply = pool.map if plan.checkpoint.updates else map
            computed = apply(lambda vector: vector.values(), plan.vectors.values())
            for name, values in zip(plan.vectors, computed, strict=True):
                stream.write(buffers[name], values.astype(np.float32, copy=False))
        overlap()

    file.check_unchanged()
    upload_pieces(stream, pieces, progress, during_upload)
    file.check_unchanged()
    if fourth_code_flag.any():
        raise NotTernaryError("the compact layout cannot hold a weight of twice its scale")
    return buffers
