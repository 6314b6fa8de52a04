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
  return input.keys.data() == output.keys.data() && geometry.offsets.empty() &&
         std::all_of(geometry.windows.begin(), geometry.windows.end(), is_centred);
}

// fill(neighbours) enters the pairs in a table of zeros. One allocation and one memset serve all.
template <class Fill>
KernelMap make_map(Device& device, int64_t input_rows, int64_t rows, const Geometry& geometry,
                   const Fill& fill) {
  const int volume = geometry.volume();
  KernelMap map{input_rows, {nullptr, nullptr, nullptr, rows, volume, 0}, geometry, {}};
  if (rows == 0) return map;
  while ((volume - 1) >> map.view.offsets_per_bit_log2 >= kMaskBits)
    ++map.view.offsets_per_bit_log2;
  map.storage = zeros<int32_t>(device, rows * (volume + 2) + kBuckets);
  uint32_t* masks = reinterpret_cast<uint32_t*>(map.storage.data() + rows * volume);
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
  const Lookups<AxisLookup> axes(geometry);
  const KeyLayout from = output.layout, to = input.layout;
  const Key *outputs = output.keys.data(), *inputs = input.keys.data();
  const Buffer<Cell> listed =
      upload_written<Cell>(device, geometry.offsets.size(), [&](Cell* cell) {
        for (const Extent& offset : geometry.offsets)
          std::copy_n(offset.begin(), kAxes, cell++->begin());
      });
  const Cell* cells = listed.data();
  // A thread takes one line of the window along the last axis, or one listed offset.
  const int volume = geometry.volume(), depth = cells ? 1 : geometry.windows.back().kernel;
  const bool symmetric = is_symmetric(input, output, geometry);
  const int searched = symmetric ? (volume + 1) / 2 : volume;
  for_each(device, rows * divide_up(searched, depth), [=] __device__(int64_t i) {
    // Adjacent threads take adjacent rows, whose searches follow the same path.
    const int64_t row = i % rows;
    const int first = i / rows * depth, count = std::min(depth, searched - first);
    const auto enter = [&](int step, int64_t source) {
      table[row * volume + first + step] = source + 1;
      if (symmetric) table[source * volume + volume - 1 - first - step] = row + 1;
    };
    const Cell cell = cells ? cells[first] : axes.cell(first);
    axes.search(to, inputs, size, from.unpack(outputs[row]), cell, count, enter);
  });
}

void invert(Device& device, const MapView map, int32_t* table) {
  for_each(device, map.rows * map.volume, [=] __device__(int64_t i) {
    const int row = i / map.volume, offset = i % map.volume;
    const int64_t source = map.source(row, offset);
    if (source >= 0) table[source * map.volume + offset] = row + 1;
  });
}

__global__ void count_groups(MapView map, int group_rows, Word* total) {
  const int64_t first = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * group_rows;
  Word count = 0;
  for (int offset = 0; offset < map.volume; ++offset) {
    bool present = false;
    for (int i = 0; i < group_rows; ++i) present |= map.source(map.row(first + i), offset) >= 0;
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
  const Geometry reversed{map.geometry.windows, !map.geometry.transposed, map.geometry.offsets};
  return make_map(device, map.view.rows, map.input_rows, reversed,
                  [&](int32_t* table) { invert(device, map.view, table); });
}

KernelMap renumber_kernel_map(Device& device, const KernelMap& map,
                              const std::optional<Matrix>& input_rows,
                              const std::optional<Matrix>& output_rows) {
  const MapView old = map.view;
  const auto numbers = [](const std::optional<Matrix>& given, int64_t rows) -> const int32_t* {
    if (given) require_shape(*given, rows, 1);
    return given ? reinterpret_cast<const int32_t*>(given->data()) : nullptr;
  };
  const int32_t *inputs = numbers(input_rows, map.input_rows),
                *outputs = numbers(output_rows, old.rows);
  const Buffer<int32_t> storage(device, old.rows * (old.volume + 2));
  int32_t* table = storage.data();
  uint32_t *masks = reinterpret_cast<uint32_t*>(table + old.rows * old.volume),
           *order = masks + old.rows;
  for_each(device, old.rows * old.volume, [=] __device__(int64_t i) {
    const int slot = i / old.volume, offset = i % old.volume;
    const int row = old.row(slot), source = old.source(row, offset);
    const int64_t target = outputs ? outputs[row] : row;
    table[target * old.volume + offset] = (inputs && source >= 0 ? inputs[source] : source) + 1;
    if (offset == 0) order[slot] = target, masks[target] = old.mask(row);
  });
  const MapView view{table, order, masks, old.rows, old.volume, old.offsets_per_bit_log2};
  return {map.input_rows, view, map.geometry, storage};
}

int64_t count_in_groups(Device& device, const KernelMap& map, int group_rows) {
  constexpr int kThreads = 256;
  const Buffer<Word> total = zeros<Word>(device, 1);
  const dim3 blocks(divide_up(map.view.rows, group_rows * kThreads));
  launch(device, count_groups, blocks, kThreads, map.view, group_rows, total.data());
  return read_back(device, total.data());
}

}  // namespace spcli::cuda
