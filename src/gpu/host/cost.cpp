#include "gpu/host/cost.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "gpu/host/bounds.hpp"

namespace regard::gpu {
namespace {

/// Of one token's keys and values.
double key_bytes(const Config& config) {
  const int channels = config.head_size + (config.use_mla ? 0 : config.value_size);
  return config.num_kv_heads * channels * static_cast<double>(size_of(config.kv_cache_dtype));
}

/// Around a mean, the last tile is half empty on average.
double tiles_over(double length, double tile, bool exact) {
  return std::max(1.0, exact ? std::ceil(length / tile) : length / tile + 0.5);
}

/// What a tile makes of some alike sequences, before their keys are split.
struct Tiled {
  double items;
  double tiles;     // Of one head of one sequence.
  double rows;      // In an item,
  double all_rows;  // and in a sequence's tiles.
  double results;   // Rows, over all heads and sequences.
  double busy;      // The share of an item's warps that have rows.
  double mean_key_tiles;
  double most_key_tiles;
  double row_bytes;  // Of queries and results.
  double key_bytes;
};

Tiled tiled(const Request& request, const Lengths& lengths, const Variant& variant, bool strips) {
  const auto& [config, batch, tensors, validate] = request;
  const auto& [count, queries, all_keys, exact] = lengths;
  const Tile& tile = variant.tile;
  const double height = strips ? tile.strip_rows : tile.rows * (variant.paired ? 2 : 1);
  const double per_token = rows_per_token(config, tile);
  const bool whole = exact || queries == 1 || config.use_sparse;
  const double rows = queries * per_token;
  const double tiles = tiles_over(rows, height, whole);

  // The first queries of a prompt see fewer keys than its last, up to a window's width.
  const double span = std::min(std::max(height / per_token, 1.0), queries);
  const std::int64_t right = config.causal ? 0 : batch.window.right;
  double most = all_keys;
  double read = all_keys;
  if (batch.window.left != Window::kUnbounded && right != Window::kUnbounded) {
    most = std::min(most, static_cast<double>(batch.window.left + right) + span);
    read = std::min(read, static_cast<double>(batch.window.left) + queries);
  }
  if (config.use_sparse && !config.batch_invariant) {
    most = std::min(most, static_cast<double>(batch.indices.shape[2]));
    read = std::min(read, most * queries);
  }
  const double shortfall = config.causal ? std::max(most - (all_keys - queries + span), 0.0) : 0;
  const double mean = most - shortfall * shortfall / 2 / std::max(queries - span, 1.0);

  const int both = config.head_size + config.value_size;
  const double row_bytes = config.num_heads * both * static_cast<double>(size_of(config.dtype));
  const double steps = tiles_over(rows, tile.row_step, whole) * tile.row_step;
  const double busy = std::min(rows, height) <= tile.strip_rows
                          ? busy_share(tile, static_cast<float>(tile.strip_rows))
                          : std::min(steps / (tiles * height - (height - tile.rows)), 1.0);
  return {count * tiles * head_parts(config, tile) * value_slices(config, tile),
          tiles,
          std::min(rows, height),
          rows,
          count * queries * config.num_heads,
          busy,
          tiles_over(mean, tile.keys, mean == most && (exact || most < all_keys)),
          tiles_over(most, tile.keys, exact || most < all_keys),
          count * queries * row_bytes,
          count * read * key_bytes(config)};
}

std::vector<Tiled> tiled(const Request& request, const Guess& guess, const Variant& variant,
                         bool strips = false) {
  std::vector<Tiled> groups;
  groups.reserve(guess.size());
  for (const Lengths& alike : guess) {
    if (alike.count > 0) groups.push_back(tiled(request, alike, variant, strips));
  }
  return groups;
}

double teams_of(const Variant& variant, int multiprocessors) {
  return multiprocessors * variant.tile.blocks_per_sm / (variant.paired ? 2.0 : 1.0);
}

float share_of(std::span<const Tiled> groups, double teams) {
  double all = 0;
  for (const Tiled& group : groups) all += group.items * group.most_key_tiles;
  return static_cast<float>(all / teams);
}

double splits_of(const Tiled& group, const Tile& tile, Cutting cutting) {
  const int run = std::max(cutting.run, shortest_run(tile, static_cast<int>(group.rows)));
  return std::ceil(group.most_key_tiles / run);
}

double splits_of(const Tiled& group, const Tile& tile, RunLengths runs) {
  return std::ceil(group.most_key_tiles / std::ceil(runs.of(tile, static_cast<int>(group.rows))));
}

// As the kernel's `Splitter` will decide.

bool left_whole(std::span<const Tiled> groups, const Tile& tile, double teams) {
  const double longest = std::ranges::max(groups, {}, &Tiled::most_key_tiles).most_key_tiles;
  return std::ranges::any_of(groups,
                             [](const Tiled& group) { return group.all_rows > kThinRows; }) &&
         stays_whole(tile, share_of(groups, teams), static_cast<int>(longest));
}

RunLengths own_runs(std::span<const Tiled> groups, const Tile& tile, double teams) {
  RunLengths runs{static_cast<float>(tile.slack_eighths) / 8 * share_of(groups, teams), false};
  double items = 0;
  double longest = 0;
  for (const Tiled& group : groups) {
    const double splits = splits_of(group, tile, runs);
    items += group.items * splits;
    longest = std::max(longest, std::ceil(group.most_key_tiles / splits));
  }
  const double step = tile.joins ? teams / tile.blocks_per_sm : teams;
  const double waves = std::max(std::ceil(items / step) * step / teams, 1.0);
  runs.uneven = waves * longest > std::ceil(runs.share);
  return runs;
}

/// Without those whose longer runs change nothing.
std::vector<Cutting> distinct_cuttings(std::span<const Tiled> groups, const Tile& tile,
                                       double teams) {
  const float share = share_of(groups, teams);
  double items = 0;
  bool tall = false;
  for (const Tiled& group : groups) {
    items += group.items;
    tall |= group.rows > tile.strip_rows;
  }
  std::vector<Cutting> all;
  for (const bool strips : {false, true}) {
    if (strips && !(tall && Cutting::tries_strips(tile, static_cast<float>(items / teams)))) break;
    double before = 0;
    for (int n = 0; n < Cutting::kTried; ++n) {
      const Cutting cutting = Cutting::nth(n, share, strips);
      double runs = 0;
      for (Tiled group : groups) {
        if (strips) group.rows = std::min<double>(group.rows, tile.strip_rows);
        runs += splits_of(group, tile, cutting);
      }
      if (std::exchange(before, runs) != runs) all.push_back(cutting);
      if (runs == static_cast<double>(groups.size())) break;
    }
  }
  return all;
}

/// One candidate, on any lengths.
class Estimator {
 public:
  Estimator(const Request& request, const Candidate& candidate, const BackendCosts& backend,
            int multiprocessors)
      : request_(request),
        candidate_(candidate),
        tile_(candidate.variant->tile),
        backend_(backend),
        paces_(paces_of(request.config, candidate, backend, multiprocessors)),
        multiprocessors_(multiprocessors) {}

