"""Uploads a plan's weights: threads read the packed bytes into pinned buffers, and the GPU repacks them."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from bonsai_run import abi
from bonsai_run.checkpoint import Tensor
from bonsai_run.engine import Progress
from bonsai_run.errors import BonsaiError
from bonsai_run.plan import Matrix, Plan, ceil_div

if TYPE_CHECKING:
    from bonsai_run.driver import Device, Handle

BUFFER_BYTES = int(os.environ.get("BUF", 8)) << 20
MAX_THREADS = int(os.environ.get("THR", 8))


@dataclass(frozen=True)
class _Piece:
    tensor: Tensor
    matrix: Matrix
    first_row: int
    rows: int
    target: int


def _pieces(plan: Plan, address: dict[str, int]) -> Iterator[_Piece]:
    for key, matrix in plan.matrices.items():
        for name, first_tile in matrix.first_tiles.items():
            tensor = plan.checkpoint.tensors[name]
            step = BUFFER_BYTES // tensor.data.shape[1] // abi.TILE_ROWS * abi.TILE_ROWS
            for row in range(0, tensor.rows, step):
                tile = first_tile + row // abi.TILE_ROWS * matrix.tile_stride
                target = address[key] + tile * plan.tile_bytes(matrix)
                yield _Piece(tensor, matrix, row, min(step, tensor.rows - row), target)


def upload(device: "Device", plan: Plan, address: dict[str, int], stream: "Handle", progress: Progress) -> None:
    pack, repack = plan.checkpoint.pack, device.kernel("decode", "repack")
    pending = sorted(_pieces(plan, address), key=lambda piece: (-piece.tensor.offset, -piece.first_row))
    total, lock = len(pending), threading.Lock()
    buffer_bytes = max(piece.rows * piece.tensor.data.shape[1] for piece in pending)

    def take() -> _Piece | None:
        with lock:
            return pending.pop() if pending else None

    def work() -> None:
        device.enter()
        with ExitStack() as stack:
            # Reading spares the page faults and the unmapping that copying from the map would cost.
            file = stack.enter_context(open(plan.checkpoint.path, "rb", buffering=0))
            stack.callback(device.free, pinned := device.allocate_pinned(buffer_bytes))
            stack.callback(device.free, staging := device.allocate(buffer_bytes))
            stack.callback(device.free, lane := device.stream())
            while piece := take():
                row_bytes = piece.tensor.data.shape[1]
                data = pinned[: piece.rows * row_bytes]
                file.seek(piece.tensor.offset + piece.first_row * row_bytes)
                if file.readinto(data.data) != data.size:
                    raise BonsaiError(f"{plan.checkpoint.path} changed while it was being read; try again")
                device.write(staging, data, lane)
                shape = (piece.rows, piece.tensor.width, pack.block_bytes, piece.matrix.tile_stride)
                job = abi.Repack(staging, piece.target, pack.base3, pack.layout, *shape)
                chunks = ceil_div(piece.rows, abi.TILE_ROWS) * piece.matrix.columns
                device.launch(repack, ceil_div(chunks, 8), 256, 0, job, lane)
                device.synchronize(lane)

    threads = min(MAX_THREADS, os.cpu_count() or 1, total)
    with ThreadPoolExecutor(threads) as pool:
        workers = {pool.submit(work) for _ in range(threads)}
        try:
            for name, vector in plan.vectors.items():
                device.write(address[name], vector.values().astype(np.float32, copy=False), stream)
            while workers:
                progress("loading", 1 - len(pending) / total)
                done, workers = wait(workers, 0.1, FIRST_EXCEPTION)
                for worker in done:
                    worker.result()
        finally:
            with lock:
                pending.clear()
    device.synchronize(stream)
