// Copying rows that lie anywhere into wide panels, without the copy engine.
#pragma once

#include <cstddef>

#include "backends/hopper/params.cuh"

namespace regard::hopper {

inline constexpr int kChunkBytes = 16;
inline constexpr int kChunksPerRow = kWideBytes / kChunkBytes;

/// Where the 128-byte swizzle puts a chunk within its panel.
__device__ inline int swizzled(int row, int chunk) {
  return row * kWideBytes + (chunk ^ row % kChunksPerRow) * kChunkBytes;
}

/// fp8 rows are half as long, and land in every other panel: see widener.cuh.
template <int kPanels, bool kFp8>
inline constexpr int kLoadedPanels = kFp8 ? (kPanels + 1) / 2 : kPanels;

inline constexpr int kGatheredRows = 8;

/// Starts copying eight rows from `first` on, where lane r holds the address of row r. Null rows,
/// and all that lies past `row_bytes`, become zeros.
template <int kPanels, int kPanelBytes, bool kFp8 = false, class... Policy>
__device__ void gather_rows(SharedAddress to, const std::byte* own, int first, int row_bytes,
                            int lane, Policy... policy) {
  constexpr int kRowsAtOnce = kWarpSize / kChunksPerRow;
  constexpr int kStep = (kFp8 ? 2 : 1) * kPanelBytes;
  const int chunk = lane % kChunksPerRow;
  const int left = row_bytes - chunk * kChunkBytes;
#pragma unroll
  for (int half = 0; half < kGatheredRows / kRowsAtOnce; ++half) {
    const int row = half * kRowsAtOnce + lane / kChunksPerRow;
    const std::byte* from = from_lane(own, first + row);
    const int real = from == nullptr ? 0 : left;
    const SharedAddress place = to + first * kWideBytes + swizzled(row, chunk);
    from += chunk * kChunkBytes;
#pragma unroll
    for (int panel = 0; panel < kLoadedPanels<kPanels, kFp8>; ++panel) {
      const int offset = panel * kWideBytes;
      if constexpr (kFp8) {  // Only such a row can end within a chunk.
        copy_async_part(place + panel * kStep, from + offset,
                        min(max(real - offset, 0), kChunkBytes));
      } else {
        copy_async(place + panel * kStep, from + offset, offset < real, policy...);
      }
    }
  }
}

}  // namespace regard::hopper
