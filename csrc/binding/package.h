// What the Python package hands this module at import: see bn_ext/_kernels/connection.py.
#pragma once

#include "binding/torch_api.h"

namespace bn::binding {

// Each is kept for the life of the process.
struct Package {
  py::handle call_type;
  py::handle module;  // this one, which is the autograd function's engine
  py::handle checked_gpus, draw_dropout_key;
  // torch's private names. An alarm returns true while some tool is watching the operators.
  py::handle alarms, forward_ad, backward_number, is_outside_functions, top_hooks;
  py::handle empty_strided_cpu;  // may be None
};

inline Package package;

}  // namespace bn::binding
