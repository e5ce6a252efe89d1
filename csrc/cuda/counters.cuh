// How blocks tell each other that something is done. Every thread of a block must make each call.
//
// One thread touches the counter. The block's barriers extend its ordering to the other threads.
#pragma once

#include <cuda/atomic>

#include "cuda/pack.cuh"

namespace bn::cuda {

using Counter = ::cuda::atomic_ref<unsigned, ::cuda::thread_scope_device>;

constexpr unsigned kPollNanoseconds = 64;

// Counts this block as one of `count`. The last to arrive sees all that the others have written.
BN_DEVICE bool arrives_last(unsigned* counter, unsigned count) {
  __syncthreads();
  return __syncthreads_or(
      count == 1 || (this_thread() == 0 &&
                     Counter(*counter).fetch_add(1, ::cuda::memory_order_acq_rel) == count - 1));
}

// Adds one to the counter, and hands what this block has written to those that wait for that.
BN_DEVICE void announce(unsigned* counter) {
  __syncthreads();
  if (this_thread() == 0) Counter(*counter).fetch_add(1, ::cuda::memory_order_release);
}

// Only blocks with lower tickets may be needed to bring the counter to `count`: see task.h.
BN_DEVICE void wait_until(unsigned* counter, unsigned count) {
  if (this_thread() == 0) {
    while (Counter(*counter).load(::cuda::memory_order_acquire) != count) {
      __nanosleep(kPollNanoseconds);
    }
  }
  __syncthreads();
}

}  // namespace bn::cuda
