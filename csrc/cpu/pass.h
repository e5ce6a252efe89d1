// What forward and backward do with one vector of a tile. Masks, residuals and activations only
// change how it is loaded and stored.
#pragma once

#include "core/element.h"
#include "cpu/storage.h"
#include "cpu/tile.h"
#include "cpu/vector_math.h"

namespace bn::cpu::BN_ISA {

template <class T>
struct VectorSums {
  Vector<T> count, terms, products;

  // Adding to negative zero changes nothing, so the compiler can leave that addition out.
  static BN_INLINE VectorSums none() { return {-Vector<T>{}, -Vector<T>{}, -Vector<T>{}}; }

  BN_INLINE void add(const VectorSums& more) {
    *this = {count + more.count, terms + more.terms, products + more.products};
  }
};

template <class S, bool kIsBackward, bool kExtras, Activation kActivation = Activation::kNone>
class Pass {
 public:
  using Storage = S;
  using T = Compute<S>;
  using V = Vector<T>;
  using Factors = ElementCoefficients<V>;
  static constexpr bool kBackward = kIsBackward;
  // Whether `accumulate` counts. Without a mask the count follows from the tile's shape.
  static constexpr bool kCounts = kExtras && !kBackward;
  // The vectors of one step: a cache line, unless that takes more than the registers hold.
  static constexpr int kStep = kLanes<T> * sizeof(S) < kLineBytes ? 2 : 1;

  BN_INLINE explicit Pass(const Tile& tile, Index channel = 0)
      : one_flag_a_row_(tile.one_flag_a_row),
        streams_(tile.streams),
        negative_slope_(T(tile.negative_slope)) {
#pragma GCC unroll 8
    for (int operand = 0; operand < kOperandCount; ++operand) {
      data_[operand] = tile.data[operand] + channel * tile.channel_bytes[operand];
      row_bytes_[operand] = tile.row_bytes[operand];
      ahead_bytes_[operand] = tile.ahead_bytes[operand];
    }
  }

  BN_INLINE void next_channel(const Tile& tile) {
#pragma GCC unroll 8
    for (int operand = 0; operand < kOperandCount; ++operand) {
      data_[operand] += tile.channel_bytes[operand];
    }
  }

  template <class Extent>
  BN_INLINE void accumulate(Index row, Index column, Extent extent, const Factors& k,
                            VectorSums<T>& sums) const {
    V deviation = Formula::prepare(kActivation, read(kInput, row, column, extent)) - k.center;
    V term = kBackward ? gradient(row, column, extent, deviation, k) : deviation;
    if constexpr (kExtras || std::is_same_v<Extent, Part>) {
      const Integers<T> valid = flags(row, column, extent);
      deviation = keep(valid, deviation);
      term = keep(valid, term);
      if constexpr (kCounts) sums.count += keep(valid, broadcast(T(1)));
    }
    if (kExtras && kBackward && data_[kGradResidual]) {
      store<S>(at(kGradResidual, row, column), term, extent);
    }
    sums.terms += term;
    sums.products = Math::mul_add(term, deviation, sums.products);
  }

  // Takes neighbouring vectors, each with its factors.
  template <class Extent, int kCount>
  BN_INLINE void apply(Index row, Index first, Extent extent,
                       const Factors (&factors)[kCount]) const {
    V outputs[kCount], incoming[kCount];
#pragma GCC unroll 2
    for (int i = 0; i < kCount; ++i) {
      const Index column = first + i * kLanes<T>;
      const Factors& k = factors[i];
      const V input = read(kInput, row, column, extent);
      const V deviation = Formula::prepare(kActivation, input) - k.center;
      if constexpr (kBackward) {
        incoming[i] = gradient(row, column, extent, deviation, k);
        outputs[i] =
            Formula::unprepare(kActivation, input, Formula::grad_input(incoming[i], deviation, k));
      } else {
        const V z = pre_activation(row, column, extent, deviation, k);
        outputs[i] = Formula::activate(kActivation, z, negative_slope_);
      }
      if (kExtras && data_[kMask]) {
        const Integers<T> valid = flags(row, column, extent);
        outputs[i] = keep(valid, outputs[i]);
        if constexpr (kBackward) incoming[i] = keep(valid, incoming[i]);
      }
    }
    if (!kExtras || data_[kOutput])
      store_step<S>(at(kOutput, row, first), outputs, extent, streams_);
    if (kExtras && kBackward && data_[kGradResidual]) {
      store_step<S>(at(kGradResidual, row, first), incoming, extent, false);
    }
  }

  // Asks for what will be touched soon. It may lie outside the tensor.
  template <bool kApplying>
  BN_INLINE void prefetch(Index row, Index column) const {
    const auto ask = [&](Operand operand) BN_LAMBDA_INLINE {
      if (!kExtras || data_[operand])
        __builtin_prefetch(at(operand, row, column) + ahead_bytes_[operand]);
    };
    ask(kInput);
    if (kBackward) ask(kGradOutput);
    if (kExtras) ask(kResidual);
    if (kApplying && !streams_) ask(kOutput);
    if (kBackward && kExtras) ask(kGradResidual);
  }

 private:
  using Math = VectorMath<T>;
  using Formula = Element<Math, V>;

  static BN_INLINE V keep(Integers<T> valid, V values) { return valid != 0 ? values : V{}; }

  BN_INLINE char* at(Operand operand, Index row, Index column) const {
    const Index size = operand == kMask ? 1 : sizeof(S);
    return data_[operand] + row * row_bytes_[operand] + column * size;
  }

  template <class Extent>
  BN_INLINE V read(Operand operand, Index row, Index column, Extent extent) const {
    return load<S>(at(operand, row, column), extent);
  }

  // Nonzero in the lanes that are inside the tile and not padding.
  template <class Extent>
  BN_INLINE Integers<T> flags(Index row, Index column, Extent extent) const {
    Integers<T> inside = Integers<T>{} - 1;
    if constexpr (std::is_same_v<Extent, Part>) inside = lanes_of<T>(extent);
    if (!kExtras || !data_[kMask]) return inside;
    if (one_flag_a_row_) return inside & Integer<T>(*at(kMask, row, 0));
    return load_flags<T>(at(kMask, row, column), extent);
  }

  template <class Extent>
  BN_INLINE V pre_activation(Index row, Index column, Extent extent, V deviation,
                             const Factors& k) const {
    const V normalized = Formula::normalize(deviation, k);
    if (!kExtras || !data_[kResidual]) return normalized;
    return normalized + read(kResidual, row, column, extent);
  }

  // The gradient with respect to the normalized value.
  template <class Extent>
  BN_INLINE V gradient(Index row, Index column, Extent extent, V deviation,
                       const Factors& k) const {
    const V grad_output = read(kGradOutput, row, column, extent);
    if constexpr (kActivation == Activation::kNone) return grad_output;
    const V z = pre_activation(row, column, extent, deviation, k);
    return Formula::deactivate(kActivation, z, negative_slope_, grad_output);
  }

  char* data_[kOperandCount];
  Index row_bytes_[kOperandCount], ahead_bytes_[kOperandCount];
  bool one_flag_a_row_, streams_;
  T negative_slope_;
};

}  // namespace bn::cpu::BN_ISA
