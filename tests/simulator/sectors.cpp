#include "sectors.h"

#include <map>
#include <set>
#include <tuple>

#include "cuda/task.h"
#include "cuda/walk.cuh"

namespace simulator {
namespace {

using namespace bn;
using namespace bn::cuda;

constexpr int kSampledBlocks = 7, kSampledSteps = 8, kSectorBytes = 32;

// A warp runs one instruction for its whole packs, and one for each lane of the others.
constexpr int kWholePack = -1;
using Request = std::tuple<int, int, int, Operand, int>;  // block, step, warp, operand, lane
using Requests = std::map<Request, std::set<uintptr_t>>;  // the elements that each needs

template <class S, class Walk>
void record_thread(const Launch& launch, int block, Requests& requests) {
  const Plan& plan = launch.plan;
  Plan strip_by_strip = plan;
  strip_by_strip.uses_tickets = false;
  const Task task = task_of(launch.problem, strip_by_strip, block);
  const Walk walk(launch.problem, plan, task.strip);
  const int warp = this_thread() / kWarpThreads;
  const int end = smaller(task.end_step, task.first_step + kSampledSteps);
  for (int step = task.first_step; step < end; ++step) {
    const Site site = walk.site(step);
    for (const Operand operand : {kInput, kResidual, kGradOutput, kOutput, kGradResidual}) {
      if (!launch.problem.has(operand)) continue;
      const Place place = walk.place(operand, site);
      const bool whole = operand >= kOutput ? place.stores_whole<S>(site.lanes)
                                            : place.loads_whole<S>(plan.extents[operand]);
      for (int lane = 0; lane < Walk::kLanes; ++lane) {
        if (!(site.lanes >> lane & 1)) continue;
        requests[{block, step, warp, operand, whole ? kWholePack : lane}].insert(
            uintptr_t(place.address<S>()) + lane * place.lane_stride * sizeof(S));
      }
    }
  }
}

}  // namespace

double sector_share(const Launch& launch) {
  Requests requests;
  // Neighbouring blocks, since their strips cycle through the alignments.
  for (int block = 0; block < smaller<int>(launch.plan.all_slabs(), kSampledBlocks); ++block) {
    run_grid({1, unsigned(launch.plan.threads), 0}, [&] {
      with_storage_type(launch.problem.dtype, [&](auto type) {
        using S = decltype(type);
        launch.plan.planes ? record_thread<S, PlaneWalk<S>>(launch, block, requests)
                           : record_thread<S, ColumnWalk<S>>(launch, block, requests);
      });
    });
  }
  double needed = 0, moved = 0;
  for (const auto& [request, elements] : requests) {
    std::set<uintptr_t> sectors;
    for (const uintptr_t address : elements) sectors.insert(address / kSectorBytes);
    needed += elements.size() * size_of(launch.problem.dtype);
    moved += sectors.size() * kSectorBytes;
  }
  return needed / moved;
}

}  // namespace simulator
