// This file is never instrumented: to the sanitizers, fibers share only what the kernel shares.
#include "scheduler.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <utility>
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
  // A stack, which is what lets a released warp or block run ahead.
  Thread* ready;
  Thread* sleeping;
  unsigned unfinished;
  uint64_t birth;  // 0 until its first step
  uint64_t start_clock, end_clock;
};

void run_kernels();

struct Thread {
  Fiber fiber{run_kernels};
  Position position;
  Block* block;
  Thread* next_waiting;
};

std::minstd_rand chance;
std::deque<Thread> pool;
const std::function<void()>* kernel;
Fiber* host;
Thread* current;
bool gave_way, has_written;
int announcements;

void push(Thread*& list, Thread* thread) {
  thread->next_waiting = list;
  list = thread;
}

Thread* pop(Thread*& list) { return std::exchange(list, list->next_waiting); }

void make_ready(Block& block, Thread* list) {
  Thread* threads[1024];
  int count = 0;
  while (list) threads[count++] = pop(list);
  std::shuffle(threads, threads + count, chance);
  while (count) push(block.ready, threads[--count]);
}

void run_kernels() {
  for (;;) {
    acquire(&current->block->start_clock);
    (*kernel)();
    release(&current->block->end_clock);
    --current->block->unfinished;
    current->fiber.switch_to(*host);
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
  push(barrier.waiting, current);
  if (barrier.arrived == barrier.size) {
    make_ready(*current->block, barrier.waiting);
    barrier.waiting = nullptr;
    barrier.arrived = 0;
    barrier.slot ^= 1;
  }
  current->fiber.switch_to(*host);
  if (orders_memory) acquire(&barrier.clocks[slot]);
  return barrier.votes[slot];
}

// Puts block `number` in the place of one that has ended, on the threads from `first_thread` on.
void admit(Block& block, const Grid& grid, unsigned number, size_t first_thread) {
  block = {};
  block.barrier.size = block.unfinished = grid.threads;
  block.shared_memory = static_cast<char*>(malloc(grid.shared_bytes));
  memset(block.shared_memory, 0xff, grid.shared_bytes);
  Thread* list = nullptr;
  for (unsigned index = 0; index < grid.threads; ++index) {
    Thread& thread = pool[first_thread + index];
    thread.position = {index, number, grid.threads, grid.blocks, block.shared_memory};
    thread.block = &block;
    push(list, &thread);
    ++block.warps[index / kWarpThreads].barrier.size;
  }
  make_ready(block, list);
  release(&block.start_clock);
}

// Null if no block can run. One that has yet to take a step counts as the newest.
Block* choose(std::vector<Block>& blocks) {
  Block* chosen = nullptr;
  uint64_t best = 0;
  for (Block& block : blocks) {
    if (!block.ready) continue;
    const uint64_t youth = block.birth - 1;
    const uint64_t rank = schedule.order == Order::kRandom        ? chance()
                          : schedule.order == Order::kNewestFirst ? youth
                                                                  : ~youth;
    if (!chosen || rank > best) chosen = &block, best = rank;
  }
  return chosen;
}

}  // namespace

void seed_schedule(uint64_t seed) { chance.seed(seed); }

int run_grid(const Grid& grid, const std::function<void()>& body) {
  Fiber caller;
  host = &caller;
  kernel = &body;
  announcements = 0;
  std::vector<unsigned> numbers(grid.blocks);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::shuffle(numbers.begin(), numbers.end(), chance);
  std::vector<Block> blocks(std::min(grid.blocks, schedule.resident_blocks));
  while (pool.size() < blocks.size() * grid.threads) pool.emplace_back();
  unsigned admitted = 0, finished = 0;
  const auto admit_next = [&](Block& place) {
    admit(place, grid, numbers[admitted++], (&place - blocks.data()) * grid.threads);
  };
  std::for_each(blocks.begin(), blocks.end(), admit_next);

  for (uint64_t births = 0; Block* block = choose(blocks);) {
    if (!block->birth) block->birth = ++births;
    for (gave_way = has_written = false; block->ready && !gave_way;) {
      current = pop(block->ready);
      caller.switch_to(current->fiber);
    }
    for (Block& each : blocks) {
      while (has_written && each.sleeping) push(each.ready, pop(each.sleeping));
    }
    if (block->unfinished) continue;
    acquire(&block->end_clock);
    free(block->shared_memory);
    ++finished;
    if (admitted < grid.blocks) admit_next(*block);
  }
  if (finished != grid.blocks) fail("deadlock: some threads wait for what will never happen");
  return announcements;
}

void fail(const char* fault) {
  fprintf(stderr, "simulator: %s\n", fault);
  abort();
}

Position position() { return current->position; }

bool meet_block(int site, bool vote) { return meet(current->block->barrier, site, vote, true); }

void give_way() {
  push(current->block->ready, current);
  gave_way = true;
  current->fiber.switch_to(*host);
}

int ordering(int asked) { return asked == schedule.ignored_ordering ? __ATOMIC_RELAXED : asked; }

void note_write(bool announces) {
  has_written = true;
  announcements += announces;
}

// Polling again any sooner would find the same, and would hide a deadlock.
void sleep_until_a_write() {
  push(current->block->sleeping, current);
  current->fiber.switch_to(*host);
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
