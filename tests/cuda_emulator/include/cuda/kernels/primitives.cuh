// Stands in for the core's file of this name. The fragments follow "Matrix Fragments for
// mma.m16n8k16 with floating point type" and "for mma.m16n8k32" in the PTX manual.
#pragma once

#include <cuda_runtime.h>

#include "common/numerics.hpp"

namespace spcli::cuda {

template <class Name, class T>
T& shared() {
  static const char name = 0;
  return *static_cast<T*>(emulator::shared_memory(&name, sizeof(T)));
}

template <Precision Type>
uint32_t pack_pair(float first, float second) {
  const auto encode = [](float value) -> uint32_t {
    if (Type == Precision::kBf16)
      return value == value ? to_bits(round_to_bf16(value)) >> 16 : 0x7fff;
    const float size = fabsf(round_to_fp16(value));
    const uint32_t sign = to_bits(value) >> 31 << 15;
    if (!(size < INFINITY)) return sign | (size == size ? 0x7c00 : 0x7fff);
    if (size < 0x1p-14f) return sign | static_cast<uint32_t>(size * 0x1p24f);
    return sign | (to_bits(size) - ((127 - 15) << 23)) >> 13;
  };
  return encode(first) | encode(second) << 16;
}

inline float at_least(float value, float floor) { return value < floor ? floor : value; }

constexpr int kBuffers = 3;

inline void start_copy(uint4* to, const uint4* from, bool present) {
  emulator::start_copy(to, present ? *from : uint4{});
}

inline void close_copies() { emulator::close_copies(); }

template <int Pending>
void wait_for_copies() {
  emulator::wait_for_copies(Pending);
}

inline void load_fragments(uint32_t (&fragments)[4], const uint4* line) {
  const uint4 own = *line;
  const emulator::Offers& lines = emulator::exchange(&own, sizeof own);
  const int lane = threadIdx.x % 32;
  for (int matrix = 0; matrix < 4; ++matrix) {
    std::memcpy(&fragments[matrix], lines[8 * matrix + lane / 4] + lane % 4 * 4, 4);
  }
}

inline void load_transposed_fragments(uint32_t (&fragments)[4], const uint4* line) {
  const uint4 own = *line;
  const emulator::Offers& lines = emulator::exchange(&own, sizeof own);
  const int lane = threadIdx.x % 32;
  uint16_t values[8];
  for (int i = 0; i < 8; ++i) {
    std::memcpy(&values[i], lines[i / 2 * 8 + lane % 4 * 2 + i % 2] + lane / 4 * 2, 2);
  }
  std::memcpy(fragments, values, sizeof values);
}

template <Precision Type>
float decode(uint32_t pair, int which) {
  const uint32_t bits = pair >> 16 * which & 0xffff, size = bits & 0x7fff;
  if (Type == Precision::kBf16) return from_bits(bits << 16);
  const float value = size >= 0x7c00 ? (size == 0x7c00 ? INFINITY : NAN)
                      : size < 0x400 ? size * 0x1p-24f
                                     : from_bits((size << 13) + ((127 - 15) << 23));
  return bits >> 15 ? -value : value;
}

struct Fragments {
  uint32_t a[4], b[2];
};

template <Precision Type>
void multiply_fragments(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const Fragments own{{a[0], a[1], a[2], a[3]}, {b0, b1}};
  const emulator::Offers& offers = emulator::exchange(&own, sizeof own);
  const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  // Tensor cores promise no order for these sums, so take another than the CPU's.
  double totals[4] = {};
  for (int holder = 0; holder < 4; ++holder) {
    const auto rows = emulator::offer_of<Fragments>(offers, 4 * group + holder);
    for (int side = 0; side < 2; ++side) {
      const auto column = emulator::offer_of<Fragments>(offers, 4 * (2 * member + side) + holder);
      for (int k = 0; k < 4; ++k) {
        const double weight = decode<Type>(column.b[k / 2], k % 2);
        totals[side] += decode<Type>(rows.a[k / 2 * 2], k % 2) * weight;
        totals[2 + side] += decode<Type>(rows.a[k / 2 * 2 + 1], k % 2) * weight;
      }
    }
  }
  for (int i = 0; i < 4; ++i) sums[i] += totals[i];
}

template <Precision Type>
void multiply_fragments(int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const Fragments own{{a[0], a[1], a[2], a[3]}, {b0, b1}};
  const emulator::Offers& offers = emulator::exchange(&own, sizeof own);
  const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const auto code = [](uint32_t word, int which) { return int8_t(word >> 8 * which); };
  for (int holder = 0; holder < 4; ++holder) {
    const auto rows = emulator::offer_of<Fragments>(offers, 4 * group + holder);
    for (int side = 0; side < 2; ++side) {
      const auto column = emulator::offer_of<Fragments>(offers, 4 * (2 * member + side) + holder);
      for (int k = 0; k < 8; ++k) {
        const int weight = code(column.b[k / 4], k % 4);
        sums[side] += code(rows.a[k / 4 * 2], k % 4) * weight;
        sums[2 + side] += code(rows.a[k / 4 * 2 + 1], k % 4) * weight;
      }
    }
  }
}

}  // namespace spcli::cuda
