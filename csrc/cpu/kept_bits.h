// Dropout's mask as the CPU holds it during a call: bit i, counted from the lowest bit of the first
// byte, is set if element i of core/dropout.h is kept.
#pragma once

#include "cpu/plan.h"

namespace bn::cpu::BN_ISA {

// The bits of one tile. Those of a row are adjacent.
struct KeptBits {
  const char* data;
  Index first, row_stride, channel_stride;
};

// The 32 bits from `first` on.
BN_INLINE uint32_t read_bits(const char* bits, Index first) {
  uint64_t word;
  memcpy(&word, bits + (first >> 3), sizeof word);
  return uint32_t(word >> (first & 7));
}

// Fills these cache lines of `bits`.
void draw_kept_bits(const Dropout& dropout, Range lines, char* bits);

struct BitMatrices {
  Index count, rows, columns;
};

// Packs the transposes of the matrices that start at bit `first` into `to`, without gaps.
void transpose_bits(const char* bits, Index first, Index matrix_stride, Index row_stride,
                    BitMatrices matrices, uint32_t* to);

}  // namespace bn::cpu::BN_ISA
