// The two layouts: which pack a thread takes at each step, and which channels its lanes belong to.
// The general cursor follows them for any strides, alignment and mask.
#pragma once

#include "core/dropout.h"
#include "cuda/pack.cuh"

namespace bn::cuda {

// The first lane of a pack, and a bit for each lane that is part of the problem.
struct Site {
  Index sample, position;
  unsigned lanes;
};

// Where the slots of channel c lie once all threads have written theirs side by side: at
// c * channel_step + outer * outer_step + inner * inner_step. A team splits the inner range.
struct SumGrid {
  int channel_step, outer_step, outer_count, inner_step, inner_count;
};

struct Division {
  Index quotient, rest;
};

BN_DEVICE Division divide(Index item, Divisor divisor) {
  const Index quotient = Index(__umul64hi(uint64_t(item), divisor.reciprocal));
  const Index rest = item - quotient * divisor.value;
  const bool fell_short = rest >= divisor.value;
  return {quotient + fell_short, fell_short ? rest - divisor.value : rest};
}

template <int kLanes>
BN_DEVICE unsigned lanes_below(Index count) {
  return (1u << int(smaller<Index>(larger<Index>(count, 0), kLanes))) - 1;
}

BN_DEVICE Index valid_length(const Problem& problem, Index sample) {
  return read_element<int64_t>(problem.lengths.data, sample * problem.lengths.stride);
}

BN_DEVICE Index offset_of(const View& view, Site site) {
  return site.sample * view.sample_stride + site.position * view.position_stride;
}

template <class S>
class ColumnWalk {
 public:
  static constexpr int kLanes = Pack<S>::kLanes;
  static constexpr int kSlots = kLanes;  // each lane sums a channel of its own

  BN_DEVICE ColumnWalk(const Problem& problem, const Plan& plan, Strip strip)
      : problem_(problem),
        plan_(plan),
        width_(strip.size * plan.channel_columns),
        column_(this_thread() % plan.pack_threads * kLanes),
        first_column_(strip.first * plan.channel_columns + column_),
        end_row_(problem.group_end(strip.group) * (problem.length ? plan.sample_items.value : 0)) {
    const int own_row = this_thread() / plan.pack_threads;
    const Index group_row = strip.group * problem.group_samples * plan.sample_items.value;
    first_row_ = own_row < plan.step_items ? group_row + own_row * plan.join : end_row_;
  }

  // The steps, from the strip's first on, that hold a pack for this thread.
  BN_DEVICE int own_steps() const {
    if (column_ >= width_ * plan_.join || first_row_ >= end_row_) return 0;
    return int(divide(end_row_ - first_row_ - 1, plan_.step_span).quotient) + 1;
  }

  BN_DEVICE Site site(int step) const {
    const Index row = first_row_ + Index{step} * int(plan_.step_span.value);
    const auto [sample, position] = divide(row, plan_.sample_items);
    const int rows = int(larger<Index>(smaller<Index>(end_row_ - row, plan_.join), 0));
    return {sample, position, lanes_below<kLanes>(rows * width_ - column_)};
  }

  BN_DEVICE Place place(Operand operand, Site site) const {
    const View& view = problem_.operands[operand];
    const Index lane_stride = plan_.lane_strides[operand];
    return {view.data, offset_of(view, site) + first_column_ * lane_stride, lane_stride};
  }

  // The first lane's number for dropout.
  BN_DEVICE Index number(Site site) const {
    return numbering(problem_).of(site.sample, 0, site.position) +
           first_column_ * plan_.number_lane_stride;
  }

  // Masked problems are never joined, so a pack lies in one position.
  BN_DEVICE unsigned unpadded_lanes(Site site) const {
    if (!site.lanes) return 0;
    const View& mask = problem_.operands[kMask];
    const bool valid = mask.data ? mask.data[offset_of(mask, site)] != 0
                                 : site.position < valid_length(problem_, site.sample);
    return valid ? site.lanes : 0;
  }

  // Each slot's channel within the strip. A lane beyond the strip gets some channel of it.
  BN_DEVICE void find_channels(int (&channels)[kSlots]) const {
    const int run = plan_.channel_columns;
    int column = unsigned(column_) % width_;
    int channel = unsigned(column) / run, channel_end = (channel + 1) * run;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      channels[slot] = channel;
      if (++column == channel_end) ++channel, channel_end += run;
      if (column == width_) column = channel = 0, channel_end = run;
    }
  }

  BN_DEVICE SumGrid sum_grid() const {
    const int row_step = plan_.join > 1 ? width_ : plan_.pack_threads * kLanes;
    const int rows = plan_.step_items * plan_.join, run = plan_.channel_columns;
    return rows < run ? SumGrid{run, row_step, rows, 1, run} : SumGrid{run, 1, run, row_step, rows};
  }

 private:
  const Problem& problem_;
  const Plan& plan_;
  const int width_, column_;
  const Index first_column_, end_row_;
  Index first_row_;
};

