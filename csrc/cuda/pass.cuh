// What forward and backward do with one pack. Masks, residuals and activations only change how it
// is loaded and stored.
#pragma once

#include "core/element.h"
#include "cuda/team.cuh"

namespace bn::cuda {

// The compiler needs more registers for the same work from architecture 10.0 on.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
constexpr int kPlainBatch = 3;
#else
constexpr int kPlainBatch = 4;
#endif

template <class T>
struct ScalarMath {
  using Scalar = T;

  static BN_INLINE T mul_add(T a, T b, T c) { return std::fma(a, b, c); }
  static BN_INLINE T erfc(T x) { return std::erfc(x); }

  // The card's own instructions are within a few units in the last place.
  static BN_INLINE T reciprocal(T x) {
#ifdef __CUDA_ARCH__
    if (sizeof(T) == 4) return __fdividef(1, x);
#endif
    return 1 / x;
  }

  static BN_INLINE T exp(T x) {
#ifdef __CUDA_ARCH__
    if (sizeof(T) == 4) return __expf(x);
#endif
    return std::exp(x);
  }
};

template <class S, class Layout, bool kIsBackward, bool kExtras>
class Pass {
 public:
  using T = Compute<S>;
  using Walk = Layout;
  static constexpr bool kBackward = kIsBackward;
  static constexpr int kLanes = Walk::kLanes, kSlots = Walk::kSlots;
  static constexpr int kThreads = thread_limit(kSlots == 1, kBackward, kExtras);
  // Steps whose loads are in flight together: as many as the registers hold.
  static constexpr int kBatch = kBackward ? (kExtras ? kMaxThreads / kThreads : 2)
                                : kExtras ? 2
                                          : kPlainBatch;

  struct Inputs {
    Site site;
    unsigned valid;  // the site's lanes, less the padding
    Pack<S> input, grad_output, residual;
  };

  struct Sums {
    T terms[kSlots], products[kSlots];
    unsigned counts[ceil_div(kLanes, 4)];  // a byte for each lane

    BN_DEVICE void count(unsigned lanes) {
#pragma unroll
      for (int i = 0; i < kLanes; i += 4) counts[i / 4] += (lanes >> i & 15) * 0x204081 & 0x1010101;
    }

    BN_DEVICE void read_counts(T (&slots)[kSlots]) const {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        slots[lane % kSlots] += T(counts[lane / 4] >> lane % 4 * 8 & 255);
      }
    }
  };

  using Factors = ElementCoefficients<T>[kSlots];

  BN_DEVICE Pass(const Problem& problem, const Plan& plan, Strip strip, int slab)
      : problem_(problem),
        plan_(plan),
        walk_(problem, plan, strip),
        first_step_(slab * plan.slab_steps) {}

  BN_DEVICE const Walk& walk() const { return walk_; }

  // A step at or beyond `end` is empty. If `seen`, `keep` has had the step.
  template <bool kApplying>
  BN_DEVICE Inputs fetch(Index step, Index end, bool seen) const {
    Inputs inputs{};
    inputs.site = walk_.site(first_step_ + step);
    if (step >= end) inputs.site.lanes = 0;
    const bool masked = kExtras && problem_.masked();
    inputs.valid = masked ? walk_.unpadded_lanes(inputs.site) : inputs.site.lanes;
    if (seen && step < plan_.cached_steps) {
      inputs.input = Pack<S>::read(cache(step, 0));
      if (kBackward) inputs.grad_output = Pack<S>::read(cache(step, 1));
      if (kBackward && has_residual()) inputs.residual = Pack<S>::read(cache(step, 2));
    } else {
      inputs.input = load(kInput, inputs.site);
      if (kBackward) inputs.grad_output = load(kGradOutput, inputs.site);
      if (kBackward && has_residual()) inputs.residual = load(kResidual, inputs.site);
    }
    if (kApplying && !kBackward && has_residual()) inputs.residual = load(kResidual, inputs.site);
    return inputs;
  }

