// The fused kernel: one launch for a whole forward or backward.
//
// It uses no atomics and merges in a fixed order, so a card gives the same bits on every run.
#pragma once

#include <cooperative_groups.h>

#include "cuda/block.cuh"

namespace bn::cuda {

template <class P>
__global__ void __launch_bounds__(P::kThreads, 1)
    batch_norm_kernel(const __grid_constant__ Launch launch) {
  const Problem& problem = launch.problem;
  const Plan& plan = launch.plan;
  const bool shares_strips = problem.reduces() && plan.slabs > 1;

  for (Index round = 0; round < plan.tasks; round += gridDim.x) {
    // A block without a task in the last round still has to reach the grid barrier.
    const bool busy = round + blockIdx.x < plan.tasks;
    const Index task = smaller<Index>(round + blockIdx.x, plan.tasks - 1);
    const auto [unit, slab] = divide(task, plan.per_unit);
    const auto [group, strip] = divide(unit, plan.per_group);
    const Index first = strip * plan.strip_channels;
    const int size = int(smaller<Index>(plan.strip_channels, problem.channels - first));
    const Block<P> block(launch, {group, first, size}, int(slab));

    Total<P::kBackward> total{};
    if (busy && problem.reduces() && launch.stage != Stage::kFromPartials) {
      total = block.reduce();
      if (shares_strips) block.publish(total);
    }
    if (launch.stage == Stage::kUpToPartials) continue;
    if (shares_strips && plan.cooperative) cooperative_groups::this_grid().sync();
    if (busy) block.apply_total(shares_strips ? block.merge_slabs() : total);
  }

  if (!P::kBackward && plan.runs_epilogue && launch.stage != Stage::kUpToPartials) {
    if (problem.running.cumulative && plan.cooperative) cooperative_groups::this_grid().sync();
    __syncthreads();
    if (blockIdx.x == 0 && threadIdx.x == 0) {
      write_counter(problem.running, read_counter(problem.running) + 1);
    }
  }
}

template <class S, class Walk, bool kBackward>
Kernel kernel_in_direction(const Problem& problem) {
  return problem.has_extras() ? batch_norm_kernel<Pass<S, Walk, kBackward, true>>
                              : batch_norm_kernel<Pass<S, Walk, kBackward, false>>;
}

template <class S, class Walk>
Kernel kernel_in_layout(const Problem& problem) {
  return problem.backward ? kernel_in_direction<S, Walk, true>(problem)
                          : kernel_in_direction<S, Walk, false>(problem);
}

template <class S>
Kernel select_kernel(const Problem& problem, const Plan& plan) {
  return plan.planes ? kernel_in_layout<S, PlaneWalk<S>>(problem)
                     : kernel_in_layout<S, ColumnWalk<S>>(problem);
}

}  // namespace bn::cuda
