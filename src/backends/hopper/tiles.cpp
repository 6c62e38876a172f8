#include "backends/hopper/tiles.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backends/hopper/splitting.hpp"

namespace regard::hopper {
namespace {

/// Sequences that are taken to be alike.
struct Group {
  double count;
  double queries;
  double keys;
  bool exact;  // Each has these lengths; otherwise they are means.
};

double mean_length(const Sequences& side, std::int64_t batch) {
  const auto tokens = static_cast<double>(side.tokens);
  const double share = side.layout == Layout::ragged ? tokens / static_cast<double>(batch) : tokens;
  return std::min(share, static_cast<double>(side.max_length));
}

/// One sequence as long as the caller's bounds, where they were given, and the rest: a single long
/// sequence among many short ones can be most of the work.
std::array<Group, 2> guess_lengths(const Batch& batch) {
  const auto count = static_cast<double>(batch.size);
  const Group mean{count, mean_length(batch.queries, batch.size),
                   mean_length(batch.keys, batch.size), !batch.keys.lengths && !batch.keys.offsets};
  const auto longest = [](const Sequences& side, double fallback) {
    return side.max_length < side.tokens ? static_cast<double>(side.max_length) : fallback;
  };
  const Group first{1, longest(batch.queries, mean.queries), longest(batch.keys, mean.keys), true};
  if (batch.size == 1) return {first, Group{}};
  const bool equal = batch.keys.offsets && batch.keys.max_length * batch.size == batch.keys.tokens;
  const auto others = [&](double all, double one) { return (all * count - one) / (count - 1); };
  return {first, Group{count - 1, others(mean.queries, first.queries),
                       others(mean.keys, first.keys), mean.exact || equal}};
}

/// Around a mean, the last tile is half empty on average.
double tiles_over(double length, int tile, bool exact) {
  return std::max(1.0, exact ? std::ceil(length / tile) : length / tile + 0.5);
}

double estimate(const Tile& tile, const Request& request, int multiprocessors) {
  const auto& [shape, per_query_tile, per_key_tile] = tile;
  const Window& window = request.batch.window;
  const std::int64_t right = request.config.causal ? 0 : window.right;
  const double band = window.left == Window::kUnbounded || right == Window::kUnbounded
                          ? std::numeric_limits<double>::infinity()
                          : static_cast<double>(window.left + right) + shape.rows();
  double items = 0;
  double total = 0;
  double longest = 0;
  for (const Group& group : guess_lengths(request.batch)) {
    if (group.count == 0) continue;
    const double hidden =
        request.config.causal ? std::max(group.queries - shape.rows(), 0.0) / 2 : 0;
    const double keys = std::min(group.keys - hidden, band);
    const double each =
        per_query_tile + per_key_tile * tiles_over(keys, shape.keys, group.exact || keys == band);
    const double count = group.count * request.config.num_heads *
                         tiles_over(group.queries, shape.rows(), group.exact);
    items += count;
    total += count * each;
    longest = std::max(longest, each);
  }
  const double blocks = multiprocessors * shape.blocks_per_sm;
  // A block that has its SM to itself runs faster, though latency keeps it from scaling.
  const double sharing = std::min(std::ceil(items / multiprocessors) / shape.blocks_per_sm, 1.0);
  return std::max(std::ceil(items / blocks) * total / items, longest) * std::sqrt(sharing);
}

std::size_t choose_plain(const Request& request, int multiprocessors) {
  const auto first = std::ranges::find_if(
      kTiles, [&](const Tile& tile) { return tile.shape.head_size >= request.config.head_size; });
  const auto end = std::find_if(first, kTiles.end(), [&](const Tile& tile) {
    return !tile.shape.plain() || tile.shape.head_size != first->shape.head_size;
  });
  // Tiles round differently, so under `batch_invariant` the batch may not decide.
  if (request.config.batch_invariant || request.batch.size == 0) return end - 1 - kTiles.begin();
  return std::min_element(first, end,
                          [&](const Tile& a, const Tile& b) {
                            return estimate(a, request, multiprocessors) <
                                   estimate(b, request, multiprocessors);
                          }) -
         kTiles.begin();
}

constexpr int kLargestPlainHead = 128;

bool fits_plain(const Config& config) {
  return config.head_size <= kLargestPlainHead && config.value_size == config.head_size &&
         config.kv_cache_dtype == config.dtype && !config.block_size && !config.has_sink &&
         !config.use_sparse && !config.use_mm_prefix && !config.has_softcap && !config.has_alibi &&
         !config.has_kv_scale;
}

/// Whether every sequence seems to fit this many packed rows.
bool fits_rows(const Request& request, int rows) {
  const auto& [config, batch, tensors, validate] = request;
  const int group = config.num_heads / config.num_kv_heads;
  if (config.use_sparse) return group <= rows;
  if (config.batch_invariant || batch.size == 0) return false;
  std::int64_t longest = batch.queries.max_length;
  if (batch.queries.layout == Layout::ragged && longest >= batch.queries.tokens) {
    // With no bound, tokens that divide evenly suggest a decoding step, and others a mixed one.
    const bool even = batch.queries.tokens % batch.size == 0 || batch.queries.tokens < batch.size;
    longest = even ? batch.queries.tokens / batch.size : batch.queries.tokens - batch.size + 1;
  }
  return longest * group <= rows;
}

/// Plain tiles cost less to start, and have exact sizes for vision heads. Packed ones share keys
/// among a group's heads, and can split them.
bool prefers_packed(const Request& request, int multiprocessors) {
  const auto& [config, batch, tensors, validate] = request;
  if (config.batch_invariant) return has_cache(config.attn_type);
  if (batch.size == 0) return false;
  const double queries = mean_length(batch.queries, batch.size);
  const double keys = mean_length(batch.keys, batch.size);
  const bool grouped = config.num_heads != config.num_kv_heads;
  if (keys <= 4 * queries) {
    // Causal tiles come longest first, a head at a time. The grid ends evenly only if the last head
    // has work enough to outlast its longest tile, and a packed head has its whole group's.
    constexpr double kLongPrompt = 2048;
    return grouped && config.causal && config.head_size > 96 && queries >= kLongPrompt;
  }
  if (grouped && queries < kRowsPerWarpgroup) return true;
  const double plain_items = static_cast<double>(batch.size) * config.num_heads *
                             std::ceil(queries / (2 * kRowsPerWarpgroup));
  const bool worth_splitting = keys > kSplittingCost;
  return worth_splitting && (queries <= kRowsPerWarp || plain_items < multiprocessors);
}

/// The memory is slow to deliver rows as short as one small head's, so two KV heads go together if
/// the copy engine can load them.
bool suits_two_kv_heads(const Request& request, TileShape shape) {
  const Config& config = request.config;
  return config.num_kv_heads % 2 == 0 && config.kv_cache_dtype == config.dtype &&
         box_keys(config, shape) != 0 && fits_rows(request, shape.rows());
}

std::size_t choose_packed(const Request& request) {
  const Config& config = request.config;
  const bool thin = fits_rows(request, kRowsPerWarpgroup);
  const auto suits = [&](const Tile& tile) {
    const TileShape& shape = tile.shape;
    return !shape.plain() && shape.head_size >= config.head_size &&
           shape.value_size >= config.value_size && (shape.latent() || shape.thin() == thin) &&
           (shape.kv_heads == 1 || suits_two_kv_heads(request, shape));
  };
  return std::ranges::find_if(kTiles, suits) - kTiles.begin();
}

}  // namespace

/// If paged, a power of two that divides both a block and a tile.
int box_keys(const Config& config, TileShape shape) {
  constexpr int kSmallest = 16;
  if (config.use_sparse) return 0;
  if (!config.block_size) return shape.keys;
  // A window's tiles begin on a box, so a large box wastes keys.
  const int largest = config.has_window ? 16 : 128;
  const int keys = std::gcd(std::gcd(*config.block_size, shape.keys), largest);
  return keys < kSmallest ? 0 : keys;
}

/// One decoding block draws all that the memory gives its SM, and fewer blocks need fewer splits.
/// A second hides the starts of short runs, and the work of gathering or widening keys.
int blocks_per_sm(const Request& request, TileShape shape) {
  const auto& [config, batch, tensors, validate] = request;
  if (!shape.thin() || batch.size == 0 || config.kv_cache_dtype != config.dtype ||
      box_keys(config, shape) == 0) {
    return shape.blocks_per_sm;
  }
  constexpr std::int64_t kShortRun = 256;
  const bool narrow = batch.window.left != Window::kUnbounded && batch.window.left <= kShortRun;
  return narrow || batch.keys.max_length <= kShortRun ? shape.blocks_per_sm : 1;
}

/// Both blocks walk all the keys that either needs, and each waits for the slower. That costs less
/// than it saves only on long runs of keys, and a decoding sequence would leave one block idle.
bool prefers_pairs(const Request& request, TileShape shape) {
  const auto& [config, batch, tensors, validate] = request;
  if (!shape.can_pair() || batch.size == 0 || config.batch_invariant || config.has_window ||
      config.kv_cache_dtype != config.dtype || box_keys(config, shape) == 0) {
    return false;
  }
  const int group = config.num_heads / config.num_kv_heads;
  const double queries = mean_length(batch.queries, batch.size);
  if (shape.latent()) return std::fmod(queries * group, 2 * shape.rows()) == 0;
  constexpr double kLongRun = 2048;
  constexpr double kMostWasted = 1.0 / 32;
  const double keys = mean_length(batch.keys, batch.size);
  const bool all_prompts = 2 * queries >= static_cast<double>(batch.queries.max_length) &&
                           queries * group >= 8 * shape.rows();
  return all_prompts && shape.value_size <= kLargestPlainHead && keys >= kLongRun &&
         shape.rows() <= kMostWasted * keys * group;
}

std::size_t choose_tile(const Request& request, int multiprocessors) {
  return fits_plain(request.config) && !prefers_packed(request, multiprocessors)
             ? choose_plain(request, multiprocessors)
             : choose_packed(request);
}

}  // namespace regard::hopper
