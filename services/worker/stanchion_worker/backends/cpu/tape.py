"""Records a model's operations once, and replays them for each step.

Consecutive native operations become one `Program`, which runs without the GIL. Only an operation
written in Python, such as a fallback, comes between two of them.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch

from stanchion_worker import _kernels
from stanchion_worker.plan import StepPlan

Segment = Callable[[_kernels.Step], None]


@dataclass(frozen=True, eq=False)
class Handle:
    """Stands for the rows that one operation will produce."""

    width: int


@dataclass(frozen=True)
class TorchOperation:
    apply: Callable[..., torch.Tensor]
    width: int | None = None  # of its output; None: that of its first input

    def output_width(self, input_widths: list[int]) -> int:
        return self.width or input_widths[0]


Operation = _kernels.Operation | TorchOperation


@dataclass(frozen=True)
class _Branch:
    tape: "Tape"
    result: Handle


@dataclass(frozen=True)
class _Either:
    condition: Callable[[], bool]
    then: _Branch
    otherwise: _Branch


@dataclass(frozen=True)
class _Call:
    operation: Operation | _Either
    inputs: tuple[Handle, ...]
    output: Handle


class Tape:
    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def __len__(self) -> int:
        return len(self._calls)

    def record(self, operation: Operation, *given: Handle | None) -> Handle:
        """None stands for an optional input that is left out."""
        inputs = tuple(filter(None, given))
        output = Handle(operation.output_width([x.width for x in inputs]))
        self._calls.append(_Call(operation, inputs, output))
        return output

    def record_either(
        self,
        condition: Callable[[], bool],
        then: Callable[[], Handle],
        otherwise: Callable[[], Handle],
    ) -> Handle:
        either = _Either(condition, self._branch(then), self._branch(otherwise))
        self._calls.append(_Call(either, (), Handle(either.then.result.width)))
        return self._calls[-1].output

    def take_back(self) -> Operation:
        """Removes the last call, and returns its operation."""
        operation = self._calls.pop().operation
        assert not isinstance(operation, _Either)
        return operation

    def split_off(
        self, first: int, x: Handle, result: Handle, max_rows: int
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        """Makes a function of the calls from `first` on, which read only `x` and no step."""
        given: list[torch.Tensor] = []
        tape, step = Tape(), _kernels.Step(StepPlan([], [], [], []))
        tape._calls = [_Call(TorchOperation(given.pop), (), x), *self._calls[first:]]
        del self._calls[first:]
        segments, buffers = tape.compile(result, max_rows)

        def run(rows: torch.Tensor) -> torch.Tensor:
            given.append(rows)
            for segment in segments:
                segment(step)
            return torch.from_numpy(buffers[result].view().copy())

        return run

    def compile(
        self, result: Handle, max_rows: int
    ) -> tuple[list[Segment], dict[Handle, _kernels.Rows]]:
        """The segments to run in order, and the buffers. Only that of `result` is not reused."""
        buffers = self._assign_buffers(result, max_rows)
        segments: list[Segment] = []
        program = None
        for call in self._calls:
            inputs, out = [buffers[x] for x in call.inputs], buffers[call.output]
            if isinstance(call.operation, TorchOperation):
                segments.append(_torch_segment(call.operation, inputs, out))
                program = None
            elif isinstance(call.operation, _Either):
                segments.append(_either_segment(call.operation, out, max_rows))
                program = None
            else:
                if program is None:
                    program = _kernels.Program()
                    segments.append(program.run)
                program.append(call.operation, inputs, out)
        self._calls = []
        return segments, buffers

    def _branch(self, compute: Callable[[], Handle]) -> _Branch:
        """Moves what it records to a tape of its own."""
        first, tape = len(self._calls), Tape()
        result = compute()
        self._calls, tape._calls = self._calls[:first], self._calls[first:]
        return _Branch(tape, result)

    def _assign_buffers(self, result: Handle, max_rows: int) -> dict[Handle, _kernels.Rows]:
        """Reuses a buffer after its last reader, so that all layers share a few warm ones."""
        last_reader = {x: call for call in self._calls for x in call.inputs}
        buffers: dict[Handle, _kernels.Rows] = {}
        free: defaultdict[int, list[_kernels.Rows]] = defaultdict(list)
        for call in self._calls:
            width = call.output.width
            buffers[call.output] = (
                free[width].pop() if free[width] else _kernels.Rows(max_rows, width)
            )
            for x in dict.fromkeys(call.inputs):
                if last_reader[x] is call and x is not result:
                    free[x.width].append(buffers[x])
        return buffers


def _either_segment(either: _Either, out: _kernels.Rows, max_rows: int) -> Segment:
    def compiled(branch: _Branch) -> list[Segment]:
        segments, buffers = branch.tape.compile(branch.result, max_rows)
        copy = _torch_segment(TorchOperation(lambda x: x), [buffers[branch.result]], out)
        return [*segments, copy]

    then, otherwise = compiled(either.then), compiled(either.otherwise)

    def run(step: _kernels.Step) -> None:
        for segment in then if either.condition() else otherwise:
            segment(step)

    return run


def _torch_segment(
    operation: TorchOperation, inputs: list[_kernels.Rows], out: _kernels.Rows
) -> Segment:
    def run(_: _kernels.Step) -> None:
        result = operation.apply(*(torch.from_numpy(x.view()) for x in inputs))
        out.resize(len(result))
        out.view()[:] = result.numpy()

    return run
