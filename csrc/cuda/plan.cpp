#include "cuda/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <stdexcept>

#include "core/coefficients.h"
#include "core/dropout.h"

namespace bn::cuda {
namespace {

// Memory moves in sectors, four to a cache line.
constexpr Index kSectorBytes = 32;
constexpr Index kLineBytes = 128;
constexpr Index kWarpBytes = kWarpThreads * kPackBytes;
// Runs shorter than this many packs would leave the packs of planes half empty.
constexpr Index kShortRunPacks = 8;

// The thresholds below are reasoned, not measured.

// Two batches of loads take about as long as passing totals between blocks.
constexpr Index kFewSteps = 2 * kPacksInFlight;
// Fewer steps than this leave too few loads in flight.
constexpr Index kBusySteps = kPacksInFlight / 2;
// Up to this many slabs are merged sooner all at once than in bundles.
constexpr int kFewSlabs = 16;
// Times that blocks which only apply fill the card: enough to even out the last round.
constexpr Index kApplyRounds = 4;
// The share of the card that counts as all of it.
constexpr double kFullEnough = 0.9;
// An input with this much for each multiprocessor is spread over them all: 1.9 MB on an H100.
constexpr Index kSpreadBytes = 14 << 10;
// The share of L2 that may be touched between an element's two reads. Large cards have two halves,
// each of which keeps its own copy of what its multiprocessors read.
constexpr double kCacheShare = 0.5;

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
        lanes_(kPackBytes / size_),
        most_threads_(std::min(kMaxThreads, limits.block_threads)),
        few_threads_(std::max(most_threads_ / 2, kWarpThreads)) {}

