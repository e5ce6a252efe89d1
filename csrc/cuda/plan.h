// How a problem is laid over a GPU: a pure function of the problem and the card's limits.
//
//   pack    16 bytes of an operand; each element in it is a lane
//   step    one pack for each thread of a block. A thread stays with the same channels
//   strip   neighbouring channels of one group
//   slab    the steps of a strip that one block takes
//   bundle  neighbouring slabs, whose totals are merged before those of the whole strip
//   wave    strips that are reduced and then applied before the next, so that they stay in L2
//   team    the threads that add up one channel's sums within a block
//   leader  thread c, for channel c of the strip. Only leaders compute in double
#pragma once

#include "core/problem.h"

namespace bn::cuda {

constexpr int kPackBytes = 16;
constexpr int kWarpThreads = 32;
// What a block and a multiprocessor hold at most. It leaves each thread 128 registers.
constexpr int kMaxThreads = 512;
// The loads that a thread of the lean walk issues together: 64 KB for a multiprocessor.
constexpr int kPacksInFlight = 8;
// Shared memory starts with the block's task.
constexpr int kTaskBytes = 48;
// A thread sums this many steps in the compute type before the block merges them in double.
constexpr int kTileSteps = 64;

// Backward holds six coefficients for each of a pack's eight half-precision columns. With the
// general walk or dropout as well, it needs the 168 registers that fewer threads leave it.
BN_INLINE constexpr int thread_limit(bool lean, bool drops, bool planes, bool backward,
                                     int element_size) {
  const bool crowded = (!lean || drops) && !planes && backward && element_size == 2;
  return crowded ? kMaxThreads * 3 / 4 : kMaxThreads;
}

struct Limits {
  int multiprocessors;
  int block_threads;
  int l2_bytes;
};

// Division by a number fixed for the launch, as a multiplication.
struct Divisor {
  Index value;
  uint64_t reciprocal;
};

struct Plan {
  // Planes: a pack is neighbouring positions of one channel. Columns: it is neighbouring columns of
  // a row, and a row is `join` positions, or if `channel_columns` > 1, `join` whole samples.
  bool planes;
  // Every pack is whole, aligned, and at the same offset in all operands: see lean_walk.cuh.
  bool lean;
  int channel_columns, join;
  Index lane_strides[kOperandCount];  // between the elements of a pack
  Index number_lane_stride;           // the same for their numbers in core/dropout.h
  Index extents[kOperandCount];       // the elements that each operand's memory spans
  Divisor sample_items;               // packs of a channel, or rows, in one sample
  bool skewed;                        // planes: packs start at aligned addresses before their run

  int threads;
  int pack_threads;   // threads across a row, or in planes, the threads of one channel
  int step_items;     // rows, or packs of a channel, that a block covers in one step
  Divisor step_span;  // step_items * join
  int team;
  int strip_channels;
  int strips;      // of one group
  int all_strips;  // of all groups
  int slabs;       // of one strip
  int slab_steps;
  int longer_slabs;           // the first slabs of a strip, which have one step more
  int bundles, bundle_slabs;  // no bundles if the slabs are few
  int wave_strips;
  bool shares_strips;  // the totals of a strip come from several blocks
  bool uses_tickets;   // and other blocks wait for them: see task.h

  // Where the parts of shared memory start: see exchange.cuh.
  int products_offset, counts_offset, channel_sums_offset, shared_bytes;

  BN_INLINE unsigned all_slabs() const { return all_strips * slabs; }
  BN_INLINE unsigned blocks() const { return all_slabs() * (uses_tickets ? 2 : 1); }
  // What the last block of a strip merges.
  BN_INLINE int strip_parts() const { return bundles ? bundles : slabs; }
};

Plan make_plan(const Problem& problem, const Limits& limits);

// One slot in 33 stays empty, so that neither rows nor columns fall in one bank.
BN_INLINE unsigned exchange_slot(unsigned index) { return index + index / kWarpThreads; }

}  // namespace bn::cuda
