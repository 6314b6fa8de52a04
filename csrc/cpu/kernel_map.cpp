// Each kernel offset's pairs ascend in both input and output row, so reversing them needs no search
// and no sort. That gives the transposed map, and half of a submanifold map.
#include "cpu/kernel_map.hpp"

#include <numeric>

#include "common/neighbours.hpp"
#include "cpu/map_writer.hpp"
#include "cpu/pair_search.hpp"

namespace spcli::cpu {
namespace {

// Finds a map's pairs by their input rows.
class Reverser {
 public:
  explicit Reverser(const KernelMap& map)
      : map_(map), tiles_(map.tiles.size()), ends_(map.volume * tiles_) {
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      const TilePairs& pairs = map.tiles[tile];
      for (int64_t offset = 0; offset < map.volume; ++offset) {
        const uint32_t start = pairs.offset_starts[offset], stop = pairs.offset_starts[offset + 1];
        uint32_t* end = &ends_[offset * tiles_ + tile];
        *end = start < stop ? pairs.sources[stop - 1] + 1 : tile > 0 ? end[-1] : 0;
      }
    }
  }

  // Writes the reversed pairs of one kernel offset whose input is among these rows.
  void write_offset(int64_t offset, uint32_t first, uint32_t rows, MapWriter& writer) const {
    const uint32_t* ends = ends_.data() + offset * tiles_;
    const auto [sources, targets] = writer.open_offset(rows);
    int64_t count = 0;
    for (int64_t tile = first_not_below(ends, tiles_, first + 1); tile < tiles_; ++tile) {
      const TilePairs& pairs = map_.tiles[tile];
      const int64_t start = pairs.offset_starts[offset],
                    size = pairs.offset_starts[offset + 1] - start;
      const uint32_t* inputs = pairs.sources + start;
      const uint16_t* outputs = pairs.targets + start;
      const int64_t stop = first_not_below(inputs, size, first + rows);
      for (int64_t pair = count ? 0 : first_not_below(inputs, stop, first); pair < stop; ++pair) {
        sources[count] = tile * kTileRows + outputs[pair];
        targets[count++] = inputs[pair] - first;
      }
      if (ends[tile] >= first + rows) break;
    }
    writer.close_offset(count);
  }

 private:
  const KernelMap& map_;
  int64_t tiles_;
  std::vector<uint32_t> ends_;  // [offset][tile]: one past the last input row read up to that tile.
};

// Whether reversing the order of the kernel offsets gives the transposed map.
bool is_centred(const Geometry& geometry) {
  if (!geometry.offsets.empty()) return false;
  return std::all_of(geometry.windows.begin(), geometry.windows.end(), [](const Window& window) {
    const bool has_centre = window.kernel % 2 == 1 && window.stride == 1;
    return has_centre && window.fine(0, window.kernel / 2) == 0;
  });
}

void write_own_rows(int64_t first, int64_t rows, MapWriter& writer) {
  const MapWriter::Room own = writer.open_offset(rows);
  std::iota(own.sources, own.sources + rows, uint32_t(first));
  std::iota(own.targets, own.targets + rows, uint16_t{0});
  writer.close_offset(rows);
}

KernelMap build_submanifold_map(Device& device, const Sites& sites, const Geometry& geometry) {
  const int64_t centre = geometry.volume() / 2;
  const KernelMap half = search_pairs(device, sites, sites, geometry, centre + 1);
  const Reverser reverser(half);
  const auto write = [&](int64_t tile, int64_t rows, MapWriter& writer, int) {
    const int64_t first = tile * kTileRows;
    for (int64_t offset = half.volume; offset-- > 0;)
      reverser.write_offset(offset, first, rows, writer);
    write_own_rows(first, rows, writer);
    const TilePairs& found = half.tiles[tile];
    for (int64_t offset = 0; offset < half.volume; ++offset) {
      const int64_t start = found.offset_starts[offset],
                    count = found.offset_starts[offset + 1] - start;
      writer.add_offset(found.sources + start, found.targets + start, count);
    }
  };
  return write_map(device, sites.size(), sites.size(), geometry.volume(), write);
}

}  // namespace

KernelMap build_kernel_map(Device& device, const Sites& input, const Sites& output,
                           const Geometry& geometry) {
  require(input.axes() == output.axes(), "a map joins sites with the same axes");
  if (&input == &output && is_centred(geometry)) {
    return build_submanifold_map(device, input, geometry);
  }
  return search_pairs(device, input, output, geometry, 0);
}

KernelMap identity_kernel_map(Device& device, int64_t rows) {
  require(rows >= 0 && rows <= INT32_MAX, "the rows must fit int32");
  return write_map(device, rows, rows, 1, [](int64_t tile, int64_t count, MapWriter& writer, int) {
    write_own_rows(tile * kTileRows, count, writer);
  });
}

KernelMap reverse_kernel_map(Device& device, const KernelMap& map) {
  const Reverser reverser(map);
  const auto write = [&](int64_t tile, int64_t rows, MapWriter& writer, int) {
    for (int64_t offset = 0; offset < map.volume; ++offset) {
      reverser.write_offset(offset, tile * kTileRows, rows, writer);
    }
  };
  return write_map(device, map.output_rows, map.input_rows, map.volume, write);
}

KernelMap renumber_kernel_map(Device&, const KernelMap& map,
                              const std::optional<Matrix>& input_rows,
                              const std::optional<Matrix>& output_rows) {
  if (input_rows) require_shape(*input_rows, map.input_rows, 1);
  if (output_rows) require_shape(*output_rows, map.output_rows, 1);
  KernelMap renumbered = map;
  renumbered.input_numbers = input_rows;
  renumbered.output_numbers = output_rows;
  return renumbered;
}

}  // namespace spcli::cpu
