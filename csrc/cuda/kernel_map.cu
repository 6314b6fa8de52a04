// One binary search in the sorted keys serves all the taps that differ only on the last axis.
#include "common/neighbours.hpp"
#include "cuda/kernel_map.hpp"
#include "cuda/kernels/launch.cuh"
#include "cuda/sort.hpp"

namespace spcli::cuda {
namespace {

// One axis's share of the key that an output coordinate reads through a tap.
struct AxisLookup {
  AxisLookup(const Geometry& geometry, int axis)
      : window(geometry.windows[axis]), divide(window.stride), transposed(geometry.transposed) {}

  __device__ Key field(const KeyLayout& layout, int column, int64_t output, int tap) const {
    if (!transposed) return layout.field_or_none(column, window.fine(output, tap));
    const int64_t coarse = divide(output - window.fine(0, tap));
    return window.fine(coarse, tap) == output ? layout.field_or_none(column, coarse) : kNoKey;
  }

  Window window;
  FloorDivider divide;
  bool transposed;
};

__global__ void count_present(const int32_t* neighbours, int64_t size, Word* total) {
  Word count = 0;
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < size; i += step) {
    count += neighbours[i] >= 0;
  }
  count = across_warp(count, Sum{});
  if (threadIdx.x % kWarpLanes == 0) atomicAdd(total, count);
}

}  // namespace

KernelMap build_kernel_map(Device& device, const Sites& input, const Sites& output,
                           const Geometry& geometry) {
  require(input.axes == output.axes, "a map joins sites with the same axes");
  const int64_t rows = output.size(), size = input.size();
  const int taps = geometry.taps();
  MapView view{nullptr, nullptr, nullptr, rows, taps, 0};
  if (rows == 0 || (input.keys.data() == output.keys.data() && geometry.is_pointwise())) {
    return {size, view, {}, {}, {}};
  }
  while ((taps - 1) >> view.taps_per_bit_log2 >= kMaskBits) ++view.taps_per_bit_log2;

  const Buffer<int32_t> neighbours(device, rows * taps);
  const Buffer<Key> masks = zeros<Key>(device, rows);
  const AxisLookup x(geometry, 0), y(geometry, 1), z(geometry, 2);
  const KeyLayout from = output.layout, to = input.layout;
  const Key *outputs = output.keys.data(), *inputs = input.keys.data();
  const int depth = z.window.kernel, across = y.window.kernel, columns = taps / depth;
  int32_t* table = neighbours.data();
  Word* row_masks = reinterpret_cast<Word*>(masks.data());
  for_each(device, rows * columns, [=] __device__(int64_t i) {
    // Adjacent threads take adjacent rows, whose searches follow the same path.
    const int64_t row = i % rows;
    const int column = i / rows;
    const Site site = from.unpack(outputs[row]);
    const Key prefix = to.field_or_none(0, site[0]) | x.field(to, 1, site[1], column / across) |
                       y.field(to, 2, site[2], column % across);
    Word mask = 0;
    int64_t cursor = -1;
    for (int step = 0; step < depth; ++step) {
      const int height = z.transposed ? depth - 1 - step : step;  // So that keys ascend.
      const int tap = column * depth + height;
      const Key key = prefix | z.field(to, 3, site[3], height);
      if (key != kNoKey && cursor < 0) cursor = first_not_below(inputs, size, key);
      while (key != kNoKey && cursor < size && inputs[cursor] < key) ++cursor;
      const bool found = key != kNoKey && cursor < size && inputs[cursor] == key;
      table[row * taps + tap] = found ? cursor : -1;
      mask |= found ? view.bit(tap) : 0;
    }
    if (mask != 0) atomicOr(row_masks + row, mask);
  });

  const KeyedRows sorted = sort_by_key(device, masks, ((taps - 1) >> view.taps_per_bit_log2) + 1);
  view.neighbours = table;
  view.order = sorted.rows.data();
  view.masks = sorted.keys.data();
  return {size, view, neighbours, sorted.rows, sorted.keys};
}

int64_t count_pairs(Device& device, const KernelMap& map) {
  const int64_t size = map.neighbours.size();
  if (size == 0) return map.view.rows;
  constexpr int kThreads = 256;
  const Buffer<Word> total = zeros<Word>(device, 1);
  const dim3 blocks(std::min<int64_t>(divide_up(size, 16 * kThreads), 4096));
  launch(device, count_present, blocks, kThreads, map.neighbours.data(), size, total.data());
  return read_back(device, total.data());
}

}  // namespace spcli::cuda
