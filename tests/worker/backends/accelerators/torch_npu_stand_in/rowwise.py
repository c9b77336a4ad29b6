"""Norms, activations and rope."""

import torch

from tests.worker.backends.accelerators.torch_npu_stand_in.registry import FLOAT_TYPES, operation


@operation
def npu_rms_norm(self, gamma, epsilon=1e-6):
    assert self.dtype in FLOAT_TYPES
    assert gamma.dtype == self.dtype
    assert 2 <= self.dim() <= 8
    assert self.numel()
    assert gamma.shape == self.shape[-1:]
    rstd = (self.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (self * rstd * gamma).to(self.dtype), rstd


@operation
def npu_swiglu(self, dim=-1):
    assert self.dtype in FLOAT_TYPES
    assert self.is_contiguous()
    assert self.numel()
    assert self.shape[dim] % 2 == 0
    gate, up = self.float().chunk(2, dim)
    return (gate * gate.sigmoid() * up).to(self.dtype)


@operation
def npu_rotary_mul(self, r1, r2, rotary_mode="half"):
    batch, tokens, heads, size = self.shape
    assert rotary_mode == "half"
    assert self.dtype in FLOAT_TYPES
    assert self.dtype == r1.dtype == r2.dtype
    assert size % 2 == 0
    assert size < 896
    assert max(batch, heads) < 1000
    assert r1.shape == r2.shape == (1, tokens, 1, size)
    assert max(r1.abs().max(), r2.abs().max()) <= 1
    low, high = self.float().chunk(2, -1)
    return (r1 * self.float() + r2 * torch.cat([-high, low], -1)).to(self.dtype)
