#!/bin/sh
# Usage: test-gpu.sh PYTHON [tests] [sanitizer] [speed]
# Runs from the source tree with that Python's own torch. A part that fails does not stop the rest.
target=test-gpu known_parts="tests sanitizer speed"
. "$(dirname "$0")/device-checks.sh"
export TRITON_INTERPRET=0

"$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' ||
    stop "$python has no torch that finds a GPU; name another with PYTHON=..."

tests() {
    "$python" -m pytest -q -m gpu \
        tests/worker/backends/accelerators/test_cuda_*.py \
        tests/worker/backends/accelerators/test_architectures.py \
        tests/worker/backends/accelerators/test_encoders.py \
        tests/worker/backends/accelerators/test_families.py \
        tests/worker/backends/accelerators/test_int8_attention.py \
        tests/worker/images/test_tower_on_gpu.py
}

sanitizer() {
    # Torch's allocator hides an overrun inside its own large blocks, but graphs need it.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
        "$python" -m tests.worker.backends.accelerators.gpu_bulk_answers --enforce-eager &&
        compute-sanitizer --error-exitcode 1 "$python" -m tests.worker.backends.accelerators.gpu_bulk_answers
}

speed() {
    "$python" -m benchmarks.gpu_speed
}

run_parts "$@"
