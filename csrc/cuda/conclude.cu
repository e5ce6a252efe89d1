// core/conclude.h as a launch of its own, for when it needs what several blocks or ranks computed.
#include <cuda_runtime.h>

#include "core/conclude.h"
#include "cuda/launch.h"

namespace bn::cuda {
namespace {

// One block, so that a barrier can stand between the reads of the counter and its write.
template <class T, bool kBackward>
__global__ void __launch_bounds__(kMaxThreads)
    concluding_kernel(const __grid_constant__ Launch launch) {
  const Problem& problem = launch.problem;
  const int64_t before = read_counter(problem.running);
  int64_t after = before;
  for (Index channel = threadIdx.x; channel < problem.channels; channel += blockDim.x) {
    after = conclude_strip<T, kBackward, 1>(problem, {0, channel, 1}, before);
  }
  __syncthreads();
  if (threadIdx.x == 0) write_counter(problem.running, after);
}

}  // namespace

Kernel select_concluding_kernel(const Problem& problem) {
  if (!problem.backward) return concluding_kernel<double, false>;
  return problem.dtype == Dtype::kFloat64 ? concluding_kernel<double, true>
                                          : concluding_kernel<float, true>;
}

}  // namespace bn::cuda
