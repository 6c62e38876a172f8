// Turns a call's arguments into a Request, refusing what is malformed.
#include "regard/request.hpp"

#include <algorithm>
#include <cmath>

#include "core/arguments.hpp"
#include "core/integers.hpp"
#include "core/scalar.hpp"
#include "core/strides.hpp"
#include "core/tensors.hpp"
#include "core/text.hpp"
#include "regard/limits.hpp"

namespace regard {
namespace {

constexpr std::int64_t kAny = Argument::kAny;

std::int64_t from_end(const TensorView& tensor, int place) {
  return tensor.shape[tensor.rank - place];
}

void check_inputs(const Tensors& tensors, bool paged) {
  const auto& [q, k, v, out, lse] = tensors;
  const Argument queries("q", q);
  queries.on(q.device).of(kRealDTypes);
  if (q.rank != 3 && q.rank != 4) {
    fail("q has shape ", shape_of(q),
         "; expected [batch, tokens, heads, size] or [tokens, heads, size]");
  }
  const std::int64_t size = from_end(q, 1);
  const Argument keys("k", k);
  keys.on(q.device).of(cache_dtypes(q.dtype));
  if (paged) {
    keys.shaped({kAny, kAny, kAny, size}, "[blocks, block_size, kv_heads, head_size]");
  } else if (q.rank == 4) {
    keys.shaped({q.shape[0], kAny, kAny, size}, "[batch, tokens, kv_heads, head_size]");
  } else {
    keys.shaped({kAny, kAny, size}, "[tokens, kv_heads, head_size] without a block_table");
  }
  TensorView like_keys = k;
  like_keys.shape[k.rank - 1] = kAny;
  Argument("v", v).on(q.device).of({k.dtype}).shaped_as(like_keys, "k's leading axes");

  for (const auto& [name, tensor] : {std::pair{"q", &q}, std::pair{"v", &v}}) {
    if (from_end(*tensor, 1) < 1 || from_end(*tensor, 1) > kMaxHeadSize) {
      fail(name, " has shape ", shape_of(*tensor), "; its head size must be 1 to ", kMaxHeadSize);
    }
  }
  if (from_end(q, 2) < 1) fail("q has shape ", shape_of(q), "; it needs at least one head");
  if (from_end(k, 2) < 1 || from_end(q, 2) % from_end(k, 2) != 0) {
    fail("k has shape ", shape_of(k), "; its ", from_end(k, 2), " kv_heads must divide q's ",
         from_end(q, 2), " heads");
  }
  if (paged && k.shape[1] < 1) fail("k has shape ", shape_of(k), "; block_size must be at least 1");
  queries.rows_within_limits();
  keys.rows_within_limits(paged);
}

void refuse(std::string_view name, const TensorView& tensor, std::string_view why) {
  if (tensor) fail(name, " was given, with shape ", shape_of(tensor), ", but ", why);
}

/// An optional index array with one entry for each sequence.
TensorView per_sequence(std::string_view name, const TensorView& tensor, std::int64_t batch,
                        Device device) {
  if (tensor) Argument(name, tensor).on(device).of(kIndexDTypes).shaped({batch}, "[batch]");
  return tensor;
}

std::int64_t length_bound(std::string_view name, std::optional<std::int64_t> bound,
                          const Sequences& side) {
  if (!bound) return side.tokens;
  if (*bound < 0) fail(name, " is ", *bound, "; it must not be negative");
  if (!side.offsets && !side.lengths && !side.starts && *bound < side.tokens) {
    fail(name, " is ", *bound, ", but the sequences have ", side.tokens, " tokens");
  }
  return std::min(*bound, side.tokens);
}

std::int64_t batch_size(const TensorView& q, const Options& options) {
  if (q.rank == 4) return q.shape[0];
  if (!options.cu_seqlens_q) return 1;
  const TensorView& offsets = options.cu_seqlens_q;
  const Argument argument("cu_seqlens_q", offsets);
  argument.on(q.device).of(kIndexDTypes).shaped({kAny}, "[batch + 1]");
  argument.at_most(0, kMaxSequences + 1, "offsets");
  if (offsets.shape[0] == 0) fail("cu_seqlens_q has shape [0]; expected [batch + 1]");
  return offsets.shape[0] - 1;
}

Sequences query_sequences(const TensorView& q, const Options& options, std::int64_t batch) {
  Sequences side{.tokens = from_end(q, 3)};
  if (q.rank == 4) {
    refuse("cu_seqlens_q", options.cu_seqlens_q, "q is dense; ragged q is [tokens, heads, size]");
    side.starts = per_sequence("seq_starts_q", options.seq_starts_q, batch, q.device);
    side.lengths = per_sequence("seq_lens_q", options.seq_lens_q, batch, q.device);
  } else {
    refuse("seq_starts_q", options.seq_starts_q, "q is ragged; use cu_seqlens_q");
    refuse("seq_lens_q", options.seq_lens_q, "q is ragged; use cu_seqlens_q");
    side.layout = Layout::ragged;
    side.offsets = options.cu_seqlens_q;
  }
  side.max_length = length_bound("max_seqlen_q", options.max_seqlen_q, side);
  return side;
}

Sequences key_sequences(const TensorView& k, const Options& options, std::int64_t batch) {
  Sequences side{.tokens = from_end(k, 3)};
  if (options.block_table) {
    Argument("block_table", options.block_table)
        .on(k.device)
        .of(kIndexDTypes)
        .shaped({batch, kAny}, "[batch, blocks]")
        .at_most(1, kMaxTokens / k.shape[1], "blocks of this size for a sequence");
    refuse("cu_seqlens_k", options.cu_seqlens_k, "the keys are paged; use seq_lens");
    refuse("seq_starts", options.seq_starts, "the keys are paged");
    if (!options.seq_lens) fail("seq_lens is required with block_table");
    side.layout = Layout::paged;
    side.tokens = options.block_table.shape[1] * k.shape[1];
  } else if (k.rank == 4) {
    refuse("cu_seqlens_k", options.cu_seqlens_k, "k is dense; ragged k is [tokens, heads, size]");
  } else {
    refuse("seq_lens", options.seq_lens, "k is ragged; use cu_seqlens_k");
    refuse("seq_starts", options.seq_starts, "k is ragged; use cu_seqlens_k");
    side.layout = Layout::ragged;
    side.offsets = options.cu_seqlens_k ? options.cu_seqlens_k : options.cu_seqlens_q;
  }
  if (options.cu_seqlens_k) {
    Argument("cu_seqlens_k", options.cu_seqlens_k)
        .on(k.device)
        .of(kIndexDTypes)
        .shaped({batch + 1}, "cu_seqlens_q's [batch + 1]");
  }
  side.starts = per_sequence("seq_starts", options.seq_starts, batch, k.device);
  side.lengths = per_sequence("seq_lens", options.seq_lens, batch, k.device);
  side.max_length = length_bound("max_seqlen_k", options.max_seqlen_k, side);
  return side;
}

TensorView per_head(std::string_view name, const TensorView& tensor, const TensorView& q) {
  if (tensor)
    Argument(name, tensor).on(q.device).of(kRealDTypes).shaped({from_end(q, 2)}, "[heads]");
  return tensor;
}

/// Slopes that are one row for the whole batch become that row.
TensorView checked_slopes(const TensorView& given, const TensorView& q, std::int64_t batch) {
  if (given.rank != 2) return per_head("alibi_slopes", given, q);
  Argument("alibi_slopes", given)
      .on(q.device)
      .of(kRealDTypes)
      .shaped({batch, from_end(q, 2)}, "[batch, heads]");
  if (batch == 0 || (batch > 1 && given.strides[0] != 0)) return given;
  TensorView row = given;
  row.rank = 1;
  row.shape = {given.shape[1]};
  row.strides = {given.strides[1]};
  return row;
}

/// Four axes, with stride 0 and the full extent along each broadcast one. A ragged or paged side
/// has no fixed length, so there a mask need only cover the longest sequence: see indices.cpp.
TensorView broadcast(std::string_view name, const TensorView& given, const TensorView& q,
                     const Batch& batch, BlockMaskSize entry, std::string_view axes) {
  TensorView mask = with_rank(given, 4);
  const TensorView::Extents full{batch.size, from_end(q, 2),
                                 divide_up(batch.queries.tokens, entry.rows),
                                 divide_up(batch.keys.tokens, entry.keys)};
  const auto varies = [](const Sequences& side) {
    return side.offsets || side.layout == Layout::paged;
  };
  const std::array<bool, 4> loose{false, false, varies(batch.queries), varies(batch.keys)};
  for (int axis = 0; axis < 4; ++axis) {
    if (mask.shape[axis] == 1) {
      mask.shape[axis] = full[axis];
      mask.strides[axis] = 0;
    } else if (mask.shape[axis] != full[axis] && !loose[axis]) {
      fail(name, " has shape ", shape_of(given), ", which does not broadcast to [batch, heads, ",
           axes, "], here [", join(full), ']');
    }
  }
  return mask;
}

TensorView checked_mask(const TensorView& given, const TensorView& q, const Batch& batch) {
  if (!given) return given;
  EnumSet<DType> dtypes = kRealDTypes;
  dtypes.insert(DType::boolean);
  Argument("mask", given).on(q.device).of(dtypes);
  return broadcast("mask", given, q, batch, {1, 1}, "q_len, kv_len");
}

TensorView checked_block_mask(const Options& options, const TensorView& q, const Batch& batch) {
  const auto [rows, keys] = options.block_mask_size;
  const bool sized = options.block_mask_size != BlockMaskSize{};
  if (!options.block_mask) {
    if (sized) fail("block_mask_size was given without block_mask");
    return {};
  }
  if (!sized) fail("block_mask was given without block_mask_size");
  if (std::min(rows, keys) < 1 || std::max(rows, keys) > kMaxTokens)
    fail("block_mask_size is (", rows, ", ", keys, "); each must be 1 to ", kMaxTokens);
  Argument("block_mask", options.block_mask).on(q.device).of({DType::boolean});
  return broadcast("block_mask", options.block_mask, q, batch, options.block_mask_size,
                   "ceil(q_len / rows), ceil(kv_len / keys)");
}

TensorView sparse_indices(const TensorView& given, const TensorView& q) {
  if (!given) return given;
  const Argument indices("indices", given);
  indices.on(q.device).of(kIndexDTypes);
  if (q.rank == 4 && given.rank == 3) {
    indices.shaped({q.shape[0], q.shape[1], kAny}, "[batch, tokens, top_k]");
    indices.at_most(-1, kMaxListLength, "keys for a query");
    return given;
  }
  const std::int64_t rows = q.rank == 4 ? q.shape[0] : 1;
  const std::int64_t tokens = from_end(q, 3);
  indices.shaped({rows * tokens, kAny}, "[q_tokens, top_k]");
  indices.at_most(-1, kMaxListLength, "keys for a query");
  TensorView split = with_rank(given, 3);
  split.shape = {rows, tokens, given.shape[1]};
  split.strides[0] = q.rank == 4 ? tokens * given.strides[0] : 0;
  return split;
}

Window checked_window(Window window) {
  if (window.left < Window::kUnbounded || window.right < Window::kUnbounded) {
    fail("window is (", window.left, ", ", window.right, "); each side must be -1 or more");
  }
  // No array is this long, and a position plus this cannot overflow.
  constexpr std::int64_t kWidest = (std::int64_t{1} << 62) - 1;
  return {std::min(window.left, kWidest), std::min(window.right, kWidest)};
}

Batch make_batch(const Tensors& tensors, const Options& options) {
  const TensorView& q = tensors.q;
  Batch batch{.size = batch_size(q, options)};
  batch.queries = query_sequences(q, options, batch.size);
  batch.keys = key_sequences(tensors.k, options, batch.size);
  batch.block_table = options.block_table;

  batch.scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(from_end(q, 1))));
  if (!std::isfinite(static_cast<float>(batch.scale))) {
    fail("scale is ", batch.scale, "; it must be finite in float32");
  }
  batch.window = checked_window(options.window);
  batch.softcap = options.softcap.value_or(0);
  if (options.softcap) require_positive("softcap", batch.softcap);
  batch.alibi_slopes = checked_slopes(options.alibi_slopes, q, batch.size);
  batch.sinks = per_head("sinks", options.sinks, q);
  batch.mask = checked_mask(options.mask, q, batch);
  batch.block_mask = checked_block_mask(options, q, batch);
  batch.block_mask_size = options.block_mask_size;
  if (options.prefix_ranges) {
    Argument("prefix_ranges", options.prefix_ranges)
        .on(q.device)
        .of(kIndexDTypes)
        .shaped({batch.size, kAny, 2}, "[batch, n, 2]")
        .at_most(1, kMaxListLength, "ranges for a sequence");
  }
  batch.prefix_ranges = options.prefix_ranges;
  batch.indices = sparse_indices(options.indices, q);
  batch.k_scale = checked_scale("k_scale", options.k_scale, from_end(tensors.k, 2), q.device);
  batch.v_scale = checked_scale("v_scale", options.v_scale, from_end(tensors.k, 2), q.device);
  return batch;
}

