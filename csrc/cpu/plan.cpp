#include "cpu/plan.h"

#include <algorithm>
#include <numeric>

namespace bn::cpu {
namespace {

// Rows of a column tile, and vectors of one channel in a plane tile. They bound the number of terms
// in a single-precision sum.
constexpr Index kTileRows = 256;
constexpr Index kPlaneTileVectors = 512;
// A strip of planes this large stays in the second-level cache, beside its output.
constexpr Index kPlaneStripBytes = 256 << 10;
// A longer run is a plane, however many samples there are.
constexpr Index kLongestColumnRun = 256;
// Streaming needs this much unbroken output. Pieces of 4 KB that lay a power of two apart have been
// several times slower than ordinary stores.
constexpr Index kStreamedRunBytes = 32 << 10;
// In a shorter plane, too few of the cache lines are whole to repay streaming them.
constexpr Index kStreamedPlaneBytes = 384;
// Rows are joined up to this width, so that their sums do not wait on one another.
constexpr Index kJoinedColumns = 128;
// Staged tiles are this wide at most, which leaves them enough rows to transpose well.
constexpr Index kStagedColumns = 256;
// Planes with a transposed operand go this many at a time, to use whole cache lines of it.
constexpr Index kTransposedPlanes = 64;
// Fewer elements than this do not repay waking a thread. A layer timed alone would have it higher,
// but in a model the operator before has left the input in the caches of all the threads.
constexpr Index kThreadElements = 32 << 10;
// Enough tasks to share evenly among the threads of a large machine.
constexpr Index kMaxTasks = 512;
// A slab has this many values of each channel, which keeps its totals small beside the input.
constexpr Index kSlabValues = 192;
// And this many elements, since its totals have to travel between cores.
constexpr Index kSlabElements = 96 << 10;
// A row whose cache lines two threads both write costs as much as merging this many channels.
constexpr Index kContestedChannels = 16;
// This many rows repay computing their coefficients once in each thread.
constexpr Index kSharedRows = 32;
// An input this large may still be in the last-level cache.
constexpr Index kCachedBytes = 16 << 20;

constexpr unsigned bit(int operand) { return 1u << operand; }

bool is_cached(const Problem& problem) {
  return problem.elements() * size_of(problem.dtype) <= kCachedBytes;
}

// Columns pay for each column once a tile, and planes for each run. Short runs in many samples
// therefore go as columns.
Layout choose_layout(const Problem& problem, int lanes) {
  if (problem.length <= 1 || problem.channels_last(kInput)) return Layout::kPositionRows;
  Index longest = kLongestColumnRun;
  // A strip of long runs would hold too few channels to transpose.
  if (problem.any_channels_last()) longest = 2 * lanes;
  // Columns need the mask repeated for each channel.
  if (problem.masked()) longest = std::min<Index>(longest, 4 * lanes);
  const bool short_runs =
      problem.length < std::clamp<Index>(problem.group_samples, lanes / 2, longest);
  return short_runs ? Layout::kSampleRows : Layout::kPlanes;
}

// Whether backward's first pass stores the gradient of the normalized value in an output. The
// second pass then reads that, and repeats no dropout, activation, residual or transposition.
bool relays_gradient(const Problem& problem) {
  if (!problem.backward || !problem.reduces() || !problem.has(kOutput)) return false;
  if (problem.activation == Activation::kReluFirst) return false;
  const bool is_half = size_of(problem.dtype) == 2;
  const Derivative derivative = derivative_of(problem.activation);
  // Storing it in half precision would round it twice.
  if (is_half && (derivative != Derivative::kGate || problem.dropout.key)) return false;
  if (problem.has(kGradResidual) || derivative == Derivative::kCostly ||
      problem.channels_last(kGradOutput) != problem.channels_last(kInput)) {
    return true;
  }
  // A cheap activation by itself has loops of its own, which are faster still.
  if (!problem.masked() && !problem.has(kResidual)) return false;
  // For a cheap activation, the extra store pays only if it goes to memory that is in cache.
  return problem.activation != Activation::kNone && !is_half && is_cached(problem);
}

void assign_operands(const Problem& problem, Phase& reduce, Phase& apply) {
  std::copy_n(problem.operands, kOperandCount, apply.operands);
  std::copy_n(problem.operands, kOutput, reduce.operands);
  apply.activation = problem.activation;
  reduce.activation = while_reducing(problem.activation, problem.backward);
  apply.drops = problem.dropout.key;
  reduce.drops = apply.drops && problem.backward;
  if (!problem.backward || reduce.activation == Activation::kNone) reduce.operands[kResidual] = {};
  if (!relays_gradient(problem)) return;
  const View relay = problem.operands[problem.has(kGradResidual) ? kGradResidual : kOutput];
  reduce.operands[kGradResidual] = apply.operands[kGradOutput] = relay;
  apply.operands[kResidual] = apply.operands[kGradResidual] = {};
  apply.activation = Activation::kNone;
  apply.drops = false;
}

class Tiler {
 public:
  Tiler(const Problem& problem, Layout layout, int lanes)
      : problem_(problem),
        layout_(layout),
        lanes_(lanes),
        capacity_(kStagingBytes / size_of(problem.dtype)) {}

