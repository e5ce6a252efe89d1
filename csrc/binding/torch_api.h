// What this module uses of torch. All of it is looked up at import, so nothing links to libtorch.
#pragma once

#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>

#include "cpu/backend.h"

namespace bn::binding {

namespace py = pybind11;

struct TorchApi {
  const DLPackExchangeAPI* exchange;
  cpu::ThreadPool threads;
  // Borrowed for the life of the process.
  py::handle tensor_type, parameter_type, is_neg;
};

void load_torch_api();
const TorchApi& torch_api();

}  // namespace bn::binding
