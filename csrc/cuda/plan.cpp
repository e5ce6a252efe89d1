#include "cuda/plan.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/coefficients.h"

namespace bn::cuda {
namespace {

// Memory moves in sectors, four to a cache line.
constexpr Index kSectorBytes = 32;
constexpr Index kLineBytes = 128;
// Runs shorter than this many packs would leave the packs of planes half empty.
constexpr Index kShortRunPacks = 8;
// This many steps take about as long as a grid barrier, so they are not worth sharing out.
constexpr Index kFewSteps = 8;
// Fewer steps than this leave too few loads in flight.
constexpr Index kBusySteps = 4;
// Blocks that only apply, for each multiprocessor: enough to even out the last wave.
constexpr Index kApplyBlocks = 8;
// The driver keeps this much shared memory for itself in each block.
constexpr int kReservedSharedBytes = 1024;

int floor_power_of_two(Index value) {
  return 1 << (63 - __builtin_clzll(std::max<Index>(value, 1)));
}

Divisor divisor(Index value) { return {value, std::numeric_limits<uint64_t>::max() / value}; }

class Planner {
 public:
  Planner(const Problem& problem, const Limits& limits)
      : problem_(problem),
        limits_(limits),
        size_(size_of(problem.dtype)),
        lanes_(kPackBytes / size_) {
    choose_layout();
  }

  // Two small blocks share a multiprocessor, so that one reads while the other writes. Blocks that
  // meet at a barrier gain nothing from that, and large ones have fewer partial sums to merge.
  Plan choose() {
    const int most_threads =
        std::min(thread_limit(plan_.planes, problem_.backward, problem_.has_extras()),
                 limits_.block_threads);
    const int half = limits_.multiprocessor_shared_bytes / 2 - kReservedSharedBytes;
    divide(std::max(most_threads / 2, kWarpThreads), std::min(half, limits_.block_shared_bytes));
    resident_blocks_ = 2 * limits_.multiprocessors;
    if (plan_.slabs > 1 && problem_.reduces()) {
      divide(most_threads, limits_.block_shared_bytes);
      resident_blocks_ = limits_.multiprocessors;
    }
    return plan_;
  }

  int resident_blocks() const { return resident_blocks_; }

 private:
  // Whether every operand is one unbroken array in the given order, or a single repeated value.
  bool all_unbroken(Index channel_stride, Index position_stride) const {
    if (problem_.masked()) return false;
    return std::all_of(problem_.operands, problem_.operands + kOperandCount, [&](const View& view) {
      return !view.data || has_strides(view, 0, 0, 0) ||
             has_strides(view, problem_.channels * problem_.length, channel_stride,
                         position_stride);
    });
  }

  bool has_strides(const View& view, Index sample, Index channel, Index position) const {
    return (problem_.samples == 1 || view.sample_stride == sample) &&
           (problem_.channels == 1 || view.channel_stride == channel) &&
           (problem_.length == 1 || view.position_stride == position);
  }

  void choose_layout() {
    const bool by_position = problem_.length <= 1 || problem_.any_channels_last();
    unbroken_ = by_position ? all_unbroken(1, problem_.channels) : all_unbroken(problem_.length, 1);
    const Index short_run = kShortRunPacks * lanes_;
    const bool by_sample = !by_position && unbroken_ && problem_.length < short_run;
    plan_.planes = !by_position && !by_sample;
    plan_.channel_columns = by_sample ? int(problem_.length) : 1;
    for (int operand = 0; operand < kOperandCount; ++operand) {
      const View& view = problem_.operands[operand];
      if (!view.data) continue;
      Index& lane_stride = plan_.lane_strides[operand];
      lane_stride = plan_.planes ? view.position_stride : view.channel_stride;
      if (unbroken_) lane_stride = has_strides(view, 0, 0, 0) ? 0 : 1;
      plan_.extents[operand] = (problem_.samples - 1) * view.sample_stride +
                               (problem_.channels - 1) * view.channel_stride +
                               (problem_.length - 1) * view.position_stride + 1;
      transposes_ |= !plan_.planes && operand != kMask && lane_stride > 1;
    }
    Index sample_items = by_sample ? 1 : problem_.length;
    if (plan_.planes) {
      const View& input = problem_.operands[kInput];
      const auto starts =
          reinterpret_cast<Index>(input.data) / size_ | input.sample_stride | input.channel_stride;
      plan_.skewed = input.position_stride == 1 && starts % lanes_ != 0;
      sample_items = ceil_div(problem_.length + (plan_.skewed ? lanes_ - 1 : 0), lanes_);
    }
    items_ = problem_.group_samples * sample_items;
    sample_items = std::max<Index>(sample_items, 1);
    plan_.sample_items = divisor(sample_items);
  }

  Index steps() const { return ceil_div(ceil_div(items_, plan_.fold), plan_.step_items); }
  Index units() const {
    return problem_.groups * ceil_div(problem_.channels, plan_.strip_channels);
  }

  void cut_planes() {
    plan_.pack_threads = std::clamp(floor_power_of_two(items_ / kBusySteps), 1, plan_.threads);
    plan_.step_items = plan_.pack_threads;
    plan_.strip_channels = plan_.threads / plan_.pack_threads;
  }

  void set_columns(Index channels) {
    plan_.strip_channels = int(channels);
    plan_.pack_threads = int(ceil_div(channels * plan_.channel_columns * plan_.fold, lanes_));
    plan_.step_items = plan_.threads / plan_.pack_threads;
  }

