// The fused kernel: a whole forward or backward.
//
// It merges in a fixed order, so a card gives the same bits on every run.
#pragma once

#include "cuda/block.cuh"

namespace bn::cuda {

// The task lies in shared memory, so that it holds no registers during the loops.
BN_DEVICE const Task& take_task(const Launch& launch) {
  static_assert(sizeof(Task) <= kTaskBytes);
  Task& task = *reinterpret_cast<Task*>(shared_memory());
  if (threadIdx.x == 0) {
    unsigned number = blockIdx.x;
    if (launch.plan.uses_tickets) {
      number = Counter(*launch.counters.tickets).fetch_add(1, ::cuda::memory_order_relaxed);
    }
    task = task_of(launch.problem, launch.plan, number);
  }
  __syncthreads();
  return task;
}

template <class L>
__global__ void __launch_bounds__(L::kThreads, 1)
    batch_norm_kernel(const __grid_constant__ Launch launch) {
  const Plan& plan = launch.plan;
  const Task& task = take_task(launch);
  const Block<L> block(launch, task);

  Coefficients<typename L::T, 1> coefficients{};
  if (plan.uses_tickets && task.applies) {
    block.await_coefficients(coefficients);
  } else {
    Total<L::kBackward> total{};
    if (task.reduces) total = block.reduce();
    // Of the blocks that reduce a strip, only the last to finish goes on.
    if (plan.shares_strips && !block.merge_if_last(total)) return;
    block.compute_coefficients(total, coefficients);
    if (plan.uses_tickets) block.publish_coefficients(coefficients);
  }
  if (task.applies) block.apply(coefficients);
  // Here it holds up neither this block's applying nor any other's.
  if (task.reduces && has_stored_epilogue(launch.problem)) block.run_epilogue();
}

template <class S, bool kPlanes, bool kBackward>
Kernel kernel_in_direction(const Problem& problem, const Plan& plan) {
  if constexpr (!std::is_same_v<S, double>) {
    if (plan.lean && problem.dropout.key) {
      return batch_norm_kernel<Loops<S, kPlanes, kBackward, Family::kLeanDropout>>;
    }
    if (plan.lean && lean_family(problem.activation) == Family::kLeanCommon) {
      return batch_norm_kernel<Loops<S, kPlanes, kBackward, Family::kLeanCommon>>;
    }
    if (plan.lean) return batch_norm_kernel<Loops<S, kPlanes, kBackward, Family::kLeanActivation>>;
  }
  if (problem.dropout.key) {
    return batch_norm_kernel<Loops<S, kPlanes, kBackward, Family::kGeneralDropout>>;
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
