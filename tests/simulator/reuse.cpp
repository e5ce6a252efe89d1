#include "reuse.h"

#include <algorithm>
#include <vector>

#include "cuda/task.h"

namespace simulator {

using namespace bn;
using namespace bn::cuda;

Index bytes_between_reads(const Launch& launch, int resident) {
  const Problem& problem = launch.problem;
  const Plan& plan = launch.plan;
  if (!problem.reduces() || !problem.applies()) return 0;
  const int reads = problem.has(kInput) + problem.has(kGradOutput) + problem.has(kResidual);
  const int writes = problem.has(kOutput) + problem.has(kGradResidual);

  // For each block: the bytes of its slab in one operand, and the block that reduces that slab.
  std::vector<double> bytes(plan.blocks());
  std::vector<unsigned> reducers(plan.blocks()), slab_reducers(plan.all_slabs());
  const double steps = double(plan.slabs) * plan.slab_steps + plan.longer_slabs;
  for (unsigned number = 0; number < plan.blocks(); ++number) {
    const Task task = task_of(problem, plan, number);
    const Index samples =
        problem.group_end(task.strip.group) - task.strip.group * problem.group_samples;
    bytes[number] = double(samples * problem.length * task.strip.size * size_of(problem.dtype)) *
                    (task.end_step - task.first_step) / steps;
    unsigned& reducer = slab_reducers[task.strip_number * plan.slabs + task.slab];
    if (task.reduces) reducer = number;
    reducers[number] = reducer;
  }

  double most = 0;
  for (unsigned last = 0; last < plan.blocks(); ++last) {
    const unsigned first =
        plan.uses_tickets ? reducers[last] : last - std::min<unsigned>(last, resident - 1);
    double touched = 0;
    for (unsigned number = first; number <= last; ++number) {
      const bool reduces = reducers[number] == number;
      if (reduces || reducers[number] < first) touched += reads * bytes[number];
      if (!reduces || !plan.uses_tickets) touched += writes * bytes[number];
    }
    most = std::max(most, touched);
  }
  return Index(most);
}

}  // namespace simulator