  double operator()(const Guess& guess) const {
    const std::vector<Tiled> groups = tiled(request_, guess, *candidate_.variant);
    const double fixed = candidate_.variant->costs.start + staging(groups);
    if (!candidate_.split) return fixed + time(groups, Cutting{});
    return fixed + backend_.planning + (tile_.joins ? 0 : backend_.joining_apart) +
           split_time(guess, groups);
  }

 private:
  double split_time(const Guess& guess, std::span<const Tiled> groups) const {
    if (request_.config.batch_invariant) return time(groups, Cutting{});
    if (!follows_schedules(request_, tile_)) {
      return left_whole(groups, tile_, paces_.teams)
                 ? time(groups, Cutting{})
                 : time(groups, own_runs(groups, tile_, paces_.teams));
    }
    const auto room = static_cast<float>(partial_rows(request_, tile_, most_splits(request_, tile_),
                                                      multiprocessors_ * tile_.blocks_per_sm));
    std::vector<Tiled> strips;
    double least = std::numeric_limits<double>::infinity();
    for (const Cutting cutting :
         candidate_.cutting ? std::vector{*candidate_.cutting} : cuttings(groups)) {
      if (cutting.strips && strips.empty())
        strips = tiled(request_, guess, *candidate_.variant, true);
      const Demand asked = demand(cutting.strips ? strips : groups, cutting);
      if (asked.partial_rows <= room) least = std::min<double>(least, paces_.time(asked));
    }
    return least;
  }

  std::vector<Cutting> cuttings(std::span<const Tiled> groups) const {
    if (!demand(groups, Cutting{}).may_end_unevenly(paces_.teams)) return {Cutting{}};
    return distinct_cuttings(groups, tile_, paces_.teams);
  }

  double step(const Tiled& group) const {
    return paces_.step(static_cast<float>(group.busy), static_cast<float>(group.rows),
                       static_cast<float>(group.all_rows));
  }

