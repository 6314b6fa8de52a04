// The bf16 kernels on plain arithmetic that follows Intel's manual, to test their indexing.
#include <cmath>
#include <cstring>

#include "cpu/kernels/kernels.hpp"

namespace spcli::cpu {
namespace {

using Lanes = float __attribute__((vector_size(64)));

float high(float word) { return from_bits(to_bits(word) & 0xffff0000); }
float low(float word) { return from_bits(to_bits(word) << 16); }

}  // namespace

namespace plain_dots {

using Vector = Lanes;

#include "cpu/kernels/wide_blocks.inl"

static Vector splat(float word) {
  Vector result;
  for (int lane = 0; lane < 16; ++lane) result[lane] = word;
  return result;
}

static Vector fused_multiply_add(Vector a, Vector b, Vector sums) {
  for (int i = 0; i < 16; ++i) {
    sums[i] = std::fma(low(a[i]), low(b[i]), std::fma(high(a[i]), high(b[i]), sums[i]));
  }
  return sums;
}

#include "cpu/kernels/bf16_dots.inl"

}  // namespace plain_dots

namespace plain_amx {

using Vector = Lanes;

static thread_local float tiles[8][16][16];

static void _tile_release() { std::memset(tiles, 0xff, sizeof tiles); }
static void _tile_loadconfig(const void*) { _tile_release(); }
static void _tile_zero(int tile) { std::memset(tiles[tile], 0, sizeof tiles[tile]); }

static void _tile_loadd(int tile, const float* from, int64_t step) {
  for (int row = 0; row < 16; ++row) std::memcpy(tiles[tile][row], from + row * step / 4, 64);
}

static void _tile_stored(int tile, float* to, int64_t step) {
  for (int row = 0; row < 16; ++row) std::memcpy(to + row * step / 4, tiles[tile][row], 64);
}

static void _tile_dpbf16ps(int to, int left, int right) {
  for (int m = 0; m < 16; ++m) {
    for (int n = 0; n < 16; ++n) {
      float lows = 0, highs = 0;
      for (int k = 0; k < 16; ++k) {
        lows += low(tiles[left][m][k]) * low(tiles[right][k][n]);
        highs += high(tiles[left][m][k]) * high(tiles[right][k][n]);
      }
      tiles[to][m][n] += lows + highs;
    }
  }
}

#include "cpu/kernels/bf16_amx.inl"

}  // namespace plain_amx
}  // namespace spcli::cpu
