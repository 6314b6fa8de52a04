#pragma once

#include <cstdint>
#include <cstring>

namespace spcli {

// Expands the LZF stream of a compressed PCD. False unless it fills the output exactly.
inline bool expand_lzf(const uint8_t* input, size_t input_size, uint8_t* output,
                       size_t output_size) {
  size_t read = 0, written = 0;
  while (read < input_size) {
    const size_t control = input[read++];
    if (control < 32) {
      const size_t literals = control + 1;
      if (literals > input_size - read || literals > output_size - written) return false;
      std::memcpy(output + written, input + read, literals);
      read += literals;
      written += literals;
      continue;
    }
    size_t length = (control >> 5) + 2;
    const bool extended = control >> 5 == 7;
    if (input_size - read < 1u + extended) return false;
    if (extended) length += input[read++];
    const size_t distance = ((control & 31) << 8 | input[read++]) + 1;
    if (distance > written || length > output_size - written) return false;
    // The copy may overlap its own output, which is how runs are stored.
    for (; length > 0; --length, ++written) output[written] = output[written - distance];
  }
  return written == output_size;
}

}  // namespace spcli
