// Accurate mean and variance from one read of the data.
//
// A tile's deviations from a nearby center are summed in the compute type. If the center turns out
// to be far from the tile's mean, the tile is summed again, from cache, about a better one. Tiles
// are then merged in double, in a fixed order.
#pragma once

#include "core/scalar.h"

namespace bn {

// Of a channel's elements, with deviation = input - center: the sum of their terms, and the sum of
// term * deviation. The term is the deviation in forward, and the gradient in backward.
struct Sums {
  double count, terms, products;
};

// `squares` is the sum of (input - mean)^2.
struct Moments {
  double count, mean, squares;
};

// The variance is the biased one.
struct Statistics {
  double count, mean, variance;
};

// Batch renormalization turns the normalized value z into z * r + d.
struct Correction {
  double unused, d, r;
};

// What reducing yields for one channel, in the form that can be merged.
template <bool kBackward>
using Total = std::conditional_t<kBackward, Sums, Moments>;

// One of those structs for each of up to K channels, with a row for each member so that
// loops over channels vectorize. A GPU thread has K = 1.
template <int K>
struct Totals {
  double rows[3][K];

  template <class Triple>
  BN_INLINE Triple get(int i) const {
    return {rows[0][i], rows[1][i], rows[2][i]};
  }
  BN_INLINE Sums sums(int i) const { return get<Sums>(i); }
  BN_INLINE Moments moments(int i) const { return get<Moments>(i); }
  BN_INLINE Statistics statistics(int i) const { return get<Statistics>(i); }

  template <class Triple>
  BN_INLINE void set(int i, Triple triple) {
    const auto [count, linear, quadratic] = triple;
    rows[0][i] = count;
    rows[1][i] = linear;
    rows[2][i] = quadratic;
  }
};

// The rows of Totals, by what they hold.
constexpr int kCountRow = 0, kTermsRow = 1, kProductsRow = 2, kMeanRow = 1, kVarianceRow = 2;
constexpr int kBiasRow = 1, kWeightRow = 2;

// A second attempt is close to the mean, and a third is exact for a constant channel.
constexpr int kCenteringAttempts = 3;

template <class T>
BN_INLINE T tile_mean(T center, Sums sums) {
  return T(center + sums.terms / larger(sums.count, 1.0));
}

// Whether products - terms^2 / count would lose more than three bits, or the products overflowed.
BN_INLINE bool is_off_center(Sums sums) {
  return (sums.terms * sums.terms > 0.875 * sums.count * sums.products) |
         (sums.products == HUGE_VAL);
}

BN_INLINE Moments tile_moments(double center, Sums sums) {
  const double offset = sums.terms / larger(sums.count, 1.0);
  const double squares = sums.products - offset * sums.terms;
  return {sums.count, sums.count > 0 ? center + offset : 0.0, squares < 0 ? 0.0 : squares};
}

BN_INLINE Moments merge(Moments a, Moments b) {
  const double count = a.count + b.count;
  const double gap = b.mean - a.mean;
  const double step = gap * (b.count / larger(count, 1.0));
  return {count, a.mean + step, a.squares + b.squares + a.count * step * gap};
}

// Backward has its count from the statistics, and so does not add one up.
BN_INLINE Sums merge(Sums a, Sums b) { return {0.0, a.terms + b.terms, a.products + b.products}; }

template <bool kBackward, int K>
BN_INLINE void merge_into(Totals<K>& __restrict__ totals, const Totals<K>& __restrict__ more,
                          int size) {
  using Triple = Total<kBackward>;
  for (int i = 0; i < size; ++i) {
    totals.set(i, merge(totals.template get<Triple>(i), more.template get<Triple>(i)));
  }
}

BN_INLINE Moments to_moments(Statistics batch) {
  return {batch.count, batch.mean, batch.variance * batch.count};
}

// An overflow becomes NaN: an infinite variance would quietly turn the whole channel into its bias.
BN_INLINE Statistics to_statistics(Moments moments) {
  const double variance = moments.squares / larger(moments.count, 1.0);
  return {moments.count, moments.mean, variance < HUGE_VAL ? variance : double(NAN)};
}

}  // namespace bn
