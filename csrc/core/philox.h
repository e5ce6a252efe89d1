// Philox4x32-10, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011). It maps
// a counter and a key to 128 random bits, so any part of a stream can be made without the rest.
#pragma once

#include "core/scalar.h"

namespace bn {

// A Word is 32 bits, or a vector that holds 32 bits of a different block in each lane.
template <class Word>
struct PhiloxBlock {
  Word words[4];
};

template <class Word>
struct WideProduct {
  Word high, low;
};

// The arithmetic of one block at a time. The CPU has the same for vectors.
struct ScalarWords {
  using Word = uint32_t;

  static BN_INLINE WideProduct<Word> multiply(Word word, uint32_t factor) {
    const uint64_t product = uint64_t{word} * factor;
    return {Word(product >> 32), Word(product)};
  }
};

template <class Words, class Word = typename Words::Word>
BN_INLINE PhiloxBlock<Word> philox(PhiloxBlock<Word> block, uint64_t key) {
  uint32_t low_key = uint32_t(key), high_key = uint32_t(key >> 32);
#if defined(__CUDA_ARCH__)
#pragma unroll
#elif !defined(__CUDACC__)
#pragma GCC unroll 10
#endif
  for (int round = 0; round < 10; ++round) {
    const WideProduct<Word> first = Words::multiply(block.words[0], 0xd2511f53u);
    const WideProduct<Word> second = Words::multiply(block.words[2], 0xcd9e8d57u);
    block = {{second.high ^ (block.words[1] ^ low_key), second.low,
              first.high ^ (block.words[3] ^ high_key), first.low}};
    low_key += 0x9e3779b9u;
    high_key += 0xbb67ae85u;
  }
  return block;
}

}  // namespace bn
