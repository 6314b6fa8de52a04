#pragma once

#include "cuda/kernels/tiles.cuh"

namespace spcli::cuda {

struct Product {
  MapView map;
  const uint4* input;    // [row][chunk]
  const uint4* weights;  // [offset][chunk][output channel]
  int chunks;
  int width;  // The output channels, padded to whole blocks.
};

// The first kernel offset from `offset` on whose bit is in the mask, or at least `map.volume` if
// there is none.
__device__ inline int first_offset_in(const MapView& map, OffsetMask mask, int offset) {
  const int first_bit = offset >> map.offsets_per_bit_log2;
  const OffsetMask rest = first_bit < kMaskBits ? mask >> first_bit : 0;
  if (rest == 0) return map.volume;
  return rest & 1 ? offset : (first_bit + lowest_bit(rest)) << map.offsets_per_bit_log2;
}

// Walks the kernel offsets that any row of the block has, and starts the copies of each step's
// operands. The warps share the weights, and each gathers its own rows.
template <int Columns>
class Fetcher {
 public:
  __device__ Fetcher(const Product& product, int row, OffsetMask block_mask)
      : product_(product), row_(row), block_mask_(block_mask) {
    look_ahead(0);
  }

  __device__ Step fetch(Operands<Columns>& operands) {
    if (chunks_left_ <= 0) {
      if (next_offset_ >= product_.map.volume) return {};
      enter_next_offset();
    }
    const Step step{chunks_left_ < kStepChunks ? chunks_left_ : kStepChunks, present_};
    // Each warp copies one chunk of the weights, and four lanes copy each row.
    static_assert(kTileWarps == kStepChunks);
    const int warp = warp_index(), lane = lane_index();
#pragma unroll
    for (int first = 0; first < Columns; first += kWarpLanes) {
      const bool present = warp < step.chunks && first + lane < Columns;
      start_copy(&operands.weights[warp][first + lane], weights_ + first, present);
    }
    weights_ += kStepChunks * product_.width;
    const unsigned wanted = lane % 4 < step.chunks ? present_ >> lane / 4 : 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const bool present = wanted >> group * kGroupRows & 1;
      start_copy(&operands.input(group, lane / 4, lane % 4), inputs_[group], present);
      inputs_[group] += kStepChunks;
    }
    chunks_left_ -= kStepChunks;
    return step;
  }

 private:
  // The map is read one kernel offset early, so that no copy waits for its address. No branch here
  // may differ among lanes, or the compiler would guard each of the warp's instructions.
  __device__ void look_ahead(int first_offset) {
    next_offset_ = first_offset_in(product_.map, block_mask_, first_offset);
    if (next_offset_ < product_.map.volume)
      next_entry_ = product_.map.entry(row_ < 0 ? 0 : row_, next_offset_);
  }

  __device__ void enter_next_offset() {
    const unsigned lane = lane_index(), chunks = chunks_left_ = product_.chunks;
    const uint64_t line = next_offset_ * chunks + warp_index();
    weights_ = product_.weights + (line * unsigned(product_.width) + blockIdx.y * Columns + lane);
    present_ = __ballot_sync(kWholeWarp, (row_ >= 0) & (next_entry_ > 0));
    const unsigned own_source = next_entry_ > 0 ? next_entry_ - 1 : 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint64_t source = __shfl_sync(kWholeWarp, own_source, group * kGroupRows + lane / 4);
      inputs_[group] = product_.input + (source * chunks + lane % 4);
    }
    look_ahead(next_offset_ + 1);
  }

  const Product& product_;
  const int row_;
  const OffsetMask block_mask_;
  int chunks_left_ = 0;  // Of the present kernel offset.
  unsigned present_ = 0;
  const uint4* weights_ = nullptr;  // What this lane copies next.
  const uint4* inputs_[kGroups] = {};
  int next_offset_ = 0;
  int next_entry_ = 0;
};

}  // namespace spcli::cuda
