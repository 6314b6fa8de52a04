// Puts rows with like neighbours side by side, so that a convolution skips most absent kernel
// offsets. No result depends on the order, so it need be neither exact nor the same twice. Rows go
// into buckets by the top bits of a key, and then each stretch of them is sorted: three launches,
// where a radix sort takes a dozen.
#include <numeric>
#include <vector>

#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/primitives.cuh"
#include "cuda/row_order.hpp"

namespace spcli::cuda {
namespace {

constexpr int kOrderThreads = 1024;
constexpr int kStretchRows = 2 * kOrderThreads;

// A mask's place in the Gray code, in which successive masks differ by one kernel offset. The
// offsets far from the centre, which are the rarest, count most. Keys fill their word from the top.
struct SortKey {
  SortKey(const Geometry& geometry, const MapView& map)
      : bits(((map.volume - 1) >> map.offsets_per_bit_log2) + 1) {
    const auto distance = [&](int bit) {
      const Extent cell = geometry.offset(bit << map.offsets_per_bit_log2);
      int64_t total = 0;
      for (int axis = 0; axis < kAxes; ++axis) {
        total += std::abs(2 * cell[axis] - (geometry.windows[axis].kernel - 1));
      }
      return total;
    };
    std::vector<int> by_distance(bits);
    std::iota(by_distance.begin(), by_distance.end(), 0);
    std::stable_sort(by_distance.begin(), by_distance.end(),
                     [&](int a, int b) { return distance(a) < distance(b); });
    for (int rank = 0; rank < bits; ++rank) places[by_distance[rank]] = kMaskBits - bits + rank;
  }

  __device__ uint32_t operator()(OffsetMask mask) const {
    uint32_t key = 0;
#pragma unroll
    for (int bit = 0; bit < kMaskBits; ++bit) key |= (mask >> bit & 1) << places[bit];
    for (int shift = 1; shift < kMaskBits; shift *= 2) key ^= key >> shift;
    return key;
  }

  int bits;
  int places[kMaskBits] = {};
};

__device__ uint32_t bucket_of(uint32_t key) { return key >> (kMaskBits - kBucketBits); }

// Gives each row its mask, and its key and its place within its bucket as a ticket.
__global__ void __launch_bounds__(kOrderThreads)
    take_tickets(MapView map, SortKey key_of, OffsetMask* masks, uint32_t* counts, uint2* tickets) {
  auto& block_counts = shared<struct Counts, uint32_t[kBuckets]>();
  for (int bucket = threadIdx.x; bucket < kBuckets; bucket += kOrderThreads)
    block_counts[bucket] = 0;
  __syncthreads();
  const int64_t row = int64_t{blockIdx.x} * kOrderThreads + threadIdx.x;
  const bool exists = row < map.rows;
  OffsetMask mask = 0;
  for (int offset = 0; exists && offset < map.volume; ++offset) {
    if (map.source(row, offset) >= 0) mask |= map.bit(offset);
  }
  const uint32_t key = key_of(mask), bucket = bucket_of(key);
  const uint32_t in_block = exists ? atomicAdd(&block_counts[bucket], 1u) : 0;
  __syncthreads();
  // One row of each bucket reserves the places of the whole block.
  if (exists && in_block == 0) {
    block_counts[bucket] = atomicAdd(&counts[bucket], block_counts[bucket]);
  }
  __syncthreads();
  if (!exists) return;
  masks[row] = mask;
  tickets[row] = {key, block_counts[bucket] + in_block};
}

// Each block finds where the buckets start for itself, which spares a launch.
__global__ void __launch_bounds__(kOrderThreads)
    fill_buckets(int64_t rows, const uint32_t* counts, const uint2* tickets, uint32_t* order) {
  constexpr int kEach = kBuckets / kOrderThreads;
  auto& starts = shared<struct Starts, uint32_t[kBuckets]>();
  auto& warp_totals = shared<struct Totals, uint32_t[kOrderThreads / kWarpLanes]>();
  const int first = threadIdx.x * kEach, warp = threadIdx.x / kWarpLanes;
  const int lane = threadIdx.x % kWarpLanes;
  uint32_t own = 0;
  for (int i = 0; i < kEach; ++i) own += counts[first + i];
  uint32_t up_to_own = own;
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const uint32_t earlier = __shfl_sync(kWholeWarp, up_to_own, lane - distance + kWarpLanes);
    if (lane >= distance) up_to_own += earlier;
  }
  if (lane == kWarpLanes - 1) warp_totals[warp] = up_to_own;
  __syncthreads();
  uint32_t start = up_to_own - own;
  for (int other = 0; other < warp; ++other) start += warp_totals[other];
  for (int i = 0; i < kEach; ++i) {
    starts[first + i] = start;
    start += counts[first + i];
  }
  __syncthreads();
  const int64_t row = int64_t{blockIdx.x} * kOrderThreads + threadIdx.x;
  if (row < rows) order[starts[bucket_of(tickets[row].x)] + tickets[row].y] = row;
}

// A bitonic sort by key and then by row, which keeps rows that are close in space together.
__global__ void __launch_bounds__(kOrderThreads)
    sort_stretches(int64_t rows, const uint2* tickets, uint32_t* order) {
  auto& items = shared<struct Items, Word[kStretchRows]>();
  const int64_t first = int64_t{blockIdx.x} * kStretchRows;
  const int count = rows - first < kStretchRows ? rows - first : kStretchRows;
  for (int i = threadIdx.x; i < kStretchRows; i += kOrderThreads) {
    const uint32_t row = i < count ? order[first + i] : 0;
    items[i] = i < count ? Word{tickets[row].x} << 32 | row : ~Word{0};
  }
  __syncthreads();
  for (int run = 2; run < 2 * count; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      const int low = 2 * threadIdx.x - (threadIdx.x & (gap - 1));
      const Word a = items[low], b = items[low + gap];
      const bool ascends = (low & run) == 0;
      if ((a > b) == ascends) items[low] = b, items[low + gap] = a;
      __syncthreads();
    }
  }
  for (int i = threadIdx.x; i < count; i += kOrderThreads) order[first + i] = uint32_t(items[i]);
}

}  // namespace

void order_rows(Device& device, const KernelMap& map, OffsetMask* masks, uint32_t* order,
                uint32_t* counts) {
  const int64_t rows = map.view.rows;
  const SortKey key(map.geometry, map.view);
  const Buffer<uint2> tickets(device, rows);
  const dim3 blocks(divide_up(rows, kOrderThreads));
  launch(device, take_tickets, blocks, kOrderThreads, map.view, key, masks, counts, tickets.data());
  launch(device, fill_buckets, blocks, kOrderThreads, rows, counts, tickets.data(), order);
  if (key.bits <= kBucketBits) return;
  launch(device, sort_stretches, dim3(divide_up(rows, kStretchRows)), kOrderThreads, rows,
         tickets.data(), order);
}

}  // namespace spcli::cuda
