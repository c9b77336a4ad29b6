"""Launches the products, each in the way that suits its number of rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from stanchion_worker.backends.cuda import tiles
from stanchion_worker.backends.cuda.kernels import products as kernels
from stanchion_worker.backends.cuda.matrix import Matrix
from stanchion_worker.backends.cuda.rowwise import sum_parts


class Choices(NamedTuple):
    """Each row of a product is one choice of an expert."""

    experts: Tensor  # [choices]; -1 for one that another rank holds, whose row is not written
    counts: Tensor | None = None  # these two as `list_members` writes them, if it has run
    members: Tensor | None = None
    gains: Tensor | None = None  # [choices], of the inputs
    held_share: float = 1.0  # of the experts


class Product:
    """With matrices whose outputs lie side by side."""

    def __init__(
        self, matrices: Sequence[Matrix], gpu: tiles.Gpu, dtype: torch.dtype | None = None
    ) -> None:
        """`dtype` is the outputs', by default that of the inputs."""
        self.matrices, self._gpu, self._dtype = matrices, gpu, dtype
        self._sizes = [matrix.num_outputs for matrix in matrices]

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, /, choices: Choices | None = None
    ) -> Tensor:
        num_rows = len(x) if choices is None else len(choices.experts)
        # Transformers' own code for a model may pass any view.
        x, residual = x.contiguous(), None if residual is None else residual.contiguous()
        output, first = x.new_empty(num_rows, sum(self._sizes), dtype=self._dtype), 0
        for matrix in self.matrices if num_rows else ():
            own, added = output, residual
            if len(self.matrices) > 1:
                columns = slice(first, first := first + matrix.num_outputs)
                own, added = output[:, columns], None if residual is None else residual[:, columns]
            inputs = matrix.by_place(x, None if choices is None else choices.experts)
            self._multiply(matrix, inputs, choices, added, own)
        return output

    def _multiply(
        self,
        matrix: Matrix,
        x: Tensor,
        choices: Choices | None,
        residual: Tensor | None,
        output: Tensor,
    ) -> None:
        if len(x) <= tiles.most_lone_rows(matrix) if choices is None else choices.counts is None:
            _by_rows(matrix, x, choices, residual, output, tiles.for_lone_rows(matrix, self._gpu))
        elif choices is None and len(x) > tiles.most_tiled_rows(matrix):
            _by_library(matrix, x, residual, output)
        else:
            num_rows = math.ceil(len(output) * (choices.held_share if choices else 1))
            tile = tiles.for_product(matrix, num_rows, x.element_size(), self._gpu)
            _by_tiles(matrix, x, choices, residual, output, tile)


def look_up(matrix: Matrix, indices: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Those rows of weights, or all. They are by place."""
    form, words = matrix.format, matrix.tensors.words
    if form.kind == "float":
        return words if indices is None else words[indices]
    num_rows, tile = len(words if indices is None else indices), tiles.LOOK_UP
    output = words.new_empty(num_rows, form.places, dtype=dtype)
    kernels.look_up[triton.cdiv(num_rows, tile.outputs), triton.cdiv(form.places, tile.step)](
        *(matrix.tensors, indices, output, num_rows), FORMAT=form, ROWS=tile.outputs, STEP=tile.step
    )
    return output


def _by_library(matrix: Matrix, x: Tensor, residual: Tensor | None, output: Tensor) -> None:
    weights, bias = look_up(matrix, None, output.dtype)[:, : x.shape[1]].T, matrix.tensors.bias
    if bias is None:
        torch.mm(x.to(output.dtype), weights, out=output)
    else:
        torch.addmm(bias, x.to(output.dtype), weights, out=output)
    if residual is not None:
        output += residual


def _by_rows(
    matrix: Matrix,
    x: Tensor,
    choices: Choices | None,
    residual: Tensor | None,
    output: Tensor,
    tile: tiles.Tile,
) -> None:
    num_rows, num_outputs = output.shape
    experts, _, _, gains, _ = choices or (None,) * 5
    kernels.multiply_rows[(num_rows * triton.cdiv(num_outputs, tile.outputs),)](
        *(x, matrix.tensors, experts, gains, residual, output),
        *(num_rows, num_outputs, output.stride(0)),
        FORMAT=matrix.format,
        WIDTH=x.shape[1],
        FAN_OUT=num_rows // len(x),
        HAS_GAPS=choices is not None and choices.held_share < 1,
        OUTPUTS=tile.outputs,
        STEP=tile.step,
        STAGES=tile.stages,
        num_warps=tile.warps,
    )


def _by_tiles(
    matrix: Matrix,
    x: Tensor,
    choices: Choices | None,
    residual: Tensor | None,
    output: Tensor,
    tile: tiles.Tile,
) -> None:
    num_rows, num_outputs = output.shape
    _, counts, members, gains, _ = choices or (None,) * 5
    # At worst, each expert that is chosen has a last tile of one row.
    num_used = min(matrix.num_experts, num_rows)
    num_tiles = num_used + (num_rows - num_used) // tile.rows
    parts = output
    if is_split := tile.splits > 1:
        parts = x.new_empty(num_rows, tile.splits, num_outputs, dtype=torch.float32)
    kernels.multiply_tiles[num_tiles * triton.cdiv(num_outputs, tile.outputs), tile.splits](
        *(x, matrix.tensors, counts, members, gains, None if is_split else residual, parts),
        *(num_rows, num_tiles, 0 if members is None else members.shape[1]),
        *(num_outputs, parts.stride(-2)),
        FORMAT=matrix.format,
        WIDTH=x.shape[1],
        FAN_OUT=num_rows // len(x),
        EXPERTS=matrix.num_experts,
        PADDED_EXPERTS=triton.next_power_of_2(matrix.num_experts),
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        STEP=tile.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if is_split:
        sum_parts(parts, None, residual, output)
