// What the machine's memory offers: its last-level cache, and huge pages.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <fstream>
#include <string_view>

#include "core/problem.h"

namespace bn::cpu {

// Of the first core. sysconf would add up all the caches of a processor, which no core can use.
inline Index last_level_cache_bytes() {
  static const Index bytes = [] {
    Index kilobytes = 0;
    std::ifstream("/sys/devices/system/cpu/cpu0/cache/index3/size") >> kilobytes;
    return kilobytes > 0 ? kilobytes << 10 : Index{32} << 20;
  }();
  return bytes;
}

// A large fresh output costs more in page faults than in arithmetic, so this asks for huge pages
// inside it. It is only advice, and a refusal is ignored.
inline void prefer_huge_pages([[maybe_unused]] const Problem& problem,
                              [[maybe_unused]] Operand operand) {
#ifdef MADV_HUGEPAGE
  constexpr Index kHugePage = 2 << 20;
  const Index bytes = problem.elements() * size_of(problem.dtype);
  if (!problem.has(operand) || bytes < 2 * kHugePage) return;
  const char* setting = std::getenv("BN_EXT_HUGE_PAGES");
  if (setting && std::string_view(setting) == "0") return;
  const auto address = reinterpret_cast<Index>(problem.operands[operand].data);
  const Index begin = round_up(address, kHugePage);
  const Index end = (address + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace bn::cpu
