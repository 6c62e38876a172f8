// The tiles that are compiled, and the shared-memory layout that follows from each. Host code only,
// so the choice among them is tested anywhere.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/integers.hpp"
#include "gpu/tile/tile.hpp"

namespace regard::hopper {

inline constexpr int kElementBytes = 2;
inline constexpr int kRowsPerWarpgroup = 64;
inline constexpr int kStripRows = 16;

/// The widest row that the copy engine and the tensor cores can swizzle.
inline constexpr int kWideChannels = 64;
inline constexpr int kWideBytes = kWideChannels * kElementBytes;

enum class Kind : std::uint8_t {
  plain,   // Rows are consecutive queries of one head, and keys are consecutive tokens.
  packed,  // Rows are the heads of a group, query after query. Takes any keys and options.
  direct,  // Likewise, in far fewer instructions, without the copy engine.
  wide,    // As packed, but two warpgroups share the channels of the same rows.
  latent,  // As wide, and the values lie in the keys.
  direct_wide,
  direct_latent,
};

/// A tile's channels lie in panels: boxes whose swizzled rows are 16, 32 or 64 wide.
struct TileShape {
  int head_size;   // Smaller heads are filled with zeros to this.
  int warpgroups;  // That compute, each on 64 rows.
  int keys;
  int blocks_per_sm = 1;
  int value_panel = kWideChannels;
  int stages = 2;  // Of keys, and of values.
  Kind kind = Kind::plain;
  int value_size = head_size;
  int kv_heads = 1;    // Side by side in each product. Each warp keeps the columns of its own.
  bool masks = false;  // It takes `mask` and `block_mask`, and has room for the rows of a mask.
  int cache_bytes = kElementBytes;  // A direct tile takes either a 16-bit cache or one of e4m3.
  bool one_strip = false;           // It has only 16 rows.

  constexpr bool plain() const { return kind == Kind::plain; }
  constexpr bool latent() const { return kind == Kind::latent || kind == Kind::direct_latent; }
  constexpr bool wide() const { return kind == Kind::wide || kind == Kind::direct_wide; }
  constexpr bool halved() const { return wide() || latent(); }
  constexpr bool direct() const {
    return kind == Kind::direct || kind == Kind::direct_wide || kind == Kind::direct_latent;
  }

  /// For decoding: memory sets its pace, and it joins split keys itself.
  constexpr bool thin() const { return direct() || (!plain() && warpgroups == 1); }

  constexpr gpu::Tile tile() const {
    gpu::Support support = gpu::kBasicSupport;
    if (!plain()) {
      support = support.with({Feature::value_size, Feature::mla, Feature::sink, Feature::mm_prefix,
                              Feature::softcap, Feature::alibi, Feature::sequence_alibi,
                              Feature::kv_scale});
      if (!direct()) support = support.with({Feature::sparse});
      support.paged = true;
      support.fp8 = !direct() || cache_bytes == 1;
    }
    if (masks) support = support.with({Feature::mask, Feature::block_mask});
    return {
        .support = support,
        .head_size = head_size,
        .value_size = value_size,
        .rows = rows(),
        .keys = keys,
        .row_step = direct() && cache_bytes == 1 ? kStripRows : std::min(rows(), kRowsPerWarpgroup),
        .strip_rows = direct() && !one_strip ? kStripRows : 0,
        .blocks_per_sm = blocks_per_sm,
        .packed = !plain(),
        .kv_heads = kv_heads,
        .can_pair = !plain() && !thin(),
        .joins = thin(),
        .scheduled = !plain(),
        .resolved = !plain() && !masks && kv_heads == 1 && gpu::can_resolve(rows(), keys),
        .stages_keys = !plain() && !thin(),
        .quick_tanh = true,
        .shortest_run = direct() && halved() ? 0 : gpu::Tile{}.shortest_run};
  }

  constexpr int stored_rows() const { return (halved() ? 1 : warpgroups) * kRowsPerWarpgroup; }

  /// For each KV head.
  constexpr int rows() const { return one_strip ? kStripRows : stored_rows() / kv_heads; }

  /// The columns of the two products, in one warpgroup.
  constexpr int stored_keys() const { return keys * kv_heads; }
  constexpr int own_channels() const {
    return halved() ? value_size / warpgroups : value_size * kv_heads;
  }

  /// Queries and keys have wide panels. A plain tile has one narrow panel for what is left.
  constexpr int depth() const { return round_up(head_size, 16); }
  constexpr int stored_depth() const {
    return plain() ? depth() : round_up(depth(), kWideChannels);
  }
  constexpr int wide_panels() const { return stored_depth() / kWideChannels; }
  constexpr int narrow_panel() const { return stored_depth() % kWideChannels; }

