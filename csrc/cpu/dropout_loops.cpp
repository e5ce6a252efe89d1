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

// The blocks that most models repeat, in float32 or under autocast, have loops of their own. All
// else shares one, which keeps the build short.
template <class S, bool kBackward>
TileLoops<Compute<S>> loops_in_direction(const Phase& phase, Layout layout) {
  if constexpr (std::is_same_v<S, float> || std::is_same_v<S, BFloat16>) {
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

}  // namespace

template <class T>
TileLoops<T> select_dropout_loops(const Problem& problem, const Phase& phase, Layout layout) {
  return with_storage_and_direction<T>(problem, [&](auto type, auto backward) {
    return loops_in_direction<decltype(type), backward>(phase, layout);
  });
}

template TileLoops<float> select_dropout_loops(const Problem&, const Phase&, Layout);
template TileLoops<double> select_dropout_loops(const Problem&, const Phase&, Layout);

}  // namespace bn::cpu::BN_ISA
