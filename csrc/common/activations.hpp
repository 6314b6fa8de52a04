// Each activation is one functor, which every core and instruction set compiles:
//   forward(x)
//   backward(value, gradient), where `value` is the output if reads_output(), and else the input
//   kTakesVectors: whether forward() is cheap, and also takes the CPU's vectors
#pragma once

#include "common/numerics.hpp"

namespace spcli {

enum class ActivationKind { kIdentity, kRelu, kLeakyRelu, kClamp, kSigmoid, kSilu, kGelu };

struct Activation {
  ActivationKind kind = ActivationKind::kIdentity;
  float settings[2] = {};
};

struct ActivationName {
  const char* name;
  ActivationKind kind;
  size_t settings;
};

constexpr ActivationName kActivationNames[] = {
    {"relu", ActivationKind::kRelu, 0},   {"leaky_relu", ActivationKind::kLeakyRelu, 1},
    {"clamp", ActivationKind::kClamp, 2}, {"sigmoid", ActivationKind::kSigmoid, 0},
    {"silu", ActivationKind::kSilu, 0},   {"gelu", ActivationKind::kGelu, 0}};

namespace {  // Internal linkage, for the reason given in numerics.hpp.

struct Identity {
  static constexpr bool kTakesVectors = true;
  bool reads_output() const { return true; }

  template <class T>
  SPCLI_ANYWHERE T forward(T x) const {
    return x;
  }
  SPCLI_ANYWHERE float backward(float, float gradient) const { return gradient; }
};

struct Relu {
  static constexpr bool kTakesVectors = true;
  bool reads_output() const { return true; }

  template <class T>
  SPCLI_ANYWHERE T forward(T x) const {
    return x < T{} ? T{} : x;
  }
  SPCLI_ANYWHERE float backward(float y, float gradient) const { return y <= 0 ? 0.0f : gradient; }
};

struct LeakyRelu {
  float slope;

  static constexpr bool kTakesVectors = true;
  bool reads_output() const { return slope >= 0; }  // Else the output loses the sign.

  template <class T>
  SPCLI_ANYWHERE T forward(T x) const {
    return x < T{} ? x * slope : x;
  }
  SPCLI_ANYWHERE float backward(float value, float gradient) const {
    return value > 0 ? gradient : gradient * slope;
  }
};

struct Clamp {
  float low;
  float high;

  static constexpr bool kTakesVectors = true;
  bool reads_output() const { return false; }

  template <class T>
  SPCLI_ANYWHERE T forward(T x) const {
    const T least = T{} + low, most = T{} + high;
    const T raised = x < least ? least : x;
    return raised > most ? most : raised;
  }
  SPCLI_ANYWHERE float backward(float x, float gradient) const {
    return ((x >= low) & (x <= high)) ? gradient : 0.0f;
  }
};

struct Sigmoid {
  static constexpr bool kTakesVectors = false;
  bool reads_output() const { return true; }

  SPCLI_ANYWHERE float forward(float x) const {
    const float small = exp_nonpositive(-fabsf(x));
    return (x < 0 ? small : 1.0f) / (1.0f + small);
  }
  SPCLI_ANYWHERE float backward(float y, float gradient) const {
    return gradient * ((1.0f - y) * y);
  }
};

struct Silu {
  static constexpr bool kTakesVectors = false;
  bool reads_output() const { return false; }

  SPCLI_ANYWHERE float forward(float x) const { return x * Sigmoid().forward(x); }
  SPCLI_ANYWHERE float backward(float x, float gradient) const {
    return gradient * (Sigmoid().forward(x) * fmaf(x, Sigmoid().forward(-x), 1.0f));
  }
};

// x * P(x), where P is the normal distribution function. The tail P(-|x|) is computed as a product,
// and not as 1 + erf, which would cancel.
struct Gelu {
  static constexpr bool kTakesVectors = false;
  bool reads_output() const { return false; }

  SPCLI_ANYWHERE float forward(float x) const {
    const Tail tail(x);
    return x < 0 ? x * tail.ratio * tail.bell : x * fmaf(-tail.ratio, tail.bell, 1.0f);
  }
  SPCLI_ANYWHERE float backward(float x, float gradient) const {
    constexpr float kPeakDensity = 0.398942280f;
    const Tail tail(x);
    const float slope = fmaf(-kPeakDensity, fabsf(x), tail.ratio) * tail.bell;
    return gradient * (x < 0 ? slope : 1.0f - slope);
  }

 private:
  // P(-|x|) = ratio * bell, where bell = exp(-x^2 / 2).
  struct Tail {
    SPCLI_ANYWHERE explicit Tail(float x) {
      const float a = fabsf(x) > 14.5f ? 14.5f : fabsf(x);  // From there on the bell is zero.
      const float square = a * a, lost = fmaf(a, a, -square);
      const float rough = exp_nonpositive(-0.5f * square);
      bell = fmaf(-0.5f * lost, rough, rough);
      // A minimax fit on [0, 14.6], within 1.4e-8 of the ratio.
      float above = fmaf(0.00409301929f, a, 0.0404918864f);
      above = fmaf(fmaf(fmaf(above, a, 0.182838842f), a, 0.437795907f), a, 0.5f);
      float below = fmaf(fmaf(0.0102595566f, a, 0.101504624f), a, 0.468417466f);
      below = fmaf(fmaf(fmaf(below, a, 1.20091486f), a, 1.6734767f), a, 1.0f);
      ratio = above / below;
    }

    float ratio;
    float bell;
  };
};

}  // namespace

// Calls visit(functor). The build fails if this switch misses a kind.
template <class Visit>
SPCLI_ANYWHERE static inline void with_functor(const Activation& activation, const Visit& visit) {
  switch (activation.kind) {
    case ActivationKind::kIdentity:
      return visit(Identity{});
    case ActivationKind::kRelu:
      return visit(Relu{});
    case ActivationKind::kLeakyRelu:
      return visit(LeakyRelu{activation.settings[0]});
    case ActivationKind::kClamp:
      return visit(Clamp{activation.settings[0], activation.settings[1]});
    case ActivationKind::kSigmoid:
      return visit(Sigmoid{});
    case ActivationKind::kSilu:
      return visit(Silu{});
    case ActivationKind::kGelu:
      return visit(Gelu{});
  }
}

}  // namespace spcli
