#pragma once

#include <cstdio>
#include <cstdlib>
#include <random>

#include "cpu/device.hpp"

namespace spcli::cpu::wide {
extern const Kernels kKernels;
}

inline int current_seed = 0;

#define CHECK(condition)                                                               \
  if (!(condition)) {                                                                  \
    std::printf("%s:%d: seed %d: %s\n", __FILE__, __LINE__, current_seed, #condition); \
    std::exit(1);                                                                      \
  }

class Random {
 public:
  explicit Random(int seed) : engine_(current_seed = seed) {}

  int64_t between(int64_t low, int64_t high) { return low + engine_() % (high - low + 1); }
  bool coin() { return between(0, 1); }
  float value() { return between(-(1 << 23), 1 << 23) * 0x1p-22f; }

  std::vector<float> values(size_t count) {
    std::vector<float> made(count);
    for (float& each : made) each = value();
    return made;
  }

 private:
  std::mt19937_64 engine_;
};
