// Scratch memory from torch's allocator, which ties it to the current stream and to a graph that is
// being captured. It may therefore be released as soon as the work is enqueued.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "binding/cooperation.h"
#include "cuda/run.h"

namespace bn::binding {

class Workspace {
 public:
  explicit Workspace(DLDevice device) : device_(device) {}

  cuda::Context context(void* stream) {
    return {device_.device_id, stream, [this](Index count) { return allocate(count); },
            may_cooperate};
  }

 private:
  struct Release {
    void operator()(DLManagedTensorVersioned* tensor) const { tensor->deleter(tensor); }
  };

  // DLPack passes on only the text of torch's exception.
  [[noreturn]] static void fail(const std::string& error) {
    const std::string message = "bn_ext could not allocate its workspace: " + error;
    const auto says = [&](const char* words) { return error.find(words) != std::string::npos; };
    if (!says("out of memory") && !says("can't allocate memory")) throw std::runtime_error(message);
    py::set_error(py::module_::import("torch").attr("OutOfMemoryError"), message.c_str());
    throw py::error_already_set();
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