  /// Values have panels of one width, since one product spans them all.
  constexpr int value_panels() const {
    return latent() ? 0 : round_up(value_size, value_panel) / value_panel;
  }

  /// Staged output rows are padded where eight of them would share banks badly.
  constexpr int staging_pitch() const { return head_size % 32 == 0 ? head_size + 8 : head_size; }
};

inline constexpr int kLargestHead = 512;  // Apart from latent attention's.
inline constexpr TileShape kWideShape{kLargestHead, 2, 32, 1, kWideChannels, 2, Kind::wide};
inline constexpr TileShape kLatentShape{576, 2, 64, 1, kWideChannels, 2, Kind::latent, 512};

constexpr TileShape packed(int head_size, int value_size, int warpgroups, int keys,
                           int blocks_per_sm, int stages, int kv_heads = 1) {
  return {head_size, warpgroups,   keys,       blocks_per_sm, kWideChannels,
          stages,    Kind::packed, value_size, kv_heads};
}

constexpr TileShape direct(int head_size, int blocks_per_sm, int stages, int cache_bytes) {
  TileShape shape{head_size, 1, 64, blocks_per_sm, kWideChannels, stages, Kind::direct};
  shape.cache_bytes = cache_bytes;
  return shape;
}

constexpr TileShape direct(TileShape shape, int rows, int stages, int cache_bytes) {
  shape.kind = shape.latent() ? Kind::direct_latent : Kind::direct_wide;
  shape.keys = 64;
  shape.stages = stages;
  shape.cache_bytes = cache_bytes;
  shape.one_strip = rows == kStripRows;
  return shape;
}

constexpr TileShape masked(TileShape shape) {
  shape.masks = true;
  return shape;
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
    TileShape{80, 3, 96, 1, 64, 3},    //
    TileShape{96, 1, 64, 2, 32, 2},    //
    TileShape{96, 3, 96, 1, 32, 3},    //
    TileShape{128, 1, 48, 2, 64, 2},   //
    TileShape{128, 2, 128, 1, 64, 2},  //
    TileShape{128, 3, 64, 1, 64, 2},   //
    TileShape{160, 2, 80, 1, 32, 2},   //
    masked({32, 1, 64, 4, 32, 3}),     //
    masked({32, 1, 48, 4, 32, 3}),     //
    masked({64, 1, 64, 3, 64, 2}),     //
    masked({64, 3, 128, 1, 64, 3}),    //
    masked({80, 1, 64, 2, 32, 2}),     //
    masked({80, 3, 96, 1, 32, 3}),     //
    masked({96, 3, 96, 1, 32, 3}),     //
    masked({128, 1, 48, 2, 64, 2}),    //
    masked({128, 2, 128, 1, 64, 2}),   //
    masked({160, 2, 80, 1, 32, 2}),    //
    // head size, value size, warpgroups, keys, blocks an SM, stages, KV heads
    packed(64, 64, 1, 64, 2, 3, 2),  //
    packed(64, 64, 1, 128, 2, 3),    //
    packed(64, 64, 3, 96, 1, 4),     //
    packed(96, 96, 2, 128, 1, 3),    //
    packed(128, 128, 1, 64, 2, 3),   //
    packed(128, 128, 2, 128, 1, 3),  //
    packed(128, 128, 3, 64, 1, 4),   //
    packed(192, 128, 2, 128, 1, 2),  //
    packed(256, 256, 1, 64, 1, 3),   //
    packed(256, 256, 2, 64, 1, 2),   //
    masked(packed(128, 128, 1, 64, 1, 4)),
    masked(packed(128, 128, 2, 64, 1, 4)),
    masked(packed(256, 256, 2, 64, 1, 2)),
    kWideShape,
    kLatentShape,
    // head size, blocks an SM, stages, bytes of a cached element
    direct(64, 3, 4, 2),   //
    direct(128, 2, 3, 2),  //
    direct(256, 1, 3, 2),  //
    direct(64, 3, 6, 1),   //
    direct(128, 2, 6, 1),  //
    direct(256, 1, 6, 1),  //
    // rows, stages, bytes of a cached element
    direct(kLatentShape, 64, 3, 2),  //
    direct(kLatentShape, 16, 5, 1),  //
    direct(kWideShape, 16, 3, 1),    //
};

/// The keys in one box of the copy engine; 0 if they must be gathered one by one.
int box_keys(const Config& config, const TileShape& shape);

}  // namespace regard::hopper
