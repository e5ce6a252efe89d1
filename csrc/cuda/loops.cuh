// The streaming loops: a thread loads a batch of steps, and then sums or applies them.
#pragma once

#include "cuda/launch.h"
#include "cuda/lean_walk.cuh"
#include "cuda/pass.cuh"

namespace bn::cuda {

// The loops that a kernel holds. The lean ones have a copy for each activation, chosen beforehand.
enum class Family {
  kGeneral,         // any layout, mask and activation
  kLeanCommon,      // no activation, or ReLU
  kLeanActivation,  // the other activations
  // Dropout has kernels of its own, so that it costs the others neither code nor registers.
  kGeneralDropout,
  kLeanDropout,
};

enum Stage { kReduce, kApply };

BN_INLINE constexpr Family lean_family(Activation activation) {
  const bool common = activation == Activation::kNone || activation == Activation::kRelu;
  return common ? Family::kLeanCommon : Family::kLeanActivation;
}

template <class S, bool kPlanes, bool kIsBackward, Family kFamily>
class Loops {
 public:
  using T = Compute<S>;
  using Walk = std::conditional_t<kPlanes, PlaneWalk<S>, ColumnWalk<S>>;
  static constexpr bool kBackward = kIsBackward;
  static constexpr bool kLean = kFamily != Family::kGeneral && kFamily != Family::kGeneralDropout;
  static constexpr bool kDrops =
      kFamily == Family::kGeneralDropout || kFamily == Family::kLeanDropout;
  static constexpr int kSlots = Walk::kSlots;
  static constexpr int kThreads = thread_limit(kLean, kDrops, kPlanes, kBackward, sizeof(S));
  using Factors = ElementCoefficients<T>[kSlots];

  BN_DEVICE Loops(const Problem& problem, const Plan& plan, const Strip& strip)
      : problem_(problem), plan_(plan), strip_(strip) {}

  // Worked out anew for each use, so that it holds no registers during the lean loops.
  BN_DEVICE Walk walk() const { return {problem_, plan_, strip_}; }

  BN_DEVICE SlotSums<T, kSlots> sum(int begin, int end, const Factors& factors) const {
    SlotSums<T, kSlots> sums{};
    const int steps = own_steps(begin, end);
    const Cursor cursor(problem_, plan_, walk(), begin, 1);
    with_fusion<kReduce>([&](auto fusion) {
      const Pass<S, kSlots, decltype(fusion)> pass(fusion, problem_, factors);
      stream<decltype(fusion), kLean && !kBackward>(
          cursor, steps,
          [&](Spot, const Packs<S>& packs) { pass.template accumulate<kBackward>(packs, sums); });
    });
    if constexpr (kLean) {
#pragma unroll
      for (int& count : sums.counts) count = steps * (Pack<S>::kLanes / kSlots);
    }
    return sums;
  }

  // Backwards, because the steps that were summed last are the likeliest to be in a cache still.
  BN_DEVICE void apply(int begin, int end, const Factors& factors) const {
    const int steps = own_steps(begin, end);
    if (steps == 0) return;
    const Cursor cursor(problem_, plan_, walk(), begin + steps - 1, -1);
    with_fusion<kApply>([&](auto fusion) {
      using Chosen = decltype(fusion);
      const Pass<S, kSlots, Chosen> pass(fusion, problem_, factors);
      stream<Chosen, false>(cursor, steps, [&](Spot spot, const Packs<S>& packs) {
        if constexpr (kBackward) {
          const auto gradients = pass.gradients(packs);
          if (!Chosen::kResidual || problem_.has(kOutput)) {
            cursor.store(kOutput, spot, gradients.input);
          }
          if (Chosen::kResidual && problem_.has(kGradResidual)) {
            cursor.store(kGradResidual, spot, gradients.residual);
          }
        } else {
          cursor.store(kOutput, spot, pass.output(packs));
        }
      });
    });
  }

 private:
  using Cursor = std::conditional_t<kLean, LeanCursor<S, kPlanes>, GeneralCursor<S, Walk>>;
  using Spot = typename Cursor::Spot;

  // How many of the steps from `begin` to `end` hold a pack for this thread. They come first.
  BN_DEVICE int own_steps(int begin, int end) const {
    return larger(smaller(walk().own_steps(), end) - begin, 0);
  }

  BN_DEVICE bool has_residual() const {
    return problem_.has(kResidual) || problem_.has(kGradResidual);
  }

