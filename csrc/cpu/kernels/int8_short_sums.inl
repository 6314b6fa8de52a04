// AVX2 spends half of its multiplications on widening sums to 32 bits. Where a row's codes are
// small enough that no weights can overflow 16 bits, four words are summed before each widening.

constexpr int kRunWords = 4, kShortRows = 4;
constexpr int kMostCodesInLane = INT16_MAX / 127;

// A lane of 16 bits gets the first two codes of each word of a run, or the last two.
void find_small_rows(const float* words, int64_t rows, int64_t stride, bool* is_small) {
  for (int64_t row = 0; row < rows; ++row) {
    __m128i most = _mm_setzero_si128();
    for (int64_t word = 0; word < stride; word += kRunWords, words += kRunWords) {
      __m128i lanes = _mm_maddubs_epi16(_mm_castps_si128(_mm_loadu_ps(words)), _mm_set1_epi8(1));
      lanes = _mm_add_epi16(lanes, _mm_srli_si128(lanes, 8));
      most = _mm_max_epi16(most, _mm_add_epi16(lanes, _mm_srli_si128(lanes, 4)));
    }
    is_small[row] = !_mm_movemask_epi8(_mm_cmpgt_epi16(most, _mm_set1_epi16(kMostCodesInLane)));
  }
}

// A panel of two vectors, for a whole number of blocks.
[[gnu::noinline]] void add_short_sums(const nonnegative::Panel panel, const uint32_t* sources,
                                      const uint16_t* targets, int64_t count) {
  using Shorts = int16_t __attribute__((vector_size(32)));
  for (int64_t first = 0; first < count; first += kShortRows) {
    const float* inputs[kShortRows];
    float* rows[kShortRows];
    for (int r = 0; r < kShortRows; ++r) {
      inputs[r] = panel.input + sources[first + r] * panel.in_channels;
      rows[r] = panel.sums + targets[first + r] * panel.width;
    }
    const float* weights = panel.weights;
    for (int64_t run = 0; run < panel.in_channels; run += kRunWords) {
      Shorts sums[kShortRows][2] = {};
#pragma GCC unroll 4
      for (int word = 0; word < kRunWords; ++word, weights += 2 * kLanes) {
        const __m256i weight[] = {(__m256i)load(weights), (__m256i)load(weights + kLanes)};
#pragma GCC unroll 4
        for (int r = 0; r < kShortRows; ++r) {
          const __m256i value = (__m256i)splat(inputs[r][run + word]);
#pragma GCC unroll 2
          for (int v = 0; v < 2; ++v) {
            sums[r][v] += (Shorts)_mm256_maddubs_epi16(value, weight[v]);
            asm("" : "+x"(sums[r][v]));  // Or the compiler reorders the sum, and spills.
          }
        }
      }
#pragma GCC unroll 4
      for (int r = 0; r < kShortRows; ++r) {
#pragma GCC unroll 2
        for (int v = 0; v < 2; ++v) {
          const auto wide = (Vector)_mm256_madd_epi16((__m256i)sums[r][v], _mm256_set1_epi16(1));
          store(rows[r] + v * kLanes, load(rows[r] + v * kLanes) + wide);
        }
      }
    }
  }
}

// Integer sums are the same in any order, so each kernel offset's small rows go first, and then the
// others.
void accumulate_by_size(const TileProduct& product, const bool* is_small) {
  constexpr uint32_t kAtOnce = 96;
  uint32_t sources[kAtOnce];
  uint16_t targets[kAtOnce];
  const TilePairs& pairs = product.pairs;
  for (int64_t offset = 0; offset < product.volume; ++offset) {
    const float* weights = product.weights + offset * product.in_channels * product.width;
    for (uint32_t next = pairs.offset_starts[offset], end = product.offset_ends[offset];
         next < end;) {
      const uint32_t count = end - next < kAtOnce ? end - next : kAtOnce;
      uint32_t small = 0, large = count;
      for (; small < large; ++next) {
        sources[small] = sources[large - 1] = pairs.sources[next];
        targets[small] = targets[large - 1] = pairs.targets[next];
        const bool goes_first = is_small[pairs.sources[next]];
        small += goes_first;
        large -= !goes_first;
      }
      small -= small % kShortRows;
      for (int64_t column = 0; column < product.width; column += 2 * kLanes) {
        const nonnegative::Panel panel{
            product.input,         product.in_channels, weights + column * product.in_channels,
            product.sums + column, product.width,       product.ahead};
        add_short_sums(panel, sources, targets, small);
        nonnegative::add_blocks<2>(panel, sources + small, targets + small, count - small);
      }
    }
  }
}

constexpr ShortSums kShortSums{kRunWords, 2 * kLanes, find_small_rows, accumulate_by_size};
