#include <stdexcept>

#include "core/coefficients.h"
#include "cuda/device.h"
#include "cuda/launch.h"

namespace bn::cuda {
namespace {

const Device& usable_device(int index) {
  const Device& device = probe(index);
  if (!device.obstacle) return device;
  throw std::runtime_error(device.obstacle->cause + ". " + device.obstacle->remedy);
}

void enqueue(Kernel kernel, const Launch& launch, unsigned blocks, const Context& context) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(launch.plan.threads);
  config.dynamicSmemBytes = launch.plan.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  check(cudaLaunchKernelEx(&config, kernel, launch), "launching a kernel");
}

// Each call has counters of its own, which its stream clears just before the kernel. So they start
// at zero in every replay of a graph, beside other streams, and whatever became of an earlier call.
void prepare_scratch(Launch& launch, const Context& context) {
  Problem& problem = launch.problem;
  const Plan& plan = launch.plan;
  const bool stored_epilogue = has_stored_epilogue(problem);
  const bool epilogue_counts =
      stored_epilogue && (problem.groups > 1 || (problem.running.cumulative && plan.strips > 1));
  const Index strips = plan.shares_strips ? plan.all_strips : 0;
  const Index counters =
      strips || epilogue_counts ? 2 + plan.strips + strips * (1 + plan.bundles) : 0;
  const Index entries = problem.groups * problem.channels;
  const Index partials = plan.shares_strips ? 3 * (plan.slabs + plan.bundles) * entries : 0;
  const Index coefficients = plan.uses_tickets ? kCoefficientCount * entries : 0;
  const Index sums =
      stored_epilogue && problem.backward && !problem.gradient_sums ? 2 * entries : 0;
  const Index doubles = partials + coefficients + sums;
  if (doubles + counters == 0) return;

  launch.partials = context.allocate(doubles + ceil_div(counters, 2));
  launch.coefficients = launch.partials + partials;
  if (sums) problem.gradient_sums = launch.partials + partials + coefficients;
  if (counters == 0) return;
  Counters& parts = launch.counters;
  parts.tickets = reinterpret_cast<unsigned*>(launch.partials + doubles);
  parts.updates = parts.tickets + 1;
  parts.groups = parts.updates + 1;
  parts.strips = parts.groups + plan.strips;
  parts.bundles = parts.strips + strips;
  check(cudaMemsetAsync(parts.tickets, 0, counters * sizeof(unsigned),
                        static_cast<cudaStream_t>(context.stream)),
        "clearing the counters");
}

}  // namespace

void run(const Problem& problem, const Context& context) {
  const Device& device = usable_device(context.device);
  const DeviceGuard guard(context.device);
  Launch launch{problem, make_plan(problem, device.limits), {}, nullptr, nullptr};
  prepare_scratch(launch, context);
  const Kernel kernel = with_storage_type(problem.dtype, [&](auto type) {
    return select_kernel<decltype(type)>(problem, launch.plan);
  });
  enqueue(kernel, launch, launch.plan.blocks(), context);
}

void run_epilogue(const Problem& problem, const Context& context) {
  const Device& device = usable_device(context.device);
  const DeviceGuard guard(context.device);
  Launch launch{problem, {}, {}, nullptr, nullptr};
  const int most_threads = smaller(kMaxThreads, device.limits.block_threads);
  launch.plan.threads = int(smaller<Index>(round_up(problem.channels, kWarpThreads), most_threads));
  enqueue(select_epilogue_kernel(), launch, 1, context);
}

}  // namespace bn::cuda
