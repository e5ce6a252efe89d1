#include "card.h"

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>

#include "cuda/driver.h"

namespace simulator {
namespace {

// The tiny card lets a few hundred elements reach what takes millions on a real one. "many" has
// enough of its multiprocessors for bundles, and few enough threads for ThreadSanitizer.
constexpr Card kCards[] = {{"tiny", 75, 3, 64, 128, 10 << 10, 1 << 10, 128 << 10},
                           {"many", 75, 20, 64, 128, 10 << 10, 1 << 10, 1 << 20},
                           {"t4", 75, 40, 1024, 1024, 64 << 10, 0, 4 << 20},
                           {"h100", 90, 132, 1024, 2048, 228 << 10, 1 << 10, 50 << 20}};
// More would take an opt-in, which csrc/cuda does not make.
constexpr size_t kBlockSharedBytes = 48 << 10;
// The registers of a multiprocessor, at the 128 a thread that the kernels may use.
constexpr int kRegisterThreads = 65536 / 128;

Card card = kCards[0];

int resident_blocks(int threads, int shared_bytes) {
  const int by_threads = std::min(card.multiprocessor_threads, kRegisterThreads) / threads;
  const int by_memory =
      card.multiprocessor_shared_bytes / std::max(shared_bytes + card.reserved_shared_bytes, 1);
  return card.multiprocessors * std::min(by_threads, by_memory);
}

// A context is a pointer to its device's number.
int contexts[] = {0, 1, 2, 3};

int get_device(int* device) {
  host.calls.push_back("cuCtxGetDevice");
  *device = host.current_device.value_or(-1);
  return !host.current_device;
}

int get_context(void** context) {
  host.calls.push_back("cuCtxGetCurrent");
  *context = host.current_device ? &contexts[*host.current_device] : nullptr;
  return 0;
}

int set_context(void* context) {
  host.calls.push_back("cuCtxSetCurrent");
  host.current_device = context ? std::optional(*static_cast<int*>(context)) : std::nullopt;
  return 0;
}

}  // namespace

void pose_as(const std::string& name, Mishap mishap) {
  const Card* found = std::find_if(std::begin(kCards), std::end(kCards),
                                   [&](const Card& each) { return name == each.name; });
  if (found == std::end(kCards)) throw std::invalid_argument("no card is called " + name);
  card = *found;
  host = {mishap, 0, {0}, {}};
  schedule = {};
}

cudaError_t load_kernel() {
  host.calls.push_back("cudaFuncGetAttributes");
  if (host.mishap == Mishap::kDeviceBusy) return cudaErrorDevicesUnavailable;
  if (host.mishap == Mishap::kOutOfMemory) return cudaErrorMemoryAllocation;
  return host.mishap == Mishap::kNoImage ? cudaErrorNoKernelImageForDevice : cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* argument,
                   const std::function<void()>& body) {
  const Grid grid{config.gridDim.x, config.blockDim.x, config.dynamicSmemBytes};
  if (host.current_device != 0) fail("a launch on another device than that of the tensors");
  if (host.mishap == Mishap::kLaunchFails) return cudaErrorLaunchFailure;
  if (grid.blocks < 1 || int(grid.blocks) < 0 || grid.threads < 1 ||
      grid.threads > unsigned(card.block_threads)) {
    return cudaErrorInvalidConfiguration;
  }
  const int resident = resident_blocks(grid.threads, grid.shared_bytes);
  if (grid.shared_bytes > kBlockSharedBytes || !resident) return cudaErrorInvalidValue;
  const int announcements = host.runs_kernels ? run_grid(grid, body) : 0;
  if (launch_observer) launch_observer(argument, {int(grid.blocks), resident, announcements});
  return cudaSuccess;
}

}  // namespace simulator

const bn::cuda::Driver* bn::cuda::driver() {
  static const Driver calls{simulator::get_device, simulator::get_context, simulator::set_context};
  return &calls;
}

cudaError_t cudaGetLastError() {
  simulator::host.calls.push_back("cudaGetLastError");
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t) {
  simulator::host.calls.push_back("cudaMemsetAsync");
  memset(memory, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  using simulator::host;
  host.calls.push_back("cudaSetDevice");
  host.devices_with_context.insert(device);
  host.current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  using namespace simulator;
  host.calls.push_back("cudaDeviceGetAttribute");
  if (host.mishap == Mishap::kDriverTooOld) return cudaErrorInsufficientDriver;
  const int values[] = {card.multiprocessors, card.block_threads, card.l2_bytes,
                        card.architecture / 10, card.architecture % 10};
  *value = values[which];
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  constexpr const char* kMessages[] = {"no error",
                                       "invalid argument",
                                       "invalid configuration argument",
                                       "unspecified launch failure",
                                       "out of memory",
                                       "driver version is insufficient",
                                       "no kernel image is available",
                                       "invalid device function",
                                       "unsupported PTX version",
                                       "device is busy or unavailable"};
  return kMessages[error];
}
