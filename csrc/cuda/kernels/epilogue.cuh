#pragma once

#include "common/epilogue.hpp"
#include "cuda/kernels/tiles.cuh"
#include "cuda/strided.hpp"

namespace spcli::cuda {

__device__ inline uint32_t pack_pair_as(Precision precision, float first, float second) {
  return precision == Precision::kFp16 ? pack_pair<Precision::kFp16>(first, second)
                                       : pack_pair<Precision::kBf16>(first, second);
}

// Any epilogue, on one value.
struct ValueEpilogue {
  __device__ void finish(int64_t row, int64_t c, float value) const {
    const int64_t at = row * steps.channels + c;
    if (steps.bias) value += steps.bias[c];
    if (steps.after_bias) steps.after_bias[at] = canonical(value);
    if (steps.scale) value = fmaf(value, steps.scale[c], steps.shift[c]);
    if (steps.after_norm) steps.after_norm[at] = canonical(value);
    if (steps.residual) value += steps.residual[at];
    if (steps.after_residual) steps.after_residual[at] = canonical(value);
    with_functor(steps.activation, [&](auto functor) { value = functor.forward(value); });
    value = canonical(value);
    if (steps.output) steps.output[at] = value;
    if (rounded) static_cast<uint16_t*>(rounded)[at] = pack_pair_as(rounded_to, value, 0);
  }

  Epilogue steps;
  void* rounded;
  Precision rounded_to;
};

// An optional array. One comparison detects both its absence and the row -1. Testing the pointer
// instead would make the compiler clone the loop.
template <class T>
struct OptionalRows {
  OptionalRows(const void* given)
      : data(static_cast<T*>(const_cast<void*>(given))), first_row(given ? 0 : INT32_MAX) {}

  __device__ bool has(int row) const { return row >= first_row; }

  T* data;
  int first_row;
};

// The epilogues that a convolution runs itself, on four channels at a time. The others run in a
// separate kernel, since each extra case here would lengthen every convolution.
struct FusedEpilogue {
  LayerTerms terms;
  OptionalRows<const float4> residual;
  OptionalRows<float4> values;
  OptionalRows<uint2> rounded;
  Precision rounded_to;
  float floor;     // Zero for a ReLU, and else minus infinity.
  unsigned quads;  // The output channels, in fours.
  unsigned channels;
};

// The bias, scale and shift. Zeros and ones stand in for absent terms, which changes at most the
// sign of a zero.
__device__ inline float4 terms_of(const FusedEpilogue& steps, unsigned channel) {
  const LayerTerms& terms = steps.terms;
  const auto read = [&](const Strided& values, float absent) {
    return values.data && channel < steps.channels ? values.at(channel) : absent;
  };
  const float bias = read(terms.bias, 0), gain = read(terms.gain, 1),
              centre = read(terms.centre, 0);
  if (!terms.variance.data) return {bias, gain, centre, 0};
  const NormChannel norm(gain, centre, read(terms.mean, 0), read(terms.variance, 1), terms.eps,
                         terms.rounds_as_torch);
  return {bias, norm.scale, norm.shift, 0};
}

// Each lane keeps four channels, and the warp passes down a group's rows. `row` is the lane's own.
template <class Sums>
__device__ void finish_rows(const FusedEpilogue& steps, const TileTerms<Sums::kColumns>& tile_terms,
                            const typename Sums::Stored& sums, unsigned group, int row) {
  constexpr unsigned kQuads = Sums::kColumns / 4, kRowsAtOnce = kWarpLanes / kQuads;
  const unsigned lane = lane_index(), own = lane % kQuads, quad = blockIdx.y * kQuads + own;
  const bool works = lane < kQuads * kRowsAtOnce && quad < steps.quads;
  const float4 terms[] = {tile_terms[0][own], tile_terms[1][own], tile_terms[2][own],
                          tile_terms[3][own]};
  float4 residual{};
  const auto finish = [&](float sum, float4 term, float residual) {
    const float value = fmaf(sum + term.x, term.y, term.z) + residual;
    return canonical(at_least(value, steps.floor));
  };
  const Precision low = Sums::kPrecision == Precision::kFp32 ? steps.rounded_to : Sums::kPrecision;
#pragma unroll 1
  for (unsigned first = 0; first < kGroupRows; first += kRowsAtOnce) {
    const unsigned slot = first + lane / kQuads % kRowsAtOnce;
    const int target = __shfl_sync(kWholeWarp, row, group * kGroupRows + slot) | (works ? 0 : -1);
    const unsigned at = target * steps.quads + quad;
    if (steps.residual.has(target)) residual = steps.residual.data[at];
    const float4 sum = Sums::load(sums, slot, own);
    const float4 value{finish(sum.x, terms[0], residual.x), finish(sum.y, terms[1], residual.y),
                       finish(sum.z, terms[2], residual.z), finish(sum.w, terms[3], residual.w)};
    if (steps.values.has(target)) steps.values.data[at] = value;
    if (steps.rounded.has(target)) {
      steps.rounded.data[at] = {pack_pair_as(low, value.x, value.y),
                                pack_pair_as(low, value.z, value.w)};
    }
  }
}

}  // namespace spcli::cuda
