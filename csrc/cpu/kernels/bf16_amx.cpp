#include <immintrin.h>

#include "cpu/kernels/kernels.hpp"

namespace spcli::cpu::bf16_amx {

using Vector = __m512;

#include "cpu/kernels/bf16_amx.inl"

}  // namespace spcli::cpu::bf16_amx
