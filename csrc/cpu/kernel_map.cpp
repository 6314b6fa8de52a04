// Through any one tap, ascending output sites ask for ascending input keys. So pairs are found by
// merging two sorted lists, with no hash table. What the data decides goes into masks, not into
// branches or the addresses of stores, on which many virtual machines make every later load wait.
#include "cpu/kernel_map.hpp"

#include <memory>
#include <numeric>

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

constexpr int64_t kWord = 64;
using RowMask = std::array<uint64_t, kTileRows / kWord>;

// One worker's means of mapping a tile.
class alignas(64) TileMapper {
 public:
  TileMapper(Device& device, const Sites& input, const Sites& output, const Geometry& geometry)
      : device_(device),
        input_(input),
        output_(output),
        geometry_(geometry),
        tile_rows_(std::min(kTileRows, output.size())) {
    for (int axis = 0; axis < kAxes; ++axis) {
      fields_[axis].resize(geometry.windows[axis].kernel * tile_rows_);
      present_[axis].resize(geometry.windows[axis].kernel);
    }
  }

  TilePairs map(int64_t first_row, int64_t rows) {
    rows_ = rows;
    tap_starts_.assign(1, 0);
    if (&input_ == &output_ && geometry_.is_pointwise()) {
      make_room(rows);
      std::iota(sources_.begin(), sources_.begin() + rows, first_row);
      std::iota(targets_.begin(), targets_.begin() + rows, 0);
      tap_starts_.push_back(rows);
    } else {
      compute_fields(first_row);
      for (int64_t x = 0; x < geometry_.windows[0].kernel; ++x) {
        for (int64_t y = 0; y < geometry_.windows[1].kernel; ++y) map_column(x, y);
      }
    }
    const int64_t count = tap_starts_.back();
    pairs += count;
    return {keep(tap_starts_, tap_starts_.size()), keep(sources_, count), keep(targets_, count)};
  }

  std::vector<Buffer<char>> storage;
  int64_t pairs = 0;

 private:
  static constexpr int kLongestRun = 3;

  Key* fields(int axis, int64_t tap) { return fields_[axis].data() + tap * tile_rows_; }

