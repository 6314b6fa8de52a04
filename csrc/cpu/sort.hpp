#pragma once

#include "common/key_layout.hpp"
#include "cpu/device.hpp"

namespace spcli::cpu {

struct KeyedRows {
  Buffer<Key> keys;
  Buffer<uint32_t> rows;
};

// Sorts by the low `bits` of the keys. Equal keys keep their order.
KeyedRows sort_by_key(Device& device, KeyedRows items, int bits);

// Where each run of equal keys starts in a sorted list, and then the list's end.
struct Runs {
  Buffer<uint32_t> starts;
  int64_t count;
};

Runs find_runs(Device& device, const Buffer<Key>& sorted);

}  // namespace spcli::cpu
