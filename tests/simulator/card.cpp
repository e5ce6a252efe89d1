#include "card.h"

#include <cuda_runtime.h>

#include <algorithm>
#include <map>
#include <stdexcept>

namespace simulator {
namespace {

// The tiny card lets a few hundred elements reach what takes millions on a real one.
constexpr Card kCards[] = {{"tiny", 3, 64, 128, 9 << 10, 10 << 10, 1 << 10},
                           {"t4", 40, 1024, 1024, 64 << 10, 64 << 10, 0},
                           {"h100", 132, 1024, 2048, 227 << 10, 228 << 10, 1 << 10}};
constexpr int kDefaultSharedBytes = 48 << 10;
// The registers of a multiprocessor, at the 128 a thread that the kernels may use.
constexpr int kRegisterThreads = 65536 / 128;

Card card = kCards[0];
Mishap mishap = Mishap::kNone;
std::map<const void*, int> opted_in;

int resident_blocks(int threads, int shared_bytes) {
  const int by_threads = std::min(card.multiprocessor_threads, kRegisterThreads) / threads;
  const int by_memory =
      card.multiprocessor_shared_bytes / std::max(shared_bytes + card.reserved_shared_bytes, 1);
  return card.multiprocessors * std::min(by_threads, by_memory);
}

}  // namespace

void pose_as(const std::string& name, Mishap next_mishap) {
  const Card* found = std::find_if(std::begin(kCards), std::end(kCards),
                                   [&](const Card& each) { return name == each.name; });
  if (found == std::end(kCards)) throw std::invalid_argument("no card is called " + name);
  card = *found;
  mishap = next_mishap;
  opted_in.clear();
}

cudaError_t opt_in(const void* kernel, int shared_bytes) {
  if (shared_bytes > card.block_shared_bytes) return cudaErrorInvalidValue;
  opted_in[kernel] = shared_bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, const void* argument,
                   const std::function<void()>& body) {
  const Grid grid{config.gridDim.x, config.blockDim.x, config.dynamicSmemBytes,
                  config.numAttrs > 0 && config.attrs[0].val.cooperative};
  if (mishap == Mishap::kLaunchFails) return cudaErrorLaunchFailure;
  if (grid.blocks < 1 || int(grid.blocks) < 0 || grid.threads < 1 ||
      grid.threads > unsigned(card.block_threads)) {
    return cudaErrorInvalidConfiguration;
  }
  const int allowed = opted_in.count(kernel) ? opted_in[kernel] : kDefaultSharedBytes;
  if (grid.shared_bytes > size_t(std::min(allowed, card.block_shared_bytes))) {
    return cudaErrorInvalidValue;
  }
  if (grid.cooperative) {
    if (mishap == Mishap::kCooperationUnsupported) fail("this card has no cooperative launch");
    if (mishap == Mishap::kCooperationRefused) return cudaErrorCooperativeLaunchTooLarge;
    // A real card would only refuse, but the fallback would then hide a fault of the planner.
    if (int(grid.blocks) > resident_blocks(grid.threads, grid.shared_bytes)) {
      fail("a cooperative grid does not fit the card");
    }
  }
  if (launch_observer) launch_observer(argument);
  run_grid(grid, body);
  return cudaSuccess;
}

}  // namespace simulator

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  using namespace simulator;
  const int values[] = {card.multiprocessors, card.block_threads, card.block_shared_bytes,
                        card.multiprocessor_shared_bytes,
                        mishap != Mishap::kCooperationUnsupported};
  *value = values[which];
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  constexpr const char* kMessages[] = {"no error",
                                       "invalid argument",
                                       "invalid configuration argument",
                                       "unspecified launch failure",
                                       "too many blocks in cooperative launch",
                                       "operation not supported"};
  return kMessages[error];
}
