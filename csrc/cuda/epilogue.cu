// Forward's core/epilogue.h as a launch of its own, for statistics that an earlier call computed.
#include <cuda_runtime.h>

#include "core/epilogue.h"
#include "cuda/launch.h"

namespace bn::cuda {
namespace {

// One block, so that a barrier can stand between the reads of the counter and its write.
__global__ void __launch_bounds__(kMaxThreads)
    epilogue_kernel(const __grid_constant__ Launch launch) {
  const Problem& problem = launch.problem;
  const int64_t before = read_counter(problem.running);
  int64_t after = before;
  for (Index channel = threadIdx.x; channel < problem.channels; channel += blockDim.x) {
    after = strip_epilogue<double, false, 1>(problem, {0, channel, 1}, before);
  }
  __syncthreads();
  if (threadIdx.x == 0) write_counter(problem.running, after);
}

}  // namespace

Kernel select_epilogue_kernel() { return epilogue_kernel; }

}  // namespace bn::cuda
