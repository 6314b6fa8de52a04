#pragma once

#include "cuda/kernels/tiles.cuh"

namespace spcli::cuda {

struct Product {
  MapView map;
  const uint4* input;    // [row][chunk]
  const uint4* weights;  // [output channel][kernel offset][chunk]
  int chunks;
  int out_channels;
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
    // Four lanes copy each column of the weights, and each row.
    const unsigned lane = lane_index(), column = threadIdx.x / 4;
    const bool has_chunk = int(lane % 4) < step.chunks;
    const int columns = product_.out_channels - blockIdx.y * Columns;
#pragma unroll
    for (int first = 0; first < Columns; first += kTileRows / 4) {
      const bool present =
          has_chunk & (int(first + column) < (columns < Columns ? columns : Columns));
      start_copy(&operands.weight(first, column, lane % 4), weights_ + first * column_chunks(),
                 present);
    }
    weights_ += kStepChunks;
    const unsigned wanted = has_chunk ? present_ >> lane / 4 : 0;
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
  __device__ uint64_t column_chunks() const {
    return unsigned(product_.map.volume * product_.chunks);
  }

  // The map is read one kernel offset early, so that no copy waits for its address. No branch here
  // may differ among lanes, or the compiler would guard each of the warp's instructions.
  __device__ void look_ahead(int first_offset) {
    next_offset_ = first_offset_in(product_.map, block_mask_, first_offset);
    if (next_offset_ < product_.map.volume)
      next_entry_ = product_.map.entry(row_ < 0 ? 0 : row_, next_offset_);
  }

  __device__ void enter_next_offset() {
    const unsigned lane = lane_index(), chunks = chunks_left_ = product_.chunks;
    const unsigned channel = blockIdx.y * Columns + threadIdx.x / 4;
    weights_ = product_.weights + (channel * column_chunks() + (next_offset_ * chunks + lane % 4));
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
