// bn_ext._C: one call for a whole forward, and one for a whole backward.
#include <atomic>

#include "binding/devices.h"
#include "binding/request.h"

namespace bn::binding {
namespace {

std::atomic<uint64_t> kernel_calls{0};

Running read_running_fields(Request& request, bool training, bool update) {
  const Use use = training ? Use::kUpdate : Use::kRead;
  Running running{};
  running.mean = request.per_channel(request.field(kRunningMeanField), "running_mean", use);
  running.variance = request.per_channel(request.field(kRunningVarField), "running_var", use);
  if (!running.mean.data != !running.variance.data || (!training && !running.mean.data)) {
    throw Refusal("running_mean or running_var is missing");
  }
  running.dtype = request.problem.parameter_dtype;
  if (!training) return running;
  running.counter = request.counter();
  running.update = update && (running.mean.data || running.counter);
  const bool has_momentum = !request.field(kMomentumField).is_none();
  running.cumulative = !has_momentum && running.counter;
  running.momentum = has_momentum ? request.number(kMomentumField) : 0;
  running.stand_in_for_singles = running.mean.data && request.flag(kAllowSingleElementField);
  return running;
}

Problem reduction_only(Problem problem) {
  problem.operands[kOutput] = problem.operands[kResidual] = {};
  problem.running.update = false;
  return problem;
}

// Runs the epilogue on what was reduced, here or on every rank, and normalizes with the result.
void update_and_apply(Problem problem, DLDevice device) {
  run_epilogue(problem, device);
  problem.source = Source::kStored;
  run(problem, device);
}

// Synchronized batch norm calls twice: without `output`, then with `rank_statistics`.
void forward(py::handle input, py::handle weight, py::handle bias, py::handle residual,
             py::handle call, py::handle output, py::handle statistics, py::handle rank_statistics,
             bool update) {
  Request request(input, weight, bias, residual, call);
  Problem& problem = request.problem;
  const DLDevice device = request.device();
  const bool training = request.flag(kTrainingField);
  problem.source = training ? Source::kBatch : Source::kRunning;
  problem.running = read_running_fields(request, training, update);
  request.set_operand(kOutput, output, "output");
  problem.statistics = request.table(statistics, "statistics", problem.groups, 3);
  problem.rank_statistics = request.table(rank_statistics, "rank_statistics", problem.ranks, 3);
  if (training && !problem.statistics) throw Refusal("statistics is missing");

  const Index last_group = problem.samples - (problem.groups - 1) * problem.group_samples;
  const bool ends_in_single = last_group * problem.length == 1;
  if (!training) {
    run(problem, device);
  } else if (problem.rank_statistics) {
    update_and_apply(problem, device);
  } else if (!problem.applies()) {
    run(reduction_only(problem), device);
  } else if (problem.running.stand_in_for_singles && (ends_in_single || problem.masked())) {
    run(reduction_only(problem), device);
    update_and_apply(problem, device);
  } else if (ends_in_single && !problem.masked()) {
    throw Refusal("a batch has only one value a channel");
  } else {
    run(problem, device);
  }
  ++kernel_calls;
}

// Synchronized batch norm calls twice with `gradient_sums`: to fill it, along with the parameters'
// gradients, and then to get the other gradients from it.
void backward(py::handle input, py::handle weight, py::handle bias, py::handle residual,
              py::handle call, py::handle statistics, py::handle grad_output, py::handle grad_input,
              py::handle grad_weight, py::handle grad_bias, py::handle grad_residual,
              py::handle gradient_sums) {
  Request request(input, weight, bias, residual, call);
  Problem& problem = request.problem;
  problem.backward = true;
  problem.statistics = request.table(statistics, "statistics", problem.groups, 3);
  problem.gradient_sums = request.table(gradient_sums, "gradient_sums", problem.groups, 2);
  request.set_operand(kGradOutput, grad_output, "grad_output");
  request.set_operand(kOutput, grad_input, "grad_input");
  request.set_operand(kGradResidual, grad_residual, "grad_residual");
  problem.grad_weight = request.per_channel(grad_weight, "grad_weight", Use::kFill);
  problem.grad_bias = request.per_channel(grad_bias, "grad_bias", Use::kFill);
  if (!problem.statistics || !problem.has(kGradOutput)) {
    throw Refusal("statistics or grad_output is missing");
  }

  if (problem.gradient_sums) {
    problem.source = problem.applies() ? Source::kStored : Source::kBatch;
  } else {
    const bool through_statistics = request.flag(kTrainingField) && problem.has(kOutput);
    const bool needs_sums =
        through_statistics || problem.grad_weight.data || problem.grad_bias.data;
    problem.source = needs_sums ? Source::kBatch : Source::kRunning;
  }
  run(problem, request.device());
  ++kernel_calls;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  load_torch_api();
  py::register_local_exception<Refusal>(module, "Refusal", PyExc_ValueError);
  module.def("forward", forward);
  module.def("backward", backward);
  module.def("kernel_calls", [] { return kernel_calls.load(); });
  describe_backends(module);
}

}  // namespace bn::binding
