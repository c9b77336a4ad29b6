"""The probes notice each thing that a kernel could leave out, and the portable one stands in."""

from dataclasses import replace
from typing import get_args

import msgspec
import pytest
import torch

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cpu import startup
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.backends.self_check import find_faults
from stanchion_worker.operations import AttentionSpec, Indexer, Projection, Sharpening
from stanchion_worker.plan import Window
from stanchion_worker.weights.codes import CodeType, Factor
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Floats
from tests.worker.backends.stepping import (
    FLOAT32,
    load,
    logits_after_fork,
    logits_of,
    random_tokens,
)
from tests.worker.models.families import tiny_dense
from tests.worker.models.families.tiny_hybrids import write_hybrid

CPU = torch.device("cpu")
LOOSEST_TOLERANCE = 0.05
PLAIN = AttentionSpec(num_heads=2, num_kv_heads=1, head_size=16, rope_frequencies=(1.0, 0.1))
GEOMETRY = Geometry(
    layers=(
        replace(PLAIN, window=Window(4096), score_cap=50.0),
        replace(PLAIN, window=Window(8192, is_fixed=True), sharpening=Sharpening(0.1, 8192)),
        replace(PLAIN, latent_size=12, indexer=Indexer(2, 16, 2048)),
    ),
    states=(100,),
    weight_dtype=torch.float32,
    context_length=2**17,
    max_step_tokens=512,
)


def faults_of(kind, name, change_geometry=lambda geometry: geometry):
    geometry = replace(GEOMETRY, operations={name, "attention_sinks"})
    faults = find_faults(lambda x, _: kind(change_geometry(x), CPU), geometry, LOOSEST_TOLERANCE)
    assert all("differs" in fault for fault in faults.values()), faults
    return set(faults)


@pytest.mark.parametrize(
    ("layer", "change"),
    [
        (0, {"window": None}),
        (0, {"score_cap": None}),
        (1, {"window": Window(101)}),
        (1, {"sharpening": None}),
        (2, {"indexer": Indexer(2, 16, 2048)}),
    ],
)
def test_an_option_is_felt_although_the_model_needs_a_long_context_for_it(layer, change):
    def changed(geometry):
        specs = list(geometry.layers[:3])
        specs[layer] = replace(specs[layer], **change)
        return replace(geometry, layers=(*specs, *specs))

    assert faults_of(PortableBackend, "attention", changed) == {"attention"}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("experts", {"bias": None}),
        ("experts", {"num_best_in_group": 2}),
        ("experts", {"expert_gains": None}),
        ("experts", {"weighs_inputs": False}),
        ("experts", {"normalises": False}),
        ("bidirectional_attention", {"reach": None}),
        ("bidirectional_attention", {"rope_frequencies": ()}),
        ("bidirectional_attention", {"distance_bias": None}),
        ("convolution", {"bias": None}),
        ("delta_rule", {"step_bias": torch.zeros(4)}),
        ("state_space", {"step_limits": (0.0, 100.0)}),
        ("state_space", {"skips": torch.zeros(4)}),
    ],
)
def test_a_field_that_is_ignored_is_noticed(name, change):
    class Careless(PortableBackend):
        def _held_spec(self, spec, *options):
            return super()._held_spec(replace(spec, **change), *options)

    assert faults_of(Careless, name) == {name}


MISREADINGS = {
    **{
        kind: lambda x, kind=kind: replace(x, values=x.values ^ 1 << 3) if x.type == kind else x
        for kind in get_args(CodeType)
    },
    "zero points": lambda x: replace(x, zero=8) if isinstance(x.zero, Factor) else x,
    "minima": lambda x: replace(x, minima=()),
    "second scale": lambda x: replace(x, scales=x.scales[:1]),
    "inputs": lambda x: replace(x, inputs=None),
    "groups of 16": lambda x: x.with_factors(
        lambda each: Factor(each.values[:, ::2], 32) if each.span == 16 else each
    ),
}


def misread(weight, misreading):
    return replace(weight, unpack=lambda rows: MISREADINGS[misreading](weight.unpack(rows)))


@pytest.mark.parametrize("misreading", MISREADINGS)
def test_codes_that_are_misread_are_noticed(misreading):
    class Careless(PortableBackend):
        def _packed(self, weight):
            return super()._packed(misread(weight, misreading))

    assert faults_of(Careless, "quantised_linear") == {"quantised_linear"}


