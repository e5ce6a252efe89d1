// What happens to one element. V is a scalar on the GPU and a vector on the CPU; Math supplies
// mul_add, reciprocal, exp and erfc for it.
#pragma once

#include "core/coefficients.h"

namespace bn {

template <Activation kActivation>
struct Known {
  BN_INLINE constexpr operator Activation() const { return kActivation; }
};

// Calls `body` with the activation as a compile-time constant.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
BN_INLINE auto with_activation(Activation activation, Body body) {
  switch (activation) {
    case Activation::kRelu:
      return body(Known<Activation::kRelu>{});
    case Activation::kRelu6:
      return body(Known<Activation::kRelu6>{});
    case Activation::kLeakyRelu:
      return body(Known<Activation::kLeakyRelu>{});
    case Activation::kSilu:
      return body(Known<Activation::kSilu>{});
    case Activation::kGelu:
      return body(Known<Activation::kGelu>{});
    case Activation::kReluFirst:
      return body(Known<Activation::kReluFirst>{});
    default:
      return body(Known<Activation::kNone>{});
  }
}

template <class V>
struct ElementCoefficients {
  V center, scale, shift, slope, offset, gain;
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
    return (gradient + correction) * k.gain;
  }

  static BN_INLINE V sigmoid(V z) { return Math::reciprocal(T(1) + Math::exp(-z)); }

  static BN_INLINE V normal_density(V z) {
    return T(0.3989422804014326779) * Math::exp(z * z * T(-0.5));
  }

  static BN_INLINE V normal_cdf(V z) {
    if constexpr (sizeof(T) == 4) {
      // Abramowitz and Stegun, formula 26.2.17: the absolute error is below 7.5e-8.
      const V t = Math::reciprocal(Math::mul_add(z < 0.0f ? -z : z, V{} + 0.2316419f, V{} + 1.0f));
      V series = Math::mul_add(t, V{} + 1.330274429f, V{} - 1.821255978f);
      series = Math::mul_add(t, series, V{} + 1.781477937f);
      series = Math::mul_add(t, series, V{} - 0.356563782f);
      series = Math::mul_add(t, series, V{} + 0.319381530f);
      const V tail = series * t * normal_density(z);
      return z < 0.0f ? tail : 1.0f - tail;
    } else {
      return 0.5 * Math::erfc(z * -M_SQRT1_2);
    }
  }

  static BN_INLINE V activate(Activation activation, V z, T negative_slope) {
    switch (activation) {
      case Activation::kRelu:
        return z < T(0) ? V{} : z;
      case Activation::kRelu6:
        return z < T(0) ? V{} : z > T(6) ? V{} + T(6) : z;
      case Activation::kLeakyRelu:
        return z > T(0) ? z : z * negative_slope;
      case Activation::kSilu:
        return z * sigmoid(z);
      case Activation::kGelu:
        return z * normal_cdf(z);
      default:
        return z;
    }
  }

  // What is normalized, from the input.
  static BN_INLINE V prepare(Activation activation, V input) {
    return activation == Activation::kReluFirst ? activate(Activation::kRelu, input, 0) : input;
  }

  // The gradient with respect to the input, from that with respect to prepare(input).
  static BN_INLINE V unprepare(Activation activation, V input, V gradient) {
    if (activation != Activation::kReluFirst) return gradient;
    return deactivate(Activation::kRelu, input, 0, gradient);
  }

  // The gradient with respect to z, from that with respect to activate(z).
  static BN_INLINE V deactivate(Activation activation, V z, T negative_slope, V gradient) {
    switch (activation) {
      case Activation::kRelu:
        return z <= T(0) ? V{} : gradient;
      case Activation::kRelu6:
        return z <= T(0) ? V{} : z >= T(6) ? V{} : gradient;
      case Activation::kLeakyRelu:
        return z > T(0) ? gradient : gradient * negative_slope;
      case Activation::kSilu: {
        const V gate = sigmoid(z);
        return gradient * Math::mul_add(z * gate, T(1) - gate, gate);
      }
      case Activation::kGelu:
        return gradient * Math::mul_add(z, normal_density(z), normal_cdf(z));
      default:
        return gradient;
    }
  }
};

}  // namespace bn
