// Makes this thread's arithmetic treat subnormal numbers as zero, for as long as it lives.
#pragma once

#include <cstdint>

namespace stanchion {

class WithoutSubnormals {
 public:
  WithoutSubnormals() { set_mode(saved_ | kFlushBits); }
  ~WithoutSubnormals() { set_mode(saved_); }
  WithoutSubnormals(const WithoutSubnormals&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlushBits = 1 << 15 | 1 << 6;  // of results, and of operands
  static uint64_t mode() { return __builtin_ia32_stmxcsr(); }
  static void set_mode(uint64_t bits) { __builtin_ia32_ldmxcsr(unsigned(bits)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushBits = 1 << 24;
  static uint64_t mode() {
    uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_mode(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else
  static constexpr uint64_t kFlushBits = 0;
  static uint64_t mode() { return 0; }
  static void set_mode(uint64_t) {}
#endif

  uint64_t saved_ = mode();
};

}  // namespace stanchion
