#include "cpu/pooling.hpp"

#include <algorithm>
#include <vector>

#include "common/neighbours.hpp"
#include "common/reducer.hpp"
#include "cpu/select.hpp"

namespace spcli::cpu {
namespace {

// Runs of consecutive rows, and the site that stands for each.
struct Groups {
  Buffer<int64_t> starts;  // One more than there are groups.
  Sites sites;
};

// Groups the rows by column if `by_column`, and otherwise by sample.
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

void add_row(Reducer reducer, double* totals, const float* values, int64_t channels) {
  for (int64_t c = 0; c < channels; ++c) totals[c] = reducer.add(totals[c], values[c]);
}

// Calls work(tile) for each tile of the map.
template <class Work>
void for_each_tile(Device& device, const KernelMap& map, int64_t channels, Reduction reduction,
                   const Work& work) {
  std::vector<Buffer<double>> scratch(device.threads.size());
  device.threads.run(map.tiles.size(), [&](int64_t tile, int worker) {
    if (!scratch[worker].data())
      scratch[worker] =
          device.buffer<double>(map.tile_rows(0) * round_up(channels, device.kernels.lanes));
    const TilePairs& pairs = map.tiles[tile];
    work(PoolTile{reduction, pairs, pairs.offset_starts[map.volume], tile * kTileRows,
                  map.tile_rows(tile), channels, scratch[worker].data()});
  });
}

// Calls body(group, first row, end row, worker) for each group.
template <class Body>
void for_each_group(Device& device, const Groups& groups, const Matrix& input, const Body& body) {
  const int64_t count = groups.sites.size();
  const int64_t grain = 1 + count * kValueGrain / (1 + input.rows * input.channels);
  device.threads.run_ranges(count, grain, [&](int64_t begin, int64_t end, int worker) {
    for (int64_t group = begin; group < end; ++group) {
      body(group, groups.starts[group], groups.starts[group + 1], worker);
    }
  });
}

Pooled pool_groups(Device& device, const Groups& groups, const Matrix& input, Reducer reducer) {
  const int64_t channels = input.channels;
  const Matrix output(device, groups.sites.size(), channels);
  std::vector<Buffer<double>> scratch(device.threads.size());
  for_each_group(device, groups, input, [&](int64_t group, int64_t first, int64_t end, int worker) {
    if (!scratch[worker].data()) scratch[worker] = device.buffer<double>(channels);
    double* totals = scratch[worker].data();
    std::fill_n(totals, channels, reducer.start());
    for (int64_t row = first; row < end; ++row) {
      if (row % kRowGrain == 0) ThreadPool::checkpoint();
      add_row(reducer, totals, input.row(row), channels);
    }
    for (int64_t c = 0; c < channels; ++c)
      output.row(group)[c] = reducer.finish(totals[c], end - first);
  });
  return {groups.sites, output};
}

}  // namespace

Matrix pool(Device& device, const Matrix& input, const KernelMap& map, Reduction reduction) {
  require(input.rows == map.input_rows, "rows must fit the map");
  const Matrix output(device, map.output_rows, input.channels);
  for_each_tile(device, map, input.channels, reduction, [&](const PoolTile& tile) {
    device.kernels.pool.reduce(tile, input.data(), output.data());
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

Matrix pool_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                     const KernelMap& map, const KernelMap& reversed, Reduction reduction) {
  const int64_t channels = input.channels;
  require_shape(gradient, map.output_rows, channels);
  require(input.rows == map.input_rows && input.rows == reversed.output_rows &&
              gradient.rows == reversed.input_rows,
          "rows must fit the maps");
  const auto notes = device.buffer<int32_t>(gradient.rows * channels);
  for_each_tile(device, map, channels, reduction, [&](const PoolTile& tile) {
    device.kernels.pool.take_notes(tile, input.data(), notes.data());
  });
  const Matrix result(device, input.rows, channels);
  for_each_tile(device, reversed, channels, reduction, [&](const PoolTile& tile) {
    device.kernels.pool.gradient(tile, input.data(), notes.data(), gradient.data(), result.data());
  });
  return result;
}

Matrix group_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                      const Sites& sites, bool by_column, Reduction reduction) {
  const Groups groups = group_rows(device, sites, by_column);
  const int64_t channels = input.channels;
  require_shape(input, sites.size(), channels);
  require_shape(gradient, groups.sites.size(), channels);
  const bool is_max = is_maximum(reduction), divides_ties = reduction == Reduction::kMax;
  const Matrix maxima =
      is_max ? pool_groups(device, groups, input, {reduction}).features : gradient;
  const Matrix result(device, input.rows, channels);
  std::vector<std::vector<int32_t>> scratch(device.threads.size());
  for_each_group(device, groups, input, [&](int64_t group, int64_t first, int64_t end, int worker) {
    const auto wins = [divides_ties, best = maxima.row(group)](const float* values, int64_t c) {
      return (values[c] == best[c]) | (divides_ties & (values[c] != values[c]));
    };
    scratch[worker].assign(channels, reduction == Reduction::kMean ? end - first : !divides_ties);
    int32_t* sharers = scratch[worker].data();
    for (int64_t row = first; divides_ties && row < end; ++row) {
      for (int64_t c = 0; c < channels; ++c) sharers[c] += wins(input.row(row), c);
    }
    float* shares = result.row(first);  // Overwritten last.
    for (int64_t c = 0; c < channels; ++c)
      shares[c] = canonical(double{gradient.row(group)[c]} / sharers[c]);
    for (int64_t row = end; row-- > first;) {
      if (row % kRowGrain == 0) ThreadPool::checkpoint();
      const float* values = input.row(row);
      float* to = result.row(row);
      for (int64_t c = 0; c < channels; ++c) {
        const float share = shares[c];
        to[c] = !is_max || wins(values, c) ? share : 0;
      }
    }
  });
  return result;
}

Matrix stack_gradient(Device& device, const Matrix& input, const Matrix& gradient,
                      const Sites& sites) {
  const Groups columns = group_rows(device, sites, true);
  const int64_t channels = input.channels, depth = gradient.channels / channels;
  require_shape(input, sites.size(), channels);
  require_shape(gradient, columns.sites.size(), channels * depth);
  const auto result = device.buffer<float>(input.rows * channels);
  device.threads.run_ranges(gradient.rows, kTileRows, [&](int64_t begin, int64_t end, int) {
    for (int64_t column = begin; column < end; ++column) {
      for (int64_t row = columns.starts[column]; row < columns.starts[column + 1]; ++row) {
        const int64_t z = sites.site(row)[kAxes];
        require(z >= 0 && z < depth, "a site lies outside the depth to stack");
        for (int64_t c = 0; c < channels; ++c) {
          result[row * channels + c] = canonical(gradient.row(column)[c * depth + z]);
        }
      }
    }
  });
  return {result, input.rows, channels};
}

}  // namespace spcli::cpu
