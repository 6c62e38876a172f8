#include "gpu/host/cost.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "gpu/host/bounds.hpp"
#include "gpu/schedule/runs.hpp"

namespace regard::gpu {
namespace {

/// What loading adds to each key tile.
double load_cost(const Config& config, const Candidate& candidate) {
  const auto& [name, kernel, tile, paired, costs] = *candidate.variant;
  const int page = std::gcd(config.block_size.value_or(0), tile.keys);
  return (candidate.slow_loads ? costs.slow_loads : costs.per_page * tile.keys / page) +
         costs.misaligned * (6 - std::log2(std::gcd(config.head_size, 64)));
}

/// What an item of so many rows pays to leave partial results.
double partial_cost(const BackendCosts& backend, const Tile& tile, double rows) {
  return backend.per_partial_row * rows * tile.value_size / 128;
}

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
  double tiles;  // Of one head of one sequence.
  double rows;   // In an item.
  double busy;   // The share of an item's warps that have rows.
  double mean_key_tiles;
  double most_key_tiles;
  double bytes;
};

Tiled tiled(const Request& request, const Lengths& lengths, const Variant& variant, double reread) {
  const auto& [config, batch, tensors, validate] = request;
  const auto& [count, queries, all_keys, exact] = lengths;
  const Tile& tile = variant.tile;
  const double height = tile.rows * (variant.paired ? 2 : 1);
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
  return {count * tiles * head_parts(config, tile) * value_slices(config, tile),
          tiles,
          std::min(rows, height),
          std::min(steps / (tiles * height - (height - tile.rows)), 1.0),
          tiles_over(mean, tile.keys, mean == most && (exact || most < all_keys)),
          tiles_over(most, tile.keys, exact || most < all_keys),
          count * (queries * row_bytes + read * key_bytes(config) * (tiles > 1 ? 1 + reread : 1))};
}

/// As the kernel's `Splitter` will cut them.
std::vector<double> splits_of(const Request& request, std::span<const Tiled> groups,
                              const Tile& tile, double teams) {
  std::vector<double> splits(groups.size(), 1);
  if (request.config.batch_invariant) return splits;
  RunLengths runs{};
  for (const Tiled& group : groups)
    runs.share +=
        static_cast<float>(tile.slack_eighths / 8.0 * group.items * group.most_key_tiles / teams);
  for (const bool uneven : {false, true}) {
    runs.uneven = uneven;
    double items = 0;
    double longest = 0;
    for (std::size_t n = 0; n < groups.size(); ++n) {
      const double run = std::ceil(runs.of(tile, static_cast<int>(groups[n].rows)));
      splits[n] = std::ceil(groups[n].most_key_tiles / run);
      items += groups[n].items * splits[n];
      longest = std::max(longest, std::ceil(groups[n].most_key_tiles / splits[n]));
    }
    const double step = tile.joins ? teams / tile.blocks_per_sm : teams;
    if (std::max(std::ceil(items / step) * step / teams, 1.0) * longest <= std::ceil(runs.share))
      break;
  }
  return splits;
}

double mean_length(const Sequences& side, double batch) {
  const auto tokens = static_cast<double>(side.tokens);
  return std::min(side.layout == Layout::ragged ? tokens / batch : tokens,
                  static_cast<double>(side.max_length));
}

/// An engine's step: prompts as long as the bound, and sequences that are decoding. Any of them may
/// have as many keys as the bound allows, so one is taken to, and the others half as many.
Guess guess_step(const Batch& batch, double queries, double longest) {
  const auto count = static_cast<double>(batch.size);
  const auto keys = static_cast<double>(batch.keys.max_length);
  const double cached = std::max(keys - longest, 0.0) / 2;
  if (4 * queries >= longest) {
    const double others = (queries * count - longest) / (count - 1);
    return {{1, longest, keys}, {count - 1, others, others + cached, others == longest}};
  }
  const double prompts = std::max((queries - 1) * count / (longest - 1), 1.0);
  return {{prompts, longest, longest + cached}, {1, 1, keys}, {count - prompts - 1, 1, keys / 2}};
}

/// Long, middling and short sequences in equal numbers.
Guess ragged(double count, double queries, double longest) {
  const double most = std::ceil(count / 3);
  const double fewest = std::floor(count / 3);
  return {{most, queries, longest},
          {count - most - fewest, queries, 0.6 * longest},
          {fewest, queries, 0.25 * longest}};
}

Guess guess_from_bounds(const Request& request) {
  const Batch& batch = request.batch;
  // Tiles round differently, so under `batch_invariant` a typical batch decides, and not this one.
  if (request.config.batch_invariant || batch.size == 0) {
    Guess typical{{8, 2048, 2048}};
    if (has_cache(request.config.attn_type)) typical.push_back({128, 1, 2048});
    return typical;
  }
  const auto count = static_cast<double>(batch.size);
  const double queries = mean_length(batch.queries, count);
  const double keys = mean_length(batch.keys, count);
  if (batch.size == 1) return {{1, queries, keys}};

  const auto bound = [](const Sequences& side, double fallback) {
    return side.max_length < side.tokens ? static_cast<double>(side.max_length) : fallback;
  };
  if (batch.keys.layout == Layout::paged) {
    // With no bound, tokens that divide evenly suggest a decoding step, and others a mixed one.
    const bool even = queries < 1 || queries == std::floor(queries);
    const double each = std::max(queries, 1.0);
    return guess_step(batch, each, bound(batch.queries, even ? each : (each - 1) * count + 1));
  }
  // One sequence as long as the bounds, since among many short ones it can be most of the work.
  const Lengths first{1, bound(batch.queries, queries), bound(batch.keys, keys)};
  const auto others = [&](double all, double one) { return (all * count - one) / (count - 1); };
  const bool equal = batch.keys.offsets ? batch.keys.max_length * batch.size == batch.keys.tokens
                                        : !batch.keys.lengths;
  return {first, {count - 1, others(queries, first.queries), others(keys, first.keys), equal}};
}

double time_of(const Request& request, const Guess& lengths, const Candidate& candidate,
               const BackendCosts& backend, int multiprocessors) {
  const auto& [name, kernel, tile, paired, costs] = *candidate.variant;
  const int blocks = multiprocessors * tile.blocks_per_sm;
  const double teams = paired ? blocks / 2.0 : blocks;
  std::vector<Tiled> groups;
  groups.reserve(lengths.size());
  for (const Lengths& alike : lengths) {
    if (alike.count > 0)
      groups.push_back(tiled(request, alike, *candidate.variant, backend.reread));
  }
  std::vector<double> splits;
  if (candidate.split) splits = splits_of(request, groups, tile, teams);
  const auto ways = [&](std::size_t n) { return candidate.split ? splits[n] : 1; };

  double items = 0;
  for (std::size_t n = 0; n < groups.size(); ++n) items += groups[n].items * ways(n);
  const double neighbours =
      std::min<double>(std::ceil(items / multiprocessors), tile.blocks_per_sm) - 1;
  const double pace =
      costs.alone + (1 - costs.alone) * neighbours / std::max(tile.blocks_per_sm - 1, 1);

  const double loads = load_cost(request.config, candidate);
  double total = 0;
  double longest = 0;
  double overhang = std::numeric_limits<double>::infinity();
  double bytes = 0;
  bool joins = false;
  for (std::size_t n = 0; n < groups.size(); ++n) {
    const Tiled& group = groups[n];
    const double own_rows = std::min<double>(group.rows, tile.rows);
    const double fixed =
        pace * costs.per_item + partial_cost(backend, tile, ways(n) > 1 ? own_rows : 0);
    const bool staged = candidate.slow_loads && can_stage(request.config, tile) &&
                        group.tiles * group.rows >= kFewestStagedRows;
    const double step =
        pace * costs.per_key_tile * std::lerp(costs.resting, 1, group.busy) + (staged ? 0 : loads);
    const double each = ways(n) * fixed + step * group.mean_key_tiles;
    const double most = fixed + step * std::ceil(group.most_key_tiles / ways(n));
    total += group.items * each;
    longest = std::max(longest, most);
    overhang = std::min(overhang, most - group.tiles * each / teams);
    bytes += group.bytes;
    joins |= ways(n) > 1;
  }

  // Alike items end in whole waves. Others are dealt out as blocks come free, and leave a tail.
  const double waves = items / teams;
  const double mean = total / items;
  const double spread = std::clamp(2 * (1 - mean / longest), 0.0, 1.0);
  double end = std::lerp((std::ceil(waves) - waves) * mean, backend.tail * longest, spread);
  // A plain tile takes heads in turn, so the last head's longest item starts near the end.
  if (request.config.causal && !tile.packed) end = std::max(end, overhang);
  const double arithmetic = std::max(waves * mean + end, longest);
  const double memory = costs.per_megabyte * bytes / 1e6;
  // The longer of the two, and a little more where they are close.
  const double both = std::sqrt(std::hypot(arithmetic * arithmetic, memory * memory));
  const double splitting =
      backend.planning + (joins ? backend.joining : 0) + (tile.joins ? 0 : backend.joining_apart);
  return costs.start + both + (candidate.split ? splitting : 0);
}

}  // namespace

