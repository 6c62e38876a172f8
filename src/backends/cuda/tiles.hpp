// The tiles that are compiled. Host code only, so the choice among them is tested anywhere.
#pragma once

#include <array>
#include <cstdint>

#include "gpu/tile/tile.hpp"

namespace regard::cuda {

enum class Kind : std::uint8_t {
  lean,     // On tensor cores, and faster for having no score options, fp8 or schedule.
  general,  // On tensor cores, with every option.
  wide,     // Likewise, and its warps share the channels of the same rows.
  split,    // As general, for float32 operands split in two, and without fp8.
  floats,   // On the ordinary arithmetic units: for SM 7.5, odd layouts and what is left.
};

struct TileShape {
  int head_size;
  int value_size;
  int warps;
  int strips;  // Of 16 rows, for each warp.
  int keys;
  int blocks_per_sm;  // That registers must allow.
  Kind kind;

  constexpr int warp_rows() const { return strips * 16; }
  constexpr bool wide() const { return kind == Kind::wide; }
  constexpr int warp_channels() const { return wide() ? value_size / warps : value_size; }
  constexpr int rows() const { return (wide() ? 1 : warps) * warp_rows(); }
  constexpr int threads() const { return warps * 32; }

  /// What a block may have on SM 7.5, or on SM 8.6 and 12.0.
  constexpr int most_shared_bytes() const { return (kind == Kind::floats ? 64 : 99) * 1024; }

  constexpr gpu::Tile tile() const {
    gpu::Support support =
        gpu::kBasicSupport.with({Feature::value_size, Feature::mla, Feature::sink});
    support.paged = true;
    if (kind != Kind::lean) {
      support = support.with({Feature::sparse, Feature::mm_prefix, Feature::softcap, Feature::alibi,
                              Feature::sequence_alibi, Feature::mask, Feature::block_mask,
                              Feature::kv_scale});
      support.fp8 = kind != Kind::split;
    }
    return {.support = kind == Kind::floats ? support.with({Feature::unaligned}) : support,
            .head_size = head_size,
            .value_size = value_size,
            .rows = rows(),
            .keys = keys,
            .row_step = warp_rows(),
            .blocks_per_sm = blocks_per_sm,
            .slices_values = true,
            .scheduled = kind != Kind::lean,
            .shortest_run = warps == 1 ? 64 : 128,
            .slack_eighths =
                blocks_per_sm >= 8 ? 20 : 9};  // Half of those blocks keep the memory busy.
  }
};

inline constexpr int kLargestSplitHead = 256;

inline constexpr std::array kShapes{
    // Long prefill.
    TileShape{32, 32, 4, 2, 64, 3, Kind::lean},
    TileShape{64, 64, 4, 2, 32, 3, Kind::lean},
    TileShape{64, 64, 4, 2, 96, 2, Kind::lean},
    TileShape{80, 80, 4, 2, 64, 2, Kind::lean},
    TileShape{96, 96, 4, 2, 64, 2, Kind::lean},
    TileShape{128, 128, 4, 2, 48, 2, Kind::lean},
    TileShape{160, 160, 4, 1, 64, 2, Kind::lean},
    TileShape{192, 128, 4, 2, 32, 2, Kind::lean},
    TileShape{256, 256, 4, 1, 48, 2, Kind::lean},
    // Short sequences.
    TileShape{32, 32, 4, 1, 64, 5, Kind::lean},
    TileShape{64, 64, 4, 1, 64, 4, Kind::lean},
    TileShape{80, 80, 4, 1, 64, 4, Kind::lean},
    TileShape{96, 96, 4, 1, 64, 3, Kind::lean},
    TileShape{128, 128, 4, 1, 64, 3, Kind::lean},
    // Every option.
    TileShape{64, 64, 4, 1, 64, 3, Kind::general},
    TileShape{128, 128, 4, 1, 48, 3, Kind::general},
    TileShape{256, 256, 4, 1, 32, 2, Kind::general},
    // Decode: a block is one warp, and many blocks an SM keep the loads in flight.
    TileShape{64, 64, 1, 1, 32, 16, Kind::general},
    TileShape{128, 128, 1, 1, 32, 9, Kind::general},
    TileShape{256, 256, 1, 1, 16, 8, Kind::general},
    TileShape{576, 512, 4, 2, 16, 2, Kind::wide},
    TileShape{576, 512, 4, 1, 16, 3, Kind::wide},
    TileShape{kMaxHeadSize, 512, 4, 1, 16, 2, Kind::wide},
    TileShape{32, 32, 4, 1, 32, 4, Kind::split},
    TileShape{64, 64, 4, 1, 32, 3, Kind::split},
    TileShape{96, 96, 4, 1, 32, 2, Kind::split},
    TileShape{128, 128, 4, 1, 32, 2, Kind::split},
    TileShape{160, 160, 4, 1, 16, 2, Kind::split},
    TileShape{kLargestSplitHead, 128, 4, 1, 16, 2, Kind::split},
};

/// It follows `kShapes` in the menu, and takes any head size at that size's cost.
inline constexpr TileShape kFloatShape{kMaxHeadSize, 128, 4, 1, 32, 2, Kind::floats};

}  // namespace regard::cuda
