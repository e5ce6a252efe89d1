// One block's stages on its slab of a strip: reduce, merge, compute the coefficients, apply.
#pragma once

#include "core/epilogue.h"
#include "cuda/loops.cuh"

namespace bn::cuda {

// L is a Loops. A total is valid only in its channel's leader.
template <class L>
class Block {
 public:
  using Total = bn::Total<L::kBackward>;

  BN_DEVICE Block(const Launch& launch, Strip strip, int slab)
      : launch_(launch),
        problem_(launch.problem),
        plan_(launch.plan),
        strip_(strip),
        slab_(slab),
        loops_(launch.problem, launch.plan, strip) {}

  BN_DEVICE Total reduce() const {
    Coefficients<T, 1> own{};
    Factors factors{};
    if constexpr (kBackward) {
      Totals<1> statistics;
      if (leads()) recall_forward(problem_, own_channel(), statistics, own);
      distribute<kSlope>(loops_.walk(), strip_.size, own, factors);
    }
    Total total{};
    for (int begin = first_step(); begin < end_step(); begin += kTileSteps) {
      const int end = smaller(begin + kTileSteps, end_step());
      Sums sums;
      // Forward starts about zero, and moves the centers only if the data asks for it.
#pragma unroll 1
      for (int attempt = 1;; ++attempt) {
        const auto slots = loops_.sum(begin, end, factors);
        sums = add_up<!kBackward>(plan_, strip_.size, slots, loops_.walk().sum_grid());
        if (kBackward || attempt == kCenteringAttempts) break;
        const bool off_center = leads() && is_off_center(sums);
        if (!__syncthreads_or(off_center)) break;
        if (off_center) own[kCenter][0] = tile_mean(own[kCenter][0], sums);
        distribute<1>(loops_.walk(), strip_.size, own, factors);
      }
      if (!leads()) continue;
      if constexpr (kBackward) {
        total = merge(total, sums);
      } else {
        const Moments tile = tile_moments(own[kCenter][0], sums);
        total = begin == first_step() ? tile : merge(total, tile);
      }
    }
    return total;
  }

  BN_DEVICE void publish_slab(Total total) const { publish(slab_, total); }

  // The first blocks of a strip merge one bundle each.
  BN_DEVICE void merge_bundle() const {
    if (slab_ >= plan_.bundles) return;
    const int first = slab_ * plan_.bundle_slabs;
    publish(plan_.slabs + slab_,
            merge_partials(first, smaller(first + plan_.bundle_slabs, plan_.slabs)));
  }

  BN_DEVICE Total merge_strip() const {
    return merge_partials(plan_.bundles ? plan_.slabs : 0, plan_.slabs + plan_.bundles);
  }

  BN_DEVICE void apply(Total total) const {
    Coefficients<T, 1> own{};
    if (leads()) compute_coefficients(total, own);
    if (problem_.applies()) {
      Factors factors;
      distribute<kBackward ? kCoefficientCount : kSlope>(loops_.walk(), strip_.size, own, factors);
      loops_.apply(first_step(), end_step(), factors);
    }
    // It reads what `compute_coefficients` stored. Here it does not hold up the block's other
    // threads.
    if (!kBackward && plan_.runs_epilogue && slab_ == 0 && leads()) update_running_statistics();
  }

 private:
  using T = typename L::T;
  using Factors = typename L::Factors;
  static constexpr bool kBackward = L::kBackward;

  BN_DEVICE bool leads() const { return this_thread() < strip_.size; }
  BN_DEVICE Strip own_channel() const { return {strip_.group, strip_.first + this_thread(), 1}; }
  BN_DEVICE int first_step() const { return slab_ * plan_.slab_steps; }
  BN_DEVICE int end_step() const { return first_step() + plan_.slab_steps; }

  // The leader's place among the partials, for a slab or, after the slabs, a bundle.
  BN_DEVICE Strip partial(int index) const {
    return {strip_.group * (plan_.slabs + plan_.bundles) + index, own_channel().first, 1};
  }

  BN_DEVICE void publish(int index, Total total) const {
    if (!leads()) return;
    Totals<1> totals;
    totals.set(0, total);
    write_table<3>(launch_.partials, problem_.channels, partial(index), totals);
  }

  // Forward sums the parts about the mean of the first that is not empty. Unlike merging them pair
  // by pair, that takes one division in all.
  BN_DEVICE Total merge_partials(int begin, int end) const {
    if (!leads()) return {};
    Sums sums{};
    double center = 0;
#pragma unroll 4
    for (int index = begin; index < end; ++index) {
      Totals<1> totals;
      read_table<3>(launch_.partials, problem_.channels, partial(index), totals);
      if constexpr (kBackward) {
        sums = merge(sums, totals.sums(0));
      } else {
        const Moments part = totals.moments(0);
        if (sums.count == 0) center = part.mean;
        const double gap = part.mean - center, terms = part.count * gap;
        sums = {sums.count + part.count, sums.terms + terms,
                sums.products + (part.squares + terms * gap)};
      }
    }
    if constexpr (kBackward) {
      return sums;
    } else {
      return tile_moments(center, sums);
    }
  }

  // Of the blocks that share a strip, the first stores its per-channel results.
  BN_DEVICE void compute_coefficients(Total total, Coefficients<T, 1>& own) const {
    Totals<1> totals, statistics;
    totals.set(0, total);
    if constexpr (kBackward) {
      recall_forward(problem_, own_channel(), statistics, own);
      const bool stores_sums = slab_ == 0 && problem_.gradient_sums;
      backward_coefficients(problem_, own_channel(), stores_sums, statistics, totals, own);
      if (slab_ != 0 || !plan_.runs_epilogue) return;
      const double grad_weight = weight_gradient<T>(statistics.statistics(0), total, problem_.eps);
      write_channels(problem_.grad_weight, problem_.parameter_dtype, own_channel(), &grad_weight);
      write_channels(problem_.grad_bias, problem_.parameter_dtype, own_channel(), &total.terms);
    } else {
      forward_coefficients(problem_, own_channel(), slab_ == 0, totals, own);
    }
  }

  BN_DEVICE void update_running_statistics() const {
    // The kernel has advanced the counter already.
    const int64_t counter = problem_.running.cumulative ? read_counter(problem_.running) : 1;
    update_running<1>(problem_, own_channel(), int64_t(uint64_t(counter) - 1));
  }

  const Launch& launch_;
  const Problem& problem_;
  const Plan& plan_;
  const Strip strip_;
  const int slab_;
  const L loops_;
};

}  // namespace bn::cuda
