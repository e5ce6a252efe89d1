// Runs the inner loops on one tile of a strip. It hides the layout: staging, joined rows, and which
// columns belong to which channel.
#pragma once

#include "core/dropout.h"
#include "cpu/kernels.h"
#include "cpu/staging.h"
#include "cpu/storage.h"
#include "cpu/tile.h"

namespace bn::cpu::BN_ISA {

// How far ahead to prefetch: somewhat more than memory delivers during one cache miss.
constexpr Index kAheadBytes = 4096;
// A larger input does not fit in a second-level cache. What lies beyond delivers one unbroken
// stream quicker than two, which is worth more than sharing the coefficients between rows.
constexpr Index kOneStreamBytes = 2 << 20;

using StripTotals = Totals<kColumnSlots>;

template <class T>
class TileCursor {
 public:
  explicit TileCursor(const Job& job)
      : problem_(job.problem),
        plan_(job.plan),
        kept_bits_(job.kept_bits),
        layout_(plan_.layout),
        channel_columns_(layout_ == Layout::kSampleRows ? int(problem_.length) : 1) {}

  // Starts a phase on a strip.
  void begin(const Phase& phase, Strip strip) {
    phase_ = &phase;
    loops_ = (phase.drops ? select_dropout_loops<T> : select_loops<T>)(problem_, phase, layout_);
    strip_ = strip;
    joined_width_ = strip.size * channel_columns_ * phase.join;
  }

  // Takes the first `count` coefficients of each channel, for the tiles that follow.
  void use(const TileCoefficients<T>& coefficients, int count) {
    coefficients_ = &coefficients;
    const bool is_bfloat16 = problem_.dtype == Dtype::kBFloat16;
    if (joined_width_ == strip_.size && !is_bfloat16) return;
    coefficients_ = &spread_;
    for (int k = 0; k < count; ++k) {
      T* columns = spread_[k];
      spread(coefficients[k], columns);
      if (!is_bfloat16) continue;
      for (int j = 0; j < joined_width_; j += kLanes<T>)
        store(columns + j, without_payload(load(columns + j)));
      if (alternates()) reorder_columns<true>(columns, joined_width_);
    }
  }

  // Moves to a tile and stages its inputs. Returns false if it lies beyond the strip's group.
  bool open(Index number) {
    const Index sample_tile = phase_->length_tiles == 1 ? number : number / phase_->length_tiles;
    first_sample_ = strip_.group * problem_.group_samples + sample_tile * phase_->samples;
    first_position_ = (number - sample_tile * phase_->length_tiles) * phase_->length;
    extents_ = {smaller(phase_->samples, problem_.group_end(strip_.group) - first_sample_),
                strip_.size, smaller(phase_->length, problem_.length - first_position_)};
    if (extents_.samples <= 0 || extents_.length <= 0) return false;
    describe_tile();
    if (phase_->drops) describe_dropout();
    for (int operand = 0; operand < kOutput; ++operand) {
      if (is_staged(operand)) copy_block(home(operand), buffer(operand), extents_, size(operand));
    }
    return true;
  }

  // Sums the open tile, for each channel.
  void reduce(StripTotals& totals) {
    reduce(tile_, totals);
    write_back();
  }

  // Sums just the start of it: enough to tell roughly where the mean is.
  void sample(StripTotals& totals) {
    Tile head = tile_;
    if (layout_ == Layout::kPlanes) {
      head.rows = 1;
      head.width = smaller<Index>(head.width, 2 * kLanes<T>);
    } else {
      head.rows = smaller<Index>(head.rows, larger(8, 4 * phase_->join));
    }
    reduce(head, totals);
  }

  void apply() {
    for_each_part(tile_, [&](const Tile& part) { loops_.apply(part, *coefficients_); });
    write_back();
  }

 private:
  void write_back() {
    for (int operand = kOutput; operand < kOperandCount; ++operand) {
      if (is_staged(operand)) copy_block(buffer(operand), home(operand), extents_, size(operand));
    }
  }

  bool alternates() const {
    return problem_.dtype == Dtype::kBFloat16 && layout_ != Layout::kPlanes;
  }

  bool is_staged(int operand) const { return phase_->staged >> operand & 1; }
  int size(int operand) const { return operand == kMask ? 1 : size_of(problem_.dtype); }

  // The open tile where it lies in the tensor.
  View home(int operand) const {
    View view = phase_->operands[operand];
    view.data += (first_sample_ * view.sample_stride + strip_.first * view.channel_stride +
                  first_position_ * view.position_stride) *
                 size(operand);
    return view;
  }

  // The open tile, packed in the layout's order.
  View buffer(int operand) {
    const Index sample = extents_.channels * extents_.length;
    if (layout_ == Layout::kPositionRows) return {buffers_[operand], sample, 1, extents_.channels};
    return {buffers_[operand], sample, extents_.length, 1};
  }

