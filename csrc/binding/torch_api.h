// What this module uses of torch. All of it is looked up at import, so nothing links to libtorch.
#pragma once

#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>

#include "cpu/run.h"

namespace bn::binding {

namespace py = pybind11;

struct TorchApi {
  const DLPackExchangeAPI* exchange;
  cpu::ThreadPool threads;
  // Borrowed for the life of the process.
  py::handle tensor_type, parameter_type, is_neg, is_inference, is_grad_enabled;
  py::handle module_type;
  py::handle dtypes[4];  // by Dtype
};

void load_torch_api();
const TorchApi& torch_api();

inline bool is_plain_tensor(py::handle object) {
  const py::handle type = py::type::handle_of(object);
  return type.is(torch_api().tensor_type) || type.is(torch_api().parameter_type);
}

inline py::object steal_or_throw(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Calls a Python function without building a tuple of the arguments, as pybind11 would.
template <class... Handles>
py::object invoke(py::handle function, const Handles&... arguments) {
  PyObject* slots[] = {nullptr, arguments.ptr()...};
  const size_t count = sizeof...(arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET;
  return steal_or_throw(PyObject_Vectorcall(function.ptr(), slots + 1, count, nullptr));
}

inline bool is_true(py::handle value) {
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth < 0) throw py::error_already_set();
  return truth;
}

template <class... Handles>
bool ask(py::handle function, const Handles&... arguments) {
  return is_true(invoke(function, arguments...));
}

}  // namespace bn::binding
