// The tiles that are compiled. Host code only, so the choice among them is tested anywhere.
#pragma once

#include <array>
#include <cstdint>

#include "gpu/tile/tile.hpp"

namespace regard::cuda {

enum class Kind : std::uint8_t {
  lean,     // On tensor cores, and faster for having no score options, fp8 or schedule.
  general,  // On tensor cores, with every option.
  floats,   // On the ordinary arithmetic units: for float32, SM 7.5 and odd layouts.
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
  constexpr int rows() const { return warps * warp_rows(); }
  constexpr int threads() const { return warps * 32; }

  constexpr gpu::Tile tile() const {
    gpu::Support support =
        gpu::kBasicSupport.with({Feature::value_size, Feature::mla, Feature::sink});
    support.paged = true;
    if (kind != Kind::lean) {
      support = support.with({Feature::sparse, Feature::mm_prefix, Feature::softcap, Feature::alibi,
                              Feature::sequence_alibi, Feature::mask, Feature::block_mask,
                              Feature::kv_scale});
      support.fp8 = true;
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

/// Each is within the 99 KB of shared memory that SM 8.6 and 12.0 give a block.
inline constexpr std::array kShapes{
    // Long prefill.
    TileShape{32, 32, 4, 2, 64, 3, Kind::lean},
    TileShape{64, 64, 4, 2, 32, 3, Kind::lean},
    TileShape{80, 80, 4, 2, 64, 2, Kind::lean},
    TileShape{96, 96, 4, 2, 64, 2, Kind::lean},
    TileShape{128, 128, 4, 2, 32, 2, Kind::lean},
    TileShape{192, 128, 4, 2, 32, 2, Kind::lean},
    TileShape{256, 256, 4, 1, 48, 2, Kind::lean},
    // Short sequences.
    TileShape{64, 64, 4, 1, 64, 4, Kind::lean},
    TileShape{80, 80, 4, 1, 64, 4, Kind::lean},
    // Every option.
    TileShape{64, 64, 4, 1, 64, 3, Kind::general},
    TileShape{128, 128, 4, 1, 48, 3, Kind::general},
    TileShape{256, 256, 4, 1, 32, 2, Kind::general},
    TileShape{576, 192, 4, 1, 16, 1, Kind::general},
    // Decode: a block is one warp, and many blocks an SM keep the loads in flight.
    TileShape{64, 64, 1, 1, 32, 16, Kind::general},
    TileShape{128, 128, 1, 1, 32, 9, Kind::general},
    TileShape{256, 256, 1, 1, 16, 8, Kind::general},
    TileShape{576, 256, 1, 1, 16, 4, Kind::general},
};

/// It follows `kShapes` in the menu, and takes any head size at that size's cost.
inline constexpr TileShape kFloatShape{kMaxHeadSize, 128, 4, 1, 32, 2, Kind::floats};

}  // namespace regard::cuda
