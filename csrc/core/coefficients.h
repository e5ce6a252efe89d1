// Finalizing: from a strip's totals to the coefficients that are applied to its elements.
#pragma once

#include "core/channels.h"

namespace bn {

// With deviation = input - center:
//   normalized = deviation * scale + shift
//   grad_input = (gradient + deviation * slope + offset) * gain
// The center is the mean rounded to the compute type. Shift and offset carry what rounding lost.
enum Coefficient { kCenter, kScale, kShift, kSlope, kOffset, kGain, kCoefficientCount };

template <class T, int K>
struct Coefficients {
  T values[kCoefficientCount][K];

  BN_INLINE T* operator[](int coefficient) { return values[coefficient]; }
  BN_INLINE const T* operator[](int coefficient) const { return values[coefficient]; }
};

template <class T, int K>
BN_INLINE void normalizing_coefficients(const Problem& problem, Strip strip,
                                        const Totals<K>& statistics,
                                        Coefficients<T, K>& __restrict__ coefficients) {
  double weight[K], bias[K];
  read_channels(problem.weight, problem.parameter_dtype, strip, 1, weight);
  read_channels(problem.bias, problem.parameter_dtype, strip, 0, bias);
  const double eps = problem.eps;
  for (int i = 0; i < strip.size; ++i) {
    const double mean = statistics.first[i];
    const double scale = weight[i] / sqrt(statistics.second[i] + eps);
    coefficients[kCenter][i] = T(mean);
    coefficients[kScale][i] = T(scale);
    coefficients[kShift][i] = T(bias[i] - (mean - T(mean)) * scale);
  }
}

// The sum of gradient * (input - mean), from the sums about the rounded mean.
template <class T>
BN_INLINE double covariance_sum(Total statistics, Total sums) {
  return sums.second - (statistics.first - T(statistics.first)) * sums.first;
}

// Backward starts here: its reduction already needs the center, and the rest for an activation.
template <class T, int K>
BN_INLINE void recall_forward(const Problem& problem, Strip strip, Totals<K>& statistics,
                              Coefficients<T, K>& coefficients) {
  read_table<3>(problem.statistics, problem.channels, strip, statistics);
  normalizing_coefficients(problem, strip, statistics, coefficients);
}

// Takes a strip's merged totals; those of forward become the statistics. Of several workers that
// hold them, only one `stores`.
template <bool kBackward, int K>
BN_INLINE void record_totals(const Problem& problem, Strip strip, bool stores, Totals<K>& totals) {
  if constexpr (kBackward) {
    if (stores) write_table<2>(problem.gradient_sums, problem.channels, strip, totals);
  } else {
    for (int i = 0; i < strip.size; ++i) totals.set(i, moments_to_statistics(totals.get(i)));
    if (stores) write_table<3>(problem.statistics, problem.channels, strip, totals);
  }
}

// `totals` holds the merged moments if the problem reduces, and becomes the statistics.
template <class T, int K>
BN_INLINE void finalize_forward(const Problem& problem, Strip strip, bool stores, Totals<K>& totals,
                                Coefficients<T, K>& coefficients) {
  if (problem.source == Source::kBatch) {
    record_totals<false>(problem, strip, stores, totals);
  } else if (problem.source == Source::kRunning) {
    read_running(problem, strip, totals);
    if (stores && problem.statistics)
      write_table<3>(problem.statistics, problem.channels, strip, totals);
  } else {
    read_table<3>(problem.statistics, problem.channels, strip, totals);
  }
  normalizing_coefficients(problem, strip, totals, coefficients);
}

// Adds slope, offset and gain to what `recall_forward` gave.
template <class T, int K>
BN_INLINE void finalize_backward(const Problem& problem, Strip strip, bool stores,
                                 const Totals<K>& statistics, Totals<K>& sums,
                                 Coefficients<T, K>& __restrict__ coefficients) {
  if (problem.source == Source::kBatch) {
    record_totals<true>(problem, strip, stores, sums);
  } else if (problem.source == Source::kStored) {
    read_table<2>(problem.gradient_sums, problem.channels, strip, sums);
  } else {
    for (int i = 0; i < strip.size; ++i) sums.set(i, {});
  }
  const double eps = problem.eps;
  for (int i = 0; i < strip.size; ++i) {
    const Total batch = statistics.get(i);
    const double spread = batch.second + eps;
    const double share = -1 / (larger(batch.count, 1.0) * spread);
    // Of two values, the slope cancels all of the gradient but a fraction that rounding would
    // drown.
    const bool pair = batch.count == 2;
    const double slope = pair ? 0.0 : covariance_sum<T>(batch, sums.get(i)) * share;
    const double offset = sums.first[i] * (spread * share) - slope * (batch.first - T(batch.first));
    coefficients[kSlope][i] = T(batch.count > 0 ? slope : 0.0);
    coefficients[kOffset][i] = T(batch.count > 0 ? offset : 0.0);
    coefficients[kGain][i] = T(coefficients[kScale][i] * (pair ? -2 * eps * share : 1.0));
  }
}

}  // namespace bn
