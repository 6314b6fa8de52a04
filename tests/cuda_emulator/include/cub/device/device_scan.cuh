#pragma once

#include <cuda_runtime.h>

#include <utility>

namespace cub {

struct DeviceScan {
  // CUB allows the input and the output to be the same array.
  template <class T>
  static cudaError_t ExclusiveSum(void* scratch, size_t& bytes, const T* values, T* sums, int count,
                                  cudaStream_t stream) {
    if (!scratch) return bytes = 64, cudaSuccess;
    emulator::require_on_device(values, count * sizeof(T));
    for (int step = 0; step < 2; ++step) emulator::start_kernel(stream);
    T total = 0;
    for (int i = 0; i < count; ++i) sums[i] = std::exchange(total, total + values[i]);
    return cudaSuccess;
  }
};

}  // namespace cub