  Index channel_columns() const { return layout_ == Layout::kSampleRows ? problem_.length : 1; }

  // Whether each thread takes whole rows, as it does in the elementwise operators before and after.
  bool shares_rows() const {
    if (layout_ == Layout::kPlanes || problem_.groups > 1) return false;
    // Without sums to merge, the only cost is that each thread computes all the coefficients.
    if (!problem_.reduces() && rows() >= kSharedRows) return true;
    // Threads that split rows between them fight over the cache lines where they meet. While the
    // input is in cache, that costs more than merging the sums of whole rows.
    return rows() * kContestedChannels >= problem_.channels && is_cached(problem_);
  }

  bool transposes_kept_bits() const {
    return problem_.dropout.key && problem_.channels > 1 && problem_.length > 1 &&
           (layout_ == Layout::kPositionRows) != problem_.dropout.channels_innermost;
  }

  void choose_staged(Phase& phase) const {
    for (int operand = 0; operand < kOperandCount; ++operand) {
      if (!phase.has(operand)) continue;
      if (!walks_in_place(phase.operands[operand], operand == kMask)) {
        phase.staged |= bit(operand);
      } else if (!has_evenly_spaced_rows(phase.operands[operand])) {
        phase.by_sample = true;
      }
    }
    phase.one_flag_a_row = phase.has(kMask) && !(phase.staged & bit(kMask)) &&
                           layout_ == Layout::kPositionRows && problem_.channels > 1;
  }

  Index strip_channels(bool staged) const {
    // With nothing to keep in cache, planes are walked in the order of memory.
    if (only_applies_planes() && !staged) return even_piece(problem_.channels, kMaxColumns);
    if (layout_ == Layout::kPlanes) {
      if (problem_.any_channels_last()) return even_piece(problem_.channels, kTransposedPlanes);
      const Index values = std::max<Index>(problem_.group_samples * problem_.length, 1);
      const Index budget = staged ? capacity_ : kPlaneStripBytes / size_of(problem_.dtype);
      return even_piece(problem_.channels, std::clamp<Index>(budget / values, 1, kMaxColumns));
    }
    const bool transposes_within_rows =
        layout_ == Layout::kSampleRows && problem_.any_channels_last();
    const Index columns = staged && !transposes_within_rows ? kStagedColumns : kMaxColumns;
    const Index limit = std::max<Index>(columns / channel_columns(), 1);
    return whole_vectors(even_piece(problem_.channels, limit), limit);
  }

  // Rounds a number of channels up to fill whole vectors, if that stays within `limit`.
  Index whole_vectors(Index channels, Index limit) const {
    if (layout_ == Layout::kPlanes || channels == problem_.channels) return channels;
    const Index step = lanes_ / std::gcd<Index>(lanes_, channel_columns());
    if (step > limit) return channels;
    return std::min(round_up(channels, step), limit / step * step);
  }

