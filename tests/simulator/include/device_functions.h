// The part of CUDA C++ that the kernels use, in plain C++. Grids have one dimension.
#pragma once

#include <cstring>

#include "scheduler.h"

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};

// A built-in variable, whose `x` is that of the running fiber.
template <unsigned simulator::Position::* kField>
struct BuiltIn {
  struct {
    operator unsigned() const { return simulator::position().*kField; }
  } x;
};
inline BuiltIn<&simulator::Position::thread> threadIdx;
inline BuiltIn<&simulator::Position::block> blockIdx;
inline BuiltIn<&simulator::Position::threads> blockDim;
inline BuiltIn<&simulator::Position::blocks> gridDim;

inline char* shared_memory() { return simulator::position().shared_memory; }

inline void __syncthreads(int site = __builtin_LINE()) { simulator::meet_block(site, false); }
inline int __syncthreads_or(int vote, int site = __builtin_LINE()) {
  return simulator::meet_block(site, vote);
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int lane_mask, int site = __builtin_LINE()) {
  if (lanes != ~0u) simulator::fail("a shuffle leaves out some lanes");
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = simulator::swap_in_warp(site, bits, lane_mask);
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Fibers take turns, so any addition is atomic. ThreadSanitizer still sees a racing reader.
inline void atomicAdd(unsigned long long* address, unsigned long long value) { *address += value; }

inline void __nanosleep(unsigned) { simulator::sleep_until_a_write(); }

inline int __clz(int value) { return __builtin_clz(value); }
inline int __ffs(int value) { return __builtin_ffs(value); }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return uint64_t(__uint128_t(a) * b >> 64); }

// A card faults on a vector access that is not aligned. Copying is the load, assigning the store.
struct uint4 {
  unsigned x, y, z, w;

  uint4(unsigned x, unsigned y, unsigned z, unsigned w) : x(x), y(y), z(z), w(w) {}
  uint4(const uint4& source) { memcpy(static_cast<void*>(this), aligned(&source), sizeof source); }
  void operator=(const uint4& value) { memcpy(aligned(this), &value, sizeof value); }

 private:
  static void* aligned(const uint4* address) {
    if (reinterpret_cast<uintptr_t>(address) % 16) simulator::fail("misaligned vector access");
    return const_cast<uint4*>(address);
  }
};

inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