  // Calls `body` with the Fusion for a stage of the problem.
  template <Stage kStage, class Body>
  BN_DEVICE void with_fusion(Body body) const {
    constexpr bool kOnlyInput = kStage == kReduce && !kBackward;
    if constexpr (kDrops && !kOnlyInput) {
      // ReLU without a residual is what usually comes before dropout.
      if constexpr (kLean) {
        if (problem_.activation == Activation::kRelu && !has_residual()) {
          return body(Fusion<Known<Activation::kRelu>, false, true>{});
        }
      }
      body(Fusion<Activation, true, true>{problem_.activation});
    } else if constexpr (!kLean) {
      if constexpr (!kDrops) {
        if (!problem_.has_extras()) return body(Fusion<Known<Activation::kNone>, false>{});
      }
      body(Fusion<Activation, !kOnlyInput>{problem_.activation});
    } else if constexpr (kOnlyInput) {
      if constexpr (kDrops || kFamily == lean_family(Activation::kReluFirst)) {
        if (problem_.activation == Activation::kReluFirst) {
          return body(Fusion<Known<Activation::kReluFirst>, false>{});
        }
      }
      body(Fusion<Known<Activation::kNone>, false>{});
    } else {
      const bool residual = has_residual();
      with_activation(problem_.activation, [&](auto activation) {
        using Kind = decltype(activation);
        if constexpr (lean_family(Kind{}) == kFamily) {
          residual ? body(Fusion<Kind, true>{}) : body(Fusion<Kind, false>{});
        }
      });
    }
  }

  // Backward needs the residual only to evaluate an activation that follows it.
  template <class Chosen>
  static constexpr bool kReadsResidual = Chosen::kResidual && (!kBackward || Chosen::kMayActivate);

  // The steps whose loads are in flight together. The general walk needs registers for itself, and
  // so does dropout.
  template <class Chosen>
  static constexpr int kBatchSteps =
      Chosen::kDropout ? (kLean ? 4 : 2) / (1 + kBackward)
      : kLean          ? ceil_div(kPacksInFlight, 1 + kBackward + kReadsResidual<Chosen>)
      : kBackward      ? 2
                       : 4 - Chosen::kResidual;

  struct NoDraws {
    BN_DEVICE explicit NoDraws(const Dropout&) {}
  };
  template <class Chosen>
  using DrawsOf = std::conditional_t<Chosen::kDropout, Draws, NoDraws>;

  // With kSplitLast, the last batch has code of its own, and the loop need not count within one.
  // That pays for the code only in forward's sums, which do the least for each pack.
  template <class Chosen, bool kSplitLast, class Consume>
  BN_DEVICE void stream(Cursor cursor, int steps, Consume consume) const {
    constexpr int kBatch = kBatchSteps<Chosen>;
    Packs<S> batch[kBatch] = {};
    const DrawsOf<Chosen> draws(problem_.dropout);
#pragma unroll 1
    for (; steps >= (kSplitLast ? kBatch : 1); steps -= kBatch) {
      run_batch<Chosen>(cursor, kSplitLast ? kBatch : steps, batch, draws, consume);
    }
    if constexpr (kSplitLast) {
      if (steps > 0) run_batch<Chosen>(cursor, steps, batch, draws, consume);
    }
  }

  template <class Chosen, int kBatch, class Consume>
  BN_DEVICE void run_batch(Cursor& cursor, int steps, Packs<S> (&batch)[kBatch],
                           [[maybe_unused]] const DrawsOf<Chosen>& draws, Consume consume) const {
    Spot spots[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Spot spot = spots[i] = cursor.next();
      const bool wanted = i < steps;
      batch[i].unpadded = cursor.unpadded_lanes(wanted, spot);
      cursor.load_if(wanted, kInput, spot, batch[i].input);
      if (kBackward) cursor.load_if(wanted, kGradOutput, spot, batch[i].grad_output);
      if (kReadsResidual<Chosen>) {
        cursor.load_if(wanted && problem_.has(kResidual), kResidual, spot, batch[i].residual);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i >= steps) break;
      if constexpr (Chosen::kDropout) batch[i].kept = cursor.kept_lanes(draws, spots[i]);
      consume(spots[i], batch[i]);
    }
  }

  const Problem& problem_;
  const Plan& plan_;
  const Strip& strip_;
};

}  // namespace bn::cuda
