// For any one kernel offset, ascending output sites read ascending input keys. So pairs are found
// by merging two sorted lists, with no hash table. Data-dependent choices go into masks, not into
// branches or store addresses, for which many virtual machines stall every later load.
#include "cpu/pair_search.hpp"

#include <map>
#include <memory>

#include "cpu/map_writer.hpp"

namespace spcli::cpu {
namespace {

// The first key at or after `next` that is not below `wanted`.
inline const Key* seek(const Key* next, const Key* end, Key wanted) {
  static_assert(Sites::kLookahead == 4);
  for (int round = 0; round < 8; ++round) {
    const bool is_near = next[3] >= wanted;
    if (__builtin_expect(is_near, true)) {
      return next + (int64_t{next[0] < wanted} + (next[1] < wanted) + (next[2] < wanted));
    }
    next += 4;
  }
  return std::lower_bound(next, end, wanted);
}

constexpr int64_t kWord = 64;
using RowMask = std::array<uint64_t, kTileRows / kWord>;

template <class Passes>
RowMask mask_rows(int64_t rows, const Passes& passes) {
  RowMask mask{};
  for (int64_t first = 0; first < rows; first += kWord) {
    uint64_t word = 0;
    for (int64_t row = std::min(rows, first + kWord); row-- > first;) word = 2 * word + passes(row);
    mask[first / kWord] = word;
  }
  return mask;
}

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
  TileSearch(const Sites& input, const Sites& output, const Geometry& geometry)
      : input_(input), output_(output), geometry_(geometry), first_axis_(kAxes - input.axes()) {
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
    for (int64_t offset = first_offset, run; offset < volume; offset += run) {
      if (volume > 1000) ThreadPool::checkpoint();
      const Extent cell = geometry_.offset(offset);
      AxisOffset column{0, in_batch_};
      for (int axis = first_axis_; axis < kLastAxis; ++axis) {
        const AxisOffset& along = offsets_[axis].at(cell[axis]);
        column.step += along.step;
        intersect(column.present, along.present);
      }
      run = run_from(offset, volume);
      const AxisOffset* last[kLongestRun];
      for (int t = 0; t < run; ++t) last[t] = &offsets_[kLastAxis].at(cell[kLastAxis] + t);
      if (run == 3) write_run<3>(column, last, writer);
      if (run == 2) write_run<2>(column, last, writer);
      if (run == 1) write_run<1>(column, last, writer);
    }
  }

 private:
  static constexpr int kLongestRun = 3, kLastAxis = kAxes - 1;

  // How many kernel offsets from this one on read consecutive keys.
  int run_from(int64_t offset, int64_t volume) const {
    if (geometry_.transposed || geometry_.windows[kLastAxis].dilation != 1) return 1;
    Extent next = geometry_.offset(offset);
    int run = 1;
    for (; run < kLongestRun && offset + run < volume; ++run) {
      ++next[kLastAxis];
      if (geometry_.offset(offset + run) != next) break;
    }
    return run;
  }

  // Adds one column's bit field to each row's first key. Returns the least and greatest cell.
  std::pair<int64_t, int64_t> add_cells(int column) {
    const int shift = input_.layout().shift(column);
    int64_t least = INT64_MAX, greatest = INT64_MIN;
    for (int64_t row = 0, rows = rows_; row < rows; ++row) {
      first_keys_[row] += static_cast<Key>(cells_[row]) << shift;
      least = std::min(least, cells_[row]);
      greatest = std::max(greatest, cells_[row]);
    }
    return {least, greatest};
  }

  RowMask rows_inside(int column, std::pair<int64_t, int64_t> extremes, int64_t step) const {
    const Box& box = input_.layout().box();
    const uint64_t span = box.high[column] - box.low[column];
    const auto inside = [=](int64_t cell) { return static_cast<uint64_t>(cell + step) <= span; };
    if (inside(extremes.first) && inside(extremes.second)) return all_rows_;
    return mask_rows(rows_, [&](int64_t row) { return inside(cells_[row]); });
  }

  void start_with_batches(const Key* keys) {
    const KeyLayout from = output_.layout();
    const int64_t rows = rows_, low = input_.layout().box().low[0];
    for (int64_t word = 0; word < kTileRows / kWord; ++word) {
      const int64_t left = std::max<int64_t>(rows - word * kWord, 0);
      all_rows_[word] = left >= kWord ? ~uint64_t{0} : (uint64_t{1} << left) - 1;
    }
    std::fill_n(first_keys_, rows, 0);
    for (int64_t row = 0; row < rows; ++row) cells_[row] = from.unpack(keys[row], 0) - low;
    in_batch_ = rows_inside(0, add_cells(0), 0);
  }

