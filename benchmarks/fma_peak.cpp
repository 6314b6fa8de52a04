// Independent fused multiply-adds in registers, as wide as the compiler's flags allow.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kSums = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kSums = 12;
#else
constexpr int kLanes = 4, kSums = 24;
#endif

#if defined(__x86_64__)
#define IN_A_REGISTER "+v"
#else
#define IN_A_REGISTER "+w"
#endif

using Vector = float __attribute__((vector_size(4 * kLanes)));

// Returns how many operations that was.
extern "C" double spin(long rounds) {
  Vector sums[kSums] = {}, factor = Vector{} + 1e-3f;
  for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) {
      asm volatile("" : IN_A_REGISTER(factor));  // Else the product is made only once.
      sums[i] += factor * factor;
      asm volatile("" : IN_A_REGISTER(sums[i]));
    }
  }
  return 2.0 * kLanes * kSums * rounds;
}
