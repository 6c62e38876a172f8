#include <unordered_set>

#include "support.hpp"

namespace regard::test {
namespace {

void change(bool& field) { field = !field; }
void change(int& field) { ++field; }
void change(std::optional<int>& field) { field = 16; }
void change(DType& field) { field = DType::bfloat16; }
void change(AttnType& field) { field = AttnType::encoder; }

TEST(Config, DefaultsFollowTheFieldsGiven) {
  const Config config{
      .head_size = 80, .num_heads = 6, .dtype = DType::bfloat16, .attn_type = AttnType::encoder};
  EXPECT_EQ(config.value_size, 80);
  EXPECT_EQ(config.num_kv_heads, 6);
  EXPECT_EQ(config.kv_cache_dtype, DType::bfloat16);
  EXPECT_FALSE(config.causal);
  EXPECT_TRUE(Config{}.causal);
}

TEST(Config, PrintsAsPythonSpellsIt) {
  const std::string text = to_string(Config{.head_size = 64, .has_sink = true});
  EXPECT_TRUE(text.starts_with("Config(head_size=64, value_size=64, "));
  for (const char* part : {" dtype='float16'", "block_size=None", "attn_type='decoder'",
                           "has_sink=True", "has_mask=False"}) {
    EXPECT_TRUE(holds(text, part));
  }
}

TEST(Config, EachFieldCountsInEqualityHashAndText) {
  const Config base{.head_size = 64};
  const std::hash<Config> hash;
  std::unordered_set<std::size_t> hashes{hash(base)};
  std::unordered_set<std::string> texts{to_string(base)};
  Config config = base;
  for_each_field(config, [&](std::string_view name, auto& field) {
    change(field);
    EXPECT_FALSE(config == base) << name;
    EXPECT_TRUE(hashes.insert(hash(config)).second) << name;
    EXPECT_TRUE(texts.insert(to_string(config)).second) << name;
    config = base;
  });
  EXPECT_EQ(hash(config), hash(base));
}

TEST(Config, ValidateNamesTheField) {
  const std::vector<std::pair<std::string_view, Config>> cases{
      {"head_size is 0", {}},
      {"head_size is 1025", {.head_size = 1025}},
      {"value_size is -1", {.head_size = 8, .value_size = -1}},
      {"num_heads is 0", {.head_size = 8, .num_heads = 0}},
      {"num_kv_heads is 3", {.head_size = 8, .num_heads = 8, .num_kv_heads = 3}},
      {"dtype is int32", {.head_size = 8, .dtype = DType::int32}},
      {"kv_cache_dtype is float32", {.head_size = 8, .kv_cache_dtype = DType::float32}},
      {"block_size is 0", {.head_size = 8, .block_size = 0}},
  };
  for (const auto& bad : cases) EXPECT_TRUE(fails_with(bad.first, [&] { validate(bad.second); }));
  EXPECT_NO_THROW(validate({.head_size = kMaxHeadSize, .value_size = 1, .block_size = 1}));
}

TEST(Names, ParseBackToTheirValues) {
  for (int index = 0; index <= static_cast<int>(DType::boolean); ++index) {
    const auto dtype = static_cast<DType>(index);
    EXPECT_EQ(parse_dtype(name_of(dtype)), dtype);
  }
  EXPECT_EQ(parse_dtype("bf16"), DType::bfloat16);
  EXPECT_EQ(parse_attn_type(name_of(AttnType::encoder_decoder)), AttnType::encoder_decoder);
  EXPECT_TRUE(fails_with("cache is 'fp4'; known dtypes", [] { parse_dtype("fp4", "cache"); }));
  EXPECT_TRUE(fails_with("'cross'; known types: decoder", [] { parse_attn_type("cross"); }));
}

}  // namespace
}  // namespace regard::test
