#pragma once

#include <algorithm>

#include "cuda/device.hpp"

namespace spcli::cuda {

constexpr int kWarpLanes = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

using Word = unsigned long long;  // What 64-bit atomics take.

__host__ __device__ constexpr int64_t divide_up(int64_t value, int64_t step) {
  return (value + step - 1) / step;
}

template <class... Parameters, class... Arguments>
void launch(Device& device, void (*kernel)(Parameters...), dim3 blocks, int threads,
            const Arguments&... arguments) {
  if (blocks.x == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = blocks;
  config.blockDim = dim3(threads);
  config.stream = device.stream();
  SPCLI_CUDA(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class Body>
__global__ void each_index(int64_t count, Body body) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) body(i);
}

// Calls body(i) on the GPU for each i below `count`, in no order.
template <class Body>
void for_each(Device& device, int64_t count, const Body& body) {
  constexpr int kThreads = 256;
  const auto blocks = std::min<int64_t>(divide_up(count, kThreads), 1 << 20);
  launch(device, each_index<Body>, dim3(blocks), kThreads, count, body);
}

__device__ inline unsigned warp_index() { return threadIdx.x / kWarpLanes; }
__device__ inline unsigned lane_index() { return threadIdx.x % kWarpLanes; }

// The word must not be zero.
__device__ inline int lowest_bit(uint32_t word) { return __popc(~word & (word - 1)); }

struct Either {
  __device__ uint32_t operator()(uint32_t a, uint32_t b) const { return a | b; }
};
struct Sum {
  __device__ Word operator()(Word a, Word b) const { return a + b; }
};
struct Least {
  __device__ long long operator()(long long a, long long b) const { return a < b ? a : b; }
};
struct Greatest {
  __device__ long long operator()(long long a, long long b) const { return a > b ? a : b; }
};

// Every lane of the warp must call it, and every lane gets the result.
template <class T, class Combine>
__device__ T across_warp(T value, Combine combine) {
  for (int distance = kWarpLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

}  // namespace spcli::cuda
