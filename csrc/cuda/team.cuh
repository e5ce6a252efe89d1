// A channel's team: neighbouring threads of one warp that add up its sums. Every thread of the
// block must make each of these calls.
#pragma once

#include "cuda/walk.cuh"

namespace bn::cuda {

#ifdef __CUDACC__
BN_DEVICE char* shared_memory() {
  extern __shared__ uint4 aligned_shared_memory[];
  return reinterpret_cast<char*>(aligned_shared_memory);
}
#endif

class Team {
 public:
  BN_DEVICE Team(const Plan& plan, Strip strip) : plan_(plan), strip_(strip) {}

  BN_DEVICE int channel() const { return this_thread() >> (__ffs(plan_.team) - 1); }
  BN_DEVICE int member() const { return this_thread() & (plan_.team - 1); }
  BN_DEVICE bool has_channel() const { return channel() < strip_.size; }
  BN_DEVICE bool leads() const { return has_channel() && member() == 0; }
  BN_DEVICE Strip own_strip() const { return {strip_.group, strip_.first + channel(), 1}; }

  // The total of the team's channel over the slots of all threads. Double cannot overflow.
  template <class T, int kSlots>
  BN_DEVICE double add_up(const T (&slots)[kSlots], SumGrid grid) const {
    T* exchange = reinterpret_cast<T*>(shared_memory() + plan_.exchange_offset);
    const int first_slot = this_thread() * kSlots;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      exchange[exchange_slot(first_slot + slot)] = slots[slot];
    }
    __syncthreads();
    double total = 0;
#pragma unroll 1
    for (int row = member(); has_channel() && row < grid.rows; row += plan_.team) {
      const int first = channel() * grid.channel_step + row * grid.row_step;
#pragma unroll 1
      for (int i = 0; i < grid.columns; ++i) total += exchange[exchange_slot(first + i)];
    }
    __syncthreads();
    for (int distance = 1; distance < plan_.team; distance *= 2) total += across(total, distance);
    return total;
  }

  // The slabs' totals of the team's channel, merged in a fixed order. Right for the leader.
  template <bool kBackward>
  BN_DEVICE Total<kBackward> merge_slabs(const double* partials, Index channels) const {
    Total<kBackward> total{};
    for (int slab = member(); has_channel() && slab < plan_.slabs; slab += plan_.team) {
      Totals<1> part;
      read_table<3>(partials, channels, partial_strip(slab), part);
      total = merge(total, part.get<Total<kBackward>>(0));
    }
    for (int distance = 1; distance < plan_.team; distance *= 2) {
      const auto [count, linear, quadratic] = total;
      total = merge(
          total, {across(count, distance), across(linear, distance), across(quadratic, distance)});
    }
    return total;
  }

  BN_DEVICE Strip partial_strip(int slab) const {
    return {strip_.group * plan_.slabs + slab, strip_.first + channel(), 1};
  }

 private:
  template <class T>
  static BN_DEVICE T across(T value, int distance) {
    return __shfl_xor_sync(~0u, value, distance);
  }

  const Plan& plan_;
  const Strip strip_;
};

}  // namespace bn::cuda
