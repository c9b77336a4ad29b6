"""Runs single native operations on tensors, for a model whose other work is done by torch."""

import weakref
from collections import defaultdict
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
        self._spare: defaultdict[int, list[_kernels.Rows]] = defaultdict(list)  # likewise
        self._lent: dict[int, _kernels.Rows] = {}  # by address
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

    def lend(self, operation: Operation, width: int, out_width: int) -> Callable[[Tensor], Tensor]:
        """Like `bind`, for at most `max_rows`, but without its copies.

        A result is a view of a buffer, whose rows lie apart. Another call reads it where it is.
        """
        if isinstance(operation, TorchOperation):
            return operation.apply

        def run(rows: Tensor) -> Tensor:
            x = self._lent.get(rows.data_ptr())
            if x is None or not _is_all_of(rows, x):
                x, copy = self._borrow(len(rows), width)
                copy.numpy()[:] = rows.numpy()
            out, result = self._borrow(len(rows), out_width)
            program = _kernels.Program()
            program.append(operation, [x], out)
            program.run(self._step)
            return result

        return run

    def _borrow(self, count: int, width: int) -> tuple[_kernels.Rows, Tensor]:
        """The buffer is spare again once the tensor and all its views are gone."""
        spare = self._spare[width]
        buffer = spare.pop() if spare else _kernels.Rows(self._max_rows, width)
        buffer.resize(count)
        tensor = torch.from_numpy(array := buffer.view())
        self._lent[address := tensor.data_ptr()] = buffer
        weakref.finalize(array, lambda: spare.append(self._lent.pop(address)))
        return buffer, tensor


def attend_on_tensors(
    processor: _kernels.Processor,
    may_round: bool,
    inputs: tuple[Tensor, Tensor, Tensor],
    num_multiplications: int,
    pause: Callable[[], None],
) -> Tensor:
    """Queries, keys and values, each [heads, tokens, size], give [tokens, heads, size].

    All tokens see all. It pauses after about so many multiplications.
    """
    queries, keys, values = (x.numpy() for x in inputs)
    out = inputs[0].new_empty(inputs[0].transpose(0, 1).shape)
    arrays = queries, keys, values, out.numpy()
    _kernels.attend_in_turns(processor, *arrays, may_round, num_multiplications, pause)
    return out


def _is_all_of(rows: Tensor, buffer: _kernels.Rows) -> bool:
    given, held = rows.numpy(), buffer.view()
    return given.shape == held.shape and given.strides == held.strides
