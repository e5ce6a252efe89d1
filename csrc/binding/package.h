// What the Python package hands this module at import: see bn_ext/native/connection.py.
#pragma once

#include "binding/torch_api.h"

namespace bn::binding {

// Each is kept for the life of the process.
struct Package {
  py::handle call_type, layer_type;
  py::handle engine;         // this module, as the autograd function calls it
  py::handle differentiate;  // the autograd function's `apply`
  py::handle should_update, device_obstacle;
  // torch's private names. An alarm returns true while some tool is watching the operators.
  py::handle alarms, forward_ad, current_graph_task_id, saved_tensor_hooks, empty_strided_cpu;
};

inline Package package;

}  // namespace bn::binding
