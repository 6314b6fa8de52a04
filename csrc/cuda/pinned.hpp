#pragma once

#include <mutex>
#include <vector>

#include "cuda/device.hpp"

namespace spcli::cuda {

// Page-locked host memory, which the GPU copies from and to directly. Pinning takes milliseconds,
// so blocks are reused.
class PinnedPool : public std::enable_shared_from_this<PinnedPool> {
 public:
  explicit PinnedPool(int gpu) : gpu_(gpu) {}
  ~PinnedPool();

  // Past the pool's limit this is ordinary memory, which copies accept too, more slowly. A block
  // that is to be read by a copy names its stream, and is not reused or freed until that has got
  // this far.
  std::shared_ptr<void> allocate(size_t bytes, std::optional<cudaStream_t> reader = std::nullopt);

 private:
  struct Block {
    void* data;
    size_t bytes;
    cudaEvent_t read;
  };

  std::optional<Block> take(size_t bytes);

  const int gpu_;
  std::mutex mutex_;
  std::vector<Block> idle_;
  size_t total_bytes_ = 0;
};

}  // namespace spcli::cuda
