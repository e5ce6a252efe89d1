#include "cpu/run.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "core/epilogue.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"

namespace bn::cpu {
namespace {

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  // A virtual machine may hide any one of these. Clang cannot ask for F16C by name.
  unsigned unused = 0, features = 0;
  __get_cpuid(1, &unused, &unused, &features, &unused);
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi2") && (features & bit_F16C);
  if (has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq")) {
    found.push_back(&avx512::kKernels);
  }
  if (has_avx2) found.push_back(&avx2::kKernels);
#endif
  found.push_back(&portable::kKernels);
  return found;
}

std::atomic<const Kernels*> chosen_kernels{runnable_kernels().front()};

int max_threads(const ThreadPool& pool) {
  uint32_t count = 1;
  pool.get_num_threads(&count);
  return int(count);
}

// Calls body(range) with each thread's share of the tasks.
template <class Body>
void divide(const ThreadPool& pool, Index tasks, Index threads, Body body) {
  threads = std::min(threads, tasks);
  if (threads <= 1) return body(Range{0, tasks});
  auto run_shares = [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) body(share(tasks, threads, part));
  };
  const auto trampoline = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<decltype(run_shares)*>(context))(begin, end);
  };
  if (pool.parallel_for(0, threads, 1, trampoline, &run_shares) != 0) {
    throw std::runtime_error("bn_ext: a CPU thread failed");
  }
}

// The same for a step that reads `depth` table entries for each channel of each group.
template <class Body>
void divide_channels(const ThreadPool& pool, const Problem& problem, Index depth, Body body) {
  // This many entries take about as long as waking a thread.
  constexpr Index kThreadEntries = 4096;
  // Fewer channels than this would leave vectors and cache lines half empty.
  constexpr Index kFewestChannels = 16;
  Index threads = std::min(problem.channels * problem.groups * depth / kThreadEntries,
                           problem.channels / kFewestChannels);
  if (threads > 1) threads = std::min<Index>(threads, max_threads(pool));
  divide(pool, problem.channels, threads, body);
}

// Too large for the stack of a small thread, and too slow to allocate for each call.
void* thread_scratch(size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * sizeof(Line) < bytes) lines.resize(ceil_div(bytes, sizeof(Line)));
  return lines.data();
}

std::vector<char> mask_from_lengths(const Problem& problem) {
  std::vector<char> mask(problem.samples * problem.length + 1);
  for (Index sample = 0; sample < problem.samples; ++sample) {
    const auto valid = read_element<int64_t>(problem.lengths.data, sample * problem.lengths.stride);
    std::fill_n(&mask[sample * problem.length], std::clamp<Index>(valid, 0, problem.length), 1);
  }
  return mask;
}

// Dropout's choice for each element, or null without dropout. It lasts for one call, so that the
// two passes of backward share it.
std::unique_ptr<char[]> draw_kept_bits(const Kernels& kernels, const Problem& problem,
                                       const ThreadPool& pool, int threads) {
  if (!problem.dropout.key) return nullptr;
  const Index lines = ceil_div(problem.elements(), 8 * kLineBytes);
  std::unique_ptr<char[]> bits(new char[lines * kLineBytes + kBitsSlackBytes]);
  divide(pool, lines, threads,
         [&](Range own) { kernels.draw_kept_bits(problem.dropout, own, bits.get()); });
  return bits;
}

Plan plan_with(const Kernels& kernels, const Problem& problem, int threads) {
  const int lanes = kernels.vector_bytes / size_of(problem.dtype);
  return make_plan(problem, lanes, threads, last_level_cache_bytes());
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : runnable_kernels()) names.push_back(kernels->name);
  return names;
}

std::string instruction_set() { return chosen_kernels.load()->name; }

void use_instruction_set(const std::string& name) {
  std::string choices;
  for (const Kernels* kernels : runnable_kernels()) {
    if (name == kernels->name) return chosen_kernels.store(kernels);
    choices += std::string(choices.empty() ? "" : ", ") + kernels->name;
  }
  throw std::invalid_argument("'" + name + "' is not among this processor's: " + choices);
}

Plan plan_for(const Problem& problem, int max_threads) {
  return plan_with(*chosen_kernels, problem, max_threads);
}

void run(Problem problem, const ThreadPool& pool) {
  std::vector<char> mask;
  if (problem.lengths.data) {
    mask = mask_from_lengths(problem);
    problem.operands[kMask] = {mask.data(), problem.length, 0, 1};
  }
  std::unique_ptr<double[]> gradient_sums, partials;
  if (problem.backward && problem.reduces() && !problem.gradient_sums) {
    gradient_sums.reset(problem.gradient_sums = new double[problem.groups * 2 * problem.channels]);
  }
  const Kernels& kernels = *chosen_kernels;
  const Plan plan = plan_with(kernels, problem, max_threads(pool));
  const Index strips = problem.groups * plan.strips;
  if (!plan.whole_strips && problem.reduces()) {
    partials.reset(new double[problem.groups * plan.slabs * 3 * problem.channels]);
  }
  prefer_huge_pages(problem, kOutput);
  prefer_huge_pages(problem, kGradResidual);

  const bool has_epilogue = problem.has_epilogue();
  const auto kept_bits = draw_kept_bits(kernels, problem, pool, plan.threads);
  const Job job{problem, plan, partials.get(), kept_bits.get()};
  const auto run_phase = [&](auto phase, Index tasks) {
    divide(pool, tasks, plan.threads,
           [&](Range own) { phase(job, own, thread_scratch(kernels.scratch_bytes)); });
  };
  if (plan.whole_strips) {
    run_phase(kernels.run_whole_strips, strips);
  } else {
    if (problem.reduces()) {
      run_phase(kernels.reduce_slabs, strips * plan.slabs);
      divide_channels(pool, problem, plan.slabs, [&](Range own) { kernels.merge_slabs(job, own); });
      problem.source = Source::kStored;
    }
    if (problem.applies()) run_phase(kernels.apply_slabs, strips * plan.slabs);
  }
  if (has_epilogue) run_epilogue(problem, pool);
}

void run_epilogue(const Problem& problem, const ThreadPool& pool) {
  const Kernels& kernels = *chosen_kernels;
  // Several Python threads may train one layer, and none of their updates may be lost.
  static std::mutex updating;
  std::unique_lock lock(updating, std::defer_lock);
  if (problem.running.update) lock.lock();
  int64_t counter = 0;
  divide_channels(pool, problem, 1, [&](Range channels) {
    const int64_t after = kernels.run_epilogue(problem, channels);
    if (channels.begin == 0) counter = after;
  });
  write_counter(problem.running, counter);
}

}  // namespace bn::cpu
