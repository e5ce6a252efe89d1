// Takes the place of csrc/binding/devices.cpp: CPU tensors go to the CUDA kernels.
#include "binding/devices.h"

#include <pybind11/stl.h>

#include <cstring>
#include <utility>

#include "binding/workspace.h"
#include "card.h"
#include "cuda/device.h"
#include "cuda/launch.h"
#include "reuse.h"
#include "scheduler.h"
#include "sectors.h"

namespace bn::binding {
namespace {

struct Observed {
  cuda::Launch launch;
  simulator::Outcome outcome;
};
std::vector<Observed> launches;

template <class Body>
void on_simulator(DLDevice device, Body body) {
  Workspace::lend(device, nullptr, [&](cuda::Context context) {
    const bool held_gil = PyGILState_Check();
    // The simulated card has no lock of its own.
    const py::gil_scoped_acquire locked;
    simulator::host.held_gil = held_gil;
    context.allocate = [allocate = context.allocate](Index count) {
      const bool starved = simulator::host.mishap == simulator::Mishap::kOutOfMemory;
      double* memory = allocate(starved ? Index{1} << 56 : count);
      // NaN as a number, and far from zero as a counter.
      memset(memory, 0xff, count * sizeof(double));
      return memory;
    };
    body(context);
  });
}

// With `counts`, also what takes a while to work out.
py::dict describe(const Observed& observed, bool counts) {
  using namespace py::literals;
  const auto& [launch, outcome] = observed;
  const cuda::Plan& plan = launch.plan;
  py::dict described("backward"_a = launch.problem.backward, "reduces"_a = launch.problem.reduces(),
                     "applies"_a = launch.problem.applies(), "lean"_a = plan.lean,
                     "planes"_a = plan.planes, "channel_columns"_a = plan.channel_columns,
                     "join"_a = plan.join, "skewed"_a = plan.skewed,
                     "strip_channels"_a = plan.strip_channels, "strips"_a = plan.all_strips,
                     "wave_strips"_a = plan.wave_strips, "slabs"_a = plan.slabs,
                     "slab_steps"_a = plan.slab_steps + (plan.longer_slabs > 0),
                     "bundles"_a = plan.bundles, "tickets"_a = plan.uses_tickets,
                     "counters"_a = launch.counters.tickets != nullptr, "threads"_a = plan.threads,
                     "blocks"_a = outcome.blocks, "announcements"_a = outcome.announcements);
  if (counts && plan.slabs) {
    described["sector_share"] = simulator::sector_share(launch);
    described["bytes_between_reads"] =
        simulator::bytes_between_reads(launch, outcome.resident_blocks);
  }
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
  simulator::launch_observer = [](const void* argument, simulator::Outcome outcome) {
    launches.push_back({*static_cast<const cuda::Launch*>(argument), outcome});
  };
  using simulator::Mishap;
  py::enum_<Mishap>(module, "Mishap", py::module_local())
      .value("none", Mishap::kNone)
      .value("launch_fails", Mishap::kLaunchFails)
      .value("driver_too_old", Mishap::kDriverTooOld)
      .value("no_image", Mishap::kNoImage)
      .value("device_busy", Mishap::kDeviceBusy)
      .value("out_of_memory", Mishap::kOutOfMemory);
  module.def("cuda_obstacle", [](int device) {
    return as_tuple(without_gil([&] {
      const py::gil_scoped_acquire locked;
      return cuda::find_obstacle(device);
    }));
  });
  module.def("pose_as", [](const std::string& card, Mishap mishap) {
    simulator::pose_as(card, mishap);
    cuda::forget_probes();
  });
  using simulator::Host;
  py::class_<Host>(module, "Host", py::module_local())
      .def_readwrite("current_device", &Host::current_device)
      .def_readwrite("devices_with_context", &Host::devices_with_context)
      .def_readwrite("mishap", &Host::mishap)
      .def_readwrite("held_gil", &Host::held_gil)
      .def_readwrite("calls", &Host::calls)
      .def_readwrite("runs_kernels", &Host::runs_kernels);
  module.attr("host") = py::cast(&simulator::host, py::return_value_policy::reference);
  using simulator::Order;
  py::enum_<Order>(module, "Order", py::module_local())
      .value("random", Order::kRandom)
      .value("newest_first", Order::kNewestFirst)
      .value("oldest_first", Order::kOldestFirst);
  module.def("set_schedule", [](unsigned resident_blocks, Order order) {
    simulator::schedule = {resident_blocks, order};
  });
  module.def("seed_schedule", simulator::seed_schedule);
  module.def(
      "take_launches",
      [](bool counts) {
        py::list described;
        for (const Observed& each : std::exchange(launches, {})) {
          described.append(describe(each, counts));
        }
        return described;
      },
      py::arg("counts") = false);
}

}  // namespace bn::binding
