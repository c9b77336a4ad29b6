"""Every operation in plain torch, run eagerly."""

import platform
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.nn import functional

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.kv_storage import KVStorage
from stanchion_worker.backends.portable.attention import PagedAttention
from stanchion_worker.backends.portable.experts import Experts
from stanchion_worker.backends.portable.int8 import Int8Linear, all_w8a8
from stanchion_worker.backends.portable.sampler import sample_row
from stanchion_worker.backends.slots import positions_of
from stanchion_worker.operations import (
    Activation,
    FeedForward,
    Linear,
    Norm,
    Projection,
    Router,
    Unary,
    joined_bias,
)
from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Weight

_ACCELERATOR_WORKSPACE_BYTES = 2**30  # left to activations and logits
_ACTIVATIONS: dict[Activation, Unary[Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: x.relu().square(),
}


class PortableBackend:
    name = "portable"
    _cache: KVStorage  # from `allocate_cache` on

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.device = device
        self._geometry = geometry
        # On a CPU torch's 16-bit products are coarse, and mostly slower too.
        self._dtype = torch.float32 if device.type == "cpu" else geometry.weight_dtype
        # Keys in float16 move some logprobs by 0.04, too much for a reference.
        default_cache_type = "float32" if device.type == "cpu" else "float16"
        cache_type = default_cache_type if geometry.cache_type == "auto" else geometry.cache_type
        self._cache_dtype: torch.dtype = getattr(torch, cache_type)
        self.arithmetic = (
            f"torch {torch.__version__} on {device.type} ({platform.machine()}), KV {cache_type}"
        )

    @property
    def block_bytes(self) -> int:
        per_token = sum(spec.cached_values_per_token for spec in self._geometry.layers)
        return self._geometry.block_size * per_token * self._cache_dtype.itemsize

    def bytes_per_weight(self, scheme: type[Weight]) -> float:
        return 1 if scheme is W8A8 else self._dtype.itemsize

    def embedding(self, table: Weight) -> Callable[[], Tensor]:
        return self.tied_embedding(Projection(table))[0]

    def tied_embedding(self, table: Projection) -> tuple[Callable[[], Tensor], Linear[Tensor]]:
        held = self._held(table.weight.dequantised(self._dtype))
        return lambda: held[self._token_ids], partial(_linear, held, None)

    def given_rows(self, supply: Callable[[], Tensor], width: int) -> Callable[[], Tensor]:
        return lambda: supply().to(self.device, self._dtype)

    def layer_norm(self, norm: Norm, epsilon: float) -> Unary[Tensor]:
        weight, bias = self._held(norm.weight), None if norm.bias is None else self._held(norm.bias)
        return lambda x: functional.layer_norm(x, weight.shape, weight, bias, epsilon)

    def rms_norm(self, weight: Tensor, epsilon: float) -> Unary[Tensor]:
        held = weight.to(self.device)
        return lambda x: functional.rms_norm(x.float(), held.shape, held, epsilon).to(x.dtype)

    def slice_norms(self, norms: Sequence[Norm], epsilon: float) -> Unary[Tensor]:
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
        if int8 := all_w8a8(parts):
            scales = torch.cat([each.scales for each in int8])
            return self._int8_linear(torch.cat([each.values for each in int8]), scales, bias)
        weight = self._held(torch.cat([part.weight.dequantised(self._dtype) for part in parts]))
        return partial(_linear, weight, None if bias is None else self._held(bias))

    def swiglu(self, gate: Projection, up: Projection) -> Unary[Tensor]:
        project = self.linear(gate, up)
        return lambda x: _gated(functional.silu, project(x))

    def activation(self, kind: Activation, is_gated: bool = False) -> Unary[Tensor]:
        return partial(_gated, _ACTIVATIONS[kind]) if is_gated else _ACTIVATIONS[kind]

    def scale(self, factor: float) -> Unary[Tensor]:
        return lambda x: x * factor

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def bidirectional_attention(self, num_heads: int) -> Unary[Tensor]:
        def attend(rows: Tensor) -> Tensor:
            # [3, 1, heads, tokens, head_size]
            parts = rows.view(1, len(rows), 3, num_heads, -1).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(parts[0], parts[1], parts[2])
            return mixed[0].transpose(0, 1).flatten(1)

        def apply(x: Tensor) -> Tensor:
            chunks = torch.split(x, [chunk.num_tokens for chunk in self._chunks])
            return torch.cat([attend(rows) for rows in chunks])

        return apply

    def attention(self, layer: int) -> Unary[Tensor]:
        return lambda qkv: self._cache(layer, qkv)

    def latent_attention(
        self, layer: int, key_up: Tensor, value_up: Tensor
    ) -> Callable[[Tensor, Tensor], Tensor]:
        key_up, value_up = self._held(key_up), self._held(value_up)
        num_heads, plain_size, latent_size = key_up.shape

        def apply(queries: Tensor, latents: Tensor) -> Tensor:
            heads = torch.unflatten(queries, 1, (num_heads, -1))
            absorbed = torch.einsum("thp,hpl->thl", heads[..., :plain_size], key_up)
            heads = torch.cat([absorbed, heads[..., plain_size:]], dim=2)
            attended = self._cache(layer, heads, latents).view(-1, num_heads, latent_size)
            return torch.einsum("thl,hvl->thv", attended, value_up).flatten(1)

        return apply

    def experts(self, router: Router, experts: Iterable[FeedForward]) -> Linear[Tensor]:
        def hold(expert: FeedForward) -> Unary[Tensor]:
            gate_up, down = self.swiglu(expert.gate, expert.up), self.linear(expert.down)
            return lambda x: down(gate_up(x))

        return Experts(router, [hold(expert) for expert in experts], self.device)

    def logit_rows(self, x: Tensor) -> Tensor:
        return x[self._logit_rows]

    def collective(self, exchange: Unary[Tensor], width: int | None = None) -> Unary[Tensor]:
        return exchange

    def torch_model(self, model: nn.Module, width: int) -> Callable[[], Tensor]:
        # Buffers keep their types: rope's frequencies would not survive 16 bits.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(self._dtype, copy=True)
        model.to(self.device)
        return lambda: model(self._token_ids, self._positions(), self._logit_rows)

    def on_tensors(self, apply: Unary[Tensor], width: int) -> Unary[Tensor]:
        return apply

    def allocate_cache(self, num_blocks: int) -> None:
        self._allocate(PagedAttention, num_blocks)

    def begin(self, plan: StepPlan) -> None:
        """Points the operations at a step."""
        self._chunks = plan.chunks
        self._token_ids = torch.tensor(plan.token_ids, dtype=torch.long, device=self.device)
        self._logit_rows = torch.tensor(plan.logit_rows, dtype=torch.long, device=self.device)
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

    def _allocate(self, storage: type, num_blocks: int) -> None:
        arguments = num_blocks, self._cache_dtype, self.device
        self._cache = KVStorage(self._geometry, storage, *arguments)

    def _positions(self) -> Tensor:
        return torch.tensor(positions_of(self._chunks), device=self.device)

    def _int8_linear(self, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Linear[Tensor]:
        return Int8Linear(weight, scales, bias, self.device)

    def _held(self, weight: Tensor) -> Tensor:
        # A copy, or the weight would change with the file that it was mapped from.
        return weight.to(self.device, self._dtype, copy=True)


def _linear(
    weight: Tensor, bias: Tensor | None, x: Tensor, residual: Tensor | None = None
) -> Tensor:
    product = functional.linear(x, weight, bias)
    return product if residual is None else product.add_(residual)


def _gated(function: Unary[Tensor], x: Tensor) -> Tensor:
    gates, values = x.chunk(2, dim=1)
    return function(gates) * values
