#!/bin/sh
# Usage: test-npu.sh PYTHON [tests] [speed]
# Runs from the source tree with that Python's own torch-npu. A part that fails does not stop the rest.
target=test-npu known_parts="tests speed"
. "$(dirname "$0")/device-checks.sh"
export TEST_ON_NPU=1

"$python" -c 'import sys, torch, torch_npu; sys.exit(not torch.npu.is_available())' ||
    stop "$python has no torch-npu that finds a card; source CANN's set_env.sh, or name another with PYTHON=..."

tests() {
    "$python" -m pytest -q tests/worker/backends/accelerators/test_npu*.py
}

speed() {
    "$python" -m benchmarks.gpu_speed --device npu
}

run_parts "$@"
