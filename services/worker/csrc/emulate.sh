#!/bin/sh
# Checks the kernels, and the choice among them, on emulated Arm and older x86 CPUs.
# Run it on x86-64, with Debian's qemu-user and g++-aarch64-linux-gnu installed.
set -eu
cd "$(dirname "$0")/../../.."

for machine in aarch64 x86_64; do
  cmake -S services/worker/csrc -B "build/emulate-$machine" -DSTANCHION_COMPARE=ON \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=$machine \
    -DCMAKE_CXX_COMPILER=$machine-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static
  cmake --build "build/emulate-$machine" --parallel "$(nproc)"
done

# A machine, a CPU, and the instruction sets that it must offer, best first.
check() {
  machine=$1 cpu=$2
  shift 2
  echo "$cpu:"
  "qemu-$machine" -cpu "$cpu" "build/emulate-$machine/compare_instruction_sets" "$@"
}
check aarch64 max,sve=off,sme=off,pauth=off neon_i8mm neon generic
check aarch64 max,sve=off,sme=off,pauth=off,midr=0x611f0330 neon neon_i8mm generic  # as an Apple M2
check aarch64 neoverse-n1 neon generic
check aarch64 cortex-a53 generic
check x86_64 max,-avx512f avx2 generic
check x86_64 Nehalem generic
