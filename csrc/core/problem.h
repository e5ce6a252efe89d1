// One call, as the binding hands it to a device's kernels. Everything in it has been checked.
//
// Both directions have one skeleton: reduce the elements to a few numbers a channel, turn
// those into coefficients, and apply the coefficients to each element.
#pragma once

#include "core/activations.h"

namespace bn {

// An operand seen as (samples, channels, length), with strides in elements. Absent if null.
struct View {
  char* data;
  Index sample_stride, channel_stride, position_stride;
};

// One number a channel, or for `lengths` one a sample. Absent if null.
struct Series {
  char* data;
  Index stride;
};

// Backward writes the input's gradient to kOutput. The mask is bytes, with channel stride 0.
enum Operand { kInput, kResidual, kGradOutput, kMask, kOutput, kGradResidual, kOperandCount };

// The activation that reducing must evaluate. Forward sums the input, so only one before the
// normalization matters there.
BN_INLINE constexpr Activation while_reducing(Activation activation, bool backward) {
  return backward || activation == Activation::kReluFirst ? activation : Activation::kNone;
}

// Where the totals come from: the statistics in forward, the gradient sums in backward.
enum class Source {
  kBatch,    // reduce the elements
  kRunning,  // the running statistics; backward then needs no sums
  kStored,   // an earlier call left them in `statistics` or `gradient_sums`
};

struct Running {
  Series mean, variance;
  Dtype dtype;
  int64_t* counter;
  double momentum;
  bool cumulative;            // weigh each batch by 1 / counter, in place of momentum
  bool update;                // false: only read them
  bool has_corrected;         // reducing has recorded the corrections, so the epilogue need not
  bool stand_in_for_singles;  // normalize a group of one value with them
  // (1, 3, channels) of Moments. If not null, an update adds the batch to it and writes no buffer.
  double* pool;
};

// Dropout comes last in forward. Each element has a 16-bit draw, which depends on the key and on
// the element's row-major index in the input's shape. It is kept if the draw reaches `threshold`.
struct Dropout {
  const int64_t* key;       // two words on the input's device. Null if there is no dropout
  uint32_t threshold;       // from 0 to 65536
  double scale;             // of the elements that are kept
  bool channels_innermost;  // the input's shape is (samples, length, channels)
};

struct Problem {
  bool backward;
  Source source;
  Index samples, channels, length;
  Index groups, group_samples;  // ghost batches; the last may be shorter
  Dtype dtype;                  // of the operands
  Dtype parameter_dtype;        // of the weight, the bias and their gradients
  View operands[kOperandCount];
  Series lengths;  // int64; stands in for the mask
  Series weight, bias, grad_weight, grad_bias;
  Running running;
  double eps;
  Activation activation;
  double negative_slope;
  Dropout dropout;
  // (groups, 3, channels): count, mean and biased variance. A count of 0 marks statistics that do
  // not depend on the input.
  double* statistics;
  // Batch renormalization, if not null: a table like `statistics`, of Corrections.
  double* corrections;
  double r_max, d_max;
  // (1, 3, channels), if not null: zeros, and the bias and weight that forward used. Forward writes
  // it, and a later pass that `recalls_affine` reads it.
  double* affine;
  bool recalls_affine;
  // Backward of a ReLU under running statistics, where kInput holds forward's output. Its sign is
  // all that the gradient needs.
  bool input_is_output;
  // (groups, 2, channels): the sums of the gradient, and of its product with the centered input.
  double* gradient_sums;
  // (ranks, 3, channels): the statistics of every process, for the epilogue to merge.
  const double* rank_statistics;
  Index ranks;

  BN_INLINE bool has(int operand) const { return operands[operand].data != nullptr; }
  BN_INLINE bool masked() const { return has(kMask) || lengths.data; }
  BN_INLINE bool reduces() const { return source == Source::kBatch; }
  BN_INLINE bool applies() const { return has(kOutput) || has(kGradResidual); }
  BN_INLINE bool has_extras() const {
    return masked() || has(kResidual) || has(kGradResidual) || activation != Activation::kNone;
  }
  // Whether reducing is followed by a step over all groups: see core/epilogue.h.
  BN_INLINE bool has_epilogue() const {
    return reduces() && (backward ? grad_weight.data || grad_bias.data : running.update);
  }
  // Whether an operand keeps its channels closer together than its positions.
  BN_INLINE bool channels_last(int operand) const {
    const View& view = operands[operand];
    return channels > 1 && length > 1 && 0 < view.channel_stride &&
           view.channel_stride < view.position_stride;
  }
  BN_INLINE bool any_channels_last() const {
    bool found = false;
    for (int operand = 0; operand < kOperandCount; ++operand) found |= channels_last(operand);
    return found;
  }
  BN_INLINE Index elements() const { return samples * channels * length; }
  BN_INLINE Index group_end(Index group) const {
    return smaller(samples, (group + 1) * group_samples);
  }
};

// Neighbouring channels of one group: the unit that is reduced and applied together.
struct Strip {
  Index group, first;
  int size;
};

}  // namespace bn
