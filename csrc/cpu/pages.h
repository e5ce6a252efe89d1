// A large fresh output costs more in page faults than in arithmetic.
#pragma once

#include <sys/mman.h>

#include "core/problem.h"

namespace bn::cpu {

// Asks for huge pages inside an output. It is only advice, so a refusal is ignored.
inline void prefer_huge_pages([[maybe_unused]] const Problem& problem,
                              [[maybe_unused]] Operand operand) {
#ifdef MADV_HUGEPAGE
  constexpr Index kHugePage = 2 << 20;
  const Index bytes = problem.elements() * size_of(problem.dtype);
  if (!problem.has(operand) || bytes < 2 * kHugePage) return;
  const auto address = reinterpret_cast<Index>(problem.operands[operand].data);
  const Index begin = round_up(address, kHugePage);
  const Index end = (address + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace bn::cpu
