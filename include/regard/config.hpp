// All that selection may look at, as one hashable value.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <optional>
#include <string>
#include <string_view>

#include "regard/limits.hpp"
#include "regard/tensor.hpp"

namespace regard {

enum class AttnType : std::uint8_t { decoder, encoder, encoder_only, encoder_decoder };

std::string_view name_of(AttnType type);
std::ostream& operator<<(std::ostream& stream, AttnType type);
AttnType parse_attn_type(std::string_view name);

/// Whether layers of this type keep their keys from one step to the next.
constexpr bool has_cache(AttnType type) {
  return type == AttnType::decoder || type == AttnType::encoder_decoder;
}

/// Make one with designated initialisers, so that defaults follow the fields that were given.
struct Config {
  int head_size = 0;
  int value_size = head_size;
  int num_heads = 1;
  int num_kv_heads = num_heads;
  DType dtype = DType::float16;
  DType kv_cache_dtype = dtype;
  std::optional<int> block_size = std::nullopt;  // Empty: the keys are not paged.
  AttnType attn_type = AttnType::decoder;
  bool causal = attn_type == AttnType::decoder;
  bool vision = false;   // A vision tower's layer, which has its own order of backends.
  bool use_mla = false;  // The values are the leading channels of the paged keys.
  bool has_sink = false;
  bool use_sparse = false;     // `indices`
  bool use_mm_prefix = false;  // `prefix_ranges`
  bool has_window = false;
  bool has_softcap = false;
  bool has_alibi = false;
  bool has_mask = false;
  bool has_kv_scale = false;
  bool has_padding = false;  // `seq_lens_q`, `seq_starts` or `seq_starts_q`
  bool return_lse = false;
  bool batch_invariant = false;
  bool unaligned = false;  // Some row of q, k, v or out is not contiguous on a 16-byte boundary.
  bool has_block_mask = false;
  bool has_sequence_alibi = false;  // The slopes differ from sequence to sequence.

  bool operator==(const Config&) const = default;
};

/// Calls `visit(name, field)` for each field: the one list behind printing, hashing and bindings.
/// The structured binding stops compiling when a new field is left out of it.
template <class ConfigRef, class Visit>
constexpr void for_each_field(ConfigRef& config, Visit visit) {
  auto& [head_size, value_size, num_heads, num_kv_heads, dtype, kv_cache_dtype, block_size,
         attn_type, causal, vision, use_mla, has_sink, use_sparse, use_mm_prefix, has_window,
         has_softcap, has_alibi, has_mask, has_kv_scale, has_padding, return_lse, batch_invariant,
         unaligned, has_block_mask, has_sequence_alibi] = config;
  visit("head_size", head_size);
  visit("value_size", value_size);
  visit("num_heads", num_heads);
  visit("num_kv_heads", num_kv_heads);
  visit("dtype", dtype);
  visit("kv_cache_dtype", kv_cache_dtype);
  visit("block_size", block_size);
  visit("attn_type", attn_type);
  visit("causal", causal);
  visit("vision", vision);
  visit("use_mla", use_mla);
  visit("has_sink", has_sink);
  visit("use_sparse", use_sparse);
  visit("use_mm_prefix", use_mm_prefix);
  visit("has_window", has_window);
  visit("has_softcap", has_softcap);
  visit("has_alibi", has_alibi);
  visit("has_mask", has_mask);
  visit("has_kv_scale", has_kv_scale);
  visit("has_padding", has_padding);
  visit("return_lse", return_lse);
  visit("batch_invariant", batch_invariant);
  visit("unaligned", unaligned);
  visit("has_block_mask", has_block_mask);
  visit("has_sequence_alibi", has_sequence_alibi);
}

/// Throws `InvalidArgument` for a config that describes no attention.
void validate(const Config& config);

/// Every field, spelt as in Python: `Config(head_size=64, ...)`.
std::string to_string(const Config& config);

}  // namespace regard

template <>
struct std::hash<regard::Config> {
  std::size_t operator()(const regard::Config& config) const noexcept;
};
