#include "cpu/kept_bits.h"

#include "core/dropout.h"
#include "cpu/storage.h"

namespace bn::cpu::BN_ISA {
namespace {

// One Philox word in the lower half of each lane. The upper half is never read.
using Longs = Vector<uint64_t>;

// Each round waits for the one before, so this many vectors go through Philox side by side.
constexpr int kChains = 4;

BN_INLINE Longs multiply_lower_halves(Longs words, uint32_t factor) {
#if defined(__AVX512F__)
  return Longs(_mm512_mul_epu32(__m512i(words), _mm512_set1_epi64(factor)));
#elif defined(__AVX2__)
  return Longs(_mm256_mul_epu32(__m256i(words), _mm256_set1_epi64x(factor)));
#elif defined(__x86_64__)
  return Longs(_mm_mul_epu32(__m128i(words), _mm_set1_epi64x(factor)));
#elif defined(__aarch64__)
  return Longs(vmull_n_u32(vmovn_u64(uint64x2_t(words)), factor));
#else
  return (words & 0xffffffffu) * factor;
#endif
}

struct Chains {
  Longs vectors[kChains];

  Chains() = default;
  // Takes compute(chain) for each chain.
  template <class Compute>
  static BN_INLINE Chains each(Compute compute) {
    Chains result;
#pragma GCC unroll 4
    for (int i = 0; i < kChains; ++i) result.vectors[i] = compute(i);
    return result;
  }

  // Left to itself, GCC copies the struct through memory, in pieces narrower than a vector.
  BN_INLINE Chains(const Chains& other) { *this = other; }
  BN_INLINE Chains& operator=(const Chains& other) {
#pragma GCC unroll 4
    for (int i = 0; i < kChains; ++i) vectors[i] = other.vectors[i];
    return *this;
  }

  BN_INLINE Chains operator^(const Chains& other) const {
    return each([&](int i) BN_LAMBDA_INLINE { return vectors[i] ^ other.vectors[i]; });
  }
  BN_INLINE Chains operator^(uint32_t word) const {
    return each([&](int i) BN_LAMBDA_INLINE { return vectors[i] ^ word; });
  }
  BN_INLINE Chains operator+(uint32_t word) const {
    return each([&](int i) BN_LAMBDA_INLINE { return vectors[i] + word; });
  }
};

struct VectorWords {
  using Word = Chains;

