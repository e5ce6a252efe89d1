// Runs a CUDA grid on the calling thread, with one fiber for each CUDA thread.
//
// The order is seeded and hostile: whoever passes a barrier runs as far ahead of the others as the
// kernel allows. Shared memory has its exact size and starts as NaN. A fault ends the process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace simulator {

struct Grid {
  unsigned blocks, threads;
  size_t shared_bytes;
  bool cooperative;  // all blocks are alive at once; otherwise they run one by one
};

void seed_schedule(uint64_t seed);
// Returns the number of grid barriers that it passed.
int run_grid(const Grid& grid, const std::function<void()>& kernel);
[[noreturn]] void fail(const char* fault);

// What a kernel sees. `site` tells apart the places in the source where threads may meet.
struct Position {
  unsigned thread, block, threads, blocks;
  char* shared_memory;
};
Position position();
bool meet_block(int site, bool vote);  // returns whether any thread voted true
void meet_grid(int site);
uint64_t swap_in_warp(int site, uint64_t value, int lane_mask);

}  // namespace simulator
