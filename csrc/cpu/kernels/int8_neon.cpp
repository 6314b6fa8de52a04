#include <arm_neon.h>

#include "cpu/kernels/kernels.hpp"

namespace spcli::cpu::int8_neon {

constexpr char kName[] = "neon";
using Vector = int32x4_t;

#include "cpu/kernels/wide_blocks.inl"

static Vector splat(float word) { return vreinterpretq_s32_f32(vdupq_n_f32(word)); }

template <bool>
static Vector add_dots(Vector inputs, Vector weights, Vector sums) {
  return vdotq_s32(sums, vreinterpretq_s8_s32(inputs), vreinterpretq_s8_s32(weights));
}

#include "cpu/kernels/int8_products.inl"

}  // namespace spcli::cpu::int8_neon
