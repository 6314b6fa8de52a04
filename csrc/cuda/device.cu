#include "cuda/device.hpp"

namespace spcli::cuda {
namespace {

constexpr int kLeastCapability = 75;

__global__ void nothing() {}

std::string describe_driver() {
  int driver = 0;  // It stays zero without one.
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return "no NVIDIA driver is installed";
  }
  return "the NVIDIA driver is too old: it supports CUDA " + version_text(driver) +
         ", and spcli was built with " + version_text(CUDART_VERSION);
}

}  // namespace

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Else the next library to ask would take it for its own.
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorUnsupportedPtxVersion:
      throw DeviceError(describe_driver());
    case cudaErrorNoDevice:
      throw DeviceError("the driver finds no GPU");
    case cudaErrorMemoryAllocation:
      throw DeviceError("the GPU has no memory left");
    case cudaErrorNoKernelImageForDevice:
      throw DeviceError("spcli was not built for this GPU's architecture");
    default:
      const std::string text = call;
      throw DeviceError(text.substr(0, text.find('(')) + " failed: " + cudaGetErrorString(status));
  }
}

int device_count() {
  int count = 0;
  SPCLI_CUDA(cudaGetDeviceCount(&count));
  return count;
}

Device::Device(int index, std::optional<uintptr_t> stream)
    : index_(index),
      stream_(reinterpret_cast<cudaStream_t>(stream.value_or(0))),
      owns_stream_(!stream) {
  if (const int count = device_count(); index >= count) {
    throw DeviceError("the driver finds only " + std::to_string(count) +
                      (count == 1 ? " GPU" : " GPUs"));
  }
  cudaDeviceProp properties;
  SPCLI_CUDA(cudaGetDeviceProperties(&properties, index));
  name_ = properties.name;
  capability_ = 10 * properties.major + properties.minor;
  if (capability_ < kLeastCapability) {
    throw DeviceError("the " + name_ + " has the architecture sm_" + std::to_string(capability_) +
                      ", and spcli needs sm_75 or later");
  }
  if (!properties.memoryPoolsSupported) {
    throw DeviceError("the " + name_ + " has no stream-ordered memory pools under this driver");
  }
  const Current current(*this);
  try {
    cudaFuncAttributes attributes;  // Fails here, rather than in mid-run, if no code fits.
    SPCLI_CUDA(cudaFuncGetAttributes(&attributes, nothing));
    if (owns_stream_) SPCLI_CUDA(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    cudaMemPoolProps pool{};
    pool.allocType = cudaMemAllocationTypePinned;
    pool.location.type = cudaMemLocationTypeDevice;
    pool.location.id = index;
    SPCLI_CUDA(cudaMemPoolCreate(&pool_, &pool));
    // By default every synchronization hands the free memory back to the driver.
    uint64_t keep = UINT64_MAX;
    SPCLI_CUDA(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &keep));
  } catch (...) {
    release();
    throw;
  }
}

Device::~Device() { release(); }

// A destructor cannot report. A fault that matters is sticky, and the next call meets it.
void Device::release() {
  if (owns_stream_ && stream_) cudaStreamDestroy(stream_);
  if (pool_) cudaMemPoolDestroy(pool_);
}

std::shared_ptr<void> Device::allocate(size_t bytes) {
  if (bytes == 0) return nullptr;
  void* data = nullptr;
  SPCLI_CUDA(cudaMallocFromPoolAsync(&data, bytes, pool_, stream_));
  return {data, [device = shared_from_this()](void* block) {
            // Python may drop a buffer on any thread, where another GPU may be current.
            int before = device->index_;
            cudaGetDevice(&before);
            if (before != device->index_) cudaSetDevice(device->index_);
            cudaFreeAsync(block, device->stream_);
            if (before != device->index_) cudaSetDevice(before);
          }};
}

void Device::copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (bytes == 0) return;
  SPCLI_CUDA(cudaMemcpyAsync(to, from, bytes, kind, stream_));
  // From pageable memory the call returns once the bytes are staged, so only reading back waits.
  if (kind == cudaMemcpyDeviceToHost) synchronize();
}

void Device::synchronize() { SPCLI_CUDA(cudaStreamSynchronize(stream_)); }

Device::Current::Current(const Device& device) {
  SPCLI_CUDA(cudaGetDevice(&before_));
  SPCLI_CUDA(cudaSetDevice(device.index_));
  if (before_ == device.index_) before_ = -1;
}

Device::Current::~Current() {
  if (before_ >= 0) cudaSetDevice(before_);
}

}  // namespace spcli::cuda