  // For each axis, tap and row: that axis's share of the input key, or kNoKey.
  void compute_fields(int64_t first_row) {
    const KeyLayout from = output_.layout(), to = input_.layout();
    const Key* keys = output_.keys() + first_row;
    const int64_t rows = rows_;
    for (int axis = 0; axis < kAxes; ++axis) {
      const Window window = geometry_.windows[axis];
      const FloorDivider divide(window.stride);
      int64_t origins[kTileRows];  // What the first tap reads, or what a transposed one reaches.
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t own = from.unpack(keys[row], 1 + axis);
        origins[row] = geometry_.transposed ? own : window.fine(own, 0);
      }
      for (int64_t tap = 0; tap < window.kernel; ++tap) {
        Key* field = fields(axis, tap);
        if (geometry_.transposed) {
          for (int64_t row = 0; row < rows; ++row) {
            const int64_t fine = origins[row];
            const int64_t coarse = divide(fine - window.fine(0, tap));
            const Key between = -Key{window.fine(coarse, tap) != fine};
            field[row] = to.field_or_none(1 + axis, coarse) | between;
          }
        } else {
          for (int64_t row = 0; row < rows; ++row) {
            field[row] = to.field_or_none(1 + axis, origins[row] + tap * window.dilation);
          }
        }
      }
    }
    for (int64_t row = 0; row < rows; ++row) {
      const Key batch = to.field_or_none(0, from.unpack(keys[row], 0));
      for (int64_t tap = 0; tap < geometry_.windows[0].kernel; ++tap) fields(0, tap)[row] |= batch;
    }
    for (int axis = 0; axis < kAxes; ++axis) {
      for (int64_t tap = 0; tap < geometry_.windows[axis].kernel; ++tap) {
        const Key* field = fields(axis, tap);
        for (int64_t first = 0; first < rows; first += kWord) {
          uint64_t word = 0;
          for (int64_t row = std::min(rows, first + kWord); row-- > first;) {
            word = 2 * word + (field[row] != kNoKey);
          }
          present_[axis][tap][first / kWord] = word;
        }
      }
    }
  }

  // Maps the taps that differ only on the last axis.
  void map_column(int64_t x, int64_t y) {
    if (geometry_.taps() > 1000) ThreadPool::checkpoint();
    const Window& window = geometry_.windows[2];
    const bool adjacent = !geometry_.transposed && window.dilation == 1;
    for (int64_t z = 0; z < window.kernel;) {
      const int64_t run = adjacent ? std::min<int64_t>(kLongestRun, window.kernel - z) : 1;
      if (run == 3) map_run<3>(x, y, z);
      if (run == 2) map_run<2>(x, y, z);
      if (run == 1) map_run<1>(x, y, z);
      z += run;
    }
  }

  // Taps whose keys are consecutive share one cursor.
  template <int Run>
  [[gnu::noinline]] void map_run(int64_t x, int64_t y, int64_t z) {
    const Key *xs = fields(0, x), *ys = fields(1, y), *zs = fields(2, z), *keys = input_.keys();
    const int64_t words = (rows_ + kWord - 1) / kWord, step = tile_rows_;
    RowMask hits[Run];
    for (int64_t word = 0, cursor = 0; word < words; ++word) {
      uint64_t asking = 0, found[Run] = {};
      for (int t = 0; t < Run; ++t) asking |= present_[2][z + t][word];
      asking &= present_[0][x][word] & present_[1][y][word];
      for (; asking != 0; asking &= asking - 1) {
        const int64_t row = word * kWord + __builtin_ctzll(asking);
        Key wanted[Run], lowest = kNoKey;
        for (int t = 0; t < Run; ++t) {
          wanted[t] = xs[row] | ys[row] | zs[t * step + row];
          lowest = std::min(lowest, wanted[t]);
        }
        int64_t source = cursor = seek(input_, keys, cursor, lowest);
        for (int t = 0; t < Run; ++t) {
          const uint64_t hit = keys[source] == wanted[t];
          candidates_[t][row] = source;
          found[t] |= -hit & asking & -asking;
          source += hit;
        }
      }
      for (int t = 0; t < Run; ++t) hits[t][word] = found[t];
    }
    for (int t = 0; t < Run; ++t) close_tap(candidates_[t], hits[t], words);
  }

  void make_room(size_t count) {
    if (count <= sources_.size()) return;
    sources_.resize(2 * count);
    targets_.resize(2 * count);
  }

  void close_tap(const uint32_t* candidates, const RowMask& hits, int64_t words) {
    int64_t count = tap_starts_.back();
    make_room(count + rows_);
    uint32_t* sources = sources_.data();
    uint16_t* targets = targets_.data();
    for (int64_t word = 0; word < words; ++word) {
      for (uint64_t left = hits[word]; left != 0; left &= left - 1, ++count) {
        const int64_t row = word * kWord + __builtin_ctzll(left);
        sources[count] = candidates[row];
        targets[count] = row;
      }
    }
    tap_starts_.push_back(count);
  }

  // Copies a list to storage that the finished map will own.
  template <class T>
  const T* keep(const std::vector<T>& list, size_t count) {
    const size_t bytes = (count * sizeof(T) + 7) / 8 * 8;
    if (storage.empty() || used_ + bytes > size_t(storage.back().size())) {
      const size_t block = std::min<size_t>(output_.size() * geometry_.taps() * 2, 2 << 20);
      storage.push_back(device_.buffer<char>(std::max(bytes, block)));
      used_ = 0;
    }
    T* kept = reinterpret_cast<T*>(storage.back().data() + used_);
    std::copy_n(list.begin(), count, kept);
    used_ += bytes;
    return kept;
  }

  Device& device_;
  const Sites& input_;
  const Sites& output_;
  const Geometry& geometry_;
  const int64_t tile_rows_;
  int64_t rows_ = 0;
  size_t used_ = 0;
  std::array<std::vector<Key>, kAxes> fields_;
  std::array<std::vector<RowMask>, kAxes> present_;  // Where a field is not kNoKey.
  uint32_t candidates_[kLongestRun][kTileRows];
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
