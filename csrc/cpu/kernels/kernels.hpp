// What each instruction set provides. Plain data only: an inline function here would be compiled
// with every set's flags, and the linker could keep a copy that this processor cannot run.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/epilogue.hpp"
#include "common/gradients.hpp"
#include "common/int8.hpp"
#include "common/reducer.hpp"

namespace spcli::cpu {

// One thread takes a whole tile of output rows, so each row has one writer.
constexpr int64_t kTileRows = 512;

// The pairs that end in one tile of output rows, grouped by kernel offset.
struct TilePairs {
  const uint32_t* offset_starts;  // One more than there are kernel offsets.
  const uint32_t* sources;        // Input rows.
  const uint16_t* targets;        // Output rows, counted from the tile's first.
};

// Kernel offsets whose neighbours have consecutive keys, which are searched for together.
struct OffsetRun {
  static constexpr int kLongest = 3;
  static constexpr int kLookahead = 16;  // How far a search may read past the last key.

  const uint64_t* keys;  // The input's.
  int64_t size;
  const uint64_t* first_keys;  // Plus `step`, the first key that each row of the tile wants.
  uint64_t step;
  int64_t rows;
  int length;
  // For each kernel offset, a bit for each row whose neighbour lies inside the input's box.
  uint64_t present[kLongest][kTileRows / 64];
};

// The pairs of one kernel offset of a run. There is room for a vector past the last.
struct FoundPairs {
  int64_t count;
  uint32_t sources[kTileRows + 8];
  uint16_t targets[kTileRows + 8];
};

// Memory to prefetch. Kernels fetch it in steps, so that the wait overlaps their sums.
struct Lookahead {
  static constexpr int kStep = 512;  // In bytes.

