// One source for every instruction set. The file that includes it, inside its own namespace, gives:
//   kName, Vector, splat(), fused_multiply_add(), panel_vectors()
//   kBlockRows[n - 1]: the rows held in registers for a panel of n vectors
//   optionally SPCLI_SKIP_ZEROS, with nonzero_lanes()

namespace {

constexpr int kLanes = sizeof(Vector) / sizeof(float);

inline Vector load(const float* from) {
  Vector value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

inline void store(float* to, Vector value) { __builtin_memcpy(to, &value, sizeof value); }

#include "cpu/kernels/accumulate.inl"
#include "cpu/kernels/gradients.inl"
#include "cpu/kernels/pointwise.inl"
#ifdef SPCLI_SKIP_ZEROS
#include "cpu/kernels/skip_zeros.inl"
constexpr const ZeroSkipping* kSkipping = &kZeroSkipping;
#else
constexpr const ZeroSkipping* kSkipping = nullptr;
#endif

}  // namespace

extern const Kernels kKernels{kName,  kLanes,  panel_vectors, accumulate, kSkipping,
                              finish, softmax, round_all,     kGradients};
