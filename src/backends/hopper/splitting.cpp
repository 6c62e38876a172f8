#include "backends/hopper/splitting.hpp"

#include <algorithm>

#include "core/integers.hpp"
#include "gpu/schedule/rows.hpp"

namespace regard::hopper {
namespace {

/// Then a long sequence brings many query tiles, which fill the grid without any splitting.
bool keys_follow_queries(const Batch& batch) {
  const bool each_has_a_row = batch.queries.layout == Layout::dense || batch.size == 1;
  if (each_has_a_row) return batch.keys.max_length <= 2 * batch.queries.tokens;
  return batch.keys.layout == Layout::ragged && batch.keys.tokens <= batch.queries.tokens;
}

}  // namespace

int rows_per_token(const Config& config, TileShape shape) {
  return shape.plain() ? 1 : gpu::rows_per_token(config, shape.rows());
}

std::int64_t most_items(const Request& request, TileShape shape) {
  const Config& config = request.config;
  return gpu::most_tiles(request, rows_per_token(config, shape), shape.rows()) *
         (shape.plain() ? config.num_heads : config.num_kv_heads / shape.kv_heads);
}

std::int64_t most_splits(const Request& request, TileShape shape, int multiprocessors) {
  const Batch& batch = request.batch;
  if (shape.plain() || batch.size == 0) return 1;
  // The caller's bound is only a hint, and must not change an invariant result.
  if (request.config.batch_invariant) {
    if (rows_per_token(request.config, shape) > kRowsPerWarpgroup) return 1;
    const int run = kInvariantRun / shape.keys * shape.keys;
    return std::clamp<std::int64_t>(divide_up(batch.keys.tokens, run), 1, kInvariantSplits);
  }
  if (keys_follow_queries(batch)) return 1;
  std::int64_t keys = batch.keys.max_length;
  const auto items = static_cast<double>(most_items(request, shape));
  if (batch.indices) {
    // Lists are mostly full, and so alike.
    if (4 * items >= 3 * multiprocessors) return 1;
    keys = std::min(keys, batch.indices.shape[2]);
  }
  if (batch.window.left != Window::kUnbounded)
    keys = std::min(keys, batch.window.left + shape.rows());
  const int run = std::max(shortest_run(1) / shape.keys, 1) * shape.keys;
  // Some 56 blocks draw all that the memory gives. If sequences are half as long as they may be,
  // splitting saves only this share of the longest one's time.
  const double saved = 1 - std::min(items / 112, 0.5);
  return saved * static_cast<double>(keys) <= kSplittingCost ? 1 : divide_up(keys, run);
}

int fixed_splits(const Request& request, TileShape shape, std::int64_t splits, int blocks) {
  const auto& [config, batch, tensors, validate] = request;
  const bool one_tile_each = batch.queries.tokens * rows_per_token(config, shape) <= shape.rows();
  if (!shape.thin() || !one_tile_each || batch.size == 0 || config.batch_invariant) return 0;
  const int heads = config.num_kv_heads / shape.kv_heads;
  if (batch.size == 1) return static_cast<int>(std::clamp<std::int64_t>(blocks / heads, 1, splits));
  return splits == 1 && batch.size * heads <= blocks ? 1 : 0;
}

std::int64_t partial_rows(const Request& request, TileShape shape, std::int64_t splits,
                          int blocks) {
  if (splits == 1) return 0;
  const Config& config = request.config;
  const std::int64_t tokens = gpu::query_tokens(request);
  if (config.batch_invariant)
    return std::min(tokens, request.batch.size * kInvariantQueries) * config.num_heads * splits;
  // Rounding up can at most double a sequence's number of runs.
  const std::int64_t mean_rows =
      divide_up(tokens, request.batch.size) * rows_per_token(config, shape);
  const std::int64_t per_block =
      shape.kv_heads * std::min<std::int64_t>(mean_rows * (kPartialRowsPerBlock / kRowsPerWarp),
                                              std::max(kPartialRowsPerBlock, shape.rows()));
  return std::min(tokens * config.num_heads * std::min(splits, blocks * per_block),
                  2 * per_block * blocks);
}

}  // namespace regard::hopper
