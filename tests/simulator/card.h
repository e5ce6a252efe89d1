// The card that the simulator poses as, and the limits that it holds a launch to.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace simulator {

struct Card {
  const char* name;
  int architecture;  // 90 for 9.0
  int multiprocessors;
  int block_threads, multiprocessor_threads;
  int multiprocessor_shared_bytes;
  int reserved_shared_bytes;  // what the driver adds to each block
  int l2_bytes;
};

enum class Mishap {
  kNone,
  kLaunchFails,
  kDriverTooOld,
  kNoImage,      // the build has no code for the card
  kDeviceBusy,   // another process has it in exclusive mode
  kOutOfMemory,  // for the workspace, and for loading the kernels
};

// What CUDA keeps for the process. All the devices are the same card.
struct Host {
  Mishap mishap = Mishap::kNone;
  std::optional<int> current_device;  // none until the thread has a context
  std::set<int> devices_with_context;
  std::vector<std::string> calls;  // of the runtime and the driver, besides launches
  bool held_gil = false;           // during the last call
  bool runs_kernels = true;        // false only checks and observes the launches
};
inline Host host;

// "tiny", "many", "t4" or "h100". It starts the host and the schedule afresh, with device 0
// current.
void pose_as(const std::string& name, Mishap mishap = Mishap::kNone);

struct Outcome {
  int blocks;
  int resident_blocks;  // that the card could hold at once
  int announcements;    // see run_grid
};

// Sees each launch, with the kernel's argument.
inline std::function<void(const void* argument, Outcome outcome)> launch_observer;

}  // namespace simulator
