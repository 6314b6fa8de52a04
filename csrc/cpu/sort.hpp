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

}  // namespace spcli::cpu
