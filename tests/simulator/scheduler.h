// Runs a CUDA grid on the calling thread, with one fiber for each CUDA thread.
//
// The order is seeded and hostile: whoever passes a barrier runs as far ahead of the others as the
// kernel allows, blocks start in a shuffled order, and they take turns at every atomic operation.
// Shared memory has its exact size and starts as NaN. A fault ends the process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace simulator {

struct Grid {
  unsigned blocks, threads;
  size_t shared_bytes;
};

// Which block runs next, by when it took its first step.
enum class Order { kRandom, kNewestFirst, kOldestFirst };

struct Schedule {
  unsigned resident_blocks = 5;  // the next block starts only when one of these has ended
  Order order = Order::kRandom;
  int ignored_ordering = -1;  // a planted fault: atomics that ask for this one are relaxed
};
inline Schedule schedule;

void seed_schedule(uint64_t seed);
// Returns how many atomic writes asked for release ordering alone, as an announcement does.
int run_grid(const Grid& grid, const std::function<void()>& kernel);
[[noreturn]] void fail(const char* fault);

// What a kernel sees. `site` tells apart the places in the source where threads may meet.
struct Position {
  unsigned thread, block, threads, blocks;
  char* shared_memory;
};
Position position();
bool meet_block(int site, bool vote);  // returns whether any thread voted true
uint64_t swap_in_warp(int site, uint64_t value, int lane_mask);
void give_way();  // to another block, if the order says so
int ordering(int asked);
void note_write(bool announces);
void sleep_until_a_write();

}  // namespace simulator
