// For any one kernel offset, ascending output sites read ascending input keys. So pairs are found
// by merging two sorted lists, with no hash table.
#include "cpu/pair_search.hpp"

#include <map>
#include <memory>

#include "cpu/map_writer.hpp"

namespace spcli::cpu {
namespace {

constexpr int64_t kWord = 64;
using RowMask = std::array<uint64_t, kTileRows / kWord>;

void intersect(RowMask& mask, const RowMask& other) {
  for (size_t word = 0; word < mask.size(); ++word) mask[word] &= other[word];
}

// A kernel offset along one axis, or along several together.
struct AxisOffset {
  Key step;         // The difference from the key of a row's first neighbour, modulo 2^64.
  RowMask present;  // The rows whose neighbour lies inside the input's box.
};

// One worker's state for finding a tile's pairs.
class alignas(64) TileSearch {
 public:
  TileSearch(const Kernels& kernels, const Sites& input, const Sites& output,
             const Geometry& geometry)
      : kernels_(kernels.search),
        input_(input),
        output_(output),
        geometry_(geometry),
        first_axis_(kAxes - input.axes()) {
    for (int64_t offset = 0, volume = geometry.volume(); offset < volume; ++offset) {
      const Extent cell = geometry.offset(offset);
      for (int axis = first_axis_; axis < kAxes; ++axis) offsets_[axis].try_emplace(cell[axis]);
    }
  }

  void write_tile(int64_t first_row, int64_t rows, int64_t first_offset, MapWriter& writer) {
    rows_ = rows;
    const Key* keys = output_.keys() + first_row;
    start_with_batches(keys);
    for (int axis = first_axis_; axis < kAxes; ++axis) add_axis(axis, keys);

    const int64_t volume = geometry_.volume();
    OffsetRun run{input_.keys(), input_.size(), first_keys_, 0, rows, 0, {}};
    for (int64_t offset = first_offset; offset < volume; offset += run.length) {
      if (volume > 1000) ThreadPool::checkpoint();
      const Extent cell = geometry_.offset(offset);
      AxisOffset column{0, in_batch_};
      for (int axis = first_axis_; axis < kLastAxis; ++axis) {
        const AxisOffset& along = offsets_[axis].at(cell[axis]);
        column.step += along.step;
        intersect(column.present, along.present);
      }
      run.step = column.step + offsets_[kLastAxis].at(cell[kLastAxis]).step;
      run.length = run_from(offset, volume);
      for (int t = 0; t < run.length; ++t) {
        RowMask present = offsets_[kLastAxis].at(cell[kLastAxis] + t).present;
        intersect(present, column.present);
        std::copy(present.begin(), present.end(), run.present[t]);
      }
      kernels_.search_run(run, found_);
      for (int t = 0; t < run.length; ++t) {
        writer.add_offset(found_[t].sources, found_[t].targets, found_[t].count);
      }
    }
  }

 private:
  static constexpr int kLastAxis = kAxes - 1;

  // How many kernel offsets from this one on read consecutive keys.
  int run_from(int64_t offset, int64_t volume) const {
    if (geometry_.transposed || geometry_.windows[kLastAxis].dilation != 1) return 1;
    Extent next = geometry_.offset(offset);
    int run = 1;
    for (; run < OffsetRun::kLongest && offset + run < volume; ++run) {
      ++next[kLastAxis];
      if (geometry_.offset(offset + run) != next) break;
    }
    return run;
  }

  // Sets each row's cell to one column of its site, times `scale`, plus `start`.
  void unpack_cells(const Key* keys, int column, int64_t scale, int64_t start) {
    const KeyLayout& from = output_.layout();
    kernels_.unpack_cells(keys, rows_, from.shift(column), from.mask(column), scale,
                          from.box().low[column] * scale + start, cells_);
  }

  // Adds the cells to one column of each row's first key.
  void add_cells(int column) {
    kernels_.add_cells(cells_, rows_, input_.layout().shift(column), first_keys_, extremes_);
  }

  RowMask rows_inside(int column, int64_t step) const {
    const Box& box = input_.layout().box();
    const int64_t span = box.high[column] - box.low[column];
    RowMask mask = all_rows_;
    if (extremes_[0] + step < 0 || extremes_[1] + step > span) {
      kernels_.mask_rows(cells_, rows_, step, span, mask.data());
    }
    return mask;
  }

  void start_with_batches(const Key* keys) {
    for (int64_t word = 0; word < kTileRows / kWord; ++word) {
      const int64_t left = std::max<int64_t>(rows_ - word * kWord, 0);
      all_rows_[word] = left >= kWord ? ~uint64_t{0} : (uint64_t{1} << left) - 1;
    }
    std::fill_n(first_keys_, rows_, 0);
    unpack_cells(keys, 0, 1, -input_.layout().box().low[0]);
    add_cells(0);
    in_batch_ = rows_inside(0, 0);
  }

  void add_axis(int axis, const Key* keys) {
    const int column = 1 + axis;
    const Window window = geometry_.windows[axis];
    const FloorDivider divide(window.stride);
    const int64_t low = input_.layout().box().low[column];
    // A transposed kernel offset applies only to rows with its remainder.
    int64_t remainders[kTileRows];
    if (geometry_.transposed) {
      unpack_cells(keys, column, 1, window.padding);
      for (int64_t row = 0, rows = rows_; row < rows; ++row) {
        const int64_t coarse = divide(cells_[row]);
        remainders[row] = cells_[row] - coarse * window.stride;
        cells_[row] = coarse - low;
      }
    } else {
      unpack_cells(keys, column, window.stride, -window.padding - low);
    }
    add_cells(column);
    for (auto& [index, offset] : offsets_[axis]) {
      const int64_t reach = index * window.dilation;
      const int64_t step = geometry_.transposed ? -divide(reach) : reach;
      offset.step = static_cast<Key>(step) << input_.layout().shift(column);
      offset.present = rows_inside(column, step);
      if (!geometry_.transposed) continue;
      RowMask fits{};
      kernels_.mask_rows(remainders, rows_, -(reach % window.stride), 0, fits.data());
      intersect(offset.present, fits);
    }
  }

  const SearchKernels& kernels_;
  const Sites& input_;
  const Sites& output_;
  const Geometry& geometry_;
  int first_axis_;  // Those before it are unused.
  int64_t rows_ = 0;
  RowMask all_rows_;
  RowMask in_batch_;
  std::array<std::map<int64_t, AxisOffset>, kAxes> offsets_;  // By their cell in the window.
  int64_t cells_[kTileRows];  // Each row's first neighbour in one column, from the box's corner.
  int64_t extremes_[2];       // The least and the greatest of them.
  // The packed key of each row's first neighbour. Valid only inside the box.
  Key first_keys_[kTileRows];
  FoundPairs found_[OffsetRun::kLongest];
};

}  // namespace

KernelMap search_pairs(Device& device, const Sites& input, const Sites& output,
                       const Geometry& geometry, int64_t first_offset) {
  std::vector<std::unique_ptr<TileSearch>> searches(device.threads.size());
  const auto write = [&](int64_t tile, int64_t rows, MapWriter& writer, int worker) {
    if (first_offset == geometry.volume()) return;
    auto& search = searches[worker];
    if (!search) search = std::make_unique<TileSearch>(device.kernels, input, output, geometry);
    search->write_tile(tile * kTileRows, rows, first_offset, writer);
  };
  return write_map(device, input.size(), output.size(), geometry.volume() - first_offset, write);
}

}  // namespace spcli::cpu
