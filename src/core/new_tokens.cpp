#include "core/new_tokens.hpp"

#include <algorithm>
#include <array>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "core/arguments.hpp"
#include "core/indices.hpp"
#include "core/scalar.hpp"
#include "core/strides.hpp"
#include "core/tensors.hpp"
#include "core/text.hpp"
#include "regard/limits.hpp"

namespace regard {
namespace {

void check_rows(std::string_view name, const TensorView& rows, const TensorView& q,
                const TensorView& cache) {
  TensorView wanted = q;
  for (const int back : {1, 2}) wanted.shape[q.rank - back] = cache.shape[cache.rank - back];
  Argument(name, rows)
      .on(q.device)
      .of({q.dtype})
      .shaped_as(wanted, "q's tokens, with the cache's heads and size");
}

void check_tables(const Config& config, const Tensors& tensors, const NewTokens& tokens) {
  const TensorView& q = tensors.q;
  if (!tokens.cos && !tokens.sin) {
    const char* given = tokens.positions           ? "positions"
                        : tokens.q_out             ? "q_out"
                        : tokens.interleaved       ? "interleaved"
                        : tokens.rotary_start != 0 ? "rotary_start"
                                                   : nullptr;
    if (given != nullptr) fail(given, " was given without cos and sin");
    return;
  }
  const TensorView& cos = tokens.cos;
  Argument("cos", cos)
      .on(q.device)
      .of(kRealDTypes)
      .shaped({Argument::kAny, Argument::kAny}, "[positions, pairs]");
  Argument("sin", tokens.sin).on(q.device).of({cos.dtype}).shaped_as(cos, "cos's shape");
  const std::int64_t least = values_lie_in_keys(tensors) ? config.value_size : 0;
  if (tokens.rotary_start < least || tokens.rotary_start >= config.head_size) {
    fail("rotary_start is ", tokens.rotary_start, "; it must be ", least, " to ",
         config.head_size - 1, least != 0 ? ", past the values in a latent key" : "");
  }
  const std::int64_t most = (config.head_size - tokens.rotary_start) / 2;
  if (cos.shape[1] == 0 || cos.shape[1] > most) {
    fail("cos has shape ", shape_of(cos), ", but a head has room for 1 to ", most,
         " pairs, with one column each; slice a table that holds each angle twice");
  }
  Argument("q_out", tokens.q_out).on(q.device).of({q.dtype}).shaped_as(q, "q's shape");
  if (tokens.positions) {
    Argument("positions", tokens.positions)
        .on(q.device)
        .of(kIndexDTypes)
        .shaped_as(without_last_axis(without_last_axis(q)), "one for each of q's tokens");
  }
}

void check_cached(const Batch& batch, const TensorView& q, const TensorView& cached) {
  const Sequences& queries = batch.queries;
  if (queries.layout != Layout::dense || queries.starts || queries.lengths || q.elements() == 0)
    fail("cached was given, but q is not a dense batch of tokens without padding");
  if (!batch.keys.lengths) fail("cached was given, but the plan has no seq_lens");
  Argument("cached", cached).on(q.device).of(kIndexDTypes).shaped({batch.size}, "[batch]");
  Argument("seq_lens", batch.keys.lengths).writable().apart_from("cached", cached);
}

void check_written(const Request& request, const Tensors& tensors, const NewTokens& tokens) {
  using Named = std::pair<std::string_view, TensorView>;
  const std::array<Named, 5> written{{{"k", tensors.k},
                                      {"v", values_lie_in_keys(tensors) ? TensorView{} : tensors.v},
                                      {"q_out", tokens.q_out},
                                      {"out", tensors.out},
                                      {"lse", tensors.lse}}};
  const std::array<Named, 7> read{{{"q", tensors.q},
                                   {"new_k", tokens.k},
                                   {"new_v", tokens.v},
                                   {"cos", tokens.cos},
                                   {"sin", tokens.sin},
                                   {"positions", tokens.positions},
                                   {"cached", tokens.cached}}};
  for (const Named& each : written) {
    if (!each.second) continue;
    const Argument output(each.first, each.second);
    check_apart_from_options(output.writable(), request.batch);
    for (const auto& [name, input] : read) {
      if (input) output.apart_from(name, input);
    }
    for (const Named* earlier = written.data(); earlier != &each; ++earlier) {
      if (earlier->second) output.apart_from(earlier->first, earlier->second);
    }
  }
}

void check_places(const Batch& batch, std::int64_t block_size, const NewTokens& tokens) {
  std::vector<std::tuple<std::int64_t, std::int64_t, std::int64_t>> taken;
  for (std::int64_t sequence = 0; sequence < batch.size; ++sequence) {
    const std::int64_t queries = batch.queries.span(sequence).length;
    if (const std::int64_t keys = batch.keys.span(sequence).length; keys < queries) {
      fail("sequence ", sequence, " has ", queries, " new tokens, but a length of ", keys,
           ", which must count them");
    }
    for (std::int64_t nth = 0; nth < queries; ++nth) {
      const NewToken token = place_token(batch, block_size, sequence, nth);
      const std::int64_t position =
          tokens.positions ? index_at(tokens.positions, sequence, token.token) : token.key;
      if (tokens.cos && (position < 0 || position >= tokens.cos.shape[0])) {
        fail("new token ", nth, " of sequence ", sequence, " has the position ", position,
             ", but cos has ", tokens.cos.shape[0], " rows");
      }
      if (batch.block_table) taken.emplace_back(token.block, token.slot, sequence);
    }
  }
  std::ranges::sort(taken);
  const auto twin = std::ranges::adjacent_find(taken, [](const auto& a, const auto& b) {
    return std::get<0>(a) == std::get<0>(b) && std::get<1>(a) == std::get<1>(b);
  });
  if (twin == taken.end()) return;
  const auto [block, slot, sequence] = *twin;
  fail("sequences ", sequence, " and ", std::get<2>(*std::next(twin)), " both store a key at ",
       slot, " in block ", block, ", so one would be lost");
}

}  // namespace

NewTokens checked_tokens(const Request& request, const Tensors& tensors, const NewTokens& tokens) {
  const bool latent = values_lie_in_keys(tensors);
  check_rows("new_k", tokens.k, tensors.q, tensors.k);
  if (!latent || tokens.v) check_rows("new_v", tokens.v, tensors.q, tensors.v);
  if (latent && tokens.v.elements() != 0 && !values_lie_in_keys({.k = tokens.k, .v = tokens.v}))
    fail("new_v is not a view of new_k's leading channels, as v is of k's; leave it out");
  if (latent && (request.batch.k_scale.value != request.batch.v_scale.value ||
                 request.batch.k_scale.per_head.data != request.batch.v_scale.per_head.data)) {
    fail("v_scale differs from k_scale, but v is a view of k");
  }
  check_tables(request.config, tensors, tokens);
  if (tokens.cached) check_cached(request.batch, tensors.q, tokens.cached);
  check_written(request, tensors, tokens);

  NewTokens checked = tokens;
  checked.k = with_rank(tokens.k, 4);
  checked.v = latent ? TensorView{} : with_rank(tokens.v, 4);
  checked.q_out = with_rank(tokens.q_out, 4);
  checked.positions = with_rank(tokens.positions, 2);
  return checked;
}

void check_step_indices(const Request& request, const NewTokens& checked, Stream stream) {
  if (!checks_indices(request)) return;
  HostMirror mirror(stream);
  Request stepped = request;
  Batch& batch = stepped.batch;
  std::vector<std::int64_t> lengths;
  if (const TensorView cached = mirror.of(checked.cached)) {
    for (std::int64_t sequence = 0; sequence < batch.size; ++sequence) {
      const std::int64_t before = index_at(cached, sequence);
      if (before < 0 || before > kMaxTokens) fail("cached[", sequence, "] is ", before);
      lengths.push_back(before + batch.queries.tokens);
    }
    batch.keys.lengths = TensorView::contiguous(lengths.data(), DType::int64, {batch.size});
  }
  check_indices(stepped, stream);
  NewTokens tokens = checked;
  tokens.positions = mirror.of(tokens.positions);
  check_places(mirror.of(batch), request.tensors.k.shape[1], tokens);
}

NewToken place_token(const Batch& batch, std::int64_t block_size, std::int64_t sequence,
                     std::int64_t nth) {
  const Span queries = batch.queries.span(sequence);
  const Span keys = batch.keys.span(sequence);
  const std::int64_t key = keys.length - queries.length + nth;
  if (!batch.block_table) return {sequence, queries.start + nth, key, sequence, keys.start + key};
  return {sequence, queries.start + nth, key,
          index_at(batch.block_table, sequence, key / block_size), key % block_size};
}

}  // namespace regard
