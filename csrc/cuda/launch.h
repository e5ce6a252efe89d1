// What the host hands to a kernel.
#pragma once

#include "cuda/plan.h"

namespace bn::cuda {

// Where blocks share strips, a grid barrier or the end of a launch lies between two stages.
enum Stage { kReduce = 1, kMergeBundles = 2, kApply = 4, kAllStages = 7 };

struct Launch {
  Problem problem;
  Plan plan;
  int stages;
  double* partials;  // the totals of slabs and bundles: (groups * (slabs + bundles), 3, channels)
};

using Kernel = void (*)(Launch);

// Each storage type is compiled in a file of its own.
template <class S>
Kernel select_kernel(const Problem& problem, const Plan& plan);

Kernel select_epilogue_kernel(const Problem& problem);

}  // namespace bn::cuda