template <class S>
class PlaneWalk {
 public:
  static constexpr int kLanes = Pack<S>::kLanes;
  static constexpr int kSlots = 1;

  BN_DEVICE PlaneWalk(const Problem& problem, const Plan& plan, Strip strip)
      : problem_(problem),
        plan_(plan),
        end_sample_(problem.group_end(strip.group)),
        first_item_(strip.group * problem.group_samples * plan.sample_items.value +
                    (this_thread() & (plan.pack_threads - 1))) {
    const int own_channel = this_thread() >> (__ffs(plan.pack_threads) - 1);
    if (own_channel >= strip.size) end_sample_ = 0;
    strip_channel_ = smaller(own_channel, strip.size - 1);
    channel_ = strip.first + strip_channel_;
  }

  BN_DEVICE int own_steps() const {
    const Index items = end_sample_ * plan_.sample_items.value - first_item_;
    return items > 0 ? int(divide(items - 1, plan_.step_span).quotient) + 1 : 0;
  }

  BN_DEVICE Site site(int step) const {
    const auto [sample, pack] =
        divide(first_item_ + Index{step} * plan_.step_items, plan_.sample_items);
    Site site{sample, pack * kLanes, 0};
    if (plan_.skewed) {
      const Place run = place(kInput, {site.sample, 0, 0});
      site.position -= reinterpret_cast<uintptr_t>(run.address<S>()) % kPackBytes / sizeof(S);
    }
    const unsigned in_run = lanes_below<kLanes>(problem_.length - site.position) &
                            ~0u << (site.position < 0 ? -int(site.position) : 0);
    site.lanes = site.sample < end_sample_ ? in_run : 0;
    return site;
  }

  BN_DEVICE Place place(Operand operand, Site site) const {
    const View& view = problem_.operands[operand];
    return {view.data, offset_of(view, site) + channel_ * view.channel_stride,
            view.position_stride};
  }

  BN_DEVICE Index number(Site site) const {
    return numbering(problem_).of(site.sample, channel_, site.position);
  }

  BN_DEVICE unsigned unpadded_lanes(Site site) const {
    if (!site.lanes) return 0;
    const View& mask = problem_.operands[kMask];
    if (!mask.data) {
      const Index valid =
          smaller(larger<Index>(valid_length(problem_, site.sample), 0), problem_.length);
      return site.lanes & lanes_below<kLanes>(valid - site.position);
    }
    unsigned valid = 0;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      if (site.lanes >> lane & 1) {
        valid |= unsigned(mask.data[offset_of(mask, site) + lane * mask.position_stride] != 0)
                 << lane;
      }
    }
    return valid;
  }

  BN_DEVICE void find_channels(int (&channels)[kSlots]) const { channels[0] = strip_channel_; }
  BN_DEVICE SumGrid sum_grid() const { return {plan_.pack_threads, 0, 1, 1, plan_.pack_threads}; }

 private:
  const Problem& problem_;
  const Plan& plan_;
  Index end_sample_;
  const Index first_item_;
  int strip_channel_;
  Index channel_;
};

// Visits a thread's packs from `step` on, in a `direction` of 1 or -1.
template <class S, class Walk>
class GeneralCursor {
 public:
  using Spot = Site;

  BN_DEVICE GeneralCursor(const Problem& problem, const Plan& plan, const Walk& walk, int step,
                          int direction)
      : problem_(problem), plan_(plan), walk_(walk), step_(step), direction_(direction) {}

  BN_DEVICE Site next() {
    step_ += direction_;
    return walk_.site(larger(step_ - direction_, 0));
  }

  BN_DEVICE unsigned unpadded_lanes(bool wanted, Site site) const {
    return wanted && problem_.masked() ? walk_.unpadded_lanes(site) : site.lanes;
  }

  // Lanes with consecutive numbers share Philox's blocks. Otherwise each takes one of its own.
  BN_DEVICE unsigned kept_lanes(const Draws& draws, Site site) const {
    const Index first = walk_.number(site), stride = plan_.number_lane_stride;
    unsigned kept = 0;
#pragma unroll 1
    for (int lane = 0; lane < Walk::kLanes;) {
      const uint64_t number = first + lane * stride;
      const int draw = int(number % kDrawsPerBlock),
                taken = stride == 1 ? kDrawsPerBlock - draw : 1;
      kept |= (draws.kept_in_block(number / kDrawsPerBlock) >> draw & ((1u << taken) - 1)) << lane;
      lane += taken;
    }
    return kept;
  }

  BN_DEVICE void load_if(bool wanted, Operand operand, Site site, Pack<S>& pack) const {
    if (!wanted) return;
    pack = load_pack<S>(walk_.place(operand, site), plan_.extents[operand], site.lanes);
  }

  BN_DEVICE void store(Operand operand, Site site, const Pack<S>& pack) const {
    store_pack(walk_.place(operand, site), pack, site.lanes);
  }

 private:
  const Problem& problem_;
  const Plan& plan_;
  const Walk walk_;
  int step_;
  const int direction_;
};

}  // namespace bn::cuda
