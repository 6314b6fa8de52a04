// Stands in for the core's file of this name.
#pragma once

namespace emulator {
extern thread_local void* context;  // Null, or else the GPU's number + 1.
}

namespace spcli::cuda {

inline void* current_context() { return emulator::context; }
inline void set_current_context(void* context) { emulator::context = context; }

}  // namespace spcli::cuda
