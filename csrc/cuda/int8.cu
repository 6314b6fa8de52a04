#include <numeric>

#include "cuda/int8.hpp"
#include "cuda/kernels/int8_epilogue.cuh"

namespace spcli::cuda {

Matrix quantize(Device& device, const Matrix& values, float factor) {
  const int64_t channels = values.channels, width = words_for(channels);
  const Matrix words(device, values.rows, width);
  const float* from = values.data();
  uint32_t* to = reinterpret_cast<uint32_t*>(words.data());
  for_each(device, words.rows * width, [=] __device__(int64_t i) {
    to[i] = to_codes(load_quad(from + i / width * channels, i % width, channels), factor);
  });
  return words;
}

Matrix dequantize(Device& device, const Matrix& words, int64_t channels, float step) {
  require(channels >= 0 && words.channels == words_for(channels), "the words hold other channels");
  const Matrix values(device, words.rows, channels);
  const int8_t* from = reinterpret_cast<const int8_t*>(words.data());
  const int64_t width = words.channels * kCodesInWord;
  float* to = values.data();
  for_each(device, values.rows * channels, [=] __device__(int64_t i) {
    to[i] = canonical(from_code(from[i / channels * width + i % channels], step));
  });
  return values;
}

Matrix concatenate_codes(Device& device, const std::vector<Matrix>& parts,
                         const std::vector<int64_t>& channels) {
  require(!parts.empty() && parts.size() == channels.size(), "each part has its channels");
  for (size_t i = 0; i < parts.size(); ++i) {
    require(channels[i] > 0, "a part needs a channel");
    require_shape(parts[i], parts[0].rows, words_for(channels[i]));
  }
  const int64_t total = std::accumulate(channels.begin(), channels.end(), int64_t{0});
  const Matrix result(device, parts[0].rows, words_for(total));
  const int64_t width = result.channels * kCodesInWord;
  int8_t* to = reinterpret_cast<int8_t*>(result.data());
  int64_t first = 0;
  for (size_t index = 0; index < parts.size(); ++index) {
    const int8_t* from = reinterpret_cast<const int8_t*>(parts[index].data());
    const int64_t part_width = parts[index].channels * kCodesInWord, copied = channels[index];
    const int64_t written = index + 1 < parts.size() ? copied : width - first;  // With the padding.
    for_each(device, result.rows * written, [=] __device__(int64_t i) {
      const int64_t row = i / written, c = i % written;
      to[row * width + first + c] = c < copied ? from[row * part_width + c] : 0;
    });
    first += copied;
  }
  return result;
}

}  // namespace spcli::cuda
