// The tiles that are compiled, and the choice among them. Host code only, so it is tested anywhere.
#pragma once

#include <array>
#include <cstddef>

#include "backends/hopper/tile_shape.hpp"
#include "regard/request.hpp"

namespace regard::hopper {

/// A tile and, if it is plain, its measured costs on an H100: nanoseconds of one block with the SM
/// full.
struct Tile {
  TileShape shape;
  int per_query_tile = 0;
  int per_key_tile = 0;
};

inline constexpr int kLargestHead = 256;  // Apart from latent attention's.
inline constexpr TileShape kLatentTile{576, 2, 64, 1, kWideChannels, 2, Kind::latent, 512};

constexpr Tile packed(int head_size, int value_size, int warpgroups, int keys, int blocks_per_sm,
                      int stages, int kv_heads = 1) {
  return {{head_size, warpgroups, keys, blocks_per_sm, kWideChannels, stages, Kind::packed,
           value_size, kv_heads}};
}

/// Each kind in order of head size; the last of each size is for the longest sequences.
inline constexpr std::array kTiles{
    // head size, warpgroups, keys, blocks an SM, value panel, stages
    Tile{{32, 1, 64, 4, 32, 3}, 1600, 750},     //
    Tile{{64, 1, 64, 3, 64, 3}, 1700, 800},     //
    Tile{{64, 4, 64, 1, 64, 4}, 600, 950},      //
    Tile{{64, 3, 128, 1, 64, 3}, 700, 1325},    //
    Tile{{72, 1, 64, 3, 32, 2}, 1800, 2050},    //
    Tile{{72, 4, 64, 1, 64, 3}, 900, 1050},     //
    Tile{{72, 3, 128, 1, 64, 2}, 1000, 1525},   //
    Tile{{80, 1, 64, 3, 32, 2}, 2400, 1125},    //
    Tile{{80, 3, 112, 1, 64, 2}, 700, 1425},    //
    Tile{{80, 3, 96, 1, 64, 3}, 700, 1175},     //
    Tile{{96, 1, 64, 2, 32, 2}, 2100, 725},     //
    Tile{{96, 3, 96, 1, 32, 3}, 900, 1225},     //
    Tile{{128, 1, 48, 2, 64, 2}, 2600, 650},    //
    Tile{{128, 2, 128, 1, 64, 2}, 1700, 1475},  //
    Tile{{128, 3, 64, 1, 64, 2}, 1300, 1050},   //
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
    Tile{kLatentTile},
};

/// The index in `kTiles` of the tile that should finish first. Lengths lie on the device, so this
/// goes by their mean and the caller's bounds; any tile gives right results for any lengths.
std::size_t choose_tile(const Request& request, int multiprocessors);

/// The keys in one box of the copy engine; 0 if they must be gathered one by one.
int box_keys(const Config& config, TileShape shape);

/// How many of the blocks that fit an SM should run on it.
int blocks_per_sm(const Request& request, TileShape shape);

/// Whether blocks should work in pairs that share their keys, which halves the reads of L2.
bool prefers_pairs(const Request& request, TileShape shape);

}  // namespace regard::hopper
