// As on the CPU, a stable sort by cell puts each voxel's points together in the order of the file.
// Atomics only count, so caps and reductions do not depend on which thread comes first.
#include "common/reducer.hpp"
#include "cuda/kernels/bounds.cuh"
#include "cuda/sort.hpp"
#include "cuda/voxelize.hpp"

namespace spcli::cuda {
namespace {

constexpr int kFates = 4;
constexpr int kLocateThreads = 256;

// A cloud's columns on the GPU: its position, and then its features.
class Uploaded {
 public:
  Uploaded(Device& device, const Points& points) {
    std::vector<Column> given = points.position, made;
    given.insert(given.end(), points.features.begin(), points.features.end());
    for (const Column& column : given) {
      // x, y and z are usually features too.
      const auto first = std::find_if(given.begin(), given.end(), [&](const Column& other) {
        return other.data == column.data && other.stride == column.stride &&
               other.is_double == column.is_double;
      });
      if (&*first != &column) {
        made.push_back(made[first - given.begin()]);
      } else {
        made.push_back(column.is_double ? send<double>(device, column, points.count)
                                        : send<float>(device, column, points.count));
      }
    }
    columns = upload(device, made.data(), made.size());
    if (points.selected) selected = upload(device, points.selected, points.count);
  }

  Buffer<Column> columns;
  Buffer<bool> selected;

 private:
  template <class T>
  Column send(Device& device, const Column& column, int64_t count) {
    storage_.push_back(upload_written<char>(device, count * sizeof(T), [&](char* staging) {
      T* values = reinterpret_cast<T*>(staging);
      for (int64_t point = 0; point < count; ++point) values[point] = column.at<T>(point);
    }));
    return {storage_.back().data(), sizeof(T), column.is_double};
  }

