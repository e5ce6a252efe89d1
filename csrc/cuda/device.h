// What the host needs of a device: to make it current, and to know what it can do.
#pragma once

#include <cuda_runtime.h>

#include "cuda/plan.h"
#include "cuda/run.h"

namespace bn::cuda {

// Throws unless `error` is success. `action` completes "CUDA error while ...".
void check(cudaError_t error, const char* action);

// Makes a device current for the guard's life. It costs one CUDA call if the device already is.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  bool switched_ = false;
  void* previous_context_ = nullptr;
};

struct Device {
  std::optional<Obstacle> obstacle;
  Limits limits;
};

// Asks CUDA the first time only. If it throws OutOfMemory, the next call asks again.
const Device& probe(int index);

// For the simulator, whose card can change.
void forget_probes();

}  // namespace bn::cuda