  Plan choose() {
    choose_layout();
    if (!problem_.reduces()) {
      cut_to_apply();
    } else if (!cut_to_own() && !cut_into_waves()) {
      cut_to_share();
    }
    plan_.step_span = divisor(plan_.step_items * plan_.join);
    plan_.lean = is_lean();
    lay_out_shared_memory();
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
  // Dropout's numbers for the elements count as an operand.
  bool all_unbroken(Index channel_stride, Index position_stride) const {
    const auto is_unbroken = [&](const View& view) {
      return has_strides(view, 0, 0, 0) ||
             has_strides(view, sample_elements(), channel_stride, position_stride);
    };
    const auto [sample, channel, position] = numbering(problem_);
    return !problem_.masked() && all_operands(is_unbroken) &&
           (!problem_.dropout.key || is_unbroken({nullptr, sample, channel, position}));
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
    const Numbering numbers = numbering(problem_);
    plan_.number_lane_stride = plan_.planes ? numbers.position_stride : numbers.channel_stride;
    if (unbroken_) plan_.number_lane_stride = 1;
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

  Index steps() const { return ceil_div(ceil_div(items_, plan_.join), plan_.step_items); }
  Index strips() const { return ceil_div(problem_.channels, plan_.strip_channels); }
  Index all_strips() const { return problem_.groups * strips(); }
  Index resident_blocks() const {
    return Index{limits_.multiprocessors} * (most_threads_ / plan_.threads);
  }

  // Chooses the strips, and the shape of a step, for blocks of about `threads`. A strip of columns
  // takes about `bytes` of each row, where the layout leaves a choice.
  void cut(int threads, Index bytes) {
    plan_.join = 1;
    plan_.planes ? cut_planes(threads) : cut_columns(threads, bytes);
  }

  void cut_planes(int threads) {
    plan_.threads = threads = floor_power_of_two(threads);
    plan_.pack_threads = std::min(floor_power_of_two(items_ / kBusySteps), threads);
    plan_.step_items = plan_.pack_threads;
    plan_.strip_channels = threads / plan_.pack_threads;
  }

  void set_columns(Index channels, int threads) {
    plan_.strip_channels = int(channels);
    plan_.pack_threads = int(ceil_div(channels * plan_.channel_columns * plan_.join, lanes_));
    if (std::max(plan_.pack_threads, plan_.strip_channels) > threads) threads = most_threads_;
    const Index rows = ceil_div(items_, plan_.join);
    plan_.step_items = int(std::clamp<Index>(rows, 1, threads / plan_.pack_threads));
    const Index needed = std::max(plan_.step_items * plan_.pack_threads, plan_.strip_channels);
    plan_.threads = int(round_up(needed, kWarpThreads));
  }

  void cut_columns(int threads, Index bytes) {
    const Index run = plan_.channel_columns, width = problem_.channels * run;
    // Whole rows are joined until they end on a pack, since strips would be ragged.
    const Index join = runs_to_align(width, kPackBytes);
    if (unbroken_ && join > 1 && problem_.channels <= most_threads_ &&
        join * width <= most_threads_ * lanes_) {
      plan_.join = int(join);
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
    set_bytes(bytes);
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
      return channels * plan_.channel_columns * plan_.join % lanes_ == 0;
    };
    const Index all_rows = problem_.samples * plan_.sample_items.value;
    return is_whole(problem_.channels) && is_whole(plan_.strip_channels) &&
           items_ % plan_.join == 0 && all_rows % plan_.join == 0;
  }

  // Strips narrower than a cache line waste nothing if the rows start on sectors.
  Index narrowest_bytes() const {
    const bool on_sectors = problem_.channels * plan_.channel_columns * size_ % kSectorBytes == 0;
    return !plan_.planes && on_sectors ? kSectorBytes : kLineBytes;
  }

  Index cache_bytes() const { return Index(limits_.l2_bytes * kCacheShare); }

  // How many strips stay in L2 from their reducing to their applying, with all that they read and
  // write. A problem that only reduces reads nothing twice.
  Index cached_strips() const {
    if (!problem_.applies()) return all_strips();
    int operands = 0;
    for (int each = 0; each < kOperandCount; ++each)
      operands += each != kMask && problem_.has(each);
    const Index channels = std::min<Index>(plan_.strip_channels, problem_.channels);
    const Index elements = problem_.group_samples * problem_.length * channels;
    return cache_bytes() / std::max<Index>(elements * size_ * operands, 1);
  }

  bool must_spread() const {
    return problem_.elements() * size_ >= kSpreadBytes * limits_.multiprocessors;
  }
  Index spread_blocks() const { return Index(std::ceil(kFullEnough * limits_.multiprocessors)); }
  // Whether the card stays full while it works through `blocks`, a round at a time.
  bool fills_rounds(Index blocks) const {
    return blocks >= kFullEnough * round_up(blocks, resident_blocks());
  }

  // Two small blocks share a multiprocessor, so that one reads while the other computes.
  void cut_to_apply() {
    cut(few_threads_, 2 * kLineBytes);
    set_slabs(std::min(ceil_div(kApplyRounds * resident_blocks(), all_strips()),
                       ceil_div(steps(), kPacksInFlight)),
              all_strips());
  }

  // Looks for strips that one block each can take whole, so that no block needs another.
  bool cut_to_own() {
    for (Index bytes = kLineBytes; bytes >= narrowest_bytes(); bytes /= 2) {
      // A block that has a multiprocessor to itself may as well be large.
      cut(few_threads_, bytes);
      const bool alone = all_strips() <= limits_.multiprocessors;
      for (const bool large : {alone, !alone}) {
        cut(large ? most_threads_ : few_threads_, bytes);
        if (!suits_owning()) continue;
        set_slabs(1, all_strips());
        return true;
      }
    }
    return false;
  }

  bool suits_owning() const {
    const Index count = all_strips(), resident = resident_blocks();
    if (count < spread_blocks()) return !must_spread() && steps() <= kFewSteps;
    const bool strands_blocks = resident == limits_.multiprocessors && !fills_rounds(count);
    return !strands_blocks && std::min(count, resident) <= cached_strips();
  }

  // For an input that L2 cannot hold. Blocks share a few strips at a time, narrowed until they fit.
  bool cut_into_waves() {
    // Where L2 is small for the card, a wave would be over before its blocks had got going.
    if (cache_bytes() < kFewSteps * kPackBytes * most_threads_ * limits_.multiprocessors) {
      return false;
    }
    for (Index bytes = kLineBytes; bytes >= narrowest_bytes(); bytes /= 2) {
      cut(few_threads_, bytes);
      if (cached_strips() >= all_strips()) return false;
      // With two strips in a wave, one is merged while the other is read.
      if (cached_strips() < (bytes == narrowest_bytes() ? 1 : 2)) continue;
      const Index wave = even_piece(all_strips(), cached_strips());
      set_slabs(ceil_div(resident_blocks(), wave), wave);
      return true;
    }
    return false;
  }

  // All strips in one wave. Large blocks leave fewer slabs to merge, if they can fill the card.
  void cut_to_share() {
    cut(most_threads_, kLineBytes);
    if (resident_blocks() / all_strips() * all_strips() < kFullEnough * resident_blocks()) {
      cut(few_threads_, kLineBytes);
    }
    const Index count = all_strips(), most = std::max<Index>(steps() / kBusySteps, 1);
    Index slabs = std::clamp<Index>(resident_blocks() / count, 1, most);
    // An input that is read from memory twice is large enough for several rounds.
    while (cached_strips() < count && slabs < most && !fills_rounds(count * slabs)) ++slabs;
    set_slabs(slabs, count);
  }

  void set_slabs(Index slabs, Index wave_strips) {
    if (must_spread()) slabs = std::max(slabs, ceil_div(spread_blocks(), wave_strips));
    const Index all_steps = std::max<Index>(steps(), 1);
    slabs = std::clamp<Index>(slabs, 1, all_steps);
    if (2 * all_strips() * slabs > std::numeric_limits<int>::max()) {
      throw std::length_error("bn_ext: too many channels and ghost batches for one CUDA launch");
    }
    plan_.strips = int(strips());
    plan_.all_strips = int(all_strips());
    plan_.wave_strips = int(wave_strips);
    plan_.slabs = int(slabs);
    plan_.slab_steps = int(all_steps / slabs);
    plan_.longer_slabs = int(all_steps % slabs);
    plan_.shares_strips = problem_.reduces() && slabs > 1;
    plan_.uses_tickets = plan_.shares_strips && problem_.applies();
    if (plan_.shares_strips && slabs > kFewSlabs) {
      plan_.bundle_slabs = int(std::ceil(std::sqrt(slabs)));
      plan_.bundles = int(ceil_div(slabs, plan_.bundle_slabs));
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
    plan_.shared_bytes = kTaskBytes + std::max(plan_.channel_sums_offset + 3 * row_bytes,
                                               kCoefficientCount * row_bytes);
  }

  const Problem& problem_;
  const Limits& limits_;
  const int size_, lanes_, most_threads_, few_threads_;
  bool unbroken_ = false, transposes_ = false;
  Index items_ = 0;  // of one group, before joining
  Plan plan_{};
};

}  // namespace

Plan make_plan(const Problem& problem, const Limits& limits) {
  const Plan plan = Planner(problem, limits).choose();
  Limits fewer = limits;
  fewer.block_threads = thread_limit(plan.lean, problem.dropout.key, plan.planes, problem.backward,
                                     size_of(problem.dtype));
  const bool stands = fewer.block_threads >= std::min(kMaxThreads, limits.block_threads);
  return stands ? plan : Planner(problem, fewer).choose();
}

}  // namespace bn::cuda
