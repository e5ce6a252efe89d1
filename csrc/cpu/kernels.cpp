// One thread's share of a call. This file is compiled once for each instruction set.
#include "cpu/kernels.h"

#include <new>

#include "core/epilogue.h"
#include "cpu/strip_task.h"

#define BN_QUOTE(name) #name
#define BN_NAME(name) BN_QUOTE(name)

namespace bn::cpu::BN_ISA {
namespace {

// Calls body(compute type, whether backward).
template <class Body>
auto with_pass(const Problem& problem, Body body) {
  const auto in_direction = [&](auto type) {
    return problem.backward ? body(type, std::true_type{}) : body(type, std::false_type{});
  };
  return problem.dtype == Dtype::kFloat64 ? in_direction(double{}) : in_direction(float{});
}

template <class Body>
void with_task(const Job& job, void* scratch, Body body) {
  with_pass(job.problem, [&](auto type, auto backward) {
    body(*new (scratch) StripTask<decltype(type), decltype(backward)::value>(job));
  });
}

// Calls body(task, slabs) for each strip that `slabs` reaches into.
template <class Body>
void for_each_strip(const Job& job, Range slabs, void* scratch, Body body) {
  with_task(job, scratch, [&](auto& task) {
    const Index strips = job.problem.groups * job.plan.strips;
    for (Index strip = 0; strip < strips; ++strip) {
      const Range own{ceil_div(slabs.begin - strip, strips), ceil_div(slabs.end - strip, strips)};
      if (own.size() == 0) continue;
      task.begin(strip);
      body(task, own);
    }
  });
}

void run_whole_strips(const Job& job, Range strips, void* scratch) {
  with_task(job, scratch, [&](auto& task) {
    for (Index strip = strips.begin; strip < strips.end; ++strip) {
      task.begin(strip);
      if (job.problem.reduces()) task.reduce_strip();
      task.compute_coefficients(true);
      task.apply({0, job.plan.slabs});
    }
  });
}

void reduce_slabs(const Job& job, Range slabs, void* scratch) {
  for_each_strip(job, slabs, scratch, [&](auto& task, Range own) {
    for (Index slab = own.begin; slab < own.end; ++slab) task.reduce_slab_into(slab, job.partials);
  });
}

void apply_slabs(const Job& job, Range slabs, void* scratch) {
  for_each_strip(job, slabs, scratch, [&](auto& task, Range own) {
    task.compute_coefficients(own.begin == 0);
    task.apply(own);
  });
}

// The steps on channels alone take this many at a time, on the stack.
constexpr int kBlock = 128;

template <class Body>
void for_each_block(Range channels, Body body) {
  for (Index first = channels.begin; first < channels.end; first += kBlock) {
    body(Strip{0, first, int(smaller<Index>(kBlock, channels.end - first))});
  }
}

void merge_slabs(const Job& job, Range channels) {
  const Problem& problem = job.problem;
  const Index slabs = job.plan.slabs;
  with_pass(problem, [&](auto, auto backward) {
    for_each_block(channels, [&](Strip strip) {
      for (; strip.group < problem.groups; ++strip.group) {
        Totals<kBlock> totals, more;
        for (Index slab = 0; slab < slabs; ++slab) {
          const Strip partial{strip.group * slabs + slab, strip.first, strip.size};
          read_table<3>(job.partials, problem.channels, partial, slab == 0 ? totals : more);
          if (slab > 0) merge_into<backward>(totals, more, strip.size);
        }
        record_totals<backward>(problem, strip, true, totals);
      }
    });
  });
}

BN_FLATTEN int64_t run_epilogue(const Problem& problem, Range channels) {
  return with_pass(problem, [&](auto type, auto backward) {
    const int64_t before = read_counter(problem.running);
    int64_t after = before;
    for_each_block(channels, [&](Strip strip) {
      after = strip_epilogue<decltype(type), backward, kBlock>(problem, strip, before);
    });
    return after;
  });
}

}  // namespace

const Kernels kKernels{BN_NAME(BN_ISA),  kVectorBytes, sizeof(StripTask<double, true>),
                       run_whole_strips, reduce_slabs, apply_slabs,
                       merge_slabs,      run_epilogue, draw_kept_bits};

}  // namespace bn::cpu::BN_ISA
