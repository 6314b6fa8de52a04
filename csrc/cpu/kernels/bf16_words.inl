// The first of two channels goes in the high half, which a dot product adds first.
void to_words(const float* values, int64_t rows, int64_t channels, int64_t width,
              float* __restrict words) {
  const auto half = [](float value) { return to_bits(round_to_bf16(value)) >> 16; };
  if (channels == 2 * width) {  // Without padding, all the rows are one loop.
    channels *= rows;
    width *= rows;
    rows = 1;
  }
  for (int64_t row = 0; row < rows; ++row, values += channels, words += width) {
    int64_t word = 0;
    for (; word < channels / 2; ++word) {
      words[word] = from_bits(half(values[2 * word]) << 16 | half(values[2 * word + 1]));
    }
    if (channels % 2) words[word++] = from_bits(half(values[channels - 1]) << 16);
    for (; word < width; ++word) words[word] = 0;
  }
}
