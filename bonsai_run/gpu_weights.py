"""Uploads weights: threads read the file's bytes into pinned buffers, and the GPU repacks them."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from bonsai_run import gpu_abi as abi
from bonsai_run.engine import Progress, ignore
from bonsai_run.errors import BonsaiError
from bonsai_run.file_checkpoint import Tensor
from bonsai_run.gpu_plan import Matrix, Plan, ceil_div
from bonsai_run.gpu_prefill import Launch

if TYPE_CHECKING:
    from bonsai_run.gpu_driver import Device, Handle

BUFFER_BYTES = 8 << 20
MAX_THREADS = 8  # more, or smaller buffers, are no faster


@dataclass(frozen=True)
class Piece:
    offset: int
    size: int
    repack: Callable[[int], Launch]  # takes the address that the bytes were copied to

    @classmethod
    def cut(cls, tensor: Tensor, repack: Callable[..., Launch]) -> Iterator[Self]:
        """Whole tiles of a tensor. `repack` also gets their `first` row and count of `rows`."""
        row_bytes = tensor.data.shape[1]
        step = max(1, BUFFER_BYTES // row_bytes // abi.TILE_ROWS) * abi.TILE_ROWS
        for first in range(0, tensor.rows, step):
            rows = min(step, tensor.rows - first)
            yield cls(tensor.offset + first * row_bytes, rows * row_bytes, partial(repack, first=first, rows=rows))


def upload_pieces(
    device: "Device",
    path: Path,
    pieces: list[Piece],
    progress: Progress = ignore,
    meanwhile: Callable[[], None] = ignore,
) -> None:
    pending, lock, kernel = sorted(pieces, key=lambda piece: -piece.offset), threading.Lock(), cache(device.kernel)
    buffer_bytes = max(piece.size for piece in pieces)
    kernel(pieces[0].repack(0).kernel)  # loads its module before the threads all try to

    def take() -> Piece | None:
        with lock:
            return pending.pop() if pending else None

    def work() -> None:
        device.enter()
        with ExitStack() as stack:
            # Reading spares the page faults and the unmapping that copying from the map would cost.
            file = stack.enter_context(open(path, "rb", buffering=0))
            stack.callback(device.free, pinned := device.allocate_pinned(buffer_bytes))
            stack.callback(device.free, staging := device.allocate(buffer_bytes))
            stack.callback(device.free, lane := device.stream())
            while piece := take():
                file.seek(piece.offset)
                if file.readinto(pinned[: piece.size].data) != piece.size:
                    raise BonsaiError(f"{path} changed while it was being read; try again")
                device.write(staging, pinned[: piece.size], lane)
                job = piece.repack(staging)
                device.launch(kernel(job.kernel), job.blocks, job.threads, job.shared_bytes, job.argument, lane)
                device.synchronize(lane)

    threads = min(MAX_THREADS, os.cpu_count() or 1, len(pieces))
    with ThreadPoolExecutor(threads) as pool:
        workers = {pool.submit(work) for _ in range(threads)}
        try:
            meanwhile()
            while workers:
                progress("loading", 1 - len(pending) / len(pieces))
                done, workers = wait(workers, 0.1, FIRST_EXCEPTION)
                for worker in done:
                    worker.result()
        finally:
            with lock:
                pending.clear()


def upload(device: "Device", plan: Plan, address: dict[str, int], stream: "Handle", progress: Progress) -> None:
    pack = plan.checkpoint.pack

    def repack(matrix: Matrix, start: int, staging: int, first: int, rows: int) -> Launch:
        target = start + first // abi.TILE_ROWS * matrix.tile_stride * plan.tile_bytes(matrix)
        job = abi.Repack(
            staging, target, pack.base3, pack.layout, rows, matrix.width, pack.block_bytes, matrix.tile_stride
        )
        return Launch("decode.repack", ceil_div(ceil_div(rows, abi.TILE_ROWS) * matrix.columns, 8), 256, 0, job)

    def write_vectors() -> None:
        for name, vector in plan.vectors.items():
            device.write(address[name], vector.values().astype(np.float32, copy=False), stream)

    pieces: list[Piece] = []
    for key, matrix in plan.matrices.items():
        for name, tile in matrix.first_tiles.items():
            start = address[key] + tile * plan.tile_bytes(matrix)
            pieces += Piece.cut(plan.checkpoint.tensors[name], partial(repack, matrix, start))
    upload_pieces(device, plan.checkpoint.path, pieces, progress, write_vectors)
    device.synchronize(stream)
