// How long an element must stay in L2 if its second read is to find it there.
#pragma once

#include "cuda/launch.h"

namespace simulator {

// The most distinct bytes that a launch reads and writes between an element's two reads. It follows
// the real tasks in the order of their tickets. Blocks that own their strips run `resident` at
// once.
bn::Index bytes_between_reads(const bn::cuda::Launch& launch, int resident);

}  // namespace simulator
