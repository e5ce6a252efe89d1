#include <stdexcept>

#include "cuda/device.h"
#include "cuda/launch.h"

namespace bn::cuda {
namespace {

// A block gets more shared memory than this only if its kernel opts in.
constexpr int kDefaultSharedBytes = 48 << 10;

const Device& usable_device(int index) {
  const Device& device = probe(index);
  if (!device.obstacle) return device;
  throw std::runtime_error(device.obstacle->cause + ". " + device.obstacle->remedy);
}

cudaError_t enqueue(Kernel kernel, const Launch& launch, const Context& context) {
  cudaLaunchAttribute cooperation{};
  cooperation.id = cudaLaunchAttributeCooperative;
  cooperation.val.cooperative = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(launch.plan.blocks);
  config.blockDim = dim3(launch.plan.threads);
  config.dynamicSmemBytes = launch.plan.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = &cooperation;
  config.numAttrs = launch.plan.cooperative ? 1 : 0;
  return cudaLaunchKernelEx(&config, kernel, launch);
}

// Returns false if the launch is cooperative and was refused, as it is on a share of a card.
bool try_launch(Kernel kernel, const Launch& launch, const Context& context) {
  const cudaError_t error = enqueue(kernel, launch, context);
  if (launch.plan.cooperative &&
      (error == cudaErrorCooperativeLaunchTooLarge || error == cudaErrorNotSupported)) {
    cudaGetLastError();
    return false;
  }
  check(error, "launching a kernel");
  return true;
}

}  // namespace

void run(const Problem& problem, const Context& context) {
  const Device& device = usable_device(context.device);
  const Limits& limits = device.limits;
  const DeviceGuard guard(context.device);
  const bool can_cooperate = device.can_cooperate && problem.applies();
  Launch launch{problem, make_plan(problem, limits, can_cooperate), Stage::kWhole, nullptr};
  const Plan& plan = launch.plan;
  if (plan.cooperative && !context.may_cooperate()) launch.plan = make_plan(problem, limits, false);

  const bool shares_strips = problem.reduces() && plan.slabs > 1;
  const bool lacks_sums = problem.backward && problem.reduces() && !problem.gradient_sums;
  const Index entries = problem.groups * problem.channels;
  const Index partial_count = shares_strips ? 3 * plan.slabs * entries : 0;
  if (shares_strips || lacks_sums) {
    launch.partials = context.allocate(partial_count + 2 * entries);
    if (lacks_sums) launch.problem.gradient_sums = launch.partials + partial_count;
  }

  const Kernel kernel = with_storage_type(
      problem.dtype, [&](auto type) { return select_kernel<decltype(type)>(problem, plan); });
  if (plan.shared_bytes > kDefaultSharedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               limits.block_shared_bytes),
          "opting in to more shared memory");
  }
  if (!plan.cooperative || !try_launch(kernel, launch, context)) {
    if (plan.cooperative) launch.plan = make_plan(problem, limits, false);
    if (shares_strips) {
      launch.stage = Stage::kUpToPartials;
      try_launch(kernel, launch, context);
      launch.stage = Stage::kFromPartials;
    }
    try_launch(kernel, launch, context);
  }
  if (problem.has_epilogue() && !plan.runs_epilogue) run_epilogue(launch.problem, context);
}

void run_epilogue(const Problem& problem, const Context& context) {
  const Limits& limits = usable_device(context.device).limits;
  const DeviceGuard guard(context.device);
  Launch launch{problem, {}, Stage::kWhole, nullptr};
  const int most_threads = smaller(kMaxThreads, limits.block_threads);
  launch.plan.blocks = 1;
  launch.plan.threads = int(smaller<Index>(round_up(problem.channels, kWarpThreads), most_threads));
  try_launch(select_epilogue_kernel(problem), launch, context);
}

}  // namespace bn::cuda
