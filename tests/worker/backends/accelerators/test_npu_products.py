"""Ascend's weight-only products against the weights that their codes stand for."""

import logging
from dataclasses import replace

import pytest
import torch

from stanchion_worker.backends.accelerator import checked_backend
from stanchion_worker.backends.builtin import choose_npu
from stanchion_worker.operations import Projection
from stanchion_worker.plan import Chunk, StepPlan
from stanchion_worker.weights.codes import Factor
from tests.checkpoints import write_llama
from tests.worker.backends.accelerators import scenarios
from tests.worker.backends.accelerators.npu_parts import (
    HALF_TYPES,
    fused_backend,
    geometry_of,
    noise,
    relative_error,
    watch,
)
from tests.worker.backends.stepping import load, logits_of, random_tokens
from tests.worker.weights.random_codes import FORMATS, as_quantised, random_codes, random_quantised

PRODUCT = "npu_weight_quant_batchmatmul"
PORTABLE = {"Q6_K", "IQ4_NL", "IQ4_XS", "int4-zeros-16", "MXFP4", "NVFP4", "FP8-row", "FP8-128"}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 0.002, torch.bfloat16: 0.016}


@pytest.fixture
def seen(npu, monkeypatch):
    return watch(monkeypatch, PRODUCT)


def check(device, *weights, dtype=torch.float16, backend=None):
    parts = [Projection(each, noise(len(each)) / 8) for each in weights]
    linear = (backend or fused_backend(device, dtype)).linear(*parts)
    matrix = torch.cat([each.dequantised(torch.float32) for each in weights])
    x, residual = (noise(5, size).to(dtype) for size in matrix.shape[::-1])
    expected = x.float() @ matrix.T + torch.cat([part.bias for part in parts]) + residual
    actual = linear(x.to(device), residual.to(device))
    assert actual.is_contiguous()
    assert relative_error(actual, expected) < TOLERANCES[dtype]
    assert linear(x[:0].to(device)).shape == (0, len(matrix))


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("name", FORMATS)
def test_integer_codes_are_fused_and_the_rest_stay_packed(npu, seen, name, dtype):
    check(npu, random_quantised(name, 203, 416), dtype=dtype)
    assert len(seen) == (name not in PORTABLE)


@pytest.mark.parametrize("name", ["int4-zeros-32", "int4-desc-act", "int8-zeros-128", "Q5_0"])
def test_each_code_is_held_exactly(npu, name):
    codes = random_codes(name, 24, 256)
    ones = tuple(Factor(torch.ones_like(each.values), each.span) for each in codes.scales)
    weight = as_quantised(replace(codes, scales=ones), 8)
    linear = fused_backend(npu).linear(Projection(weight))
    actual = linear(torch.eye(256, dtype=torch.float16).to(npu))
    assert torch.equal(actual.cpu().T, weight.dequantised(torch.float16))


@pytest.mark.parametrize("columns", [slice(48), slice(48, 96), slice(180, 360), slice(384, 768)])
@pytest.mark.parametrize("name", ["int4-zeros-128", "int8-zeros-128", "Q4_K"])
def test_a_ranks_share_of_the_inputs_may_cut_through_groups(npu, seen, name, columns):
    check(npu, random_quantised(name, 16, 768).part(slice(None), columns))
    assert seen


