// What a kernel is launched with, and what its producer and consumers share.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "backends/hopper/tensor_map.hpp"
#include "backends/hopper/tile_shape.hpp"
#include "device/array.cuh"
#include "device/mask.cuh"
#include "device/pipeline.cuh"
#include "device/sequences.cuh"
#include "device/tickets.hpp"

namespace regard::hopper {

using device::SharedAddress;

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

struct Params {
  Maps maps;
  const std::byte* anchor;
  device::Array q;
  device::Array k;
  device::Array v;
  device::Array out;
  device::Array lse;
  device::BatchSpans batch;
  device::BandMask mask;
  device::TicketCounter* counter;
  int heads;
  int heads_per_kv_head;
  int head_size;

  /// The softmax needs a positive scale. Any other is applied to the scores first, as `prescale`.
  bool prescaled;
  float prescale;
  float scale_log2;
};

/// A query tile as the consumers need it.
struct Work {
  int key_tiles;  // At least 1, though all its keys be hidden; 0 ends the kernel.
  int rows;       // Queries from the tile's first to the sequence's end.
  int position;   // Of the first query.
  int first_key;
  int keys;  // The sequence's.
  int sequence;
  int token;  // Of the first query.
  int head;
};

template <TileShape kShape>
struct SharedStorage {
  static constexpr int kQueryStages = 2;
  /// A `Work` is read until its output is written, which is after the next tile's queries land.
  static constexpr int kWorkSlots = kQueryStages + 2;

  static constexpr int kQueryBytes = kShape.queries() * kShape.depth() * kElementBytes;
  static constexpr int kKeyBytes = kShape.keys * kShape.depth() * kElementBytes;
  static constexpr int kValuePanelBytes = kShape.keys * kShape.value_panel * kElementBytes;
  static constexpr int kValueBytes = kShape.value_panels() * kValuePanelBytes;
  static constexpr int kStagingBytes = kRowsPerWarp * kShape.staging_pitch() * kElementBytes;
  static constexpr int kConsumerWarps = kShape.queries() / kRowsPerWarp;

  /// The 128-byte swizzle repeats every 1,024 bytes, and tiles must start on its period.
  template <int kBytes>
  struct alignas(1024) Tile {
    std::byte bytes[kBytes];
  };

  Tile<kQueryBytes> queries[kQueryStages];
  Tile<kKeyBytes> keys[kShape.stages];
  Tile<kValueBytes> values[kShape.stages];
  std::byte staging[kConsumerWarps][kStagingBytes];
  Work work[kWorkSlots];
  std::uint32_t discarded[device::kWarpSize];  // Written and never read.
  device::Pipeline<kQueryStages> query_pipe;
  device::Pipeline<kShape.stages> key_pipe;
  device::Pipeline<kShape.stages> value_pipe;

  /// Without the padding that `sizeof` counts, which could cost a block on each SM.
  static constexpr int bytes() { return offsetof(SharedStorage, value_pipe) + sizeof(value_pipe); }
};

/// Up to `box_rows` of the `count` rows from `token` on.
struct RowBox {
  int box_rows;
  int count;
  int token;
  int head;
  int sequence;

  /// Where the box starts in its map: see tensor_map.hpp.
  __device__ device::TensorCoordinates in(const device::Array& array,
                                          const std::byte* anchor) const {
    const int skipped = max(box_rows - count, 0);
    const auto offset = reinterpret_cast<std::uint64_t>(array.at(sequence, token - skipped, head)) -
                        reinterpret_cast<std::uint64_t>(anchor);
    constexpr std::uint64_t kLowBits = (std::uint64_t{1} << kHighShift) - 1;
    return {0, skipped, static_cast<int>((offset & kLowBits) >> kLowShift),
            static_cast<int>(offset >> kHighShift)};
  }
};

}  // namespace regard::hopper