  static BN_INLINE WideProduct<Word> multiply(const Word& word, uint32_t factor) {
    const Word low = Word::each(
        [&](int i) BN_LAMBDA_INLINE { return multiply_lower_halves(word.vectors[i], factor); });
    // A shift would do, but on Intel's processors it competes with the multiplications.
    const Word high = Word::each([&](int i) BN_LAMBDA_INLINE {
      const Words halves = Words(low.vectors[i]);
      return Longs(shuffle(halves, halves, [](int at) { return at ^ 1; }));
    });
    return {high, low};
  }
};

// Writes a byte for each block of one chain, with a bit for each draw that reaches the threshold.
BN_INLINE void compare(const PhiloxBlock<Chains>& blocks, int chain, Halves threshold, char* to) {
  const auto word = [&](int i) BN_LAMBDA_INLINE { return blocks.words[i].vectors[chain]; };
#if defined(__AVX2__)
  // In each 16 bytes, every other word of `a` and then of `b`.
  const auto alternate = [](auto a, auto b, auto start) BN_LAMBDA_INLINE {
    return shuffle(Floats(a), Floats(b), [](int at) {
      return at / 4 * 4 + at % 2 * 2 + decltype(start)::value + at / 2 % 2 * kLanes<float>;
    });
  };
  const Floats front = alternate(word(0), word(1), Count<0>{});
  const Floats back = alternate(word(2), word(3), Count<0>{});
  // The whole blocks of the even lanes and of the odd ones. Packing interleaves them again.
  const Floats even = alternate(front, back, Count<0>{}), odd = alternate(front, back, Count<1>{});
#if defined(__AVX512F__)
  const __m512i shortfalls =
      _mm512_packs_epi16(_mm512_subs_epu16(__m512i(threshold), __m512i(even)),
                         _mm512_subs_epu16(__m512i(threshold), __m512i(odd)));
  store_raw(to, uint64_t{_mm512_testn_epi8_mask(shortfalls, shortfalls)}, Whole{});
#else
  const __m256i shortfalls =
      _mm256_packs_epi16(_mm256_subs_epu16(__m256i(threshold), __m256i(even)),
                         _mm256_subs_epu16(__m256i(threshold), __m256i(odd)));
  store_raw(to, _mm256_movemask_epi8(_mm256_cmpeq_epi8(shortfalls, __m256i{})), Whole{});
#endif
#else
  // The first draw of each word leaves its bit in the lowest byte, and the second in the third.
  Longs kept{};
  for (int i = 0; i < 4; ++i) kept |= Longs(Halves(word(i)) >= threshold) & (0x20001u << 2 * i);
  kept |= kept >> 16;
  for (int lane = 0; lane < kLanes<uint64_t>; ++lane) to[lane] = char(kept[lane]);
#endif
}

constexpr int kSide = 32;

// Each round exchanges one bit of the row's number with the same bit of the column's.
template <int kBit = kSide / 2>
BN_INLINE void transpose_square(uint32_t (&rows)[kSide]) {
  constexpr uint32_t kLowerColumns = ~0u / ((1u << kBit) + 1);
  constexpr int kWidth = kLanes<uint32_t>;
  for (int i = 0; i < kSide; i += kWidth) {
    const Words own = load(rows + i);
    if constexpr (kBit >= kWidth) {
      if (i & kBit) continue;
      const Words other = load(rows + i + kBit), change = (own >> kBit ^ other) & kLowerColumns;
      store(rows + i, own ^ change << kBit);
      store(rows + i + kBit, other ^ change);
    } else {
      const Words other = shuffle(own, own, [](int at) { return at ^ kBit; });
      const Words upper = (own & kLowerColumns) | (other & kLowerColumns) << kBit;
      const Words lower = (own & ~kLowerColumns) | (other & ~kLowerColumns) >> kBit;
      store(rows + i, (lane_numbers<uint32_t>() & kBit) != 0 ? lower : upper);
    }
  }
  if constexpr (kBit > 1) transpose_square<kBit / 2>(rows);
}

}  // namespace

void draw_kept_bits(const Dropout& dropout, Range lines, char* bits) {
  static_assert(kDrawsPerBlock == 8, "a block makes one byte");
  constexpr int kWidth = kLanes<uint64_t>;
  const Draws draws(dropout);
  // A threshold of 65536 does not fit, but then the scale is 0, and so is whatever is kept.
  const Halves threshold = Halves{} + uint16_t(smaller(dropout.threshold, 0xffffu));
  const Chains offsets = Chains::each(
      [](int i) BN_LAMBDA_INLINE { return lane_numbers<uint64_t>() + uint64_t(i * kWidth); });
  for (Index first = lines.begin * kLineBytes; first < lines.end * kLineBytes;
       first += kChains * kWidth) {
    // `first` is a multiple of the number of offsets, so adding one never carries.
    const auto blocks =
        draws.block<VectorWords>(offsets + uint32_t(first), Chains{} + uint32_t(first >> 32));
#pragma GCC unroll 4
    for (int i = 0; i < kChains; ++i) compare(blocks, i, threshold, bits + first + i * kWidth);
  }
}

void transpose_bits(const char* bits, Index first, Index matrix_stride, Index row_stride,
                    BitMatrices matrices, uint32_t* to) {
  const Index rows = matrices.rows, columns = matrices.columns;
  memset(to, 0, (matrices.count * rows * columns / kSide + 2) * sizeof *to);
  for (Index matrix = 0; matrix < matrices.count; ++matrix, first += matrix_stride) {
    for (Index row = 0; row < rows; row += kSide) {
      const int height = int(smaller<Index>(kSide, rows - row));
      for (Index column = 0; column < columns; column += kSide) {
        uint32_t square[kSide] = {};
        for (int i = 0; i < height; ++i) {
          square[i] = read_bits(bits, first + (row + i) * row_stride + column);
        }
        transpose_square(square);
        for (int i = 0; i < smaller<Index>(kSide, columns - column); ++i) {
          const uint64_t at = (matrix * columns + column + i) * rows + row;
          const uint64_t piece = uint64_t{square[i]} << at % kSide;
          to[at / kSide] |= uint32_t(piece);
          to[at / kSide + 1] |= uint32_t(piece >> kSide);
        }
      }
    }
  }
}

}  // namespace bn::cpu::BN_ISA
