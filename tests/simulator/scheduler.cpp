// This file is never instrumented: to the sanitizers, fibers share only what the kernel shares.
#include "scheduler.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <vector>

#include "fiber.h"

namespace simulator {
namespace {

constexpr unsigned kWarpThreads = 32;

struct Thread;

// Consecutive meetings use alternate slots, since a fast thread may be one meeting ahead.
struct Barrier {
  unsigned size = 0, arrived = 0;
  int site = 0, slot = 0;
  Thread* waiting = nullptr;
  bool votes[2] = {};
  uint64_t clocks[2] = {};
};

struct Warp {
  Barrier barrier;
  uint64_t values[2][kWarpThreads];
};

struct Block {
  Barrier barrier;
  Warp warps[1024 / kWarpThreads];
  char* shared_memory;
};

void run_kernels();

struct Thread {
  Fiber fiber{run_kernels};
  Position position;
  Block* block;
  Thread* next_waiting;
};

// The blocks that are alive together.
struct Wave {
  const std::function<void()>& kernel;
  bool cooperative;
  Fiber host{};
  Barrier grid{};
  std::vector<Thread*> ready{};
  size_t finished = 0;
  uint64_t start_clock = 0, end_clock = 0;
};

std::minstd_rand chance;
std::deque<Thread> pool;
Wave* wave;
Thread* current;
int grid_barriers;

// The ready list is a stack, which is what lets a released warp or block run ahead.
void make_ready(Thread* list) {
  const size_t before = wave->ready.size();
  for (; list; list = list->next_waiting) wave->ready.push_back(list);
  std::shuffle(wave->ready.begin() + before, wave->ready.end(), chance);
}

void run_kernels() {
  for (;;) {
    acquire(&wave->start_clock);
    wave->kernel();
    release(&wave->end_clock);
    ++wave->finished;
    current->fiber.switch_to(wave->host);
  }
}

bool meet(Barrier& barrier, int site, bool vote, bool orders_memory) {
  const int slot = barrier.slot;
  if (barrier.arrived++ == 0) {
    barrier.site = site;
    barrier.votes[slot] = false;
  }
  if (barrier.site != site) fail("threads met at different barriers");
  barrier.votes[slot] |= vote;
  if (orders_memory) release(&barrier.clocks[slot]);
  current->next_waiting = barrier.waiting;
  barrier.waiting = current;
  if (barrier.arrived == barrier.size) {
    make_ready(barrier.waiting);
    barrier.waiting = nullptr;
    barrier.arrived = 0;
    barrier.slot ^= 1;
  }
  current->fiber.switch_to(wave->host);
  if (orders_memory) acquire(&barrier.clocks[slot]);
  return barrier.votes[slot];
}

void run_wave(const Grid& grid, const unsigned* numbers, unsigned count,
              const std::function<void()>& kernel) {
  Wave state{kernel, grid.cooperative};
  wave = &state;
  state.grid.size = count * grid.threads;
  state.ready.reserve(state.grid.size);
  while (pool.size() < state.grid.size) pool.emplace_back();
  std::vector<Block> blocks(count);
  for (unsigned index = 0; index < count; ++index) {
    Block& block = blocks[index];
    block.barrier.size = grid.threads;
    block.shared_memory = static_cast<char*>(malloc(grid.shared_bytes));
    memset(block.shared_memory, 0xff, grid.shared_bytes);
    Thread* list = nullptr;
    for (unsigned number = 0; number < grid.threads; ++number) {
      Thread& thread = pool[index * grid.threads + number];
      thread.position = {number, numbers[index], grid.threads, grid.blocks, block.shared_memory};
      thread.block = &block;
      thread.next_waiting = list;
      list = &thread;
      ++block.warps[number / kWarpThreads].barrier.size;
    }
    make_ready(list);
  }
  release(&state.start_clock);
  while (!state.ready.empty()) {
    current = state.ready.back();
    state.ready.pop_back();
    state.host.switch_to(current->fiber);
  }
  if (state.finished != state.grid.size) fail("deadlock: some threads never reached a barrier");
  acquire(&state.end_clock);
  for (Block& block : blocks) free(block.shared_memory);
  wave = nullptr;
}

}  // namespace

void seed_schedule(uint64_t seed) { chance.seed(seed); }

int run_grid(const Grid& grid, const std::function<void()>& kernel) {
  grid_barriers = 0;
  std::vector<unsigned> numbers(grid.blocks);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::shuffle(numbers.begin(), numbers.end(), chance);
  const unsigned together = grid.cooperative ? grid.blocks : 1;
  for (unsigned first = 0; first < grid.blocks; first += together) {
    run_wave(grid, &numbers[first], together, kernel);
  }
  return grid_barriers;
}

void fail(const char* fault) {
  fprintf(stderr, "simulator: %s\n", fault);
  abort();
}

Position position() { return current->position; }

bool meet_block(int site, bool vote) { return meet(current->block->barrier, site, vote, true); }

void meet_grid(int site) {
  if (!wave->cooperative) fail("a grid barrier in a launch that is not cooperative");
  grid_barriers += wave->grid.arrived == 0;
  meet(wave->grid, site, false, true);
}

uint64_t swap_in_warp(int site, uint64_t value, int lane_mask) {
  const unsigned lane = current->position.thread % kWarpThreads;
  Warp& warp = current->block->warps[current->position.thread / kWarpThreads];
  if (warp.barrier.size != kWarpThreads || unsigned(lane_mask) >= kWarpThreads) {
    fail("a shuffle reaches outside a full warp");
  }
  uint64_t* values = warp.values[warp.barrier.slot];
  values[lane] = value;
  meet(warp.barrier, site, false, false);
  return values[lane ^ lane_mask];
}

}  // namespace simulator
