// Chooses among the inner loops that have dropout.
#include "cpu/loops.h"

namespace bn::cpu::BN_ISA {
namespace {

template <class S, bool kBackward, Extras kExtras, Activation kActivation = Activation::kNone>
TileLoops<Compute<S>> loops_of(Layout layout) {
  using P = Pass<S, kBackward, kExtras, kActivation, true>;
  const bool planes = layout == Layout::kPlanes;
  TileLoops<Compute<S>> loops{nullptr, planes ? apply_planes<P> : apply_columns<P>};
  if constexpr (kBackward) loops.reduce = planes ? reduce_planes<P> : reduce_columns<P>;
  return loops;
}

// The blocks that most models repeat have loops of their own. All else shares one, which keeps the
// build short.
template <class S, bool kBackward>
TileLoops<Compute<S>> loops_in_direction(const Phase& phase, Layout layout) {
  if constexpr (std::is_same_v<S, float>) {
    if (!phase.has(kMask) && !phase.has(kResidual) && !phase.has(kGradResidual)) {
      switch (phase.activation) {
        case Activation::kNone:
          return loops_of<S, kBackward, Extras::kNone>(layout);
        case Activation::kRelu:
          return loops_of<S, kBackward, Extras::kNone, Activation::kRelu>(layout);
        case Activation::kReluFirst:
          return loops_of<S, kBackward, Extras::kNone, Activation::kReluFirst>(layout);
        case Activation::kLeakyRelu:
          return loops_of<S, kBackward, Extras::kNone, Activation::kLeakyRelu>(layout);
        default:
          break;
      }
    }
  }
  return loops_of<S, kBackward, Extras::kAnyWithActivation>(layout);
}

template <class S>
TileLoops<Compute<S>> loops_for(const Problem& problem, const Phase& phase, Layout layout) {
  return problem.backward ? loops_in_direction<S, true>(phase, layout)
                          : loops_in_direction<S, false>(phase, layout);
}

}  // namespace

template <>
TileLoops<float> select_dropout_loops(const Problem& problem, const Phase& phase, Layout layout) {
  if (problem.dtype == Dtype::kFloat16) return loops_for<Float16>(problem, phase, layout);
  if (problem.dtype == Dtype::kBFloat16) return loops_for<BFloat16>(problem, phase, layout);
  return loops_for<float>(problem, phase, layout);
}

template <>
TileLoops<double> select_dropout_loops(const Problem& problem, const Phase& phase, Layout layout) {
  return loops_for<double>(problem, phase, layout);
}

}  // namespace bn::cpu::BN_ISA
