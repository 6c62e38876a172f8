#include "gpu/host/guess.hpp"

#include <algorithm>
#include <cmath>

#include "gpu/host/bounds.hpp"

namespace regard::gpu {
namespace {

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

}  // namespace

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

}  // namespace regard::gpu