  template <class Rule>
  Demand demand(std::span<const Tiled> groups, Rule rule) const {
    Demand all;
    for (const Tiled& group : groups) {
      const double splits = splits_of(group, tile_, rule);
      const double each = paces_.item + step(group) * std::max(group.mean_key_tiles / splits, 1.0);
      const double most = paces_.item + step(group) * std::ceil(group.most_key_tiles / splits);
      const double reads = group.tiles > 1 ? 1 + paces_.reread : 1;
      all.items += static_cast<float>(group.items * splits);
      all.total += static_cast<float>(group.items * splits * each);
      all.longest = std::max(all.longest, static_cast<float>(most));
      all.memory += static_cast<float>(moving(group.row_bytes + reads * group.key_bytes));
      all.partial_rows += static_cast<float>(splits > 1 ? splits * group.results : 0);
    }
    return all;
  }

  template <class Rule>
  double time(std::span<const Tiled> groups, Rule rule) const {
    return paces_.time(demand(groups, rule), static_cast<float>(overhang(groups)));
  }

  /// A thin plain tile takes heads in turn, so the last head's longest item starts near the end.
  double overhang(std::span<const Tiled> groups) const {
    if (!request_.config.causal || tile_.packed || tile_.rows > kThinRows) return 0;
    double least = std::numeric_limits<double>::infinity();
    for (const Tiled& group : groups) {
      const double head = group.tiles * (paces_.item + step(group) * group.mean_key_tiles);
      least =
          std::min(least, paces_.item + step(group) * group.most_key_tiles - head / paces_.teams);
    }
    return least;
  }

  double staging(std::span<const Tiled> groups) const {
    if (!candidate_.slow_loads || !can_stage(request_.config, tile_)) return 0;
    double bytes = 0;
    for (const Tiled& group : groups)
      bytes += group.all_rows >= kFewestStagedRows ? group.key_bytes : 0;
    // They are read, and written in two bytes for each element.
    const double moved = 1 + 2.0 / static_cast<double>(size_of(request_.config.kv_cache_dtype));
    return bytes == 0 ? 0 : backend_.staging + moving(moved * bytes);
  }

  double moving(double bytes) const { return candidate_.variant->costs.per_megabyte * bytes / 1e6; }

  const Request& request_;
  const Candidate& candidate_;
  const Tile& tile_;
  const BackendCosts& backend_;
  Paces paces_;
  int multiprocessors_;
};

}  // namespace

Paces paces_of(const Config& config, const Candidate& candidate, const BackendCosts& backend,
               int multiprocessors) {
  const auto& [name, kernel, tile, paired, costs] = *candidate.variant;
  const int page = std::gcd(config.block_size.value_or(0), tile.keys);
  const double loads =
      (candidate.slow_loads ? costs.slow_loads : costs.per_page * tile.keys / page) +
      costs.misaligned * (6 - std::log2(std::gcd(config.head_size, 64)));
  const double rules =
      (config.has_softcap ? costs.capped : 1) * (config.has_alibi ? costs.sloped : 1);
  const int parts = head_parts(config, tile) * value_slices(config, tile);
  const double memory = costs.per_megabyte / 1e6 * key_bytes(config) * tile.keys / parts;
  // However quick a lone block's arithmetic, one SM draws only about twice its share of the
  // memory's rate.
  const double thinnest = tile.packed ? memory * multiprocessors / 2 / costs.alone : 0;
  const auto single = [](double number) { return static_cast<float>(number); };
  return {.teams = single(teams_of(*candidate.variant, multiprocessors)),
          .blocks_per_sm = single(tile.blocks_per_sm),
          .item = single(costs.per_item),
          .key_tile = single(costs.per_key_tile * rules),
          .resting = single(costs.resting),
          .alone = single(costs.alone),
          .tail = single(backend.tail),
          .loads = single(loads),
          .staged_loads = single(candidate.slow_loads && can_stage(config, tile) ? 0 : loads),
          .thinnest = single(thinnest),
          .memory = single(memory),
          .reread = single(backend.reread),
          .joining = single(backend.joining),
          .partial_row = single(backend.per_partial_row * config.value_size / 128)};
}

std::vector<Cutting> list_cuttings(const Request& request, const Guess& guess,
                                   const Candidate& candidate, int multiprocessors) {
  const Variant& variant = *candidate.variant;
  if (!candidate.split || request.config.batch_invariant ||
      !follows_schedules(request, variant.tile))
    return {};
  return distinct_cuttings(tiled(request, guess, variant), variant.tile,
                           teams_of(variant, multiprocessors));
}

double estimate(const Request& request, std::span<const Guess> guesses, const Candidate& candidate,
                const BackendCosts& backend, int multiprocessors) {
  // What counts is a layer's time, so a microsecond lost in a very short call is no great share.
  constexpr double kRestOfLayer = 20e3;
  const Estimator time_of(request, candidate, backend, multiprocessors);
  double product = 1;
  for (const Guess& guess : guesses) product *= kRestOfLayer + time_of(guess);
  return std::pow(product, 1 / static_cast<double>(guesses.size())) - kRestOfLayer;
}

}  // namespace regard::gpu
