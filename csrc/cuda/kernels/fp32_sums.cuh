// The float32 sums. Each is one thread's chain of fused multiply-adds, over kernel offsets and then
// channels, as on the CPU. An absent neighbour is a row of zeros, which changes no sum since
// weights are finite.
#pragma once

#include "cuda/kernels/tiles.cuh"

namespace spcli::cuda {

// A lane holds every fourth of the warp's rows and every eighth column: up to 8 by 8 sums.
template <int Columns>
class Fp32Sums {
 public:
  static constexpr int kColumns = Columns;
  static constexpr Precision kPrecision = Precision::kFp32;
  // One group's finished sums, in shared memory. The padding spreads its stores over the banks.
  using Stored = float[kGroupRows][Columns + 8];

  __device__ void add(Operands<Columns>& operands, Step step) {
    const unsigned lane = lane_index();
#pragma unroll 1
    for (int chunk = 0; chunk < step.chunks; ++chunk) {
      uint4 weights[kAcross];
#pragma unroll
      for (int c = 0; c < kAcross; ++c) weights[c] = operands.weight(8 * c, lane % 8, chunk);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (!step.has_group(group)) continue;
#pragma unroll
        for (int r = 2 * group; r < 2 * group + 2; ++r) {
          const uint4 input = operands.input(group, r % 2 * 4 + lane / 8, chunk);
#pragma unroll
          for (int c = 0; c < kAcross; ++c) sums_[r][c] = chain(input, weights[c], sums_[r][c]);
        }
      }
    }
  }

  __device__ void store(Stored& to, unsigned group) const {
    const unsigned lane = lane_index();
#pragma unroll
    for (unsigned r = 0; r < kDown; ++r) {
      if (r / 2 != group) continue;  // Registers cannot be indexed.
#pragma unroll
      for (int c = 0; c < kAcross; ++c) to[r % 2 * 4 + lane / 8][8 * c + lane % 8] = sums_[r][c];
    }
  }

  __device__ static float4 load(const Stored& from, unsigned row, unsigned quad) {
    return reinterpret_cast<const float4*>(from[row])[quad];
  }

 private:
  static constexpr int kDown = kWarpLanes / 4, kAcross = Columns / 8;

  __device__ static float chain(uint4 input, uint4 weight, float sum) {
    sum = fmaf(from_bits(input.x), from_bits(weight.x), sum);
    sum = fmaf(from_bits(input.y), from_bits(weight.y), sum);
    sum = fmaf(from_bits(input.z), from_bits(weight.z), sum);
    return fmaf(from_bits(input.w), from_bits(weight.w), sum);
  }

  float sums_[kDown][kAcross] = {};
};

}  // namespace spcli::cuda
