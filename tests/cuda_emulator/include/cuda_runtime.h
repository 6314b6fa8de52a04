// The part of CUDA that the core uses, on the host. It is for tests alone.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>
#include <utility>

#define CUDART_VERSION 13000
#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)

enum cudaError_t {
  cudaSuccess,
  cudaErrorMemoryAllocation,
  cudaErrorInvalidConfiguration,
  cudaErrorInsufficientDriver,
  cudaErrorNoDevice,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorLaunchFailure,
  cudaErrorNotReady,
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum {
  cudaEventDefault,
  cudaEventDisableTiming,
  cudaStreamNonBlocking,
  cudaMemAllocationTypePinned,
  cudaMemLocationTypeDevice,
  cudaDevAttrMemoryPoolsSupported,
  cudaMemPoolReuseAllowInternalDependencies,
  cudaMemPoolAttrReleaseThreshold
};
using cudaStream_t = struct Stream*;
using cudaEvent_t = struct Event*;
using cudaMemPool_t = struct Pool*;

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) int4 {
  int32_t x, y, z, w;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct cudaDeviceProp {
  const char* name;
  int major, minor, multiProcessorCount;
};
struct cudaFuncAttributes {
  int ptxVersion;
};
struct cudaMemPoolProps {
  int allocType;
  struct {
    int type, id;
  } location;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*kernel)());
cudaError_t cudaMallocFromPoolAsync(void** data, size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream);
cudaError_t cudaFreeAsync(void* data, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceSynchronize();
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, int flags);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, int flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int flags);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaMallocHost(void** data, size_t bytes);
cudaError_t cudaFreeHost(void* data);
inline const char* cudaGetErrorString(cudaError_t) { return "an emulated failure"; }
inline cudaError_t cudaDeviceGetAttribute(int* value, int, int) { return *value = 1, cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaMemPoolCreate(cudaMemPool_t*, const cudaMemPoolProps*) {
  return cudaSuccess;
}
inline cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, int, void*) { return cudaSuccess; }
inline cudaError_t cudaMemPoolDestroy(cudaMemPool_t) { return cudaSuccess; }

namespace emulator {

// Runs each block in turn, with a fiber for each thread. A thread runs until it must wait.
cudaError_t run_grid(dim3 blocks, dim3 threads, const std::function<void()>& thread);

// The block's memory under this name, filled with NaN when the block starts.
void* shared_memory(const void* name, size_t bytes);

// Waits for the whole warp, and then shows each lane what all have offered.
constexpr size_t kOfferBytes = 32;
using Offers = unsigned char[32][kOfferBytes];
const Offers& exchange(const void* offer, size_t bytes);

template <class T>
T offer_of(const Offers& offers, int lane) {
  T value;
  std::memcpy(&value, offers[lane], sizeof value);
  return value;
}

// A copy to shared memory lands only once its thread has waited for its group.
void start_copy(void* to, const uint4& value);
void close_copies();
void wait_for_copies(size_t pending);

// Appends a line to the file that EMULATOR_LOG names, if any: the call, and the streams' numbers.
void log(const char* call, cudaStream_t stream, cudaStream_t other = nullptr);

// Logs a launch, once earlier uploads have arrived. The first launch of each kernel also appends
// its address in this library to the file that EMULATOR_KERNELS names, if any.
void start_kernel(cudaStream_t stream, const void* kernel = nullptr);

// Ends the process unless the bytes lie inside one allocation of the device.
void require_on_device(const void* data, size_t bytes);

}  // namespace emulator

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "arguments are copied as bytes");
  emulator::start_kernel(config->stream, reinterpret_cast<const void*>(kernel));
  return emulator::run_grid(config->gridDim, config->blockDim, [&] { kernel(arguments...); });
}

void __syncthreads();

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  return emulator::offer_of<T>(emulator::exchange(&value, sizeof value),
                               threadIdx.x % 32 ^ distance);
}

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return emulator::offer_of<T>(emulator::exchange(&value, sizeof value), lane % 32);
}

inline void __syncwarp() { __shfl_sync(0, 0, 0); }

inline unsigned __ballot_sync(unsigned, bool vote) {
  const emulator::Offers& votes = emulator::exchange(&vote, sizeof vote);
  unsigned mask = 0;
  for (int lane = 0; lane < 32; ++lane) mask |= unsigned{votes[lane][0]} << lane;
  return mask;
}

inline int __popc(unsigned value) { return __builtin_popcount(value); }

// Fibers change only where a thread waits, so nothing comes between the read and the write.
template <class T>
T atomicAdd(T* at, T value) {
  return std::exchange(*at, *at + value);
}
template <class T>
void atomicOr(T* at, T value) {
  *at |= value;
}
template <class T>
void atomicMin(T* at, T value) {
  *at = std::min(*at, value);
}
template <class T>
void atomicMax(T* at, T value) {
  *at = std::max(*at, value);
}
