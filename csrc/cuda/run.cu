#include <stdexcept>

#include "cuda/device.h"
#include "cuda/launch.h"

namespace bn::cuda {
namespace {

std::optional<LaunchMode> forced_mode;

const Device& usable_device(int index) {
  const Device& device = probe(index);
  if (!device.obstacle) return device;
  throw std::runtime_error(device.obstacle->cause + ". " + device.obstacle->remedy);
}

// Returns false if the launch is cooperative and was refused, as it is on a share of a card.
bool enqueue(Kernel kernel, const Launch& launch, int blocks, const Context& context) {
  cudaLaunchAttribute cooperation{};
  cooperation.id = cudaLaunchAttributeCooperative;
  cooperation.val.cooperative = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(launch.plan.threads);
  config.dynamicSmemBytes = launch.plan.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = &cooperation;
  config.numAttrs = launch.plan.cooperative ? 1 : 0;
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, launch);
  if (launch.plan.cooperative &&
      (error == cudaErrorCooperativeLaunchTooLarge || error == cudaErrorNotSupported)) {
    cudaGetLastError();
    return false;
  }
  check(error, "launching a kernel");
  return true;
}

// Blocks are numbered slab by slab, so a stage that needs only the first slabs launches no others.
void enqueue_stages(Kernel kernel, Launch launch, const Context& context) {
  const Plan& plan = launch.plan;
  const auto enqueue_stage = [&](Stage stage, int slabs) {
    launch.stages = stage;
    if (slabs > 0) enqueue(kernel, launch, slabs * plan.all_strips, context);
  };
  enqueue_stage(kReduce, plan.slabs);
  enqueue_stage(kMergeBundles, plan.bundles);
  enqueue_stage(kApply, launch.problem.applies() ? plan.slabs : 1);
}

void enqueue_epilogue(const Problem& problem, const Limits& limits, const Context& context) {
  Launch launch{problem, {}, 0, nullptr};
  const int most_threads = smaller(kMaxThreads, limits.block_threads);
  launch.plan.threads = int(smaller<Index>(round_up(problem.channels, kWarpThreads), most_threads));
  enqueue(select_epilogue_kernel(problem), launch, 1, context);
}

void allocate_workspace(Launch& launch, const Context& context) {
  Problem& problem = launch.problem;
  const Plan& plan = launch.plan;
  const Index entries = problem.groups * problem.channels;
  const Index partials =
      problem.reduces() && plan.slabs > 1 ? 3 * (plan.slabs + plan.bundles) * entries : 0;
  // An epilogue with a launch of its own reads backward's sums from memory.
  const bool lacks_sums =
      problem.backward && problem.has_epilogue() && !plan.runs_epilogue && !problem.gradient_sums;
  if (partials == 0 && !lacks_sums) return;
  launch.partials = context.allocate(partials + (lacks_sums ? 2 * entries : 0));
  if (lacks_sums) problem.gradient_sums = launch.partials + partials;
}

}  // namespace

void run(const Problem& problem, const Context& context) {
  const Device& device = usable_device(context.device);
  const DeviceGuard guard(context.device);
  Launch launch{problem, make_plan(problem, device.limits, forced_mode), kAllStages, nullptr};
  Plan& plan = launch.plan;
  if (plan.cooperative && !(device.can_cooperate && context.may_cooperate())) {
    forgo_cooperation(plan);
  }
  allocate_workspace(launch, context);

  const Kernel kernel = with_storage_type(
      problem.dtype, [&](auto type) { return select_kernel<decltype(type)>(problem, plan); });
  if (!plan.cooperative || !enqueue(kernel, launch, plan.blocks(), context)) {
    forgo_cooperation(plan);
    if (problem.reduces() && plan.slabs > 1) {
      enqueue_stages(kernel, launch, context);
    } else {
      enqueue(kernel, launch, plan.blocks(), context);
    }
  }
  if (problem.has_epilogue() && !plan.runs_epilogue) {
    enqueue_epilogue(launch.problem, device.limits, context);
  }
}

void run_epilogue(const Problem& problem, const Context& context) {
  const Device& device = usable_device(context.device);
  const DeviceGuard guard(context.device);
  enqueue_epilogue(problem, device.limits, context);
}

void force_launch_mode(const std::optional<std::string>& name) {
  if (!name) {
    forced_mode.reset();
  } else if (name == "owned") {
    forced_mode = LaunchMode::kOwned;
  } else if (name == "cooperative") {
    forced_mode = LaunchMode::kCooperative;
  } else if (name == "staged") {
    forced_mode = LaunchMode::kStaged;
  } else {
    throw std::invalid_argument("the launch modes are owned, cooperative and staged, not " + *name);
  }
}

}  // namespace bn::cuda
