"""Every operation in plain torch, run eagerly."""

import platform
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.portable.attention import PagedAttention
from stanchion_worker.backends.portable.experts import Experts
from stanchion_worker.backends.portable.int8 import Int8Linear
from stanchion_worker.backends.portable.sampler import sample_row
from stanchion_worker.operations import (
    FeedForward,
    Linear,
    Norm,
    Projection,
    Router,
    joined_bias,
    joined_scales,
)
from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan

_ACCELERATOR_WORKSPACE_BYTES = 2**30  # left to activations and logits


class Cache(Protocol):
    def begin(self, plan: StepPlan) -> None: ...

    def __call__(self, layer: int, qkv: Tensor) -> Tensor: ...


class PortableBackend:
    name = "portable"

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.device = device
        self._geometry = geometry
        self._cache: Cache | None = None
        # On a CPU torch's 16-bit products are coarse, and mostly slower too.
        self._dtype = torch.float32 if device.type == "cpu" else geometry.weight_dtype
        self.bytes_per_weight = self._dtype.itemsize
        # Keys in float16 move some logprobs by 0.04, too much for a reference.
        default_cache_type = "float32" if device.type == "cpu" else "float16"
        cache_type = default_cache_type if geometry.cache_type == "auto" else geometry.cache_type
        self._cache_dtype: torch.dtype = getattr(torch, cache_type)
        values_per_block = geometry.block_size * geometry.attention.cached_values_per_token
        self.block_bytes = values_per_block * self._cache_dtype.itemsize
        self.arithmetic = (
            f"torch {torch.__version__} on {device.type} ({platform.machine()}), KV {cache_type}"
        )

    def embedding(self, table: Tensor) -> Callable[[], Tensor]:
        return self.tied_embedding(table)[0]

    def tied_embedding(self, table: Tensor) -> tuple[Callable[[], Tensor], Linear[Tensor]]:
        held = self._held(table)
        return lambda: held[self._token_ids], _Linear(held, None)

    def rms_norm(self, weight: Tensor, epsilon: float) -> Callable[[Tensor], Tensor]:
        held = weight.to(self.device)
        return lambda x: functional.rms_norm(x.float(), held.shape, held, epsilon).to(x.dtype)

    def slice_norms(self, norms: Sequence[Norm], epsilon: float) -> Callable[[Tensor], Tensor]:
        runs = []  # a weight and a bias, both [slices, size], for each run of equal slices
        for _, equal in groupby(norms, key=lambda norm: len(norm.weight)):
            pairs = [(n.weight, n.weight * 0 if n.bias is None else n.bias) for n in equal]
            runs.append([torch.stack(each).to(self.device) for each in zip(*pairs, strict=True)])

        def apply(x: Tensor) -> Tensor:
            result, first = x.clone(), 0
            for weight, bias in runs:
                slices = result[:, first : first + weight.numel()].view(len(x), *weight.shape)
                unit = functional.rms_norm(slices.float(), weight.shape[1:], eps=epsilon)
                slices.copy_(torch.addcmul(bias, unit, weight))
                first += weight.numel()
            return result

        return apply

    def linear(self, *parts: Projection) -> Linear[Tensor]:
        bias = joined_bias(parts)
        if (scales := joined_scales(parts)) is not None:
            return self._int8_linear(torch.cat([part.weight for part in parts]), scales, bias)
        weight = self._held(torch.cat([part.dequantised(self._dtype).weight for part in parts]))
        return _Linear(weight, None if bias is None else self._held(bias))

    def swiglu(self, gate: Projection, up: Projection) -> Callable[[Tensor], Tensor]:
        project = self.linear(gate, up)

        def apply(x: Tensor) -> Tensor:
            gates, values = project(x).chunk(2, dim=1)
            return functional.silu(gates) * values

        return apply

    def attention(self, layer: int) -> Callable[[Tensor], Tensor]:
        def apply(qkv: Tensor) -> Tensor:
            if self._cache is None:
                raise RuntimeError("the cache has not been allocated")
            return self._cache(layer, qkv)

        return apply

    def latent_attention(
        self, layer: int, key_up: Tensor, value_up: Tensor
    ) -> Callable[[Tensor, Tensor], Tensor]:
        key_up, value_up = self._held(key_up), self._held(value_up)
        num_heads, plain_size, _ = key_up.shape

        def apply(queries: Tensor, latents: Tensor) -> Tensor:
            if not isinstance(self._cache, PagedAttention):
                raise RuntimeError("no cache of latents has been allocated")
            heads = torch.unflatten(queries, 1, (num_heads, -1))
            absorbed = torch.einsum("thp,hpl->thl", heads[..., :plain_size], key_up)
            heads = torch.cat([absorbed, heads[..., plain_size:]], dim=2)
            attended = self._cache.attend_to_latents(layer, heads, latents)
            return torch.einsum("thl,hvl->thv", attended, value_up).flatten(1)

        return apply

    def experts(self, router: Router, experts: Iterable[FeedForward]) -> Linear[Tensor]:
        def hold(expert: FeedForward) -> Callable[[Tensor], Tensor]:
            gate_up, down = self.swiglu(expert.gate, expert.up), self.linear(expert.down)
            return lambda x: down(gate_up(x))

        return Experts(router, [hold(expert) for expert in experts], self.device)

    def logit_rows(self, x: Tensor) -> Tensor:
        return x[self._logit_rows]

    def collective(
        self, exchange: Callable[[Tensor], Tensor], width: int | None = None
    ) -> Callable[[Tensor], Tensor]:
        return exchange

    def torch_model(self, model: nn.Module, width: int) -> Callable[[], Tensor]:
        # Buffers keep their types: rope's frequencies would not survive 16 bits.
        for parameter in model.requires_grad_(False).parameters():
            parameter.data = parameter.data.to(self._dtype, copy=True)
        model.to(self.device)
        return lambda: model(self._token_ids, self._positions(), self._logit_rows)

    def on_tensors(
        self, apply: Callable[[Tensor], Tensor], width: int
    ) -> Callable[[Tensor], Tensor]:
        return apply

    def allocate_cache(self, num_blocks: int) -> None:
        self._cache = PagedAttention(self._geometry, num_blocks, self._cache_dtype, self.device)

    def begin(self, plan: StepPlan) -> None:
        """Points the operations at a step."""
        self._chunks = plan.chunks
        self._token_ids = torch.tensor(plan.token_ids, dtype=torch.long, device=self.device)
        self._logit_rows = torch.tensor(plan.logit_rows, dtype=torch.long, device=self.device)
        if self._cache is not None:
            self._cache.begin(plan)

    def workspace_bytes(self, model: Callable[[], Tensor]) -> int:
        return 0 if self.device.type == "cpu" else _ACCELERATOR_WORKSPACE_BYTES

    def prepare(self, model: Callable[[], Tensor], num_blocks: int) -> Callable[[StepPlan], Tensor]:
        self.allocate_cache(num_blocks)

        @torch.inference_mode()
        def run(plan: StepPlan) -> Tensor:
            self.begin(plan)
            return model().float().cpu() if plan.chunks else torch.empty(0, 0)

        return run

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Sample | DrawFailure]:
        return [sample_row(logits[draw.row].numpy(), draw) for draw in draws]

    def _positions(self) -> Tensor:
        ranges = [torch.arange(each.start, each.start + each.num_tokens) for each in self._chunks]
        return torch.cat(ranges).to(self.device)

    def _int8_linear(self, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Linear[Tensor]:
        return Int8Linear(weight, scales, bias, self.device)

    def _held(self, weight: Tensor) -> Tensor:
        # A copy, or the weight would change with the file that it was mapped from.
        return weight.to(self.device, self._dtype, copy=True)


class _Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        product = functional.linear(x, self._weight, self._bias)
        return product if residual is None else product.add_(residual)
