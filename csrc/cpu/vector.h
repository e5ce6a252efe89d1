// The vector type of the instruction set being compiled, with its loads and stores.
#pragma once

#if defined(__x86_64__)
// GCC 12 warns about its own header.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <utility>

#include "core/scalar.h"

#define BN_LAMBDA_INLINE __attribute__((always_inline))

namespace bn::cpu::BN_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

constexpr int kLineBytes = 64;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount = kLanes<T>>
using Vector = typename VectorOf<T, kCount>::Type;

// Integers of the same shape as Vector<T>.
template <class T>
using Integer = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
template <class T>
using Integers = Vector<Integer<T>>;

// How much of a vector a load or store touches. Lanes that are not loaded are zero.
struct Whole {};
struct Part {
  int lanes;
};

template <class T>
BN_INLINE Vector<T> broadcast(T value) {
  return value - Vector<T>{};
}

template <class V>
BN_INLINE V load_raw(const void* from, Whole) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
BN_INLINE void store_raw(void* to, V value, Whole) {
  memcpy(to, &value, sizeof value);
}

template <class I, size_t... kLane>
BN_INLINE Vector<I, sizeof...(kLane)> lane_numbers(std::index_sequence<kLane...>) {
  return Vector<I, sizeof...(kLane)>{I(kLane)...};
}

template <class T>
BN_INLINE Integers<T> lanes_of(Part part) {
  return lane_numbers<Integer<T>>(std::make_index_sequence<kLanes<T>>{}) < part.lanes;
}

template <class V>
BN_INLINE V load_raw(const void* from, Part part) {
  V value{};
  constexpr int kSize = sizeof value[0];
#if defined(__AVX512F__)
  const uint64_t bytes = _bzhi_u64(~0ull, part.lanes * kSize);
  if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi8(bytes, from));
  if constexpr (sizeof(V) == 32) return V(_mm256_maskz_loadu_epi8(bytes, from));
  if constexpr (sizeof(V) <= 16) {
    const __m128i loaded = _mm_maskz_loadu_epi8(bytes, from);
    return load_raw<V>(&loaded, Whole{});
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(V) == 32 && kSize >= 4) {
    const auto words = __m256i(lanes_of<float>({part.lanes * kSize / 4}));
    return V(_mm256_maskload_epi32(static_cast<const int*>(from), words));
  }
#endif
#pragma GCC unroll 16
  for (int lane = 0; lane < int(sizeof(V)) / kSize; ++lane) {
    if (lane >= part.lanes) break;
    using E = std::remove_reference_t<decltype(value[0])>;
    value[lane] = load_raw<E>(static_cast<const char*>(from) + lane * kSize, Whole{});
  }
  return value;
}

template <class V>
BN_INLINE void store_raw(void* to, V value, Part part) {
  constexpr int kSize = sizeof value[0];
#if defined(__AVX512F__)
  const uint64_t bytes = _bzhi_u64(~0ull, part.lanes * kSize);
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(to, bytes, __m512i(value));
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi8(to, bytes, __m256i(value));
  if constexpr (sizeof(V) == 16) return _mm_mask_storeu_epi8(to, bytes, __m128i(value));
#endif
#pragma GCC unroll 16
  for (int lane = 0; lane < int(sizeof(V)) / kSize; ++lane) {
    if (lane >= part.lanes) break;
    store_raw(static_cast<char*>(to) + lane * kSize, value[lane], Whole{});
  }
}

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

BN_INLINE Halves truncate(Words words) {
#if defined(__AVX512F__)
  return Halves(_mm512_cvtepi32_epi16(__m512i(words)));
#elif defined(__AVX2__)
  const auto both = __m256i(words);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  return __builtin_convertvector(words, Halves);
#endif
}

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

#if defined(__AVX512F__)
// Two vectors as one of half precision.
template <class S>
BN_INLINE __m512i narrow_pair(Floats low, Floats high) {
  if constexpr (std::is_same_v<S, Float16>) {
    const __m512i first = _mm512_castsi256_si512(__m256i(to_float16(low)));
    return _mm512_inserti64x4(first, __m256i(to_float16(high)), 1);
  }
  // A computed NaN has a mantissa bit set in its upper half, so it only has to escape the rounding.
  const auto round = [](Floats values) BN_LAMBDA_INLINE {
    const auto bits = __m512i(values);
    const __mmask16 odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
    const __m512i half =
        _mm512_mask_blend_epi32(odd, _mm512_set1_epi32(0x7fff), _mm512_set1_epi32(0x8000));
    return _mm512_mask_add_epi32(bits, _mm512_cmp_ps_mask(values, values, _CMP_ORD_Q), bits, half);
  };
  const auto upper_halves = __m512i(lane_numbers<int16_t>(std::make_index_sequence<32>{}) * 2 + 1);
  return _mm512_permutex2var_epi16(round(low), upper_halves, round(high));
}
#endif

BN_INLINE Halves to_bfloat16(Floats values) {
#if defined(__AVX512F__)
  return Halves(_mm512_castsi512_si256(narrow_pair<BFloat16>(values, values)));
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

// Stores the vectors of one step of `for_each_step`.
template <class S, int kCount, class Extent>
BN_INLINE void store_step(char* to, const Vector<Compute<S>> (&values)[kCount], Extent extent) {
#if defined(__AVX512F__)
  // Memory takes a whole line as quickly as half of one.
  if constexpr (kCount == 2 && sizeof(S) == 2) {
    return store_raw(to, narrow_pair<S>(values[0], values[1]), Whole{});
  }
#endif
  for (int i = 0; i < kCount; ++i)
    store<S>(to + i * kLanes<Compute<S>> * sizeof(S), values[i], extent);
}

// Loads one byte for each lane of Vector<T>.
template <class T, class Extent>
BN_INLINE Integers<T> load_flags(const void* from, Extent extent) {
  const auto bytes = load_raw<Vector<uint8_t, kLanes<T>>>(from, extent);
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

template <class T, int kCount = kLanes<T>>
BN_INLINE T sum_lanes(Vector<T, kCount> values) {
  if constexpr (kCount == 2) {
    return values[0] + values[1];
  } else {
    Vector<T, kCount / 2> halves[2];
    memcpy(halves, &values, sizeof values);
    return sum_lanes<T, kCount / 2>(halves[0] + halves[1]);
  }
}

// Calls body(column, extent) for each vector of a row.
template <class T, class Body>
BN_INLINE void for_each_vector(Index begin, Index end, Body body) {
  for (; begin + kLanes<T> <= end; begin += kLanes<T>) body(begin, Whole{});
  if (begin < end) body(begin, Part{int(end - begin)});
}

template <int kCount>
using Count = std::integral_constant<int, kCount>;

// Calls body(column, extent, vectors) over a row, with kVectors whole vectors at a time while they
// last.
template <class T, int kVectors, class Body>
BN_INLINE void for_each_step(Index width, Body body) {
  Index column = 0;
  if constexpr (kVectors > 1) {
    for (; column + kVectors * kLanes<T> <= width; column += kVectors * kLanes<T>) {
      body(column, Whole{}, Count<kVectors>{});
    }
  }
  for_each_vector<T>(column, width, [&](Index rest, auto extent) BN_LAMBDA_INLINE {
    body(rest, extent, Count<1>{});
  });
}

}  // namespace bn::cpu::BN_ISA