  // Holds a step on chip, if it fits. A thread reads back only what it wrote, so no barrier
  // follows.
  BN_DEVICE void keep(Index step, const Inputs& inputs) const {
    if (step >= plan_.cached_steps) return;
    inputs.input.write(cache(step, 0));
    if (kBackward) inputs.grad_output.write(cache(step, 1));
    if (kBackward && has_residual()) inputs.residual.write(cache(step, 2));
  }

  BN_DEVICE void accumulate(const Inputs& inputs, const Factors& factors, Sums& sums) const {
    // A constant here strips the selects from the common case.
    if (!kExtras && inputs.valid == Pack<S>::kAllLanes) {
      accumulate_lanes(inputs, Pack<S>::kAllLanes, factors, sums);
    } else {
      accumulate_lanes(inputs, inputs.valid, factors, sums);
    }
  }

  BN_DEVICE void apply(const Inputs& inputs, const Factors& factors) const {
    Pack<S> output{}, grad_residual{};
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const ElementCoefficients<T>& k = factors[lane % kSlots];
      const T input = widen(inputs.input.get(lane));
      const T deviation = Formula::prepare(activation(), input) - k.center;
      const bool valid = !kExtras || inputs.valid >> lane & 1;
      T result;
      if constexpr (kBackward) {
        const T incoming = gradient(inputs, lane, deviation, k);
        grad_residual.set(lane, narrow<S>(valid ? incoming : T(0)));
        result =
            Formula::unprepare(activation(), input, Formula::grad_input(incoming, deviation, k));
      } else {
        result = Formula::activate(activation(), pre_activation(inputs, lane, deviation, k),
                                   T(problem_.negative_slope));
      }
      output.set(lane, narrow<S>(valid ? result : T(0)));
    }
    if (!kExtras || problem_.has(kOutput)) store(kOutput, inputs.site, output);
    if (kExtras && kBackward && problem_.has(kGradResidual)) {
      store(kGradResidual, inputs.site, grad_residual);
    }
  }

 private:
  using Formula = Element<ScalarMath<T>, T>;

  BN_DEVICE bool has_residual() const { return kExtras && problem_.has(kResidual); }
  BN_DEVICE Activation activation() const {
    return kExtras ? problem_.activation : Activation::kNone;
  }

  BN_DEVICE uint4* cache(Index step, int operand) const {
    const int row = int(step) * plan_.cached_operands + operand;
    return reinterpret_cast<uint4*>(shared_memory()) + row * plan_.threads + threadIdx.x;
  }

  BN_DEVICE Pack<S> load(Operand operand, Site site) const {
    return load_pack<S>(walk_.place(operand, site), plan_.extents[operand], site.lanes);
  }

  BN_DEVICE void store(Operand operand, Site site, const Pack<S>& pack) const {
    store_pack(walk_.place(operand, site), pack, site.lanes);
  }

  BN_DEVICE T pre_activation(const Inputs& inputs, int lane, T deviation,
                             const ElementCoefficients<T>& k) const {
    const T normalized = Formula::normalize(deviation, k);
    return has_residual() ? normalized + widen(inputs.residual.get(lane)) : normalized;
  }

  // The gradient with respect to the normalized value.
  BN_DEVICE T gradient(const Inputs& inputs, int lane, T deviation,
                       const ElementCoefficients<T>& k) const {
    return Formula::deactivate(activation(), pre_activation(inputs, lane, deviation, k),
                               T(problem_.negative_slope), widen(inputs.grad_output.get(lane)));
  }

  BN_DEVICE void accumulate_lanes(const Inputs& inputs, unsigned valid, const Factors& factors,
                                  Sums& sums) const {
    sums.count(valid);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const int slot = lane % kSlots;
      const T value = Formula::prepare(activation(), widen(inputs.input.get(lane)));
      const T deviation = value - factors[slot].center;
      const T term = kBackward ? gradient(inputs, lane, deviation, factors[slot]) : deviation;
      if (valid >> lane & 1) {
        sums.terms[slot] += term;
        sums.products[slot] = std::fma(term, deviation, sums.products[slot]);
      }
    }
  }

  const Problem& problem_;
  const Plan& plan_;
  const Walk walk_;
  const Index first_step_;
};

}  // namespace bn::cuda
