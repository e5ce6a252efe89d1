// The fused kernel: a whole forward or backward, or some stages of one.
//
// It merges in a fixed order, so a card gives the same bits on every run.
#pragma once

#include <cooperative_groups.h>

#include "cuda/block.cuh"

namespace bn::cuda {

struct Task {
  Strip strip;
  int slab;
};

BN_DEVICE Task task_of(const Problem& problem, const Plan& plan, unsigned number) {
  const unsigned slab = number / plan.all_strips, strip = number % plan.all_strips;
  const Index first = Index{strip % plan.strips} * plan.strip_channels;
  const int size = int(smaller<Index>(plan.strip_channels, problem.channels - first));
  return {{strip / plan.strips, first, size}, int(slab)};
}

template <class L>
__global__ void __launch_bounds__(L::kThreads, 1)
    batch_norm_kernel(const __grid_constant__ Launch launch) {
  const Problem& problem = launch.problem;
  const Plan& plan = launch.plan;
  // A launch that only applies starts with the slabs that were read last, and may be in L2 still.
  const unsigned number = launch.stages == kApply ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const Task task = task_of(problem, plan, number);
  const Block<L> block(launch, task.strip, task.slab);
  const bool shares_strips = problem.reduces() && plan.slabs > 1;

  Total<L::kBackward> total{};
  if (problem.reduces() && launch.stages & kReduce) {
    if (plan.runs_epilogue && problem.running.counter && number == 0 && threadIdx.x == 0) {
      // Only this thread writes it. An atomic spares it the wait for a load.
      atomicAdd(reinterpret_cast<unsigned long long*>(problem.running.counter), 1);
    }
    total = block.reduce();
    if (shares_strips) block.publish_slab(total);
  }
  if (plan.cooperative) cooperative_groups::this_grid().sync();
  if (plan.bundles && launch.stages & kMergeBundles) {
    block.merge_bundle();
    if (plan.cooperative) cooperative_groups::this_grid().sync();
  }
  if (launch.stages & kApply) block.apply(shares_strips ? block.merge_strip() : total);
}

template <class S, bool kPlanes, bool kBackward>
Kernel kernel_in_direction(const Problem& problem, const Plan& plan) {
  if constexpr (!std::is_same_v<S, double>) {
    if (plan.lean && lean_family(problem.activation) == Family::kLeanCommon) {
      return batch_norm_kernel<Loops<S, kPlanes, kBackward, Family::kLeanCommon>>;
    }
    if (plan.lean) return batch_norm_kernel<Loops<S, kPlanes, kBackward, Family::kLeanActivation>>;
  }
  return batch_norm_kernel<Loops<S, kPlanes, kBackward, Family::kGeneral>>;
}

template <class S, bool kPlanes>
Kernel kernel_in_layout(const Problem& problem, const Plan& plan) {
  return problem.backward ? kernel_in_direction<S, kPlanes, true>(problem, plan)
                          : kernel_in_direction<S, kPlanes, false>(problem, plan);
}

template <class S>
Kernel select_kernel(const Problem& problem, const Plan& plan) {
  return plan.planes ? kernel_in_layout<S, true>(problem, plan)
                     : kernel_in_layout<S, false>(problem, plan);
}

}  // namespace bn::cuda
