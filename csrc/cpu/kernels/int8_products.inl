// A word of four codes stands in for one float, and a dot product for a multiply-add. The file
// that includes this, inside its own namespace, gives:
//   kName, Vector, splat(), panel_vectors(), kBlockRows
//   add_dots<Signed>(inputs, weights, sums), where `Signed` says that an input may be negative

namespace {

#include "cpu/kernels/vectors.inl"

namespace nonnegative {
constexpr auto fused_multiply_add = add_dots<false>;
#include "cpu/kernels/accumulate.inl"
}  // namespace nonnegative

namespace either_sign {
constexpr auto fused_multiply_add = add_dots<true>;
#include "cpu/kernels/accumulate.inl"
}  // namespace either_sign

}  // namespace

extern const Int8Products kProducts{kName, kLanes, panel_vectors, nonnegative::accumulate,
                                    either_sign::accumulate};
