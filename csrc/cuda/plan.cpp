#include "cuda/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <stdexcept>

#include "core/coefficients.h"

namespace bn::cuda {
namespace {

// Memory moves in sectors, four to a cache line.
constexpr Index kSectorBytes = 32;
constexpr Index kLineBytes = 128;
constexpr Index kWarpBytes = kWarpThreads * kPackBytes;
// Runs shorter than this many packs would leave the packs of planes half empty.
constexpr Index kShortRunPacks = 8;

// The thresholds below are reasoned, not measured. `python -m benchmarks modes` can settle them.

// Two batches of loads take about as long as a grid barrier, so they are not worth sharing out.
constexpr Index kFewSteps = 2 * kPacksInFlight;
// Fewer steps than this leave too few loads in flight.
constexpr Index kBusySteps = kPacksInFlight / 2;
// Up to this many slabs, every block merges them all sooner than it could wait for bundles.
constexpr int kFewSlabs = 16;
// Times that blocks which only apply fill the card: enough to even out the last wave.
constexpr Index kApplyWaves = 4;
// The share of the card that the waves of a large input should use.
constexpr double kFullEnough = 0.85;

int floor_power_of_two(Index value) {
  return 1 << (63 - __builtin_clzll(std::max<Index>(value, 1)));
}

Divisor divisor(Index value) { return {value, std::numeric_limits<uint64_t>::max() / value}; }

class Planner {
 public:
  Planner(const Problem& problem, const Limits& limits, std::optional<LaunchMode> mode)
      : problem_(problem),
        limits_(limits),
        mode_(mode),
        size_(size_of(problem.dtype)),
        lanes_(kPackBytes / size_),
        most_threads_(std::min(kMaxThreads, limits.block_threads)) {}

  Plan choose() {
    choose_layout();
    // Two small blocks share a multiprocessor, so that one reads while the other computes. Where
    // strips are too few for that, large blocks leave fewer slabs to merge.
    cut(std::max(most_threads_ / 2, kWarpThreads));
    if (problem_.reduces() && all_strips() <= limits_.multiprocessors) cut(most_threads_);
    plan_.step_span = divisor(plan_.step_items * plan_.fold);
    plan_.lean = is_lean();
    choose_slabs();
    lay_out_shared_memory();
    choose_cooperation();
    return plan_;
  }

 private:
  bool has_strides(const View& view, Index sample, Index channel, Index position) const {
    return (problem_.samples == 1 || view.sample_stride == sample) &&
           (problem_.channels == 1 || view.channel_stride == channel) &&
           (problem_.length == 1 || view.position_stride == position);
  }

  template <class Condition>
  bool all_operands(Condition holds) const {
    return std::all_of(problem_.operands, problem_.operands + kOperandCount,
                       [&](const View& view) { return !view.data || holds(view); });
  }

  // Whether every operand is one unbroken array in the given order, or a single repeated value.
  bool all_unbroken(Index channel_stride, Index position_stride) const {
    return !problem_.masked() && all_operands([&](const View& view) {
      return has_strides(view, 0, 0, 0) ||
             has_strides(view, sample_elements(), channel_stride, position_stride);
    });
  }

  Index sample_elements() const { return problem_.channels * problem_.length; }
  // The fewest runs of `elements` that together end on a multiple of `bytes`.
  Index runs_to_align(Index elements, Index bytes) const {
    return bytes / std::gcd(bytes, elements * size_);
  }

  // Whether to take each sample as one row. That suits short runs, and runs that end inside a pack
  // if a block can span enough of them to end on one.
  bool suits_sample_rows() const {
    if (problem_.length < kShortRunPacks * lanes_) return true;
    const Index runs = runs_to_align(problem_.length, kPackBytes);
    return runs > 1 && problem_.channels % runs == 0 &&
           runs * problem_.length <= most_threads_ * lanes_;
  }

  void choose_layout() {
    const bool by_position = problem_.length <= 1 || problem_.any_channels_last();
    unbroken_ = by_position ? all_unbroken(1, problem_.channels) : all_unbroken(problem_.length, 1);
    const bool by_sample = !by_position && unbroken_ && suits_sample_rows();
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
      // The stride of a dimension of size 1 can be anything.
      const Index starts = reinterpret_cast<Index>(input.data) / size_ |
                           (problem_.samples > 1 ? input.sample_stride : 0) |
                           (problem_.channels > 1 ? input.channel_stride : 0);
      plan_.skewed = input.position_stride == 1 && starts % lanes_ != 0;
      sample_items = ceil_div(problem_.length + (plan_.skewed ? lanes_ - 1 : 0), lanes_);
    }
    items_ = problem_.group_samples * sample_items;
    plan_.sample_items = divisor(std::max<Index>(sample_items, 1));
  }

