#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "common/error.hpp"

namespace spcli::cuda {

// The GPU or its driver is at fault. The message is shown to users.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throws a DeviceError unless `status` is success. Common failures get a plain explanation.
void check(cudaError_t status, const char* call);
#define SPCLI_CUDA(call) ::spcli::cuda::check(call, #call)

int device_count();

inline std::string version_text(int encoded) {
  return std::to_string(encoded / 1000) + "." + std::to_string(encoded % 1000 / 10);
}

// Makes a GPU current for this scope, and then restores the previous context. It cannot throw,
// since destructors use it. A serious CUDA error is sticky, so the next call reports it.
class CurrentGpu {
 public:
  explicit CurrentGpu(int index);
  ~CurrentGpu();
  CurrentGpu(const CurrentGpu&) = delete;

 private:
  void* before_;
};

// Makes later work on `waiter` wait for all work now on `awaited`. The host does not wait.
cudaError_t wait_for_stream(cudaStream_t waiter, cudaStream_t awaited);

// Memory from another library's allocator, which stays valid while `owner` lives.
struct Loan {
  void* data;
  std::shared_ptr<void> owner;
};

// Another library, on whose stream a Device works, and from which it takes its memory.
struct Host {
  uintptr_t stream;
  std::function<Loan(size_t bytes)> allocate;
};

class PinnedPool;

// One GPU. All its kernels are ordered on one stream.
class Device : public std::enable_shared_from_this<Device> {
 public:
  Device(int index, std::optional<Host> host);
  ~Device();
  Device(const Device&) = delete;

  int index() const { return index_; }
  const std::string& name() const { return name_; }
  bool has_bf16() const { return has_bf16_; }  // Needs support in the GPU and in the build.
  void require_bf16() const;
  int multiprocessors() const { return multiprocessors_; }
  // Whether a layer with too few blocks to fill the GPU takes narrower ones. The self-test turns
  // this off, so that small inputs reach the wide kernels.
  bool narrows_tiles = true;

  cudaStream_t stream() const { return stream_; }
  // Uploads have a separate stream, so that they overlap the kernels of other threads.
  cudaStream_t upload_stream() const { return host_ ? stream_ : upload_stream_; }
  const std::optional<Host>& host() const { return host_; }
  cudaMemPool_t pool() const { return pool_; }  // Null if there is a host.
  PinnedPool& pinned() const { return *pinned_; }

  void synchronize() { SPCLI_CUDA(cudaStreamSynchronize(stream_)); }

 private:
  void create_streams_and_pool();
  void release();

  int index_;
  bool has_bf16_ = false;
  int multiprocessors_ = 0;
  std::string name_;
  std::optional<Host> host_;
  cudaStream_t stream_ = nullptr;
  cudaStream_t upload_stream_ = nullptr;
  cudaMemPool_t pool_ = nullptr;
  std::shared_ptr<PinnedPool> pinned_;
};

// A moment on a device's stream, for timing it without making it wait.
class Event {
 public:
  explicit Event(Device& device);

  // Waits until the device has got this far.
  double milliseconds_since(const Event& earlier) const;

 private:
  std::shared_ptr<std::remove_pointer_t<cudaEvent_t>> event_;
};

}  // namespace spcli::cuda
