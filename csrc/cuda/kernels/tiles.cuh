// The shapes that the convolution's kernels share.
//
// A block makes 128 rows of up to 128 output channels, and each of its warps 32 of those rows. A
// row of input is read in chunks of 16 bytes: 4 channels of float32, 8 of fp16 or bf16, or 16 of
// int8.
#pragma once

#include "cuda/kernel_map.hpp"
#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/primitives.cuh"

namespace spcli::cuda {

constexpr int kTileWarps = 4;
constexpr int kTileRows = kTileWarps * kWarpLanes;
constexpr int kGroups = kWarpLanes / kGroupRows;  // In a warp.
constexpr int kStepChunks = 4;

// One step of the sums: up to four chunks of one kernel offset.
struct Step {
  int chunks;        // Zero after the last step.
  unsigned present;  // A bit for each of the warp's rows that has this kernel offset.

  __device__ bool has_group(int group) const { return present >> group * kGroupRows & 0xff; }
};

// A step's operands, in shared memory.
template <int Columns>
struct Operands {
  // Chunks are swizzled within a row or a column, so that one chunk of eight fills all the banks.
  __device__ uint4& input(unsigned group, unsigned row, unsigned chunk) {
    return inputs[warp_index()][group][row][chunk ^ row / 2];
  }
  // `first` is a multiple of eight.
  __device__ uint4& weight(unsigned first, unsigned column, unsigned chunk) {
    return weights[first + column][chunk ^ column / 2 % 4];
  }

  uint4 inputs[kTileWarps][kGroups][kGroupRows][kStepChunks];
  uint4 weights[divide_up(Columns, kWarpLanes) * kWarpLanes][kStepChunks];
};

// Up to four terms of the epilogue for each of a block's channels, as [channel % 4][channel / 4].
template <int Columns>
using TileTerms = float4[4][Columns / 4];

}  // namespace spcli::cuda
