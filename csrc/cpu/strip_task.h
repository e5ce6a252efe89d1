// One thread's steps on a strip: reduce its slabs, compute the coefficients, and apply them.
#pragma once

#include "cpu/tile_cursor.h"

// For callers of shared code. Its lambdas must be inlined too, or a copy with wide instructions
// would lie outside this instruction set's namespace.
#define BN_FLATTEN __attribute__((flatten))

namespace bn::cpu::BN_ISA {

template <class T, bool kBackward>
class StripTask {
 public:
  explicit StripTask(const Job& job) : problem_(job.problem), plan_(job.plan), cursor_(job) {}

  // Strips are numbered through all groups.
  BN_FLATTEN void begin(Index number) {
    const Index first = number % plan_.strips * plan_.strip_channels;
    strip_ = {number / plan_.strips, first,
              int(smaller<Index>(plan_.strip_channels, problem_.channels - first))};
    if constexpr (kBackward) recall_forward(problem_, strip_, statistics_, coefficients_);
  }

  void reduce_strip() {
    reduce_slab(0, totals_);
    for (Index slab = 1; slab < plan_.slabs; ++slab) {
      reduce_slab(slab, slab_totals_);
      merge_into<kBackward>(totals_, slab_totals_, strip_.size);
    }
  }

  // `partials` is a table with a group for each slab of each ghost batch.
  void reduce_slab_into(Index slab, double* partials) {
    reduce_slab(slab, slab_totals_);
    write_table<3>(partials, problem_.channels,
                   {strip_.group * plan_.slabs + slab, strip_.first, strip_.size}, slab_totals_);
  }

  BN_FLATTEN void compute_coefficients(bool stores) {
    if constexpr (kBackward) {
      backward_coefficients(problem_, strip_, stores, statistics_, totals_, coefficients_);
    } else {
      forward_coefficients(problem_, strip_, stores, totals_, coefficients_);
    }
  }

  void apply(Range slabs) {
    if (!problem_.applies()) return;
    cursor_.begin(plan_.apply, strip_);
    cursor_.use(coefficients_, kBackward ? kCoefficientCount : kSlope);
    const Index begin = share(plan_.apply.tiles, plan_.slabs, slabs.begin).begin;
    const Index end = share(plan_.apply.tiles, plan_.slabs, slabs.end - 1).end;
    for (Index tile = begin; tile < end && cursor_.open(tile); ++tile) cursor_.apply();
    if (plan_.streams_output) finish_streaming();
  }

 private:
  void reduce_slab(Index slab, StripTotals& totals) {
    cursor_.begin(plan_.reduce, strip_);
    if constexpr (kBackward) cursor_.use(coefficients_, kSlope);
    const Range tiles = share(plan_.reduce.tiles, plan_.slabs, slab);
    bool first = true;
    for (Index tile = tiles.begin; tile < tiles.end && cursor_.open(tile); ++tile, first = false) {
      StripTotals& target = first ? totals : tile_totals_;
      if constexpr (kBackward) {
        cursor_.reduce(target);
      } else {
        if (first) guess_centers(target);
        take_moments(target);
      }
      if (!first) merge_into<kBackward>(totals, tile_totals_, strip_.size);
    }
    if (first) {
      for (int i = 0; i < strip_.size; ++i) totals.set(i, Sums{});
    }
  }

  void guess_centers(StripTotals& sums) {
    T* centers = coefficients_[kCenter];
    const int size = strip_.size;
    for (int i = 0; i < size; ++i) centers[i] = 0;
    cursor_.use(coefficients_, 1);
    cursor_.sample(sums);
    for (int i = 0; i < size; ++i) centers[i] = tile_mean(T(0), sums.sums(i));
    cursor_.use(coefficients_, 1);
  }

  void take_moments(StripTotals& sums) {
    T* centers = coefficients_[kCenter];
    const int size = strip_.size;
    for (int attempt = 1;; ++attempt) {
      cursor_.reduce(sums);
      int64_t off_center = 0;
      for (int i = 0; i < size; ++i) off_center += is_off_center(sums.sums(i));
      if (!off_center || attempt == kCenteringAttempts) break;
      for (int i = 0; i < size; ++i) {
        if (is_off_center(sums.sums(i))) centers[i] = tile_mean(centers[i], sums.sums(i));
      }
      cursor_.use(coefficients_, 1);
    }
    for (int i = 0; i < size; ++i) sums.set(i, tile_moments(centers[i], sums.sums(i)));
  }

  const Problem& problem_;
  const Plan& plan_;
  Strip strip_;
  alignas(64) TileCoefficients<T> coefficients_;
  alignas(64) StripTotals statistics_, totals_, slab_totals_, tile_totals_;
  TileCursor<T> cursor_;
};

}  // namespace bn::cpu::BN_ISA
