// The calls of CUDA's driver that its runtime has no form of. Each returns 0 on success.
#pragma once

namespace bn::cuda {

struct Driver {
  int (*get_device)(int* device);  // fails if the thread has no current context
  int (*get_context)(void** context);
  int (*set_context)(void* context);
};

// Null on a machine without a driver.
const Driver* driver();

}  // namespace bn::cuda
