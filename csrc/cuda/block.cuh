// One block's stages on its slab of a strip: reduce, merge, compute the coefficients, apply.
#pragma once

#include "core/epilogue.h"
#include "cuda/counters.cuh"
#include "cuda/loops.cuh"
#include "cuda/task.h"

namespace bn::cuda {

// L is a Loops. Totals and coefficients are valid only in their channel's leader.
template <class L>
class Block {
 public:
  using T = typename L::T;
  using Total = bn::Total<L::kBackward>;

  BN_DEVICE Block(const Launch& launch, const Task& task)
      : launch_(launch),
        problem_(launch.problem),
        plan_(launch.plan),
        task_(task),
        strip_(task.strip),
        loops_(launch.problem, launch.plan, task.strip) {}

  BN_DEVICE Total reduce() const {
    Coefficients<T, 1> own{};
    Factors factors{};
    if constexpr (kBackward) {
      Totals<1> statistics;
      if (leads()) recall_forward(problem_, own_channel(), statistics, own);
      distribute<kSlope>(loops_.walk(), strip_.size, own, factors);
    }
    Total total{};
    for (int begin = task_.first_step; begin < task_.end_step; begin += kTileSteps) {
      const int end = smaller(begin + kTileSteps, task_.end_step);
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
        total = begin == task_.first_step ? tile : merge(total, tile);
      }
    }
    return total;
  }

  // Takes the slab's total. In the last block of the strip to get here, turns it into the strip's.
  BN_DEVICE bool merge_if_last(Total& total) const {
    int part = task_.slab;
    // Once for the slab's bundle, if there are bundles, and once for the strip.
#pragma unroll 1
    for (bool in_bundle = plan_.bundles;; in_bundle = false) {
      publish_partial(part, total);
      int begin = plan_.bundles ? plan_.slabs : 0, count = plan_.strip_parts();
      unsigned* counter = strip_counter();
      if (in_bundle) {
        const int bundle = part / plan_.bundle_slabs;
        begin = bundle * plan_.bundle_slabs;
        count = smaller(plan_.bundle_slabs, plan_.slabs - begin);
        counter = launch_.counters.bundles + task_.strip_number * plan_.bundles + bundle;
        part = plan_.slabs + bundle;
      }
      if (!arrives_last(counter, count)) return false;
      total = merge_partials(begin, begin + count);
      if (!in_bundle) return true;
    }
  }

  // It also stores the strip's per-channel results, in one block of those that get here.
  BN_DEVICE void compute_coefficients(Total total, Coefficients<T, 1>& own) const {
    if (!leads()) return;
    const bool stores = plan_.shares_strips || task_.slab == 0;
    Totals<1> totals, statistics;
    totals.set(0, total);
    if constexpr (kBackward) {
      recall_forward(problem_, own_channel(), statistics, own);
      const bool stores_sums = stores && problem_.gradient_sums;
      backward_coefficients(problem_, own_channel(), stores_sums, statistics, totals, own);
      if (!problem_.has_epilogue() || has_stored_epilogue(problem_)) return;
      const double grad_weight = weight_gradient<T>(statistics.statistics(0), total, problem_.eps);
      write_channels(problem_.grad_weight, problem_.parameter_dtype, own_channel(), &grad_weight);
      write_channels(problem_.grad_bias, problem_.parameter_dtype, own_channel(), &total.terms);
    } else {
      forward_coefficients(problem_, own_channel(), stores, totals, own);
    }
  }

  BN_DEVICE void publish_coefficients(const Coefficients<T, 1>& own) const {
    if (leads()) copy_coefficients(own, published());
    announce(strip_counter());
  }

  BN_DEVICE void await_coefficients(Coefficients<T, 1>& own) const {
    wait_until(strip_counter(), plan_.strip_parts() + 1);
    if (leads()) copy_coefficients(published(), own);
  }

  BN_DEVICE void apply(const Coefficients<T, 1>& own) const {
    Factors factors;
    distribute<kApplied>(loops_.walk(), strip_.size, own, factors);
    loops_.apply(task_.first_step, task_.end_step, factors);
  }

  // It reads what `compute_coefficients` stored for each group, so the last of them runs it.
  BN_DEVICE void run_epilogue() const {
    if (problem_.groups > 1) {
      unsigned* counter = launch_.counters.groups + unsigned(task_.strip_number) % plan_.strips;
      if (!arrives_last(counter, unsigned(problem_.groups))) return;
    }
    const Strip channel{0, own_channel().first, 1};
    if constexpr (kBackward) {
      if (leads()) sum_parameter_gradients<T, 1>(problem_, channel);
    } else {
      // With momentum=None every strip reads the number of batches, so the last must advance it.
      const Running& running = problem_.running;
      const int64_t before = running.cumulative ? read_counter(running) : 0;
      const int64_t after = leads() ? update_running<1>(problem_, channel, before) : before;
      const bool advances = running.cumulative
                                ? arrives_last(launch_.counters.updates, plan_.strips)
                                : strip_.first == 0;
      if (advances && running.counter && this_thread() == 0) {
        // Only this thread writes it. An atomic spares it the wait for a load.
        atomicAdd(reinterpret_cast<unsigned long long*>(running.counter),
                  uint64_t(after) - uint64_t(before));
      }
    }
  }

 private:
  using Factors = typename L::Factors;
  static constexpr bool kBackward = L::kBackward;
  // The coefficients that applying needs come first.
  static constexpr int kApplied = kBackward ? kCoefficientCount : kSlope;

  BN_DEVICE bool leads() const { return this_thread() < strip_.size; }
  BN_DEVICE Strip own_channel() const { return {strip_.group, strip_.first + this_thread(), 1}; }
  BN_DEVICE unsigned* strip_counter() const { return launch_.counters.strips + task_.strip_number; }

  BN_DEVICE Coefficients<T, 1>& published() const {
    const Index entry = strip_.group * problem_.channels + own_channel().first;
    return static_cast<Coefficients<T, 1>*>(launch_.coefficients)[entry];
  }

  static BN_DEVICE void copy_coefficients(const Coefficients<T, 1>& from, Coefficients<T, 1>& to) {
#pragma unroll
    for (int k = 0; k < kApplied; ++k) to[k][0] = from[k][0];
  }

  // The leader's place among the partials, for a slab or, after the slabs, a bundle.
  BN_DEVICE Strip partial(int index) const {
    return {strip_.group * (plan_.slabs + plan_.bundles) + index, own_channel().first, 1};
  }

  BN_DEVICE void publish_partial(int index, Total total) const {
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

  const Launch& launch_;
  const Problem& problem_;
  const Plan& plan_;
  const Task& task_;
  const Strip& strip_;
  const L loops_;
};

}  // namespace bn::cuda
