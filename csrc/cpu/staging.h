// Copying a small block between any two layouts, for operands that the loops cannot walk in place.
#pragma once

#include "core/problem.h"

namespace bn::cpu::BN_ISA {

struct Extents {
  Index samples, channels, length;
};

void copy_block(const View& from, const View& to, Extents extents, int element_size);

}  // namespace bn::cpu::BN_ISA
