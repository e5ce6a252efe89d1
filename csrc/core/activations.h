// The activations that the kernels fuse. bn_ext/_spec/activations.py lists the same names, and the
// import fails if the two disagree.
//
// Each has a `value` at z, and a `gradient` with respect to z from the `incoming` one. V is a
// scalar on the GPU and a vector on the CPU. Math supplies mul_add, reciprocal, exp and erfc for
// it.
#pragma once

#include "core/scalar.h"

// The struct below, its name in Python, and the kind of its derivative.
#define BN_ACTIVATIONS(X)            \
  X(Relu, "relu", kGate)             \
  X(Relu6, "relu6", kGate)           \
  X(LeakyRelu, "leaky_relu", kCheap) \
  X(Silu, "silu", kCostly)           \
  X(Gelu, "gelu", kCostly)           \
  X(Hardswish, "hardswish", kCheap)  \
  X(Elu, "elu", kCostly)             \
  X(Mish, "mish", kCostly)           \
  X(ReluFirst, "relu_first", kGate)

namespace bn {

#define BN_ENUMERATOR(Name, text, kind) k##Name,
enum class Activation { kNone, BN_ACTIVATIONS(BN_ENUMERATOR) };
#undef BN_ENUMERATOR

enum class Derivative {
  kGate,    // 0 or 1, so that the gradient needs no rounding
  kCheap,   // a few multiplications
  kCostly,  // an exponential
};

BN_INLINE constexpr Derivative derivative_of(Activation activation) {
#define BN_CASE(Name, text, kind) \
  if (activation == Activation::k##Name) return Derivative::kind;
  BN_ACTIVATIONS(BN_CASE)
#undef BN_CASE
  return Derivative::kGate;
}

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
#define BN_CASE(Name, text, kind) \
  if (activation == Activation::k##Name) return body(Known<Activation::k##Name>{});
  BN_ACTIVATIONS(BN_CASE)
#undef BN_CASE
  return body(Known<Activation::kNone>{});
}

template <class Math, class V>
struct Formulas {
  using T = typename Math::Scalar;

  struct Relu {
    static BN_INLINE V value(V z, T) { return z < T(0) ? V{} : z; }
    static BN_INLINE V gradient(V z, T, V incoming) { return z <= T(0) ? V{} : incoming; }
  };

  struct Relu6 {
    static BN_INLINE V value(V z, T) { return z < T(0) ? V{} : z > T(6) ? V{} + T(6) : z; }
    static BN_INLINE V gradient(V z, T, V incoming) {
      return z <= T(0) ? V{} : z >= T(6) ? V{} : incoming;
    }
  };

  struct LeakyRelu {
    static BN_INLINE V value(V z, T negative_slope) { return z > T(0) ? z : z * negative_slope; }
    static BN_INLINE V gradient(V z, T negative_slope, V incoming) {
      return z > T(0) ? incoming : incoming * negative_slope;
    }
  };

  struct Silu {
    static BN_INLINE V sigmoid(V z) { return Math::reciprocal(T(1) + Math::exp(-z)); }
    static BN_INLINE V value(V z, T) { return z * sigmoid(z); }
    static BN_INLINE V gradient(V z, T, V incoming) {
      const V gate = sigmoid(z);
      return incoming * Math::mul_add(z * gate, T(1) - gate, gate);
    }
  };

  struct Gelu {
    static BN_INLINE V density(V z) {
      return T(0.3989422804014326779) * Math::exp(z * z * T(-0.5));
    }
    static BN_INLINE V cdf(V z) {
      if constexpr (sizeof(T) == 4) {
        // Abramowitz and Stegun, formula 26.2.17: the absolute error is below 7.5e-8.
        const V t =
            Math::reciprocal(Math::mul_add(z < 0.0f ? -z : z, V{} + 0.2316419f, V{} + 1.0f));
        V series = Math::mul_add(t, V{} + 1.330274429f, V{} - 1.821255978f);
        series = Math::mul_add(t, series, V{} + 1.781477937f);
        series = Math::mul_add(t, series, V{} - 0.356563782f);
        series = Math::mul_add(t, series, V{} + 0.319381530f);
        const V tail = series * t * density(z);
        return z < 0.0f ? tail : 1.0f - tail;
      } else {
        return 0.5 * Math::erfc(z * -M_SQRT1_2);
      }
    }
    static BN_INLINE V value(V z, T) { return z * cdf(z); }
    static BN_INLINE V gradient(V z, T, V incoming) {
      return incoming * Math::mul_add(z, density(z), cdf(z));
    }
  };

  struct Hardswish {
    static BN_INLINE V value(V z, T) { return z * (Relu6::value(z + T(3), 0) * T(1.0 / 6)); }
    static BN_INLINE V gradient(V z, T, V incoming) {
      const V between = incoming * Math::mul_add(z, V{} + T(1.0 / 3), V{} + T(0.5));
      return z <= T(-3) ? V{} : z >= T(3) ? incoming : between;
    }
  };

  struct Elu {
    static BN_INLINE V value(V z, T) { return z <= T(0) ? Math::exp(z) - T(1) : z; }
    static BN_INLINE V gradient(V z, T, V incoming) {
      return z > T(0) ? incoming : incoming * Math::exp(z);
    }
  };

  // z * tanh(softplus(z)). With e = exp(z) and n = e * (e + 2), the tanh is n / (n + 2).
  struct Mish {
    // From 20 on the tanh is 1 to double precision, and soon n would overflow.
    static BN_INLINE V capped(V z) { return z > T(20) ? V{} + T(20) : z; }
    static BN_INLINE V value(V z, T) {
      const V e = Math::exp(capped(z)), n = e * (e + T(2));
      return z * (n * Math::reciprocal(n + T(2)));
    }
    static BN_INLINE V gradient(V z, T, V incoming) {
      const V e = Math::exp(capped(z)), n = e * (e + T(2)), r = Math::reciprocal(n + T(2));
      return incoming * (r * Math::mul_add(capped(z) * e, (e + T(1)) * (r * T(4)), n));
    }
  };

  // Its ReLU acts on the input: see Element::prepare. Nothing follows the normalization.
  struct ReluFirst {
    static BN_INLINE V value(V z, T) { return z; }
    static BN_INLINE V gradient(V, T, V incoming) { return incoming; }
  };
};

}  // namespace bn
