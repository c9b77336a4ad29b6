"""Int8 weights for int8 inputs, as compressed-tensors and msmodelslim lay them out."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stanchion_shared.errors import StartupError
from stanchion_worker.weights.reader import WeightReader, refuse
from stanchion_worker.weights.source import FLOAT_TYPES
from stanchion_worker.weights.weight import ALL, Weight

_LABELS = ("FLOAT", "W8A8", "W8A8_DYNAMIC")
_CACHE_SCHEMES = ("kv_cache_type", "kv_quant_type", "fa_quant_type")
_ANY_TYPE = [*FLOAT_TYPES, "I8"]
# The products that read each norm's output, by their names from the norm's parent.
_READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
}


@dataclass(frozen=True)
class W8A8(Weight):
    values: Tensor
    scales: Tensor  # [outputs], in float32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def part(self, rows: slice | Tensor, columns: slice = ALL) -> Weight:
        return W8A8(self.values[rows, columns], self.scales[rows])

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        return (self.values * self.scales[:, None]).to(dtype)


class W8A8Reader(WeightReader):
    """Takes msmodelslim's fixed rounding of the inputs back out; backends find their own.

    It computes `(round(x / input_scale + input_offset) @ weight.T + quant_bias) * deq_scale`.
    """

    def weight(self, module: str, shape: tuple[int, int]) -> Weight:
        if not self._is_int8(module):
            return super().weight(module, shape)
        values, size = self.source.read(f"{module}.weight", shape, ["I8"]), shape[0]
        if f"{module}.deq_scale" in self.source:
            input_scale = self._per_output(f"{module}.input_scale", 1).float()
            return W8A8(values, self._deq_scale(module, size) / input_scale)
        for name in (f"{module}.weight_offset", f"{module}.weight_zero_point"):
            if name in self.source and self._per_output(name, size, _ANY_TYPE).any():
                raise StartupError(
                    f"{name} is not zero, and asymmetric weights are not supported; "
                    "quantise the model symmetrically"
                )
        return W8A8(values, self._per_output(f"{module}.weight_scale", size).float().clone())

    def bias(
        self, module: str, shape: tuple[int, int], rows: slice | Tensor, is_expected: bool
    ) -> Tensor | None:
        if not (self._is_int8(module) and f"{module}.deq_scale" in self.source):
            # Smoothing can leave a bias on a layer that had none.
            return super().bias(module, shape, rows, is_expected or f"{module}.bias" in self.source)
        offset = self._per_output(f"{module}.input_offset", 1, _ANY_TYPE).double()
        folded = self._per_output(f"{module}.quant_bias", shape[0], ["I32"])[rows]
        sums = self.source.read(f"{module}.weight", shape, ["I8"])[rows].sum(1, dtype=torch.int32)
        return ((folded + offset * sums) * self._deq_scale(module, shape[0])[rows]).float()

    def norm_module(self, module: str) -> str:
        """msmodelslim can keep a norm twice: smoothed for int8 products, as it was for others."""
        if f"{module}.module.weight" not in self.source:
            return module
        parent, _, name = module.rpartition(".")
        readers = [f"{parent}.{reader}" for reader in _READERS.get(name, ())]
        is_known = readers and all(f"{reader}.weight" in self.source for reader in readers)
        kinds = set(map(self._is_int8, readers or ["lm_head"]))
        if not (is_known or module == "model.norm") or len(kinds) > 1:
            raise StartupError(
                f"{module} has a smoothed copy, which is supported only in front of dense "
                "projections that are all int8 or all floats; quantise the model again that way"
            )
        return f"{module}.module" if kinds.pop() else module

    def _is_int8(self, module: str) -> bool:
        entry = self.source.entries.get(f"{module}.weight")
        return entry is not None and entry.type == "I8"

    def _deq_scale(self, module: str, size: int) -> Tensor:
        """An int64 has a float32's bits in its low half."""
        scale = self._per_output(f"{module}.deq_scale", size, ["F32", "I64"])
        return scale.int().view(torch.float32) if scale.dtype == torch.int64 else scale

    def _per_output(self, name: str, size: int, types: Container[str] = FLOAT_TYPES) -> Tensor:
        """[size], from a row, a column, or one value for all."""
        stored = self.source.entries[name].shape if name in self.source else None
        shape = stored if stored in ((), (1,), (size,)) else (size, 1)
        return self.source.read(name, shape, types).flatten().expand(size)


def msmodelslim(labels: dict[str, Any]) -> type[WeightReader]:
    for name, label in labels.items():
        is_tensor = "." in name
        if (is_tensor and label not in _LABELS) or (name in _CACHE_SCHEMES and label):
            refuse(f"msmodelslim's {label} ({name})")
    return W8A8Reader
