// Takes the place of csrc/binding/devices.cpp: CPU tensors go to the CUDA kernels.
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
#include "sectors.h"

namespace bn::binding {
namespace {

struct Observed {
  cuda::Launch launch;
  int blocks, grid_barriers;
};
std::vector<Observed> launches;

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

py::dict describe(const Observed& observed, bool with_sectors) {
  using namespace py::literals;
  const auto& [launch, blocks, grid_barriers] = observed;
  const cuda::Plan& plan = launch.plan;
  py::dict described(
      "backward"_a = launch.problem.backward, "reduces"_a = launch.problem.reduces(),
      "applies"_a = launch.problem.applies(), "stages"_a = launch.stages, "lean"_a = plan.lean,
      "planes"_a = plan.planes, "channel_columns"_a = plan.channel_columns, "fold"_a = plan.fold,
      "skewed"_a = plan.skewed, "strip_channels"_a = plan.strip_channels, "slabs"_a = plan.slabs,
      "slab_steps"_a = plan.slab_steps, "bundles"_a = plan.bundles, "threads"_a = plan.threads,
      "blocks"_a = blocks, "cooperative"_a = plan.cooperative, "grid_barriers"_a = grid_barriers);
  if (with_sectors && launch.stages) described["sector_share"] = simulator::sector_share(launch);
  return described;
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

void describe_devices(py::module_& module) {
  simulator::launch_observer = [](const void* argument, int blocks, int grid_barriers) {
    launches.push_back({*static_cast<const cuda::Launch*>(argument), blocks, grid_barriers});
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
    cuda::force_launch_mode({});
  });
  module.def("force_launch_mode", cuda::force_launch_mode);
  using simulator::Host;
  py::class_<Host>(module, "Host", py::module_local())
      .def_readwrite("current_device", &Host::current_device)
      .def_readwrite("devices_with_context", &Host::devices_with_context)
      .def_readwrite("calls", &Host::calls)
      .def_readwrite("runs_kernels", &Host::runs_kernels);
  module.attr("host") = py::cast(&simulator::host, py::return_value_policy::reference);
  module.def("seed_schedule", simulator::seed_schedule);
  module.def(
      "take_launches",
      [](bool with_sectors) {
        py::list described;
        for (const Observed& each : std::exchange(launches, {})) {
          described.append(describe(each, with_sectors));
        }
        return described;
      },
      py::arg("with_sectors") = false);
}

}  // namespace bn::binding
