// A kernel that reverses vectors through shared memory, and one that passes a baton from block to
// block, with the fault named on the command line.
#include <cuda_runtime.h>

#include <cstdio>
#include <string>
#include <vector>

#include "card.h"
#include "cuda/counters.cuh"

namespace {

constexpr unsigned kThreads = 64, kBlocks = 6;

struct Job {
  std::string fault;
  const unsigned* input;
  unsigned* output;
};

__global__ void reverse(Job job) {
  const unsigned thread = threadIdx.x;
  const unsigned first = 4 * (thread + (job.fault == "read-out-of-bounds"));
  const uint4 loaded =
      *reinterpret_cast<const uint4*>(job.input + first + (job.fault == "misaligned-load"));
  uint4* shared = reinterpret_cast<uint4*>(shared_memory());
  shared[thread + (job.fault == "shared-out-of-bounds")] = loaded;
  if (job.fault == "divergent-barrier" && thread == 7) return;
  if (job.fault != "missing-barrier") __syncthreads();
  job.output[thread] = shared[kThreads - 1 - thread].x;
}

struct Relay {
  std::string fault;
  unsigned *tickets, *turn, *baton;
};

__global__ void relay(Relay job) {
  unsigned& number = *reinterpret_cast<unsigned*>(shared_memory());
  if (threadIdx.x == 0) {
    number = job.fault == "waits-by-block-number"
                 ? blockIdx.x
                 : bn::cuda::Counter(*job.tickets).fetch_add(1, cuda::memory_order_relaxed);
  }
  __syncthreads();
  bn::cuda::wait_until(job.turn, number);
  if (threadIdx.x == 1) ++*job.baton;
  bn::cuda::announce(job.turn);
}

bool relays(const std::string& fault) {
  unsigned tickets = 0, turn = 0, baton = 0;
  simulator::schedule.resident_blocks = fault == "waits-by-block-number" ? 1 : kBlocks;
  if (fault == "no-release") simulator::schedule.ignored_ordering = cuda::memory_order_release;
  const cudaLaunchConfig_t config{kBlocks, 2, sizeof(unsigned), nullptr};
  cudaLaunchKernelEx(&config, relay, Relay{fault, &tickets, &turn, &baton});
  return baton == kBlocks;
}

}  // namespace

int main(int, char** arguments) {
  std::vector<unsigned> input(4 * kThreads), output(kThreads);
  for (unsigned i = 0; i < input.size(); ++i) input[i] = i / 4;
  const Job job{arguments[1], input.data(), output.data()};
  simulator::pose_as("h100");
  cudaLaunchConfig_t config{1, kThreads, kThreads * sizeof(uint4), nullptr};
  if (job.fault == "no-opt-in") config.dynamicSmemBytes = 64 << 10;
  if (job.fault == "too-many-threads") config.blockDim = 2048;
  const cudaError_t error = cudaLaunchKernelEx(&config, reverse, job);
  const char* fault = error == cudaSuccess ? nullptr : cudaGetErrorString(error);
  for (unsigned i = 0; i < kThreads && !fault; ++i) {
    if (output[i] != kThreads - 1 - i) fault = "wrong result";
  }
  if (!fault && !relays(job.fault)) fault = "wrong result";
  if (fault) fprintf(stderr, "%s\n", fault);
  return fault != nullptr;
}
