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

  // Leaves the pack as it is unless `wanted`. Given an `if`, the compiler would also put the
  // address's arithmetic under it, and fetch the operand's start again for each load.
  BN_DEVICE void read_if(bool wanted, const uint4* address) {
#ifdef __CUDA_ARCH__
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
        : "l"(address), "r"(int(wanted)));
#else
    if (wanted) *this = read(address);
#endif
  }

  static BN_DEVICE Pack narrowed(const Compute<S> (&values)[kLanes]) {
    Pack pack{};
#ifdef __CUDA_ARCH__
    // The card rounds two halves with one instruction.
    if constexpr (sizeof(S) == 2) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const float low = values[2 * word], high = values[2 * word + 1];
        pack.words[word] = std::is_same_v<S, Float16>
                               ? bit_cast<uint32_t>(__floats2half2_rn(low, high))
                               : bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
      }
    } else
#endif
    {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) pack.set(lane, narrow<S>(values[lane]));
    }
    return pack;
  }

  BN_DEVICE void write(uint4* address) const {
#ifdef __CUDA_ARCH__
    // Written as an assignment, the compiler sometimes splits it into four stores.
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3]));
#else
    *address = make_uint4(words[0], words[1], words[2], words[3]);
#endif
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

  // A load may take lanes that it does not need, as long as they lie within the operand's `extent`.
  template <class S>
  BN_DEVICE bool loads_whole(Index extent) const {
    return offset >= 0 && offset + Pack<S>::kLanes <= extent && is_aligned_run<S>();
  }

  template <class S>
  BN_DEVICE bool stores_whole(unsigned lanes) const {
    return lanes == Pack<S>::kAllLanes && is_aligned_run<S>();
  }
};

// Lanes outside `lanes` hold anything.
template <class S>
BN_DEVICE Pack<S> load_pack(Place place, Index extent, unsigned lanes) {
  if (lanes && place.loads_whole<S>(extent)) return Pack<S>::read(place.address<S>());
  Pack<S> pack{};
#pragma unroll
  for (int lane = 0; lane < Pack<S>::kLanes; ++lane, place.offset += place.lane_stride) {
    if (lanes >> lane & 1) pack.set(lane, read_element<S>(place.data, place.offset));
  }
  return pack;
}

template <class S>
BN_DEVICE void store_pack(Place place, const Pack<S>& pack, unsigned lanes) {
  if (place.stores_whole<S>(lanes)) return pack.write(place.address<S>());
#pragma unroll
  for (int lane = 0; lane < Pack<S>::kLanes; ++lane, place.offset += place.lane_stride) {
    if (lanes >> lane & 1) write_element(place.data, place.offset, pack.get(lane));
  }
}

}  // namespace bn::cuda
