// How a problem is laid over a GPU: a pure function of the problem and the card's limits.
//
// A thread reads one pack of 16 bytes a step, and always the same channels. A block takes one slab
// of a strip: a run of steps, as many of which as fit wait in shared memory between the phases.
#pragma once

#include "core/problem.h"

namespace bn::cuda {

constexpr int kPackBytes = 16;
constexpr int kWarpThreads = 32;
// Leaves each thread 128 registers.
constexpr int kMaxThreads = 512;

// Backward with extras holds six coefficients for each column of a pack, which takes more
// registers. Half the threads then each keep twice the loads in flight.
BN_INLINE constexpr int thread_limit(bool planes, bool backward, bool extras) {
  return !planes && backward && extras ? kMaxThreads / 2 : kMaxThreads;
}

struct Limits {
  int multiprocessors;
  int block_threads;
  int block_shared_bytes;  // with the opt-in
  int multiprocessor_shared_bytes;
};

// Division by a number fixed for the launch, as a multiplication.
struct Divisor {
  Index value;
  uint64_t reciprocal;
};

struct Plan {
  // Planes: a pack is neighbouring positions of one channel. Columns: it is neighbouring columns of
  // a row, and a row is `fold` positions, or if `channel_columns` > 1, `fold` whole samples.
  bool planes;
  int channel_columns, fold;
  Index lane_strides[kOperandCount];  // between the elements of a pack
  Index extents[kOperandCount];       // the elements that each operand's memory spans
  Divisor sample_items;               // packs of a channel, or rows, in one sample
  bool skewed;                        // planes: packs start at aligned addresses before their run

  int threads;
  int pack_threads;  // threads across a row, or in planes, the threads of one channel
  int step_items;    // rows, or packs of a channel, that a block covers in one step
  int team;          // threads that add up one channel; the first is its leader
  int strip_channels;
  Index strips;
  int slabs;
  Index slab_steps;

  int cached_operands, cached_steps;
  int exchange_offset, coefficient_offset, shared_bytes;

  Index tasks;                  // one for each slab of each strip of each group
  Divisor per_unit, per_group;  // slabs and strips
  int blocks;
  bool cooperative;
  bool runs_epilogue;  // the launch also runs core/epilogue.h
};

// Without `may_cooperate`, the same work in a form for plain launches. The sums keep their order.
Plan make_plan(const Problem& problem, const Limits& limits, bool may_cooperate);

// One slot in 33 stays empty, so that neither rows nor columns fall in one bank.
BN_INLINE int exchange_slot(int index) { return index + index / kWarpThreads; }

}  // namespace bn::cuda
