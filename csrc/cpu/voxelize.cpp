// A stable sort by cell puts each voxel's points together, in the order of the file. Caps then
// need no hash table. Reductions follow that order too, so any number of threads gives one result.
#include "cpu/voxelize.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <utility>

#include "common/reducer.hpp"
#include "cpu/cells.hpp"
#include "cpu/select.hpp"

namespace spcli::cpu {
namespace {

constexpr int64_t kPointGrain = 4096;
constexpr int64_t kChannelsAtOnce = 8;  // Bounds the memory for totals.

// The runs of the `limit` voxels whose first points come earliest in the file.
Buffer<uint32_t> earliest_runs(Device& device, const Buffer<uint32_t>& sorted_points,
                               int64_t point_count, const Runs& runs, int64_t limit) {
  const auto opener = [points = sorted_points.data(), starts = runs.starts.data()](int64_t run) {
    return points[starts[run]];
  };
  std::vector<uint8_t> opens(point_count);
  device.threads.run_ranges(runs.count, kRowGrain, [&](int64_t begin, int64_t end, int) {
    uint8_t* flags = opens.data();
    for (int64_t run = begin; run < end; ++run) flags[opener(run)] = 1;
  });
  int64_t too_late = 0;
  for (int64_t opened = 0, step; opened < limit; too_late += step) {
    step = limit - opened;  // At least as many points are still to come.
    opened = std::accumulate(&opens[too_late], opens.data() + too_late + step, opened);
  }
  const auto kept = device.buffer<uint32_t>(limit);
  select(
      device, runs.count, [&](int64_t run) { return opener(run) < too_late; },
      [to = kept.data()](int64_t voxel, int64_t run) { to[voxel] = run; });
  return kept;
}

template <class T>
void add_up(const Reducer reducer, const Column column, const Buffer<int32_t>& point_voxel,
            double* totals) {
  const int32_t* voxels = point_voxel.data();
  for (int64_t begin = 0, count = point_voxel.size(); begin < count; begin += kValueGrain) {
    ThreadPool::checkpoint();
    for (int64_t point = begin, end = std::min(begin + kValueGrain, count); point < end; ++point) {
      const int32_t voxel = voxels[point];
      if (voxel >= 0) totals[voxel] = reducer.add(totals[voxel], column.at<T>(point));
    }
  }
}

// A task reads one column from start to end. That beats gathering each voxel's points, which lie
// far apart and whose number is hard to predict.
void reduce(Device& device, const Reducer reducer, const std::vector<Column>& columns,
            const Buffer<int32_t>& point_voxel, const Buffer<uint32_t>& sizes, float* features) {
  const int64_t voxels = sizes.size(), channels = columns.size();
  const auto totals = device.buffer<double>(voxels * std::min(channels, kChannelsAtOnce));
  for (int64_t first = 0; first < channels; first += kChannelsAtOnce) {
    const int64_t count = std::min(channels - first, kChannelsAtOnce);
    device.threads.run(count, [&](int64_t c, int) {
      const Column& column = columns[first + c];
      double* own = totals.data() + c * voxels;
      std::fill_n(own, voxels, reducer.start());
      (column.is_double ? add_up<double> : add_up<float>)(reducer, column, point_voxel, own);
    });
    device.threads.run_ranges(voxels, kPointGrain, [&](int64_t begin, int64_t end, int) {
      for (int64_t c = 0; c < count; ++c) {
        const double* own = totals.data() + c * voxels;
        for (int64_t voxel = begin; voxel < end; ++voxel)
          features[voxel * channels + first + c] = reducer.finish(own[voxel], sizes[voxel]);
      }
    });
  }
}

}  // namespace

Voxels voxelize(Device& device, const Points& points, const VoxelGrid& grid) {
  check_points(points, grid);
  SortedPoints sorted = sort_into_cells(device, points, grid);
  const KeyedRows& items = sorted.items;
  const Runs runs = find_runs(device, items.keys);
  const int64_t voxel_count = std::min(runs.count, grid.max_voxels);
  const auto chosen = voxel_count == runs.count
                          ? Buffer<uint32_t>()
                          : earliest_runs(device, items.rows, points.count, runs, voxel_count);

  const int64_t channels = points.features.size();
  Sites sites(device, sorted.layout, grid.axes, voxel_count);
  const auto features = device.buffer<float>(voxel_count * channels);
  const auto point_voxel = device.buffer<int32_t>(points.count);
  device.threads.run_ranges(points.count, 16 * kPointGrain, [&](int64_t begin, int64_t end, int) {
    std::fill(point_voxel.data() + begin, point_voxel.data() + end, -1);
  });
  const auto sizes = device.buffer<uint32_t>(voxel_count);
  const Reducer reducer{grid.reduction};
  const bool takes_first = grid.reduction == Reduction::kFirst;
  std::atomic<int64_t> kept{0}, in_voxels{0};
  device.threads.run_ranges(voxel_count, kPointGrain / 2, [&](int64_t begin, int64_t end, int) {
    int64_t kept_here = 0, in_voxels_here = 0;
    for (int64_t voxel = begin; voxel < end; ++voxel) {
      const uint32_t* run = &runs.starts[chosen.data() ? chosen[voxel] : voxel];
      const int64_t first = run[0], uncapped = run[1] - first;
      const int64_t size = std::min(uncapped, grid.max_points);
      sites.keys()[voxel] = items.keys[first];
      sizes[voxel] = size;
      for (int64_t i = first; i < first + size; ++i) point_voxel[items.rows[i]] = voxel;
      for (int64_t c = 0; takes_first && c < channels; ++c) {
        const double value = points.features[c][items.rows[first]];
        features[voxel * channels + c] = reducer.finish(reducer.add(reducer.start(), value), 1);
      }
      kept_here += size;
      in_voxels_here += uncapped;
    }
    kept += kept_here;
    in_voxels += in_voxels_here;
  });
  if (!takes_first) reduce(device, reducer, points.features, point_voxel, sizes, features.data());
  PointCounts& counts = sorted.counts;
  counts.kept = kept;
  counts.over_point_cap = in_voxels - kept;
  counts.over_voxel_cap = items.keys.size() - in_voxels;
  return {sites, {features, voxel_count, channels}, point_voxel, counts, sorted.shift};
}

}  // namespace spcli::cpu
