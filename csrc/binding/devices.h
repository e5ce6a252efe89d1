// Hands a problem to the kernels of its device.
#pragma once

#include "binding/torch_api.h"
#include "cuda/run.h"

namespace bn::binding {

bool has_kernels(DLDevice device);
// Whether the binding may read the device's memory.
bool is_host(DLDevice device);

void run(const Problem& problem, DLDevice device);
void run_epilogue(const Problem& problem, DLDevice device);

inline py::object as_tuple(const std::optional<cuda::Obstacle>& obstacle) {
  return obstacle ? py::object(py::make_tuple(obstacle->cause, obstacle->remedy)) : py::none();
}

// Adds what Python may ask about the devices.
void describe_devices(py::module_& module);

}  // namespace bn::binding
