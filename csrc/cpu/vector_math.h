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

  // exp(x) = 2^n exp(r). Results beyond the normal range are 0 or infinity.
  static BN_INLINE V exp(V x) {
    if constexpr (kSingle) {
      return exp2(x * float(M_LOG2E));
    } else {
      // ln(2) in two parts, the first so short that its product with n is exact.
      constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 1.9082149292705877e-10;
      x = clamp(x, -kExponentBias * M_LN2, (kExponentBias + 1) * M_LN2);
      const V rounded = mul_add(x, broadcast(M_LOG2E), broadcast(kRounder)), n = rounded - kRounder;
      const V r = mul_add(n, broadcast(-kLn2Low), mul_add(n, broadcast(-kLn2High), x));
      return exp_series<0>(r, 1) * power_of_two(rounded);
    }
  }

  static BN_INLINE V reciprocal(V x) { return T(1) / x; }

  static BN_INLINE V erfc(V x) {
    for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = ::erfc(x[lane]);
    return x;
  }

 private:
  static constexpr int kMantissaBits = kSingle ? 23 : 52;
  static constexpr int kExponentBias = kSingle ? 127 : 1023;
  // Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
  static constexpr T kRounder = T(3ull << (kMantissaBits - 1)) + kExponentBias;

  static BN_INLINE V power_of_two(V rounded) {
    return V(Vector<std::make_unsigned_t<Integer<T>>>(rounded) << kMantissaBits);
  }

  // A NaN stays one.
  static BN_INLINE V clamp(V x, T lowest, T highest) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (kSingle)
      return _mm256_min_ps(broadcast(highest), _mm256_max_ps(broadcast(lowest), x));
#endif
    x = lowest > x ? broadcast(lowest) : x;
    return highest < x ? broadcast(highest) : x;
  }

  // Both polynomials are minimax fits of 2^fraction, with a relative error below 1e-7.
  static BN_INLINE V exp2(V power) {
#if defined(__AVX512F__)
    // These two instructions split off the integer part and put it back, whatever its size.
    const V fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF);
    V series = broadcast(0.00186713057f);
    for (const float next : {0.00901702925f, 0.0557999139f, 0.24016445f, 0.693151312f, 1.0f}) {
      series = mul_add(series, fraction, broadcast(next));
    }
    return _mm512_scalef_ps(series, power);
#else
    power = clamp(power, -kExponentBias, kExponentBias + 1);
    const V rounded = power + kRounder, fraction = power - (rounded - kRounder);
    // In pairs of terms, since the loop waits on the length of this chain and not on its count.
    const auto pair = [&](float lower, float upper) BN_LAMBDA_INLINE {
      return mul_add(fraction, broadcast(upper), broadcast(lower));
    };
    const V square = fraction * fraction;
    const V higher =
        mul_add(pair(0.00967151277f, 0.00132647273f), square, pair(0.240222421f, 0.0555073374f));
    return mul_add(higher, square, pair(1.0f, 0.693146978f)) * power_of_two(rounded);
#endif
  }

  // The Taylor series from the term of degree kDegree on, to double precision.
  template <int kDegree>
  static BN_INLINE V exp_series(V r, double coefficient) {
    if constexpr (kDegree == 12) {
      return broadcast(T(coefficient));
    } else {
      const V higher = exp_series<kDegree + 1>(r, coefficient / (kDegree + 1));
      return mul_add(higher, r, broadcast(T(coefficient)));
    }
  }
};

}  // namespace bn::cpu::BN_ISA