  std::vector<Buffer<char>> storage_;
};

struct Survey {
  Box box;
  Word fates[kFates] = {};
};

// The cell of a point that is outside the grid.
constexpr int64_t kNowhere = INT64_MAX;

__device__ Site site_of(const Extent& cell, const Extent& shift) {
  Site site{};
  for (int axis = 0; axis < kAxes; ++axis) site[1 + axis] = cell[axis] - shift[axis];
  return site;
}

__global__ void locate(VoxelGrid grid, const Column* columns, int64_t channels,
                       const bool* selected, int64_t count, Extent* cells, Survey* survey) {
  const int64_t point = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  Extent cell{kNowhere, kNowhere, kNowhere, kNowhere};
  int fate = kFates;
  if (point < count) {
    fate = static_cast<int>(
        place_point(grid, columns, columns + grid.axes, channels, selected, point, cell));
    cells[point] = cell;
  }
  include_in_box(survey->box, site_of(cell, {}), cell[0] != kNowhere);
  for (int each = 0; each < kFates; ++each) {
    const Word found = __popc(__ballot_sync(kWholeWarp, fate == each));
    if (lane_index() == 0 && found > 0) atomicAdd(&survey->fates[each], found);
  }
}

// The output row of each of the `limit` runs that start earliest in the file. A dropped run gets
// the row of the next one.
Buffer<uint32_t> rank_runs(Device& device, const KeyedRows& items, const Runs& runs,
                           int64_t limit) {
  const Buffer<uint32_t> openings = zeros<uint32_t>(device, items.rows.size());
  const Buffer<uint32_t> ranks(device, runs.count + 1);
  const uint32_t *points = items.rows.data(), *starts = runs.starts.data();
  uint32_t *opens = openings.data(), *rank = ranks.data();
  const int64_t count = runs.count;
  for_each(device, count, [=] __device__(int64_t run) { opens[points[starts[run]]] = 1; });
  sum_before(device, openings);
  for_each(device, count + 1, [=] __device__(int64_t run) {
    rank[run] = run < count && opens[points[starts[run]]] < limit;
  });
  sum_before(device, ranks);
  return ranks;
}

// Fills the voxels, and counts the points that are kept and those over the voxel cap.
void reduce(Device& device, const KeyedRows& items, const Runs& runs, const Column* features,
            const VoxelGrid& grid, Voxels& voxels) {
  const bool capped = runs.count > grid.max_voxels;
  const auto ranks = capped ? rank_runs(device, items, runs, grid.max_voxels) : Buffer<uint32_t>();
  const Buffer<Word> tallies = zeros<Word>(device, 2);
  const Reducer reducer{grid.reduction};
  const int64_t max_points = grid.max_points, channels = voxels.features.channels;
  const uint32_t *points = items.rows.data(), *starts = runs.starts.data(), *rank = ranks.data();
  const Key* sorted = items.keys.data();
  Key* keys = voxels.sites.keys.data();
  float* values = voxels.features.data();
  int32_t* point_voxel = voxels.point_voxel.data();
  Word* dropped = tallies.data();
  for_each(device, voxels.point_voxel.size(), [=] __device__(int64_t i) { point_voxel[i] = -1; });
  for_each(device, runs.count, [=] __device__(int64_t run) {
    const uint32_t* members = points + starts[run];
    const int64_t all = starts[run + 1] - starts[run], size = all < max_points ? all : max_points;
    if (rank && rank[run] == rank[run + 1]) {
      atomicAdd(dropped, static_cast<Word>(all));
      return;
    }
    if (size < all) atomicAdd(dropped + 1, static_cast<Word>(all - size));
    const int64_t row = rank ? rank[run] : run;
    const int64_t used = reducer.reduction == Reduction::kFirst ? 1 : size;
    keys[row] = sorted[starts[run]];
    for (int64_t i = 0; i < size; ++i) point_voxel[members[i]] = row;
    for (int64_t c = 0; c < channels; ++c) {
      double total = reducer.start();
      for (int64_t i = 0; i < used; ++i) total = reducer.add(total, features[c][members[i]]);
      values[row * channels + c] = reducer.finish(total, used);
    }
  });
  Word over[2];
  download(device, tallies, over);
  voxels.counts.over_voxel_cap = over[0];
  voxels.counts.over_point_cap = over[1];
  voxels.counts.kept -= over[0] + over[1];
}

}  // namespace

Voxels voxelize(Device& device, const Points& points, const VoxelGrid& grid) {
  check_points(points, grid);
  const int64_t count = points.count, channels = points.features.size();
  const Uploaded cloud(device, points);
  const Buffer<Extent> located(device, count);
  Survey survey;
  const Buffer<Survey> surveyed = upload(device, &survey, 1);
  launch(device, locate, dim3(divide_up(count, kLocateThreads)), kLocateThreads, grid,
         cloud.columns.data(), channels, cloud.selected.data(), count, located.data(),
         surveyed.data());
  download(device, surveyed, &survey);

  const auto with_fate = [&](Fate fate) -> int64_t { return survey.fates[static_cast<int>(fate)]; };
  const PointCounts counts{with_fate(Fate::kOnGrid), with_fate(Fate::kNonFinite),
                           with_fate(Fate::kCropped), with_fate(Fate::kOutOfRange)};
  if (counts.out_of_range > 0 && !grid.cells) throw InputError(kTooFar);
  Box box = survey.box;
  const Extent shift = shift_box(box, grid);
  const KeyLayout layout(box, grid.axes);

  const Buffer<Key> unsorted(device, count);
  const Extent* cells = located.data();
  const Key end = end_key(layout);
  Key* keys = unsorted.data();
  for_each(device, count, [=] __device__(int64_t point) {
    const Extent cell = cells[point];
    keys[point] = cell[0] == kNowhere ? end : layout.pack(site_of(cell, shift));
  });
  const KeyedRows items = sort_by_key(device, unsorted, layout.bits() + 1);
  const Runs runs = find_runs(device, items.keys, 0, end);
  const int64_t rows = std::min(runs.count, grid.max_voxels);
  Voxels voxels{{layout, grid.axes, Buffer<Key>(device, rows)},
                Matrix(device, rows, channels),
                Buffer<int32_t>(device, count),
                counts,
                real_axes_first(shift, grid.axes)};
  reduce(device, items, runs, cloud.columns.data() + grid.axes, grid, voxels);
  return voxels;
}

}  // namespace spcli::cuda
