// The functions that core/element.h needs, on vectors.
#pragma once

#include <initializer_list>

#include "cpu/vector.h"

namespace bn::cpu::BN_ISA {

template <class T>
struct VectorMath {
  using Scalar = T;
  using V = Vector<T>;
  static constexpr bool kSingle = sizeof(T) == 4;

  // The compiler fuses nothing by itself here, so that a value recomputed in backward, or in a
  // loop's remainder, has the same bits.
  static BN_INLINE V mul_add(V a, V b, V c) {
#if defined(__AVX512F__)
    if constexpr (kSingle) return _mm512_fmadd_ps(a, b, c);
    if constexpr (!kSingle) return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
    if constexpr (kSingle) return _mm256_fmadd_ps(a, b, c);
    if constexpr (!kSingle) return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
    if constexpr (kSingle) return vfmaq_f32(c, a, b);
    if constexpr (!kSingle) return vfmaq_f64(c, a, b);
#else
    return a * b + c;
#endif
  }

  // exp(x) = 2^n exp(r) with |r| <= ln(2) / 2. Results beyond the normal range are 0 or infinity.
  static BN_INLINE V exp(V x) {
#if defined(__AVX512F__)
    if constexpr (kSingle) {
      // These two instructions split off the integer part and put it back, whatever its size.
      const V power = x * float(M_LOG2E), fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF);
      // A minimax fit of 2^fraction, with a relative error below 1e-7.
      V series = broadcast(0.00186713057f);
      for (const float next : {0.00901702925f, 0.0557999139f, 0.24016445f, 0.693151312f, 1.0f}) {
        series = mul_add(series, fraction, broadcast(next));
      }
      return _mm512_scalef_ps(series, power);
    }
#endif
    constexpr int kMantissaBits = kSingle ? 23 : 52;
    constexpr int kExponentBias = kSingle ? 127 : 1023;
    constexpr T kLn2 = T(0.6931471805599453094);
    // ln(2) in two parts, the first so short that its product with n is exact.
    constexpr T kLn2High = kSingle ? T(0x1.62ep-1) : T(0x1.62e42feep-1);
    constexpr T kLn2Low = kSingle ? T(3.194618494530942e-5) : T(1.9082149292705877e-10);
    // Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
    constexpr T kRounder = T(3ull << (kMantissaBits - 1)) + kExponentBias;
    const V lowest = broadcast(-kExponentBias * kLn2);
    const V highest = broadcast((kExponentBias + 1) * kLn2);
    x = lowest > x ? lowest : x;
    x = highest < x ? highest : x;
    const V rounded = mul_add(x, broadcast(1 / kLn2), broadcast(kRounder));
    const V n = rounded - kRounder;
    const V r = mul_add(n, broadcast(-kLn2Low), mul_add(n, broadcast(-kLn2High), x));
    using Bits = Vector<std::make_unsigned_t<Integer<T>>>;
    return exp_series<0>(r, 1) * V(Bits(rounded) << kMantissaBits);
  }

  static BN_INLINE V reciprocal(V x) { return T(1) / x; }

  static BN_INLINE V erfc(V x) {
    for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = ::erfc(x[lane]);
    return x;
  }

 private:
  // The Taylor series from the term of degree kDegree on, to the precision of T.
  template <int kDegree>
  static BN_INLINE V exp_series(V r, double coefficient) {
    if constexpr (kDegree == (kSingle ? 6 : 12)) {
      return broadcast(T(coefficient));
    } else {
      const V higher = exp_series<kDegree + 1>(r, coefficient / (kDegree + 1));
      return mul_add(higher, r, broadcast(T(coefficient)));
    }
  }
};

}  // namespace bn::cpu::BN_ISA
