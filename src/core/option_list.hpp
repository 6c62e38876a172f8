// The one list of options. The bindings are made from it, and tests/python/test_option_lists.py
// holds every other list against it.
#pragma once

#include <cstdint>

#include "regard/request.hpp"

namespace regard {

/// What an array option holds.
enum class Elements : std::uint8_t { indices, reals, reals_or_flags };

/// Calls `visit(name, field, elements)` for each array, and `visit(name, field)` for each other
/// option. The structured binding stops compiling when a new field is left out of it.
template <class OptionsRef, class Visit>
constexpr void for_each_option(OptionsRef& options, Visit visit) {
  auto& [cu_seqlens_q, cu_seqlens_k, seq_lens, seq_lens_q, seq_starts, seq_starts_q, block_table,
         attn_type, causal, scale, window, softcap, alibi_slopes, sinks, mask, prefix_ranges,
         indices, k_scale, v_scale, max_seqlen_q, max_seqlen_k, backend, vision, return_lse,
         batch_invariant, validate, block_mask, block_mask_size] = options;
  visit("cu_seqlens_q", cu_seqlens_q, Elements::indices);
  visit("cu_seqlens_k", cu_seqlens_k, Elements::indices);
  visit("seq_lens", seq_lens, Elements::indices);
  visit("seq_lens_q", seq_lens_q, Elements::indices);
  visit("seq_starts", seq_starts, Elements::indices);
  visit("seq_starts_q", seq_starts_q, Elements::indices);
  visit("block_table", block_table, Elements::indices);
  visit("attn_type", attn_type);
  visit("causal", causal);
  visit("scale", scale);
  visit("window", window);
  visit("softcap", softcap);
  visit("alibi_slopes", alibi_slopes, Elements::reals);
  visit("sinks", sinks, Elements::reals);
  visit("mask", mask, Elements::reals_or_flags);
  visit("prefix_ranges", prefix_ranges, Elements::indices);
  visit("indices", indices, Elements::indices);
  visit("k_scale", k_scale);
  visit("v_scale", v_scale);
  visit("max_seqlen_q", max_seqlen_q);
  visit("max_seqlen_k", max_seqlen_k);
  visit("backend", backend);
  visit("vision", vision);
  visit("return_lse", return_lse);
  visit("batch_invariant", batch_invariant);
  visit("validate", validate);
  visit("block_mask", block_mask, Elements::reals_or_flags);
  visit("block_mask_size", block_mask_size);
}

/// One visitor made of several, each for its own types of field.
template <class... Visits>
struct Overloaded : Visits... {
  using Visits::operator()...;
};
template <class... Visits>
Overloaded(Visits...) -> Overloaded<Visits...>;

}  // namespace regard
