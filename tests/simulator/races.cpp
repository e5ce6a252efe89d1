// Small grids of the real kernels in each mode, for ThreadSanitizer to watch.
#include <cmath>
#include <cstdio>
#include <list>
#include <vector>

#include "card.h"
#include "cuda/device.h"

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
                              [&](Index size) { return workspace.emplace_back(size).data(); },
                              [] { return true; }};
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

int main() {
  constexpr Shape kShapes[] = {{9, 40, 1, 1},   {3000, 3, 1, 1}, {300, 72, 1, 1}, {61, 5, 3, 1},
                               {3, 9, 67, 1},   {4, 1, 2000, 1}, {90, 12, 1, 3},  {6, 2, 701, 2},
                               {9001, 3, 1, 1}, {5, 4, 37, 1}};
  for (const auto mishap : {simulator::Mishap::kNone, simulator::Mishap::kCooperationRefused}) {
    for (const char* card : {"tiny", "many"}) {
      simulator::pose_as(card, mishap);
      cuda::forget_probes();
      for (const Shape shape : kShapes) {
        if (!train_one_step(shape, false) || !train_one_step(shape, true)) return 1;
      }
    }
  }
  puts("no races");
}
