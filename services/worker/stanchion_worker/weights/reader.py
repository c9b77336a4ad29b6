"""The tensors of a safetensors checkpoint, sharded or not."""

import math
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.model_files import read_text
from stanchion_worker.operations import Norm, Projection
from stanchion_worker.runner import WeightType
from stanchion_worker.weights.w8a8 import read_layout

_FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# The products that read each norm's output, by their names from the norm's parent.
_READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _Entry(msgspec.Struct):
    path: Path
    type: str
    shape: tuple[int, ...]


class Checkpoint:
    """Each tensor has a mapping of its own, so its pages leave memory once it has been packed."""

    def __init__(self, folder: Path, dtype: WeightType = "auto") -> None:
        self._folder = folder
        self.layout = read_layout(folder)
        self._entries: dict[str, _Entry] = {}
        for path in _shards(folder):
            with _opened(path) as shard:
                for name in shard.keys():  # noqa: SIM118 (not a dict)
                    header = shard.get_slice(name)
                    self._entries[name] = _Entry(
                        path, header.get_dtype(), tuple(header.get_shape())
                    )
        self.dtype: torch.dtype = self._stored_type() if dtype == "auto" else getattr(torch, dtype)

    @property
    def num_int8_weights(self) -> int:
        return sum(math.prod(entry.shape) for entry in self._entries.values() if entry.type == "I8")

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def matrix(
        self,
        name: str,
        num_rows: int,
        num_columns: int,
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> torch.Tensor:
        """The sizes are the whole matrix's. Only the given rows and columns are read."""
        whole = self._read(name, (num_rows, num_columns))
        return whole[_slice(rows), _slice(columns)].to(self.dtype).contiguous()

    def vector(self, name: str, size: int, part: range | None = None) -> torch.Tensor:
        return self._read(name, (size,))[_slice(part)].to(torch.float32, copy=True)

    def norm(self, module: str, size: int) -> Norm:
        # msmodelslim adds a bias where it shifts outliers out of the next product's inputs.
        if f"{module}.module.weight" in self and self._feeds_int8(module):
            module = f"{module}.module"
        return Norm(
            self.vector(f"{module}.weight", size),
            self.vector(f"{module}.bias", size) if f"{module}.bias" in self else None,
        )

    def projection(
        self,
        module: str,
        shape: tuple[int, int],
        *,
        rows: range | None = None,
        columns: range | None = None,
        has_bias: bool = False,
    ) -> Projection:
        """Part of a linear layer, as int8 if it is stored so.

        The bias goes with the first column, so that parts which are summed add it once.
        """
        name, own = f"{module}.weight", _slice(rows)
        takes_bias = columns is None or columns.start == 0
        scales, bias = None, None
        if self._is_int8(name):
            whole = self._read(name, shape, ["I8"])
            weight = whole[own, _slice(columns)].contiguous()
            if f"{module}.deq_scale" in self:
                scales, bias = self._static_scales_and_bias(module, whole, own, takes_bias)
                return Projection(weight, bias, scales)
            scales = self._weight_scales(module, shape[0])[own]
        else:
            weight = self.matrix(name, *shape, rows=rows, columns=columns)
        # Smoothing can leave a bias on a layer that had none.
        if takes_bias and (has_bias or (self.layout and f"{module}.bias" in self)):
            bias = self.vector(f"{module}.bias", shape[0], rows)
        return Projection(weight, bias, scales)

    def exact_matrix(self, module: str, num_rows: int, num_columns: int) -> torch.Tensor:
        """In float32, whatever the type of the other weights."""
        name, shape = f"{module}.weight", (num_rows, num_columns)
        if self._is_int8(name):
            return self.projection(module, shape).dequantised(torch.float32).weight
        return self._read(name, shape).float()

    def _is_int8(self, name: str) -> bool:
        return self.layout is not None and name in self and self._entries[name].type == "I8"

    def _feeds_int8(self, norm: str) -> bool:
        """msmodelslim can keep a norm twice: smoothed for int8 products, as it was for others."""
        parent, _, name = norm.rpartition(".")
        modules = [f"{parent}.{reader}" for reader in _READERS.get(name, ())]
        readers = [f"{module}.weight" for module in modules or ["lm_head"]]
        is_known = all(reader in self for reader in readers) if modules else norm == "model.norm"
        kinds = set(map(self._is_int8, readers))
        if not is_known or len(kinds) > 1:
            raise StartupError(
                f"{norm} has a smoothed copy, which is supported only in front of dense "
                "projections that are all int8 or all floats; quantise the model again that way"
            )
        return kinds.pop()

    def _weight_scales(self, module: str, size: int) -> torch.Tensor:
        for name in (f"{module}.weight_offset", f"{module}.weight_zero_point"):
            if name in self and self._per_output(name, size, [*_FLOAT_TYPES, "I8"]).any():
                raise StartupError(
                    f"{name} is not zero, and asymmetric weights are not supported; "
                    "quantise the model symmetrically"
                )
        return self._per_output(f"{module}.weight_scale", size).to(torch.float32, copy=True)

    def _static_scales_and_bias(
        self, module: str, weight: torch.Tensor, rows: slice, takes_bias: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Takes msmodelslim's fixed rounding of the inputs back out; backends find their own.

        It computes `(round(x / input_scale + input_offset) @ weight.T + quant_bias) * deq_scale`.
        """
        size = len(weight)
        both = self._per_output(f"{module}.deq_scale", size, ["F32", "I64"])[rows]
        if both.dtype == torch.int64:  # a float32's bits are in the low half
            both = both.to(torch.int32).view(torch.float32)
        scales = both / self._per_output(f"{module}.input_scale", 1).float()
        if not takes_bias:
            return scales, None
        offset = self._per_output(f"{module}.input_offset", 1, [*_FLOAT_TYPES, "I8"]).double()
        folded = self._per_output(f"{module}.quant_bias", size, ["I32"])[rows]
        sums = weight[rows].sum(1, dtype=torch.int32)
        return scales, ((folded + offset * sums) * both).float()

    def _per_output(
        self, name: str, size: int, types: Container[str] = _FLOAT_TYPES
    ) -> torch.Tensor:
        """[size], from a row, a column, or one value for all."""
        stored = self._entries[name].shape if name in self else None
        shape = stored if stored in ((), (1,), (size,)) else (size, 1)
        return self._read(name, shape, types).flatten().expand(size)

    def _read(
        self, name: str, shape: tuple[int, ...], types: Container[str] = _FLOAT_TYPES
    ) -> torch.Tensor:
        entry = self._entries.get(name)
        if entry is None:
            raise StartupError(f"{self._folder} lacks the tensor {name}; download the model again")
        if entry.type not in types:
            raise StartupError(
                f"{name} is stored as {entry.type}, which config.json does not account for; use "
                "a checkpoint of bfloat16, float16 or float32, or one with W8A8 layers"
            )
        if entry.shape != shape:
            raise StartupError(
                f"{name} has shape {list(entry.shape)} where config.json implies {list(shape)}; "
                "take both from the same model"
            )
        with _opened(entry.path) as shard:
            tensor: torch.Tensor = shard.get_tensor(name)
        return tensor

    def _stored_type(self) -> torch.dtype:
        """That of the matrices; where they differ, the one type that holds them all exactly."""
        types = {
            entry.type
            for name, entry in self._entries.items()
            if len(entry.shape) == 2 and name.endswith(".weight") and entry.type != "I8"
            if not name.endswith(".gate.weight")  # routers are held in float32 in any case
        }
        return _FLOAT_TYPES.get(types.pop(), torch.float32) if len(types) == 1 else torch.float32


def _slice(part: range | None) -> slice:
    return slice(None) if part is None else slice(part.start, part.stop)


def _shards(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if not single.exists() and not index.exists():  # msmodelslim names them after the scheme
        index = next(folder.glob("quant_model_weight*.safetensors.index.json"), index)
        if not index.exists():
            single = next(folder.glob("quant_model_weight*.safetensors"), single)
    if single.exists():
        return [single]
    if not index.exists():
        raise StartupError(
            f"{folder} holds neither {single.name} nor {index.name}; "
            "use a checkpoint saved as safetensors"
        )
    try:
        names = msgspec.json.decode(read_text(index), type=_Index).weight_map.values()
    except msgspec.DecodeError as error:
        raise StartupError(f"cannot read {index} ({error}); download the model again") from error
    return [folder / name for name in sorted(set(names))]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as shard:
            yield shard
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {path} ({error}); download the model again") from error
