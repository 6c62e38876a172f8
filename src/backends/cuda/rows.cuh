// A warp's copies of rows that lie anywhere into shared memory, in the background.
#pragma once

#include <cstddef>

#include "gpu/arch/sm80.cuh"
#include "gpu/arch/warp.cuh"
#include "regard/tensor.hpp"

namespace regard::cuda {

using namespace gpu;

inline constexpr int kChunkBytes = 16;

/// An odd number of chunks in a row puts eight rows in different banks.
template <class Element>
constexpr int pitch_of(int channels) {
  return channels * static_cast<int>(sizeof(Element)) + kChunkBytes;
}

/// Lane r holds the address of row r. Null rows, and channels past `channels`, become zeros.
/// Neighbouring lanes take neighbouring chunks.
template <int kElementBytes, int kRows, int kChannels, int kPitch>
__device__ void copy_rows(std::byte* to, const std::byte* own, int channels) {
  constexpr bool kPartial = kElementBytes == 1;  // Only such a row can end within a chunk.
  constexpr int kChunks = kChannels * kElementBytes / kChunkBytes;
  constexpr int kLanesPerRow =
      kChunks % 8 != 0 && kRows % 8 == 0 ? (kChunks % 4 == 0 || kRows % 16 != 0 ? 4 : 2) : 8;
  static_assert(kRows <= kWarpSize && kRows * kLanesPerRow % kWarpSize == 0);
  const int lane = kPartial ? lane_index_here() : lane_index();
#pragma unroll
  for (int first = 0; first < kRows; first += kWarpSize / kLanesPerRow) {
    const int row = first + lane / kLanesPerRow;
    const std::byte* address = from_lane(own, row);
#pragma unroll
    for (int base = 0; base < kChunks; base += kLanesPerRow) {
      const int chunk = base + lane % kLanesPerRow;
      if (base + kLanesPerRow > kChunks && chunk >= kChunks) continue;
      const int offset = kChunkBytes * chunk;
      const SharedAddress place = shared_address(to) + row * kPitch + offset;
      if constexpr (kPartial) {
        const int real = address == nullptr ? 0 : channels;
        copy_async_part(place, address + offset, min(max(real - offset, 0), kChunkBytes));
      } else {
        copy_async(place, address + offset,
                   address != nullptr && chunk * (kChunkBytes / kElementBytes) < channels);
      }
    }
  }
}

/// Rows of keys or values. From an fp8 cache they land in the second half of their places.
template <class Element, int kRows, int kChannels, int kPitch, bool kMayBeFp8>
struct CachedRows {
  __device__ static void copy(std::byte* to, const std::byte* own, int channels, DType dtype) {
    if constexpr (kMayBeFp8) {
      if (is_fp8(dtype))
        return copy_rows<1, kRows, kChannels, kPitch>(to + kChannels, own, channels);
    }
    copy_rows<sizeof(Element), kRows, kChannels, kPitch>(to, own, channels);
  }

  /// Once fp8 rows have landed. A chunk widens over itself and those before it, and no later one.
  __device__ static void widen(std::byte* rows, DType dtype) {
    if (dtype == DType::float8_e4m3) {
      widen_as<__NV_E4M3>(rows);
    } else {
      widen_as<__NV_E5M2>(rows);
    }
  }

 private:
  template <__nv_fp8_interpretation_t kFormat>
  __device__ static void widen_as(std::byte* rows) {
    constexpr int kChunks = kRows * kChannels / kChunkBytes;
    constexpr int kRowsAtOnce =
        kRows % 8 == 0 ? 8 : 4;  // So that the lanes are on different banks.
    constexpr int kChunksOfThose = kRowsAtOnce * kChannels / kChunkBytes;
    __syncwarp();
#pragma unroll 2
    for (int first = 0; first < kChunks; first += kWarpSize) {
      const unsigned n = min(first + lane_index_here(), kChunks - 1);
      auto* row = reinterpret_cast<uint4*>(
          rows + (n / kChunksOfThose * kRowsAtOnce + n % kRowsAtOnce) * kPitch);
      const unsigned chunk = n % kChunksOfThose / kRowsAtOnce;
      const uint4 bytes = row[kChannels / kChunkBytes + chunk];
      __syncwarp();
      row[2 * chunk] = gpu::widen<Element>({bytes.x, bytes.y}, kFormat);
      row[2 * chunk + 1] = gpu::widen<Element>({bytes.z, bytes.w}, kFormat);
    }
  }
};

}  // namespace regard::cuda
