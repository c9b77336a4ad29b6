#!/bin/sh
# Builds the kernels with AddressSanitizer and UBSan in build/sanitize, and runs their tests on that.
# Usage: sanitize.sh PYTHON [pytest arguments]
set -eu

python=$("$1" -c 'import sys; print(sys.executable)')
shift
root=$(cd "$(dirname "$0")/../../.." && pwd)
build=$root/build/sanitize
compiler=${CXX:-g++}
cd "$root"

cmake -S services/worker/csrc -B "$build" -DSTANCHION_SANITIZE=ON -DCMAKE_BUILD_TYPE=Sanitize \
  -DCMAKE_CXX_FLAGS="-O1 -g1" -DCMAKE_CXX_COMPILER="$compiler" -DPython_EXECUTABLE="$python"
cmake --build "$build" --parallel "$(getconf _NPROCESSORS_ONLN)"

# The interpreter is not instrumented, so the runtime has to be loaded ahead of it, and with it the
# C++ library whose exceptions it intercepts. Python's own leaks at exit are not ours to report.
LD_PRELOAD="$("$compiler" -print-file-name=libasan.so) $("$compiler" -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
  "$python" - "$build" "$@" <<'PYTHON'
import sys

import pytest
import stanchion_worker

sys.path.insert(0, sys.argv[1])
import _kernels

sys.modules["stanchion_worker._kernels"] = stanchion_worker._kernels = _kernels
tests = """backends/cpu backends/test_range_checks.py models/test_architectures.py models/families
    weights adapters/test_mixed_steps.py""".split()
sys.exit(pytest.main([*(f"tests/worker/{x}" for x in tests), "--capture=sys", *sys.argv[2:]]))
PYTHON
