// How well a launch uses the 32-byte sectors in which a card moves memory.
#pragma once

#include "cuda/launch.h"

namespace simulator {

// The bytes that a warp's instructions need, as a share of the sectors that each of them touches.
// It follows the real walk through a sample of blocks and steps, and reads no operand.
double sector_share(const bn::cuda::Launch& launch);

}  // namespace simulator
