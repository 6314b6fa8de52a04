#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "cpu/kernel_map.hpp"

namespace spcli::cpu {

// One worker's buffers for listing a tile's pairs, one kernel offset after another.
class alignas(64) MapWriter {
 public:
  struct Room {
    uint32_t* sources;
    uint16_t* targets;
  };

  MapWriter(Device& device, const KernelMap& map)
      : device_(device),
        block_bytes_(std::min<size_t>(map.output_rows * map.volume * 2, 2 << 20)) {}

  // Where the next kernel offset's pairs go, of which there are at most `most`.
  Room open_offset(size_t most) {
    const size_t used = offset_starts_.back();
    if (used + most > sources_.size()) {
      sources_.resize(2 * (used + most));
      targets_.resize(2 * (used + most));
    }
    return {sources_.data() + used, targets_.data() + used};
  }

  void close_offset(int64_t count) { offset_starts_.push_back(offset_starts_.back() + count); }

  void add_offset(const uint32_t* sources, const uint16_t* targets, int64_t count) {
    const Room room = open_offset(count);
    std::copy_n(sources, count, room.sources);
    std::copy_n(targets, count, room.targets);
    close_offset(count);
  }

  TilePairs close_tile() {
    const size_t count = offset_starts_.back();
    const TilePairs tile{keep(offset_starts_, offset_starts_.size()), keep(sources_, count),
                         keep(targets_, count)};
    pairs_ += count;
    offset_starts_.resize(1);
    return tile;
  }

  void hand_over(KernelMap& map) const {
    map.pairs += pairs_;
    map.storage.insert(map.storage.end(), storage_.begin(), storage_.end());
  }

 private:
  // Copies a list to storage that the finished map will own.
  template <class T>
  const T* keep(const std::vector<T>& list, size_t count) {
    const size_t bytes = (count * sizeof(T) + 7) / 8 * 8;
    if (storage_.empty() || used_ + bytes > size_t(storage_.back().size())) {
      storage_.push_back(device_.buffer<char>(std::max(bytes, block_bytes_)));
      used_ = 0;
    }
    T* kept = reinterpret_cast<T*>(storage_.back().data() + used_);
    std::copy_n(list.begin(), count, kept);
    used_ += bytes;
    return kept;
  }

  Device& device_;
  size_t block_bytes_;
  std::vector<Buffer<char>> storage_;
  size_t used_ = 0;
  int64_t pairs_ = 0;
  std::vector<uint32_t> offset_starts_{0};
  std::vector<uint32_t> sources_;
  std::vector<uint16_t> targets_;
};

// Calls write(tile, its rows, writer, worker) for each tile. That must write every kernel offset,
// in order.
template <class Write>
KernelMap write_map(Device& device, int64_t input_rows, int64_t output_rows, int64_t volume,
                    const Write& write) {
  KernelMap map;
  map.input_rows = input_rows;
  map.output_rows = output_rows;
  map.volume = volume;
  map.tiles.resize((output_rows + kTileRows - 1) / kTileRows);
  std::vector<std::optional<MapWriter>> writers(device.threads.size());
  device.threads.run(map.tiles.size(), [&](int64_t tile, int worker) {
    auto& writer = writers[worker];
    if (!writer) writer.emplace(device, map);
    write(tile, map.tile_rows(tile), *writer, worker);
    map.tiles[tile] = writer->close_tile();
  });
  for (const auto& writer : writers) {
    if (writer) writer->hand_over(map);
  }
  return map;
}

}  // namespace spcli::cpu