  void describe_tile() {
    const bool by_position = layout_ == Layout::kPositionRows;
    tile_.rows = by_position ? extents_.samples * extents_.length : extents_.samples;
    tile_.width = layout_ == Layout::kPlanes ? extents_.length : strip_.size * channel_columns_;
    tile_.channels = strip_.size;
    tile_.one_flag_a_row = phase_->one_flag_a_row;
    tile_.negative_slope = problem_.negative_slope;
    for (int operand = 0; operand < kOperandCount; ++operand) {
      const bool is_home = phase_->has(operand) && !is_staged(operand);
      const View view = is_home ? home(operand) : is_staged(operand) ? buffer(operand) : View{};
      const Index row =
          by_position && problem_.length > 1 ? view.position_stride : view.sample_stride;
      tile_.data[operand] = view.data;
      tile_.row_bytes[operand] = row * size(operand);
      tile_.channel_bytes[operand] = view.channel_stride * size(operand);
      sample_bytes_[operand] = view.sample_stride * size(operand);
      tile_.ahead_bytes[operand] = is_home && operand != kMask ? ahead_bytes(operand) : 0;
    }
    tile_.streams = plan_.streams_output && phase_ == &plan_.apply && is_aligned_for_streaming();
    const bool rows_are_adjacent = tile_.row_bytes[kOutput] == tile_.width * size(kOutput);
    const bool is_large = problem_.elements() * size(kOutput) > kOneStreamBytes;
    tile_.as_one_stream = tile_.streams || (rows_are_adjacent && is_large);
  }

  // Planes find the whole cache lines of each run themselves. Columns need rows that start on one.
  bool is_aligned_for_streaming() const {
    const auto start = reinterpret_cast<Index>(tile_.data[kOutput]);
    if (layout_ == Layout::kPlanes) return start % size(kOutput) == 0;
    return (start | tile_.row_bytes[kOutput] * phase_->join) % kLineBytes == 0;
  }

  // Finds the open tile's bits, and stages them if the loops walk them in another order.
  void describe_dropout() {
    const bool by_position = layout_ == Layout::kPositionRows;
    Numbering order = numbering(problem_);
    const char* bits = kept_bits_;
    Index first = order.of(first_sample_, strip_.first, first_position_);
    if (plan_.transposes_kept_bits) {
      const View packed = buffer(kInput);
      const BitMatrices matrices =
          by_position ? BitMatrices{extents_.samples, extents_.channels, extents_.length}
                      : BitMatrices{extents_.samples, extents_.length, extents_.channels};
      const Index row_stride = by_position ? order.channel_stride : order.position_stride;
      transpose_bits(bits, first, order.sample_stride, row_stride, matrices, transposed_bits_);
      order = {packed.sample_stride, packed.channel_stride, packed.position_stride};
      bits = reinterpret_cast<const char*>(transposed_bits_);
      first = 0;
    }
    const Index row =
        by_position && problem_.length > 1 ? order.position_stride : order.sample_stride;
    tile_.kept = {bits, first, row, order.channel_stride};
    tile_.activation = phase_->activation;
    tile_.dropout_scale = problem_.dropout.scale;
  }

  // How far to prefetch: to the element that the loops reach kAheadBytes later.
  Index ahead_bytes(int operand) const {
    // Forward with a streamed output prefetches one operand alone, and can run further ahead.
    const Index ahead = kAheadBytes * (plan_.streams_output && !problem_.backward ? 4 : 1);
    const Index run = tile_.width * size_of(problem_.dtype);
    if (run >= 4 * kAheadBytes) return ahead;
    const Index row = tile_.row_bytes[operand], channel = tile_.channel_bytes[operand];
    const bool reducing = phase_ == &plan_.reduce;
    if (phase_->by_sample && extents_.length * run <= 4 * ahead) {
      return ceil_div(ahead, extents_.length * run) * sample_bytes_[operand];
    }
    if (layout_ != Layout::kPlanes) {
      return larger<Index>(ceil_div(ahead, run), reducing ? kReduceRows : kApplyRows) * row;
    }
    // Planes are reduced channel by channel, and applied row by row.
    const Index inner = run * (reducing ? tile_.rows : tile_.channels);
    if (inner >= 8 * ahead) return ceil_div(ahead, run) * (reducing ? row : channel);
    return ceil_div(ahead, inner) * (reducing ? channel : row);
  }