@pytest.mark.parametrize(("num_ranks", "is_fused"), [(2, True), (16, False)])
def test_a_share_of_desc_act_is_fused_while_its_groups_stay_large(npu, seen, num_ranks, is_fused):
    weight = random_quantised("int4-desc-act", 16, 768)
    check(npu, weight.part(slice(None), slice(768 // num_ranks)))
    assert bool(seen) == is_fused


def test_neighbours_that_are_arranged_alike_share_a_product(npu, seen):
    names = "Q4_K", "Q4_K", "Q8_0"
    check(npu, *(random_quantised(name, 30, 256, seed) for seed, name in enumerate(names)))
    assert len(seen) == 2


def test_a_part_that_stays_packed_does_not_take_its_neighbours_along(npu, seen):
    check(npu, *(random_quantised(name, 16, 256) for name in ("Q4_K", "Q4_K", "Q6_K")))
    assert len(seen) == 2


def test_an_output_layer_is_multiplied_in_parts(npu, seen):
    check(npu, random_quantised("Q4_0", 65_539, 32))
    assert len(seen) == 3


def test_too_many_inputs_stay_packed(npu, seen):
    check(npu, random_quantised("Q4_0", 8, 65_536))
    assert not seen


def test_float32_stays_packed(npu, seen):
    check(npu, random_quantised("Q4_0", 8, 64), dtype=torch.float32)
    assert not seen


def test_a_group_with_only_a_minimum_keeps_it(npu, seen):
    codes = random_codes("Q4_1", 8, 64)
    codes.scales[0].values[::2, 1] = 0
    codes.minima[0].values[0] = 0
    check(npu, as_quantised(codes, 5))
    assert seen


@pytest.mark.parametrize(("dtype", "is_fused"), [(torch.float16, False), (torch.bfloat16, True)])
def test_scales_that_the_type_would_flush_stay_packed(npu, seen, caplog, dtype, is_fused):
    caplog.set_level(logging.INFO)
    backend = fused_backend(npu, dtype)
    weight = random_quantised("int8-symmetric-row", 8, 64, size=1e-5)
    check(npu, weight, dtype=dtype, backend=backend)
    backend._products.log_notes()
    assert bool(seen) == is_fused
    (note,) = caplog.messages
    assert ("which rounds them" if is_fused else "scales within the range of --dtype") in note


def test_weights_grow_by_at_most_a_tenth_of_the_device(npu, monkeypatch, seen):
    growth = 64 * 256 * 3 // 8  # of five bits to eight
    memory = torch.get_device_module(npu)
    monkeypatch.setattr(memory, "mem_get_info", lambda _: (0, 25 * growth))
    backend = fused_backend(npu)
    for name in ("Q5_0", "Q5_0", "Q5_0", "Q4_0"):
        check(npu, random_quantised(name, 64, 256), backend=backend)
    assert len(seen) == 3


def test_a_tied_table_is_looked_up_packed_and_multiplied_fused(npu, seen):
    backend, table = fused_backend(npu), random_quantised("Q4_0", 50, 64)
    embed, head = backend.tied_embedding(Projection(table))
    run = backend.prepare(lambda: head(embed()), 1)
    matrix = table.dequantised(torch.float32)
    actual = run(StepPlan([3, 49], [Chunk(0, 2, [])], [], [0, 1]))
    assert relative_error(actual, matrix[[3, 49]] @ matrix.T) < TOLERANCES[torch.float16]
    assert len(seen) == 1


def test_a_model_rounded_at_load_is_fused_throughout(npu, tmp_path, seen, caplog):
    caplog.set_level(logging.INFO, "stanchion_worker.backends")
    folder = write_llama(tmp_path, dtype=torch.float16, head_dim=128, num_attention_heads=2)
    options = {"quantization": "int4", "kv_cache_bytes": 2**22, "max_step_tokens": 32}
    runner = scenarios.load_on(choose_npu, npu, folder, enforce_eager=True, **options)
    assert "by torch" not in runner.traits.arithmetic + caplog.text
    seen.clear()
    actual, expected = (
        logits_of(each, random_tokens(20)) for each in (runner, load("portable", folder, **options))
    )
    torch.testing.assert_close(actual.cpu(), expected, atol=0.03, rtol=0)
    assert len(seen) == 2 * 4 + 1


@pytest.mark.parametrize(
    "is_affected",
    [
        lambda weight, offsets, size: weight.dtype == torch.int32 and offsets is None,
        lambda weight, offsets, size: weight.dtype == torch.int32 and offsets is not None,
        lambda weight, offsets, size: weight.dtype == torch.int8 and size,
        lambda weight, offsets, size: weight.dtype == torch.int8 and not size,
    ],
)
def test_the_self_check_reaches_each_form_of_the_product(npu, monkeypatch, is_affected):
    import torch_npu

    from stanchion_worker.backends.npu.backend import NpuBackend

    def wrong(x, weight, scales, offsets, **options):
        factor = 1.1 if is_affected(weight, offsets, options["antiquant_group_size"]) else 1
        return right(x, weight, scales * factor, offsets, **options)

    right = getattr(torch_npu, PRODUCT)
    monkeypatch.setattr(torch_npu, PRODUCT, wrong)
    geometry = geometry_of(torch.float16, operations={"quantised_linear"})
    assert "quantised_linear by torch" in checked_backend(NpuBackend, geometry, npu).arithmetic
