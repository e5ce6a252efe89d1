// What each instruction set's build of the kernels offers.
#pragma once

#include "cpu/plan.h"

namespace bn::cpu {

// Bits are read eight bytes at a time, so their buffers need this much room after the last.
constexpr int kBitsSlackBytes = 8;

// What the threads of one call share.
struct Job {
  const Problem& problem;
  const Plan& plan;
  double* partials;       // (groups * slabs, 3, channels), when threads share strips
  const char* kept_bits;  // with dropout, a bit for each element: see kept_bits.h
};

struct Kernels {
  const char* name;
  int vector_bytes;
  size_t scratch_bytes;  // what a thread's `scratch` must hold, aligned to 64 bytes
  // Strips are numbered through all groups, and slabs first by their place in the strip.
  void (*run_whole_strips)(const Job&, Range strips, void* scratch);
  void (*reduce_slabs)(const Job&, Range slabs, void* scratch);
  void (*apply_slabs)(const Job&, Range slabs, void* scratch);
  // Leaves the totals where Source::kStored finds them.
  void (*merge_slabs)(const Job&, Range channels);
  // Returns the counter's new value.
  int64_t (*run_epilogue)(const Problem&, Range channels);
  // Fills these cache lines of a Job's `kept_bits`.
  void (*draw_kept_bits)(const Dropout&, Range lines, char* bits);
};

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace bn::cpu
