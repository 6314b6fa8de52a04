#pragma once

#include "cuda/device.hpp"

namespace spcli::cuda {

// An array on the GPU.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  Buffer(Device& device, size_t size) : owner_(device.allocate(size * sizeof(T))), size_(size) {}
  // Someone else's.
  Buffer(T* data, size_t size) : owner_(data, [](void*) {}), size_(size) {}

  T* data() const { return static_cast<T*>(owner_.get()); }
  int64_t size() const { return size_; }

 private:
  std::shared_ptr<void> owner_;
  size_t size_ = 0;
};

template <class T>
Buffer<T> zeros(Device& device, size_t size) {
  const Buffer<T> buffer(device, size);
  if (size > 0) SPCLI_CUDA(cudaMemsetAsync(buffer.data(), 0, size * sizeof(T), device.stream()));
  return buffer;
}

template <class T>
Buffer<T> upload(Device& device, const T* values, size_t size) {
  const Buffer<T> buffer(device, size);
  device.copy(buffer.data(), values, size * sizeof(T), cudaMemcpyHostToDevice);
  return buffer;
}

// These two wait for the stream, which stalls the GPU until the host has launched more.
template <class T>
void download(Device& device, const Buffer<T>& buffer, T* values) {
  device.copy(values, buffer.data(), buffer.size() * sizeof(T), cudaMemcpyDeviceToHost);
}

template <class T>
T read_back(Device& device, const T* at) {
  T value;
  device.copy(&value, at, sizeof value, cudaMemcpyDeviceToHost);
  return value;
}

}  // namespace spcli::cuda
