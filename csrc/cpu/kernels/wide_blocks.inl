// Block sizes for 32 vector registers: at most 24 sums, beside the weights and the inputs.
constexpr int kBlockRows[] = {8, 8, 8, 6};
// Fewer rows have more zeros in common, but load more weights for each multiply-add.
[[maybe_unused]] constexpr int kSkippingRows[] = {8, 4, 3, 2, 2, 2, 2, 2};

// Five or six vectors split evenly, since a narrow last panel would wait on its loads.
static int panel_vectors(int64_t remaining) {
  return remaining <= 4 ? remaining : remaining <= 6 ? 3 : 4;
}
