// How the threads of a block pass per-channel numbers through shared memory. Every thread of the
// block must make each of these calls.
//
// Shared memory starts with the block's task. While summing, there follow the terms, products and
// counts of every thread's slots, and then each channel's sums. At other times the coefficients do.
#pragma once

#include "core/element.h"
#include "cuda/walk.cuh"

namespace bn::cuda {

#ifdef __CUDACC__
BN_DEVICE char* shared_memory() {
  extern __shared__ uint4 aligned_shared_memory[];
  return reinterpret_cast<char*>(aligned_shared_memory);
}
#endif

template <class T>
BN_DEVICE T* shared_array(int offset) {
  return reinterpret_cast<T*>(shared_memory() + kTaskBytes + offset);
}

// One thread's sums over a tile, with a slot for each channel that it meets.
template <class T, int kSlots>
struct SlotSums {
  T terms[kSlots], products[kSlots];
  int counts[kSlots];
};

// The sums of each channel over all threads, in its leader. Backward needs no counts.
template <bool kCounts, class T, int kSlots>
BN_DEVICE Sums add_up(const Plan& plan, int channels, const SlotSums<T, kSlots>& own,
                      SumGrid grid) {
  static_assert(kTileSteps * kPackBytes <= UINT16_MAX);
  T* terms = shared_array<T>(0);
  T* products = shared_array<T>(plan.products_offset);
  uint16_t* counts = shared_array<uint16_t>(plan.counts_offset);
  T* channel_sums = shared_array<T>(plan.channel_sums_offset);
  const int thread = this_thread();
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    const unsigned index = exchange_slot(thread * kSlots) + slot;
    terms[index] = own.terms[slot];
    products[index] = own.products[slot];
    if (kCounts) counts[index] = uint16_t(own.counts[slot]);
  }
  __syncthreads();

  // Scaled down by a power of two, the sum of finite slots cannot overflow.
  const T multiple = T(2 << (31 - __clz(grid.outer_count * grid.inner_count)));
  const T weight = T(1 / float(multiple));
  const int channel = thread >> (__ffs(plan.team) - 1), member = thread & (plan.team - 1);
  T sums[3] = {};
#pragma unroll 1
  for (int outer = 0; channel < channels && outer < grid.outer_count; ++outer) {
    const int first = channel * grid.channel_step + outer * grid.outer_step;
#pragma unroll 4
    for (int inner = member; inner < grid.inner_count; inner += plan.team) {
      const unsigned index = exchange_slot(first + inner * grid.inner_step);
      if (kCounts) sums[kCountRow] += T(counts[index]);
      sums[kTermsRow] = std::fma(terms[index], weight, sums[kTermsRow]);
      sums[kProductsRow] = std::fma(products[index], weight, sums[kProductsRow]);
    }
  }
#pragma unroll 1
  for (int distance = 1; distance < plan.team; distance *= 2) {
#pragma unroll
    for (int row = !kCounts; row < 3; ++row) sums[row] += __shfl_xor_sync(~0u, sums[row], distance);
  }
  if (channel < channels && member == 0) {
#pragma unroll
    for (int row = 0; row < 3; ++row) channel_sums[3 * channel + row] = sums[row];
  }
  __syncthreads();

  if (thread >= channels) return {};
  const T* found = channel_sums + 3 * thread;
  return {found[kCountRow], found[kTermsRow] * double(multiple),
          found[kProductsRow] * double(multiple)};
}

// Hands the leaders' first kCount coefficients to the threads whose slots hold their channels.
template <int kCount, class Walk, class T>
BN_DEVICE void distribute(const Walk& walk, int channels, const Coefficients<T, 1>& own,
                          ElementCoefficients<T> (&factors)[Walk::kSlots]) {
  T* table = shared_array<T>(0);
  // A leader may still be reading its sums.
  __syncthreads();
  if (this_thread() < channels) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) table[this_thread() * kCoefficientCount + k] = own[k][0];
  }
  __syncthreads();
  int slot_channels[Walk::kSlots];
  walk.find_channels(slot_channels);
#pragma unroll
  for (int slot = 0; slot < Walk::kSlots; ++slot) {
    const T* row = table + slot_channels[slot] * kCoefficientCount;
    const auto get = [&](int k) { return k < kCount ? row[k] : T(0); };
    factors[slot] = {get(kCenter), get(kScale), get(kShift), get(kSlope), get(kOffset), get(kGain)};
  }
  __syncthreads();
}

}  // namespace bn::cuda
