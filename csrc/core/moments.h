// Accurate mean and variance from one read of the data.
//
// A tile's deviations from a nearby center are summed in the compute type. If the center turns out
// to be far from the tile's mean, the tile is summed again, from cache, about a better one. Tiles
// are then merged in double, in a fixed order.
#pragma once

#include "core/scalar.h"

namespace bn {

// What reducing yields for one channel.
//   forward, one tile: count, sum of deviations, sum of their squares
//   forward, merged:   count, mean, sum of squared deviations from the mean
//   backward:          unused, sum of gradients, sum of gradient times deviation
struct Total {
  double count, first, second;
};

// The same for up to K channels, laid out for vector instructions. A GPU thread has K = 1.
template <int K>
struct Totals {
  double count[K], first[K], second[K];

  BN_INLINE Total get(int i) const { return {count[i], first[i], second[i]}; }
  BN_INLINE void set(int i, Total total) {
    count[i] = total.count;
    first[i] = total.first;
    second[i] = total.second;
  }
};

// A second attempt is close to the mean, and a third is exact for a constant channel.
constexpr int kCenteringAttempts = 3;

template <class T>
BN_INLINE T tile_mean(T center, Total sums) {
  return T(center + sums.first / larger(sums.count, 1.0));
}

// Whether taking the mean out of the squares would cancel over three bits, or they overflowed.
BN_INLINE bool is_off_center(Total sums) {
  return (sums.first * sums.first > 0.875 * sums.count * sums.second) | (sums.second == HUGE_VAL);
}

BN_INLINE Total tile_moments(double center, Total sums) {
  const double offset = sums.first / larger(sums.count, 1.0);
  const double squares = sums.second - offset * sums.first;
  return {sums.count, sums.count > 0 ? center + offset : 0.0, squares < 0 ? 0.0 : squares};
}

BN_INLINE Total merge_moments(Total a, Total b) {
  const double count = a.count + b.count;
  const double gap = b.first - a.first;
  const double step = gap * (b.count / larger(count, 1.0));
  return {count, a.first + step, a.second + b.second + a.count * step * gap};
}

template <bool kBackward>
BN_INLINE Total merge(Total a, Total b) {
  if constexpr (kBackward) {
    return {0.0, a.first + b.first, a.second + b.second};
  } else {
    return merge_moments(a, b);
  }
}

template <bool kBackward, int K>
BN_INLINE void merge_into(Totals<K>& __restrict__ totals, const Totals<K>& __restrict__ more,
                          int size) {
  for (int i = 0; i < size; ++i) totals.set(i, merge<kBackward>(totals.get(i), more.get(i)));
}

// Count, mean and biased variance. An overflow becomes NaN: infinity would quietly normalize the
// whole channel to its bias.
BN_INLINE Total moments_to_statistics(Total moments) {
  const double variance = moments.second / larger(moments.count, 1.0);
  return {moments.count, moments.first, variance < HUGE_VAL ? variance : double(NAN)};
}

}  // namespace bn
