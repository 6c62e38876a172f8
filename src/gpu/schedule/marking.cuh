// The kernel that finds which key tiles the masks hide, and which they leave clear.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/attention/problem.cuh"

namespace regard::gpu {

struct Marking {
  TileMarks marks;
  int heads;  // Of an item.
  int rows;   // Of a tile.
  int keys;
  Divisor rows_per_token;
  BlockMask blocks;
  Array mask;  // Absent unless its keys are contiguous.
  int mask_queries;
  int mask_keys;
  Divisor chunks;  // Of 16 bytes, that a tile's row can touch.
  const std::byte* mask_end;
  uint2 hidden;  // The bytes of entries that hide their keys,
  uint2 clear;   // and of those that change nothing.
};

/// The scores that one mark stands for. Both ends are included.
struct MarkedArea {
  int sequence;
  int first_head;
  int first_query;
  int last_query;
  int first_key;
  int last_key;
};

/// By one thread.
__device__ inline int mark_blocks(const Marking& marking, const MarkedArea& area) {
  const BlockMask& blocks = marking.blocks;
  const Array& entries = blocks.entries;
  const int heads = entries.strides[1] == 0 ? 1 : marking.heads;
  const int first_row = blocks.row_of(area.first_query);
  const int last_row = entries.strides[2] == 0 ? first_row : blocks.row_of(area.last_query);
  const int last_column = blocks.column_of(area.last_key);
  int marks = 0;
  for (int head = area.first_head; head < area.first_head + heads; ++head) {
    for (int row = first_row; row <= last_row && marks != (kSeen | kBlocked); ++row) {
      for (int column = blocks.column_of(area.first_key); column <= last_column; ++column)
        marks |= *entries.at(area.sequence, head, row, column) == std::byte{0} ? kBlocked : kSeen;
    }
  }
  return marks;
}

/// Of the bytes of `chunk` from `begin` to `end`, which may reach outside it.
__device__ inline int mark_chunk(const Marking& marking, uint4 chunk, int begin, int end) {
  const std::uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  std::uint32_t seen = 0;
  std::uint32_t masked = 0;
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const auto from = [n](int byte) { return __funnelshift_lc(0, ~0U, 8 * max(byte - 4 * n, 0)); };
    const std::uint32_t real = from(begin) & ~from(end);
    seen |= (words[n] ^ (n % 2 == 0 ? marking.hidden.x : marking.hidden.y)) & real;
    masked |= (words[n] ^ (n % 2 == 0 ? marking.clear.x : marking.clear.y)) & real;
  }
  return (seen != 0 ? kSeen : 0) | (masked != 0 ? kMasked : 0);
}

/// By a warp. It stops at the first sign of a mixed tile, so that a bias is hardly read.
__device__ inline int mark_mask(const Marking& marking, const MarkedArea& area) {
  constexpr int kLoads = 8;
  constexpr int kMixed = kSeen | kMasked;
  const Array& mask = marking.mask;
  const int last_query = min(area.last_query, marking.mask_queries - 1);
  const int first_query = mask.strides[2] == 0 ? last_query : min(area.first_query, last_query);
  const int count = (last_query - first_query + 1) * marking.chunks.value;
  const int keys = min(area.last_key + 1, marking.mask_keys) - area.first_key;
  const int bytes = keys * static_cast<int>(mask.strides[3]);
  int marks = 0;
  for (int head = 0; head < (mask.strides[1] == 0 ? 1 : marking.heads); ++head) {
    const std::byte* corner =
        mask.at(area.sequence, area.first_head + head, first_query, area.first_key);
    for (int first = 0, loads = head == 0 ? 1 : kLoads; first < count; loads = kLoads) {
      uint4 chunks[kLoads];
      int begins[kLoads];
#pragma unroll
      for (int n = 0; n < kLoads; ++n) {
        const int index = min(first + min(n, loads - 1) * kWarpSize + lane_index(), count - 1);
        const int row = marking.chunks.divide(index);
        const std::byte* start = corner + row * mask.strides[2];
        begins[n] = static_cast<int>(reinterpret_cast<std::uintptr_t>(start) % sizeof(uint4)) -
                    (index - row * marking.chunks.value) * static_cast<int>(sizeof(uint4));
        const auto* chunk = reinterpret_cast<const uint4*>(start - begins[n]);
        const bool wanted = begins[n] + bytes > 0;
        const bool within = reinterpret_cast<const std::byte*>(chunk + 1) <= marking.mask_end;
        if (wanted && !within) marks = kMixed;
        // With a branch around each load they would not overlap, so the marks stand in.
        chunks[n] = __ldcg(wanted && within ? chunk : reinterpret_cast<uint4*>(marking.marks.data));
      }
#pragma unroll
      for (int n = 0; n < kLoads; ++n)
        marks |= mark_chunk(marking, chunks[n], begins[n], begins[n] + bytes);
      marks = warp_reduce(marks, [](int a, int b) { return a | b; });
      if (marks == kMixed) return marks;
      first += loads * kWarpSize;
    }
  }
  return marks;
}

/// A warp makes each mark if there is a `mask` to read, and otherwise a thread.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    marking_kernel(const __grid_constant__ Marking marking) {
  admit_later_grids();
  wait_for_earlier_grids();
  const TileMarks& all = marking.marks;
  const unsigned index = marking.mask
                             ? blockIdx.x * (kThreads / kWarpSize) + threadIdx.x / kWarpSize
                             : blockIdx.x * kThreads + threadIdx.x;
  if (index >= all.count()) return;
  const int column = static_cast<int>(index % all.columns);
  const unsigned row = index / all.columns;
  const unsigned part = row / all.row_tiles;
  const int first_row = static_cast<int>(row % all.row_tiles) * marking.rows;
  const MarkedArea area{static_cast<int>(part / all.head_parts),
                        static_cast<int>(part % all.head_parts) * marking.heads,
                        marking.rows_per_token.divide(first_row),
                        marking.rows_per_token.divide(first_row + marking.rows - 1),
                        column * marking.keys,
                        (column + 1) * marking.keys - 1};
  int marks = all.otherwise;
  const auto refine = [&marks](int found, Mark own) { marks &= found | ~(kSeen | own); };
  if (marking.blocks.entries) refine(mark_blocks(marking, area), kBlocked);
  if (marking.mask && (marks & kSeen) != 0) refine(mark_mask(marking, area), kMasked);
  if (!marking.mask || lane_index() == 0) all.data[index] = (marks & kSeen) == 0 ? 0 : marks;
}

}  // namespace regard::gpu
