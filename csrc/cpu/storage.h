// Between the vectors in memory and those that are computed with.
#pragma once

#include "cpu/vector.h"

namespace bn::cpu::BN_ISA {

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Halves = Vector<uint16_t>;
// As many as there are Floats.
using FewHalves = Vector<uint16_t, kLanes<float>>;

// A vector of half precision widens to two strands. Those of bfloat16 are its even and its odd
// elements, so that nothing moves between lanes.
template <class S>
constexpr int kStrands = sizeof(Compute<S>) / sizeof(S);
template <class S>
constexpr bool kAlternates = std::is_same_v<S, BFloat16>;

template <class S, class V = Vector<Compute<S>>>
struct Strands {
  V strands[kStrands<S>];

  BN_INLINE V& operator[](int strand) { return strands[strand]; }
  BN_INLINE const V& operator[](int strand) const { return strands[strand]; }
};

template <class S>
using Flags = Strands<S, Integers<Compute<S>>>;

template <class T, class Extent = Whole>
BN_INLINE Vector<T> load(const T* from, Extent extent = {}) {
  return load_raw<Vector<T>>(from, extent);
}

template <class T>
BN_INLINE void store(T* to, Vector<T> values) {
  store_raw(to, values, Whole{});
}

BN_INLINE Words extend(FewHalves halves) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(halves)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

template <class T>
BN_INLINE Integers<T> extend_bytes(Vector<uint8_t, kLanes<T>> bytes) {
#if defined(__AVX2__)
  __m128i low{};
  memcpy(&low, &bytes, sizeof bytes);
#if defined(__AVX512F__)
  return Integers<T>(sizeof(T) == 4 ? _mm512_cvtepu8_epi32(low) : _mm512_cvtepu8_epi64(low));
#else
  return Integers<T>(sizeof(T) == 4 ? _mm256_cvtepu8_epi32(low) : _mm256_cvtepu8_epi64(low));
#endif
#else
  return __builtin_convertvector(bytes, Integers<T>);
#endif
}

BN_INLINE Floats from_float16(FewHalves halves) {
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

BN_INLINE Halves to_float16(Floats first, Floats second) {
#if defined(__AVX512F__)
  const __m512i start = _mm512_castsi256_si512(_mm512_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT));
  return Halves(_mm512_inserti64x4(start, _mm512_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT), 1));
#elif defined(__AVX2__)
  return Halves(_mm256_set_m128i(_mm256_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT),
                                 _mm256_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT)));
#elif defined(__aarch64__)
  return Halves(vcvt_high_f16_f32(vcvt_f16_f32(first), second));
#else
  const FewHalves both[] = {__builtin_convertvector(float_to_float16<Words>(first), FewHalves),
                            __builtin_convertvector(float_to_float16<Words>(second), FewHalves)};
  return load_raw<Halves>(both, Whole{});
#endif
}

// The lower half of each of the first words, below the upper half of the second.
BN_INLINE Halves join_halves(Words lower, Words upper) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Halves(_mm256_blend_epi16(__m256i(lower), __m256i(upper), 0xaa));
#else
  return Halves((lower & 0xffffu) | (upper & 0xffff0000u));
#endif
}

// Rounds half up, then clears the last bit where that was a tie. The addition would wrap a NaN with
// every mantissa bit set, so the loops must get none: see `without_payload`.
BN_INLINE Halves to_bfloat16(Floats even, Floats odd) {
  const Words first = Words(even) + 0x8000u, second = Words(odd) + 0x8000u;
  const Halves kept = join_halves(first >> 16, second), cut = join_halves(first, second << 16);
#if defined(__AVX512F__)
  return kept & ~Halves(_mm512_subs_epu16(_mm512_set1_epi16(1), __m512i(cut)));
#elif defined(__AVX2__)
  return kept & ~Halves(_mm256_subs_epu16(_mm256_set1_epi16(1), __m256i(cut)));
#else
  return kept & ~(Halves(cut == 0) & 1);
#endif
}

