// Between the types in memory and the vectors that are computed with.
#pragma once

#include "cpu/vector.h"

namespace bn::cpu::BN_ISA {

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Halves = Vector<uint16_t, kLanes<float>>;

BN_INLINE Words extend(Halves halves) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(halves)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

BN_INLINE Halves truncate(Words words) { return __builtin_convertvector(words, Halves); }

BN_INLINE Floats from_float16(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(halves));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(halves));
#elif defined(__aarch64__)
  return Floats(vcvt_f32_f16(float16x4_t(halves)));
#else
  return float16_to_float<Floats>(extend(halves));
#endif
}

BN_INLINE Halves to_float16(Floats values) {
#if defined(__AVX512F__)
  return Halves(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Halves(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return Halves(vcvt_f16_f32(float32x4_t(values)));
#else
  return truncate(float_to_float16<Words>(values));
#endif
}

BN_INLINE Floats from_bfloat16(Halves halves) {
#if defined(__AVX512F__)
  const auto order = __m512i(Words(lane_numbers<int32_t>(std::make_index_sequence<16>{})) << 16);
  return Floats(
      _mm512_maskz_permutexvar_epi16(0xaaaaaaaa, order, _mm512_castsi256_si512(__m256i(halves))));
#else
  return Floats(extend(halves) << 16);
#endif
}

// Two vectors as one of half precision. For bfloat16, the average finds the carry out of the lower
// halves, ties to even. A computed NaN has a mantissa bit set in its upper half, and the saturation
// and the maximum keep a carry from wrapping that around.
#if defined(__AVX512F__)
template <class S>
BN_INLINE __m512i narrow_pair(Floats first, Floats second) {
  if constexpr (std::is_same_v<S, Float16>) {
    const __m512i start = _mm512_castsi256_si512(__m256i(to_float16(first)));
    return _mm512_inserti64x4(start, __m256i(to_float16(second)), 1);
  }
  const auto even = lane_numbers<uint16_t>(std::make_index_sequence<32>{}) * 2;
  const __m512i lower = _mm512_permutex2var_epi16(__m512i(first), __m512i(even), __m512i(second));
  const __m512i upper =
      _mm512_permutex2var_epi16(__m512i(first), __m512i(even + 1), __m512i(second));
  const auto tie = __m512i((Vector<uint16_t>(upper) & 1) | 0x7ffe);
  const __m512i carry = _mm512_srli_epi16(_mm512_avg_epu16(lower, tie), 15);
  return _mm512_max_epu16(_mm512_adds_epi16(upper, carry), upper);
}
#elif defined(__AVX2__)
template <class S>
BN_INLINE __m256i narrow_pair(Floats first, Floats second) {
  if constexpr (std::is_same_v<S, Float16>) {
    return _mm256_set_m128i(__m128i(to_float16(second)), __m128i(to_float16(first)));
  }
  const __m256i apart = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const __m256i a = _mm256_shuffle_epi8(__m256i(first), apart);
  const __m256i b = _mm256_shuffle_epi8(__m256i(second), apart);
  const __m256i lower = _mm256_unpacklo_epi64(a, b), upper = _mm256_unpackhi_epi64(a, b);
  const auto tie = __m256i((Vector<uint16_t>(upper) & 1) | 0x7ffe);
  const __m256i carry = _mm256_srli_epi16(_mm256_avg_epu16(lower, tie), 15);
  const __m256i rounded = _mm256_max_epu16(_mm256_adds_epi16(upper, carry), upper);
  return _mm256_permute4x64_epi64(rounded, 0b11011000);
}
#endif

BN_INLINE Halves to_bfloat16(Floats values) {
#if defined(__AVX2__)
  const auto twice = narrow_pair<BFloat16>(values, values);
  return load_raw<Halves>(&twice, Whole{});
#else
  return truncate(float_to_bfloat16<Words>(values));
#endif
}

// Loads elements stored as S into the compute type.
template <class S, class Extent = Whole>
BN_INLINE Vector<Compute<S>> load(const void* from, Extent extent = {}) {
  if constexpr (std::is_same_v<S, Float16>) {
    return from_float16(load_raw<Halves>(from, extent));
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    return from_bfloat16(load_raw<Halves>(from, extent));
  } else {
    return load_raw<Vector<S>>(from, extent);
  }
}

template <class S, class Extent = Whole>
BN_INLINE void store(void* to, Vector<Compute<S>> values, Extent extent = {}) {
  if constexpr (std::is_same_v<S, Float16>) {
    store_raw(to, to_float16(values), extent);
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    store_raw(to, to_bfloat16(values), extent);
  } else {
    store_raw(to, values, extent);
  }
}

// Stores the vectors of one step of `for_each_step`. If it `streams`, `to` is aligned to a vector.
template <class S, int kCount, class Extent>
BN_INLINE void store_step(char* to, const Vector<Compute<S>> (&values)[kCount], Extent extent,
                          [[maybe_unused]] bool streams) {
#if defined(__AVX2__)
  // Memory takes a whole vector as quickly as half of one.
  if constexpr (kCount == 2 && sizeof(S) == 2) {
    const auto pair = narrow_pair<S>(values[0], values[1]);
    return streams ? stream_raw(to, pair) : store_raw(to, pair, Whole{});
  }
  if constexpr (sizeof(S) > 2 && std::is_same_v<Extent, Whole>) {
    if (streams) {
      for (int i = 0; i < kCount; ++i) stream_raw(to + i * kVectorBytes, values[i]);
      return;
    }
  }
#endif
  for (int i = 0; i < kCount; ++i)
    store<S>(to + i * kLanes<Compute<S>> * sizeof(S), values[i], extent);
}

}  // namespace bn::cpu::BN_ISA
