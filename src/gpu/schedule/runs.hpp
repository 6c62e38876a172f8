// How long a sequence's runs of keys should be. The kernels follow these rules on the real lengths,
// and the host on its guess of them.
#pragma once

#include <algorithm>

#include "gpu/tile/tile.hpp"

namespace regard::gpu {

/// A sequence with no more rows than this is thin: it waits for memory, not for arithmetic.
inline constexpr int kThinRows = 64;

/// Where runs are short, a block makes about this many rows of partial results: eight runs of a
/// tile with `kFewestRows` or fewer, or fewer runs of a taller one.
inline constexpr int kPartialRowsPerBlock = 128;
inline constexpr int kFewestRows = 16;

// Under `batch_invariant` a sequence is split by its own lengths alone, if it is thin and decoding.
inline constexpr int kInvariantQueries = 4;
inline constexpr int kInvariantRun = 1024;
inline constexpr int kInvariantSplits = 16;

constexpr int invariant_splits(const Tile& tile, int queries, int rows, int key_tiles) {
  if (queries > kInvariantQueries || rows > kThinRows) return 1;
  return std::min((key_tiles - 1) / (kInvariantRun / tile.keys) + 1, int{kInvariantSplits});
}

// Sharing a run of keys costs each of its queries a partial result, so it must be this long, and
// spare the reading of this many keys. A sequence can have a shared run at each level of nesting.
inline constexpr int kShortestShare = 128;
inline constexpr int kFewestSpared = 1024;
inline constexpr int kShareLevels = 3;

/// The keys of a sequence with this many rows are read often enough to be worth staging.
inline constexpr int kFewestStagedRows = 768;

/// A larger batch is not prepared: its kernel makes the schedule.
inline constexpr int kSequenceBits = 14;
inline constexpr int kMostPreparedSequences = 1 << kSequenceBits;

/// In key tiles. A partial result costs in proportion to its rows.
constexpr int shortest_run(const Tile& tile, int rows) {
  return std::max((tile.shortest_run + 4 * rows) / tile.keys, 1);
}

/// Whether a batch with prompts is better not split by its own kernel. A block speeds up as its
/// neighbours on the SM finish, so its `longest` item may be two shares.
constexpr bool stays_whole(const Tile& tile, float share, int longest) {
  return tile.blocks_per_sm > 1 &&
         static_cast<float>(longest - shortest_run(tile, tile.rows)) <= 2 * share;
}

/// For a kernel that makes its own schedule, and has no time for a forecast.
///
/// A block's share is the batch's key tiles over the number of blocks. If runs of about one share
/// fill the grid evenly, as they do when sequences are alike, nothing is cut finer. Otherwise runs
/// are short, so that the blocks finish together whatever the order.
struct RunLengths {
  float share;  // With the slack.
  bool uneven;

  /// In key tiles, before rounding up, for a tile with this many real rows.
  constexpr float of(const Tile& tile, int rows) const {
    const int part = uneven ? std::clamp(rows, int{kFewestRows}, int{kPartialRowsPerBlock})
                            : kPartialRowsPerBlock;
    return std::max(share * static_cast<float>(part) / kPartialRowsPerBlock,
                    static_cast<float>(shortest_run(tile, rows)));
  }
};

}  // namespace regard::gpu
