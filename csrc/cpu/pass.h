// What forward and backward do with one vector of a tile. Masks, residuals, activations and
// dropout only change how it is loaded and stored.
#pragma once

#include "core/dropout.h"
#include "core/element.h"
#include "cpu/storage.h"
#include "cpu/tile.h"
#include "cpu/vector_math.h"

namespace bn::cpu::BN_ISA {

template <class T>
struct VectorSums {
  // Adding to negative zero changes nothing, so the compiler can leave that addition out.
  Vector<T> count = -Vector<T>{}, terms = -Vector<T>{}, products = -Vector<T>{};

  BN_INLINE void add(const VectorSums& more) {
    *this = {count + more.count, terms + more.terms, products + more.products};
  }
};

// Which of the mask, the residual and the residual's gradient a loop is compiled for.
enum class Extras {
  kNone,
  kMask,               // only a mask, with a flag for each column
  kAny,                // it asks as it runs
  kAnyWithActivation,  // it asks for the activation too, so that one loop serves every call
};

template <class S, bool kIsBackward, Extras kExtras, Activation kActivation, bool kDrops = false>
class Pass {
 public:
  using Storage = S;
  using T = Compute<S>;
  using V = Vector<T>;
  using Factors = Strands<S, ElementCoefficients<V>>;
  using Sums = Strands<S, VectorSums<T>>;
  static constexpr bool kBackward = kIsBackward;
  // Whether `accumulate` counts. Without a mask the count follows from the tile's shape.
  static constexpr bool kCounts = kExtras != Extras::kNone && !kBackward;
  static constexpr bool kAsksActivation = kExtras == Extras::kAnyWithActivation;
  // The vectors of one step: a cache line, unless that takes more than the registers hold.
  static constexpr int kStep =
      kVectorBytes < kLineBytes && kStrands<S> == 1 && !kAsksActivation ? 2 : 1;
  // Unrolling takes the compiler long, so it is kept for the short loops and the common ones.
  static constexpr bool kUnrolls =
      !kAsksActivation && (kExtras != Extras::kAny || kActivation == Activation::kNone ||
                           kActivation == Activation::kRelu);

  BN_INLINE explicit Pass(const Tile& tile, Index channel = 0)
      : one_flag_a_row_(tile.one_flag_a_row),
        streams_(tile.streams),
        prefetches_output_(!tile.streams),
        negative_slope_(without_payload(T(tile.negative_slope))) {
#pragma GCC unroll 8
    for (int operand = 0; operand < kOperandCount; ++operand) {
      data_[operand] = tile.data[operand] + channel * tile.channel_bytes[operand];
      row_bytes_[operand] = tile.row_bytes[operand];
      ahead_bytes_[operand] = tile.ahead_bytes[operand];
    }
    if constexpr (kAsksActivation) activation_ = tile.activation;
    if constexpr (kDrops) {
      kept_ = tile.kept;
      kept_.first += channel * kept_.channel_stride;
      dropout_scale_ = T(tile.dropout_scale);
    }
  }

  BN_INLINE void next_channel(const Tile& tile) {
#pragma GCC unroll 8
    for (int operand = 0; operand < kOperandCount; ++operand) {
      data_[operand] += tile.channel_bytes[operand];
    }
    if constexpr (kDrops) kept_.first += kept_.channel_stride;
  }

  template <class Extent>
  BN_INLINE void accumulate(Index row, Index column, Extent extent, const Factors& k,
                            Sums& sums) const {
    Values deviations = deviate(read(kInput, row, column, extent), k);
    Values terms = kBackward ? gradients(row, column, extent, deviations, k) : deviations;
    Values ones = each([](int) BN_LAMBDA_INLINE { return broadcast(T(1)); });
    if (has(kMask) || std::is_same_v<Extent, Part>) {
      const Flags<S> valid = flags(row, column, extent);
      deviations = keep(valid, deviations);
      terms = keep(valid, terms);
      ones = keep(valid, ones);
    }
    if (kBackward && has(kGradResidual)) {
      store_strands<S>(at(kGradResidual, row, column), terms, extent, false);
    }
    for (int i = 0; i < kStrands<S>; ++i) {
      if constexpr (kCounts) sums[i].count += ones[i];
      sums[i].terms += terms[i];
      sums[i].products = Math::mul_add(terms[i], deviations[i], sums[i].products);
    }
  }

