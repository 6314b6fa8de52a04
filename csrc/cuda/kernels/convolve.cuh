// The convolution, as an implicit GEMM in which a block owns a tile of the output. While the warps
// multiply one step's operands, those of the next are on their way to shared memory.
#pragma once

#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/fetcher.cuh"
#include "cuda/kernels/int8_epilogue.cuh"

namespace spcli::cuda {

// On sm_75 this takes at most 32 KB, so that a multiprocessor holds two blocks.
template <class Sums>
union TileMemory {
  OffsetMask masks[kTileWarps];
  Operands<Sums::kColumns> operands[kBuffers];
  struct {
    typename Sums::Stored sums[kTileWarps];
    TileTerms<Sums::kColumns> terms;
  } results;
};

template <class Sums, class Steps>
__global__ void __launch_bounds__(kTileRows) convolve_tile(Product product, Steps epilogue) {
  auto& memory = shared<Sums, TileMemory<Sums>>();
  const int row = product.map.row(int64_t{blockIdx.x} * kTileRows + threadIdx.x);

  auto& masks = memory.masks;
  const OffsetMask warp_mask = across_warp(product.map.mask(row), Either{});
  if (lane_index() == 0) masks[warp_index()] = warp_mask;
  __syncthreads();  // Every warp's mask is stored.
  Fetcher<Sums::kColumns> fetcher(product, row, masks[0] | masks[1] | masks[2] | masks[3]);

  Sums sums;
  Step ready{1, 0}, under_way{1, 0};  // Steps with no rows, while the first copies arrive.
#pragma unroll 1
  for (int vacant = 0;;) {
    wait_for_copies<1>();
    __syncthreads();  // The ready step has arrived, and the one before it has been read.
    if (ready.chunks == 0) break;
    const Step fetched = fetcher.fetch(memory.operands[vacant]);
    close_copies();
    vacant = vacant + 1 == kBuffers ? 0 : vacant + 1;
    if (ready.present) sums.add(memory.operands[vacant], ready);
    ready = kBuffers == 2 ? fetched : under_way;
    under_way = fetched;
  }

  auto& terms = memory.results.terms;
  if (const unsigned column = threadIdx.x; column < Sums::kColumns) {
    terms[column % 4][column / 4] = terms_of(epilogue, blockIdx.y * Sums::kColumns + column);
  }
  __syncthreads();  // Every channel's terms are stored.

  auto& stored = memory.results.sums[warp_index()];
#pragma unroll 1
  for (unsigned group = 0; group < kGroups; ++group) {
    sums.store(stored, group);
    __syncwarp();  // The group's sums are stored.
    finish_rows<Sums>(epilogue, terms, stored, group, row);
    __syncwarp();  // They have been read.
  }
}

}  // namespace spcli::cuda