  void cut(Phase& phase, Index strip_channels) const {
    const Index width = strip_channels * channel_columns();
    phase.join = strip_channels == problem_.channels ? join(phase, width) : 1;
    // A tile's budget, in values of one channel.
    Index values = layout_ == Layout::kPlanes ? kPlaneTileVectors * lanes_
                                              : kTileRows * phase.join * channel_columns();
    // Without sums, nothing limits its terms, and a long plane is better left in one piece.
    if (only_applies_planes()) {
      values = std::min(capacity_, std::max(problem_.length, capacity_ / strip_channels));
    }
    const int staged_size = phase.staged == bit(kMask) ? 1 : size_of(problem_.dtype);
    if (phase.staged) values = std::min(values, kStagingBytes / staged_size / strip_channels);
    if (phase.drops && transposes_kept_bits()) {
      values = std::min(values, kTransposedBits / strip_channels);
    }
    phase.length = piece(problem_.length, values);
    phase.samples = piece(problem_.group_samples, values / phase.length);
    if (shares_rows() || only_applies_planes()) cut_for_sharing(phase);
    phase.length_tiles = std::max<Index>(ceil_div(problem_.length, phase.length), 1);
    phase.tiles =
        std::max<Index>(ceil_div(problem_.group_samples, phase.samples), 1) * phase.length_tiles;
  }

  // Whether applying writes long, unbroken runs of the output, straight to where they lie.
  bool writes_long_runs(const Phase& apply, Index strip_channels) const {
    if (!apply.has(kOutput) || apply.staged & bit(kOutput)) return false;
    const View& output = apply.operands[kOutput];
    const Index size = size_of(problem_.dtype);
    if (layout_ != Layout::kPlanes) {
      // The next tile goes on where this one ends, up to the end of the group.
      const Index width = strip_channels * channel_columns();
      return row_stride(output) == width && has_evenly_spaced_rows(output) &&
             rows() * width * size >= kStreamedRunBytes;
    }
    // Streaming cuts a plane at its cache lines, and dropout needs whole vectors from its start.
    if (apply.drops) return false;
    // A run goes on in the next channel if planes are whole, or in the next tile if one is alone.
    const bool is_unbroken = strip_channels == 1 ||
                             (apply.length_tiles == 1 && output.channel_stride == problem_.length);
    const Index run = is_unbroken ? strip_channels * problem_.length : apply.length;
    return apply.length * size >= kStreamedPlaneBytes && run * size >= kStreamedRunBytes;
  }

 private:
  // Of one group, in columns.
  Index rows() const { return problem_.group_samples * problem_.length / channel_columns(); }

  bool only_applies_planes() const { return layout_ == Layout::kPlanes && !problem_.reduces(); }

  // A few tiles become a power of two, which threads can share evenly.
  void cut_for_sharing(Phase& phase) const {
    const Index samples = problem_.group_samples;
    const Index tiles = ceil_div(samples, phase.samples);
    if (problem_.elements() < 2 * kThreadElements || tiles > 16) return;
    Index wanted = 2;
    while (wanted < tiles) wanted *= 2;
    phase.samples = std::min(phase.samples, round_up(ceil_div(samples, wanted), phase.join));
  }

  // An even piece, in whole vectors where it can be.
  Index piece(Index total, Index limit) const {
    if (total <= limit || limit < 2 * lanes_) return even_piece(total, limit);
    return round_up(even_piece(total, limit / lanes_ * lanes_), lanes_);
  }

  Index row_stride(const View& view) const {
    const bool by_position = layout_ == Layout::kPositionRows && problem_.length > 1;
    return by_position ? view.position_stride : view.sample_stride;
  }

  bool walks_in_place(const View& view, bool is_mask) const {
    if (layout_ == Layout::kPlanes) return view.position_stride == 1;
    const bool adjacent = problem_.channels == 1 || view.channel_stride == channel_columns();
    const Index width = problem_.channels * channel_columns();
    // Narrow rows with gaps cannot be joined where they lie.
    if (width < lanes_ && row_stride(view) != width) return false;
    if (layout_ == Layout::kSampleRows) return adjacent && view.position_stride == 1;
    // Rows that are evenly spaced only within a sample take a call of the loops for each sample.
    const bool repays_a_call = width >= 2 * lanes_ && width * problem_.length >= 32 * lanes_;
    return (has_evenly_spaced_rows(view) || repays_a_call) && (adjacent || is_mask);
  }

  bool has_evenly_spaced_rows(const View& view) const {
    return layout_ != Layout::kPositionRows || problem_.length == 1 || problem_.samples == 1 ||
           view.sample_stride == problem_.length * view.position_stride;
  }

