#include "cuda/contexts.hpp"
#include "cuda/device.hpp"
#include "cuda/pinned.hpp"

namespace spcli::cuda {
namespace {

constexpr int kLeastCapability = 75;
constexpr int kLeastCapabilityForBf16 = 80;

__global__ void nothing() {}

std::string describe_driver() {
  int driver = 0;  // Stays zero if no driver is installed.
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return "no NVIDIA driver is installed";
  }
  return "the NVIDIA driver is too old: it supports CUDA " + version_text(driver) +
         ", and spcli was built with " + version_text(CUDART_VERSION);
}

}  // namespace

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, which another library would take for its own.
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorUnsupportedPtxVersion:
      throw DeviceError(describe_driver());
    case cudaErrorNoDevice:
      throw DeviceError("the driver finds no GPU");
    case cudaErrorMemoryAllocation:
      throw DeviceError("the GPU has no memory left");
    case cudaErrorNoKernelImageForDevice:
      throw DeviceError(
          "spcli was not built for this GPU's architecture: install it again on this machine, or "
          "with CUDAARCHS=all");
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

CurrentGpu::CurrentGpu(int index) : before_(current_context()) { cudaSetDevice(index); }

CurrentGpu::~CurrentGpu() { set_current_context(before_); }

cudaError_t wait_for_stream(cudaStream_t waiter, cudaStream_t awaited) {
  if (waiter == awaited) return cudaSuccess;
  cudaEvent_t event;
  cudaError_t status = cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  if (status != cudaSuccess) return status;
  status = cudaEventRecord(event, awaited);
  if (status == cudaSuccess) status = cudaStreamWaitEvent(waiter, event, 0);
  cudaEventDestroy(event);  // The driver keeps it until it has been waited for.
  return status;
}

Device::Device(int index, std::optional<Host> host)
    : index_(index), host_(std::move(host)), pinned_(std::make_shared<PinnedPool>(index)) {
  if (const int count = device_count(); index >= count) {
    throw DeviceError("the driver finds only " + std::to_string(count) +
                      (count == 1 ? " GPU" : " GPUs"));
  }
  cudaDeviceProp properties;
  SPCLI_CUDA(cudaGetDeviceProperties(&properties, index));
  name_ = properties.name;
  const int capability = 10 * properties.major + properties.minor;
  multiprocessors_ = properties.multiProcessorCount;
  if (capability < kLeastCapability) {
    throw DeviceError("the " + name_ + " has the architecture sm_" + std::to_string(capability) +
                      ", and spcli needs sm_75 or later");
  }
  int has_pools = 0;
  SPCLI_CUDA(cudaDeviceGetAttribute(&has_pools, cudaDevAttrMemoryPoolsSupported, index));
  if (!host_ && !has_pools) {
    throw DeviceError("the " + name_ + " has no stream-ordered memory pools under this driver");
  }
  const CurrentGpu current(index);
  try {
    SPCLI_CUDA(cudaSetDevice(index));  // Again, since CurrentGpu does not report.
    cudaFuncAttributes attributes;     // Fails here, rather than in mid-run, if no code fits.
    SPCLI_CUDA(cudaFuncGetAttributes(&attributes, nothing));
    has_bf16_ = attributes.ptxVersion >= kLeastCapabilityForBf16;
    if (host_) {
      stream_ = reinterpret_cast<cudaStream_t>(host_->stream);
    } else {
      create_streams_and_pool();
    }
  } catch (...) {
    release();
    throw;
  }
}

void Device::create_streams_and_pool() {
  SPCLI_CUDA(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  SPCLI_CUDA(cudaStreamCreateWithFlags(&upload_stream_, cudaStreamNonBlocking));
  cudaMemPoolProps pool{};
  pool.allocType = cudaMemAllocationTypePinned;
  pool.location.type = cudaMemLocationTypeDevice;
  pool.location.id = index_;
  SPCLI_CUDA(cudaMemPoolCreate(&pool_, &pool));
  // By default every synchronization hands the free memory back to the driver.
  uint64_t keep = UINT64_MAX;
  SPCLI_CUDA(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &keep));
  // An upload that took memory which kernels still use would have to wait for them.
  int allowed = 0;
  SPCLI_CUDA(cudaMemPoolSetAttribute(pool_, cudaMemPoolReuseAllowInternalDependencies, &allowed));
}

void Device::require_bf16() const {
  if (has_bf16_) return;
  throw DeviceError("there are no bf16 tensor cores on the " + name_ +
                    ": they need a GPU and a build for sm_80 or later");
}

Device::~Device() { release(); }

void Device::release() {
  if (host_) return;
  const CurrentGpu current(index_);
  if (stream_) cudaStreamDestroy(stream_);
  if (upload_stream_) cudaStreamDestroy(upload_stream_);
  if (pool_) cudaMemPoolDestroy(pool_);
}

Event::Event(Device& device) {
  cudaEvent_t event;
  SPCLI_CUDA(cudaEventCreateWithFlags(&event, cudaEventDefault));
  event_ = {event, [index = device.index()](cudaEvent_t made) {
              const CurrentGpu current(index);
              cudaEventDestroy(made);
            }};
  SPCLI_CUDA(cudaEventRecord(event, device.stream()));
}

double Event::milliseconds_since(const Event& earlier) const {
  float milliseconds = 0;
  SPCLI_CUDA(cudaEventSynchronize(event_.get()));
  SPCLI_CUDA(cudaEventElapsedTime(&milliseconds, earlier.event_.get(), event_.get()));
  return milliseconds;
}

}  // namespace spcli::cuda
