// What forward and backward compute from one pack of each operand.
#pragma once

#include "cuda/exchange.cuh"

namespace bn::cuda {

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

// What a loop fuses. `Kind` is Known<...>, or Activation for a loop that looks at every pack. A
// loop with kResidual also serves a problem without one, by adding zeros.
template <class Kind, bool kHasResidual, bool kHasDropout = false>
struct Fusion {
  static constexpr bool kResidual = kHasResidual, kDropout = kHasDropout;
  // Whether an activation may follow the normalization.
  static constexpr bool kMayActivate = !std::is_same_v<Kind, Known<Activation::kNone>> &&
                                       !std::is_same_v<Kind, Known<Activation::kReluFirst>>;
  Kind activation;

  template <class Body>
  BN_DEVICE void with_known_activation(Body body) const {
    if constexpr (std::is_same_v<Kind, Activation>) {
      with_activation(activation, body);
    } else {
      body(activation);
    }
  }
};

template <class S>
struct Packs {
  Pack<S> input, grad_output, residual;
  unsigned unpadded;  // a bit for each lane that counts
  unsigned kept;      // and for each that dropout keeps
};

template <class S, int kSlots, class Fusion>
class Pass {
 public:
  using T = Compute<S>;
  using Factors = ElementCoefficients<T>[kSlots];

  BN_DEVICE Pass(Fusion fusion, const Problem& problem, const Factors& factors)
      : fusion_(fusion),
        negative_slope_(T(problem.negative_slope)),
        dropout_scale_(T(problem.dropout.scale)),
        factors_(factors) {}

  template <bool kBackward>
  BN_DEVICE void accumulate(const Packs<S>& packs, SlotSums<T, kSlots>& sums) const {
    const Lanes deviations = deviations_of(packs);
    const Lanes terms = kBackward ? gradients_of(packs, deviations) : deviations;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!(packs.unpadded >> lane & 1)) continue;
      const int slot = lane % kSlots;
      sums.counts[slot] += 1;
      sums.terms[slot] += terms.at[lane];
      sums.products[slot] = std::fma(terms.at[lane], deviations.at[lane], sums.products[slot]);
    }
  }

  BN_DEVICE Pack<S> output(const Packs<S>& packs) const {
    Lanes values = pre_activations(packs, deviations_of(packs));
    fusion_.with_known_activation([&](auto activation) {
#pragma unroll
      for (T& z : values.at) z = Formula::activate(activation, z, negative_slope_);
    });
    return narrowed(dropped(values, packs.kept), packs.unpadded);
  }

  struct Gradients {
    Pack<S> input, residual;
  };

  BN_DEVICE Gradients gradients(const Packs<S>& packs) const {
    const Lanes deviations = deviations_of(packs), incoming = gradients_of(packs, deviations);
    Lanes values;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      values.at[lane] = Formula::unprepare(
          fusion_.activation, widen(packs.input.get(lane)),
          Formula::grad_input(incoming.at[lane], deviations.at[lane], factors_[lane % kSlots]));
    }
    return {narrowed(values, packs.unpadded), narrowed(incoming, packs.unpadded)};
  }

 private:
  using Formula = Element<ScalarMath<T>, T>;
  static constexpr int kLanes = Pack<S>::kLanes;

  struct Lanes {
    T at[kLanes];
  };

  BN_DEVICE Lanes deviations_of(const Packs<S>& packs) const {
    Lanes values;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      values.at[lane] = Formula::prepare(fusion_.activation, widen(packs.input.get(lane))) -
                        factors_[lane % kSlots].center;
    }
    return values;
  }

  BN_DEVICE Lanes pre_activations(const Packs<S>& packs, const Lanes& deviations) const {
    Lanes values;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      values.at[lane] = Formula::normalize(deviations.at[lane], factors_[lane % kSlots]);
      if (Fusion::kResidual) values.at[lane] += widen(packs.residual.get(lane));
    }
    return values;
  }

  // The gradients with respect to the normalized values.
  BN_DEVICE Lanes gradients_of(const Packs<S>& packs, const Lanes& deviations) const {
    Lanes values = pre_activations(packs, deviations), incoming;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane)
      incoming.at[lane] = widen(packs.grad_output.get(lane));
    incoming = dropped(incoming, packs.kept);
    fusion_.with_known_activation([&](auto activation) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        values.at[lane] =
            Formula::deactivate(activation, values.at[lane], negative_slope_, incoming.at[lane]);
      }
    });
    return values;
  }

  BN_DEVICE Lanes dropped(Lanes values, [[maybe_unused]] unsigned kept) const {
    if constexpr (Fusion::kDropout) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        values.at[lane] = drop(values.at[lane], kept >> lane & 1, dropout_scale_);
      }
    }
    return values;
  }

  // Padding becomes zero.
  static BN_DEVICE Pack<S> narrowed(Lanes values, unsigned unpadded) {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!(unpadded >> lane & 1)) values.at[lane] = 0;
    }
    return Pack<S>::narrowed(values.at);
  }

  const Fusion fusion_;
  const T negative_slope_, dropout_scale_;
  const Factors& factors_;
};

}  // namespace bn::cuda
