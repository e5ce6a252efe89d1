// The CUDA backend. Calls only enqueue work: none waits for the device.
#pragma once

#include <functional>

#include "core/problem.h"

namespace bn::cuda {

struct Context {
  int device;
  void* stream;
  // Device memory that stays valid for the work enqueued during the call.
  std::function<double*(Index count)> allocate;
};

void run(const Problem& problem, const Context& context);
void run_epilogue(const Problem& problem, const Context& context);

}  // namespace bn::cuda
