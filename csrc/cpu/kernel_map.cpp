// Through any one tap, ascending output sites ask for ascending input keys. So pairs are found by
// merging two sorted lists, with no hash table. The inner loops avoid branches on the data.
#include "cpu/kernel_map.hpp"

#include <memory>

namespace spcli::cpu {
namespace {

// The first row at or after `row` whose key is not below `wanted`.
inline int64_t seek(const Sites& sites, const Key* keys, int64_t row, Key wanted) {
  static_assert(Sites::kLookahead == 4);
  for (int round = 0; round < 8; ++round) {
    const int passed = (keys[row] < wanted) + (keys[row + 1] < wanted) + (keys[row + 2] < wanted) +
                       (keys[row + 3] < wanted);
    row += passed;
    if (passed < 4) return row;
  }
  return std::lower_bound(keys + row, keys + sites.size(), wanted) - keys;
}

// One worker's means of mapping a tile.
class alignas(64) TileMapper {
 public:
  TileMapper(Device& device, const Sites& input, const Sites& output, const Geometry& geometry)
      : device_(device), input_(input), output_(output), geometry_(geometry) {
    for (int axis = 0; axis < kAxes; ++axis) {
      fields_[axis].resize(geometry.windows[axis].kernel * kTileRows);
    }
  }

  TilePairs map(int64_t first_row, int64_t rows) {
    rows_ = rows;
    tap_starts_.assign(1, 0);
    sources_.clear();
    targets_.clear();
    if (&input_ == &output_ && geometry_.is_pointwise()) {
      for (int64_t row = 0; row < rows; ++row) {
        found_sources_[0][row] = first_row + row;
        found_targets_[0][row] = row;
      }
      close_tap(0, rows);
    } else {
      compute_fields(first_row);
      for (int64_t x = 0; x < geometry_.windows[0].kernel; ++x) {
        for (int64_t y = 0; y < geometry_.windows[1].kernel; ++y) map_column(x, y);
      }
    }
    pairs += sources_.size();
    return {keep(tap_starts_), keep(sources_), keep(targets_)};
  }

  std::vector<Buffer<char>> storage;
  int64_t pairs = 0;

 private:
  static constexpr int kLongestRun = 3;

  Key* fields(int axis, int64_t tap) { return fields_[axis].data() + tap * kTileRows; }

  // For each axis, tap and row: that axis's share of the input key, or kNoKey.
  void compute_fields(int64_t first_row) {
    const KeyLayout from = output_.layout(), to = input_.layout();
    const Key* keys = output_.keys() + first_row;
    const int64_t rows = rows_;
    for (int axis = 0; axis < kAxes; ++axis) {
      const Window window = geometry_.windows[axis];
      const FloorDivider divide(window.stride);
      for (int64_t tap = 0; tap < window.kernel; ++tap) {
        Key* field = fields(axis, tap);
        if (geometry_.transposed) {
          for (int64_t row = 0; row < rows; ++row) {
            const int64_t fine = from.unpack(keys[row], 1 + axis);
            const int64_t coarse = divide(fine - window.fine(0, tap));
            const Key between = -Key{window.fine(coarse, tap) != fine};
            field[row] = to.field_or_none(1 + axis, coarse) | between;
          }
        } else {
          for (int64_t row = 0; row < rows; ++row) {
            const int64_t fine = window.fine(from.unpack(keys[row], 1 + axis), tap);
            field[row] = to.field_or_none(1 + axis, fine);
          }
        }
      }
    }
    for (int64_t row = 0; row < rows; ++row) {
      batches_[row] = to.field_or_none(0, from.unpack(keys[row], 0));
    }
  }

  // Maps the taps that differ only on the last axis.
  void map_column(int64_t x, int64_t y) {
    const Key *xs = fields(0, x), *ys = fields(1, y);
    int64_t count = 0;
    for (int64_t row = 0, rows = rows_; row < rows; ++row) {
      const Key column = batches_[row] | xs[row] | ys[row];
      columns_[count] = column;
      column_rows_[count] = row;
      count += column != kNoKey;
    }
    const Window& window = geometry_.windows[2];
    const bool adjacent = !geometry_.transposed && window.dilation == 1;
    for (int64_t z = 0; z < window.kernel;) {
      const int64_t run = adjacent ? std::min<int64_t>(kLongestRun, window.kernel - z) : 1;
      if (run == 3) map_run<3>(z, count);
      if (run == 2) map_run<2>(z, count);
      if (run == 1) map_run<1>(z, count);
      z += run;
    }
  }

