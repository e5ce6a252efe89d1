// One thread's share of a call. This file is compiled once for each instruction set.
#include "cpu/kernels.h"

#include <new>

#include "core/conclude.h"
#include "cpu/worker.h"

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
void with_worker(const Job& job, void* scratch, Body body) {
  with_pass(job.problem, [&](auto type, auto backward) {
    body(*new (scratch) Worker<decltype(type), decltype(backward)::value>(job.problem, job.plan));
  });
}

// Calls body(worker, slabs) for each strip that `slabs` reaches into.
template <class Body>
void for_each_strip(const Job& job, Range slabs, void* scratch, Body body) {
  with_worker(job, scratch, [&](auto& worker) {
    const Index strips = job.problem.groups * job.plan.strips;
    for (Index strip = 0; strip < strips; ++strip) {
      const Range own{ceil_div(slabs.begin - strip, strips), ceil_div(slabs.end - strip, strips)};
      if (own.size() == 0) continue;
      worker.begin(strip);
      body(worker, own);
    }
  });
}

void finish_strips(const Job& job, Range strips, void* scratch) {
  with_worker(job, scratch, [&](auto& worker) {
    for (Index strip = strips.begin; strip < strips.end; ++strip) {
      worker.begin(strip);
      if (job.problem.reduces()) worker.reduce_strip();
      worker.finalize(true);
      worker.apply({0, job.plan.slabs});
    }
  });
}

void reduce_slabs(const Job& job, Range slabs, void* scratch) {
  for_each_strip(job, slabs, scratch, [&](auto& worker, Range own) {
    for (Index slab = own.begin; slab < own.end; ++slab)
      worker.reduce_slab_into(slab, job.partials);
  });
}

void apply_slabs(const Job& job, Range slabs, void* scratch) {
  for_each_strip(job, slabs, scratch, [&](auto& worker, Range own) {
    worker.finalize(own.begin == 0);
    worker.apply(own);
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

int64_t conclude(const Problem& problem, Range channels) {
  return with_pass(problem, [&](auto type, auto backward) {
    const int64_t before = read_counter(problem.running);
    int64_t after = before;
    for_each_block(channels, [&](Strip strip) {
      after = conclude_strip<decltype(type), backward, kBlock>(problem, strip, before);
    });
    return after;
  });
}

}  // namespace

const Kernels kKernels{BN_NAME(BN_ISA), kVectorBytes, sizeof(Worker<double, true>),
                       finish_strips,   reduce_slabs, apply_slabs,
                       merge_slabs,     conclude};

}  // namespace bn::cpu::BN_ISA
