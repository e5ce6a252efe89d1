// Whether this process may use cooperative launches. One starts only when all its blocks fit on the
// card at once, so it waits for other kernels in flight, and could deadlock behind an NCCL receive.
#pragma once

#include <pybind11/gil_safe_call_once.h>

#include <cstdlib>
#include <string>

#include "binding/torch_api.h"

namespace bn::binding {

inline bool is_distributed() {
  // A torch that was built without distributed support has no such function.
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<py::object> storage;
  const auto find = [] {
    return py::getattr(py::module_::import("torch.distributed"), "is_initialized", py::none());
  };
  const py::object& is_initialized = storage.call_once_and_store_result(find).get_stored();
  return !is_initialized.is_none() && is_initialized().cast<bool>();
}

inline bool may_cooperate() {
  const char* variable = std::getenv("BN_EXT_COOPERATIVE");
  const std::string setting = variable && *variable ? variable : "1";
  if (setting != "0" && setting != "1") {
    throw std::runtime_error("BN_EXT_COOPERATIVE must be 0, 1 or unset, not '" + setting + "'");
  }
  return setting == "1" && !is_distributed();
}

}  // namespace bn::binding
