#pragma once

#include <tuple>

#include "common/key_layout.hpp"
#include "cuda/matrix.hpp"

namespace spcli::cuda {

// Unique sites, as ascending keys.
struct Sites {
  KeyLayout layout;
  int axes;
  Buffer<Key> keys;

  int64_t size() const { return keys.size(); }
};

// The least key that sorts after every site's, which marks a place that holds none.
inline Key end_key(const KeyLayout& layout) { return Key{1} << layout.bits(); }

// From keys in any order, with repeats and with end keys.
Sites unique_sites(Device& device, const KeyLayout& layout, int axes, const Buffer<Key>& keys);

// The host's coordinates are [rows][1 + axes], sorted and unique.
Sites pack_sites(Device& device, const int32_t* coords, int64_t rows, int axes);
Buffer<int32_t> unpack_sites(Device& device, const Sites& sites);

// As in cpu/sites.hpp, with one wait for the GPU.
using SortedSites = std::tuple<Sites, std::optional<Matrix>, std::optional<Matrix>>;
SortedSites sort_sites(Device& device, const Matrix& coords);

bool same_sites(Device& device, const Sites& a, const Sites& b);
Sites unite_sites(Device& device, const Sites& a, const Sites& b);

// Among `samples` evenly spaced sites, the share with no neighbour in any adjacent cell.
double isolated_share(Device& device, const Sites& sites, int64_t samples);

}  // namespace spcli::cuda
