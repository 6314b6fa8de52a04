// One thread reduces each output value, since any other order would give other bits.
#include "common/neighbours.hpp"
#include "common/reducer.hpp"
#include "cuda/kernels/launch.cuh"
#include "cuda/pooling.hpp"
#include "cuda/sort.hpp"

namespace spcli::cuda {
namespace {

Pooled pool_groups(Device& device, const Groups& groups, const Matrix& input, Reducer reducer) {
  const int64_t channels = input.channels;
  const Matrix output(device, groups.sites.size(), channels);
  const uint32_t* starts = groups.starts.data();
  const float* from = input.data();
  float* to = output.data();
  for_each(device, output.values.size(), [=] __device__(int64_t i) {
    const int64_t first = starts[i / channels], end = starts[i / channels + 1], c = i % channels;
    double total = reducer.start();
    for (int64_t row = first; row < end; ++row)
      total = reducer.add(total, from[row * channels + c]);
    to[i] = reducer.finish(total, end - first);
  });
  return {groups.sites, output};
}

}  // namespace

Groups group_rows(Device& device, const Sites& sites, bool by_column) {
  require(!by_column || sites.axes == 3, "only 3-D sites have columns");
  const int axes = by_column ? 2 : sites.axes;
  const KeyLayout from = sites.layout;
  const KeyLayout to(
      Box{group_site(from.box().low, by_column), group_site(from.box().high, by_column)}, axes);
  const Runs runs = find_runs(device, sites.keys, from.shift(by_column ? 2 : 0), end_key(from));
  const Sites grouped{to, axes, Buffer<Key>(device, runs.count)};
  const Key* keys = sites.keys.data();
  const uint32_t* starts = runs.starts.data();
  Key* made = grouped.keys.data();
  for_each(device, runs.count, [=] __device__(int64_t group) {
    made[group] = to.pack(group_site(from.unpack(keys[starts[group]]), by_column));
  });
  return {runs.starts, grouped};
}

Matrix pool(Device& device, const Matrix& input, const KernelMap& map, Reduction reduction) {
  require(input.rows == map.input_rows, "rows must fit the map");
  const Reducer reducer{reduction};
  const MapView view = map.view;
  const int64_t channels = input.channels;
  const Matrix output(device, view.rows, channels);
  const float* from = input.data();
  float* to = output.data();
  for_each(device, output.values.size(), [=] __device__(int64_t i) {
    const int64_t row = i / channels, c = i % channels;
    double total = reducer.start();
    int count = 0;
    for (int tap = 0; tap < view.taps; ++tap) {
      const int source = view.source(row, tap);
      if (source < 0) continue;
      total = reducer.add(total, from[source * channels + c]);
      ++count;
    }
    to[i] = reducer.finish(total, count);
  });
  return output;
}

Pooled pool_samples(Device& device, const Sites& sites, const Matrix& input, Reduction reduction) {
  require_shape(input, sites.size(), input.channels);
  return pool_groups(device, group_rows(device, sites, false), input, {reduction});
}

Pooled pool_columns(Device& device, const Sites& sites, const Matrix& input, Reduction reduction) {
  require_shape(input, sites.size(), input.channels);
  return pool_groups(device, group_rows(device, sites, true), input, {reduction});
}

Pooled stack_columns(Device& device, const Sites& sites, const Matrix& input, int64_t depth) {
  require_shape(input, sites.size(), input.channels);
  const KeyLayout layout = sites.layout;
  require(layout.box().low[3] >= 0 && layout.box().high[3] < depth,
          "a site lies outside the depth to stack");
  const Groups columns = group_rows(device, sites, true);
  const int64_t channels = input.channels, count = columns.sites.size();
  const Matrix output(zeros<float>(device, count * channels * depth), count, channels * depth);
  const Key* keys = sites.keys.data();
  const uint32_t* starts = columns.starts.data();
  const float* from = input.data();
  float* to = output.data();
  for_each(device, count * channels, [=] __device__(int64_t i) {
    const int64_t column = i / channels, c = i % channels;
    for (int64_t row = starts[column]; row < starts[column + 1]; ++row) {
      to[i * depth + layout.unpack(keys[row], 3)] = canonical(from[row * channels + c]);
    }
  });
  return {columns.sites, output};
}

}  // namespace spcli::cuda
