// The fp16, bf16 and int8 sums. The weights are the matrix instruction's 16-line operand and the
// rows its 8-line one, so that absent kernel offsets are skipped for each group of 8 rows.
#pragma once

#include <type_traits>

#include "cuda/kernels/tiles.cuh"

namespace spcli::cuda {

template <Precision Type, int Columns>
class TensorCoreSums {
 public:
  static constexpr int kColumns = Columns;
  static constexpr Precision kPrecision = Type;
  using Value = std::conditional_t<Type == Precision::kInt8, int32_t, float>;
  using Quad = std::conditional_t<Type == Precision::kInt8, int4, float4>;

  // A group's finished sums in shared memory, as whole fragments: two rows of channels c and c + 8.
  // The order and the padding spread both the stores and the loads over the banks.
  struct RowPair {
    Quad fragments[4][Columns / 8 + 1];  // [c % 4][c / 16 * 2 + c / 4 % 2]
    Quad padding[2];
  };
  using Stored = RowPair[kGroupRows / 2];

  // One instruction takes two chunks. If a step has one or three, the fetcher has zeroed the next.
  __device__ void add(Operands<Columns>& operands, Step step) {
    const unsigned lane = lane_index();
    uint32_t inputs[kGroups][kStepChunks];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      load_fragments(inputs[group], &operands.input(group, lane % 8, lane / 8));
    }
#pragma unroll
    for (int chunk = 0; chunk < kStepChunks; chunk += 2) {
      if (chunk > 0 && chunk >= step.chunks) break;
      uint32_t weights[kAcross][4];
#pragma unroll
      for (int c = 0; c < kAcross; ++c) {
        load_fragments(weights[c], &operands.weight(16 * c, lane % 16, chunk + lane / 16));
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (!step.has_group(group)) continue;
#pragma unroll
        for (int c = 0; c < kAcross; ++c) {
          multiply_fragments<Type>(sums_[group][c], weights[c], inputs[group][chunk],
                                   inputs[group][chunk + 1]);
        }
      }
    }
  }

  __device__ void store(Stored& to, unsigned wanted) const {
    const unsigned pair = lane_index() % 4, channel = lane_index() / 4;
#pragma unroll
    for (unsigned group = 0; group < kGroups; ++group) {
      if (group != wanted) continue;  // Registers cannot be indexed.
#pragma unroll
      for (int c = 0; c < kAcross; ++c) {
        const Value(&sums)[4] = sums_[group][c];
        to[pair].fragments[channel % 4][2 * c + channel / 4] = {sums[0], sums[1], sums[2], sums[3]};
      }
    }
  }

  __device__ static Quad load(const Stored& from, unsigned row, unsigned quad) {
    const auto value = [&](int i) {
      const Quad& fragment = from[row / 2].fragments[i][quad / 4 * 2 + quad % 2];
      return reinterpret_cast<const Value*>(&fragment)[(quad & 2) + row % 2];
    };
    return {value(0), value(1), value(2), value(3)};
  }

 private:
  static constexpr int kAcross = Columns / 16;

  Value sums_[kGroups][kAcross][4] = {};
};

}  // namespace spcli::cuda
