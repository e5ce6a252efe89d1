#include "binding/devices.h"

#include <pybind11/stl.h>

#include <optional>

#include "binding/request.h"
#include "binding/workspace.h"

namespace bn::binding {
namespace {

constexpr bool kHasCuda = sizeof(BN_CUDA_ARCHITECTURES) > 1;
// Work this small is over before another Python thread could make use of the GIL.
constexpr Index kTinyElements = 1 << 14;

template <class Body>
void on_gpu(DLDevice device, Body body) {
  void* stream = nullptr;
  if (torch_api().exchange->current_work_stream(device.device_type, device.device_id, &stream)) {
    throw py::error_already_set();
  }
  Workspace::lend(device, stream, body);
}

std::optional<cuda::Obstacle> find_cuda_obstacle([[maybe_unused]] int device) {
  if constexpr (kHasCuda) return without_gil([&] { return cuda::find_obstacle(device); });
  return {{"bn_ext was built without CUDA",
           "Reinstall bn_ext with nvcc 12 or newer on PATH, and BN_EXT_CUDA=1"}};
}

// How a training forward would be shared among `threads` threads.
py::dict describe_plan(py::handle input, py::handle output, py::handle call, int threads) {
  Request request(input, py::none(), py::none(), py::none(), call);
  request.set_operand(kOutput, output, "output");
  const cpu::Plan plan = cpu::plan_for(request.problem, std::max(threads, 1));
  const Index strips = request.problem.groups * plan.strips;
  using namespace py::literals;
  return py::dict("threads"_a = plan.threads,
                  "tasks"_a = plan.whole_strips ? strips : strips * plan.slabs);
}

}  // namespace

bool has_kernels(DLDevice device) {
  return is_host(device) || (kHasCuda && device.device_type == kDLCUDA);
}

bool is_host(DLDevice device) { return device.device_type == kDLCPU; }

void run(const Problem& problem, DLDevice device) {
  if (is_host(device)) {
    std::optional<py::gil_scoped_release> unlocked;
    if (problem.elements() > kTinyElements) unlocked.emplace();
    cpu::run(problem, torch_api().threads);
  } else if constexpr (kHasCuda) {
    on_gpu(device, [&](const cuda::Context& context) { cuda::run(problem, context); });
  }
}

void run_epilogue(const Problem& problem, DLDevice device) {
  if (is_host(device)) {
    cpu::run_epilogue(problem, torch_api().threads);
  } else if constexpr (kHasCuda) {
    on_gpu(device, [&](const cuda::Context& context) { cuda::run_epilogue(problem, context); });
  }
}

void describe_devices(py::module_& module) {
  module.attr("cuda_architectures") = BN_CUDA_ARCHITECTURES;
  module.def("cuda_obstacle", [](int device) { return as_tuple(find_cuda_obstacle(device)); });
  module.def("instruction_sets", cpu::instruction_sets);
  module.def("instruction_set", cpu::instruction_set);
  module.def("use_instruction_set", cpu::use_instruction_set);
  module.def("describe_plan", describe_plan);
}

}  // namespace bn::binding
