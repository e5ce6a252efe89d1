// Allocates what a call returns, as torch tensors on the input's device.
#pragma once

#include "binding/request.h"

namespace bn::binding {

// With the strides that stock's output has on the CPU.
py::object new_output(const Request& request);
py::object new_input_gradient(const Request& request);
py::object new_per_channel(const Request& request, py::handle dtype);
py::object new_statistics(const Request& request);

}  // namespace bn::binding
