// How far a packed tile's keys may be split. The kernel decides how far they are: splitting.cuh.
#pragma once

#include <cstdint>

#include "backends/hopper/tile_shape.hpp"
#include "regard/request.hpp"

namespace regard::hopper {

/// A run of keys is worth its start and its partial result only from this length on.
constexpr int shortest_run(int rows) { return 128 + 4 * rows; }

/// Planning the runs and joining their results take as long as a block takes over this many keys.
inline constexpr int kSplittingCost = 576;

/// Where runs are short, a block makes about this many rows of partial results: eight runs of a
/// tile with one warp's rows, or fewer of a taller one.
inline constexpr int kPartialRowsPerBlock = 128;

// Under `batch_invariant` a sequence is split by its own lengths alone, if it is decoding and
// its rows fit one warpgroup.
inline constexpr int kInvariantQueries = 4;
inline constexpr int kInvariantRun = 1024;
inline constexpr int kInvariantSplits = 16;

int rows_per_token(const Config& config, TileShape shape);

/// The most query tiles that valid lengths can make, counting each head, before any is split.
std::int64_t most_items(const Request& request, TileShape shape);

/// The most runs that are worth making of one tile's keys; 1 if this request is never split.
std::int64_t most_splits(const Request& request, TileShape shape, int multiprocessors);

/// For a step so small that the host can schedule it, the runs of each sequence; else 0. `splits`
/// is `most_splits`.
int fixed_splits(const Request& request, TileShape shape, std::int64_t splits, int blocks);

/// The rows of partial results that a plan sets aside, on a grid of `blocks`.
std::int64_t partial_rows(const Request& request, TileShape shape, std::int64_t splits, int blocks);

}  // namespace regard::hopper
