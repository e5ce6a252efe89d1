// The inner loops: reduce and apply, over one tile in columns or in planes.
#include "cpu/pass.h"

namespace bn::cpu::BN_ISA {
namespace {

template <class T>
BN_INLINE ElementCoefficients<Vector<T>> of_columns(const TileCoefficients<T>& k, Index column) {
  return {load<T>(k[kCenter] + column), load<T>(k[kScale] + column),  load<T>(k[kShift] + column),
          load<T>(k[kSlope] + column),  load<T>(k[kOffset] + column), load<T>(k[kGain] + column)};
}

template <class T>
BN_INLINE ElementCoefficients<Vector<T>> of_channel(const TileCoefficients<T>& k, int channel) {
  return {broadcast(k[kCenter][channel]), broadcast(k[kScale][channel]),
          broadcast(k[kShift][channel]),  broadcast(k[kSlope][channel]),
          broadcast(k[kOffset][channel]), broadcast(k[kGain][channel])};
}

// Calls body(first, count) for whole blocks of kBlock, then for what is left, one at a time.
template <int kBlock, class Body>
BN_INLINE void for_each_block(Index total, Body body) {
  Index first = 0;
  if constexpr (kBlock > 1) {
    for (; first + kBlock <= total; first += kBlock) body(first, Count<kBlock>{});
  }
  for (; first < total; ++first) body(first, Count<1>{});
}

template <class P, class T = typename P::T>
void reduce_columns(const Tile& tile, const TileCoefficients<T>& coefficients, TileSums<T>& sums) {
  const P pass(tile);
  const Index width = tile.width;
  for_each_block<kReduceRows>(tile.rows, [&](Index row, auto rows) BN_LAMBDA_INLINE {
    for_each_step<T, P::kStep>(width, [&](Index first, auto extent, auto n) BN_LAMBDA_INLINE {
      for (int i = 0; i < rows; ++i) pass.template prefetch<false>(row + i, first);
      for (int vector = 0; vector < n; ++vector) {
        const Index column = first + vector * kLanes<T>;
        const auto k = of_columns(coefficients, column);
        VectorSums<T> block = VectorSums<T>::none();
        for (int i = 0; i < rows; ++i) pass.accumulate(row + i, column, extent, k, block);
        block.add({load<T>(sums.count + column), load<T>(sums.terms + column),
                   load<T>(sums.products + column)});
        store<T>(sums.terms + column, block.terms);
        store<T>(sums.products + column, block.products);
        if (P::kCounts) store<T>(sums.count + column, block.count);
      }
    });
  });
}

template <class P, class T = typename P::T>
void apply_columns(const Tile& tile, const TileCoefficients<T>& coefficients) {
  const P pass(tile);
  const Index width = tile.width;
  for_each_block<kApplyRows>(tile.rows, [&](Index row, auto rows) BN_LAMBDA_INLINE {
    for_each_step<T, P::kStep>(width, [&](Index column, auto extent, auto n) BN_LAMBDA_INLINE {
      typename P::Factors k[n];
      for (int i = 0; i < n; ++i) k[i] = of_columns(coefficients, column + i * kLanes<T>);
      for (int i = 0; i < rows; ++i) {
        pass.template prefetch<true>(row + i, column);
        pass.apply(row + i, column, extent, k);
      }
    });
  });
}

template <class P, class T = typename P::T>
void reduce_planes(const Tile& tile, const TileCoefficients<T>& coefficients, TileSums<T>& sums) {
  const Index rows = tile.rows, width = tile.width;
  for (int channel = 0; channel < tile.channels; ++channel) {
    const P pass(tile, channel);
    const auto k = of_channel(coefficients, channel);
    VectorSums<T> total{};
    for (Index row = 0; row < rows; ++row) {
      // Short sums that start from zero overlap in the pipeline, and round less.
      for_each_step<T, 4>(width, [&](Index first, auto extent, auto n) BN_LAMBDA_INLINE {
        VectorSums<T> block = VectorSums<T>::none();
        for (int i = 0; i < n; ++i) {
          if (i % P::kStep == 0) pass.template prefetch<false>(row, first + i * kLanes<T>);
          pass.accumulate(row, first + i * kLanes<T>, extent, k, block);
        }
        total.add(block);
      });
    }
    if (P::kCounts) sums.count[channel] = sum_lanes<T>(total.count);
    sums.terms[channel] = sum_lanes<T>(total.terms);
    sums.products[channel] = sum_lanes<T>(total.products);
  }
}

template <class P, class T = typename P::T>
void apply_planes(const Tile& tile, const TileCoefficients<T>& coefficients) {
  const Index rows = tile.rows, width = tile.width;
  const int channels = tile.channels;
  for (Index row = 0; row < rows; ++row) {
    P pass(tile);
    for (int channel = 0; channel < channels; ++channel, pass.next_channel(tile)) {
      const auto own = of_channel(coefficients, channel);
      for_each_step<T, P::kStep>(width, [&](Index column, auto extent, auto n) BN_LAMBDA_INLINE {
        typename P::Factors k[n];
        for (auto& each : k) each = own;
        pass.template prefetch<true>(row, column);
        pass.apply(row, column, extent, k);
      });
    }
  }
}

template <class S, bool kBackward, bool kExtras, Activation kActivation>
TileLoops<Compute<S>> loops_of(Layout layout) {
  using Applying = Pass<S, kBackward, kExtras, kActivation>;
  using Reducing = Pass<S, kBackward, kExtras, while_reducing(kActivation, kBackward)>;
  if (layout == Layout::kPlanes) return {reduce_planes<Reducing>, apply_planes<Applying>};
  return {reduce_columns<Reducing>, apply_columns<Applying>};
}

template <class S, bool kBackward>
TileLoops<Compute<S>> loops_in_direction(const Phase& phase, Layout layout) {
  // The commonest cases have loops that need not ask which operands there are.
  if (!phase.has(kMask) && !phase.has(kResidual) && !phase.has(kGradResidual)) {
    switch (phase.activation) {
      case Activation::kNone:
        return loops_of<S, kBackward, false, Activation::kNone>(layout);
      case Activation::kRelu:
        return loops_of<S, kBackward, false, Activation::kRelu>(layout);
      case Activation::kReluFirst:
        return loops_of<S, kBackward, false, Activation::kReluFirst>(layout);
      default:
        break;
    }
  }
  return with_activation(phase.activation, [&](auto activation) {
    return loops_of<S, kBackward, true, Activation(decltype(activation){})>(layout);
  });
}

template <class S>
TileLoops<Compute<S>> loops_for(const Problem& problem, const Phase& phase, Layout layout) {
  return problem.backward ? loops_in_direction<S, true>(phase, layout)
                          : loops_in_direction<S, false>(phase, layout);
}

}  // namespace

template <>
TileLoops<float> select_loops(const Problem& problem, const Phase& phase, Layout layout) {
  if (problem.dtype == Dtype::kFloat16) return loops_for<Float16>(problem, phase, layout);
  if (problem.dtype == Dtype::kBFloat16) return loops_for<BFloat16>(problem, phase, layout);
  return loops_for<float>(problem, phase, layout);
}

template <>
TileLoops<double> select_loops(const Problem& problem, const Phase& phase, Layout layout) {
  return loops_for<double>(problem, phase, layout);
}

}  // namespace bn::cpu::BN_ISA
