#pragma once

#include <cstdint>
#include <optional>
#include <tuple>

#include "common/key_layout.hpp"
#include "cpu/matrix.hpp"

namespace spcli::cpu {

// Unique sites, as ascending keys. The creator fills keys(), and they never change afterwards.
class Sites {
 public:
  // How far a scan may read past the last key, where it finds kEndKey.
  static constexpr int kLookahead = OffsetRun::kLookahead;

  Sites(Device& device, const KeyLayout& layout, int axes, int64_t size);

  const KeyLayout& layout() const { return layout_; }
  int axes() const { return axes_; }
  int64_t size() const { return size_; }
  Key* keys() { return keys_.data(); }
  const Key* keys() const { return keys_.data(); }
  Site site(int64_t row) const { return layout_.unpack(keys_[row]); }

 private:
  KeyLayout layout_;
  int axes_;
  int64_t size_;
  Buffer<Key> keys_;
};

// Coordinates are [rows][1 + axes], sorted and unique.
Sites pack_sites(Device& device, const int32_t* coords, int64_t rows, int axes);
Buffer<int32_t> unpack_sites(Device& device, const Sites& sites);

// The sites, the first row at each, and the site of each row. The last two are absent if the rows
// were sorted and unique. Every matrix holds the bits of int32 values, and `coords` is [rows][1 +
// axes].
using SortedSites = std::tuple<Sites, std::optional<Matrix>, std::optional<Matrix>>;
SortedSites sort_sites(Device& device, const Matrix& coords);

bool same_sites(Device& device, const Sites& a, const Sites& b);
Sites unite_sites(Device& device, const Sites& a, const Sites& b);

// Among `samples` evenly spaced sites, the share with no neighbour in any adjacent cell.
double isolated_share(Device& device, const Sites& sites, int64_t samples);

}  // namespace spcli::cpu
