// A stable sort by cell puts each voxel's points together, in the order of the file. Caps and
// reductions then need no hash table, and give the same result on any number of threads.
#include "cpu/voxelize.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/reducer.hpp"
#include "cpu/sort.hpp"

namespace spcli::cpu {
namespace {

constexpr int64_t kPointGrain = 4096;

// The points of one task that fall on the grid. They fill the start of that task's slots.
struct Located {
  Box box;
  int64_t count = 0;
  PointCounts dropped;
};

struct Slot {
  Extent cell;  // In the core's order of axes.
  uint32_t point;
};

Located locate(const Points& points, const VoxelGrid& grid, int64_t begin, int64_t end,
               Slot* slots) {
  Located found;
  for (int64_t point = begin; point < end; ++point) {
    Extent cell;
    const Fate fate = place_point(grid, points.position.data(), points.features.data(),
                                  points.features.size(), points.selected, point, cell);
    if (fate == Fate::kOnGrid) {
      found.box.include(Site{0, cell[0], cell[1], cell[2]});
      slots[found.count++] = {cell, static_cast<uint32_t>(point)};
    }
    found.dropped.non_finite += fate == Fate::kNonFinite;
    found.dropped.cropped += fate == Fate::kCropped;
    found.dropped.out_of_range += fate == Fate::kOutOfRange;
  }
  if (found.dropped.out_of_range > 0 && !grid.cells) throw InputError(kTooFar);
  return found;
}

struct SortedPoints {
  KeyLayout layout;
  KeyedRows items;
  PointCounts counts;
  Extent shift;
};

SortedPoints sort_into_cells(Device& device, const Points& points, const VoxelGrid& grid) {
  const auto slots = device.buffer<Slot>(points.count);
  std::vector<Located> parts((points.count + kPointGrain - 1) / kPointGrain);
  device.threads.run_ranges(points.count, kPointGrain, [&](int64_t begin, int64_t end, int) {
    parts[begin / kPointGrain] = locate(points, grid, begin, end, &slots[begin]);
  });

  Box box;
  PointCounts counts;
  std::vector<int64_t> starts{0};
  for (const Located& part : parts) {
    box.include(part.box);
    starts.push_back(starts.back() + part.count);
    counts.non_finite += part.dropped.non_finite;
    counts.cropped += part.dropped.cropped;
    counts.out_of_range += part.dropped.out_of_range;
  }
  const Extent shift = shift_box(box, grid);
  const KeyLayout layout(box, grid.axes);
  KeyedRows items{device.buffer<Key>(starts.back()), device.buffer<uint32_t>(starts.back())};
  device.threads.run(parts.size(), [&](int64_t part, int) {
    for (int64_t i = 0; i < parts[part].count; ++i) {
      const auto& [cell, point] = slots[part * kPointGrain + i];
      items.keys[starts[part] + i] =
          layout.pack({0, cell[0] - shift[0], cell[1] - shift[1], cell[2] - shift[2]});
      items.rows[starts[part] + i] = point;
    }
  });
  return {layout, sort_by_key(device, std::move(items), layout.bits()), counts,
          real_axes_first(shift, grid.axes)};
}

// One voxel's points, as positions in the sorted list.
struct Run {
  uint32_t begin;
  uint32_t end;
};

int64_t find_runs(const Buffer<Key>& keys, Run* runs) {
  const uint32_t count = keys.size();
  if (count == 0) return 0;
  int64_t found = 0;
  uint32_t begin = 0;
  for (uint32_t end = 1; end < count; ++end) {
    const bool closes = keys[end] != keys[end - 1];
    runs[found] = {begin, end};
    found += closes;
    begin = closes ? end : begin;
  }
  runs[found] = {begin, count};
  return found + 1;
}

// Keeps the `limit` voxels that open first in the file, and returns the points in the others.
int64_t cap_voxels(const Buffer<uint32_t>& sorted_points, int64_t point_count, Run* runs,
                   int64_t count, int64_t limit) {
  std::vector<uint8_t> opens(point_count);
  for (int64_t run = 0; run < count; ++run) opens[sorted_points[runs[run].begin]] = 1;
  int64_t too_late = 0;
  for (int64_t opened = 0; opened < limit; ++too_late) opened += opens[too_late];
  int64_t dropped = 0;
  for (int64_t run = 0, kept = 0; run < count; ++run) {
    if (sorted_points[runs[run].begin] < too_late) {
      runs[kept++] = runs[run];
    } else {
      dropped += runs[run].end - runs[run].begin;
    }
  }
  return dropped;
}

}  // namespace

Voxels voxelize(Device& device, const Points& points, const VoxelGrid& grid) {
  check_points(points, grid);
  SortedPoints sorted = sort_into_cells(device, points, grid);
  const KeyedRows& items = sorted.items;
  PointCounts& counts = sorted.counts;
  const auto runs = device.buffer<Run>(items.keys.size());
  int64_t voxel_count = find_runs(items.keys, runs.data());
  if (voxel_count > grid.max_voxels) {
    counts.over_voxel_cap =
        cap_voxels(items.rows, points.count, runs.data(), voxel_count, grid.max_voxels);
    voxel_count = grid.max_voxels;
  }

  const int64_t channels = points.features.size();
  Sites sites(device, sorted.layout, grid.axes, voxel_count);
  const auto features = device.buffer<float>(voxel_count * channels);
  const auto point_voxel = device.buffer<int32_t>(points.count);
  std::fill_n(point_voxel.data(), points.count, -1);
  std::vector<int64_t> kept(device.threads.size());
  device.threads.run_ranges(voxel_count, kPointGrain, [&](int64_t begin, int64_t end, int worker) {
    const Reducer reducer{grid.reduction};
    int64_t kept_here = 0;
    for (int64_t voxel = begin; voxel < end; ++voxel) {
      const Run run = runs[voxel];
      const uint32_t* members = &items.rows[run.begin];
      const int64_t size = std::min<int64_t>(run.end - run.begin, grid.max_points);
      const int64_t used = grid.reduction == Reduction::kFirst ? 1 : size;
      sites.keys()[voxel] = items.keys[run.begin];
      for (int64_t i = 0; i < size; ++i) point_voxel[members[i]] = voxel;
      for (int64_t c = 0; c < channels; ++c) {
        double total = reducer.start();
        for (int64_t i = 0; i < used; ++i)
          total = reducer.add(total, points.features[c][members[i]]);
        features[voxel * channels + c] = reducer.finish(total, used);
      }
      kept_here += size;
    }
    kept[worker] += kept_here;
  });
  counts.kept = std::accumulate(kept.begin(), kept.end(), int64_t{0});
  counts.over_point_cap = items.keys.size() - counts.kept - counts.over_voxel_cap;
  return {sites, features, point_voxel, counts, sorted.shift};
}

}  // namespace spcli::cpu
