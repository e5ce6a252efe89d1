// How a problem is laid over a GPU: a pure function of the problem and the card's limits.
//
//   pack    16 bytes of an operand; each element in it is a lane
//   step    one pack for each thread of a block. A thread stays with the same channels
//   strip   neighbouring channels of one group
//   slab    the steps of a strip that one block takes
//   bundle  neighbouring slabs, whose totals one block merges for the others
//   team    the threads that add up one channel's sums within a block
//   leader  thread c, for channel c of the strip. Only leaders compute in double
#pragma once

#include <optional>

#include "core/problem.h"

namespace bn::cuda {

constexpr int kPackBytes = 16;
constexpr int kWarpThreads = 32;
// What a block and a multiprocessor hold at most. It leaves each thread 128 registers.
constexpr int kMaxThreads = 512;
// The loads that a thread of the lean walk issues together: 64 KB for a multiprocessor.
constexpr int kPacksInFlight = 8;
// A thread sums this many steps in the compute type before the block merges them in double.
constexpr int kTileSteps = 64;

// The general backward holds six coefficients for each of a pack's eight half-precision columns.
// Fewer threads leave it 168 registers.
BN_INLINE constexpr int thread_limit(bool lean, bool planes, bool backward, int element_size) {
  return !lean && !planes && backward && element_size == 2 ? kMaxThreads * 3 / 4 : kMaxThreads;
}

struct Limits {
  int multiprocessors;
  int block_threads;
  int l2_bytes;
};

// How a problem that reduces is launched.
enum class LaunchMode {
  kOwned,        // a strip is one slab, so that no block needs another's totals
  kCooperative,  // blocks share strips, and meet at grid barriers
  kStaged,       // blocks share strips, and each stage is a launch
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
  // Every pack is whole, aligned, and at the same offset in all operands: see lean_walk.cuh.
  bool lean;
  int channel_columns, fold;
  Index lane_strides[kOperandCount];  // between the elements of a pack
  Index extents[kOperandCount];       // the elements that each operand's memory spans
  Divisor sample_items;               // packs of a channel, or rows, in one sample
  bool skewed;                        // planes: packs start at aligned addresses before their run

  int threads;
  int pack_threads;   // threads across a row, or in planes, the threads of one channel
  int step_items;     // rows, or packs of a channel, that a block covers in one step
  Divisor step_span;  // step_items * fold
  int team;
  int strip_channels;
  int strips;      // of one group
  int all_strips;  // of all groups
  int slabs;       // of one strip
  int slab_steps;
  int bundles, bundle_slabs;  // no bundles if every block can merge all slabs itself

  // Where the parts of shared memory start: see exchange.cuh.
  int products_offset, counts_offset, channel_sums_offset, shared_bytes;

  bool cooperative;
  bool runs_epilogue;  // the kernel also runs core/epilogue.h

  BN_INLINE int blocks() const { return all_strips * slabs; }
};

// The mode follows from the problem, unless a benchmark gives one.
Plan make_plan(const Problem& problem, const Limits& limits, std::optional<LaunchMode> mode);

// Turns a cooperative plan into one for ordinary launches. The sums keep their order.
void forgo_cooperation(Plan& plan);

// One slot in 33 stays empty, so that neither rows nor columns fall in one bank.
BN_INLINE unsigned exchange_slot(unsigned index) { return index + index / kWarpThreads; }

}  // namespace bn::cuda
