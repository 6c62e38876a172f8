#include "backends/cuda/tiles.hpp"

#include <algorithm>
#include <limits>

#include "core/integers.hpp"
#include "gpu/attention/scale.hpp"
#include "gpu/schedule/rows.hpp"

namespace regard::cuda {
namespace {

/// The rows that the typical tile would like to have.
std::int64_t wanted_rows(const Request& request) {
  const Config& config = request.config;
  const std::int64_t group = config.num_heads / config.num_kv_heads;
  if (config.use_sparse) return group;  // Each token has its own keys.
  // Tiles round differently, so under `batch_invariant` the batch may not decide.
  if (config.batch_invariant) return std::int64_t{4} * kStripRows;
  return divide_up(gpu::query_tokens(request), std::max<std::int64_t>(request.batch.size, 1)) *
         group;
}

/// The most keys that the queries of one tile see.
std::int64_t most_keys(const Request& request, TileShape shape) {
  const Batch& batch = request.batch;
  if (batch.indices) return batch.indices.shape[2];
  if (batch.window.left == Window::kUnbounded) return batch.keys.max_length;
  const std::int64_t queries = std::max<std::int64_t>(batch.queries.max_length, shape.rows());
  return std::min(batch.keys.max_length, batch.window.left + queries);
}

}  // namespace

bool changes_scores(const Request& request) {
  const Config& config = request.config;
  return config.has_softcap || config.has_alibi || config.has_mask || config.use_mm_prefix ||
         config.use_sparse || !request.batch.k_scale.is_identity() ||
         !gpu::is_plain_scale(request.batch.scale);
}

bool fits_tensor_cores(const Config& config, int compute_capability) {
  return compute_capability >= 80 && size_of(config.dtype) == 2 && !config.unaligned &&
         config.head_size % 8 == 0 && config.value_size % 8 == 0;
}

std::size_t choose_tile(const Request& request) {
  const Config& config = request.config;
  const std::int64_t rows = std::max<std::int64_t>(wanted_rows(request), 1);
  const bool general = changes_scores(request) || is_fp8(config.kv_cache_dtype);
  // The arithmetic that a tile spends on each key of a sequence, weighed by how well it runs.
  const auto cost = [&](const TileShape& shape) {
    if (shape.head_size < config.head_size || (general && !shape.general)) {
      return std::numeric_limits<double>::infinity();
    }
    const std::int64_t passes = divide_up(config.value_size, shape.value_size);
    // A key's loads cost about as much as 32 rows of products, and warps with no rows skip theirs.
    constexpr std::int64_t kLoadRows = 32;
    const std::int64_t warp_rows = std::int64_t{shape.strips} * kStripRows;
    const std::int64_t spent = divide_up(rows, warp_rows) * warp_rows +
                               divide_up(rows, shape.rows()) * (kLoadRows + shape.rows() / 8);
    return static_cast<double>(spent * passes * (shape.head_size + shape.value_size));
  };
  return std::ranges::min_element(kTiles, {}, cost) - kTiles.begin();
}

std::int64_t most_items(const Request& request, TileShape shape) {
  const Config& config = request.config;
  const std::int64_t tiles =
      gpu::most_tiles(request, gpu::rows_per_token(config, shape.rows()), shape.rows());
  return tiles * config.num_kv_heads * divide_up(config.value_size, shape.value_size);
}

Splitting choose_splitting(const Request& request, TileShape shape, int blocks) {
  const std::int64_t items = std::max<std::int64_t>(most_items(request, shape), 1);
  const std::int64_t keys = most_keys(request, shape);
  if (request.config.batch_invariant) return {};
  // Shorter runs spend too much on their start and their partial results.
  const int shortest = shape.warps == 1 ? 64 : 256;
  const std::int64_t to_fill = blocks / items;
  const std::int64_t fair_share = divide_up(keys, std::max<std::int64_t>(to_fill, 1));
  Splitting splitting{static_cast<int>(to_fill), shortest};
  // Decode batches are skewed, and one warp is slow on a long sequence. So unless the batch is
  // large enough to hide that, sequences are cut into short runs even when the device is full.
  constexpr int kSkewSplits = 16;
  constexpr int kShortRun = 256;
  if (shape.warps == 1 && to_fill < kSkewSplits && items < std::int64_t{kSkewSplits} * blocks) {
    splitting = {kSkewSplits,
                 static_cast<int>(std::clamp<std::int64_t>(fair_share, shortest, kShortRun))};
  }
  splitting.most = static_cast<int>(std::max<std::int64_t>(
      std::min<std::int64_t>(splitting.most, keys / splitting.least_keys), 1));
  return splitting;
}

}  // namespace regard::cuda
