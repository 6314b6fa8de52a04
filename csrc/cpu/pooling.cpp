#include "cpu/pooling.hpp"

#include <algorithm>
#include <vector>

#include "common/neighbours.hpp"
#include "common/reducer.hpp"
#include "cpu/select.hpp"

namespace spcli::cpu {
namespace {

void add_row(Reducer reducer, double* totals, const float* values, int64_t channels) {
  for (int64_t c = 0; c < channels; ++c) totals[c] = reducer.add(totals[c], values[c]);
}

Pooled pool_groups(Device& device, const Groups& groups, const Matrix& input, Reducer reducer) {
  const int64_t channels = input.channels, grain = groups_per_task(input, groups.sites.size());
  const auto output = device.buffer<float>(groups.sites.size() * channels);
  device.threads.run_ranges(groups.sites.size(), grain, [&](int64_t begin, int64_t end, int) {
    std::vector<double> totals;
    for (int64_t group = begin; group < end; ++group) {
      const int64_t first = groups.starts[group], stop = groups.starts[group + 1];
      totals.assign(channels, reducer.start());
      for (int64_t row = first; row < stop; ++row) {
        if (row % kRowGrain == 0) ThreadPool::checkpoint();
        add_row(reducer, totals.data(), input.row(row), channels);
      }
      for (int64_t c = 0; c < channels; ++c) {
        output[group * channels + c] = reducer.finish(totals[c], stop - first);
      }
    }
  });
  return {groups.sites, {output, groups.sites.size(), channels}};
}

}  // namespace

Groups group_rows(Device& device, const Sites& sites, bool by_column) {
  require(!by_column || sites.axes() == 3, "only 3-D sites have columns");
  const int shift = sites.layout().shift(by_column ? kAxes - 1 : 0),
            axes = by_column ? 2 : sites.axes();
  const Key* keys = sites.keys();
  const auto starts = device.buffer<int64_t>(sites.size() + 1);
  const int64_t groups = select(
      device, sites.size(),
      [&](int64_t row) { return row == 0 || keys[row] >> shift != keys[row - 1] >> shift; },
      [&](int64_t group, int64_t row) { starts[group] = row; });
  starts[groups] = sites.size();
  const Box& box = sites.layout().box();
  const KeyLayout layout(Box{group_site(box.low, by_column), group_site(box.high, by_column)},
                         axes);
  Sites grouped(device, layout, axes, groups);
  device.threads.run_ranges(groups, kRowGrain, [&](int64_t begin, int64_t end, int) {
    for (int64_t group = begin; group < end; ++group) {
      grouped.keys()[group] = layout.pack(group_site(sites.site(starts[group]), by_column));
    }
  });
  return {starts, grouped};
}

Matrix pool(Device& device, const Matrix& input, const KernelMap& map, Reduction reduction) {
  require(input.rows == map.input_rows, "rows must fit the map");
  const Reducer reducer{reduction};
  const int64_t channels = input.channels;
  const auto output = device.buffer<float>(map.output_rows * channels);
  std::vector<std::vector<double>> scratch(device.threads.size());
  device.threads.run(map.tiles.size(), [&](int64_t tile, int worker) {
    const TilePairs& pairs = map.tiles[tile];
    const int64_t rows = map.tile_rows(tile);
    scratch[worker].assign(rows * channels, reducer.start());
    double* totals = scratch[worker].data();
    int64_t counts[kTileRows] = {};
    for (uint32_t pair = 0; pair < pairs.offset_starts[map.volume]; ++pair) {
      const int64_t row = pairs.targets[pair];
      add_row(reducer, totals + row * channels, input.row(pairs.sources[pair]), channels);
      ++counts[row];
    }
    float* next = &output[tile * kTileRows * channels];
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t c = 0; c < channels; ++c) *next++ = reducer.finish(*totals++, counts[row]);
    }
  });
  return {output, map.output_rows, channels};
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
  const Groups columns = group_rows(device, sites, true);
  const int64_t channels = input.channels, width = channels * depth;
  const auto output = device.buffer<float>(columns.sites.size() * width);
  device.threads.run_ranges(columns.sites.size(), kTileRows, [&](int64_t begin, int64_t end, int) {
    for (int64_t column = begin; column < end; ++column) {
      float* stacked = &output[column * width];
      std::fill_n(stacked, width, 0.0f);
      for (int64_t row = columns.starts[column]; row < columns.starts[column + 1]; ++row) {
        const int64_t z = sites.site(row)[kAxes];
        require(z >= 0 && z < depth, "a site lies outside the depth to stack");
        const float* values = input.row(row);
        for (int64_t c = 0; c < channels; ++c) stacked[c * depth + z] = canonical(values[c]);
      }
    }
  });
  return {columns.sites, {output, columns.sites.size(), width}};
}

}  // namespace spcli::cpu
