// Runs a problem on the CPU.
#pragma once

#include <string>
#include <vector>

#include "cpu/plan.h"

namespace bn::cpu {

// The thread pool to run on, with the signatures of torch's stable C interface.
struct ThreadPool {
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain_size,
                          void (*body)(int64_t begin, int64_t end, void* context), void* context);
  int32_t (*get_num_threads)(uint32_t* count);
};

// Those that this processor can run, best first.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void use_instruction_set(const std::string& name);

Plan plan_for(const Problem& problem, int max_threads);
void run(Problem problem, const ThreadPool& pool);
void run_epilogue(const Problem& problem, const ThreadPool& pool);

}  // namespace bn::cpu
