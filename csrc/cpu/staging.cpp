#include "cpu/staging.h"

#include "core/channels.h"
#include "cpu/storage.h"

namespace bn::cpu::BN_ISA {
namespace {

// One dimension of a copy. The strides are in elements.
struct Axis {
  Index size, from, to;
};

// Each round exchanges one bit of the row's number with the same bit of the lane's.
template <int kBit = 1, class V, int kRows>
BN_INLINE void transpose_square(V (&rows)[kRows]) {
#pragma GCC unroll 16
  for (int i = 0; i < kRows; ++i) {
    if (i & kBit) continue;
    const V a = rows[i], b = rows[i + kBit];
    rows[i] = shuffle(a, b, [](int at) { return at & kBit ? kRows + at - kBit : at; });
    rows[i + kBit] = shuffle(a, b, [](int at) { return at & kBit ? kRows + at : at + kBit; });
  }
  if constexpr (2 * kBit < kRows) transpose_square<2 * kBit>(rows);
}

// `across` is adjacent in the source, and `along` in the destination. Halves travel in pairs from
// neighbouring rows, so that one square of words moves twice as many.
template <class E>
void transpose(const char* from, char* to, Axis across, Axis along) {
  constexpr Index kSize = sizeof(E);
  constexpr bool kPairs = kSize == 2;
  using Word = std::conditional_t<kPairs, uint32_t, E>;
  constexpr int kWidth = kLanes<Word>, kHeight = kLanes<E>;
  const Index source_step = along.from * kSize, target_step = across.to * kSize;
  const auto block = [&](Index i, Index j, int reads, auto read, int writes,
                         auto write) BN_LAMBDA_INLINE {
    const char* source = from + (j * along.from + i) * kSize;
    char* target = to + (i * across.to + j) * kSize;
    const auto row = [&](int k) BN_LAMBDA_INLINE {
      __builtin_prefetch(source + kLineBytes);
      const auto values =
          k < reads ? load_raw<Vector<E, kWidth>>(source, read) : Vector<E, kWidth>{};
      source += source_step;
      return values;
    };
    Vector<Word> rows[kWidth];
#pragma GCC unroll 16
    for (int k = 0; k < kWidth; ++k) {
      if constexpr (kPairs) {
        rows[k] = extend(row(2 * k));
        rows[k] |= extend(row(2 * k + 1)) << 16;
      } else {
        rows[k] = row(k);
      }
    }
    transpose_square(rows);
#pragma GCC unroll 16
    for (int k = 0; k < kWidth; ++k) {
      if (k >= writes) break;
      __builtin_prefetch(target + kWidth * target_step);
      store_raw(target, Vector<E>(rows[k]), write);
      target += target_step;
    }
  };
  for (Index i = 0; i < across.size; i += kWidth) {
    for (Index j = 0; j < along.size; j += kHeight) {
      if (across.size >= kWidth && along.size >= kHeight) {
        // The last block overlaps its neighbour, and so is whole too.
        block(smaller(i, across.size - kWidth), smaller(j, along.size - kHeight), kHeight, Whole{},
              kWidth, Whole{});
      } else {
        const int width = int(smaller<Index>(kWidth, across.size - i));
        const int height = int(smaller<Index>(kHeight, along.size - j));
        block(i, j, height, Part{width}, width, Part{height});
      }
    }
  }
}

template <class E>
BN_INLINE void copy_line(const char* __restrict__ from, char* __restrict__ to, Axis axis) {
  const auto copy = [&](Index from_stride, Index to_stride) BN_LAMBDA_INLINE {
    for (Index i = 0; i < axis.size; ++i) {
      write_element(to, i * to_stride, read_element<E>(from, i * from_stride));
    }
  };
  // Constant strides let the compiler vectorize the common cases.
  if (axis.to != 1) return copy(axis.from, axis.to);
  if (axis.from == 0) return copy(0, 1);
  if (axis.from == 1) return copy(1, 1);
  if (axis.from == 2) return copy(2, 1);
  copy(axis.from, 1);
}

template <class E>
void copy_lines(const char* from, char* to, Axis lines, Axis line) {
  constexpr Index kSize = sizeof(E);
  for (Index i = 0; i < lines.size; ++i) {
    copy_line<E>(from + i * lines.from * kSize, to + i * lines.to * kSize, line);
  }
}

// Copies runs of at most 2 * kBytes adjacent bytes, each as two pieces that may overlap.
template <class E, int kBytes>
void copy_short_runs(const char* from, char* to, Axis runs, Axis run) {
  constexpr Index kSize = sizeof(E);
  const Index last = run.size * kSize - kBytes;
  if constexpr (kBytes > kSize) {
    if (last < 0) return copy_short_runs<E, kBytes / 2>(from, to, runs, run);
  }
  for (Index i = 0; i < runs.size; ++i) {
    const char* source = from + i * runs.from * kSize;
    char* target = to + i * runs.to * kSize;
    memcpy(target, source, kBytes);
    memcpy(target + last, source + last, kBytes);
  }
}

// Copies `lines.size` lines of `kShort` elements. Constant strides on the side where the lines are
// packed turn it into shuffles of whole vectors.
template <class E, int kShort>
void copy_short_lines(const char* __restrict__ from, char* __restrict__ to, Axis lines, Axis line) {
  const auto copy = [&](Axis within, Axis between) BN_LAMBDA_INLINE {
    for (Index i = 0; i < lines.size; ++i) {
#pragma GCC unroll 4
      for (int k = 0; k < kShort; ++k) {
        write_element(to, i * between.to + k * within.to,
                      read_element<E>(from, i * between.from + k * within.from));
      }
    }
  };
  if (line.to == 1 && lines.to == kShort && lines.from == 1) {
    copy({kShort, line.from, 1}, {0, 1, kShort});
  } else if (line.from == 1 && lines.from == kShort && lines.to == 1) {
    copy({kShort, 1, line.to}, {0, kShort, 1});
  } else {
    copy(line, lines);
  }
}

void exchange(Axis& a, Axis& b) {
  const Axis first = a;
  a = b;
  b = first;
}

template <class E>
void copy_axes(const char* from, char* to, Axis inner, Axis middle, Axis outer) {
  // Up to this many elements a side, a square or a vector is mostly empty.
  constexpr Index kShortSide = 4;
  constexpr Index kSize = sizeof(E);
  const auto for_each_plane = [&](auto copy_plane) BN_LAMBDA_INLINE {
    for (Index i = 0; i < outer.size; ++i) {
      copy_plane(from + i * outer.from * kSize, to + i * outer.to * kSize, middle, inner);
    }
  };
  if (outer.from == 1 && outer.size > 1 && inner.from > 1) exchange(middle, outer);
  if (inner.from == 1 && inner.to == 1 && inner.size * kSize <= kLineBytes) {
    return for_each_plane(copy_short_runs<E, kLineBytes / 2>);
  }
  if (inner.to == 1 && inner.from > 1 && middle.from == 1 && middle.size > 1) {
    if constexpr (kSize > 1) {
      if (smaller(inner.size, middle.size) > kShortSide) return for_each_plane(transpose<E>);
    }
    if (middle.size < inner.size && middle.size <= kShortSide) exchange(inner, middle);
  }
  if (inner.size > 1 && inner.size <= kShortSide) {
    if (middle.size < kShortSide && outer.size > middle.size) exchange(middle, outer);
    if (inner.size == 2) return for_each_plane(copy_short_lines<E, 2>);
    if (inner.size == 3) return for_each_plane(copy_short_lines<E, 3>);
    return for_each_plane(copy_short_lines<E, 4>);
  }
  for_each_plane(copy_lines<E>);
}

// Joins `outer` into `inner` if both sides walk them as one.
bool join(Axis& inner, Axis& outer) {
  if (outer.from != inner.from * inner.size || outer.to != inner.to * inner.size) return false;
  inner.size *= outer.size;
  outer = {1, 0, 0};
  return true;
}

}  // namespace

void copy_block(const View& from, const View& to, Extents extents, int element_size) {
  Axis inner{extents.length, from.position_stride, to.position_stride};
  Axis middle{extents.channels, from.channel_stride, to.channel_stride};
  Axis outer{extents.samples, from.sample_stride, to.sample_stride};
  const auto order = [](Axis& a, Axis& b) {
    if (a.size == 1 || (b.size > 1 && b.to < a.to)) exchange(a, b);
  };
  order(inner, middle);
  order(middle, outer);
  order(inner, middle);
  join(middle, outer);
  if (join(inner, middle)) exchange(middle, outer);
  switch (element_size) {
    case 1:
      return copy_axes<uint8_t>(from.data, to.data, inner, middle, outer);
    case 2:
      return copy_axes<uint16_t>(from.data, to.data, inner, middle, outer);
    case 4:
      return copy_axes<uint32_t>(from.data, to.data, inner, middle, outer);
    default:
      return copy_axes<uint64_t>(from.data, to.data, inner, middle, outer);
  }
}

}  // namespace bn::cpu::BN_ISA