Config make_config(const Tensors& tensors, const Options& options, const Batch& batch) {
  const auto& [q, k, v, out, lse] = tensors;
  const bool paged = static_cast<bool>(options.block_table);
  const AttnType type = options.attn_type.value_or(
      options.causal.value_or(false) ? AttnType::decoder : AttnType::encoder);
  return {
      .head_size = static_cast<int>(from_end(q, 1)),
      .value_size = static_cast<int>(from_end(v, 1)),
      .num_heads = static_cast<int>(from_end(q, 2)),
      .num_kv_heads = static_cast<int>(from_end(k, 2)),
      .dtype = q.dtype,
      .kv_cache_dtype = k.dtype,
      .block_size = paged ? std::optional(static_cast<int>(k.shape[1])) : std::nullopt,
      .attn_type = type,
      .causal = options.causal.value_or(type == AttnType::decoder),
      .vision = options.vision,
      .use_mla = paged && values_lie_in_keys(tensors),
      .has_sink = static_cast<bool>(options.sinks),
      .use_sparse = static_cast<bool>(options.indices),
      .use_mm_prefix = static_cast<bool>(options.prefix_ranges),
      .has_window = options.window != Window{},
      .has_softcap = options.softcap.has_value(),
      .has_alibi = static_cast<bool>(options.alibi_slopes),
      .has_mask = static_cast<bool>(options.mask),
      .has_kv_scale = !options.k_scale.is_identity() || !options.v_scale.is_identity(),
      .has_padding = options.seq_lens_q || options.seq_starts || options.seq_starts_q,
      .return_lse = options.return_lse,
      .batch_invariant = options.batch_invariant,
      // An `out` that is left out is taken to be contiguous.
      .unaligned =
          first_unaligned(tensors) || (!out && !has_aligned_rows(contiguous_output(tensors))),
      .has_block_mask = static_cast<bool>(options.block_mask),
      .has_sequence_alibi = batch.alibi_slopes.rank == 2,
  };
}

}  // namespace

Span Sequences::span(std::int64_t sequence) const {
  if (offsets) {
    const std::int64_t start = index_at(offsets, sequence);
    return {start, index_at(offsets, sequence + 1) - start};
  }
  const std::int64_t start = starts ? index_at(starts, sequence) : 0;
  return {start, lengths ? index_at(lengths, sequence) : tokens - start};
}

Request make_request(const Tensors& tensors, const Options& options) {
  check_inputs(tensors, static_cast<bool>(options.block_table));
  const Batch batch = make_batch(tensors, options);
  if (tensors.out || tensors.lse) check_outputs(tensors, batch, options.return_lse);
  return {make_config(tensors, options, batch), batch, four_axes(tensors), options.validate};
}

}  // namespace regard
