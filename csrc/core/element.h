// What happens to one element. V and Math are as in core/activations.h.
#pragma once

#include "core/coefficients.h"

namespace bn {

template <class V>
struct ElementCoefficients {
  V center, scale, shift, slope, offset, gain;
};

template <class Math, class V>
struct Element {
  using T = typename Math::Scalar;
  using All = Formulas<Math, V>;

  static BN_INLINE V normalize(V deviation, const ElementCoefficients<V>& k) {
    return Math::mul_add(deviation, k.scale, k.shift);
  }

  static BN_INLINE V grad_input(V gradient, V deviation, const ElementCoefficients<V>& k) {
    // The slope is 0 under running statistics, and 0 * deviation would be NaN for infinite input.
    const V correction = k.slope == T(0) ? k.offset : Math::mul_add(deviation, k.slope, k.offset);
    return (gradient + correction) * k.gain;
  }

  static BN_INLINE V activate(Activation activation, V z, T negative_slope) {
    switch (activation) {
#define BN_CASE(Name, text, kind) \
  case Activation::k##Name:       \
    return All::Name::value(z, negative_slope);
      BN_ACTIVATIONS(BN_CASE)
#undef BN_CASE
      case Activation::kNone:
        break;
    }
    return z;
  }

  // The gradient with respect to z, from that with respect to activate(z).
  static BN_INLINE V deactivate(Activation activation, V z, T negative_slope, V gradient) {
    switch (activation) {
#define BN_CASE(Name, text, kind) \
  case Activation::k##Name:       \
    return All::Name::gradient(z, negative_slope, gradient);
      BN_ACTIVATIONS(BN_CASE)
#undef BN_CASE
      case Activation::kNone:
        break;
    }
    return gradient;
  }

  // What is normalized, from the input.
  static BN_INLINE V prepare(Activation activation, V input) {
    return activation == Activation::kReluFirst ? All::Relu::value(input, 0) : input;
  }

  // The gradient with respect to the input, from that with respect to prepare(input).
  static BN_INLINE V unprepare(Activation activation, V input, V gradient) {
    if (activation != Activation::kReluFirst) return gradient;
    return All::Relu::gradient(input, 0, gradient);
  }
};

}  // namespace bn
