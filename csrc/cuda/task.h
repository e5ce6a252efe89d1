// What each block of a launch does, and in which order the work is handed out.
//
// Where blocks share a strip, one task reduces each slab and a later one applies it. An applying
// task must wait for all the reducing tasks of its strip, so a block takes its task by ticket when
// it starts. Lower tickets then belong to blocks that are running or done, and a block waits for no
// others. The launch therefore finishes on any share of the card, beside any other kernel.
#pragma once

#include "cuda/plan.h"

namespace bn::cuda {

struct Task {
  Strip strip;
  int strip_number;  // among the strips of all groups
  int slab;
  int first_step, end_step;
  bool reduces, applies;
};

BN_INLINE Task task_of(const Problem& problem, const Plan& plan, unsigned number) {
  Task task{};
  if (plan.uses_tickets) {
    // Wave by wave: all its slabs are reduced, and then applied in the same order.
    const unsigned wave_slabs = plan.wave_strips * plan.slabs;
    const unsigned wave = number / (2 * wave_slabs), first = wave * wave_slabs;
    const unsigned size = smaller(wave_slabs, plan.all_slabs() - first);
    const unsigned place = number - 2 * first;
    task.reduces = place < size;
    task.applies = !task.reduces;
    const unsigned slab = first + place - (task.applies ? size : 0);
    task.strip_number = int(slab / plan.slabs);
    task.slab = int(slab % plan.slabs);
  } else {
    // Neighbouring blocks take neighbouring strips, and so read neighbouring memory.
    task.reduces = problem.reduces();
    task.applies = problem.applies();
    task.strip_number = int(number % plan.all_strips);
    task.slab = int(number / plan.all_strips);
  }
  const Index first = Index{unsigned(task.strip_number) % plan.strips} * plan.strip_channels;
  task.strip = {unsigned(task.strip_number) / plan.strips, first,
                int(smaller<Index>(plan.strip_channels, problem.channels - first))};
  task.first_step = task.slab * plan.slab_steps + smaller(task.slab, plan.longer_slabs);
  task.end_step = task.first_step + plan.slab_steps + (task.slab < plan.longer_slabs);
  return task;
}

}  // namespace bn::cuda
