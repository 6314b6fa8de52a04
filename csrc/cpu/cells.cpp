#include "cpu/cells.hpp"

#include <algorithm>
#include <vector>

namespace spcli::cpu {
namespace {

constexpr int64_t kTaskPoints = 4096, kBlockPoints = 256;

// The points of one task that fall on the grid. They fill the start of that task's slots.
struct Located {
  Box box;
  int64_t count = 0;
  PointCounts dropped;
};

// Cells are held modulo 2^32, which is enough for any box that a key layout accepts.
template <int Axes>
struct Slot {
  uint32_t cell[Axes];
  uint32_t point;
};

void read_block(const Column column, int64_t first, int64_t count, double* values) {
  if (column.is_double) {
    for (int64_t i = 0; i < count; ++i) values[i] = column.at<double>(first + i);
  } else {
    for (int64_t i = 0; i < count; ++i) values[i] = column.at<float>(first + i);
  }
}

// `place_point` for a block of points, an axis at a time so that it vectorizes. Flags are 0 or 1.
struct Block {
  double cells[kAxes][kBlockPoints];
  double non_finite[kBlockPoints], outside[kBlockPoints];

  void place(const Points& points, const VoxelGrid& grid, int64_t first, int64_t count) {
    double values[kBlockPoints];
    const auto read = [&](const Column& column, double limit) {
      read_block(column, first, count, values);
      for (int64_t i = 0; i < count; ++i)
        non_finite[i] = fabs(values[i]) <= limit ? non_finite[i] : 1;
    };
    std::fill_n(non_finite, count, 0.0);
    std::fill_n(outside, count, 0.0);
    for (const Column& feature : points.features) {
      const auto is_same = [&](const Column& other) {
        return other.data == feature.data && other.stride == feature.stride && !other.is_double;
      };
      const bool checked_below =
          std::any_of(points.position.begin(), points.position.end(), is_same);
      if (feature.is_double || !checked_below) read(feature, FLT_MAX);
    }
    for (int axis = 0; axis < grid.axes; ++axis) {
      read(points.position[axis], DBL_MAX);
      const double low = grid.low[axis], size = grid.size[axis];
      const double least = grid.cells ? 0 : 1 - kFarthestCell;
      const double beyond = grid.cells ? (*grid.cells)[axis] : kFarthestCell;
      const bool float32 = grid.float32, nearest = grid.nearest;
      double* cell = cells[axis];
      for (int64_t i = 0; i < count; ++i) values[i] = in_cells(values[i], low, size, float32);
      for (int64_t i = 0; i < count; ++i) {
        cell[i] = round_to_cell(values[i], nearest);
        outside[i] = ((cell[i] >= least) & (cell[i] < beyond)) ? outside[i] : 1;
      }
    }
  }
};

template <int Axes>
Located locate(const Points& points, const VoxelGrid& grid, int64_t begin, int64_t end,
               Slot<Axes>* slots) {
  Block block;
  PointCounts dropped;
  double low[Axes], high[Axes];
  std::fill_n(low, Axes, INFINITY);
  std::fill_n(high, Axes, -INFINITY);
  int64_t found = 0;
  for (int64_t first = begin; first < end; first += kBlockPoints) {
    const int64_t count = std::min(kBlockPoints, end - first);
    block.place(points, grid, first, count);
    for (int64_t i = 0; i < count; ++i) {
      if (block.non_finite[i] > 0) {
        ++dropped.non_finite;
      } else if (points.selected && !points.selected[first + i]) {
        ++dropped.cropped;
      } else if (block.outside[i] > 0) {
        ++dropped.out_of_range;
      } else {
        for (int axis = 0; axis < Axes; ++axis) {
          const double cell = block.cells[axis][i];
          low[axis] = std::min(low[axis], cell);
          high[axis] = std::max(high[axis], cell);
          slots[found].cell[axis] = static_cast<int64_t>(cell);
        }
        slots[found++].point = first + i;
      }
    }
  }
  if (dropped.out_of_range > 0 && !grid.cells) throw InputError(kTooFar);
  Box box;
  if (found > 0) {
    box = {Site{}, Site{}};
    std::copy_n(low, Axes, box.low.end() - Axes);
    std::copy_n(high, Axes, box.high.end() - Axes);
  }
  return {box, found, dropped};
}

template <int Axes>
SortedPoints sort_along_axes(Device& device, const Points& points, const VoxelGrid& grid) {
  const auto slots = device.buffer<Slot<Axes>>(points.count);
  std::vector<Located> parts((points.count + kTaskPoints - 1) / kTaskPoints);
  device.threads.run_ranges(points.count, kTaskPoints, [&](int64_t begin, int64_t end, int) {
    parts[begin / kTaskPoints] = locate(points, grid, begin, end, &slots[begin]);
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
  const Site corner = box.low;
  const Extent shift = shift_box(box, grid);
  const KeyLayout layout(box, grid.axes);
  KeyedRows items{device.buffer<Key>(starts.back()), device.buffer<uint32_t>(starts.back())};
  device.threads.run(parts.size(), [&](int64_t part, int) {
    const Slot<Axes>* from = &slots[part * kTaskPoints];
    Key* keys = items.keys.data() + starts[part];
    uint32_t* rows = items.rows.data() + starts[part];
    const KeyLayout fields = layout;  // A copy cannot alias the stores.
    const Site low = corner;
    for (int64_t i = 0, count = parts[part].count; i < count; ++i) {
      Key key = 0;
      for (int axis = 0; axis < Axes; ++axis) {
        const int column = kColumns - Axes + axis;
        const uint32_t cell = from[i].cell[axis] - static_cast<uint32_t>(low[column]);
        key |= Key{cell} << fields.shift(column);
      }
      keys[i] = key;
      rows[i] = from[i].point;
    }
  });
  return {layout, sort_by_key(device, std::move(items), layout.bits()), counts,
          real_axes_first(shift, grid.axes)};
}

}  // namespace

SortedPoints sort_into_cells(Device& device, const Points& points, const VoxelGrid& grid) {
  if (grid.axes == 2) return sort_along_axes<2>(device, points, grid);
  if (grid.axes == 3) return sort_along_axes<3>(device, points, grid);
  return sort_along_axes<4>(device, points, grid);
}

}  // namespace spcli::cpu
