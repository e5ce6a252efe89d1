// Reading and writing the per-channel numbers of a strip.
#pragma once

#include "core/moments.h"
#include "core/problem.h"

namespace bn {

// A tensor made from a byte buffer can lie at any address, which only the CPU can read.
template <class S>
BN_INLINE S read_element(const char* data, Index index) {
#ifdef __CUDA_ARCH__
  return reinterpret_cast<const S*>(data)[index];
#else
  S value;
  memcpy(&value, data + index * Index(sizeof(S)), sizeof(S));
  return value;
#endif
}

template <class S>
BN_INLINE void write_element(char* data, Index index, S value) {
#ifdef __CUDA_ARCH__
  reinterpret_cast<S*>(data)[index] = value;
#else
  memcpy(data + index * Index(sizeof(S)), &value, sizeof(S));
#endif
}

// Half types move as plain integers, which compilers vectorize where they would not a struct.
template <class S>
using Raw = std::conditional_t<sizeof(S) == 2, uint16_t, S>;

BN_INLINE void read_channels(Series series, Dtype dtype, Strip strip, double absent,
                             double* __restrict__ values) {
  if (!series.data) {
    for (int i = 0; i < strip.size; ++i) values[i] = absent;
    return;
  }
  with_storage_type(dtype, [=](auto type) {
    using S = decltype(type);
    for (int i = 0; i < strip.size; ++i) {
      values[i] = widen(S{read_element<Raw<S>>(series.data, (strip.first + i) * series.stride)});
    }
  });
}

BN_INLINE void write_channels(Series series, Dtype dtype, Strip strip,
                              const double* __restrict__ values) {
  if (!series.data) return;
  with_storage_type(dtype, [=](auto type) {
    using S = decltype(type);
    for (int i = 0; i < strip.size; ++i) {
      write_element(series.data, (strip.first + i) * series.stride,
                    bit_cast<Raw<S>>(narrow<S>(Compute<S>(values[i]))));
    }
  });
}

// A table in memory is (groups, kRows, channels). With kRows = 2 it leaves out the counts.
template <int kRows, int K>
BN_INLINE void read_table(const double* table, Index channels, Strip strip,
                          Totals<K>& __restrict__ totals) {
  const double* last = table + ((strip.group + 1) * kRows - 1) * channels + strip.first;
  for (int i = 0; i < strip.size; ++i) {
    totals.set(i, Sums{kRows == 3 ? last[i - 2 * channels] : 0.0, last[i - channels], last[i]});
  }
}

template <int kRows, int K>
BN_INLINE void write_table(double* table, Index channels, Strip strip,
                           const Totals<K>& __restrict__ totals) {
  double* last = table + ((strip.group + 1) * kRows - 1) * channels + strip.first;
  for (int i = 0; i < strip.size; ++i) {
    if (kRows == 3) last[i - 2 * channels] = totals.rows[0][i];
    last[i - channels] = totals.rows[1][i];
    last[i] = totals.rows[2][i];
  }
}

template <int K>
BN_INLINE void read_running(const Problem& problem, Strip strip, Totals<K>& statistics) {
  for (int i = 0; i < strip.size; ++i) statistics.rows[kCountRow][i] = 0;
  read_channels(problem.running.mean, problem.running.dtype, strip, 0, statistics.rows[kMeanRow]);
  read_channels(problem.running.variance, problem.running.dtype, strip, 1,
                statistics.rows[kVarianceRow]);
}

}  // namespace bn
