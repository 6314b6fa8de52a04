#pragma once

#include <cstdint>
#include <stdexcept>

namespace spcli {

// A fault in the caller's data, and not in spcli. The message is shown to users.
struct InputError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// An operation would make more sites than its caller has room for.
struct SiteLimitError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Checks a precondition that the Python side must meet.
inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

template <class Matrix>
void require_shape(const Matrix& matrix, int64_t rows, int64_t channels) {
  require(matrix.rows == rows && matrix.channels == channels, "an operand has the wrong shape");
}

}  // namespace spcli