  Index steps() const { return ceil_div(ceil_div(items_, plan_.fold), plan_.step_items); }
  Index strips() const { return ceil_div(problem_.channels, plan_.strip_channels); }
  Index all_strips() const { return problem_.groups * strips(); }
  Index resident_blocks() const {
    return Index{limits_.multiprocessors} * (most_threads_ / plan_.threads);
  }

  // Chooses the strips, and the shape of a step, for blocks of about `threads`.
  void cut(int threads) {
    plan_.fold = 1;
    plan_.planes ? cut_planes(threads) : cut_columns(threads);
  }

  void cut_planes(int threads) {
    plan_.threads = threads = floor_power_of_two(threads);
    plan_.pack_threads = std::min(floor_power_of_two(items_ / kBusySteps), threads);
    plan_.step_items = plan_.pack_threads;
    plan_.strip_channels = threads / plan_.pack_threads;
  }

  void set_columns(Index channels, int threads) {
    plan_.strip_channels = int(channels);
    plan_.pack_threads = int(ceil_div(channels * plan_.channel_columns * plan_.fold, lanes_));
    if (std::max(plan_.pack_threads, plan_.strip_channels) > threads) threads = most_threads_;
    const Index rows = ceil_div(items_, plan_.fold);
    plan_.step_items = int(std::clamp<Index>(rows, 1, threads / plan_.pack_threads));
    const Index needed = std::max(plan_.step_items * plan_.pack_threads, plan_.strip_channels);
    plan_.threads = int(round_up(needed, kWarpThreads));
  }

  void cut_columns(int threads) {
    const Index run = plan_.channel_columns, width = problem_.channels * run;
    // Whole rows are folded until they end on a pack, if strips would be ragged or needless.
    const Index fold = runs_to_align(width, kPackBytes);
    if (unbroken_ && (fold > 1 || width * size_ <= kLineBytes) &&
        problem_.channels <= most_threads_ && fold * width <= most_threads_ * lanes_) {
      plan_.fold = int(fold);
      return set_columns(problem_.channels, threads);
    }
    // A strip must end on a pack. One that a warp spans would waste sectors unless it ends on one.
    const Index to_pack = runs_to_align(run, kPackBytes);
    const Index unit =
        to_pack * run * size_ < kWarpBytes / 2 ? runs_to_align(run, kSectorBytes) : to_pack;
    const Index fitting = std::min<Index>(most_threads_, most_threads_ * lanes_ / run);
    const Index most =
        std::min(problem_.channels, fitting < unit ? fitting : fitting / unit * unit);
    const auto set_bytes = [&](Index bytes) {
      set_columns(std::min(round_up(ceil_div(bytes / size_, run), unit), most), threads);
    };
    // With strips one sector wide, a warp covers whole sectors of a transposed operand as well.
    if (transposes_) return set_bytes(kSectorBytes);
    Index bytes = problem_.reduces() ? kLineBytes : 2 * kLineBytes;
    set_bytes(bytes);
    if (problem_.reduces() && steps() > kFewSteps && all_strips() < limits_.multiprocessors) {
      // Narrower strips may spare a small input the grid barrier, if rows start on sectors.
      for (Index narrow = bytes / 2; narrow >= kSectorBytes; narrow /= 2) {
        set_bytes(narrow);
        if (steps() <= kFewSteps && width * size_ % kSectorBytes == 0) return;
      }
      return set_bytes(bytes);
    }
    while (steps() < kBusySteps && plan_.strip_channels < most &&
           all_strips() >= 2 * limits_.multiprocessors) {
      set_bytes(bytes *= 2);
    }
  }

  bool is_lean() const {
    // The lean walk counts in 32 bits, and float64 is too rare to pay for its code.
    const bool fits = 0 < problem_.elements() && problem_.elements() < Index{1} << 31;
    const bool aligned = all_operands([&](const View& view) {
      return !has_strides(view, 0, 0, 0) &&
             reinterpret_cast<uintptr_t>(view.data) % kPackBytes == 0;
    });
    if (!unbroken_ || !fits || !aligned || problem_.dtype == Dtype::kFloat64) return false;
    if (plan_.planes) return problem_.length % lanes_ == 0;
    const auto is_whole = [&](Index channels) {
      return channels * plan_.channel_columns * plan_.fold % lanes_ == 0;
    };
    const Index all_rows = problem_.samples * plan_.sample_items.value;
    return is_whole(problem_.channels) && is_whole(plan_.strip_channels) &&
           items_ % plan_.fold == 0 && all_rows % plan_.fold == 0;
  }

