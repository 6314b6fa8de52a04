// One binary search in the sorted keys serves all the kernel offsets that differ only on the last
// axis.
#include "cuda/kernel_map.hpp"
#include "cuda/kernels/axis_lookup.cuh"
#include "cuda/kernels/launch.cuh"
#include "cuda/row_order.hpp"

namespace spcli::cuda {
namespace {

// Whether row a reads row b through a kernel offset exactly when b reads a through the opposite
// offset.
bool is_symmetric(const Sites& input, const Sites& output, const Geometry& geometry) {
  const auto is_centred = [](const Window& w) {
    return w.stride == 1 && 2 * w.padding == (w.kernel - 1) * w.dilation;
  };
  return input.keys.data() == output.keys.data() &&
         std::all_of(geometry.windows.begin(), geometry.windows.end(), is_centred);
}

// fill(neighbours) enters the pairs in a table of zeros. One allocation and one memset serve all.
template <class Fill>
KernelMap make_map(Device& device, int64_t input_rows, int64_t rows, const Geometry& geometry,
                   const Fill& fill) {
  const int taps = geometry.volume();
  KernelMap map{input_rows, {nullptr, nullptr, nullptr, rows, taps, 0}, geometry, {}};
  if (rows == 0) return map;
  while ((taps - 1) >> map.view.taps_per_bit_log2 >= kMaskBits) ++map.view.taps_per_bit_log2;
  map.storage = zeros<int32_t>(device, rows * (taps + 2) + kBuckets);
  uint32_t* masks = reinterpret_cast<uint32_t*>(map.storage.data() + rows * taps);
  uint32_t* order = masks + rows;
  map.view.neighbours = map.storage.data();
  map.view.masks = masks;
  map.view.order = order;
  fill(map.storage.data());
  order_rows(device, map, masks, order, order + rows);
  return map;
}

void search(Device& device, const Sites& input, const Sites& output, const Geometry& geometry,
            int32_t* table) {
  const int64_t rows = output.size(), size = input.size();
  const AxisLookup x(geometry, 0), y(geometry, 1), z(geometry, 2);
  const KeyLayout from = output.layout, to = input.layout;
  const Key *outputs = output.keys.data(), *inputs = input.keys.data();
  const int taps = geometry.volume(), depth = z.window.kernel, across = y.window.kernel;
  const bool symmetric = is_symmetric(input, output, geometry);
  const int searched = symmetric ? (taps + 1) / 2 : taps;
  for_each(device, rows * divide_up(searched, depth), [=] __device__(int64_t i) {
    // Adjacent threads take adjacent rows, whose searches follow the same path.
    const int64_t row = i % rows;
    const int column = i / rows;
    const Site site = from.unpack(outputs[row]);
    const Key prefix = to.field_or_none(0, site[0]) | x.field(to, 1, site[1], column / across) |
                       y.field(to, 2, site[2], column % across);
    int64_t cursor = -1;
    for (int step = 0; step < depth; ++step) {
      const int height = z.transposed ? depth - 1 - step : step;  // So that keys ascend.
      const int tap = column * depth + height;
      const Key key = prefix | z.field(to, 3, site[3], height);
      if (key == kNoKey || tap >= searched) continue;
      if (cursor < 0) cursor = first_not_below(inputs, size, key);
      while (cursor < size && inputs[cursor] < key) ++cursor;
      if (cursor == size || inputs[cursor] != key) continue;
      table[row * taps + tap] = cursor + 1;
      if (symmetric) table[cursor * taps + taps - 1 - tap] = row + 1;
    }
  });
}

void invert(Device& device, const MapView map, int32_t* table) {
  for_each(device, map.rows * map.taps, [=] __device__(int64_t i) {
    const int row = i / map.taps, tap = i % map.taps;
    const int64_t source = map.source(row, tap);
    if (source >= 0) table[source * map.taps + tap] = row + 1;
  });
}

__global__ void count_groups(MapView map, int group_rows, Word* total) {
  const int64_t first = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * group_rows;
  Word count = 0;
  for (int tap = 0; tap < map.taps; ++tap) {
    bool present = false;
    for (int i = 0; i < group_rows; ++i) present |= map.source(map.row(first + i), tap) >= 0;
    count += present;
  }
  count = across_warp(count, Sum{});
  if (threadIdx.x % kWarpLanes == 0) atomicAdd(total, count * group_rows);
}

}  // namespace

KernelMap build_kernel_map(Device& device, const Sites& input, const Sites& output,
                           const Geometry& geometry) {
  require(input.axes == output.axes, "a map joins sites with the same axes");
  if (input.keys.data() == output.keys.data() && geometry.is_pointwise()) {
    return {input.size(), {nullptr, nullptr, nullptr, output.size(), 1, 0}, geometry, {}};
  }
  return make_map(device, input.size(), output.size(), geometry,
                  [&](int32_t* table) { search(device, input, output, geometry, table); });
}

KernelMap reverse_kernel_map(Device& device, const KernelMap& map) {
  const bool is_identity = map.view.rows > 0 && !map.view.neighbours;
  if (is_identity) return map;
  const Geometry reversed{map.geometry.windows, !map.geometry.transposed};
  return make_map(device, map.view.rows, map.input_rows, reversed,
                  [&](int32_t* table) { invert(device, map.view, table); });
}

int64_t count_in_groups(Device& device, const KernelMap& map, int group_rows) {
  constexpr int kThreads = 256;
  const Buffer<Word> total = zeros<Word>(device, 1);
  const dim3 blocks(divide_up(map.view.rows, group_rows * kThreads));
  launch(device, count_groups, blocks, kThreads, map.view, group_rows, total.data());
  return read_back(device, total.data());
}

}  // namespace spcli::cuda
