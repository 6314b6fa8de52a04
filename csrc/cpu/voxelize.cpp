// A stable sort by cell puts each voxel's points together, in the order of the file. Caps and
// reductions then need no hash table, and give the same result on any number of threads.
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

// Where each voxel's points start in the sorted list, and then the list's end.
struct Runs {
  Buffer<uint32_t> starts;
  int64_t count;
};

Runs find_runs(Device& device, const Buffer<Key>& sorted) {
  const auto starts = device.buffer<uint32_t>(sorted.size() + 1);
  const Key* keys = sorted.data();
  const int64_t count = select(
      device, sorted.size(), [keys](int64_t i) { return i == 0 || keys[i] != keys[i - 1]; },
      [to = starts.data()](int64_t run, int64_t i) { to[run] = i; });
  starts[count] = sorted.size();
  return {starts, count};
}

// The runs of the `limit` voxels that open first in the file.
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

// A voxel's size is hard to predict, so one loop over its points serves several channels.
template <int Channels>
void reduce(const Reducer& reducer, const Column* columns, const uint32_t* members, int64_t count,
            float* features) {
  double totals[Channels];
  std::fill_n(totals, Channels, reducer.start());
  for (int64_t i = 0; i < count; ++i) {
    for (int c = 0; c < Channels; ++c) totals[c] = reducer.add(totals[c], columns[c][members[i]]);
  }
  for (int c = 0; c < Channels; ++c) features[c] = reducer.finish(totals[c], count);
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
  std::atomic<int64_t> kept{0}, in_voxels{0};
  device.threads.run_ranges(voxel_count, kPointGrain / 2, [&](int64_t begin, int64_t end, int) {
    const Reducer reducer{grid.reduction};
    const Column* columns = points.features.data();
    const auto for_each_voxel = [&](const auto& visit) {
      for (int64_t voxel = begin; voxel < end; ++voxel) {
        const uint32_t* run = &runs.starts[chosen.data() ? chosen[voxel] : voxel];
        visit(voxel, run[0], std::min<int64_t>(run[1] - run[0], grid.max_points), run[1] - run[0]);
      }
    };
    int64_t kept_here = 0, in_voxels_here = 0;
    for_each_voxel([&](int64_t voxel, int64_t first, int64_t size, int64_t uncapped) {
      sites.keys()[voxel] = items.keys[first];
      for (int64_t i = first; i < first + size; ++i) {
        point_voxel[items.rows[i]] = voxel;
        if (channels) __builtin_prefetch(columns->data + items.rows[i] * columns->stride);
      }
      kept_here += size;
      in_voxels_here += uncapped;
    });
    kept += kept_here;
    in_voxels += in_voxels_here;
    for (int64_t c = 0; c < channels; c += 4) {
      const auto reduce_all = [&](auto group) {
        Column local[group];  // A copy cannot alias the stores.
        std::copy_n(columns + c, +group, local);
        for_each_voxel([&](int64_t voxel, int64_t first, int64_t size, int64_t) {
          const int64_t used = grid.reduction == Reduction::kFirst ? 1 : size;
          reduce<group>(reducer, local, &items.rows[first], used, &features[voxel * channels + c]);
        });
      };
      if (channels - c >= 4) reduce_all(std::integral_constant<int, 4>());
      if (channels - c == 3) reduce_all(std::integral_constant<int, 3>());
      if (channels - c == 2) reduce_all(std::integral_constant<int, 2>());
      if (channels - c == 1) reduce_all(std::integral_constant<int, 1>());
    }
  });
  PointCounts& counts = sorted.counts;
  counts.kept = kept;
  counts.over_point_cap = in_voxels - kept;
  counts.over_voxel_cap = items.keys.size() - in_voxels;
  return {sites, {features, voxel_count, channels}, point_voxel, counts, sorted.shift};
}

}  // namespace spcli::cpu
