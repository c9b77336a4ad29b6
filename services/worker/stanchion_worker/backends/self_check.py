"""Compares each of a backend's operations with the portable one, before weights are packed."""

from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np
import torch

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends import kv_format
from stanchion_worker.backends.base import Backend, Geometry
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.backends.probe_steps import VOCAB_SIZE, Steps
from stanchion_worker.backends.probes import Probes, probe_geometry
from stanchion_worker.plan import Draw

# "attention" stands for the shared and the latent one too, since they have one cache, and
# "quantised_linear" for every product and lookup that reads a `Quantised`.
OPERATIONS = (
    *("embedding", "tied_embedding", "layer_norm", "rms_norm", "slice_norms"),
    *("linear", "int8_linear", "quantised_linear", "swiglu", "experts", "activation"),
    *("scale", "soft_cap", "add", "multiply", "columns"),
    *("bidirectional_attention", "attention", "convolution", "delta_rule", "state_space"),
    *("logit_rows", "sample"),
)

# Builds the backend under test, with the named operations left to the portable one.
BackendFactory = Callable[[Geometry, Set[str]], Backend[Any]]


def find_faults(
    make_backend: BackendFactory, geometry: Geometry, tolerance: float
) -> dict[str, str]:
    """What is wrong, by operation. `tolerance` is relative to an output's largest value."""
    faults = {}
    for name in OPERATIONS:
        if name not in (geometry.operations or OPERATIONS):
            continue
        sizes = probe_geometry(name, geometry)
        reference = PortableBackend(sizes, torch.device("cpu"))
        try:
            backend = make_backend(sizes, set(OPERATIONS) - {name})
            if name == "sample":
                fault = _compare_samples(backend, reference)
            else:
                least = (
                    kv_format.attention_tolerance(sizes.cache_type) if name == "attention" else 0
                )
                fault = _compare_outputs(name, backend, reference, sizes, max(tolerance, least))
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        if fault:
            faults[name] = fault
    return faults


def _compare_outputs(
    name: str, backend: Backend[Any], reference: Backend[Any], geometry: Geometry, tolerance: float
) -> str | None:
    probes = (Probes(each, geometry).of(name) for each in (backend, reference))
    for (model, length), (reference_model, _) in zip(*probes, strict=True):
        steps = Steps(geometry.layout, length)
        run = backend.prepare(model, steps.num_blocks)
        run_reference = reference.prepare(reference_model, steps.num_blocks)
        for plan in steps:
            actual, expected = run(plan).cpu(), run_reference(plan)
            error = float((actual - expected).abs().max() / expected.abs().max())
            if not error <= tolerance:
                return f"it differs from the reference by {error:.2g}, more than {tolerance:.2g}"
    return None


def _compare_samples(backend: Backend[Any], reference: Backend[Any]) -> str | None:
    logits = torch.randn(2, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    settings: Sequence[Sampling] = (
        Sampling(temperature=0),
        Sampling(temperature=0.7),
        Sampling(top_k=9, top_p=0.8),
        Sampling(top_p=0.6, min_p=0.1),
        Sampling(logit_bias={3: 4.0}, repetition_penalty=1.5, presence_penalty=1),
    )
    draws = [
        Draw(row, sampling, position=position, mask=mask, output_counts={3: 2})
        for row, mask in enumerate((None, np.full(3, 0x5A5A5A5A, np.int32)))
        for position, sampling in enumerate(settings)
    ]
    same = backend.sample(logits, draws) == reference.sample(logits, draws)
    return None if same else "it draws other tokens than the reference"
