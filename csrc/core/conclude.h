// The last step for a strip of channels, which walks over all its groups in order: forward settles
// the running statistics, and backward adds up the gradients of the weight and the bias.
#pragma once

#include "core/coefficients.h"

namespace bn {

template <int K>
BN_INLINE void merge_ranks(const Problem& problem, Strip strip) {
  Totals<K> merged, part;
  for (int i = 0; i < strip.size; ++i) merged.set(i, {});
  for (Index rank = 0; rank < problem.ranks; ++rank) {
    read_table<3>(problem.rank_statistics, problem.channels, {rank, strip.first, strip.size}, part);
    for (int i = 0; i < strip.size; ++i) {
      const Total moments{part.count[i], part.first[i], part.second[i] * part.count[i]};
      merged.set(i, merge_moments(merged.get(i), moments));
    }
  }
  for (int i = 0; i < strip.size; ++i) merged.set(i, moments_to_statistics(merged.get(i)));
  write_table<3>(problem.statistics, problem.channels, strip, merged);
}

// Takes the counter as it was before the call and returns its new value, the same for every strip.
template <int K>
BN_INLINE int64_t settle_running(const Problem& problem, Strip strip, int64_t counter) {
  const Running& running = problem.running;
  if (problem.rank_statistics) merge_ranks<K>(problem, strip);
  const double limit = largest_finite(problem.parameter_dtype);
  Totals<K> estimate, batch;
  read_running(problem, strip, estimate);
  for (strip.group = 0; strip.group < problem.groups; ++strip.group) {
    read_table<3>(problem.statistics, problem.channels, strip, batch);
    const double count = batch.count[0];
    if (count == 1 && running.stand_in_for_singles) {
      write_table<3>(problem.statistics, problem.channels, strip, estimate);
      continue;
    }
    counter = int64_t(uint64_t(counter) + 1);
    if (count < 2 || !running.update) continue;
    const double factor = running.cumulative ? 1 / double(counter) : running.momentum;
    const double unbiased_factor = factor * count / (count - 1);
    for (int i = 0; i < strip.size; ++i) {
      const double mean = (1 - factor) * estimate.first[i] + factor * batch.first[i];
      const double variance = (1 - factor) * estimate.second[i] + unbiased_factor * batch.second[i];
      // One batch that is not finite must not spoil the channel for good.
      const bool finite = (fabs(mean) <= limit) & (fabs(variance) <= limit);
      estimate.first[i] = finite ? mean : estimate.first[i];
      estimate.second[i] = finite ? variance : estimate.second[i];
    }
  }
  if (running.update) {
    write_channels(running.mean, problem.parameter_dtype, strip, estimate.first);
    write_channels(running.variance, problem.parameter_dtype, strip, estimate.second);
  }
  return counter;
}

template <class T, int K>
BN_INLINE void sum_parameter_gradients(const Problem& problem, Strip strip) {
  double grad_weight[K], grad_bias[K];
  for (int i = 0; i < strip.size; ++i) grad_weight[i] = grad_bias[i] = 0;
  Totals<K> statistics, sums;
  const double eps = problem.eps;
  for (strip.group = 0; strip.group < problem.groups; ++strip.group) {
    read_table<3>(problem.statistics, problem.channels, strip, statistics);
    read_table<2>(problem.gradient_sums, problem.channels, strip, sums);
    for (int i = 0; i < strip.size; ++i) {
      grad_weight[i] +=
          covariance_sum<T>(statistics.get(i), sums.get(i)) / sqrt(statistics.second[i] + eps);
      grad_bias[i] += sums.first[i];
    }
  }
  write_channels(problem.grad_weight, problem.parameter_dtype, strip, grad_weight);
  write_channels(problem.grad_bias, problem.parameter_dtype, strip, grad_bias);
}

// `strip.group` must be 0. Takes and returns the counter, as `settle_running` does.
template <class T, bool kBackward, int K>
BN_INLINE int64_t conclude_strip(const Problem& problem, Strip strip, int64_t counter) {
  if constexpr (kBackward) {
    sum_parameter_gradients<T, K>(problem, strip);
    return counter;
  } else {
    return settle_running<K>(problem, strip, counter);
  }
}

BN_INLINE int64_t read_counter(const Running& running) {
  return running.counter ? *running.counter : 0;
}

BN_INLINE void write_counter(const Running& running, int64_t counter) {
  if (running.counter && running.update) *running.counter = counter;
}

}  // namespace bn
