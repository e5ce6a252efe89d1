#include <map>
#include <mutex>
#include <stdexcept>

#include "cuda/device.h"
#include "cuda/driver.h"
#include "cuda/launch.h"

namespace bn::cuda {
namespace {

struct Failure : std::runtime_error {
  Failure(cudaError_t error, const std::string& message) : runtime_error(message), error(error) {}
  cudaError_t error;
};

std::mutex devices_mutex;
std::map<int, Device> devices;

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index), "reading the device's limits");
  return value;
}

Obstacle old_driver() {
  constexpr int kMajor = CUDART_VERSION / 1000;
  const std::string remedy =
      kMajor == 13   ? "Update the driver to 580 or newer, or reinstall bn_ext with nvcc 12"
      : kMajor == 12 ? "Update the driver to 525 or newer"
                     : "Update the driver, or reinstall bn_ext with an older nvcc";
  return {"the CUDA driver is too old for the CUDA " + std::to_string(kMajor) +
              " that bn_ext was built with",
          remedy};
}

Obstacle missing_image(int major, int minor) {
  const std::string architecture = std::to_string(major) + "." + std::to_string(minor);
  return {"bn_ext was not built for this GPU, of architecture " + architecture,
          major * 10 + minor < 75 ? "Use a GPU of architecture 7.5 or newer"
                                  : "Reinstall bn_ext with TORCH_CUDA_ARCH_LIST=" + architecture};
}

Device examine(int index) {
  Device device{};
  int major = 0, minor = 0;
  try {
    major = attribute(cudaDevAttrComputeCapabilityMajor, index);
    minor = attribute(cudaDevAttrComputeCapabilityMinor, index);
    device.limits = {attribute(cudaDevAttrMultiProcessorCount, index),
                     attribute(cudaDevAttrMaxThreadsPerBlock, index),
                     attribute(cudaDevAttrL2CacheSize, index)};
    // All kernels are built for the same architectures, so the smallest stands for the rest.
    const DeviceGuard guard(index);
    cudaFuncAttributes unused;
    check(cudaFuncGetAttributes(&unused, select_epilogue_kernel()), "loading a kernel");
  } catch (const Failure& failure) {
    switch (failure.error) {
      case cudaErrorInsufficientDriver:
        device.obstacle = old_driver();
        break;
      case cudaErrorNoKernelImageForDevice:
      case cudaErrorInvalidDeviceFunction:
      case cudaErrorUnsupportedPtxVersion:
        device.obstacle = missing_image(major, minor);
        break;
      default:
        device.obstacle = {
            std::string("bn_ext's kernels do not load (") + cudaGetErrorString(failure.error) + ")",
            "Check that torch itself can use this GPU, and then reinstall bn_ext on this machine"};
    }
  }
  return device;
}

}  // namespace

void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  const std::string message =
      std::string("bn_ext: CUDA error while ") + action + ": " + cudaGetErrorString(error);
  if (error == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw Failure(error, message);
}

// It restores the context, which may be none. Restoring the device with cudaSetDevice would create
// a context there, and take hundreds of megabytes on a GPU that the process does not use.
DeviceGuard::DeviceGuard(int index) {
  if (!driver()) check(cudaErrorInsufficientDriver, "looking for the driver");
  int current = 0;
  if (driver()->get_device(&current) == 0 && current == index) return;
  driver()->get_context(&previous_context_);
  check(cudaSetDevice(index), "selecting the tensor's device");
  switched_ = true;
}

DeviceGuard::~DeviceGuard() {
  if (switched_) driver()->set_context(previous_context_);
}

const Device& probe(int index) {
  const std::lock_guard lock(devices_mutex);
  const auto found = devices.find(index);
  return found != devices.end() ? found->second
                                : devices.emplace(index, examine(index)).first->second;
}

void forget_probes() {
  const std::lock_guard lock(devices_mutex);
  devices.clear();
}

std::optional<Obstacle> find_obstacle(int index) { return probe(index).obstacle; }

}  // namespace bn::cuda
