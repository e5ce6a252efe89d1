// The lean walk: the same packs as walk.cuh, for input on which all of them are whole and aligned,
// and lie at the same offset in every operand. It steps without dividing.
#pragma once

#include "cuda/walk.cuh"

namespace bn::cuda {

template <class S, bool kPlanes>
class LeanCursor {
 public:
  using Spot = unsigned;  // in packs from the start of an operand

  template <class Walk>
  BN_DEVICE LeanCursor(const Problem& problem, const Plan& plan, const Walk& walk, int step,
                       int direction)
      : problem_(problem) {
    const Site site = walk.site(step);
    offset_ = unsigned(walk.place(kInput, site).offset) / kLanes;
    if constexpr (kPlanes) {
      run_ = unsigned(plan.sample_items.value);
      pack_ = unsigned(site.position) / kLanes;
      const unsigned forwards = plan.step_items % run_;
      advance_ = direction > 0 ? forwards : run_ - forwards;
      offset_ += pack_ * other_channels();
      stride_ = direction * (plan.step_items * unsigned(problem.channels));
    } else {
      const unsigned row_packs = int(problem.channels) * plan.channel_columns * plan.join / kLanes;
      stride_ = direction * (plan.step_items * row_packs);
    }
  }

  BN_DEVICE Spot next() {
    Spot spot = offset_;
    offset_ += stride_;
    if constexpr (kPlanes) {
      spot -= pack_ * other_channels();
      // Modulo the run: the difference is the smaller only if it does not wrap around.
      pack_ = smaller(pack_ + advance_, pack_ + advance_ - run_);
    }
    return spot;
  }

  static BN_DEVICE unsigned unpadded_lanes(bool, Spot) { return Pack<S>::kAllLanes; }

  // An element's number is its offset here, so a pack lies within one of Philox's blocks.
  static BN_DEVICE unsigned kept_lanes(const Draws& draws, Spot spot) {
    constexpr unsigned kBlockPacks = kDrawsPerBlock / kLanes;
    return draws.kept_in_block(spot / kBlockPacks) >> spot % kBlockPacks * kLanes;
  }

  BN_DEVICE void load_if(bool wanted, Operand operand, Spot spot, Pack<S>& pack) const {
    pack.read_if(wanted, address(operand, spot));
  }

  BN_DEVICE void store(Operand operand, Spot spot, const Pack<S>& pack) const {
    pack.write(address(operand, spot));
  }

 private:
  static constexpr int kLanes = Pack<S>::kLanes;

  BN_DEVICE unsigned other_channels() const { return unsigned(problem_.channels) - 1; }

  BN_DEVICE uint4* address(Operand operand, Spot spot) const {
    return reinterpret_cast<uint4*>(problem_.operands[operand].data) + spot;
  }

  const Problem& problem_;
  // Unsigned, since they wrap around going backwards and beyond the last step.
  unsigned offset_, stride_;
  // In planes, item i of a channel is pack p = i % run of a sample's run. It lies i * channels -
  // p * (channels - 1) packs after item 0, and `offset_` follows the first term.
  unsigned run_ = 0, pack_ = 0, advance_ = 0;
};

}  // namespace bn::cuda
