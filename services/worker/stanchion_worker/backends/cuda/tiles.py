"""How a product is divided among programs. The sizes were chosen by timings on an H100."""

from typing import NamedTuple, Self

import torch
import triton

from stanchion_worker.backends.cuda.matrix import Matrix

_MAX_SPLITS = 8
_WARP_THREADS = 32
_FEW_ROWS = 16
_CACHED_BYTES = 2**23  # read again from L2 in about the time that a call of cuBLAS takes


class Gpu(NamedTuple):
    num_processors: int
    shared_bytes: int  # for one program

    @classmethod
    def of(cls, device: torch.device) -> Self:
        properties = torch.get_device_module(device).get_device_properties(device)
        return cls(properties.multi_processor_count, properties.shared_memory_per_block_optin)


class Tile(NamedTuple):
    outputs: int
    step: int  # inputs at a time
    rows: int = 1
    warps: int = 4
    stages: int = 1  # steps that are being fetched at once
    splits: int = 1  # of the inputs


LOOK_UP = Tile(8, 512)


def most_lone_rows(matrix: Matrix) -> int:
    """Up to so many, each row reads the weights for itself. A router's are small enough."""
    if matrix.format.kind != "float":
        return 1
    return max(min(_CACHED_BYTES // matrix.tensors.words.nbytes, _FEW_ROWS), 1)


def most_lone_choices(num_experts: int) -> int:
    """The same for choices among so many experts."""
    return num_experts // 2


def most_tiled_rows(matrix: Matrix) -> int:
    """cuBLAS takes more, for which any codes are first written out as floats."""
    return 0 if matrix.format.kind == "float" else 256


def for_lone_rows(matrix: Matrix, gpu: Gpu) -> Tile:
    if matrix.format.kind == "float":
        return Tile(1, 2048) if matrix.format.places >= 2048 else Tile(8, 256)
    # A thread takes one unit of each output. A second warp fills the GPU where outputs are few.
    warps = 2 if matrix.num_outputs * matrix.num_experts < 64 * gpu.num_processors else 1
    return Tile(4, warps * _WARP_THREADS * matrix.format.unit, warps=warps)


def for_product(matrix: Matrix, num_rows: int, value_bytes: int, gpu: Gpu) -> Tile:
    tile, per_processor = _fastest(matrix, triton.cdiv(num_rows, matrix.num_experts), value_bytes)

    def most_stages(tile: Tile) -> int:
        return gpu.shared_bytes // ((tile.outputs + tile.rows) * tile.step * value_bytes)

    if most_stages(tile) < 2:
        tile = tile._replace(step=tile.step // 2)
    num_programs = triton.cdiv(num_rows, tile.rows) * triton.cdiv(matrix.num_outputs, tile.outputs)
    wanted = per_processor * gpu.num_processors
    splits = min(wanted // num_programs, matrix.format.places // 512, _MAX_SPLITS)
    return tile._replace(
        stages=min(tile.stages, most_stages(tile)),
        splits=1 if matrix.num_experts > 1 else max(splits, 1),
    )


def _fastest(matrix: Matrix, share: int, value_bytes: int) -> tuple[Tile, int]:
    """For `share` rows to an expert; with the number of its programs that keep a processor busy."""
    step = 256 // value_bytes
    if share <= _FEW_ROWS:
        return Tile(64, step, _FEW_ROWS, stages=3), 4
    if value_bytes > 2 or (share <= 64 and matrix.num_experts == 1):
        return Tile(64, step, 64, stages=3), 2
    if matrix.num_experts == 1:
        return Tile(128, 128, 128, warps=8, stages=3), 1
    if share <= 64:
        return Tile(128, 64, 64, stages=4), 2
    if matrix.format.kind == "float":
        return Tile(256, 64, 128, warps=8, stages=3), 1
    return Tile(128, 64, 128, warps=8, stages=4), 1
