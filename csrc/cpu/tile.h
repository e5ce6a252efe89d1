// A tile as the inner loops see it, and the table of those loops.
#pragma once

#include "core/coefficients.h"
#include "cpu/kept_bits.h"
#include "cpu/plan.h"

namespace bn::cpu::BN_ISA {

// Rows of adjacent elements. In planes, each of the `channels` has such rows of its own.
struct Tile {
  char* data[kOperandCount];
  Index row_bytes[kOperandCount];
  Index channel_bytes[kOperandCount];
  Index ahead_bytes[kOperandCount];  // from an element to one that is worth prefetching
  Index rows, width;
  int channels;
  bool one_flag_a_row;  // the mask has no columns
  bool streams;         // the output goes past the caches
  bool as_one_stream;   // rows are applied one at a time
  double negative_slope;
  // Only the loops with dropout read these.
  Activation activation;
  KeptBits kept;
  double dropout_scale;
};

// Columns are taken this many rows at a time, which share the loads of the sums and coefficients.
// More streams than that slow the memory down.
constexpr int kReduceRows = 4, kApplyRows = 2;

// Room for a whole vector at the last column. It also keeps the arrays off each other's cache sets.
constexpr int kColumnSlots = kMaxColumns + 48;

// One entry for each column, or in planes for each channel.
template <class T>
using TileCoefficients = Coefficients<T, kColumnSlots>;

template <class T>
struct TileSums {
  T count[kColumnSlots], terms[kColumnSlots], products[kColumnSlots];
};

template <class T>
struct TileLoops {
  // In columns, adds to the sums; in planes, sets them.
  void (*reduce)(const Tile&, const TileCoefficients<T>&, TileSums<T>&);
  void (*apply)(const Tile&, const TileCoefficients<T>&);
};

template <class T>
TileLoops<T> select_loops(const Problem& problem, const Phase& phase, Layout layout);
// The same for a phase that `drops`. Forward has no such loop for reducing.
template <class T>
TileLoops<T> select_dropout_loops(const Problem& problem, const Phase& phase, Layout layout);

}  // namespace bn::cpu::BN_ISA
