// Runs a problem on a GPU. Calls only enqueue work: none waits for the device.
#pragma once

#include <functional>
#include <optional>
#include <stdexcept>
#include <string>

#include "core/problem.h"

namespace bn::cuda {

struct Context {
  int device;
  void* stream;
  // Device memory that stays valid for the work enqueued during the call.
  std::function<double*(Index count)> allocate;
};

// The device's memory is full for now. A later call may succeed.
struct OutOfMemory : std::runtime_error {
  using runtime_error::runtime_error;
};

// Why the kernels cannot run on a device, and what the user can do about it.
struct Obstacle {
  std::string cause, remedy;
};

std::optional<Obstacle> find_obstacle(int device);

void run(const Problem& problem, const Context& context);
void run_epilogue(const Problem& problem, const Context& context);

}  // namespace bn::cuda
