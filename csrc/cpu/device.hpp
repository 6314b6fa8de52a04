#pragma once

#include <memory>
#include <vector>

#include "cpu/kernels/kernels.hpp"
#include "cpu/memory.hpp"
#include "cpu/thread_pool.hpp"

namespace spcli::cpu {

// The kernel sets that were built and that this processor can run, fastest first.
std::vector<const Kernels*> available_kernels();

// The bf16 kernels that work with this kernel set, fastest first.
std::vector<const Bf16Kernels*> available_bf16_kernels(const Kernels& beside);

// The int8 kernels that work with this kernel set, fastest first.
std::vector<const Int8Products*> available_int8_products(const Kernels& beside);

// What every operation runs on. It carries no results from one call to the next.
struct Device {
  Device(const Kernels& chosen, int thread_count, ThreadPool::Team team = nullptr,
         ThreadPool::Poll poll = nullptr)
      : kernels(chosen), threads(thread_count, team, poll) {}

  template <class T>
  Buffer<T> buffer(size_t size) {
    return Buffer<T>(*memory, size);
  }

  const Kernels& kernels;
  ThreadPool threads;
  std::shared_ptr<MemoryPool> memory = std::make_shared<MemoryPool>();
};

// Rows for one task, in loops that spend only nanoseconds on each.
constexpr int64_t kRowGrain = 8192;
// Values for one task, in loops that only move or scale them.
constexpr int64_t kValueGrain = 32768;
// Below this many multiply-adds, one thread finishes before another would wake.
constexpr int64_t kFewestSharedProducts = 1 << 19;

}  // namespace spcli::cpu
