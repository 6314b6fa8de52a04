// Memory, streams, contexts and the machine's faults. EMULATOR_FAULT names a fault to act out.
// Work is done at once, so the order among streams shows only in the log. The exception is an
// upload, which reads the host's memory as late as it may.
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "cuda/contexts.hpp"

thread_local void* emulator::context = nullptr;

struct Event {
  cudaStream_t stream;
  std::chrono::steady_clock::time_point time;
};

namespace {

std::map<const char*, size_t, std::greater<>> allocations;
size_t allocated = 0;
std::mutex allocations_mutex;

struct Upload {
  void* to;
  const void* from;
  size_t bytes;
};
std::vector<Upload> uploads;
std::mutex uploads_mutex;

void finish_uploads() {
  const std::lock_guard lock(uploads_mutex);
  for (const Upload& upload : uploads) std::memcpy(upload.to, upload.from, upload.bytes);
  uploads.clear();
}

bool has_fault(const std::string& name) {
  const char* chosen = std::getenv("EMULATOR_FAULT");
  return chosen && name == chosen;
}

bool is_on_device(const void* data, size_t bytes) {
  if (std::getenv("EMULATOR_HOST_ALLOCATES")) return true;
  const std::lock_guard lock(allocations_mutex);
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
  *count = has_fault("gpu 0 is full") ? 2 : 1;
  return has_fault("no gpu") ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  const int capability = has_fault("sm_61") ? 61 : has_fault("sm_75") ? 75 : 90;
  *properties = {"emulator", capability / 10, capability % 10, 132};  // As many as an H100.
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*)()) {
  attributes->ptxVersion = has_fault("sm_75") ? 75 : 80;
  return has_fault("no code") ? cudaErrorNoKernelImageForDevice : cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** data, size_t bytes, cudaMemPool_t, cudaStream_t) {
  const std::lock_guard lock(allocations_mutex);
  if (has_fault("little memory") && allocated + bytes > 1 << 20) return cudaErrorMemoryAllocation;
  if (posix_memalign(data, 256, bytes) != 0) return cudaErrorMemoryAllocation;
  // NaN as a float. As an index it is far out of range, where all ones would pass for "absent".
  for (size_t at = 0; at < bytes; ++at)
    static_cast<unsigned char*>(*data)[at] = at % 2 ? 0x7f : 0xff;
  allocated += allocations[static_cast<char*>(*data)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t) {
  finish_uploads();
  const std::lock_guard lock(allocations_mutex);
  allocated -= allocations.extract(static_cast<char*>(data)).mapped();
  std::free(data);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  emulator::log(kind == cudaMemcpyHostToDevice ? "upload" : "download", stream);
  emulator::require_on_device(kind == cudaMemcpyHostToDevice ? to : from, bytes);
  // Torch's operations on the host would not wait for a late upload, as they do on a stream.
  if (kind == cudaMemcpyHostToDevice && !std::getenv("EMULATOR_HOST_ALLOCATES")) {
    const std::lock_guard lock(uploads_mutex);
    uploads.push_back({to, from, bytes});
  } else {
    finish_uploads();
    std::memcpy(to, from, bytes);
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  emulator::log("memset", stream);
  emulator::require_on_device(to, bytes);
  std::memset(to, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  emulator::log("synchronize", stream);
  finish_uploads();
  return has_fault("kernel fails") ? cudaErrorLaunchFailure : cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return cudaStreamSynchronize(nullptr); }

void emulator::log(const char* call, cudaStream_t stream, cudaStream_t other) {
  const char* path = std::getenv("EMULATOR_LOG");
  if (!path) return;
  std::FILE* file = std::fopen(path, "a");
  std::fprintf(file, "%s %zu %zu\n", call, size_t(stream), size_t(other));
  std::fclose(file);
}

void emulator::start_kernel(cudaStream_t stream, const void* kernel) {
  log("launch", stream);
  finish_uploads();
  static std::set<const void*> launched;
  const char* path = std::getenv("EMULATOR_KERNELS");
  const std::lock_guard lock(uploads_mutex);
  Dl_info library;
  if (!path || !launched.insert(kernel).second || !dladdr(kernel, &library)) return;
  std::FILE* file = std::fopen(path, "a");
  std::fprintf(file, "%zx\n", size_t(kernel) - size_t(library.dli_fbase));
  std::fclose(file);
}

cudaError_t cudaGetDevice(int* device) {
  *device = emulator::context ? size_t(emulator::context) - 1 : 0;
  return cudaSuccess;
}

// Since CUDA 12 this creates a context on the GPU.
cudaError_t cudaSetDevice(int device) {
  if (device == 0 && has_fault("gpu 0 is full")) {
    std::fputs("emulator: a context was created on GPU 0\n", stderr);
    std::abort();
  }
  emulator::context = reinterpret_cast<void*>(size_t(device) + 1);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, int) {
  static std::atomic<size_t> last{100};
  *stream = reinterpret_cast<cudaStream_t>(++last);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, int) {
  emulator::log("wait", stream, event->stream);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int) {
  return *event = new Event{}, cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t) {
  const std::lock_guard lock(uploads_mutex);
  return uploads.empty() ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t) { return finish_uploads(), cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {stream, std::chrono::steady_clock::now()};
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** data, size_t bytes) {
  emulator::log("pin", nullptr);
  if (has_fault("no pinning")) return cudaErrorMemoryAllocation;
  return (*data = std::malloc(bytes)) ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeHost(void* data) { return std::free(data), cudaSuccess; }
