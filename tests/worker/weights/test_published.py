"""What each format's own tool wrote is read as that tool dequantises it. See published/write.py."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

from stanchion_worker.models.mlp_layout import MlpLayout, read_experts
from stanchion_worker.models.scope import Scope
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.registry import open_weights

PUBLISHED = Path(__file__).parent / "published"
NAMES = sorted({path.parent.name for path in PUBLISHED.glob("*/expected.json")} - {"gpt-oss"})


def expected_of(name):
    return json.loads((PUBLISHED / name / "expected.json").read_text())


def weights_of(name):
    reader = open_weights(PUBLISHED / name)
    return {key: reader.weight(key, tuple(x["shape"])) for key, x in expected_of(name).items()}


def digest(values):
    return hashlib.sha256((values + 0.0).contiguous().numpy()).hexdigest()


@pytest.mark.parametrize("name", NAMES)
def test_the_values_are_the_tools_own(name):
    for module, weight in weights_of(name).items():
        assert isinstance(weight, Quantised)
        values, expected = weight.dequantised(torch.float32), expected_of(name)[module]
        if "sample" in expected:  # we multiply by the reciprocal of a scale that it divides by
            sample = torch.tensor(expected["sample"])
            torch.testing.assert_close(values.flatten()[::97], sample, rtol=2**-22, atol=0)
        else:
            assert digest(values) == expected["sha256"], module


@pytest.mark.parametrize("name", NAMES)
def test_any_part_is_that_part_of_the_whole(name):
    for weight in weights_of(name).values():
        whole = weight.dequantised(torch.float32)
        for rows in (slice(3, 29), slice(1, None, 2), torch.tensor([30, 0, 9, 9, 8]), slice(7, 8)):
            for columns in (slice(None), slice(32, 64), slice(21, 50)):
                part = weight.part(rows, columns).dequantised(torch.float32)
                assert torch.equal(part, whole[rows, columns])


def test_gpt_oss_stacks_are_read_as_transformers_reads_them():
    scope, layout = Scope(None, open_weights(PUBLISHED / "gpt-oss")), MlpLayout(is_interleaved=True)
    experts = list(read_experts(scope, layout, 2, (32, 64), False))
    for part, expected in expected_of("gpt-oss").items():
        stack = torch.stack([getattr(x, part).weight.dequantised(torch.float32) for x in experts])
        assert digest(stack) == expected["sha256"], part


@pytest.mark.parametrize("name", NAMES)
def test_bits_count_the_codes_and_the_factors_that_are_kept(name):
    for weight in weights_of(name).values():
        codes = weight.codes()
        kept = sum(8 * each.values.nbytes for each in codes.factors) / codes.values.numel()
        assert weight.bits == pytest.approx(int(codes.type[-1]) + kept)
