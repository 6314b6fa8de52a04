// A word of four codes stands in for one float, and a dot product for a multiply-add. The file
// that includes this, inside its own namespace, gives:
//   kName, splat(), panel_vectors(), kBlockRows
//   Vector, of int32_t: where sums change type inside the loop, GCC spills them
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

#ifdef SPCLI_SHORT_SUMS
#include "cpu/kernels/int8_short_sums.inl"
constexpr const ShortSums* kShort = &kShortSums;
#else
constexpr const ShortSums* kShort = nullptr;
#endif

}  // namespace

extern const Int8Products kProducts{
    kName, kLanes, panel_vectors, nonnegative::accumulate, either_sign::accumulate, kShort};
