#include "cuda/pinned.hpp"

namespace spcli::cuda {
namespace {

// Results keep their blocks, so without a limit a list of them could pin all of the host's memory.
constexpr size_t kMostPinnedBytes = size_t{256} << 20;
constexpr size_t kSmallestBlock = size_t{64} << 10;

}  // namespace

PinnedPool::~PinnedPool() {
  if (idle_.empty()) return;
  const CurrentGpu current(gpu_);
  for (const Block& block : idle_) {
    cudaEventSynchronize(block.read);
    cudaEventDestroy(block.read);
    cudaFreeHost(block.data);
  }
}

std::shared_ptr<void> PinnedPool::allocate(size_t bytes, std::optional<cudaStream_t> reader) {
  // For a small download, the driver's own staging is as fast.
  const std::optional<Block> block = bytes < kSmallestBlock && !reader ? std::nullopt : take(bytes);
  if (!block) {
    return {new char[bytes], [reader](char* pageable) {
              if (reader) cudaStreamSynchronize(*reader);  // The copy may not have read it yet.
              delete[] pageable;
            }};
  }
  return {block->data, [pool = shared_from_this(), block = *block, reader](void*) {
            if (reader) cudaEventRecord(block.read, *reader);
            const std::lock_guard lock(pool->mutex_);
            pool->idle_.push_back(block);
          }};
}

std::optional<PinnedPool::Block> PinnedPool::take(size_t bytes) {
  size_t size = kSmallestBlock;
  while (size < bytes) size *= 2;
  const std::lock_guard lock(mutex_);
  for (auto it = idle_.begin(); it != idle_.end(); ++it) {
    if (it->bytes != size) continue;
    if (cudaEventQuery(it->read) != cudaSuccess) {
      cudaGetLastError();  // Else CUB would take "not ready" for a failure of its own.
      continue;
    }
    const Block block = *it;
    idle_.erase(it);
    return block;
  }
  if (total_bytes_ + size > kMostPinnedBytes) return std::nullopt;
  Block block{nullptr, size, nullptr};
  if (cudaMallocHost(&block.data, size) != cudaSuccess) {
    cudaGetLastError();  // The system allows no more pinning, so ordinary memory is used.
    return std::nullopt;
  }
  total_bytes_ += size;
  SPCLI_CUDA(cudaEventCreateWithFlags(&block.read, cudaEventDisableTiming));
  return block;
}

}  // namespace spcli::cuda