// Arithmetic passes a NaN's bits on. Those of bfloat16 input, and new ones, are safe to round.
template <class V>
BN_INLINE V without_payload(V values) {
  return values == values ? values : V{} + NAN;
}

// Calls `widen` for each half of a vector. A whole one is read in halves, which saves the split.
template <class V, class Half, class Extent, class Widen>
BN_INLINE void load_in_halves(const char* from, Extent extent, Widen widen) {
  if constexpr (std::is_same_v<Extent, Whole>) {
    for (int i = 0; i < 2; ++i) widen(i, load_raw<Half>(from + i * sizeof(Half), extent));
  } else {
    const V both = load_raw<V>(from, extent);
    load_in_halves<V, Half>(reinterpret_cast<const char*>(&both), Whole{}, widen);
  }
}

template <class S, class Extent>
BN_INLINE Strands<S> load_strands(const char* from, Extent extent) {
  Strands<S> values;
  if constexpr (kAlternates<S>) {
    const Words pairs = Words(load_raw<Halves>(from, extent));
    values = {Floats(pairs << 16), Floats(pairs & 0xffff0000u)};
  } else if constexpr (kStrands<S> == 2) {
    load_in_halves<Halves, FewHalves>(
        from, extent, [&](int i, auto half) BN_LAMBDA_INLINE { values[i] = from_float16(half); });
  } else {
    values[0] = load_raw<Vector<S>>(from, extent);
  }
  return values;
}

// Loads one byte for each element of a vector of S.
template <class S, class Extent>
BN_INLINE Flags<S> load_flags(const char* from, Extent extent) {
  using T = Compute<S>;
  using Bytes = Vector<uint8_t, kLanes<S>>;
  Flags<S> flags;
  if constexpr (kAlternates<S>) {
    const auto pairs = Integers<T>(extend(FewHalves(load_raw<Bytes>(from, extent))));
    flags = {pairs & 0xff, pairs & 0xff00};
  } else if constexpr (kStrands<S> == 2) {
    load_in_halves<Bytes, Vector<uint8_t, kLanes<T>>>(
        from, extent, [&](int i, auto half) BN_LAMBDA_INLINE { flags[i] = extend_bytes<T>(half); });
  } else {
    flags[0] = extend_bytes<T>(load_raw<Bytes>(from, extent));
  }
  return flags;
}

// Which element of a vector of S each lane of a strand holds.
template <class S>
BN_INLINE Integers<Compute<S>> elements_of(int strand) {
  const auto lanes = lane_numbers<Integer<Compute<S>>>();
  return kAlternates<S> ? 2 * lanes + strand : lanes + strand * kLanes<Compute<S>>;
}

template <class S, class Extent>
BN_INLINE void store_strands(char* to, const Strands<S>& values, Extent extent, bool streams) {
  const auto write = [&](auto narrow) BN_LAMBDA_INLINE {
    if (__builtin_expect(streams, 0)) return stream_raw(to, narrow, extent);
    store_raw(to, narrow, extent);
  };
  if constexpr (kAlternates<S>) {
    write(to_bfloat16(values[0], values[1]));
  } else if constexpr (kStrands<S> == 2) {
    write(to_float16(values[0], values[1]));
  } else {
    write(values[0]);
  }
}

// Puts one number for each column into the order of bfloat16's strands, or back.
template <bool kToStrands, class T>
BN_INLINE void reorder_columns(T* columns, int count) {
  for (T* block = columns; block < columns + count; block += 2 * kLanes<T>) {
    const Vector<T> first = load(block), second = load(block + kLanes<T>);
    const auto source = [](int at) {
      const int strand = at / kLanes<T>, lane = at % kLanes<T>;
      return kToStrands ? 2 * lane + strand : at / 2 + at % 2 * kLanes<T>;
    };
    store(block, shuffle(first, second, source));
    store(block + kLanes<T>,
          shuffle(first, second, [&](int at) { return source(at + kLanes<T>); }));
  }
}

}  // namespace bn::cpu::BN_ISA
