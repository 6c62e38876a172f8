#include "regard/config.hpp"

#include <array>
#include <ostream>
#include <type_traits>

#include "core/arguments.hpp"
#include "core/text.hpp"

namespace regard {
namespace {

constexpr std::array<std::string_view, 4> kAttnTypeNames{"decoder", "encoder", "encoder_only",
                                                         "encoder_decoder"};

std::string spell(int value) { return std::to_string(value); }
std::string spell(bool value) { return value ? "True" : "False"; }
std::string spell(std::optional<int> value) { return value ? spell(*value) : "None"; }
std::string spell(DType value) { return concat('\'', value, '\''); }
std::string spell(AttnType value) { return concat('\'', value, '\''); }

void require_count(std::string_view name, int count, int limit) {
  if (count < 1 || count > limit) fail(name, " is ", count, "; it must be 1 to ", limit);
}

}  // namespace

std::string_view name_of(AttnType type) {
  return kAttnTypeNames.at(static_cast<std::size_t>(type));
}

std::ostream& operator<<(std::ostream& stream, AttnType type) { return stream << name_of(type); }

AttnType parse_attn_type(std::string_view name) {
  for (std::size_t index = 0; index < kAttnTypeNames.size(); ++index) {
    if (kAttnTypeNames[index] == name) return static_cast<AttnType>(index);
  }
  fail("attn_type is '", name, "'; known types: ", join(kAttnTypeNames));
}

void validate(const Config& config) {
  require_count("head_size", config.head_size, kMaxHeadSize);
  require_count("value_size", config.value_size, kMaxHeadSize);
  require_count("num_heads", config.num_heads, kMaxHeads);
  if (config.num_kv_heads < 1 || config.num_heads % config.num_kv_heads != 0) {
    fail("num_kv_heads is ", config.num_kv_heads, "; it must divide num_heads, which is ",
         config.num_heads);
  }
  if (!kRealDTypes.contains(config.dtype)) {
    fail("dtype is ", config.dtype, "; it must be one of ", join(kRealDTypes.members()));
  }
  if (config.kv_cache_dtype != config.dtype && !is_fp8(config.kv_cache_dtype)) {
    fail("kv_cache_dtype is ", config.kv_cache_dtype, "; it must be dtype (", config.dtype,
         "), float8_e4m3 or float8_e5m2");
  }
  if (config.block_size) require_count("block_size", *config.block_size, kMaxTokens);
}

std::string to_string(const Config& config) {
  std::string fields;
  for_each_field(config, [&](std::string_view name, const auto& value) {
    fields += concat(fields.empty() ? "" : ", ", name, '=', spell(value));
  });
  return concat("Config(", fields, ')');
}

}  // namespace regard

std::size_t std::hash<regard::Config>::operator()(const regard::Config& config) const noexcept {
  constexpr std::size_t kFnvPrime = 0x100000001b3;
  std::size_t mixed = 0;
  regard::for_each_field(config, [&](std::string_view /*name*/, const auto& value) {
    mixed = (mixed ^ std::hash<std::decay_t<decltype(value)>>{}(value)) * kFnvPrime + 1;
  });
  return mixed;
}