Paces paces_of(const Config& config, const Candidate& candidate, const BackendCosts& backend,
               double queries, int multiprocessors) {
  const auto& [name, kernel, tile, paired, costs] = *candidate.variant;
  const double loads = load_cost(config, candidate);
  const double rows = std::min<double>(tile.rows, queries * rows_per_token(config, tile));
  const double busy = std::ceil(rows / tile.row_step) * tile.row_step / tile.rows;
  const double step = costs.per_key_tile * std::lerp(costs.resting, 1, busy);
  const int parts = head_parts(config, tile) * value_slices(config, tile);
  const double memory = costs.per_megabyte / 1e6 * key_bytes(config) * tile.keys / parts;
  // Timings of split keys say little of a lone block. However quick its arithmetic, it waits for
  // each load, and one SM draws only about twice its share of the memory's rate.
  const double alone = std::max(costs.alone, 0.4);
  const bool thin = tile.joins || queries * rows_per_token(config, tile) <= kThinRows;
  const double least = thin ? memory * multiprocessors / 2 : 0;
  return {.alone = static_cast<float>(std::max(alone * step + loads, least)),
          .full = static_cast<float>(std::max(step + loads, least)),
          .memory = static_cast<float>(memory),
          .joining = static_cast<float>(backend.joining),
          .item = static_cast<float>(costs.per_item + partial_cost(backend, tile, rows))};
}

