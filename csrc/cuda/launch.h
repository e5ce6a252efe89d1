// What the host hands to a kernel.
#pragma once

#include "cuda/plan.h"

namespace bn::cuda {

// Blocks that share a strip and cannot meet at a barrier take two launches, one for each half.
enum class Stage { kWhole, kUpToPartials, kFromPartials };

struct Launch {
  Problem problem;
  Plan plan;
  Stage stage;
  double* partials;  // (groups * slabs, 3, channels)
};

using Kernel = void (*)(Launch);

// Each storage type is compiled in a file of its own.
template <class S>
Kernel select_kernel(const Problem& problem, const Plan& plan);

Kernel select_epilogue_kernel(const Problem& problem);

}  // namespace bn::cuda
