// Memory, and the machine's faults. EMULATOR_FAULT names one to act out.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

namespace {

std::map<const char*, size_t, std::greater<>> allocations;
size_t allocated = 0;

bool has_fault(const std::string& name) {
  const char* chosen = std::getenv("EMULATOR_FAULT");
  return chosen && name == chosen;
}

bool is_on_device(const void* data, size_t bytes) {
  const char* start = static_cast<const char*>(data);
  const auto found = allocations.lower_bound(start);
  return found != allocations.end() && start + bytes <= found->first + found->second;
}

}  // namespace

void emulator::require_on_device(const void* data, size_t bytes) {
  if (bytes == 0 || is_on_device(data, bytes)) return;
  std::fputs("emulator: these bytes are not on the device\n", stderr);
  std::abort();
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = has_fault("no driver") ? 0 : has_fault("old driver") ? 12020 : CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (has_fault("no driver") || has_fault("old driver")) return cudaErrorInsufficientDriver;
  *count = 1;
  return has_fault("no gpu") ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  const int capability = has_fault("sm_61") ? 61 : has_fault("sm_75") ? 75 : 90;
  *properties = {"emulator", capability / 10, capability % 10, 1};
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) {
  return has_fault("no code") ? cudaErrorNoKernelImageForDevice : cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** data, size_t bytes, cudaMemPool_t, cudaStream_t) {
  if (has_fault("little memory") && allocated + bytes > 1 << 20) return cudaErrorMemoryAllocation;
  if (posix_memalign(data, 256, bytes) != 0) return cudaErrorMemoryAllocation;
  // NaN as a float. As an index it is far out of range, where all ones would pass for "absent".
  for (size_t at = 0; at < bytes; ++at)
    static_cast<unsigned char*>(*data)[at] = at % 2 ? 0x7f : 0xff;
  allocated += allocations[static_cast<char*>(*data)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t) {
  allocated -= allocations.extract(static_cast<char*>(data)).mapped();
  std::free(data);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  emulator::require_on_device(kind == cudaMemcpyHostToDevice ? to : from, bytes);
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  emulator::require_on_device(to, bytes);
  std::memset(to, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
  return has_fault("kernel fails") ? cudaErrorLaunchFailure : cudaSuccess;
}
