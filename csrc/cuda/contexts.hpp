// The driver's current context. The runtime can only make a GPU current by creating a context on
// it, and reports GPU 0 where a thread has none, so it cannot put back what it found.
#pragma once

#include <dlfcn.h>

namespace spcli::cuda {

// The runtime has loaded the driver by the time that these are called.
template <class Argument>
auto driver_function(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  return reinterpret_cast<int (*)(Argument)>(driver ? dlsym(driver, name) : nullptr);
}

// Null if the thread has none.
inline void* current_context() {
  static const auto get = driver_function<void**>("cuCtxGetCurrent");
  void* context = nullptr;
  if (get) get(&context);
  return context;
}

inline void set_current_context(void* context) {
  static const auto set = driver_function<void*>("cuCtxSetCurrent");
  if (set) set(context);
}

}  // namespace spcli::cuda
