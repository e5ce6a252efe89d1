// core/epilogue.h as a launch of its own, for when it needs what several blocks or ranks computed.
#include <cuda_runtime.h>

#include "core/epilogue.h"
#include "cuda/launch.h"

namespace bn::cuda {
namespace {

// One block, so that a barrier can stand between the reads of the counter and its write.
template <class T, bool kBackward>
__global__ void __launch_bounds__(kMaxThreads)
    epilogue_kernel(const __grid_constant__ Launch launch) {
  const Problem& problem = launch.problem;
  const int64_t before = read_counter(problem.running);
  int64_t after = before;
  for (Index channel = threadIdx.x; channel < problem.channels; channel += blockDim.x) {
    after = strip_epilogue<T, kBackward, 1>(problem, {0, channel, 1}, before);
  }
  __syncthreads();
  if (threadIdx.x == 0) write_counter(problem.running, after);
}

}  // namespace

Kernel select_epilogue_kernel(const Problem& problem) {
  if (!problem.backward) return epilogue_kernel<double, false>;
  return problem.dtype == Dtype::kFloat64 ? epilogue_kernel<double, true>
                                          : epilogue_kernel<float, true>;
}

}  // namespace bn::cuda
