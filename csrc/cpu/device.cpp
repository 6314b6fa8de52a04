#include "cpu/device.hpp"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace spcli::cpu {

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  // These builtins also check that the operating system saves the wider registers.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi");
  if (avx2 && __builtin_cpu_supports("avx512f")) found.push_back(&avx512::kKernels);
  if (avx2) found.push_back(&avx2::kKernels);
#elif defined(__aarch64__)
  found.push_back(&neon::kKernels);
#endif
  found.push_back(&portable::kKernels);
  return found;
}

std::vector<const Bf16Kernels*> available_bf16_kernels([[maybe_unused]] const Kernels& beside) {
  std::vector<const Bf16Kernels*> found;
#if defined(__x86_64__) && defined(__linux__)
  if (&beside != &avx512::kKernels) return found;
  constexpr unsigned kAmxBf16AndTile = 1 << 22 | 1 << 24, kAvx512Bf16 = 1 << 5;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  if ((edx & kAmxBf16AndTile) == kAmxBf16AndTile &&
      syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) {
    found.push_back(&bf16_amx::kKernels);
  }
  if (eax >= 1 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & kAvx512Bf16) {
    found.push_back(&bf16_dots::kKernels);
  }
#endif
  return found;
}

std::vector<const Int8Products*> available_int8_products([[maybe_unused]] const Kernels& beside) {
  std::vector<const Int8Products*> found;
#if defined(__x86_64__)
  const bool is_wide = &beside == &avx512::kKernels;
  if (is_wide && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni")) {
    found.push_back(&int8_vnni::kProducts);
  }
  if (is_wide || &beside == &avx2::kKernels) found.push_back(&int8_avx2::kProducts);
#elif defined(__aarch64__) && defined(__linux__)
  if (&beside == &neon::kKernels && getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    found.push_back(&int8_neon::kProducts);
  }
#elif defined(__aarch64__) && defined(__APPLE__)  // Every Apple processor has dot products.
  if (&beside == &neon::kKernels) found.push_back(&int8_neon::kProducts);
#endif
  found.push_back(&int8_portable::kProducts);
  return found;
}

}  // namespace spcli::cpu