  int join(const Phase& phase, Index width) const {
    if (layout_ == Layout::kPlanes || phase.by_sample) return 1;
    if (phase.one_flag_a_row) return 1;
    for (int operand = 0; operand < kOperandCount; ++operand) {
      const bool is_home = phase.has(operand) && !(phase.staged & bit(operand));
      if (is_home && row_stride(phase.operands[operand]) != width) return 1;
    }
    // Spreading the coefficients over a joined row has to be repaid by enough such rows.
    const Index most = std::min(rows() / 8, kMaxColumns / 2 / width);
    const Index wide = std::min(ceil_div(kJoinedColumns, width), rows() / 32);
    const Index wanted = std::min(std::max(wide, ceil_div(2 * lanes_, width)), most);
    const Index aligning = lanes_ / std::gcd<Index>(lanes_, width);
    if (aligning > most) return int(std::max<Index>(wanted, 1));
    return int(std::min(round_up(wanted, aligning), most / aligning * aligning));
  }

  const Problem& problem_;
  const Layout layout_;
  const int lanes_;
  const Index capacity_;
};

// Up to 16 slabs are rounded to a power of two, which threads can share evenly. If that leaves a
// slab fewer than two tiles, each tile is a slab, so that all have the same size.
Index count_slabs(const Problem& problem, Index tiles, Index strips) {
  const Index by_size = ceil_div(problem.elements(), strips * kSlabElements);
  Index slabs = std::min(
      {by_size, problem.group_samples * problem.length / kSlabValues, ceil_div(kMaxTasks, strips)});
  if (slabs < 16) slabs = slabs > 8 ? 16 : slabs > 4 ? 8 : slabs > 2 ? 4 : 2;
  return tiles >= 2 * slabs ? slabs : tiles;
}

// An output that fits in the last-level cache should stay there, for the next layer to read.
bool outgrows_cache(const Problem& problem, Index cache_bytes) {
  return problem.elements() * size_of(problem.dtype) > cache_bytes;
}

bool shares_evenly(Index tasks, int threads) { return round_up(tasks, threads) * 8 <= tasks * 9; }

}  // namespace

Plan make_plan(const Problem& problem, int lanes, int max_threads, Index cache_bytes) {
  Plan plan{};
  plan.layout = choose_layout(problem, lanes);
  const Tiler tiler(problem, plan.layout, lanes);
  assign_operands(problem, plan.reduce, plan.apply);
  tiler.choose_staged(plan.reduce);
  tiler.choose_staged(plan.apply);

  Index strip_channels =
      tiler.strip_channels((plan.reduce.staged | plan.apply.staged) & ~bit(kMask));
  tiler.cut(plan.reduce, strip_channels);
  tiler.cut(plan.apply, strip_channels);
  const auto units = [&] { return problem.groups * ceil_div(problem.channels, strip_channels); };
  plan.slabs = count_slabs(problem, plan.reduce.tiles, units());

  // Only what follows depends on the thread count. A channel's sums do not depend on its
  // neighbours, so narrower strips give more tasks and the same bits.
  plan.threads = int(std::clamp<Index>(problem.elements() / kThreadElements, 1, max_threads));
  if (plan.reduce.join == 1 && plan.apply.join == 1) {
    const Index widest = strip_channels;
    Index strips = ceil_div(problem.channels, widest);
    const auto narrow = [&] {
      strip_channels = tiler.whole_vectors(ceil_div(problem.channels, ++strips), widest);
    };
    // Whole strips spare the threads two meetings, which is worth some of their width.
    if (problem.reduces() && !tiler.shares_rows() && strips >= plan.threads) {
      for (const Index most = 2 * strips; !shares_evenly(units(), plan.threads) && strips < most;)
        narrow();
    }
    while (!shares_evenly(units() * plan.slabs, plan.threads) && strips < 8 * plan.threads)
      narrow();
  }
  plan.strip_channels = int(strip_channels);
  plan.strips = ceil_div(problem.channels, strip_channels);
  // With nothing to reduce, planes too are shared by samples, as the next operator will share them.
  const bool is_planar_apply = plan.layout == Layout::kPlanes && !problem.reduces();
  const bool prefers_slabs = plan.threads > 1 && (tiler.shares_rows() || is_planar_apply);
  plan.whole_strips = plan.slabs == 1 || (!prefers_slabs && shares_evenly(units(), plan.threads));
  plan.streams_output =
      outgrows_cache(problem, cache_bytes) && tiler.writes_long_runs(plan.apply, strip_channels);
  plan.transposes_kept_bits = tiler.transposes_kept_bits();
  return plan;
}

}  // namespace bn::cpu
