"""Runs single native operations on tensors, for a model whose other work is done by torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from stanchion_worker import _kernels
from stanchion_worker.backends.cpu.tape import Operation, TorchOperation
from stanchion_worker.plan import StepPlan


class DirectCalls:
    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._inputs: dict[int, _kernels.Rows] = {}  # by width
        self._outputs: dict[int, _kernels.Rows] = {}
        # Products read nothing of a step, and attention has been told of it already.
        self._step = _kernels.Step(StepPlan([], [], [], []))

    def bind(self, operation: Operation, width: int, out_width: int) -> Callable[[Tensor], Tensor]:
        if isinstance(operation, TorchOperation):
            return operation.apply
        x = self._inputs.setdefault(width, _kernels.Rows(self._max_rows, width))
        out = self._outputs.setdefault(out_width, _kernels.Rows(self._max_rows, out_width))
        program = _kernels.Program()
        program.append(operation, [x], out)

        def run(rows: Tensor) -> Tensor:
            if len(rows) > self._max_rows:  # a layer that is applied to each head, say
                return torch.cat([run(part) for part in torch.split(rows, self._max_rows)])
            x.resize(len(rows))
            x.view()[:] = rows.numpy()
            program.run(self._step)
            return torch.from_numpy(out.view().copy())

        return run
