#include "cpu/device.hpp"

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

}  // namespace spcli::cpu
