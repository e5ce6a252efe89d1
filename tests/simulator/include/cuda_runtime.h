// The part of the CUDA runtime that csrc/cuda calls, served by the simulator.
#pragma once

#include "device_functions.h"

#define CUDART_VERSION 13000

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInvalidConfiguration,
  cudaErrorLaunchFailure,
  cudaErrorMemoryAllocation,
  cudaErrorInsufficientDriver,
  cudaErrorNoKernelImageForDevice,
  cudaErrorInvalidDeviceFunction,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorDevicesUnavailable
};
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxThreadsPerBlock,
  cudaDevAttrL2CacheSize,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor
};

using cudaStream_t = void*;

struct cudaFuncAttributes {};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace simulator {
cudaError_t load_kernel();
cudaError_t launch(const cudaLaunchConfig_t& config, const void* argument,
                   const std::function<void()>& body);
}  // namespace simulator

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device);
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetLastError();
cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaSetDevice(int device);

template <class Argument>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)(Argument)) {
  return simulator::load_kernel();
}

template <class Argument>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Argument),
                               const Argument& argument) {
  return simulator::launch(*config, &argument, [&] { kernel(argument); });
}