  // Presents a tile as evenly spaced rows: sample by sample, or as its whole joined rows and then
  // what is left as one shorter row.
  template <class Body>
  void for_each_part(const Tile& tile, Body body) const {
    const int join = phase_->join;
    if (join == 1 && !phase_->by_sample) return body(tile);
    Tile part = tile;
    if (phase_->by_sample) {
      for (Index first = 0; first < tile.rows; first += extents_.length) {
        part.rows = smaller(extents_.length, tile.rows - first);
        body(part);
        for (int operand = 0; operand < kOperandCount; ++operand) {
          part.data[operand] += sample_bytes_[operand];
        }
        part.kept.first += part.rows * part.kept.row_stride;
      }
      return;
    }
    part.rows = tile.rows / join;
    part.width = joined_width_;
    for (Index& bytes : part.row_bytes) bytes *= join;
    part.kept.row_stride *= join;
    body(part);
    part.width = tile.rows % join * tile.width;
    if (part.width == 0) return;
    for (int operand = 0; operand < kOperandCount; ++operand) {
      part.data[operand] += part.rows * part.row_bytes[operand];
    }
    part.kept.first += part.rows * part.kept.row_stride;
    part.rows = 1;
    body(part);
  }

  void reduce(const Tile& tile, StripTotals& totals) {
    const bool counts = problem_.masked() && !problem_.backward;
    const size_t bytes = round_up(joined_width_, 2 * kLanes<T>) * sizeof(T);
    if (counts) memset(sums_.count, 0, bytes);
    memset(sums_.terms, 0, bytes);
    memset(sums_.products, 0, bytes);
    for_each_part(tile, [&](const Tile& part) { loops_.reduce(part, *coefficients_, sums_); });
    if (counts) {
      gather(sums_.count, totals.rows[kCountRow]);
    } else {
      const Index count = tile.rows * (layout_ == Layout::kPlanes ? tile.width : channel_columns_);
      for (int i = 0, size = strip_.size; i < size; ++i) totals.rows[kCountRow][i] = double(count);
    }
    gather(sums_.terms, totals.rows[kTermsRow]);
    gather(sums_.products, totals.rows[kProductsRow]);
  }

  // From one value a channel to one a column.
  void spread(const T* __restrict__ channels, T* __restrict__ columns) const {
    const int run = channel_columns_, width = strip_.size * run;
    if (run == 1) {
      memcpy(columns, channels, width * sizeof(T));
    } else {
      // Whole vectors overshoot into the next channel, which then overwrites them.
      for (int i = 0; i < strip_.size; ++i) {
        for (int j = 0; j < run; j += kLanes<T>)
          store(columns + i * run + j, broadcast(channels[i]));
      }
    }
    for (int filled = width; filled < joined_width_; filled *= 2) {
      memcpy(columns + filled, columns, smaller(filled, joined_width_ - filled) * sizeof(T));
    }
  }

  // Adds up the columns of each channel in double, where so many terms cannot overflow.
  void gather(T* columns, double* channels) {
    if (alternates()) reorder_columns<false>(columns, joined_width_);
    const int size = strip_.size, run = channel_columns_, width = size * run;
    double* wide = run == 1 ? channels : wide_;
    for (int j = 0, count = joined_width_; j < count; ++j) wide[j] = columns[j];
    for (int copies = phase_->join; copies > 1; copies -= copies / 2) {
      const double* upper = wide + (copies - copies / 2) * width;
      for (int j = 0; j < copies / 2 * width; ++j) wide[j] += upper[j];
    }
    if (run == 1) return;
    if (run < kLanes<double>) {
      for (int i = 0; i < size; ++i) channels[i] = wide[i * run];
      for (int j = 1; j < run; ++j) {
        for (int i = 0; i < size; ++i) channels[i] += wide[i * run + j];
      }
      return;
    }
    for (int i = 0; i < size; ++i) {
      Vector<double> sum{};
      for_each_vector<double>(0, run, [&](Index j, auto extent) BN_LAMBDA_INLINE {
        sum += load(wide + i * run + j, extent);
      });
      channels[i] = sum_lanes<double>(sum);
    }
  }

  const Problem& problem_;
  const Plan& plan_;
  const char* const kept_bits_;
  const Layout layout_;
  const int channel_columns_;

  const Phase* phase_;
  TileLoops<T> loops_;
  Strip strip_;
  int joined_width_;
  const TileCoefficients<T>* coefficients_;

  Index first_sample_, first_position_;
  Extents extents_;
  Tile tile_{};
  Index sample_bytes_[kOperandCount];

  alignas(64) TileCoefficients<T> spread_;
  alignas(64) TileSums<T> sums_;
  alignas(64) double wide_[kColumnSlots];
  alignas(64) char buffers_[kOperandCount][kStagingBytes];
  uint32_t transposed_bits_[kTransposedBits / 32 + kBitsSlackBytes / 4];
};

}  // namespace bn::cpu::BN_ISA
