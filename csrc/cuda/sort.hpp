// Sorts and scans, by CUB. They share one file because each takes long to compile.
#pragma once

#include "common/key_layout.hpp"
#include "cuda/memory.hpp"

namespace spcli::cuda {

struct KeyedRows {
  Buffer<Key> keys;
  Buffer<uint32_t> rows;  // Where each key stood before.
};

// A stable sort by the low `bits` of the keys.
KeyedRows sort_by_key(Device& device, const Buffer<Key>& keys, int bits);

// Replaces each count by the sum of those before it.
void sum_before(Device& device, const Buffer<uint32_t>& counts);

// Where each run of keys that agree above `shift` starts, and then where the last one ends. Keys
// that reach `end` are left out. It waits for the count.
struct Runs {
  Buffer<uint32_t> starts;
  int64_t count;
};
Runs find_runs(Device& device, const Buffer<Key>& sorted, int shift, Key end);

// The same without the wait. `before` holds the number of runs that start before each key, and then
// the count.
struct MarkedRuns {
  Buffer<uint32_t> starts;
  Buffer<uint32_t> before;
};
MarkedRuns mark_runs(Device& device, const Buffer<Key>& sorted, int shift, Key end);

}  // namespace spcli::cuda
