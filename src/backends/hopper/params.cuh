// What a kernel is launched with, and the items that its warps pass to each other.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "backends/hopper/tensor_map.hpp"
#include "backends/hopper/tile_shape.hpp"
#include "gpu/attention/array.cuh"
#include "gpu/attention/divisor.cuh"
#include "gpu/attention/mask.cuh"
#include "gpu/attention/pages.cuh"
#include "gpu/attention/sequences.cuh"
#include "gpu/host/tickets.hpp"
#include "gpu/schedule/combine.cuh"
#include "gpu/schedule/key_lists.cuh"

namespace regard::hopper {

using gpu::ceil_div;
using gpu::KeyRange;
using gpu::kWarpSize;
using gpu::kWholeWarp;
using gpu::lane_index;
using gpu::SharedAddress;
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
};

inline constexpr int kTableLineBytes = 128;

/// What each warp asks L2 for at the start: see warming.cuh.
struct Warming {
  int slots;   // For each sequence; 0 if nothing is asked for.
  int tokens;  // In a slot.
  int pieces;  // Of a token's keys that are contiguous: 1, or one for each KV head.
  int key_bytes;
  int value_bytes;  // Both of one piece.
};

struct Params {
  Maps maps;
  const std::byte* anchor;
  gpu::Array q;
  gpu::Array k;
  gpu::Array v;
  gpu::Array out;
  gpu::Array lse;
  gpu::BatchSpans batch;
  gpu::Visibility visibility;
  gpu::TicketCounter* counter;
  int heads;
  int kv_heads;
  int group;  // Heads for each KV head.
  int head_size;
  int value_size;

  /// The softmax needs a positive scale. Any other is applied to the scores first.
  bool prescaled;
  float scale;
  float scale_log2;

  // Plain tiles use none of what follows.

  static constexpr bool vector_rows =
      true;  // NOLINT(readability-identifier-naming): as in `Combine`.

  bool fp8;
  bool paired;       // The two blocks of a cluster work on one tile of twice the rows.
  bool joins;        // The kernel joins its own partial results.
  int loaders;       // Warps.
  int fixed_splits;  // See splitting.hpp.
  bool batch_invariant;
  int box_keys;  // In one box of the copy engine; 0 if keys are gathered one by one.
  int boxes;     // In one panel of a tile, over all its KV heads.
  Warming warming;
  int table_lines;  // In a row of the block table; 0 if it is not worth prefetching.
  gpu::Divisor rows_per_token;
  gpu::Pages pages;
  gpu::KeyLists lists;
  gpu::Partials partials;
  float softcap;
  gpu::Array alibi_slopes;
  gpu::Array sinks;
  gpu::Scale k_scale;
  gpu::Scale v_scale;
};

/// The block's place among those that share tiles.
template <TileShape kShape>
struct Team {
  int paired;

  __device__ explicit Team(const Params& params) : paired(kShape.can_pair() && params.paired) {}

  __device__ int blocks() const { return 1 + paired; }
  __device__ int rank() const { return static_cast<int>(blockIdx.x) & paired; }
  __device__ int rows() const { return kShape.rows() << paired; }
  __device__ unsigned index() const { return blockIdx.x >> paired; }
  __device__ unsigned count() const { return gridDim.x >> paired; }
};

/// Named barriers, after those with which warpgroups take turns.
enum Barrier : std::uint8_t { kQueriesLanded = 5, kBlockDone };

/// A plain query tile, as the consumers need it.
struct Work {
  int key_tiles;  // At least 1, though all its keys be hidden; 0 ends the kernel.
  int rows;       // From the tile's first to the sequence's end.
  int position;   // Of the first query.
  int first_key;
  int keys;  // The sequence's.
  int sequence;
  int token;  // Of the first query.
  int head;
};

/// One row of a packed tile.
struct Row {
  int query;  // Within its sequence.
  int head;
};

/// A packed query tile with one run of its keys. With `indices`, keys are places in a list.
struct PackedWork {
  int key_tiles;  // As in `Work`.
  int rows;       // That are real, over both blocks of a pair; at least 1.
  int first_key;
  int first_row;  // Within the sequence.
  int sequence;
  int kv_head;
  Span queries;  // The sequence's.
  Span keys;
  KeyRange run;  // No other key is read.
  gpu::Cut cut;
  int split;

  /// Rows past the last real one stand for that one.
  __device__ Row row(const Params& params, int index) const {
    const int place = first_row + min(index, rows - 1);
    const int query = params.rows_per_token.divide(place);
    return {query, kv_head * params.group + place - query * params.rows_per_token.value};
  }

  __device__ const std::byte* query_row(const Params& params, int index) const {
    const Row place = row(params, index);
    return params.q.at(sequence, queries.start + place.query, place.head);
  }

  /// Of keys or values, for the tile's KV head `nth`.
  __device__ const std::byte* base(const Params& params, const gpu::Array& array,
                                   int nth = 0) const {
    return params.pages.base(array, sequence, keys.start, kv_head + nth);
  }

  __device__ int position(int query) const { return keys.length - queries.length + query; }

  /// With `indices`, a tile holds one query.
  __device__ std::int64_t listed_token(const Params& params) const {
    return params.batch.queries.flat_token(sequence, queries.start + row(params, 0).query);
  }
};

/// Where a box starts in its map, given the address that row 0 of the map is to have: see
/// tensor_map.hpp.
__device__ inline gpu::TensorCoordinates box_at(const Params& params, const std::byte* row_zero,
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

  __device__ gpu::TensorCoordinates in(const Params& params, const gpu::Array& array) const {
    const int skipped = max(box_rows - count, 0);
    return box_at(params, array.at(sequence, token - skipped, head), skipped);
  }
};

}  // namespace regard::hopper
