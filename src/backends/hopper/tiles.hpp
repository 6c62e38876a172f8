// The tiles that are compiled. Host code only, so the choice among them is tested anywhere.
#pragma once

#include <array>

#include "backends/hopper/tile_shape.hpp"
#include "gpu/host/chooser.hpp"

namespace regard::hopper {

inline constexpr int kLargestHead = 256;  // Apart from latent attention's.
inline constexpr TileShape kLatentShape{576, 2, 64, 1, kWideChannels, 2, Kind::latent, 512};

constexpr TileShape packed(int head_size, int value_size, int warpgroups, int keys,
                           int blocks_per_sm, int stages, int kv_heads = 1) {
  return {head_size, warpgroups,   keys,       blocks_per_sm, kWideChannels,
          stages,    Kind::packed, value_size, kv_heads};
}

inline constexpr std::array kShapes{
    // head size, warpgroups, keys, blocks an SM, value panel, stages
    TileShape{32, 1, 64, 4, 32, 3},    //
    TileShape{64, 1, 64, 3, 64, 3},    //
    TileShape{64, 4, 64, 1, 64, 4},    //
    TileShape{64, 3, 128, 1, 64, 3},   //
    TileShape{72, 1, 64, 3, 32, 2},    //
    TileShape{72, 4, 64, 1, 64, 3},    //
    TileShape{72, 3, 128, 1, 64, 2},   //
    TileShape{80, 1, 64, 3, 32, 2},    //
    TileShape{80, 3, 112, 1, 64, 2},   //
    TileShape{80, 3, 96, 1, 64, 3},    //
    TileShape{96, 1, 64, 2, 32, 2},    //
    TileShape{96, 3, 96, 1, 32, 3},    //
    TileShape{128, 1, 48, 2, 64, 2},   //
    TileShape{128, 2, 128, 1, 64, 2},  //
    TileShape{128, 3, 64, 1, 64, 2},   //
    // head size, value size, warpgroups, keys, blocks an SM, stages, KV heads
    packed(64, 64, 1, 64, 2, 3, 2),  //
    packed(64, 64, 1, 128, 2, 3),    //
    packed(64, 64, 3, 96, 1, 4),     //
    packed(96, 96, 2, 128, 1, 3),    //
    packed(128, 128, 1, 64, 2, 3),   //
    packed(128, 128, 2, 128, 1, 3),  //
    packed(192, 128, 2, 128, 1, 2),  //
    packed(256, 256, 1, 64, 1, 3),   //
    packed(256, 256, 2, 64, 1, 2),   //
    kLatentShape,
};

const gpu::Menu& menu();

/// The keys in one box of the copy engine; 0 if they must be gathered one by one.
int box_keys(const Config& config, int tile_keys);

}  // namespace regard::hopper
