#include "regard/capabilities.hpp"

#include <array>
#include <utility>

#include "core/arguments.hpp"
#include "core/text.hpp"

namespace regard {
namespace {

struct FeatureRow {
  Feature feature;
  std::string_view name;
  std::string_view asked;  // Completes "... is not supported".
  bool (*needed)(const Config&);
};

template <bool Config::* kFlag>
bool flag(const Config& config) {
  return config.*kFlag;
}

constexpr std::array<FeatureRow, 17> kFeatures{{
    {Feature::causal_override, "causal_override", "a causal setting other than attn_type's default",
     [](const Config& c) { return c.causal != (c.attn_type == AttnType::decoder); }},
    {Feature::value_size, "value_size", "a value_size other than head_size",
     [](const Config& c) { return c.value_size != c.head_size; }},
    {Feature::mla, "mla", "latent attention (use_mla=True)", flag<&Config::use_mla>},
    {Feature::sink, "sink", "sinks (has_sink=True)", flag<&Config::has_sink>},
    {Feature::sparse, "sparse", "indices (use_sparse=True)", flag<&Config::use_sparse>},
    {Feature::mm_prefix, "mm_prefix", "prefix_ranges (use_mm_prefix=True)",
     flag<&Config::use_mm_prefix>},
    {Feature::window, "window", "window (has_window=True)", flag<&Config::has_window>},
    {Feature::softcap, "softcap", "softcap (has_softcap=True)", flag<&Config::has_softcap>},
    {Feature::alibi, "alibi", "alibi_slopes (has_alibi=True)", flag<&Config::has_alibi>},
    {Feature::mask, "mask", "mask (has_mask=True)", flag<&Config::has_mask>},
    {Feature::kv_scale, "kv_scale", "k_scale or v_scale (has_kv_scale=True)",
     flag<&Config::has_kv_scale>},
    {Feature::padding, "padding", "seq_lens_q, seq_starts or seq_starts_q (has_padding=True)",
     flag<&Config::has_padding>},
    {Feature::lse, "lse", "return_lse=True", flag<&Config::return_lse>},
    {Feature::batch_invariant, "batch_invariant", "batch_invariant=True",
     flag<&Config::batch_invariant>},
    {Feature::unaligned, "unaligned",
     "a row that is not contiguous on a 16-byte boundary (unaligned=True)",
     flag<&Config::unaligned>},
    {Feature::block_mask, "block_mask", "block_mask (has_block_mask=True)",
     flag<&Config::has_block_mask>},
    {Feature::sequence_alibi, "sequence_alibi",
     "alibi_slopes for each sequence (has_sequence_alibi=True)", flag<&Config::has_sequence_alibi>},
}};

constexpr bool features_are_in_order() {
  for (std::size_t index = 0; index < kFeatures.size(); ++index) {
    if (static_cast<std::size_t>(kFeatures[index].feature) != index) return false;
  }
  return true;
}
static_assert(features_are_in_order());

const FeatureRow& row_of(Feature feature) {
  return kFeatures.at(static_cast<std::size_t>(feature));
}

template <class Enum>
std::string offered(const EnumSet<Enum>& set) {
  return join(set.members(), [](Enum member) { return name_of(member); });
}

std::string offered(const Sizes& sizes) { return to_string(sizes); }

}  // namespace

std::string_view name_of(Feature feature) { return row_of(feature).name; }

Feature parse_feature(std::string_view name) {
  for (const FeatureRow& row : kFeatures) {
    if (row.name == name) return row.feature;
  }
  fail("a feature is '", name, "'; known features: ", offered(known_features()));
}

EnumSet<Feature> all_features() {
  return EnumSet<Feature>::from_bits(2 * EnumSet<Feature>{Feature::unaligned}.bits() - 1);
}

EnumSet<Feature> known_features() {
  EnumSet<Feature> features;
  for (const FeatureRow& row : kFeatures) features.insert(row.feature);
  return features;
}

EnumSet<Feature> required_features(const Config& config) {
  EnumSet<Feature> features;
  for (const FeatureRow& row : kFeatures) {
    if (row.needed(config)) features.insert(row.feature);
  }
  return features;
}

void validate(const Capabilities& capabilities) {
  for (const auto& [name, sizes] :
       {std::pair{"compute_capabilities", capabilities.compute_capabilities},
        std::pair{"head_sizes", capabilities.head_sizes},
        std::pair{"block_sizes", capabilities.block_sizes},
        std::pair{"latent_head_sizes", capabilities.latent_head_sizes},
        std::pair{"latent_value_sizes", capabilities.latent_value_sizes}}) {
    if (sizes.step < 1 || sizes.least < 1) {
      fail(name, " has a step of ", sizes.step, " from ", sizes.least, "; each must be at least 1");
    }
  }
  for (const DType dtype : capabilities.dtypes.members()) {
    if (!kRealDTypes.contains(dtype)) {
      fail("dtypes holds ", dtype, "; queries are one of ", offered(kRealDTypes));
    }
  }
  for (const DType dtype : capabilities.kv_cache_dtypes.members()) {
    if (!is_fp8(dtype)) fail("kv_cache_dtypes holds ", dtype, "; it lists only fp8 dtypes");
  }
}

std::vector<Reason> check(const Capabilities& capabilities, const Config& config,
                          const DeviceInfo& device) {
  std::vector<Reason> reasons;
  const auto refuse = [&](std::string_view code, const std::string& asked, std::string_view offer) {
    reasons.push_back({std::string(code), concat(asked, " is not supported; offered: ", offer)});
  };
  const auto require = [&](std::string_view code, const auto& asked, const auto& allowed) {
    if (!allowed.contains(asked)) refuse(code, concat(code, ' ', asked), offered(allowed));
  };

  if (device.device.type != capabilities.device) {
    refuse("device", concat("device ", name_of(device.device.type)), name_of(capabilities.device));
  } else if (device.device.type == DeviceType::cuda) {
    require("compute_capability", device.compute_capability, capabilities.compute_capabilities);
  }
  require("attn_type", config.attn_type, capabilities.attn_types);
  require("dtype", config.dtype, capabilities.dtypes);
  if (config.kv_cache_dtype != config.dtype) {
    EnumSet<DType> cache_dtypes = capabilities.kv_cache_dtypes;
    if (capabilities.dtypes.contains(config.dtype)) cache_dtypes.insert(config.dtype);
    require("kv_cache_dtype", config.kv_cache_dtype, cache_dtypes);
  }
  const auto sizes = [&](const Sizes& latent) {
    return config.use_mla && latent.first_from(1) ? latent : capabilities.head_sizes;
  };
  require("head_size", config.head_size, sizes(capabilities.latent_head_sizes));
  if (config.value_size != config.head_size) {
    require("value_size", config.value_size, sizes(capabilities.latent_value_sizes));
  }
  if (config.block_size) require("block_size", *config.block_size, capabilities.block_sizes);
  for (const FeatureRow& row : kFeatures) {
    if (row.needed(config) && !capabilities.features.contains(row.feature)) {
      refuse(row.name, std::string(row.asked), offered(capabilities.features));
    }
  }
  return reasons;
}

}  // namespace regard
