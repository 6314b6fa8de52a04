// As CUB documents it: stable, by the given bits alone, and first asked for the size of its
// scratch.
#pragma once

#include <cuda_runtime.h>

#include <numeric>
#include <vector>

namespace cub {

struct DeviceRadixSort {
  template <class Key, class Value>
  static cudaError_t SortPairs(void* scratch, size_t& bytes, const Key* keys, Key* sorted_keys,
                               const Value* values, Value* sorted_values, int count, int begin_bit,
                               int end_bit, cudaStream_t stream) {
    if (!scratch) return bytes = 64, cudaSuccess;
    if (begin_bit != 0 || end_bit < 1 || end_bit > 64) return cudaErrorInvalidConfiguration;
    emulator::require_on_device(keys, count * sizeof(Key));
    // As CUB 3 does for a large input: two steps of counting, and a pass for every eight bits.
    for (int step = 0; step < 2 + (end_bit + 7) / 8; ++step) {
      emulator::log("memset", stream);
      emulator::start_kernel(stream);
    }
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
      return keys[a] << (64 - end_bit) < keys[b] << (64 - end_bit);
    });
    for (int i = 0; i < count; ++i) {
      sorted_keys[i] = keys[order[i]];
      sorted_values[i] = values[order[i]];
    }
    return cudaSuccess;
  }
};

}  // namespace cub
