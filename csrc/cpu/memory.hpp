#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace spcli::cpu {

// Keeps large freed blocks for reuse: a fresh page costs a fault and a clear, which together rival
// a narrow layer's arithmetic. It holds at most twice the peak that was ever in use.
class MemoryPool : public std::enable_shared_from_this<MemoryPool> {
 public:
  ~MemoryPool();

  // Uninitialized and 64-byte aligned. The block may outlive the pool.
  std::shared_ptr<void> allocate(size_t bytes);

  // From now on, frees idle blocks that would bring the total above `bytes`.
  void limit(size_t bytes);

 private:
  struct Block {
    void* data;
    size_t bytes;
  };

  Block take(size_t bytes);
  void give_back(Block block);
  void release_idle(size_t wanted, size_t allowed);

  std::vector<Block> idle_;  // Oldest first.
  size_t idle_bytes_ = 0;
  size_t used_bytes_ = 0;
  size_t peak_bytes_ = 0;
  size_t limit_ = SIZE_MAX;
};

template <class T>
class Buffer {
 public:
  Buffer() = default;
  Buffer(MemoryPool& pool, size_t size) : owner_(pool.allocate(size * sizeof(T))), size_(size) {}
  // Memory that the caller keeps alive.
  Buffer(T* data, size_t size) : owner_(std::shared_ptr<void>(), data), size_(size) {}

  T* data() const { return static_cast<T*>(owner_.get()); }
  int64_t size() const { return size_; }
  T& operator[](size_t index) const { return data()[index]; }
  const std::shared_ptr<void>& owner() const { return owner_; }

 private:
  std::shared_ptr<void> owner_;
  size_t size_ = 0;
};

}  // namespace spcli::cpu