std::vector<Guess> guess_lengths(const Request& request) {
  std::vector<Guess> guesses{guess_from_bounds(request)};
  if (!request.config.block_size || request.config.batch_invariant) return guesses;
  const Guess first = guesses[0];
  const Batch& batch = request.batch;
  const auto count = static_cast<double>(batch.size);
  const auto bound = static_cast<double>(batch.keys.max_length);
  if (std::ranges::all_of(first, &Lengths::decoding)) {
    // An engine bounds a step by the longest context that it serves, which is seldom reached.
    for (const double keys : {2 * kShortContext, kShortContext / 4})
      guesses.push_back(ragged(count, first[0].queries, std::min(keys, bound)));
  } else if (count > 1 && first[0].queries * count > static_cast<double>(query_tokens(request))) {
    // The keys may all be those of a sequence that is decoding, beside prompts that have no others.
    Guess& fresh = guesses.emplace_back(first);
    for (Lengths& some : fresh) some.keys = some.decoding() ? some.keys : some.queries;
    if (std::ranges::none_of(fresh, &Lengths::decoding)) fresh.push_back({1, 1, bound});
  }
  return guesses;
}

double estimate(const Request& request, std::span<const Guess> guesses, const Candidate& candidate,
                const BackendCosts& backend, int multiprocessors) {
  // What counts is a layer's time, so a microsecond lost in a very short call is no great share.
  constexpr double kRestOfLayer = 20e3;
  double product = 1;
  for (const Guess& guess : guesses)
    product *= kRestOfLayer + time_of(request, guess, candidate, backend, multiprocessors);
  return std::pow(product, 1 / static_cast<double>(guesses.size())) - kRestOfLayer;
}

}  // namespace regard::gpu
