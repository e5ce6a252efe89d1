// Which elements dropout keeps, on every device.
//
// Elements are numbered in the row-major order of the input's shape. Element i takes the (i % 8)-th
// 16 bits of Philox block i / 8, lowest first. The first word of the dropout key is Philox's key,
// and the second is the upper half of the counter.
#pragma once

#include "core/philox.h"
#include "core/problem.h"

namespace bn {

constexpr int kDrawsPerBlock = 8;

// How an element's number grows along each dimension.
struct Numbering {
  Index sample_stride, channel_stride, position_stride;

  BN_INLINE Index of(Index sample, Index channel, Index position) const {
    return sample * sample_stride + channel * channel_stride + position * position_stride;
  }
};

BN_INLINE Numbering numbering(const Problem& problem) {
  const Index sample = problem.channels * problem.length;
  if (problem.dropout.channels_innermost) return {sample, 1, problem.channels};
  return {sample, problem.length, 1};
}

// The draws of one call. Making it reads the key, so that must happen on the key's device.
class Draws {
 public:
  BN_INLINE explicit Draws(const Dropout& dropout)
      : key_(dropout.key[0]), stream_(dropout.key[1]), threshold_(dropout.threshold) {}

  // The block, or the blocks, with these lower and upper 32 bits in their number.
  template <class Words, class Word = typename Words::Word>
  BN_INLINE PhiloxBlock<Word> block(Word low, Word high) const {
    const Word zero{};
    return philox<Words>(
        PhiloxBlock<Word>{{low, high, zero + uint32_t(stream_), zero + uint32_t(stream_ >> 32)}},
        key_);
  }

  // Bit j tells whether element `number * kDrawsPerBlock + j` is kept.
  BN_INLINE uint32_t kept_in_block(uint64_t number) const {
    const auto draws = block<ScalarWords>(uint32_t(number), uint32_t(number >> 32));
    uint32_t kept = 0;
    for (int i = 0; i < 4; ++i) {
      kept |= uint32_t((draws.words[i] & 0xffffu) >= threshold_) << 2 * i;
      kept |= uint32_t(draws.words[i] >> 16 >= threshold_) << (2 * i + 1);
    }
    return kept;
  }

 private:
  uint64_t key_, stream_;
  uint32_t threshold_;
};

// A value, or its gradient, after dropout. As in stock this multiplies, so a dropped NaN stays NaN.
// `kept` is a condition for each lane of V.
template <class V, class Condition, class T>
BN_INLINE V drop(V value, Condition kept, T scale) {
  return value * (kept ? V{} + scale : V{});
}

}  // namespace bn
