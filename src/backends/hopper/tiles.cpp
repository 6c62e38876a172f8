#include "backends/hopper/tiles.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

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
                          : static_cast<double>(window.left + right) + shape.queries();
  double items = 0;
  double total = 0;
  double longest = 0;
  for (const Group& group : guess_lengths(request.batch)) {
    if (group.count == 0) continue;
    const double hidden =
        request.config.causal ? std::max(group.queries - shape.queries(), 0.0) / 2 : 0;
    const double keys = std::min(group.keys - hidden, band);
    const double each =
        per_query_tile + per_key_tile * tiles_over(keys, shape.keys, group.exact || keys == band);
    const double count = group.count * request.config.num_heads *
                         tiles_over(group.queries, shape.queries(), group.exact);
    items += count;
    total += count * each;
    longest = std::max(longest, each);
  }
  const double blocks = multiprocessors * shape.blocks_per_sm;
  // A block that has its SM to itself runs faster, though latency keeps it from scaling.
  const double sharing = std::min(std::ceil(items / multiprocessors) / shape.blocks_per_sm, 1.0);
  return std::max(std::ceil(items / blocks) * total / items, longest) * std::sqrt(sharing);
}

}  // namespace

std::size_t choose_tile(const Request& request, int multiprocessors) {
  const auto first = std::ranges::find_if(
      kTiles, [&](const Tile& tile) { return tile.shape.head_size >= request.config.head_size; });
  const auto end = std::find_if(first, kTiles.end(), [&](const Tile& tile) {
    return tile.shape.head_size != first->shape.head_size;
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

}  // namespace regard::hopper
