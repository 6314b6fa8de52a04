#pragma once

#include <cstring>
#include <mutex>
#include <vector>

#include "cuda/device.hpp"
#include "cuda/pinned.hpp"

namespace spcli::cuda {

// One allocation on the GPU. Freeing is ordered on its device's stream, so the host does not wait.
class Block {
 public:
  // Uninitialized, and ready for use on `first_stream`.
  Block(Device& device, size_t bytes, cudaStream_t first_stream);
  // Wraps another library's memory. That library orders its use.
  explicit Block(Loan loan) : loan_(std::move(loan)) {}
  ~Block();
  Block(const Block&) = delete;

  void* data() const { return loan_.data; }
  const std::shared_ptr<void>& lender() const { return loan_.owner; }

  // Lets a device on another stream read it: that stream waits for the contents, and the memory is
  // not reused until that stream has finished with it.
  void share_with(Device& guest);

 private:
  Loan loan_{};
  std::shared_ptr<Device> home_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Device>> guests_;
};

// An array on the GPU.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  Buffer(Device& device, size_t size) : Buffer(device, size, device.stream()) {}
  Buffer(Device& device, size_t size, cudaStream_t first_stream) : size_(size) {
    if (size > 0) block_ = std::make_shared<Block>(device, size * sizeof(T), first_stream);
  }
  // A view of memory that `owner`, or else the caller, keeps alive.
  Buffer(T* data, size_t size, std::shared_ptr<void> owner = nullptr)
      : block_(std::make_shared<Block>(Loan{data, std::move(owner)})), size_(size) {}

  // The same memory, as values of another type.
  template <class Other>
  explicit Buffer(const Buffer<Other>& other)
      : block_(other.block()), size_(other.size() * sizeof(Other) / sizeof(T)) {}

  T* data() const { return block_ ? static_cast<T*>(block_->data()) : nullptr; }
  int64_t size() const { return size_; }
  const std::shared_ptr<Block>& block() const { return block_; }

 private:
  std::shared_ptr<Block> block_;
  size_t size_ = 0;
};

template <class T>
Buffer<T> zeros(Device& device, size_t size) {
  const Buffer<T> buffer(device, size);
  if (size > 0) SPCLI_CUDA(cudaMemsetAsync(buffer.data(), 0, size * sizeof(T), device.stream()));
  return buffer;
}

// write(values) fills the staging memory on the host. The call returns before the copy is done.
template <class T, class Write>
Buffer<T> upload_written(Device& device, size_t size, const Write& write) {
  const cudaStream_t stream = device.upload_stream();
  if (size == 0) return {};
  const std::shared_ptr<void> staging = device.pinned().allocate(size * sizeof(T), stream);
  write(static_cast<T*>(staging.get()));
  const Buffer<T> buffer(device, size, stream);
  SPCLI_CUDA(cudaMemcpyAsync(buffer.data(), staging.get(), size * sizeof(T), cudaMemcpyHostToDevice,
                             stream));
  SPCLI_CUDA(wait_for_stream(device.stream(), stream));
  return buffer;
}

template <class T>
Buffer<T> upload(Device& device, const T* values, size_t size) {
  return upload_written<T>(device, size, [&](T* to) { std::memcpy(to, values, size * sizeof(T)); });
}

// These functions wait for the stream, which idles the GPU until the host launches more work.
void copy_to_host(Device& device, void* to, const void* from, size_t bytes);

template <class T>
void download(Device& device, const Buffer<T>& buffer, T* values) {
  copy_to_host(device, values, buffer.data(), buffer.size() * sizeof(T));
}

template <class T>
T read_back(Device& device, const T* at) {
  T value;
  copy_to_host(device, &value, at, sizeof value);
  return value;
}

}  // namespace spcli::cuda