  struct Span {
    uintptr_t next;
    uintptr_t end;
  } spans[3];
  int left = 0;                  // The spans that are not done. The last comes first.
  int64_t interval = INT64_MAX;  // The multiply-adds between two steps.
  int64_t products = 0;          // The multiply-adds since the last step.
};

struct TileProduct {
  TilePairs pairs;
  const uint32_t* offset_ends;
  int64_t volume;
  const float* input;
  int64_t in_channels;
  const float* weights;  // [offset][panel][input channel][the panel's output channels]
  int64_t width;         // Output channels, padded to whole vectors.
  float* sums;           // [tile row][width], added to.
  Lookahead* ahead;
};

// One bit for each channel of a group, set if the channel is not zero.
using Mask = uint64_t;
constexpr int64_t kMaskChannels = 64;

struct NonzeroMasks {
  Mask* data;  // [group of channels][row]
  int64_t rows;
};

struct ZeroSkipping {
  int (*panel_vectors)(int64_t remaining);
  const int* block_rows;  // [n - 1]: the pairs that skip together in a panel of n vectors.
  void (*find_nonzero)(const float* input, int64_t rows, int64_t channels, NonzeroMasks masks);
  void (*accumulate)(const TileProduct& product, NonzeroMasks masks);
};

constexpr int64_t kSliceInputs = 80;  // The most input channels of one task: five cache lines.

// Where the rows of one kernel offset's pairs start, within one block of rows.
struct BlockPairs {
  int64_t count = 0;
  const float* inputs[kSumBlockRows];
  const float* gradients[kSumBlockRows];
};

// The operands of a weight gradient, for at most one slice of input channels.
struct OuterProducts {
  const BlockPairs& pairs;
  const BlockPairs& next;  // The block to prefetch.
  int64_t in_channels;
  int64_t width;
  double* totals;  // [input channel][width], added to.
};

struct GradientKernels {
  void (*add_outer_products)(const OuterProducts& products);
  // For a depthwise layer: adds each channel's sum of input * gradient to its total.
  void (*add_channel_products)(const BlockPairs& pairs, int64_t channels, double* totals);
  void (*sum_block)(const float* a, const float* b, const float* centres, int64_t rows,
                    int64_t channels, float* sums);
  void (*activation)(Activation activation, const float* values, const float* gradient,
                     float* result, int64_t count);
  void (*norm)(NormTerms terms, const float* input, const float* gradient, float* result,
               int64_t rows, int64_t channels);
};

// Finding a tile's pairs. Cells count from the corner of the input's box.
struct SearchKernels {
  // cells[row] = (keys[row] >> shift & mask) * scale + start
  void (*unpack_cells)(const uint64_t* keys, int64_t rows, int shift, uint64_t mask, int64_t scale,
                       int64_t start, int64_t* cells);
  // Adds cells[row] << shift to each key, and sets `extremes` to the least and greatest cell.
  void (*add_cells)(const int64_t* cells, int64_t rows, int shift, uint64_t* keys,
                    int64_t* extremes);
  // Sets a bit for each row whose cell + step runs from 0 to `span`.
  void (*mask_rows)(const int64_t* cells, int64_t rows, int64_t step, uint64_t span,
                    uint64_t* mask);
  void (*search_run)(const OffsetRun& run, FoundPairs* found);
};

struct PoolTile {
  Reduction reduction;
  TilePairs pairs;
  int64_t count;  // Of the pairs.
  int64_t first_row;
  int64_t rows;
  int64_t channels;
  void* scratch;  // A double for each row and channel, with the channels padded to whole vectors.
};

// Each writes the tile's rows of its last argument.
struct PoolKernels {
  void (*reduce)(const PoolTile& tile, const float* input, float* output);
  void (*take_notes)(const PoolTile& tile, const float* input, int32_t* notes);
  // For a tile of the reversed map.
  void (*gradient)(const PoolTile& tile, const float* input, const int32_t* notes,
                   const float* gradient, float* result);
};

struct Int8RowKernels {
  void (*quantize)(const float* values, Int8Rows output, int64_t rows, int64_t channels);
  // As Kernels::run_epilogue, from sums that are 32-bit integers.
  void (*run_epilogue)(const Int8Epilogue& epilogue, const float* sums, int64_t width,
                       int64_t first_row, int64_t rows);
};

struct Kernels {
  const char* name;
  int lanes;
  // How many vectors of output channels the next panel takes, of those that remain.
  int (*panel_vectors)(int64_t remaining);
  void (*accumulate)(const TileProduct& product);
  // Its weights are [offset][width], and its inputs are padded to that width.
  void (*accumulate_depthwise)(const TileProduct& product);
  const ZeroSkipping* skipping;  // Null where skipping has not been measured to be faster.
  // `values` starts at the output's row `first_row`, and its rows are `width` apart.
  void (*run_epilogue)(const Epilogue& epilogue, const float* values, int64_t width,
                       int64_t first_row, int64_t rows);
  void (*softmax)(const float* input, float* output, int64_t rows, int64_t channels);
  void (*round)(const float* input, float* output, int64_t count, Precision precision);
  GradientKernels gradients;
  Int8RowKernels int8;
  PoolKernels pool;
  SearchKernels search;
};

// The bf16 kernels, for sixteen lanes. Inputs and weights are words of two channels, held as
// floats.
struct Bf16Kernels {
  const char* name;
  int64_t word_step;  // A row's words are padded to a multiple of this.
  int64_t most_words;
  int (*panel_vectors)(int64_t remaining);
  void (*to_words)(const float* values, int64_t rows, int64_t channels, int64_t width,
                   float* words);
  void (*accumulate)(const TileProduct& product);
};

// Sums in 16 bits: a faster path for rows of small, non-negative codes.
struct ShortSums {
  int words, width;  // Inputs and sums must be multiples of these.
  void (*find_small_rows)(const float* words, int64_t rows, int64_t stride, bool* is_small);
  void (*accumulate)(const TileProduct& product, const bool* is_small);
};

// Inputs and weights are words of four codes, and sums are 32-bit integers, all held as floats.
struct Int8Products {
  const char* name;
  int lanes;
  int (*panel_vectors)(int64_t remaining);
  void (*accumulate)(const TileProduct& product);  // For inputs of which none is negative.
  void (*accumulate_signed)(const TileProduct& product);
  const ShortSums* short_sums;  // May be null.
};

namespace int8_vnni {
extern const Int8Products kProducts;
}
namespace int8_avx2 {
extern const Int8Products kProducts;
}
namespace int8_neon {
extern const Int8Products kProducts;
}
namespace int8_portable {
extern const Int8Products kProducts;
}
namespace bf16_amx {
extern const Bf16Kernels kKernels;
}
namespace bf16_dots {
extern const Bf16Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}
namespace portable {
extern const Kernels kKernels;
}

}  // namespace spcli::cpu
