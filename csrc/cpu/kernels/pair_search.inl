// The loops of the search for pairs. Data-dependent choices go into masks, not into branches or
// store addresses, for which many virtual machines stall every later load.

constexpr int64_t kWord = 64;

void unpack_cells(const uint64_t* keys, int64_t rows, int shift, uint64_t mask, int64_t scale,
                  int64_t start, int64_t* __restrict cells) {
  for (int64_t row = 0; row < rows; ++row) cells[row] = (keys[row] >> shift & mask) * scale + start;
}

void add_cells(const int64_t* cells, int64_t rows, int shift, uint64_t* __restrict keys,
               int64_t* extremes) {
  int64_t least = INT64_MAX, greatest = INT64_MIN;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t cell = cells[row];
    keys[row] += static_cast<uint64_t>(cell) << shift;
    least = cell < least ? cell : least;
    greatest = cell > greatest ? cell : greatest;
  }
  extremes[0] = least;
  extremes[1] = greatest;
}

void mask_rows(const int64_t* cells, int64_t rows, int64_t step, uint64_t span, uint64_t* mask) {
  for (; rows > 0; rows -= kWord, cells += kWord) {
    uint64_t word = 0;
    for (int64_t row = 0, count = rows < kWord ? rows : kWord; row < count; ++row) {
      word |= uint64_t{static_cast<uint64_t>(cells[row] + step) <= span} << row;
    }
    *mask++ = word;
  }
}

#ifndef SPCLI_VECTOR_SEARCH
// The first key at or after `next` that is not below `wanted`.
inline const uint64_t* seek(const uint64_t* next, const uint64_t* end, uint64_t wanted) {
  for (int round = 0; round < 8; ++round, next += 4) {
    if (__builtin_expect(next[3] >= wanted, true)) {
      return next + (int64_t{next[0] < wanted} + (next[1] < wanted) + (next[2] < wanted));
    }
  }
  return next + first_not_below(next, end - next, wanted);
}

// The kernel offsets of a run share one cursor. Where one of them leaves the box, it may hit a site
// of another column, which `present` then masks.
template <int Length>
void search_run(const OffsetRun& run, FoundPairs* found) {
  const uint64_t *keys = run.keys, *end = keys + run.size, *cursor = keys, step = run.step;
  int64_t counts[Length] = {};
  for (int64_t first = 0; first < run.rows; first += kWord) {
    uint64_t asking = 0, hits[Length] = {};
    uint32_t candidates[Length][kWord];
    for (int t = 0; t < Length; ++t) asking |= run.present[t][first / kWord];
    for (; asking != 0; asking &= asking - 1) {
      const int64_t row = __builtin_ctzll(asking);
      const uint64_t wanted = run.first_keys[first + row] + step;
      cursor = seek(cursor, end, wanted >> 63 ? 0 : wanted);
      int64_t source = cursor - keys;
      for (int t = 0; t < Length; ++t) {
        const uint64_t hit = keys[source] == wanted + t;
        candidates[t][row] = source;
        hits[t] |= -hit & asking & -asking;
        source += hit;
      }
    }
    for (int t = 0; t < Length; ++t) {
      for (uint64_t left = hits[t] & run.present[t][first / kWord]; left != 0; left &= left - 1) {
        const int64_t row = __builtin_ctzll(left);
        found[t].sources[counts[t]] = candidates[t][row];
        found[t].targets[counts[t]++] = first + row;
      }
    }
  }
  for (int t = 0; t < Length; ++t) found[t].count = counts[t];
}

#endif

void search_any_run(const OffsetRun& run, FoundPairs* found) {
  (run.length == 3 ? search_run<3> : run.length == 2 ? search_run<2> : search_run<1>)(run, found);
}

constexpr SearchKernels kSearch{unpack_cells, add_cells, mask_rows, search_any_run};
