#include "common/neighbours.hpp"
#include "common/reducer.hpp"
#include "cuda/kernels/launch.cuh"
#include "cuda/pooling.hpp"
#include "cuda/sort.hpp"

namespace spcli::cuda {
namespace {

constexpr int64_t kPartRows = 256;

struct Part {
  double total;
  double magnitude;  // The sum of the absolute values.
};

struct RowReducer {
  __device__ Part operator()(int64_t first, int64_t end, int64_t c) const {
    Part part{reducer.start(), 0};
#pragma unroll 8
    for (int64_t row = first; row < end; ++row) {
      const double value = values[row * channels + c];
      part = {reducer.add(part.total, value), part.magnitude + fabs(value)};
    }
    return part;
  }

  Reducer reducer;
  const float* values;
  int64_t channels;
};

}  // namespace

// The CPU adds a group's rows one after another in float64. Here long groups are added in parts,
// side by side, which moves the total by no more than a known bound. Nearly always the whole range
// rounds to one float32, which is then the CPU's. Otherwise that value is added again, in order.
Matrix pool_groups(Device& device, const Groups& groups, const Matrix& input, Reduction reduction) {
  const int64_t channels = input.channels;
  const Reducer reducer{reduction};
  const RowReducer reduce{reducer, input.data(), channels};
  const bool are_long = input.rows > groups.sites.size() * kPartRows;
  const Buffer<Part> whole_parts(device, are_long ? input.rows / kPartRows * channels : 0);
  Part* parts = whole_parts.data();
  for_each(device, whole_parts.size(), [=] __device__(int64_t i) {
    parts[i] = reduce(i / channels * kPartRows, (i / channels + 1) * kPartRows, i % channels);
  });
  const Matrix output(device, groups.sites.size(), channels);
  const uint32_t* starts = groups.starts.data();
  float* to = output.data();
  for_each(device, output.values.size(), [=] __device__(int64_t i) {
    const int64_t first = starts[i / channels], end = starts[i / channels + 1], c = i % channels;
    if (are_long) {
      double total = reducer.start(), sizes = 0;
      for (int64_t row = first, stop; row < end; row = stop) {
        stop = std::min(end, (row / kPartRows + 1) * kPartRows);
        const bool is_whole = stop - row == kPartRows;
        const Part part = is_whole ? parts[row / kPartRows * channels + c] : reduce(row, stop, c);
        sizes += fabs(total) + 2 * part.magnitude;
        total = reducer.add(total, part.total);
      }
      // Either order rounds once for each row, by at most 2^-53 of the total so far.
      const double bound = is_maximum(reduction) ? 0 : sizes * kPartRows * 0x1p-52;
      to[i] = reducer.finish(total - bound, end - first);
      if (to_bits(to[i]) == to_bits(reducer.finish(total + bound, end - first))) return;
    }
    to[i] = reducer.finish(reduce(first, end, c).total, end - first);
  });
  return output;
}

Groups group_rows(Device& device, const Sites& sites, bool by_column) {
  require(!by_column || sites.axes == 3, "only 3-D sites have columns");
  const int axes = by_column ? 2 : sites.axes;
  const KeyLayout from = sites.layout;
  const KeyLayout to(
      Box{group_site(from.box().low, by_column), group_site(from.box().high, by_column)}, axes);
  const Runs runs =
      find_runs(device, sites.keys, from.shift(by_column ? kAxes - 1 : 0), end_key(from));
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
    for (int offset = 0; offset < view.volume; ++offset) {
      const int source = view.source(row, offset);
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
  const Groups samples = group_rows(device, sites, false);
  return {samples.sites, pool_groups(device, samples, input, reduction)};
}

Pooled pool_columns(Device& device, const Sites& sites, const Matrix& input, Reduction reduction) {
  require_shape(input, sites.size(), input.channels);
  const Groups columns = group_rows(device, sites, true);
  return {columns.sites, pool_groups(device, columns, input, reduction)};
}

Pooled stack_columns(Device& device, const Sites& sites, const Matrix& input, int64_t depth) {
  require_shape(input, sites.size(), input.channels);
  const KeyLayout layout = sites.layout;
  require(layout.box().low[kAxes] >= 0 && layout.box().high[kAxes] < depth,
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
      to[i * depth + layout.unpack(keys[row], kAxes)] = canonical(from[row * channels + c]);
    }
  });
  return {columns.sites, output};
}

}  // namespace spcli::cuda
