// Takes the place of csrc/binding/devices.cpp: CPU tensors go to the CUDA backend.
#include "binding/devices.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "binding/workspace.h"
#include "card.h"
#include "cuda/launch.h"
#include "scheduler.h"

namespace bn::binding {
namespace {

std::vector<cuda::Launch> launches;

template <class Body>
void on_simulator(DLDevice device, Body body) {
  Workspace workspace(device);
  cuda::Context context = workspace.context(nullptr);
  context.allocate = [allocate = context.allocate](Index count) {
    double* memory = allocate(count);
    std::fill_n(memory, count, NAN);
    return memory;
  };
  body(context);
}

py::dict describe(const cuda::Launch& launch) {
  using namespace py::literals;
  const cuda::Plan& plan = launch.plan;
  return py::dict("backward"_a = launch.problem.backward, "reduces"_a = launch.problem.reduces(),
                  "applies"_a = launch.problem.applies(), "stage"_a = int(launch.stage),
                  "planes"_a = plan.planes, "channel_columns"_a = plan.channel_columns,
                  "fold"_a = plan.fold, "skewed"_a = plan.skewed, "slabs"_a = plan.slabs,
                  "slab_steps"_a = plan.slab_steps, "cached_steps"_a = plan.cached_steps,
                  "shared_bytes"_a = plan.shared_bytes, "tasks"_a = plan.tasks,
                  "blocks"_a = plan.blocks, "cooperative"_a = plan.cooperative);
}

}  // namespace

bool has_kernels(DLDevice device) { return device.device_type == kDLCPU; }

bool is_host(DLDevice) { return false; }

void run(const Problem& problem, DLDevice device) {
  on_simulator(device, [&](const cuda::Context& context) { cuda::run(problem, context); });
}

void run_epilogue(const Problem& problem, DLDevice device) {
  on_simulator(device, [&](const cuda::Context& context) { cuda::run_epilogue(problem, context); });
}

void describe_backends(py::module_& module) {
  simulator::launch_observer = [](const void* argument) {
    launches.push_back(*static_cast<const cuda::Launch*>(argument));
  };
  using simulator::Mishap;
  py::enum_<Mishap>(module, "Mishap", py::module_local())
      .value("none", Mishap::kNone)
      .value("cooperation_unsupported", Mishap::kCooperationUnsupported)
      .value("cooperation_refused", Mishap::kCooperationRefused)
      .value("launch_fails", Mishap::kLaunchFails);
  module.def("pose_as", simulator::pose_as);
  module.def("seed_schedule", simulator::seed_schedule);
  module.def("take_launches", [] {
    py::list described;
    for (const cuda::Launch& launch : std::exchange(launches, {}))
      described.append(describe(launch));
    return described;
  });
}

}  // namespace bn::binding
