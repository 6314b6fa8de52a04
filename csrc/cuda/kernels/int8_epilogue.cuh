// int8's epilogue. A quad is four channels: one word of codes, or four floats.
#pragma once

#include "common/int8.hpp"
#include "cuda/int8.hpp"
#include "cuda/kernels/tiles.cuh"

namespace spcli::cuda {

__device__ inline uint32_t to_codes(float4 values, float factor) {
  const auto byte = [&](float value) -> uint32_t { return uint8_t(to_code(value, factor)); };
  return byte(values.x) | byte(values.y) << 8 | byte(values.z) << 16 | byte(values.w) << 24;
}

__device__ inline float4 from_codes(uint32_t word, float step) {
  const auto value = [&](int i) { return from_code(int8_t(word >> 8 * i), step); };
  return {value(0), value(1), value(2), value(3)};
}

// Rows of floats have no padding, so a quad of them may be misaligned, or cut short by their end.
__device__ inline float4 load_quad(const float* row, int quad, int channels) {
  const auto value = [&](int i) { return 4 * quad + i < channels ? row[4 * quad + i] : 0.0f; };
  return {value(0), value(1), value(2), value(3)};
}

__device__ inline void store_quad(float* row, int quad, int channels, float4 values) {
  const auto store = [&](int i, float value) {
    if (4 * quad + i < channels) row[4 * quad + i] = canonical(value);
  };
  store(0, values.x), store(1, values.y), store(2, values.z), store(3, values.w);
}

__device__ inline float4 load_residual(const Int8Epilogue& steps, int row, int quad) {
  const Int8Rows& residual = steps.residual;
  if (!residual.data) return {};  // Adding 0 changes at most a zero's sign, which is not stored.
  const float* from = residual.data + row * residual.stride;
  if (residual.scale == 0) return load_quad(from, quad, steps.channels);
  return from_codes(reinterpret_cast<const uint32_t*>(from)[quad], residual.scale);
}

__device__ inline void store_result(const Int8Epilogue& steps, int row, int quad, float4 values) {
  const Int8Rows& output = steps.output;
  float* to = output.data + row * output.stride;
  if (output.scale == 0) return store_quad(to, quad, steps.channels, values);
  reinterpret_cast<uint32_t*>(to)[quad] = to_codes(values, output.scale);
}

// The multiplier, bias, scale and shift. Those of the padding are zeros, and so are its codes.
__device__ inline float4 terms_of(const Int8Epilogue& steps, int channel) {
  if (channel >= steps.channels) return {};
  const auto term = [&](int index) { return steps.terms[index * steps.channels + channel]; };
  return {term(0), term(1), term(2), term(3)};
}

// Each lane keeps one quad, and the warp passes down a group's rows. `row` is the lane's own.
template <class Sums>
__device__ void finish_rows(const Int8Epilogue& steps, const TileTerms<Sums::kColumns>& tile_terms,
                            const typename Sums::Stored& sums, unsigned group, int row) {
  constexpr unsigned kQuads = Sums::kColumns / 4, kRowsAtOnce = kWarpLanes / kQuads;
  const unsigned lane = lane_index(), own = lane % kQuads, quad = blockIdx.y * kQuads + own;
  const bool works = lane < kQuads * kRowsAtOnce && quad < words_for(steps.channels);
  const float4 terms[] = {tile_terms[0][own], tile_terms[1][own], tile_terms[2][own],
                          tile_terms[3][own]};
  const auto finish = [&](int32_t sum, float4 term, float residual) {
    return rescaled(sum, term.x, term.y, term.z, term.w, residual, steps.floor);
  };
#pragma unroll 1
  for (unsigned first = 0; first < kGroupRows; first += kRowsAtOnce) {
    const unsigned slot = first + lane / kQuads % kRowsAtOnce;
    const int target = __shfl_sync(kWholeWarp, row, group * kGroupRows + slot);
    if (!works || target < 0) continue;
    const float4 residual = load_residual(steps, target, quad);
    const int4 sum = Sums::load(sums, slot, own);
    const float4 values{finish(sum.x, terms[0], residual.x), finish(sum.y, terms[1], residual.y),
                        finish(sum.z, terms[2], residual.z), finish(sum.w, terms[3], residual.w)};
    store_result(steps, target, quad, values);
  }
}

}  // namespace spcli::cuda
