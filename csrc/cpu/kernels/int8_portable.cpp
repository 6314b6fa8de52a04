#include "cpu/kernels/kernels.hpp"

namespace spcli::cpu::int8_portable {

constexpr char kName[] = "portable";
using Vector = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

constexpr int kBlockRows[] = {4, 2};
static int panel_vectors(int64_t remaining) { return remaining == 1 ? 1 : 2; }

static Vector splat(float word) { return (Vector)(Words{} + to_bits(word)); }

static Vector code_at(Vector words, int shift) { return (Vector)((Words)words << shift) >> 24; }

template <bool>
static Vector add_dots(Vector inputs, Vector weights, Vector sums) {
  for (int shift = 0; shift < 32; shift += 8) {
    sums += code_at(inputs, shift) * code_at(weights, shift);
  }
  return sums;
}

#include "cpu/kernels/int8_products.inl"

}  // namespace spcli::cpu::int8_portable
