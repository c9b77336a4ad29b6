"""The interpreter shows what a kernel means. This shows that it builds for a GPU."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

SMALLEST_SHARED_MEMORY = 99 * 1024  # for one block, on sm_86 and sm_89


@pytest.mark.parametrize("cache_type", ["auto", pytest.param("fp8", marks=pytest.mark.slow)])
def test_every_kernel_compiles_for_ampere_and_hopper_once_for_all_steps(tmp_path, cache_type):
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "tests.worker.backends.accelerators.compile_kernels",
            "bfloat16",
            cache_type,
            "80",
            "90",
        ],
        cwd=Path(__file__).parents[4],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    for capability in (80, 90):
        names = Counter(each["name"] for each in kernels if each["capability"] == capability)
        # Each of two groups has a narrow and a wide tile, and one also rotates queries alone.
        wanted = Counter(rms_norm=1, swiglu=1, rotate_and_cache=3, attend=4, join_splits=2)
        assert names == wanted + Counter(spread_and_round=3 if cache_type == "fp8" else 0)
    for kernel in kernels:
        assert kernel["cubin_bytes"] > 0
        assert kernel["shared_bytes"] <= SMALLEST_SHARED_MEMORY
        assert kernel["uses_tensor_cores"] == (kernel["name"] == "attend")
