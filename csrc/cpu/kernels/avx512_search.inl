// The merge of pair_search.inl, for eight rows at a time. Sixteen of the input's keys are held in
// two registers, in which every lane makes its own binary search.

typedef uint64_t Keys __attribute__((vector_size(64), aligned(8), may_alias));

static Keys& keys_at(const uint64_t* first) { return *(Keys*)first; }
static __mmask8 is_below(Keys a, Keys b) { return _mm512_cmplt_epu64_mask((__m512i)a, (__m512i)b); }
static Keys compress(__mmask8 kept, Keys values) {
  return (Keys)_mm512_maskz_compress_epi64(kept, (__m512i)values);
}

// The rows that have a neighbour inside the box.
template <int Length>
struct Queries {
  static constexpr int kRowShift = 32, kPresentShift = 48;

  explicit Queries(const OffsetRun& run) {
    Keys rows = Keys{0, 1, 2, 3, 4, 5, 6, 7} << kRowShift;
    for (int64_t first = 0; first < run.rows; first += 8, rows += uint64_t{8} << kRowShift) {
      __m512i tagged = (__m512i)rows;
      __mmask8 asking = 0;
      for (int t = 0; t < Length; ++t) {
        const __mmask8 present = reinterpret_cast<const uint8_t*>(run.present[t])[first / 8];
        tagged = _mm512_mask_or_epi64(tagged, present, tagged, present_bit(t));
        asking |= present;
      }
      keys_at(wanted + count) = compress(asking, keys_at(run.first_keys + first) + run.step);
      keys_at(tags + count) = compress(asking, (Keys)tagged);
      count += __builtin_popcount(asking);
    }
    keys_at(wanted + count) = keys_at(tags + count) = Keys{};
  }

  static __m512i present_bit(int t) { return _mm512_set1_epi64(int64_t{1} << (kPresentShift + t)); }

  int64_t count = 0;
  uint64_t wanted[kTileRows + 16];  // The run's first key, which may be negative outside the box.
  uint64_t tags[kTileRows + 16];    // The row and its present bits, with room for the input row.
};

template <int Length>
static void search_run(const OffsetRun& run, FoundPairs* found) {
  const Queries<Length> queries(run);
  const auto in_order = [](auto wanted) { return wanted >> 63 ? 0 : wanted; };
  const Keys end_key = Keys{} + (uint64_t{1} << 63);
  const uint64_t* const keys = run.keys;
  int64_t counts[Length] = {}, cursor = 0;
  for (int64_t next = 0; next < queries.count;) {
    const uint64_t first = in_order(queries.wanted[next]);
    if (__builtin_expect(keys[cursor + 15] < first, false)) {
      int64_t leap = 16;
      for (; cursor + leap < run.size && keys[cursor + leap] < first; leap *= 2) cursor += leap;
      while (leap /= 2)
        cursor += cursor + leap < run.size && keys[cursor + leap] < first ? leap : 0;
    }
    cursor +=
        __builtin_popcount(_mm512_kunpackb(is_below(keys_at(keys + cursor + 8), Keys{} + first),
                                           is_below(keys_at(keys + cursor), Keys{} + first)));
    const __m512i low = (__m512i)keys_at(keys + cursor), high = (__m512i)keys_at(keys + cursor + 8);
    const auto key_in = [&](Keys place) {
      return (Keys)_mm512_permutex2var_epi64(low, (__m512i)place, high);
    };
    // The rows are done up to the first one that wants a key beyond the sixteen.
    const Keys wanted = keys_at(queries.wanted + next), tags = keys_at(queries.tags + next);
    const Keys last = wanted + (Length - 1);
    const unsigned beyond = is_below(Keys{} + keys[cursor + 15], last < end_key ? last : end_key);
    const __mmask8 done = (beyond - 1) & ~beyond;
    next += __builtin_ctz(beyond | 0x100);

    Keys place{};
    const Keys sought = in_order(wanted);
#pragma GCC unroll 4
    for (int half = 8; half > 0; half /= 2) {
      place = key_in(place + (half - 1)) < sought ? place + half : place;
    }
#pragma GCC unroll 3
    for (int t = 0; t < Length; ++t) {
      const __mmask8 hit =
          _mm512_mask_cmpeq_epi64_mask(done, (__m512i)key_in(place), (__m512i)(wanted + t));
      const __mmask8 kept = _mm512_mask_test_epi64_mask(hit, (__m512i)tags, queries.present_bit(t));
      const Keys pairs = compress(kept, tags + place + cursor);
      _mm256_storeu_si256((__m256i*)(found[t].sources + counts[t]),
                          _mm512_maskz_cvtepi64_epi32(0xff, (__m512i)pairs));
      _mm_storeu_si128((__m128i*)(found[t].targets + counts[t]),
                       _mm512_maskz_cvtepi64_epi16(0xff, (__m512i)(pairs >> queries.kRowShift)));
      counts[t] += __builtin_popcount(kept);
      place =
          (Keys)_mm512_mask_add_epi64((__m512i)place, hit, (__m512i)place, _mm512_set1_epi64(1));
    }
  }
  for (int t = 0; t < Length; ++t) found[t].count = counts[t];
}
