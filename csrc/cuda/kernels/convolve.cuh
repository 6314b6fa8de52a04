// The convolution, as an implicit GEMM in which a block owns a tile of the output. While the warps
// multiply one step's operands, those of the next two are on their way to shared memory.
#pragma once

#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/fetcher.cuh"
#include "cuda/kernels/int8_epilogue.cuh"

namespace spcli::cuda {

constexpr int kBuffers = 3;

template <class Sums>
union TileMemory {
  Operands<Sums::kColumns> operands[kBuffers];
  typename Sums::Stored sums[kTileWarps];
};

template <class Sums, class Steps>
__global__ void __launch_bounds__(kTileRows) convolve_tile(Product product, Steps epilogue) {
  auto& memory = shared<Sums, TileMemory<Sums>>();
  auto& masks = shared<struct Masks, TapMask[kTileWarps]>();
  const int row = product.map.row(int64_t{blockIdx.x} * kTileRows + threadIdx.x);

  const TapMask warp_mask = across_warp(product.map.mask(row), Either{});
  if (lane_index() == 0) masks[warp_index()] = warp_mask;
  __syncthreads();  // Every warp's mask is stored.
  Fetcher<Sums::kColumns> fetcher(product, row, masks[0] | masks[1] | masks[2] | masks[3]);

  Sums sums;
  Step ready{1, 0}, under_way{1, 0};  // Two steps with no rows, while the first copies arrive.
#pragma unroll 1
  for (int vacant = 0;;) {
    wait_for_copies<1>();
    __syncthreads();  // The ready step has arrived, and the one before it has been read.
    if (ready.chunks == 0) break;
    const Step fetched = fetcher.fetch(memory.operands[vacant]);
    close_copies();
    vacant = vacant + 1 == kBuffers ? 0 : vacant + 1;
    if (ready.present) sums.add(memory.operands[vacant], ready);
    ready = under_way;
    under_way = fetched;
  }

  sums.store(memory.sums[warp_index()]);
  __syncwarp();  // The warp's sums are stored.
  finish_rows<Sums>(epilogue, memory.sums[warp_index()], row);
}

}  // namespace spcli::cuda