  void cut_columns() {
    const Index run = plan_.channel_columns, width = problem_.channels * run;
    // Whole rows are folded until they end on a pack, if strips would be ragged or needless.
    const Index fold = lanes_ / std::gcd<Index>(lanes_, width);
    if (unbroken_ && (fold > 1 || width * size_ <= kLineBytes) &&
        problem_.channels <= plan_.threads && fold * width <= plan_.threads / 2 * lanes_) {
      plan_.fold = int(fold);
      return set_columns(problem_.channels);
    }
    const Index most =
        std::min<Index>({problem_.channels, plan_.threads, plan_.threads * lanes_ / run});
    const auto set_bytes = [&](Index bytes) {
      const Index aligning = lanes_ / std::gcd<Index>(lanes_, run);
      set_columns(std::min(round_up(ceil_div(bytes / size_, run), aligning), most));
    };
    // With strips one sector wide, a warp covers whole sectors of a transposed operand as well.
    if (transposes_) return set_bytes(kSectorBytes);
    Index bytes = problem_.reduces() ? kLineBytes : 4 * kLineBytes;
    set_bytes(bytes);
    if (problem_.reduces() && steps() > kFewSteps && units() < limits_.multiprocessors) {
      // Narrower strips may spare a small input the grid barrier.
      for (Index narrow = kLineBytes / 2; narrow >= kSectorBytes; narrow /= 2) {
        set_bytes(narrow);
        if (steps() <= kFewSteps) return;
      }
      return set_bytes(bytes);
    }
    while (steps() < kBusySteps && plan_.strip_channels < most &&
           units() >= 2 * limits_.multiprocessors) {
      set_bytes(bytes *= 2);
    }
  }

  // `capacity` is the number of steps that a block can keep on chip.
  Index count_slabs(Index capacity) const {
    const Index card = limits_.multiprocessors;
    const Index most = std::max<Index>(steps() / kBusySteps, 1);
    if (!problem_.reduces()) return std::min(ceil_div(kApplyBlocks * card, units()), most);
    if (steps() <= kFewSteps) return 1;
    const Index to_fit = capacity > 0 ? ceil_div(steps(), capacity) : 1;
    if (to_fit == 1 && 2 * units() > card) return 1;
    // Strips go through the card in rounds of equal size, each spread over all of it.
    const Index together = even_piece(units(), std::max<Index>(card / to_fit, 1));
    return std::min(card / together, most);
  }

  void divide(int threads, int shared_bytes) {
    plan_.threads = threads;
    plan_.fold = 1;
    plan_.planes ? cut_planes() : cut_columns();
    plan_.strips = ceil_div(problem_.channels, plan_.strip_channels);
    plan_.team = std::min(kWarpThreads, floor_power_of_two(threads / plan_.strip_channels));

    const int compute_size = std::max(size_, 4);
    const int exchange_bytes = exchange_slot(threads * (plan_.planes ? 1 : lanes_)) * compute_size;
    const int coefficient_bytes = kCoefficientCount * plan_.strip_channels * compute_size;
    plan_.cached_operands = problem_.backward ? 2 + problem_.has(kResidual) : 1;
    const int step_bytes = threads * plan_.cached_operands * kPackBytes;
    const bool caches = problem_.reduces() && problem_.applies();
    const Index capacity =
        caches ? std::max(shared_bytes - exchange_bytes - coefficient_bytes, 0) / step_bytes : 0;

    plan_.slab_steps = std::max<Index>(ceil_div(steps(), count_slabs(capacity)), 1);
    plan_.slabs = int(std::max<Index>(ceil_div(steps(), plan_.slab_steps), 1));
    plan_.tasks = units() * plan_.slabs;
    plan_.per_unit = divisor(plan_.slabs);
    plan_.per_group = divisor(plan_.strips);
    plan_.cached_steps = int(std::min(capacity, plan_.slab_steps));
    plan_.exchange_offset = plan_.cached_steps * step_bytes;
    plan_.coefficient_offset = plan_.exchange_offset + exchange_bytes;
    plan_.shared_bytes = plan_.coefficient_offset + coefficient_bytes;
  }

  const Problem& problem_;
  const Limits& limits_;
  const int size_, lanes_;
  bool unbroken_ = false, transposes_ = false;
  Index items_ = 0;  // of one group, before folding
  int resident_blocks_ = 0;
  Plan plan_{};
};

}  // namespace

Plan make_plan(const Problem& problem, const Limits& limits, bool may_cooperate) {
  Planner planner(problem, limits);
  Plan plan = planner.choose();
  const bool shares_strips = problem.reduces() && plan.slabs > 1;
  plan.runs_epilogue = problem.has_epilogue() && problem.groups == 1;
  // Every block must read the counter before one writes it.
  const bool shares_counter = plan.runs_epilogue && problem.running.cumulative && plan.tasks > 1;
  plan.cooperative = may_cooperate && (shares_strips || shares_counter);
  Index most_blocks = std::numeric_limits<int>::max();
  if (plan.cooperative) {
    most_blocks = planner.resident_blocks() / plan.slabs * plan.slabs;
  } else {
    if (shares_counter) plan.runs_epilogue = false;
    if (shares_strips) plan.cached_steps = 0;
  }
  plan.blocks = int(std::min(plan.tasks, most_blocks));
  return plan;
}

}  // namespace bn::cuda
