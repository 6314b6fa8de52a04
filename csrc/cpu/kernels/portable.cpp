#include "cpu/kernels/kernels.hpp"

namespace spcli::cpu::portable {

constexpr char kName[] = "portable";
using Vector = float __attribute__((vector_size(16)));

constexpr int kBlockRows[] = {4, 2};
static int panel_vectors(int64_t remaining) { return remaining == 1 ? 1 : 2; }

static Vector splat(float value) { return Vector{value, value, value, value}; }

// Where the baseline has no such instruction this calls the C library: slow, but the same bits.
static Vector fused_multiply_add(Vector a, Vector b, Vector c) {
  return Vector{__builtin_fmaf(a[0], b[0], c[0]), __builtin_fmaf(a[1], b[1], c[1]),
                __builtin_fmaf(a[2], b[2], c[2]), __builtin_fmaf(a[3], b[3], c[3])};
}

#include "cpu/kernels/kernels.inl"

}  // namespace spcli::cpu::portable
