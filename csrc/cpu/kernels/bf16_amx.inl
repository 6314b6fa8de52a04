// A kernel offset's input rows are gathered 32 at a time and multiplied by 32 output channels, as
// two by two tiles. Each product is then added to its output row. Tiles 0 to 3 are products, 4 and
// 5 are inputs, and 6 and 7 are weights.
namespace {

#include "cpu/kernels/bf16_words.inl"
#include "cpu/kernels/vectors.inl"

constexpr int64_t kEdge = 16;  // A tile's rows, and the words in each.
constexpr int64_t kMostWords = 512;

struct alignas(64) TileConfig {
  uint8_t palette_and_reserved[16];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
constexpr TileConfig kConfig{
    {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

// Compilers do not know which memory the tile instructions touch.
inline void expose(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

void multiply(const float* rows, int64_t words, bool tall, const float* weights, int64_t width,
              bool wide, float (*products)[2 * kEdge]) {
  const int64_t row_step = 4 * words, weight_step = 4 * width, step = sizeof products[0];
  expose(rows);
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int64_t word = 0; word < words; word += kEdge) {
    _tile_loadd(4, rows + word, row_step);
    _tile_loadd(6, weights + word * width, weight_step);
    _tile_dpbf16ps(0, 4, 6);
    if (wide) {
      _tile_loadd(7, weights + word * width + kEdge, weight_step);
      _tile_dpbf16ps(1, 4, 7);
    }
    if (tall) {
      _tile_loadd(5, rows + kEdge * words + word, row_step);
      _tile_dpbf16ps(2, 5, 6);
      if (wide) _tile_dpbf16ps(3, 5, 7);
    }
  }
  _tile_stored(0, products[0], step);
  if (wide) _tile_stored(1, products[0] + kEdge, step);
  if (tall) _tile_stored(2, products[kEdge], step);
  if (tall && wide) _tile_stored(3, products[kEdge] + kEdge, step);
  expose(products);
}

void accumulate(const TileProduct& product) {
  const TilePairs& pairs = product.pairs;
  const int64_t words = product.in_channels, width = product.width;
  alignas(64) float rows[2 * kEdge * kMostWords], products[2 * kEdge][2 * kEdge];
  __builtin_memset(rows, 0, 2 * kEdge * words * sizeof(float));
  expose(&kConfig);
  _tile_loadconfig(&kConfig);
  for (int64_t offset = 0; offset < product.volume; ++offset) {
    const float* weights = product.weights + offset * words * width;
    for (int64_t first = pairs.offset_starts[offset], end = product.offset_ends[offset];
         first < end; first += 2 * kEdge) {
      const int64_t count = end - first < 2 * kEdge ? end - first : 2 * kEdge;
      for (int64_t row = 0; row < count; ++row) {
        const float* from = product.input + pairs.sources[first + row] * words;
        for (int64_t word = 0; word < words; word += kLanes) {
          store(rows + row * words + word, load(from + word));
          asm("");  // Else the loop becomes a call to memmove.
        }
      }
      for (int64_t out = 0; out < width; out += 2 * kEdge) {
        const bool wide = out + kEdge < width;
        multiply(rows, words, count > kEdge, weights + out, width, wide, products);
        for (int64_t row = 0; row < count; ++row) {
          float* sums = product.sums + pairs.targets[first + row] * width + out;
          store(sums, load(sums) + load(products[row]));
          if (wide) store(sums + kEdge, load(sums + kEdge) + load(products[row] + kEdge));
        }
      }
    }
  }
  _tile_release();
}

int one_panel(int64_t remaining) { return remaining; }

}  // namespace

extern const Bf16Kernels kKernels{"AMX", kEdge, kMostWords, one_panel, to_words, accumulate};
