// Chooses among the inner loops that have no dropout.
#include "cpu/loops.h"

namespace bn::cpu::BN_ISA {
namespace {

template <class S, bool kBackward, Extras kExtras, Activation kActivation>
TileLoops<Compute<S>> loops_of(Layout layout) {
  using Applying = Pass<S, kBackward, kExtras, kActivation>;
  using Reducing = Pass<S, kBackward, kExtras, while_reducing(kActivation, kBackward)>;
  if (layout == Layout::kPlanes) return {reduce_planes<Reducing>, apply_planes<Applying>};
  return {reduce_columns<Reducing>, apply_columns<Applying>};
}

// The common cases have loops that need not ask which operands there are. Beside an exponential,
// asking costs next to nothing.
template <class S, bool kBackward>
TileLoops<Compute<S>> loops_in_direction(const Phase& phase, Layout layout) {
  const bool has_residual = phase.has(kResidual) || phase.has(kGradResidual);
  return with_activation(phase.activation, [&](auto known) {
    constexpr Activation kActivation = decltype(known){};
    if constexpr (derivative_of(kActivation) != Derivative::kCostly) {
      if (!has_residual && !phase.has(kMask)) {
        return loops_of<S, kBackward, Extras::kNone, kActivation>(layout);
      }
    }
    if constexpr (kActivation == Activation::kNone) {
      if (!has_residual && !phase.one_flag_a_row) {
        return loops_of<S, kBackward, Extras::kMask, kActivation>(layout);
      }
    }
    return loops_of<S, kBackward, Extras::kAny, kActivation>(layout);
  });
}

}  // namespace

template <class T>
TileLoops<T> select_loops(const Problem& problem, const Phase& phase, Layout layout) {
  return with_storage_and_direction<T>(problem, [&](auto type, auto backward) {
    return loops_in_direction<decltype(type), backward>(phase, layout);
  });
}

template TileLoops<float> select_loops(const Problem&, const Phase&, Layout);
template TileLoops<double> select_loops(const Problem&, const Phase&, Layout);

}  // namespace bn::cpu::BN_ISA
