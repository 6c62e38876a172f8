// What a kernel's tile declares to the code that all GPU backends share, on the host and the
// device.
#pragma once

#include <cstdint>

#include "regard/capabilities.hpp"

namespace regard::gpu {

/// What a tile applies. The shared code compiles only that, and a request goes to no tile that
/// leaves out something it needs.
struct Support {
  std::uint64_t features = 0;  // As `EnumSet::bits`, which can be a template argument.
  bool paged = false;
  bool fp8 = false;

  static Support needed_by(const Config& config) {
    return {required_features(config).bits(), config.block_size.has_value(),
            is_fp8(config.kv_cache_dtype)};
  }

  constexpr Support with(EnumSet<Feature> more) const {
    return {features | more.bits(), paged, fp8};
  }
  constexpr bool has(Feature feature) const { return with({feature}).features == features; }
  constexpr bool masks() const { return has(Feature::mask) || has(Feature::block_mask); }
  constexpr bool covers(Support needed) const {
    return (needed.features & ~features) == 0 && paged >= needed.paged && fp8 >= needed.fp8;
  }
};

/// No tile is compiled without these.
inline constexpr Support kBasicSupport =
    Support{}.with({Feature::causal_override, Feature::window, Feature::padding, Feature::lse,
                    Feature::batch_invariant});

/// What finishing a row depends on, all of which the joining of split keys applies.
inline constexpr Support kFinishingSupport = Support{}.with({Feature::sink, Feature::kv_scale});

struct Tile {
  Support support;
  int head_size = 0;  // Smaller heads are filled with zeros to this.
  int value_size = 0;
  int rows = 0;  // For each KV head.
  int keys = 0;
  int row_step = 0;    // Rows that work or rest together.
  int strip_rows = 0;  // So few have a quicker loop, and `prepare` may cut all items to them.
  int blocks_per_sm = 0;
  /// Rows are the heads of a group, query after query, and keys can be split. Otherwise they are
  /// consecutive queries of one head.
  bool packed = true;
  int kv_heads = 1;            // Side by side.
  bool slices_values = false;  // Larger values take several passes.
  bool can_pair = false;       // Two blocks can take neighbouring rows, and share their keys.
  bool joins = false;          // The kernel can join its own split keys.
  bool scheduled = false;      // It follows a prepared schedule, shared runs included.
  bool resolved = false;       // That schedule gives it finished items: see `kResolvedTile`.
  bool stages_keys = false;    // Keys that are slow to load can be copied once for all tiles.
  bool quick_tanh = false;     // Its GPU's own tanh is exact enough for its dtypes.
  int shortest_run = 128;      // Of keys, that is worth its start.
  /// Runs may be this many eighths of a share, rather than leave a few over for another wave.
  int slack_eighths = 9;
};

/// For tiles of these shapes, `prepare` does all the arithmetic between a slot and an item's
/// `Work`. It would take their kernels a microsecond in every layer.
template <int kRows>
inline constexpr Tile kResolvedTile{
    .support = {Support{}.with({Feature::mm_prefix}).features, true},
    .rows = kRows,
    .keys = 64,
    .can_pair = true,
    .scheduled = true};

constexpr bool can_resolve(int rows, int keys) { return (rows == 16 || rows == 64) && keys == 64; }

}  // namespace regard::gpu
