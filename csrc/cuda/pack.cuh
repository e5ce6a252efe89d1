// Sixteen bytes of an operand, and how they move between memory and registers.
#pragma once

#include <cuda_runtime.h>

#include "core/channels.h"
#include "cuda/plan.h"

#define BN_DEVICE __device__ __forceinline__

namespace bn::cuda {

// The thread's number, hidden from the optimizer. It would otherwise work out all that follows from
// it ahead of the loops, and run out of registers to keep that in.
BN_DEVICE int this_thread() {
  int number = int(threadIdx.x);
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(number));
#endif
  return number;
}

template <class S>
struct Pack {
  static constexpr int kLanes = kPackBytes / sizeof(S);
  static constexpr unsigned kAllLanes = (1u << kLanes) - 1;

  uint32_t words[4];

  static BN_DEVICE Pack read(const uint4* address) {
    const uint4 loaded = *address;
    return {{loaded.x, loaded.y, loaded.z, loaded.w}};
  }

  BN_DEVICE void write(uint4* address) const {
    *address = make_uint4(words[0], words[1], words[2], words[3]);
  }

  BN_DEVICE S get(int lane) const {
    if constexpr (sizeof(S) == 2) {
      return {uint16_t(words[lane / 2] >> lane % 2 * 16)};
    } else if constexpr (sizeof(S) == 4) {
      return bit_cast<S>(words[lane]);
    } else {
      return bit_cast<S>(uint64_t{words[2 * lane + 1]} << 32 | words[2 * lane]);
    }
  }

  // The lane must still be zero.
  BN_DEVICE void set(int lane, S value) {
    if constexpr (sizeof(S) == 2) {
      words[lane / 2] |= uint32_t{value.bits} << lane % 2 * 16;
    } else if constexpr (sizeof(S) == 4) {
      words[lane] = bit_cast<uint32_t>(value);
    } else {
      words[2 * lane] = uint32_t(bit_cast<uint64_t>(value));
      words[2 * lane + 1] = uint32_t(bit_cast<uint64_t>(value) >> 32);
    }
  }
};

// Where a pack lies: lane i is element `offset + i * lane_stride` of `data`.
struct Place {
  char* data;
  Index offset, lane_stride;

  template <class S>
  BN_DEVICE uint4* address() const {
    return reinterpret_cast<uint4*>(data + offset * Index(sizeof(S)));
  }

  template <class S>
  BN_DEVICE bool is_aligned_run() const {
    return lane_stride == 1 && reinterpret_cast<uintptr_t>(address<S>()) % kPackBytes == 0;
  }
};

// Lanes outside `lanes` hold anything. They are read only inside the operand's `extent`.
template <class S>
BN_DEVICE Pack<S> load_pack(Place place, Index extent, unsigned lanes) {
  const bool inside = place.offset >= 0 && place.offset + Pack<S>::kLanes <= extent;
  if (lanes && inside && place.is_aligned_run<S>()) return Pack<S>::read(place.address<S>());
  Pack<S> pack{};
#pragma unroll
  for (int lane = 0; lane < Pack<S>::kLanes; ++lane, place.offset += place.lane_stride) {
    if (lanes >> lane & 1) pack.set(lane, read_element<S>(place.data, place.offset));
  }
  return pack;
}

template <class S>
BN_DEVICE void store_pack(Place place, const Pack<S>& pack, unsigned lanes) {
  if (lanes == Pack<S>::kAllLanes && place.is_aligned_run<S>()) {
    return pack.write(place.address<S>());
  }
#pragma unroll
  for (int lane = 0; lane < Pack<S>::kLanes; ++lane, place.offset += place.lane_stride) {
    if (lanes >> lane & 1) write_element(place.data, place.offset, pack.get(lane));
  }
}

}  // namespace bn::cuda
