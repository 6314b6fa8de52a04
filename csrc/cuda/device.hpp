#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "common/error.hpp"

namespace spcli::cuda {

// The GPU or its driver is at fault. The message is shown to users.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throws a DeviceError that says what went wrong, in a user's words where there are any.
void check(cudaError_t status, const char* call);
#define SPCLI_CUDA(call) ::spcli::cuda::check(call, #call)

int device_count();

inline std::string version_text(int encoded) {
  return std::to_string(encoded / 1000) + "." + std::to_string(encoded % 1000 / 10);
}

// One GPU, with a memory pool of its own. All work is ordered on one stream: its own, or torch's.
class Device : public std::enable_shared_from_this<Device> {
 public:
  Device(int index, std::optional<uintptr_t> stream);
  ~Device();
  Device(const Device&) = delete;

  int index() const { return index_; }
  const std::string& name() const { return name_; }
  int capability() const { return capability_; }  // 90 for sm_90.
  cudaStream_t stream() const { return stream_; }

  // Uninitialized. Freeing is ordered on the stream too, so it need not wait for any kernel.
  std::shared_ptr<void> allocate(size_t bytes);
  void copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind);
  void synchronize();

  // Makes this the thread's GPU for a while, and gives torch's or the caller's back.
  class Current {
   public:
    explicit Current(const Device& device);
    ~Current();

   private:
    int before_;
  };

 private:
  void release();

  int index_;
  int capability_ = 0;
  std::string name_;
  cudaStream_t stream_;
  bool owns_stream_;
  cudaMemPool_t pool_ = nullptr;
};

}  // namespace spcli::cuda
