"""Presents each expert of a stacked tensor as a module, which any scheme can then read."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from stanchion_shared.errors import StartupError
from stanchion_worker.weights.source import MATRIX_NAMES, Entry, Source

_NAMES = (
    *MATRIX_NAMES,
    "bias",
    "scales",
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
    "weight_zero_point",
    "weight_g_idx",
)


class Stack:
    """A module such as `input_linear`, or a bare tensor such as `experts.down_proj`.

    The latter's scales and biases are named like `experts.down_proj_scale_inv`.
    """

    def __init__(self, source: Source, name: str) -> None:
        self.name, self._source = name, source
        self._tensors = {  # by their names within a module
            own: stored for own in _NAMES for stored in _spellings(name, own) if stored in source
        }
        self.matrix = next((self._tensors[x] for x in MATRIX_NAMES if x in self._tensors), None)

    def is_transposed(self, shape: tuple[int, int]) -> bool:
        """Whether it is stored as [experts, inputs, outputs]. A square one does not tell."""
        if self.matrix is None:
            return False
        entry = self._source.entries[self.matrix]
        rows, columns = shape[0], shape[1] // 2 if entry.type == "U8" else shape[1]
        return rows != columns and entry.shape[1:] == (columns, rows)

    def expert(self, index: int, count: int, is_transposed: bool) -> Source:
        """Holds the module `{name}.{index}`."""
        if self.matrix is None:
            raise StartupError(
                f"{self._source.path} lacks the tensor {self.name}; download the model again"
            )
        entries = {}
        for own, stored in self._tensors.items():
            entry = self._source.entries[stored]
            if entry.shape not in ((), (1,)):  # or else one number serves all
                if entry.shape[0] != count:
                    self._source.refuse_shape(stored, [(count, *entry.shape[1:])])
                turns = is_transposed and len(entry.shape) == 3
                origin = f"{stored}[{index}]{', transposed,' if turns else ''}"
                shape = entry.shape[:0:-1] if turns else entry.shape[1:]
                entry = Entry(entry.type, shape, partial(_load, entry, index, turns), origin)
            entries[f"{self.name}.{index}.{own}"] = entry
        return Source(self._source.path, entries, self._spell)

    def _spell(self, name: str) -> str:
        separator = "." if f"{self.name}." in str(self.matrix) else "_"
        return self.name + separator + name.rpartition(".")[2]


def _spellings(stack: str, own: str) -> Iterator[str]:
    yield from (f"{stack}.{own}", f"{stack}_{own}")
    if own.startswith("weight"):
        yield stack + own.removeprefix("weight")


def _load(entry: Entry, index: int, turns: bool) -> Tensor:
    return entry.load()[index].T if turns else entry.load()[index]
