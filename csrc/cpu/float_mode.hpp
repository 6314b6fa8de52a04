#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace spcli::cpu {

// Keeps denormals and rounds to nearest while it lives, whatever another library has set on this
// thread (torch.set_flush_denormal, or anything linked with -ffast-math).
class StrictFloatMode {
 public:
  StrictFloatMode() : saved_(read()) { write(kStrict); }
  ~StrictFloatMode() { write(saved_); }
  StrictFloatMode(const StrictFloatMode&) = delete;
  StrictFloatMode& operator=(const StrictFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kStrict = 0x1f80;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kStrict = 0;
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kStrict = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif
  uint64_t saved_;
};

}  // namespace spcli::cpu