  template <class Extent>
  BN_INLINE void apply(Index row, Index column, Extent extent, const Factors& k) const {
    const Values inputs = read(kInput, row, column, extent), deviations = deviate(inputs, k);
    Values outputs, incoming{};
    if constexpr (kBackward) {
      incoming = gradients(row, column, extent, deviations, k);
      outputs = each([&](int i) BN_LAMBDA_INLINE {
        const V gradient = Formula::grad_input(incoming[i], deviations[i], k[i]);
        return Formula::unprepare(activation(), inputs[i], gradient);
      });
    } else {
      const Values z = pre_activations(row, column, extent, deviations, k);
      outputs = each([&](int i) BN_LAMBDA_INLINE {
        return Formula::activate(activation(), z[i], negative_slope_);
      });
      if constexpr (kDrops) outputs = after_dropout(row, column, outputs);
    }
    if (has(kMask)) {
      const Flags<S> valid = flags(row, column, extent);
      outputs = keep(valid, outputs);
      incoming = keep(valid, incoming);
    }
    if (!kBackward || has(kOutput)) {
      store_strands<S>(at(kOutput, row, column), outputs, extent, streams_);
    }
    if (kBackward && has(kGradResidual)) {
      store_strands<S>(at(kGradResidual, row, column), incoming, extent, false);
    }
  }

  // Calls body(pass, begin, end) on the pieces of a row that is streamed: up to the first whole
  // cache line of the output, those lines, and the rest.
  template <class Body>
  BN_INLINE void for_each_piece(Index row, Index width, Body body) const {
    constexpr Index kLine = kLineBytes / sizeof(S);
    Index lines_begin = width, lines_end = width;
    Pass pass = *this;
    if (__builtin_expect(streams_, 0)) {
      lines_begin = -reinterpret_cast<uintptr_t>(at(kOutput, row, 0)) % kLineBytes / sizeof(S);
      lines_end = width - (width - lines_begin) % kLine;
      if (lines_end < width) __builtin_prefetch(at(kOutput, row, width) + ahead_bytes_[kOutput]);
    }
    for (Index begin = 0, end = lines_begin;;) {
      // A narrower vector could be whole, and yet not aligned.
      pass.streams_ =
          streams_ && (kVectorBytes == kLineBytes || (begin == lines_begin && end == lines_end));
      body(pass, begin, end);
      if (__builtin_expect(end == width, 1)) return;
      begin = end;
      end = end < lines_end ? lines_end : width;
    }
  }

  // Asks for what will be touched soon. It may lie outside the tensor.
  template <bool kApplying>
  BN_INLINE void prefetch(Index row, Index column) const {
    const auto ask = [&](Operand operand) BN_LAMBDA_INLINE {
      __builtin_prefetch(at(operand, row, column) + ahead_bytes_[operand]);
    };
    ask(kInput);
    if (kBackward) ask(kGradOutput);
    if (has(kResidual)) ask(kResidual);
    if (kApplying && prefetches_output_ && (!kBackward || has(kOutput))) ask(kOutput);
    if (kBackward && has(kGradResidual)) ask(kGradResidual);
  }

 private:
  using Math = VectorMath<T>;
  using Formula = Element<Math, V>;

  using Values = Strands<S>;

  // compute(strand), for each strand.
  template <class Result = Values, class Compute>
  static BN_INLINE Result each(Compute compute) {
    if constexpr (kStrands<S> == 2) return {compute(0), compute(1)};
    if constexpr (kStrands<S> == 1) return {compute(0)};
  }

  static BN_INLINE Values keep(const Flags<S>& valid, const Values& values) {
    return each([&](int i) BN_LAMBDA_INLINE { return valid[i] > 0 ? values[i] : V{}; });
  }

