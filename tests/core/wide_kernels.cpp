// AVX-512's lanes and blocks in plain arithmetic, so that any processor can test their indexing.
#include "cpu/kernels/kernels.hpp"

namespace spcli::cpu::wide {

constexpr char kName[] = "wide";
using Vector = float __attribute__((vector_size(64)));

#include "cpu/kernels/wide_blocks.inl"

static Vector splat(float value) {
  Vector result;
  for (int lane = 0; lane < 16; ++lane) result[lane] = value;
  return result;
}

static Vector fused_multiply_add(Vector a, Vector b, Vector c) {
  for (int lane = 0; lane < 16; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
}

#define SPCLI_SKIP_ZEROS
static Mask nonzero_lanes(Vector value) {
  Mask mask = 0;
  for (int lane = 0; lane < 16; ++lane) mask |= Mask{value[lane] != 0} << lane;
  return mask;
}

#include "cpu/kernels/kernels.inl"

}  // namespace spcli::cpu::wide

namespace spcli::cpu::wide_int8 {

using wide::kBlockRows, wide::kName, wide::panel_vectors, wide::splat, wide::Vector;

// As VNNI does, it reads inputs as unsigned unless it is told otherwise.
template <bool Signed>
static Vector add_dots(Vector inputs, Vector weights, Vector sums) {
  using Codes = int8_t __attribute__((vector_size(64)));
  using Integers = int32_t __attribute__((vector_size(64)));
  const Codes a = (Codes)inputs, b = (Codes)weights;
  Integers totals = (Integers)sums;
  for (int i = 0; i < 64; ++i) totals[i / 4] += (Signed ? a[i] : static_cast<uint8_t>(a[i])) * b[i];
  return (Vector)totals;
}

#include "cpu/kernels/int8_products.inl"

}  // namespace spcli::cpu::wide_int8
