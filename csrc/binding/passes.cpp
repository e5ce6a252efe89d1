#include "binding/passes.h"

#include <atomic>

#include "binding/devices.h"
#include "binding/results.h"

namespace bn::binding {
namespace {

std::atomic<uint64_t> calls{0};

Problem reduction_only(Problem problem) {
  problem.operands[kOutput] = problem.operands[kResidual] = {};
  problem.running.update = false;
  problem.corrections = problem.affine = nullptr;
  problem.dropout = {};
  return problem;
}

// Runs the epilogue on what was reduced, here or on every rank, and normalizes with the result.
void update_and_apply(Problem problem, DLDevice device) {
  run_epilogue(problem, device);
  problem.source = Source::kStored;
  run(problem, device);
}

void run_forward(Request& request, handle output, handle statistics, handle rank_statistics) {
  Problem& problem = request.problem;
  const DLDevice device = request.device();
  const bool training = request.call().flag(Call::kTraining);
  problem.source = training ? Source::kBatch : Source::kRunning;
  request.set_running();
  request.set_operand(kOutput, output, "output");
  request.set_statistics(statistics);
  problem.rank_statistics = request.table(rank_statistics, "rank_statistics", problem.ranks, 3);
  if (training && !problem.statistics) throw Refusal("statistics is missing");

  const Index last_group = problem.samples - (problem.groups - 1) * problem.group_samples;
  const bool ends_in_single = last_group * problem.length == 1;
  const bool may_stand_in =
      problem.running.stand_in_for_singles && (ends_in_single || problem.masked());
  // Each ghost batch is corrected by the running statistics that the one before it left.
  const bool corrects_apart = problem.corrections && (problem.groups > 1 || !is_host(device));
  if (!training) {
    run(problem, device);
  } else if (problem.rank_statistics) {
    update_and_apply(problem, device);
  } else if (!problem.applies()) {
    run(reduction_only(problem), device);
  } else if (ends_in_single && !problem.masked() && !may_stand_in) {
    throw Refusal("a batch has only one value a channel");
  } else if (may_stand_in || corrects_apart) {
    run(reduction_only(problem), device);
    update_and_apply(problem, device);
  } else {
    problem.running.has_corrected = true;
    run(problem, device);
  }
  ++calls;
}

void run_backward(Request& request, handle statistics, handle grad_output, handle grad_input,
                  handle grad_weight, handle grad_bias, handle grad_residual,
                  handle gradient_sums) {
  Problem& problem = request.problem;
  problem.backward = true;
  request.set_statistics(statistics);
  problem.recalls_affine = problem.affine;
  problem.gradient_sums = request.table(gradient_sums, "gradient_sums", problem.groups, 2);
  request.set_operand(kGradOutput, grad_output, "grad_output");
  request.set_operand(kOutput, grad_input, "grad_input");
  request.set_operand(kGradResidual, grad_residual, "grad_residual");
  problem.grad_weight = request.parameter(grad_weight, "grad_weight", Use::kFill);
  problem.grad_bias = request.parameter(grad_bias, "grad_bias", Use::kFill);
  if (problem.activation != Activation::kNone && problem.statistics && !problem.affine) {
    throw Refusal("statistics lacks the weight and bias of forward");
  }
  if (!problem.statistics || !problem.has(kGradOutput)) {
    throw Refusal("statistics or grad_output is missing");
  }

  if (problem.gradient_sums) {
    problem.source = problem.applies() ? Source::kStored : Source::kBatch;
  } else {
    const bool through_statistics = request.call().flag(Call::kTraining) && problem.has(kOutput);
    const bool needs_sums =
        through_statistics || problem.grad_weight.data || problem.grad_bias.data;
    problem.source = needs_sums ? Source::kBatch : Source::kRunning;
  }
  run(problem, request.device());
  ++calls;
}

}  // namespace

py::tuple forward(handle input, handle weight, handle bias, handle residual, handle call) {
  Request request(input, weight, bias, residual, call);
  const py::object output = new_output(request), statistics = new_statistics(request);
  run_forward(request, output, statistics, py::none());
  return py::make_tuple(output, statistics);
}

py::object infer(handle input, handle weight, handle bias, handle residual, handle call) {
  Request request(input, weight, bias, residual, call);
  const py::object output = new_output(request);
  const bool training = request.call().flag(Call::kTraining);
  run_forward(request, output, training ? new_statistics(request) : py::none(), py::none());
  return output;
}

py::object reapply(handle input, handle weight, handle bias, handle residual, handle call,
                   handle statistics) {
  Request request(input, weight, bias, residual, call);
  Problem& problem = request.problem;
  const py::object output = new_output(request);
  request.set_operand(kOutput, output, "output");
  request.set_statistics(statistics);
  if (!problem.statistics) throw Refusal("statistics is missing");
  problem.source = Source::kStored;
  problem.recalls_affine = problem.affine;
  run(problem, request.device());
  ++calls;
  return output;
}

void update(handle input, handle weight, handle bias, handle residual, handle call,
            handle statistics) {
  Request request(input, weight, bias, residual, call);
  Problem& problem = request.problem;
  request.set_running();
  problem.running.stand_in_for_singles = false;
  request.set_statistics(statistics);
  if (!problem.statistics) throw Refusal("statistics is missing");
  run_epilogue(problem, request.device());
}

py::tuple backward(handle input, handle weight, handle bias, handle residual, handle call,
                   handle statistics, handle grad_output, const py::sequence& needed,
                   handle bias_dtype, handle gradient_sums, bool input_is_output) {
  Request request(input, weight, bias, residual, call);
  request.problem.input_is_output = input_is_output;
  const handle weight_dtype = torch_api().dtypes[int(request.problem.parameter_dtype)];
  const auto is_needed = [&](int operand) { return is_true(py::object(needed[operand])); };
  const py::object none = py::none();
  const py::object grad_input = is_needed(0) ? new_input_gradient(request) : none;
  const py::object grad_weight = is_needed(1) ? new_per_channel(request, weight_dtype) : none;
  const py::object grad_bias = is_needed(2) ? new_per_channel(request, bias_dtype) : none;
  const py::object grad_residual = is_needed(3) ? new_input_gradient(request) : none;
  run_backward(request, statistics, grad_output, grad_input, grad_weight, grad_bias, grad_residual,
               gradient_sums);
  return py::make_tuple(grad_input, grad_weight, grad_bias, grad_residual);
}

void forward_into(handle input, handle weight, handle bias, handle residual, handle call,
                  handle output, handle statistics, handle rank_statistics) {
  Request request(input, weight, bias, residual, call);
  run_forward(request, output, statistics, rank_statistics);
}

uint64_t kernel_calls() { return calls; }

}  // namespace bn::binding