  // Whether what `strips` strips read while reducing is still in L2 when they apply.
  bool stays_in_l2(Index strips) const {
    const int operands = 1 + problem_.has(kGradOutput) + problem_.has(kResidual);
    const Index elements = problem_.group_samples * problem_.length * plan_.strip_channels;
    return std::min(strips, all_strips()) * elements * size_ * operands <= limits_.l2_bytes;
  }

  Index count_slabs() const {
    const Index resident = resident_blocks(), count = all_strips();
    if (!problem_.reduces()) {
      return std::min(ceil_div(kApplyWaves * resident, count), ceil_div(steps(), kPacksInFlight));
    }
    const Index most = std::max<Index>(steps() / kBusySteps, 1);
    const Index one_wave = std::clamp<Index>(resident / count, 1, most);
    if (mode_ == LaunchMode::kOwned) return 1;
    if (mode_ == LaunchMode::kCooperative) return one_wave;
    if (!mode_ && steps() <= kFewSteps) return 1;
    if (!mode_ && stays_in_l2(resident)) return one_wave;
    // The input is read twice from memory anyway, so sharing strips only costs launches.
    Index slabs = std::max<Index>(one_wave, mode_ ? 2 : 1);
    while (slabs < most && count * slabs < kFullEnough * round_up(count * slabs, resident)) ++slabs;
    return slabs;
  }

  void choose_slabs() {
    plan_.slab_steps =
        int(std::max<Index>(ceil_div(steps(), std::max<Index>(count_slabs(), 1)), 1));
    plan_.slabs = int(std::max<Index>(ceil_div(steps(), plan_.slab_steps), 1));
    if (all_strips() * plan_.slabs > std::numeric_limits<int>::max()) {
      throw std::length_error("bn_ext: too many channels and ghost batches for one CUDA launch");
    }
    plan_.strips = int(strips());
    plan_.all_strips = int(all_strips());
    if (problem_.reduces() && plan_.slabs > kFewSlabs) {
      plan_.bundle_slabs = int(std::ceil(std::sqrt(plan_.slabs)));
      plan_.bundles = int(ceil_div(plan_.slabs, plan_.bundle_slabs));
    }
  }

  // It stays below the 48 KB that a kernel may use without opting in, and leaves the rest to L1.
  void lay_out_shared_memory() {
    plan_.team = std::min(kWarpThreads, floor_power_of_two(plan_.threads / plan_.strip_channels));
    const int compute_size = std::max(size_, 4);
    const int thread_slots = problem_.reduces() ? (plan_.planes ? 1 : lanes_) : 0;
    const int slots = int(round_up(exchange_slot(plan_.threads * thread_slots), 4));
    plan_.products_offset = slots * compute_size;
    plan_.counts_offset = 2 * plan_.products_offset;
    plan_.channel_sums_offset = plan_.counts_offset + slots * int(sizeof(uint16_t));
    const int row_bytes = plan_.strip_channels * compute_size;
    plan_.shared_bytes =
        std::max(plan_.channel_sums_offset + 3 * row_bytes, kCoefficientCount * row_bytes);
  }

  void choose_cooperation() {
    plan_.runs_epilogue = problem_.has_epilogue() && problem_.groups == 1 && !problem_.corrections;
    // With momentum=None every block reads the counter, after the first has advanced it.
    const bool shares_counter =
        plan_.runs_epilogue && problem_.running.cumulative && plan_.blocks() > 1;
    plan_.cooperative = problem_.reduces() && (plan_.slabs > 1 || shares_counter);
    const bool pays = mode_ ? mode_ != LaunchMode::kStaged : stays_in_l2(all_strips());
    if (!pays || !problem_.applies() || plan_.blocks() > resident_blocks()) {
      forgo_cooperation(plan_);
    }
  }

  const Problem& problem_;
  const Limits& limits_;
  const std::optional<LaunchMode> mode_;
  const int size_, lanes_, most_threads_;
  bool unbroken_ = false, transposes_ = false;
  Index items_ = 0;  // of one group, before folding
  Plan plan_{};
};

}  // namespace

Plan make_plan(const Problem& problem, const Limits& limits, std::optional<LaunchMode> mode) {
  const Plan plan = Planner(problem, limits, mode).choose();
  Limits fewer = limits;
  fewer.block_threads =
      thread_limit(plan.lean, plan.planes, problem.backward, size_of(problem.dtype));
  const bool stands = fewer.block_threads >= std::min(kMaxThreads, limits.block_threads);
  return stands ? plan : Planner(problem, fewer, mode).choose();
}

void forgo_cooperation(Plan& plan) {
  // Blocks that own their strips would have met only for the counter's sake.
  if (plan.cooperative && plan.slabs == 1) plan.runs_epilogue = false;
  plan.cooperative = false;
}

}  // namespace bn::cuda
