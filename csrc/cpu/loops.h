// The inner loops: reduce and apply, over one tile in columns or in planes.
#pragma once

#include "cpu/pass.h"

namespace bn::cpu::BN_ISA {
namespace {

// read(coefficient, strand) gives each of them.
template <class P, class Read>
BN_INLINE typename P::Factors factors(Read read) {
  typename P::Factors k;
  for (int i = 0; i < kStrands<typename P::Storage>; ++i) {
    k[i] = {read(kCenter, i), read(kScale, i),  read(kShift, i),
            read(kSlope, i),  read(kOffset, i), read(kGain, i)};
  }
  return k;
}

template <class P, class T>
BN_INLINE auto of_columns(const TileCoefficients<T>& k, Index column) {
  return factors<P>([&](int which, int strand)
                        BN_LAMBDA_INLINE { return load(k[which] + column + strand * kLanes<T>); });
}

template <class P, class T>
BN_INLINE auto of_channel(const TileCoefficients<T>& k, int channel) {
  return factors<P>([&](int which, int) BN_LAMBDA_INLINE { return broadcast(k[which][channel]); });
}

// Calls body(first, count) for each block of kBlock rows. If P unrolls, the count is a constant,
// and what is left over goes one row at a time, as do all rows if asked for `singly`.
template <class P, int kBlock, class Body>
BN_INLINE void for_each_block(Index total, bool singly, Body body) {
  Index first = 0;
  if constexpr (P::kUnrolls) {
    for (; !singly && first + kBlock <= total; first += kBlock) body(first, Count<kBlock>{});
    for (; first < total; ++first) body(first, Count<1>{});
  } else {
    for (; first < total; first += kBlock) body(first, int(smaller<Index>(kBlock, total - first)));
  }
}

// Calls body(i) for each i below `count`. Only a constant count of whole vectors is unrolled.
template <class Extent, class Number, class Body>
BN_INLINE void repeat(Number count, Body body) {
  if constexpr (std::is_same_v<Extent, Whole> && !std::is_same_v<Number, int>) {
#pragma GCC unroll 4
    for (int i = 0; i < Number::value; ++i) body(i);
  } else {
    const int end = count;
#pragma GCC unroll 1
    for (int i = 0; i < end; ++i) body(i);
  }
}

template <class P, class T = typename P::T, class S = typename P::Storage>
void reduce_columns(const Tile& tile, const TileCoefficients<T>& coefficients, TileSums<T>& sums) {
  const P pass(tile);
  const Index width = tile.width;
  for_each_block<P, kReduceRows>(tile.rows, false, [&](Index row, auto rows) BN_LAMBDA_INLINE {
    for_each_step<S, P::kStep>(0, width, [&](Index first, auto extent, auto n) BN_LAMBDA_INLINE {
      using Extent = decltype(extent);
      repeat<Extent>(n, [&](int vector) BN_LAMBDA_INLINE {
        const Index column = first + vector * kLanes<S>;
        const auto k = of_columns<P>(coefficients, column);
        typename P::Sums block;
        repeat<Extent>(rows, [&](int i) BN_LAMBDA_INLINE {
          if (vector == 0) pass.template prefetch<false>(row + i, column);
          pass.accumulate(row + i, column, extent, k, block);
        });
        for (int i = 0; i < kStrands<S>; ++i) {
          const auto add = [&](T* totals, Vector<T> more) BN_LAMBDA_INLINE {
            totals += column + i * kLanes<T>;
            store(totals, more + load(totals));
          };
          add(sums.terms, block[i].terms);
          add(sums.products, block[i].products);
          if (P::kCounts) add(sums.count, block[i].count);
        }
      });
    });
  });
}

template <class P, class T = typename P::T, class S = typename P::Storage>
void apply_columns(const Tile& tile, const TileCoefficients<T>& coefficients) {
  const P pass(tile);
  const Index width = tile.width;
  // One stream pays only where a step writes a whole cache line.
  const bool singly = tile.as_one_stream && P::kStep * kVectorBytes == kLineBytes;
  for_each_block<P, kApplyRows>(tile.rows, singly, [&](Index row, auto rows) BN_LAMBDA_INLINE {
    for_each_step<S, P::kStep>(0, width, [&](Index column, auto extent, auto n) BN_LAMBDA_INLINE {
      typename P::Factors k[n];
      for (int i = 0; i < n; ++i) k[i] = of_columns<P>(coefficients, column + i * kLanes<S>);
      repeat<decltype(extent)>(rows, [&](int i) BN_LAMBDA_INLINE {
        pass.template prefetch<true>(row + i, column);
        repeat<Whole>(n, [&](int vector) BN_LAMBDA_INLINE {
          pass.apply(row + i, column + vector * kLanes<S>, extent, k[vector]);
        });
      });
    });
  });
}

template <class P, class T = typename P::T, class S = typename P::Storage>
void reduce_planes(const Tile& tile, const TileCoefficients<T>& coefficients, TileSums<T>& sums) {
  constexpr int kVectors = P::kUnrolls ? 4 / kStrands<S> : P::kStep;
  const Index rows = tile.rows, width = tile.width;
  for (int channel = 0; channel < tile.channels; ++channel) {
    const P pass(tile, channel);
    const auto k = of_channel<P>(coefficients, channel);
    VectorSums<T> total{{}, {}, {}};
    for (Index row = 0; row < rows; ++row) {
      // Short sums that start from zero overlap in the pipeline, and round less.
      for_each_step<S, kVectors>(0, width, [&](Index first, auto extent, auto n) BN_LAMBDA_INLINE {
        typename P::Sums block;
        repeat<Whole>(n, [&](int i) BN_LAMBDA_INLINE {
          if (i % P::kStep == 0) pass.template prefetch<false>(row, first + i * kLanes<S>);
          pass.accumulate(row, first + i * kLanes<S>, extent, k, block);
        });
        if constexpr (kStrands<S> == 2) block[0].add(block[1]);
        total.add(block[0]);
      });
    }
    if (P::kCounts) sums.count[channel] = sum_lanes<T>(total.count);
    sums.terms[channel] = sum_lanes<T>(total.terms);
    sums.products[channel] = sum_lanes<T>(total.products);
  }
}

template <class P, class T = typename P::T, class S = typename P::Storage>
void apply_planes(const Tile& tile, const TileCoefficients<T>& coefficients) {
  const Index rows = tile.rows, width = tile.width;
  const int channels = tile.channels;
  for (Index row = 0; row < rows; ++row) {
    P pass(tile);
    for (int channel = 0; channel < channels; ++channel, pass.next_channel(tile)) {
      const auto k = of_channel<P>(coefficients, channel);
      pass.for_each_piece(row, width, [&](const P& own, Index begin, Index end) BN_LAMBDA_INLINE {
        for_each_step<S, P::kStep>(begin, end,
                                   [&](Index column, auto extent, auto n) BN_LAMBDA_INLINE {
                                     own.template prefetch<true>(row, column);
                                     repeat<Whole>(n, [&](int vector) BN_LAMBDA_INLINE {
                                       own.apply(row, column + vector * kLanes<S>, extent, k);
                                     });
                                   });
      });
    }
  }
}

// Calls body(storage type, whether backward) for a problem that is computed in T.
template <class T, class Body>
TileLoops<T> with_storage_and_direction(const Problem& problem, Body body) {
  const auto in_direction = [&](auto type) {
    return problem.backward ? body(type, std::true_type{}) : body(type, std::false_type{});
  };
  if constexpr (std::is_same_v<T, float>) {
    if (problem.dtype == Dtype::kFloat16) return in_direction(Float16{});
    if (problem.dtype == Dtype::kBFloat16) return in_direction(BFloat16{});
  }
  return in_direction(T{});
}

}  // namespace
}  // namespace bn::cpu::BN_ISA
