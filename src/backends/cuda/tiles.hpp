// The tiles that are compiled, the choice among them, and how keys are split. Host code only.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "regard/request.hpp"

namespace regard::cuda {

inline constexpr int kStripRows = 16;

/// A tile's rows are (token, head) pairs: the heads that share a KV head lie together, so that they
/// share each load of its keys.
struct TileShape {
  int head_size;   // Smaller heads are zero-filled to this.
  int value_size;  // Larger values take several passes, each on a slice.
  int warps;
  int strips;  // Of 16 rows, for each warp.
  int keys;
  int blocks_per_sm;  // That registers must allow.
  bool general;       // Serves every option; the others are faster without them.

  constexpr int rows() const { return warps * strips * kStripRows; }
  constexpr int threads() const { return warps * 32; }
};

/// Tensor-core tiles, each within the 99 KB of shared memory that SM 8.6 and 12.0 give a block.
inline constexpr std::array kTiles{
    // Long prefill.
    TileShape{32, 32, 4, 2, 64, 3, false},
    TileShape{64, 64, 4, 2, 32, 3, false},
    TileShape{80, 80, 4, 2, 64, 2, false},
    TileShape{96, 96, 4, 2, 64, 2, false},
    TileShape{128, 128, 4, 2, 32, 2, false},
    TileShape{192, 128, 4, 2, 32, 2, false},
    TileShape{256, 256, 4, 1, 48, 2, false},
    // Short sequences.
    TileShape{64, 64, 4, 1, 64, 4, false},
    TileShape{80, 80, 4, 1, 64, 4, false},
    // Every option.
    TileShape{64, 64, 4, 1, 64, 4, true},
    TileShape{128, 128, 4, 1, 64, 3, true},
    TileShape{256, 256, 4, 1, 32, 2, true},
    TileShape{576, 192, 4, 1, 16, 1, true},
    // Decode: a block is one warp, and many blocks an SM keep the loads in flight.
    TileShape{64, 64, 1, 1, 32, 16, true},
    TileShape{128, 128, 1, 1, 32, 10, true},
    TileShape{256, 256, 1, 1, 16, 8, true},
    TileShape{576, 256, 1, 1, 16, 4, true},
};

/// For float32, SM 7.5 and odd layouts: any head size, on the ordinary arithmetic units.
inline constexpr TileShape kPlainTile{kMaxHeadSize, 128, 4, 1, 32, 2, true};

/// Whether scores need more than a band mask and a positive scale.
bool changes_scores(const Request& request);

bool fits_tensor_cores(const Config& config, int compute_capability);

/// An index in `kTiles`.
std::size_t choose_tile(const Request& request);

/// A sequence's keys go to as many blocks as give each `least_keys`, but at most `most`.
struct Splitting {
  int most = 1;
  int least_keys = 1;
};

/// The most items that valid lengths can make before keys are split.
std::int64_t most_items(const Request& request, TileShape shape);

/// `blocks` is how many the device runs at once.
Splitting choose_splitting(const Request& request, TileShape shape, int blocks);

}  // namespace regard::cuda
