// A convolution's weight gradient on the tensor cores. A block takes one kernel offset, one span of
// output rows and 64 by 64 channels. It lists the pairs that exist by ascending row, so that the
// sums are repeatable, and multiplies 32 of them at a time while the next 32 arrive.
#pragma once

#include "cuda/kernels/tiles.cuh"

namespace spcli::cuda {

constexpr int kSpanRows = 2048;
constexpr int kStepPairs = 32;
constexpr int kPatchChunks = 8;  // 64 channels, of which each warp takes 32 on either side.

struct RoundedRows {
  const uint4* data;  // [row][chunk]
  int chunks;
  int channels;
};

struct OuterProducts {
  MapView map;
  RoundedRows input;
  RoundedRows gradient;
  float* partials;  // [span][kernel offset][input channel][output channel]
  int64_t first_span;
};

struct PairList {
  int32_t sources[kSpanRows];
  uint16_t targets[kSpanRows];  // From the span's first row.
  int warp_counts[kTileWarps];
};

// One step's rows of one operand. Chunks are swizzled, so that eight rows fill all the banks.
struct StepRows {
  __device__ uint4& at(unsigned pair, unsigned chunk) { return rows[pair][chunk ^ pair % 8]; }

  // Sixteen pairs by sixteen channels, transposed: the channels are the fragments' lines.
  __device__ void load(uint32_t (&fragments)[4], unsigned first_pair, unsigned first_chunk) {
    const unsigned lane = lane_index();
    load_transposed_fragments(
        fragments, &at(first_pair + lane / 16 * 8 + lane % 8, first_chunk + lane / 8 % 2));
  }

  uint4 rows[kStepPairs][kPatchChunks];
};

// Returns the number of pairs.
__device__ inline int list_pairs(const MapView& map, int64_t first_row, int offset,
                                 PairList& list) {
  constexpr int kEach = kSpanRows / kTileRows;
  const unsigned lane = lane_index(), own = warp_index() * kEach * kWarpLanes + lane;
  int sources[kEach], place = 0, total = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int64_t row = first_row + own + i * kWarpLanes;
    sources[i] = map.source(row < map.rows ? row : -1, offset);
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) total += __popc(__ballot_sync(kWholeWarp, sources[i] >= 0));
  if (lane == 0) list.warp_counts[warp_index()] = total;
  __syncthreads();  // Every warp's count is stored.
  total = 0;
  for (unsigned warp = 0; warp < kTileWarps; ++warp) {
    if (warp == warp_index()) place = total;
    total += list.warp_counts[warp];
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const unsigned present = __ballot_sync(kWholeWarp, sources[i] >= 0);
    const int at = place + __popc(present & ((1u << lane) - 1));
    if (sources[i] >= 0) list.sources[at] = sources[i], list.targets[at] = own + i * kWarpLanes;
    place += __popc(present);
  }
  __syncthreads();  // The list is complete.
  return total;
}

// The grid is (span * volume + kernel offset, input patch, output patch).
template <Precision Type>
__global__ void __launch_bounds__(kTileRows) sum_outer_products(OuterProducts job) {
  auto& list = shared<struct Pairs, PairList>();
  auto& steps = shared<struct Steps, StepRows[2][2]>();  // [buffer][input or gradient]
  const unsigned volume = job.map.volume;
  const int64_t first_row = (job.first_span + blockIdx.x / volume) * kSpanRows;
  const int count = list_pairs(job.map, first_row, blockIdx.x % volume, list);
  const unsigned in_patch = blockIdx.y * kPatchChunks, out_patch = blockIdx.z * kPatchChunks;

  const auto fetch = [&](int first, StepRows(&to)[2]) {
    const unsigned chunk = threadIdx.x % kPatchChunks;
#pragma unroll
    for (int part = 0; part < kStepPairs; part += kTileRows / kPatchChunks) {
      const int pair = part + threadIdx.x / kPatchChunks;
      const bool exists = first + pair < count;
      const auto copy = [&](StepRows& step, const RoundedRows& from, int64_t row, int at) {
        start_copy(&step.at(pair, chunk), from.data + (row * from.chunks + at),
                   exists && at < from.chunks);
      };
      const int source = exists ? list.sources[first + pair] : 0;
      const int target = exists ? list.targets[first + pair] : 0;
      copy(to[0], job.input, source, in_patch + chunk);
      copy(to[1], job.gradient, first_row + target, out_patch + chunk);
    }
    close_copies();
  };

  const unsigned in_chunk = warp_index() / 2 * 4, out_chunk = warp_index() % 2 * 4;
  float sums[2][4][4] = {};  // [16 input channels][8 output channels]
  fetch(0, steps[0]);
#pragma unroll 1
  for (int first = 0, ready = 0; first < count; first += kStepPairs, ready ^= 1) {
    wait_for_copies<0>();
    __syncthreads();  // These pairs have arrived, and the ones before them have been read.
    fetch(first + kStepPairs, steps[ready ^ 1]);
#pragma unroll
    for (int pair = 0; pair < kStepPairs; pair += 16) {
      uint32_t inputs[2][4], slopes[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        steps[ready][0].load(inputs[i], pair, in_chunk + 2 * i);
        steps[ready][1].load(slopes[i], pair, out_chunk + 2 * i);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t (&slope)[4] = slopes[i % 4 / 2];
        multiply_fragments<Type>(sums[i / 4][i % 4], inputs[i / 4], slope[i % 2], slope[i % 2 + 2]);
      }
    }
  }
  wait_for_copies<0>();  // The last ones, of zeros, must not outlive the block.

  const int ins = job.input.channels, outs = job.gradient.channels;
  const int first_in = (in_patch + in_chunk) * 8 + lane_index() / 4;
  const int first_out = (out_patch + out_chunk) * 8 + lane_index() % 4 * 2;
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int in = first_in + i / 16 * 16 + i % 4 / 2 * 8, out = first_out + i / 4 % 4 * 8 + i % 2;
    if (in >= ins || out >= outs) continue;
    job.partials[(int64_t{blockIdx.x} * ins + in) * outs + out] = sums[i / 16][i / 4 % 4][i % 4];
  }
}

}  // namespace spcli::cuda
