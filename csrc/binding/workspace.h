// What the binding gives the CUDA kernels: scratch memory, and time without the GIL.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "binding/torch_api.h"
#include "cuda/run.h"

namespace bn::binding {

// A launch blocks while the device's queue is full, and the first one loads the kernels. Other
// Python threads may have to run for either to end.
template <class Body>
auto without_gil(Body body) {
  try {
    const py::gil_scoped_release unlocked;
    return body();
  } catch (const cuda::OutOfMemory& error) {
    py::set_error(py::module_::import("torch").attr("OutOfMemoryError"), error.what());
    throw py::error_already_set();
  }
}

// Scratch memory from torch's allocator, which ties it to the current stream and to a graph that is
// being captured. It may therefore be released as soon as the work is enqueued.
class Workspace {
 public:
  // Calls `body` with the context for one call on `stream`, and without the GIL.
  template <class Body>
  static void lend(DLDevice device, void* stream, Body body) {
    Workspace workspace(device);
    const auto allocate = [&](Index count) { return workspace.allocate(count); };
    without_gil([&] { body(cuda::Context{device.device_id, stream, allocate}); });
  }

 private:
  explicit Workspace(DLDevice device) : device_(device) {}

  struct Release {
    void operator()(DLManagedTensorVersioned* tensor) const { tensor->deleter(tensor); }
  };

  // DLPack passes on only the text of torch's exception.
  [[noreturn]] static void fail(const std::string& error) {
    const std::string message = "bn_ext could not allocate its workspace: " + error;
    const auto says = [&](const char* words) { return error.find(words) != std::string::npos; };
    if (says("out of memory") || says("can't allocate memory")) throw cuda::OutOfMemory(message);
    throw std::runtime_error(message);
  }

  double* allocate(Index count) {
    DLTensor prototype{nullptr, device_, 1, {kDLFloat, 64, 1}, &count, nullptr, 0};
    DLManagedTensorVersioned* tensor = nullptr;
    std::string error;
    const auto report = [](void* error, const char*, const char* message) {
      *static_cast<std::string*>(error) = message;
    };
    if (torch_api().exchange->managed_tensor_allocator(&prototype, &tensor, &error, report) != 0) {
      fail(error);
    }
    held_.emplace_back(tensor);
    const DLTensor& memory = tensor->dl_tensor;
    return reinterpret_cast<double*>(static_cast<char*>(memory.data) + memory.byte_offset);
  }

  const DLDevice device_;
  std::vector<std::unique_ptr<DLManagedTensorVersioned, Release>> held_;
};

}  // namespace bn::binding
