// Small grids of the real kernels in each kind of launch, for ThreadSanitizer to watch. An argument
// names an ordering for the atomics to ignore, and must then make it report a race.
#include <cmath>
#include <cstdio>
#include <list>
#include <map>
#include <string>
#include <vector>

#include "card.h"
#include "cuda/device.h"
#include "cuda/launch.h"

namespace {

using namespace bn;

struct Shape {
  Index samples, channels, length, groups;
};

template <class T>
char* bytes(std::vector<T>& values) {
  return reinterpret_cast<char*>(values.data());
}

// Returns whether the step gave numbers.
bool train_one_step(Shape shape, bool extras) {
  const Index count = shape.samples * shape.channels * shape.length;
  std::vector<float> input(count), output(count, NAN), grad_input(count, NAN);
  // Far from zero, so that the tiles are summed again about a better center.
  for (Index i = 0; i < count; ++i) input[i] = 50 + std::sin(float(i));
  std::vector<float> mean(shape.channels), variance(shape.channels, 1), grad_weight(shape.channels);
  std::vector<double> statistics(shape.groups * 3 * shape.channels);
  std::list<std::vector<double>> workspace;
  const cuda::Context context{0, nullptr,
                              [&](Index size) { return workspace.emplace_back(size, NAN).data(); }};
  const auto view = [&](std::vector<float>& values) {
    return View{bytes(values), shape.channels * shape.length, shape.length, 1};
  };

  Problem problem{};
  problem.samples = shape.samples;
  problem.channels = shape.channels;
  problem.length = shape.length;
  problem.groups = shape.groups;
  problem.group_samples = ceil_div(shape.samples, shape.groups);
  problem.dtype = problem.parameter_dtype = Dtype::kFloat32;
  problem.eps = 1e-5;
  problem.activation = extras ? Activation::kSilu : Activation::kNone;
  problem.statistics = statistics.data();
  problem.operands[kInput] = view(input);
  Problem backward = problem;

  int64_t counter = 0;
  problem.operands[kOutput] = view(output);
  problem.running.mean = {bytes(mean), 1};
  problem.running.variance = {bytes(variance), 1};
  problem.running.dtype = Dtype::kFloat32;
  problem.running.counter = &counter;
  problem.running.momentum = 0.1;
  problem.running.cumulative = extras;
  problem.running.update = true;
  cuda::run(problem, context);

  backward.backward = true;
  backward.operands[kGradOutput] = view(output);
  backward.operands[kOutput] = view(grad_input);
  backward.grad_weight = {bytes(grad_weight), 1};
  cuda::run(backward, context);
  return counter == shape.groups && std::isfinite(grad_input.back() + grad_weight.back());
}

}  // namespace

int main(int count, char** arguments) {
  const std::map<std::string, int> orderings{
      {"acquire", __ATOMIC_ACQUIRE}, {"release", __ATOMIC_RELEASE}, {"acq_rel", __ATOMIC_ACQ_REL}};
  bool had_bundles = false, had_waves = false;
  simulator::launch_observer = [&](const void* argument, simulator::Outcome) {
    const cuda::Plan& plan = static_cast<const cuda::Launch*>(argument)->plan;
    had_bundles |= plan.bundles > 0;
    had_waves |= plan.uses_tickets && plan.wave_strips < plan.all_strips;
  };
  constexpr Shape kShapes[] = {{3000, 3, 1, 1},  {9, 40, 1, 1},   {300, 72, 1, 1}, {61, 5, 3, 1},
                               {3, 9, 67, 1},    {4, 1, 2000, 1}, {90, 12, 1, 3},  {6, 2, 701, 2},
                               {18001, 3, 1, 1}, {5, 4, 37, 1},   {6000, 3, 1, 2}};
  for (const auto order : {simulator::Order::kRandom, simulator::Order::kNewestFirst}) {
    for (const char* card : {"tiny", "many"}) {
      simulator::pose_as(card);
      cuda::forget_probes();
      // Every block has fibers of its own. Passing them on would order the blocks.
      simulator::schedule = {~0u, order, count > 1 ? orderings.at(arguments[1]) : -1};
      for (const Shape shape : kShapes) {
        if (!train_one_step(shape, false) || !train_one_step(shape, true)) return 1;
      }
    }
  }
  puts(had_bundles && had_waves ? "no races" : "the shapes miss a kind of launch");
  return !(had_bundles && had_waves);
}
