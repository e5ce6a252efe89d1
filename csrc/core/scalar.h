// The element types, and scalar arithmetic that host and device code share.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

// Shared code is always inlined. An out-of-line copy compiled for AVX-512 could otherwise be the
// one that the linker keeps for every instruction set.
#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define BN_INLINE __host__ __device__ __forceinline__
#else
#define BN_INLINE inline __attribute__((always_inline))
#endif

namespace bn {

using Index = int64_t;

enum class Dtype { kFloat16, kBFloat16, kFloat32, kFloat64 };

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The type in which elements stored as S are computed.
template <class S>
using Compute = std::conditional_t<std::is_same_v<S, double>, double, float>;

// Calls `body` with a value of the type that stores `dtype`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
BN_INLINE auto with_storage_type(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat16:
      return body(Float16{});
    case Dtype::kBFloat16:
      return body(BFloat16{});
    case Dtype::kFloat32:
      return body(float{});
    default:
      return body(double{});
  }
}

BN_INLINE int size_of(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
}

template <class T>
BN_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}
template <class T>
BN_INLINE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}
BN_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
BN_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// The size of the pieces when `total` is cut evenly into as few as possible of at most `limit`.
BN_INLINE constexpr Index even_piece(Index total, Index limit) {
  return total <= limit ? larger<Index>(total, 1) : ceil_div(total, ceil_div(total, limit));
}

template <class To, class From>
BN_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Half-precision conversions without branches. F is float or a vector of floats, and U the
// unsigned 32-bit type of the same shape, with the half in its low bits. Ties round to even.

template <class F, class U>
BN_INLINE F float16_to_float(U half) {
  const U magnitude = (half & 0x7fffu) << 13;
  const U normal = magnitude + (112u << 23);
  const U subnormal = bit_cast<U>(bit_cast<F>(magnitude + (113u << 23)) - 0x1p-14f);
  const U finite = magnitude < (1u << 23) ? subnormal : normal;
  const U value = magnitude >= (31u << 23) ? normal + (112u << 23) : finite;
  return bit_cast<F>(value | (half & 0x8000u) << 16);
}

template <class U, class F>
BN_INLINE U float_to_float16(F value) {
  const U bits = bit_cast<U>(value);
  const U magnitude = bits & 0x7fffffffu;
  // Floats near one half are spaced like subnormal halves, so the addition does the rounding.
  const U subnormal = bit_cast<U>(bit_cast<F>(magnitude) + 0.5f) - (126u << 23);
  const U normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  const U finite = magnitude < (113u << 23) ? subnormal : normal;
  const U special = magnitude > (255u << 23) ? U{} + 0x7e00u : U{} + 0x7c00u;
  return (magnitude >= (143u << 23) ? special : finite) | (bits >> 16 & 0x8000u);
}

template <class U, class F>
BN_INLINE U float_to_bfloat16(F value) {
  const U bits = bit_cast<U>(value);
  return value == value ? (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16 : U{} + 0x7fc0u;
}

template <class S>
BN_INLINE Compute<S> widen(S value) {
  if constexpr (std::is_same_v<S, Float16>) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(value.bits));
#else
    return float16_to_float<float>(uint32_t{value.bits});
#endif
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    return bit_cast<float>(uint32_t{value.bits} << 16);
  } else {
    return value;
  }
}

template <class S>
BN_INLINE S narrow(Compute<S> value) {
  if constexpr (std::is_same_v<S, Float16>) {
#ifdef __CUDA_ARCH__
    return {__half_as_ushort(__float2half_rn(value))};
#else
    return {uint16_t(float_to_float16<uint32_t>(value))};
#endif
  } else if constexpr (std::is_same_v<S, BFloat16>) {
#ifdef __CUDA_ARCH__
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
    return {uint16_t(float_to_bfloat16<uint32_t>(value))};
#endif
  } else {
    return value;
  }
}

}  // namespace bn
