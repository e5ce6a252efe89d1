// How a problem is cut up for the CPU.
//
// A strip of channels is walked in tiles, and a run of tiles is a slab. Tiles and slabs follow from
// the shape and strides alone and are merged in order, so the number of threads changes no bit.
#pragma once

#include "core/problem.h"

namespace bn::cpu {

constexpr int kLineBytes = 64;
// The widest tile. Its coefficients and sums stay in the first-level cache.
constexpr int kMaxColumns = 1024;
// The most bytes of one operand that are staged at a time.
constexpr int kStagingBytes = 128 << 10;
// The most of dropout's bits that are transposed at a time.
constexpr Index kTransposedBits = 256 << 10;

enum class Layout {
  kPositionRows,  // columns: a row is one position, with a column for each channel
  kSampleRows,    // columns: a row is one sample, with `length` columns for each channel
  kPlanes,        // a channel is one run of elements in each sample
};

// What reducing or applying does to the elements, and in which tiles.
struct Phase {
  View operands[kOperandCount];  // those that it touches
  Activation activation;
  bool drops;  // it applies dropout: to the output, or in backward to the output's gradient
  unsigned
      staged;  // a bit for each that the loops cannot walk in place, and that goes via a buffer

  Index samples, length;  // of one tile
  Index length_tiles, tiles;
  int join;             // narrow rows are joined this many at a time, to fill the vectors
  bool one_flag_a_row;  // the mask has no columns
  bool by_sample;       // the rows of some operand are evenly spaced only within a sample

  BN_INLINE bool has(int operand) const { return operands[operand].data != nullptr; }
};

struct Plan {
  Layout layout;
  int strip_channels;
  Index strips, slabs;
  Phase reduce, apply;
  int threads;
  // Each thread finishes whole strips while they are in its cache. Otherwise threads share a strip
  // by slabs, and meet between the phases.
  bool whole_strips;
  // The output is written past the caches, without reading the memory that it replaces.
  bool streams_output;
  // The loops walk a sample in another order than the one that dropout numbers its elements in.
  bool transposes_kept_bits;
};

Plan make_plan(const Problem& problem, int lanes, int max_threads, Index cache_bytes);

struct Range {
  Index begin, end;

  BN_INLINE Index size() const { return end - begin; }
};

// The `part`-th of `parts` nearly equal shares of `total`.
BN_INLINE Range share(Index total, Index parts, Index part) {
  return parts == 1 ? Range{0, total} : Range{total * part / parts, total * (part + 1) / parts};
}

}  // namespace bn::cpu
