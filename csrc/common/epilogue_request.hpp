#pragma once

#include <array>
#include <optional>

#include "common/epilogue.hpp"
#include "common/error.hpp"

namespace spcli {

// The precisions in which later layers read a result. A core may leave out the other forms.
struct Precisions {
  unsigned bits = bit(Precision::kFp32);

  static constexpr unsigned bit(Precision precision) { return 1u << static_cast<int>(precision); }
  bool has(Precision precision) const { return bits & bit(precision); }
};

// An epilogue as a caller states it, in a core's own matrices.
template <class Matrix>
struct BasicEpilogueRequest {
  // The three values that `keep` may ask for, and then the result.
  using Stages = std::array<std::optional<Matrix>, 4>;

  std::optional<Matrix> bias;
  std::optional<Matrix> scale;
  std::optional<Matrix> shift;
  std::optional<Matrix> residual;
  Activation activation;
  std::array<bool, 3> keep{};  // The values after the bias, the norm and the residual.
  Precisions read_as;

  // Checks the shapes, allocates the kept stages, and returns the pointers that kernels take.
  template <class Device>
  Epilogue prepare(const Matrix& result, Device& device, Stages& stages) const {
    require(scale.has_value() == shift.has_value(), "a norm has a scale and a shift");
    const auto read = [&](const std::optional<Matrix>& given, int64_t rows) -> const float* {
      if (!given) return nullptr;
      require_shape(*given, rows, result.channels);
      return given->data();
    };
    const auto kept = [&](int index) -> float* {
      if (!keep[index]) return nullptr;
      return stages[index].emplace(device, result.rows, result.channels).data();
    };
    stages.back() = result;
    return {read(bias, 1),  kept(0),    read(scale, 1),
            read(shift, 1), kept(1),    read(residual, result.rows),
            kept(2),        activation, result.values.data(),
            result.channels};
  }
};

}  // namespace spcli
