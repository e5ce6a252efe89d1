// One block's steps on its slab of a strip: reduce, compute the coefficients, apply.
#pragma once

#include "core/epilogue.h"
#include "cuda/launch.h"
#include "cuda/pass.cuh"

namespace bn::cuda {

// A thread sums this many steps in the compute type before the block merges them in double.
constexpr Index kTileSteps = 64;
static_assert(kTileSteps < 256, "a lane's count is one byte");

template <class P>
class Block {
 public:
  using Total = bn::Total<P::kBackward>;

  BN_DEVICE Block(const Launch& launch, Strip strip, int slab)
      : launch_(launch),
        problem_(launch.problem),
        plan_(launch.plan),
        slab_(slab),
        team_(launch.plan, strip),
        pass_(launch.problem, launch.plan, strip, slab) {}

  // The slab's total of a channel, in that channel's leader.
  BN_DEVICE Total reduce() const {
    Coefficients<T, 1> own{};
    if (kBackward && team_.leads()) {
      Totals<1> statistics;
      recall_forward(problem_, team_.own_strip(), statistics, own);
    }
    Factors factors{};
    if constexpr (kBackward) distribute<kSlope>(own, factors);
    Total total{};
    for (Index begin = 0; begin < plan_.slab_steps; begin += kTileSteps) {
      const Index end = smaller(begin + kTileSteps, plan_.slab_steps);
      Sums sums;
      // Forward starts about zero, and moves the centers only if the data asks for it.
      for (int attempt = 1;; ++attempt) {
        sums = sum_tile(begin, end, attempt > 1, factors);
        if (kBackward || attempt == kCenteringAttempts) break;
        const bool off_center = team_.leads() && is_off_center(sums);
        if (!__syncthreads_or(off_center)) break;
        if (off_center) own[kCenter][0] = tile_mean(own[kCenter][0], sums);
        distribute<1>(own, factors);
      }
      if (!team_.leads()) continue;
      if constexpr (kBackward) {
        total = merge(total, sums);
      } else {
        total = merge(total, tile_moments(own[kCenter][0], sums));
      }
    }
    return total;
  }

  BN_DEVICE void publish(Total total) const {
    if (!team_.leads()) return;
    Totals<1> totals;
    totals.set(0, total);
    write_table<3>(launch_.partials, problem_.channels, team_.partial_strip(slab_), totals);
  }

  BN_DEVICE Total merge_slabs() const {
    return team_.merge_slabs<kBackward>(launch_.partials, problem_.channels);
  }

  BN_DEVICE void apply_total(Total total) const {
    Coefficients<T, 1> own{};
    const Strip channel = team_.own_strip();
    if (team_.leads()) {
      Totals<1> totals, statistics;
      totals.set(0, total);
      if constexpr (kBackward) {
        recall_forward(problem_, channel, statistics, own);
        backward_coefficients(problem_, channel, slab_ == 0, statistics, totals, own);
      } else {
        forward_coefficients(problem_, channel, slab_ == 0, totals, own);
      }
    }
    if (problem_.applies()) {
      Factors factors{};
      distribute<kBackward ? kCoefficientCount : kSlope>(own, factors);
      apply(factors);
    }
    if (plan_.runs_epilogue && slab_ == 0 && team_.leads()) {
      const int64_t counter = problem_.running.cumulative ? read_counter(problem_.running) : 0;
      strip_epilogue<T, kBackward, 1>(problem_, channel, counter);
    }
  }

 private:
  using T = typename P::T;
  using Factors = typename P::Factors;
  using Inputs = typename P::Inputs;
  static constexpr bool kBackward = P::kBackward;
  static constexpr int kBatch = P::kBatch;

  // Hands the leaders' first kCount coefficients to the threads that hold their channels.
  template <int kCount>
  BN_DEVICE void distribute(const Coefficients<T, 1>& own, Factors& factors) const {
    T* table = reinterpret_cast<T*>(shared_memory() + plan_.coefficient_offset);
    if (team_.leads()) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) table[team_.channel() * kCoefficientCount + k] = own[k][0];
    }
    __syncthreads();
#pragma unroll
    for (int slot = 0; slot < P::kSlots; ++slot) {
      const T* row = table + pass_.walk().channel(slot) * kCoefficientCount;
      const auto get = [&](int k) { return k < kCount ? row[k] : T(0); };
      factors[slot] = {get(kCenter), get(kScale),  get(kShift),
                       get(kSlope),  get(kOffset), get(kGain)};
    }
    __syncthreads();
  }

  BN_DEVICE Sums sum_tile(Index begin, Index end, bool seen, const Factors& factors) const {
    typename P::Sums sums{};
#pragma unroll 1
    for (Index step = begin; step < end; step += kBatch) {
      Inputs batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = pass_.template fetch<false>(step + i, end, seen);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (!seen) pass_.keep(step + i, batch[i]);
        pass_.accumulate(batch[i], factors, sums);
      }
    }
    const SumGrid grid = pass_.walk().sum_grid();
    T counts[P::kSlots] = {};
    sums.read_counts(counts);
    return {kBackward ? 0.0 : team_.add_up(counts, grid), team_.add_up(sums.terms, grid),
            team_.add_up(sums.products, grid)};
  }

  // Backwards, because the steps that did not fit on chip came last and may still be in L2.
  BN_DEVICE void apply(const Factors& factors) const {
    const Index end = plan_.slab_steps;
#pragma unroll 1
    for (Index step = (end - 1) / kBatch * kBatch; step >= 0; step -= kBatch) {
      Inputs batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = pass_.template fetch<true>(step + i, end, true);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) pass_.apply(batch[i], factors);
    }
  }

  const Launch& launch_;
  const Problem& problem_;
  const Plan& plan_;
  const int slab_;
  const Team team_;
  const P pass_;
};

}  // namespace bn::cuda
