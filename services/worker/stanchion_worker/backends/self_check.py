"""Compares each of a backend's operations with the portable one, before weights are packed."""

import math
from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np
import torch

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends import kv_format
from stanchion_worker.backends.base import Backend, Geometry
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.backends.probe_adapters import AdapterProbes, with_adapters
from stanchion_worker.backends.probe_steps import VOCAB_SIZE, Steps
from stanchion_worker.backends.probes import Probes, probe_geometry
from stanchion_worker.plan import Draw, DrawFailure, Sample

# "attention" stands for the shared and the latent one too, since they have one cache, and
# "quantised_linear" for every product and lookup that reads a `Quantised`.
OPERATIONS = (
    *("embedding", "tied_embedding", "layer_norm", "rms_norm", "slice_norms"),
    *("linear", "int8_linear", "quantised_linear", "swiglu", "activation"),
    *("experts", "gating", "int8_experts", "quantised_experts", "adapters"),
    *("scale", "soft_cap", "add", "multiply", "columns"),
    *("bidirectional_attention", "attention", "convolution", "delta_rule", "state_space"),
    *("logit_rows", "sample"),
)
# No model names these. Each is tried if the model has the operations that it is made of.
_MADE_OF = {
    "gating": ("experts",),  # for a backend that can choose experts in torch, and still group them
    "int8_experts": ("int8_linear", "experts"),
    "quantised_experts": ("quantised_linear", "experts"),
}
# A kernel may be part of others', which then stay in use while it is tried.
_WITHIN = {"adapters": {"linear", "swiglu", "experts"}}
# Backends round quantised experts' inner activations to int8 in different ways, or not at all.
_ROUNDED_TOLERANCE = 0.03
_LOGPROB_TOLERANCE = 1e-4

# Builds the backend under test, with the named operations left to the portable one.
BackendFactory = Callable[[Geometry, Set[str]], Backend[Any]]


def find_faults(
    make_backend: BackendFactory, geometry: Geometry, tolerance: float
) -> dict[str, str]:
    """What is wrong, by operation. `tolerance` is relative to an output's largest value."""
    faults: dict[str, str] = {}
    for name in OPERATIONS:
        needed = set(_MADE_OF.get(name, [name]))
        if not needed <= set(geometry.operations or OPERATIONS):
            continue
        sizes = probe_geometry(name, geometry)
        reference = PortableBackend(sizes, torch.device("cpu"))
        culprit = name
        try:
            in_use = {name} | (needed | _WITHIN.get(name, set())) - faults.keys()
            backend = make_backend(sizes, set(OPERATIONS) - in_use)
            culprit = _kernel_behind(name, backend)
            if name == "gating" and culprit != name:  # it has been tried with the experts
                continue
            if name == "sample":
                fault = _compare_samples(backend, reference)
            else:
                least = _least_tolerance(name, sizes)
                fault = _compare_outputs(name, backend, reference, sizes, max(tolerance, least))
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        if fault:
            faults.setdefault(culprit, fault)
    return faults


def _kernel_behind(name: str, backend: Backend[Any]) -> str:
    """A backend that has no kernel for a scheme's experts alone gives up that scheme's products."""
    if name not in _MADE_OF:
        return name
    kernels = getattr(backend, "kernels", _MADE_OF[name])
    return next((each for each in (name, *_MADE_OF[name]) if each in kernels), name)


def _least_tolerance(name: str, geometry: Geometry) -> float:
    if name == "attention":
        return kv_format.attention_tolerance(geometry.cache_type)
    return _ROUNDED_TOLERANCE if name.endswith("_experts") else 0


def _compare_outputs(
    name: str, backend: Backend[Any], reference: Backend[Any], geometry: Geometry, tolerance: float
) -> str | None:
    kind = AdapterProbes if name == "adapters" else Probes
    probes = (kind(each, geometry).of(name) for each in (backend, reference))
    # A backend whose experts take no adapters has no probe for them.
    for (model, length), (reference_model, _) in zip(*probes, strict=name != "adapters"):
        steps = Steps(geometry, length)
        run = backend.prepare(model, steps.num_blocks)
        run_reference = reference.prepare(reference_model, steps.num_blocks)
        steps.store(backend)
        steps.store(reference)
        for plan in with_adapters(steps) if name == "adapters" else steps:
            actual, expected = run(plan).cpu(), run_reference(plan)
            error = float((actual - expected).abs().max() / expected.abs().max())
            if not error <= tolerance:
                return f"it differs from the reference by {error:.2g}, more than {tolerance:.2g}"
    return None


def _compare_samples(backend: Backend[Any], reference: Backend[Any]) -> str | None:
    logits = torch.randn(4, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    logits[2] = logits[2].round().clamp(max=1)  # equal logits go by their ids
    logits[3, 5] = torch.nan
    settings: Sequence[Sampling] = (
        Sampling(temperature=0, num_top_logprobs=3),
        Sampling(temperature=0.7),
        Sampling(top_k=9, top_p=0.8),
        Sampling(top_p=0.6, min_p=0.1),
        Sampling(logit_bias={3: 4.0}, repetition_penalty=1.5, presence_penalty=1),
    )
    draws = [
        Draw(row, sampling, position=position, mask=mask, output_counts={3: 2})
        for row, mask in enumerate((None, np.full(3, 0x5A5A5A5A, np.int32), None))
        for position, sampling in enumerate(settings)
    ]
    draws += [
        Draw(0, Sampling(), given_token_id=7),
        Draw(0, Sampling(), mask=np.zeros(3, np.int32)),
        Draw(0, Sampling(), mask=np.array([0, -(2**31), 0], np.int32)),
        Draw(3, Sampling(top_p=0.5)),
    ]
    pairs = zip(backend.sample(logits, draws), reference.sample(logits, draws), strict=True)
    same = all(_agree(*pair) for pair in pairs)
    return None if same else "it draws other tokens or logprobs than the reference"


def _agree(actual: Sample | DrawFailure, expected: Sample | DrawFailure) -> bool:
    if isinstance(actual, DrawFailure) or isinstance(expected, DrawFailure):
        return actual == expected
    if actual.logprobs is None or expected.logprobs is None:
        return actual == expected
    ours = [(actual.token_id, actual.logprobs.logprob), *actual.logprobs.top]
    theirs = [(expected.token_id, expected.logprobs.logprob), *expected.logprobs.top]
    return all(
        own[0] == other[0] and math.isclose(own[1], other[1], abs_tol=_LOGPROB_TOLERANCE)
        for own, other in zip(ours, theirs, strict=True)
    )
