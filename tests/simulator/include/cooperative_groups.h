// The grid barrier, served by the simulator.
#pragma once

#include "scheduler.h"

namespace cooperative_groups {

struct grid_group {
  void sync(int site = __builtin_LINE()) const { simulator::meet_grid(site); }
};

inline grid_group this_grid() { return {}; }

}  // namespace cooperative_groups
