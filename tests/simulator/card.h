// The card that the simulator poses as, and the limits that it holds a launch to.
#pragma once

#include <functional>
#include <string>

namespace simulator {

struct Card {
  const char* name;
  int multiprocessors;
  int block_threads, multiprocessor_threads;
  int block_shared_bytes;  // with the opt-in
  int multiprocessor_shared_bytes;
  int reserved_shared_bytes;  // what the driver adds to each block
};

enum class Mishap {
  kNone,
  kCooperationUnsupported,  // as the device's attribute says
  kCooperationRefused,      // only at the launch, as on a share of a card
  kLaunchFails,
};

// "tiny", "t4" or "h100". It forgets which kernels have opted in to more shared memory.
void pose_as(const std::string& name, Mishap mishap = Mishap::kNone);

// Sees the argument of each kernel that is launched.
inline std::function<void(const void* argument)> launch_observer;

}  // namespace simulator
