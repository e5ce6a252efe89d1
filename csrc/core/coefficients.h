// From a strip's totals to the coefficients that are applied to its elements.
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

// Works out batch renormalization's r and d from the running statistics before their update.
template <int K>
BN_INLINE void record_corrections(const Problem& problem, Strip strip, const Totals<K>& batches,
                                  const Totals<K>& estimates) {
  const double eps = problem.eps, r_max = problem.r_max, d_max = problem.d_max;
  Totals<K> corrections;
  for (int i = 0; i < strip.size; ++i) {
    const Statistics batch = batches.statistics(i), estimate = estimates.statistics(i);
    const double inv_std = 1 / sqrt(estimate.variance + eps);
    const double r = sqrt(batch.variance + eps) * inv_std,
                 d = (batch.mean - estimate.mean) * inv_std;
    corrections.set(i, Correction{0.0, smaller(larger(d, -d_max), d_max),
                                  smaller(larger(r, 1 / r_max), r_max)});
  }
  write_table<3>(problem.corrections, problem.channels, strip, corrections);
}

// Backward's gain uses the weight as it is now, as stock's does. The activation's argument must be
// forward's, so scale and shift use the recorded weight and bias where there are any.
template <bool kBackward, class T, int K>
BN_INLINE void normalizing_coefficients(const Problem& problem, Strip strip, bool stores,
                                        const Totals<K>& statistics,
                                        Coefficients<T, K>& __restrict__ coefficients) {
  Totals<K> affine;
  double *bias = affine.rows[kBiasRow], *weight = affine.rows[kWeightRow], gain[K];
  const Strip in_table{0, strip.first, strip.size};
  if (problem.recalls_affine) {
    read_table<3>(problem.affine, problem.channels, in_table, affine);
  } else {
    read_channels(problem.weight, problem.parameter_dtype, strip, 1, weight);
    read_channels(problem.bias, problem.parameter_dtype, strip, 0, bias);
  }
  if constexpr (kBackward) {
    if (problem.recalls_affine && problem.weight.data) {
      read_channels(problem.weight, problem.parameter_dtype, strip, 1, gain);
    } else {
      for (int i = 0; i < strip.size; ++i) gain[i] = weight[i];
    }
  } else if (problem.affine && !problem.recalls_affine && stores && strip.group == 0) {
    for (int i = 0; i < strip.size; ++i) affine.rows[kCountRow][i] = 0;
    write_table<3>(problem.affine, problem.channels, in_table, affine);
  }
  if (problem.corrections) {
    Totals<K> corrections;
    read_table<3>(problem.corrections, problem.channels, strip, corrections);
    for (int i = 0; i < strip.size; ++i) {
      const auto correction = corrections.template get<Correction>(i);
      bias[i] += weight[i] * correction.d;
      weight[i] *= correction.r;
      if constexpr (kBackward) gain[i] *= correction.r;
    }
  }
  const double eps = problem.eps;
  for (int i = 0; i < strip.size; ++i) {
    const double mean = statistics.statistics(i).mean;
    const double std = sqrt(statistics.statistics(i).variance + eps);
    const double scale = weight[i] / std;
    coefficients[kCenter][i] = T(mean);
    coefficients[kScale][i] = T(scale);
    coefficients[kShift][i] = T(bias[i] - (mean - T(mean)) * scale);
    if constexpr (kBackward) coefficients[kGain][i] = T(gain[i] / std);
  }
}

// The sum of gradient * (input - mean), from the sums about the rounded mean.
template <class T>
BN_INLINE double covariance_sum(Statistics batch, Sums sums) {
  return sums.products - (batch.mean - T(batch.mean)) * sums.terms;
}

// Reads forward's statistics and computes its coefficients again. Backward's reduction needs the
// center, and under an activation the scale and shift too.
template <class T, int K>
BN_INLINE void recall_forward(const Problem& problem, Strip strip, Totals<K>& statistics,
                              Coefficients<T, K>& coefficients) {
  read_table<3>(problem.statistics, problem.channels, strip, statistics);
  normalizing_coefficients<true>(problem, strip, false, statistics, coefficients);
  if (!problem.input_is_output) return;
  for (int i = 0; i < strip.size; ++i) {
    coefficients[kCenter][i] = coefficients[kShift][i] = 0;
    coefficients[kScale][i] = 1;
  }
}

// Takes a strip's merged totals; those of forward become the statistics. Several threads may
// hold the same totals, and `stores` is true for the one that writes them to memory.
template <bool kBackward, int K>
BN_INLINE void record_totals(const Problem& problem, Strip strip, bool stores, Totals<K>& totals) {
  if constexpr (kBackward) {
    if (stores) write_table<2>(problem.gradient_sums, problem.channels, strip, totals);
  } else {
    for (int i = 0; i < strip.size; ++i) totals.set(i, to_statistics(totals.moments(i)));
    if (stores) write_table<3>(problem.statistics, problem.channels, strip, totals);
    // Not on a GPU, where another block may be updating the running statistics by now.
    if constexpr (K > 1) {
      if (!problem.corrections) return;
      Totals<K> estimates;
      read_running(problem, strip, estimates);
      record_corrections(problem, strip, totals, estimates);
    }
  }
}

// `totals` holds the merged moments if the problem reduces, and becomes the statistics.
template <class T, int K>
BN_INLINE void forward_coefficients(const Problem& problem, Strip strip, bool stores,
                                    Totals<K>& totals, Coefficients<T, K>& coefficients) {
  if (problem.source == Source::kBatch) {
    record_totals<false>(problem, strip, stores, totals);
  } else if (problem.source == Source::kRunning) {
    read_running(problem, strip, totals);
    if (stores && problem.statistics)
      write_table<3>(problem.statistics, problem.channels, strip, totals);
  } else {
    read_table<3>(problem.statistics, problem.channels, strip, totals);
  }
  normalizing_coefficients<false>(problem, strip, stores, totals, coefficients);
}

// Adds slope and offset to what `recall_forward` gave.
template <class T, int K>
BN_INLINE void backward_coefficients(const Problem& problem, Strip strip, bool stores,
                                     const Totals<K>& statistics, Totals<K>& sums,
                                     Coefficients<T, K>& __restrict__ coefficients) {
  if (problem.source == Source::kBatch) {
    record_totals<true>(problem, strip, stores, sums);
  } else if (problem.source == Source::kStored) {
    read_table<2>(problem.gradient_sums, problem.channels, strip, sums);
  } else {
    for (int i = 0; i < strip.size; ++i) sums.set(i, Sums{});
  }
  const double eps = problem.eps;
  for (int i = 0; i < strip.size; ++i) {
    const Statistics batch = statistics.statistics(i);
    const Sums own = sums.sums(i);
    const double spread = batch.variance + eps;
    const double share = -1 / (larger(batch.count, 1.0) * spread);
    // With two values the general formula subtracts nearly equal terms. Its exact value is
    // (gradient - mean(gradient)) * scale * eps / (variance + eps).
    const bool pair = batch.count == 2;
    const double slope = pair ? 0.0 : covariance_sum<T>(batch, own) * share;
    const double offset = own.terms * (spread * share) - slope * (batch.mean - T(batch.mean));
    coefficients[kSlope][i] = T(batch.count > 0 ? slope : 0.0);
    coefficients[kOffset][i] = T(batch.count > 0 ? offset : 0.0);
    coefficients[kGain][i] = T(coefficients[kGain][i] * (pair ? -2 * eps * share : 1.0));
  }
}

}  // namespace bn