  BN_INLINE Activation activation() const { return kAsksActivation ? activation_ : kActivation; }

  BN_INLINE Values after_dropout(Index row, Index column, const Values& values) const {
    // If a vector has one or two bytes of bits, all those of a row start at the same bit of a byte.
    // The lanes can then do the shifting, once a row.
    constexpr bool kShiftsLanes = kLanes<S> == 8 || kLanes<S> == 16;
    const Index first = kept_.first + row * kept_.row_stride;
    const Integer<T> bits =
        kShiftsLanes ? load_raw<Integer<T>>(kept_.data + (first >> 3) + (column >> 3), Whole{})
                     : read_bits(kept_.data, first + column);
    const int shift = kShiftsLanes ? first & 7 : 0;
    return each([&](int i) BN_LAMBDA_INLINE {
      const Integers<T> own_bit = (Integers<T>{} + 1) << elements_of<S>(i) << shift;
      return drop(values[i], (own_bit & bits) == own_bit, dropout_scale_);
    });
  }

  BN_INLINE Values deviate(const Values& inputs, const Factors& k) const {
    return each([&](int i) BN_LAMBDA_INLINE {
      return Formula::prepare(activation(), inputs[i]) - k[i].center;
    });
  }

  BN_INLINE bool has(Operand operand) const {
    if (kExtras == Extras::kAny || kAsksActivation) return data_[operand];
    return operand == kOutput || (operand == kMask && kExtras == Extras::kMask);
  }

  BN_INLINE char* at(Operand operand, Index row, Index column) const {
    const Index size = operand == kMask ? 1 : sizeof(S);
    return data_[operand] + row * row_bytes_[operand] + column * size;
  }

  template <class Extent>
  BN_INLINE Values read(Operand operand, Index row, Index column, Extent extent) const {
    return load_strands<S>(at(operand, row, column), extent);
  }

  // Positive in the lanes that are inside the tile and not padding.
  template <class Extent>
  BN_INLINE Flags<S> flags(Index row, Index column, Extent extent) const {
    if (kExtras == Extras::kMask || (has(kMask) && !one_flag_a_row_)) {
      return load_flags<S>(at(kMask, row, column), extent);
    }
    const Integer<T> flag = !has(kMask) || *at(kMask, row, 0);
    return each<Flags<S>>([&]([[maybe_unused]] int i) BN_LAMBDA_INLINE {
      Integers<T> inside = Integers<T>{} - 1;
      if constexpr (std::is_same_v<Extent, Part>) inside = elements_of<S>(i) < extent.lanes;
      return inside & flag;
    });
  }

  template <class Extent>
  BN_INLINE Values pre_activations(Index row, Index column, Extent extent, const Values& deviations,
                                   const Factors& k) const {
    const Values normalized =
        each([&](int i) BN_LAMBDA_INLINE { return Formula::normalize(deviations[i], k[i]); });
    if (!has(kResidual)) return normalized;
    const Values residuals = read(kResidual, row, column, extent);
    return each([&](int i) BN_LAMBDA_INLINE { return normalized[i] + residuals[i]; });
  }

  // With respect to the normalized values.
  template <class Extent>
  BN_INLINE Values gradients(Index row, Index column, Extent extent, const Values& deviations,
                             const Factors& k) const {
    Values incoming = read(kGradOutput, row, column, extent);
    if constexpr (kDrops) incoming = after_dropout(row, column, incoming);
    if constexpr (kActivation == Activation::kNone && !kAsksActivation) return incoming;
    const Values z = pre_activations(row, column, extent, deviations, k);
    return each([&](int i) BN_LAMBDA_INLINE {
      return Formula::deactivate(activation(), z[i], negative_slope_, incoming[i]);
    });
  }

  char* data_[kOperandCount];
  Index row_bytes_[kOperandCount], ahead_bytes_[kOperandCount];
  bool one_flag_a_row_, streams_, prefetches_output_;
  T negative_slope_;
  Activation activation_{};
  KeptBits kept_{};
  T dropout_scale_{};
};

}  // namespace bn::cpu::BN_ISA
