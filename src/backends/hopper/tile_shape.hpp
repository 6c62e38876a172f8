// A kernel's tile, and the shared-memory layout that follows from it.
#pragma once

namespace regard::hopper {

inline constexpr int kElementBytes = 2;
inline constexpr int kRowsPerWarp = 16;
inline constexpr int kRowsPerWarpgroup = 64;

constexpr int round_up(int value, int multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

/// A tile's channels lie in panels: copy-engine boxes whose swizzled rows are 16, 32 or 64 wide.
struct TileShape {
  int head_size;   // Smaller heads are zero-filled to this by the copy engine.
  int warpgroups;  // That compute, each on 64 queries.
  int keys;
  int blocks_per_sm = 1;
  int value_panel = 64;
  int stages = 2;  // Of keys, and of values.

  constexpr int queries() const { return warpgroups * kRowsPerWarpgroup; }

  /// Queries and keys have 64-wide panels, then one narrow panel for what is left.
  constexpr int depth() const { return round_up(head_size, 16); }
  constexpr int wide_panels() const { return depth() / 64; }
  constexpr int narrow_panel() const { return depth() % 64; }

  /// Values have panels of one width, since one product spans them all.
  constexpr int value_panels() const { return round_up(head_size, value_panel) / value_panel; }

  /// Staged output rows are padded where eight of them would share banks badly.
  constexpr int staging_pitch() const { return head_size % 32 == 0 ? head_size + 8 : head_size; }
};

}  // namespace regard::hopper
