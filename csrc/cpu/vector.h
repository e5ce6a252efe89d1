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

#include "cpu/plan.h"

#define BN_LAMBDA_INLINE __attribute__((always_inline))

namespace bn::cpu::BN_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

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

// How much of a vector a load or store touches: all, or at least one lane. Lanes that are not
// loaded are zero.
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
BN_INLINE void stream_raw(void* to, V value, Whole) {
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

template <class I, int kCount = kLanes<I>>
BN_INLINE Vector<I, kCount> lane_numbers() {
  return lane_numbers<I>(std::make_index_sequence<kCount>{});
}

// Lane i of the result is lane source(i) of `a` followed by `b`. `source` must be a constant rule.
template <class V, class Source, size_t... kLane>
BN_INLINE V shuffle(V a, V b, Source source, std::index_sequence<kLane...>) {
  constexpr int kCount = sizeof...(kLane);
#ifdef __clang__
  return V{(source(kLane) < kCount ? a : b)[source(kLane) % kCount]...};
#else
  using Lane = std::remove_reference_t<decltype((a < b)[0])>;
  return __builtin_shuffle(a, b, Vector<Lane, kCount>{Lane(source(kLane))...});
#endif
}

template <class V, class Source>
BN_INLINE V shuffle(V a, V b, Source source) {
  return shuffle(a, b, source, std::make_index_sequence<sizeof a / sizeof a[0]>{});
}

// The first `count` bytes of eight, as two or three pieces that may overlap. kSize divides `count`.
template <int kSize>
BN_INLINE uint64_t load_bytes(const char* from, int count) {
  const auto piece = [&](auto type, int at) BN_LAMBDA_INLINE {
    return uint64_t{load_raw<decltype(type)>(from + at, Whole{})} << 8 * at;
  };
  if (kSize == 8) return piece(uint64_t{}, 0);
  if (kSize == 4 || count >= 4) return piece(uint32_t{}, 0) | piece(uint32_t{}, count - 4);
  if (kSize == 2) return piece(uint16_t{}, 0);
  return piece(uint8_t{}, 0) | piece(uint8_t{}, count / 2) | piece(uint8_t{}, count - 1);
}

template <int kSize>
BN_INLINE void store_bytes(char* to, uint64_t word, int count) {
  static_assert(kSize > 1);
  if (kSize == 8) return store_raw(to, word, Whole{});
  if (kSize == 2 && count < 4) return store_raw(to, uint16_t(word), Whole{});
  store_raw(to, uint32_t(word), Whole{});
  store_raw(to + count - 4, uint32_t(word >> 8 * (count - 4)), Whole{});
}

// Neither of these touches a byte beyond the lanes that it is given.
template <class V>
BN_INLINE V load_raw(const void* address, Part part) {
  constexpr int kSize = sizeof(V{}[0]);
  const char* from = static_cast<const char*>(address);
  const int count = part.lanes * kSize;
#if defined(__AVX512F__)
  const uint64_t bytes = _bzhi_u64(~0ull, count);
  if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi8(bytes, from));
  if constexpr (sizeof(V) == 32) return V(_mm256_maskz_loadu_epi8(bytes, from));
  if constexpr (sizeof(V) <= 16) {
    const __m128i loaded = _mm_maskz_loadu_epi8(bytes, from);
    return load_raw<V>(&loaded, Whole{});
  }
#else
#if defined(__AVX2__)
  if constexpr (sizeof(V) == 32) {
    const auto words = __m256i(lane_numbers<int32_t>() < count / 4);
    const V values = V(_mm256_maskload_epi32(static_cast<const int*>(address), words));
    if constexpr (kSize >= 4) {
      return values;
    } else {
      const V last = V(lane_numbers<int16_t>() == int16_t(part.lanes - 1));
      return values | (last & load_raw<uint16_t>(from + count - 2, Whole{}));
    }
  }
#endif
  if constexpr (sizeof(V) <= 8) {
    const uint64_t word = load_bytes<kSize>(from, count);
    return load_raw<V>(&word, Whole{});
  }
  if constexpr (sizeof(V) == 16) {
    using Words = Vector<uint64_t, 2>;
    if (count <= 8) return V(Words{load_bytes<kSize>(from, count), 0});
    return V(Words{load_raw<uint64_t>(from, Whole{}), load_bytes<kSize>(from + 8, count - 8)});
  }
#endif
}

template <class V>
BN_INLINE void store_raw(void* address, V value, Part part) {
  static_assert(sizeof value == kVectorBytes);
  constexpr int kSize = sizeof value[0];
  char* to = static_cast<char*>(address);
  int count = part.lanes * kSize;
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi8(to, _bzhi_u64(~0ull, count), __m512i(value));
#else
  using Words = Vector<uint64_t, 2>;
  // Stores the lower of two halves if more than that is asked for, and gives the one that is left.
  const auto after_half = [&](auto lower, auto upper) BN_LAMBDA_INLINE {
    if (count <= int(sizeof lower)) return lower;
    store_raw(to, lower, Whole{});
    to += sizeof lower;
    count -= sizeof lower;
    return upper;
  };
#if defined(__AVX2__)
  // The masked store takes dozens of cycles on AMD's processors.
  const Words words = after_half(Words(_mm256_castsi256_si128(__m256i(value))),
                                 Words(_mm256_extracti128_si256(__m256i(value), 1)));
#else
  const Words words = Words(value);
#endif
  const uint64_t word = after_half(uint64_t{words[0]}, uint64_t{words[1]});
  store_bytes<kSize>(to, word, count);
#endif
}

// An ordinary store of what lies in one cache line, beside lines that are streamed.
template <class V>
BN_INLINE void stream_raw(void* to, V value, Part part) {
#if defined(__AVX512F__)
  // A masked store would fetch the next line too, if its unused lanes reach into it.
  const int offset = reinterpret_cast<uintptr_t>(to) % kLineBytes;
  const auto order = __m512i(lane_numbers<int16_t>() - int16_t(offset / 2));
  _mm512_mask_storeu_epi8(static_cast<char*>(to) - offset,
                          _bzhi_u64(~0ull, part.lanes * sizeof value[0]) << offset,
                          _mm512_permutexvar_epi16(order, __m512i(value)));
#else
  store_raw(to, value, part);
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
BN_INLINE void for_each_step(Index column, Index end, Body body) {
  if constexpr (kVectors > 1) {
    for (; column + kVectors * kLanes<T> <= end; column += kVectors * kLanes<T>) {
      body(column, Whole{}, Count<kVectors>{});
    }
  }
  for_each_vector<T>(column, end, [&](Index rest, auto extent) BN_LAMBDA_INLINE {
    body(rest, extent, Count<1>{});
  });
}

}  // namespace bn::cpu::BN_ISA
