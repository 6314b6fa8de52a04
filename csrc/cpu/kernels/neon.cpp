#include <arm_neon.h>

#include "cpu/kernels/kernels.hpp"

namespace spcli::cpu::neon {

constexpr char kName[] = "neon";
using Vector = float32x4_t;

#include "cpu/kernels/wide_blocks.inl"

static Vector splat(float value) { return vdupq_n_f32(value); }
static Vector fused_multiply_add(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }

#include "cpu/kernels/kernels.inl"

}  // namespace spcli::cpu::neon
