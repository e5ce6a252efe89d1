// The epilogue: the last step for a strip of channels, which walks over all its groups in order.
// Forward updates the running statistics, and backward adds up the gradients of weight and bias.
#pragma once

#include "core/coefficients.h"

namespace bn {

template <int K>
BN_INLINE void merge_ranks(const Problem& problem, Strip strip) {
  Totals<K> merged, part;
  for (int i = 0; i < strip.size; ++i) merged.set(i, Moments{});
  for (Index rank = 0; rank < problem.ranks; ++rank) {
    read_table<3>(problem.rank_statistics, problem.channels, {rank, strip.first, strip.size}, part);
    for (int i = 0; i < strip.size; ++i) {
      merged.set(i, merge(merged.moments(i), to_moments(part.statistics(i))));
    }
  }
  for (int i = 0; i < strip.size; ++i) merged.set(i, to_statistics(merged.moments(i)));
  write_table<3>(problem.statistics, problem.channels, strip, merged);
}

// A batch of fewer than two values, or one that is not finite, must not spoil a channel for good.
BN_INLINE bool is_usable(Statistics batch, double limit) {
  return (batch.count >= 2) & (fabs(batch.mean) <= limit) & (batch.variance <= limit);
}

BN_INLINE Statistics blend(Statistics estimate, Statistics batch, double factor, double unbiasing) {
  // Adding 0 turns a mean of -0 into +0, since `average` gives -0 a meaning.
  return {0.0, (1 - factor) * estimate.mean + factor * batch.mean + 0.0,
          (1 - factor) * estimate.variance + unbiasing * batch.variance};
}

// The update for momentum=None, where batch number n has the weight 1 / n. If a channel skips batch
// 1, that would leave its initial 0 and 1 in the average. The counter serves all channels, so the
// channel notes the skip by a mean of -0, and its first usable batch then gets the whole weight.
BN_INLINE Statistics average(Statistics estimate, Statistics batch, int64_t counter, double limit) {
  const bool is_initial = estimate.mean == 0 && estimate.variance == 1;
  if (!is_usable(batch, limit)) {
    return is_initial && counter == 1 ? Statistics{0.0, -0.0, 1.0} : estimate;
  }
  const double factor =
      is_initial && bit_cast<int64_t>(estimate.mean) < 0 ? 1 : 1 / double(counter);
  return blend(estimate, batch, factor, factor * batch.count / (batch.count - 1));
}

template <int K>
BN_INLINE void add_to_pool(const Problem& problem, Strip strip, const Totals<K>& batches) {
  Totals<K> pool;
  strip.group = 0;
  read_table<3>(problem.running.pool, problem.channels, strip, pool);
  for (int i = 0; i < strip.size; ++i) {
    pool.set(i, merge(pool.moments(i), to_moments(batches.statistics(i))));
  }
  write_table<3>(problem.running.pool, problem.channels, strip, pool);
}

// Takes the counter as it was before the call and returns its new value, the same for every strip.
// `kMayCorrect` is off where the code must stay small, and is never asked to renormalize.
template <int K, bool kMayCorrect = false>
BN_INLINE int64_t update_running(const Problem& problem, Strip strip, int64_t counter) {
  const Running& running = problem.running;
  // Half-precision buffers overflow to infinity, as stock's do.
  const double limit = running.dtype == Dtype::kFloat64 ? DBL_MAX : FLT_MAX;
  const bool writes_buffers = running.update && !running.pool;
  Totals<K> estimates, batches;
  read_running(problem, strip, estimates);
  for (strip.group = 0; strip.group < problem.groups; ++strip.group) {
    read_table<3>(problem.statistics, problem.channels, strip, batches);
    const double count = batches.statistics(0).count;
    const bool stands_in = count == 1 && running.stand_in_for_singles;
    if (kMayCorrect && problem.corrections && !running.has_corrected) {
      record_corrections(problem, strip, stands_in ? estimates : batches, estimates);
    }
    if (running.update && running.pool) add_to_pool(problem, strip, batches);
    if (stands_in) {
      write_table<3>(problem.statistics, problem.channels, strip, estimates);
      continue;
    }
    counter = int64_t(uint64_t(counter) + 1);
    if (!writes_buffers) continue;
    if (running.cumulative) {
      for (int i = 0; i < strip.size; ++i) {
        estimates.set(i, average(estimates.statistics(i), batches.statistics(i), counter, limit));
      }
      continue;
    }
    const double factor = running.momentum, unbiasing = factor * count / larger(count - 1, 1.0);
    for (int i = 0; i < strip.size; ++i) {
      const Statistics estimate = estimates.statistics(i), batch = batches.statistics(i);
      const Statistics blended = blend(estimate, batch, factor, unbiasing);
      const bool usable = is_usable(batch, limit);
      estimates.rows[kMeanRow][i] = usable ? blended.mean : estimate.mean;
      estimates.rows[kVarianceRow][i] = usable ? blended.variance : estimate.variance;
    }
  }
  if (writes_buffers) {
    write_channels(running.mean, running.dtype, strip, estimates.rows[kMeanRow]);
    write_channels(running.variance, running.dtype, strip, estimates.rows[kVarianceRow]);
  }
  return counter;
}

// One group's share of the weight's gradient.
template <class T>
BN_INLINE double weight_gradient(Statistics batch, Sums sums, double eps) {
  return covariance_sum<T>(batch, sums) / sqrt(batch.variance + eps);
}

template <class T, int K>
BN_INLINE void sum_parameter_gradients(const Problem& problem, Strip strip) {
  double grad_weight[K], grad_bias[K];
  for (int i = 0; i < strip.size; ++i) grad_weight[i] = grad_bias[i] = 0;
  Totals<K> batches, totals;
  const double eps = problem.eps;
  for (strip.group = 0; strip.group < problem.groups; ++strip.group) {
    read_table<3>(problem.statistics, problem.channels, strip, batches);
    read_table<2>(problem.gradient_sums, problem.channels, strip, totals);
    double own[K];
    for (int i = 0; i < strip.size; ++i) {
      own[i] = weight_gradient<T>(batches.statistics(i), totals.sums(i), eps);
    }
    if (problem.corrections) {
      Totals<K> corrections;
      read_table<3>(problem.corrections, problem.channels, strip, corrections);
      for (int i = 0; i < strip.size; ++i) {
        const auto correction = corrections.template get<Correction>(i);
        own[i] = own[i] * correction.r + totals.sums(i).terms * correction.d;
      }
    }
    for (int i = 0; i < strip.size; ++i) {
      grad_weight[i] += own[i];
      grad_bias[i] += totals.sums(i).terms;
    }
  }
  write_channels(problem.grad_weight, problem.parameter_dtype, strip, grad_weight);
  write_channels(problem.grad_bias, problem.parameter_dtype, strip, grad_bias);
}

// `strip.group` must be 0. Takes and returns the counter, as `update_running` does.
template <class T, bool kBackward, int K>
BN_INLINE int64_t strip_epilogue(const Problem& problem, Strip strip, int64_t counter) {
  if constexpr (kBackward) {
    sum_parameter_gradients<T, K>(problem, strip);
    return counter;
  } else {
    if (problem.rank_statistics) merge_ranks<K>(problem, strip);
    return update_running<K, true>(problem, strip, counter);
  }
}

BN_INLINE int64_t read_counter(const Running& running) {
  return running.counter ? *running.counter : 0;
}

BN_INLINE void write_counter(const Running& running, int64_t counter) {
  if (running.counter && running.update) *running.counter = counter;
}

}  // namespace bn
