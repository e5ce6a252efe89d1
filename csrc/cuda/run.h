// Runs a problem on a GPU. Calls only enqueue work: none waits for the device.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "core/problem.h"

namespace bn::cuda {

struct Context {
  int device;
  void* stream;
  // Device memory that stays valid for the work enqueued during the call.
  std::function<double*(Index count)> allocate;
  // Asked only if the call would gain from a cooperative launch.
  bool (*may_cooperate)();
};

// Why the kernels cannot run on a device, and what the user can do about it.
struct Obstacle {
  std::string cause, remedy;
};

std::optional<Obstacle> find_obstacle(int device);

void run(const Problem& problem, const Context& context);
void run_epilogue(const Problem& problem, const Context& context);

// For benchmarks: "owned", "cooperative" or "staged" wherever a problem allows it, or none to leave
// the choice to the planner again. No call may be running meanwhile.
void force_launch_mode(const std::optional<std::string>& name);

}  // namespace bn::cuda
