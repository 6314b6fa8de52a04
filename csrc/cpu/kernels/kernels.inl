// One source for every instruction set. The file that includes it, inside its own namespace, gives:
//   kName, Vector, splat(), fused_multiply_add(), panel_vectors()
//   kBlockRows[n - 1]: the rows held in registers for a panel of n vectors
//   optionally SPCLI_SKIP_ZEROS, with nonzero_lanes() and kSkippingRows, which is like kBlockRows
//   optionally SPCLI_MASKED_LANES, with load_first() and store_first()
//   optionally SPCLI_CODE_LANES, with load_codes() and store_nearest_codes()
//   optionally SPCLI_VECTOR_SEARCH, with search_run<Length>()

namespace {

#include "cpu/kernels/vectors.inl"
// The files below use the one above.
#include "cpu/kernels/accumulate.inl"
#include "cpu/kernels/gradients.inl"
#include "cpu/kernels/outer_products.inl"
#include "cpu/kernels/pair_search.inl"
#include "cpu/kernels/pointwise.inl"
// These use outer_products.inl and pointwise.inl.
#include "cpu/kernels/depthwise.inl"
#include "cpu/kernels/int8_rows.inl"
#include "cpu/kernels/pooling.inl"
constexpr GradientKernels kGradients{add_outer_products, add_channel_products, sum_block,
                                     activation_gradient, norm_gradient};
constexpr Int8RowKernels kInt8Rows{quantize_rows, epilogue_int8};
#ifdef SPCLI_SKIP_ZEROS
#include "cpu/kernels/skip_zeros.inl"
constexpr const ZeroSkipping* kSkipping = &kZeroSkipping;
#else
constexpr const ZeroSkipping* kSkipping = nullptr;
#endif

}  // namespace

extern const Kernels kKernels{
    kName,     kLanes,       panel_vectors, accumulate, accumulate_depthwise,
    kSkipping, run_epilogue, softmax,       round_all,  kGradients,
    kInt8Rows, kPools,       kSearch};
