// Which backend serves which device.
#pragma once

#include "binding/torch_api.h"
#include "core/problem.h"

namespace bn::binding {

bool has_kernels(DLDevice device);
// Whether the binding may read the device's memory.
bool is_host(DLDevice device);

void run(const Problem& problem, DLDevice device);
void run_epilogue(const Problem& problem, DLDevice device);

// Adds what Python may ask of the backends.
void describe_backends(py::module_& module);

}  // namespace bn::binding
