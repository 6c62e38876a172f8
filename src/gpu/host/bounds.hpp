// Bounds on the items and splits that a request can make, which size its grid and its workspace.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/integers.hpp"
#include "gpu/schedule/runs.hpp"
#include "regard/request.hpp"

namespace regard::gpu {

/// Tickets, and a sequence's rows, are counted in 32 bits.
inline constexpr std::int64_t kMostItems = 1 << 30;

/// With the padding.
inline std::int64_t query_tokens(const Request& request) {
  return request.tensors.q.shape[0] * request.tensors.q.shape[1];
}

/// With `indices` each query has its own keys, and so its own tiles.
inline int rows_per_token(const Config& config, const Tile& tile) {
  const int group = tile.packed ? config.num_heads / config.num_kv_heads : 1;
  return config.use_sparse ? round_up(group, tile.rows) : group;
}

/// The items that lie side by side over the heads.
inline int head_parts(const Config& config, const Tile& tile) {
  return tile.packed ? config.num_kv_heads / tile.kv_heads : config.num_heads;
}

inline int value_slices(const Config& config, const Tile& tile) {
  return divide_up(config.value_size, tile.value_size);
}

/// The most items that valid lengths can make before any keys are split.
inline std::int64_t most_items(const Request& request, const Tile& tile) {
  const Config& config = request.config;
  // Each sequence may end in a short tile.
  const std::int64_t rows =
      query_tokens(request) * rows_per_token(config, tile) + request.batch.size * (tile.rows - 1);
  return rows / tile.rows * head_parts(config, tile) * value_slices(config, tile);
}

/// The most runs that one tile's keys can be cut into.
inline std::int64_t most_splits(const Request& request, const Tile& tile) {
  const Batch& batch = request.batch;
  if (!tile.packed || batch.size == 0) return 1;
  // The caller's bound is only a hint, and must not change an invariant result.
  if (request.config.batch_invariant) {
    if (rows_per_token(request.config, tile) > kThinRows) return 1;
    const int run = kInvariantRun / tile.keys * tile.keys;
    return std::clamp<std::int64_t>(divide_up(batch.keys.tokens, run), 1, kInvariantSplits);
  }
  std::int64_t keys = std::max<std::int64_t>(batch.keys.max_length, 1);
  if (batch.indices) keys = std::clamp<std::int64_t>(batch.indices.shape[2], 1, keys);
  if (batch.window.left != Window::kUnbounded) keys = std::min(keys, batch.window.left + tile.rows);
  return divide_up(keys, shortest_run(tile, 1) * tile.keys);
}

/// For a step so small that the host can schedule it, the runs of each sequence; else 0. Here and
/// below, `splits` is `most_splits` or, for a plan that does not split, 1.
inline int fixed_splits(const Request& request, const Tile& tile, std::int64_t splits, int blocks) {
  const auto& [config, batch, tensors, validate] = request;
  const bool one_tile_each = batch.queries.tokens * rows_per_token(config, tile) <= tile.rows;
  if (!tile.joins || !one_tile_each || batch.size == 0 || config.batch_invariant) return 0;
  const int parts = head_parts(config, tile);
  if (batch.size == 1) return static_cast<int>(std::clamp<std::int64_t>(blocks / parts, 1, splits));
  return splits == 1 && batch.size * parts <= blocks ? 1 : 0;
}

/// The rows of partial results that a plan sets aside, with `sharing_rows` if it is prepared.
inline std::int64_t partial_rows(const Request& request, const Tile& tile, std::int64_t splits,
                                 int blocks, std::int64_t sharing = 0) {
  if (splits == 1) return sharing;
  const Config& config = request.config;
  const std::int64_t tokens = query_tokens(request);
  if (config.batch_invariant)
    return std::min(tokens, request.batch.size * kInvariantQueries) * config.num_heads * splits;
  const std::int64_t queries = sharing != 0 ? tokens : divide_up(tokens, request.batch.size);
  const std::int64_t mean_rows = queries * rows_per_token(config, tile);
  const std::int64_t per_block =
      tile.kv_heads * std::min<std::int64_t>(mean_rows * (kPartialRowsPerBlock / kFewestRows),
                                             std::max(kPartialRowsPerBlock, tile.rows));
  const std::int64_t all = per_block * divide_up(blocks, value_slices(config, tile));
  // Rounding up can at most double a sequence's number of runs.
  return sharing + std::min(tokens * config.num_heads * std::min(splits, all), 2 * all);
}

/// Whether a schedule that is made ahead would be followed. Lists of keys are made at each run, so
/// a stale one could lead to a list that was never written.
inline bool follows_schedules(const Request& request, const Tile& tile) {
  return tile.scheduled && !request.config.use_sparse && query_tokens(request) != 0 &&
         request.batch.size != 0 && request.batch.size <= kMostPreparedSequences;
}

/// Whether the keys of a sequence with `kFewestStagedRows` are staged, if they are slow to load.
inline bool can_stage(const Config& config, const Tile& tile) {
  return tile.stages_keys && !config.use_sparse;
}

/// Whether its sequences may be few enough rows for their real lengths to decide on splitting.
inline bool may_be_decoding(const Request& request) {
  constexpr std::int64_t kMostQueries = 16;
  return query_tokens(request) <= kMostQueries * request.batch.size;
}

/// The rows of partial results that a prepared plan adds for shared runs; 0 if it shares none.
/// Scores that depend on a query's place cannot be shared, and a full tile gains nothing by it.
inline std::int64_t sharing_rows(const Request& request, const Tile& tile, int team_rows) {
  constexpr std::int64_t kAmpleBytes = 32 << 20;
  constexpr std::int64_t kMostRows = 1 << 24;
  const auto& [config, batch, tensors, validate] = request;
  const std::int64_t queries = team_rows / 2 / rows_per_token(config, tile);
  if (!batch.block_table || config.batch_invariant || batch.alibi_slopes || batch.mask ||
      batch.block_mask || batch.prefix_ranges ||
      (batch.size - 1) * batch.keys.max_length < kFewestSpared) {
    return 0;
  }
  const std::int64_t level =
      std::min(query_tokens(request), batch.size * queries) * config.num_heads;
  const std::int64_t own = batch.window.left == Window::kUnbounded ? 1 : 2;
  // A large step has room for one level of its decoding sequences, and a small one for all.
  const std::int64_t least =
      (own + 1) * (may_be_decoding(request) ? level : batch.size * config.num_heads);
  const std::int64_t ample = kAmpleBytes / (config.value_size * static_cast<int>(sizeof(float)));
  return std::min({(own + kShareLevels) * level, std::max(least, ample), kMostRows});
}

}  // namespace regard::gpu
