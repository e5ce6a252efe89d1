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

// Writes a whole, aligned vector past the caches, without first reading the line that it replaces.
template <class V>
BN_INLINE void stream_raw(void* to, V value) {
  static_assert(sizeof value == kVectorBytes);
#if defined(__AVX512F__)
  _mm512_stream_si512(static_cast<__m512i*>(to), __m512i(value));
#elif defined(__AVX2__)
  _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(value));
#else
  store_raw(to, value, Whole{});
#endif
}

// Streamed stores are not ordered with the others, so a thread does this before it hands over.
BN_INLINE void finish_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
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
