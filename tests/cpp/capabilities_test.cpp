#include <set>
#include <type_traits>

#include "support.hpp"

namespace regard::test {
namespace {

const DeviceInfo& host() { return platform("cpu").info(); }

TEST(Capabilities, DeclaringNothingServesPlainDecoderAttention) {
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    const Config grouped{.head_size = 72, .num_heads = 8, .num_kv_heads = 2, .dtype = dtype};
    EXPECT_EQ(codes(check({}, grouped, host())), Names{});
  }
}

TEST(Capabilities, DeclaringNothingRefusesOtherTypesAndCaches) {
  for (const AttnType type :
       {AttnType::encoder, AttnType::encoder_only, AttnType::encoder_decoder}) {
    EXPECT_EQ(codes(check({}, {.head_size = 64, .attn_type = type}, host())), Names{"attn_type"});
  }
  EXPECT_EQ(codes(check({}, {.head_size = 64, .block_size = 16}, host())), Names{"block_size"});
  EXPECT_EQ(codes(check({}, {.head_size = 64, .kv_cache_dtype = DType::float8_e4m3}, host())),
            Names{"kv_cache_dtype"});
  EXPECT_EQ(codes(check({}, {.head_size = 64}, platform("cuda:sm90").info())), Names{"device"});
}

TEST(Capabilities, ABackendThatDeclaredAllFeaturesGetsNoLaterOne) {
  const Config config{.head_size = 64, .unaligned = true, .has_block_mask = true};
  EXPECT_EQ(codes(check({.features = all_features()}, config, host())), Names{"block_mask"});
}

// A flag that is added to Config without a feature would be ignored by every backend.
TEST(Capabilities, EachFlagNeedsAFeatureOfItsOwn) {
  Config config{.head_size = 64};
  std::set<std::string> needed{"value_size"};
  for_each_field(config, [&](std::string_view name, auto& field) {
    if constexpr (std::is_same_v<decltype(field), bool&>) {
      if (name == "vision") return;  // It changes the order of backends, not the result.
      field = !field;
      const Names refused = codes(check({}, config, host()));
      ASSERT_EQ(refused.size(), 1U) << name;
      EXPECT_TRUE(needed.insert(refused.front()).second) << name;
      EXPECT_EQ(codes(check({.features = required_features(config)}, config, host())), Names{});
      field = !field;
    }
  });
  EXPECT_EQ(needed.size(), known_features().members().size());
}

TEST(Capabilities, EveryReasonIsListedWithWhatWasAskedAndOffered) {
  const Capabilities narrow{.device = DeviceType::cuda,
                            .compute_capabilities = Sizes::exactly(90),
                            .dtypes = {DType::float16, DType::bfloat16},
                            .head_sizes = Sizes::multiples_of(8).up_to(128),
                            .block_sizes = Sizes::multiples_of(16),
                            .features = {Feature::window, Feature::value_size}};
  const Config config{.head_size = 100,
                      .value_size = 512,
                      .dtype = DType::float32,
                      .kv_cache_dtype = DType::float8_e5m2,
                      .block_size = 24,
                      .attn_type = AttnType::encoder_only,
                      .has_sink = true,
                      .has_window = true};
  const std::vector<Reason> reasons = check(narrow, config, platform("cuda:sm80").info());
  ASSERT_EQ(codes(reasons), (Names{"compute_capability", "attn_type", "dtype", "kv_cache_dtype",
                                   "head_size", "value_size", "block_size", "sink"}));
  const Names asked{"80", "encoder_only", "float32", "float8_e5m2", "100", "512", "24", "has_sink"};
  const Names offered{"90",        "decoder",   "float16, bfloat16", "none",
                      "up to 128", "up to 128", "multiples of 16",   "window"};
  for (std::size_t i = 0; i < reasons.size(); ++i) {
    EXPECT_TRUE(holds(reasons[i].message, asked[i]));
    EXPECT_TRUE(holds(reasons[i].message, offered[i]));
  }
}

TEST(Capabilities, LatentSizesApplyToLatentAttentionAlone) {
  const Capabilities declared{.head_sizes = Sizes::any().up_to(256),
                              .block_sizes = Sizes::any(),
                              .features = {Feature::mla, Feature::value_size},
                              .latent_head_sizes = Sizes::exactly(576),
                              .latent_value_sizes = Sizes::exactly(512)};
  const auto refusals = [&](int head_size, int value_size, bool latent) {
    const Config config{
        .head_size = head_size, .value_size = value_size, .block_size = 64, .use_mla = latent};
    return codes(check(declared, config, host()));
  };
  EXPECT_EQ(refusals(576, 512, true), Names{});
  EXPECT_EQ(refusals(576, 512, false), (Names{"head_size", "value_size"}));
  EXPECT_EQ(refusals(192, 128, true), (Names{"head_size", "value_size"}));
  EXPECT_EQ(refusals(192, 128, false), Names{});
}

TEST(Sizes, HoldTheMultiplesWithinTheirBounds) {
  constexpr Sizes kSizes = Sizes::multiples_of(8).up_to(128);
  for (const int size : {8, 72, 128}) EXPECT_TRUE(kSizes.contains(size)) << size;
  for (const int size : {-8, 0, 4, 100, 136}) EXPECT_FALSE(kSizes.contains(size)) << size;
  EXPECT_FALSE(Sizes::none().contains(1));
  EXPECT_TRUE(Sizes::any().contains(Sizes::kUnbounded));
}

TEST(Sizes, ReadAsWords) {
  EXPECT_EQ(to_string(Sizes::none()), "none");
  EXPECT_EQ(to_string(Sizes::any()), "any");
  EXPECT_EQ(to_string(Sizes::exactly(90)), "90");
  EXPECT_EQ(to_string(Sizes::any().up_to(576)), "1 to 576");
  EXPECT_EQ(to_string(Sizes{.least = 75, .most = Sizes::kUnbounded}), "75 and up");
  EXPECT_EQ(to_string(Sizes{8, 32, 256}), "multiples of 8 from 32 up to 256");
}

}  // namespace
}  // namespace regard::test
