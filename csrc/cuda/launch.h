// What the host hands to a kernel.
#pragma once

#include "cuda/plan.h"

namespace bn::cuda {

// Each counts the blocks that have finished something. All are zero when the kernel starts.
struct Counters {
  unsigned* tickets;
  unsigned* bundles;  // (all strips, bundles): its slabs
  unsigned* strips;   // (all strips): its slabs or bundles, and then one more for its coefficients
  unsigned* groups;   // (strips): the groups that have these channels' totals
  unsigned* updates;  // the strips whose running statistics are updated
};

// A launch gets only the scratch memory that its plan needs.
struct Launch {
  Problem problem;
  Plan plan;
  Counters counters;
  double* partials;    // the totals of slabs and bundles: (groups * (slabs + bundles), 3, channels)
  void* coefficients;  // (groups, channels) of Coefficients, for the blocks that wait for them
};

// Whether the epilogue reads its totals from memory. A plain backward has them at hand.
BN_INLINE bool has_stored_epilogue(const Problem& problem) {
  return problem.has_epilogue() && (!problem.backward || problem.groups > 1 || problem.corrections);
}

using Kernel = void (*)(Launch);

// Each storage type is compiled in a file of its own.
template <class S>
Kernel select_kernel(const Problem& problem, const Plan& plan);

Kernel select_epilogue_kernel();

}  // namespace bn::cuda