@pytest.mark.parametrize("operation", ["swiglu", "lookup", "output layer"])
def test_every_reader_of_codes_is_probed(operation):
    class Careless(PortableBackend):
        def swiglu(self, gate, up):
            return super().swiglu(*((up, gate) if operation == "swiglu" else (gate, up)))

        def tied_embedding(self, table):
            embed, head = super().tied_embedding(table)
            if isinstance(table.weight, Quantised):
                wrong = super().tied_embedding(Projection(misread(table.weight, "minima")))
                embed = wrong[0] if operation == "lookup" else embed
                head = wrong[1] if operation == "output layer" else head
            return embed, head

    assert faults_of(PortableBackend, "quantised_linear") == set()
    assert faults_of(Careless, "quantised_linear") == {"quantised_linear"}


@pytest.mark.parametrize("scheme", [Floats, W8A8, Quantised])
@pytest.mark.parametrize("flaw", ["held", "order"])
def test_experts_that_are_wrong_in_one_scheme_cost_only_that_scheme(scheme, flaw):
    class Careless(PortableBackend):
        def experts(self, router, experts, *activation):
            if isinstance(experts[0].up.weight, scheme):
                if flaw == "order":
                    experts = experts[::-1]
                elif router.held:
                    router = replace(router, held=range(len(router.held)))
            return super().experts(router, experts, *activation)

    names = {Floats: "experts", W8A8: "int8_linear", Quantised: "quantised_linear"}
    geometry = replace(GEOMETRY, operations={"experts", names[scheme], "int8_linear"})
    faults = find_faults(lambda x, _: Careless(x, CPU), geometry, LOOSEST_TOLERANCE)
    assert list(faults) == [names[scheme]]
    assert "differs" in faults[names[scheme]]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda logits: logits + torch.arange(logits.shape[1]) * 1e-6,  # the last of equals wins
        lambda logits: logits * 1.001,  # which shows only in logprobs
        lambda logits: logits.nan_to_num(),
    ],
)
def test_a_sampler_that_is_slightly_wrong_is_noticed(spoil):
    class Careless(PortableBackend):
        def sample(self, logits, draws):
            return super().sample(spoil(logits), draws)

    faults = find_faults(lambda x, _: Careless(x, CPU), replace(GEOMETRY, operations={"sample"}), 1)
    assert "other tokens or logprobs" in faults["sample"]


def test_sinks_that_are_ignored_are_noticed():
    class Careless(PortableBackend):
        def attention(self, layer, sinks=None):
            return super().attention(layer)

    assert faults_of(PortableBackend, "attention") == set()
    assert faults_of(Careless, "attention") == {"attention"}


@pytest.mark.parametrize("name", ["convolution", "delta_rule", "state_space"])
def test_a_state_that_is_written_at_the_wrong_token_is_noticed(name):
    class Early(PortableBackend):
        def begin(self, plan):
            super().begin(msgspec.structs.replace(plan, chunks=list(map(early, plan.chunks))))

    def early(chunk):
        if chunk.num_tokens != 5:
            return chunk
        writes = tuple(msgspec.structs.replace(x, end=x.end - 1) for x in chunk.state_writes)
        return msgspec.structs.replace(chunk, state_writes=writes)

    assert faults_of(Early, name) == {name}


@pytest.mark.parametrize(
    ("family", "operations"),
    [
        ("qwen3-next", ["attention", "convolution", "delta_rule", "multiply", "columns"]),
        ("nemotron", ["state_space"]),
        ("gemma4-small", ["attention", "soft_cap"]),
    ],
)
def test_the_portable_operation_stands_in_with_the_pool_still_shared(
    tmp_path, monkeypatch, family, operations
):
    folder = (tiny_dense.write if family in tiny_dense.MODELS else write_hybrid)(tmp_path, family)
    tokens, options = random_tokens(60), FLOAT32 | {"kv_cache_bytes": 2**23}
    reference = load("portable", folder, **options)
    expected = logits_of(reference, tokens)[41:]
    for name in operations:
        monkeypatch.setattr(startup, "find_faults", lambda *_, name=name: {name: "it was told to"})
        runner = load("cpu", folder, **options)
        assert f"{name} by torch" in runner.traits.arithmetic
        assert runner.traits.num_blocks == reference.traits.num_blocks
        assert (logits_after_fork(runner, tokens, 41) - expected).abs().max() < 2e-4
