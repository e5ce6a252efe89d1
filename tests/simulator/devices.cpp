// Takes the place of csrc/binding/devices.cpp: CPU tensors go to the CUDA backend.
#include "binding/devices.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "binding/workspace.h"
#include "card.h"
#include "cuda/device.h"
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
    const bool starved = simulator::host.mishap == simulator::Mishap::kOutOfMemory;
    double* memory = allocate(starved ? Index{1} << 56 : count);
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
      .value("launch_fails", Mishap::kLaunchFails)
      .value("driver_too_old", Mishap::kDriverTooOld)
      .value("no_image", Mishap::kNoImage)
      .value("device_busy", Mishap::kDeviceBusy)
      .value("out_of_memory", Mishap::kOutOfMemory);
  module.def("cuda_obstacle", [](int device) { return as_tuple(cuda::find_obstacle(device)); });
  module.def("pose_as", [](const std::string& card, Mishap mishap) {
    simulator::pose_as(card, mishap);
    cuda::forget_probes();
  });
  using simulator::Host;
  py::class_<Host>(module, "Host", py::module_local())
      .def_readwrite("current_device", &Host::current_device)
      .def_readwrite("devices_with_context", &Host::devices_with_context)
      .def_readwrite("calls", &Host::calls);
  module.attr("host") = py::cast(&simulator::host, py::return_value_policy::reference);
  module.def("seed_schedule", simulator::seed_schedule);
  module.def("take_launches", [] {
    py::list described;
    for (const cuda::Launch& launch : std::exchange(launches, {}))
      described.append(describe(launch));
    return described;
  });
}

}  // namespace bn::binding
