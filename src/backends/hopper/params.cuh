// What a kernel is launched with.
#pragma once

#include <cuda.h>

#include <climits>
#include <cstddef>
#include <cstdint>

#include "backends/hopper/tensor_map.hpp"
#include "backends/hopper/tiles.hpp"
#include "gpu/arch/sm90.cuh"
#include "gpu/attention/work.cuh"
#include "gpu/schedule/job.cuh"

namespace regard::hopper {

using namespace gpu;
using gpu::Span;

/// Queries or keys: a map for each width of panel.
struct PanelMaps {
  CUtensorMap wide;
  CUtensorMap narrow;
};

/// Maps depend on the rows' strides but not on their addresses, so a plan can keep them.
struct Maps {
  PanelMaps queries;
  PanelMaps keys;
  CUtensorMap values;
  CUtensorMap out;
  CUtensorMap staged;
};

/// What each warp asks L2 for at the start: see warming.cuh.
struct Warming {
  int slots;   // For each sequence; 0 if nothing is asked for.
  int tokens;  // In a slot.
  int pieces;  // Of a token's keys that are contiguous: 1, or one for each KV head.
  int key_bytes;
  int value_bytes;  // Both of one piece.
};

/// Rows of 16-bit keys and then values, each filled to the tile's panels: see staging.cuh.
struct Staging {
  static constexpr int kNowhere = INT_MIN;

  int* origins;  // The token that each sequence's key 0 would be. Null if the plan stages none.
  std::byte* rows;
  int tokens;
  int row_bytes;
  int token_bytes;  // Over all KV heads.

  __device__ std::byte* row(int token, int kv_head) const {
    return rows + std::int64_t{token} * token_bytes + kv_head * row_bytes;
  }

  /// That of an item's keys, or `kNowhere`. A stale schedule may ask for more than were staged.
  __device__ int origin_of(const Work& work) const {
    const std::int64_t origin = origins == nullptr ? kNowhere : origins[work.sequence];
    const bool fits = origin + work.first_key >= 0 && origin + work.run.end <= tokens;
    return warp_uniform(fits ? static_cast<int>(origin) : kNowhere);
  }
};

struct Params : Job {
  void* anchor;
  bool fp8;
  bool whole_lines;  // Of L2, in one head's key and in its value.
  int loaders;       // Warps that load a packed tile's keys.
  int box_keys;      // In one box of the copy engine; 0 if keys are gathered one by one.
  int boxes;         // In one panel of a tile, over all its KV heads.
  Warming warming;
  Staging staging;
  Maps maps;
};

template <TileShape kShape>
inline constexpr Tile kTileOf = kShape.tile();

template <TileShape kShape>
using TeamOf = Team<kTileOf<kShape>>;

template <TileShape kShape>
__device__ bool is_staged(const Params& params, const Work& work) {
  return kTileOf<kShape>.stages_keys && params.staging.origin_of(work) != Staging::kNowhere;
}

/// With this many key tiles of an item left, the scheduler draws the next: late enough that it goes
/// to a block about to be free, early enough not to be awaited.
template <TileShape kShape>
inline constexpr int kDrawAhead = kShape.rows() <= kRowsPerWarpgroup ? 2 : 3;

/// Named barriers, after those with which warpgroups take turns.
enum Barrier : std::uint8_t { kWarpgroupMeets = 5, kBlockDone };

/// Where a box starts in its map, given the address that row 0 of the map is to have: see
/// tensor_map.hpp.
__device__ inline TensorCoordinates box_at(const Params& params, const std::byte* row_zero,
                                           int first_row) {
  const auto offset =
      reinterpret_cast<std::uint64_t>(row_zero) - reinterpret_cast<std::uint64_t>(params.anchor);
  constexpr std::uint64_t kLowBits = (std::uint64_t{1} << kHighShift) - 1;
  return {0, first_row, static_cast<int>((offset & kLowBits) >> kLowShift),
          static_cast<int>(offset >> kHighShift)};
}

/// Up to `box_rows` of the `count` rows from `token` on.
struct RowBox {
  int box_rows;
  int count;
  int token;
  int head;
  int sequence;

  __device__ TensorCoordinates in(const Params& params, const Array& array) const {
    const int skipped = max(box_rows - count, 0);
    return box_at(params, array.at(sequence, token - skipped, head), skipped);
  }
};

}  // namespace regard::hopper
