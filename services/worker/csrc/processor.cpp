#include "processor.h"

#include <stdexcept>

#if defined(STANCHION_HAS_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace stanchion {

namespace generic {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}
namespace neon_i8mm {
extern const Kernels kKernels;
}

namespace {

#ifdef STANCHION_HAS_NEON_I8MM
bool has_mmla() {
  const auto extensions = getauxval(AT_HWCAP2);
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP && extensions & HWCAP2_I8MM &&
         extensions & HWCAP2_BF16;
}

// On Apple's cores SMMLA does no more in a cycle than SDOT, and BFMMLA about half as much as FMLA.
bool is_mmla_slow() {
  constexpr uint64_t kApple = 0x61;
  uint64_t identity = 0;
  if (getauxval(AT_HWCAP) & HWCAP_CPUID) asm volatile("mrs %0, midr_el1" : "=r"(identity));
  return (identity >> 24 & 0xff) == kApple;
}
#endif

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#ifdef STANCHION_HAS_AVX512
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    usable.push_back(&avx512::kKernels);
  }
#endif
#ifdef STANCHION_HAS_AVX2
  // Every CPU with both has F16C too, which not every compiler can ask for.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    usable.push_back(&avx2::kKernels);
  }
#endif
#if defined(STANCHION_HAS_NEON) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back(&neon::kKernels);
#elif defined(STANCHION_HAS_NEON) && defined(__APPLE__)
  usable.push_back(&neon::kKernels);
#endif
#ifdef STANCHION_HAS_NEON_I8MM
  if (has_mmla())
    usable.insert(is_mmla_slow() ? usable.end() : usable.begin(), &neon_i8mm::kKernels);
#endif
  usable.push_back(&generic::kKernels);
  return usable;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : usable_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this CPU has no instruction set named " + name);
}

// Zen has four vector pipes, of which at most two multiply.
bool has_idle_adders() {
#ifdef STANCHION_HAS_AVX2
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : usable_kernels()) names.emplace_back(kernels->name);
  return names;
}

Processor::Processor(const std::string& instruction_set, int num_threads)
    : kernels(kernels_named(instruction_set)),
      pairs_products(has_idle_adders()),
      threads(num_threads),
      thread_scratch(num_threads) {}

}  // namespace stanchion
