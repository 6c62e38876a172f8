// Bounds on the items and splits that a request can make, which size its grid and its workspace.
#pragma once

#include <cstdint>

#include "gpu/tile/tile.hpp"
#include "regard/request.hpp"

namespace regard::gpu {

/// With the padding.
std::int64_t query_tokens(const Request& request);

/// With `indices` each query has its own keys, and so its own tiles.
int rows_per_token(const Config& config, const Tile& tile);

/// The items that lie side by side over the heads, and how many slices the values make of each.
int head_parts(const Config& config, const Tile& tile);
int value_slices(const Config& config, const Tile& tile);

/// The most items that valid lengths can make before any keys are split.
std::int64_t most_items(const Request& request, const Tile& tile);

/// The most runs that one tile's keys can be cut into.
std::int64_t most_splits(const Request& request, const Tile& tile);

/// For a step so small that the host can schedule it, the runs of each sequence; else 0. Here and
/// below, `splits` is `most_splits` or, for a plan that does not split, 1.
int fixed_splits(const Request& request, const Tile& tile, std::int64_t splits, int blocks);

/// The rows of partial results that a plan sets aside.
std::int64_t partial_rows(const Request& request, const Tile& tile, std::int64_t splits,
                          int blocks);

}  // namespace regard::gpu
