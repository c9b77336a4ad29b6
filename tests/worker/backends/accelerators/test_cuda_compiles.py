"""The interpreter shows what a kernel means. This shows that it builds for a GPU."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

# Each group of layers has a narrow and a wide tile, and one also rotates queries alone.
ATTENTION = Counter(rms_norm=1, activate=1, rotate_and_cache=3, attend=4, join_splits=2)
ATTEND = {"attend", "join_splits"}
INDEXED = {"transform", "score_context", "pick_best", *ATTEND}
ON_TENSOR_CORES = {"attend", "multiply_tiles", "score_context"}
EXPERTS = {"route", "list_members", "multiply_rows", "multiply_tiles", "activate", "sum_parts"}
PARTS = {
    "attention": ATTENTION,
    "rounded_attention": ATTENTION + Counter(spread_and_round=3),
    "widest_heads": Counter(
        rotate_and_cache=1, rotate_and_cache_latents=1, attend=4, join_splits=3
    ),
    "rounded_widest_heads": {"transform", "rotate_and_cache", "spread_and_round", *ATTEND},
    "indexed_latents": INDEXED,
    "rounded_indexed_latents": INDEXED,
    "recurrences": Counter(convolve=1, scan=2),
    "sampling": Counter(allow=1, find_highest=1, weigh=2, truncate=1, pick=1),
    "products": {"multiply_rows", "multiply_tiles", "look_up", "sum_parts"},
    "every_code": {"multiply_rows", "multiply_tiles", "look_up", "sum_parts"},
    "experts": EXPERTS,
    "held_experts": EXPERTS,
}


def compiled(cache_folder, *arguments):
    result = subprocess.run(
        [sys.executable, "-m", "tests.worker.backends.accelerators.compile_kernels", *arguments],
        cwd=Path(__file__).parents[4],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache_folder)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert kernels
    for kernel in kernels:
        assert kernel["cubin_bytes"] > 0
        assert kernel["spare_shared_bytes"] >= 0, kernel
    return kernels


@pytest.mark.parametrize(
    ("part", "capability"),
    [
        pytest.param(part, capability, marks=[] if is_quick else [pytest.mark.slow])
        for part in PARTS
        for capability in ("80", "86", "90")
        for is_quick in [capability == "86" and part in ("attention", "products")]
    ],
)
def test_kernels_compile_within_shared_memory_once_for_all_steps(tmp_path, part, capability):
    kernels, wanted = compiled(tmp_path, part, "bfloat16", capability), PARTS[part]
    assert type(wanted)(each["name"] for each in kernels) == wanted
    for kernel in kernels:
        assert kernel["uses_tensor_cores"] == (kernel["name"] in ON_TENSOR_CORES)
        if kernel["name"] in ("multiply_rows", "multiply_tiles", "look_up"):  # levels are subnormal
            assert not kernel["flushes_subnormals"]


@pytest.mark.slow
@pytest.mark.parametrize("part", [part for part in PARTS if part not in ("sampling", "every_code")])
def test_float32_fits_the_smallest_shared_memory(tmp_path, part):
    assert {each["name"] for each in compiled(tmp_path, part, "float32", "86")} == set(PARTS[part])


@pytest.mark.parametrize(
    ("part", "dtype"),
    [
        ("heads_of_256", "float32"),
        pytest.param("float32_cache", "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_wide_heads_in_float32_fit_an_a10g(tmp_path, part, dtype):
    """Its 101,376 bytes are the least that any GPU has. `widest_heads` has 512, and latents."""
    assert [each["name"] for each in compiled(tmp_path, part, dtype, "86")].count("attend") >= 2
