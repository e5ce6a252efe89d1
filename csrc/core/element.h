// What happens to one element. V is a scalar on the GPU and a vector on the CPU; Math supplies
// mul_add, exp and normal_cdf for it.
#pragma once

#include "core/coefficients.h"

namespace bn {

template <class V>
struct ElementCoefficients {
  V center, scale, shift, slope, offset;
};

template <class Math, class V>
struct Element {
  using T = typename Math::Scalar;

  static BN_INLINE V normalize(V deviation, const ElementCoefficients<V>& k) {
    return Math::mul_add(deviation, k.scale, k.shift);
  }

  static BN_INLINE V grad_input(V gradient, V deviation, const ElementCoefficients<V>& k) {
    // With fixed statistics the input has no say, even where it is infinite.
    const V correction = k.slope == T(0) ? k.offset : Math::mul_add(deviation, k.slope, k.offset);
    return (gradient + correction) * k.scale;
  }

  static BN_INLINE V sigmoid(V z) { return T(1) / (T(1) + Math::exp(-z)); }

  static BN_INLINE V activate(Activation activation, V z, T negative_slope) {
    switch (activation) {
      case Activation::kRelu:
        return z < T(0) ? V{} : z;
      case Activation::kLeakyRelu:
        return z > T(0) ? z : z * negative_slope;
      case Activation::kSilu:
        return z * sigmoid(z);
      case Activation::kGelu:
        return z * Math::normal_cdf(z);
      default:
        return z;
    }
  }

  // The gradient with respect to z, from that with respect to activate(z).
  static BN_INLINE V deactivate(Activation activation, V z, T negative_slope, V gradient) {
    switch (activation) {
      case Activation::kRelu:
        return z <= T(0) ? V{} : gradient;
      case Activation::kLeakyRelu:
        return z > T(0) ? gradient : gradient * negative_slope;
      case Activation::kSilu: {
        const V gate = sigmoid(z);
        return gradient * Math::mul_add(z * gate, T(1) - gate, gate);
      }
      case Activation::kGelu: {
        constexpr T kDensityAtZero = T(0.3989422804014326779);
        const V bell = Math::exp(z * z * T(-0.5));
        return gradient * Math::mul_add(z * kDensityAtZero, bell, Math::normal_cdf(z));
      }
      default:
        return gradient;
    }
  }
};

}  // namespace bn