  // Taps whose keys are consecutive share one cursor.
  template <int Run>
  void map_run(int64_t first_tap, int64_t columns) {
    const Key* zs = fields(2, first_tap);
    int64_t count = 0;
    for (int64_t i = 0; i < columns; ++i) {
      const uint16_t row = column_rows_[i];
      Key lowest = zs[row];
      for (int t = 1; t < Run; ++t) lowest = std::min(lowest, zs[t * kTileRows + row]);
      queries_[count] = columns_[i] | lowest;
      query_rows_[count] = row;
      count += lowest != kNoKey;
    }

    const Key* keys = input_.keys();
    const Key column_mask = ~Key{0} << input_.layout().shift(2);
    int64_t found[Run] = {};
    for (int64_t i = 0, cursor = 0; i < count; ++i) {
      const uint16_t row = query_rows_[i];
      const Key column = queries_[i] & column_mask;
      int64_t source = cursor = seek(input_, keys, cursor, queries_[i]);
      for (int t = 0; t < Run; ++t) {
        const bool hit = keys[source] == (column | zs[t * kTileRows + row]);
        found_sources_[t][found[t]] = source;
        found_targets_[t][found[t]] = row;
        found[t] += hit;
        source += hit;
      }
    }
    for (int t = 0; t < Run; ++t) close_tap(t, found[t]);
  }

  void close_tap(int list, int64_t count) {
    sources_.insert(sources_.end(), found_sources_[list], found_sources_[list] + count);
    targets_.insert(targets_.end(), found_targets_[list], found_targets_[list] + count);
    tap_starts_.push_back(sources_.size());
  }

  // Copies a list to storage that the finished map will own.
  template <class T>
  const T* keep(const std::vector<T>& list) {
    const size_t bytes = (list.size() * sizeof(T) + 7) / 8 * 8;
    if (storage.empty() || used_ + bytes > storage.back().size()) {
      const size_t block = std::min<size_t>(output_.size() * geometry_.taps() * 2, 2 << 20);
      storage.push_back(device_.buffer<char>(std::max(bytes, block)));
      used_ = 0;
    }
    T* kept = reinterpret_cast<T*>(storage.back().data() + used_);
    std::copy(list.begin(), list.end(), kept);
    used_ += bytes;
    return kept;
  }

  Device& device_;
  const Sites& input_;
  const Sites& output_;
  const Geometry& geometry_;
  int64_t rows_ = 0;
  size_t used_ = 0;
  std::array<std::vector<Key>, kAxes> fields_;
  Key batches_[kTileRows];
  Key columns_[kTileRows];
  uint16_t column_rows_[kTileRows];
  Key queries_[kTileRows];
  uint16_t query_rows_[kTileRows];
  uint32_t found_sources_[kLongestRun][kTileRows];
  uint16_t found_targets_[kLongestRun][kTileRows];
  std::vector<uint32_t> tap_starts_;
  std::vector<uint32_t> sources_;
  std::vector<uint16_t> targets_;
};

}  // namespace

KernelMap build_kernel_map(Device& device, const Sites& input, const Sites& output,
                           const Geometry& geometry) {
  require(input.axes() == output.axes(), "a map joins sites with the same axes");
  KernelMap map;
  map.input_rows = input.size();
  map.output_rows = output.size();
  map.taps = geometry.taps();
  map.tiles.resize((output.size() + kTileRows - 1) / kTileRows);
  std::vector<std::unique_ptr<TileMapper>> mappers(device.threads.size());
  device.threads.run(map.tiles.size(), [&](int64_t tile, int worker) {
    auto& mapper = mappers[worker];
    if (!mapper) mapper = std::make_unique<TileMapper>(device, input, output, geometry);
    map.tiles[tile] = mapper->map(tile * kTileRows, map.tile_rows(tile));
  });
  for (const auto& mapper : mappers) {
    if (!mapper) continue;
    map.pairs += mapper->pairs;
    map.storage.insert(map.storage.end(), mapper->storage.begin(), mapper->storage.end());
  }
  return map;
}

}  // namespace spcli::cpu