  void add_axis(int axis, const Key* keys) {
    const int column = 1 + axis;
    const KeyLayout from = output_.layout();
    const Window window = geometry_.windows[axis];
    const FloorDivider divide(window.stride);
    const int64_t rows = rows_, low = input_.layout().box().low[column];
    // A transposed kernel offset applies only to rows with its remainder.
    int64_t remainders[kTileRows];
    if (geometry_.transposed) {
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t fine = from.unpack(keys[row], column) + window.padding;
        cells_[row] = divide(fine) - low;
        remainders[row] = fine - divide(fine) * window.stride;
      }
    } else {
      for (int64_t row = 0; row < rows; ++row) {
        cells_[row] = window.fine(from.unpack(keys[row], column), 0) - low;
      }
    }
    const auto extremes = add_cells(column);
    for (auto& [index, offset] : offsets_[axis]) {
      const int64_t reach = index * window.dilation;
      const int64_t step = geometry_.transposed ? -divide(reach) : reach;
      offset.step = static_cast<Key>(step) << input_.layout().shift(column);
      offset.present = rows_inside(column, extremes, step);
      if (!geometry_.transposed) continue;
      const int64_t remainder = reach % window.stride;
      intersect(offset.present,
                mask_rows(rows, [&](int64_t r) { return remainders[r] == remainder; }));
    }
  }

  // Kernel offsets whose keys are consecutive share one cursor. Where one of them leaves the box,
  // it may hit a site of another column, which `present` then masks.
  template <int Run>
  [[gnu::noinline]] void write_run(const AxisOffset& column, const AxisOffset* const* last,
                                   MapWriter& writer) {
    const Key *keys = input_.keys(), *end = keys + input_.size(), *cursor = keys;
    const Key step = column.step + last[0]->step;
    const int64_t words = (rows_ + kWord - 1) / kWord;
    RowMask hits[Run];
    for (int64_t word = 0; word < words; ++word) {
      uint64_t asking = 0, found[Run] = {};
      for (int t = 0; t < Run; ++t) asking |= last[t]->present[word];
      asking &= column.present[word];
      for (; asking != 0; asking &= asking - 1) {
        const int64_t row = word * kWord + __builtin_ctzll(asking);
        const Key wanted = first_keys_[row] + step;
        cursor = seek(cursor, end, wanted < kEndKey ? wanted : 0);
        int64_t source = cursor - keys;
        for (int t = 0; t < Run; ++t) {
          const uint64_t hit = keys[source] == wanted + t;
          candidates_[t][row] = source;
          found[t] |= -hit & asking & -asking;
          source += hit;
        }
      }
      for (int t = 0; t < Run; ++t) hits[t][word] = found[t] & last[t]->present[word];
    }
    for (int t = 0; t < Run; ++t) {
      const auto [sources, targets] = writer.open_offset(rows_);
      int64_t count = 0;
      for (int64_t word = 0; word < words; ++word) {
        for (uint64_t left = hits[t][word]; left != 0; left &= left - 1, ++count) {
          const int64_t row = word * kWord + __builtin_ctzll(left);
          sources[count] = candidates_[t][row];
          targets[count] = row;
        }
      }
      writer.close_offset(count);
    }
  }

  const Sites& input_;
  const Sites& output_;
  const Geometry& geometry_;
  int first_axis_;  // Those before it are unused.
  int64_t rows_ = 0;
  RowMask all_rows_;
  RowMask in_batch_;
  std::array<std::map<int64_t, AxisOffset>, kAxes> offsets_;  // By their cell in the window.
  int64_t cells_[kTileRows];  // Each row's first neighbour in one column, from the box's corner.
  // The packed key of each row's first neighbour. Valid only inside the box.
  Key first_keys_[kTileRows];
  uint32_t candidates_[kLongestRun][kTileRows];
};

}  // namespace

KernelMap search_pairs(Device& device, const Sites& input, const Sites& output,
                       const Geometry& geometry, int64_t first_offset) {
  std::vector<std::unique_ptr<TileSearch>> searches(device.threads.size());
  const auto write = [&](int64_t tile, int64_t rows, MapWriter& writer, int worker) {
    if (first_offset == geometry.volume()) return;
    auto& search = searches[worker];
    if (!search) search = std::make_unique<TileSearch>(input, output, geometry);
    search->write_tile(tile * kTileRows, rows, first_offset, writer);
  };
  return write_map(device, input.size(), output.size(), geometry.volume() - first_offset, write);
}

}  // namespace spcli::cpu
